import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.metrics import mean_absolute_error, mean_pinball_loss, r2_score
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from cookoff import AutoRegressor, DataWarning, SchedulerOptions
from cookoff.families.registry import FAMILIES
from cookoff.search.jobs import JobStoppedError

BOOSTING_ONLY = {"families": ["boosting"], "random_state": 0}


@parametrize_with_checks([AutoRegressor(max_trials=3, cv=2, random_state=0)])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_learns_from_a_mixed_table(fitted, new_houses):
    assert fitted.score(*new_houses) > 0.98
    leaderboard = fitted.leaderboard_
    assert len(leaderboard) == 8
    assert leaderboard["loss"].is_sorted()
    assert leaderboard["weight"].min() >= 0
    assert leaderboard["weight"].sum() == pytest.approx(1)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("grouped", [False, True])
def test_each_family_works_alone(family, grouped, houses, new_houses):
    groups = np.arange(600) // 3 if grouped else None
    model = AutoRegressor(max_trials=1, families=[family], cv=2, random_state=0)
    model.fit(*houses, groups=groups)
    assert model.leaderboard_["family"].to_list() == [family]
    assert model.score(*new_houses) > 0.7


def test_a_timed_search_promotes_trials(houses, new_houses):
    model = AutoRegressor(600, max_trials=5, cv=2, random_state=0).fit(*houses)
    assert model.score(*new_houses) > 0.95
    assert model.leaderboard_["error"].is_null().all()
    assert model.leaderboard_["rung"].max() > 0


def test_every_container_gives_the_same_predictions(fitted, new_houses):
    X = new_houses[0]
    expected = fitted.predict(X)
    shuffled = X.select(X.columns[::-1]).with_columns(extra=pl.lit("x"))
    for other in (X.to_pandas(), X.to_arrow(), shuffled):
        np.testing.assert_array_equal(fitted.predict(other), expected)
    np.testing.assert_allclose(fitted.predict(X[7]), expected[7], rtol=1e-7)


def test_a_missing_column_raises_with_its_name(fitted, houses):
    with pytest.raises(ValueError, match="'town'"):
        fitted.predict(houses[0].drop("town"))


def test_unseen_categories_get_equal_predictions(fitted, houses):
    first, second = (fitted.predict(houses[0].with_columns(town=pl.lit(t))) for t in ("Y", "Z"))
    np.testing.assert_array_equal(first, second)
    assert houses[1].min() < first.mean() < houses[1].max()


def test_pickles_and_predicts_from_many_threads(fitted, new_houses):
    copy, expected = pickle.loads(pickle.dumps(fitted)), fitted.predict(new_houses[0])
    with ThreadPoolExecutor(8) as pool:
        for predictions in pool.map(copy.predict, [new_houses[0]] * 8):
            np.testing.assert_array_equal(predictions, expected)


def test_a_seed_gives_one_model_on_any_number_of_threads(fitted, houses):
    for n_jobs in (1, 3):
        other = clone(fitted).set_params(n_jobs=n_jobs).fit(*houses)
        np.testing.assert_array_equal(other.predict(houses[0]), fitted.predict(houses[0]))


def test_works_in_a_pipeline_under_cross_validation():
    X = np.random.default_rng(0).normal(size=(300, 3))
    pipeline = make_pipeline(StandardScaler(), AutoRegressor(max_trials=1, **BOOSTING_ONLY))
    assert cross_val_score(pipeline, X, np.abs(X[:, 0]), cv=3).min() > 0.9


def test_rows_without_a_target_are_dropped_and_counted(houses):
    X, y = houses
    model = AutoRegressor(max_trials=1, **BOOSTING_ONLY).fit(
        X, np.where(np.arange(600) < 50, np.nan, y)
    )
    assert model.model_.history.missing_target_count == 50
    assert model.model_.history.training_row_count == 550


@pytest.mark.parametrize(("factor", "offset"), [(1e-9, 0), (1, 1e9), (1e200, 0)])
def test_accuracy_is_invariant_to_the_target_scale(factor, offset, houses, new_houses):
    model = AutoRegressor(max_trials=1, **BOOSTING_ONLY).fit(houses[0], houses[1] * factor + offset)
    assert r2_score(new_houses[1], (model.predict(new_houses[0]) - offset) / factor) > 0.95


