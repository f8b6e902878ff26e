"""Decide which rows of a table depend on each other.

Rows are dependent if they are equal in some columns, the key, and one row's target predicts
another's far better than a model of the other rows can. A split that separates them
underestimates the error on rows with a new key.
"""

from collections import defaultdict
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from cookoff.automl.groups.keys import (
    MIN_SHARED_FRACTION,
    find_partial_keys,
    label_equal_rows,
    select_first_rows,
)
from cookoff.columns.schema import Schema
from cookoff.columns.table import Table
from cookoff.splits.row_keys import factorize, hash_rows
from cookoff.splits.splitter import InnerFolds
from cookoff.trees.boosting import fit_proxy_booster
from cookoff.trees.settings import BoostingSettings

# Counts only the repeated keys whose targets would differ by chance. Fewer are a table's common
# rows, such as all zeros for inactive customers.
_MIN_REPEATED_KEYS = 5
# The fraction of the rows that must be equal in all columns to another.
_MIN_DUPLICATE_FRACTION = 0.005
# Unless the key determines the target, a random split must be able to hide this fraction of the
# squared error. Most real tables have some weaker dependence.
_MIN_LEAK = 0.5
# If the proxy leaves less of the variance, the target is a formula of those columns.
_MIN_UNEXPLAINED = 0.03
# Ties in the target within a group are duplicates if they exceed chance by this factor.
_CHANCE_FACTOR = 4
# So many equal rows among others of the same key are a frequent value, such as a list price.
_FREQUENT_VALUE_ROWS = 8
# Thresholds of `_Key.purity`: above the first, the key determines the target, and above the second,
# new rows seldom match a key by chance.
_DETERMINING_PURITY, _UNIQUE_PURITY = 0.8, 0.98
_PROXY_ROWS, _PROXY_CELLS, _PROXY_TREES, _PROXY_FOLDS = 3000, 100_000, 25, 3
_PROXY_PARAMS = BoostingSettings(learning_rate=0.35, max_depth=4, min_samples_leaf=3)


class ColumnValues(NamedTuple):
    """A table as one number for each used column, which is equal where the cells are."""

    names: list[str]
    values: np.ndarray
    is_category: np.ndarray
    #: The table as its schema encodes it.
    features: np.ndarray


def encode_columns(schema: Schema, table: Table, features: np.ndarray) -> ColumnValues:
    """Return the column values of `table`, where `features` is `schema.encode(table)`."""
    indices = defaultdict(list)
    for index, feature in enumerate(schema.features):
        indices[feature.column].append(index)
    codes = {
        name: factorize(hash_rows(features[:, column_features]))
        for name, column_features in indices.items()
        if len(column_features) > 1
    }
    for index, encoder in schema.locate_encoders(table):
        if (identity_codes := encoder.compute_identity_codes(table, index)) is not None:
            codes[encoder.column] = identity_codes

    names, first_features = list(indices), [each[0] for each in indices.values()]
    values = features[:, first_features] if codes else features
    for index, name in enumerate(names):
        if name in codes:
            values[:, index] = codes[name]
    is_category = np.array([schema.kinds[name] == "category" for name in names])
    return ColumnValues(names, values, is_category, features)


@dataclass(frozen=True)
class _Key:
    """How a table's rows are grouped by some of its columns. Labels count from 0."""

    indices: tuple[int, ...]
    labels: np.ndarray
    #: Labels of the rows that are equal in the key and in the target, ascending in both.
    ties: np.ndarray
    #: The fraction of the repeated keys that have a single target.
    purity: float
    #: Whether keys have several targets, and repeat each more often than chance explains.
    has_duplicates: bool
    #: Labels of the independent observations: only such duplicates share one.
    observations: np.ndarray

    @classmethod
    def measure(cls, indices: tuple[int, ...], values: np.ndarray, y: np.ndarray) -> _Key:
        labels, observations = label_equal_rows(values), np.arange(len(y))
        is_repeated = np.bincount(labels) > 1
        if not is_repeated.any():
            return cls(indices, labels, labels, 1.0, False, observations)
        # Only the repeated keys' rows need sorting by their target.
        rows, ranks = np.flatnonzero(is_repeated[labels]), np.zeros(len(y), np.int64)
        ranks[rows] = label_equal_rows(y[rows, None], within=labels[rows])
        ranks -= _reduce_by_label(np.minimum, ranks, labels)[labels]
        target_counts = _reduce_by_label(np.maximum, ranks, labels) + 1
        ties = (np.cumsum(target_counts) - target_counts)[labels] + ranks
        purity = float(np.mean(target_counts[is_repeated] == 1))
        if has_duplicates := purity < _UNIQUE_PURITY and _has_duplicated_targets(labels, ties, y):
            observations = _separate_rows(ties, np.bincount(ties)[ties] >= _FREQUENT_VALUE_ROWS)
        return cls(indices, labels, ties, purity, has_duplicates, observations)


