"""The parameters of a `Mixture` as one vector, and the gradient of its loss on a batch of rows.

The gradient is one compiled function: as many short NumPy calls, it was slower on two threads than
on one, because of the GIL. `np.bool_` and `np.int64` keep Numba from specializing on literals.
"""

from typing import NamedTuple

import numpy as np

from cookoff.compilation import compiled
from cookoff.kernels import cholesky
from cookoff.kernels.functions import KERNELS, VARIANCE, add_covariance_gradient
from cookoff.kernels.mixture import (
    MAX_LOG_AMPLITUDE,
    N_SEGMENTS,
    Grid,
    Layers,
    Mixture,
    accumulate_table_gradient,
    add_product,
    run_layers,
    stack_kernel_constants,
    sum_kernels,
)

#: The minimum noise, as a fraction of the signal variance, that float32 can factorize.
NOISE_FLOOR = 4e-6
# The weight of the leave-one-out error relative to the likelihood.
_LOO_WEIGHT = 3.0
_MAX_SHEARED_COLUMNS = 32
_N_AMPLITUDE_TERMS = 3
# The standard deviation of the initial log slopes, which diversifies equal kernels and trials.
_INITIAL_SLOPE_STD = 0.5
_ORDERS = np.arange(1, N_SEGMENTS)[:, None]
# A warp's log slope is a cosine series over the segments, with damped high frequencies.
_COSINES = np.cos(np.pi * _ORDERS * (np.arange(N_SEGMENTS) + 0.5) / N_SEGMENTS) / np.sqrt(_ORDERS)

_gemm = cholesky.load_routine("blas", "gemm", "TN")
_vectorized = compiled(fastmath={"reassoc", "contract", "nsz"})


class Parameters(NamedTuple):
    """Views into a parameter vector. All but the last three are on a log scale.

    A warp or an amplitude is a cosine series, whose coefficients are a shared term plus a term per
    kernel.
    """

    noise: np.ndarray
    variances: np.ndarray
    slopes: np.ndarray
    shared_warps: np.ndarray
    kernel_warps: np.ndarray
    shared_amplitudes: np.ndarray
    kernel_amplitudes: np.ndarray
    shears: np.ndarray
    hidden_weights: np.ndarray
    output_weights: np.ndarray


