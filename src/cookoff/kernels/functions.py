"""Kernel functions and distances between scaled rows, in float32 or float64.

"Points" are arrays of shape (columns, rows), so that every inner loop is contiguous. Distances are
sums of differences, never |a|² + |b|² − 2ab, whose rounding error would dominate a rough kernel.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from cookoff.compilation import compiled

#: The index of the variance in `make_kernel_constants`.
VARIANCE = 5
_BLOCK_ENTRIES = 1 << 17  # a temporary block of covariances stays in cache
# The rows of a triangle start at a multiple of this, so that vector loops have no scalar tail.
_ALIGNMENT = 64
# Every kernel is 0 here. Clipping distances keeps an overflow from becoming NaN.
_MAX_DISTANCE = 1e6
# These loops allocate nothing, so their many slices need no reference counting.
_vectorized = compiled(fastmath={"reassoc", "contract", "nsz", "arcp"}, _nrt=False)


class Kernel(NamedTuple):
    """k = (1 + linear·r + quadratic·r²)·exp(−r), where r is `scale·s` or its square root.

    s is the sum of the squared differences of two points or, if `is_l1`, of the absolute ones.
    """

    scale: float
    has_sqrt: bool = False
    is_l1: bool = False
    linear: float = 0.0
    quadratic: float = 0.0


#: Model files store indices into this table, so new kernels go at the end.
KERNELS = {
    "rbf": Kernel(0.5),
    "matern12": Kernel(1.0, has_sqrt=True),
    "matern32": Kernel(3.0, has_sqrt=True, linear=1.0),
    "matern52": Kernel(5.0, has_sqrt=True, linear=1.0, quadratic=1 / 3),
    # A product of one Matérn 1/2 kernel per column. Like a tree, it is axis-aligned.
    "laplace": Kernel(1.0, is_l1=True),
}


@intrinsic
def compute_negative_exp(_context: Any, x: Any) -> Any:
    """Return exp(−x) for x ≥ 0, in arithmetic that LLVM can vectorize, unlike a call to libm."""
    # The exponent limit keeps the product of two results from being subnormal, which is slow.
    degree, n_mantissa_bits, bias, limit = (
        (6, 23, 127, 60) if x.bitwidth == 32 else (12, 52, 1023, 500)
    )

    def generate(_target: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        real, integer = arguments[0].type, ir.IntType(x.bitwidth)
        power = builder.fmul(arguments[0], real(-1 / math.log(2)))
        power = builder.select(builder.fcmp_ordered(">", power, real(-limit)), power, real(-limit))
        rounded = builder.call(builder.module.declare_intrinsic("llvm.rint", [real]), [power])
        remainder = builder.fsub(power, rounded)
        series = real(math.log(2) ** degree / math.factorial(degree))
        for order in reversed(range(degree)):
            coefficient = real(math.log(2) ** order / math.factorial(order))
            product = builder.fmul(series, remainder, flags=["contract"])
            series = builder.fadd(product, coefficient, flags=["contract"])
        exponent = builder.add(builder.fptosi(rounded, integer), integer(bias))
        power_of_two = builder.bitcast(builder.shl(exponent, integer(n_mantissa_bits)), real)
        return builder.fmul(series, power_of_two)

    return x(x), generate


@_vectorized
def sum_differences(
    A: np.ndarray, i: int, B: np.ndarray, start: int, is_l1: bool, sums: np.ndarray
) -> None:
    """Fill `sums` with the squared or L1 distances from point `i` of A to `B[:, start:]`."""
    for j in range(len(sums)):
        sums[j] = 0
    remainder = len(A) % 4
    for k in range(remainder, len(A), 4):  # four columns per load and store of the sums
        a0, a1, a2, a3 = A[k, i], A[k + 1, i], A[k + 2, i], A[k + 3, i]
        b0, b1, b2, b3 = B[k, start:], B[k + 1, start:], B[k + 2, start:], B[k + 3, start:]
        for j in range(len(sums)):
            d0, d1, d2, d3 = b0[j] - a0, b1[j] - a1, b2[j] - a2, b3[j] - a3
            if is_l1:
                sums[j] += abs(d0) + abs(d1) + abs(d2) + abs(d3)
            else:
                sums[j] += d0 * d0 + d1 * d1 + d2 * d2 + d3 * d3
    for column in range(remainder):
        a, b = A[column, i], B[column, start:]
        for j in range(len(sums)):
            difference = b[j] - a
            sums[j] += abs(difference) if is_l1 else difference * difference


@_vectorized
def add_covariance(
    A: np.ndarray,
    B: np.ndarray,
    amplitudes_a: np.ndarray,
    amplitudes_b: np.ndarray,
    constants: np.ndarray,
    upper: bool,
    out: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Add each covariance times the amplitudes of its two points; with `upper`, one triangle."""
    scale, has_sqrt, is_l1 = constants[0], constants[1], constants[2]
    linear, quadratic = constants[3], constants[4]
    variance, one, max_distance = constants[VARIANCE], constants[6], constants[7]
    for i in range(len(out)):
        start = i - i % _ALIGNMENT if upper else 0
        sums, row = scratch[start:], out[i, start:]
        factor, factors = variance * amplitudes_a[i], amplitudes_b[start:]
        sum_differences(A, i, B, start, is_l1 > 0, sums)
        for j in range(len(row)):
            r = scale * sums[j] if sums[j] < max_distance else max_distance
            r = math.sqrt(r) if has_sqrt > 0 else r
            row[j] += (
                factor * factors[j] * (one + r * (linear + r * quadratic)) * compute_negative_exp(r)
            )


