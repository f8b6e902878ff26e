import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.model_selection import GroupKFold, KFold

from cookoff.splits.splitter import InnerFolds, Splitter


@settings(max_examples=60)
@given(st.integers(0, 999), st.integers(100, 400), st.booleans(), st.booleans(), st.integers(1, 6))
def test_no_split_divides_a_group_or_trains_on_the_future(seed, n, grouped, timed, n_folds):
    random = np.random.default_rng(seed)
    groups, time = random.integers(12, size=n), random.integers(25, size=n)
    splitter = Splitter(groups.astype(str) if grouped else None, time if timed else None, seed=seed)
    folds = splitter.make_folds(n, n_folds)
    for train, valid in [*folds, splitter.split_test_rows(n, 0.2)]:
        assert len(train) and len(valid) and not set(train) & set(valid)
        assert not grouped or not set(groups[train]) & set(groups[valid])
        assert not timed or time[train].max() < time[valid].min()
    validated = np.concatenate([fold.valid for fold in folds])
    assert len(set(validated)) == len(validated)
    assert timed or n_folds == 1 or len(validated) == n

    rows = folds[0].train
    inner = splitter.make_inner_folds(rows, 4)
    assert (inner.is_ordered, inner.is_independent) == (timed, not (grouped or timed))
    if grouped or timed:
        keys = (groups if grouped else time)[rows]
        assert len(set(zip(keys, inner.ids, strict=True))) == len(set(keys))


def test_many_groups_give_balanced_folds():
    groups = np.random.default_rng(0).integers(5000, size=20_000)
    assert np.ptp([len(fold.valid) for fold in Splitter(groups).make_folds(20_000, 5)]) < 30


def test_a_user_splitter_is_called_once_and_restricted_to_a_subset():
    splitter = Splitter(np.arange(40) // 4, cv=GroupKFold(2, shuffle=True))
    folds, rows = splitter.make_folds(40), np.arange(5, 40)
    for whole, part in zip(folds, splitter.select_rows(rows).make_folds(35), strict=True):
        assert set(rows[part.valid]) == set(whole.valid) & set(rows)
    assert not splitter.is_independent


@pytest.mark.filterwarnings("ignore:The groups parameter")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"groups": [1] * 4}, "1 distinct"),
        ({"groups": ["a"] * 4}, "1 distinct"),
        ({"cv": [([0, 1], [2, 3])], "groups": [0, 1, 0, 1]}, "group on both sides"),
        ({"time": [1] * 4}, "1 distinct"),
        ({"time": [1, 2, None, 3]}, "missing"),
        ({"time": ["03/04/2020", "04/03/2020"] * 2}, "not certain"),
        ({"cv": [([0, 1], [1, 2])]}, "overlap"),
        ({"cv": KFold(2), "groups": [0, 1, 0, 1]}, "both sides"),
    ],
)
def test_impossible_splits_are_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        Splitter(**arguments).make_folds(4)


@pytest.mark.parametrize(("is_ordered", "expected"), [(False, [10, 6, 14]), (True, [0, 5, 14])])
def test_cross_fit_trains_on_the_other_or_the_earlier_folds(is_ordered, expected):
    folds, y = InnerFolds(np.array([1, 0, 2, 1, 0]), is_ordered), np.array([4, 2, 1, 5, 3])
    sums = folds.cross_fit(lambda is_training, rows: np.full(len(rows), y[is_training].sum()))
    assert sums.tolist() == [expected[fold] for fold in folds.ids]
