import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cookoff.network.embedding import CHANNELS, locate_rows, locate_training_rows
from cookoff.network.layers import N_BINS, compute_cross_entropy_gradient, run_backward, run_forward
from cookoff.network.optimizer import apply_preconditioner, set_basis
from cookoff.network.primitives import multiply
from cookoff.network.run import NetworkSettings, TrainingRun, make_histogram

ROWS = 16


@given(st.integers(1, 5), st.integers(1, 70), st.integers(1, 3), st.booleans())
def test_product_equals_numpy(row_tiles, k, column_tiles, transposed):
    m, n, rng = 8 * row_tiles, 32 * column_tiles, np.random.default_rng(k)
    a, b = rng.standard_normal((m, k), np.float32), rng.standard_normal((k, n), np.float32)
    stored, strides = (a.T.ravel(), (1, m)) if transposed else (a.ravel(), (k, 1))
    out = np.full(m * n + 1, np.nan, np.float32)
    multiply(stored, strides, b.ravel(), out, (m, k, n))
    np.testing.assert_allclose(out[:-1].reshape(m, n), a @ b, atol=1e-4)
    assert np.isnan(out[-1])


@given(st.lists(st.floats(), min_size=1, max_size=200), st.lists(st.floats(), max_size=20))
def test_any_value_is_located_inside_its_table(training, queries):
    located = locate_training_rows(np.array(training)[:, None])
    knots = located.knots.values
    assert np.all(np.diff(knots) > 0) and np.isfinite(located.scaled_knots).all()
    values = np.array(training + queries)
    positions = locate_rows(values[:, None], located.knots)[:, 0]
    is_missing = np.isnan(values)
    assert np.all(positions[is_missing] == len(knots))
    ordered = positions[~is_missing][np.argsort(values[~is_missing])]
    assert np.all(np.diff(ordered, prepend=0, append=len(knots) - 1) >= 0)


def test_positions_equal_linear_interpolation():
    X = np.random.default_rng(0).lognormal(size=(500, 1))
    located = locate_training_rows(X)
    knots = located.knots.values
    expected = np.interp(X, knots, np.arange(len(knots)))
    np.testing.assert_allclose(located.positions, expected, atol=1e-5)


