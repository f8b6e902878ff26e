"""Single rows, missing targets in `score`, and timestamps with a fixed UTC offset."""

import datetime as dt

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from sklearn.metrics import r2_score

from cookoff import AutoRegressor
from cookoff.columns.schema import Schema
from cookoff.splits.row_keys import encode_times

RANDOM = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "size": RANDOM.normal(size=120),
        "town": ["a", "b", None] * 40,
        "day": pd.date_range("2020-01-01", periods=120),
    }
)
Y = pd.DataFrame({name: X["size"] + RANDOM.normal(size=120) for name in ("rent", "price")})


def fit_model(X, y):
    return AutoRegressor(max_trials=1, families="linear", cv=2, random_state=0).fit(X, y)


@pytest.fixture(scope="module", params=["rent", ["rent", "price"]], ids=["one", "several"])
def model_and_target(request):
    return fit_model(X, Y[request.param]), Y[request.param]


@pytest.mark.parametrize("row", [X.iloc[2], X.iloc[2].to_dict(), X.iloc[2][::-1]])
def test_single_row_equals_a_table_of_one_row(model_and_target, row):
    model, table = model_and_target[0], X[2:3]
    assert_array_equal(model.predict(row), model.predict(table), strict=True)
    assert_array_equal(model.predict_interval(row), model.predict_interval(table))
    assert_array_equal(model.predict_quantiles(row, [0.3]), model.predict_quantiles(table, [0.3]))
    assert model.explain(row).equals(model.explain(table))


def test_pandas_column_is_not_interpreted_as_a_row():
    frame = pd.DataFrame(RANDOM.normal(size=(30, 2)))
    schema = Schema.infer(frame)
    assert_array_equal(schema.encode(frame.iloc[3]), schema.encode(frame[3:4]))
    with pytest.raises(ValueError, match="Reshape"):
        schema.encode(frame[0])


def test_malformed_rows_raise_clear_errors():
    schema, row = Schema.infer(X), X.iloc[0].to_dict()
    with pytest.raises(ValueError, match=r"lacks columns.*'town'"):
        schema.encode({"size": 1.0})
    with pytest.raises(TypeError, match="every row of X must be a dict"):
        schema.encode([row, "text"])


@pytest.mark.parametrize("weights", [None, RANDOM.random(120)])
def test_score_skips_missing_targets(model_and_target, weights):
    model, y = model_and_target
    predictions = model.predict(X)
    assert model.score(X, y, weights) == pytest.approx(
        r2_score(y, predictions, sample_weight=weights)
    )
    y = y.mask(np.random.default_rng(1).random(y.shape) < 0.3)
    scores = []
    for actual, predicted in zip(np.atleast_2d(y.T), np.atleast_2d(predictions.T), strict=True):
        rows = ~np.isnan(actual)
        row_weights = None if weights is None else weights[rows]
        scores.append(r2_score(actual[rows], predicted[rows], sample_weight=row_weights))
    assert model.score(X, y, weights) == pytest.approx(np.mean(scores))


CONTAINERS = {
    "arrow": lambda array: pa.table({"time": array}),
    "arrow dictionary": lambda array: pa.table({"time": array.dictionary_encode()}),
    "pandas": lambda array: pa.table({"time": array}).to_pandas(),
    "pandas arrow": lambda array: pa.table({"time": array}).to_pandas(types_mapper=pd.ArrowDtype),
    "dict of arrow": lambda array: {"time": array},
    "dict of pandas": lambda array: {"time": array.to_pandas()},
    "dict of datetimes": lambda array: {"time": array.to_pylist()},
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(("offset", "minutes"), [("+05:30", 330), ("-03:00", -180)])
def test_fixed_offsets_give_the_same_instants(container, offset, minutes):
    zone = dt.timezone(dt.timedelta(minutes=minutes))
    naive = [dt.datetime(2020, 1, 1) + dt.timedelta(hours=7 * index) for index in range(40)]
    times = [time.replace(tzinfo=zone) for time in naive]
    array, convert = pa.array(times, pa.timestamp("ms", offset)), CONTAINERS[container]
    schema = Schema.infer(convert(array))
    expected = schema.encode({"time": naive})
    assert_array_equal(expected[:, 0], [time.timestamp() for time in times])
    for row_count in (1, 40):
        assert_array_equal(schema.encode(convert(array[:row_count])), expected[:row_count])
    assert (np.diff(encode_times(convert(array)["time"])) > 0).all()