class ParameterLayout:
    """Maps a flat parameter vector to a `Mixture`.

    Axis-aligned `kernels` must come last. Unless `heteroscedastic`, every amplitude is 1.
    """

    def __init__(
        self, grid: Grid, kernels: tuple[str, ...], n_units: int, *, heteroscedastic: bool = False
    ) -> None:
        self.kernels, self.knots = kernels, np.array(grid.knots, order="C")
        #: With unit variances.
        self.kernel_constants = stack_kernel_constants(kernels, np.ones(len(kernels)))
        n_terms = _N_AMPLITUDE_TERMS * heteroscedastic
        n_segments = np.maximum((np.diff(grid.knots) > 0).sum(axis=1), 1)
        fractions = np.minimum(np.arange(N_SEGMENTS + 1) / n_segments[:, None], 1)[:, None]
        #: The cosines over each column's non-empty segments, of shape (columns, terms, knots).
        self.amplitude_basis = np.cos(np.pi * _ORDERS[:n_terms] * fractions) / _ORDERS[:n_terms]
        n, d = len(kernels), len(grid.columns)
        n_isotropic = sum(not KERNELS[kernel].is_l1 for kernel in kernels)
        self._shapes = [  # in the order of `Parameters`
            (1,),
            (n,),
            (n, d),
            (d, len(_COSINES)),
            (n, d, len(_COSINES)),
            (d, n_terms),
            (n + 1, d, n_terms),
            (n_isotropic * (d <= _MAX_SHEARED_COLUMNS), d, d),
            (n_units, d + 1),
            (n_isotropic, d, n_units),
        ]
        self._sizes = [int(np.prod(shape)) for shape in self._shapes]
        stops = np.cumsum(self._sizes).tolist()
        self._slices = list(map(slice, [0, *stops[:-1]], stops, strict=True))
        self.size = stops[-1]

    def split_vector(self, vector: np.ndarray) -> Parameters:
        fields = zip(self._slices, self._shapes, strict=True)
        return Parameters(*(vector[indices].reshape(shape) for indices, shape in fields))

    def fill_vector(self, **values: float) -> np.ndarray:
        """Return a vector with one value for each field of `Parameters`."""
        return np.repeat([float(values[name]) for name in Parameters._fields], self._sizes)

    def init_vector(self, rng: np.random.Generator) -> np.ndarray:
        """Give the first kernel most variance, and each later one with its norm half the range."""
        vector = np.zeros(self.size)
        params, d = self.split_vector(vector), len(self.knots)
        params.noise[:], params.variances[:] = np.log(0.08), np.log(0.3)
        params.variances[0] = np.log(0.7)
        for c, kernel in enumerate(self.kernels):
            is_l1 = KERNELS[kernel].is_l1
            n_earlier = sum(KERNELS[other].is_l1 == is_l1 for other in self.kernels[:c])
            params.slopes[c] = np.log((0.7 / d if is_l1 else 0.6 / np.sqrt(d)) * 2**n_earlier)
        params.slopes[:] += _INITIAL_SLOPE_STD * rng.normal(size=params.slopes.shape)
        weights = params.hidden_weights
        weights[:] = rng.normal(size=weights.shape) * [*[d**-0.5] * d, 0.5]
        return vector

    def get_noise_variance(self, vector: np.ndarray) -> float:
        return float(np.exp(self.split_vector(vector).noise[0]))

    def build_mixture(self, vector: np.ndarray) -> Mixture:
        params = self.split_vector(vector)
        warp_tables = _build_warp_tables(params, self.knots)[0]
        amplitude_tables = _build_amplitude_tables(params, self.amplitude_basis)
        arrays = np.exp(params.variances), warp_tables, *params[-3:], amplitude_tables
        return Mixture(self.kernels, *(array.astype(np.float32) for array in arrays))