def test_a_constant_target_is_predicted(houses):
    model = AutoRegressor(max_trials=12, cv=2, random_state=0).fit(houses[0], np.full(600, 7.5))
    np.testing.assert_allclose(model.predict(houses[0]), 7.5, atol=1e-2)


def test_predictions_follow_sample_weights():
    X = np.random.default_rng(0).random((800, 2))
    has_high_weight = np.arange(800) % 2 == 0
    model = AutoRegressor(max_trials=2, **BOOSTING_ONLY).fit(
        X, 10.0 * has_high_weight, np.where(has_high_weight, 9, 1)
    )
    assert model.predict(X).mean() == pytest.approx(9, abs=0.2)
    assert model.model_.history.validation_loss == pytest.approx(3, abs=0.1)


@pytest.mark.parametrize(
    ("metric", "statistic"),
    [("rmse", np.mean), ("mae", np.median), ("rmsle", lambda y: np.expm1(np.log1p(y).mean()))],
)
def test_each_metric_predicts_its_optimal_statistic(metric, statistic):
    random = np.random.default_rng(0)
    X, y = random.random((3000, 2)), random.exponential(100, 3000)
    model = AutoRegressor(max_trials=1, metric=metric, **BOOSTING_ONLY).fit(X, y)
    assert model.predict(X).mean() == pytest.approx(statistic(y), rel=0.03)


def test_the_search_minimizes_a_callable_metric():
    random = np.random.default_rng(0)
    X, y = random.random((3000, 2)), random.exponential(100, 3000)
    model = AutoRegressor(max_trials=4, metric=mean_absolute_error, **BOOSTING_ONLY).fit(X, y)
    assert model.predict(X).mean() == pytest.approx(np.median(y), rel=0.1)


@pytest.mark.parametrize(
    "options",
    [
        SchedulerOptions(eval_interval=40, rank_by="window", plateau_patience=2),
        SchedulerOptions(validation_subset=0.5, paired_test_level=0.05, sampler="sobol"),
    ],
)
def test_scheduler_options_change_the_search(options, houses):
    default = AutoRegressor(max_trials=9, cv=2, **BOOSTING_ONLY)
    with_options = clone(default).set_params(options=options).fit(*houses)
    assert with_options.score(*houses) > 0.98
    assert not with_options.leaderboard_["loss"].equals(default.fit(*houses).leaderboard_["loss"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"time_budget": 0}, "time_budget"),
        ({"max_trials": 1.5}, "max_trials"),
        ({"families": ["xgboost"]}, "xgboost"),
        ({"metric": "r2"}, "metric must be one of"),
        ({"metric": r2_score}, "lower for better"),
        ({"random_state": "a"}, "random_state"),
    ],
)
def test_invalid_arguments_raise(arguments, message, houses):
    with pytest.raises(ValueError, match=message):
        AutoRegressor(**arguments).fit(*houses)


def test_if_every_trial_fails_the_first_cause_is_raised(houses, monkeypatch):
    monkeypatch.setattr(FAMILIES["forest"], "fit", lambda *_: 1 / 0)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        AutoRegressor(max_trials=2, families="forest").fit(*houses)
    model = AutoRegressor(max_trials=4, families="forest,linear").fit(*houses)
    failed = model.leaderboard_.filter(family="forest")
    assert set(failed["status"]) == {"failed"}
    assert failed["weight"].sum() == 0


def test_the_search_survives_a_stopped_promotion(houses, monkeypatch):
    fit, stopped = FAMILIES["boosting"].fit_together, []

    def stop_once(tasks, settings, resource):
        if resource > 300 and not stopped:
            stopped.append(resource)
            raise JobStoppedError
        return fit(tasks, settings, resource)

    monkeypatch.setattr(FAMILIES["boosting"], "fit_together", stop_once)
    assert AutoRegressor(600, max_trials=3, cv=2, **BOOSTING_ONLY).fit(*houses).score(*houses) > 0.9
    assert stopped


