"""A run directory: the journal, the rows and folds, and checkpoints of the ensemble candidates."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from cookoff.automl.config import FitConfig
from cookoff.automl.data.dataset import Dataset
from cookoff.automl.data.holdout import Holdout
from cookoff.automl.data.preparation import PreparedData, RowPlan
from cookoff.automl.ensemble.selection import Candidate
from cookoff.automl.groups.selection import RowGroups
from cookoff.automl.search import migrations
from cookoff.automl.search.trial import TrialOutput
from cookoff.columns.schema import Schema
from cookoff.search.fingerprint import compute_fingerprint
from cookoff.search.jobs import Job, JobRecord
from cookoff.search.journal import Journal, StoredRecord, open_journal, read_header
from cookoff.serialization.archive import ModelFileError
from cookoff.serialization.component import (
    Migration,
    State,
    StateReader,
    load_component,
    save_component,
)
from cookoff.serialization.registry import is_registered
from cookoff.splits.splitter import Fold

#: The version of the journal. Every other file in the directory states its own.
JOURNAL_FORMAT = 3
JOURNAL_NAME = "journal.jsonl"
_CHECKPOINTS = "checkpoints"
_ROW_PLAN_NAME = "rows.plan"
_HOLDOUT_NAME = "test-{}.plan"
_CHECKPOINT_SUFFIX = ".member"
# Keys of the journal's header.
_DATA_KEYS = ("X", "y", "sample_weight", "groups", "time")
_HOLDOUT_KEYS = (*_DATA_KEYS, "series", "horizon", "columns", "seed", "test_size")


def read_stored_seed(run_directory: Path) -> int | None:
    return read_header(run_directory / JOURNAL_NAME).get("seed")


def get_target_directory(run_directory: Path, target_index: int) -> Path:
    """The first of several targets uses `run_directory` itself."""
    return run_directory / f"target-{target_index + 1}" if target_index else run_directory


def list_target_directories(run_directory: Path) -> list[Path]:
    return list(takewhile(Path.is_dir, (get_target_directory(run_directory, i) for i in count())))


def list_checkpoints(directory: Path) -> list[Path]:
    return list((directory / _CHECKPOINTS).glob(f"[0-9]*-[0-9]*{_CHECKPOINT_SUFFIX}"))


def list_checkpoint_files(directory: Path) -> list[Path]:
    """Return the checkpoints, the stored test splits and the row plan."""
    holdouts = (directory / _CHECKPOINTS).glob(_HOLDOUT_NAME.format("*"))
    return [*list_checkpoints(directory), *holdouts, directory / _CHECKPOINTS / _ROW_PLAN_NAME]


def discard_run(run_directory: Path) -> None:
    """Delete the journals and checkpoint files of all targets, and nothing else."""
    for directory in reversed(list_target_directories(run_directory)):
        for path in [directory / JOURNAL_NAME, *list_checkpoint_files(directory)]:
            path.unlink(missing_ok=True)
        with suppress(OSError):  # It is absent, or contains the user's files.
            (directory / _CHECKPOINTS).rmdir()


def restore_holdout(dataset: Dataset, config: FitConfig, holdout: Holdout) -> Holdout:
    """Return the test split that the run directory holds for `dataset`, or else store `holdout`.

    A later release may draw other rows, and would then test a resumed model on its training rows.
    """
    if config.run_dir is None:
        return holdout
    header = _build_header(dataset, config, {}, compute_fingerprint)
    name = _HOLDOUT_NAME.format(compute_fingerprint([header[key] for key in _HOLDOUT_KEYS]))
    path = config.run_dir / _CHECKPOINTS / name
    if path.exists():
        return _load_file(path, _StoredHoldout, migrations.migrate_holdout, dataset=dataset).holdout
    stored_header = read_header(config.run_dir / JOURNAL_NAME)
    holdout = migrations.recover_holdout(stored_header, dataset, header["test_size"]) or holdout
    path.parent.mkdir(parents=True, exist_ok=True)
    save_component(path, _StoredHoldout(holdout))
    return holdout


class RunDirectory:
    """Without `config.run_dir` it stores nothing, and its journal stays in memory."""

    def __init__(self, dataset: Dataset, config: FitConfig) -> None:
        self.journal = Journal()
        self.warnings: list[str] = []
        #: The time budget with which the run was started.
        self.first_budget: float | None = None
        self._dataset, self._path = dataset, config.run_dir
        self._checkpoint_directory = (self._path or Path()) / _CHECKPOINTS
        self._saved_paths: set[Path] = set()
        self._retained_paths: set[Path] = set()
        self._row_plan: RowPlan | None = None
        if self._path is not None:
            stored_header = read_header(self._path / JOURNAL_NAME)
            build_header = partial(_build_header, dataset, config, stored_header)
            self._header = build_header(compute_fingerprint)
            self._migration = migrations.RunMigration(stored_header, self._header, build_header)
            self.first_budget = self._header["time_budget"]

    def load_row_plan(self) -> RowPlan | None:
        """Return the rows and folds of the run that this one resumes, if they are usable."""
        path, dataset = self._checkpoint_directory / _ROW_PLAN_NAME, self._dataset
        if self._path is not None and path.exists():
            stored = _load_file(path, _StoredRowPlan, migrations.migrate_row_plan)
            # A migration rewrites this file before the journal, and may be killed in between.
            if stored.run in map(compute_fingerprint, (self._header, self._migration.old_header)):
                self._row_plan = self._migration.migrate_plan(stored.plan, dataset)
        return self._row_plan

    @contextmanager
    def open(self, prepared: PreparedData) -> Iterator[None]:
        """Lock the directory and open its journal. Raise if it belongs to another run."""
        if self._path is None:
            yield
            return
        self._data, journal_path = prepared.data, self._path / JOURNAL_NAME
        # With a test split, the training rows change with the seed and the columns.
        derived_keys = _DATA_KEYS if "test_size" in self._header else ()

        def migrate(header: dict[str, Any], old: list[StoredRecord]) -> list[StoredRecord] | None:
            migrated = self._migration.migrate_records(
                journal_path, old, prepared, self._row_plan, derived_keys
            )
            if migrated is None:
                return None
            if migrated.row_plan is None:
                self._archive_checkpoints(f".v{header['format']}")
            else:
                self._save_row_plan(migrated.row_plan)
            return migrated.records

        with open_journal(
            journal_path, self._header, migration=migrate, derived_keys=derived_keys
        ) as self.journal:
            # A checkpoint needs a record and the stored folds. Any other was being written when a
            # run was killed, or belongs to another run.
            valid = {self._get_path(r.job) for r in self.journal.records if self._row_plan}
            existing = set(list_checkpoints(self._path))
            temporary = self._checkpoint_directory.glob(f".*{_CHECKPOINT_SUFFIX}.*.tmp")
            for path in [*existing - valid, *temporary]:
                path.unlink()
            self._saved_paths, self._retained_paths = existing & valid, existing & valid
            if self._row_plan is None:
                self._save_row_plan(prepared.plan)
            yield

    def save_checkpoint(self, job: Job, output: TrialOutput) -> None:
        if self._path is not None and all(is_registered(m.predictor) for m in output.member.models):
            save_component(self._get_path(job), output)
            self._saved_paths.add(self._get_path(job))

    def retain_checkpoints(self, candidates: Iterable[Candidate]) -> None:
        """Save `candidates`, and delete all checkpoints except theirs and the previous call's.

        The previous call's are needed until the newest record is in the journal.
        """
        by_path = {self._get_path(candidate.record.job): candidate for candidate in candidates}
        for path in self._saved_paths - self._retained_paths - by_path.keys():
            path.unlink(missing_ok=True)
            self._saved_paths.remove(path)
        for path in by_path.keys() - self._saved_paths:
            self.save_checkpoint(by_path[path].record.job, by_path[path].output)
        self._retained_paths = set(by_path)

    def has_checkpoint(self, job: Job) -> bool:
        return self._get_path(job) in self._saved_paths

    def load_checkpoint(self, job: Job) -> TrialOutput | None:
        if not self.has_checkpoint(job):
            return None
        return _load_file(
            self._get_path(job),
            TrialOutput,
            migrations.migrate_checkpoint,
            feature_count=self._data.X.shape[1],
            shape=(len(self._data.validation_rows), self._data.objective.n_outputs),
        )

    def load_result(self, job: Job) -> tuple[JobRecord, TrialOutput | None] | None:
        """Return the resumed run's result for `job`, if it failed or has a checkpoint."""
        for record in reversed(self.journal.records):
            is_same_job = replace(record.job, plan=job.plan, params=job.params) == job
            if is_same_job and not record.stopped and (record.error or self.has_checkpoint(job)):
                return record, None if record.error else self.load_checkpoint(job)
        return None

    def _archive_checkpoints(self, suffix: str) -> None:
        self.warnings.append(
            "The run directory is from an earlier release, which had other rows or folds. Its "
            f"trials' parameters are tried again, and its files are kept with the suffix {suffix}."
        )
        directory = self._checkpoint_directory
        for path in [*list_checkpoints(directory.parent), *directory.glob(_ROW_PLAN_NAME)]:
            directory.with_suffix(suffix).mkdir(exist_ok=True)
            path.replace(directory.with_suffix(suffix) / path.name)

    def _save_row_plan(self, plan: RowPlan) -> None:
        self._checkpoint_directory.mkdir(exist_ok=True)
        stored = _StoredRowPlan(plan, compute_fingerprint(self._header))
        save_component(self._checkpoint_directory / _ROW_PLAN_NAME, stored)
        self._row_plan = plan

    def _get_path(self, job: Job) -> Path:
        return self._checkpoint_directory / f"{job.trial}-{job.rung}{_CHECKPOINT_SUFFIX}"


