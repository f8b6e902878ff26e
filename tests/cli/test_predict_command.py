import io
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

import cookoff
from cookoff.automl.regressor import AutoRegressor
from cookoff.cli.predict import RunningScores
from cookoff.io.reading import read_table


@pytest.fixture
def predict(cli, model_file, houses):
    def call(*arguments, table=houses, **csv_options):
        table.write_csv("new.csv", **csv_options)
        return cli("predict", model_file, "new.csv", *arguments)

    return call


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr("cookoff.io.sources.HEAD_BYTES", 2_000)
    monkeypatch.setattr("cookoff.io.sources.BLOCK_BYTES", 2_000)


def parse_output(result, **csv_options):
    assert result.code == 0, result.err
    return pl.read_csv(io.StringIO(result.out), **csv_options)


@pytest.mark.parametrize("suffix", ["csv", "tsv", "parquet", "xlsx"])
def test_the_output_is_the_input_with_python_s_predictions(predict, model_file, houses, suffix):
    result = predict("--out", f"out.{suffix}", "--interval", 0.8)
    written, model = read_table(f"out.{suffix}"), cookoff.load(model_file)
    assert written.columns == [*houses.columns, "prediction", "lower", "upper"]
    assert written[houses.columns].rows() == houses.rows()
    np.testing.assert_allclose(written["prediction"], model.predict(houses))
    np.testing.assert_allclose(written["lower", "upper"], model.predict_interval(houses, 0.8))
    rmse = metrics.root_mean_squared_error(houses["price"], written["prediction"])
    assert f"RMSE {rmse:,.0f}" in result.out


def test_quantiles_follow_the_interval(predict, houses, model_file):
    predict("--out", "out.parquet", "--quantiles", "0.975, .5,0.50", "--interval", 0.8)
    written = read_table("out.parquet")[:, -4:]
    assert written.columns == ["lower", "upper", "quantile_0.975", "quantile_0.5"]
    expected = cookoff.load(model_file).predict_quantiles(houses, [0.1, 0.9, 0.975, 0.5])
    np.testing.assert_allclose(written, expected)


@pytest.mark.parametrize("levels", ["", "10,90", "0,5", "0.1;0.9", "nan"])
def test_bad_quantiles_are_rejected(predict, levels):
    assert "between 0 and 1" in predict("--quantiles", levels).err


@pytest.mark.parametrize("out", ["out.csv", "out.parquet"])
def test_batches_equal_the_whole(predict, houses, request, out):
    # Only a later batch shows that the column does not hold whole numbers.
    table = houses.with_columns(houses["area_m2"].cast(pl.String).scatter(299, "80.5"))
    whole, expected = predict("--out", out, table=table), read_table(out)
    request.getfixturevalue("small_batches")
    assert predict("--out", out, table=table) == whole
    np.testing.assert_allclose(read_table(out)["prediction"], expected["prediction"])
    assert read_table(out).drop("prediction").rows() == expected.drop("prediction").rows()


def test_columns_are_matched_by_name_even_in_one_row(predict, houses):
    expected = parse_output(predict())["prediction"]
    table = houses.select(houses.columns[-2::-1])
    for row in (0, houses["built"].is_null().arg_max()):
        result = predict(table=table[row].with_columns(note=pl.lit("007")))
        assert parse_output(result)["prediction"].item() == pytest.approx(expected[row])
        assert ",007," in result.out
        assert "Scored" not in result.err


def test_no_rows_give_a_header(predict, houses):
    assert predict("--interval", 0.9, table=houses.clear()).out.endswith("prediction,lower,upper\n")


def test_output_uses_the_separators_of_the_input(predict):
    csv_options = {"separator": ";", "decimal_comma": True}
    assert parse_output(predict(**csv_options), **csv_options).equals(parse_output(predict()))


def test_missing_value_codes_are_stored(fit, cli, houses):
    fit("--na", -1, table=houses.with_columns(pl.col("built").fill_null(-1)))
    predictions = parse_output(cli("predict", "houses-cookoff", "houses.csv"))["prediction"]
    model = cookoff.load("houses-cookoff/model.cookoff")
    np.testing.assert_allclose(predictions, model.predict(houses))


@pytest.mark.usefixtures("small_batches")
@pytest.mark.parametrize("out", ["-", "out.csv"])
def test_drift_is_reported_and_strict_writes_nothing(predict, houses, out):
    table = houses.with_columns(
        houses["rooms"].scatter(150, None),
        houses["style"].scatter(200, "castle"),
        houses["area_m2"].scatter(299, 99_000),
    )
    Path("out.csv").write_text("yesterday")
    strict = predict("--strict", "--out", out, table=table)
    assert (strict.out, Path("out.csv").read_text()) == ("", "yesterday")
    lenient = predict("--out", out, table=table)
    assert lenient.code == 0
    for message in ("'rooms' has new missing values", "'castle'", "'area_m2' has values far"):
        assert message in strict.error
        assert message in lenient.err


def test_strict_passes_familiar_rows(predict):
    assert predict("--strict") == predict()


def test_a_column_called_prediction_is_renamed(predict, houses):
    written = parse_output(predict(table=houses.with_columns(prediction=pl.lit("old"))))
    assert written["prediction"].equals(parse_output(predict())["prediction"])
    assert set(written["prediction_input"]) == {"old"}


def test_text_stays_text(predict, houses):
    result = predict(table=houses.head(2).with_columns(style=pl.Series(["=1+1", "\x1b[2J"])))
    assert ",'=1+1," in result.out
    assert "\x1b" not in result.out + result.err


def test_a_model_from_python(cli, houses):
    X = houses.drop("price").with_columns(sold=pl.date(2024, 1 + pl.int_range(300) % 12, 20))
    model = AutoRegressor(max_trials=1, families=["linear"]).fit(X, houses["price"])
    model.save("python.cookoff")
    X.write_csv("new.csv")
    written = parse_output(cli("predict", "python.cookoff", "new.csv"))
    np.testing.assert_allclose(written["prediction"], model.predict(X))


def test_invalid_arguments_are_one_line_errors(predict, cli, houses):
    assert "'rooms'" in predict(table=houses.drop("rooms")).error
    assert "--interval" in predict("--interval", 90).error
    assert "at most" in predict("--interval", 0.99999).error
    assert ".parquet" in predict("--out", "out.doc").error
    assert "absent" in predict("--out", "absent/out.csv").error
    assert "overwrite" in predict("--out", "./new.csv").error
    assert "absent.cookoff" in cli("predict", "absent.cookoff", "new.csv").error
    assert "not a cookoff model" in cli("predict", "houses.csv", "new.csv").error


@given(st.integers(0, 99), st.lists(st.integers(0, 40)), st.sampled_from([0, 1e9]))
def test_the_scores_of_any_batches_equal_scikit_learn_s(seed, cuts, offset):
    actual, predicted, weights = np.random.default_rng(seed).uniform(1, 2, (3, 40))
    actual, predicted = actual + offset, predicted + offset
    actual[0], weights[1] = np.nan, 0
    running = RunningScores("rmsle")
    for rows in np.split(np.arange(40), sorted(cuts)):
        running.add(actual[rows], predicted[rows], weights[rows])
    scores = {
        "rmse": metrics.root_mean_squared_error,
        "mae": metrics.mean_absolute_error,
        "rmsle": metrics.root_mean_squared_log_error,
        "r2": metrics.r2_score,
    }
    expected = {
        n: f(actual[2:], predicted[2:], sample_weight=weights[2:]) for n, f in scores.items()
    }
    assert running.compute_scores() == pytest.approx(expected, rel=1e-4)
