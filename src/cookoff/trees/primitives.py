"""What the compiled tree code is written in: structs, pointers, SIMD vectors and random numbers.

Numba passes an array as seven words, counts its references and tests each index for a sign. A
`Struct` is one word, and its arrays arrive as raw pointers, which makes the tree grower faster to
run and several times faster to compile. Nothing is bounds-checked, so Python validates beforehand.
"""

from functools import cache
from typing import Any
from zlib import crc32

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    NativeValue,
    infer_getattr,
    intrinsic,
    lower_getattr_generic,
    models,
    register_jitable,
    register_model,
    unbox,
)

from cookoff import simd
from cookoff.compilation import compiled
from cookoff.simd import INT32, REGISTERS, VectorType, instruction

# Called from Python, and cached on disk together with its callees. None of them allocates.
entry_point = compiled(_nrt=False)
# Called from compiled code only. Unlike `njit`, these do not recompile for literal arguments.
_INTERNAL = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
subroutine = register_jitable(**_INTERNAL)
inlined = register_jitable(**_INTERNAL, forceinline=True)
# For floating-point sums, which are vectorized only if they may be reassociated.
reduction = register_jitable(**_INTERNAL, fastmath={"reassoc"})
# Called through `call_indirect`. Numba optimizes a callee again in each caller, up the whole call
# chain; an indirect call lets a large function be compiled once.
indirect = compiled(_nrt=False, no_cfunc_wrapper=False, no_cpython_wrapper=True)

Pointer = Any  # to the first element of an array, in compiled code

# With more lanes, scoring a split would spill registers.
LANES = 8 if REGISTERS.n_bits == 512 else 4
_INTS, _FLOATS, _MASK = (
    VectorType(element, LANES) for element in (types.int64, types.float64, types.boolean)
)
_INT64, _DOUBLES = ir.IntType(64), ir.VectorType(ir.DoubleType(), LANES)

# SplitMix64's constants, as signed words.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_FIRST_MULTIPLIER = 0xBF58476D1CE4E5B9 - 2**64
_SECOND_MULTIPLIER = 0x94D049BB133111EB - 2**64


# Structs and pointers


class Struct:
    """Named ints, floats and contiguous arrays. Only the arrays' contents are mutable."""

    def __init__(self, **fields: Any) -> None:
        self.__dict__.update(fields)  # also keeps the arrays alive
        self._words = np.empty(len(fields), np.int64)
        field_types: list[Any] = []  # a scalar's type name, or an array's dtype in a tuple
        for index, value in enumerate(fields.values()):
            if isinstance(value, np.ndarray):
                if not value.flags.c_contiguous:
                    raise ValueError(f"{list(fields)[index]} must be a contiguous array.")
                self._words[index] = value.ctypes.data
                field_types.append((value.dtype,))
            elif isinstance(value, float):
                self._words.view(np.float64)[index] = value
                field_types.append("float64")
            else:
                self._words[index] = value
                field_types.append("int64")
        self._address = self._words.ctypes.data
        self._numba_type_ = _get_struct_type(tuple(fields), tuple(field_types))

    def __getattr__(self, name: str) -> Any:  # tells type checkers that the fields are dynamic
        raise AttributeError(name)

    def __reduce__(self) -> Any:
        raise TypeError("A Struct holds addresses, so it cannot be copied or pickled.")


class _StructType(types.Type):
    def __init__(self, fields: dict[str, types.Type]) -> None:
        self.fields = fields
        layout = crc32(repr(fields).encode())  # the full layout would bloat every symbol name
        super().__init__(f"Struct{layout:x}")


@cache
def _get_struct_type(names: tuple[str, ...], field_types: tuple[Any, ...]) -> _StructType:
    members = (
        getattr(types, field) if isinstance(field, str) else types.CPointer(from_dtype(field[0]))
        for field in field_types
    )
    return _StructType(dict(zip(names, members, strict=True)))


@register_model(_StructType)
class _StructModel(models.PrimitiveModel):
    def __init__(self, manager: Any, struct: _StructType) -> None:
        super().__init__(manager, struct, _INT64.as_pointer())


@unbox(_StructType)
def _unbox_struct(struct: _StructType, instance: Any, c: Any) -> NativeValue:
    address = c.pyapi.object_getattr_string(instance, "_address")
    words = c.builder.bitcast(c.pyapi.long_as_voidptr(address), _INT64.as_pointer())
    c.pyapi.decref(address)
    return NativeValue(words)


@infer_getattr
class _StructFields(AttributeTemplate):
    key = _StructType

    def generic_resolve(self, struct: _StructType, name: str) -> types.Type | None:
        return struct.fields.get(name)


