"""`cookoff predict`: stream a file's rows in batches, and append the predictions as columns."""

import math
import shutil
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np
import polars as pl

from cookoff.atomic import describe_write_errors
from cookoff.cli.console import STDOUT_NAME, print_error, print_message
from cookoff.cli.options import PredictOptions, parse_quantile_levels, resolve_model_path
from cookoff.cli.source_file import SourceFile, merge_file_formats
from cookoff.columns.cells import PADDING
from cookoff.columns.drift import DriftMonitor
from cookoff.columns.rows import find_usable_rows
from cookoff.io.cells import match_names
from cookoff.io.formats import FileFormat
from cookoff.io.messages import format_quoted
from cookoff.io.reading import FileTable, read_batches
from cookoff.io.writing import Batch, check_destination, write_batches
from cookoff.model.explanation import select_top_reasons
from cookoff.model.model import Model, get_models_by_target, load
from cookoff.objectives.metrics import RMSE, compute_coverage, compute_r2
from cookoff.objectives.registry import get_report_metric, list_report_metrics
from cookoff.report.formatting import (
    format_count,
    format_fraction,
    format_metric,
    format_number,
    format_r2,
)

_TYPED_SUFFIXES = (".parquet", ".xlsx")
_NUMERAL = r"^[-+]?[0-9.,'’\s]+(?:[eE][-+]?[0-9]+)?$"
# A leading zero, or an integer part that a float or a spreadsheet would round.
_CODE = r"^[-+]?(?:0[0-9]|[0-9]{16})"
_DATE_PART = r"[0-9]+|\p{L}{3,}"
_NANOSECONDS = r"[.,][0-9]{7}"


def run_predict(options: PredictOptions) -> None:
    model_path, out = resolve_model_path(options.model), options.out or "-"
    levels = [] if options.quantiles is None else parse_quantile_levels(options.quantiles)
    if out != "-" and (out_path := Path(out).expanduser()).is_file():
        for path in (model_path, Path(options.file).expanduser()):
            if path.is_file() and out_path.samefile(path):
                raise ValueError(f"--out would overwrite the input '{path}'. Name another file.")
    check_destination(out)
    models = get_models_by_target(load(model_path))
    targets = [_TargetPredictor(name, model, options, levels) for name, model in models.items()]
    predictor = _FilePredictor(targets, options, out)
    file_format, batches = predictor.open_input()
    write = partial(
        write_batches,
        predictor.predict_batches(batches),
        separator=file_format.separator,
        decimal=file_format.decimal,
    )
    if out != "-":
        write(out)
    elif options.strict:  # Nothing may be printed before the last batch has passed.
        with describe_write_errors(STDOUT_NAME), tempfile.TemporaryFile() as buffer:
            write(cast(BinaryIO, buffer))
            buffer.seek(0)
            shutil.copyfileobj(buffer, sys.stdout.buffer)
            sys.stdout.flush()
    else:
        with describe_write_errors(STDOUT_NAME):
            write(out)
    predictor.print_summary()


