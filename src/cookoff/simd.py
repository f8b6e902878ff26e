"""A SIMD vector type for compiled code, and the vector registers of the compilation target.

Arithmetic and comparisons use the ordinary operators, and a scalar operand is broadcast to every
lane. LLVM distributes the lanes over as many registers as they need.
"""

import inspect
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

INT32 = ir.IntType(32)

Vector = Any  # the annotation of a `VectorType` value in compiled code


class Registers(NamedTuple):
    """The vector registers of an instruction set."""

    n_bits: int
    n_registers: int
    #: Whether one instruction converts a register of int64 to float64.
    can_convert_int64: bool
    #: Whether one instruction applies any permutation to eight int32.
    can_permute: bool


AVX_512 = Registers(512, 32, can_convert_int64=True, can_permute=True)
AVX2 = Registers(256, 16, can_convert_int64=False, can_permute=True)
NEON = Registers(128, 32, can_convert_int64=True, can_permute=False)
#: Also the fallback for any other processor.
SSE2 = Registers(128, 16, can_convert_int64=False, can_permute=False)

# The conversion is one instruction only with AVX-512DQ, and the per-lane shift only with AVX2.
_PROBE_IR = """
define <2 x double> @probe(<2 x i64> %values, <2 x i64> %shifts) {
  %shifted = shl <2 x i64> %values, %shifts
  %converted = sitofp <2 x i64> %shifted to <2 x double>
  ret <2 x double> %converted
}
"""


def detect_registers(triple: str, cpu_name: str, features: str) -> Registers:
    """Return the registers of an LLVM target.

    `cpu_name` implies features that `features` need not list, as "x86-64-v3" implies AVX2. llvmlite
    has no query for them, so this compiles `_PROBE_IR` and checks which instructions LLVM selects.
    """
    if not triple.startswith("x86_64"):
        return NEON if triple.startswith(("aarch64", "arm64")) else SSE2
    target = binding.Target.from_triple(triple)
    machine = target.create_target_machine(cpu=cpu_name, features=features)
    assembly = machine.emit_assembly(binding.parse_assembly(_PROBE_IR))
    return AVX_512 if "vcvtqq2pd" in assembly else AVX2 if "vpsllv" in assembly else SSE2


#: Those of Numba's target, which need not be the host. The same target description is part of the
#: key of the machine code cache, so code specialized for one target is never loaded for another.
REGISTERS = detect_registers(*cpu_target.target_context.codegen().magic_tuple())


class VectorType(types.Type):
    """The Numba type of `n_lanes` values of type `element`."""

    def __init__(self, element: types.Type, n_lanes: int) -> None:
        self.element, self.n_lanes = element, n_lanes
        super().__init__(f"Vector({element} x {n_lanes})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        element = manager.lookup(vector.element).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.n_lanes))


def instruction(get_signature: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *values)` into an intrinsic of type `get_signature(*argument_types)`."""

    def wrap(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return emit(builder, *arguments)

        def resolve(typing_context: Any, *arguments: Any) -> Any:
            return get_signature(*arguments), generate

        # Numba takes the number of arguments from the Python signature.
        resolve.__signature__ = inspect.signature(emit)  # type: ignore[attr-defined]
        resolve.__name__, resolve.__doc__ = emit.__name__, emit.__doc__
        return intrinsic(resolve)

    return wrap


def emit_shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(INT32, len(lanes))(lanes))


def emit_broadcast(builder: Any, value: Any, n_lanes: int) -> Any:
    if isinstance(value.type, ir.VectorType):
        return value
    vector = builder.insert_element(ir.VectorType(value.type, n_lanes)(None), value, INT32(0))
    return emit_shuffle(builder, vector, vector, [0] * n_lanes)


def emit_call(builder: Any, name: str, return_type: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def emit_vector_pointer(builder: Any, pointer: Any, index: Any, vector_type: ir.VectorType) -> Any:
    return builder.bitcast(builder.gep(pointer, [index]), vector_type.as_pointer())


def emit_reduction(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Combine the two halves until one lane remains. The order is the same on every target."""
    while (half := vector.type.count // 2) > 0:
        low, high = (list(range(first, first + half)) for first in (0, half))
        vector = combine(*(emit_shuffle(builder, vector, vector, lanes) for lanes in (low, high)))
    return builder.extract_element(vector, INT32(0))


def _register_operator(function: Any, int_opcode: str, float_opcode: str = "") -> None:
    """Define `function` on vectors. For a comparison, `int_opcode` is its symbol, such as "<"."""
    is_comparison = not int_opcode.isidentifier()

    @type_callable(function)
    def resolve(context: Any) -> Any:
        def get_result_type(left: Any, right: Any) -> Any:
            vectors = [operand for operand in (left, right) if isinstance(operand, VectorType)]
            if not vectors:
                return None
            return VectorType(types.boolean, vectors[0].n_lanes) if is_comparison else vectors[0]

        return get_result_type

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = next(operand for operand in signature.args if isinstance(operand, VectorType))
        element, n_lanes = vector.element, vector.n_lanes
        is_float = isinstance(element, types.Float)
        left, right = (
            value
            if isinstance(value_type, VectorType)
            else emit_broadcast(builder, context.cast(builder, value, value_type, element), n_lanes)
            for value, value_type in zip(arguments, signature.args, strict=True)
        )
        if left.type != right.type:  # a float vector and an integer vector, in that order
            right = builder.sitofp(right, left.type)
        if is_comparison:
            compare = builder.fcmp_ordered if is_float else builder.icmp_signed
            return compare(int_opcode, left, right)
        if is_float:
            return getattr(builder, float_opcode)(left, right, flags=["contract"])
        return getattr(builder, int_opcode)(left, right)

    lower_builtin(function, VectorType, VectorType)(generate)
    lower_builtin(function, VectorType, types.Number)(generate)
    lower_builtin(function, types.Number, VectorType)(generate)


_register_operator(operator.add, "add", "fadd")
_register_operator(operator.sub, "sub", "fsub")
_register_operator(operator.mul, "mul", "fmul")
_register_operator(operator.truediv, "sdiv", "fdiv")
_register_operator(operator.and_, "and_")
_register_operator(operator.lshift, "shl")
_register_operator(operator.rshift, "ashr")
_register_operator(operator.lt, "<")
_register_operator(operator.le, "<=")
_register_operator(operator.gt, ">")
_register_operator(operator.ge, ">=")
_register_operator(operator.eq, "==")
_register_operator(operator.ne, "!=")


@instruction(lambda mask, if_true, if_false: if_true(mask, if_true, if_false))
def where(builder: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    """Select lane by lane, as `np.where` does. `if_false` may be a scalar."""
    return builder.select(mask, if_true, emit_broadcast(builder, if_false, if_true.type.count))
