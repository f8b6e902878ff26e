import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

from cookoff import DataWarning
from cookoff.columns.rows import find_usable_rows, take_rows, warn_if_reordered

MATRIX = np.arange(8.0).reshape(4, 2)
INDICES = np.array([3, 0, 3], np.int32)
INDEXES = [
    pd.RangeIndex(3),
    pd.Index(["a", 1, None]),
    pd.Index([1, 1, 2]),
    pd.date_range("2024-01-01", periods=3),
    pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)]),
]


def test_a_usable_row_has_a_target_and_a_positive_weight():
    y, weights = np.array([0, np.nan, np.inf, 1, 1, 1]), np.array([2, 1, 1, 0, -1, np.nan])
    assert find_usable_rows(y, weights).tolist() == [True] + [False] * 5
    assert find_usable_rows(y).tolist() == [True, False, False, True, True, True]


@pytest.mark.parametrize("index", INDEXES)
def test_the_same_index_in_another_order_warns(index):
    X = pd.DataFrame({"x": [1, 2, 3]}, index)
    with pytest.warns(DataWarning, match="X and sample_weight hold the same index"):
        warn_if_reordered(X, y=X["x"], sample_weight=X["x"].iloc[::-1])


@pytest.mark.parametrize("index", INDEXES)
def test_unrelated_indexes_do_not_warn(index, recwarn):
    X = pd.DataFrame({"x": [1, 2, 3]}, index)
    for y in [*(pd.Series([1, 2, 3], other) for other in INDEXES), [3, 2, 1], None]:
        warn_if_reordered(X, y=y)
        warn_if_reordered(X.to_numpy(), y=y)
    assert not recwarn


@pytest.mark.parametrize(
    "values",
    [
        MATRIX,
        MATRIX.tolist(),
        pd.DataFrame(MATRIX, index=[9, 0, 0, 3], columns=["a", "a"]),
        pd.Series(MATRIX[:, 0], index=[3, 2, 1, 0]),
        pd.Index(MATRIX[:, 0]),
        pd.Categorical(list("abcd")),
        pl.DataFrame(MATRIX),
        pl.Series(MATRIX[:, 0]),
        pa.table({"a": MATRIX[:, 0], "b": MATRIX[:, 1]}),
        pa.chunked_array([[1, 2], [3, 4]]),
    ],
    ids=lambda values: type(values).__name__,
)
def test_rows_are_selected_by_position_and_keep_their_container(values):
    selected = take_rows(values, INDICES)
    assert type(selected) is type(values)
    np.testing.assert_array_equal(np.asarray(selected), np.asarray(values)[INDICES])


@pytest.mark.parametrize("convert", [sparse.coo_array, sparse.csc_matrix, sparse.csr_array])
def test_sparse_rows_are_selected(convert):
    np.testing.assert_array_equal(take_rows(convert(MATRIX), INDICES).toarray(), MATRIX[INDICES])
