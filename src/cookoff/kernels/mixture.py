"""The covariance of the "gp" family: a sum of kernels, each on a learned map of the columns.

A row is first quantized to one 16-bit position per column, on a grid of knots. The maps are
piecewise-linear tables over those knots.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from cookoff.compilation import compiled
from cookoff.kernels.functions import (
    add_covariance,
    as_writable,
    compute_negative_exp,
    make_kernel_constants,
    split_rows,
)

N_SEGMENTS = 24
_STEP_BITS = 11
#: A position is a segment's index times this, plus the number of steps along the segment.
N_STEPS = 1 << _STEP_BITS
#: Bounds the factor by which an unusual row's prediction can be magnified.
MAX_LOG_AMPLITUDE = 2.5
_SAMPLE_ROWS = 4096
# Knots interpolate between quantiles (0) and even spacing (1), so that the tails get some.
_EVEN_SPACING_WEIGHT = 0.25
# The prior variance of a constant term, which gives each neighborhood its own mean.
_CONSTANT_VARIANCE = 0.1
_FLOATS_PER_CACHE_LINE = 16
_EMBEDDING_BLOCK_ROWS = 96


@dataclass(frozen=True)
class Grid:
    """Quantizes the `columns` of a matrix. Values beyond the outer knots are clipped."""

    columns: np.ndarray
    #: `N_SEGMENTS + 1` per column, ascending. The last repeats if there are fewer distinct values.
    knots: np.ndarray

    @classmethod
    def fit(cls, matrices: list[np.ndarray], columns: np.ndarray) -> Self:
        """Fit the knots to the rows of all `matrices`, which are too large to concatenate."""
        step = -(-sum(map(len, matrices)) // _SAMPLE_ROWS)
        sample = np.vstack([X[::step, columns] for X in matrices])
        extremes = np.array([f(X, axis=0)[columns] for X in matrices for f in (np.min, np.max)])
        minima, maxima = extremes.min(axis=0), extremes.max(axis=0)
        knots = np.repeat(maxima[:, None], N_SEGMENTS + 1, axis=1)
        for row, values in zip(knots, np.sort(np.vstack([sample, minima, maxima]).T), strict=True):
            selected = np.unique(values)
            if len(selected) > len(row):
                linear = (values - values[0]) / (values[-1] - values[0])
                ranks = np.linspace(0, 1, len(values))
                mixed = _EVEN_SPACING_WEIGHT * linear + (1 - _EVEN_SPACING_WEIGHT) * ranks
                indices = np.searchsorted(mixed[:-1], np.linspace(0, 1, len(row)))
                selected = np.unique(values[indices])
            row[: len(selected)] = selected
        return cls(columns.astype(np.int64), knots)

    def locate_rows(self, X: np.ndarray) -> np.ndarray:
        """Return the positions of the rows of `X`, of shape (rows, len(columns))."""
        out = np.empty((len(X), len(self.columns)), np.uint16)
        for block in split_rows(len(X), len(self.columns)):
            _locate(np.take(X[block], self.columns, axis=1), as_writable(self.knots), out[block])
        return out


class Layers(NamedTuple):
    """The intermediate results of mapping rows to points, with rows along the last axis."""

    inputs: np.ndarray
    warped: np.ndarray
    hidden: np.ndarray
    points: np.ndarray
    amplitudes: np.ndarray


class PickleWithoutCachesMixin:
    """Omits private attributes, which are large caches that a memory map would make read-only."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}


