import os
import subprocess
import sys
from pathlib import Path

from cookoff.automl.warm_up import _CompilationListener

LIST_COMPILED_FUNCTIONS = """
import numpy as np
from numba.core import event
from cookoff import AutoRegressor
from cookoff.automl.warm_up import warm_up

warm_up()
random = np.random.default_rng(0)
X = np.asfortranarray(random.lognormal(size=(300, 4)), np.float32)
X[::9, 0] = np.nan
with event.install_recorder("numba:compile") as recorder:
    for metric, time in (("rmse", None), ("mae", np.arange(300))):
        model = AutoRegressor(max_trials=16, cv=2, metric=metric, random_state=0)
        model.fit(X, X[:, 1] * X[:, 2], random.random(300), time=time).predict_interval(X)
print({entry.data["dispatcher"].__name__ for _, entry in recorder.buffer})
"""


def test_nothing_compiles_once_the_clock_has_started():
    output = subprocess.check_output([sys.executable, "-c", LIST_COMPILED_FUNCTIONS], text=True)
    assert output.strip() == "set()"


def test_compiling_subprocess_gets_only_the_str_entries_of_sys_path(monkeypatch):
    environments = []
    monkeypatch.setattr(sys, "path", ["first", Path("ignored"), b"ignored", None, "second"])
    monkeypatch.setattr(subprocess, "Popen", lambda *_, env, **__: environments.append(env))
    monkeypatch.setitem(
        _CompilationListener.on_start.__globals__, "resolve_n_jobs", lambda n_jobs: 2
    )
    listener = _CompilationListener(uses_subprocess=True)
    listener.on_start(None)
    assert [env["PYTHONPATH"] for env in environments] == [f"first{os.pathsep}second"]