def test_a_callable_metric_sees_the_exact_targets():
    X, seen = np.random.default_rng(0).random((300, 2)), set()

    def compute_loss(y_true, y_pred):
        seen.update(y_true)
        return np.abs(y_true - y_pred).mean()

    rows = np.r_[:300, 0]
    AutoRegressor(max_trials=1, metric=compute_loss, **BOOSTING_ONLY).fit(
        X[rows], (X[rows, 0] * 7).round()
    )
    assert seen == set(range(8))


@pytest.mark.parametrize("level", [0.2, 0.9])
def test_an_asymmetric_callable_metric_is_minimized(level):
    random = np.random.default_rng(0)
    X = random.random((4000, 2))
    y = 3 * X[:, 0] + random.normal(size=4000)

    def compute_pinball_loss(y_true, y_pred):
        return mean_pinball_loss(y_true, y_pred, alpha=level)

    model = AutoRegressor(
        max_trials=2, families="linear", metric=compute_pinball_loss, random_state=0
    )
    is_below = y[2000:] < model.fit(X[:2000], y[:2000]).predict(X[2000:])
    assert is_below.mean() == pytest.approx(level, abs=0.03)


def test_roles_by_name_equal_roles_by_vector(houses):
    X, y = houses
    street, weight = np.arange(600) // 4, 1.0 + np.arange(600) % 3
    model = AutoRegressor(max_trials=1, cv=2, **BOOSTING_ONLY)
    expected = model.fit(X, y, weight, groups=street, time=X["sold"]).predict(X)
    model.fit(X.with_columns(street=street, w=weight), y, "w", groups="street", time="sold")
    np.testing.assert_array_equal(model.predict(X), expected)
    with pytest.raises(ValueError, match="groups names 'road'"):
        model.fit(X, y, groups="road")


def test_columns_overrides_the_inferred_kinds(houses):
    X = houses[0].with_columns(zone=pl.int_range(600) % 7)
    model = AutoRegressor(
        max_trials=1, columns={"zone": "category", "age": "ignore"}, **BOOSTING_ONLY
    )
    kinds = model.fit(X, houses[1]).model_.schema.kinds
    assert (kinds["zone"], kinds["age"]) == ("category", "dropped")


def test_fit_emits_data_warnings(houses):
    with pytest.warns(DataWarning, match="no time order"):
        AutoRegressor(max_trials=1, families="linear").fit(*houses)


@pytest.mark.parametrize("outlier", [1e12, -1e9, 1e5])
def test_a_target_outlier_raises_unless_bounds_include_it(outlier):
    random = np.random.default_rng(0)
    X, y = random.random((500, 2)), random.normal(100, 10, 500)
    y[3], y[41] = np.nan, outlier
    with pytest.raises(ValueError, match="in row 41,"):
        AutoRegressor(max_trials=1).fit(X, y)
    AutoRegressor(max_trials=1, families="linear", bounds=(-1e12, 1e12)).fit(X, y)


def test_a_search_without_a_finished_trial_warns_of_the_cause(houses, monkeypatch):
    monkeypatch.setattr("cookoff.automl.search.runner.MEMORY_FRACTION", 0)
    with pytest.warns(DataWarning) as caught:
        model = AutoRegressor(max_trials=2, families="forest").fit(*houses)
    assert "NO TRIAL FINISHED" in str(caught[-1].message)
    assert "memory" in str(caught[-1].message)
    assert model.score(*houses) > 0.7


def test_an_executor_is_shared_by_clones_and_not_pickled(houses):
    with ThreadPoolExecutor(2) as executor:
        model = clone(AutoRegressor(max_trials=1, executor=executor, **BOOSTING_ONLY)).fit(*houses)
        assert model.executor is executor
    assert pickle.loads(pickle.dumps(model)).score(*houses) == model.score(*houses)


def test_a_quantile_is_compared_with_the_best_constant():
    random = np.random.default_rng(0)
    X, y = random.random((2000, 2)), random.normal(size=2000)
    model = AutoRegressor(max_trials=1, families="linear", metric=("quantile", 0.9), random_state=0)
    metrics = model.fit(X[:1000], y[:1000]).evaluate(X[1000:], y[1000:])
    name, baselines = model.model_.history.metric, metrics["baselines"]
    assert baselines["quantile"][name] == pytest.approx(metrics[name], rel=0.05)
    assert baselines["quantile"][name] < 0.6 * baselines["mean"][name]
