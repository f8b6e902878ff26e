from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor

from cookoff import (
    BoostedTreesRegressor,
    ChefDecisionTreeRegressor,
    ChefRandomForestRegressor,
    ChefRandomForestRegressorCV,
)

LOSSES = ["squared_error", "absolute_error", "huber", "quantile", "mape", "poisson", "gamma"]
MODELS = [
    *(BoostedTreesRegressor(6, 0.7, None, 1, loss=loss, quantile=0.8) for loss in LOSSES),
    BoostedTreesRegressor(6, 0.7, 5, 2, l2_regularization=3, max_features=0.5, subsample=0.7),
    ChefDecisionTreeRegressor(),
    ChefRandomForestRegressor(3, min_samples_leaf=2, adaptive="gain_by_importance"),
]


def predict_sweep(model, rows, column, values):
    """Return each row's predictions as one of its columns takes the values in turn."""
    grid = rows.repeat(len(values), axis=0)
    grid[:, column] = np.tile(values, len(rows))
    return model.predict(grid).reshape(len(rows), -1)


@given(
    st.sampled_from(MODELS),
    st.sampled_from(["best", "random"]),
    st.lists(st.sampled_from([-1, 0, 1]), min_size=3, max_size=3),
    st.integers(2, 300),
    st.sampled_from([0, 0.3]),
    st.integers(0, 2**31),
)
def test_noise_with_missing_values_gives_a_monotone_model(
    model, splitter, directions, n_rows, missing, seed
):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 3)).round(1)
    y = np.exp(np.sin(3 * X).sum(axis=1) + rng.normal(size=n_rows))
    X[rng.random(X.shape) < missing] = np.nan
    model = clone(model).set_params(splitter=splitter, monotonic_cst=directions, random_state=0)
    model.fit(X, y, rng.uniform(0.1, 3, n_rows))
    values = [-np.inf, -1e300, *np.linspace(-4, 4, 81), 1e300, np.inf]
    for column, direction in enumerate(directions):
        assert (direction * np.diff(predict_sweep(model, X[:20], column, values)) >= 0).all()


@pytest.mark.parametrize(
    ("chef", "reference"),
    [
        (BoostedTreesRegressor(max_depth=5), HistGradientBoostingRegressor(max_depth=5)),
        (ChefRandomForestRegressor(20, max_features=1.0), RandomForestRegressor(20)),
        (ChefRandomForestRegressorCV(20, n_steps=3), RandomForestRegressor(20)),
    ],
)
def test_accuracy_matches_scikit_learn(chef, reference):
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(2000, 4))
    truth = 3 * X[:, 0] * X[:, 2] - X[:, 1] ** 2 + np.sin(6 * X[:, 3])
    y, errors = truth + rng.normal(0, 0.5, 2000), []
    for model in (chef, reference):
        model.set_params(monotonic_cst=[1, -1, 0, 0], random_state=0).fit(X[:1000], y[:1000])
        errors.append(np.std(model.predict(X[1000:]) - truth[1000:]))
        assert (np.diff(predict_sweep(model, X[:20], 0, np.linspace(0, 1, 50))) >= 0).all()
    assert errors[0] < 1.05 * errors[1]


def test_a_frame_is_monotone_in_a_date_and_in_an_ordered_category():
    rng, sizes = np.random.default_rng(0), pl.Enum(["xs", "s", "m", "l", "xl"])
    days = [date(2020, 1, 1) + timedelta(days) for days in range(500)]
    size = pl.Series(rng.choice(["xs", "s", "l", "xl"], 500), dtype=sizes)
    table = pl.DataFrame({"day": days, "size": size, "shop": rng.choice([*"abc"], 500)})
    y = np.arange(500) / 99 + np.arange(500) % 7 + np.cos(size.to_physical().to_numpy())
    model = BoostedTreesRegressor(20, monotonic_cst={"day": 1, "size": -1}).fit(table, y)
    by_day = model.predict(table[[0] * 500].with_columns(day=pl.Series(days)))
    by_size = model.predict(table[[0] * 5].with_columns(size=sizes.categories))
    assert np.diff(by_day).min() >= 0 < np.ptp(by_day)
    assert np.diff(by_size).max() <= 0 < np.ptp(by_size)
    with pytest.raises(ValueError, match="'shop', which is read as category"):
        model.set_params(monotonic_cst={"shop": 1}).fit(table, y)


@pytest.mark.parametrize(
    ("constraint", "message"),
    [([1], "each of the 2 columns"), ([1, 2], "direction 2"), ({"age": 1}, "not a column")],
)
def test_a_malformed_constraint_is_rejected(constraint, message):
    with pytest.raises(ValueError, match=message):
        ChefDecisionTreeRegressor(monotonic_cst=constraint).fit(np.eye(2), [0, 1])


def test_a_warm_start_cannot_add_a_constraint_that_its_trees_break():
    model = ChefRandomForestRegressor(2, warm_start=True).fit(np.eye(2), [0, 1])
    with pytest.raises(ValueError, match="must not change"):
        model.set_params(n_estimators=3, monotonic_cst=[1, 0]).fit(np.eye(2), [0, 1])
