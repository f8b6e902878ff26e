"""Support for journals of earlier format versions, shared by all kinds of runs.

Version 2 fingerprinted a function by its raw bytecode. Each kind of run rewrites its header and
records in a `journal.Migration`.
"""

from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from cookoff.search.code_fingerprint import (
    find_names,
    get_library_name,
    is_library_module,
    iterate_closure,
)
from cookoff.search.fingerprint import Fingerprinter


def compute_version_2_fingerprint(*values: Any) -> str:
    """Return the fingerprint that release 0.2.0 computed on this version of Python."""
    return Fingerprinter(_is_code, _iterate_code_parts).compute_digest(values)


def _is_code(value: Any) -> bool:
    return isinstance(value, FunctionType | CodeType | ModuleType | type)


def _iterate_code_parts(value: FunctionType | CodeType | ModuleType | type) -> Iterator[Any]:
    if isinstance(value, ModuleType):
        yield from ("module", value.__name__)
    elif isinstance(value, CodeType):
        yield from ("code", value.co_code, value.co_consts, value.co_names)
    elif is_library_module(value.__module__):
        yield from get_library_name(value.__module__, value.__qualname__)
        if isinstance(value, FunctionType) and "<" in value.__qualname__:
            yield from (value.__defaults__, *iterate_closure(value))
    elif isinstance(value, type):
        methods = {k: v.__code__ for k, v in vars(value).items() if isinstance(v, FunctionType)}
        yield from ("class", value.__name__, value.__bases__, methods)
    else:
        yield from ("function", value.__code__, value.__defaults__, value.__kwdefaults__)
        yield from iterate_closure(value)
        names = find_names(value.__code__, "LOAD_GLOBAL") & value.__globals__.keys()
        yield {name: value.__globals__[name] for name in names}
