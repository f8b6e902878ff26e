import datetime
import itertools
import math
import pickle
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure

import cookoff
from cookoff.model import shapley
from cookoff.model.explanation import select_background, select_top_reasons
from cookoff.model.shapley import ShapleySampler


def compute_exact_values(f, row, background):
    d = len(row)
    values = np.zeros(d)
    for is_included in map(np.array, itertools.product([False, True], repeat=d)):
        mean_prediction, size = f(np.where(is_included, row, background)).mean(), is_included.sum()
        values[is_included] += mean_prediction / (d * math.comb(d - 1, max(size - 1, 0)))
        values[~is_included] -= mean_prediction / (d * math.comb(d - 1, min(size, d - 1)))
    return values


def estimate_values(f, X, background):
    sampler = ShapleySampler(f, np.arange(X.shape[1]), background)
    return sampler.base, sampler.compute_values(f, X, f(X))


def predict_interactions(X):
    three_way = X[:, 0] * np.tanh(X[:, 1]) * (X[:, 2] > 0)
    return three_way + np.maximum(X[:, 3], X[:, 4]) + np.sin(X[:, 5] + X[:, 0]) + 0.2 * X[:, 6]


@pytest.mark.parametrize("n_rows", [1, 32, 100])
def test_values_are_near_those_of_enumeration_and_an_unused_column_gets_none(n_rows):
    X = np.random.default_rng(0).normal(size=(1000, 8))
    exact = [compute_exact_values(predict_interactions, row, X[-n_rows:]) for row in X[:20]]
    values = estimate_values(predict_interactions, X[:20], X[-n_rows:])[1]
    errors = np.abs(values - exact) / predict_interactions(X).std()
    assert errors.max() < 0.05
    assert not values[:, 7].any()


def test_twenty_columns_cost_under_300_predictions_a_row():
    X, sizes = np.random.default_rng(1).normal(size=(132, 20)), []

    def predict_and_count(X):
        sizes.append(len(X))
        return predict_interactions(X) + predict_interactions(X[:, 10:])

    values = estimate_values(predict_and_count, X[:100], X[100:])[1]
    assert sum(sizes) < 300 * 100
    exact = [compute_exact_values(predict_interactions, row[:7], X[100:, :7]) for row in X[:30]]
    assert np.sqrt(np.mean((values[:30, :7] - exact) ** 2)) < 0.05 * predict_and_count(X).std()


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 30), st.integers(1, 200), st.sampled_from([0, 1e-200, 1, 1e200]))
def test_an_additive_function_is_explained_exactly(n_columns, n_background, scale):
    X = np.random.default_rng(n_columns).normal(size=(n_background + 3, n_columns))
    values = estimate_values(lambda X: scale * (X**3).sum(axis=1), X[:3], X[3:])[1]
    expected = scale * (X[:3] ** 3 - np.mean(X[3:] ** 3, axis=0))
    np.testing.assert_allclose(values, expected, atol=1e-9 * scale)


def test_a_wide_table_is_predicted_in_bounded_blocks(monkeypatch):
    monkeypatch.setattr(shapley, "_BLOCK_CELLS", 5000)
    X = np.random.default_rng(0).normal(size=(10, 200))

    def predict_small_block(X):
        assert X.size <= 5000
        return predict_interactions(X)

    base, values = estimate_values(predict_small_block, X[:2], X[2:])
    np.testing.assert_allclose(base + values.sum(axis=1), predict_interactions(X[:2]))


def test_background_is_distributed_like_the_weighted_table():
    X = np.random.default_rng(0).normal(size=(5000, 3))
    rows = select_background(X, X.sum(axis=1), np.ones(5000))
    assert np.abs(rows.mean(axis=0)).max() < 0.1 and np.abs(rows.std(axis=0) - 1).max() < 0.2
    heavy = select_background(X, X.sum(axis=1), np.where(X[:, 0] > 0, 9.0, 1.0))
    assert 0.8 < np.mean(heavy[:, 0] > 0) < 0.97


