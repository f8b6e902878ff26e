from datetime import date
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import cookoff
from cookoff.cli.demo import generate_houses

MODEL = Path("houses-cookoff/model.cookoff")


def test_refit_reads_the_new_file_as_the_fit_did(fit, cli):
    table = generate_houses(900).with_columns(
        w=pl.int_range(900) % 3 + 1, built=pl.col("built").fill_null(-1)
    )
    fit(
        "--weight", "w", "--categorical", "rooms", "--na", -1, "--drop", "garden", table=table[:200]
    )
    old = cookoff.load(MODEL)
    table.with_columns(pl.col("price") * 2).write_csv("new.csv")
    result = cli("refit", MODEL.parent, "new.csv")
    assert "on 900 rows" in result.out
    refitted = cookoff.load(MODEL)
    assert refitted.schema.kinds == old.schema.kinds
    assert refitted.schema.encoders["built"].low > 0
    assert 1.9 < np.median(refitted.predict(table) / old.predict(table)) < 2.1
    assert "weighted by 'w' on 900 rows" in cli("predict", MODEL, "new.csv").err.replace("',", "'")
    assert "900" in (MODEL.parent / "report.html").read_text("utf-8")


def test_a_refit_in_python_keeps_the_missing_value_codes_and_the_target(fit, cli, houses):
    table = houses.with_columns(pl.col("built").fill_null(-999))
    fit("--na", -999, table=table)
    refitted = cookoff.refit(cookoff.load(MODEL), table, table["price"])
    assert refitted.schema.encoders["built"].low > 0
    with_missing = refitted.predict(table.with_columns(built=None))
    np.testing.assert_array_equal(refitted.predict(table.with_columns(built=-999)), with_missing)
    refitted.save(MODEL)
    assert cli("refit", MODEL, "houses.csv").code == 0


def test_continue_never_replaces_a_refitted_model(fit, cli):
    fit()
    cli("refit", MODEL, "houses.csv")
    saved = MODEL.read_bytes()
    assert "was refitted" in fit("--continue", "--max-trials", 9).error
    assert MODEL.read_bytes() == saved


def test_a_refit_that_fails_leaves_the_model(fit, cli, houses):
    fit("--group", "street", table=houses.with_columns(street=pl.int_range(300) % 30))
    saved = MODEL.read_bytes()
    houses.write_csv("new.csv")
    assert "street" in cli("refit", MODEL, "new.csv").error
    assert "--out" in cli("refit", MODEL, "houses.csv", "--out", "new.csv").error
    assert cli("refit", MODEL, "houses.csv", "--out", "next.cookoff").code == 0
    assert MODEL.read_bytes() == saved


def test_a_model_from_python_needs_its_target_named(cli, houses):
    model = cookoff.AutoRegressor(max_trials=1, families="linear")
    model.fit(houses.drop("price"), houses["price"]).save("model")
    assert "--target" in cli("refit", "model", "houses.csv").error
    assert cli("refit", "model", "houses.csv", "--target", "price").code == 0


def test_an_error_names_the_one_of_several_targets_that_it_is_about(fit, houses):
    table = houses.with_columns(change=pl.col("price").diff())
    assert "Target 'change'" in fit("--target", "change", "--metric", "poisson", table=table).error


def test_several_targets_are_fitted_predicted_and_refitted_as_one(fit, cli):
    summary = fit("--target", "built", "--json").json["targets"]
    assert list(summary) == ["price", "built"]
    assert summary["built"]["rows"] < summary["price"]["rows"] == 300
    assert not {"price", "built"} & {name for each in summary.values() for name in each["columns"]}
    result = cli("predict", MODEL, "houses.csv", "--interval", 0.8)
    written = pl.read_csv(result.out.encode())
    assert written.columns[-3:] == ["prediction_built", "lower_built", "upper_built"]
    expected = cookoff.load(MODEL).predict(pl.read_csv("houses.csv"))
    np.testing.assert_allclose(written.select("prediction_price", "prediction_built"), expected)
    written = pl.read_csv(
        cli("predict", MODEL, "houses.csv", "--quantiles", "0.1,0.9").out.encode()
    )
    expected = cookoff.load(MODEL).predict_quantiles(pl.read_csv("houses.csv"), [0.1, 0.9])
    np.testing.assert_allclose(written.select("^quantile_.*_built$"), expected[:, 1])
    assert result.err.count("Scored against") == 2
    assert cli("refit", MODEL, "houses.csv").out.count("Trained") == 2
    assert fit("--target", "rooms", "--force").code == 0


def test_much_worse_model_needs_force_and_every_replaced_file_is_backed_up(fit, cli, houses):
    houses = houses.with_columns(price=pl.col("price") + 10_000 * pl.col("area_m2"))
    fit(table=houses)
    versions, user_file = [MODEL.read_bytes()], Path(f"{MODEL}.backup-1")
    for path in (user_file, MODEL.with_name("report.html")):
        path.write_text("mine")
    houses.with_columns(pl.col("price").sort()).write_csv("misaligned.csv")
    assert "much worse" in cli("refit", MODEL, "misaligned.csv").error
    assert "much worse" in cli("refit", MODEL, "misaligned.csv", "--out", "other.cookoff").err
    assert Path("other.cookoff").exists()
    assert MODEL.read_bytes() == versions[0]
    assert f"{MODEL}.backup-2" in cli("refit", MODEL, "misaligned.csv", "--force").out
    versions.append(MODEL.read_bytes())
    assert cli("refit", MODEL, "misaligned.csv").code == 0
    backups = sorted(MODEL.parent.glob("*.backup-*"))
    assert [path.read_bytes() for path in backups] == [b"mine", *versions]
    assert versions[0] != versions[1]
    assert MODEL.with_name("report.html").read_text() == "mine"


