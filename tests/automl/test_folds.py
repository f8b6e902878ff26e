import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cookoff.automl import Dataset, FitConfig
from cookoff.automl.data.folds import merge_folds, plan_folds
from cookoff.automl.data.preparation import prepare_table
from cookoff.automl.search.run_directory import RunDirectory
from cookoff.splits.splitter import Splitter


@given(
    st.integers(20, 100_000),
    st.integers(1, 300),
    st.floats(0.3, 100),
    st.sampled_from([None, 4, 500]),
    st.booleans(),
)
def test_folds_are_disjoint_and_their_count_grows_with_the_budget(
    n_rows, n_columns, seconds, n_groups, has_time
):
    rows = np.arange(n_rows)
    groups = None if n_groups is None else rows * min(n_groups, n_rows) // n_rows
    splitter = Splitter(groups, rows if has_time else None)
    folds = plan_folds((n_rows, n_columns), splitter, seconds)
    assert 1 <= len(folds) <= (3 if has_time else 8)
    validation_rows = np.concatenate([valid for _, valid in folds])
    assert len(np.unique(validation_rows)) == len(validation_rows)
    for train, valid in folds:
        assert len(valid) and len(train) >= 0.4 * n_rows
        assert not np.isin(valid, train).any()
        assert groups is None or not np.isin(groups[valid], groups[train]).any()
        assert not has_time or train.max() < valid.min()
    assert has_time or len(plan_folds((n_rows, n_columns), splitter, 4 * seconds)) >= len(folds)


@given(st.integers(5, 50_000), st.floats(0.3, 100))
def test_merged_folds_validate_the_same_rows_and_train_on_the_majority(n_rows, seconds):
    folds = plan_folds((n_rows, 10), Splitter(), seconds)
    merged = merge_folds(folds, n_rows, seconds)
    assert len(merged) < len(folds)
    np.testing.assert_array_equal(
        *(np.concatenate([valid for _, valid in each]) for each in (folds, merged or folds))
    )
    for train, valid in merged:
        assert sorted([*train, *valid]) == list(range(n_rows))
        assert len(train) >= n_rows // 2


def test_a_larger_budget_merges_fewer_folds():
    folds = plan_folds((1000, 10), Splitter(), 10)
    assert [len(merge_folds(folds, 1000, seconds)) for seconds in (1, 10, 60)] == [3, 4, 0]


def test_a_small_table_is_cross_validated_and_a_large_one_gets_a_holdout():
    small, large = (plan_folds((n, 20), Splitter(), 10) for n in (1000, 300_000))
    assert sum(len(valid) for _, valid in small) == 1000
    ((train, valid),) = large
    assert 7000 < len(valid) < 9000
    assert len(train) + len(valid) == 300_000


def test_cv_overrides_the_budget():
    assert len(plan_folds((300_000, 20), Splitter(cv=5), 0.1)) == 5


def test_a_resumed_search_keeps_its_merged_folds(tmp_path):
    random = np.random.default_rng(0)
    dataset = Dataset.from_arguments(random.random((400, 2)), random.random(400))
    short, long = (FitConfig(time_budget=seconds, run_dir=tmp_path) for seconds in (1, 60))
    first = prepare_table(dataset, short)
    with RunDirectory(dataset, short).open(first):
        pass
    resumed = prepare_table(dataset, long, RunDirectory(dataset, long).load_row_plan())
    assert len(resumed.data.all_folds) == len(first.data.all_folds) == 8 + 3
