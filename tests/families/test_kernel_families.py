import json
import pickle

import numpy as np
import pytest

from cookoff.families.base import Shape, Task
from cookoff.families.gp import GaussianProcessFamily
from cookoff.families.kernels import SmootherFamily, SupportVectorFamily, _get_solver_class
from cookoff.families.linear import LinearFamily
from cookoff.model.ensemble import Predictor
from cookoff.model.migration import migrate_member
from cookoff.search.jobs import JobStoppedError
from cookoff.serialization.component import deserialize_component, serialize_component

GP, SMOOTHER, SVR = GaussianProcessFamily(), SmootherFamily(), SupportVectorFamily()
each_family = pytest.mark.parametrize("family", [GP, SMOOTHER, SVR], ids=lambda f: f.name)


def make_table(n, d=4, seed=0, noise=0.1):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1.7, 1.7, size=(n, d))
    return X, np.sin(2 * X[:, 0]) * X[:, -1] + 0.5 * X[:, 0] + noise * rng.normal(size=n)


def fit_first_trial(family, X, y, resource=None, weights=None, **task):
    weights = np.ones(len(y)) if weights is None else weights
    params = family.portfolio(Shape(*X.shape, 0))[0]
    resource = resource or (60 if family is GP else 1000)
    return family.fit(Task(X, y, weights, 0, **task), params, resource)


def fit_gp_with_validation_rows(X, y, resource, n_valid, **task):
    """Fit the GP, which includes the last `n_valid` rows and predicts them leave-one-out."""
    valid = {"X_valid": X[-n_valid:], "y_valid": y[-n_valid:], "weights_valid": np.ones(n_valid)}
    return fit_first_trial(
        GP, X[:-n_valid], y[:-n_valid], resource, can_train_on_valid=True, **valid, **task
    )


def restore_predictor(document, arrays):
    return deserialize_component(document, arrays, Predictor, feature_count=4)


def compute_rmse(a, b):
    return np.sqrt(np.mean((a - b) ** 2))


@each_family
def test_learns_a_smooth_target_and_survives_the_model_file(family):
    (X, y), (X_valid, y_valid) = make_table(900), make_table(300, seed=1)
    result = fit_first_trial(family, X, y, X_valid=X_valid)
    assert compute_rmse(result.predictions, y_valid) < 0.17
    restored = restore_predictor(*serialize_component(result.predictor))
    np.testing.assert_allclose(restored.predict(X_valid), result.predictions, atol=1e-12)
    one_by_one = [restored.predict(row[None])[0] for row in X_valid[:20]]
    np.testing.assert_allclose(one_by_one, result.predictions[:20], atol=1e-9)
    assert restored.predict(X[:0]).shape == (0,)
    assert json.loads(json.dumps(result.details)) == result.details
    again = fit_first_trial(family, X, y, X_valid=X_valid)
    np.testing.assert_array_equal(again.predictions, result.predictions)


@each_family
def test_damaged_array_is_rejected(family):
    predictor = fit_first_trial(family, *make_table(60), resource=30).predictor
    document, arrays = serialize_component(predictor)
    for name, array in arrays.items():
        invalid = np.nan if array.dtype.kind == "f" else 60_000
        for damaged in (np.full_like(array, invalid), array[None], array.astype(np.float16)):
            if damaged.size:
                with pytest.raises(ValueError):
                    restore_predictor(document, arrays | {name: damaged})


