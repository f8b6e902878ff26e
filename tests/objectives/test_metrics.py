import pickle
from functools import partial

import numpy as np
import polars as pl
import pytest
from sklearn import metrics as reference
from sklearn.linear_model import QuantileRegressor, TweedieRegressor

import cookoff
from cookoff.automl.ensemble.postprocessing import estimate_rescaling_factor
from cookoff.objectives.registry import get_report_metric, parse_metric

pytestmark = pytest.mark.filterwarnings("ignore::cookoff.DataWarning")

RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(-1, 1, (3000, 3))
MEAN = np.exp(1.5 * X[:, 0] - X[:, 1])
COUNTS, SIZES = RANDOM.poisson(MEAN).astype(float), RANDOM.gamma(3, MEAN / 3)
WEIGHTS = RANDOM.uniform(0.2, 2, 3000)
TRAIN, TEST = slice(800), slice(800, None)
FAMILIES = ["boosting", "network", "linear", "forest"]


def fit_model(metric, y, families, weights=None, **arguments):
    model = cookoff.AutoRegressor(
        max_trials=len(families), metric=metric, families=families, cv=2, n_jobs=1, random_state=0
    )
    return model.set_params(**arguments).fit(X[TRAIN], y[TRAIN], weights)


@pytest.mark.parametrize(
    ("metric", "name", "function", "options"),
    [
        ("poisson", "poisson", reference.mean_poisson_deviance, {}),
        ("gamma", "gamma", reference.mean_gamma_deviance, {}),
        (("tweedie", 1.5), "tweedie", reference.mean_tweedie_deviance, {"power": 1.5}),
        ("tweedie:1.30", "tweedie:1.3", reference.mean_tweedie_deviance, {"power": 1.3}),
        ("mape", "mape", reference.mean_absolute_percentage_error, {}),
        (["quantile", 0.9], "quantile:0.9", reference.mean_pinball_loss, {"alpha": 0.9}),
    ],
)
def test_metric_equals_scikit_learns_and_is_parsed_from_its_name(metric, name, function, options):
    y = SIZES if parse_metric(metric).find_invalid_targets(COUNTS).any() else COUNTS
    assert parse_metric(metric).name == name
    expected = function(y, MEAN, sample_weight=WEIGHTS, **options)
    assert get_report_metric(name)(y, MEAN, WEIGHTS) == pytest.approx(expected)


@pytest.mark.parametrize(
    "metric", ["quantile", "quantile:90", ("quantile", "high"), ("tweedie", 3), ("mae", 1), None]
)
def test_a_malformed_metric_is_rejected(metric):
    with pytest.raises(ValueError, match=r"metric.* must be"):
        fit_model(metric, SIZES, ["linear"])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("metric", "y"), [("poisson", COUNTS), ("gamma", SIZES)])
def test_with_a_deviance_predictions_are_positive_and_add_up(metric, y, family):
    model = fit_model(metric, y, [family], WEIGHTS[TRAIN])
    assert WEIGHTS[TRAIN] @ model.predict(X[TRAIN]) == pytest.approx(WEIGHTS[TRAIN] @ y[TRAIN])
    predictions = model.predict(np.vstack([X, 1e6 * X[:50], 1e300 * X[:50]]))
    assert (predictions > 0).all() and np.isfinite(predictions).all()
    assert np.std(np.log(predictions[:3000] / MEAN)) < (0.8 if family == "forest" else 0.3)


@pytest.mark.parametrize(("power", "y"), [(1, COUNTS), (1.5, COUNTS), (2, SIZES)])
def test_the_linear_family_is_a_glm(power, y):
    glm = TweedieRegressor(power=power, alpha=0).fit(X[TRAIN], y[TRAIN], WEIGHTS[TRAIN])
    model = fit_model(("tweedie", power), y, ["linear"], WEIGHTS[TRAIN])
    np.testing.assert_allclose(model.predict(X), glm.predict(X), rtol=0.04)


def test_a_glm_follows_a_target_over_many_powers_of_ten():
    predicted = fit_model("gamma", SIZES * MEAN**4, ["linear"]).predict(X)
    assert np.std(np.log(predicted / MEAN**5)) < 0.06


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("level", [0.1, 0.9])
def test_quantile_is_calibrated_on_new_rows(level, family):
    predicted = fit_model(("quantile", level), SIZES, [family]).predict(X[TEST])
    assert np.mean(SIZES[TEST] <= predicted) == pytest.approx(level, abs=0.05)
    loss = partial(parse_metric(("quantile", level)), SIZES[TEST])
    if family == "linear":
        reference_model = QuantileRegressor(quantile=level, alpha=0).fit(X[TRAIN], SIZES[TRAIN])
        assert loss(predicted) < 1.03 * loss(reference_model.predict(X[TEST]).clip(0))
    elif family != "forest":  # which learns the mean, and is only shifted
        assert loss(predicted) < 1.3 * loss(np.quantile(SIZES / MEAN, level) * MEAN[TEST])


