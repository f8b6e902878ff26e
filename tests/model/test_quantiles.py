"""Quantiles follow the shape of the errors, row by row."""

import json
from pathlib import Path
from statistics import NormalDist

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cookoff
from cookoff import AutoRegressor
from cookoff.model.quantile_trees import QuantileTrees
from cookoff.serialization.component import restore_component

pytestmark = pytest.mark.filterwarnings("ignore::cookoff.DataWarning")

LEVELS = np.array([0.1, 0.5, 0.9])
NORMAL = np.array([NormalDist().inv_cdf(level) for level in LEVELS])
FIXTURES = Path(__file__).parent / "fixtures"


def fit_model(X, y, sample_weight=None, *, time=None, **arguments):
    arguments = {"max_trials": 2, "families": "boosting,linear", "cv": 3, "n_jobs": 1} | arguments
    return AutoRegressor(random_state=0, **arguments).fit(X, y, sample_weight, time=time).model_


def compute_pinball_loss(y, quantiles):
    errors = y[:, None] - quantiles
    return np.maximum(LEVELS * errors, (LEVELS - 1) * errors).mean()


def measure_fraction_below(y, quantiles):
    return (y[:, None] < quantiles).mean(axis=0)


def make_features(n_rows=9000):
    random = np.random.default_rng(0)
    return random, random.uniform(-1, 1, (n_rows, 3))


@pytest.fixture(scope="module")
def claims():
    random, X = make_features()
    probability = np.where(X[:, 0] > 0, 0.7, 0.03)
    y = (random.random(len(X)) < probability) * random.gamma(2, 37.3, len(X))
    return fit_model(X[:3000], y[:3000]), X[3000:], y[3000:]


def test_the_skew_changes_from_row_to_row():
    random, X = make_features()
    side = np.sign(X[:, 0])
    y = X[:, 1] + side * np.exp(random.normal(size=len(X)))
    X, y, side, model = X[3000:], y[3000:], side[3000:, None], fit_model(X[:3000], y[:3000])
    quantiles = model.predict_quantiles(X, LEVELS)
    assert compute_pinball_loss(y, quantiles) < 1.05 * compute_pinball_loss(
        y, X[:, 1:2] + side * np.exp(side * NORMAL)
    )
    for half in (X[:, 0] < 0, X[:, 0] > 0):
        np.testing.assert_allclose(
            measure_fraction_below(y[half], quantiles[half]), LEVELS, atol=0.05
        )


def test_the_median_leaves_a_mean_that_lies_between_two_modes():
    random, X = make_features()
    y = X[:, 0] + 10 * (random.random(len(X)) < 0.25) + random.normal(0, 0.2, len(X))
    model, X = fit_model(X[:3000], y[:3000]), X[3000:]
    _, median, high = (model.predict_quantiles(X, LEVELS) - X[:, :1]).T
    assert np.abs(model.predict(X) - X[:, 0]).mean() > 2
    assert np.abs(median).mean() < 0.3
    assert np.abs(high - 10).mean() < 1


def test_quantiles_inside_a_point_mass_equal_it_exactly(claims):
    model, X, y = claims
    quantiles, rare, common = model.predict_quantiles(X, LEVELS), X[:, 0] < -0.1, X[:, 0] > 0.1
    assert (quantiles[rare] == 0).mean() > 0.95
    assert (quantiles[common, 0] == 0).mean() > 0.95
    below = measure_fraction_below(y[common], quantiles[common])
    np.testing.assert_allclose(below[1:], LEVELS[1:], atol=0.04)


@pytest.mark.parametrize("metric", ["rmse", "rmsle"])
def test_a_censored_maximum_is_a_point_mass_too(metric):
    random, X = make_features(3000)
    y = np.minimum(5 + 3 * X[:, 0] + random.normal(0, 0.3, len(X)), 6.1)
    quantiles = fit_model(X, y, metric=metric).predict_quantiles(X[X[:, 0] > 0.7] * 0.99, LEVELS)
    assert quantiles.max() == 6.1
    assert (quantiles[:, 1:] == 6.1).mean() > 0.95


