import json
import pickle
from datetime import date

import numpy as np
import polars as pl
import pytest

import cookoff
from cookoff.cli.app import run
from cookoff.forecasting.temporal import Trend
from cookoff.objectives.metrics import RMSE
from cookoff.objectives.registry import parse_metric
from cookoff.serialization.archive import ModelFileError, read_model_file, write_model_file

ROLES = {"time": "month", "series": "shop", "horizon": 6}


def compute_rmse(model, table):
    return RMSE(table[:, -1].to_numpy(), model.predict(table[:, :-1]))


def test_growth_and_season_are_continued_and_compared_with_naive_forecasts(model, split):
    past, future = split
    metrics, y = model.evaluate(future.drop("sales"), future["sales"]), future["sales"].to_numpy()
    known = past["sales"].to_numpy().reshape(6, -1)
    naive = {"last value": known[:, -1].repeat(6), "last season": known[:, -12:-6].ravel()}
    for name, values in naive.items():
        assert metrics["baselines"][name]["rmse"] == pytest.approx(RMSE(y, values))
        assert metrics["rmse"] < 0.4 * RMSE(y, values)


def test_rows_may_come_in_any_order_and_one_by_one(model, split, fit_table):
    past, future = split
    X, order = future.drop("sales"), np.random.default_rng(0).permutation(len(future))
    predicted = model.predict(X)
    np.testing.assert_allclose(model.predict(X[order]), predicted[order])
    np.testing.assert_allclose(model.predict(X[7:8]), predicted[7:8])
    shuffled = fit_table(past.sample(fraction=1, shuffle=True, seed=0), **ROLES)
    np.testing.assert_allclose(shuffled.predict(X), predicted)


def test_the_first_row_of_a_series_is_predicted_at_its_scale(model, split):
    first_rows = split[0].filter(pl.col("month") == pl.col("month").min())
    assert np.allclose(model.predict(first_rows[:, :-1]), first_rows["sales"], rtol=0.5)


def test_new_series_missing_periods_and_distant_times_get_finite_predictions(make_sales, fit_table):
    table = make_sales()
    starts_late = (pl.col("shop") == "s1") & (pl.col("month") < date(2020, 11, 1))
    ended = (pl.col("shop") == "s2") & (pl.col("month") > date(2017, 1, 1))
    table = table.filter(np.random.default_rng(0).random(432) < 0.8).filter(~starts_late & ~ended)
    table = table.with_columns(pl.col("sales") * (pl.col("shop") != "s3"))
    model = fit_table(table, **ROLES)
    months = [date(2021, 2, 1), date(2090, 1, 1), date(1990, 1, 1), None]
    shops = pl.DataFrame({"shop": ["s0", "s1", "s2", "s3", "new", None], "offer": False})
    X = shops.join(pl.DataFrame({"month": months}), how="cross", maintain_order="left_right")
    predicted, bounds = model.predict_with_interval(X)
    assert np.isfinite(predicted).all() and np.isfinite(bounds).all()
    assert predicted[12] < 1 < predicted[16] < table["sales"].max()


@pytest.fixture(scope="module")
def walks():
    y = np.random.default_rng(0).normal(size=(60, 100)).cumsum(axis=1)
    y *= np.repeat([1, 100], 30)[:, None]
    return pl.DataFrame(
        {"walk": np.arange(60).repeat(100), "t": np.tile(np.arange(100), 60), "y": y.ravel()}
    )


def test_random_walks_do_not_leak_and_intervals_follow_lead_time_and_scale(walks, fit_table):
    past, future = walks.filter(pl.col("t") < 84), walks.filter(pl.col("t") >= 84)
    arguments = {"families": "boosting,linear", "max_trials": 3}
    model = fit_table(past, arguments, time="t", series="walk", horizon=8)
    sample = {name: np.array(values) for name, values in model.history.validation_sample.items()}
    ratio = RMSE(sample["actual"], sample["predicted"]) / RMSE(
        sample["actual"], sample["last value"]
    )
    assert 0.98 < ratio < 1.1

    low, high = model.predict_interval(future.drop("y"), 0.8).T.reshape(2, 2, 30, 16)
    y, widths = future["y"].to_numpy().reshape(2, 30, 16), (high - low).mean(axis=1)
    assert 70 < widths[1].mean() / widths[0].mean() < 140
    assert (2 * widths[:, 0] < widths[:, 7]).all() and (widths[:, 7] < widths[:, 15]).all()
    is_covered = (low <= y) & (y <= high)
    assert np.abs(is_covered.mean(axis=(1, 2)) - 0.8).max() < 0.13


