"""In-place Cholesky factors, through LAPACK calls that release the GIL and can be cancelled.

A symmetric matrix is the upper triangle of a C-ordered array, and its factor R is upper triangular,
with K = RᵀR. To LAPACK, which is column-major, both are lower triangles. The other triangle is
unspecified.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import get_cython_function_address, intrinsic

from cookoff.compilation import compiled

#: Called between steps of at most about 0.1 s. It cancels the work by raising an exception.
type CancellationCheck = Callable[[], None]

_PANEL_ROWS = 256
_MAX_UNBLOCKED_ROWS = 2048  # up to this size, one call factorizes the whole matrix
_INT32 = ir.IntType(32)


def load_routine(library: str, name: str, flags: str) -> Any:
    """Return a routine of SciPy's "blas" or "lapack" for compiled code, without holding the GIL.

    It takes one tuple, the arguments after the character `flags`, and returns LAPACK's `info`. A
    matrix, which may be a view with contiguous rows, stands for its address and leading dimension.
    """
    symbols = {}
    for real, prefix in ((types.float32, "s"), (types.float64, "d")):
        # Link by name, since an address is invalid in the next process that loads the machine code.
        symbols[real] = f"cookoff_{prefix}{name}"
        address = get_cython_function_address(f"scipy.linalg.cython_{library}", prefix + name)
        binding.add_symbol(symbols[real], address)

    @intrinsic
    def call(_context: Any, tuple_type: Any) -> Any:
        (real,) = {item.dtype for item in tuple_type if isinstance(item, types.Array)}

        def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            def allocate(value: Any) -> Any:
                return cgutils.alloca_once_value(builder, value)

            pointers = [allocate(ir.IntType(8)(ord(flag))) for flag in flags]
            values = cgutils.unpack_tuple(builder, arguments[0])
            for value_type, value in zip(tuple_type, values, strict=True):
                if isinstance(value_type, types.Array):
                    matrix = context.make_array(value_type)(context, builder, value)
                    pointers += [matrix.data, allocate(_emit_row_stride(context, builder, matrix))]
                else:
                    target = real if isinstance(value_type, types.Float) else types.int32
                    pointers.append(allocate(context.cast(builder, value, value_type, target)))
            info = allocate(_INT32(0))
            pointers += [info] * (library == "lapack")
            signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] * len(pointers))
            builder.call(
                cgutils.get_or_insert_function(builder.module, signature, symbols[real]),
                [builder.bitcast(pointer, cgutils.voidptr_t) for pointer in pointers],
            )
            return builder.load(info)

        return types.int32(tuple_type), generate

    return call


def _emit_row_stride(context: Any, builder: Any, matrix: Any) -> Any:
    """Return the leading dimension. LAPACK needs at least the row length, even for one row."""
    row_stride, column_stride = cgutils.unpack_tuple(builder, matrix.strides)
    length = cgutils.unpack_tuple(builder, matrix.shape)[1]
    is_strided = builder.and_(
        builder.icmp_signed(">", length, length.type(1)),
        builder.icmp_signed("!=", column_stride, matrix.itemsize),
    )
    with cgutils.if_unlikely(builder, is_strided):
        context.call_conv.return_user_exc(builder, TypeError, ("LAPACK needs contiguous rows.",))
    stride = builder.sdiv(row_stride, matrix.itemsize)
    for minimum in (length, length.type(1)):
        stride = builder.select(builder.icmp_signed(">", stride, minimum), stride, minimum)
    return builder.trunc(stride, _INT32)


_potrf = load_routine("lapack", "potrf", "L")
_lauum = load_routine("lapack", "lauum", "L")
_syrk = load_routine("blas", "syrk", "LN")
_trsm_left = load_routine("blas", "trsm", "LLNN")
_trsm_right = load_routine("blas", "trsm", "RLTN")
_trsv = load_routine("blas", "trsv", "LNN")
_trsv_transposed = load_routine("blas", "trsv", "LTN")


def skip_check() -> None:
    """The `CancellationCheck` of work that cannot be cancelled."""


@compiled()
def add_gram(K: np.ndarray, rows: np.ndarray, factor: float) -> None:
    """Add factor · rowsᵀ rows to K."""
    _syrk((len(K), len(rows), factor, rows, 1.0, K))


@compiled()
def factorize_rows(K: np.ndarray, start: int, stop: int) -> bool:
    """Turn the next rows of K into those of R. Return False if K is not positive definite."""
    diagonal, panel, trailing = K[start:stop, start:stop], K[start:stop, stop:], K[stop:, stop:]
    if _potrf((len(diagonal), diagonal)) or not np.isfinite(diagonal[-1, -1]):
        return False
    if len(trailing):
        _trsm_right((len(trailing), len(diagonal), 1.0, diagonal, panel))
        _syrk((len(trailing), len(panel), -1.0, panel, 1.0, trailing))
    return True


def factorize(K: np.ndarray, check_cancelled: CancellationCheck = skip_check) -> np.ndarray:
    """Overwrite K with R, and return it. Raise `LinAlgError` if K is not positive definite."""
    start = 0
    while start < len(K):
        check_cancelled()
        stop = len(K) if len(K) - start <= _MAX_UNBLOCKED_ROWS else start + _PANEL_ROWS
        if not factorize_rows(K, start, stop):
            raise np.linalg.LinAlgError("The covariance matrix is not positive definite.")
        start = stop
    return K


@compiled()
def increase_jitter(jitter: float, K: np.ndarray) -> float:
    """Return the next fraction of its diagonal to add to K, which `jitter` left singular."""
    if jitter > 1:
        raise np.linalg.LinAlgError("The covariance matrix is not positive definite.")
    return max(10 * jitter, 100 * float(np.finfo(K.dtype).eps))


def factorize_with_noise(
    build_matrix: Callable[[], np.ndarray],
    noise: np.ndarray | float,
    check_cancelled: CancellationCheck = skip_check,
) -> np.ndarray:
    """Factorize `build_matrix()` with `noise` on its diagonal, and jitter only if that fails."""
    jitter = 0.0
    while True:
        K = build_matrix()
        np.einsum("ii->i", K)[:] += noise + jitter * np.diagonal(K)
        try:
            return factorize(K, check_cancelled)
        except np.linalg.LinAlgError:
            jitter = increase_jitter(jitter, K)


@compiled()
def whiten(R: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Overwrite `rows` with rows · R⁻¹, whose squared norms are row · K⁻¹ · rowᵀ."""
    _trsm_left((len(R), len(rows), 1.0, R, rows))
    return rows


