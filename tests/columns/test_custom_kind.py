"""A new column kind needs one class and one entry in the registry."""

import json
import math
import re

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cookoff
from cookoff.cli.app import run
from cookoff.columns.cells import to_label
from cookoff.columns.kinds import ENCODERS
from cookoff.columns.kinds.base import ColumnEncoder, Exclusion, Feature


def parse_minutes(value):
    match = re.fullmatch(r"(\d+)h (\d+)m", to_label(value) or "")
    return 60.0 * int(match[1]) + int(match[2]) if match else math.nan


class DurationEncoder(ColumnEncoder, frozen=True):
    """Strings such as "1h 30m", as minutes."""

    type_name = "duration"

    low: float
    high: float
    has_missing: bool

    @classmethod
    def infer_encoder(cls, column):
        are_durations = not np.isnan([parse_minutes(x) for x in column.series.drop_nulls()]).any()
        return cls.fit(column) if are_durations else None

    @classmethod
    def fit(cls, column):
        minutes = [parse_minutes(value) for value in column.series]
        present = [value for value in minutes if not math.isnan(value)]
        if not present:
            return Exclusion.EMPTY
        return cls(column.name, min(present), max(present), len(present) < len(minutes))

    @property
    def features(self):
        name, allows_missing = f"{self.column} (minutes)", self.has_missing
        return [Feature(name, self.column, 0, self.low, self.high, allows_missing)]

    def transform_cell(self, value):
        return [parse_minutes(value)]

    def describe(self):
        return f"{self.low:.0f} to {self.high:.0f} minutes"


@pytest.fixture(scope="module", autouse=True)
def _register_duration():
    ENCODERS.insert(0, DurationEncoder)
    yield
    ENCODERS.remove(DurationEncoder)


def make_trips(max_minutes=300):
    random = np.random.default_rng(0)
    minutes, x = np.linspace(10, max_minutes, 120).astype(int), random.normal(size=120)
    X = pl.DataFrame({"trip": [f"{m // 60}h {m % 60}m" for m in minutes], "x": x})
    return X, 2 * minutes + x + random.normal(0, 0.1, 120)


def fit(X, y, **arguments):
    arguments |= {"max_trials": 1, "families": ["linear"], "n_jobs": 1, "random_state": 0}
    return cookoff.AutoRegressor(**arguments).fit(X, y).model_


@pytest.fixture(scope="module")
def model(_register_duration):
    return fit(*make_trips())


def test_the_kind_is_inferred_and_predicts_batches_and_single_rows(model):
    X, y = make_trips()
    assert model.schema.kinds == {"trip": "duration", "x": "number"}
    assert_allclose(model.predict(X), y, atol=5)
    assert_allclose(model.predict(X.row(7, named=True)), model.predict(X)[7])


def test_the_kind_can_be_requested():
    X, y = make_trips()
    X[0, "trip"] = "cancelled"
    assert fit(X, y, columns={"trip": "duration"}).schema.kinds["trip"] == "duration"
    with pytest.raises(ValueError, match=r"The kinds are .*'duration'"):
        fit(X, y, columns={"trip": "length"})


@pytest.mark.parametrize(
    ("value", "message"),
    [("99h 0m", "far outside the training range.*'99h 0m'"), (None, "new missing values")],
)
def test_drift_warns(model, value, message):
    with pytest.warns(cookoff.DataWarning, match=f"'trip' has .*{message}"):
        model.predict({"trip": value, "x": 0.0})


def test_the_explanation_and_the_report_show_the_column(model):
    X, y = make_trips()
    assert model.explain(X[:1])["trip"][0] < -200
    assert "10 to 300 minutes" in model.report(None, X, y).html


def test_the_model_is_saved_loaded_and_refitted(model, tmp_path):
    model.save(tmp_path / "model")
    loaded, (X, y) = cookoff.load(tmp_path / "model"), make_trips(600)
    assert_array_equal(loaded.predict(X), model.predict(X))
    X[0, "trip"] = "cancelled"  # Inference would no longer choose the kind.
    refitted = cookoff.refit(loaded, X, y, n_jobs=1).schema.encoders["trip"]
    assert (refitted.kind, refitted.high, refitted.has_missing) == ("duration", 600, True)


def test_the_command_line_fits_predicts_and_refits(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    X, y = make_trips()
    X.with_columns(y=y).write_csv("trips.csv")
    options = ["--target", "y", "--max-trials", "1", "--families", "linear", "--json"]
    assert run(["fit", "trips.csv", *options, "--out", "out"]) == 0
    assert json.loads(capsys.readouterr().out)["columns"]["trip"] == "duration"
    assert run(["refit", "out/model.cookoff", "trips.csv"]) == 0
    assert run(["predict", "out/model.cookoff", "trips.csv", "--out", "predicted.csv"]) == 0
    assert_allclose(pl.read_csv("predicted.csv")["prediction"], y, atol=5)
