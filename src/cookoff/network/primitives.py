"""Float32 vectors and matrix products for the network's compiled loops.

Vector lengths do not depend on the processor, so neither does the order of a sum. Indices are not
checked, and may not be negative.

At a network's sizes, BLAS loses time on packing its operands. `multiply` packs nothing, starts no
thread, and sums each entry in a fixed order, so a row's result depends neither on the rest of its
batch nor on the instruction set.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from cookoff import simd
from cookoff.compilation import allocate_aligned, compiled
from cookoff.simd import REGISTERS, VectorType, instruction

#: The row count and the column count of a product must be multiples of these.
ROW_MULTIPLE = 8
COLUMN_MULTIPLE = 32

# A tile's accumulators fill up to 3/4 of the registers. Its shape does not change the result.
_LANES = REGISTERS.n_bits // 32
_TILE_VECTORS = min(REGISTERS.n_registers // 8, COLUMN_MULTIPLE // _LANES)
_TILE_COLUMNS = _TILE_VECTORS * _LANES
_TALL_TILE = min(REGISTERS.n_registers * 3 // 4 // _TILE_VECTORS, ROW_MULTIPLE)
_SHORT_TILE = 4  # for the remaining rows
_TALL_SPAN = math.lcm(_TALL_TILE, _SHORT_TILE)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def allocate_zeros(*shape: int) -> np.ndarray:
    """Return float32 zeros that start on a cache line."""
    zeros = allocate_aligned(math.prod(shape), np.float32).reshape(shape)
    zeros.fill(0)
    return zeros


def _emit_data_pointer(context: Any, builder: Any, array_type: types.Array, array: Any) -> Any:
    return context.make_array(array_type)(context, builder, array).data


def make_loader(n_lanes: int) -> Any:
    """Return the intrinsic `load(array, index)` for vectors of `n_lanes`."""

    @intrinsic
    def load(_: Any, array: Any, index: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            data = _emit_data_pointer(context, builder, array, arguments[0])
            vector = ir.VectorType(ir.FloatType(), n_lanes)
            pointer = simd.emit_vector_pointer(builder, data, arguments[1], vector)
            return builder.load(pointer, align=4)

        is_float32 = array.dtype == types.float32 and array.layout == "C"
        signature = VectorType(types.float32, n_lanes)(array, types.int64)
        return (signature, generate) if is_float32 else None

    return load


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data, value = _emit_data_pointer(context, builder, array, arguments[0]), arguments[2]
        pointer = simd.emit_vector_pointer(builder, data, arguments[1], value.type)
        builder.store(value, pointer, align=4)

    return types.void(array, types.int64, vector), generate


@instruction(types.float32)
def reduce_sum(builder: Any, vector: Any) -> Any:
    return simd.emit_reduction(builder, vector, builder.fadd)


@instruction(lambda vector: vector(vector))
def sqrt(builder: Any, vector: Any) -> Any:
    return simd.emit_call(builder, f"llvm.sqrt.v{vector.type.count}f32", vector.type, vector)


@intrinsic(prefer_literal=True)
def _multiply_tile(
    _: Any, n_rows: Any, a: Any, a_strides: Any, b: Any, out: Any, n: Any, k: Any, i: Any, j: Any
) -> Any:
    """Fill the tile of `out` at (i, j), accumulating in registers. `n_rows` is a literal."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        n, k, i, j = arguments[5:]
        a, b, out = (
            _emit_data_pointer(context, builder, signature.args[index], arguments[index])
            for index in (1, 3, 4)
        )
        row_stride, inner_stride = cgutils.unpack_tuple(builder, arguments[2])
        vector, parts = ir.VectorType(ir.FloatType(), _LANES), range(_TILE_VECTORS)

        def emit_pointer(matrix: Any, row: Any, part: int) -> Any:
            offset = builder.add(builder.mul(row, n), builder.add(j, j.type(part * _LANES)))
            return simd.emit_vector_pointer(builder, matrix, offset, vector)

        rows = [builder.add(i, i.type(row)) for row in range(n_rows.literal_value)]
        sums = [[cgutils.alloca_once_value(builder, vector(None)) for _ in parts] for _ in rows]
        with cgutils.for_range(builder, k) as loop:
            right = [builder.load(emit_pointer(b, loop.index, part), align=4) for part in parts]
            column = builder.gep(a, [builder.mul(loop.index, inner_stride)])
            for row, totals in zip(rows, sums, strict=True):
                left = builder.load(builder.gep(column, [builder.mul(row, row_stride)]))
                left = simd.emit_broadcast(builder, left, _LANES)
                for factor, total in zip(right, totals, strict=True):
                    terms = left, factor, builder.load(total)
                    result = simd.emit_call(builder, f"llvm.fmuladd.v{_LANES}f32", vector, *terms)
                    builder.store(result, total)
        for row, totals in zip(rows, sums, strict=True):
            for part, total in enumerate(totals):
                builder.store(builder.load(total), emit_pointer(out, row, part), align=4)

    index = types.intp
    return types.void(n_rows, a, types.UniTuple(index, 2), b, out, *[index] * 4), generate


@compiled(_nrt=False)
def multiply(
    a: np.ndarray, a_strides: tuple[int, int], b: np.ndarray, out: np.ndarray, shape: tuple
) -> None:
    """Compute out (m × n) = a (m × k) @ b (k × n), on flat arrays. `shape` is (m, k, n).

    `a_strides` is (k, 1) for a row-major `a`, and (1, m) to read it transposed.
    """
    m, k, n = shape
    n_tall = m - m % _TALL_SPAN
    for j in range(0, n, _TILE_COLUMNS):
        for i in range(0, n_tall, _TALL_TILE):
            _multiply_tile(_TALL_TILE, a, a_strides, b, out, n, k, i, j)
        for i in range(n_tall, m, _SHORT_TILE):
            _multiply_tile(_SHORT_TILE, a, a_strides, b, out, n, k, i, j)
