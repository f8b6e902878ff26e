import json

import numpy as np
import pytest

from cookoff.families.base import Shape, Task
from cookoff.families.network import NetworkFamily
from cookoff.search.jobs import JobStoppedError

FAMILY = NetworkFamily()


def make_task(n_columns=3, **options):
    X = np.random.default_rng(0).standard_normal((1000, n_columns))
    y = X[:, 0] * X[:, 1]
    return Task(X[:800], y[:800], np.ones(800), 0, X[800:], y[800:], np.ones(200), **options)


@pytest.mark.parametrize("params", FAMILY.portfolio(Shape(800, 3, 200)))
@pytest.mark.parametrize("loss", ["squared", "quantile"])
def test_each_portfolio_entry_learns(params, loss):
    task = make_task(loss=loss)
    fit = FAMILY.fit(task, params, 30)
    assert np.std(fit.predictions - task.y_valid) < 0.35
    assert np.median(np.abs(fit.predictions - fit.predictor.predict(task.X_valid))) == 0
    assert json.loads(json.dumps(fit.details)) == fit.details


def test_a_table_too_wide_to_rotate_still_learns():
    task = make_task(n_columns=70)
    task.y, task.y_valid = task.X[:, 5], task.X_valid[:, 5]
    assert np.std(FAMILY.fit(task, {}, 100).predictions - task.y_valid) < 0.35


def test_a_refit_stops_where_the_fold_did():
    task = make_task()
    refit = Task(task.X, task.y, task.weights, 0, previous_details={"progress": 0.5})
    fit, full_fit = FAMILY.fit(refit, {}, 20), FAMILY.fit(task, {}, 20)
    assert fit.predictions is None
    assert fit.details["steps"] == pytest.approx(full_fit.details["steps"] / 2, abs=1)


def test_a_long_rung_that_is_no_better_has_converged():
    assert FAMILY.fit(make_task(previous_details={"loss": 0.0}), {}, 60).converged
    assert not FAMILY.fit(make_task(previous_details={"loss": 1.0}), {}, 60).converged


def test_a_fit_stopped_at_once_has_no_result():
    with pytest.raises(JobStoppedError):
        FAMILY.fit(make_task(should_stop=lambda: True), {}, 20)


@pytest.mark.parametrize("shape", [Shape(5, 1, 1), Shape(700, 80, 200), Shape(10**6, 9, 10**4)])
def test_cost_increases_with_the_rung(shape):
    for params in FAMILY.portfolio(shape):
        assert params.keys() == FAMILY.space(shape).keys()
        seconds = [FAMILY.cost(shape, params, r).seconds for r in [1, *FAMILY.ladder(shape)]]
        assert np.all(np.diff(seconds) > 0)