@dataclass(frozen=True)
class InferredGroups:
    #: For each row, labels from 0: of its group, and of the duplicates that are merged with it.
    labels: np.ndarray
    duplicates: np.ndarray
    #: The columns by which a new row matches a group. Empty if they do not identify one.
    key_columns: tuple[str, ...] = ()
    #: Whether unrelated rows have equal keys too, so that a match need not be a duplicate.
    has_chance_matches: bool = False
    #: Whether a group's mean predicts its rows: the key is all columns, or determines the target.
    #: Otherwise the other columns matter within a group, and models must learn from its other rows.
    has_lookup: bool = True


def infer_groups(
    columns: ColumnValues, y: np.ndarray, *, min_groups: int, allow_partial_key: bool
) -> InferredGroups | None:
    """Return at least `min_groups` groups, or None if the rows are independent."""
    if not np.ptp(y):
        return None
    y_scaled = (y - np.median(y)) / np.ptp(y)
    full_key = _Key.measure(tuple(range(len(columns.names))), columns.values, y)
    duplicates = full_key.ties
    distinct_rows = select_first_rows(duplicates)
    candidates = (
        find_partial_keys(columns.values, y_scaled, distinct_rows) if allow_partial_key else []
    )
    partial_keys = (_Key.measure(each, columns.values[:, each], y) for each in candidates)
    for key in chain(partial_keys, [full_key]):
        sizes = np.bincount(key.labels[distinct_rows])
        # Duplicates share every key, so they are no evidence for one of only some columns.
        is_shared = key is full_key or sizes[sizes > 1].sum() >= MIN_SHARED_FRACTION * sizes.sum()
        if is_shared and len(sizes) >= min_groups and _is_dependent(key, columns, y_scaled):
            # Where a group has several targets, equal rows are separate observations.
            is_separate = (sizes[key.labels] > 1) & (
                np.bincount(key.observations)[key.observations] == 1
            )
            names = tuple(columns.names[index] for index in key.indices)
            merged = _separate_rows(duplicates, is_separate)
            has_lookup = key is full_key or key.purity >= _DETERMINING_PURITY
            return InferredGroups(key.labels, merged, names, key.has_duplicates, has_lookup)
    if full_key.has_duplicates and full_key.observations.max() + 1 >= min_groups:
        return InferredGroups(full_key.observations, full_key.observations)
    return None


def _is_dependent(key: _Key, columns: ColumnValues, y_scaled: np.ndarray) -> bool:
    sizes, is_partial = np.bincount(key.labels), len(key.indices) < len(columns.names)
    fraction, determines_target = (
        sizes[sizes > 1].sum() / len(y_scaled),
        key.purity >= _DETERMINING_PURITY,
    )
    if fraction < (_MIN_DUPLICATE_FRACTION if determines_target else _MIN_LEAK):
        return False
    if round((sizes > 1).sum() * (1 - _compute_tie_probability(y_scaled))) < _MIN_REPEATED_KEYS:
        return False
    if fraction >= _MIN_LEAK:  # With fewer repeated rows, new keys are common.
        keys = np.sort(columns.values[np.ix_(select_first_rows(key.labels), key.indices)], axis=0)
        value_counts = 1 + np.count_nonzero((keys[1:] != keys[:-1]) & ~np.isnan(keys[:-1]), axis=0)
        is_category = columns.is_category[[*key.indices]] | (value_counts <= 2)
        if _has_dense_key_space(key, value_counts, is_category):
            return False
    if not is_partial and key.purity >= _UNIQUE_PURITY:
        return True
    ratio, error = _measure_variance_ratio(columns.features, y_scaled, key.labels)
    if is_partial and error < _MIN_UNEXPLAINED * y_scaled.var():
        return False
    return (1 - ratio) * (1 if determines_target else fraction) >= _MIN_LEAK


