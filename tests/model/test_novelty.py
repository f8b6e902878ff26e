"""Intervals on rows that are unlike the training rows."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cookoff import AutoRegressor

pytestmark = pytest.mark.filterwarnings("ignore::cookoff.DataWarning")


def fit_model(X, y, families="boosting", **arguments):
    estimator = AutoRegressor(max_trials=1, families=families, cv=3, n_jobs=1, random_state=0)
    return estimator.fit(X, y, **arguments).model_


def measure_coverage(model, X, y, coverage=0.9):
    lower, upper = model.predict_interval(X, coverage).T
    return np.mean((lower <= y) & (y <= upper))


def measure_widening(model, X):
    without_novelty = replace(model, intervals=replace(model.intervals, novelty=None))
    return (
        np.diff(model.predict_interval(X)).mean()
        / np.diff(without_novelty.predict_interval(X)).mean()
    )


def make_farms(seed, n_rows=1500, first_farm=0, rain=(0, 1)):
    random = np.random.default_rng(seed)
    farm, rain = first_farm + random.integers(0, 60, n_rows), random.uniform(*rain, n_rows)
    soil = np.random.default_rng(0).normal(0, 3, 120)
    X = pl.DataFrame(
        {"farm": [f"f{k}" for k in farm], "rain": rain, "noise": random.random(n_rows)}
    )
    return X, soil[farm] + 10 * rain + random.normal(0, 0.5, n_rows)


@pytest.fixture(scope="module")
def model():
    return fit_model(*make_farms(1))


def test_rows_like_the_training_rows_are_not_widened(model):
    X, y = make_farms(2)
    assert measure_coverage(model, X, y) >= 0.88
    assert measure_widening(model, X) < 1.001


@pytest.mark.parametrize("new", [{"rain": (1, 3)}, {"rain": (-2, 0)}, {"first_farm": 60}])
def test_new_values_and_categories_are_covered(model, new):
    assert measure_coverage(model, *make_farms(2, **new)) >= 0.85


@pytest.mark.parametrize("columns", [["rain"], ["farm"], ["farm", "rain", "noise"]])
def test_new_missing_values_are_covered_by_informative_intervals(model, columns):
    X, y = make_farms(2)
    X = X.with_columns(pl.lit(None).alias(name) for name in columns)
    assert measure_coverage(model, X, y) >= 0.85
    assert np.diff(model.predict_interval(X)).mean() < np.ptp(y)


@pytest.mark.parametrize("missing_count", [0, 4])
def test_a_rare_missing_category_or_text_is_covered(missing_count):
    random = np.random.default_rng(0)
    words, kind = random.integers(40, size=(1500, 8)), random.integers(5, size=1500)
    y = random.normal(size=40)[words].sum(axis=1) + 2 * kind + random.normal(0, 0.3, 1500)
    texts = [" ".join(f"{'bdfgk'[w % 5]}a{'lmnprstv'[w // 5]}o" for w in row) for row in words]
    kinds = ["abcde"[k] for k in kind]
    texts[:missing_count] = kinds[10 : 10 + missing_count] = [None] * missing_count
    X = pl.DataFrame({"text": texts, "kind": kinds})
    model, X, y = fit_model(X[:1000], y[:1000], "linear"), X[1000:], y[1000:]
    assert measure_widening(model, X) < 1.02
    for column in X.columns:
        assert (
            measure_coverage(model, X.with_columns(pl.lit(None, pl.String).alias(column)), y) >= 0.8
        )


@pytest.mark.parametrize("value", [1e6, None])
def test_an_uninformative_column_widens_nothing(model, value):
    assert measure_widening(model, make_farms(2)[0].with_columns(noise=pl.lit(value))) < 1.001


@given(st.floats(1, 1e308), st.floats(1, 1e308))
def test_extra_std_is_finite_and_grows_with_the_distance(model, first, second):
    rows = {"farm": ["f1"] * 2, "rain": sorted([first, second]), "noise": [0.5] * 2}
    near, far = model.intervals.novelty.compute_extra_std(model.schema.encode(rows))
    assert 0 < near <= far < np.inf


def test_a_category_that_never_had_a_target_is_unseen():
    (X, y), (X_new, y_new) = make_farms(1), make_farms(2, first_farm=60)
    model = fit_model(pl.concat([X, X_new]), np.r_[y, y_new * np.nan])
    assert measure_coverage(model, X_new, y_new) >= 0.85
    assert measure_widening(model, X) == 1


def test_new_groups_are_not_counted_twice():
    X, y = make_farms(1)
    assert (
        measure_widening(fit_model(X, y, groups=X["farm"]), make_farms(2, first_farm=60)[0]) < 1.001
    )


def test_rows_with_no_some_and_only_missing_values_are_each_covered():
    random = np.random.default_rng(0)
    X = random.normal(size=(3000, 8))
    y = X.sum(axis=1)
    X[random.random(X.shape) < 0.04] = np.nan
    model = fit_model(X[:1500], y[:1500], "linear")
    is_complete = ~np.isnan(X[1500:]).any(axis=1)
    for rows in (is_complete, ~is_complete):
        assert 0.85 <= measure_coverage(model, X[1500:][rows], y[1500:][rows]) <= 0.96
    assert measure_coverage(model, X[1500:] * np.nan, y[1500:]) >= 0.85


@pytest.mark.parametrize("missing_count", [5, 20, 60, 300])
@pytest.mark.parametrize("is_category", [False, True])
def test_a_missing_value_is_covered_however_rare_it_was(missing_count, is_category):
    random = np.random.default_rng(missing_count)
    value, other = random.integers(0, 9, 5000), random.normal(size=5000)
    y = value + other + random.normal(0, 0.3, 5000)
    column = pl.Series(np.array(list("abcdefghi"))[value] if is_category else value)
    X = pl.DataFrame({"a": column.scatter([*range(missing_count)], None), "b": other})
    model, X_new = fit_model(X[:3000], y[:3000], "linear"), X[3000:]
    assert measure_coverage(model, X_new.with_columns(a=column.clear(2000)), y[3000:]) >= 0.8
    assert 0.87 <= measure_coverage(model, X_new, y[3000:]) <= 0.93


def test_the_columns_that_matter_are_found_in_a_wide_table():
    random = np.random.default_rng(0)
    numbers, codes = random.normal(size=(800, 60)), random.integers(0, 10, (800, 40))
    X = pl.DataFrame(numbers * 1e100).hstack(
        pl.DataFrame({f"c{j}": np.char.add("level", codes[:, j].astype(str)) for j in range(40)})
    )
    y = numbers[:, 50] + numbers[:, 55] ** 2 + 2 * (codes[:, 30] % 2) + random.normal(0, 0.3, 800)
    novelty = fit_model(X, y).intervals.novelty
    assert novelty.features[novelty.importances > 0.25].tolist() == [50, 55, 90]


def test_a_small_effect_counts_if_the_noise_is_smaller():
    random = np.random.default_rng(0)
    X = random.normal(size=(1000, 3))
    y = 100 * X[:, 0] + X[:, 1] + random.normal(0, 0.01, 1000)
    model = fit_model(X[:500], y[:500], "linear")
    assert measure_coverage(model, X[500:] * [1, np.nan, 1], y[500:]) >= 0.85
    assert model.intervals.novelty.features.tolist() == [0, 1]


def make_trend(n_days=1600):
    random = np.random.default_rng(0)
    X = np.column_stack([np.arange(n_days), random.normal(size=n_days)])
    return X, X[:, 0] / 50 + X[:, 1] + random.normal(0, 0.3, n_days)


def test_with_time_intervals_widen_only_past_what_validation_saw():
    X, y = make_trend()
    model = fit_model(X[:800], y[:800], time=X[:800, 0])
    assert measure_widening(model, X[800:880]) < 1.01
    assert measure_coverage(model, X[1000:], y[1000:]) >= 0.85


def test_a_trend_that_held_in_validation_widens_slowly():
    X, y = make_trend()
    X[:, 0] += np.random.default_rng(1).uniform(0, 0.9, len(X))  # Even times would be a series.
    model = fit_model(X[:800], y[:800], "linear", time=X[:800, 0])
    assert 1.1 < measure_widening(model, X[900:1000]) < 2.5


@pytest.mark.parametrize("error", [0, 30])
def test_one_heavy_row_does_not_decide_the_intervals_of_the_others(error):
    random = np.random.default_rng(0)
    X = random.normal(size=(4000, 2))
    y, weights = X[:, 0] + random.normal(size=4000), np.r_[400, np.ones(999)]
    X[0], y[0] = 0, error
    model = fit_model(X[:1000], y[:1000], sample_weight=weights)
    assert 0.87 <= measure_coverage(model, X[1000:], y[1000:]) <= 0.94
