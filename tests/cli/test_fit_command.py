import gzip
import socket
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cookoff
from cookoff.automl import split_holdout
from cookoff.cli.fit import build_dataset, make_config, read_tables
from cookoff.cli.options import FitOptions, parse_line_numbers
from cookoff.families.registry import FAMILIES
from cookoff.objectives.registry import METRIC_TYPES

MODEL = Path("houses-cookoff/model.cookoff")


def get_holdout(table, **roles):
    table.write_csv("houses.csv")
    options = FitOptions(file="houses.csv", target=["price"], **roles)
    dataset = build_dataset(read_tables(options)[0], options, make_config(options))
    return split_holdout(dataset, options.test_size)


def add_dates(houses, power=1):
    order = np.random.default_rng(0).permutation(300)
    days = [date(2024, 1, 1) + timedelta(int(n)) for n in order**power]
    return houses.with_columns(sold=pl.Series(days))


def set_cells(houses, column, rows, value):
    return houses.with_columns(houses[column].clone().scatter(list(rows), value))


def test_demo_leaves_a_model_and_a_report_and_can_be_run_again(cli, monkeypatch):
    def make_minimal_options(budget, **options):
        return FitOptions(max_trials=1, families=["linear"], **options)

    monkeypatch.setattr("cookoff.cli.demo.FitOptions", make_minimal_options)
    first = cli("demo", "--json").json
    assert first["test"]["rmse"] < first["test"]["baselines"]["mean"]["rmse"]
    assert "km_east" in Path(first["report"]).read_text(encoding="utf-8")
    again = cli("demo")
    assert "made-up" in again.out
    assert cli(*again.out.split("Next: cookoff ")[1].split()).out.count("\n") == 11


def test_demo_replaces_no_other_model(cli, fit):
    fit()
    assert "--force" in cli("demo", "--out", MODEL.parent).error


