"""Write the version-3 run directories. Run it with a release that writes that version.

The tests import `fit_run` and `make_fit_command`, to resume the same runs.
"""

import os
import sys
from pathlib import Path

import numpy as np
import polars as pl

import cookoff

RUN_ARGUMENTS = {
    "version-3-finished": {"max_trials": 3, "families": "linear,smoother"},
    "version-3-killed": {"time_budget": 600, "max_trials": 3, "families": "linear,smoother"},
    "version-3-series": {"max_trials": 2, "families": "linear"},
}


def make_orders():
    """Return 40 orders of 4 lines each, in whole numbers so that all machines agree."""
    order, line = np.divmod(np.arange(160), 4)
    table = pl.DataFrame(
        {"weight": order * 37 % 101, "distance": order * 53 % 89, "shop": order % 3}
    ).with_columns(shop="s" + pl.col("shop").cast(pl.String))
    return table, 3.0 * table["weight"].to_numpy() + order * 29 % 41 + line


def fit_run(name, run_directory):
    arguments = {"cv": 2, "n_jobs": 1, "random_state": 0, "run_dir": run_directory}
    regressor, (table, y) = cookoff.AutoRegressor(**arguments | RUN_ARGUMENTS[name]), make_orders()
    if "series" not in name:
        return regressor.fit(table, y)
    week, line = np.divmod(np.arange(len(y)), 4)
    table = table.with_columns(week=week, line=line)
    return regressor.fit(table, y, time="week", series="line", horizon=2)


def make_fit_command(run_directory):
    table, y = make_orders()
    path = run_directory.with_name("orders.csv")
    table.with_columns(price=y).write_csv(path)
    options = "--target price --max-trials 2 --families linear --seed 0"
    return ["fit", str(path), *options.split(), "--out", str(run_directory)]


def write_run(name, directory):
    """A run whose name says so is killed after its second journal record."""
    from cookoff.cli.app import run
    from cookoff.search.journal import Journal

    append = Journal.append

    def append_then_exit(journal, record):
        append(journal, record)
        if "killed" in name and len(journal.records) == 2:
            os._exit(0)

    Journal.append = append_then_exit
    if name in RUN_ARGUMENTS:
        fit_run(name, directory / name)
    else:
        run(make_fit_command(directory / name))


if __name__ == "__main__":
    write_run(sys.argv[1], Path(sys.argv[2]))
