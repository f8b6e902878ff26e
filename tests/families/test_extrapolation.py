import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cookoff.families.base import Shape, Task
from cookoff.families.linear import LinearFamily
from cookoff.families.registry import FAMILIES
from cookoff.features.matrices import build_dense_matrix, plan_dense_matrix
from cookoff.splits.splitter import InnerFolds

LINEAR = LinearFamily()


def fit_first_trial(family, X, y):
    """Return the prediction function of the family's first trial, including its preprocessing."""
    weights, shape = np.ones(len(y)), Shape(*X.shape, 0)
    params, features, transform = family.portfolio(shape)[0], X, np.asarray
    if family.view == "dense":
        builder = plan_dense_matrix(
            X, np.zeros(X.shape[1], int), y, weights, InnerFolds.shuffle(len(y), 0)
        )
        encoder, features = build_dense_matrix(builder, unskew=params.get("unskew", True))
        transform = encoder.transform
    predictor = family.fit(Task(features, y, weights, 0), params, family.ladder(shape)[0]).predictor
    return lambda rows: predictor.predict(transform(np.array(rows, float)))


def make_table_with_noise_column(n_nonzero, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(200, 2))
    X[n_nonzero:, 1] = 0
    return X, X[:, 0] + 0.2 * rng.normal(size=200)


@pytest.mark.parametrize("n_nonzero", [1, 200])
@pytest.mark.parametrize("name", FAMILIES)
def test_extreme_value_in_an_uninformative_column_has_a_bounded_effect(name, n_nonzero):
    X, y = make_table_with_noise_column(n_nonzero, 0)
    predictions = fit_first_trial(FAMILIES[name], X, y)([[1, 1e6], [1, -1e6]])
    assert np.abs(predictions - 1).max() < (2 if n_nonzero == 1 else 0.7)


@given(st.integers(0, 10**6), st.sampled_from([0, 1, 2, 5, 200]), st.floats(-1e12, 1e12))
def test_only_significant_slopes_are_extrapolated(seed, n_nonzero, extreme_value):
    predict = fit_first_trial(LINEAR, *make_table_with_noise_column(n_nonzero, seed))
    assert predict([[0, extreme_value]])[0] == pytest.approx(0, abs=1.5)
    assert predict([[1000, extreme_value]])[0] == pytest.approx(1000, rel=0.07)


def test_one_outlier_does_not_make_a_slope_significant():
    X, y = make_table_with_noise_column(1, 0)
    y[0] += 3
    assert abs(fit_first_trial(LINEAR, X, y)([[0, 1e6]])[0]) < 7


def test_collinear_columns_are_extrapolated():
    celsius = np.linspace(0, 10, 50)
    predict = fit_first_trial(LINEAR, np.column_stack([celsius, 1.8 * celsius + 32]), celsius / 3)
    assert predict([[300, 572]])[0] == pytest.approx(100, rel=1e-3)


def test_few_rows_get_all_their_columns_in_the_first_trial():
    rng = np.random.default_rng(0)
    signal, drift = rng.normal(size=(2, 300, 1))
    # Only the columns that hold no signal can separate it from the drift.
    X = 3 * drift + signal * (np.arange(900) < 700) + 0.01 * rng.normal(size=(300, 900))
    assert (
        np.std(fit_first_trial(LINEAR, X[:100], signal[:100, 0])(X[100:]) - signal[100:, 0]) < 0.02
    )