@lower_getattr_generic(_StructType)
def _load_field(context: Any, builder: Any, struct: _StructType, words: Any, name: str) -> Any:
    word = builder.gep(words, [_INT64(list(struct.fields).index(name))])
    member = context.get_value_type(struct.fields[name])
    value = builder.load(builder.bitcast(word, member.as_pointer()))
    value.set_metadata("invariant.load", builder.module.add_metadata([]))  # hoist it from loops
    return value


@intrinsic
def get_pointer(typing_context: Any, array: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.make_array(array)(context, builder, arguments[0]).data

    return types.CPointer(array.dtype)(array), generate


@instruction(lambda pointer, n_elements: pointer(pointer, types.int64))
def advance(builder: Any, pointer: Any, n_elements: Any) -> Any:
    return builder.gep(pointer, [n_elements])


@instruction(types.void)
def prefetch(builder: Any, pointer: Any) -> None:
    address = builder.bitcast(pointer, cgutils.voidptr_t)
    flags = INT32(0), INT32(3), INT32(1)  # for reading, high locality, data cache
    simd.emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, *flags)


@instruction(types.int64)
def load_acquire(builder: Any, pointer: Any) -> Any:
    """Read a word that another thread may be writing, and see all that it wrote before."""
    return builder.load_atomic(pointer, "acquire", 8, typ=_INT64)


@instruction(lambda pointer, expected, new: types.boolean(pointer, types.int64, types.int64))
def compare_and_swap(builder: Any, pointer: Any, expected: Any, new: Any) -> Any:
    """Atomically replace a word if it equals `expected`, and return whether it did."""
    return builder.extract_value(builder.cmpxchg(pointer, expected, new, "acq_rel", "acquire"), 1)


@cache
def compile_indirect(function: Any, *argument_types: types.Type) -> int:
    """Compile an `indirect` function that returns an int64, and return its address."""
    function.compile(argument_types)
    return int(types.CompileResultWAP(function.overloads[argument_types]).address)


@instruction(lambda address, arguments: types.int64(types.int64, arguments))
def call_indirect(builder: Any, address: Any, arguments: Any) -> Any:
    """Call an address from `compile_indirect` with a tuple of exactly the compiled types."""
    values = cgutils.unpack_tuple(builder, arguments)
    function_type = ir.FunctionType(_INT64, [value.type for value in values])
    return builder.call(builder.inttoptr(address, function_type.as_pointer()), values)


# Vectors of `LANES` int64 or float64


def _emit_gather(builder: Any, pointer: Any, indices: Any, n_lanes: int) -> Any:
    """Narrow integers, as indices or as values, are unsigned."""
    values = []
    for lane in range(n_lanes):
        index = builder.zext(builder.load(builder.gep(indices, [INT32(lane)])), _INT64)
        values.append(builder.load(builder.gep(pointer, [index])))
    vector = ir.VectorType(values[0].type, n_lanes)(None)
    for lane, value in enumerate(values):
        vector = builder.insert_element(vector, value, INT32(lane))
    is_integer = isinstance(values[0].type, ir.IntType)
    return builder.zext(vector, ir.VectorType(_INT64, n_lanes)) if is_integer else vector


@instruction(lambda pointer, index: VectorType(pointer.dtype, LANES)(pointer, types.int64))
def load(builder: Any, pointer: Any, index: Any) -> Any:
    vector_type = ir.VectorType(builder.load(builder.gep(pointer, [index])).type, LANES)
    return builder.load(simd.emit_vector_pointer(builder, pointer, index, vector_type), align=8)


@instruction(lambda pointer, index, vector: types.void(pointer, types.int64, vector))
def store(builder: Any, pointer: Any, index: Any, vector: Any) -> None:
    builder.store(vector, simd.emit_vector_pointer(builder, pointer, index, vector.type), align=8)


def _get_gather_signature(pointer: Any, indices: Any, start: Any) -> Any:
    return (_FLOATS if pointer.dtype == types.float64 else _INTS)(pointer, indices, types.int64)


@instruction(_get_gather_signature)
def gather(builder: Any, pointer: Any, indices: Any, start: Any) -> Any:
    """Return `pointer[indices[start + lane]]`. Scalar loads beat most gather instructions."""
    return _emit_gather(builder, pointer, builder.gep(indices, [start]), LANES)


@instruction(lambda value: VectorType(value, LANES)(value))
def broadcast(builder: Any, value: Any) -> Any:
    return simd.emit_broadcast(builder, value, LANES)


@instruction(lambda vector: vector(vector))
def broadcast_last(builder: Any, vector: Any) -> Any:
    return simd.emit_shuffle(builder, vector, vector, [LANES - 1] * LANES)


