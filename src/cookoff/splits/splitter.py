"""One object that makes every split of the rows: the test set, the folds and the inner folds."""

import copy
import heapq
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple, Self

import numpy as np

from cookoff.columns.rows import check_length
from cookoff.splits.row_keys import encode_groups, encode_times, factorize

_HOLDOUT_FRACTION = 0.2
# Validation in time covers only the newest rows, since older folds would have too little training.
_TIME_VALIDATION_FRACTION = 0.35
# With groups and time, the fraction of training rows that may be dropped to hold their groups out.
_MAX_DROPPED_FRACTION = 0.3
# The largest groups are assigned one by one. The rest are small enough to be assigned in bulk.
_GREEDY_GROUP_COUNT = 1000


class Fold(NamedTuple):
    """Row indices, as int64. With time or a user's splitter, some rows may be in neither."""

    train: np.ndarray
    valid: np.ndarray


@dataclass(frozen=True, eq=False)
class InnerFolds:
    """A partition of training rows for cross-fitting, in which no row sees its own fold."""

    #: The fold of each row, from 0.
    ids: np.ndarray
    #: Whether the folds are in time order, so that a row sees only earlier ones.
    is_ordered: bool = False
    #: Whether the rows are exchangeable.
    is_independent: bool = True

    @classmethod
    def shuffle(cls, n_rows: int, seed: int, n_folds: int = 8) -> Self:
        return cls(np.random.default_rng(seed).permutation(n_rows) % n_folds)

    @cached_property
    def rows(self) -> list[np.ndarray]:
        """The row indices of each fold."""
        return [np.flatnonzero(self.ids == fold) for fold in range(self.ids.max() + 1)]

    def get_training_mask(self, fold: int) -> np.ndarray:
        """Return a mask of the rows from which `fold` may learn."""
        return self.ids < fold if self.is_ordered else self.ids != fold

    def cross_fit(self, fit_predict: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
        """Return out-of-fold predictions, from `fit_predict(training mask, held-out indices)`."""
        parts = [fit_predict(self.get_training_mask(i), rows) for i, rows in enumerate(self.rows)]
        predictions = np.empty((len(self.ids), *parts[0].shape[1:]), parts[0].dtype)
        for rows, part in zip(self.rows, parts, strict=True):
            predictions[rows] = part
        return predictions


class Splitter:
    """Makes splits that keep groups whole and never train on the future, determined by `seed`.

    `cv` is None, a number of folds, a scikit-learn splitter, or (train, valid) pairs. The
    attributes `groups` (codes from 0) and `time` (numbers in time order) are vectors or None.
    """

    def __init__(self, groups: Any = None, time: Any = None, cv: Any = None, seed: int = 0) -> None:
        self.groups = None if groups is None else encode_groups(groups)
        self.time = None if time is None else encode_times(time)
        if self.groups is not None and self.time is not None:
            check_length("time", len(self.time), len(self.groups))
        self.seed = seed
        self.n_folds: int | None = None
        # A user's splitter is called once, and then replaced by its folds.
        self._user_splitter: Any = None
        self._user_folds: list[Fold] | None = None
        if isinstance(cv, Integral) and int(cv) >= 2:
            self.n_folds = int(cv)
        elif hasattr(cv, "split") and not isinstance(cv, str):
            self._user_splitter = cv
        elif isinstance(cv, Iterable) and not isinstance(cv, str):
            self._user_folds = _validate_splits(cv)
        elif cv is not None:
            raise ValueError(
                "cv must be None, a number of folds from 2 up, a scikit-learn splitter or a list "
                f"of (train, valid) pairs, got {cv!r}."
            )

    @property
    def is_user_defined(self) -> bool:
        return self._user_splitter is not None or self._user_folds is not None

    @property
    def is_independent(self) -> bool:
        """Whether rows are exchangeable, so that out-of-bag and leave-one-out errors are valid."""
        return self.groups is None and self.time is None and not self.is_user_defined

    def make_folds(self, n_rows: int, n_folds: int = 5, y: np.ndarray | None = None) -> list[Fold]:
        """Return `n_folds` folds, or fewer if groups or times are too few. `cv` takes precedence.

        A single fold is a holdout of 20%. With time, the newest fold comes first. `y` is only
        passed to a user's splitter.
        """
        self.check_rows(n_rows)
        if self.is_user_defined:
            return self._resolve_user_folds(n_rows, y)
        n_folds = self.n_folds or n_folds
        if n_folds < 1:
            raise ValueError(f"n_folds must be at least 1, got {n_folds}.")
        if n_folds == 1:
            folds = [self.split_test_rows(n_rows, _HOLDOUT_FRACTION)]
        elif self.time is not None:
            folds = self._split_by_time(
                self.time, n_folds, _TIME_VALIDATION_FRACTION, is_exact=bool(self.n_folds)
            )
        else:
            ids = self._assign_randomly(self.groups, n_rows, n_folds)
            if (count := int(ids.max(initial=0)) + 1) < 2:
                raise self._make_size_error(n_rows, 2)
            folds = [_make_fold(ids == fold) for fold in range(count)]
        if self.n_folds and len(folds) < self.n_folds:
            raise self._make_size_error(n_rows, self.n_folds)
        return folds

    def make_inner_folds(self, rows: np.ndarray, n_folds: int) -> InnerFolds:
        """Partition `rows` (indices or a mask) into at most `n_folds`, and possibly only one."""
        rows = _to_indices(np.asarray(rows))
        groups = None if self.groups is None else factorize(self.groups[rows])
        if self.time is not None:
            keys = self.time[rows]
            if groups is not None:  # Whole groups, in the order of their mean time.
                mean_times = np.bincount(groups, keys) / np.bincount(groups)
                keys = np.argsort(np.argsort(mean_times, kind="stable"))[groups]
            ids, is_ordered = _assign_in_order(keys, n_folds), True
        elif groups is None and self.is_user_defined:
            ids, is_ordered = self._assign_like_user_folds(rows, n_folds)
        else:
            ids, is_ordered = self._assign_randomly(groups, len(rows), n_folds), False
        return InnerFolds(ids.astype(np.int64, copy=False), is_ordered, self.is_independent)

    def split_test_rows(self, n_rows: int, fraction: float) -> Fold:
        """Hold out about `fraction` of the rows as `valid`: the newest, or whole groups."""
        if not 0 < fraction < 1:
            raise ValueError(f"The test fraction must be between 0 and 1, got {fraction!r}.")
        self.check_rows(n_rows)
        if self.time is not None:
            return self._split_by_time(self.time, 1, fraction, is_exact=False)[0]
        groups = np.arange(n_rows) if self.groups is None else self.groups
        sizes, target_count = np.bincount(groups), fraction * n_rows
        if len(sizes) < 2:
            raise self._make_size_error(n_rows, 2)
        order = self._make_generator(1).permutation(len(sizes))
        order = order[sizes[order] <= 1.25 * target_count]
        if len(order) == 0:
            order = np.array([sizes.argmin()])
        count = np.abs(np.cumsum(sizes[order[: len(sizes) - 1]]) - target_count).argmin() + 1
        is_held_out = np.zeros(len(sizes), dtype=np.bool_)
        is_held_out[order[:count]] = True
        return _make_fold(is_held_out[groups])

    def select_rows(self, rows: np.ndarray, n_rows: int | None = None) -> Splitter:
        """Return the splitter of `rows` (indices or a mask), renumbered from 0 in that order.

        A user's folds are restricted to them. A user's splitter is called first if the full number
        of rows is known: from `n_rows`, the groups, the times or a mask.
        """
        rows = np.asarray(rows)
        for vector in (self.groups, self.time, rows if rows.dtype == np.bool_ else None):
            if vector is not None and n_rows is None:
                n_rows = len(vector)
        rows = _to_indices(rows)
        if n_rows is not None:
            self.check_rows(n_rows)
            if self.is_user_defined:
                self._resolve_user_folds(n_rows, None)
        subset = copy.copy(self)
        subset.groups = None if self.groups is None else factorize(self.groups[rows])
        subset.time = None if self.time is None else self.time[rows]
        if self._user_folds is not None:
            new_indices = np.full(max(_count_rows(self._user_folds), rows.max(initial=0) + 1), -1)
            new_indices[rows] = np.arange(len(rows))
            pairs = ((new_indices[train], new_indices[valid]) for train, valid in self._user_folds)
            folds = (Fold(train[train >= 0], valid[valid >= 0]) for train, valid in pairs)
            subset._user_folds = [fold for fold in folds if len(fold.train) and len(fold.valid)]
        return subset

    def check_rows(self, n_rows: int) -> None:
        """Raise ValueError unless the groups and the times have `n_rows` values."""
        for name, values in (("groups", self.groups), ("time", self.time)):
            if values is not None:
                check_length(name, len(values), n_rows)

    def _make_generator(self, stream: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, stream])

    def _make_size_error(self, n_rows: int, n_folds: int) -> ValueError:
        if self.time is not None:
            cause = f"time has {len(np.unique(self.time)):,} distinct value(s)"
            rule = "Validation rows must be later than the training rows"
            if self.groups is not None:
                cause += f" in {self.groups.max(initial=-1) + 1:,} group(s)"
                rule += ", and from other groups"
        elif self.groups is not None:
            cause = f"groups has {self.groups.max(initial=-1) + 1:,} distinct value(s)"
            rule = "A group cannot be in both training and validation"
        else:
            cause = f"X has {n_rows:,} sample(s)"
            rule = "A row cannot be in both training and validation"
        goal = f"make {n_folds} folds" if n_folds > 2 else "split the rows"
        return ValueError(f"Cannot {goal}: {cause}. {rule}, so more distinct ones are needed.")

    def _assign_randomly(self, groups: np.ndarray | None, n_rows: int, n_folds: int) -> np.ndarray:
        if groups is not None:
            return _assign_groups(np.bincount(groups), n_folds, self._make_generator(0))[groups]
        ids = np.arange(n_rows, dtype=np.int32) % n_folds
        self._make_generator(0).shuffle(ids)
        return ids

    def _split_by_time(
        self, time: np.ndarray, n_folds: int, fraction: float, *, is_exact: bool
    ) -> list[Fold]:
        """Validate on the newest `fraction`. Unless `is_exact`, folds train on half or more."""
        sorted_time = np.sort(time)
        boundaries = _find_boundaries(sorted_time)
        folds: list[Fold] = []
        is_unused = np.ones(len(time), dtype=np.bool_)
        for index in range(n_folds):
            if len(boundaries) == 0:
                break
            cut = _find_nearest(boundaries, len(time) * (1 - fraction * (index + 1) / n_folds))
            if is_exact:  # Leave a boundary for each remaining fold.
                cut = min(max(cut, n_folds - index - 1), len(boundaries) - 1)
            elif folds and boundaries[cut] < len(time) / 2:
                break
            is_earlier = time < sorted_time[boundaries[cut]]
            fold = Fold(np.flatnonzero(is_earlier), np.flatnonzero(is_unused & ~is_earlier))
            if self.groups is not None:
                fold = _remove_group_overlap(fold, self.groups, self._make_generator(2 + index))
            if len(fold.train) and len(fold.valid):
                folds.append(fold)
            is_unused, boundaries = is_earlier, boundaries[:cut]
        if not folds:
            raise self._make_size_error(len(time), 2)
        return folds

    def _resolve_user_folds(self, n_rows: int, y: np.ndarray | None) -> list[Fold]:
        if self._user_folds is None:
            splits = self._user_splitter.split(np.zeros((n_rows, 1)), y, self.groups)
            self._user_folds, self._user_splitter = _validate_splits(splits), None
        if not self._user_folds:
            raise ValueError("cv gives no split that has both training and validation rows.")
        if (required_count := _count_rows(self._user_folds)) > n_rows:
            raise ValueError(f"cv names row {required_count - 1:,}, but X has {n_rows:,} rows.")
        for index, (train, valid) in enumerate(self._user_folds):
            if self.groups is not None and np.isin(self.groups[valid], self.groups[train]).any():
                raise ValueError(
                    f"Split {index} of cv has a group on both sides. Use a splitter that keeps "
                    "groups whole, such as GroupKFold, or omit either cv or groups."
                )
            if self.time is not None and self.time[valid].min() < self.time[train].max():
                raise ValueError(
                    f"Split {index} of cv trains on rows that are later than its validation "
                    "rows. Use a splitter that follows the time, or omit either cv or time."
                )
        return list(self._user_folds)

    def _assign_like_user_folds(self, rows: np.ndarray, n_folds: int) -> tuple[np.ndarray, bool]:
        """Follow the boundaries of the user's folds, since the reason for them is unknown."""
        folds = self._user_folds or []
        if folds and all(train.max() < valid.min() for train, valid in folds):
            return _assign_in_order(rows, n_folds), True
        first_folds = np.full(max(_count_rows(folds), rows.max(initial=0) + 1), len(folds))
        for index, fold in reversed(list(enumerate(folds))):
            first_folds[fold.valid] = index
        groups = factorize(first_folds[rows])
        if groups.any():
            return self._assign_randomly(groups, len(rows), n_folds), False
        return _assign_in_order(rows, n_folds), False  # Dependent rows are usually adjacent.


