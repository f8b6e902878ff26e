from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import make_scorer, mean_absolute_error
from sklearn.model_selection import TimeSeriesSplit

import cookoff
from cookoff import AutoRegressor
from cookoff.families.registry import FAMILIES

FAST_ARGUMENTS = {"max_trials": 2, "families": "forest,linear", "cv": 2, "random_state": 0}


def list_members(model):
    return sorted((m.spec.family, repr(m.spec.params)) for m in model.ensemble.members)


def test_the_same_members_learn_new_rows_and_categories(fitted, houses, new_houses, tmp_path):
    X, y = new_houses
    is_new = (X["town"] == "Aa").to_numpy()
    X, y = X.with_columns(town=pl.col("town").replace("Aa", "New")), y + 500 * is_new
    fitted.save(tmp_path / "model")
    before = fitted.predict(houses[0])
    refitted = cookoff.refit(cookoff.load(tmp_path / "model"), X[:300], y[:300], cv=3)
    assert list_members(refitted) == list_members(fitted.model_)
    assert refitted.evaluate(X[300:], y[300:])["r2"] > 0.97
    lower, upper = refitted.predict_interval(X[300:], strict=True).T
    assert np.mean((lower <= y[300:]) & (y[300:] <= upper)) > 0.8
    np.testing.assert_array_equal(fitted.predict(houses[0]), before)


def test_the_intervals_follow_the_new_noise(houses):
    X, y = houses
    model = AutoRegressor(**FAST_ARGUMENTS).fit(X, y)
    noisy = cookoff.refit(model, X, y + np.random.default_rng(5).normal(1000, 150, len(y)))
    assert isinstance(noisy, AutoRegressor)
    assert np.ptp(noisy.predict_interval(X), axis=1).mean() == pytest.approx(3.3 * 150, rel=0.2)


