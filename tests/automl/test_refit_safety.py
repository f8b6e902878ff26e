"""A refit keeps the fit's formats and history, detects a degradation, and has no deadline."""

import copy
import warnings
from dataclasses import replace
from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest

import cookoff
from cookoff import AutoRegressor
from cookoff.automl import describe_degradation


def fit_linear(X, y, metric="rmse", **roles):
    model = AutoRegressor(max_trials=1, families="linear", metric=metric, random_state=0)
    return model.fit(X, y, **roles)


def make_rows(row_count, noise, seed=0):
    random = np.random.default_rng(seed)
    X = random.uniform(1, 2, (row_count, 2))
    return X, 20 * X[:, 0] + 5 * X[:, 1] + noise * random.normal(size=row_count)


def compute_negative_loss(y_true, y_pred):
    return np.abs(y_true - y_pred).mean() - 100


@pytest.mark.parametrize(
    "metric", ["rmse", "mape", "poisson", ("quantile", 0.9), compute_negative_loss]
)
def test_misaligned_targets_warn_and_a_larger_scale_does_not(metric):
    X, y = make_rows(150, 1)
    model = fit_linear(X, y, metric)
    with pytest.warns(cookoff.DataWarning, match="much worse"):
        cookoff.refit(model, X, np.sort(y))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*much worse")
        cookoff.refit(model, X, 100 * y)


def test_constant_target_warns():
    X, y = make_rows(100, 1)
    with pytest.warns(cookoff.DataWarning, match="is 0 in every new row"):
        cookoff.refit(fit_linear(X, y), X, 0 * y)


def test_noise_outliers_and_nearly_exact_fits_are_no_degradation():
    model = fit_linear(*make_rows(50, 1)).model_

    def make_model(row_count, noise, seed, std=5.0, outlier=0.0):
        random = np.random.default_rng(seed)
        predicted = random.normal(0, std, row_count)
        actual = predicted + random.normal(0, noise, row_count)
        actual[0] += outlier
        sample = {"actual": actual, "predicted": predicted, "weight": np.ones(row_count)}
        return replace(model, history=replace(model.history, validation_sample=sample))

    for seed in range(20):
        assert not describe_degradation(make_model(10, 2, seed), make_model(10, 2, seed + 20))
    old = make_model(300, 1, 0)
    assert not describe_degradation(old, make_model(300, 1, 1, outlier=200))
    assert not describe_degradation(old, make_model(300, 1, 1, std=1))
    assert not describe_degradation(make_model(300, 0, 0), make_model(300, 1e-3, 1))
    assert describe_degradation(make_model(300, 0, 0), old)
    for noise, is_degraded_in_time in ((2, False), (10, True)):
        new = make_model(300, noise, 1)
        assert describe_degradation(old, new)
        temporal = replace(new, history=replace(new.history, roles={"time": "day"}))
        assert bool(describe_degradation(old, temporal)) == is_degraded_in_time


def test_forecaster_rejects_rows_that_lack_its_history():
    X = pl.DataFrame({"week": np.repeat(np.arange(50), 3), "shop": ["a", "b", "c"] * 50})
    y = np.random.default_rng(0).normal([10, 30, 50] * 50)
    is_fitted = ((X["week"] < 40) & (X["shop"] != "a")).to_numpy()
    model = fit_linear(X.filter(is_fitted), y[is_fitted], time="week", series="shop")
    for mask in (X["week"] >= 40, X["shop"] != "c", X["week"] < 30, X["week"] != 20):
        with pytest.raises(ValueError, match="allow_history_loss"):
            cookoff.refit(model, X.filter(mask), y[mask.to_numpy()])
    assert len(cookoff.refit(model, X, y).model_.temporal_transformer.history.keys) == 3


@pytest.mark.parametrize(
    "template",
    [
        "{month:02}/{day:02}/2023",
        "{day:02}/{month:02}/2023",
        "sold {month}/{day}/2023 by agent",
        "sold {day}/{month}/2023 by agent",
    ],
)
def test_date_order_survives_ambiguous_rows(template):
    random = np.random.default_rng(0)
    months, days = random.integers(1, 13, 400), random.integers(1, 29, 400)
    cells = [template.format(month=m, day=d) for m, d in zip(months, days, strict=True)]
    X, y, is_ambiguous = pl.DataFrame({"sold": cells}), 10.0 * months, days <= 12
    model = fit_linear(X, y)
    for _ in range(2):
        model = cookoff.refit(model, X.filter(is_ambiguous), y[is_ambiguous])
        assert model.score(X, y) > 0.95


