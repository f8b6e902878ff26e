"""The parts by which functions, classes and modules enter a fingerprint.

A function's body is described by its syntax tree, which is independent of comments, docstrings,
formatting and the Python version. A function without matching source is described by its bytecode,
which depends on the Python version.
"""

import ast
import dataclasses
import dis
import inspect
import re
import site
import sys
import sysconfig
import warnings
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, cached_property, lru_cache, partial
from types import CodeType, FunctionType, LazyImportType, ModuleType
from typing import Any

type _FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_SIGNATURE_FLAGS = (
    inspect.CO_VARARGS
    | inspect.CO_VARKEYWORDS
    | inspect.CO_GENERATOR
    | inspect.CO_COROUTINE
    | inspect.CO_ASYNC_GENERATOR
)
# The presence of these depends on line breaks, or on the imports that were compiled with the code.
_IGNORED_OPNAMES = {"NOP", "NOT_TAKEN", "EXTENDED_ARG", "PUSH_NULL"}
_LOCAL_ACCESS = re.compile(r"(?:LOAD|STORE)_FAST(?:_AND_CLEAR)?")
_WRAPPER_TYPES = partial, property, cached_property
#: The prefix and the suffix that mark the qualified name of a method that Python generated.
_DATACLASS_METHOD, _ANNOTATION_METHOD = "__create_fn__.", ".__annotate__"


def is_code(value: Any) -> bool:
    """Return whether `iterate_code_parts` handles `value`."""
    if isinstance(value, (FunctionType, CodeType, ModuleType, type, *_WRAPPER_TYPES)):
        return True
    return not _is_library_class(type(value)) and "__wrapped__" in getattr(value, "__dict__", ())


def iterate_code_parts(value: Any) -> Iterator[Any]:
    if isinstance(value, FunctionType):
        yield from _iterate_function_parts(value)
    elif isinstance(value, type):
        yield from _iterate_class_parts(value)
    elif isinstance(value, ModuleType):
        yield from ("module", value.__name__)
    elif isinstance(value, CodeType):
        yield from ("code", _describe_bytecode(value))
    elif isinstance(value, partial):
        yield from ("partial", value.func, value.args, value.keywords)
    elif isinstance(value, property | cached_property):
        yield from ("property", value.fget if isinstance(value, property) else value.func)
    else:  # An instance of a user's decorator class, which holds a copy of the docstring.
        attributes = {name: v for name, v in vars(value).items() if not _is_special(name)}
        yield from (type(value), value.__wrapped__, attributes)


def resolve_lazy_import(value: Any) -> Any:
    """Resolve a lazy import, so that its fingerprint is the same before and after its first use."""
    if not isinstance(value, LazyImportType):
        return value
    try:
        return value.resolve()
    except ImportError:
        return repr(value)


