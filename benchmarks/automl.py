"""Accuracy, time and memory of `AutoRegressor`, through the public interface."""

import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import cookoff
from benchmarks import synthetic
from benchmarks.peers import PEERS
from benchmarks.runner import Metrics, Options, Rows
from benchmarks.tables import Split, load_splits, load_stored_rmse
from benchmarks.timing import Timing, time_call

#: A data directory has stored results of one of these.
REFERENCE_SYSTEMS = ("autogluon 60 s", "AutoGluon 1.4 (best, 4h)", "AutoGluon_bq_v1 4h8c")
_SEVERAL_TARGETS = {
    "california_housing": ["median_income", "housing_median_age"],
    "diamonds": ["depth", "table"],
}


@cache
def load_compiled_code() -> None:
    """Keep the process's one-time loading out of the first timed fit."""
    split = synthetic.generate_friedman(200, 5)
    families = "boosting,gp,network,linear,forest,smoother,svr"
    cookoff.AutoRegressor(max_trials=7, families=families, cv=2).fit(split.X_train, split.y_train)


def fit_split(
    split: Split, budget: float | None, track_memory: bool = False, **arguments: Any
) -> Timing:
    """Time a fit on the training rows. The result is the `Model`."""
    load_compiled_code()
    fit = cookoff.AutoRegressor(budget, random_state=split.seed, **arguments).fit
    time = split.entry.get("time")
    timing = time_call(fit, split.X_train, split.y_train, time=time, track_memory=track_memory)
    return timing._replace(result=timing.result.model_)


def score_model(model: Any, split: Split) -> float:
    return split.compute_rmse(model.predict(split.X_test))


def time_predictions(model: cookoff.Model, split: Split) -> Metrics:
    """Return the file size, and the loaded model's time for one row and for the test rows."""
    with tempfile.TemporaryDirectory() as directory:
        model.save(path := Path(directory, "model.cookoff"))
        model, megabytes = cookoff.load(path), path.stat().st_size / 1e6
    batch = time_call(model.predict, split.X_test, repeat_seconds=0.2).seconds
    row_seconds = [time_call(model.predict, split.X_test[i : i + 1]).seconds for i in range(31)]
    return {
        "file MB": megabytes,
        "one row ms": 1e3 * np.median(row_seconds),
        "batch µs per row": 1e6 * batch / len(split.y_test),
    }


def measure_accuracy(options: Options) -> Rows:
    """Test RMSE, interval coverage, fit time and prediction time, beside stored or named peers."""
    for split in load_splits(options):
        model, seconds, _ = fit_split(split, options.budget)
        predictions, intervals = model.predict_with_interval(split.X_test)
        rmse, stored = split.compute_rmse(predictions), load_stored_rmse(options, split)
        metrics = {
            "RMSE": rmse,
            "90% coverage": split.compute_coverage(intervals),
            "fit s": seconds,
            "trials": len(model.leaderboard_),
        }
        metrics |= time_predictions(model, split)
        if reference := next((name for name in REFERENCE_SYSTEMS if name in stored), None):
            metrics[f"RMSE / {reference}"] = rmse / stored[reference]
            metrics["RMSE / best stored"] = rmse / min(stored.values())
        for peer in options.variants:
            peer_rmse = split.compute_rmse(PEERS[peer](split, options.budget))
            metrics[f"RMSE / {peer}"] = rmse / peer_rmse
        yield split.label, metrics


def measure_scaling(options: Options) -> Rows:
    """Fit time and peak memory on generated tables of extreme shapes."""
    shapes = (50, 5), (5_000, 20), (300_000, 20), (3_000_000, 20), (5_000, 2_000)
    cases: dict[str, Callable[[], Split]] = {
        f"{rows}x{columns}": partial(synthetic.generate_friedman, rows, columns)
        for rows, columns in shapes
    }
    cases["documents"] = partial(synthetic.generate_documents, 250_000, 200)
    cases["sparse"] = partial(synthetic.generate_sparse, 125_000, 100_000)
    for name in filter(options.is_selected, cases):
        split = cases[name]()
        try:
            model, seconds, megabytes = fit_split(split, options.budget, track_memory=True)
        except ValueError as error:
            yield f"{name}: {error}", {}
            continue
        metrics = {"fit s": seconds, "peak MB": megabytes, "RMSE": score_model(model, split)}
        yield name, metrics | time_predictions(model, split)


def measure_retraining(options: Options) -> Rows:
    """RMSE of a refit, and of a continued run, over that of a fresh fit."""
    names = "concrete", "kin8nm", "bike_sharing", "california_housing", "diamonds"
    for split in load_splits(options, names):
        X, y, half = split.X_train, split.y_train, len(split.y_train) // 2
        fresh_rmse = score_model(fit_split(split, options.budget).result, split)
        estimator = cookoff.AutoRegressor(options.budget, random_state=split.seed)
        timings = {"refit": time_call(cookoff.refit, estimator.fit(X[:half], y[:half]), X, y)}
        with tempfile.TemporaryDirectory() as directory:
            fit_split(split, options.budget / 2, run_dir=directory)
            timings["continued"] = fit_split(split, options.budget, run_dir=directory)
        metrics = {}
        for name, timing in timings.items():
            metrics[f"{name} RMSE"] = score_model(timing.result, split) / fresh_rmse
            metrics[f"{name} s"] = timing.seconds
        yield split.label, metrics


def measure_targets(options: Options) -> Rows:
    """RMSE of three targets in one budget, over that of separate fits in a third of it each."""
    load_compiled_code()
    for split in load_splits(options, list(_SEVERAL_TARGETS)):
        names = _SEVERAL_TARGETS[split.name]
        X, X_test = split.X_train.drop(names), split.X_test.drop(names)
        Y = np.column_stack([split.y_train, split.X_train[names]])
        Y_test = np.column_stack([split.y_test, split.X_test[names]])
        joint = cookoff.AutoRegressor(options.budget, random_state=split.seed).fit(X, Y)
        for index, predictions in enumerate(joint.predict(X_test).T):
            single = Split(split.name, X, Y[:, index], X_test, Y_test[:, index], split.seed)
            separate_rmse = score_model(fit_split(single, options.budget / 3).result, single)
            ratio = single.compute_rmse(predictions) / separate_rmse
            yield f"{split.label}, target {index}", {"RMSE / separate": ratio}


def measure_categories(options: Options) -> Rows:
    """RMSE on additive effects of two large categories, beside the ideal one-hot ridge."""
    noise = 0.5
    for seed in options.seeds:
        split = synthetic.generate_crossed_categories(seed, noise)
        # The ideal penalty is the variance of the noise over that of the effects.
        ridge = make_pipeline(OneHotEncoder(handle_unknown="ignore"), Ridge(noise**2))
        models = {
            "cookoff": fit_split(split, options.budget).result,
            "ridge": ridge.fit(split.X_train, split.y_train),
        }
        yield split.label, {name: score_model(model, split) for name, model in models.items()}