def test_with_time_alone_series_are_inferred_and_named(split, fit_table):
    past, future = split
    with pytest.warns(cookoff.DataWarning, match="one series for each 'shop'.*8 months ahead"):
        model = fit_table(past, time=past["month"])
    metrics = model.evaluate(future.drop("sales"), future["sales"])
    assert metrics["rmse"] < 0.4 * metrics["baselines"]["last season"]["rmse"]


def test_with_strong_covariates_the_history_adds_no_error_at_long_lead_times(fit_table):
    random = np.random.default_rng(0)
    x = random.normal(size=600)
    table = pl.DataFrame({"t": np.arange(600), "x": x, "y": 10 * x + random.normal(0, 0.1, 600)})
    with_past = compute_rmse(fit_table(table[:300], time="t"), table[300:])
    assert with_past < 1.05 * compute_rmse(fit_table(table[:300].drop("t")), table[300:].drop("t"))


@pytest.mark.parametrize("metric", ["rmse", "poisson"])
def test_with_strong_covariates_the_first_season_is_trained_on(fit_table, metric):
    random, days = np.random.default_rng(0), np.arange(730)
    heat = 10 * np.sin(2 * np.pi * days / 365) + random.normal(0, 3, 730)
    demand = 20 + heat**2 + random.normal(0, 2, 730)
    table = pl.DataFrame({"day": np.datetime64("2020-01-01") + days, "heat": heat, "y": demand})
    arguments = {"families": "boosting", "max_trials": 1, "metric": metric}
    model = fit_table(table[:550], arguments, time="day")
    assert compute_rmse(model, table[550:]) < 0.25 * demand.std()


def test_groups_with_time_suggest_series(split, fit_table):
    with pytest.warns(cookoff.DataWarning, match=r"'shop' that the model has never seen.*--series"):
        fit_table(split[0], time="month", groups="shop")


def compute_asymmetric_loss(actual, predicted):
    return np.mean(np.maximum(9 * (actual - predicted), predicted - actual))


@pytest.mark.parametrize("metric", ["mae", "rmsle", "mape", "poisson", compute_asymmetric_loss])
def test_the_validation_loss_is_in_the_users_metric(split, fit_table, metric):
    model = fit_table(split[0], {"metric": metric}, **ROLES)
    sample = {name: np.array(values) for name, values in model.history.validation_sample.items()}
    loss = metric if callable(metric) else parse_metric(metric)
    assert model.history.validation_loss == pytest.approx(
        loss(sample["actual"], sample["predicted"])
    )
    assert model.history.validation_loss < loss(sample["actual"], sample["last season"])
    if callable(metric):
        assert np.mean(sample["predicted"] > sample["actual"]) > 0.8


