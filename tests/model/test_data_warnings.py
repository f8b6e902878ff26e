import datetime as dt
import math
from contextlib import nullcontext

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cookoff import AutoRegressor, DataWarning
from cookoff.columns.drift import DriftMonitor

pytestmark = pytest.mark.filterwarnings("error::cookoff.DataWarning")

START = dt.date(2020, 1, 1)
ROW = {"size": 0.5, "age": 3.0, "town": "a", "roof": "flat", "sold": START}


@pytest.fixture(scope="module")
def estimator():
    random = np.random.default_rng(0)
    X = pl.DataFrame(
        {
            "size": np.linspace(0, 1, 120),
            "age": [None, 1.0, 3.0, 9.0] * 30,
            "town": ["a", "b", "c"] * 40,
            "roof": ["flat", "flat", "tiled", None, "tiled"] * 24,
            "sold": [START + dt.timedelta(int(day)) for day in random.permutation(120)],
        }
    )
    y = X["size"] + random.normal(0, 0.1, 120)
    with pytest.warns(DataWarning):  # It has dates, and no time order.
        return AutoRegressor(max_trials=1, families="linear", random_state=0).fit(X, y)


@pytest.mark.parametrize("method", ["predict", "predict_interval", "predict_with_interval"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"size": None}, "'size' has new missing values in 1 row"),
        ({"size": 7.0}, "'size' has values far outside the training range in 1 row, such as 7.0"),
        ({"town": "z"}, "'town' has categories not seen in training in 1 row, such as 'z'"),
    ],
)
def test_new_data_warns_once_or_raises(estimator, method, change, message):
    predict, rows = getattr(estimator.model_, method), [ROW, ROW | change]
    with pytest.warns(DataWarning, match=message) as caught:
        predict(rows)
    assert len(caught) == 1
    with pytest.raises(ValueError, match=f"{message}.*strict=True"):
        predict(rows, strict=True)


def test_the_warning_points_at_the_caller(estimator):
    with pytest.warns(DataWarning) as caught:
        estimator.predict_interval([ROW | {"town": "z"}])
    assert caught[0].filename == __file__


def test_encoded_rows_never_warn(estimator):
    model = estimator.model_
    assert np.isfinite(model.predict_encoded(model.schema.encode([ROW | {"town": "z"}]))).all()


@given(
    st.fixed_dictionaries(
        {},
        optional={
            "size": st.sampled_from([None, -0.4, -0.6, 1.2, 1.6, math.inf]),
            "age": st.sampled_from([None, 12.0, 14.0]),
            "town": st.sampled_from([None, "b", "z"]),
            "roof": st.sampled_from([None, "thatched"]),
            "sold": st.sampled_from([None, dt.date(2020, 5, 20), dt.date(2021, 1, 1)]),
        },
    ),
    st.sampled_from([1, 40]),
)
def test_python_and_the_command_line_give_the_same_warning(estimator, change, normal_row_count):
    rows, drift = (
        pl.DataFrame([ROW] * normal_row_count + [ROW | change]),
        DriftMonitor(estimator.model_.schema),
    )
    drift.add(rows)
    with pytest.warns(DataWarning) if drift.findings else nullcontext([]) as caught:
        estimator.predict(rows)
    assert " ".join(str(warning.message) for warning in caught) == " ".join(drift.findings)
