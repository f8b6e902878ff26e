"""Simulate many cores on a Linux machine with few."""

import os
import threading
import time
from pathlib import Path

import joblib

from benchmarks.runner import Options, Rows
from benchmarks.tables import load_splits

_SIMULATED_CORE_COUNT = 16
_SAMPLING_SECONDS = 0.005


class ScaledClock:
    """A clock that is slower by the number of runnable threads per real core."""

    def __init__(self, core_count: int) -> None:
        self._get_real_time, self._core_count = time.perf_counter, core_count
        #: The real time of the last sample, the scaled time, and the rate since then.
        self._sample = self._get_real_time(), 0.0, 1.0
        threading.Thread(target=self._sample_load, daemon=True).start()

    def __call__(self) -> float:
        real_time, scaled_time, rate = self._sample
        return scaled_time + rate * (self._get_real_time() - real_time)

    def _sample_load(self) -> None:
        while True:
            time.sleep(_SAMPLING_SECONDS)
            runnable = int(Path("/proc/loadavg").read_text().split()[3].split("/")[0]) - 1
            rate = self._core_count / max(runnable, self._core_count)
            self._sample = self._get_real_time(), self(), rate


def measure_cores(options: Options) -> Rows:
    """RMSE on 16 simulated cores, over that on the real cores with as many core-seconds."""
    core_count = len(os.sched_getaffinity(0))
    time.perf_counter = ScaledClock(core_count)
    joblib.cpu_count = lambda: _SIMULATED_CORE_COUNT
    from benchmarks.automl import fit_split, score_model  # Imported now, to get that clock.

    core_seconds = options.budget * _SIMULATED_CORE_COUNT
    for split in load_splits(options, ["protein", "diamonds", "nyc_flights"]):
        simulated, real = (
            score_model(fit_split(split, core_seconds / n_jobs, n_jobs=n_jobs).result, split)
            for n_jobs in (_SIMULATED_CORE_COUNT, core_count)
        )
        yield split.label, {"RMSE / real cores": simulated / real}