def test_forecaster_needs_force_to_lose_history(fit, cli):
    table = pl.DataFrame({"week": np.repeat(np.arange(50), 2), "shop": ["a", "b"] * 50})
    table = table.with_columns(price=np.random.default_rng(0).normal([10, 30] * 50))
    fit("--time", "week", "--series", "shop", table=table[:80])
    MODEL.with_name("report.html").unlink()
    table[80:].write_csv("new.csv")
    table.write_csv("all.csv")
    assert "lack 80 of the 80 observations" in cli("refit", MODEL, "new.csv").error
    assert cli("refit", MODEL, "all.csv").code == 0
    assert cli("refit", MODEL, "new.csv", "--force").code == 0


def test_formats_of_each_column_survive_refits_on_files_that_do_not_show_them(fit, cli):
    random = np.random.default_rng(0)
    months, days = random.integers(1, 13, (2, 400)), random.integers(1, 29, (2, 400))
    typed = pl.DataFrame(
        {
            name: [date(2023, month, day) for month, day in zip(*parts, strict=True)]
            for name, *parts in zip(["sold", "built"], months, days, strict=True)
        }
    ).with_columns(price=10.0 * months.sum(axis=0))
    table = typed.with_columns(
        pl.col("sold").dt.to_string("%m/%d/%Y"), pl.col("built").dt.to_string("%d/%m/%Y")
    )
    fit(table=table)
    MODEL.with_name("report.html").unlink()
    ambiguous = table.filter((days <= 12).all(axis=0))
    ambiguous.write_csv("ambiguous.csv")
    typed.write_parquet("typed.parquet")
    for file in ("typed.parquet", "ambiguous.csv", "ambiguous.csv"):
        assert cli("refit", MODEL, file).code == 0
        output = pl.read_csv(cli("predict", MODEL, "ambiguous.csv").out.encode())
        np.testing.assert_allclose(output["prediction"], ambiguous["price"], atol=5)
        np.testing.assert_allclose(cookoff.load(MODEL).predict(ambiguous), output["prediction"])


def make_sales(date_format, max_day=28):
    random = np.random.default_rng(0)
    months, days = random.integers(1, 13, 200), random.integers(1, max_day + 1, 200)
    cells = [date(2023, *parts).strftime(date_format) for parts in zip(months, days, strict=True)]
    return pl.DataFrame({"sold": cells, "area": random.normal(size=200), "price": 10.0 * months})


def assert_predicts(cli, table):
    table.write_csv("new.csv")
    output = pl.read_csv(cli("predict", MODEL, "new.csv").out.encode())
    np.testing.assert_allclose(output["prediction"], table["price"], atol=5)


def test_predict_reads_the_columns_and_formats_of_a_refit_in_python(fit, cli):
    fit(table=make_sales("%d/%m/%Y"))
    table, ambiguous = make_sales("%m/%d/%Y"), make_sales("%m/%d/%Y", max_day=12)
    cookoff.refit(cookoff.load(MODEL), table.with_columns(area=None), table["price"]).save(MODEL)
    assert_predicts(cli, ambiguous.drop("area"))
    cookoff.refit(cookoff.load(MODEL), table, table["price"]).save(MODEL)
    assert_predicts(cli, ambiguous)
    assert "Scored against 'price'" in cli("predict", MODEL, "new.csv").err


@pytest.mark.parametrize("date_format", ["%m/%d/%Y", "sold %m/%d/%Y"])
def test_date_order_survives_a_file_in_which_the_column_is_empty(fit, cli, date_format):
    fit(table=make_sales(date_format))
    MODEL.with_name("report.html").unlink()
    ambiguous = make_sales(date_format, max_day=12)
    ambiguous.with_columns(sold=None).write_csv("empty.csv")
    ambiguous.drop("sold").write_csv("absent.csv")
    ambiguous.write_csv("ambiguous.csv")
    assert cli("refit", MODEL, "empty.csv", "--force").code == 0
    assert cli("refit", MODEL, "absent.csv", "--out", "other.cookoff").code == 0
    assert cli("refit", MODEL, "ambiguous.csv").code == 0
    assert_predicts(cli, ambiguous)


@pytest.mark.filterwarnings("default::cookoff.DataWarning")
def test_ambiguous_dates_in_strings_give_a_plain_warning_and_follow_the_option(fit, cli):
    fit(table=make_sales("sold %Y-%m-%d"))
    MODEL.with_name("report.html").unlink()
    ambiguous = make_sales("sold %m/%d/%Y", max_day=12)
    ambiguous.write_csv("new.csv")
    messages = cli("predict", MODEL, "new.csv").err
    assert messages.startswith("Warning: Dates inside strings")
    assert messages.count("Dates inside strings") == 1
    assert "--date-order" in cli("refit", MODEL, "new.csv").error
    assert cli("refit", MODEL, "new.csv", "--date-order", "mdy").code == 0
    assert_predicts(cli, ambiguous)