def _make_fold(is_valid: np.ndarray) -> Fold:
    return Fold(np.flatnonzero(~is_valid), np.flatnonzero(is_valid))


def _count_rows(folds: list[Fold]) -> int:
    return max((int(indices.max()) + 1 for fold in folds for indices in fold), default=0)


def _to_indices(rows: np.ndarray) -> np.ndarray:
    return np.flatnonzero(rows) if rows.dtype == np.bool_ else rows.astype(np.int64, copy=False)


def _find_boundaries(sorted_keys: np.ndarray) -> np.ndarray:
    """Return the indices at which a split separates no ties."""
    return np.flatnonzero(sorted_keys[1:] != sorted_keys[:-1]) + 1


def _find_nearest(ascending: np.ndarray, target: float) -> int:
    upper = min(int(np.searchsorted(ascending, round(target))), len(ascending) - 1)
    return upper - int(upper > 0 and target - ascending[upper - 1] < ascending[upper] - target)


def _validate_splits(splits: Iterable[Any]) -> list[Fold]:
    folds = []
    for index, split in enumerate(splits):
        sides = [np.array(side) for side in split] if isinstance(split, Iterable) else []
        if len(sides) != 2 or any(
            side.ndim != 1 or (len(side) and (side.dtype.kind not in "biu" or side.min() < 0))
            for side in sides
        ):
            raise ValueError(f"Split {index} of cv is not a (train, valid) pair of row indices.")
        fold = Fold(*map(_to_indices, sides))
        if len(fold.train) == 0 or len(fold.valid) == 0:
            raise ValueError(f"Split {index} of cv has no training rows or no validation rows.")
        if (is_shared := np.isin(fold.valid, fold.train)).any():
            raise ValueError(
                f"Split {index} of cv validates on {is_shared.sum():,} row(s) that it also trains "
                f"on, such as row {fold.valid[is_shared][0]}. The two sides must not overlap."
            )
        folds.append(fold)
    return folds


