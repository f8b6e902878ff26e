"""`cookoff fit`: validate the input, fit and save the model, then test it and write the report."""

import json
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import replace
from dataclasses import dataclass
from typing import Any, TextIO

import numpy as np

from cookoff import automl
from cookoff.atomic import describe_write_errors
from cookoff.cli.console import STDOUT_NAME, print_message
from cookoff.cli.options import FitOptions, parse_bounds, parse_monotone
from cookoff.cli.output_directory import OutputDirectory
from cookoff.cli.training_data import TrainingTable, read_training_tables
from cookoff.columns.schema import Exclusion, Schema
from cookoff.io.cells import find_column, match_names
from cookoff.io.messages import escape_for_terminal, format_quoted
from cookoff.model.model import AnyModel, combine_models, name_target_in_errors
from cookoff.report.details import ReportPart
from cookoff.report.evaluation import predict_test_rows
from cookoff.report.formatting import format_count, format_file_size
from cookoff.report.model_report import build_report_part, list_parse_messages, summarize_model
from cookoff.report.page import write_page
from cookoff.report.predictions import RowLabels
from cookoff.report.summary import to_json
from cookoff.report.terminal import render_text
from cookoff.search.jobs import WorkersLostError
from cookoff.search.journal import JournalMismatchError

CONNECT_TIMEOUT = 10.0
_CLOSE_TIMEOUT = 1.0
_RESUME_HINT = "Give the same command again to resume."


def run_fit(options: FitOptions) -> None:
    stream = sys.stderr if options.as_json else sys.stdout
    config = make_config(options)
    directory = OutputDirectory(
        options.output_directory, force=options.force, continue_run=options.continue_run
    )
    directory.check()
    if options.continue_run:
        directory.check_can_continue(config.time_budget, config.max_trials)
    tables = read_tables(options)
    started, datasets = time.perf_counter(), {}
    for table in tables:
        with name_target_in_errors(table.target if len(tables) > 1 else ""):
            datasets[table.target] = build_dataset(table, options, config)
    # Compiling and connecting do not count against the budget: a resumed run would pay twice.
    setup_seconds = time.perf_counter() - started
    automl.warm_up(config.families)
    with _connect_to_cluster(options.cluster) as client:
        started = time.perf_counter()
        targets = automl.plan_targets(datasets, replace(config, executor=client))
        setup_seconds += time.perf_counter() - started
        with directory.open_run():
            _print_columns(tables, targets[tables[0].target].training_dataset.schema, stream)
            parts = _FitRun(options, tables, targets, directory, stream).execute(setup_seconds)
    with describe_write_errors(STDOUT_NAME):
        print(_render_json(parts, directory) if options.as_json else _render_text(parts))
    size = format_file_size(directory.model_path.stat().st_size)
    print_message(f"Model:  {directory.model_path} ({size})", stream)
    print_message(f"Report: {directory.report_path}", stream)


def make_config(options: FitOptions) -> automl.FitConfig:
    return automl.FitConfig(
        time_budget=options.budget,
        max_trials=options.max_trials,
        requested_families=",".join(options.families) if options.families else None,
        metric=options.metric,
        bounds=None if options.bounds is None else parse_bounds(options.bounds),
        n_jobs=options.jobs,
        run_dir=options.output_directory,
        seed=options.seed,
        verbose=True,
        allowed_targets=tuple(options.real or ()),
        holdout=automl.HoldoutConfig(options.test_size, options.refit),
    )


def read_tables(options: FitOptions) -> list[TrainingTable]:
    if options.baseline and not options.test_size:
        raise ValueError("--baseline is compared on the test rows. Give a --test-size above 0.")
    roles = {"group": options.group, "time": options.time, "weight": options.weight}
    real_values, baselines = options.real or (), options.baseline or ()
    return read_training_tables(
        options.file, options.to_read_options(), options.target, roles, real_values, baselines
    )


