"""The contract of `Family`, for the built-in families and for one that a user writes."""

import json

import numpy as np
import pytest
from sklearn.linear_model import Lasso, Ridge

import cookoff
from cookoff.families.base import Capability, Cost, Family, Fit, Shape, Task, has_capability
from cookoff.families.estimator import EstimatorFamily
from cookoff.families.forecasting import SeriesLinearFamily, SimpleForecastFamily
from cookoff.families.linear import LinearFamily
from cookoff.families.registry import FAMILIES
from cookoff.model.linear import LinearPredictor

X = np.random.default_rng(0).normal(size=(120, 3))
Y = X[:, 0] + 0.1 * X[:, 1]


class LassoFamily(Family):
    name = "lasso"
    view = "dense"
    scores_itself = False
    prior_share = 0.05
    resource_name = "passes"

    def portfolio(self, shape):
        return [{"alpha": 0.01}]

    def space(self, shape):
        return {"alpha": ("loguniform", 1e-4, 0.3)}

    def ladder(self, shape):
        return [300, 900]

    def cost(self, shape, params, resource):
        cell_count = shape.rows * shape.columns
        return Cost(seconds=1e-3 + 1e-9 * cell_count * resource, bytes=16 * cell_count)

    def fit(self, task, params, resource):
        lasso = Lasso(params["alpha"], max_iter=resource).fit(task.X, task.y, task.weights)
        predictor = LinearPredictor(np.append(lasso.coef_, lasso.intercept_))
        predictions = None if task.X_valid is None else predictor.predict(task.X_valid)
        return Fit(predictor, predictions, converged=bool(lasso.n_iter_ < resource))


class ColumnLassoFamily(LassoFamily):
    """Returns its predictions with shape (n, 1)."""

    def fit(self, task, params, resource):
        fit = super().fit(task, params, resource)
        fit.predictions = fit.predictions[:, None]
        return fit


@pytest.mark.parametrize(
    "family",
    [
        *FAMILIES.values(),
        SeriesLinearFamily(),
        SimpleForecastFamily({"last": 0}),
        EstimatorFamily("Ridge", Ridge()),
        LassoFamily(),
    ],
    ids=lambda family: type(family).__name__,
)
def test_family_contract(family):
    shape = Shape(100, 3, 20)
    params, rungs = family.portfolio(shape)[0], family.ladder(shape)
    assert isinstance(family, Family) and rungs == sorted(set(rungs))
    assert min(family.cost(shape, params, rungs[0])) > 0
    task = Task(X[:100].copy(), Y[:100].copy(), np.ones(100), 0, X[100:], Y[100:], np.ones(20))
    task.y_original = task.y
    fit = family.fit(task, params, rungs[0])
    assert np.std(fit.predictions - Y[100:]) < 0.5 * Y.std()
    np.testing.assert_allclose(fit.predictor.predict(X[100:]), fit.predictions, atol=1e-6)
    np.testing.assert_array_equal(np.c_[task.X, task.y], np.c_[X, Y][:100])
    assert json.loads(json.dumps([params, fit.details])) == [params, fit.details]


@pytest.mark.parametrize("family", [LassoFamily(), ColumnLassoFamily()])
def test_custom_family_trains_and_is_saved_and_loaded(family, tmp_path):
    regressor = cookoff.AutoRegressor(max_trials=2, families=[family], cv=2, random_state=0)
    assert regressor.fit(X, Y).leaderboard_["error"].null_count() == 2
    assert regressor.score(X, Y) > 0.99
    regressor.save(tmp_path / "model.cookoff")
    loaded = cookoff.load(tmp_path / "model.cookoff")
    np.testing.assert_array_equal(loaded.predict(X), regressor.predict(X))


@pytest.mark.parametrize(
    ("attribute", "capability"),
    [
        ("trains_on_any_loss", Capability.ANY_LOSS),
        ("can_be_monotone", Capability.MONOTONE),
        ("leaves_one_out", Capability.LEAVE_ONE_OUT),
        ("assumes_even_noise", Capability.HOMOSCEDASTIC),
        ("runs_as_given", Capability.BLACK_BOX),
    ],
)
def test_boolean_attribute_overrides_the_capability_set(attribute, capability):
    enabled = type("Enabled", (LassoFamily,), {attribute: True})()
    assert [each for each in Capability if has_capability(enabled, each)] == [capability]
    assert not has_capability(type("Disabled", (LinearFamily,), {attribute: False})(), capability)
