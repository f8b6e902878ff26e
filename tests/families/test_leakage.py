"""A row's validation prediction may not depend on that row's own target."""

import numpy as np
import pytest

from cookoff.families.base import Shape, Task
from cookoff.families.gp import GaussianProcessFamily
from cookoff.families.kernels import SmootherFamily, SupportVectorFamily
from cookoff.families.linear import LinearFamily
from cookoff.families.network import NetworkFamily


def make_noise(n_rows, n_columns, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(n_rows, n_columns)), rng.normal(size=n_rows)


def fit_first_trial(family, task, resource):
    return family.fit(task, family.portfolio(Shape(*task.X.shape, 0))[0], resource)


def make_leave_one_out_task(family, X, y, n_valid):
    """Return a task on all rows, with leave-one-out predictions for the first `n_valid`."""
    if family.scores_itself:
        return Task(X, y, np.ones(len(y)), 0, left_out=np.arange(n_valid))
    valid = X[:n_valid], y[:n_valid], np.ones(n_valid)
    return Task(
        X[n_valid:], y[n_valid:], np.ones(len(y) - n_valid), 0, *valid, can_train_on_valid=True
    )


@pytest.mark.parametrize(
    ("family", "resource", "n_valid"),
    [
        (GaussianProcessFamily(), 20, 45),
        (GaussianProcessFamily(), 80, 45),
        (LinearFamily(), 40, 30),
        (LinearFamily(), 40, 120),
    ],
)
def test_validation_target_does_not_affect_column_selection(family, resource, n_valid):
    X, y = make_noise(120, 400)
    y += X[:, 0]
    y_shifted = y + 1.5 * (np.arange(120) == 7)
    first, second = (
        fit_first_trial(family, make_leave_one_out_task(family, X, target, n_valid), resource)
        for target in (y, y_shifted)
    )
    assert second.predictions[7] == pytest.approx(first.predictions[7], abs=0.02)


def test_validation_error_of_a_wide_gp_on_noise_is_not_optimistic():
    family, ratios = GaussianProcessFamily(), []
    for seed in range(5):  # One table's ratio varies by about 0.05.
        X, y = make_noise(1100, 600, seed)
        result = fit_first_trial(family, make_leave_one_out_task(family, X[:400], y[:400], 200), 40)
        on_new_rows = np.std(result.predictor.predict(X[400:]) - y[400:]) / y[400:].std()
        ratios.append(np.std(result.predictions - y[:200]) / y[:200].std() / on_new_rows)
    assert np.mean(ratios) > 0.97


@pytest.mark.parametrize("family", [NetworkFamily(), SmootherFamily(), SupportVectorFamily()])
def test_validation_target_does_not_affect_its_prediction(family):
    X, y = make_noise(130, 5)

    def predict_valid(y_valid):
        task = Task(X[:100], y[:100], np.ones(100), 0, X[100:], y_valid, np.ones(30))
        return fit_first_trial(family, task, 10 if family.name == "network" else 100).predictions

    expected = predict_valid(y[100:])
    for row in range(2):
        for shift in (-100, 100):
            assert predict_valid(y[100:] + shift * (np.arange(30) == row))[row] == expected[row]