def build_dataset(
    table: TrainingTable, options: FitOptions, config: automl.FitConfig
) -> automl.Dataset:
    """Return the dataset of `table`. Raise every error that is known before it is split."""
    names, min_count = table.X.columns, 3 if options.test_size else 2
    for role, name in table.roles.items():
        if role != "weight" and (count := table.X[name].n_unique()) < min_count:
            raise ValueError(
                f"--{role} {format_quoted(name)} has {format_count(count, 'distinct value')}, but "
                "training, validation and the test each need their own. Name another column."
            )
    numeric, categorical, text = (
        match_names(requested or (), names).values()
        for requested in (options.numeric, options.categorical, options.text)
    )
    if conflicts := [name for name in text if name in categorical]:
        raise ValueError(
            f"--categorical and --text both name {format_quoted(conflicts[0])}. Choose one."
        )
    kinds = dict.fromkeys(numeric, "number") | dict.fromkeys(categorical, "category")
    kinds |= dict.fromkeys(text, "text") | dict.fromkeys(table.ignored_columns, "ignore")
    directions = parse_monotone(options.monotone or ())
    dataset = automl.Dataset.from_arguments(
        table.X,
        table.y,
        table.roles.get("weight"),
        groups=table.roles.get("group"),
        time=table.roles.get("time"),
        series=[find_column(name, names, "--series") for name in options.series or ()] or None,
        horizon=options.horizon,
        columns=kinds,
        monotone={find_column(n, names, "--monotone"): sign for n, sign in directions.items()},
        seed=options.seed,
        line_numbers=table.line_numbers,
        date_orders=table.date_orders,
    )
    automl.check_dataset(dataset, config)
    return dataset


