import numpy as np
import polars as pl
import pytest
from sklearn.model_selection import GroupKFold, TimeSeriesSplit

import cookoff
from cookoff import AutoRegressor
from cookoff.automl import Dataset, FitConfig, Search, fit_model
from cookoff.automl.budget import Budget
from cookoff.automl.data.preparation import prepare_table
from cookoff.automl.search.proposals import TrialProposer
from cookoff.automl.search.trial import _TrialTrainer
from cookoff.automl.targets import refit_with_test_rows
from cookoff.families.registry import FAMILIES


def compute_rmse(y, predictions):
    return np.sqrt(np.mean((y - predictions) ** 2))


def test_no_model_finds_signal_in_noise_with_4000_categories():
    random = np.random.default_rng(0)
    X = pl.DataFrame({"shop": random.permutation(12_000) % 4000, "x": random.random(12_000)})
    X, y = X.with_columns(shop=pl.format("s{}", "shop")), random.normal(size=12_000)
    model = AutoRegressor(max_trials=14, cv=3, random_state=0).fit(X, y)
    assert model.model_.schema.kinds["shop"] == "category"
    assert set(model.leaderboard_["family"]) == set(FAMILIES)
    assert model.leaderboard_["loss"].min() >= 0.98 * y.std()


def test_pure_noise_gives_no_worse_than_the_mean():
    random = np.random.default_rng(1)
    X, y = random.normal(size=(5000, 10)), random.normal(size=5000)
    model = AutoRegressor(max_trials=8, cv=3, random_state=0).fit(X[:4000], y[:4000])
    assert model.score(X[4000:], y[4000:]) >= -0.02


@pytest.mark.parametrize("cv", [3, GroupKFold(3)])
def test_the_error_with_groups_is_the_error_on_new_groups(cv):
    random = np.random.default_rng(0)
    groups = np.repeat(np.arange(600), 6)
    X = pl.DataFrame(random.normal(size=(600, 3))[groups]).with_columns(
        customer=pl.Series([f"c{group}" for group in groups])
    )
    y = random.normal(size=600)[groups] + random.normal(0, 0.3, len(groups))
    model = AutoRegressor(max_trials=6, cv=cv, random_state=0)
    model.fit(X[:1800], y[:1800], groups=groups[:1800])
    on_new_groups = compute_rmse(y[1800:], model.predict(X[1800:]))
    assert model.model_.history.validation_loss == pytest.approx(on_new_groups, rel=0.15)


@pytest.mark.parametrize("uses_splitter", [False, True])
def test_with_time_validation_rows_follow_the_training_rows(uses_splitter, monkeypatch):
    random = np.random.default_rng(0)
    time = np.arange(500) if uses_splitter else random.permutation(500)
    X = np.column_stack([time**1.5, random.random(500)])  # Unevenly spaced, so not a series.
    y = 10.0 * (time >= 470) + random.random(500)
    splits, build_task = [], _TrialTrainer._build_task

    def record_split(trainer, fold, features):
        if not trainer.plan.is_refit:
            splits.append([trainer._data.X[rows, 0] for rows in trainer._data.folds[fold]])
            assert fold >= 0
        return build_task(trainer, fold, features)

    monkeypatch.setattr(_TrialTrainer, "_build_task", record_split)
    model = AutoRegressor(max_trials=4, families="boosting,forest", random_state=0)
    if uses_splitter:
        model.set_params(cv=TimeSeriesSplit(3)).fit(X, y)
    else:
        model.fit(X, y, time=time)
    assert model.leaderboard_["error"].is_null().all()
    assert splits
    assert all(train.max() < valid.min() for train, valid in splits)
    # Only the refit has seen the step among the newest rows.
    assert model.predict([[499**1.5, 0.5]])[0] > model.predict([[400**1.5, 0.5]])[0] + 0.5


def test_intervals_cover_and_widen_with_the_noise():
    random = np.random.default_rng(0)
    X = random.random((8000, 3))
    y = 5 * X[:, 1] + random.normal(0, 0.1 + 2 * X[:, 0] ** 2)
    model = AutoRegressor(max_trials=2, families="boosting", random_state=0)
    lower, upper = model.fit(X[:3000], y[:3000]).predict_interval(X[3000:]).T
    is_covered, noise = (lower <= y[3000:]) & (y[3000:] <= upper), X[3000:, 0]
    assert 0.88 <= is_covered.mean() <= 0.93
    assert is_covered[noise > 0.8].mean() >= 0.85
    assert (upper - lower)[noise > 0.8].mean() > 3 * (upper - lower)[noise < 0.2].mean()


@pytest.mark.parametrize(("coverage", "message"), [(90, "between 0 and 1"), (0.9999, "too few")])
def test_an_invalid_coverage_raises(fitted, houses, coverage, message):
    with pytest.raises(ValueError, match=message):
        fitted.predict_interval(houses[0], coverage)


def test_families_with_internal_validation_get_no_categorical_crosses(houses):
    model = AutoRegressor(max_trials=6, families="forest", cv=2, random_state=0)
    model.fit(houses[0].drop("town"), houses[1])
    assert len(model.model_.ensemble.members[0].models) == 1
    assert not any('"keys": true' in settings for settings in model.leaderboard_["settings"])


