import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cookoff.trees.binning import bin_table


@given(st.lists(st.floats(), min_size=1, max_size=60), st.integers(2, 70), st.booleans())
def test_codes_keep_order_and_are_exact_when_bins_suffice(values, max_bins, fine_tails):
    column = np.array(values)
    table = bin_table(column[:, None], max_bins, fine_tails=fine_tails)
    codes, present = table.by_column[0].astype(int), ~np.isnan(column)
    assert ((codes == 0) == ~present).all()
    assert (codes[present] == 1 + np.searchsorted(table.bins.to_edges()[0], column[present])).all()
    n_values, n_codes = len(np.unique(column[present])), len(np.unique(codes[present]))
    assert n_codes == n_values if n_values <= max_bins else 2 <= n_codes <= max_bins


@pytest.mark.parametrize("frequent", [-9.0, 0.0, 9.0])
def test_a_frequent_value_leaves_bins_for_the_others(frequent):
    column = np.r_[np.full(9000, frequent), np.random.default_rng(0).normal(size=1000)]
    assert len(np.unique(bin_table(column[:, None], 100).by_column)) > 95


def test_fine_tails_give_the_extremes_small_bins():
    column = np.random.default_rng(0).normal(size=(10_000, 1))
    uniform, fine = (
        np.bincount(bin_table(column, 100, fine_tails=fine_tails).by_column[0])[1:]
        for fine_tails in (False, True)
    )
    assert uniform.tolist() == [100] * 100
    assert (len(fine), fine[0], fine[-1], fine.max()) == (100, 3, 3, 150)


def test_sampled_binning_keeps_rare_values_for_any_thread_count():
    X = np.random.default_rng(0).normal(size=(140_000, 2))
    X[:, 1] = 0
    X[:50, 1] = np.arange(50)
    one, two = bin_table(X), bin_table(X, n_threads=2)
    assert len(np.unique(one.by_column[1])) == 50
    assert (one.by_row == two.by_row).all()
    assert (one.by_row[:, :-1] == two.by_column.T).all()
    assert (one.bins.encode(X) == one.by_row).all()


@pytest.mark.parametrize("max_bins", [1, 2.5, "many"])
def test_invalid_max_bins_is_rejected(max_bins):
    with pytest.raises(ValueError, match="max_bins"):
        bin_table(np.ones((3, 1)), max_bins)
