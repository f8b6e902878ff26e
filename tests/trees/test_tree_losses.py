import lightgbm
import numpy as np
import polars as pl
import pytest
from sklearn.metrics import mean_absolute_percentage_error, mean_tweedie_deviance

from cookoff import BoostedTreesRegressor

RNG = np.random.default_rng(0)
X = RNG.integers(12, size=(3000, 4)).astype(float)
MEAN = np.exp(0.3 * X[:, 0] - np.sin(X[:, 1]) - 1)
COUNTS, SIZES = RNG.poisson(MEAN).astype(float), RNG.gamma(3, MEAN / 3)
WEIGHTS = RNG.uniform(0.2, 2, 3000)
DEVIANCES = [("poisson", 1, COUNTS), ("tweedie", 1.3, 50 * COUNTS), ("gamma", 2, SIZES)]


def test_tweedie_loss_matches_lightgbm_on_exact_bins():
    params = {"n_estimators": 15, "max_depth": 3}
    model = BoostedTreesRegressor(loss="tweedie", min_samples_leaf=1, **params)
    reference = lightgbm.LGBMRegressor(
        objective="tweedie", min_child_samples=1, n_jobs=1, verbose=-1, **params
    )
    expected = reference.fit(X, COUNTS, WEIGHTS).booster_.predict(X)
    np.testing.assert_allclose(model.fit(X, COUNTS, WEIGHTS).predict(X), expected, rtol=1e-3)


@pytest.mark.parametrize(("loss", "power", "y"), DEVIANCES)
def test_a_deviance_finds_the_mean_and_reports_its_validation_loss(loss, power, y):
    model = BoostedTreesRegressor(500, max_depth=2, loss=loss, power=1.3, subsample=0.8)
    model.set_params(random_state=0).fit(
        X[:2000], y[:2000], X_val=X[2000:], y_val=y[2000:], sample_weight_val=WEIGHTS[2000:]
    )
    predicted = model.predict(X[2000:])
    assert np.std(np.log(predicted / MEAN[2000:])) < 0.2
    assert predicted.sum() == pytest.approx(y[2000:].sum(), rel=0.06)
    expected = mean_tweedie_deviance(y[2000:], predicted, sample_weight=WEIGHTS[2000:], power=power)
    assert model.validation_losses_.min() == pytest.approx(expected, rel=1e-7)
    assert (list(model.staged_predict(X[2000:]))[-1] == predicted).all()


def test_mape_loss_gives_a_lower_mape_than_the_absolute_error():
    def fit_and_score(loss):
        model = BoostedTreesRegressor(300, max_depth=2, loss=loss, random_state=0)
        model.fit(X[:2000], SIZES[:2000], X_val=X[2000:], y_val=SIZES[2000:])
        return model, mean_absolute_percentage_error(SIZES[2000:], model.predict(X[2000:]))

    model, error = fit_and_score("mape")
    assert error < 0.85 * fit_and_score("absolute_error")[1]
    assert model.validation_losses_.min() == pytest.approx(error)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_tweedie_predictions_follow_the_scale_of_the_target(scale):
    model = BoostedTreesRegressor(10, loss="tweedie", random_state=0)
    expected = model.fit(X, COUNTS).predict(X)
    np.testing.assert_allclose(model.fit(X, COUNTS * scale).predict(X) / scale, expected, rtol=1e-3)


def test_a_warm_start_continues_under_the_log_link_and_cannot_change_it():
    model = BoostedTreesRegressor(10, loss="poisson", warm_start=True, random_state=0)
    model.fit(X[:1500], COUNTS[:1500]).set_params(n_estimators=60).fit(X[1500:], COUNTS[1500:])
    assert model.predict(X).sum() == pytest.approx(COUNTS.sum(), rel=0.05)
    with pytest.raises(ValueError, match="predict logarithms"):
        model.set_params(loss="huber").fit(X, COUNTS)


@pytest.mark.parametrize(("loss", "value"), [("poisson", -1), ("gamma", 0), ("mape", 0)])
def test_a_target_outside_the_domain_is_rejected_unless_its_weight_is_zero(loss, value):
    is_invalid = np.arange(3000) == 7
    y, model = np.where(is_invalid, value, SIZES), BoostedTreesRegressor(2, loss=loss)
    with pytest.raises(ValueError, match=f"is {value} in row 7"):
        model.fit(X, y)
    assert np.isfinite(model.fit(X, y, ~is_invalid).predict(X)).all()


def test_validation_rows_stop_a_model_that_trains_on_all_the_others():
    table = pl.DataFrame({"size": X[:, 0], "shop": [f"s{code}" for code in X[:, 1]]})
    model = BoostedTreesRegressor(2000, 0.5, n_iter_no_change=5, random_state=0)
    model.fit(table[:2000], SIZES[:2000], X_val=table[2000:], y_val=SIZES[2000:])
    stopped, losses = model.predict(table[2000:]), model.validation_losses_
    assert model.n_estimators_ == losses.argmin() == len(losses) - 6
    assert losses.min() == pytest.approx(np.mean((stopped - SIZES[2000:]) ** 2))
    model.set_params(n_estimators=model.n_estimators_).fit(table[:2000], SIZES[:2000])
    assert (model.predict(table[2000:]) == stopped).all()
    with pytest.raises(ValueError, match="both X_val and y_val"):
        model.fit(table, SIZES, X_val=table)


def test_stages_for_the_search_invert_the_log_link():
    model = BoostedTreesRegressor(5, loss="poisson", random_state=0).fit(X, COUNTS)
    expected = list(model.staged_predict(X))
    counts, blocks = zip(*model._iter_stage_blocks(X, block_size=2, n_stages=9), strict=True)
    assert counts == (range(1, 3), range(3, 5), range(5, 6))
    np.testing.assert_allclose(np.vstack(blocks), expected)
    np.testing.assert_allclose(model._predict_stage(X, 3), expected[2])
