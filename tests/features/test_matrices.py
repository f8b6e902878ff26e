import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge

from cookoff.families.base import Task
from cookoff.families.linear import LinearFamily
from cookoff.features.derived import add_arithmetic_features, add_categorical_crosses
from cookoff.features.matrices import (
    MatrixBuilder,
    build_dense_matrix,
    plan_dense_matrix,
    plan_tree_matrix,
)
from cookoff.features.preprocessor import RATIO, Preprocessor
from cookoff.features.ridge import solve_ridge
from cookoff.serialization.component import restore_component
from cookoff.splits.splitter import InnerFolds


def make_builder(X):
    return MatrixBuilder(X, np.ones(len(X)), InnerFolds.shuffle(len(X), 0))


@given(st.integers(0, 1000))
def test_the_dense_matrix_is_finite_and_bounded_for_any_row(seed):
    random = np.random.default_rng(seed)
    numbers = random.lognormal(0, random.uniform(0.1, 4), (200, 2)) * 10.0 ** random.integers(-9, 9)
    X = np.column_stack([numbers, np.ones(200), random.integers(0, [4, 30], (200, 2))])
    X[::7, 0] = np.nan
    n_categories, folds = np.array([0, 0, 0, 4, 30]), InnerFolds.shuffle(200, 0)
    preprocessor, matrix = build_dense_matrix(
        plan_dense_matrix(X, n_categories, X[:, 3], np.ones(200), folds)
    )
    assert np.abs(matrix).max() < 12
    np.testing.assert_array_equal(preprocessor.transform(X)[:, :7], matrix[:, :7])
    extreme = np.array([[1e300, -1e300, 5, np.nan, np.nan]])
    assert np.isfinite(preprocessor.transform(extreme)).all()


def test_an_unseen_category_gets_the_overall_mean():
    X = np.repeat([0.0, 1, 2], 100)[:, None]
    builder = plan_tree_matrix(X, np.array([4]), X[:, 0], np.ones(300), InnerFolds.shuffle(300, 0))
    matrix = builder.build()[0].transform(np.array([[0], [2], [3], [np.nan]]))
    np.testing.assert_allclose(matrix[:, 0], [-1, 1, 0, 0], atol=0.02)


def test_a_ratio_is_found_and_noise_gives_nothing():
    random = np.random.default_rng(0)
    X, columns = random.lognormal(size=(2000, 4)), np.arange(4)
    with_ratio, with_noise = make_builder(X), make_builder(X)
    add_arithmetic_features(with_ratio, columns, np.zeros(4), np.log(X[:, 1] / X[:, 3]))
    add_arithmetic_features(with_noise, columns, np.zeros(4), random.normal(size=2000))
    add_categorical_crosses(
        with_noise, columns, np.zeros(4, int), random.normal(size=2000), lambda: False
    )
    assert with_ratio.columns[0] == (RATIO, 1, 3)
    assert with_noise.columns == []


def test_a_pair_of_columns_is_found_and_looked_up_for_new_rows():
    random = np.random.default_rng(0)
    X, effects = random.integers(0, 12, (6000, 4)).astype(float), random.normal(size=(12, 12))
    y = effects[X[:, 0].astype(int), X[:, 2].astype(int)]
    builder = make_builder(X[:5000])
    add_categorical_crosses(builder, np.arange(4), np.array([12, 0, 0, 0]), y[:5000], lambda: False)
    preprocessor, matrix = builder.build()
    preprocessor = restore_component(Preprocessor, preprocessor.get_state(), feature_count=4)
    assert np.corrcoef(matrix[:, 0], y[:5000])[0, 1] > 0.99
    assert np.corrcoef(preprocessor.transform(X[5000:])[:, 0], y[5000:])[0, 1] > 0.99


@pytest.mark.parametrize("width", [3, 60])
def test_linear_leave_one_out_predictions_equal_refitting(width):
    random = np.random.default_rng(0)
    X, weights = random.normal(size=(40, width)), random.uniform(0.5, 2, 40)
    y = X[:, :3] @ [1, 2, 3] + random.normal(size=40)
    fit = LinearFamily().fit(Task(X, y, weights, 0, left_out=np.array([5])), {}, width)
    design, weights[5] = np.column_stack([X, np.ones(40)]), 0
    penalty = np.diag([fit.details["alpha"]] * width + [0])
    slopes = np.linalg.solve(design.T * weights @ design + penalty, design.T * weights @ y)
    assert fit.predictions[0] == pytest.approx(design[5] @ slopes)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_solve_ridge_equals_scikit_learn(is_weighted):
    random = np.random.default_rng(0)
    X, y = random.normal(size=(40, 5)), random.normal(size=40)
    weights = random.uniform(0.5, 2, 40) if is_weighted else None
    solution = solve_ridge(X, y, 3.0, weights)
    expected = Ridge(3.0, fit_intercept=False).fit(X, y, weights).coef_
    np.testing.assert_allclose(solution.coefficients, expected)
    np.testing.assert_allclose(solution.covariance @ solution.gram, np.eye(5), atol=1e-12)
