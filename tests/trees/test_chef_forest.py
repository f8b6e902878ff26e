import pickle

import numpy as np
import pytest
from matplotlib.figure import Figure
from sklearn.datasets import make_friedman1
from sklearn.ensemble import RandomForestRegressor
from sklearn.metrics import mean_absolute_error
from sklearn.tree import DecisionTreeRegressor

from cookoff import (
    BoostedTreesRegressor,
    ChefRandomForestRegressor,
    ChefRandomForestRegressorCV,
    plot_shapes,
    shape_table,
)
from cookoff.trees.chef import ADAPTATIONS
from cookoff.trees.diagnostics import shape_distributions

X_ALL, Y_ALL = make_friedman1(2600, 8, noise=1, random_state=0)
X, Y, X_NEW, Y_NEW = X_ALL[:600], Y_ALL[:600], X_ALL[600:], Y_ALL[600:]


def fit_forest(n_estimators=10, **arguments):
    return ChefRandomForestRegressor(n_estimators, random_state=0, **arguments).fit(X, Y)


def test_matches_scikit_learn_in_a_quarter_of_the_memory():
    model = fit_forest(40, oob_score=True, lambda_beta=0, max_features=1.0)
    reference = RandomForestRegressor(40, oob_score=True, random_state=0).fit(X, Y)
    assert model.score(X_NEW, Y_NEW) == pytest.approx(reference.score(X_NEW, Y_NEW), abs=0.015)
    assert model.oob_score_ == pytest.approx(reference.oob_score_, abs=0.02)
    np.testing.assert_allclose(
        model.feature_importances_, reference.feature_importances_, atol=0.02
    )
    assert len(pickle.dumps(model)) < len(pickle.dumps(reference)) / 4


@pytest.mark.parametrize("max_bins", [64, None])
def test_members_and_leaves_give_the_prediction(max_bins):
    forest = fit_forest(max_bins=max_bins)
    by_member = np.array([member.predict(X_NEW) for member in forest.estimators_])
    np.testing.assert_allclose(by_member.mean(axis=0), forest.predict(X_NEW))
    for member, leaves, expected in zip(
        forest.estimators_, forest.apply(X_NEW).T, by_member, strict=True
    ):
        np.testing.assert_allclose(member.tree_.value[leaves, 0, 0], expected)


def test_out_of_bag_after_a_warm_start_covers_all_trees():
    warm = fit_forest(10, warm_start=True).set_params(
        n_estimators=40, oob_score=mean_absolute_error
    )
    np.testing.assert_allclose(
        warm.fit(X, Y).oob_prediction_, fit_forest(40, oob_score=True).oob_prediction_
    )
    assert warm.oob_score_ == pytest.approx(abs(warm.oob_prediction_ - Y).mean())


def test_too_few_trees_for_out_of_bag_warn():
    with pytest.warns(UserWarning, match="more trees"):
        assert np.isfinite(fit_forest(2, oob_score=True).oob_score_)


def get_root_columns(forest):
    return {int(tree.tree_.feature[0]) for tree in forest.estimators_}


def test_by_default_only_a_far_better_column_takes_every_root():
    X = np.random.default_rng(0).normal(size=(1000, 6))
    forest = ChefRandomForestRegressor(30, random_state=0)
    assert get_root_columns(forest.fit(X, X[:, 0])) == {0}
    assert get_root_columns(forest.fit(X, X[:, 0] + 0.7 * X[:, 1])) >= {0, 1}
    assert get_root_columns(
        forest.set_params(max_features=1.0).fit(X, X[:, 0] + 0.7 * X[:, 1])
    ) == {0}
    assert get_root_columns(forest.set_params(max_features="auto").fit(X, X[:, 0])) > {0}


def test_by_default_small_nodes_take_the_best_of_all_columns():
    forest = ChefRandomForestRegressor(3, bootstrap=False, lambda_beta=0, random_state=0)
    for member in forest.fit(X[:300], Y[:300]).estimators_:
        tree, rows = member.tree_, {0: np.arange(300)}
        for node in np.flatnonzero(tree.children_left >= 0):
            node_rows = rows[node]
            is_left = X[node_rows, tree.feature[node]] <= tree.threshold[node]
            rows[tree.children_left[node]] = node_rows[is_left]
            rows[tree.children_right[node]] = node_rows[~is_left]
            if 10 <= len(node_rows) < 30:
                best = (
                    DecisionTreeRegressor(max_depth=1)
                    .fit(X[node_rows], Y[node_rows])
                    .predict(X[node_rows])
                )
                sse = sum(
                    Y[side].var() * len(side) for side in (node_rows[is_left], node_rows[~is_left])
                )
                assert sse == pytest.approx(np.sum((best - Y[node_rows]) ** 2))