@dataclass(frozen=True)
class Mixture(PickleWithoutCachesMixin):
    """Kernel c takes the points `warped[c] + shears[c] @ warped[c] + output_weights[c] @ hidden`.

    `warped[c]` is an increasing piecewise-linear function of each column, whose slope is an inverse
    length scale, and `hidden` is one tanh layer on the unwarped inputs. `shears` and
    `output_weights` may cover only the first kernels, so that the last ones stay axis-aligned.

    The standard deviation of each kernel, and of the noise, is multiplied by an amplitude that
    depends on the row. A point has its amplitude as its last coordinate.
    """

    kernels: tuple[str, ...]
    variances: np.ndarray
    #: Values at the knots, of shape (kernels + 1, columns, knots). The last table is the identity.
    warp_tables: np.ndarray
    shears: np.ndarray
    #: Of shape (units, columns + 1), with the biases last.
    hidden_weights: np.ndarray
    output_weights: np.ndarray
    #: Like `warp_tables`. Their sum over the columns gives log amplitudes; the last is the noise's.
    amplitude_tables: np.ndarray

    @cached_property
    def _constants(self) -> np.ndarray:
        return stack_kernel_constants(self.kernels, self.variances)

    @cached_property
    def _weights(self) -> tuple[np.ndarray, ...]:
        """The matrices are float64, so that a row's point does not depend on its batch."""
        matrices = self.shears, self.hidden_weights, self.output_weights
        tables = as_writable(self.warp_tables), as_writable(self.amplitude_tables)
        return *tables, *(np.array(matrix, np.float64, order="C") for matrix in matrices)

    def compute_layers(self, positions: np.ndarray) -> Layers:
        return run_layers(as_writable(positions), *self._weights)

    def compute_points(self, positions: np.ndarray) -> np.ndarray:
        """Return float32 points of shape (kernels, columns + 1, rows)."""
        return self.compute_layers(positions).points.astype(np.float32)

    def compute_embeddings(self, positions: np.ndarray) -> np.ndarray:
        """Return the same points by row, of shape (rows, kernels, columns + 1)."""
        out = np.empty((len(positions), len(self.kernels), positions.shape[1] + 1), np.float32)
        _fill_embeddings(as_writable(positions), self._weights, out)
        return out

    def compute_signal_variances(self, points: np.ndarray) -> np.ndarray:
        return self.variances @ points[:, -1] ** 2

    def compute_covariance(self, A: np.ndarray, B: np.ndarray | None = None) -> np.ndarray:
        """Return the covariances between the points A and B; without B, A's upper triangle."""
        A = as_writable(A)
        return sum_kernels(self._constants, A, A if B is None else as_writable(B), B is None)

    def compute_kernel_sum(
        self, A: np.ndarray, B: np.ndarray, coefficients: np.ndarray
    ) -> np.ndarray:
        """Return `compute_covariance(A, B) @ coefficients`, one block of rows at a time."""
        out = np.empty(A.shape[2])
        for block in split_rows(len(out), len(coefficients)):
            out[block] = np.vecdot(self.compute_covariance(A[..., block], B), coefficients)
        return out


def stack_kernel_constants(kernels: tuple[str, ...], variances: np.ndarray) -> np.ndarray:
    pairs = zip(kernels, variances, strict=True)
    return np.array([make_kernel_constants(*pair, np.float32) for pair in pairs])