class _FilePredictor:
    """Turns the batches of the input file into those of the output file."""

    def __init__(self, targets: list[_TargetPredictor], options: PredictOptions, out: str) -> None:
        self._targets, self._options, self._out = targets, options, out
        self._messages: list[str] = []
        #: The output names of the input columns whose names the new columns take.
        self._renamed: dict[str, str] = {}
        #: For Parquet and Excel: the output types of the columns that the model parses.
        self._dtypes: dict[str, pl.DataType] = {}
        self._n_rows = 0
        self._is_weighted = False

    def open_input(self) -> tuple[FileFormat, Iterator[FileTable]]:
        """Return the file's format and batches. The first batch determines the output columns."""
        sources, options = [target.source for target in self._targets], self._options
        optional = [name for s in sources for name in (s.target, s.weight) if name is not None]
        stored = merge_file_formats(sources)
        batches = read_batches(options.file, stored, options.to_read_options(), optional=optional)
        head = list(islice(batches, 2))
        first = head[0]
        self._is_weighted = sources[0].weight in first.frame.columns
        input_names = set(first.raw_frame.columns)
        for name in self._predict(first.frame.clear(), first.is_data.clear()).columns:
            if name in input_names:
                self._renamed[name] = f"{name}_input"
                while self._renamed[name] in input_names:
                    self._renamed[name] += "_"
        if self._out.lower().endswith(_TYPED_SUFFIXES):
            for name, dtype in first.frame.schema.items():
                if dtype != pl.String and stored.columns[name].kind != "empty":
                    # A later batch may need the wider type.
                    self._dtypes[name] = _widen_dtype(dtype) if len(head) > 1 else dtype
        return first.format, chain(head, batches)

    def predict_batches(self, batches: Iterator[FileTable]) -> Iterator[Batch]:
        """Yield the output. `--strict` raises after the last batch, to name all of the drift."""
        for batch in batches:
            self._messages = batch.messages
            self._n_rows += batch.frame.height - int(batch.is_empty.sum())
            data_rows = batch.frame.filter(batch.is_data)
            for target in self._targets if data_rows.height else []:
                target.drift.add(data_rows)
            if not (self._options.strict and self._list_drift_warnings()):
                cells = pl.DataFrame(
                    {self._renamed.get(c.name, c.name): c for c in batch.raw_frame}
                )
                predictions = self._predict(batch.frame, batch.is_data)
                predictions = predictions.select(pl.when(~batch.is_empty).then(pl.all()))
                yield Batch(cells.hstack(predictions), self._select_typed_values(batch))
        if self._options.strict and (warnings := self._list_drift_warnings()):
            raise ValueError(f"{' '.join(warnings)} With --strict, nothing was written.")

    def print_summary(self) -> None:
        stream = sys.stderr if self._out == "-" else sys.stdout
        for message in self._messages:
            print_message(message, stream)
        for names in self._renamed.items():
            old, new = map(format_quoted, names)
            print_error(f"Warning: The input column {old} is written as {new}.")
        for warning in self._list_drift_warnings():
            print_error(f"Warning: {warning}")
        for source, scores in ((t.source, t.scores) for t in self._targets if t.scores.n_rows):
            weighted = f", weighted by {format_quoted(source.weight)}," * self._is_weighted
            text = (
                f"Scored against {format_quoted(source.target)}{weighted} on {scores.describe()}."
            )
            print_message(text, stream)
        if self._out != "-":
            print_message(f"Wrote {format_count(self._n_rows, 'prediction')} to {self._out}.")

    def _list_drift_warnings(self) -> list[str]:
        return list(dict.fromkeys(text for t in self._targets for text in t.drift.findings))

    def _select_typed_values(self, batch: FileTable) -> dict[str, pl.Series]:
        """Return `Batch.values` for the text columns that the model reads as another type."""
        values = {}
        for name, input_name in match_names(self._dtypes, batch.raw_frame.columns).items():
            if (cells := batch.raw_frame[input_name]).dtype == pl.String:
                # A batch lacks the target if that cannot be parsed.
                parsed = batch.frame.get_column(name, default=cells.clear(len(cells)))
                exact = select_exact_values(cells, parsed.cast(self._dtypes[name], strict=False))
                values[self._renamed.get(input_name, input_name)] = exact
        return values

    def _predict(self, frame: pl.DataFrame, is_data: pl.Series) -> pl.DataFrame:
        return pl.DataFrame([c for target in self._targets for c in target.predict(frame, is_data)])


class _TargetPredictor:
    """Computes one target's new columns, and its errors if the file has that target."""

    def __init__(
        self, name: str, model: Model, options: PredictOptions, levels: list[float]
    ) -> None:
        self._suffix, self._model, self._options = name and f"_{name}", model, options
        self.source, self.scores = SourceFile.from_model(model), RunningScores(model.history.metric)
        self._levels = {f"quantile_{level}": level for level in levels}
        if options.interval is not None:
            lower, upper = model.interval_levels(options.interval)
            self._levels = {"lower": lower, "upper": upper, **self._levels}
        # No reader parses the dates inside strings, so the schema takes `--date-order` for those.
        schema = model.schema.replace_embedded_date_order(options.date_order)
        self.drift = DriftMonitor(schema)
        # `drift` rejects invalid cells in the data rows. In a total or a footnote they are missing.
        self._lenient_schema = schema.allow_invalid_values()

    def predict(self, frame: pl.DataFrame, is_data: pl.Series) -> pl.DataFrame:
        """Return the new columns for `frame`, and score the rows where `is_data` is true."""
        model, n_jobs, levels = self._model, self._options.jobs, list(self._levels.values())
        encoded = np.empty((0, len(model.schema.features)))
        predictions, quantiles = np.empty(0), np.empty((0, len(levels)))
        if frame.height:
            encoded = self._lenient_schema.encode(frame)
            estimates = model.estimate_encoded(encoded, n_jobs=n_jobs)
            predictions = estimates[:, 0]
            if levels:
                quantiles = model.predict_quantiles_encoded(
                    encoded, estimates, levels, n_jobs=n_jobs
                )
        if (actual := _read_floats(frame, self.source.target)) is not None:
            weights = _read_floats(frame, self.source.weight)
            weights = np.ones(len(actual)) if weights is None else weights
            bounds = None if self._options.interval is None else quantiles[:, :2]
            self.scores.add(np.where(is_data, actual, np.nan), predictions, weights, bounds)
        quantile_columns = dict(zip(self._levels, quantiles.T, strict=True))
        columns = pl.DataFrame({"prediction": predictions, **quantile_columns})
        if n_reasons := self._options.reasons:
            effects = model.explain_encoded(encoded, n_jobs=n_jobs)
            columns = columns.hstack(select_top_reasons(effects, n_reasons))
        return columns.rename(lambda name: name + self._suffix)


