import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cookoff
from cookoff import AutoRegressor
from cookoff.automl import Dataset, FitConfig
from cookoff.automl.budget import Budget
from cookoff.automl.data.preparation import prepare_table
from cookoff.automl.ensemble.baseline import fit_linear_baseline
from cookoff.automl.ensemble.postprocessing import (
    POSTPROCESSORS,
    FitContext,
    Rescaling,
    Stacking,
    build_ensemble,
    postprocess_ensemble,
)
from cookoff.automl.ensemble.selection import EnsembleFit
from cookoff.automl.search.retraining import retrain_members
from cookoff.automl.search.runner import create_workers
from cookoff.model.ensemble import Ensemble, Member, MemberSpec, Stacker
from cookoff.serialization.component import restore_component


def make_context(y, metric="rmse", **arguments):
    X, config = np.random.default_rng(0).random((len(y), 2)), FitConfig(metric=metric, max_trials=1)
    data = prepare_table(Dataset.from_arguments(X, y, **arguments), config).data
    return FitContext(data, config, None, Budget(), can_refit=False)


def make_uniform_fit(data, predictions):
    """Give equal weights to one family per row of `predictions`, which cover all training rows."""
    member_predictions = np.array(predictions)[:, data.validation_rows, None]
    members = [
        Member((), None, MemberSpec(f"f{k}", {}, 1, {}, 1.0)) for k in range(len(predictions))
    ]
    return EnsembleFit(
        Ensemble(members, [1 / len(members)] * len(members)),
        member_predictions.mean(axis=0),
        data.validation_rows,
        member_predictions=member_predictions,
    )


def compute_rms(values):
    return np.sqrt(np.mean(values**2))


def make_complementary_predictions(y, rng):
    """Return two members, each exact on one side of 0 and noisy on the other."""
    return y + rng.normal(size=(2, len(y))) * 0.6 * np.array([y > 0, y <= 0])


@pytest.mark.parametrize("postprocessor", POSTPROCESSORS, ids=lambda step: type(step).__name__)
def test_postprocessor_contract(postprocessor):
    """It takes a selected ensemble or the baseline, keeps the shapes, and changes no input."""
    y, time = np.random.default_rng(0).lognormal(size=300), np.arange(300)
    metric = "poisson" if isinstance(postprocessor, Rescaling) else "rmse"
    is_stacking = isinstance(postprocessor, Stacking)
    data, config, _, budget, _ = make_context(y, metric, time=None if is_stacking else time)
    with create_workers(data, config) as workers:
        members = [(MemberSpec("linear", {}, 2, {}, 1.0), 1.0)]
        selected = build_ensemble(retrain_members(members, data, config, workers, budget), data)
        for fit in (fit_linear_baseline(data), selected):
            out_of_fold, before = fit.predictions.copy(), fit.ensemble.predict_raw(data.X)
            result = postprocessor.apply(fit, FitContext(data, config, workers, budget, True))
            after = result.ensemble.predict_raw(data.X)
            assert result.predictions.shape == (len(result.rows), 1)
            assert after.shape == (300, 1) and np.isfinite(after).all()
            np.testing.assert_array_equal(fit.predictions, out_of_fold)
            np.testing.assert_array_equal(fit.ensemble.predict_raw(data.X), before)
    assert (after != before).any()
    assert postprocessor.estimate_seconds(FitConfig(time_budget=10)) < 1


def test_stacker_weights_each_family_where_it_is_accurate():
    rng = np.random.default_rng(0)
    context = make_context(rng.normal(size=4000))
    predictions = make_complementary_predictions(context.data.y_standardized, rng)
    fit = make_uniform_fit(context.data, predictions)
    stacked = postprocess_ensemble(fit, context)
    y_new = rng.normal(size=4000)
    predictions = make_complementary_predictions(y_new, rng)
    corrections = stacked.ensemble.stacker.predict(predictions)[:, 0]
    residuals = predictions.mean(axis=0) - y_new
    assert compute_rms(residuals + corrections) < 0.8 * compute_rms(residuals)
    leave_one_out_rms = compute_rms(stacked.predictions - fit.predictions)
    assert leave_one_out_rms == pytest.approx(compute_rms(corrections), rel=0.1)