@compiled()
def solve(R: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """Return K⁻¹ vector."""
    out = vector.astype(R.dtype)
    _trsv((len(R), R, out[:, None]))
    _trsv_transposed((len(R), R, out[:, None]))
    return out


@compiled()
def _invert_rows(R: np.ndarray, start: int, stop: int, out: np.ndarray) -> None:
    """Write the rows `start:stop` of R⁻¹ to the first rows of `out`, which must be zero."""
    for row in range(start, stop):
        out[row - start, row] = 1
    _trsm_left((len(R) - start, stop - start, 1.0, R[start:, start:], out[:, start:]))


@compiled()
def invert(R: np.ndarray) -> np.ndarray:
    """Return the upper triangle of K⁻¹, with zeros below it."""
    out = np.zeros(R.shape, R.dtype)
    # On small matrices this is twice as fast as `potri`.
    step = max(_PANEL_ROWS // 2, len(R) // 4)
    for start in range(0, len(R), step):
        _invert_rows(R, start, min(start + step, len(R)), out[start:])
    _lauum((len(R), out))
    return out


def compute_inverse_diagonal(
    R: np.ndarray, first: int = 0, check_cancelled: CancellationCheck = skip_check
) -> np.ndarray:
    """Return the diagonal of K⁻¹ from index `first` on, which needs only `R[first:, first:]`."""
    out = np.empty(len(R) - first, R.dtype)
    for start in range(first, len(R), _PANEL_ROWS):
        check_cancelled()
        rows = np.zeros((min(_PANEL_ROWS, len(R) - start), len(R)), R.dtype)
        _invert_rows(R, start, start + len(rows), rows)
        out[start - first :][:_PANEL_ROWS] = np.einsum("ij,ij->i", rows[:, start:], rows[:, start:])
    return out
