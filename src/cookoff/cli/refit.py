"""`cookoff refit`: train a model's ensemble members on a newer file."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from cookoff.atomic import check_replaceable
from cookoff.automl import TargetRows, describe_degradation, refit_targets
from cookoff.cli.console import print_error, print_message
from cookoff.cli.options import RefitOptions, resolve_model_path
from cookoff.cli.output_directory import find_report, save_with_backup
from cookoff.cli.source_file import (
    SourceFile,
    fill_column_format,
    get_column_format,
    merge_file_formats,
)
from cookoff.cli.training_data import TrainingTable, read_training_tables
from cookoff.columns.parsing.parser import get_parser_kind
from cookoff.io.formats import FileFormat, ReadOptions
from cookoff.io.messages import format_quoted
from cookoff.model.model import Model, combine_models, get_models_by_target, load
from cookoff.report.formatting import format_count, format_file_size, format_metric, format_number
from cookoff.report.sentences import list_fit_warnings

_OPTION_BY_ROLE = {"sample_weight": "weight", "groups": "group", "time": "time"}


def run_refit(options: RefitOptions) -> None:
    path = resolve_model_path(options.model)
    models, out = (
        get_models_by_target(load(path)),
        path if options.out is None else options.out.expanduser(),
    )
    if out.is_dir() or not out.parent.is_dir() or (out.exists() and not out.samefile(path)):
        raise ValueError(f"--out takes a new file in a directory that exists, but got '{out}'.")
    for output in filter(None, (out, find_report(out))):
        check_replaceable(output)
    tables = _read_tables(options, models)
    for message in tables[0].messages:
        print_message(message)
    try:
        refitted = refit_targets(
            models,
            [TargetRows(table.X, table.y, table.line_numbers) for table in tables],
            {role: tables[0].roles.get(option) for role, option in _OPTION_BY_ROLE.items()},
            history_loss_remedy=None if options.force else "give --force",
            date_order=options.date_order,
            time_budget=options.budget,
            n_jobs=options.jobs,
            allowed_targets=_get_real_values(options, models),
        )
    except KeyboardInterrupt:
        raise KeyboardInterrupt("The model is unchanged.") from None

    warnings, results, new_models = [text for table in tables for text in table.warnings], [], {}
    for table, old, new in zip(tables, models.values(), refitted.values(), strict=True):
        if degradation := describe_degradation(old, new):
            warnings.append(f"Target {format_quoted(table.target)}: {degradation}")
            if out.exists() and not options.force:
                raise ValueError(
                    f"{warnings[-1]} '{out}' is unchanged: give --force to replace it, or --out "
                    "with a new file."
                )
        warnings += list_fit_warnings(new.history)
        results.append(_describe_result(table.target, old, new))
        table = replace(table, format=_restore_formats(table.format, old, new))
        new_models[table.target] = table.attach_source(new, options.file_name)
    model = combine_models(new_models)
    backup = save_with_backup(model, out)

    for warning in dict.fromkeys(warnings):
        print_error(f"Warning: {warning}")
    for line in (*results, f"Model:  {out} ({format_file_size(out.stat().st_size)})"):
        print_message(line)
    if backup is not None:
        print_message(f"Backup: {backup}")
    if (report := find_report(out)) is not None:
        model.report(report)  # The old one describes the replaced model.
        print_message(f"Report: {report}")


def _describe_result(target: str, old: Model, new: Model) -> str:
    history, members = new.history, format_count(len(new.ensemble.members), "member")
    return (
        f"Trained {members} for {format_quoted(target)} on "
        f"{format_count(history.training_row_count, 'row')} in {history.seconds:.1f} s. Validation "
        f"{format_metric(history.metric)}: {format_number(history.validation_loss)}, and "
        f"{format_number(old.history.validation_loss)} before."
    )


def _read_tables(options: RefitOptions, models: Mapping[str, Model]) -> list[TrainingTable]:
    """Read the file. The targets, roles and formats of the fit are the defaults of `options`."""
    sources = list(map(_get_source, models.values()))
    targets = options.target or [s.target or name for name, s in zip(models, sources, strict=True)]
    if len(targets) != len(models) or not all(targets):
        raise ValueError(f"Name the model's {format_count(len(models), 'target')} with --target.")
    stored_roles: Mapping[str, Any] = next(iter(models.values())).history.roles
    roles, unknown = {}, []
    for role, option in _OPTION_BY_ROLE.items():
        roles[option] = getattr(options, option) or stored_roles.get(role)
        if role in stored_roles and roles[option] is None:
            unknown.append(f"--{option}")
    if unknown:
        raise ValueError(
            f"The model does not know which column its fit took for {' and '.join(unknown)}. "
            "Name it with that option."
        )
    priority_columns = [*targets, *filter(None, [roles["weight"]])]
    read_options = _apply_stored_format(
        options.to_read_options(), merge_file_formats(sources), priority_columns
    )
    inactive = [n for m in models.values() if m.schema.inactive for n in m.schema.inactive.columns]
    read_options = replace(read_options, may_be_absent=inactive)
    real_values = _get_real_values(options, models)
    return read_training_tables(options.file, read_options, targets, roles, real_values)


def _get_real_values(options: RefitOptions, models: Mapping[str, Model]) -> tuple[float, ...]:
    return *(options.real or ()), *next(iter(models.values())).history.config.allowed_targets


def _get_source(model: Model) -> SourceFile:
    """Return the model's record, with the formats of the columns that an earlier refit left out."""
    source, inactive = SourceFile.from_model(model), model.schema.inactive
    formats = {n: get_column_format(e) for n, e in inactive.encoders.items()} if inactive else {}
    columns = {**formats, **source.format.columns}
    return replace(source, format=replace(source.format, columns=columns))


def _apply_stored_format(
    options: ReadOptions, stored: FileFormat, priority_columns: Sequence[str]
) -> ReadOptions:
    """Return `options` with the column kinds, missing-value codes and formats of `stored`.

    The reader takes one decimal separator and one date order. A column in another format is read
    as text, and parsed by its encoder. `priority_columns` have none, so their format is preferred.
    """
    text_columns = [name for name, column in stored.columns.items() if column.kind == "text"]
    for option in ("decimal", "date_order"):
        formats = {
            n: f for n, c in stored.columns.items() if (f := getattr(c.parse_format, option))
        }
        if getattr(options, option) is None and formats:
            preferred = [formats.pop(name) for name in priority_columns if name in formats]
            chosen = min(preferred or formats.values())
            options = replace(options, **{option: chosen})
            text_columns += [name for name in formats if formats[name] != chosen]
    numeric = [
        name
        for name, column in stored.columns.items()
        if column.has_invalid_values
        and get_parser_kind(column.kind) == "number"
        and name not in text_columns
    ]
    return replace(options, na=(*options.na, *stored.na), categorical=text_columns, numeric=numeric)


def _restore_formats(file_format: FileFormat, old: Model, new: Model) -> FileFormat:
    """Return `file_format` with the formats of `old` wherever the new file determines none."""
    columns = dict(file_format.columns)
    for name, fitted in _get_source(old).format.columns.items():
        if (column := columns.get(name)) is None or fitted.kind == "text":
            continue
        if column.kind == "text" and name in new.schema.encoders:  # See `_apply_stored_format`.
            column = get_column_format(new.schema.encoders[name])
        columns[name] = fill_column_format(
            column.kind, column.parse_format, column.has_invalid_values, fitted
        )
    return replace(file_format, columns=columns)