@given(st.lists(st.floats(-30, 30), min_size=1, max_size=100))
def test_smoothed_labels_are_distributions_that_preserve_the_mean(targets):
    grid, labels = make_histogram(np.array(targets))
    assert np.all(np.diff(grid) > 0) and grid[0] <= min(targets) and grid[-1] >= max(targets)
    assert labels.min() >= 0
    np.testing.assert_allclose(labels.sum(axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(labels @ grid, grid, atol=1e-4)


def test_cross_entropy_gradient_is_probabilities_minus_labels():
    _, labels = make_histogram(np.linspace(-2, 2, 50))
    probabilities, deltas = np.full(N_BINS, 1 / N_BINS, np.float32), np.empty(N_BINS, np.float32)
    for position, label in ((3.25, 0.75 * labels[3] + 0.25 * labels[4]), (N_BINS - 1, labels[-1])):
        compute_cross_entropy_gradient(
            probabilities, labels, np.float32(position), np.float32(2), deltas
        )
        np.testing.assert_allclose(deltas, 2 * (probabilities - label), atol=1e-6)


def make_random_run(**settings):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((ROWS, 3))
    X[::5, 1] = np.nan
    located = locate_training_rows(X)
    settings = NetworkSettings(batch_size=ROWS, width=64, depth=2, **settings)
    run = TrainingRun(located, X[:, 0], np.ones(ROWS), settings, rng)
    run.parameters[0] += 0.05 * rng.standard_normal(run.layout.n_weights)
    return run, located.positions, rng


def run_naive_forward(weights, layout, positions, masks):
    columns, starts, sizes, offsets, has_histogram = layout
    gains = weights[offsets[0] - sizes[0] : offsets[0]]
    units = np.ones((ROWS, sizes[0]))
    for unit in range(CHANNELS * len(columns)):
        table, channel = divmod(unit, CHANNELS)
        entries = weights[channel::CHANNELS][starts[table] : starts[table + 1]]
        looked_up = np.interp(positions[:, columns[table]], np.arange(len(entries)), entries)
        units[:, unit] = gains[unit] * looked_up
    for layer, width in enumerate(sizes[1:]):
        sums = units @ weights[offsets[layer] : offsets[layer + 1]].reshape(-1, width)
        mask = masks[layer * width :][: sums.size].reshape(sums.shape)
        units = mask * sums * (1 + sums / np.sqrt(1.5 + sums**2)) / 2
        units[:, -1] = 1
    if has_histogram:
        units = np.exp(16 * np.arcsinh((sums - sums.mean(axis=1, keepdims=True)) / 16))
        units /= units.sum(axis=1, keepdims=True)
    return sums, units @ weights[offsets[-1] :]


@pytest.mark.parametrize("loss", ["squared", "histogram"])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_passes_equal_a_naive_network_and_its_finite_differences(loss, dropout):
    run, positions, rng = make_random_run(loss=loss, dropout=dropout)
    weights, layout = run.parameters[0], run.layout
    _, outputs, masks, values, deltas, scratch, gradient = run.buffers
    run_forward(weights, layout, positions, masks, values, deltas, outputs)
    expected = run_naive_forward(weights.astype(float), layout, positions, masks)[1]
    np.testing.assert_allclose(outputs, expected, atol=1e-5)

    upstream = rng.standard_normal((ROWS, N_BINS) if layout.has_histogram else ROWS, np.float32)
    if layout.has_histogram:
        deltas[-1, : upstream.size] = upstream.ravel()
    run_backward(weights, layout, positions, upstream.ravel(), values, deltas, scratch, gradient)

    def evaluate(step):
        sums, outputs = run_naive_forward(weights + step, layout, positions, masks)
        return np.sum(upstream * (sums if layout.has_histogram else outputs))

    edges = [0, layout.offsets[0] - layout.sizes[0], *layout.offsets, layout.n_weights]
    for start, end in itertools.pairwise(edges):
        direction = np.zeros(len(weights))
        direction[start:end] = rng.standard_normal(end - start)
        slope = (evaluate(1e-6 * direction) - evaluate(-1e-6 * direction)) / 2e-6
        assert gradient @ direction == pytest.approx(slope, rel=1e-3, abs=1e-5)


def test_first_direction_is_the_sign_of_the_rotated_or_smoothed_gradient():
    run, _, rng = make_random_run()
    layout, moments = run.layout, run.moments
    bases = {}
    for layer, side in np.argwhere(moments.is_rotated):
        units = rng.standard_normal((200, layout.sizes[layer + side]))
        set_basis(moments, layout, layer, side, units.T @ units)
        bases[layer, side] = np.linalg.eigh(units.T @ units)[1]
    gradient = rng.standard_normal(layout.n_weights, np.float32)
    direction, smoothing = gradient.copy(), np.full(20 * CHANNELS, 0.8, np.float32)
    rates = (np.float32(1), np.float32(1))
    apply_preconditioner(direction, layout, smoothing, moments, rates, run.buffers.scratch)

    kernel = 0.8 ** np.abs(np.subtract.outer(np.arange(20), np.arange(20)))
    smoothed = kernel @ gradient[: len(smoothing)].reshape(20, CHANNELS)
    np.testing.assert_allclose(moments.first[: len(smoothing)], smoothed.ravel(), atol=1e-4)
    for layer in range(2):
        left, right, part = bases[layer, 0], bases[layer, 1], slice(*layout.offsets[layer:][:2])
        rotated = left.T @ gradient[part].reshape(len(left), -1) @ right
        expected = left @ np.sign(rotated) @ right.T
        np.testing.assert_allclose(direction[part], expected.ravel(), atol=5e-3)
