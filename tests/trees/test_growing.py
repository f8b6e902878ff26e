"""The compiled grower against a naive search and against scikit-learn."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.tree import DecisionTreeRegressor

from cookoff import ChefDecisionTreeRegressor, ChefRandomForestRegressor


def make_table(seed, n_rows, n_columns=4, n_values=None, missing=0.0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_columns)).astype(np.float32).astype(float)
    if n_values:
        X = np.floor(X * n_values / 4)
    y = X[:, 0] * X[:, 1] / X.var() + np.exp(rng.normal(size=n_rows))
    X[rng.random(X.shape) < missing] = np.nan
    return X, y, rng.uniform(0.2, 3, n_rows)


def score_split(goes_left, y, weights, variance, penalty, lambda_beta):
    def sum_squares(rows):
        return weights[rows] @ (y[rows] - np.average(y[rows], weights=weights[rows])) ** 2

    decrease = sum_squares(slice(None)) - sum_squares(goes_left) - sum_squares(~goes_left)
    gain = decrease / weights.sum() / variance
    beta = abs(2 * weights[goes_left].sum() / weights.sum() - 1)
    return (
        gain - lambda_beta * beta if penalty == "additive" else gain * np.exp(-lambda_beta * beta)
    )


def iter_splits(X, min_rows):
    for column in X.T:
        for value in np.unique(column[~np.isnan(column)]):
            for goes_left in (column <= value, ~(column > value)):
                if min_rows <= goes_left.sum() <= len(X) - min_rows:
                    yield goes_left


def iter_node_rows(tree, X):
    """Yield each node, its rows, and which of them go left (None at a leaf)."""
    pending = [(0, np.arange(len(X)))]
    while pending:
        node, rows = pending.pop()
        if tree.children_left[node] < 0:
            yield node, rows, None
            continue
        column = X[rows, tree.feature[node]]
        left = np.where(
            np.isnan(column), bool(tree.missing_go_to_left[node]), column <= tree.threshold[node]
        )
        yield node, rows, left
        pending += [
            (tree.children_left[node], rows[left]),
            (tree.children_right[node], rows[~left]),
        ]


@given(
    seed=st.integers(0, 10**6),
    n_rows=st.integers(2, 110),
    n_values=st.sampled_from([None, 3, 20]),
    missing=st.sampled_from([0.0, 0.2]),
    min_rows=st.sampled_from([1, 4]),
    weighted=st.booleans(),
    penalty=st.sampled_from(["multiplicative", "additive"]),
    lambda_beta=st.sampled_from([0.0, 0.2, 1.0]),
)
def test_every_split_is_the_best_of_a_naive_search(
    seed, n_rows, n_values, missing, min_rows, weighted, penalty, lambda_beta
):
    X, y, weights = make_table(seed, n_rows, 3, n_values, missing)
    weights = weights if weighted else np.ones(n_rows)
    model = ChefDecisionTreeRegressor(
        max_depth=3,
        min_samples_leaf=min_rows,
        penalty=penalty,
        lambda_beta=lambda_beta,
        random_state=0,
    )
    tree = model.fit(X, y, weights).tree_
    variance = np.cov(y, aweights=weights, ddof=0)
    for node, rows, left in iter_node_rows(tree, X):
        assert tree.n_node_samples[node] == len(rows)
        assert tree.value[node, 0, 0] == pytest.approx(
            np.average(y[rows], weights=weights[rows]), 1e-5, 1e-5
        )
        if left is not None:
            problem = y[rows], weights[rows], variance, penalty, lambda_beta
            best = max(score_split(split, *problem) for split in iter_splits(X[rows], min_rows))
            assert min_rows <= left.sum() <= len(rows) - min_rows
            assert score_split(left, *problem) == pytest.approx(best, rel=1e-5, abs=1e-5)


# 300 rows use pairs and histograms; 6,000 distinct values use only the occupied bins.
@pytest.mark.parametrize("n_rows", [300, 6000])
@pytest.mark.parametrize("missing", [0.0, 0.1])
@pytest.mark.parametrize("weighted", [False, True])
def test_matches_scikit_learn_without_penalties(n_rows, missing, weighted):
    X, y, weights = make_table(1, n_rows, missing=missing)
    weights = weights if weighted else None
    params = {"max_depth": 7, "min_samples_leaf": 12, "random_state": 0}
    chef = ChefDecisionTreeRegressor(lambda_beta=0, **params).fit(X, y, weights)
    reference = DecisionTreeRegressor(**params).fit(X, y, weights)
    X_new = np.vstack([X, make_table(2, 500)[0]])
    np.testing.assert_allclose(chef.predict(X_new), reference.predict(X_new), atol=1e-9)
    np.testing.assert_allclose(chef.feature_importances_, reference.feature_importances_, atol=1e-4)
    for name in ("impurity", "weighted_n_node_samples", "n_node_samples"):
        sorted_values = (np.sort(getattr(model.tree_, name)) for model in (chef, reference))
        np.testing.assert_allclose(*sorted_values, rtol=1e-5)
    assert (chef.get_depth(), chef.get_n_leaves()) == (
        reference.get_depth(),
        reference.get_n_leaves(),
    )


@pytest.mark.parametrize("splitter", ["best", "random"])
@pytest.mark.parametrize("max_features", [1, None])
def test_a_full_tree_reproduces_its_targets(splitter, max_features):
    X, y, _ = make_table(3, 900, 70, missing=0.1)
    model = ChefDecisionTreeRegressor(splitter=splitter, max_features=max_features, random_state=0)
    np.testing.assert_allclose(model.fit(X, y).predict(X), y, atol=1e-9)


def test_a_split_without_gain_is_made_so_xor_is_learned():
    X, y = np.array([[0.0, 0], [0, 1], [1, 0], [1, 1]]), np.array([0.0, 1, 1, 0])
    np.testing.assert_allclose(ChefDecisionTreeRegressor().fit(X, y).predict(X), y)


def test_missingness_alone_can_decide():
    X = np.array([[1.0], [np.nan]] * 30)
    model = ChefDecisionTreeRegressor().fit(X, np.isnan(X[:, 0]))
    assert model.predict([[np.nan], [1], [-np.inf], [np.inf]]).tolist() == [1, 0, 0, 0]


def test_an_unseen_missing_value_follows_the_larger_child():
    X = np.arange(10.0)[:, None]
    for y in (X[:, 0] < 3, X[:, 0] > 6):
        assert ChefDecisionTreeRegressor().fit(X, y).predict([[np.nan]]) == 0


@pytest.mark.parametrize("penalty", ["multiplicative", "additive"])
def test_lambda_alpha_prunes_and_lambda_beta_balances(penalty):
    X, y, _ = make_table(4, 800)

    def fit_tree(lambda_alpha, lambda_beta):
        arguments = {"lambda_alpha": lambda_alpha, "lambda_beta": lambda_beta, "penalty": penalty}
        return ChefDecisionTreeRegressor(random_state=0, **arguments).fit(X, y)

    sizes = [fit_tree(lambda_alpha, 0).get_n_leaves() for lambda_alpha in (0, 0.05, 1)]
    assert sizes[0] > sizes[1] > sizes[2]
    assert fit_tree(0, 3).get_depth() < fit_tree(0, 0).get_depth()
    assert fit_tree(0, 3).get_n_leaves() == sizes[0]


def test_a_split_must_exceed_min_gain_after_the_depth_penalty():
    X, y = np.arange(4.0)[:, None], np.array([0.0, 2, 10, 12])
    gain = 1 / y.var()  # of each split at depth 1, where α is 1/2
    for penalty, limit in [("multiplicative", gain * np.exp(-0.02)), ("additive", gain - 0.02)]:
        for factor, n_leaves in [(0.999, 4), (1.001, 2)]:
            model = ChefDecisionTreeRegressor(
                max_depth=2, lambda_alpha=0.04, penalty=penalty, min_gain=factor * limit
            )
            assert model.fit(X, y).get_n_leaves() == n_leaves


@pytest.mark.parametrize("splitter", ["best", "random"])
def test_min_samples_leaf_counts_distinct_rows_of_a_bootstrap(splitter):
    X, y, _ = make_table(5, 1500, missing=0.05)
    forest = ChefRandomForestRegressor(5, min_samples_leaf=7, splitter=splitter, random_state=0)
    for member in forest.fit(X, y).estimators_:
        assert member.tree_.n_node_samples.min() == 7
        assert member.tree_.weighted_n_node_samples[0] == 1500
