"""Trees and forests predict within the range of their training targets."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import mean_poisson_deviance

from cookoff import (
    ChefDecisionTreeRegressor,
    ChefRandomForestRegressor,
    ChefRandomForestRegressorCV,
)
from cookoff.serialization.component import restore_component
from cookoff.trees.binning import bin_table
from cookoff.trees.ensemble import TreeEnsemble
from cookoff.trees.forest import Forest
from cookoff.trees.settings import ForestSettings

X = np.arange(120.0).reshape(-1, 1)


def make_targets(seed, offset=0.0, scale=1.0):
    """Return targets of which many equal the minimum, and many the maximum."""
    y = np.random.default_rng(seed).gamma(2, 50, len(X))
    y[:30], y[-30:] = 0, y.max()
    return offset + scale * y


def assert_within_range(predictions, y):
    assert y.min() <= np.nanmin(predictions) <= np.nanmax(predictions) <= y.max()


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 99), st.sampled_from([0, 0.1, -1e9]), st.sampled_from([1, -1, 1e-7, 3e11]))
def test_every_prediction_is_within_the_target_range(seed, offset, scale):
    y = make_targets(seed, offset, scale)
    tree = ChefDecisionTreeRegressor().fit(X, y)
    forest = ChefRandomForestRegressor(30, oob_score=True, random_state=0).fit(X, y)
    tuned = ChefRandomForestRegressorCV(7, n_steps=1, random_state=0).fit(X, y)
    for model in (tree, forest, tuned, forest.estimators_[0], pickle.loads(pickle.dumps(forest))):
        assert_within_range(model.predict(X), y)
    assert_within_range(forest.oob_prediction_, y)
    assert_within_range(tree.tree_.value, y)


@pytest.mark.parametrize("seed", range(5))
def test_engine_predictions_are_within_the_target_range_also_after_loading(seed):
    y = make_targets(seed, offset=0.1)
    forest = Forest(bin_table(X), y, None, ForestSettings(), seed, (X,))
    forest.grow(7)
    loaded = restore_component(TreeEnsemble, forest.ensemble().get_state(), feature_count=1)
    for predictions in (forest.oob_predictions, forest.validation_predictions, loaded.predict(X)):
        assert_within_range(predictions, y)


@pytest.mark.parametrize("bounds", [[1.0, 0.0], [0.0, np.nan], [0.0]])
def test_invalid_stored_bounds_are_rejected(bounds):
    state = ChefDecisionTreeRegressor().fit(X, make_targets(0)).ensemble_.get_state()
    with pytest.raises(ValueError, match="bound"):
        restore_component(TreeEnsemble, state | {"bounds": np.array(bounds)}, feature_count=1)


def test_oob_metric_receives_nonnegative_targets():
    def compute_deviance(y_true, y_pred):
        return mean_poisson_deviance(y_true, y_pred + 1)

    forest = ChefRandomForestRegressor(30, oob_score=compute_deviance, random_state=0)
    for y in map(make_targets, range(10)):
        assert forest.fit(X, y).oob_score_ == pytest.approx(
            compute_deviance(y, forest.oob_prediction_)
        )


def test_range_covers_every_warm_start_and_no_row_of_zero_weight():
    forest = ChefRandomForestRegressor(1, warm_start=True, random_state=0)
    forest.fit(X, np.r_[-99, np.zeros(119)], sample_weight=np.r_[0, np.ones(119)])
    forest.set_params(n_estimators=2).fit(X, np.full(120, 10.0))
    assert forest.ensemble_.bounds == (0, 10)
    np.testing.assert_allclose(forest.predict(X), 5)
