"""One contract for all four estimators."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.datasets import make_friedman1
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from cookoff import (
    BoostedTreesRegressor,
    ChefDecisionTreeRegressor,
    ChefRandomForestRegressor,
    ChefRandomForestRegressorCV,
)

X, Y = make_friedman1(400, 6, noise=0.5, random_state=0)


@pytest.fixture(
    params=[
        ChefDecisionTreeRegressor(),
        ChefRandomForestRegressor(10),
        ChefRandomForestRegressorCV(10, n_steps=4),
        BoostedTreesRegressor(40),
    ],
    ids=lambda model: type(model).__name__,
)
def model(request):
    return clone(request.param).set_params(random_state=0)


def test_scikit_learns_checks(model):
    # As with scikit-learn's forest, a weighted bootstrap draws other rows than a repeated one.
    bootstraps = "Forest" in type(model).__name__
    expected = {"check_sample_weight_equivalence_on_dense_data": "bootstrap"} if bootstraps else {}
    check_estimator(model, expected_failed_checks=expected, on_skip=None)


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1, 1e9), (1e200, 0)])
def test_predictions_follow_the_scale_and_offset_of_the_target(model, scale, offset):
    y = np.round(Y * 1024) / 1024  # so that adding the offset rounds nothing
    expected = clone(model).fit(X[:300], y[:300]).predict(X)
    transformed = model.fit(X[:300], y[:300] * scale + offset).predict(X)
    np.testing.assert_allclose((transformed - offset) / scale, expected, atol=1e-6)


def test_consecutive_epoch_seconds_are_distinguished(model):
    seconds = np.repeat(1.7e9 + np.arange(100), 40)[:, None]
    if isinstance(model, BoostedTreesRegressor):
        model.set_params(n_estimators=200, learning_rate=0.5)
    np.testing.assert_allclose(
        model.fit(seconds, seconds[:, 0] % 2).predict(seconds), seconds[:, 0] % 2, atol=0.01
    )


def test_seed_determines_the_model_without_global_state(model):
    X_long, y_long = make_friedman1(9000, 5, random_state=0)  # long enough for histogram workers
    before = pickle.dumps(np.random.get_state())
    first = clone(model).fit(X_long, y_long).predict(X_long)
    if "n_jobs" in model.get_params():
        model.set_params(n_jobs=3)
    assert (model.fit(X_long, y_long).predict(X_long) == first).all()
    model.set_params(random_state=None).fit(X, Y)
    assert pickle.dumps(np.random.get_state()) == before


def test_rows_of_zero_weight_are_ignored(model):
    weights = np.arange(400) % 2
    predictions = model.fit(X, np.where(weights, Y, 1e6), weights).predict(X)
    assert predictions.max() < 40


@pytest.mark.parametrize("frame", [pl.DataFrame, pd.DataFrame])
def test_frames_with_text(model, frame):
    rng = np.random.default_rng(0)
    town, size = rng.integers(12, size=600), rng.normal(size=600)
    y = np.sin(town) * 5 + size
    table = {"size": size, "town": [f"town {number}" for number in town], "same": ["a"] * 600}
    model = pickle.loads(pickle.dumps(model.fit(frame(table), y)))
    assert model.score(frame(dict(reversed(table.items()))), y) > 0.95
    assert model.feature_importances_.argsort().tolist() == [2, 0, 1]
    assert list(model.feature_names_in_) == list(table)
    assert abs(model.predict(frame({"size": [0.0], "town": ["new"]}))) < 6


def test_high_cardinality_categories_do_not_overfit_noise(model):
    rng = np.random.default_rng(0)
    table = pl.DataFrame({"shop": [f"s{code}" for code in rng.integers(4000, size=12_000)]})
    y = rng.normal(size=12_000)
    model.fit(table[:9000], y[:9000])
    # A leak would let the model memorize its training targets from the categories alone.
    assert np.sqrt(np.mean((model.predict(table[:9000]) - y[:9000]) ** 2)) > 0.95 * y.std()
    assert np.sqrt(np.mean((model.predict(table[9000:]) - y[9000:]) ** 2)) > 0.98 * y[9000:].std()


def test_grid_search_over_a_pipeline(model):
    pipeline = make_pipeline(StandardScaler(), model)
    search = GridSearchCV(pipeline, {f"{pipeline.steps[1][0]}__max_bins": [2, 64]}, cv=2).fit(X, Y)
    assert list(search.best_params_.values()) == [64]


def test_a_failed_fit_keeps_the_earlier_model(model):
    before = model.fit(X, Y).predict(X)
    with pytest.raises(ValueError, match="max_bins"):
        model.set_params(max_bins=0).fit(X[:, :2], Y * 7)
    assert (model.predict(X) == before).all()


@pytest.mark.parametrize(
    "argument",
    [
        {"n_estimators": 0},
        {"max_depth": 0},
        {"min_samples_leaf": 1.5},
        {"min_samples_split": 1},
        {"max_features": "half"},
        {"lambda_alpha": -1},
        {"lambda_beta": np.nan},
        {"penalty": "none"},
        {"splitter": "worst"},
        {"random_state": -1},
        {"n_jobs": 0},
    ],
    ids=str,
)
@pytest.mark.parametrize("estimator_class", [ChefRandomForestRegressor, BoostedTreesRegressor])
def test_an_invalid_argument_is_named(estimator_class, argument):
    with pytest.raises(ValueError, match=next(iter(argument))):
        estimator_class(**argument).fit(X, Y)


@pytest.mark.parametrize("estimator_class", [ChefRandomForestRegressor, BoostedTreesRegressor])
def test_a_warm_start_equals_one_fit(estimator_class):
    arguments = {"max_features": 0.5, "random_state": 0}
    warm = estimator_class(10, warm_start=True, **arguments).fit(X, Y)
    warm = pickle.loads(pickle.dumps(warm)).set_params(n_estimators=25).fit(X, Y)
    cold = estimator_class(25, **arguments).fit(X, Y)
    assert (warm.predict(X + 0.01) == cold.predict(X + 0.01)).all()
    np.testing.assert_allclose(warm.feature_importances_, cold.feature_importances_)
    with pytest.raises(ValueError, match="25 trees"):
        warm.set_params(n_estimators=5).fit(X, Y)


@pytest.mark.parametrize("estimator_class", [ChefRandomForestRegressor, BoostedTreesRegressor])
def test_a_warm_start_on_other_rows_keeps_the_trees_and_learns(estimator_class):
    model = estimator_class(10, random_state=0).fit(X[:200], Y[:200])
    leaves, score = model.apply(X), model.score(X[200:], Y[200:])
    model.set_params(warm_start=True, n_estimators=40).fit(X[200:], Y[200:])
    assert (model.apply(X)[:, :10] == leaves).all()
    assert model.score(X[200:], Y[200:]) > score + 0.1


@pytest.mark.parametrize("estimator_class", [ChefRandomForestRegressor, BoostedTreesRegressor])
def test_verbose_shows_progress(estimator_class, capsys):
    estimator_class(7, verbose=1).fit(X, Y)
    assert "7/7" in capsys.readouterr().err
