"""Quantiles and intervals of `AutoRegressor`."""

import lightgbm
import numpy as np
import polars as pl

from benchmarks.automl import fit_split
from benchmarks.runner import Options, Rows
from benchmarks.tables import Split, load_splits
from benchmarks.timing import time_call

_LEVELS = np.array([0.1, 0.5, 0.9])


def measure_quantiles(options: Options) -> Rows:
    """Pinball loss over that of LightGBM's quantile objective, calibration error, and cost."""
    for split in load_splits(options):
        model, y = fit_split(split, options.budget).result, split.y_test[:, None]
        model.predict_quantiles(split.X_test[:9], _LEVELS)
        quantiles, seconds, _ = time_call(model.predict_quantiles, split.X_test, _LEVELS)
        loss, peer_loss = (
            np.maximum(_LEVELS * errors, (_LEVELS - 1) * errors).mean()
            for errors in (y - quantiles, y - _predict_lightgbm_quantiles(split))
        )
        # A target that equals its quantile may count on either side of it.
        excess = (y < quantiles).mean(axis=0) - _LEVELS, _LEVELS - (y <= quantiles).mean(axis=0)
        metrics = {
            "pinball / LightGBM": loss / peer_loss,
            "max level error": max(np.max(excess), 0),
            "time / predict": seconds / time_call(model.predict, split.X_test).seconds,
        }
        yield split.label, metrics


def _predict_lightgbm_quantiles(split: Split) -> np.ndarray:
    (X, X_test), y, cut = split.to_arrays(), split.y_train, len(split.y_train) * 4 // 5
    boosters = (
        lightgbm.train(
            {"objective": "quantile", "alpha": level, "verbose": -1},
            lightgbm.Dataset(X[:cut], y[:cut]),
            num_boost_round=2000,
            valid_sets=[lightgbm.Dataset(X[cut:], y[cut:])],
            callbacks=[lightgbm.early_stopping(50, verbose=False)],
        )
        for level in _LEVELS
    )
    return np.sort(np.column_stack([booster.predict(X_test) for booster in boosters]))


def measure_extrapolation(options: Options) -> Rows:
    """Coverage of 90% intervals in a strong column's top decile, which training did not have."""
    for split in load_splits(options):
        X, y = split.X_train, split.y_train
        correlations = {
            column.name: abs(pl.select(pl.corr(column, pl.Series(y), method="spearman")).item())
            for column in X.select(pl.selectors.numeric())
            if column.n_unique() >= 10 and (column > column.quantile(0.9)).any()
        }
        column = X[max(correlations, key=correlations.__getitem__)]
        is_top = (column > column.quantile(0.9)).fill_null(False).to_numpy()
        rest, top = np.flatnonzero(~is_top), np.flatnonzero(is_top)[:4000]
        train, ordinary = np.split(rest, [min(len(rest) * 3 // 4, 3000)])
        splits = {
            name: Split(split.name, X[train], y[train], X[rows], y[rows], split.seed)
            for name, rows in {"top decile": top, "ordinary rows": ordinary[:4000]}.items()
        }
        model = fit_split(splits["top decile"], None, max_trials=7).result
        coverage = {
            name: test.compute_coverage(model.predict_interval(test.X_test))
            for name, test in splits.items()
        }
        yield f"{split.label}, {column.name}", coverage
