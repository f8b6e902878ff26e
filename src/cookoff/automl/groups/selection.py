"""Merge duplicate rows, then weight and split the rows by their inferred groups."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cookoff.automl.data.dataset import MIN_ROWS, Dataset
from cookoff.automl.groups.inference import InferredGroups, encode_columns, infer_groups
from cookoff.automl.groups.keys import select_first_rows
from cookoff.splits.row_keys import factorize, hash_rows
from cookoff.splits.splitter import Fold, Splitter

# A group has its full weight up to the size at this quantile: it is still only one observation.
_TYPICAL_SIZE_QUANTILE = 0.9
# A group of more than this many times that size is common: new rows will match it.
_COMMON_SIZE_FACTOR = 4
# With fewer rows that share a group, the leak is smaller than what families gain from
# leave-one-out validation.
_MIN_GROUPED_FRACTION = 0.05


@dataclass(frozen=True)
class RowGroups:
    """The inferred groups of the selected rows."""

    #: None if, with duplicates merged, the rows are independent enough.
    labels: np.ndarray | None
    #: These rows train in every fold: held out, one such group would decide the error.
    is_common: np.ndarray
    #: As in `InferredGroups`.
    key_columns: tuple[str, ...]
    has_chance_matches: bool
    #: If True, the search's folds keep groups whole. If False, only the test and a second
    #: validation do.
    has_lookup: bool = True

    @property
    def count(self) -> int:
        return len(self.is_common) if self.labels is None else int(self.labels.max()) + 1


class SelectedRows(NamedTuple):
    #: One row of each set of duplicates, and every other row.
    rows: np.ndarray
    #: For each row of the table, the index in `rows` of its representative.
    indices: np.ndarray
    weights: np.ndarray
    groups: RowGroups | None


def select_rows(dataset: Dataset, X: np.ndarray, *, always_sorted: bool) -> SelectedRows:
    """Infer the groups of `dataset`, whose encoded rows are `X`, and merge its duplicates.

    With groups or `always_sorted`, the order of the result does not depend on that of the table.
    """
    splitter, all_rows = dataset.splitter, np.arange(len(X))
    columns, inferred = encode_columns(dataset.schema, dataset.X, X), None
    # Temporal splits keep equal times together, and match earlier rows just as new rows will.
    if splitter.time is None:
        inferred = infer_groups(
            columns,
            dataset.y,
            min_groups=max(MIN_ROWS, splitter.n_folds or 0),
            allow_partial_key=splitter.is_independent,
        )
    if inferred is None and not always_sorted:
        return SelectedRows(all_rows, all_rows, dataset.weights, None)

    merged = merge_rows(dataset, columns.values, inferred.duplicates if inferred else all_rows)
    if inferred is None:
        return merged
    factors, groups = _compute_group_weights(inferred, merged.rows, dataset)
    return merged._replace(weights=factors * merged.weights, groups=groups)


def merge_rows(dataset: Dataset, values: np.ndarray, duplicates: np.ndarray) -> SelectedRows:
    """Return one row for each label of `duplicates`, with the weight of them all."""
    rows = _order_rows(dataset, values, duplicates)
    indices = np.argsort(duplicates[rows])[duplicates]
    return SelectedRows(rows, indices, np.bincount(indices, dataset.weights), None)


def restrict_splitter(
    splitter: Splitter, rows: np.ndarray, row_count: int, groups: RowGroups | None
) -> Splitter:
    """Return the search's splitter of `rows`, out of `row_count`, with their inferred `groups`."""
    if groups is None or groups.labels is None or not groups.has_lookup:
        return splitter.select_rows(rows, row_count)
    return Splitter(groups.labels, cv=splitter.n_folds, seed=splitter.seed)


def split_rows(
    splitter: Splitter,
    row_count: int,
    groups: RowGroups | None,
    make_folds: Callable[[Splitter, int], list[Fold]],
) -> list[Fold]:
    """Return `make_folds` of the other rows, with the common ones added to each training set."""
    if groups is None or not groups.is_common.any():
        return make_folds(splitter, row_count)
    common, rest = np.flatnonzero(groups.is_common), np.flatnonzero(~groups.is_common)
    folds = make_folds(splitter.select_rows(rest, row_count), len(rest))
    return [Fold(np.union1d(rest[train], common), rest[valid]) for train, valid in folds]


def _compute_group_weights(
    inferred: InferredGroups, rows: np.ndarray, dataset: Dataset
) -> tuple[np.ndarray, RowGroups]:
    """Return the factor for the weight of each of `rows`, and their groups."""
    splitter = dataset.splitter
    # The user's groups or folds govern the splits, and only duplicates are merged across them.
    labels = inferred.labels if splitter.is_independent else inferred.duplicates
    group_sizes, labels = np.bincount(labels), labels[rows]
    typical_size = np.quantile(group_sizes, _TYPICAL_SIZE_QUANTILE, method="higher")
    sizes = group_sizes[labels]
    if not inferred.has_lookup:  # The search is for known groups, where every row counts.
        typical_size = sizes.max()
    is_common = (sizes > _COMMON_SIZE_FACTOR * typical_size) & splitter.is_independent
    # Where no lookup will predict a common row, the models must learn it.
    keeps_weight = is_common & (bool(dataset.requirements) or not inferred.key_columns)
    factors = np.where(keeps_weight, 1, np.minimum(1, typical_size / sizes))
    is_grouped = np.bincount(labels)[labels] > 1
    in_row_order = np.argsort(np.argsort(select_first_rows(labels)))[labels]
    return factors, RowGroups(
        factorize(in_row_order) if is_grouped.mean() >= _MIN_GROUPED_FRACTION else None,
        is_common,
        inferred.key_columns,
        inferred.has_chance_matches,
        inferred.has_lookup,
    )


def _order_rows(dataset: Dataset, values: np.ndarray, duplicates: np.ndarray) -> np.ndarray:
    """Return one row for each label of `duplicates`, in the order of the rows' hashes."""
    row_count, splitter = len(values), dataset.splitter
    first_fold, split_codes = np.full(row_count, -1), np.zeros(row_count, np.int64)
    user_folds = splitter.make_folds(row_count) if splitter.is_user_defined else []
    for index, fold in enumerate(user_folds):
        split_codes = 3 * split_codes % (2**50 - 27)
        split_codes[fold.train] += 1
        split_codes[fold.valid] += 2
        first_fold[fold.valid[first_fold[fold.valid] < 0]] = index
    labels = [each for each in (splitter.groups, splitter.time) if each is not None]
    hashes = hash_rows(np.column_stack([split_codes, *labels, dataset.y])) * np.uint64(3)
    # The lowest hash represents its duplicates, so no group or fold is favored.
    rows = np.lexsort([dataset.weights, hashes ^ hash_rows(values)])
    rows = rows[np.sort(select_first_rows(duplicates[rows]))]
    # By fold, since a user's folds may imply a temporal order.
    return rows[np.argsort(first_fold[rows], kind="stable")]
