import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from cookoff.kernels import mixture_gradient, mixture_learning
from cookoff.kernels.expert_fitting import fit_experts
from cookoff.kernels.mixture import MAX_LOG_AMPLITUDE, Grid, gather_points, interpolate_tables
from cookoff.kernels.mixture_gradient import (
    NOISE_FLOOR,
    ParameterLayout,
    Parameters,
    compute_batch_gradient,
)
from cookoff.kernels.mixture_learning import GridRows, LearnedMixture, learn_mixture


def make_problem(n, d=3, seed=0, n_duplicates=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    X[:n_duplicates] = X[n_duplicates : 2 * n_duplicates]
    y = np.sin(2 * X[:, 0]) + X[:, -1] + 0.2 * rng.normal(size=n)
    grid = Grid.fit([X], np.arange(d))
    layout = ParameterLayout(grid, ("rbf", "matern12", "laplace"), 4, heteroscedastic=True)
    vector = layout.init_vector(rng) + 0.1 * rng.normal(size=layout.size)
    return grid, layout, vector, GridRows(grid.locate_rows(X), y, rng.uniform(0.5, 2, n))


def compute_dense_covariance(layout, vector, rows):
    """Return the signal and the noise covariance in float64, from the formulas."""
    mixture = layout.build_mixture(vector)
    layers = mixture.compute_layers(rows.positions)
    a, b, c = layers.points[:, :-1].mT
    *amplitudes, noise = layers.amplitudes.astype(float)
    scales = mixture.variances[:, None, None] * np.einsum("ci,cj->cij", amplitudes, amplitudes)
    distances = [cdist(a, a) ** 2 / 2, cdist(b, b), cdist(c, c, "cityblock")]
    K = 0.1 + (scales * np.exp(-np.array(distances))).sum(axis=0)
    floor = NOISE_FLOOR * np.diag(scales.sum(axis=0))
    return K, np.diag(layout.get_noise_variance(vector) * noise**2 / rows.weights + floor)


def solve_experts(grid, layout, vector, rows, size):
    arguments = layout.build_mixture(vector), layout.get_noise_variance(vector), np.ones(3)
    all_rows = np.arange(len(rows.y))
    return fit_experts(grid, *arguments, rows, size, all_rows, np.random.default_rng(0))


@given(st.integers(1, 300), st.integers(0, 3), st.integers(0, 99))
def test_positions_preserve_values_and_clip_out_of_range_ones(n, decimals, seed):
    X = np.random.default_rng(seed).exponential(size=(n, 2)).round(decimals)
    grid, queries = Grid.fit([X], np.arange(2)), np.vstack([X, [[-9, 99]]])
    values = interpolate_tables(grid.locate_rows(queries), grid.knots[None].astype(np.float32))[0].T
    np.testing.assert_allclose(values, np.clip(queries, X.min(0), X.max(0)), atol=1e-3)


@pytest.mark.parametrize("field", Parameters._fields)
def test_gradient_matches_finite_differences(field):
    _, layout, vector, rows = make_problem(100)

    def compute_loss(vector):
        P = np.linalg.inv(sum(compute_dense_covariance(layout, vector, rows)))
        errors = rows.weights @ (P @ rows.y / np.diag(P)) ** 2
        misfit = rows.y @ P @ rows.y - np.linalg.slogdet(P)[1]
        return (misfit + mixture_gradient._LOO_WEIGHT * errors / 0.3) / 2

    doubled = np.full(layout.size, np.nan)
    compute_batch_gradient(
        layout.split_vector(vector),
        layout.kernel_constants,
        layout.knots,
        layout.amplitude_basis,
        *rows,
        0.3,
        layout.split_vector(doubled),
    )
    gradient = doubled / 2
    direction = gradient * layout.fill_vector(
        **{name: name == field for name in Parameters._fields}
    )
    step = 1e-3 * direction / np.linalg.norm(direction)
    assert (compute_loss(vector + step) - compute_loss(vector - step)) / 2 == pytest.approx(
        gradient @ step, rel=0.01
    )


def test_one_expert_is_the_exact_gp_even_with_duplicates():
    grid, layout, vector, rows = make_problem(150, n_duplicates=30)
    experts, loo = solve_experts(grid, layout, vector, rows, 200)
    K, noise = compute_dense_covariance(layout, vector, rows)
    P = np.linalg.inv(K + noise)
    assert len(experts.members) == 120
    np.testing.assert_allclose(experts.predict_positions(rows.positions), K @ P @ rows.y, atol=1e-3)
    np.testing.assert_allclose(loo, rows.y - P @ rows.y / np.diag(P), atol=1e-3)


def test_local_experts_come_close_to_the_exact_gp():
    grid, layout, vector, rows = make_problem(1500, d=2)
    (local, loo), (exact, exact_loo) = (
        solve_experts(grid, layout, vector, rows, size) for size in (256, 1500)
    )
    assert len(local.centers) > 5
    assert np.std(loo - exact_loo) < 0.04
    points = exact.mixture.compute_points(rows.positions)
    expected = exact.mixture.compute_kernel_sum(
        points,
        gather_points(exact.mixture.compute_embeddings(exact.positions), exact.members),
        exact.coefficients,
    )
    assert np.std(local.predict_positions(rows.positions) - expected) < 0.04


def test_a_target_does_not_leak_into_its_leave_one_out_prediction():
    grid, layout, vector, rows = make_problem(900, n_duplicates=50)
    before = solve_experts(grid, layout, vector, rows, 128)[1]
    for row in (0, 500):
        shifted = rows._replace(y=rows.y + 10 * (np.arange(900) == row))
        after = solve_experts(grid, layout, vector, shifted, 128)[1]
        assert after[row] == pytest.approx(before[row], abs=1e-3)
        assert np.abs(after - before).max() > 0.5


@given(st.lists(st.floats(0, 3, width=32).map(lambda x: round(x, 1)), min_size=1), st.data())
def test_smallest_keys_are_selected_even_among_ties(values, data):
    values, count = np.float32(values), data.draw(st.integers(1, len(values)))
    indices = mixture_learning._select_smallest(values.view(np.int32), count, 7) - 7
    np.testing.assert_array_equal(indices, np.sort(np.argsort(values, kind="stable")[:count]))


def test_amplitudes_learn_heteroscedastic_noise():
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (600, 2))
    y = np.sin(3 * X[:, 0]) + 0.1 * 4 ** X[:, 1] * rng.normal(size=600)
    grid = Grid.fit([X], np.arange(2))
    layout = ParameterLayout(grid, ("rbf",), 0, heteroscedastic=True)
    start, rows = layout.init_vector(rng), GridRows(grid.locate_rows(X), y, np.ones(600))
    schedule = [(0.13 * (1 - step / 150), 200) for step in range(150)]
    vector, _ = learn_mixture(layout, start, LearnedMixture(start, np.ones(1)), rows, schedule, rng)
    ends = grid.locate_rows(np.array([[0, -0.7], [0, 0.7]]))
    stds = (
        layout.get_noise_variance(vector) ** 0.5
        * layout.build_mixture(vector).compute_layers(ends).amplitudes[-1]
    )
    np.testing.assert_allclose(stds, 0.1 * 4 ** np.array([-0.7, 0.7]), rtol=0.4)


def test_amplitudes_are_bounded():
    _, layout, vector, rows = make_problem(50)
    layout.split_vector(vector).shared_amplitudes[:] = 16
    amplitudes = layout.build_mixture(vector).compute_layers(rows.positions).amplitudes
    assert np.abs(np.log(amplitudes)).max() == pytest.approx(MAX_LOG_AMPLITUDE)


def test_predicting_does_not_grow_a_pickle():
    grid, layout, vector, rows = make_problem(300)
    experts = pickle.loads(pickle.dumps(solve_experts(grid, layout, vector, rows, 100)[0]))
    before = len(pickle.dumps(experts))
    experts.predict_positions(rows.positions)
    assert len(pickle.dumps(experts)) == before
