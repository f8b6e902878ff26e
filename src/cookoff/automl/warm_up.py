"""Compile, or load from the cache, all code that a fit runs, before its clock starts."""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from numba.core import event

from cookoff.automl.budget import Clock
from cookoff.automl.config import FitConfig
from cookoff.automl.ensemble import quantile_boosting
from cookoff.columns.schema import Schema
from cookoff.families.base import Family
from cookoff.families.registry import FAMILIES
from cookoff.features import derived, preprocessor
from cookoff.features.text.learning import find_token_columns
from cookoff.features.text.learning import warm_up as warm_up_text
from cookoff.forecasting import smoothing
from cookoff.machine import resolve_n_jobs
from cookoff.search.executors import warm_up_workers
from cookoff.trees.warm_up import warm_up as warm_up_trees

_BUILT_IN_FAMILIES = tuple(FAMILIES.values())
_LOCK = threading.Lock()
_READY_FAMILIES: set[str] = set()
# Numba compiles on one core, so a subprocess compiles these while this one compiles the trees.
_SUBPROCESS_FAMILIES = {"gp", "network"}
_SUBPROCESS_CODE = """
from cookoff.kernels.expert_fitting import warm_up as warm_up_kernels
from cookoff.network.training import warm_up as warm_up_network
warm_up_network(), warm_up_kernels()
"""


class _CompilationListener(event.Listener):
    """On the first cache miss, prints a message and may start the compiling subprocess."""

    def __init__(self, *, uses_subprocess: bool) -> None:
        self.uses_subprocess = uses_subprocess
        self.has_compiled = False
        self.process: subprocess.Popen[bytes] | None = None

    def on_start(self, event: Any) -> None:
        if self.has_compiled:
            return
        self.has_compiled = True
        message = "cookoff: compiling for this machine, once. The clock starts afterwards."
        print(message, file=sys.stderr, flush=True)
        # In a frozen application, `sys.executable` is not Python.
        if self.uses_subprocess and resolve_n_jobs(-1) > 1 and not getattr(sys, "frozen", False):
            # Like the import system, ignore entries that are not str, such as a Path.
            search_path = os.pathsep.join(entry for entry in sys.path if isinstance(entry, str))
            with suppress(OSError):  # This process compiles whatever is not in the cache.
                self.process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _SUBPROCESS_CODE],
                    env=os.environ | {"PYTHONPATH": search_path},
                    stdin=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                )

    def on_end(self, event: Any) -> None:
        pass


def warm_up(families: Iterable[Family] = _BUILT_IN_FAMILIES) -> float:
    """Compile the code of `families`. Return the seconds spent, or 0 if all was cached."""
    by_name = {family.name: family for family in families}
    if by_name.keys() <= _READY_FAMILIES:
        return 0.0
    clock = Clock()
    listener = _CompilationListener(uses_subprocess=not _SUBPROCESS_FAMILIES.isdisjoint(by_name))
    with _LOCK, event.install_listener("numba:compile", listener):
        warm_up_trees()
        preprocessor.warm_up()
        derived.warm_up()
        quantile_boosting.warm_up()
        smoothing.warm_up()
        listener.uses_subprocess = False
        if listener.process is not None:
            listener.process.wait()
        for name in by_name.keys() - _READY_FAMILIES:
            by_name[name].warm_up()
        _READY_FAMILIES.update(by_name)
    return clock.get_time() if listener.has_compiled else 0.0


def warm_up_schema(schema: Schema) -> float:
    """Compile the code that only some kinds of column need. Return the seconds spent."""
    start_time = time.perf_counter()
    if find_token_columns(schema):
        warm_up_text()
    return time.perf_counter() - start_time


def start_clock(config: FitConfig, elapsed_seconds: float = 0.0) -> Clock:
    """Compile on all workers, and return a clock that includes the caller's `elapsed_seconds`."""
    clock = Clock(elapsed_seconds)
    clock.add_seconds(-warm_up(config.families))
    # Loading cached code counts, unless that would consume most of a short budget.
    elapsed_seconds = min(clock.get_time(), (config.time_budget or 0) / 2)
    warm_up_workers(config.executor, config.n_jobs, partial(warm_up, config.families))
    return Clock(elapsed_seconds)
