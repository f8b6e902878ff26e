"""Learn a `Mixture` by stochastic gradient descent, on batches of neighboring rows.

Random batches would give the length scales and the noise that suit a sparser table. A prediction
depends on the nearest rows, so the hyperparameters must suit the table's real density.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from cookoff.compilation import compiled
from cookoff.kernels.functions import as_points, compute_covariance, sum_differences
from cookoff.kernels.mixture import Mixture, project_embeddings
from cookoff.kernels.mixture_gradient import ParameterLayout, Parameters, compute_batch_gradient

# For each field of `Parameters`: its learning rate, and the precision of a normal prior around its
# initial value. The priors matter on small tables.
_RATES_AND_PRECISIONS = {
    "noise": (2.0, 0.1),
    "variances": (1.5, 0.1),
    "slopes": (2.0, 1.0),
    "shared_warps": (0.35, 70.0),
    "kernel_warps": (0.2, 140.0),
    "shared_amplitudes": (0.15, 70.0),
    "kernel_amplitudes": (0.15, 70.0),
    "shears": (0.12, 180.0),
    "hidden_weights": (0.15, 10.0),
    "output_weights": (0.015, 1200.0),
}
_BETA_1, _BETA_2 = 0.7, 0.92
# No parameter moves further from its prior mean, which keeps float32 finite.
_MAX_DEVIATION = 16.0
# The neighbor space is rebuilt after this many steps, then whenever the count grows by this factor.
_FIRST_REFRESH, _REFRESH_GROWTH = 8, 2
# The rows per batch that determine the kernels' weights in the neighbor space.
_WEIGHTING_ROWS = 64
# How often a batch comes from a subsample: 0 is never, and 1 is log-uniform subsample sizes.
_SUBSAMPLING_EXPONENT = 0.1
_MAX_DIMENSIONS = 16  # of the neighbor space
_PROJECTION_SAMPLE_ROWS = 512


class GridRows(NamedTuple):
    """Training rows, as positions on a `Grid`."""

    positions: np.ndarray
    y: np.ndarray
    weights: np.ndarray

    def take(self, rows: np.ndarray | slice) -> GridRows:
        return GridRows(self.positions[rows], self.y[rows], self.weights[rows])


class LearnedMixture(NamedTuple):
    #: The parameters, for a `ParameterLayout`.
    vector: np.ndarray
    #: The weight of each kernel in `fit_projection`.
    weights: np.ndarray


class _AdamState(NamedTuple):
    """Each field has one entry per parameter."""

    vector: np.ndarray
    gradient: np.ndarray
    prior: np.ndarray
    shrinkage: np.ndarray
    rates: np.ndarray
    is_slope: np.ndarray
    #: The size of each parameter's group. The parameters of a group share a second moment.
    group_sizes: np.ndarray
    first_moment: np.ndarray
    second_moment: np.ndarray


def learn_mixture(
    layout: ParameterLayout,
    prior: np.ndarray,
    initial: LearnedMixture,
    rows: GridRows,
    schedule: Iterable[tuple[float, int]],
    rng: np.random.Generator,
    regularization: float = 1.0,
) -> LearnedMixture:
    """Take an Adam step for each (rate, batch size) of `schedule`. `rows` must be shuffled."""
    adam = _init_adam(layout, initial.vector, prior, regularization / len(rows.y))
    vector, weights, error_scale, next_refresh = adam.vector, initial.weights, 0.0, 0
    params, grad = layout.split_vector(vector), layout.split_vector(adam.gradient)
    model = params, layout.kernel_constants, layout.knots, layout.amplitude_basis
    recent_batches: list[np.ndarray] = []

    def update_weights(mixture: Mixture) -> np.ndarray:
        samples = (rows.positions[batch[:_WEIGHTING_ROWS]] for batch in recent_batches)
        logs = np.log([_compute_kernel_weights(mixture, sample) for sample in samples])
        return np.exp(np.mean(logs, axis=0)) if recent_batches else weights

    for step, (rate, batch_size) in enumerate(schedule, 1):
        if step > next_refresh:
            next_refresh = max(_FIRST_REFRESH, _REFRESH_GROWTH * step)
            mixture = layout.build_mixture(vector)
            weights, embeddings = (
                update_weights(mixture),
                mixture.compute_embeddings(rows.positions),
            )
            axes = fit_projection(embeddings, weights)
            points = as_points(project_embeddings(embeddings, axes), np.float32)
        draws, size = (rng.random(), rng.random(), rng.random()), min(batch_size, len(rows.y))
        batch, error = _run_step(
            adam, model, grad, rows, points, draws, size, rate, step, error_scale
        )
        recent_batches = [*recent_batches[-3:], batch]
        error_scale = 0.9 * (error_scale or error) + 0.1 * error
    return LearnedMixture(vector, update_weights(layout.build_mixture(vector)))


def fit_projection(embeddings: np.ndarray, kernel_weights: np.ndarray) -> np.ndarray:
    """Return the principal axes of the weighted embeddings, for `project_embeddings`."""
    sample = embeddings[:: -(-len(embeddings) // _PROJECTION_SAMPLE_ROWS), :, :-1]
    scale = np.repeat(np.sqrt(kernel_weights), sample.shape[2])
    sample = sample.reshape(-1, len(scale)) * scale
    sample -= sample.mean(axis=0)
    axes = np.linalg.eigh(sample.T @ sample)[1][:, -_MAX_DIMENSIONS:]
    return np.ascontiguousarray(axes * scale[:, None])


def _compute_kernel_weights(mixture: Mixture, neighbors: np.ndarray) -> np.ndarray:
    """Return each kernel's relative loss of covariance per squared distance among `neighbors`."""
    weights = []
    for kernel, base_variance, points in zip(
        mixture.kernels, mixture.variances, mixture.compute_points(neighbors), strict=True
    ):
        Z, variance = points[:-1], base_variance * np.mean(points[-1] ** 2)
        loss = variance * max(1 - compute_covariance(kernel, Z, Z).mean(dtype=float), 1e-7)
        weights.append(loss / (Z.var(axis=1, dtype=float).sum() + 1e-9))
    return np.array(weights) / max(weights)


