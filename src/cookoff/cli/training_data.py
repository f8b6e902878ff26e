"""Read and validate the file of `fit` or `refit`: its rows, and the role of each column."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from cookoff.cli.source_file import SourceFile
from cookoff.columns.checks import find_sentinel_value
from cookoff.columns.inference import has_embedded_dates
from cookoff.columns.parsing.formats import ParseFormat
from cookoff.columns.parsing.patterns import contains_dates, parse_embedded_dates
from cookoff.columns.parsing.resolver import FormatResolver
from cookoff.columns.series import sample_series
from cookoff.columns.table import read_floats, read_target, read_weights
from cookoff.io.cells import clean_name, find_column, match_names, normalize_name
from cookoff.io.columns import describe_ambiguity
from cookoff.io.formats import FileFormat, ReadOptions
from cookoff.io.messages import TableFileError, format_names, format_quoted
from cookoff.io.reading import FileTable, read_file
from cookoff.model.model import Model
from cookoff.report.formatting import format_count

# A missing-value code that is frequent enough to matter shows in a sample of this many cells.
_CODE_SAMPLE_CELLS = 1_000_000
_MAX_CODE_WARNINGS = 3
_DATE_SAMPLE_ROWS = 200


@dataclass(frozen=True)
class TrainingTable:
    """The rows of a file that have a value of one target, and a positive weight."""

    #: Every column but the targets.
    X: pl.DataFrame
    y: np.ndarray
    weights: np.ndarray | None
    line_numbers: np.ndarray
    #: The file's own names for the columns that the options name. The keys of `roles` are among
    #: "group", "time" and "weight".
    target: str
    roles: dict[str, str]
    baselines: list[str]
    #: The columns of `X` that are not features.
    ignored_columns: list[str]
    format: FileFormat
    #: By text column: the order of the dates inside its strings.
    date_orders: dict[str, str]
    #: How the file was parsed.
    messages: list[str]
    warnings: list[str]
    n_with_target: int
    n_without_target: int

    def attach_source(self, model: Model, file_name: str, run_token: str | None = None) -> Model:
        """Return `model` with the `SourceFile` of this table."""
        weight = self.roles.get("weight")
        columns = [*model.schema.used_columns, self.target, *filter(None, [weight])]
        source = SourceFile(self.format.select(columns), file_name, self.target, weight, run_token)
        return source.store_in(model)


def read_training_tables(
    file: str,
    options: ReadOptions,
    targets: Sequence[str],
    roles: Mapping[str, str | None],
    real_values: Sequence[float],
    baselines: Sequence[str] = (),
) -> list[TrainingTable]:
    """Return a table for each of `targets`. No target is a feature of another.

    `roles` maps "group", "time" and "weight" to a column name. `real_values` are never taken for
    missing-value codes.
    """
    requested = {role: name for role, name in roles.items() if name is not None}
    dropped = set(map(normalize_name, options.drop))
    if conflicts := [name for name in targets if normalize_name(name) in dropped]:
        raise ValueError(f"--drop names the target, {format_quoted(conflicts[0])}. Leave that out.")
    # A dropped column may still order or group the rows.
    required = set(map(normalize_name, [*requested.values(), *baselines]))
    skipped = [name for name in options.drop if normalize_name(name) not in required]
    options = replace(options, drop=skipped, targets=targets, strict_columns=[*requested.values()])
    table = read_file(file, options)

    targets = [find_column(name, table.frame.columns, "--target") for name in targets]
    if len(set(targets)) < len(targets):
        raise ValueError(f"--target names a column twice: {format_names(targets)}.")
    if len(targets) > 1 and len(baselines) not in (0, len(targets)):
        raise ValueError("Give one --baseline for each --target, in the same order, or none.")

    def find_non_target(name: str, option: str) -> str:
        if (name := find_column(name, table.frame.columns, option)) in targets:
            raise ValueError(
                f"{option} names the target, {format_quoted(name)}. Name another column."
            )
        return name

    columns = {role: find_non_target(name, f"--{role}") for role, name in requested.items()}
    baselines = [find_non_target(name, "--baseline") for name in baselines]
    ignored = [n for role, n in columns.items() if role != "time" or normalize_name(n) in dropped]
    # Null columns replace those that were never read, so that the model lists them as dropped.
    placeholders = {clean_name(name): pl.lit(None, pl.Boolean) for name in skipped}
    all_rows = table.frame.drop(pl.selectors.by_name(targets))
    tables = []
    for index, target in enumerate(targets):
        y, weights, mask = _select_rows(table, target, columns, real_values)
        target_baselines = list(dict.fromkeys(baselines[index :: len(targets)]))
        for name in target_baselines:
            option = f"--baseline {format_quoted(name)}"
            if np.isnan(read_floats(table.frame[name], name=option)[mask]).all():
                raise ValueError(f"{option} is empty in every row that has a target.")
        if not all_rows.width:
            raise ValueError(
                f"The file has no column to learn from, besides {format_quoted(target)}."
            )
        X, messages = all_rows if mask.all() else all_rows.filter(mask), [*table.messages]
        n_with_target = int(np.count_nonzero(~np.isnan(y)))
        if n_zero_weights := n_with_target - X.height:
            messages.append(f"Left out {format_count(n_zero_weights, 'row')} with a weight of 0.")
        training_table = TrainingTable(
            X=X.with_columns(value.alias(name) for name, value in placeholders.items()),
            y=y[mask],
            weights=weights,
            line_numbers=table.line_numbers.to_numpy()[mask],
            target=target,
            roles=columns,
            baselines=target_baselines,
            ignored_columns=[*ignored, *baselines, *placeholders],
            format=table.format,
            date_orders=_resolve_date_orders(table, options, [*targets, *ignored, *baselines]),
            messages=messages,
            warnings=_list_code_warnings(X.drop(pl.selectors.by_name(ignored)), real_values),
            n_with_target=n_with_target,
            n_without_target=len(y) - n_with_target,
        )
        tables.append(training_table)
    return tables


def _select_rows(
    table: FileTable, target: str, roles: Mapping[str, str], real_values: Sequence[float]
) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
    """Return the target of every row, the weights of the usable rows, and their mask."""
    y = read_target(table.frame[target], name=f"--target {format_quoted(target)}")
    # Such a code would distort the model, and make its errors look small.
    if suspect := _find_missing_code(y, real_values):
        code, n_rows = suspect
        raise ValueError(
            f"The target {format_quoted(target)} is exactly {code} in "
            f"{format_count(n_rows, 'row')}, far from its other values. Give --na {code} if that "
            f"means missing, or --real {code} if it is a true value."
        )
    mask, weights = ~np.isnan(y), None
    if (name := roles.get("weight")) is not None:
        _check_not_missing(table, mask, "--weight", name)
        column = table.frame[name].filter(mask)
        weights = read_weights(column, len(column), name=f"--weight {format_quoted(name)}")
    if weights is not None:
        mask[mask] = weights > 0
        weights = weights[weights > 0]
    if "time" in roles:
        _check_not_missing(table, mask, "--time", roles["time"])
    return y, weights, mask


def _check_not_missing(table: FileTable, mask: np.ndarray, option: str, name: str) -> None:
    lines = table.line_numbers.filter(table.frame[name].is_null().to_numpy() & mask)
    if len(lines):
        raise ValueError(
            f"{option} {format_quoted(name)} is missing in {format_count(len(lines), 'row')}, "
            f"first on line {lines[0]}. Fill in or remove such rows."
        )


def _resolve_date_orders(
    table: FileTable, options: ReadOptions, excluded: list[str]
) -> dict[str, str]:
    """Resolve the order of dates inside strings from the whole file, as for a column of dates."""
    declared = match_names([*options.categorical, *options.text], table.frame.columns).values()
    resolver = FormatResolver(fitted={n: c.parse_format for n, c in table.format.columns.items()})
    orders = {}
    for column in table.frame:
        name = column.name
        if column.dtype != pl.String or name in declared or name in excluded:
            continue
        if not contains_dates(sample_series(column.drop_nulls(), _DATE_SAMPLE_ROWS).to_list()):
            continue
        dates, result = parse_embedded_dates(column)
        parse_format = resolver.resolve_format(result, ParseFormat(date_order=options.date_order))
        if parse_format is None and has_embedded_dates(column):
            raise TableFileError(describe_ambiguity(name, result, dates, table.line_numbers))
        if parse_format is not None and parse_format.date_order:
            orders[name] = parse_format.date_order
    return orders


def _find_missing_code(values: np.ndarray, real_values: Sequence[float]) -> tuple[str, int] | None:
    """Return a suspected missing-value code as text, and its count."""
    suspect = find_sentinel_value(values[~np.isin(values, real_values)])
    return suspect and (str(suspect[0]).removesuffix(".0"), suspect[1])


def _list_code_warnings(X: pl.DataFrame, real_values: Sequence[float]) -> list[str]:
    numeric_columns = [column for column in X if column.dtype.is_numeric()]
    step = 1 + X.height * len(numeric_columns) // _CODE_SAMPLE_CELLS
    names_by_code: dict[str, list[str]] = {}
    for column in numeric_columns:
        sample = column.gather_every(step).cast(pl.Float64).to_numpy()
        if suspect := _find_missing_code(sample, real_values):
            names_by_code.setdefault(suspect[0], []).append(column.name)
    return [
        f"{code} repeats far from the other values of {format_names(names)}. Give --na {code} if "
        f"it means missing, or --real {code} if it is a true value."
        for code, names in list(names_by_code.items())[:_MAX_CODE_WARNINGS]
    ]
