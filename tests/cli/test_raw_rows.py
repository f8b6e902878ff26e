"""A model reads its raw training rows, whether it was fitted in Python or on the command line."""

import datetime as dt
import warnings

import numpy as np
import pandas as pd

import cookoff

ROWS = np.arange(80)
RAW = pd.DataFrame(
    {
        "sold": [f"{dt.date(2020, 1, 1) + dt.timedelta(int(3 * k)):%d/%m/%Y}" for k in ROWS],
        "rent": ["ask" if k == 1 else f"{k * 37 % 50},5 €" for k in ROWS],
        "floor": np.where(ROWS % 9 == 0, -200, ROWS % 7),
        "town": np.array(["Ulm", "?", "Hof"])[ROWS % 3],
        "y": ROWS * 37 % 50 + ROWS / 4 + 9 * (ROWS % 3) + 20 * (ROWS % 9 == 0),
    }
)


def test_a_command_line_model_takes_raw_rows_in_python(fit, cli):
    RAW.to_csv("raw.csv", index=False)
    result = fit("--na", "-200", "--out", "out", file="raw.csv", target="y")
    assert "'ask' (line 3)" in result.out
    assert cli("predict", "out", "raw.csv", "--out", "scored.csv").code == 0
    expected = pd.read_csv("scored.csv")["prediction"]
    model = cookoff.load("out/model.cookoff")
    np.testing.assert_allclose(model.predict(RAW), expected)
    for row in range(4):
        np.testing.assert_allclose(model.predict(RAW[row : row + 1]), expected[row])


def test_a_python_model_takes_a_raw_file_on_the_command_line(cli):
    model = cookoff.AutoRegressor(max_trials=1, families=["linear"], n_jobs=1, random_state=0)
    with warnings.catch_warnings(action="ignore", category=cookoff.DataWarning):
        model.fit(RAW.drop(columns="y"), RAW["y"]).save("model.cookoff")
    rows = RAW.iloc[[0, 2]].assign(rent=["1,250 €", "ask"])  # Both formats are ambiguous here.
    rows.to_csv("raw.csv", index=False)
    assert cli("predict", "model.cookoff", "raw.csv", "--out", "scored.csv").code == 0
    typed = rows.assign(sold=pd.to_datetime(["2020-01-01", "2020-01-07"]), rent=[1.25, np.nan])
    scored = cookoff.read_table("scored.csv", date_order="dmy")
    np.testing.assert_allclose(scored["prediction"], model.predict(typed))


def test_invalid_targets_with_digits_stop_the_fit_without_numeric(fit):
    RAW.to_csv("raw.csv", index=False)
    assert fit("--json", file="raw.csv", target="rent").json["rows"] == len(RAW) - 1
    RAW.replace("ask", "10-20").to_csv("raw.csv", index=False)
    assert "Line 3, column 'rent': '10-20'" in fit("--force", file="raw.csv", target="rent").error
    summary = fit("--numeric", "rent", "--json", "--force", file="raw.csv", target="rent").json
    assert summary["rows"] == len(RAW) - 1
