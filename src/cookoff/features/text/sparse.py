"""Sparse matrices whose products take 16 vectors at once, one per SIMD lane."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from cookoff.compilation import allocate_aligned, compiled

#: The built-in `map`, or that of a thread pool.
type Mapper = Callable[..., Any]

#: 16 float32 values fill a cache line, so 16 vectors cost little more than one.
LANES = 16
#: A wider SciPy matrix is hashed onto this many columns, which bounds the size of the model.
MAX_SPARSE_COLUMNS = 1 << 22
# A larger product is split in two even on one thread, so that threads cannot change the rounding.
_MIN_SPLIT_ENTRIES = 500_000


class CsrMatrix(NamedTuple):
    """Compressed sparse rows, with SciPy's field names."""

    indptr: np.ndarray  # int64
    indices: np.ndarray  # uint32
    data: np.ndarray  # float32
    n_columns: int

    @classmethod
    def from_scipy(cls, matrix: Any) -> CsrMatrix:
        """Convert a SciPy CSR matrix. NaN, and values that overflow float32, become 0."""
        with np.errstate(over="ignore"):
            data = np.nan_to_num(matrix.data.astype(np.float32), copy=False, posinf=0, neginf=0)
        indices = (matrix.indices % np.int32(MAX_SPARSE_COLUMNS)).astype(np.uint32)
        n_columns = min(matrix.shape[1], MAX_SPARSE_COLUMNS)
        return cls(matrix.indptr.astype(np.int64), indices, data, n_columns)

    @classmethod
    def from_entries(cls, indices: np.ndarray, data: np.ndarray, n_columns: int) -> CsrMatrix:
        """Build a matrix from two arrays of shape (n_rows, entries per row)."""
        indptr = np.arange(len(indices) + 1, dtype=np.int64) * indices.shape[1]
        return cls(indptr, indices.astype(np.uint32).ravel(), data.astype("f4").ravel(), n_columns)

    @classmethod
    def stack(cls, parts: Sequence[CsrMatrix]) -> CsrMatrix:
        offsets = np.cumsum([0, *(len(part.indices) for part in parts)])
        ends = [part.indptr[1:] + offset for part, offset in zip(parts, offsets, strict=False)]
        return cls(
            np.concatenate([offsets[:1], *ends]),
            np.concatenate([part.indices for part in parts]),
            np.concatenate([part.data for part in parts]),
            parts[0].n_columns,
        )

    @property
    def n_rows(self) -> int:
        return len(self.indptr) - 1

    def get_view(self, rows: slice) -> CsrMatrix:
        """Return adjacent rows, for products only: `indices` and `data` still cover all rows."""
        return self._replace(indptr=self.indptr[rows.start : rows.stop + 1])

    def take(self, rows: np.ndarray) -> CsrMatrix:
        sizes = np.diff(self.indptr)[rows]
        indptr = np.concatenate([[0], np.cumsum(sizes)])
        entries = np.repeat(self.indptr[rows] - indptr[:-1], sizes) + np.arange(indptr[-1])
        return CsrMatrix(indptr, self.indices[entries], self.data[entries], self.n_columns)

    def select_columns(self, columns: np.ndarray) -> CsrMatrix:
        new_indices = np.full(self.n_columns, -1, np.int32)
        new_indices[columns] = np.arange(len(columns))
        indptr, indices, data = _map_columns(self.indptr, self.indices, self.data, new_indices)
        return CsrMatrix(indptr, indices, data, len(columns))

    def summarize_columns(self) -> np.ndarray:
        """Return each column's number of entries and their sum of squares, shape (2, n_columns)."""
        return _summarize_columns(self.indices, self.data, self.n_columns).T

    def multiply(self, vectors: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Add the product with `vectors`, of shape (n_columns, LANES), to `out`."""
        out = make_lanes(self.n_rows) if out is None else out
        _multiply(self.indptr, self.indices, self.data, vectors, out, False)
        return out

    def multiply_transposed(self, vectors: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Add the product of the transpose with `vectors`, of shape (n_rows, LANES), to `out`."""
        out = make_lanes(self.n_columns) if out is None else out
        _multiply(self.indptr, self.indices, self.data, vectors, out, True)
        return out


class Term(NamedTuple):
    """The block of a design matrix for one column: `selector @ cells`, so cells are stored once."""

    #: One row per distinct cell.
    cells: CsrMatrix
    #: One-hot, from each row of the table to its cell. None is the identity.
    selector: CsrMatrix | None = None
    #: Runs the halves of a large product.
    mapper: Mapper = map

    @property
    def n_rows(self) -> int:
        return (self.selector or self.cells).n_rows

    def assign_rows(self, cell_indices: np.ndarray) -> Term:
        """Return a term whose row `i` is the cell `cell_indices[i]`."""
        ones = np.ones((len(cell_indices), 1))
        selector = CsrMatrix.from_entries(cell_indices[:, None], ones, self.cells.n_rows)
        return self._replace(selector=selector)

    def count_rows_per_cell(self) -> np.ndarray:
        if self.selector is None:
            return np.ones(self.n_rows)
        return np.bincount(self.selector.indices, minlength=self.cells.n_rows)

    def take(self, rows: np.ndarray) -> Term:
        if self.selector is None:
            return self._replace(cells=self.cells.take(rows))
        used, cell_indices = np.unique(self.selector.indices[rows], return_inverse=True)
        return self._replace(cells=self.cells.take(used)).assign_rows(cell_indices)

    def map_entries(self, function: Callable[[np.ndarray], np.ndarray]) -> Term:
        return self._replace(cells=self.cells._replace(data=function(self.cells.data)))

    def multiply(self, vectors: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        sums = out if out is not None and self.selector is None else make_lanes(self.cells.n_rows)
        self._map_halves(lambda _, rows: self.cells.get_view(rows).multiply(vectors, sums[rows]))
        return sums if self.selector is None else self.selector.multiply(sums, out)

    def multiply_transposed(self, vectors: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        if self.selector is not None:
            vectors = self.selector.multiply_transposed(vectors)

        def multiply_half(half: int, rows: slice) -> np.ndarray:
            return self.cells.get_view(rows).multiply_transposed(
                vectors[rows], None if half else out
            )

        total, *others = self._map_halves(multiply_half)
        for other in others:
            total += other
        return total

    def _map_halves(self, function: Callable[[int, slice], np.ndarray]) -> list[np.ndarray]:
        count = self.cells.n_rows
        if len(self.cells.indices) < _MIN_SPLIT_ENTRIES:
            return [function(0, slice(0, count))]
        return list(self.mapper(function, (0, 1), (slice(0, count // 2), slice(count // 2, count))))


def make_lanes(length: int, values: Any = 0) -> np.ndarray:
    """Return an aligned float32 array of shape (length, LANES), filled with `values`."""
    vectors = allocate_aligned(length * LANES, np.float32).reshape(length, LANES)
    vectors[:] = values
    return vectors


@intrinsic
def _add_scaled(context: Any, target: Any, i: Any, source: Any, j: Any, factor: Any) -> Any:
    """Emit `target[i] += factor * source[j]` as vector code, which LLVM does not do by itself."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector, index = ir.VectorType(ir.FloatType(), LANES), ir.IntType(32)

        def get_row(position: int) -> Any:
            array = context.make_array(signature.args[position])
            data = array(context, builder, arguments[position]).data
            pointer = builder.bitcast(data, vector.as_pointer())
            return builder.gep(pointer, [arguments[position + 1]])

        one = builder.insert_element(vector(None), arguments[4], index(0))
        factors = builder.shuffle_vector(one, one, ir.VectorType(index, LANES)([0] * LANES))
        scaled = builder.fmul(factors, builder.load(get_row(2), align=4))
        builder.store(builder.fadd(builder.load(get_row(0), align=4), scaled), get_row(0), align=4)

    return types.void(target, types.int64, source, types.int64, types.float32), generate


@compiled()
def _multiply(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    vectors: np.ndarray,
    out: np.ndarray,
    is_transposed: bool,
) -> None:
    for row in range(len(indptr) - 1):
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            if is_transposed:
                _add_scaled(out, indices[entry], vectors, row, data[entry])
            else:
                _add_scaled(out, row, vectors, indices[entry], data[entry])


@compiled()
def _summarize_columns(indices: np.ndarray, data: np.ndarray, n_columns: int) -> np.ndarray:
    """`np.bincount` would first copy both arrays, at twice their size."""
    totals = np.zeros((n_columns, 2))
    for entry in range(len(indices)):
        totals[indices[entry], 0] += 1
        totals[indices[entry], 1] += np.float64(data[entry]) ** 2
    return totals


@compiled()
def _map_columns(
    indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, new_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Move column `j` to `new_indices[j]`, or drop it if that is negative."""
    out_indptr = np.zeros(len(indptr), np.int64)
    out_indices, out_data = np.empty(len(indices), np.uint32), np.empty(len(indices), np.float32)
    count = 0
    for row in range(len(indptr) - 1):
        for entry in range(indptr[row], indptr[row + 1]):
            out_indices[count], out_data[count] = new_indices[indices[entry]], data[entry]
            count += new_indices[indices[entry]] >= 0
        out_indptr[row + 1] = count
    return out_indptr, out_indices[:count], out_data[:count]
