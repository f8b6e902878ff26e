import importlib
import json
import os
import pkgutil
import subprocess
import sys

import numba
import numpy as np
import pytest
from numba.core import config, event

from cookoff import compilation

SOURCES = {
    "factors": "FACTOR = 2\n",
    "inner": """from numba.extending import register_jitable
from engine.factors import (
    FACTOR,
)
@register_jitable
def scaled(x):
    return FACTOR * x
""",
    "outer": """from cookoff.compilation import compiled
from engine import inner
@compiled()
def entry(x):
    return inner.scaled(x)
@compiled(_nrt=False)
def third(values):
    return values[2]
""",
    "unrelated": "",
    "rounding": """import numpy as np
from numba import void
from numba.extending import intrinsic
from cookoff.compilation import compiled
@intrinsic
def disable_inlining(_):
    return void(), lambda context, builder, *_: builder.function.attributes.add("noinline")
@compiled(_nrt=False, fastmath={"reassoc", "contract", "nsz"})
def sum_squares(values):
    disable_inlining()
    total = 1.0
    for i in range(len(values)):  # LLVM reassociates this sum again in a second optimization.
        total += values[0] * (values[i] / values[1]) ** 2 / len(values)
    return total
@compiled(_nrt=False)
def call_sum_squares(values):
    return sum_squares(values)
def compute_sums():
    return [call_sum_squares(row) for row in np.random.default_rng(0).normal(size=(200, 103))]
@compiled()
def round_to_even(x):
    return (x + 1e16) - 1e16
@compiled(fastmath=True)
def call_round_to_even(x):
    return round_to_even(x)
""",
}


def unload_engine():
    for name in [name for name in sys.modules if name.partition(".")[0] == "engine"]:
        del sys.modules[name]
    compilation._hash_module.cache_clear()
    compilation._read_source_and_imports.cache_clear()
    importlib.invalidate_caches()


@pytest.fixture
def engine(tmp_path, monkeypatch):
    directory = tmp_path / "engine"
    directory.mkdir()
    for name, text in (SOURCES | {"__init__": ""}).items():
        (directory / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(config, "CACHE_DIR", "")
    monkeypatch.setattr("numba.misc.appdirs.AppDirs.user_cache_dir", str(tmp_path / "home"))
    yield directory
    unload_engine()


def import_entry():
    unload_engine()
    return importlib.import_module("engine.outer").entry


def call(entry=None, value=21):
    """Return the result in a simulated new process, and whether that had to compile."""
    entry = entry or import_entry()
    with event.install_recorder("numba:compile") as recorder:
        return entry(value), bool(recorder.buffer)


def list_entries(engine):
    return sorted(engine.parent.rglob("*.nb[ci]"))


def test_only_an_imported_source_invalidates_the_cache(engine):
    assert call() == (42, True)
    assert call(value=0.25) == (0.5, True)
    (engine / "unrelated.py").write_text("FACTOR = 5\n")
    assert call() == (42, False)
    assert call(value=0.25) == (0.5, False)
    (engine / "factors.py").write_text("FACTOR = 3\n")
    assert call() == (63, True)
    assert call() == (63, False)


def test_a_process_that_outlives_an_upgrade_leaves_no_old_code(engine):
    old = import_entry()
    (engine / "factors.py").write_text("FACTOR = 3\n")
    assert call(old) == (42, True)
    assert call() == (63, True)


def test_compiled_and_cached_code_round_identically(engine):
    expected = importlib.import_module("engine.rounding").compute_sums()
    # A real process, since this one keeps the symbols of the callee.
    code = """from engine.rounding import call_sum_squares, compute_sums
print(compute_sums())
assert call_sum_squares.stats.cache_hits"""
    environment = os.environ | {"NUMBA_CACHE_DIR": ""}
    output = subprocess.check_output(
        [sys.executable, "-c", code], cwd=engine.parent, env=environment, text=True
    )
    assert json.loads(output) == expected


def test_a_callee_does_not_inherit_fastmath_from_its_first_caller(engine):
    rounding = importlib.import_module("engine.rounding")
    rounding.call_round_to_even(0.5)
    assert rounding.round_to_even(0.5) == 0


def test_stale_entries_are_removed(engine, monkeypatch):
    call()
    for name in ("outer.entry-3.py312.nbi", "outer.entry-3.py312.1.nbc", "gone.f.nbc"):
        (engine / "__pycache__" / name).touch()
    (engine / "__pycache__" / "unrelated.f.nbc").touch()
    monkeypatch.setattr(numba, "__version__", "99")
    assert call() == (42, True)
    assert [entry.name.partition(".")[0] for entry in list_entries(engine)] == [
        "outer",
        "unrelated",
    ]


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: content[:900] + bytes([content[900] ^ 1]) + content[901:],
    ],
    ids=["empty", "truncated", "one bit"],
)
def test_a_corrupt_entry_is_recompiled(engine, corrupt):
    call()
    [entry] = list_entries(engine)
    entry.write_bytes(corrupt(entry.read_bytes()))
    assert call() == (42, True)
    assert call() == (42, False)


def test_a_read_only_cache_is_used_and_never_fatal(engine, monkeypatch):
    def raise_permission_error(path):
        raise PermissionError(path)

    call()
    monkeypatch.setattr(compilation, "atomic_write", raise_permission_error)
    assert call() == (42, False)
    assert call(value=0.25) == call(value=0.25) == (0.5, True)


def test_the_user_cache_directory_replaces_an_unwritable_package(engine):
    (engine / "__pycache__").touch()
    assert call() == (42, True)
    assert call() == (42, False)
    assert list_entries(engine)[0].is_relative_to(engine.parent / "home")


def test_a_configured_cache_directory_is_the_only_one(engine, monkeypatch):
    call()
    monkeypatch.setattr(config, "CACHE_DIR", str(engine.parent / "chosen"))
    assert call() == (42, True)
    assert call() == (42, False)


def test_bounds_checked_and_unchecked_code_coexist(engine, monkeypatch):
    for compiles in (True, False):
        for checks in (0, 1):
            monkeypatch.setattr(config, "BOUNDSCHECK", checks)
            assert call() == (42, compiles)


def test_asking_for_bounds_checks_never_gets_unchecked_code(engine, monkeypatch):
    for checks in (0, 1):
        monkeypatch.setattr(config, "BOUNDSCHECK", checks)
        import_entry()
        assert sys.modules["engine.outer"].third(np.arange(3)) == 2
    with pytest.raises(IndexError):
        sys.modules["engine.outer"].third(np.arange(3)[:2])


@pytest.mark.parametrize("package", ["cookoff.trees", "cookoff.kernels", "cookoff.network"])
def test_an_engines_key_covers_all_that_it_imports_and_no_other_engine(package):
    path = importlib.import_module(package).__path__
    for _, name, _ in pkgutil.iter_modules(path, f"{package}."):
        values = vars(importlib.import_module(name)).values()
        if any(isinstance(value, numba.core.dispatcher.Dispatcher) for value in values):
            sources = compilation.collect_sources(name).keys()
            modules = {getattr(value, "__module__", None) or "" for value in values}
            assert {module for module in modules if module.startswith(package)} <= sources
            engines = {"cookoff.trees", "cookoff.kernels", "cookoff.network"} - {package}
            assert not any(source.startswith(tuple(engines)) for source in sources)
