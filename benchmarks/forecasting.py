"""Forecasts of panels with the columns `series`, `time` and `y`."""

import numpy as np
import polars as pl

import cookoff
from benchmarks.automl import load_compiled_code
from benchmarks.runner import Options, Rows
from benchmarks.tables import get_data_directory, load_tables
from benchmarks.timing import time_call


def measure_forecasts(options: Options) -> Rows:
    """MASE of the median forecast of each panel's last horizon, beside published results."""
    load_compiled_code()
    scores = pl.read_csv(get_data_directory(options) / "scores.csv")
    for entry, panel in load_tables(options):
        name, horizon = entry["name"], entry["horizon"]
        panel = panel.sort("series", "time").with_columns(pl.col("y").fill_nan(None))
        is_test = pl.int_range(pl.len(), 0, -1).over("series") <= horizon
        history, future = panel.filter(~is_test), panel.filter(is_test).drop_nulls("y")
        changes = pl.col("y").diff(entry["mase_season"]).abs().mean()
        scales = history.group_by("series").agg(scale=changes).filter(pl.col("scale") > 0)
        reference = scores.filter(pl.col("system").str.to_lowercase() == "tirex", table=name)
        roles = {"time": "time", "series": "series", "horizon": horizon}
        for seed in options.seeds:
            model = cookoff.AutoRegressor(options.budget, random_state=seed)
            seconds = time_call(model.fit, history.drop("y"), history["y"], **roles).seconds
            lower, median, upper = model.predict_quantiles(future.drop("y"), [0.1, 0.5, 0.9]).T
            y = future["y"].to_numpy()
            errors = future.with_columns(error=np.abs(y - median)).join(scales, on="series")
            by_series = errors.group_by("series").agg((pl.col("error") / pl.col("scale")).mean())
            mase = by_series["error"].mean()
            metrics = {
                "MASE": mase,
                "/ seasonal naive": mase / entry["seasonal_naive_mase"]["published"],
                "/ TiRex": mase / reference["mase"][0],
                "80% coverage": np.mean((lower <= y) & (y <= upper)),
                "fit s": seconds,
            }
            yield name, metrics