def _init_adam(
    layout: ParameterLayout, vector: np.ndarray, prior: np.ndarray, regularization: float
) -> _AdamState:
    gradient, is_slope, first, second = np.zeros((4, layout.size))
    layout.split_vector(is_slope).slopes[:] = 1
    group_sizes = np.ones(layout.size, np.int64)
    sizes = layout.split_vector(group_sizes)
    # One step size per warp keeps its high-frequency terms small.
    sizes.shared_warps[:] = sizes.kernel_warps[:] = sizes.kernel_warps.shape[-1]
    rates, precisions = (
        layout.fill_vector(**{name: pair[index] for name, pair in _RATES_AND_PRECISIONS.items()})
        for index in (0, 1)
    )
    shrinkage, n_columns = precisions * regularization, len(layout.knots)
    for name in ("shared_amplitudes", "kernel_amplitudes"):  # these are summed over the columns
        getattr(layout.split_vector(shrinkage), name)[:] *= n_columns
        getattr(layout.split_vector(rates), name)[:] /= np.sqrt(n_columns)
    return _AdamState(
        vector.copy(), gradient, prior, shrinkage, rates, is_slope, group_sizes, first, second
    )


@compiled()
def _run_step(
    adam: _AdamState,
    model: tuple,
    grad: Parameters,
    rows: GridRows,
    points: np.ndarray,
    draws: tuple[float, float, float],
    size: int,
    rate: float,
    step: int,
    error_scale: float,
) -> tuple[np.ndarray, float]:
    """Train on one batch of `size` rows. Return their indices and their leave-one-out error."""
    params, constants, knots, basis = model
    batch = _sample_neighbors(points, size, draws)
    positions = np.empty((size, len(knots)), np.uint16)
    y, weights = np.empty(size), np.empty(size)
    for i, row in enumerate(batch):
        y[i], weights[i] = rows.y[row], rows.weights[row]
        for j in range(len(knots)):
            positions[i, j] = rows.positions[row, j]
    error = compute_batch_gradient(
        params, constants, knots, basis, positions, y, weights, error_scale, grad
    )
    _apply_adam(adam, 0.5 / size, rate, step)
    return batch, error


@compiled(_nrt=False)
def _apply_adam(adam: _AdamState, scale: float, rate: float, step: int) -> None:
    vector, gradient, prior, shrinkage, rates, is_slope, group_sizes, first, second = adam
    for i in range(len(vector)):
        deviation = vector[i] - prior[i]
        # The prior on a slope is one-sided, so that an uninformative column can vanish.
        penalty = max(deviation + 1, 0.0) if is_slope[i] else deviation
        gradient[i] = scale * gradient[i] + shrinkage[i] * penalty
    rate *= min(1, step / 3) * np.sqrt(1 - _BETA_2**step) / (1 - _BETA_1**step)
    start = 0
    while start < len(vector):
        group, squares = range(start, start + group_sizes[start]), 0.0
        for i in group:
            squares += gradient[i] * gradient[i]
        second[start] += (1 - _BETA_2) * (squares / group_sizes[start] - second[start])
        step_size = rate * rates[start] / (np.sqrt(second[start]) + 1e-5)
        for i in group:
            first[i] += (1 - _BETA_1) * (gradient[i] - first[i])
            value = max(vector[i] - step_size * first[i], prior[i] - _MAX_DEVIATION)
            vector[i] = min(value, prior[i] + _MAX_DEVIATION)
        start += group_sizes[start]


@compiled()
def _sample_neighbors(points: np.ndarray, size: int, draws: tuple) -> np.ndarray:
    """Return the `size` rows nearest a random one, at times from a subsample, for longer ranges."""
    n_rows, exponent = points.shape[1], draws[0] ** _SUBSAMPLING_EXPONENT
    n_candidates = min(max(size, int(size * (n_rows / size) ** exponent)), n_rows)
    first, anchor = int(draws[1] * (n_rows - n_candidates + 1)), int(draws[2] * n_rows)
    distances = np.empty(n_candidates, np.float32)
    sum_differences(points, anchor, points, first, np.bool_(False), distances)
    # The bits of non-negative floats sort as the floats do.
    return _select_smallest(distances.view(np.int32), size, first)


@compiled()
def _select_smallest(keys: np.ndarray, count: int, offset: int) -> np.ndarray:
    """Return the ascending indices of the `count` smallest non-negative `keys`, plus `offset`."""
    limit, n_below = np.int32(0), 0
    for bit in range(30, -1, -1):  # Counting is vectorized, unlike a quickselect.
        candidate, n_smaller = np.int32(limit | 1 << bit), 0
        for i in range(len(keys)):
            n_smaller += keys[i] < candidate
        if n_smaller <= count:
            limit, n_below = candidate, n_smaller
        if n_smaller == count:
            break
    out, size, n_ties = np.empty(count, np.int64), 0, count - n_below
    for i in range(len(keys)):
        if size < count and (keys[i] < limit or (keys[i] == limit and n_ties > 0)):
            out[size], size, n_ties = offset + i, size + 1, n_ties - (keys[i] == limit)
    return out