def gather_points(embeddings: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return `embeddings[rows]` in the layout of `Mixture.compute_points`."""
    out = np.empty((*embeddings.shape[1:], len(rows)), np.float32)
    width = embeddings.shape[1] * embeddings.shape[2]
    _gather_transposed(embeddings.reshape(-1, width), rows.astype(np.int64), out.reshape(width, -1))
    return out


def project_embeddings(embeddings: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Return coordinates, of shape (rows, dimensions), in which correlated rows are close."""
    out = np.empty((len(embeddings), axes.shape[1]), np.float32)
    for block in split_rows(len(out), len(axes)):
        out[block] = embeddings[block, :, :-1].reshape(-1, len(axes)) @ axes
    return out


@compiled()
def _locate(X: np.ndarray, knots: np.ndarray, out: np.ndarray) -> None:
    for i in range(X.shape[0]):
        for j in range(X.shape[1]):
            x, last, segment = X[i, j], knots[j, N_SEGMENTS], 0
            for k in range(1, N_SEGMENTS):
                segment += (knots[j, k] <= x) & (knots[j, k] < last)
            fraction = (x - knots[j, segment]) / (knots[j, segment + 1] - knots[j, segment])
            fraction = (fraction if fraction < 1 else 1.0) if fraction > 0 else 0.0
            out[i, j] = segment * N_STEPS + np.int64(fraction * (N_STEPS - 1) + 0.5)


@compiled(fastmath={"contract"})
def interpolate_tables(positions: np.ndarray, tables: np.ndarray) -> np.ndarray:
    """Map `tables` of shape (tables, columns, knots) to values of shape (tables, columns, rows)."""
    out = np.empty((len(tables), positions.shape[1], len(positions)), np.float32)
    for j in range(positions.shape[1]):
        for i in range(positions.shape[0]):
            segment = np.uint64(positions[i, j] >> _STEP_BITS)
            fraction = (positions[i, j] & (N_STEPS - 1)) * (1 / (N_STEPS - 1))
            for t in range(len(tables)):
                low = tables[t, j, segment]
                out[t, j, i] = low + fraction * (tables[t, j, segment + np.uint64(1)] - low)
    return out


@compiled(fastmath={"reassoc", "contract", "nsz"})
def accumulate_table_gradient(positions: np.ndarray, grad_values: np.ndarray) -> np.ndarray:
    """Turn a gradient by the result of `interpolate_tables` into a gradient by the tables."""
    out = np.zeros((len(grad_values), positions.shape[1], N_SEGMENTS + 1))
    for i in range(positions.shape[0]):
        for j in range(positions.shape[1]):
            segment = np.uint64(positions[i, j] >> _STEP_BITS)
            fraction = (positions[i, j] & (N_STEPS - 1)) * (1 / (N_STEPS - 1))
            for t in range(len(grad_values)):
                out[t, j, segment] += (1 - fraction) * grad_values[t, j, i]
                out[t, j, segment + np.uint64(1)] += fraction * grad_values[t, j, i]
    return out


@compiled()
def sum_kernels(constants: np.ndarray, A: np.ndarray, B: np.ndarray, upper: bool) -> np.ndarray:
    out = np.full((A.shape[2], B.shape[2]), _CONSTANT_VARIANCE, np.float32)
    scratch = np.empty(B.shape[2], np.float32)
    for c in range(len(constants)):
        add_covariance(A[c, :-1], B[c, :-1], A[c, -1], B[c, -1], constants[c], upper, out, scratch)
    return out


@compiled(fastmath={"contract"}, _nrt=False)
def add_product(A: np.ndarray, B: np.ndarray, out: np.ndarray, transpose: bool) -> None:
    """Add A @ B, or Aᵀ @ B, to `out`. With BLAS, prediction would have to import SciPy."""
    for i in range(len(out)):
        row = out[i]
        for k in range(len(B)):
            factor, other = A[k, i] if transpose else A[i, k], B[k]
            for j in range(len(row)):
                row[j] += factor * other[j]


@compiled(fastmath={"contract"})
def _compute_tanh(x: float, one: float) -> float:
    """Use only arithmetic that can be vectorized. `one` has the dtype of `x`."""
    decay = compute_negative_exp(abs(x + x))
    magnitude = (one - decay) / (one + decay)
    return -magnitude if x < 0 else magnitude


@compiled(fastmath={"contract"})
def compute_amplitudes(positions: np.ndarray, tables: np.ndarray) -> np.ndarray:
    """Return amplitudes of shape (kernels + 1, rows). The last are those of the noise."""
    terms = interpolate_tables(positions, tables)
    out = np.zeros((len(tables), len(positions)), np.float32)
    for c in range(len(tables)):
        for j in range(terms.shape[1]):
            for i in range(len(positions)):
                out[c, i] += terms[c, j, i]
        for i in range(len(positions)):
            bounded = _compute_tanh(out[c, i] / MAX_LOG_AMPLITUDE, 1.0)
            out[c, i] = np.exp(MAX_LOG_AMPLITUDE * bounded)
    return out


@compiled(fastmath={"contract"})
def run_layers(
    positions: np.ndarray,
    warp_tables: np.ndarray,
    amplitude_tables: np.ndarray,
    shears: np.ndarray,
    hidden_weights: np.ndarray,
    output_weights: np.ndarray,
) -> Layers:
    """Compute the layers of a `Mixture`, in the dtype of the last three arguments."""
    dtype = hidden_weights.dtype
    values, one = interpolate_tables(positions, warp_tables).astype(dtype), dtype.type(1)
    inputs, warped, d = values[-1], values[:-1], positions.shape[1]
    points = np.empty((len(warped), d + 1, len(positions)), dtype)
    amplitudes = compute_amplitudes(positions, amplitude_tables)
    for c in range(len(points)):
        for j in range(d + 1):
            for i in range(len(positions)):
                points[c, j, i] = warped[c, j, i] if j < d else amplitudes[c, i]
    # A literal False would compile `add_product` a second time.
    hidden, transpose = np.zeros((len(hidden_weights), len(positions)), dtype), np.bool_(False)
    add_product(hidden_weights, inputs, hidden, transpose)
    for unit in range(len(hidden_weights)):
        row, bias = hidden[unit], hidden_weights[unit, -1]
        for i in range(len(row)):
            row[i] = _compute_tanh(row[i] + bias, one)
    for c in range(len(shears)):
        add_product(shears[c], warped[c], points[c, :d], transpose)
    for c in range(len(output_weights)):
        add_product(output_weights[c], hidden, points[c, :d], transpose)
    return Layers(inputs, warped, hidden, points, amplitudes)


@compiled()
def _fill_embeddings(positions: np.ndarray, weights: tuple, out: np.ndarray) -> None:
    for start in range(0, len(out), _EMBEDDING_BLOCK_ROWS):
        block = positions[start : start + _EMBEDDING_BLOCK_ROWS]
        points = run_layers(block, *weights).points
        for i in range(len(block)):
            for c in range(out.shape[1]):
                for j in range(out.shape[2]):
                    out[start + i, c, j] = points[c, j, i]


@compiled(_nrt=False)
def _gather_transposed(table: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    """Write `table[rows].T` one cache line of `out` at a time, which NumPy does not do."""
    for start in range(0, len(rows), _FLOATS_PER_CACHE_LINE):
        for column in range(len(out)):
            for i in range(start, min(start + _FLOATS_PER_CACHE_LINE, len(rows))):
                out[column, np.uint64(i)] = table[np.uint64(rows[np.uint64(i)]), column]