@_vectorized
def add_covariance_gradient(
    Z: np.ndarray,
    amplitudes: np.ndarray,
    constants: np.ndarray,
    weights: np.ndarray,
    grad_points: np.ndarray,
    grad_amplitudes: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Add the gradients of `sum(weights * K)` by the points Z and by their log amplitudes."""
    scale, has_sqrt, is_l1 = constants[0], constants[1], constants[2]
    linear, quadratic, variance, one = constants[3], constants[4], constants[VARIANCE], constants[6]
    zero = one - one
    for i in range(len(weights)):
        start = i - i % _ALIGNMENT
        slopes, row = scratch[start:], weights[i, start:]
        sum_differences(Z, i, Z, start, is_l1 > 0, slopes)
        factor, factors, grads = (
            variance * amplitudes[i],
            amplitudes[start:],
            grad_amplitudes[start:],
        )
        row_total = zero
        for j in range(len(row)):
            r = math.sqrt(scale * slopes[j]) if has_sqrt > 0 else scale * slopes[j]
            weight = (
                row[j] * factor * factors[j] * compute_negative_exp(r) if j > i - start else zero
            )
            value = weight * (one + r * (linear + r * quadratic))
            row_total += value
            grads[j] += value + value
            grad_r = weight * (linear + r * (quadratic + quadratic)) - value
            slope = grad_r * scale / (r + r) if has_sqrt > 0 else grad_r * scale
            slopes[j] = slope if r > zero else zero
        grad_amplitudes[i] += 2 * (row_total + weights[i, i] * factor * amplitudes[i])
        for column in range(len(Z)):
            z, others, out = Z[column, i], Z[column, start:], grad_points[column, start:]
            total = zero
            for j in range(len(row)):
                delta = others[j] - z
                if is_l1 > 0:
                    term = slopes[j] if delta > zero else (-slopes[j] if delta < zero else zero)
                else:
                    term = slopes[j] * (delta + delta)
                out[j] += term + term
                total += term
            grad_points[column, i] -= total + total


@_vectorized
def _fill_squared_distances(A: np.ndarray, B: np.ndarray, start: int, out: np.ndarray) -> None:
    for i in range(len(out)):
        # A literal False would compile `sum_differences` a second time.
        sum_differences(A, i, B, start, len(A) < 0, out[i])


def as_points(X: np.ndarray, dtype: Any = np.float64) -> np.ndarray:
    """Return the rows of `X` in the (columns, rows) layout of this module."""
    return np.array(X.T, dtype=dtype, order="C")


def as_writable(array: np.ndarray) -> np.ndarray:
    """Copy a strided or read-only array, whose Numba type would trigger another compilation."""
    return array if array.flags.c_contiguous and array.flags.writeable else array.copy()


def make_kernel_constants(kernel: str, variance: float, dtype: Any) -> np.ndarray:
    """Return a kernel's constants in the dtype of the points, so that no loop widens to float64."""
    return np.array([*KERNELS[kernel], variance, 1.0, _MAX_DISTANCE], dtype=dtype)


def compute_covariance(
    kernel: str, A: np.ndarray, B: np.ndarray | None = None, variance: float = 1.0
) -> np.ndarray:
    """Return the covariances between the points A and B; without B, the upper triangle for A."""
    upper = B is None
    A = as_writable(A)
    B = A if B is None else as_writable(B)
    out, scratch = np.zeros((A.shape[1], B.shape[1]), A.dtype), np.empty(B.shape[1], A.dtype)
    ones = np.ones(max(out.shape), A.dtype)
    constants = make_kernel_constants(kernel, variance, A.dtype)
    add_covariance(A, B, ones, ones, constants, upper, out, scratch)
    return out


def compute_covariance_gradient(
    kernel: str, Z: np.ndarray, variance: float, weights: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return the gradients of `sum(weights * K)` by the points Z and by the log of `variance`.

    `weights` is symmetric, and only its upper triangle is read.
    """
    grad_points, constants = (
        np.zeros(Z.shape, Z.dtype),
        make_kernel_constants(kernel, variance, Z.dtype),
    )
    grad_amplitudes, scratch = np.zeros((2, Z.shape[1]), Z.dtype)
    Z, ones = as_writable(Z), np.ones_like(scratch)
    add_covariance_gradient(Z, ones, constants, weights, grad_points, grad_amplitudes, scratch)
    return grad_points, float(grad_amplitudes.sum(dtype=float)) / 2


def compute_kernel_sum(
    kernel: str, A: np.ndarray, B: np.ndarray, coefficients: np.ndarray
) -> np.ndarray:
    """Return `compute_covariance(kernel, A, B) @ coefficients`, one block of rows at a time."""
    out, B = np.empty(A.shape[1]), as_writable(B)
    for block in split_rows(len(out), B.shape[1]):
        out[block] = np.vecdot(compute_covariance(kernel, A[:, block], B), coefficients)
    return out


def compute_squared_distances(
    A: np.ndarray, B: np.ndarray, rows: slice = slice(None)
) -> np.ndarray:
    """Return the squared distances between the points A and `B[:, rows]`."""
    start, stop, _ = rows.indices(B.shape[1])
    out = np.empty((A.shape[1], stop - start), A.dtype)
    _fill_squared_distances(as_writable(A), as_writable(B), start, out)
    return out


def compute_squared_norms(rows: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", rows, rows)


def split_rows(n_rows: int, width: int, min_rows: int = 1) -> list[slice]:
    """Return slices of `range(n_rows)` such that `width` values per row fit in cache."""
    step = max(min_rows, _BLOCK_ENTRIES // max(width, 1))
    return [slice(start, min(start + step, n_rows)) for start in range(0, n_rows, step)]