class RunningScores:
    """The errors of predictions, accumulated over batches."""

    def __init__(self, metric: str) -> None:
        self._metrics = list_report_metrics(get_report_metric(metric))
        self._batches: list[dict[str, float]] = []
        self.n_rows = 0

    def add(
        self,
        actual: np.ndarray,
        predicted: np.ndarray,
        weights: np.ndarray,
        bounds: np.ndarray | None = None,
    ) -> None:
        if not (mask := find_usable_rows(actual, weights)).any():
            return
        actual, predicted, weights = actual[mask], predicted[mask], weights[mask]
        # A metric is dropped once a target is outside its domain, as 0 is for MAPE.
        self._metrics = [
            m for m in self._metrics if m.clips_targets or not m.find_invalid_targets(actual).any()
        ]
        batch = {metric.name: metric(actual, predicted, weights) for metric in self._metrics}
        if bounds is not None:
            batch["coverage"] = compute_coverage(actual, bounds[mask], weights)
        mean = np.average(actual, weights=weights)
        batch |= {"mean": mean, "std": RMSE(actual, mean, weights), "weight": weights.sum()}
        self._batches.append(batch)
        self.n_rows += len(actual)

    def compute_scores(self) -> dict[str, float]:
        batches = {key: np.array([b[key] for b in self._batches]) for key in self._batches[-1]}
        weights = batches["weight"]
        scores = {m.name: m.aggregate_errors(batches[m.name], weights) for m in self._metrics}
        # The law of total variance. A variance of the size of rounding errors gives no R2.
        mean = np.average(batches["mean"], weights=weights)
        within = RMSE.aggregate_errors(batches["std"], weights)
        if (std := math.hypot(within, RMSE(batches["mean"], mean, weights))) > 1e-14 * abs(mean):
            scores["r2"] = compute_r2(scores["rmse"], std)
        if "coverage" in batches:
            scores["coverage"] = np.average(batches["coverage"], weights=weights)
        return scores

    def describe(self) -> str:
        scores = self.compute_scores()
        parts = [f"{format_metric(m.name)} {format_number(scores[m.name])}" for m in self._metrics]
        if "r2" in scores:
            parts.append(f"R2 {format_r2(scores['r2'])}")
        if "coverage" in scores:
            parts.append(f"{format_fraction(scores['coverage'], 1)} inside the interval")
        return f"{format_count(self.n_rows, 'row')}: {', '.join(parts)}"


def select_exact_values(cells: pl.Series, values: pl.Series) -> pl.Series:
    """Return `values`, parsed from the strings `cells`, with null where parsing lost information.

    "12.50" is the number 12.5, but "12 kg", "007", "2024-Q1" and "unknown" have no exact value.
    """
    text = cells.str.strip_chars(PADDING)
    if values.dtype.is_numeric():
        # The reader gives null for a missing-value code such as -999.
        values = values.fill_null(text.cast(values.dtype, strict=False))
        is_exact = text.str.contains(_NUMERAL) & ~text.str.contains(_CODE)
    elif values.dtype == pl.Boolean:
        is_exact = text.str.to_lowercase() == values.cast(pl.String)
    elif getattr(values.dtype, "time_zone", None):  # The conversion to UTC dropped the offsets.
        return values.clear(len(values))
    else:
        min_part_count = 2 if values.dtype == pl.Time else 3
        is_exact = text.str.count_matches(_DATE_PART) >= min_part_count
        is_exact &= ~text.str.contains(_NANOSECONDS)
    return values.set(~is_exact.fill_null(False), None)


def _read_floats(frame: pl.DataFrame, name: str | None) -> np.ndarray | None:
    if name is None or name not in frame.columns:
        return None
    return frame[name].cast(pl.Float64, strict=False).to_numpy()


def _widen_dtype(dtype: pl.DataType) -> pl.DataType:
    if dtype.is_numeric():
        return pl.Float64()
    return pl.Datetime("us") if dtype == pl.Date else dtype
