import itertools

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cookoff.io.reading import read_batches, read_file, read_table
from cookoff.io.summary_rows import NumericColumn, _find_subtotals


def make_shops(row_count=40, seed=0):
    rng = np.random.default_rng(seed)
    return pl.DataFrame(
        {
            "shop": [f"S{k}" for k in range(row_count)],
            "year": rng.integers(2019, 2024, row_count),
            "staff": rng.integers(3, 90, row_count),
            "sales": rng.lognormal(7, 1, row_count).round(2),
        }
    )


def format_summary_row(table, label, statistic):
    return f"{label},,{statistic(table['staff']):.1f},{statistic(table['sales']):.2f}\n"


SHOPS = make_shops()
STAFF, SALES = SHOPS["staff"].sum(), SHOPS["sales"].sum()
TOTAL, MEAN = (
    format_summary_row(SHOPS, "Yhteensä", pl.Series.sum),
    format_summary_row(SHOPS, "Keskiarvo", pl.Series.mean),
)
FOOTERS = {
    "total": TOTAL,
    "mean": MEAN,
    "total, then mean": TOTAL + MEAN,
    "mean, then total": MEAN + TOTAL,
    "total twice": TOTAL + TOTAL,
    "extremes": format_summary_row(SHOPS, "Min", pl.Series.min)
    + MEAN
    + format_summary_row(SHOPS, "Max", pl.Series.max),
    "a label like the data's": f"S40,2023,{STAFF},{SALES}\n",
    "one column": f",,,{SALES}\n",
    "rounded": f"All,,{STAFF + 1},{round(SALES, -2)}\n",
    "a sum and a mean": f"All,,{SHOPS['staff'].mean():.1f},{SALES}\n",
    "formatted": f'All,,"{STAFF:,}","${SALES:,.2f}"\n',
    "label among numbers": f",Σ,{STAFF},{SALES}\n",
    "then a source": TOTAL + "Quelle Amt,,,\n",
    "then short footnotes": "\n" + TOTAL + "\nSource:,our survey\n1) Not final for some shops\n",
    "then a comparison": TOTAL + "Change on last year,,-3,120.5\n",
    "then a date": TOTAL + "Printed:,2024-05-01\n",
    "a footnote alone": "Source: our survey\n",
    "a footnote after an empty line": "\nConfidential\n",
    "a horizontal rule": "________\nSource: our survey\n",
    "a legend": ",,,\nLegend,,,\n:,not available,,\n(S),suppressed,,\n",
}


@pytest.mark.parametrize("name", FOOTERS)
def test_footer_is_skipped_and_logged(write_file, name):
    table = read_file(write_file(SHOPS.write_csv() + FOOTERS[name]))
    assert table.frame.equals(SHOPS)
    assert any(message.startswith("Skipped") for message in table.messages)


def test_rows_with_only_a_name_do_not_hide_a_total(write_file):
    text = SHOPS.write_csv().replace("S7,", "Closed,,,\nS7,") + TOTAL + "Source: us,,,\n"
    assert read_table(write_file(text)).height == 41


def test_a_legend_is_skipped_below_a_table_with_section_titles(write_file):
    text = SHOPS.write_csv().replace("S7,", "North,,,\nS7,") + FOOTERS["a legend"]
    assert read_table(write_file(text))["shop"].to_list() == [
        *SHOPS["shop"][:7],
        "North",
        *SHOPS["shop"][7:],
    ]


def test_a_legend_may_fill_both_columns_of_a_narrow_table(write_file):
    table = SHOPS.select("year", "sales")
    assert read_table(write_file(table.write_csv() + "\nLegend,\n:,not available\n")).equals(table)
    assert (
        read_table(write_file(SHOPS.select("shop", "sales").write_csv() + "New: S40,NA\n")).height
        == 41
    )


def test_total_with_thousands_separators_is_skipped(write_file):
    text = "Ort;Wert\nAue;1.200\nBonn;950\nCelle;2.431\nDorf;77\nInsgesamt;4.658\n"
    assert read_table(write_file(text), decimal=",")["Wert"].to_list() == [1200, 950, 2431, 77]


def test_mean_row_among_names_is_detected_by_its_precision(write_file):
    text = "who,a,b\nAnn,3,70\nBo,9,41\nCy,4,55\nDee,8,62\nEd,1,90\nFay,4,13\nMedel,4.83,55.17\n"
    assert read_table(write_file(text)).height == 6


@pytest.mark.parametrize("statistic", [pl.Series.sum, pl.Series.mean])
def test_summary_row_of_a_long_table_is_skipped(write_file, statistic):
    table = make_shops(5000)
    path = write_file(table.write_csv() + format_summary_row(table, "All", statistic))
    whole = read_file(path)
    assert whole.frame.equals(table)
    assert next(read_batches(path, whole.format)).frame.height == 5001


def test_footer_of_a_sheet_is_skipped(tmp_path):
    footer = {"shop": ["Sum", "Source: us"], "staff": [STAFF, None], "sales": [SALES, None]}
    pl.concat([SHOPS, pl.DataFrame(footer)], how="diagonal").write_excel(tmp_path / "a.xlsx")
    assert read_table(tmp_path / "a.xlsx").equals(SHOPS)


def make_experiment(labels, center_response):
    corners = list(itertools.product([150, 200], [1.5, 2.5], [10, 30]))
    yields = [61.2, 70.4, 66.0, 73.1, 58.3, 69.9, 64.4, 80.7]  # Their mean is 68.
    rows = [(*corner, y) for corner, y in zip(corners, yields, strict=True)]
    return list(zip(labels, *zip(*rows, (175, 2, 20, center_response), strict=True), strict=True))