def test_date_order_of_the_time_column_changes_only_with_unambiguous_rows():
    months, days = np.divmod(np.random.default_rng(0).integers(12 * 28, size=300), 28)
    dates = pl.select(sold=pl.date(2023, pl.Series(months + 1), pl.Series(days + 1)))
    X, y = dates.select(pl.col("sold").dt.to_string("%m/%d/%Y")), 10.0 * months
    model, is_ambiguous = fit_linear(X, y, time="sold"), days < 12
    assert cookoff.refit(model, X.filter(is_ambiguous), y[is_ambiguous]).score(X, y) > 0.95
    day_first = dates.select(pl.col("sold").dt.to_string("%d/%m/%Y"))
    model = cookoff.refit(model, day_first, y)
    assert model.score(day_first.filter(is_ambiguous), y[is_ambiguous]) > 0.95


@pytest.mark.parametrize("template", ["{}", "{} kg", "about {} kg net"])
def test_decimal_comma_and_unit_survive_ambiguous_and_typed_rows(template):
    y = np.random.default_rng(0).integers(1000, 9000, 200) / 1000

    def make_table(digit_count):
        cells = [template.format(f"{value:.{digit_count}f}".replace(".", ",")) for value in y]
        return pl.DataFrame({"mass": cells})

    model = fit_linear(make_table(2), y)
    for X in (pl.DataFrame({"mass": y}), make_table(3)):
        model = cookoff.refit(model, X, y)
        assert model.score(make_table(3), y) > 0.99
        assert model.score(make_table(2), y) > 0.99


def test_default_refit_has_no_deadline():
    X, y = make_rows(200, 1)
    model = AutoRegressor(max_trials=2, families="forest,linear", cv=2, random_state=0).fit(X, y)
    history = model.model_.history
    config = copy.replace(history.config, time_budget=1e-3)
    short_budget_model = replace(model.model_, history=replace(history, config=config))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cookoff.automl.budget.Clock.get_time", lambda _: 5.0)
        refitted = cookoff.refit(short_budget_model, X, y)
        with pytest.raises(ValueError, match="budget"):
            cookoff.refit(short_budget_model, X, y, time_budget=1e-3)
    resources = {m.spec.family: m.spec.resource for m in short_budget_model.ensemble.members}
    assert {job["family"]: job["resource"] for job in refitted.history.jobs} == resources
    assert refitted.evaluate(X, y)["r2"] > 0.9


def write_duration(minutes):
    hours, minutes = divmod(round(minutes), 60)
    return f"{hours}h {minutes}min" if hours else f"{minutes}min"


def make_date_writer(date_format):
    return lambda days: (date(2022, 1, 1) + timedelta(int(days))).strftime(date_format)


@pytest.mark.parametrize(
    ("write_fitted", "fitted_max", "write_new", "new_max"),
    [
        (make_date_writer("sold %d/%m/%Y"), 360, make_date_writer("sold %m/%d/%Y"), 360),
        (make_date_writer("sold %Y-%m-%d"), 360, make_date_writer("sold %m/%d/%Y"), 360),
        (write_duration, 59, write_duration, 300),
        ("{:.0f}qm".format, 200, lambda area: f"{area:.1f}qm".replace(".", ","), 200),
        ("{:.1f}qm".format, 200, lambda area: f"{area:.1f}qm".replace(".", ","), 200),
        ("ca. {:.0f}qm".format, 900, lambda area: f"ca. {area:,.0f}qm".replace(",", "."), 5000),
    ],
)
def test_a_pattern_is_replaced_if_the_cells_contradict_it(
    write_fitted, fitted_max, write_new, new_max
):
    def make_table(write_cell, max_value, seed):
        values = np.random.default_rng(seed).uniform(5, max_value, 300)
        return pl.DataFrame({"cell": list(map(write_cell, values))}), values

    model = fit_linear(*make_table(write_fitted, fitted_max, 0))
    model = cookoff.refit(model, *make_table(write_new, new_max, 1))
    assert model.score(*make_table(write_new, new_max, 2)) > 0.999


@pytest.mark.parametrize("date_format", ["%m/%d/%Y", "%d/%m/%Y", "sold %m/%d/%Y"])
def test_date_order_survives_refits_in_which_the_column_is_empty(tmp_path, date_format):
    random = np.random.default_rng(0)
    days, x = random.integers(0, 365, 400), random.normal(size=400)
    X, y = pl.DataFrame({"sold": list(map(make_date_writer(date_format), days)), "x": x}), days + x
    model = fit_linear(X, y).model_
    for _ in range(2):
        cookoff.refit(model, X.with_columns(sold=None), y).save(tmp_path / "model")
        model = cookoff.load(tmp_path / "model")
    is_ambiguous = np.array([int(make_date_writer("%d")(day)) <= 12 for day in days])
    model = cookoff.refit(model, X.filter(is_ambiguous), y[is_ambiguous])
    assert model.evaluate(X, y)["r2"] > 0.99