@instruction(lambda start: _INTS(types.int64))
def count_from(builder: Any, start: Any) -> Any:
    """Return the lanes `start`, `start + 1`, and so on."""
    offsets = ir.VectorType(start.type, LANES)(list(range(LANES)))
    return builder.add(simd.emit_broadcast(builder, start, LANES), offsets)


def _emit_as_mantissa(builder: Any, vector: Any, exponent: int, flip_mask: int = 0) -> Any:
    """Use lanes below 2**52, XORed with `flip_mask`, as the mantissa of the float 2**exponent."""
    bits = simd.emit_broadcast(builder, _INT64((1023 + exponent) << 52 | flip_mask), LANES)
    return builder.bitcast(builder.xor(vector, bits), _DOUBLES)


@instruction(lambda vector: _FLOATS(_INTS))
def to_floats(builder: Any, vector: Any) -> Any:
    if REGISTERS.can_convert_int64:
        return builder.sitofp(vector, _DOUBLES)
    # Each half converts exactly, so their sum rounds once, as the instruction does.
    low = _emit_as_mantissa(builder, builder.and_(vector, vector.type(2**32 - 1)), 52)
    high = _emit_as_mantissa(builder, builder.lshr(vector, vector.type(32)), 84, flip_mask=2**31)
    return builder.fadd(builder.fsub(high, _DOUBLES(2.0**84 + 2.0**63 + 2.0**52)), low)


@instruction(lambda vector: _FLOATS(_INTS))
def convert_counts(builder: Any, vector: Any) -> Any:
    """A faster `to_floats` for lanes in [0, 2**52)."""
    if REGISTERS.can_convert_int64:
        return builder.sitofp(vector, _DOUBLES)
    return builder.fsub(_emit_as_mantissa(builder, vector, 52), _DOUBLES(2.0**52))


@instruction(lambda vector: _FLOATS(_FLOATS))
def fabs(builder: Any, vector: Any) -> Any:
    return simd.emit_call(builder, f"llvm.fabs.v{LANES}f64", vector.type, vector)


@instruction(lambda vector: _INTS(_INTS))
def cumsum(builder: Any, vector: Any) -> Any:
    for step in (2**power for power in range(LANES.bit_length() - 1)):
        lanes = list(range(LANES - step, 2 * LANES - step))
        vector = builder.add(vector, simd.emit_shuffle(builder, vector.type(None), vector, lanes))
    return vector


@instruction(lambda mask: types.boolean(_MASK))
def reduce_any(builder: Any, mask: Any) -> Any:
    return simd.emit_call(builder, f"llvm.vector.reduce.or.v{LANES}i1", mask.type.element, mask)


@instruction(lambda vector: types.int64(_INTS))
def reduce_sum(builder: Any, vector: Any) -> Any:
    return simd.emit_call(builder, f"llvm.vector.reduce.add.v{LANES}i64", _INT64, vector)


@instruction(lambda vector: types.int64(_INTS))
def reduce_min(builder: Any, vector: Any) -> Any:
    return simd.emit_call(builder, f"llvm.vector.reduce.smin.v{LANES}i64", _INT64, vector)


@instruction(lambda vector: types.float64(_FLOATS))
def reduce_max(builder: Any, vector: Any) -> Any:
    return simd.emit_reduction(
        builder, vector, lambda a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b)
    )


