import re
from pathlib import Path

import polars as pl
import pytest

import cookoff


@pytest.fixture
def table_with_baseline(houses):
    guess = pl.when(pl.int_range(pl.len()) % 4 > 0).then(pl.col("price") + 100)
    return houses.with_columns(guess=guess, blank=None)


def test_a_baseline_with_missing_values_is_compared_and_not_learned_from(fit, table_with_baseline):
    summary = fit("--baseline", "Guess", "--json", table=table_with_baseline).json
    test = summary["test"]
    assert test["baselines"]["guess"]["rmse"] == pytest.approx(100)
    assert 0 < test["comparisons"]["guess"]["rows"] < test["rows"]
    assert test["comparisons"]["guess"]["verdict"] == "worse"
    assert "guess" not in cookoff.load(summary["model"]).schema.used_columns


def test_a_useless_baseline_is_rejected_before_the_search(fit, table_with_baseline):
    assert "names the target" in fit("--baseline", "price", table=table_with_baseline).error
    assert "is empty" in fit("--baseline", "blank").error
    assert "--test-size" in fit("--baseline", "guess", "--test-size", "0").error
    assert "--baseline" in fit("--baseline", "nothing").error
    assert not Path("houses-cookoff").exists()


def test_the_worst_rows_are_named_by_their_lines(cli, table_with_baseline):
    table_with_baseline.write_csv("houses.csv")
    quick = "--max-trials", "1", "--families", "linear"
    out = cli("fit", "houses.csv", "--target", "price", "--baseline", "guess", *quick).out
    order = [
        "are off by",
        "worse than guess",
        "Test RMSE",
        "relies most on",
        "300 rows,",
        " ran in",
    ]
    assert sorted(order, key=out.index) == order
    page = Path("houses-cookoff/report.html").read_text("utf-8")
    worst = re.findall(r'<tr><td class="cell">(\d+)</td><td class="n">([\d,.]+)', page)
    assert len(worst) == 10
    for line, actual in worst:
        assert float(actual.replace(",", "")) == pytest.approx(
            table_with_baseline["price"][int(line) - 2], abs=1
        )