def test_role_columns_are_stored_and_role_vectors_are_required(houses):
    X, y = houses[0].with_columns(street=pl.int_range(600) // 5), houses[1]
    model = AutoRegressor(**FAST_ARGUMENTS).fit(
        X, y, np.arange(600) + 1, groups="street", time="sold"
    )
    with pytest.raises(ValueError, match="pass sample_weight="):
        cookoff.refit(model, X, y)
    with pytest.raises(ValueError, match="'street', which the new rows lack"):
        cookoff.refit(model, X.drop("street"), y, np.ones(600))
    with pytest.raises(ValueError, match="'town'"):
        cookoff.refit(model, X.drop("town"), y, np.ones(600))
    refitted = cookoff.refit(model, X.with_columns(leak=y), y, np.ones(600)).model_
    assert "later than" in refitted.history.validation
    assert "each group" in refitted.history.validation
    assert refitted.schema.used_columns == model.model_.schema.used_columns


def test_the_metric_the_kinds_and_the_bounds_are_preserved(houses):
    X, y = houses[0].with_columns(zone=pl.int_range(600) % 5), houses[1]
    model = AutoRegressor(
        metric=mean_absolute_error, columns={"zone": "category"}, bounds=(1, 9000), **FAST_ARGUMENTS
    ).fit(X, y)
    with pytest.raises(ValueError, match="metric="):
        cookoff.refit(model.model_, X, y)
    refitted = cookoff.refit(model, X, y).model_
    assert refitted.history.metric == "mean_absolute_error"
    assert (refitted.schema.kinds["zone"], refitted.bounds) == ("category", (1, 9000))


def test_a_column_that_was_empty_in_one_refit_is_restored_by_the_next(houses, tmp_path):
    X, y = houses[0].with_columns(zone=pl.int_range(600) % 5, age=pl.int_range(600) % 7), houses[1]
    model = AutoRegressor(columns={"zone": "category"}, monotone={"age": -1}, **FAST_ARGUMENTS).fit(
        X, y
    )
    with pytest.warns(cookoff.DataWarning, match="Left out of this refit.*'age', 'zone'"):
        reduced = cookoff.refit(model, X.with_columns(zone=1, age=None), y)
    reduced.save(tmp_path / "model")
    refitted = cookoff.refit(cookoff.load(tmp_path / "model"), X[X.columns[::-1]], y)
    assert refitted.schema.kinds == model.model_.schema.kinds
    assert refitted.history.config == model.model_.history.config
    assert refitted.history.validation == model.model_.history.validation


def test_the_series_key_survives_a_refit_on_a_single_series():
    X = pl.DataFrame({"week": np.repeat(np.arange(40), 2), "shop": ["a", "b"] * 40})
    y = np.tile([10, 30], 40) + np.random.default_rng(0).normal(size=80)
    model = AutoRegressor(max_trials=1, families="linear").fit(X, y, time="week", series="shop")
    refitted = cookoff.refit(cookoff.refit(model, X[::2], y[::2], allow_history_loss=True), X, y)
    future = pl.DataFrame({"week": [40, 40], "shop": ["a", "b"]})
    np.testing.assert_allclose(refitted.predict(future), [10, 30], atol=3)


def test_user_defined_splits_are_never_replaced_by_random_ones(houses):
    model = AutoRegressor(max_trials=1, families="linear", cv=TimeSeriesSplit(2)).fit(*houses)
    with pytest.raises(ValueError, match="your own splits"):
        cookoff.refit(model.model_, *houses)
    assert "given splitter" in cookoff.refit(model, *houses).model_.history.validation


def test_a_refit_on_an_array_keeps_the_names_and_a_new_metric():
    X = pl.DataFrame(np.random.default_rng(0).normal(size=(100, 2)), ["a", "b"])
    model = AutoRegressor(max_trials=1, families="linear").fit(X, X["a"])
    refitted = cookoff.refit(model, X.to_numpy(), X["a"], metric="mae")
    np.testing.assert_allclose(refitted.predict(X["b", "a"]), X["a"], atol=0.1)
    assert cookoff.refit(refitted, X, X["a"]).model_.history.metric == "mae"


def test_each_target_keeps_its_own_columns():
    X = pl.DataFrame({"x": np.linspace(0, 1, 100), "lab": [1, 2] * 50})
    y = X.select(a="x", b=pl.col("x") + pl.col("lab"))
    only_in_one_lab = y.with_columns(a=pl.when(X["lab"] == 1).then("a"))
    model = AutoRegressor(max_trials=1, families="linear").fit(X, only_in_one_lab)
    np.testing.assert_allclose(cookoff.refit(model, X, y).predict(X), y, atol=0.1)


def test_a_scorer_is_rejected_as_a_metric(houses):
    with pytest.raises(TypeError, match="In place of a scorer"):
        AutoRegressor(metric=make_scorer(mean_absolute_error)).fit(*houses)


def test_a_member_that_underfits_the_new_rows_loses_its_weight():
    random = np.random.default_rng(0)
    X, noise = random.normal(size=(600, 3)), random.normal(size=600)
    model = AutoRegressor(**FAST_ARGUMENTS).fit(X, 3 * X[:, 0] + np.abs(X[:, 1]) + noise)
    assert model.model_.history.families["linear"]["weight"] > 0.2
    refitted = cookoff.refit(model, X, 10 * np.abs(X[:, 0]) + noise)
    assert refitted.model_.history.families["linear"]["weight"] < 0.1


def test_a_refit_whose_members_fail_raises(houses, monkeypatch):
    model = AutoRegressor(max_trials=1, families="forest").fit(*houses)
    monkeypatch.setattr(FAMILIES["forest"], "fit", lambda *_: 1 / 0)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        cookoff.refit(model, *houses)


def test_a_version_1_model_is_refitted():
    old = cookoff.load(Path(__file__).parent.parent / "model" / "fixtures" / "version-1.cookoff")
    random = np.random.default_rng(0)
    X = pl.DataFrame(
        {"size": random.random(300), "shop": ["a", "b"] * 150, "x": random.random(300)}
    )
    y = 10 * X["size"] + random.normal(size=300)
    refitted = cookoff.refit(old, X[:200], y[:200], cv=2)
    assert refitted.leaderboard_["settings"].equals(
        old.leaderboard_.filter(pl.col("weight") > 0)["settings"]
    )
    assert refitted.evaluate(X[200:], y[200:])["rmse"] < 1.3
