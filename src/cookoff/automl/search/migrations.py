"""Run directories of earlier releases. No other module of the search knows their formats.

- Version 1 has no row plan. Its header holds digests of the prepared rows and folds.
- Version 2 has other fingerprints, no inferred groups, and no stored test split.
- Version 3 has the current journal, but its other files are not component graphs.
"""

import hashlib
import math
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cookoff.automl.data.dataset import Dataset
from cookoff.automl.data.holdout import Holdout, split_selection
from cookoff.automl.data.preparation import PreparedData, RowPlan
from cookoff.automl.data.training_set import TrainingSet
from cookoff.automl.groups.keys import label_equal_rows
from cookoff.automl.groups.selection import SelectedRows, merge_rows, select_rows
from cookoff.columns.migration import migrate_schema
from cookoff.model.migration import migrate_member
from cookoff.search.journal import StoredRecord, check_header
from cookoff.search.migrations import compute_version_2_fingerprint
from cookoff.serialization.archive import Arrays, Document
from cookoff.splits.row_keys import factorize

type Header = dict[str, Any]

# In version 1, a trial id was its number followed by one digit for its family.
_IDS_PER_NUMBER = 10


def migrate_checkpoint(document: Document, arrays: Arrays, version: int) -> tuple[Document, Arrays]:
    group = document["predictions"]
    arrays[f"{group}/predictions"] = arrays.pop(f"{group}/values").reshape(-1, 1)
    member = migrate_member(document["member"], arrays)
    return {"type": "checkpoint", "arrays": group, "member": member}, arrays


def migrate_row_plan(document: Document, arrays: Arrays, version: int) -> tuple[Document, Arrays]:
    document = {"text_seconds": 0.0, **document, "schema": migrate_schema(document["schema"])}
    arrays["counts"] = arrays["counts"].astype(np.int64)  # Series stored them as floats.
    return _build_root_node("row_plan", document, arrays)


def migrate_holdout(document: Document, arrays: Arrays, version: int) -> tuple[Document, Arrays]:
    return _build_root_node("holdout", document, arrays)


def _build_root_node(type_name: str, fields: Document, arrays: Arrays) -> tuple[Document, Arrays]:
    grouped_arrays = {f"1/{key}": array for key, array in arrays.items()}
    return {**fields, "type": type_name, "arrays": 1}, grouped_arrays


def recover_holdout(stored_header: Header, dataset: Dataset, test_size: float) -> Holdout | None:
    """Return the test split of a version-2 run, unless it split dependent rows or is not found.

    That release merged either none or nearly all duplicate rows before it drew the test rows.
    """
    if stored_header.get("format") != 2:
        return None
    X, all_rows = dataset.schema.encode(dataset.X), np.arange(len(dataset.y))
    groups = select_rows(dataset, X, always_sorted=False).groups
    if groups is not None and groups.labels is not None:
        return None
    duplicates = label_equal_rows(np.column_stack([dataset.y, X]), within=dataset.splitter.time)
    for selected in (
        SelectedRows(all_rows, all_rows, dataset.weights, None),
        merge_rows(dataset, X, duplicates),
    ):
        holdout = split_selection(dataset, selected, test_size)
        if compute_version_2_fingerprint(dataset.take(holdout.train).y) == stored_header["y"]:
            return holdout
    return None


class MigratedJournal(NamedTuple):
    records: list[StoredRecord]
    #: The rows and folds on which the old results remain valid, or None if they were discarded.
    row_plan: RowPlan | None