ORDINARY_TABLES = {
    "tiny": [("a", 1), ("b", 2), ("c", 3)],
    "a sum close to one term": [("a", 0.01), ("a", 9.97), ("a", 9.98)],
    "round numbers": [("a", 10), ("b", 20), ("c", 30), ("d", 60)],
    "doses with a noisy response": [(5, 10.2), (10, 19.7), (15, 30.4), (20, 40.1), (50, 99.8)],
    "doses with an exact sum": [(1, 2.1), (2, 3.9), (3, 6.0), (4, 8.0), (10, 20.0)],
    "descending doses": [(10, 20.0), (4, 8.0), (3, 6.0), (2, 3.9), (1, 2.1)],
    "named doses": [("A", 1, 2.1), ("B", 2, 3.9), ("C", 3, 6.0), ("D", 4, 8.0), ("E", 10, 20.0)],
    "a price list": [(count, count / 2, 3 * count) for count in (1, 2, 5, 12, 30, 50)],
    "inexact sums": [(1.25, 9.12), (7.31, 2.05), (4.02, 6.77), (3.18, 1.41), (15.85, 19.25)],
    "zeros": [(f"r{k}", 0, 0, k) for k in range(20)],
    "one value twice": [(k, 1234.5 * (k in (3, 19))) for k in range(20)],
    "cumulative": [(k, k * (k + 1) // 2) for k in range(1, 30)],
    "doubling": [(2**k, 3 * 2**k) for k in range(25)],
    "halving": [(0.5**k, 1 - 0.5**k) for k in range(25)],
    "coded center point": [*itertools.product([-1, 1], repeat=6), (0,) * 6],
    "center point at the mean": make_experiment(range(1, 10), 68.0),
    "center point with a run id": make_experiment([f"R{k}" for k in range(9)], 68.0),
    "labelled center point": make_experiment(["corner"] * 8 + ["centre"], 69.3),
    "a last row with missing values": [("Ann", 4), ("Bo", 7), ("Cy", 9), ("Mary Lou", "")],
}


@pytest.mark.parametrize("name", ORDINARY_TABLES)
def test_ordinary_last_row_is_not_a_summary(write_file, name):
    rows = ORDINARY_TABLES[name]
    lines = [",".join(map(str, cells)) for cells in ["abcdef"[: len(rows[0])], *rows]]
    assert read_table(write_file("\n".join(lines))).height == len(rows)


def test_an_unlabelled_total_is_found_in_few_rows_and_in_proportional_columns(write_file):
    assert read_table(write_file("a,b\n1.25,9.12\n7.31,2.05\n4.02,6.77\n12.58,17.94\n")).height == 3
    table = SHOPS.select("staff", wages=pl.col("staff") * 2500)
    assert read_table(write_file(pl.concat([table, table.sum()]).write_csv())).equals(table)


@given(st.integers(8, 300), st.integers(0, 10_000), st.sampled_from(["", "Razem", "合計"]))
def test_a_table_reads_the_same_with_and_without_its_total(write_file, row_count, seed, label):
    table = make_shops(row_count, seed)
    for footer in ("", format_summary_row(table, label, pl.Series.sum)):
        assert read_table(write_file(table.write_csv() + footer), encoding="utf-8").equals(table)


@pytest.mark.parametrize("row_count", [12, 4500])
@pytest.mark.parametrize("footer", ["", "All,,{staff},{sales:.2f}\nSource: our survey\n"])
def test_subtotals_are_skipped(write_file, row_count, footer):
    table = make_shops(row_count, seed=1)
    boundaries = [0, 4, 5, *range(9, row_count, 37), row_count]
    text = "shop,year,staff,sales\n"
    for start, stop in itertools.pairwise(boundaries):
        section = table[start:stop]
        text += section.write_csv(include_header=False) + format_summary_row(
            section, "Summa", pl.Series.sum
        )
    result = read_file(write_file(text + footer.format(**table.sum().row(0, named=True))))
    assert result.frame.equals(table)
    assert any("lines 6, 8, 13" in message for message in result.messages)


@given(st.integers(0, 10_000), st.integers(6, 60), st.integers(2, 12), st.integers(1, 3))
def test_small_counts_are_not_subtotals(seed, row_count, max_count, repeats):
    counts = (
        np.random.default_rng(seed).integers(0, max_count, (20, row_count)).repeat(repeats, axis=1)
    )
    assert not _find_subtotals([NumericColumn(pl.Series(each), ".", each) for each in counts])


def test_leading_total_is_skipped_but_a_halving_sequence_is_data(write_file):
    header, rows = SHOPS.write_csv().split("\n", 1)
    assert read_table(write_file(f"{header}\n{TOTAL}{rows}")).equals(SHOPS)
    halving = pl.DataFrame({"step": range(20), "dose": 2.0 ** np.arange(20, 0, -1)})
    assert read_table(write_file(halving.write_csv())).height == 20


def test_pandas_describe_rows_are_skipped(write_file):
    description = SHOPS.drop("year").to_pandas().describe().to_csv(header=False)
    assert read_table(write_file(SHOPS.drop("year").write_csv() + description)).equals(
        SHOPS.drop("year")
    )


def test_column_that_sums_by_design_has_no_subtotals(write_file):
    rounds, weights = np.tile([1, 2, 3], 40), SHOPS["sales"].to_numpy().repeat(3)
    effects = np.random.default_rng(0).normal(size=120)
    for table in ({"round": rounds}, {"dose": rounds * weights, "effect": effects}):
        assert read_table(write_file(pl.DataFrame(table).write_csv())).height == 120
