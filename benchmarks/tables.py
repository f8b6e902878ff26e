"""The one table loader: a data directory's tables, their splits, and peers' stored results.

A data directory holds `NAME.parquet` for each entry of its `manifest.json`.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from benchmarks.runner import Options

TEST_FOLD_COLUMN = "test_fold"


@dataclass(frozen=True)
class Split:
    """Training and test rows. X is a Polars frame, or an array or a sparse matrix if generated."""

    name: str
    X_train: Any
    y_train: np.ndarray
    X_test: Any
    y_test: np.ndarray
    seed: int = 0
    #: The table's entry in the manifest.
    entry: dict[str, Any] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"{self.name}, seed {self.seed}" if self.seed else self.name

    def compute_rmse(self, predictions: np.ndarray) -> float:
        return float(np.sqrt(np.mean((predictions - self.y_test) ** 2)))

    def compute_coverage(self, intervals: np.ndarray) -> float:
        return float(np.mean((intervals[:, 0] <= self.y_test) & (self.y_test <= intervals[:, 1])))

    def to_arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the training and test rows as floats, with strings as ordinal codes."""
        if isinstance(self.X_train, np.ndarray):
            return self.X_train, self.X_test
        strings = pl.selectors.string() | pl.selectors.categorical()
        table = pl.concat([self.X_train, self.X_test])
        table = table.with_columns(strings.cast(pl.String).rank("dense"))
        X = np.ascontiguousarray(table.cast(pl.Float64).to_numpy())
        return X[: len(self.y_train)], X[len(self.y_train) :]

    def to_pandas(self) -> tuple[Any, Any]:
        """Return the training and test rows with strings as categories and dates as numbers."""
        table = pl.concat([self.X_train, self.X_test]).with_columns(
            pl.selectors.string().cast(pl.Categorical), pl.selectors.temporal().to_physical()
        )
        frame = table.to_pandas()
        return frame[: len(self.y_train)], frame[len(self.y_train) :]


def split_rows(
    name: str, X: Any, y: np.ndarray, order: np.ndarray | None = None, **fields: Any
) -> Split:
    """Train on the first 80% of the row indices `order`, and test on the rest."""
    train, test = np.split(np.arange(len(y)) if order is None else order, [len(y) * 4 // 5])
    return Split(name, X[train], y[train], X[test], y[test], **fields)


def get_data_directory(options: Options) -> Path:
    if options.data is None:
        raise ValueError("This benchmark needs a data directory as its second argument.")
    return options.data


def load_tables(
    options: Options, default_names: Sequence[str] = ()
) -> Iterator[tuple[dict[str, Any], pl.DataFrame]]:
    """Yield the manifest entry and the rows of `options.tables`, or `default_names`, or all."""
    directory, names = get_data_directory(options), options.tables or default_names
    for entry in json.loads((directory / "manifest.json").read_text(encoding="utf-8")):
        if not names or entry["name"] in names:
            yield entry, pl.read_parquet(directory / f"{entry['name']}.parquet")


def load_splits(options: Options, default_names: Sequence[str] = ()) -> Iterator[Split]:
    """Yield a split of each table for each of `options.seeds`.

    The test rows are fold 0 of a table with a `test_fold` column, the last 20% of one whose entry
    has a `time`, and otherwise the last 20% after a shuffle by the seed.
    """
    for entry, table in load_tables(options, default_names):
        name, X = entry["name"], table.drop(entry["target"], TEST_FOLD_COLUMN, strict=False)
        y = table[entry["target"]].cast(pl.Float64).to_numpy()
        for seed in options.seeds:
            if TEST_FOLD_COLUMN in table.columns:
                test = table[TEST_FOLD_COLUMN].to_numpy() == 0
                yield Split(name, X.filter(~test), y[~test], X.filter(test), y[test], seed, entry)
            else:
                order = None if "time" in entry else np.random.default_rng(seed).permutation(len(y))
                yield split_rows(name, X, y, order, seed=seed, entry=entry)


def load_stored_rmse(options: Options, split: Split) -> dict[str, float]:
    """Return the RMSE by system that `scores.csv` or `peers.csv` has for these test rows."""
    directory = get_data_directory(options)
    if (path := directory / "scores.csv").exists():
        return dict(pl.read_csv(path).filter(table=split.name, fold=0)["system", "rmse"].rows())
    if (path := directory / "peers.csv").exists() and split.seed == 0:
        rows = pl.read_csv(path).filter(table=split.name)["contestant", "budget_s", "rmse"].rows()
        return {f"{peer} {budget} s" if budget else peer: rmse for peer, budget, rmse in rows}
    return {}