@compiled(fastmath={"contract"})
def _build_warp_tables(params: Parameters, knots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `Mixture.warp_tables`, and each warp's increment over each segment."""
    n, d = params.slopes.shape
    tables = np.empty((n + 1, d, N_SEGMENTS + 1), np.float32)
    increments = np.zeros((n, d, N_SEGMENTS))
    for j in range(d):
        for knot in range(N_SEGMENTS + 1):
            tables[n, j, knot] = knots[j, knot]
        for c in range(n):
            steps = increments[c, j]
            for order in range(len(_COSINES)):
                coefficient = params.shared_warps[j, order] + params.kernel_warps[c, j, order]
                for segment in range(N_SEGMENTS):
                    steps[segment] += coefficient * _COSINES[order, segment]
            value = 0.0
            for segment in range(N_SEGMENTS):
                width = knots[j, segment + 1] - knots[j, segment]
                steps[segment] = width and width * np.exp(params.slopes[c, j] + steps[segment])
                value -= steps[segment] / 2
            tables[c, j, 0] = value
            for segment in range(N_SEGMENTS):
                value += steps[segment]
                tables[c, j, segment + 1] = value
    return tables, increments


@compiled(fastmath={"contract"})
def _build_amplitude_tables(params: Parameters, basis: np.ndarray) -> np.ndarray:
    n, d, n_terms = params.kernel_amplitudes.shape
    tables = np.zeros((n, d, N_SEGMENTS + 1), np.float32)
    for c in range(n):
        for j in range(d):
            for order in range(n_terms):
                weight = params.shared_amplitudes[j, order] + params.kernel_amplitudes[c, j, order]
                for knot in range(N_SEGMENTS + 1):
                    tables[c, j, knot] += weight * basis[j, order, knot]
    return tables


@compiled()
def compute_batch_gradient(
    params: Parameters,
    constants: np.ndarray,
    knots: np.ndarray,
    amplitude_basis: np.ndarray,
    positions: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    error_scale: float,
    grad: Parameters,
) -> float:
    """Write twice the gradient of the loss to `grad`. Return the mean squared leave-one-out error.

    The loss is the negative log likelihood plus a multiple of the squared leave-one-out errors,
    divided by `error_scale` or, if that is 0, by their mean. The likelihood has the less noisy
    gradient, and the errors are what the search scores.
    """
    n, constants = len(constants), constants.copy()
    warp_tables, increments = _build_warp_tables(params, knots)
    shears = params.shears.astype(np.float32)
    hidden_weights = params.hidden_weights.astype(np.float32)
    output_weights = params.output_weights.astype(np.float32)
    tables = _build_amplitude_tables(params, amplitude_basis)
    layers = run_layers(positions, warp_tables, tables, shears, hidden_weights, output_weights)
    # What each kernel's noise floor, and lastly the noise, adds to the diagonal.
    diagonal, noise = np.empty((n + 1, len(y))), np.exp(params.noise[0])
    for c in range(n):
        constants[c, VARIANCE] = np.exp(params.variances[c])
        for i in range(len(y)):
            diagonal[c, i] = NOISE_FLOOR * constants[c, VARIANCE] * layers.amplitudes[c, i] ** 2
    for i in range(len(y)):
        diagonal[n, i] = noise * layers.amplitudes[n, i] ** 2 / weights[i]

    jitter = 0.0
    while True:
        R = sum_kernels(constants, layers.points, layers.points, np.bool_(True))
        for i in range(len(y)):
            R[i, i] += diagonal[:, i].sum() + jitter * R[i, i]
        if cholesky.factorize_rows(R, np.int64(0), len(R)):
            break
        jitter = cholesky.increase_jitter(jitter, R)
    grad_K, error = _compute_covariance_gradient(R, y, weights, error_scale)

    grad_points, scratch = np.zeros_like(layers.warped), np.empty(len(y), np.float32)
    grad_logs = np.empty((n + 1, len(y)), np.float32)
    for c in range(n + 1):
        for i in range(len(y)):
            grad_logs[c, i] = 2 * grad_K[i, i] * diagonal[c, i]
    for c in range(n):
        Z, amplitudes, grad_Z = layers.points[c, :-1], layers.amplitudes[c], grad_points[c]
        add_covariance_gradient(Z, amplitudes, constants[c], grad_K, grad_Z, grad_logs[c], scratch)
    _backpropagate_amplitudes(positions, layers.amplitudes, grad_logs, amplitude_basis, grad)
    _backpropagate_hidden_layer(layers, output_weights, grad_points, grad)
    _backpropagate_shears(layers, shears, grad_points, grad)
    _backpropagate_warps(accumulate_table_gradient(positions, grad_points), increments, grad)
    return error


@_vectorized
def _compute_covariance_gradient(
    R: np.ndarray, y: np.ndarray, weights: np.ndarray, error_scale: float
) -> tuple[np.ndarray, float]:
    """Return the upper triangle of twice the gradient by K, and the leave-one-out error.

    With P = K⁻¹ and a = Py, row i's leave-one-out residual is aᵢ / Pᵢᵢ. R is overwritten.
    """
    n, a, upper = len(y), cholesky.solve(R, y), cholesky.invert(R)
    P, u, error = R, np.zeros(n, np.float32), 1e-12
    _copy_symmetric(upper, P)
    for i in range(n):
        error += weights[i] * (a[i] / P[i, i]) ** 2 / n
    for i in range(n):
        row, residual = P[i], a[i] / P[i, i]
        factor = np.float32(weights[i] * residual / row[i] * _LOO_WEIGHT / (error_scale or error))
        scale = np.sqrt(factor * residual)
        for j in range(n):
            u[j] += factor * row[j]
            row[j] *= scale
    cholesky.add_gram(upper, P, 2.0)
    for i in range(n):
        row, a_i, sum_i = upper[i], a[i], a[i] + u[i]
        for j in range(n):
            row[j] -= sum_i * a[j] + a_i * u[j]  # aaᵀ + uaᵀ + auᵀ
    return upper, error


@compiled(_nrt=False)
def _copy_symmetric(upper: np.ndarray, out: np.ndarray) -> None:
    """Fill `out` with the symmetric matrix whose upper triangle is that of `upper`."""
    for i in range(len(out)):
        row, source = out[i], upper[i]
        for j in range(len(row)):
            row[j] = source[j]
        for j in range(i):
            row[j] = upper[j, i]


@compiled()
def _multiply_transposed(A: np.ndarray, B: np.ndarray, out: np.ndarray) -> None:
    """Write ABᵀ to the first columns of `out`."""
    product = np.empty((len(A), len(B)), np.float32)
    _gemm((len(B), len(A), A.shape[1], 1.0, B, A, 0.0, product))
    for i in range(len(A)):
        for j in range(len(B)):
            out[i, j] = product[i, j]


@_vectorized
def _backpropagate_amplitudes(
    positions: np.ndarray,
    amplitudes: np.ndarray,
    grad_logs: np.ndarray,
    basis: np.ndarray,
    grad: Parameters,
) -> None:
    n, d, n_terms = grad.kernel_amplitudes.shape
    grad_terms = np.empty((n, d, len(positions)), np.float32)
    for c in range(n):
        total = 0.0
        for i in range(len(positions)):
            total += grad_logs[c, i]
            grad_sum = grad_logs[c, i] * (1 - (np.log(amplitudes[c, i]) / MAX_LOG_AMPLITUDE) ** 2)
            for j in range(d):
                grad_terms[c, j, i] = grad_sum
        # Scaling a variance is the same as scaling all its amplitudes by the square root.
        if c < n - 1:
            grad.variances[c] = total / 2
        else:
            grad.noise[0] = total / 2
    grad_tables = accumulate_table_gradient(positions, grad_terms)
    for j in range(d):
        for order in range(n_terms):
            grad.shared_amplitudes[j, order] = 0
            for c in range(n):
                total = 0.0
                for knot in range(N_SEGMENTS + 1):
                    total += grad_tables[c, j, knot] * basis[j, order, knot]
                grad.kernel_amplitudes[c, j, order] = total
                grad.shared_amplitudes[j, order] += total


@_vectorized
def _backpropagate_hidden_layer(
    layers: Layers, output_weights: np.ndarray, grad_points: np.ndarray, grad: Parameters
) -> None:
    hidden, grad_sums = layers.hidden, np.zeros_like(layers.hidden)
    for c in range(len(output_weights)):
        _multiply_transposed(grad_points[c], hidden, grad.output_weights[c])
        add_product(output_weights[c], grad_points[c], grad_sums, np.bool_(True))
    for unit in range(len(hidden)):
        total = np.float32(0)
        for i in range(hidden.shape[1]):
            grad_sums[unit, i] *= np.float32(1) - hidden[unit, i] * hidden[unit, i]
            total += grad_sums[unit, i]
        grad.hidden_weights[unit, -1] = total
    _multiply_transposed(grad_sums, layers.inputs, grad.hidden_weights)


@compiled()
def _backpropagate_shears(
    layers: Layers, shears: np.ndarray, grad_points: np.ndarray, grad: Parameters
) -> None:
    """Also turn `grad_points` into the gradient by `layers.warped`."""
    for c in range(len(shears)):
        _multiply_transposed(grad_points[c], layers.warped[c], grad.shears[c])
        add_product(shears[c], grad_points[c].copy(), grad_points[c], np.bool_(True))


@_vectorized
def _backpropagate_warps(grad_tables: np.ndarray, increments: np.ndarray, grad: Parameters) -> None:
    """The loss is shift-invariant, so an increment acts only by raising the knots after it."""
    grad_log_slopes = np.empty(N_SEGMENTS)
    for j in range(increments.shape[1]):
        for order in range(len(_COSINES)):
            grad.shared_warps[j, order] = 0
        for c in range(len(increments)):
            cumulative = grad.slopes[c, j] = 0.0
            for segment in range(N_SEGMENTS):
                cumulative += grad_tables[c, j, segment]
                grad_log_slopes[segment] = -cumulative * increments[c, j, segment]
                grad.slopes[c, j] += grad_log_slopes[segment]
            for order in range(len(_COSINES)):
                total = 0.0
                for segment in range(N_SEGMENTS):
                    total += grad_log_slopes[segment] * _COSINES[order, segment]
                grad.kernel_warps[c, j, order] = total
                grad.shared_warps[j, order] += total