@pytest.mark.parametrize("mean", [0.3, 2, 20])
def test_counts_are_covered(mean):
    random, X = make_features()
    y = random.poisson(mean * np.exp(X[:, 0]))
    quantiles = fit_model(X[:3000], y[:3000]).predict_quantiles(X[3000:], LEVELS)
    assert (measure_fraction_below(y[3000:], quantiles) < LEVELS + 0.035).all()
    assert ((y[3000:, None] <= quantiles).mean(axis=0) > LEVELS - 0.035).all()


@pytest.mark.parametrize("seed", range(4))
def test_few_integer_targets_with_few_distinct_rows_are_covered(seed):
    random = np.random.default_rng(seed)
    X = random.integers(0, 3, (6000, 2))
    y = X.sum(axis=1) + random.integers(-1, 2, 6000)
    lower, upper = fit_model(X[:2000], y[:2000]).predict_interval(X[2000:]).T
    assert np.mean((lower <= y[2000:]) & (y[2000:] <= upper)) > 0.87


@pytest.mark.parametrize("family", ["linear", "forest"])
def test_leave_one_out_predictions_do_not_leak_the_error(family):
    random = np.random.default_rng(0)
    X = random.integers(0, 2, (6000, 2))
    y = 3 * X.sum(axis=1) + random.normal(size=6000)
    lower, upper = fit_model(X[:1500], y[:1500], families=family).predict_interval(X[1500:]).T
    assert np.mean((lower <= y[1500:]) & (y[1500:] <= upper)) > 0.875


def test_quantiles_do_not_depend_on_the_metric():
    def compute_loss(y, predicted):
        return np.maximum(0.9 * (y - predicted), 0.1 * (predicted - y)).mean()

    random, X = make_features()
    y = X[:, 0] + random.normal(size=len(X))
    for time in (None, np.arange(3000)):
        model = fit_model(X[:3000], y[:3000], time=time, metric=compute_loss)
        below = measure_fraction_below(y[3000:], model.predict_quantiles(X[3000:], LEVELS))
        np.testing.assert_allclose(below, LEVELS, atol=0.08)


def test_the_low_bias_of_mape_is_not_taken_for_drift():
    random, X = make_features()
    y = random.gamma(2, np.exp(X[:, 0]))
    model = fit_model(X[:3000], y[:3000], time=np.arange(3000), metric="mape")
    below = measure_fraction_below(y[3000:], model.predict_quantiles(X[3000:], LEVELS))
    np.testing.assert_allclose(below, LEVELS, atol=0.08)


def test_rows_count_by_their_weight():
    random, X = make_features(3000)
    y = random.random(len(X))
    median = fit_model(X, y, np.where(y > 0.5, 3, 1)).predict_quantiles(X, 0.5)
    assert median.mean() == pytest.approx(2 / 3, abs=0.03)


def test_a_drift_that_validation_saw_may_go_the_other_way():
    random, X = make_features(3000)
    time = np.arange(3000)
    y = X[:, 0] + random.normal(0, 0.3, 3000) + 2 * ((time > 1500) & (time < 1900)) - (time > 2000)
    model = fit_model(X[:2000], y[:2000], time=time[:2000])
    lower, upper = model.predict_interval(X[2000:], 0.8).T
    assert np.mean((lower <= y[2000:]) & (y[2000:] <= upper)) > 0.8


def test_a_duplicate_row_gets_a_narrow_interval():
    random, X = make_features(800)
    y, twice = random.normal(size=800), np.r_[:400, :100]
    lower, upper = fit_model(X[twice], y[twice]).predict_interval(X).T
    assert ((lower < y) & (y < upper) & (upper - lower < 0.1))[:400].all()
    assert (upper - lower)[400:].min() > 2


LEVEL_LISTS = st.lists(st.floats(0, 1, exclude_min=True, exclude_max=True), min_size=1, max_size=8)
FEATURE_VALUES = st.floats(-1e300, 1e300) | st.floats(-1, 1) | st.just(np.nan)