def test_files_and_pickles_keep_the_history(model, split, tmp_path):
    X = split[1].drop("sales")
    model.save(tmp_path / "model")
    for copy in (cookoff.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(copy.predict_interval(X), model.predict_interval(X))


@pytest.mark.parametrize(
    "change", [{"time_feature": 99}, {"seasons": [0]}, {"seasons": []}, {"followed": []}]
)
def test_a_corrupt_history_is_rejected(model, tmp_path, change):
    model.save(tmp_path / "model")
    document, arrays = read_model_file(tmp_path / "model")
    forecaster = document["transformation"]
    (forecaster if "followed" in change else forecaster["layout"]).update(change)
    write_model_file(tmp_path / "model", document, arrays)
    with pytest.raises(ModelFileError, match=r"the (series_layout|forecast\w+) component"):
        cookoff.load(tmp_path / "model")


def test_a_run_directory_resumes_and_rejects_another_horizon(split, fit_table, tmp_path):
    past, X = split[0], split[1].drop("sales")
    first, resumed = (fit_table(past, {"run_dir": tmp_path}, **ROLES) for _ in range(2))
    np.testing.assert_allclose(resumed.predict(X), first.predict(X))
    with pytest.raises(ValueError, match="horizon"):
        fit_table(past, {"run_dir": tmp_path}, **ROLES | {"horizon": 3})


def test_a_refit_forecasts_from_the_newest_rows(model, make_sales):
    is_late = pl.col("month") >= date(2020, 7, 1)
    table = make_sales(n_months=87).with_columns(pl.col("sales") * (1 + is_late))
    is_past = table["month"].rank("dense") <= 84
    past, future = table.filter(is_past), table.filter(~is_past)
    refitted = cookoff.refit(model, past.drop("sales"), past["sales"])
    assert refitted.temporal_transformer.layout.horizon == 6
    assert compute_rmse(refitted, future) < 0.3 * compute_rmse(model, future)


def test_explanations_importance_and_the_report(model, split):
    X, y = split[1].drop("sales"), split[1]["sales"]
    np.testing.assert_allclose(model.explain(X[:3]).sum_horizontal(), model.predict(X[:3]))
    assert model.importance(X, y)["column"][0] == "shop"
    page = model.report()
    assert "Actual and predicted over time" in page.html and "the last season" in page.html


def test_the_command_line_tests_one_horizon_and_saves_the_whole_history(
    make_sales, tmp_path, capsys
):
    make_sales().write_csv(tmp_path / "sales.csv")
    options = "--target sales --time month --series shop --horizon 6 --max-trials 2 --json"
    run(
        [
            "fit",
            str(tmp_path / "sales.csv"),
            *options.split(),
            "--families",
            "linear",
            "--out",
            str(tmp_path / "out"),
        ]
    )
    test = json.loads(capsys.readouterr().out)["test"]
    assert test["rows"] == 36 and test["rmse"] < test["baselines"]["last season"]["rmse"]
    assert cookoff.load(tmp_path / "out" / "model.cookoff").temporal_transformer.last_period == 71


@pytest.mark.parametrize("form", ["%Y-%m", "%Y%m"])
def test_months_without_a_day_are_forecast_from_a_file(split, model, tmp_path, form):
    past, future, out, output_path = (
        str(tmp_path / name) for name in ("a.csv", "b.csv", "o", "c.csv")
    )
    for table, path in zip(split, (past, future), strict=True):
        table.write_csv(path, date_format=form)
    options = "--target sales --time month --series shop --horizon 6 --max-trials 2"
    run(["fit", past, *options.split(), "--families", "linear", "--out", out])
    run(["predict", f"{out}/model.cookoff", future, "--out", output_path])
    written = pl.read_csv(output_path)
    assert written["month"].equals(pl.read_csv(future)["month"])
    assert RMSE(*written[:, -2:].to_numpy().T) < 1.5 * compute_rmse(model, split[1])


def make_events(n_rows, drift):
    random = np.random.default_rng(0)
    t, x = np.sort(random.random(n_rows)), random.random(n_rows)
    return pl.DataFrame(
        {"t": t, "x": x, "y": drift(t, np.sin(12 * x)) + random.normal(0, 0.1, n_rows)}
    )


def test_a_trend_is_continued_only_where_there_is_one(fit_table, tmp_path):
    table, arguments = (
        make_events(1000, lambda t, signal: signal + 5 * t),
        {"families": "boosting", "max_trials": 1},
    )
    model = fit_table(table[:800], arguments, time="t")
    assert isinstance(model.temporal_transformer, Trend)
    model.save(tmp_path / "model")
    assert compute_rmse(cookoff.load(tmp_path / "model"), table[800:]) < 0.25
    assert (
        fit_table(make_events(800, lambda t, signal: signal), time="t").temporal_transformer is None
    )


def test_the_search_upweights_recent_rows_after_a_change(fit_table):
    table = make_events(1000, lambda t, signal: signal * np.where(t < 0.4, 1, -1))
    model = fit_table(
        table.drop("t")[:900], {"families": "boosting", "max_trials": 3}, time=table["t"][:900]
    )
    assert model.history.trials[0]["settings"]["half_life"] is not None
    assert compute_rmse(model, table.drop("t")[900:]) < 0.4


def test_intervals_of_rare_counts_start_at_zero(fit_table):
    table = pl.DataFrame({"t": np.arange(400), "y": np.random.default_rng(0).poisson(0.1, 400)})
    model = fit_table(table[:390], time="t", horizon=10)
    assert not model.predict_interval(table[390:].drop("y"), 0.8)[:, 0].any()
