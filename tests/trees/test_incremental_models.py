"""`Booster` and `Forest`, and the `TreeEnsemble` that they return."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numba.core import event

from cookoff.serialization.component import restore_component
from cookoff.trees.binning import bin_table
from cookoff.trees.boosting import Booster, fit_proxy_booster
from cookoff.trees.ensemble import TreeEnsemble
from cookoff.trees.forest import Forest
from cookoff.trees.settings import BoostingSettings, ForestSettings
from cookoff.trees.warm_up import warm_up

RNG = np.random.default_rng(0)
X = RNG.normal(size=(1200, 6))
Y = X[:, 0] * X[:, 1] + X[:, 2] + RNG.normal(size=1200) / 2
X[RNG.random(X.shape) < 0.05] = np.nan
WEIGHTS = RNG.uniform(size=1200) * (RNG.random(1200) < 0.9)
VALIDATION = X[900:], Y[900:], WEIGHTS[900:]

VARIANTS = [
    {},
    {"splitter": "random", "max_features": 0.3},
    {"subsample": 0.6, "max_features_per_tree": 0.7, "l2_regularization": 3},
    {"max_depth": None, "min_samples_leaf": 1, "lambda_beta": 0.5, "lambda_alpha": 1},
    {"loss": "huber"},
    {"loss": "absolute_error"},
    {"loss": "quantile", "quantile": 0.8},
]


def make_booster(**settings):
    table = bin_table(X[:900])
    return Booster(table, Y[:900], WEIGHTS[:900], BoostingSettings(**settings), 7, VALIDATION)


def make_forest(**settings):
    return Forest(bin_table(X[:900]), Y[:900], None, ForestSettings(**settings), 7, VALIDATION)


def restore(state, feature_count=6):
    return restore_component(TreeEnsemble, state, feature_count=feature_count)


@pytest.fixture(scope="module")
def ensemble():
    booster = make_booster(max_depth=3)
    booster.grow(5)
    return booster.ensemble()


@pytest.mark.parametrize("settings", VARIANTS)
def test_resumed_boosting_equals_uninterrupted(settings):
    uninterrupted, resumed = make_booster(**settings), make_booster(**settings)
    uninterrupted.grow(30)
    resumed.grow(11)
    resumed = pickle.loads(pickle.dumps(resumed))
    resumed.grow(30)
    assert (uninterrupted.ensemble(30).nodes == resumed.ensemble(30).nodes).all()
    assert (uninterrupted.validation_losses == resumed.validation_losses).all()
    assert uninterrupted.validation_losses.min() < 0.8 * uninterrupted.validation_losses[0]
    np.testing.assert_allclose(
        uninterrupted.validation_predictions, uninterrupted.ensemble().predict(X[900:])
    )


def test_a_proxy_booster_equals_binning_and_growing():
    expected = make_booster(subsample=0.5)
    expected.grow(4)
    training = X[:900], Y[:900], WEIGHTS[:900]
    proxy = fit_proxy_booster(
        *training, expected.settings, n_trees=4, seed=7, validation=VALIDATION
    )
    np.testing.assert_array_equal(proxy.validation_losses, expected.validation_losses)


def test_patience_stops_after_the_best_weighted_loss():
    booster = make_booster(learning_rate=0.5)
    booster.grow(1000, patience=9)
    assert booster.n_trees == booster.best_iteration + 9
    assert booster.best_iteration == booster.validation_losses.argmin()
    squares = (booster.validation_predictions - Y[900:]) ** 2
    assert booster.validation_losses.min() == pytest.approx(
        np.average(squares, weights=WEIGHTS[900:])
    )


def test_a_new_learning_rate_scales_the_next_tree():
    steps = []
    for rate in (0.1, 0.05):
        booster = make_booster()
        booster.grow(3)
        booster.settings = replace(booster.settings, learning_rate=rate)
        booster.grow(4)
        steps.append(booster.ensemble(4).predict(X) - booster.ensemble(3).predict(X))
    np.testing.assert_allclose(steps[0], 2 * steps[1], atol=1e-12)


@pytest.mark.parametrize("make_model", [make_booster, make_forest])
def test_should_stop_ends_growth(make_model):
    model = make_model()
    model.grow(10**9, should_stop=lambda: True)
    assert model.n_trees == 0
    model.grow(10**9, should_stop=lambda: model.n_trees > 0)
    assert model.n_trees == 1


def test_resumed_forest_equals_uninterrupted_for_any_thread_count():
    uninterrupted, resumed = make_forest(max_features=0.5), make_forest(max_features=0.5)
    uninterrupted.grow(30)
    resumed.grow(7, n_threads=2)
    resumed = pickle.loads(pickle.dumps(resumed))
    resumed.grow(30, n_threads=3)
    assert (uninterrupted.ensemble().nodes == resumed.ensemble().nodes).all()
    assert (uninterrupted.oob_predictions == resumed.oob_predictions).all()
    np.testing.assert_allclose(
        uninterrupted.validation_predictions, uninterrupted.ensemble().predict(X[900:])
    )


def test_oob_statistics_use_only_the_trees_that_exclude_a_row():
    forest = make_forest()
    forest.grow(40)
    by_tree = np.full((40, 900), np.nan)
    for tree in range(40):
        rows = forest.find_oob_rows(tree)
        by_tree[tree, rows] = forest.ensemble().select_trees(tree, tree + 1).predict(X[rows])
    assert np.isnan(by_tree).mean() == pytest.approx(1 - np.exp(-1), abs=0.01)
    assert not np.isclose(by_tree, Y[:900], 0, 1e-9).any()  # in-bag rows would be exact
    np.testing.assert_allclose(forest.oob_predictions, np.nanmean(by_tree, axis=0))
    np.testing.assert_allclose(forest.oob_variances, np.nanvar(by_tree, axis=0, ddof=1), atol=1e-9)


def test_predictions_do_not_depend_on_batch_or_threads(ensemble):
    batch = ensemble.predict(X)
    with ThreadPoolExecutor(4) as pool:
        single_rows = list(pool.map(lambda row: ensemble.predict(row[None])[0], X))
    assert (batch == single_rows).all()
    assert (batch == ensemble.predict(np.asfortranarray(X), n_threads=3)).all()
    assert ensemble.predict(X[:0]).shape == (0,)
    with pytest.raises(ValueError, match="6 columns"):
        ensemble.predict(X[:, :5])


def test_state_round_trip(ensemble):
    loaded = restore(ensemble.get_state())
    assert (loaded.predict(X) == ensemble.predict(X)).all()
    with pytest.raises(ValueError, match="edge_starts"):
        restore(ensemble.get_state(), 5)


def test_concatenated_ensembles_with_different_bins_add_up(ensemble):
    other = Forest(bin_table(X[900:], 20), Y[900:], None, ForestSettings(), 0)
    other.grow(1)
    joined = TreeEnsemble.concatenate([ensemble, other.ensemble()], ensemble.offset, 1)
    joined = restore(joined.get_state())
    np.testing.assert_allclose(joined.predict(X), ensemble.predict(X) + other.ensemble().predict(X))


@pytest.mark.parametrize(
    ("name", "corrupt"),
    [
        ("nodes", lambda nodes: nodes.astype(np.int32)),
        ("nodes", lambda nodes: nodes[:-1]),
        ("nodes", lambda nodes: np.r_[nodes[0] >> 32 << 32, nodes[1:]]),  # a self-loop
        ("nodes", lambda nodes: np.r_[nodes[0] + 10**6, nodes[1:]]),
        ("nodes", lambda nodes: np.r_[nodes[0] | 7 << 60, nodes[1:]]),
        ("nodes", lambda nodes: np.r_[nodes[0] | 1 << 55, nodes[1:]]),
        ("tree_starts", lambda starts: starts[::-1]),
        ("edges", lambda edges: edges[::-1]),
        ("edge_starts", lambda starts: starts + 1),
        ("offset_and_scale", lambda values: values * np.nan),
        ("edges", lambda edges: None),
    ],
)
def test_corrupt_arrays_are_rejected(ensemble, name, corrupt):
    state = ensemble.get_state()
    with pytest.raises(ValueError, match="damaged"):
        restore(state | {name: corrupt(state[name])})


@given(position=st.integers(0, 40), bit=st.integers(0, 63))
def test_a_flipped_bit_is_rejected_or_stays_in_bounds(ensemble, position, bit):
    nodes = ensemble.nodes.copy()
    nodes[position] ^= np.int64(1) << bit
    with suppress(ValueError):
        leaves = restore(ensemble.get_state() | {"nodes": nodes}).apply(X)
        assert ((leaves >= 0) & (leaves < np.diff(ensemble.tree_starts))).all()


def test_nothing_compiles_after_the_warm_up():
    warm_up()
    with event.install_recorder("numba:compile") as recorder:
        for model in [
            *(make_booster(**settings) for settings in VARIANTS),
            make_forest(max_depth=np.int32(4)),
        ]:
            model = pickle.loads(pickle.dumps(model))
            model.grow(np.int32(2))
            read_only = pickle.loads(pickle.dumps(model.ensemble().get_state(), 5))
            restore(read_only).predict(X[::2].astype(np.float32))
        bin_table(X[:, :1], 1024)
    assert not recorder.buffer


def test_the_core_imports_neither_scikit_learn_nor_matplotlib():
    code = (
        "import sys, cookoff.trees.warm_up, cookoff.trees.diagnostics;"
        "sys.exit('sklearn' in sys.modules or 'matplotlib' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
