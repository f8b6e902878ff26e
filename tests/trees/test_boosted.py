import lightgbm
import numpy as np
import polars as pl
import pytest
from sklearn.datasets import make_friedman1

from cookoff import BoostedTreesRegressor

X, Y = make_friedman1(3000, 6, noise=1, random_state=0)


@pytest.mark.parametrize("l2", [0, 30])
def test_matches_lightgbm_on_exact_bins(l2):
    rows, params = np.floor(X * 20), {"n_estimators": 15, "max_depth": 4}
    model = BoostedTreesRegressor(l2_regularization=l2, **params).fit(rows, Y)
    reference = lightgbm.LGBMRegressor(reg_lambda=l2, n_jobs=1, verbose=-1, **params).fit(rows, Y)
    np.testing.assert_allclose(model.predict(rows), reference.booster_.predict(rows), atol=1e-4)


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error", "huber", "quantile"])
def test_integer_weights_equal_repeated_rows(loss):
    rows, weights = np.floor(X[:400] * 20), np.arange(400) % 4
    model = BoostedTreesRegressor(
        8, max_depth=3, min_samples_leaf=1, loss=loss, quantile=0.3, random_state=0
    )
    weighted = model.fit(rows, Y[:400], weights).predict(rows)
    repeated = model.fit(rows.repeat(weights, axis=0), Y[:400].repeat(weights)).predict(rows)
    np.testing.assert_allclose(weighted, repeated)


@pytest.mark.parametrize("level", [0.1, 0.5, 0.9])
def test_the_quantile_loss_covers_its_level(level):
    model = BoostedTreesRegressor(150, max_depth=3, loss="quantile", quantile=level, random_state=0)
    is_covered = model.fit(X[:2000], Y[:2000]).predict(X) >= Y
    assert is_covered[:2000].mean() == pytest.approx(level, abs=0.01)
    assert is_covered[2000:].mean() == pytest.approx(level, abs=0.1)


@pytest.mark.parametrize("loss", ["absolute_error", "huber"])
def test_robust_losses_tolerate_outliers(loss):
    contaminated = np.where(np.arange(2000) % 30 == 0, 1e4, Y[:2000])
    model = BoostedTreesRegressor(loss=loss, random_state=0).fit(X[:2000], contaminated)
    assert model.score(X[2000:], Y[2000:]) > 0.8


def test_staged_predictions_equal_those_of_fewer_trees():
    model = BoostedTreesRegressor(12, subsample=0.7, random_state=0).fit(X, Y)
    stages = list(model.staged_predict(X))
    assert (stages[-1] == model.predict(X)).all()
    assert (stages[4] == model.set_params(n_estimators=5).fit(X, Y).predict(X)).all()


def test_early_stopping_truncates_at_the_best_iteration():
    model = BoostedTreesRegressor(
        5000, 0.5, early_stopping=True, n_iter_no_change=7, random_state=0
    )
    losses = model.fit(X, Y).validation_losses_
    assert model.n_estimators_ == losses.argmin() == len(losses) - 8
    assert losses[0] == pytest.approx(Y.var(), rel=0.2)


def test_validation_targets_do_not_leak_into_the_target_encoding():
    rng = np.random.default_rng(0)
    table = pl.DataFrame({"shop": [f"s{code}" for code in rng.integers(4000, size=12_000)]})
    model = BoostedTreesRegressor(early_stopping=True, random_state=0)
    losses = model.fit(table, rng.normal(size=12_000)).validation_losses_
    assert np.sqrt(losses.min() / losses[0]) > 0.98


def test_divergence_raises():
    with pytest.raises(ValueError, match="Lower learning_rate"):
        BoostedTreesRegressor(2000, learning_rate=50).fit(X, Y)
