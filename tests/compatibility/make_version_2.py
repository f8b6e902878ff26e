"""Write the fixtures in `version-2/`. Run it with cookoff 0.2.0 (commit 316c9cf) installed.

The tests import its tables, which use integer arithmetic so that they are equal on every machine.
"""

import datetime
import json
import multiprocessing
import os
import sys
import warnings
from pathlib import Path

import numpy as np
import polars as pl
import scipy.sparse
from sklearn.ensemble import GradientBoostingRegressor

import cookoff

QUANTILE_LEVELS = [0.1, 0.5, 0.9]
WORDS = ["oak", "pine", "steel", "glass", "small", "large", "red", "blue", "chair", "table", "lamp"]


def generate_integers(row_count, modulus, stream):
    """Return pseudo-random integers in [0, modulus) that depend on no library's generator."""
    return np.array(
        [pow(48271, 1000 * stream + row, 2**31 - 1) % modulus for row in range(row_count)]
    )


def make_houses(row_count=120):
    area, town, age, noise = (
        generate_integers(row_count, modulus, stream)
        for stream, modulus in enumerate([900, 4, 80, 41], 1)
    )
    X = pl.DataFrame({"area": area + 100, "town": [f"town {code}" for code in town], "age": age})
    return X, area * (1.0 + town % 2) - 2 * age + noise + 300


def make_duplicated_houses():
    X, y = make_houses()
    rows = np.r_[:120, :30]
    return X[rows], y[rows]


def make_order_lines():
    """Return rows that repeat their order's columns and target, and differ in `quantity`."""
    X, y = make_houses(60)
    rows = np.repeat(np.arange(60), 3)
    return X[rows].with_columns(quantity=generate_integers(180, 1000, 9)), y[rows]


def make_listings(row_count=240):
    words = np.array([generate_integers(row_count, len(WORDS), 10 + s) for s in range(6)]).T
    size, day = generate_integers(row_count, 90, 20), generate_integers(row_count, 700, 21)
    dates = [datetime.date(2021, 1, 1) + datetime.timedelta(int(offset)) for offset in day]
    columns = {
        "title": [" ".join(WORDS[word] for word in row) for row in words],
        "size": [None if value < 8 else f"{value} cm" for value in size],
        "listed": dates,
        "sale": [f"sold {date:%d/%m/%Y}" for date in dates[::-1]],
        "maker": [f"{WORDS[row[0]]} {WORDS[row[1] % 4]} works" for row in words[::-1]],
        "is_new": day % 3 == 0,
    }
    return pl.DataFrame(columns), 30.0 * (words == 2).sum(axis=1) + size + day / 50


def make_sparse_table():
    X = (generate_integers(4000, 9, 30) == 0).reshape(100, 40) * 1.0
    return scipy.sparse.csr_matrix(X), X[:, :10].sum(axis=1) + generate_integers(100, 8, 35) / 16