def iterate_closure(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # A variable that has no value yet.
            yield cell.cell_contents


def find_names(code: CodeType, *opnames: str) -> set[str]:
    """Return the operands of the instructions `opnames` in `code` and in the code nested in it."""
    nested = (find_names(c, *opnames) for c in code.co_consts if isinstance(c, CodeType))
    operands = (op.argval for op in dis.get_instructions(code) if op.opname in opnames)
    return set(operands).union(*nested)


def is_library_module(name: str | None) -> bool:
    name = name or ""
    if name.partition(".")[0] in {"cookoff", *sys.builtin_module_names}:
        return True
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return name != "__main__" and file.startswith(_get_library_directories())


def get_library_name(module_name: str, qualified_name: str) -> tuple[str, ...]:
    """Omit the submodule, since libraries move definitions between their private modules."""
    return "library", module_name.partition(".")[0], qualified_name


def _iterate_function_parts(function: FunctionType) -> Iterator[Any]:
    code, closure = function.__code__, list(iterate_closure(function))
    module_name = _get_defining_module(function)
    if not is_library_module(module_name):
        yield from ("function", _describe_function(function), code.co_freevars, closure)
        yield from (function.__defaults__, function.__kwdefaults__)
        variables = _select_variables(function.__globals__, find_names(code, "LOAD_GLOBAL"))
        yield variables
        attribute_names = find_names(code, "LOAD_ATTR")
        yield from _iterate_module_variables(
            [*variables.values(), *closure], attribute_names, set()
        )
    elif is_library_module(function.__module__):
        yield from get_library_name(function.__module__, function.__qualname__)
        if "<" in function.__qualname__:
            yield from (function.__defaults__, *closure)
    else:  # A library's decorator around a user's function.
        yield from (*get_library_name(module_name, code.co_qualname), *closure)


def _get_defining_module(function: FunctionType) -> str:
    """`functools.wraps` overwrites `__module__`, but not the globals."""
    return function.__globals__.get("__name__", "")


def _select_variables(namespace: dict[str, Any], names: set[str]) -> dict[str, Any]:
    # Sorted, because the digests within a reference cycle depend on where it is entered.
    return {name: namespace[name] for name in sorted(names & namespace.keys())}


def _iterate_module_variables(
    values: Iterable[Any], names: set[str], visited: set[ModuleType]
) -> Iterator[dict[str, Any]]:
    """Yield the variables `names` of the user's modules among `values`, as in `helpers.loss`."""
    for value in map(resolve_lazy_import, values):
        is_user_module = isinstance(value, ModuleType) and not is_library_module(value.__name__)
        if is_user_module and value not in visited:
            visited.add(value)
            yield (variables := _select_variables(vars(value), names))
            yield from _iterate_module_variables(variables.values(), names, visited)


def _iterate_class_parts(cls: type) -> Iterator[Any]:
    if _is_library_class(cls):
        yield from get_library_name(cls.__module__, cls.__qualname__)
        return
    members = {name: member for name, member in vars(cls).items() if _is_user_member(name, member)}
    yield from ("class", cls.__name__, cls.__bases__, members)
    for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
        defaults = field.default, field.default_factory
        yield from (field.name, [value for value in defaults if value is not dataclasses.MISSING])


def _is_library_class(cls: type) -> bool:
    if cls.__module__ == "builtins":  # Also that of a class from `exec` without a `__name__`.
        return "__firstlineno__" not in vars(cls)
    return is_library_module(cls.__module__)


def _is_user_member(name: str, member: Any) -> bool:
    """Exclude the docstring, and what Python or a library adds to a class: it varies by version."""
    if _is_special(name) and name != "__call__":
        function = inspect.unwrap(member)
        if not isinstance(function, FunctionType):
            return False
        qualified_name = function.__code__.co_qualname
        return not (
            qualified_name.startswith(_DATACLASS_METHOD)
            or qualified_name.endswith(_ANNOTATION_METHOD)
            or is_library_module(_get_defining_module(function))
        )
    is_library_descriptor = hasattr(type(member), "__get__") and _is_library_class(type(member))
    return not is_library_descriptor or is_code(member) or hasattr(member, "__wrapped__")


def _is_special(name: str) -> bool:
    return name.startswith("_") and name.endswith("_")


@cache
def _get_library_directories() -> tuple[str, ...]:
    return (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


def _describe_function(function: FunctionType) -> str:
    """Describe the parameters and the body, but not the name, defaults or decorators."""
    code = function.__code__
    bytecode = _describe_bytecode(code)
    with suppress(OSError, SyntaxError):
        source = "".join(inspect.findsource(function)[0])
        # The file may have been edited since the import, so its text must compile to `code`.
        for candidate, node in _compile_functions(source):
            if (
                candidate.co_qualname == code.co_qualname
                and _describe_bytecode(candidate) == bytecode
            ):
                return ascii((_describe_signature(code), _describe_syntax(node.body)))
    return bytecode


def _describe_bytecode(code: CodeType) -> str:
    """List the instructions with resolved operands, which leaves the docstring out."""
    bytecode = dis.Bytecode(code)
    instructions = [
        (instruction, operation)
        for instruction in bytecode
        for operation in _split_instruction(instruction)
    ]
    offsets = [instruction.offset for instruction, _ in instructions]
    operations = [
        (opname, bisect_left(offsets, operand) if instruction.opcode in dis.hasjump else operand)
        for instruction, (opname, operand) in instructions
    ]
    handlers = [
        (index, bisect_left(offsets, entry.target), entry.depth, entry.lasti)
        for entry in bytecode.exception_entries  # type: ignore[attr-defined]
        for index in range(bisect_left(offsets, entry.start), bisect_left(offsets, entry.end))
    ]
    return ascii((_describe_signature(code), operations, handlers))


def _split_instruction(instruction: dis.Instruction) -> list[tuple[str, Any]]:
    opname, opcode, value = instruction.opname, instruction.opcode, instruction.argval
    if opname in _IGNORED_OPNAMES:
        return []
    if accesses := _LOCAL_ACCESS.findall(opname):
        # Two accesses to local variables are fused into one instruction if they share a line.
        return list(zip(accesses, value if isinstance(value, tuple) else [value], strict=True))
    if opcode in dis.hasconst:
        return [(opname, _describe_constant(value))]
    is_index = opcode in (*dis.hasname, *dis.haslocal, *dis.hasfree, *dis.hasjump)
    return [(opname, value if is_index else instruction.arg)]


def _describe_constant(value: Any) -> Any:
    if isinstance(value, CodeType):
        return [_describe_bytecode(value)]
    return sorted(map(ascii, value)) if isinstance(value, frozenset) else ascii(value)


def _describe_signature(code: CodeType) -> tuple[Any, ...]:
    flags = code.co_flags & _SIGNATURE_FLAGS
    variadic_count = (flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + variadic_count]
    return names, code.co_posonlyargcount, code.co_argcount, flags


def _describe_syntax(node: Any) -> Any:
    """Unlike `ast.dump`, omit all empty fields, so that a later Python may add optional ones."""
    if isinstance(node, ast.Constant | ast.MatchSingleton):
        return ascii(node.value)
    if isinstance(node, list):
        return [_describe_syntax(item) for item in node if not _is_string_statement(item)]
    if isinstance(node, ast.AST):
        fields = ((name, _describe_syntax(value)) for name, value in ast.iter_fields(node))
        return type(node).__name__, sorted((name, value) for name, value in fields if value)
    return node


def _is_string_statement(node: Any) -> bool:
    is_constant = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_constant and isinstance(node.value.value, str)


@lru_cache(maxsize=8)
def _compile_functions(source: str) -> list[tuple[CodeType, _FunctionNode]]:
    """Return the code and the syntax tree of every function in `source`, without running it."""
    with warnings.catch_warnings(action="ignore"):  # They were shown at the first compilation.
        tree = ast.parse(source)
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT  # As in a notebook cell.
        module = compile(tree, "<source>", "exec", flags, dont_inherit=True)
    nodes = {
        (node.lineno, node.col_offset): node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)
    }
    return [(code, nodes[start]) for code, start in _locate_code(module) if start in nodes]


def _locate_code(parent: CodeType) -> Iterator[tuple[CodeType, Any]]:
    """Yield each nested code object with the line and column at which its definition starts."""
    for instruction in dis.get_instructions(parent):
        if isinstance(code := instruction.argval, CodeType) and instruction.positions:
            yield code, (instruction.positions.lineno, instruction.positions.col_offset)
            yield from _locate_code(code)