@given(LEVEL_LISTS, st.lists(FEATURE_VALUES, min_size=3, max_size=3))
def test_quantiles_never_cross_and_do_not_depend_on_each_other(claims, levels, row):
    model, X = claims[0], np.vstack([row, claims[1][:200]])
    quantiles = model.predict_quantiles(X, levels)
    assert np.isfinite(quantiles).all()
    assert (np.diff(quantiles[:, np.argsort(levels)]) >= 0).all()
    alone = model.predict_quantiles(X[-1:], levels[-1])
    assert alone[0, 0] == pytest.approx(quantiles[-1, -1], rel=1e-6)


def test_an_interval_is_two_quantiles(claims):
    model, X, _ = claims
    low, high = model.interval_levels(0.8)
    assert high - low == pytest.approx(0.8)
    np.testing.assert_array_equal(
        model.predict_interval(X, 0.8), model.predict_quantiles(X, [low, high])
    )


@pytest.mark.parametrize("jump", [-20, 0, 20])
def test_tails_are_unequal_only_where_that_makes_intervals_shorter(jump, tmp_path):
    random, X = make_features()
    y = X[:, 0] + random.normal(size=len(X)) + jump * (random.random(len(X)) < 0.07)
    fit_model(X[:1500], y[:1500]).save(tmp_path / "model")
    model, X, y = cookoff.load(tmp_path / "model"), X[1500:], y[1500:]
    lower, upper = model.predict_interval(X).T
    assert np.mean((lower <= y) & (y <= upper)) == pytest.approx(0.9, abs=0.025)
    assert np.mean(upper - lower) < 6
    assert model.interval_levels()[0] == pytest.approx(0.05 - 0.04 * np.sign(jump))


def test_extreme_levels_are_extrapolated():
    random, X = make_features(30)
    quantiles = fit_model(X, random.normal(size=30)).predict_quantiles(
        X, [1e-4, 1e-3, 0.999, 0.9999]
    )
    assert (np.diff(quantiles) > 0).all()


@pytest.mark.parametrize("levels", [[], [0], [0.5, 1], 90, [np.nan], "0.5", [[0.1, 0.9]], None])
def test_invalid_levels_are_rejected(claims, levels):
    with pytest.raises(ValueError, match="between 0 and 1"):
        claims[0].predict_quantiles(claims[1], levels)


def test_the_number_of_threads_changes_nothing():
    random, X = make_features(1200)
    y = X[:, 0] * random.exponential(size=len(X))
    one, two = (fit_model(X, y, families="linear", n_jobs=n) for n in (1, 2))
    assert one.intervals.trees.steps.any()
    np.testing.assert_array_equal(one.intervals.trees.steps, two.intervals.trees.steps)


def test_a_version_1_model_gives_quantiles_from_its_intervals(tmp_path):
    expected = json.loads((FIXTURES / "version-1.json").read_text())
    cookoff.load(FIXTURES / "version-1.cookoff").save(tmp_path / "again")
    levels = [1e-9, 0.05, 0.5, 0.95, 1 - 1e-9]
    quantiles = cookoff.load(tmp_path / "again").predict_quantiles(expected["rows"], levels)
    np.testing.assert_allclose(quantiles[:, [1, 3]], expected["bounds"], rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(quantiles[:, 2], expected["predictions"], rtol=1e-4)
    assert (np.diff(quantiles) > 0).all()


@pytest.mark.parametrize("name", ["starts", "columns", "thresholds", "steps"])
def test_damaged_trees_are_rejected(claims, name):
    trees = claims[0].intervals.trees
    restore_component(QuantileTrees, trees.get_state(), feature_count=5)
    array = getattr(trees, name)
    invalid = {"starts": -array, "columns": array + 5, "thresholds": array * np.nan}
    for damaged in (invalid.get(name, array + 1), array[..., 1:]):
        with pytest.raises(ValueError, match="damaged"):
            restore_component(QuantileTrees, trees.get_state() | {name: damaged}, feature_count=5)
