from pathlib import Path

import numpy as np
import polars as pl
import pytest

import cookoff


@pytest.fixture
def sorted_table():
    random = np.random.default_rng(0)
    table = pl.DataFrame({"area": random.normal(size=200)})
    table = table.with_columns(price=pl.col("area") + random.normal(size=200)).sort("price")
    is_missing = pl.col("序号") % 4 == 0
    price = pl.when(is_missing).then(pl.lit(":")).otherwise(pl.col("price").cast(pl.String))
    return table.with_row_index("序号", 1).with_columns(price=price)


@pytest.fixture
def sales():
    months, days = np.random.default_rng(0).integers(1, 13, (2, 300))
    cells = [f"sold {month}/{day}/2023" for month, day in zip(months, days, strict=True)]
    return pl.DataFrame({"sale": cells, "price": 10.0 * months})


def test_row_numbers_and_missing_markers_of_the_target_are_left_out(fit, sorted_table):
    summary = fit("--json", table=sorted_table).json
    assert (summary["rows"], summary["columns"]["序号"]) == (150, "identifier")
    assert "Read cells of 'price' without a digit as missing in 50 rows: ':'." in summary["reading"]


def test_an_ambiguous_date_in_a_string_is_rejected(fit, sales):
    assert "--date-order" in fit(table=sales).error
    assert fit("--categorical", "sale", table=sales).code == 0


def test_an_ambiguous_date_in_long_prose_is_accepted(fit, sales):
    assert fit(table=sales.with_columns(pl.col("sale") + " and so on" * 12)).code == 0


def test_predict_keeps_a_total_and_does_not_score_it(fit, cli, sorted_table):
    table = sorted_table.select(pl.col("area").abs()).with_columns(price=pl.col("area").sqrt())
    fit(table=table)
    pl.concat([table, table.sum()]).write_csv("new.csv")
    result = cli("predict", "houses-cookoff", "new.csv")
    assert pl.read_csv(result.out.encode())["price"].count() == 201
    assert "on 200 rows" in result.err


def test_numeric_keeps_a_row_number_column(fit, sorted_table):
    summary = fit("--json", "--numeric", "序号", table=sorted_table).json
    assert summary["columns"]["序号"] == "number"


@pytest.mark.parametrize("evidence", ["option", "other column", "one cell"])
def test_the_resolved_order_of_a_date_in_a_string_is_stored(fit, sales, evidence):
    options = ["--date-order", "mdy"] if evidence == "option" else []
    if evidence == "other column":
        sales = sales.with_columns(due=pl.lit("12/31/2023"))
    elif evidence == "one cell":  # Its row has no target, so the schema does not see it.
        sales = pl.concat([sales, pl.DataFrame({"sale": "sold 1/20/2023"})], how="diagonal")
    assert fit(*options, table=sales).code == 0
    schema = cookoff.load("houses-cookoff/model.cookoff").schema
    assert schema.all_encoders[-1].format.date_order == "mdy"


@pytest.mark.parametrize(
    ("date_format", "options"), [("%Y-%m-%d", []), ("%Y-%m", ["--time", "day"])]
)
def test_strict_passes_totals_footnotes_and_empty_rows(fit, cli, date_format, options):
    random = np.random.default_rng(0)
    months = pl.Series(np.sort(random.integers(0, 60, 100)))
    table = pl.select(
        day=pl.date(2020 + months // 12, months % 12 + 1, 1).dt.to_string(date_format)
    )
    table = table.with_columns(
        area=random.integers(1, 99, 100), price=random.integers(100, 999, 100)
    )
    assert fit(*options, table=table).code == 0
    rows = table[:8]

    def write_summary(label, statistics):
        return f"{label},{statistics['area'][0]},{statistics['price'][0]}\n"

    total = write_summary("Total", rows.sum())
    bodies = [
        rows.write_csv()
        + total
        + write_summary("Mean", rows.mean())
        + write_summary("Max", rows.max()),
        rows.write_csv() + total + "Source: shop system 2,,\nNote: net of returns,,\n,,\n",
        "day,area,price\n"
        + "".join(
            part.write_csv(include_header=False) + write_summary("Subtotal", part.sum())
            for part in (rows[:3], rows[3:6], rows[6:])
        ),
    ]
    for body in bodies:
        Path("new.csv").write_text(body)
        result = cli("predict", "houses-cookoff", "new.csv", "--strict")
        assert "on 8 rows" in result.err
        assert "Warning" not in result.err
        assert result.out.count("\n") == body.count("\n")
    Path("new.csv").write_text(
        rows.write_csv() + "soon,5,300\n" * 3 + rows.write_csv(include_header=False)
    )
    assert "'soon'" in cli("predict", "houses-cookoff", "new.csv").error


def test_an_empty_row_has_no_prediction_unless_the_file_has_one_column(fit, cli, houses):
    fit(table=houses.select("area_m2", "price"))
    for text, has_prediction in (
        ("area_m2,id\n50,a\n,\n70,b\n", False),
        ("area_m2\n50\n\n70\n", True),
    ):
        Path("new.csv").write_text(text)
        result = cli("predict", "houses-cookoff", "new.csv", "--interval", 0.8, "--reasons", 1)
        output = pl.read_csv(result.out.encode())
        for name in ("prediction", "lower", "effect_1"):
            assert output[name].is_not_null().to_list() == [True, has_prediction, True]
        assert ("new missing values" in result.err) == has_prediction


def test_date_order_applies_to_dates_in_strings_at_prediction(fit, cli, sales):
    assert fit("--date-order", "mdy", table=sales).code == 0
    pl.DataFrame({"sale": ["sold 2/11/2023"]}).write_csv("new.csv")
    for options, month in (([], 2), (["--date-order", "dmy"], 11)):
        output = pl.read_csv(cli("predict", "houses-cookoff", "new.csv", *options).out.encode())
        assert output["prediction"][0] == pytest.approx(10 * month, abs=3)
