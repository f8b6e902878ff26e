import io

import numpy as np
import polars as pl
import pytest

import cookoff


@pytest.fixture
def reasons(cli, model_file):
    def call(table, count):
        table.write_csv("new.csv")
        result = cli("predict", model_file, "new.csv", "--reasons", count)
        assert result.code == 0, result.err
        return pl.read_csv(io.StringIO(result.out))

    return call


def test_reasons_are_the_largest_of_python_s_effects(reasons, model_file, houses):
    written = reasons(houses[:5], 2)
    assert written.columns[-4:] == ["reason_1", "effect_1", "reason_2", "effect_2"]
    explained = cookoff.load(model_file).explain(houses[:5]).drop("(base)")
    for row, effects in zip(written.rows(named=True), explained.rows(named=True), strict=True):
        first, second = sorted(effects, key=lambda name: -abs(effects[name]))[:2]
        assert (row["reason_1"], row["reason_2"]) == (first, second)
        np.testing.assert_allclose(row["effect_2"], effects[second], rtol=1e-6)


def test_more_reasons_than_columns_no_rows_and_a_taken_name(reasons, model_file, houses):
    last = f"reason_{len(cookoff.load(model_file).schema.columns)}"
    written = reasons(houses[:2].with_columns(reason_1=pl.lit("mine")), 99)
    assert written.columns[-2] == last and written["reason_1_input"].to_list() == ["mine"] * 2
    assert reasons(houses[:0], 99).columns[-2] == last