@pytest.fixture(scope="module")
def shop():
    random, n = np.random.default_rng(0), 300
    size, kind, day = (
        random.normal(size=n),
        random.integers(3, size=n),
        random.integers(700, size=n),
    )
    table = pl.DataFrame(
        {
            "same": np.ones(n),
            "size": np.where(size > 1.7, np.nan, size),
            "kind": np.array(["a", "$b$", "c"])[kind],
            "day": [datetime.date(2020, 1, 1) + datetime.timedelta(int(d)) for d in day],
        }
    )
    y = np.maximum(0, 3 * size + kind + day / 300)
    rows = np.r_[:n, :50]  # Duplicate rows, which the model looks up.
    model = cookoff.AutoRegressor(max_trials=1, families="linear", cv=2, n_jobs=1, random_state=0)
    return model.fit(table[rows], y[rows]), table


def test_values_sum_to_the_prediction_at_a_bound_and_for_duplicate_rows(shop):
    model, table = shop
    assert model.model_.known_groups is not None
    new = table[:40].with_columns(pl.col("size") + 0.01, kind=pl.lit("unseen"))
    assert (model.predict(new) == 0).any()
    for X, is_constant in ((table[:40], False), (new, True)):
        explained = model.explain(X)
        assert explained.columns == ["(base)", *table.columns] and not explained["same"].abs().sum()
        np.testing.assert_allclose(explained.sum_horizontal(), model.predict(X), atol=1e-12)
        assert (explained["(base)"].n_unique() == 1) == is_constant


def test_explanation_is_equal_for_one_row_and_after_loading_or_pickling(shop, tmp_path):
    model, table = shop
    expected = model.explain(table[:9])[8].to_numpy()
    model.save(tmp_path / "model.cookoff")
    for copy in (cookoff.load(tmp_path / "model.cookoff"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_allclose(copy.explain(table[8].reverse()).to_numpy(), expected, atol=1e-9)


def test_another_background_moves_the_base_and_an_old_model_needs_one(shop):
    model, table = shop
    new = table.with_columns(pl.col("size").fill_nan(0) + 0.01)
    old = replace(model.model_, background=None)
    for rows, tolerance in ((new[:5], 1e-9), (new, 0.05)):
        base = old.explain(new[:1], background=rows)["(base)"][0]
        assert base == pytest.approx(model.predict(rows).mean(), abs=tolerance)
    with pytest.raises(ValueError, match="background="):
        old.explain(new)
    with pytest.raises(ValueError, match="no rows"):
        old.explain(new, new[:0])


def test_a_file_with_an_unknown_category_in_its_background_is_rejected(shop, tmp_path):
    model = shop[0].model_
    replace(model, background=model.background + 5).save(tmp_path / "model.cookoff")
    with pytest.raises(cookoff.ModelFileError, match="background"):
        cookoff.load(tmp_path / "model.cookoff")


def test_a_column_without_effect_is_no_reason():
    explained = pl.DataFrame({"(base)": [9.0, 9.0], "a": [1.0, 0.0], "b": [-2.0, 3.0]})
    assert select_top_reasons(explained, 2).rows() == [("b", -2, "a", 1), ("b", 3, None, None)]


def test_the_plot_steps_from_the_base_to_the_prediction(shop):
    model, table = shop
    ax = cookoff.plots.explanation(model, table, 7, top=2, ax=Figure().subplots())
    names = [label.get_text() for label in ax.get_yticklabels()]
    assert (names[0], *names[3:]) == ("(base)", "1 other column", "prediction")
    last = ax.patches[-1]
    assert last.get_x() + last.get_width() == pytest.approx(model.predict(table[7])[0], abs=1e-9)
    with pytest.raises(ValueError, match="300 rows"):
        cookoff.plots.explanation(model, table, 300)