@settings(max_examples=25)
@given(st.integers(0, 1000), st.sampled_from([2, 10, 50]), st.sampled_from([200, 1000]))
def test_leave_one_out_means_do_not_leak_the_target(seed, n_groups, n_rows):
    context = make_context(np.random.default_rng(seed).normal(size=n_rows))
    y, y_valid = context.data.y_standardized, context.data.y_valid_standardized[:, None]
    groups, size = np.arange(n_rows) % n_groups, n_rows // n_groups - 1
    sums = np.bincount(groups, y)[groups] - y
    fit = make_uniform_fit(context.data, [sums / (size + 5), sums / (size + 30), -y / n_rows])
    stacked_rms = compute_rms(postprocess_ensemble(fit, context).predictions - y_valid)
    assert stacked_rms > 0.98 * min(1, compute_rms(fit.predictions - y_valid))


@pytest.mark.parametrize(
    "arguments",
    [
        {"metric": "mae"},
        {"metric": "poisson"},
        {"groups": np.arange(1000) // 10},
        {"monotone": {0: 1}},
    ],
    ids=["mae", "poisson", "groups", "monotone"],
)
def test_other_losses_dependent_rows_and_constraints_are_not_stacked(arguments, monkeypatch):
    monkeypatch.setattr(Rescaling, "apply", lambda self, fit, context: fit)
    rng = np.random.default_rng(0)
    context = make_context(rng.lognormal(size=1000), **arguments)
    predictions = make_complementary_predictions(context.data.y_standardized, rng)
    fit = make_uniform_fit(context.data, predictions)
    assert postprocess_ensemble(fit, context) is fit


def test_stacker_of_a_long_table_uses_the_calibration_rows(monkeypatch):
    monkeypatch.setattr("cookoff.automl.ensemble.postprocessing._MAX_STACKING_ROWS", 1000)
    monkeypatch.setattr("cookoff.automl.ensemble.calibration._MAX_ROWS", 500)
    rng = np.random.default_rng(0)
    context = make_context(rng.normal(size=2000))
    predictions = make_complementary_predictions(context.data.y_standardized, rng)
    fit = make_uniform_fit(context.data, predictions)
    corrections = postprocess_ensemble(fit, context).predictions - fit.predictions
    np.testing.assert_array_equal(np.flatnonzero(corrections), np.arange(0, 2000, 4))


def test_intervals_of_an_exact_fit_keep_their_coverage():
    X = np.random.default_rng(0).uniform(1, 100, (2200, 3)).round(2)
    y = X.sum(axis=1)
    model = AutoRegressor(max_trials=2, families="linear,forest", random_state=0)
    lower, upper = model.fit(X[:200], y[:200]).predict_interval(X[200:]).T
    assert np.mean((lower <= y[200:]) & (y[200:] <= upper)) > 0.85


@pytest.fixture(scope="module")
def stacked_model(houses):
    model = AutoRegressor(max_trials=4, families="boosting,linear", cv=3, random_state=0)
    return model.fit(*houses).model_


def test_stacked_model_predicts_the_same_from_a_file_and_in_any_batch(
    stacked_model, new_houses, tmp_path
):
    X, model = new_houses[0], stacked_model
    assert model.ensemble.stacker is not None
    model.save(tmp_path / "model")
    predictions = cookoff.load(tmp_path / "model").predict(X)
    np.testing.assert_array_equal(predictions, model.predict(X))
    np.testing.assert_allclose([model.predict(X[k])[0] for k in range(9)], predictions[:9])
    np.testing.assert_array_equal(model.drop_known_groups().predict(X), predictions)


def test_correction_is_bounded_outside_the_validation_range(stacked_model):
    stacker = stacked_model.ensemble.stacker
    extreme_predictions = (
        np.random.default_rng(0).normal(size=(stacker.mixing.shape[1], 100)) * 1e12
    )
    assert np.abs(stacker.predict(extreme_predictions)).max() < 1


def test_damaged_stacker_is_rejected(stacked_model):
    ensemble = stacked_model.ensemble
    state, context = ensemble.stacker.get_state(), {"feature_count": len(ensemble.members)}
    restore_component(Stacker, state, **context)
    for name, array in state.items():
        for damaged in (array * np.nan, array[..., 1:], array.astype(np.float32)):
            with pytest.raises(ValueError, match="stacker component is damaged"):
                restore_component(Stacker, state | {name: damaged}, **context)


def test_retrained_weights_are_normalized():
    data, config, _, budget, _ = make_context(np.random.default_rng(0).normal(size=100))
    members = [(MemberSpec("linear", {}, 2, {}, 1.0), 0.2)]
    with create_workers(data, config) as workers:
        result = retrain_members(members, data, config, workers, budget)
    assert (list(result.weights.values()), result.warnings) == ([1.0], [])