def _has_dense_key_space(key: _Key, value_counts: np.ndarray, is_category: np.ndarray) -> bool:
    """Return whether there are so few possible keys that new rows will have the known ones.

    Categories need two rows for each combination. Other columns need n ** 1.5 for n possible
    values, which include one between each two. So do categories whose rows repeat one target:
    they may be identifiers.
    """
    possible_values = np.where(is_category, value_counts, 2 * value_counts - 1)
    powers = np.where(
        is_category & (key.purity < _DETERMINING_PURITY and not key.has_duplicates), 1, 1.5
    )
    return bool(powers @ np.log(possible_values) <= np.log((key.observations.max() + 1) / 2))


def _measure_variance_ratio(
    features: np.ndarray, y_scaled: np.ndarray, labels: np.ndarray
) -> tuple[float, float]:
    """Return the variance within groups over a proxy's squared error on new ones, and the error."""
    rows, labels = _sample_groups(
        labels, max(200, min(_PROXY_ROWS, _PROXY_CELLS // features.shape[1]))
    )
    X, y = features[rows], y_scaled[rows]

    def fit_predict(is_train: np.ndarray, valid: np.ndarray) -> np.ndarray:
        training, validation = (X[is_train], y[is_train], None), (X[valid], y[valid], None)
        return fit_proxy_booster(
            *training, _PROXY_PARAMS, n_trees=_PROXY_TREES, max_bins=64, validation=validation
        ).validation_predictions

    residuals = y - InnerFolds(labels % _PROXY_FOLDS).cross_fit(fit_predict)
    sizes = np.bincount(labels)
    is_repeated = sizes > 1

    def compute_within_variance(values: np.ndarray) -> float:
        """Return the mean variance within the repeated groups, which count equally."""
        deviations = values - (np.bincount(labels, values) / sizes)[labels]
        return np.mean(np.bincount(labels, deviations**2)[is_repeated] / (sizes[is_repeated] - 1))

    error = np.mean((np.bincount(labels, residuals**2) / sizes)[is_repeated])
    # Residuals count double: a weak proxy's misfit to the key's columns makes them agree too.
    within = min(compute_within_variance(y), 2 * compute_within_variance(residuals))
    return within / error if error else np.inf, error


def _sample_groups(labels: np.ndarray, row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return about `row_count` rows of many groups, repeated ones first, and their new labels."""
    random, sizes = np.random.default_rng(0), np.bincount(labels)
    groups = random.permutation(len(sizes))
    groups = groups[np.argsort(sizes[groups] == 1, kind="stable")]
    max_size = max(3, row_count // int((sizes > 1).sum()))
    ranks = np.full(len(sizes), -1)
    groups = groups[np.cumsum(np.minimum(sizes[groups], max_size)) <= row_count]
    ranks[groups] = np.arange(len(groups))
    rows = random.permutation(np.flatnonzero(ranks[labels] >= 0))
    rows = rows[np.argsort(ranks[labels[rows]], kind="stable")]
    labels = ranks[labels[rows]]
    is_sampled = np.arange(len(rows)) - np.searchsorted(labels, labels) < max_size
    return rows[is_sampled], labels[is_sampled]


def _has_duplicated_targets(labels: np.ndarray, ties: np.ndarray, y: np.ndarray) -> bool:
    """Return whether keys with several targets repeat each more often than by chance."""
    rows, sizes, key_sizes = select_first_rows(ties), np.bincount(ties), np.bincount(labels)
    keys, targets = labels[rows], factorize(y[rows])
    tested = sizes[sizes < _FREQUENT_VALUE_ROWS]
    by_frequency = key_sizes @ (key_sizes - 1.0) * _compute_tie_probability(y)
    # A key's targets may lie close together, where ties are as frequent as adjacent values.
    is_adjacent = (np.diff(keys) == 0) & (np.diff(targets) == 1)
    by_proximity = (sizes[1:] * sizes[:-1]) @ is_adjacent
    return bool(tested @ (tested - 1.0) > _CHANCE_FACTOR * max(by_frequency, by_proximity, 2))


def _reduce_by_label(function: np.ufunc, values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    results = np.empty(labels.max() + 1, values.dtype)
    results[labels] = values
    function.at(results, labels, values)
    return results


def _compute_tie_probability(y: np.ndarray) -> float:
    """Return the probability that two different rows have the same target."""
    counts = np.unique(y, return_counts=True)[1]
    return float(counts @ (counts - 1.0) / (len(y) * (len(y) - 1)))


def _separate_rows(labels: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return `labels` with a label of its own for each row of `mask`."""
    return factorize(np.where(mask, labels.max() + 1 + np.arange(len(labels)), labels))
