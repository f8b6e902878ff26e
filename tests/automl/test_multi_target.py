import pickle
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest

import cookoff
from cookoff import AutoRegressor
from cookoff.automl import Clock, Dataset, FitConfig, fit_model, fit_targets, plan_targets

FAST_ARGUMENTS = {"max_trials": 2, "families": "forest,linear", "cv": 2, "random_state": 0}


@pytest.fixture(scope="module")
def samples():
    random = np.random.default_rng(0)
    X = pd.DataFrame(random.random((400, 3)), columns=list("abc"))
    noise = random.normal(0, 0.05, (400, 3))
    Y = pd.DataFrame({"mass": 1e6 * (X.a + noise[:, 0]), "ph": X.b + noise[:, 1]})
    return X, Y.assign(hardness=(1e-6 * (X.a * X.c + noise[:, 2])).where(X.index % 3 > 0))


@pytest.fixture(scope="module")
def multi_target(samples):
    return AutoRegressor(**FAST_ARGUMENTS).fit(*samples)


def test_each_target_gets_the_model_of_a_separate_fit(multi_target, samples):
    X, Y = samples
    for index, name in enumerate(Y):
        single_target = AutoRegressor(**FAST_ARGUMENTS).fit(X, Y[name])
        np.testing.assert_array_equal(multi_target.predict(X)[:, index], single_target.predict(X))
        quantiles = multi_target.predict_quantiles(X, [0.2, 0.7])[:, index]
        np.testing.assert_array_equal(quantiles, single_target.predict_quantiles(X, [0.2, 0.7]))
        assert multi_target.evaluate(X, Y.iloc[:, ::-1])[name] == single_target.evaluate(X, Y[name])
    assert multi_target.predict_interval(X).shape == (400, 3, 2)
    assert multi_target.leaderboard_["target"].unique(maintain_order=True).to_list() == list(Y)
    assert multi_target.importance(X, Y).filter(target="ph")["column"][0] == "b"
    sums = multi_target.explain(X[:2]).drop("(target)").sum_horizontal()
    np.testing.assert_allclose(sums, multi_target.predict(X[:2]).T.ravel())


def test_targets_are_saved_reported_and_refitted_together(multi_target, samples, tmp_path):
    X, Y = samples
    multi_target.save(tmp_path / "model")
    loaded = cookoff.load(tmp_path / "model")
    for copy in (loaded, pickle.loads(pickle.dumps(multi_target))):
        np.testing.assert_array_equal(copy.predict(X), multi_target.predict(X))
    page = loaded.report(None, X, Y).html
    assert page.count("<html") == 1
    assert all(f"</span> {name}</h1>" in page for name in Y)
    doubled = cookoff.refit(loaded, X, 2 * Y.to_numpy(), cv=2).predict(X)
    np.testing.assert_allclose(
        doubled.mean(axis=0), 2 * multi_target.predict(X).mean(axis=0), rtol=0.05
    )


@pytest.mark.parametrize("model_count", [1, 2])
def test_interrupt_keeps_the_targets_so_far(multi_target, samples, monkeypatch, model_count):
    X, Y = samples
    outcomes = iter([fit_model] * model_count + [Mock(side_effect=KeyboardInterrupt)])
    monkeypatch.setattr("cookoff.automl.targets.fit_model", lambda *a: next(outcomes)(*a))
    model = AutoRegressor(**FAST_ARGUMENTS)
    with pytest.raises(KeyboardInterrupt, match=r"covers 'mass'.*but not .*'hardness'"):
        model.fit(X, Y)
    assert list(model.model_.models) == list(Y)[:model_count]
    np.testing.assert_array_equal(model.predict(X), multi_target.predict(X)[:, :model_count])


def test_an_error_names_its_target(multi_target, samples):
    X, Y = samples
    with pytest.raises(ValueError, match=r"Target 'ph'.*infinity"):
        AutoRegressor(**FAST_ARGUMENTS).fit(X, Y.assign(ph=np.inf))
    with pytest.raises(ValueError, match="must hold the targets 'mass', 'ph', 'hardness'"):
        multi_target.evaluate(X, Y[["mass", "ph"]])
    with pytest.raises(ValueError, match="at least 20 s"):
        AutoRegressor(10).fit(X, np.ones((400, 100)))


def test_a_target_compensates_for_the_previous_overrun(samples, monkeypatch):
    current_time = [0.0]

    def overrun_budget(dataset, config, strategy, budget):
        current_time[0] += config.time_budget - budget.get_time() + 0.1
        return Mock()

    monkeypatch.setattr("cookoff.automl.budget.time.perf_counter", lambda: current_time[0])
    monkeypatch.setattr("cookoff.automl.targets.fit_model", overrun_budget)
    X, Y = samples
    datasets = {name: Dataset.from_arguments(X, Y[name]) for name in Y}
    fit_targets(plan_targets(datasets, FitConfig(time_budget=9)), Clock())
    assert current_time[0] == pytest.approx(9.1)
