"""Split a dataset into training and test rows."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cookoff.automl.data.dataset import MIN_ROWS, Dataset
from cookoff.automl.forecasting.layout import find_series
from cookoff.automl.groups.selection import SelectedRows, restrict_splitter, select_rows, split_rows

_MIN_TEST_ROWS = 2


class Holdout(NamedTuple):
    train: np.ndarray
    #: Duplicates are tested once, and add to that row's weight.
    test: np.ndarray
    test_weights: np.ndarray
    test_duplicate_count: int
    #: The user's or the inferred group of each test row, if rows have any.
    test_groups: np.ndarray | None
    #: Whether most rows repeat an inferred key, so that new rows will match the test groups too.
    repeats_keys: bool


def split_holdout(dataset: Dataset, test_size: float) -> Holdout:
    """Hold out about the fraction `test_size` of the rows: the newest ones, or whole groups."""
    X = dataset.schema.encode(dataset.X)
    return split_selection(dataset, select_rows(dataset, X, always_sorted=False), test_size)


def split_selection(dataset: Dataset, selected: SelectedRows, test_size: float) -> Holdout:
    """Split the `selected` rows. The test set of series ends within their horizon."""
    (rows, indices, weights, groups), user_groups = selected, dataset.splitter.groups
    groups = groups and replace(groups, has_lookup=True)  # The test is always on new groups.
    splitter = restrict_splitter(dataset.splitter, rows, len(indices), groups)
    if dataset.is_forecast_requested and (table := find_series(dataset)) and dataset.horizon:
        test_size = min(test_size, np.mean(table.periods > table.periods.max() - dataset.horizon))
    (fold,) = split_rows(
        splitter,
        len(rows),
        groups,
        lambda subset, count: [
            subset.split_test_rows(count, max(test_size, _MIN_TEST_ROWS / count))
        ],
    )
    is_train = np.isin(indices, fold.train)
    test = fold.valid[np.argsort(rows[fold.valid])]
    if user_groups is not None:  # A duplicate may be in another group than its tested row.
        is_train &= ~np.isin(user_groups, user_groups[rows[test]])
    train = np.flatnonzero(is_train)
    if len(train) < MIN_ROWS:
        raise ValueError(
            f"Too few rows: the test leaves {len(train):,} of {len(is_train):,} to train on, and "
            f"at least {MIN_ROWS} are needed. Give more rows, or a smaller --test-size."
        )
    if not dataset.splitter.is_independent:
        dataset.splitter.select_rows(train).make_folds(
            len(train), 1
        )  # Raises if there can be no validation.
    return Holdout(
        train,
        rows[test],
        weights[test],
        int(np.isin(indices, test).sum()) - len(test),
        None if splitter.groups is None else splitter.groups[test],
        bool(groups and groups.key_columns and 2 * groups.count <= len(indices)),
    )
