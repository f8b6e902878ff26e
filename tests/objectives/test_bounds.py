from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cookoff import AutoRegressor
from cookoff.objectives.bounds import resolve_bounds


@pytest.fixture(scope="module")
def temperature_model():
    """A temperature that falls with height, and has so far stayed above 0."""
    random = np.random.default_rng(0)
    height = random.uniform(0, 10, (300, 1))
    y = 25 - 2 * height[:, 0] + random.normal(0, 0.5, 300)
    return AutoRegressor(max_trials=1, families="linear", random_state=0).fit(height, y).model_


@pytest.mark.parametrize(
    ("bounds", "y", "expected"),
    [
        (None, [0, 3, np.nan], (0.0, None)),
        (None, [-1e-9, 3], (None, None)),
        ((None, None), [1, 3], (None, None)),
        ([1, np.float32(3)], [1, 3, np.nan], (1.0, 3.0)),
        (np.array([-np.inf, 5]), [1, 3], (None, 5.0)),
    ],
)
def test_bounds_are_resolved(bounds, y, expected):
    assert resolve_bounds(bounds, np.array(y, float)) == expected


@pytest.mark.parametrize(
    "bounds", [0, "01", (0,), (0, 1, 2), ("0", 1), (False, True), (2, 1), (1, 1), (np.nan, 1)]
)
def test_malformed_bounds_are_rejected(bounds):
    with pytest.raises(ValueError, match="bounds must be"):
        resolve_bounds(bounds, np.ones(3))


def test_a_target_outside_the_bounds_is_named():
    with pytest.raises(ValueError, match=r"2 of 4 rows \(the first is 100.5, at position 2\)"):
        resolve_bounds((0, 100), np.array([np.nan, 100, 100.5, -1]))


def test_an_interval_keeps_its_width_at_the_lower_bound(temperature_model):
    heights = np.array([[14.0], [40.0]])
    assert (replace(temperature_model, bounds=(None, None)).predict_encoded(heights) < 0).all()
    predictions, interval = temperature_model.predict_with_interval_encoded(heights, 0.9)
    assert predictions.tolist() == interval[:, 0].tolist() == [0, 0]
    assert (interval[:, 1] > 1).all()


@given(st.floats(-1e300, 1e300) | st.floats(-30, 30), st.floats(-20, 20), st.floats(0.5, 0.99))
def test_every_prediction_and_quantile_lies_inside_the_bounds(
    temperature_model, height, low, coverage
):
    model, rows = replace(temperature_model, bounds=(low, low + 15)), np.array([[height], [np.nan]])
    predictions, interval = model.predict_with_interval_encoded(rows, coverage)
    outputs = np.column_stack([predictions, interval, model.predict_linear_encoded(rows)])
    assert ((low <= outputs) & (outputs <= low + 15)).all()
    assert ((interval[:, 0] <= predictions) & (predictions <= interval[:, 1])).all()
    assert (interval[:, 0] < interval[:, 1]).all()
    np.testing.assert_array_equal(model.predict_encoded(rows), predictions)


@pytest.mark.parametrize("dtype", [bool, float])
def test_a_binary_target_is_predicted_between_0_and_1(dtype):
    X = np.random.default_rng(0).normal(size=(300, 2))
    model = AutoRegressor(max_trials=1, families="linear", random_state=0)
    model.fit(X, (X[:, 0] > 0).astype(dtype))
    for values in (model.predict(X), model.predict_interval(X)):
        assert (values.min(), values.max()) == (0, 1)
