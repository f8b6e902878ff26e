"""Explanations and reports."""

import itertools
import math
from collections.abc import Callable

import numpy as np

import cookoff
from benchmarks.automl import fit_split
from benchmarks.runner import Options, Rows
from benchmarks.tables import load_splits
from benchmarks.timing import time_call

type Predict = Callable[[np.ndarray], np.ndarray]

_EXPLAINED_ROW_COUNT, _SIMULATION_COUNT = 20, 400


def measure_explanations(options: Options) -> Rows:
    """Error of `explain` in percent of the predictions' standard deviation, and its cost."""
    for split in load_splits(options, ["concrete", "kin8nm", "cpu_act"]):
        model = fit_split(split, options.budget).result.drop_known_groups()
        rows = split.X_test[:_EXPLAINED_ROW_COUNT]
        batch = time_call(model.predict, split.X_test, n_jobs=1, repeat_seconds=0.2)
        explanation = time_call(model.explain, rows, n_jobs=1)
        encoded = model.schema.encode(rows)
        compute = _enumerate_subsets if encoded.shape[1] <= 10 else _sample_permutations
        expected = [compute(model.predict_encoded, row, model.background) for row in encoded]
        actual = explanation.result[model.schema.used_columns].to_numpy()
        errors = 100 * (actual - expected) / batch.result.std()
        cost = (explanation.seconds / len(rows)) / (batch.seconds / len(split.y_test))
        metrics = {"RMS error %": np.sqrt(np.mean(errors**2)), "max error %": np.abs(errors).max()}
        yield f"{split.label}, {encoded.shape[1]} columns", metrics | {"cost in predictions": cost}


def _enumerate_subsets(predict: Predict, row: np.ndarray, background: np.ndarray) -> np.ndarray:
    """Return exact Shapley values."""
    d = len(row)
    masks = np.array(list(itertools.product([False, True], repeat=d)))
    values = predict(np.where(masks[:, None], row, background).reshape(-1, d)).reshape(2**d, -1)
    weights = np.array([1 / (d * math.comb(d - 1, size)) for size in range(d)] + [0])
    sizes = masks.sum(axis=1, keepdims=True)
    return values.mean(axis=1) @ np.where(masks, weights[sizes - 1], -weights[sizes])


def _sample_permutations(predict: Predict, row: np.ndarray, background: np.ndarray) -> np.ndarray:
    """Return Shapley values from eight permutations and their reverses per background row."""
    ranks = np.random.default_rng(0).random((8 * len(background), len(row))).argsort(axis=1)
    ranks = np.vstack([ranks, len(row) - 1 - ranks])
    masks = ranks[:, None] < np.arange(len(row) + 1)[:, None]
    mixed = np.where(masks, row, np.tile(background, (16, 1))[:, None])
    steps = np.diff(predict(mixed.reshape(-1, len(row))).reshape(len(ranks), -1))
    return np.take_along_axis(steps, ranks, axis=1).mean(axis=0)


def measure_report(options: Options) -> Rows:
    """Time and size of the HTML report. The first includes importing Matplotlib."""
    for split in load_splits(options, ["ames_housing", "california_housing", "nyc_flights"]):
        model = fit_split(split, options.budget).result
        report, seconds, _ = time_call(model.report, None, split.X_test, split.y_test)
        yield split.label, {"seconds": seconds, "MB": len(report.html.encode()) / 1e6}


def measure_confidence(options: Options) -> Rows:
    """Simulated coverage of the RMSE's 95% interval, and errors of the paired baseline test."""
    random = np.random.default_rng(options.seeds[0])
    X = random.normal(size=(2000, 1))
    model = cookoff.AutoRegressor(max_trials=1, families=["linear"]).fit(X, X[:, 0])
    distributions = {
        "normal": lambda size: random.normal(size=size),
        "Student's t(5)": lambda size: random.standard_t(5, size) * 0.6**0.5,  # variance 1
    }
    for (name, draw), row_count in itertools.product(distributions.items(), (100, 2000)):
        predictions, outcomes = model.predict(X[:row_count]), []
        for _ in range(_SIMULATION_COUNT):
            # The two models' residuals have a variance of 5 and a correlation of 0.8.
            common, first, second = draw((3, row_count))
            y = predictions + 2 * common + first
            baselines = {"equal": y - 2 * common - second, "worse": y - 1.1 * (2 * common + second)}
            result = model.evaluate(X[:row_count], y, baselines=baselines)
            low, high = result["confidence"]["rmse"]
            equal, worse = (result["comparisons"][key]["verdict"] for key in baselines)
            outcomes.append([low <= 5**0.5 <= high, equal != "unclear", worse == "better"])
        names = "interval coverage", "false positives", "power at 10%"
        yield f"{name}, {row_count} rows", dict(zip(names, np.mean(outcomes, axis=0), strict=True))