def _load_file[T](path: Path, component_type: type[T], migrate: Migration, **context: Any) -> T:
    try:
        return load_component(path, component_type, migrate, **context)
    except ModelFileError as error:
        raise ModelFileError(f"{error} Delete that file to resume without it.") from error


def _build_header(
    dataset: Dataset,
    config: FitConfig,
    stored_header: dict[str, Any],
    fingerprint: Callable[..., str],
) -> dict[str, Any]:
    """Describe the user's arguments, under their public names, and nothing derived from them."""
    X, splitter, metric = dataset.X, dataset.splitter, config.metric
    values: Any = X.matrix
    if X.sparse is not None:
        values = X.sparse.shape, X.sparse.indptr, X.sparse.indices, X.sparse.data
    elif values is None:
        indices = (i for i, name in enumerate(X.names) if dataset.columns.get(name) != "ignore")
        values = {X.names[index]: X.get_series(index) for index in indices}
    header = {
        "format": JOURNAL_FORMAT,
        "X": fingerprint(values),
        "y": fingerprint(dataset.y),
        "sample_weight": fingerprint(dataset.weights),
        "groups": fingerprint(splitter.groups),
        "time": fingerprint(splitter.time),
        "series": dataset.series and list(dataset.series),
        "horizon": dataset.horizon,
        "cv": fingerprint(splitter.make_folds(len(dataset.y)))
        if splitter.is_user_defined
        else splitter.n_folds,
        "columns": fingerprint(dataset.columns),
        "monotone": dict(dataset.monotone),
        "time_budget": config.time_budget,
        "max_trials": config.max_trials,
        "families": [
            f"{f.name} {fingerprint(*f.identity)}" if hasattr(f, "identity") else f.name
            for f in config.families
        ],
        "metric": metric if isinstance(metric, str) else fingerprint(metric),
        "options": vars(config.options),
        "seed": config.seed,
        **(config.holdout.get_identity(dataset) if config.holdout else {}),
    }
    # A larger limit continues the run, whose header keeps the first value.
    for key in ("time_budget", "max_trials"):
        if (first_limit := stored_header.get(key)) and first_limit <= (header[key] or 0):
            header[key] = first_limit
    return header


