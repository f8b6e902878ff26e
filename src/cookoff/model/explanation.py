"""Explanations of predictions, in terms of the user's columns."""

from functools import partial
from typing import Protocol

import numpy as np
import polars as pl

from cookoff.columns.schema import Schema
from cookoff.model.shapley import ShapleySampler, select_by_kernel_herding

BASE_COLUMN = "(base)"
_STORED_BACKGROUND_ROWS = 32
# Every background row costs two predictions for each column, and more would change little.
_MAX_BACKGROUND_ROWS = 256
# Enough to select a background from, in a millisecond or two.
_MAX_CANDIDATES, _MAX_CANDIDATE_CELLS, _MAX_POOL_ROWS = 512, 16_384, 20_000
# A feature that is uncorrelated with the target may still matter.
_MIN_RELEVANCE = 0.1


class PredictEncoded(Protocol):
    def __call__(self, encoded: np.ndarray, *, n_jobs: int | None = None) -> np.ndarray: ...


class Explainer:
    """Explains `predict` relative to the rows `background`, which are in the schema's matrix."""

    def __init__(
        self,
        schema: Schema,
        predict: PredictEncoded,
        background: np.ndarray | None,
        n_jobs: int | None,
    ) -> None:
        if background is None:
            raise ValueError(
                "This model holds no training rows to compare with, as none that cookoff 0.1.0 "
                "saved does. Fit it again, or give some rows: model.explain(X, background=rows)."
            )
        if not len(background):
            raise ValueError("background has no rows. Give some that are typical of the data.")
        self._predict, predict_in_threads = predict, partial(predict, n_jobs=n_jobs)
        if len(background) > _MAX_BACKGROUND_ROWS:
            predictions, weights = predict_in_threads(background), np.ones(len(background))
            background = select_background(background, predictions, weights, _MAX_BACKGROUND_ROWS)
        source_names = [feature.column for feature in schema.features]
        self._names = list(dict.fromkeys([*schema.columns, *source_names]))
        positions = {name: position for position, name in enumerate(self._names, 1)}
        self._used_positions, feature_columns = np.unique(
            [positions[name] for name in source_names], return_inverse=True
        )
        self._sampler = ShapleySampler(predict_in_threads, feature_columns, background)

    def explain(
        self, encoded: np.ndarray, final_predictions: np.ndarray, n_jobs: int | None
    ) -> pl.DataFrame:
        """Return the Shapley values. The base absorbs what `final_predictions` add to `predict`."""
        predict = partial(self._predict, n_jobs=n_jobs)
        predictions = predict(encoded)
        table = np.zeros((len(encoded), 1 + len(self._names)), order="F")
        table[:, 0] = self._sampler.base + (final_predictions - predictions)
        table[:, self._used_positions] = self._sampler.compute_values(predict, encoded, predictions)
        return pl.from_numpy(table, [BASE_COLUMN, *self._names], orient="row")


def select_background(
    X: np.ndarray, y: np.ndarray, weights: np.ndarray, row_count: int = _STORED_BACKGROUND_ROWS
) -> np.ndarray:
    """Return `row_count` rows of `X` that are distributed like all, in each feature and in `y`."""
    count = max(min(_MAX_CANDIDATE_CELLS // X.shape[1], _MAX_CANDIDATES), 2 * row_count)
    pool = np.random.default_rng(0).choice(len(y), min(len(y), _MAX_POOL_ROWS), replace=False)
    pool = pool[np.argsort(y[pool], kind="stable")]
    # Systematic sampling along the sorted target, so a heavy row may be taken twice.
    cumulative = np.cumsum(weights[pool])
    rows = pool[np.searchsorted(cumulative, (np.arange(count) + 0.5) / count * cumulative[-1])]
    ranks = np.column_stack([np.sort(v).searchsorted(v) for v in (*X[rows].T, y[rows])])
    ranks = (ranks - ranks.mean(axis=0)) / np.maximum(ranks.std(axis=0), 1)
    relevance = np.abs(ranks[:, -1] @ ranks) / count + _MIN_RELEVANCE
    return X[rows[select_by_kernel_herding(ranks * relevance, row_count)]]


def select_top_reasons(explanation: pl.DataFrame, count: int) -> pl.DataFrame:
    """Return each row's largest effects: `reason_1` names a column, `effect_1` is its value, etc.

    Both are null once no column with an effect remains.
    """
    names, effects = pl.Series(explanation.columns[1:]), explanation[:, 1:].to_numpy()
    largest = np.argsort(-np.abs(effects), axis=1, kind="stable")[:, :count]
    columns = {}
    for rank, indices in enumerate(largest.T, 1):
        values = effects[np.arange(len(effects)), indices]
        zero_rows = np.flatnonzero(values == 0)
        columns[f"reason_{rank}"] = names.gather(indices).scatter(zero_rows, None)
        columns[f"effect_{rank}"] = pl.Series(values).scatter(zero_rows, None)
    return pl.DataFrame(columns)