def test_the_default_matches_scikit_learn_where_one_column_matters():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(5000, 4))
    y = np.sin(2 * X[:, 0]) + 0.05 * rng.normal(size=len(X))
    model, reference = (
        1 - estimator_class(30, random_state=0).fit(X[:2000], y[:2000]).score(X[2000:], y[2000:])
        for estimator_class in (ChefRandomForestRegressor, RandomForestRegressor)
    )
    assert np.sqrt(model / reference) < 1.03


def test_counts_and_fractions_are_equivalent():
    fractions = fit_forest(
        min_samples_leaf=0.01, min_samples_split=0.05, max_samples=0.5, max_features=0.25
    )
    counts = fit_forest(min_samples_leaf=6, min_samples_split=30, max_samples=300, max_features=2)
    assert (fractions.predict(X) == counts.predict(X)).all()
    assert counts.estimators_[0].tree_.weighted_n_node_samples[0] == 300


def test_weights_are_sampling_probabilities():
    y = np.arange(2000) % 2
    forest = ChefRandomForestRegressor(20, random_state=0).fit(
        np.zeros((2000, 1)), y, 0.1 + 0.2 * y
    )
    assert forest.predict([[0.0]]) == pytest.approx(0.75, abs=0.01)


@pytest.mark.parametrize("name", ADAPTATIONS)
def test_each_adaptation_changes_the_trees_and_is_scale_invariant(name):
    arguments = {"lambda_alpha": 2, "lambda_beta": 1}
    adapted = fit_forest(adaptive=name, **arguments)
    predictions = adapted.predict(X_NEW)
    assert not np.allclose(predictions, fit_forest(**arguments).predict(X_NEW))
    assert adapted.score(X_NEW, Y_NEW) > 0.7
    np.testing.assert_allclose(adapted.fit(X, Y * 1e-6).predict(X_NEW) * 1e6, predictions)


def test_user_importances_favor_columns_but_exclude_none():
    weighted = fit_forest(
        adaptive="gain_by_importance", importances=np.eye(8)[7]
    ).feature_importances_
    assert weighted[7] > 2 * fit_forest().feature_importances_[7]
    assert weighted[3] > 0.1
    with pytest.raises(ValueError, match="8 finite"):
        fit_forest(adaptive="gain_by_importance", importances=[1, 2])


@pytest.mark.parametrize("schedule", [[0, 4], lambda progress: 4 * progress])
def test_a_schedule_gives_each_tree_its_lambda(schedule):
    forest = fit_forest(3, lambda_alpha=schedule)
    for index, value in enumerate([0, 2, 4]):
        constant = fit_forest(3, lambda_alpha=value).estimators_[index]
        assert (forest.estimators_[index].predict(X) == constant.predict(X)).all()


def test_self_tuning_regularizes_on_noise_and_refits_best_params():
    noisy = Y + np.random.default_rng(0).normal(0, 15, len(Y))
    tuned = ChefRandomForestRegressorCV(50, random_state=0).fit(X, noisy)
    untuned = ChefRandomForestRegressor(50, random_state=0)
    assert tuned.score(X_NEW, Y_NEW) > untuned.fit(X, noisy).score(X_NEW, Y_NEW) + 0.1
    assert (
        untuned.set_params(**tuned.best_params_).fit(X, noisy).predict(X) == tuned.predict(X)
    ).all()
    assert tuned.steps_["reason"][0] == "start"
    assert "overfits" in tuned.steps_["reason"]


def test_shapes_of_a_known_tree_for_both_libraries():
    rows, y = np.arange(4.0)[:, None], [0.0, 1, 10, 100]
    for estimator_class in (ChefRandomForestRegressor, RandomForestRegressor):
        forest = estimator_class(2, bootstrap=False).fit(rows, y)
        shapes = {name: sorted(values)[::2] for name, values in shape_distributions(forest).items()}
        assert shapes["leaf_depth"] == [1, 2, 3, 3]
        assert shapes["node_size"] == [1, 1, 1, 1, 2, 3, 4]
        assert shapes["split_imbalance"] == pytest.approx([0, 1 / 3, 1 / 2])
        assert shape_table(forest)["max"].to_list() == [3, 4, 0.5]


def test_shapes_of_boosted_trees_need_rows_for_sizes():
    model = BoostedTreesRegressor(3, max_depth=2).fit(X, Y)
    assert shape_table(model.ensemble_)["measure"].to_list() == ["leaf_depth"]
    assert shape_table(model, X)["max"].to_list()[:2] == [2, 600]
    with pytest.raises(ValueError, match="Pass rows"):
        plot_shapes(model, "node_size")


@pytest.mark.parametrize("measure", ["leaf_depth", "node_size", "split_imbalance"])
def test_a_plot_accounts_for_every_node(measure):
    ax = Figure().subplots()
    assert plot_shapes(fit_forest(), measure, ax=ax, label="chef") is ax
    assert ax.patches[0].get_data().values.sum() == pytest.approx(1)
