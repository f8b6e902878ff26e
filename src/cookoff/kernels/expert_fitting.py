"""Solve the local `Experts` of a learned mixture, with leave-one-out predictions."""

from collections.abc import Iterator
from functools import cache, partial

import numpy as np

from cookoff.kernels import cholesky
from cookoff.kernels.functions import compute_squared_norms, split_rows
from cookoff.kernels.mixture import (
    Grid,
    Mixture,
    compute_amplitudes,
    gather_points,
    project_embeddings,
)
from cookoff.kernels.mixture_gradient import NOISE_FLOOR, ParameterLayout
from cookoff.kernels.mixture_learning import GridRows, LearnedMixture, fit_projection, learn_mixture
from cookoff.kernels.predictors import Experts, find_nearest_centers, group_by_cell

#: An expert's row count as a multiple of its cell's. The other rows surround the cell.
OVERLAP = 2
# Those are searched in the nearest cells, among this many times the expert's row count.
_SEARCH_FACTOR = 6
_ROWS_PER_CENTER, _LLOYD_ITERATIONS = 24, 3


def hash_positions(positions: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each row."""
    factors = np.random.default_rng(0).integers(2**63, size=positions.shape[1], dtype=np.uint64)
    return np.einsum("ij,j->i", positions, 2 * factors + 1)


def fit_experts(
    grid: Grid,
    mixture: Mixture,
    noise: float,
    kernel_weights: np.ndarray,
    rows: GridRows,
    size: int,
    loo_rows: np.ndarray,
    rng: np.random.Generator,
    check_cancelled: cholesky.CancellationCheck = cholesky.skip_check,
) -> tuple[Experts, np.ndarray]:
    """Return experts of about `size` rows, and leave-one-out predictions for `loo_rows`.

    Rows at one position merge into one with their mean target and total weight, which is exact.
    """
    hashes = hash_positions(rows.positions)
    _, first, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    positions, weights = rows.positions[first], np.bincount(inverse, rows.weights)
    y = np.bincount(inverse, rows.weights * rows.y) / weights
    noises = noise * compute_amplitudes(positions, mixture.amplitude_tables)[-1] ** 2 / weights
    needs_loo = np.isin(np.arange(len(y)), inverse[loo_rows], kind="table")

    embeddings = mixture.compute_embeddings(positions)
    axes = fit_projection(embeddings, kernel_weights)
    coordinates = project_embeddings(embeddings, axes)
    n_cells = 1 if len(y) <= size else OVERLAP * len(y) // size
    centers, cells = _partition_rows(coordinates, n_cells, rng, check_cancelled)

    # For each distinct row, from the expert of its cell: K⁻¹y, and the diagonal of K⁻¹.
    alphas, precisions = np.zeros(len(y)), np.zeros(len(y))
    members, coefficients = [], []
    for cell, indices in enumerate(_iter_expert_rows(coordinates, centers, cells, size)):
        # The leave-one-out rows go last, where a corner of the factor gives their precisions.
        is_loo = needs_loo[indices] & (cells[indices] == cell)
        indices, start = np.r_[indices[~is_loo], indices[is_loo]], int((~is_loo).sum())
        points = gather_points(embeddings, indices)
        diagonal = noises[indices] + NOISE_FLOOR * mixture.compute_signal_variances(points)
        build_covariance = partial(mixture.compute_covariance, points)
        R = cholesky.factorize_with_noise(build_covariance, diagonal, check_cancelled)
        members.append(indices.astype(np.int32))
        coefficients.append(cholesky.solve(R, y[indices]))
        alphas[indices[start:]] = coefficients[-1][start:]
        precisions[indices[start:]] = cholesky.compute_inverse_diagonal(R, start, check_cancelled)
    offsets = np.cumsum([0, *map(len, members)], dtype=np.int64)
    experts = Experts(
        grid, mixture, positions, axes, centers, offsets, *map(np.hstack, (members, coefficients))
    )

    # A leave-one-out residual is the residual divided by one minus the row's leverage.
    merged, target = inverse[loo_rows], rows.y[loo_rows]
    signal = mixture.compute_signal_variances(gather_points(embeddings, merged))
    variance = noises[merged] + NOISE_FLOOR * signal
    fraction, is_member = rows.weights[loo_rows] / weights[merged], precisions[merged] > 0
    residual = target - y[merged] + variance * alphas[merged]
    one_minus_leverage = 1 - fraction + fraction * variance * precisions[merged]
    predictions = target - residual / np.where(is_member, one_minus_leverage, 1)
    predictions[~is_member] = experts.predict_positions(positions[merged[~is_member]])
    return experts, predictions


@cache
def warm_up() -> None:
    """Compile what the kernel families use, or load it from the disk cache."""
    rng, X, indices = np.random.default_rng(0), np.eye(3), np.arange(3)
    grid = Grid.fit([X], indices)
    rows = GridRows(grid.locate_rows(X), np.arange(3.0), np.ones(3))
    layout = ParameterLayout(grid, ("rbf",), 0)
    initial = LearnedMixture(layout.init_vector(rng), np.ones(1))
    vector, weights = learn_mixture(layout, initial.vector, initial, rows, [(0.1, 3)], rng)
    mixture = layout.build_mixture(vector)
    fit_experts(grid, mixture, 0.1, weights, rows, 3, indices, rng)[0].predict(X)
    mixture.compute_layers(rows.positions)
    cholesky.increase_jitter(0.0, np.eye(2, dtype=np.float32))


def _partition_rows(
    coordinates: np.ndarray,
    n_cells: int,
    rng: np.random.Generator,
    check_cancelled: cholesky.CancellationCheck,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the centers of up to `n_cells` non-empty cells, and the cell of each row.

    A few iterations of k-means from random rows give cells with similar row counts.
    """
    check_cancelled()
    sample = coordinates[rng.permutation(len(coordinates))[: _ROWS_PER_CENTER * n_cells]]
    centers = sample[:n_cells]
    for _ in range(_LLOYD_ITERATIONS):
        cells = find_nearest_centers(sample, centers)
        sizes = np.bincount(cells)
        sums = np.column_stack([np.bincount(cells, values) for values in sample.T])
        centers = (sums[sizes > 0] / sizes[sizes > 0, None]).astype(np.float32)
    cells = np.empty(len(coordinates), np.intp)
    for block in split_rows(*coordinates.shape):
        check_cancelled()
        cells[block] = find_nearest_centers(coordinates[block], centers)
    used_cells, cells = np.unique(cells, return_inverse=True)
    return centers[used_cells], cells


def _iter_expert_rows(
    coordinates: np.ndarray, centers: np.ndarray, cells: np.ndarray, size: int
) -> Iterator[np.ndarray]:
    """Yield, for each cell, its rows and those nearest to its boundary."""
    cell_rows, counts = group_by_cell(cells), np.bincount(cells)
    min_distances = compute_squared_norms(coordinates - centers[cells])
    for cell, center in enumerate(centers):
        order = np.argsort(compute_squared_norms(centers - center))
        n_searched = 2 + np.searchsorted(np.cumsum(counts[order]), _SEARCH_FACTOR * size)
        rows = np.concatenate([cell_rows[other] for other in order[:n_searched].tolist()])
        margins = compute_squared_norms(coordinates.take(rows, 0) - center) - min_distances[rows]
        # A large cell gets a larger expert, up to a limit, since the cost is cubic.
        count = min(max(size, 3 * counts[cell] // 2), 2 * size, len(rows))
        yield rows[np.argpartition(margins, count - 1)[:count]]