def test_many_noise_categories_do_not_bias_the_validation_loss():
    random = np.random.default_rng(0)
    X, y = random.integers(0, 12, (1800, 30)), random.normal(size=1800)
    X = np.char.add("level", X.astype(str))
    model = AutoRegressor(max_trials=8, cv=3, random_state=0).fit(X[:900], y[:900])
    assert model.leaderboard_["loss"].min() >= 0.98 * y[:900].std()
    assert model.score(X[900:], y[900:]) >= -0.02


@pytest.mark.parametrize("limit", [{"time_budget": 600, "max_trials": 2}, {"max_trials": 2}])
def test_duplicates_do_not_leak_and_are_looked_up(limit, tmp_path):
    random = np.random.default_rng(0)
    X = random.normal(size=(2400, 4))
    y, twice = X[:, 0] + random.normal(size=2400), np.r_[:400, :400]
    AutoRegressor(random_state=0, **limit).fit(X[twice], y[twice]).save(tmp_path / "model")
    model = cookoff.load(tmp_path / "model")
    lower, upper = model.predict_interval(X[400:]).T
    assert np.mean((lower <= y[400:]) & (y[400:] <= upper)) > 0.85
    np.testing.assert_allclose(model.predict(X[:400]), y[:400], atol=1e-9)


def test_rows_that_are_equal_by_chance_are_not_merged():
    random = np.random.default_rng(0)
    x = random.integers(0, 3, 5000)
    y = np.clip(2 + x + random.integers(-1, 2, 5000), 1, 5)
    model = AutoRegressor(max_trials=1, random_state=0).fit(x[:, None], y)
    np.testing.assert_allclose(model.predict([[0], [1], [2]]), [2, 3, 4], atol=0.08)


def test_the_linear_baseline_is_linear_in_heavy_tails():
    random = np.random.default_rng(0)
    X = random.lognormal(0, 1.5, (2000, 3))
    y = X @ [3, 2, 1] + random.normal(size=2000)
    model = AutoRegressor(max_trials=2, families="linear").fit(X[:1000], y[:1000])
    assert compute_rmse(y[1000:], model.model_.predict_linear_baseline(X[1000:])) < 1.1
    assert compute_rmse(y[1000:], model.predict(X[1000:])) < 1.1


def test_a_sample_in_time_keeps_several_times():
    time = np.repeat([2020, 2021], 2000)
    dataset = Dataset.from_arguments(np.ones((4000, 1)), np.arange(4000), time=time)
    data = prepare_table(dataset, FitConfig(time_budget=0.001)).data
    assert len(data.y) == 500
    assert set(data.splitter.time) == {2020, 2021}


def test_a_refit_survives_new_categories_and_a_lower_target(monkeypatch):
    monkeypatch.setattr(
        TrialProposer, "get_params", lambda self, _: self._portfolio[0] | {"target": "log"}
    )
    random = np.random.default_rng(0)
    X = pl.DataFrame({"x": random.random(600), "shop": ["a", "b", "c", "d"] * 125 + ["new"] * 100})
    y = np.exp(3 * X["x"].to_numpy()) + 50 * (X["shop"] == "new").to_numpy()
    y[-1] = -1
    dataset, config = Dataset.from_arguments(X, y), FitConfig(max_trials=1)
    tested = fit_model(dataset.take(np.arange(500)), config, Search())
    model = refit_with_test_rows(tested, dataset, np.arange(500, 600), config, Budget())
    new, never_seen = model.predict([{"x": 0.5, "shop": shop} for shop in ("new", "other")])
    assert new > 30 > never_seen > 0


@pytest.mark.parametrize(("first", "n_days"), [("2020-01-06", 355), ("2020-03-04", 26)])
def test_a_trend_continues_into_a_new_year_or_month(first, n_days):
    random, day = np.random.default_rng(0), np.arange(n_days + 10).repeat(20)
    X = pl.DataFrame({"date": np.datetime64(first) + day, "x": random.random(len(day))})
    y, is_past = 100 * day / n_days + random.normal(size=len(day)), day < n_days
    model = AutoRegressor(max_trials=2, families="linear", random_state=0)
    model.fit(X.filter(is_past), y[is_past], time="date")
    assert compute_rmse(y[~is_past], model.predict(X.filter(~is_past))) < 2


def test_rows_of_equal_weight_weigh_the_same_in_the_gp(monkeypatch):
    random, tasks = np.random.default_rng(0), []
    fit = FAMILIES["gp"].fit
    monkeypatch.setattr(FAMILIES["gp"], "fit", lambda *args: tasks.append(args[0]) or fit(*args))
    model = AutoRegressor(max_trials=1, families="gp", cv=2, random_state=0)
    model.fit(random.random((100, 2)), random.random(100), np.r_[500, np.ones(99)])
    assert {task.can_train_on_valid for task in tasks} == {True}
    for task in tasks:
        assert task.weights_valid.min() == pytest.approx(task.weights.min())