@pytest.mark.parametrize("family", FAMILIES)
def test_mape_is_near_its_minimum(family):
    best = np.quantile(SIZES / MEAN, 0.5, weights=MEAN / SIZES, method="inverted_cdf") * MEAN
    metrics = fit_model("mape", SIZES, [family]).evaluate(X[TEST], SIZES[TEST])
    assert metrics["mape"] < 1.15 * parse_metric("mape")(SIZES[TEST], best[TEST])


def test_metric_survives_save_pickle_report_and_refit(tmp_path):
    model = fit_model(("tweedie", 1.3), COUNTS, ["boosting", "linear", "forest"])
    model.save(tmp_path / "model")
    loaded, predicted = cookoff.load(tmp_path / "model"), model.predict(X[TEST])
    assert (loaded.predict(X[TEST]) == predicted).all()
    assert (pickle.loads(pickle.dumps(model)).predict(X[TEST]) == predicted).all()
    expected = reference.mean_tweedie_deviance(COUNTS[TEST], predicted, power=1.3)
    assert loaded.evaluate(X[TEST], COUNTS[TEST])["tweedie:1.3"] == pytest.approx(expected)
    loaded.report(tmp_path / "page.html", X[TEST][:200], COUNTS[TEST][:200])
    assert "Tweedie deviance (1.3)" in (tmp_path / "page.html").read_text(encoding="utf-8")
    assert cookoff.refit(loaded, X, COUNTS).predict(X).sum() == pytest.approx(COUNTS.sum())
    with pytest.raises(ValueError, match="is -1 in position 2"):
        loaded.evaluate(X[:3], [1, 0, -1])


def test_a_sample_estimates_the_total_when_time_runs_out():
    rows = np.arange(300)
    predicted = 0.9 * MEAN
    gain = estimate_rescaling_factor(predicted[rows], MEAN, WEIGHTS, rows)
    assert gain == pytest.approx(1 / 0.9)


@pytest.mark.parametrize(("metric", "value"), [("tweedie", -2), ("gamma", 0), ("mape", 0)])
def test_a_target_outside_the_domain_is_rejected_by_row(metric, value):
    y = SIZES.copy()
    y[[3, 17, 40]] = np.nan, value, value
    with pytest.raises(ValueError, match=f"is {value} in row 17, and outside that range in 1 more"):
        fit_model(metric, y, ["linear"])


@pytest.mark.parametrize(
    ("function", "y"),
    [(reference.mean_poisson_deviance, COUNTS), (reference.mean_gamma_deviance, SIZES)],
)
def test_callable_that_is_undefined_at_0_gets_positive_predictions(function, y):
    model = fit_model(function, y, ["linear", "boosting"])
    assert model.leaderboard_["error"].is_null().all()
    assert function(y[TEST], model.predict(X[TEST])) < 1.3 * function(y[TEST], MEAN[TEST])
    assert model.predict([[-50, 50, 0]]) > 0


def test_callable_is_not_mistaken_for_the_builtin_metric_of_its_name():
    def mape(actual, predicted):
        return np.mean(np.abs(actual - predicted) / (1 + actual))

    assert "mape" not in fit_model(mape, COUNTS, ["linear"]).evaluate(X[TEST], COUNTS[TEST])


@pytest.mark.parametrize("metric", ["poisson", ("quantile", 0.9)])
def test_series_are_forecast_for_the_metric(metric):
    random, weeks = np.random.default_rng(0), np.tile(np.arange(70), 12)
    table = pl.DataFrame({"week": weeks, "shop": np.arange(12).repeat(70)})
    y = random.gamma(2, np.geomspace(0.1, 60, 12).repeat(70))
    model = cookoff.AutoRegressor(max_trials=3, metric=metric, families=FAMILIES[:1], n_jobs=1)
    model.set_params(random_state=0)
    model.fit(table.filter(weeks < 60), y[weeks < 60], time="week", series="shop", horizon=10)
    predicted, actual = model.predict(table.filter(weeks >= 60)), y[weeks >= 60]
    if metric == "poisson":
        assert predicted.min() > 0 and predicted.sum() == pytest.approx(actual.sum(), rel=0.2)
    else:
        assert np.mean(actual <= predicted) == pytest.approx(0.9, abs=0.08)
