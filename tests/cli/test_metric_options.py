import numpy as np
import polars as pl
import pytest

import cookoff


def test_a_deviance_and_a_direction_reach_the_saved_model(fit, houses):
    summary = fit(
        "--metric", "tweedie:1.3", "--monotone", "KM_east=-1", "--out", "out", "--json"
    ).json
    assert summary["metric"] == "tweedie:1.3" and summary["test"]["tweedie:1.3"] > 0
    assert cookoff.load("out/model.cookoff").history.config.monotone == {"km_east": -1}


def test_predict_omits_a_metric_whose_domain_excludes_a_target(fit, cli, houses):
    assert fit("--metric", "mape", "--out", "out").code == 0
    assert "MAPE" in cli("predict", "out", "houses.csv", "--out", "all.csv").out
    price = np.where(np.arange(len(houses)) == 5, 0, houses["price"])
    houses.with_columns(price=pl.Series(price)).write_csv("houses.csv")
    result = cli("predict", "out", "houses.csv", "--out", "some.csv")
    assert result.code == 0 and "RMSE" in result.out and "MAPE" not in result.out
    assert "is 0 in line 7" in fit("--metric", "mape", "--out", "other").error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--metric", "quantile:90"], "between 0 and 1"),
        (["--monotone", "km_east"], "COLUMN=+1 or COLUMN=-1"),
        (["--monotone", "km_east=1", "--monotone", "km_east=-1"], "both directions"),
        (["--monotone", "km_eats=+1"], "did you mean"),
    ],
)
def test_a_malformed_option_is_named(fit, arguments, message):
    assert message in fit(*arguments).error
