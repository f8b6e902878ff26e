import itertools
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from cookoff.network import training
from cookoff.network.embedding import locate_training_rows
from cookoff.network.predictor import Network
from cookoff.network.run import NetworkSettings
from cookoff.network.training import ValidationSet, train_network
from cookoff.serialization.component import restore_component

LOSSES = ["squared", "quantile", "histogram"]


def make_table(n_rows, seed=0):
    X = np.random.default_rng(seed).uniform(-1, 1, (n_rows, 4))
    y = np.sin(3 * X[:, 0] * X[:, 1]) + X[:, 2]
    X[::7, 3], y[::7] = np.nan, y[::7] + 1
    return X, y


def train(X, y, loss="squared", steps=400, **options):
    settings = NetworkSettings(steps=steps, batch_size=64, width=32, loss=loss)
    return train_network(locate_training_rows(X), y, settings, **options)


@pytest.fixture(scope="module", params=LOSSES)
def network(request):
    return train(*make_table(2000), request.param).network


def test_learns_an_interaction_and_the_effect_of_a_missing_value(network):
    X, y = make_table(500, seed=1)
    assert np.sqrt(np.mean((network.predict(X) - y) ** 2)) < 0.1 * y.std()


def test_a_row_gets_the_same_prediction_in_any_batch(network):
    X, _ = make_table(300, seed=1)
    expected = network.predict(X)
    np.testing.assert_array_equal([network.predict(row[None])[0] for row in X], expected)
    np.testing.assert_array_equal(network.predict(X[::-1][3:]), expected[::-1][3:])
    assert network.predict(X[:0]).shape == (0,)


@given(arrays(float, (5, 4), elements=st.floats()))
def test_far_inputs_stay_near_the_targets_range(network, X):
    y = make_table(2000)[1]
    assert np.all(np.abs(network.predict(X) - (y.min() + y.max()) / 2) <= 0.601 * np.ptp(y))


@given(
    arrays(float, st.tuples(st.integers(1, 12), st.integers(1, 3)), elements=st.floats()),
    st.sampled_from(LOSSES),
    st.integers(1, 30),
)
def test_any_table_gives_a_network_that_can_be_saved(X, loss, steps):
    network = train(X, np.arange(len(X)) % 3.0, loss, steps).network
    restored = restore_component(Network, network.get_state(), feature_count=X.shape[1])
    assert np.isfinite(network.predict(X)).all()
    np.testing.assert_array_equal(restored.predict(X), network.predict(X))


@pytest.mark.parametrize("name", ["knots", "knot_starts", "table_columns", "sizes", "weights"])
def test_corrupt_arrays_are_rejected(network, name):
    state = network.get_state()
    array = state[name]
    wrong_value = np.full_like(array, np.nan if array.dtype.kind == "f" else -1)
    for corrupt in (array[:-1], array.astype(np.int8), array[None], wrong_value, None):
        with pytest.raises(ValueError, match="damaged"):
            restore_component(Network, state | {name: corrupt}, feature_count=4)


def test_a_wrong_column_count_is_rejected(network):
    with pytest.raises(ValueError, match="4 columns"):
        network.predict(np.zeros((2, 3)))


def test_the_seed_determines_the_weights():
    first, again, other = (train(*make_table(100), steps=30, seed=seed) for seed in (1, 1, 2))
    np.testing.assert_array_equal(first.network.weights, again.network.weights)
    assert not np.array_equal(first.network.weights, other.network.weights)


@pytest.mark.parametrize(("loss", "expected"), [("squared", 3), ("histogram", 3), ("quantile", 0)])
def test_fits_the_weighted_mean_or_median(loss, expected):
    group, high = np.arange(1000) % 2.0, np.arange(1000) % 4 < 2
    weights = np.where(high, 0.3, 0.7)
    network = train(group[:, None], 5 * group + 10 * high, loss, weights=weights).network
    predictions = network.predict(np.array([[0.0], [1.0]]))
    np.testing.assert_allclose(predictions, [expected, expected + 5], atol=0.3)


def test_on_noise_an_early_checkpoint_is_selected_and_can_be_reproduced():
    X, y = make_table(400)[0], np.random.default_rng(5).standard_normal(400)
    validation = ValidationSet(X[200:], y[200:], np.ones(200))
    early, late = train(X[:200], y[:200], validation=validation), train(X[:200], y[:200])
    assert early.progress < 0.4 and late.progress == 1
    early_error, late_error = (np.std(t.network.predict(X[200:]) - y[200:]) for t in (early, late))
    assert early_error < 0.9 * late_error
    assert train(X[:200], y[:200], max_progress=early.progress).steps == round(400 * early.progress)


def test_a_stopped_run_returns_its_current_weights():
    X, y = make_table(500)
    calls = itertools.count()
    trained = train(X, y, steps=2000, should_stop=lambda: next(calls) > 45)
    assert 0 < trained.steps < 1000
    assert np.std(trained.network.predict(X) - y) < 0.8 * y.std()


def test_a_deadline_compresses_the_schedule(monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr(training, "perf_counter", lambda: next(clock))
    trained = train(*make_table(500), steps=100_000, seconds=20)
    assert trained.progress == 1 and trained.steps < 20_000 and next(clock) <= 22


def test_the_predictor_imports_no_estimator_library():
    code = "import sys, cookoff.network.predictor; sys.exit('sklearn' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