def test_json_is_the_only_output_and_describes_the_saved_model(fit, houses):
    table = set_cells(houses, "price", [3, 4], None)
    summary = fit("--json", table=table).json
    assert (summary["rows"], summary["rows_without_target"]) == (298, 2)
    assert summary["target_mean"] == pytest.approx(table["price"].mean())
    assert summary["columns"]["style"] == "category"
    assert summary["seconds"] > 0
    X = table.drop_nulls("price")[get_holdout(table).test]
    y = X["price"].to_numpy()
    errors = cookoff.load(MODEL).predict(X) - y
    assert summary["test"]["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)))
    assert summary["test"]["mae"] == pytest.approx(np.mean(np.abs(errors)))
    assert summary["test"]["r2"] == pytest.approx(1 - np.mean(errors**2) / y.var())


def test_test_rows_touch_no_decision(fit, houses):
    test = get_holdout(houses).test
    fit("--out", "a")
    altered = set_cells(set_cells(houses, "style", test, "castle"), "area_m2", test, 7)
    fit("--out", "b", table=set_cells(altered, "price", test, houses["price"][test] * 2))
    a, b = (cookoff.load(f"{name}/model.cookoff") for name in "ab")
    assert a.schema == b.schema
    np.testing.assert_array_equal(a.predict(houses), b.predict(houses))


def test_exported_file_gives_the_same_model_as_the_clean_file(fit, houses):
    clean = fit("--json").json
    text = houses.rename({"rooms": "pièces"}).write_csv(separator=";", decimal_comma=True)
    Path("export.csv.gz").write_bytes(gzip.compress(f"Sales\n\n{text}".encode("cp1252")))
    messy = fit("--json", "--encoding", "cp1252", file="export.csv.gz", target="PRICE ").json
    assert messy["test"] == clean["test"]
    assert Path(messy["model"]).parent.name == "export-cookoff"


def test_kinds_are_printed_before_the_search_and_can_be_overridden(fit):
    out = fit("--drop", "Built", "--categorical", "ROOMS").out
    assert out.index("category   rooms, style") < out.index("dropped    Built") < out.index("RMSE")
    assert "built" not in cookoff.load(MODEL).schema.used_columns


def test_duplicates_groups_and_time_govern_the_test_split(houses):
    twice = pl.concat([houses, houses])
    for holdout in (get_holdout(twice), get_holdout(twice.with_row_index("id"))):
        assert not set(holdout.train % 300) & set(holdout.test % 300)
    table = add_dates(houses).with_columns(street=pl.int_range(300) % 30)
    holdout = get_holdout(table, group="street")
    assert not set(table["street"][holdout.train]) & set(table["street"][holdout.test])
    holdout = get_holdout(table, time="sold")
    assert table["sold"][holdout.train].max() < table["sold"][holdout.test].min()


def test_group_and_weight_are_no_features(fit, cli, houses):
    table = houses.with_columns(street=pl.int_range(300) % 30, w=pl.int_range(300) % 4)
    summary = fit("--group", "street", "--weight", "w", "--json", table=table).json
    assert summary["rows"] == 300
    assert summary["target_mean"] == pytest.approx(np.average(table["price"], weights=table["w"]))
    assert summary["test"]["weighted"]
    assert summary["test"]["groups"] < 10
    assert "weighted by 'w'" in cli("predict", MODEL, "houses.csv").err
    houses.drop("price").write_csv("new.csv")
    assert cli("predict", MODEL, "new.csv").code == 0


@pytest.mark.parametrize("is_series", [False, True])
def test_time_refits_by_default_and_reports_the_model_before_that(fit, houses, is_series):
    table = add_dates(houses, power=1 if is_series else 1.4)
    refitted = fit("--time", "sold", "--json", "--out", "a", table=table).json
    unrefitted = fit("--time", "sold", "--no-refit", "--json", "--out", "b").json
    assert (refitted["refitted"], unrefitted["refitted"]) == (True, False)
    assert refitted["columns"]["sold"] == "date"
    X = table[get_holdout(table, time="sold").test]
    y = X["price"].to_numpy()
    seen, unseen = (
        np.mean((cookoff.load(s["model"]).predict(X) - y) ** 2) for s in (refitted, unrefitted)
    )
    tested = refitted["test"]["rmse"] ** 2
    # A forecaster learns from backtests, so it need not fit the rows that it saw any better.
    assert seen != pytest.approx(tested) if is_series else seen < tested
    assert unseen == pytest.approx(unrefitted["test"]["rmse"] ** 2)


@pytest.mark.parametrize("roles", [{}, {"time": "sold"}])
def test_the_test_scores_are_those_of_python_on_the_same_rows(fit, houses, roles):
    table = add_dates(houses)
    options = ["--time", "sold"] if roles else []
    summary = fit(*options, "--families", "boosting", "--max-trials", 2, "--json", table=table).json
    train, test = (table[rows] for rows in get_holdout(table, **roles)[:2])
    model = cookoff.AutoRegressor(max_trials=2, families="boosting,linear", random_state=0)
    model.fit(train.drop("price"), train["price"], **roles)
    assert summary["test"] == model.evaluate(test, test["price"])


def test_a_target_outlier_is_named_by_its_line(fit, houses):
    table = set_cells(houses, "price", [10], 10**13)
    assert "1e+13 in line 12" in fit(table=table).error
    assert fit("--real", 10**13).code == 0


def test_a_dropped_column_can_still_order_the_rows(fit, houses):
    summary = fit("--time", "sold", "--drop", "sold", "--json", table=add_dates(houses)).json
    assert summary["columns"]["sold"] == "dropped"
    assert "latest" in summary["split"]["test"]


def test_no_test_rows(fit):
    summary = fit("--test-size", 0, "--refit", "--json").json
    assert (summary["test"], summary["rows_trained"], summary["refitted"]) == (None, 300, False)


@pytest.mark.parametrize("metric", ["mae", "rmsle"])
def test_metric_option_sets_the_search_metric(fit, metric):
    assert fit("--metric", metric, "--json").json["race"]["metric"] == metric


def test_a_missing_value_code_in_the_target_stops_the_run_until_it_is_declared(fit, houses):
    table = set_cells(houses.with_columns(pl.col("price") / 1e4), "price", range(9), -200)
    error = fit(table=table).error
    assert "--na -200 " in error
    assert "--real -200 " in error
    assert fit("--na", -200, "--json", "--out", "a").json["rows"] == 291
    assert fit("--real", -200, "--json", "--out", "b").json["rows"] == 300


def test_a_missing_value_code_in_another_column_is_a_warning(fit, houses):
    table = set_cells(houses, "area_m2", range(9), -999)
    assert "'area_m2'. Give --na -999" in fit("--json", table=table).json["warnings"][0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--target", "prise"], "did you mean 'price'"),
        (["--target", "PRICE"], "twice"),
        (["--target", "style"], "must hold numbers"),
        (["--group", "stile"], "did you mean 'style'"),
        (["--group", "garden"], "2 distinct values"),
        (["--weight", "price"], "--weight names the target"),
        (["--drop", "price"], "--drop names the target"),
        (["--drop", "nothing"], "--drop names 'nothing'"),
        (["--weight", "km_east"], "negative weight"),
        (["--weight", "built"], "first on line"),
        (["--time", "built"], "first on line"),
        (["--time", "style"], "order is not certain"),
        (["--target", "km_east", "--metric", "rmsle"], "0 or more"),
        (["--test-size", "0.995"], "Too few rows"),
        (["--test-size", "20"], "--test-size"),
        (["--skip-lines", "5-301"], "Too few rows"),
        (["--skip-lines", "9-3"], "--skip-lines"),
        (["--budget", "nan"], "--budget"),
        (["--budget", "0"], "--budget"),
        (["--bugdet", "1"], "--budget"),
        (["--bounds", "0"], "--bounds"),
        (["--bounds", "0,100"], "outside bounds"),
        (["--metric", "r2"], "rmsle"),
        (["--families", "trees"], "boosting"),
        (["--encoding", "klingon"], "--encoding"),
        (["--out", "houses.csv"], "is a file"),
        (["--out", "houses.csv/run"], "houses.csv"),
        (["--cluster", " "], "address"),
    ],
)
def test_invalid_option_is_one_line_and_starts_no_fit(fit, monkeypatch, arguments, message):
    monkeypatch.delattr("cookoff.automl.targets.fit_model")
    result = fit("--json", *arguments)
    assert message in result.error
    assert (result.out, result.err.count("\n")) == ("", 1)
    assert not MODEL.parent.exists()


