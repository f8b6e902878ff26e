import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.linear_model import Ridge

from cookoff.features import target_encoding
from cookoff.features.matrices import plan_dense_matrix, plan_tree_matrix
from cookoff.features.target_encoding import fit_joint_encodings, fit_target_encoding
from cookoff.splits.splitter import InnerFolds

N_ROWS, SIZES = 6000, (400, 200, 150)


def make_crossed_codes(seed, strength=1.0, n_rows=N_ROWS):
    random = np.random.default_rng(seed)
    codes = [random.integers(0, size, n_rows) for size in SIZES]
    signal = sum(
        random.normal(size=size)[column] for column, size in zip(codes, SIZES, strict=True)
    )
    return codes, strength * signal + random.normal(0, 0.5, n_rows)


def fit_no_covariates(y, weights):
    return np.zeros(len(y))


def test_backfitting_equals_a_weighted_ridge(monkeypatch):
    monkeypatch.setattr(target_encoding, "_SWEEPS", 300)
    codes, y = make_crossed_codes(0)
    weights = np.random.default_rng(1).uniform(0.2, 2, N_ROWS)
    one_hot = [sparse.eye(size).tocsr()[column] for column, size in zip(codes, SIZES, strict=True)]
    ridge = Ridge(2.0, fit_intercept=False, tol=1e-10).fit(sparse.hstack(one_hot), y, weights)
    effects = target_encoding._backfit(codes, SIZES, y, weights, np.full(3, 2.0))
    np.testing.assert_allclose(np.concatenate(effects), ridge.coef_, atol=1e-5)


@pytest.mark.parametrize("plan_matrix", [plan_tree_matrix, plan_dense_matrix])
def test_encodings_sum_to_the_target_of_training_rows_and_new_rows(plan_matrix):
    codes, y = make_crossed_codes(0, n_rows=2 * N_ROWS)
    X, (old, new) = np.column_stack(codes).astype(float), np.split(np.arange(2 * N_ROWS), 2)
    builder = plan_matrix(
        X[old], np.array(SIZES), y[old], np.ones(N_ROWS), InnerFolds.shuffle(N_ROWS, 0)
    )
    preprocessor, matrix = builder.build()
    for rows, features in ((old, matrix), (new, preprocessor.transform(X[new]))):
        assert 0.5 < np.std(y[rows] - features.sum(axis=1)) < 0.56  # Separate means leave 0.68.


@settings(max_examples=10)
@given(st.integers(0, 1000), st.integers(0, 5), st.booleans())
def test_a_row_sees_neither_its_fold_nor_the_future(seed, fold, ordered):
    codes, y = make_crossed_codes(seed)
    ids = np.arange(N_ROWS) * 6 // N_ROWS
    is_held_out = ids >= fold if ordered else ids == fold
    changed = y.copy()
    changed[is_held_out] = y[is_held_out][::-1]
    folds = InnerFolds(ids, ordered, is_independent=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            target_encoding, "_select_smoothing", lambda *_: (np.ones(3), np.zeros(N_ROWS))
        )
        both = [
            fit_joint_encodings(codes, SIZES, each, np.ones(N_ROWS), folds, fit_no_covariates)
            for each in (y, changed)
        ]
    for (effects, values), (other_effects, other_values) in zip(*both, strict=True):
        np.testing.assert_allclose(values[ids == fold], other_values[ids == fold], atol=1e-9)
        assert not np.allclose(effects, other_effects)


@pytest.mark.parametrize("seed", range(5))
def test_categories_without_effects_keep_their_separate_means(seed):
    codes, y = make_crossed_codes(seed, strength=0)
    assert (
        fit_joint_encodings(
            codes, SIZES, y, np.ones(N_ROWS), InnerFolds.shuffle(N_ROWS, 0), fit_no_covariates
        )
        == []
    )


def make_table_with_covariates(n_categories, curve, confounding=0.0):
    random = np.random.default_rng(3)
    codes = random.integers(0, 500, (n_categories, N_ROWS))
    effects = sum(random.normal(size=500)[column] for column in codes)
    x, kind = random.normal(size=N_ROWS) + confounding * effects, random.integers(0, 20, N_ROWS)
    y = effects + curve(x) + 3 * random.normal(size=20)[kind] + random.normal(0, 0.3, N_ROWS)
    x[::50], y[::50] = np.nan, y[::50] - curve(x[::50])
    X = np.column_stack([*codes, x, kind, np.full(N_ROWS, np.nan)])
    table = X, np.array([*[500] * n_categories, 0, 20, 0]), y
    return (*table, np.ones(N_ROWS), InnerFolds.shuffle(N_ROWS, 0)), effects


@pytest.mark.parametrize("plan_matrix", [plan_tree_matrix, plan_dense_matrix])
@pytest.mark.parametrize(
    "case", [(2, lambda x: 4 * x), (1, lambda x: 4 * np.tanh(2 * x)), (1, lambda x: 4 * x, 0.5)]
)
def test_covariates_do_not_confound_a_large_category(plan_matrix, case):
    arguments, effects = make_table_with_covariates(*case)
    matrix = plan_matrix(*arguments).build()[1]
    assert (
        np.std(effects - matrix[:, : case[0]].sum(axis=1)) < 0.3
    )  # Separate means leave over 0.8.


def test_learned_features_are_not_covariates():
    arguments, _ = make_table_with_covariates(2, lambda x: 4 * x)
    without = arguments[0].copy()
    without[:, 2] = 0
    builders = plan_tree_matrix(*arguments, learned=[2]), plan_tree_matrix(without, *arguments[1:])
    np.testing.assert_array_equal(*(builder.build()[1][:, :2] for builder in builders))


@given(st.integers(0, 1000), st.booleans())
def test_an_encoding_does_not_leak_the_target_of_a_row(seed, ordered):
    random = np.random.default_rng(seed)
    codes, y = random.integers(0, 500, 3000), random.normal(size=3000)
    folds = InnerFolds(np.arange(3000) * 6 // 3000, ordered)
    means, values = fit_target_encoding(codes, 500, y, np.ones(3000), folds)
    assert np.corrcoef(means[codes], y)[0, 1] > 0.3
    assert abs(np.corrcoef(values, y)[0, 1]) < 0.1


def test_ordered_encodings_use_only_earlier_rows():
    codes, y = np.tile([0, 1], 50), np.r_[np.zeros(50), np.tile([-1.0, 1.0], 25)]
    folds = InnerFolds(np.arange(100) // 50, is_ordered=True, is_independent=False)
    means, values = fit_target_encoding(codes, 2, y, np.ones(100), folds)
    assert means[0] < -0.4
    assert not values.any()