class RunMigration:
    """Converts the run with `stored_header` to the format of `header`, if that differs.

    `build_header(fingerprint)` returns `header` with another fingerprint function.
    """

    def __init__(
        self, stored_header: Header, header: Header, build_header: Callable[..., Header]
    ) -> None:
        self._stored_header, self._header = stored_header, header
        self._version = stored_header.get("format")
        #: What the stored row plan has the fingerprint of, if it belongs to this run.
        self.old_header = header
        if self._version == 2:
            self.old_header = build_header(compute_version_2_fingerprint) | {"format": 2}

    def migrate_plan(self, plan: RowPlan, dataset: Dataset) -> RowPlan | None:
        """Return `plan` with its inferred groups, or None if its folds split dependent rows."""
        if self._version != 2:
            return plan
        dataset = replace(dataset, known_schema=plan.schema)
        selected = select_rows(dataset, plan.schema.encode(dataset.X), always_sorted=False)
        if (groups := selected.groups) is None:
            return plan
        indices = selected.indices[plan.rows]
        has_duplicates = len(np.unique(indices)) < len(indices)
        if has_duplicates or (groups.has_lookup and groups.labels is not None):
            return None
        labels = None if groups.labels is None else factorize(groups.labels[indices])
        is_common = np.zeros(len(indices), bool)
        return replace(plan, groups=replace(groups, labels=labels, is_common=is_common))

    def migrate_records(
        self,
        path: Path,
        records: list[StoredRecord],
        prepared: PreparedData,
        stored_plan: RowPlan | None,
        derived_keys: Collection[str],
    ) -> MigratedJournal | None:
        """Return None for an unknown version, and raise if the journal is of another run."""
        stored_header, data = self._stored_header, prepared.data
        if self._version == 2:
            # That run's test rows may be unknown, and then so are its training rows.
            derived = {key: stored_header.get(key) for key in derived_keys}
            check_header(path, stored_header, self.old_header | derived)
            records = records if stored_plan else list(map(_discard_result, records))
            return MigratedJournal(records, stored_plan)
        if self._version != 1:
            return None
        _check_version_1_header(path, stored_header, self._header, data)
        has_same_rows = _has_version_1_rows(stored_header, data)
        for index, record in enumerate(records):
            plan = record["job"]["plan"]
            plan.pop("hints", None)
            plan["number"] = record["job"]["trial"] // _IDS_PER_NUMBER
            plan["start"] = plan.pop("from", 0)
            if not has_same_rows or record["error"] or not _has_same_folds(record, data):
                records[index] = _discard_result(record)
        return MigratedJournal(records, prepared.plan if has_same_rows else None)


def _discard_result(record: StoredRecord) -> StoredRecord:
    """Return `record` as a job that was stopped before it began, so that it runs again."""
    return {
        "job": record["job"],
        "loss": None,
        "started": 0.0,
        "finished": 0.0,
        "error": "is from another version",
        "details": {},
        "stopped": True,
    }


def _check_version_1_header(path: Path, stored: Header, header: Header, data: TrainingSet) -> None:
    """Raise if an argument that both headers hold differs."""
    old = stored | {"metric": stored["metric"].rpartition(" ")[0]} | (stored["command"] or {})
    old["monotone"] = {}
    new = {key: value for key, value in header.items() if key in old and key != "format"}
    new["metric"] = data.objective.name.removeprefix("custom ")
    check_header(path, {key: old.get(key) for key in new}, new)


def _has_version_1_rows(stored: Header, data: TrainingSet) -> bool:
    """Return whether the stored losses and checkpoints are valid for `data`."""
    scaler, splitter = data.objective.scaler, data.splitter
    moments = np.array([scaler.mean, scaler.std])
    rows = _compute_digest(data.X, data.n_categories, data.y_standardized, data.weights, moments)
    folds = _compute_digest(splitter.groups, splitter.time, *(p for f in data.folds for p in f))
    # The stored metric ends in the loss of predicting the mean.
    stored_loss = float(stored["metric"].rpartition(" ")[2])
    loss = data.compute_loss(np.zeros((len(data.validation_rows), 1)))
    has_same_digests = (stored["data"], stored["split"]) == (rows, folds)
    return has_same_digests and math.isclose(stored_loss, loss, rel_tol=1e-5)


def _has_same_folds(record: StoredRecord, data: TrainingSet) -> bool:
    """A family that predicts its validation rows leave-one-out may have had any folds."""
    family = data.families[record["job"]["family"]]
    n_folds = len(record["details"]["folds"])
    return data.joins_validation_rows(family) or n_folds == len(data.get_fold_indices(family))


def _compute_digest(*arrays: np.ndarray | None) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        if array is not None:
            digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:32]