def test_a_missing_file_or_option(cli, fit):
    assert "absent.csv" in fit(file="absent.csv").error
    assert "--target" in cli("fit", "houses.csv").error


def test_names_from_the_table_reach_the_terminal_as_text(fit, houses):
    result = fit(table=houses.rename({"rooms": "\x1b[2J[bold]rooms"}))
    assert "\x1b" not in result.out + result.err
    assert r"\x1b[2J[bold]rooms" in result.out


def test_help_names_every_family_and_metric(cli):
    text = cli("fit", "--help").out
    assert all(name in text for name in (*FAMILIES, *METRIC_TYPES))


@given(st.lists(st.tuples(st.integers(1, 999), st.integers(0, 5)), min_size=1))
def test_ranges_of_lines_equal_their_lists(spans):
    ranges = [f"{first}-{first + more}" for first, more in spans]
    lines = [first + step for first, more in spans for step in range(more + 1)]
    assert parse_line_numbers(ranges) == parse_line_numbers([",".join(map(str, lines))]) == lines


def test_a_cluster_gives_the_same_model_as_threads(fit):
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(
        n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as cluster:
        remote = fit("--cluster", cluster.scheduler_address, "--json", "--out", "a").json
        assert cluster.scheduler.n_tasks > 0
    assert remote["test"]["rmse"] == pytest.approx(fit("--json").json["test"]["rmse"])


def test_a_cluster_that_does_not_answer(fit, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr("cookoff.cli.fit.CONNECT_TIMEOUT", 0.2)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        assert "No Dask scheduler" in fit("--cluster", address).error