@dataclass(frozen=True)
class _StoredRowPlan:
    type_name: ClassVar[str] = "row_plan"
    plan: RowPlan
    #: The fingerprint of the journal's header.
    run: str

    def get_state(self) -> State:
        plan = self.plan
        state = {
            "run": self.run,
            "schema": plan.schema,
            "rows": plan.rows,
            "counts": plan.counts,
            "weights": plan.weights,
            "folds": len(plan.folds),
            "text_seconds": plan.text_seconds,
            "ahead": plan.lead_times,
            "seconds": plan.core_seconds,
        }
        # The training and validation rows of fold k are the arrays 2k and 2k + 1.
        parts = (rows.astype(np.int32) for fold in plan.folds for rows in fold)
        state |= {str(index): rows for index, rows in enumerate(parts)}
        if (groups := plan.groups) is not None:
            state["groups"], state["is_common"] = groups.labels, groups.is_common
            state["key_columns"], state["has_lookup"] = groups.key_columns, groups.has_lookup
            state["has_chance_matches"] = groups.has_chance_matches
        return state

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        rows, groups = state.read_array("rows", np.int64, None), None
        parts = [
            state.read_array(str(index), np.int32, None, within=(0, len(rows) - 1)).astype(np.int64)
            for index in range(2 * state.read_field("folds", int))
        ]
        if state.has("is_common"):
            groups = RowGroups(
                _read_optional_integers(state, "groups", len(rows)),
                state.read_array("is_common", np.bool_, len(rows)),
                state.read_field("key_columns", tuple[str, ...]),
                state.read_field("has_chance_matches", bool),
                state.read_field("has_lookup", bool),
            )
        plan = RowPlan(
            state.read_child("schema", Schema),
            rows,
            state.read_array("counts", np.int64, len(rows)),
            state.read_array("weights", np.float64, len(rows)),
            list(map(Fold, parts[::2], parts[1::2], strict=True)),
            state.read_field("text_seconds", float),
            _read_optional_integers(state, "ahead", len(rows)),
            state.read_field("seconds", float),
            groups,
        )
        return cls(plan, state.read_field("run", str))


@dataclass(frozen=True)
class _StoredHoldout:
    type_name: ClassVar[str] = "holdout"
    holdout: Holdout

    def get_state(self) -> State:
        keys = "train", "test", "weights", "duplicates", "groups", "repeats_keys"  # In field order.
        return dict(zip(keys, self.holdout, strict=True))

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        index_range = 0, len(state.context["dataset"].y) - 1
        test = state.read_array("test", np.int64, None, within=index_range)
        holdout = Holdout(
            state.read_array("train", np.int64, None, within=index_range),
            test,
            state.read_array("weights", np.float64, len(test)),
            state.read_field("duplicates", int),
            _read_optional_integers(state, "groups", len(test)),
            state.read_field("repeats_keys", bool),
        )
        return cls(holdout)


def _read_optional_integers(state: StateReader, key: str, length: int) -> np.ndarray | None:
    return state.read_array(key, np.int64, length) if state.has(key) else None
