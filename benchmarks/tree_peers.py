"""Other libraries' forests and boosters, as functions that fit on arrays.

This module does not import cookoff, so it also runs under a Python for which a peer has a build.
"""

import json
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.runner import Options
from benchmarks.synthetic import generate_friedman
from benchmarks.tables import Split, load_splits
from benchmarks.timing import time_call

FOREST_THREAD_COUNT = 2
BOOSTING_PARAMS = {"learning_rate": 0.1, "min_samples_leaf": 20}
REPEAT_SECONDS = 0.3
#: The number of boosting rounds, by generated shape. Real tables get 200.
_ROUND_COUNTS = {(500, 10): 200, (5_000, 500): 30, (1_000_000, 20): 10}
#: For a peer's process to start, import and receive the table.
_STARTUP_SECONDS = 2.5


def load_cases(options: Options) -> Iterator[tuple[Split, int, int]]:
    """Yield real and generated splits, with their numbers of forest trees and boosting rounds."""
    for split in load_splits(options):
        yield split, 100 if len(split.y_train) < 100_000 else 10, 200
    for (row_count, column_count), round_count in _ROUND_COUNTS.items():
        if options.is_selected(f"{row_count}x{column_count}"):
            yield generate_friedman(row_count, column_count), 10, round_count


def fit_lightgbm(X: np.ndarray, y: np.ndarray, round_count: int, depth: int, n_jobs: int) -> Any:
    import lightgbm

    params = {"max_depth": depth, "num_leaves": 2**depth, "num_threads": n_jobs, "verbose": -1}
    return lightgbm.train(params | BOOSTING_PARAMS, lightgbm.Dataset(X, y), round_count)


def fit_xgboost(X: np.ndarray, y: np.ndarray, round_count: int, depth: int, n_jobs: int) -> Any:
    import xgboost

    return xgboost.XGBRegressor(
        n_estimators=round_count,
        max_depth=depth,
        learning_rate=BOOSTING_PARAMS["learning_rate"],
        min_child_weight=BOOSTING_PARAMS["min_samples_leaf"],
        reg_lambda=0,
        tree_method="hist",
        n_jobs=n_jobs,
    ).fit(X, y)


def _time_onedal_forest(X: np.ndarray, y: np.ndarray, tree_count: int) -> float:
    from sklearnex.ensemble import RandomForestRegressor

    X = np.where(np.isnan(X), np.nanmedian(X, axis=0), X)  # It does not accept NaN.
    model = RandomForestRegressor(tree_count, n_jobs=FOREST_THREAD_COUNT, random_state=0)
    seconds = time_call(model.fit, X, y, repeat_seconds=REPEAT_SECONDS).seconds
    if not hasattr(model, "_onedal_estimator"):
        raise RuntimeError("scikit-learn-intelex fell back on scikit-learn.")
    return seconds


def _time_ydf_forest(X: np.ndarray, y: np.ndarray, tree_count: int) -> float:
    import ydf

    learner = ydf.RandomForestLearner(
        label="y",
        task=ydf.Task.REGRESSION,
        num_trees=tree_count,
        max_depth=-1,
        min_examples=1,
        num_candidate_attributes=-1,
        discretize_numerical_columns=True,
        compute_oob_performances=False,
        num_threads=FOREST_THREAD_COUNT,
    )
    table = {f"x{index}": column.copy() for index, column in enumerate(X.T)} | {"y": y}
    return time_call(learner.train, table, verbose=0, repeat_seconds=REPEAT_SECONDS).seconds


def _time_lightgbm_forest(X: np.ndarray, y: np.ndarray, tree_count: int) -> float:
    import lightgbm

    params = {
        "boosting": "rf",
        "bagging_fraction": 0.632,
        "bagging_freq": 1,
        "num_leaves": min(len(y), 2**17),  # LightGBM's limit
        "min_data_in_leaf": 1,
        "histogram_pool_size": 1024,
        "num_threads": FOREST_THREAD_COUNT,
        "verbose": -1,
    }
    return time_call(
        lambda: lightgbm.train(params, lightgbm.Dataset(X, y), tree_count),
        repeat_seconds=REPEAT_SECONDS,
    ).seconds


_FORESTS: dict[str, Callable[[np.ndarray, np.ndarray, int], float]] = {
    "sklearnex": _time_onedal_forest,
    "ydf": _time_ydf_forest,
    "lightgbm": _time_lightgbm_forest,
}


def time_fastest_forest(split: Split, tree_count: int) -> float:
    """Return the least fit time of the installed peers. One that falls behind is stopped."""
    best = np.inf
    for function in (function for package, function in _FORESTS.items() if find_spec(package)):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            result = pool.apply_async(function, (split.to_arrays()[0], split.y_train, tree_count))
            result.wait(None if best == np.inf else best + _STARTUP_SECONDS)
            best = min(best, result.get()) if result.ready() else best
    return best


def get_cache_path(directory: Path) -> Path:
    return directory / "fastest_forests.json"


if __name__ == "__main__":
    data_directory, cache_directory, *names = sys.argv[1:]
    cases = load_cases(Options(Path(data_directory), names))
    seconds = {split.label: time_fastest_forest(split, count) for split, count, _ in cases}
    Path(cache_directory).mkdir(parents=True, exist_ok=True)
    get_cache_path(Path(cache_directory)).write_text(json.dumps(seconds), encoding="utf-8")
