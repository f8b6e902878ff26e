"""Seeded fits without a time budget. A refactoring must not change their predictions."""

import datetime
from typing import Any

import numpy as np
import polars as pl

import cookoff
from benchmarks import synthetic
from benchmarks.runner import Options, Rows
from benchmarks.timing import time_call

_ROW_COUNT, _TEST_ROW_COUNT = 400, 60

#: Training rows, targets, test rows, and the keyword arguments of `fit`.
type Problem = tuple[Any, Any, Any, dict[str, Any]]


def compute_power_loss(y_true: np.ndarray, y_pred: np.ndarray) -> float:
    return float(np.mean(np.abs(y_true - y_pred) ** 1.5))


def generate_cases(seed: int) -> dict[str, tuple[Problem, dict[str, Any]]]:
    """Return each case's problem, and its arguments of `AutoRegressor`."""
    random, count = np.random.default_rng(seed), _ROW_COUNT + _TEST_ROW_COUNT
    table = synthetic.generate_mixed_columns(count).select("x0", "x1", "n0", "word", "day")
    table = table.with_columns(
        x1=pl.when(pl.col("n0") > 250).then("x1"), size=pl.format("{} cm", pl.col("n0") % 200)
    )
    signal = table["x0"].to_numpy() / 200 + np.sin(table["n0"].to_numpy() / 800)
    X, X_test = table[:_ROW_COUNT], table[_ROW_COUNT:]
    y = np.exp(signal + random.normal(0, 0.2, count))[:_ROW_COUNT]
    plain: Problem = X, y, X_test, {}

    months = pl.date_range(datetime.date(2018, 1, 1), datetime.date(2023, 6, 1), "1mo", eager=True)
    panel = pl.DataFrame({"month": months}).join(pl.DataFrame({"store": [*"abcde"]}), how="cross")
    period, store = np.divmod(np.arange(len(panel)), 5)
    sales = (50 + 30 * store) * (8 + period % 12) / 8 + random.normal(0, 4, len(panel))
    forecast = {"time": "month", "series": "store", "horizon": 6}
    times = np.sort(random.uniform(0, 1000, _ROW_COUNT))
    trend = X.with_columns(t=times), y * (1 + times / 500) ** 4, X_test.with_columns(t=1200.0)
    parents, repeats = np.repeat(np.arange(150), 3), np.r_[:250, random.integers(0, 60, 150)]
    joined = X[parents].with_columns(quantity=random.normal(size=len(parents)))
    text, sparse = synthetic.generate_documents(500, 12), synthetic.generate_sparse(300, 1500)

    problems: dict[str, Problem] = {
        "weights": (X, y, X_test, {"sample_weight": random.uniform(0.2, 3, len(y))}),
        "groups": (X, y, X_test, {"groups": random.integers(0, 40, len(y))}),
        "targets": (X, np.column_stack([y, np.log(y)]), X_test, {}),
        "series": (panel[:-30], sales[:-30], panel[-30:], forecast),
        "trend": (*trend, {"time": "t"}),
        "join": (joined, y[parents], joined[::8], {}),
        "duplicates": (X[repeats], y[repeats], table[::8], {}),
        "text": (text.X_train, text.y_train, text.X_test, {}),
        "sparse": (sparse.X_train, sparse.y_train, sparse.X_test, {}),
    }
    metrics = "mae", "rmsle", "mape", "poisson", "gamma", ("tweedie", 1.3), ("quantile", 0.8)
    return {
        "default": (plain, {"max_trials": 9}),
        "kernels": (plain, {"families": "svr,smoother,forest", "max_trials": 3}),
        "monotone": (plain, {"monotone": {"x0": 1}}),
        "callable": (plain, {"metric": compute_power_loss}),
        **{str(metric): (plain, {"metric": metric}) for metric in metrics},
        **{name: (problem, {}) for name, problem in problems.items()},
    }


def measure_predictions(options: Options) -> Rows:
    """Predictions of 20 varied fits with max_trials and a seed. Use it with --against."""
    for seed in options.seeds:
        for name, ((X, y, X_test, fit_arguments), arguments) in generate_cases(seed).items():
            if options.is_selected(name):
                model = cookoff.AutoRegressor(random_state=seed, **{"max_trials": 4} | arguments)
                seconds = time_call(model.fit, X, y, **fit_arguments).seconds
                predictions, intervals = model.predict(X_test), model.predict_interval(X_test, 0.8)
                yield name, {"prediction": predictions, "interval": intervals, "fit s": seconds}
