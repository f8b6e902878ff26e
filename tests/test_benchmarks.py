import importlib
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture
def runner(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    return importlib.import_module("benchmarks.runner")


def test_every_benchmark_imports_and_has_a_summary(runner):
    benchmarks = runner.find_benchmarks()
    assert "accuracy" in benchmarks
    for name, (module, summary) in benchmarks.items():
        assert callable(getattr(importlib.import_module(f"benchmarks.{module}"), f"measure_{name}"))
        assert summary


def test_comparison_gives_ratios_of_scalars_and_changes_of_arrays(runner):
    metrics = {"seconds": 3.0, "prediction": np.array([1.0, 5.0]), "new": 7}
    baseline = {"seconds": 2.0, "prediction": np.array([1.5, 5.0])}
    assert runner.compare_metrics(metrics, baseline) == {
        "seconds": 3,
        "seconds ratio": 1.5,
        "prediction": 3,
        "prediction, max change": 0.5,
        "new": 7,
    }
