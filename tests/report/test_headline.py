import numpy as np
import pytest
from sklearn.metrics import d2_tweedie_score

from cookoff import AutoRegressor
from cookoff.report.evaluation import predict_test_rows
from cookoff.report.model_report import summarize_model
from cookoff.report.summary import to_json
from cookoff.report.terminal import render_text


def fit_and_summarize(metric, make_target):
    random = np.random.default_rng(0)
    X, weights = random.normal(size=(6000, 2)), random.uniform(0.5, 2, 6000)
    y = make_target(random, np.exp(X[:, 0] / 2 - 2))
    model = AutoRegressor(max_trials=1, families="linear", metric=metric, random_state=0)
    model.fit(X[:3000], y[:3000], weights[:3000])
    test = X[3000:], y[3000:], weights[3000:]
    return model, test, summarize_model(model.model_, predict_test_rows(model.model_, *test))


@pytest.mark.parametrize(("metric", "power"), [("poisson", 1), ("tweedie", 1.5)])
def test_a_deviance_headline_has_the_deviance_explained_and_the_totals(metric, power):
    model, (X, y, weights), summary = fit_and_summarize(metric, lambda r, rate: r.poisson(rate))
    calibration, predictions = to_json(summary.test.calibration), model.predict(X)
    expected = d2_tweedie_score(y, predictions, sample_weight=weights, power=power)
    assert calibration["deviance_explained"] == pytest.approx(expected)
    assert calibration["actual"] == pytest.approx(np.average(y, weights=weights))
    assert calibration["predicted"] == pytest.approx(np.average(predictions, weights=weights))
    deciles = calibration["deciles"]
    assert [row["decile"] for row in deciles] == [*range(1, 11)]
    assert np.mean([row["actual"] for row in deciles]) == pytest.approx(calibration["actual"], 0.01)
    assert deciles[-1]["actual"] > 2 * deciles[0]["actual"]

    text, page = render_text(summary), model.report(None, X, y, weights).html
    assert text.startswith(f"The model explains {expected:.1%} of the")
    assert "in total" in text.splitlines()[1]
    assert "off by" not in text
    assert "By decile" in text
    assert text.splitlines()[0] in page
    assert "Decile of the prediction" in page
    assert "Typical error (MAE)" not in page


def test_a_quantile_headline_has_the_fraction_at_or_below_it():
    model, (X, y, weights), summary = fit_and_summarize(("quantile", 0.9), lambda r, m: r.normal(m))
    expected = np.average(y <= model.predict(X), weights=weights)
    assert render_text(summary).startswith(f"{expected:.1%} of the values lie at or below")


def test_mape_headline_has_the_mean_percentage():
    summary = fit_and_summarize("mape", lambda r, mean: mean * r.lognormal(0, 0.3, 6000))[2]
    assert render_text(summary).startswith(
        f"Predictions are off by {summary.test.scores['mape']:.0%}"
    )