def _emit_partition(builder: Any, mask: Any, vector: Any) -> Any:
    """Order 256 bits as the lanes set in `mask`, then the others reversed. Needs `can_permute`."""
    n_lanes, int32s = mask.type.count, ir.VectorType(INT32, 8)
    width = 8 // n_lanes
    permutations = cgutils.make_bytearray(
        index
        for bits in range(2**n_lanes)
        for index in sorted(range(8), key=lambda i: i if bits >> i // width & 1 else 16 - i)
    )
    table = cgutils.global_constant(builder, f"permutations_of_{n_lanes}", permutations)
    table = builder.bitcast(table, ir.VectorType(ir.IntType(8), 8).as_pointer())
    order = builder.load(builder.gep(table, [_emit_bitmask(builder, mask)]), align=1)
    operands = builder.bitcast(vector, int32s), builder.zext(order, int32s)
    permuted = simd.emit_call(builder, "llvm.x86.avx2.permd", int32s, *operands)
    return builder.bitcast(permuted, vector.type)


def _emit_bitmask(builder: Any, mask: Any) -> Any:
    return builder.zext(builder.bitcast(mask, ir.IntType(mask.type.count)), _INT64)


@instruction(lambda pointer, index, vector, mask: types.int64(pointer, types.int64, _INTS, _MASK))
def append(builder: Any, pointer: Any, index: Any, vector: Any, mask: Any) -> Any:
    """Store the lanes set in `mask`, or all without `can_permute`. Return the next free index."""
    count = builder.ctpop(_emit_bitmask(builder, mask)) if REGISTERS.can_permute else _INT64(LANES)
    if REGISTERS.n_bits == 512:
        compress = f"llvm.experimental.vector.compress.v{LANES}i64"
        vector = simd.emit_call(builder, compress, vector.type, vector, mask, vector)
    elif REGISTERS.can_permute:
        vector = _emit_partition(builder, mask, vector)
    builder.store(vector, simd.emit_vector_pointer(builder, pointer, index, vector.type), align=8)
    return builder.add(index, count)


@instruction(lambda *arguments: types.int64(*arguments[:2], *[types.int64] * 2, *arguments[4:]))
def partition_eight_rows(
    builder: Any, codes: Any, rows: Any, missing_right: Any, cut: Any, front: Any, back: Any
) -> Any:
    """Write left rows upwards from `front` and right rows downwards from `back`.

    Return the number of left rows. Must not be called without `REGISTERS.can_permute`.
    """
    if not REGISTERS.can_permute:
        return _INT64(0)
    int32s = ir.VectorType(INT32, 8)
    row_codes = builder.trunc(_emit_gather(builder, codes, rows, 8), int32s)
    shift, limit = (
        simd.emit_broadcast(builder, builder.trunc(word, INT32), 8) for word in (missing_right, cut)
    )
    is_left = builder.icmp_unsigned("<=", builder.sub(row_codes, shift), limit)
    indices = builder.load(simd.emit_vector_pointer(builder, rows, INT32(0), int32s), align=4)
    ordered = _emit_partition(builder, is_left, indices)
    builder.store(ordered, simd.emit_vector_pointer(builder, front, INT32(0), int32s), align=4)
    builder.store(ordered, simd.emit_vector_pointer(builder, back, INT32(-8), int32s), align=4)
    return builder.ctpop(_emit_bitmask(builder, is_left))


# Scalars


@instruction(lambda *arguments: types.int64(types.boolean, types.int64, types.int64))
def select(builder: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """A conditional move that LLVM does not turn into a branch, for unpredictable conditions."""
    result = builder.select(condition, if_true, if_false)
    result.set_metadata("unpredictable", builder.module.add_metadata([]))
    return result


def _promote_types(left: Any, right: Any) -> Any:
    common = types.float64 if types.float64 in (left, right) else types.int64
    return common(common, common)


def _emit_is_less(builder: Any, left: Any, right: Any) -> Any:
    is_float = isinstance(left.type, ir.DoubleType)
    return (builder.fcmp_ordered if is_float else builder.icmp_signed)("<", left, right)


@instruction(_promote_types)
def minimum(builder: Any, left: Any, right: Any) -> Any:
    """Replaces the built-in `min`, which takes 0.1 s to compile for each pair of types."""
    return builder.select(_emit_is_less(builder, right, left), right, left)


@instruction(_promote_types)
def maximum(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(_emit_is_less(builder, left, right), right, left)


@instruction(lambda left, right: types.boolean(types.int64, types.int64))
def is_greater_unsigned(builder: Any, left: Any, right: Any) -> Any:
    return builder.icmp_unsigned(">", left, right)


@instruction(lambda word, n_bits: types.int64(types.int64, types.int64))
def shift_right_unsigned(builder: Any, word: Any, n_bits: Any) -> Any:
    return builder.lshr(word, n_bits)


@instruction(lambda word: types.int64(types.int64))
def count_trailing_zeros(builder: Any, word: Any) -> Any:
    return builder.cttz(word, ir.IntType(1)(1))


@instruction(lambda value: types.int64(types.float64))
def cast_to_bits(builder: Any, value: Any) -> Any:
    return builder.bitcast(value, _INT64)


@instruction(lambda word: types.float64(types.int64))
def cast_from_bits(builder: Any, word: Any) -> Any:
    return builder.bitcast(word, ir.DoubleType())


# Random numbers are a pure function of (seed, counter), so there is no generator state to save.


def wrap_to_int64(seed: int) -> int:
    return (int(seed) + 2**63) % 2**64 - 2**63


@inlined
def draw_bits(seed: int, counter: int) -> int:
    """Return 64 random bits (SplitMix64), which can also seed a further stream."""
    word = seed ^ (_INCREMENT * (counter + 1))
    word = (word ^ shift_right_unsigned(word, 30)) * _FIRST_MULTIPLIER
    word = (word ^ shift_right_unsigned(word, 27)) * _SECOND_MULTIPLIER
    return word ^ shift_right_unsigned(word, 31)


@inlined
def draw_integer(seed: int, counter: int, bound: int) -> int:
    """Return a random integer in [0, bound)."""
    return (shift_right_unsigned(draw_bits(seed, counter), 32) * bound) >> 32