def make_sales(month_count=48):
    month, store = np.repeat(np.arange(month_count), 3), np.tile(np.arange(3), month_count)
    dates = [datetime.date(2018 + int(index) // 12, int(index) % 12 + 1, 1) for index in month]
    X = pl.DataFrame({"month": dates, "store": [f"store {code}" for code in store]})
    return X, (50.0 + 20 * store) * (8 + month % 12) / 8 + generate_integers(len(month), 7, 40)


def make_trend():
    X, y = make_houses(200)
    day = generate_integers(200, 99991, 41) / 64
    return X.with_columns(day=day), y * (1 + day / 4096) ** 4


def make_two_targets():
    X, y = make_houses()
    return X, pl.DataFrame({"price": y, "rent": y / 8 + X["age"]})


#: By name: the table, and the arguments of `AutoRegressor` and of `fit`.
MODELS = {
    "ensemble": (make_houses, {"families": "gp,linear", "max_trials": 2}, {}),
    "boosting": (lambda: make_houses(30), {"families": "boosting"}, {}),
    "svr": (make_houses, {"families": "svr"}, {}),
    "smoother": (make_houses, {"families": "smoother"}, {}),
    "network": (make_houses, {"families": "network"}, {}),
    "monotone": (make_houses, {"families": "network", "monotone": {"area": 1}}, {}),
    "quantile": (make_houses, {"metric": ("quantile", 0.8)}, {}),
    "poisson": (make_houses, {"metric": "poisson"}, {}),
    "duplicates": (make_duplicated_houses, {}, {}),
    "text": (make_listings, {}, {}),
    "sparse": (make_sparse_table, {}, {}),
    "series": (make_sales, {}, {"time": "month", "series": "store", "horizon": 6}),
    "trend": (make_trend, {}, {"time": "day"}),
    "targets": (make_two_targets, {}, {}),
}


def compute_outputs(name, model):
    """Return what `model` predicts for a few rows, by method."""
    X = make_sales(54)[0][-8:] if name == "series" else MODELS[name][0]()[0][:8]
    return {
        "predict": model.predict(X).tolist(),
        "predict_interval": model.predict_interval(X, 0.8).tolist(),
        "predict_quantiles": model.predict_quantiles(X, QUANTILE_LEVELS).tolist(),
    }


def compute_absolute_error(y_true, y_pred):
    return np.abs(y_true - y_pred).mean()


def score_model(model, X, y):
    return model.score(X, y)


#: By name: the table, and the arguments of `AutoRegressor`.
RUNS = {
    "finished": (make_houses, {"max_trials": 3, "metric": compute_absolute_error}),
    "killed": (make_duplicated_houses, {"max_trials": 6, "time_budget": 600}),
    "dependent": (make_order_lines, {"max_trials": 2}),
}
#: By name, the table of a run of the command line.
COMMAND_RUNS = {
    "command-finished": make_houses,
    "command-killed": make_houses,
    "command-duplicates": make_duplicated_houses,
}


def fit_run(name, run_directory, **changes):
    make_table, arguments = RUNS[name]
    defaults = {"families": "linear,smoother", "cv": 2, "n_jobs": 1, "random_state": 0}
    model = cookoff.AutoRegressor(run_dir=run_directory, **defaults | arguments | changes)
    return model.fit(*make_table())


def make_fit_command(name, run_directory, max_trials=4):
    """Write the table beside `run_directory`, and return the arguments of `cookoff`."""
    X, y = COMMAND_RUNS[name]()
    path = run_directory.with_name("houses.csv")
    X.with_columns(price=y).write_csv(path)
    options = f"--target price --families linear,smoother --jobs 1 --max-trials {max_trials}"
    return ["fit", str(path), *options.split(), "--out", str(run_directory)]


def fit_search(journal, scoring=score_model):
    X, y = make_houses()
    search = cookoff.ASHASearchCV(
        GradientBoostingRegressor(n_estimators=9),
        {"learning_rate": ("uniform", 0.05, 0.9), "max_depth": [1, 2, 3]},
        n_initial_configs=6,
        scoring=scoring,
        journal=journal,
        random_state=0,
    )
    return search.fit(X.drop("town").to_numpy(), y)


def limit_interval_trees():
    """Keep the files small: the trees of the intervals take 300 kB by default."""
    from cookoff.auto.blend import calibration

    calibration._MOST_TREES = 3


def run_command(name, run_directory):
    from cookoff.cli.app import main

    limit_interval_trees()
    sys.argv[1:] = make_fit_command(name, run_directory)
    main()


def run_in_child(name, function, *arguments):
    """Call `function`. A run whose name says so is killed after its third journal record."""
    from cookoff.search.journal import Journal

    append = Journal.append

    def append_then_exit(journal, record):
        append(journal, record)
        if "killed" in name and len(journal.records) == 3:
            os._exit(0)

    Journal.append = append_then_exit
    function(*arguments)


def write_fixtures(directory):
    warnings.simplefilter("ignore", cookoff.DataWarning)
    limit_interval_trees()
    for kind in ("models", "runs", "searches"):
        (directory / kind).mkdir(parents=True)
    outputs = {}
    for name, (make_table, arguments, fit_arguments) in MODELS.items():
        defaults = {"families": "linear", "max_trials": 1, "cv": 2, "random_state": 0}
        model = cookoff.AutoRegressor(**defaults | arguments).fit(*make_table(), **fit_arguments)
        model.save(directory / "models" / f"{name}.cookoff")
        outputs[name] = compute_outputs(name, model)
    (directory / "models" / "outputs.json").write_text(json.dumps(outputs) + "\n")

    jobs = [(name, fit_run, name, directory / "runs" / name) for name in RUNS]
    jobs += [(name, run_command, name, directory / "runs" / name) for name in COMMAND_RUNS]
    jobs += [(n, fit_search, directory / "searches" / f"{n}.jsonl") for n in ("finished", "killed")]
    for job in jobs:
        child = multiprocessing.get_context("spawn").Process(target=run_in_child, args=job)
        child.start()
        child.join()
    for pattern in ("*.lock", "houses.csv"):
        for path in directory.rglob(pattern):
            path.unlink()
    for path in directory.rglob("report.html"):
        path.write_bytes(path.read_bytes()[:1000])  # The rest is plots, which nothing reads back.


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]))