@contextmanager
def _connect_to_cluster(address: str | None) -> Iterator[Any]:
    """Yield a Dask client, or None if `address` is None."""
    if address is None:
        yield None
        return
    if not address.strip():
        raise ValueError("--cluster needs a scheduler's address, such as tcp://HOST:8786.")
    try:
        from distributed import Client
    except ImportError:
        raise ValueError(
            "--cluster needs Dask. Install it with: pip install 'dask[distributed]'"
        ) from None
    # Dask logs a traceback for each lost connection, which the command reports in one line.
    for name in ("distributed", "distributed.client"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        client = Client(address, timeout=CONNECT_TIMEOUT, set_as_default=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"No Dask scheduler answers at '{address}' ({error}). Start one, or give its address "
            "as tcp://HOST:PORT."
        ) from error
    try:
        yield client
    finally:
        with suppress(OSError):
            client.close(timeout=_CLOSE_TIMEOUT)


def _print_columns(tables: list[TrainingTable], schema: Schema, stream: TextIO) -> None:
    """Print how the file was parsed, while the user can still stop the run."""
    roles, baselines = tables[0].roles, [name for table in tables for name in table.baselines]
    for message in (*tables[0].messages, *list_parse_messages(schema)):
        print_message(message, stream)
    names_by_kind = {"target": [table.target for table in tables]}
    names_by_kind |= {role: [name] for role, name in roles.items()} | {"baseline": baselines}
    for name, kind in schema.kinds.items():
        if kind != Exclusion.DROPPED or name not in (*roles.values(), *baselines):
            names_by_kind.setdefault(kind, []).append(name)
    print_message("Columns:", stream)
    for kind, names in names_by_kind.items():
        if names:
            print_message(f"  {kind:<10} {', '.join(names)}", stream)


@dataclass
class _FitRun:
    """A fit in an open output directory, which saves the best model so far if it is stopped."""

    options: FitOptions
    tables: list[TrainingTable]
    targets: dict[str, automl.TargetFit]
    directory: OutputDirectory
    stream: TextIO
    is_saved: bool = False

    def execute(self, setup_seconds: float) -> list[ReportPart]:
        try:
            self._fit(setup_seconds)
            self.directory.save_final_model(self._assemble_model())
            self.is_saved = True
            parts = [_evaluate_target(t, self.targets[t.target], self.options) for t in self.tables]
            write_page(self.directory.report_path, parts)
        except KeyboardInterrupt:
            raise KeyboardInterrupt(self._save_partial_model()) from None
        except WorkersLostError:
            raise RuntimeError(f"The workers were lost. {self._save_partial_model()}") from None
        self.directory.finish_run()
        return parts

    def _fit(self, setup_seconds: float) -> None:
        clock = automl.start_clock(self.targets[self.tables[0].target].config, setup_seconds)
        if self.directory.has_checkpoints:
            message = f"Resuming the run in {self.directory.path}, if nothing has changed."
            print_message(message, self.stream)
        try:
            automl.fit_targets(self.targets, clock, raise_on_worker_loss=True)
        except JournalMismatchError as mismatch:
            if not self.options.force:
                raise ValueError(f"{mismatch} --force discards that run.") from None
            message = "The unfinished run had other data or options, and is discarded."
            print_message(message, self.stream)
            self.directory.discard_run()
            self._fit(setup_seconds)

    def _assemble_model(self) -> AnyModel:
        """Return the models that have been fitted so far as one, each with its `SourceFile`."""
        models, token = automl.get_fitted_models(self.targets), self.directory.read_run_token()
        for table in self.tables[: len(models)]:
            model = models[table.target]
            models[table.target] = table.attach_source(model, self.options.file_name, token)
        return combine_models(models)

    def _save_partial_model(self) -> str:
        """Save the best model so far, and return the message for the user."""
        if not automl.get_fitted_models(self.targets):
            return f"There is no new model to save yet. {_RESUME_HINT}"
        path, saved_targets = self.directory.model_path, list(self.targets)
        if not self.is_saved:
            path, saved_targets = self.directory.save_partial_model(self._assemble_model())
        message = f"The best model so far is in {path}, untested."
        if len(self.targets) > 1:
            message += f" {automl.describe_covered_targets(saved_targets, self.targets)}"
        return f"{message} {_RESUME_HINT}"


def _evaluate_target(
    table: TrainingTable, target: automl.TargetFit, options: FitOptions
) -> ReportPart:
    """Evaluate the tested model on the holdout, and add what only the command knows of the file."""
    model, saved_model, holdout = target.tested_model, target.model, target.holdout
    assert model is not None and saved_model is not None
    predictions = None
    if holdout is not None:
        rows = target.dataset.take(holdout.test)
        predictions = predict_test_rows(
            model,
            rows.X,
            rows.y,
            holdout.test_weights,
            holdout.test_groups,
            baselines=table.baselines,
            row_labels=RowLabels("line", table.line_numbers[holdout.test]),
            n_jobs=options.jobs,
        )
    summary = summarize_model(model, predictions, table.target)
    assert summary.data is not None
    data = replace(
        summary.data,
        file=escape_for_terminal(options.file_name),
        rows=table.n_with_target,
        rows_without_target=table.n_without_target,
        target_mean=float(np.average(table.y, weights=table.weights)),
        parse_messages=[*table.messages, *summary.data.parse_messages],
    )
    summary = replace(
        summary,
        data=data,
        split=replace(summary.split, test=_describe_holdout(table, holdout)),
        refitted=saved_model.ensemble is not model.ensemble,
        warnings=[*dict.fromkeys([*table.warnings, *saved_model.history.notes, *summary.warnings])],
        seconds=saved_model.history.seconds,
    )
    return build_report_part(model, summary, predictions, n_jobs=options.jobs)


def _describe_holdout(table: TrainingTable, holdout: automl.Holdout | None) -> str:
    if holdout is None:
        return "No rows were set aside for a test."
    n_rows, n_test, n_duplicates = len(table.y), len(holdout.test), holdout.test_duplicate_count
    rules = [f"the latest by {format_quoted(table.roles['time'])}"] if "time" in table.roles else []
    if "group" in table.roles:
        rules.append(f"with each {format_quoted(table.roles['group'])} on one side")
    elif holdout.test_groups is not None:
        rules.append("with each inferred group on one side")
    rule = ", ".join(rules) or "drawn at random"
    text = f"The test has {n_test:,} of the {n_rows:,} rows, {rule}."
    if n_duplicates:
        text += f" Their duplicates ({format_count(n_duplicates, 'row')}) add to their weight."
    if n_unused := n_rows - len(holdout.train) - n_test - n_duplicates:
        text += f" Keeping the sides apart left {format_count(n_unused, 'row')} on neither."
    return text


def _render_json(parts: list[ReportPart], directory: OutputDirectory) -> str:
    summaries = {part.summary.target: part.summary for part in parts}
    document = to_json(parts[0].summary if len(parts) == 1 else {"targets": summaries})
    paths = {"model": str(directory.model_path), "report": str(directory.report_path)}
    return json.dumps(document | paths)


def _render_text(parts: list[ReportPart]) -> str:
    return "".join(f"\n{render_text(p.summary, p.inspection, p.errors)}\n" for p in parts)
