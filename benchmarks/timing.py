"""The one timer of the benchmarks."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import psutil

_SAMPLING_SECONDS = 0.01


class Timing(NamedTuple):
    #: Of the last call.
    result: Any
    #: Of the fastest call.
    seconds: float
    #: The rise in resident memory, child processes included. NaN unless `track_memory`.
    megabytes: float


def time_call(
    function: Callable[..., Any],
    *arguments: Any,
    repeat_seconds: float = 0,
    track_memory: bool = False,
    **keywords: Any,
) -> Timing:
    """Time `function(*arguments, **keywords)`, and repeat it until `repeat_seconds` have passed."""
    samples, is_done = [_get_resident_bytes()] if track_memory else [], threading.Event()

    def sample_memory() -> None:
        while not is_done.wait(_SAMPLING_SECONDS):
            with suppress(psutil.Error):  # A child process ended.
                samples.append(_get_resident_bytes())

    if track_memory:
        threading.Thread(target=sample_memory, daemon=True).start()
    durations: list[float] = []
    try:
        while not durations or sum(durations) < repeat_seconds:
            start = time.perf_counter()
            result = function(*arguments, **keywords)
            durations.append(time.perf_counter() - start)
    finally:
        is_done.set()
    megabytes = (max(samples) - samples[0]) / 1e6 if track_memory else float("nan")
    return Timing(result, min(durations), megabytes)


def _get_resident_bytes() -> int:
    process = psutil.Process()
    return sum(each.memory_info().rss for each in [process, *process.children(recursive=True)])