@pytest.mark.parametrize(("n_rows", "resource"), [(900, 100), (6000, 60), (6000, 10)])
def test_leave_one_out_predictions_do_not_leak_pure_noise(n_rows, resource):
    X, y = make_table(n_rows, 8)[0], np.random.default_rng(5).normal(size=n_rows)
    valid = y[-n_rows // 3 :]
    assert (
        compute_rmse(fit_gp_with_validation_rows(X, y, resource, len(valid)).predictions, valid)
        > 0.99 * valid.std()
    )


@pytest.mark.parametrize("resource", [60, 10])
def test_leave_one_out_error_is_the_error_on_new_rows(resource):
    (X, y), (X_new, y_new) = make_table(6000), make_table(6000, seed=1)
    result = fit_gp_with_validation_rows(X, y, resource, 3000)
    on_new_rows = compute_rmse(result.predictor.predict(X_new), y_new)
    assert compute_rmse(result.predictions, y[3000:]) == pytest.approx(on_new_rows, rel=0.05)


def test_gp_learns_from_included_validation_rows():
    X, y = make_table(600, noise=0.01)
    X, y = X[np.argsort(X[:, 0])], y[np.argsort(X[:, 0])]
    alone = fit_first_trial(GP, X[:400], y[:400], X_valid=X[400:])
    included = fit_gp_with_validation_rows(X, y, 60, 200)
    assert compute_rmse(included.predictions, y[400:]) < 0.2 * compute_rmse(
        alone.predictions, y[400:]
    )
    assert compute_rmse(included.predictor.predict(X[400:]), y[400:]) < 0.05


@each_family
def test_rows_with_small_weights_have_little_effect(family):
    (X, y), (X_valid, y_valid) = make_table(900), make_table(300, seed=1)
    is_corrupted = np.arange(900) % 3 == 0
    weights = np.where(is_corrupted, 1e-4, 1.5)
    result = fit_first_trial(family, X, y + 3 * is_corrupted, weights=weights, X_valid=X_valid)
    assert compute_rmse(result.predictions, y_valid) < 0.25


@each_family
@pytest.mark.parametrize(
    "case", ["duplicates", "constant columns", "constant target", "3 rows", "wide"]
)
def test_degenerate_tables_give_bounded_predictions(family, case):
    X, y = make_table(3 if case == "3 rows" else 200, 150 if case == "wide" else 3, noise=0)
    if case == "duplicates":
        X, y = np.repeat(X[:5], 400, axis=0), np.repeat(y[:5], 400)
    X, y = X * (case != "constant columns"), y * (case != "constant target")
    result = (
        fit_gp_with_validation_rows(X, y, 30, len(y) // 3)
        if family is GP
        else fit_first_trial(family, X, y)
    )
    predictions = result.predictor.predict(np.vstack([X, X[:1] + 700]))
    assert np.abs(predictions).max() <= 3 * np.abs(y).max() + 1e-9
    assert compute_rmse(predictions[:-1], y) <= (
        0.1 if case == "duplicates" else 1.1 * y.std() + 1e-9
    )
    assert family is not GP or np.isfinite(result.predictions).all()


@each_family
def test_a_stopped_fit_raises(family):
    X, y = make_table(200)
    with pytest.raises(JobStoppedError):
        fit_first_trial(
            family, X, y, X_valid=X, should_stop=lambda: True, is_cancelled=lambda: True
        )


def test_a_gp_that_exceeds_its_time_limit_still_gives_a_model():
    X, y = make_table(900)
    result = fit_gp_with_validation_rows(X, y, 60, 300, seconds=0.0, should_stop=lambda: True)
    assert result.details["steps"] == 0
    assert compute_rmse(result.predictions, y[600:]) < 0.8 * y.std()


@each_family
@pytest.mark.parametrize("rows", [5, 900, 30_000, 2_000_000])
def test_rungs_and_costs_increase(family, rows):
    shape = Shape(rows, 12, rows // 5)
    rungs, params = family.ladder(shape), family.portfolio(shape)[0]
    seconds = [family.cost(shape, params, resource).seconds for resource in rungs]
    assert rungs == sorted(set(rungs))
    assert seconds == sorted(set(seconds))


@pytest.mark.parametrize("n_rows", [500, 5000])
def test_the_gp_resumes_from_its_state(n_rows):
    X, y = make_table(n_rows)
    first = fit_gp_with_validation_rows(X, y, 20, 200)
    second = fit_gp_with_validation_rows(
        X, y, 90, 200, state=pickle.loads(pickle.dumps(first.state))
    )
    assert second.details["work"] < 0.95
    assert compute_rmse(second.predictions, y[-200:]) < compute_rmse(first.predictions, y[-200:])


@pytest.mark.parametrize("family", [SMOOTHER, SVR])
def test_informative_columns_get_the_largest_scales(family):
    predictor = fit_first_trial(family, *make_table(500)).predictor
    scales = np.bincount(predictor.columns, predictor.scales, 4)
    assert min(scales[0], scales[3]) > 2 * max(scales[1:3])


def test_shared_scales_do_not_depend_on_which_trial_came_first():
    (X, y), cache = make_table(200), {}

    def get_cached(key, build):
        return cache[key] if key in cache else cache.setdefault(key, build())

    fit_first_trial(SMOOTHER, X, np.exp(y), get_cached=get_cached)
    after, alone = fit_first_trial(SVR, X, y, get_cached=get_cached), fit_first_trial(SVR, X, y)
    np.testing.assert_array_equal(after.predictor.scales, alone.predictor.scales)


def test_support_vector_rows_are_capped_by_the_time_allowed(monkeypatch):
    monkeypatch.setattr("cookoff.families.kernels.perf_counter", lambda: 0.0)
    assert 500 < fit_first_trial(SVR, *make_table(4000), 4000, seconds=0.02).details["rows"] < 1000


@pytest.mark.parametrize("family", [SMOOTHER, SVR, LinearFamily()])
def test_version_1_predictor_without_limits_does_not_clip(family):
    X, y = make_table(200)
    predictor = fit_first_trial(family, X, y).predictor
    document, arrays = serialize_component(predictor)
    del arrays["1/limits"]
    member = {"models": [{"encoder": 0, "kind": document["type"], "arrays": 1}], "warp": {}}
    old = restore_predictor(migrate_member(member, arrays)["models"][0]["predictor"], arrays)
    np.testing.assert_array_equal(old.predict(X), predictor.predict(X))
    assert (old.predict(X + 9) != predictor.predict(X + 9)).any()


@pytest.mark.filterwarnings("error")
def test_support_vector_solver_reaches_its_iteration_limit_without_a_warning():
    assert _get_solver_class()(max_iter=1).fit(*make_table(50)).n_iter_ == 1