def _assign_groups(sizes: np.ndarray, n_folds: int, random: np.random.Generator) -> np.ndarray:
    """Return a fold for each group, such that the folds have nearly equal numbers of rows."""
    n_folds = min(n_folds, len(sizes))
    order = random.permutation(len(sizes))
    largest = np.argsort(-sizes[order], kind="stable")[: max(_GREEDY_GROUP_COUNT, n_folds)]
    large, small = order[largest], np.delete(order, largest)
    ids = np.empty(len(sizes), dtype=np.int64)
    heap = [(0, fold) for fold in range(n_folds)]
    for group in large:
        row_count, fold = heap[0]
        ids[group] = fold
        heapq.heapreplace(heap, (row_count + int(sizes[group]), fold))
    if len(small):
        row_counts = np.bincount(ids[large], sizes[large])
        capacities = np.cumsum(np.maximum(sizes.sum() / n_folds - row_counts, 0))
        totals = np.cumsum(sizes[small])
        ids[small] = np.searchsorted(capacities[:-1] / capacities[-1], totals / totals[-1])
    return ids


def _assign_in_order(keys: np.ndarray, n_folds: int) -> np.ndarray:
    """Return folds of about equal size in the order of `keys`, with equal keys together."""
    sorted_keys = np.sort(keys)
    if len(boundaries := _find_boundaries(sorted_keys)) == 0:
        return np.zeros(len(keys), dtype=np.int64)
    cuts = {_find_nearest(boundaries, len(keys) * fold / n_folds) for fold in range(1, n_folds)}
    return np.searchsorted(sorted_keys[boundaries[sorted(cuts)]], keys, side="right")


def _remove_group_overlap(fold: Fold, groups: np.ndarray, random: np.random.Generator) -> Fold:
    """Keep each group on one side of `fold` only, dropping as few training rows as possible."""
    train_counts, valid_counts = (np.bincount(groups[r], minlength=groups.max() + 1) for r in fold)
    order = random.permutation(np.flatnonzero(valid_counts))
    order = order[np.argsort(train_counts[order] / valid_counts[order], kind="stable")]
    is_within_limit = np.cumsum(train_counts[order]) <= _MAX_DROPPED_FRACTION * len(fold.train)
    is_held_out = np.zeros(len(train_counts), dtype=np.bool_)
    is_held_out[order[: max(1, is_within_limit.sum())]] = True
    train, valid = fold
    return Fold(train[~is_held_out[groups[train]]], valid[is_held_out[groups[valid]]])
