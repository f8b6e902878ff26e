"""The components of a fitted model, and its predictions for rows that its schema has encoded."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl

from cookoff.columns.drift import DriftScreen
from cookoff.columns.schema import Schema
from cookoff.data_warning import warn_about_data
from cookoff.forecasting.temporal import TemporalTransformer
from cookoff.machine import resolve_n_jobs
from cookoff.model.ensemble import Ensemble
from cookoff.model.explanation import Explainer
from cookoff.model.history import History
from cookoff.model.intervals import (
    IntervalModel,
    check_coverage,
    check_levels,
    snap_to_point_masses,
)
from cookoff.model.known_groups import KnownGroups
from cookoff.objectives.bounds import UNBOUNDED, Bounds, check_bounds, to_float_bounds
from cookoff.objectives.transformers import IDENTITY_LINK, TargetScaler, TargetTransformer
from cookoff.serialization.component import (
    State,
    StateReader,
    count_array_bytes,
)

_BLOCK_CELLS = 1 << 19  # Bounds the memory of the preprocessed matrices.
_MIN_THREAD_ROWS = 256


@dataclass(frozen=True, eq=False, repr=False)
class BaseModel:
    """`Model` without the user's methods, some of which call the report, which depends on this.

    `Model` documents the attributes. The methods that take `encoded` never warn about the data.
    """

    type_name: ClassVar[str] = "model"

    schema: Schema
    target_scaler: TargetScaler
    ensemble: Ensemble
    intervals: IntervalModel
    linear_baseline: Ensemble
    history: History
    bounds: Bounds = UNBOUNDED
    background: np.ndarray | None = None
    temporal_transformer: TemporalTransformer | None = None
    known_groups: KnownGroups | None = None

    @property
    def nbytes(self) -> int:
        """The size of the model's arrays, which is nearly all of its file."""
        return count_array_bytes(self)

    def predict_encoded(self, encoded: np.ndarray, *, n_jobs: int | None = None) -> np.ndarray:
        """Return `predict` for encoded rows.

        :meta private:

        Parameters
        ----------
        encoded : ndarray of shape (n_samples, n_features)
            The result of `schema.encode`.
        n_jobs : int, optional
            The number of threads.

        Returns
        -------
        predictions : ndarray of shape (n_samples,)
        """
        X, row_scaler = self.transform_features(encoded)
        predictions = _predict_in_blocks(self.ensemble.predict_raw, X, n_jobs)[:, 0]
        return self._to_original_scale(self._adjust_for_known_groups(X, predictions), row_scaler)

    def predict_linear_encoded(
        self, encoded: np.ndarray, *, n_jobs: int | None = None
    ) -> np.ndarray:
        """Return `predict_linear_baseline` for encoded rows.

        :meta private:

        Parameters
        ----------
        encoded : ndarray of shape (n_samples, n_features)
            The result of `schema.encode`.
        n_jobs : int, optional
            The number of threads.

        Returns
        -------
        predictions : ndarray of shape (n_samples,)
        """
        X, row_scaler = self.transform_features(encoded)
        predictions = _predict_in_blocks(self.linear_baseline.predict_raw, X, n_jobs)[:, 0]
        return self._to_original_scale(predictions, row_scaler)

    def predict_with_interval_encoded(
        self, encoded: np.ndarray, coverage: float, *, n_jobs: int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `predict_with_interval` for encoded rows.

        :meta private:

        Parameters
        ----------
        encoded : ndarray of shape (n_samples, n_features)
            The result of `schema.encode`.
        coverage : float in (0, 1)
        n_jobs : int, optional
            The number of threads.

        Returns
        -------
        predictions : ndarray of shape (n_samples,)
        intervals : ndarray of shape (n_samples, 2)
        """
        levels = self.get_interval_levels(coverage)
        estimates = self.estimate_encoded(encoded, n_jobs=n_jobs)
        intervals = self.predict_quantiles_encoded(encoded, estimates, levels, n_jobs=n_jobs)
        return estimates[:, 0].copy(), intervals

    def get_interval_levels(self, coverage: float) -> tuple[float, float]:
        """Return the levels of the two quantiles that bound an interval.

        :meta private:

        Parameters
        ----------
        coverage : float in (0, 1)

        Returns
        -------
        levels : (float, float)
        """
        tails = 1 - check_coverage(coverage, self.intervals.max_coverage)
        fraction = self.intervals.lower_tail_fraction
        return round(tails * fraction, 15), round(1 - tails * (1 - fraction), 15)

    def estimate_encoded(self, encoded: np.ndarray, *, n_jobs: int | None = None) -> np.ndarray:
        """Return all that `predict_quantiles_encoded` needs from the members.

        :meta private:

        Parameters
        ----------
        encoded : ndarray of shape (n_samples, n_features)
            The result of `schema.encode`.
        n_jobs : int, optional
            The number of threads.

        Returns
        -------
        estimates : ndarray of shape (n_samples, 3)
            The prediction, the standardized prediction, and the members' disagreement.
        """
        X, row_scaler = self.transform_features(encoded)
        raw = _predict_in_blocks(self.ensemble.predict_with_disagreement, X, n_jobs)
        standardized, disagreement = raw[:, :, 0].T
        standardized = self._adjust_for_known_groups(X, standardized)
        predictions = self._to_original_scale(standardized, row_scaler)
        if self.bounds != UNBOUNDED:
            # Use the clipped prediction: far past a bound, every quantile would be the bound.
            standardized = self.target_scaler.transform(row_scaler.transform(predictions))
        return np.column_stack([predictions, standardized, disagreement])

    def predict_quantiles_encoded(
        self, encoded: np.ndarray, estimates: np.ndarray, levels: Any, *, n_jobs: int | None = None
    ) -> np.ndarray:
        """Return `predict_quantiles` for encoded rows, without running the members again.

        :meta private:

        Parameters
        ----------
        encoded : ndarray of shape (n_samples, n_features)
            The result of `schema.encode`.
        estimates : ndarray of shape (n_samples, 3)
            The result of `estimate_encoded`.
        levels : array-like of float in (0, 1)
        n_jobs : int, optional
            The number of threads.

        Returns
        -------
        quantiles : ndarray of shape (n_samples, n_levels)
        """
        X, row_scaler = self.transform_features(encoded)
        levels, scaler = check_levels(levels), self.target_scaler

        def predict_block(
            X: np.ndarray, predictions: np.ndarray, disagreement: np.ndarray
        ) -> np.ndarray:
            rows = X, predictions, disagreement
            quantiles, medians = self.intervals.predict_quantiles(*rows, levels, scaler)
            if self.known_groups is None:
                return quantiles
            return self.known_groups.adjust_quantiles(*rows, quantiles, medians, levels, scaler)

        standardized = _predict_in_blocks(predict_block, X, n_jobs, *estimates.T[1:])
        quantiles = self._to_original_scale(standardized, row_scaler)
        return snap_to_point_masses(quantiles, self.intervals.point_masses, scaler)

    def explain_encoded(
        self,
        encoded: np.ndarray,
        background: np.ndarray | None = None,
        *,
        n_jobs: int | None = None,
    ) -> pl.DataFrame:
        """Return `explain` for encoded rows and an encoded `background`.

        :meta private:

        Parameters
        ----------
        encoded : ndarray of shape (n_samples, n_features)
            The result of `schema.encode`.
        background : ndarray of shape (n_rows, n_features), optional
        n_jobs : int, optional
            The number of threads.

        Returns
        -------
        explanation : polars.DataFrame
        """
        if background is None:
            explainer = self._default_explainer
        else:
            explainer = self._create_explainer(background, n_jobs)
        return explainer.explain(encoded, self.predict_encoded(encoded, n_jobs=n_jobs), n_jobs)

    def transform_features(self, encoded: np.ndarray) -> tuple[np.ndarray, TargetTransformer]:
        """Return the ensemble's input, and the transformer that precedes `target_scaler`.

        :meta private:

        Parameters
        ----------
        encoded : ndarray of shape (n_samples, n_features)
            The result of `schema.encode`.

        Returns
        -------
        X : ndarray of shape (n_samples, n_ensemble_features)
        row_scaler : TargetTransformer
        """
        encoded = np.require(encoded, np.float64, ["C", "W", "A"])
        if encoded.shape[1:] != (len(self.schema.features),):
            raise ValueError(f"Expected {len(self.schema.features)} features, got {encoded.shape}.")
        if self.temporal_transformer is None:
            return encoded, IDENTITY_LINK
        return self.temporal_transformer.transform_features(encoded)

    def drop_known_groups(self) -> Self:
        """Return the model that treats every row as one of a new group.

        A change in any key column loses a row's match, so each of them would seem to matter.

        :meta private:

        Returns
        -------
        model : Model
        """
        return replace(self, known_groups=None)

    def get_state(self) -> State:
        """Implement `Component`.

        :meta private:

        Returns
        -------
        state : dict
        """
        return {
            "schema": self.schema,
            "target": self.target_scaler,
            "blend": self.ensemble,
            "intervals": self.intervals,
            "linear_baseline": self.linear_baseline,
            "history": self.history,
            "bounds": self.bounds,
            "background": self.background,
            "transformation": self.temporal_transformer,
            "known_groups": self.known_groups,
        }

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        """Implement `Component`.

        :meta private:

        Parameters
        ----------
        state : StateReader

        Returns
        -------
        model : Self
        """
        schema = state.read_child("schema", Schema)
        feature_count = len(schema.features)
        temporal = state.read_optional_child(
            "transformation", TemporalTransformer, feature_count=feature_count
        )
        if temporal is not None:
            feature_count = temporal.count_features(feature_count)
        return cls(
            schema,
            state.read_child("target", TargetScaler),
            state.read_child("blend", Ensemble, feature_count=feature_count),
            state.read_child("intervals", IntervalModel, feature_count=feature_count),
            state.read_child("linear_baseline", Ensemble, feature_count=feature_count),
            state.read_child("history", History),
            check_bounds(state.read_field("bounds", Any)),
            _read_background(state, schema) if state.has("background") else None,
            temporal,
            state.read_optional_child("known_groups", KnownGroups, feature_count=feature_count),
        )

    def __repr__(self) -> str:
        return (
            f"<cookoff model: {len(self.ensemble.members)} members, "
            f"{len(self.schema.used_columns)} columns, {self.history.training_row_count:,} rows>"
        )

    def _create_explainer(self, background: np.ndarray | None, n_jobs: int | None) -> Explainer:
        return Explainer(self.schema, self.drop_known_groups().predict_encoded, background, n_jobs)

    @cached_property
    def _default_explainer(self) -> Explainer:
        return self._create_explainer(self.background, n_jobs=1)

    @cached_property
    def _drift_screen(self) -> DriftScreen:
        return DriftScreen(self.schema)

    def _encode(self, X: Any, strict: bool) -> np.ndarray:
        table = self.schema.open_table(X)
        encoded = self.schema.encode(table)
        if message := self._drift_screen.describe_drift(table, encoded):
            if strict:
                raise ValueError(f"{message} With strict=True, nothing was predicted.")
            warn_about_data(message)
        return encoded

    def _adjust_for_known_groups(self, X: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        groups = self.known_groups
        return predictions if groups is None else groups.adjust_predictions(X, predictions)

    def _to_original_scale(
        self, standardized: np.ndarray, row_scaler: TargetTransformer
    ) -> np.ndarray:
        low, high = to_float_bounds(self.bounds)
        y = row_scaler.inverse_transform(self.target_scaler.inverse_transform(standardized))
        return np.minimum(np.maximum(y, low), high)


def _read_background(state: StateReader, schema: Schema) -> np.ndarray:
    category_counts = schema.n_categories
    rows = state.read_array_with_nan("background", np.float64, None, len(category_counts))
    is_category_code = (rows >= 0) & (rows < category_counts)
    is_valid = np.isnan(rows) | np.where(category_counts, is_category_code, np.isfinite(rows))
    state.require(len(rows) and is_valid.all(), "its background has no rows, or an invalid value")
    return rows


def _predict_in_blocks(
    predict: Callable[..., np.ndarray], X: np.ndarray, n_jobs: int | None, *row_arrays: np.ndarray
) -> np.ndarray:
    """Return `predict(X, *row_arrays)`, computed on blocks of rows in `n_jobs` threads."""
    if len(X) < 2 * _MIN_THREAD_ROWS:
        return predict(X, *row_arrays)
    n_threads = min(resolve_n_jobs(n_jobs, default=-1), len(X) // _MIN_THREAD_ROWS)
    block_count = min(-(-X.size // (_BLOCK_CELLS * n_threads)) * n_threads, len(X))
    blocks = (np.array_split(array, block_count) for array in (X, *row_arrays))
    with ThreadPoolExecutor(n_threads) as pool:
        return np.concatenate(list(pool.map(predict, *blocks)))
