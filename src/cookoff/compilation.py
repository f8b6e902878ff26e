"""The decorator that compiles a function with Numba, and its disk cache of machine code.

Numba's cache watches only the file that defines a function. Machine code also contains functions
and constants of other files, so after an upgrade that cache would run stale code.

Results must not depend on the order in which functions are compiled or loaded. So a function
inherits no floating-point option from a caller, and runs only its own copies of its callees.
"""

import hashlib
import pickle
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from llvmlite.binding import Linkage
from numba.core import caching, config, serialize
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler, CompileResult

from cookoff.atomic import atomic_write

_OPTIONS = {
    "nogil": True,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,  # never used, and a tenth of the compilation time
    # If unset, these are inherited from whichever caller happens to be compiled first.
    "fastmath": False,
    "forceinline": False,
}
# A regular expression, since parsing every source file would slow down start-up.
_IMPORT = re.compile(r"\n(?:from|import) ([\w.]+)(?: import (\([^)]*|.*))?")
_DIGEST_LENGTH = 16
_CACHE_LINE_BYTES = 64


def compiled(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Like `numba.njit(**options)`: compile on the first call, release the GIL, cache on disk."""

    def wrap(function: Callable[..., Any]) -> Any:
        dispatcher = numba.njit(pipeline_class=_SelfContainedCompiler, **_OPTIONS | options)(
            function
        )
        with suppress(OSError):  # Without readable sources, stale code could not be detected.
            dispatcher._cache = _MachineCodeCache(function)
        return dispatcher

    return wrap


def find_cache_directory(function: Any) -> Path | None:
    """Return the directory that holds machine code for the module of `function`, if any does."""
    cache = function._cache
    directories = cache._directories if isinstance(cache, _MachineCodeCache) else []
    return next((path for path in directories if any(path.glob(f"{cache._prefix}*"))), None)


def allocate_aligned(size: int, dtype: type = np.int64) -> np.ndarray:
    """Return an uninitialized array that starts on a cache line, so no vector straddles two."""
    n_bytes = size * np.dtype(dtype).itemsize
    memory = np.empty(n_bytes + _CACHE_LINE_BYTES, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE_BYTES
    return memory[start : start + n_bytes].view(dtype)


def collect_sources(module: str) -> dict[str, bytes]:
    """Return the source of `module` and of its transitive imports from the same package."""
    sources, pending = {}, [module]
    while pending:
        if (name := pending.pop()) not in sources and name != __name__:
            sources[name], imports = _read_source_and_imports(name)
            pending += imports
    return sources


@cache
def _read_source_and_imports(module: str) -> tuple[bytes, list[str]]:
    source = Path(sys.modules[module].__file__ or "").read_bytes()
    names = []
    for parent, members in _IMPORT.findall("\n" + source.decode()):
        if parent.partition(".")[0] == module.partition(".")[0]:
            names += [parent, *(f"{parent}.{name}" for name in re.findall(r"\w+", members))]
    return source, [name for name in names if name in sys.modules]


def _compute_digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:_DIGEST_LENGTH]


@cache
def _hash_module(module: str) -> str:
    """Hash everything whose change makes the machine code of `module` permanently stale."""
    toolchain = numba.__version__, llvmlite.__version__, np.__version__
    own_source, _ = _read_source_and_imports(__name__)
    return _compute_digest(repr(toolchain).encode(), own_source, *collect_sources(module).values())


class _SelfContainedLibrary(JITCodeLibrary):
    """Machine code whose calls are bound to its own copies of the callees.

    Numba optimizes a copy of each callee again in the caller's library, so with `fastmath` the
    copies can round differently. They are weak symbols, which the linker would resolve to a copy
    that is already loaded: the callee's own after compiling, but not after loading from the cache.
    """

    def _finalize_specific(self) -> None:
        functions = self.get_defined_functions()
        callees = [function for function in functions if function.linkage == Linkage.linkonce_odr]
        # Private only while machine code is emitted, since linkage also affects inlining, both in
        # this library and in those of its callers.
        for callee in callees:
            callee.linkage = Linkage.private
        super()._finalize_specific()
        for callee in callees:
            callee.linkage = Linkage.linkonce_odr


class _SelfContainedCompiler(Compiler):
    """Numba's default pipeline, which emits into a `_SelfContainedLibrary`."""

    def compile_extra(self, func: Callable[..., Any]) -> Any:
        library = _SelfContainedLibrary(self.state.targetctx.codegen(), func.__qualname__)
        library.enable_object_caching()
        self.state.library = library
        return super().compile_extra(func)


class _MachineCodeCache(caching.NullCache):
    """One file `MODULE.HASH.FUNCTION.VARIANT.nbc` per signature, which starts with its checksum.

    The directories are Numba's. All are read, and the first writable one is written.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._source, self._name = Path(function.__code__.co_filename), function.__name__
        # Hash at import time: by the first call, an upgrade may have replaced the files.
        self._prefix = f"{self._source.stem}.{_hash_module(function.__module__)}."
        locators = [caching.InTreeCacheLocator, caching.UserWideCacheLocator]
        self._directories = [
            Path(locator(function, str(self._source)).get_cache_path())
            for locator in ([caching.UserProvidedCacheLocator] if config.CACHE_DIR else locators)
        ]

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        for path in self._get_paths(signature, context.codegen()):
            with suppress(Exception):  # Any unreadable entry is replaced by compiling again.
                content = path.read_bytes()
                checksum, payload = content[:_DIGEST_LENGTH], content[_DIGEST_LENGTH:]
                if checksum.decode() == _compute_digest(payload):
                    return CompileResult._rebuild(context, *pickle.loads(payload))
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:  # addresses that are valid in this process only
            return
        payload = serialize.dumps(result._reduce())
        for path in self._get_paths(signature, result.codegen):
            with suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                with atomic_write(path) as file:
                    file.write(_compute_digest(payload).encode() + payload)
                self._remove_stale_entries(path.parent)
                return

    def _get_paths(self, signature: Any, codegen: Any) -> list[Path]:
        """Variants coexist, so machines that share a directory do not evict each other's code."""
        python = sys.implementation.cache_tag, getattr(sys, "abiflags", "")
        variant = signature, codegen.magic_tuple(), python, bool(config.BOUNDSCHECK), config.OPT
        name = f"{self._prefix}{self._name}.{_compute_digest(repr(variant).encode())}.nbc"
        return [directory / name for directory in self._directories]

    def _remove_stale_entries(self, directory: Path) -> None:
        """Delete this module's entries with another hash, or Numba's, and those of no module."""
        for entry in directory.glob("*.nb[ci]"):
            source = self._source.with_stem(entry.name.partition(".")[0])
            is_outdated = source == self._source and not entry.name.startswith(self._prefix)
            if is_outdated or not source.exists():
                with suppress(OSError):
                    entry.unlink()
