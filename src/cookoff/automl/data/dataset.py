"""The user's rows, validated: the table, the target, the weights and the split constraints."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral
from typing import Any, Self

import numpy as np

from cookoff.columns.cells import quote_values
from cookoff.columns.checks import infer_training_schema
from cookoff.columns.rows import find_usable_rows, warn_if_reordered
from cookoff.columns.schema import Schema
from cookoff.columns.table import Table, read_target, read_weights
from cookoff.features.monotone import resolve_directions
from cookoff.objectives.bounds import resolve_bounds, to_float_bounds
from cookoff.objectives.metrics import Metric
from cookoff.objectives.objective import Capability
from cookoff.splits.row_keys import has_period_labels
from cookoff.splits.splitter import Splitter

MIN_ROWS = 5
_MAX_HORIZON = 10_000_000
# Columns in these roles split or weight the rows, and are not features.
_NON_FEATURE_ROLES = ("groups", "sample_weight")

# An outlier lies this many times as far from the median as all other targets. The factor is
# multiplied by the tail ratio of those others, so that claims and incomes pass.
_OUTLIER_FACTOR = 50
_MIN_INLIERS = 10
# More extreme values than both of these limits are part of the distribution.
_MAX_OUTLIERS, _MAX_OUTLIER_FRACTION = 3, 0.001
# The limits for one repeated value, such as a missing-value code or a duplicated row.
_REPEATED_OUTLIER_FACTOR, _MAX_REPEATED_OUTLIER_FRACTION = 10_000, 0.05


@dataclass(frozen=True)
class Dataset:
    """The rows that have a target and a positive weight."""

    X: Table
    y: np.ndarray
    weights: np.ndarray
    splitter: Splitter
    #: The kinds that the user chose, by column.
    columns: Mapping[Any, str]
    #: For each of `groups`, `time` and `sample_weight` in use: its column, or None for a vector.
    roles: Mapping[str, Any]
    #: How messages refer to each row: "row" 0, 1, 2, or "line" 2, 3, 4.
    row_label: str
    row_numbers: np.ndarray
    n_input_rows: int
    n_missing_targets: int
    #: The columns that identify a series, and the number of periods to forecast.
    series: tuple[str, ...] | None = None
    horizon: int | None = None
    #: By column: 1 for an increasing constraint, and -1 for a decreasing one.
    monotone: Mapping[str, int] = field(default_factory=dict)
    #: By column: the order of its ambiguous dates, including those inside strings.
    date_orders: Mapping[str, str] = field(default_factory=dict)
    #: Used instead of inferring one: that of a refit, or of another target with the same rows.
    known_schema: Schema | None = None
    #: In a refit, the columns that the first fit used.
    expected_columns: tuple[str, ...] = ()

    @classmethod
    def from_arguments(
        cls,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        time: Any = None,
        series: Any = None,
        horizon: Any = None,
        cv: Any = None,
        columns: Mapping[Any, str] | None = None,
        monotone: Mapping[Any, int] | None = None,
        seed: int = 0,
        line_numbers: np.ndarray | None = None,
        date_orders: Mapping[str, str] | None = None,
    ) -> Self:
        """Validate the arguments of `AutoRegressor` and its `fit` that describe the rows.

        `line_numbers` are those of the rows in their file, for error messages.
        """
        vectors = {"sample_weight": sample_weight, "groups": groups, "time": time}
        warn_if_reordered(X, y=y, **vectors)
        if columns is not None and not isinstance(columns, Mapping):
            raise TypeError(f"columns must map names to kinds, as a dict does; got {columns!r}.")
        table = Table.wrap(X)
        role_columns = {role: name for role, name in vectors.items() if isinstance(name, str)}
        for role, name in role_columns.items():
            if name not in table.names:
                raise ValueError(
                    f"{role} names {name!r}, which is not a column. The columns are "
                    f"{quote_values(table.names)}."
                )
            vectors[role] = table.get_series(table.names.index(name))
        if series is not None or horizon is not None:
            _check_forecast_splits(time, groups, cv)
            horizon, series = _parse_horizon(horizon), _parse_series(series, table.names)
        kinds = dict.fromkeys(series or (), "category")
        if "time" in role_columns and has_period_labels(vectors["time"]):
            kinds[time] = "date"
        kinds |= {role_columns[r]: "ignore" for r in _NON_FEATURE_ROLES if r in role_columns}

        n_rows = table.n_rows
        y, weights = read_target(y, n_rows), read_weights(vectors["sample_weight"], n_rows)
        is_usable = find_usable_rows(y, weights)
        if is_usable.sum() < MIN_ROWS:
            raise ValueError(
                f"Too few rows: {is_usable.sum()} sample(s) have a target and a weight, and at "
                f"least {MIN_ROWS} are needed."
            )
        splitter = Splitter(vectors["groups"], vectors["time"], cv, seed)
        splitter.check_rows(n_rows)
        if (
            splitter.is_user_defined
        ):  # Its row indices refer to the table before any row is dropped.
            splitter.make_folds(n_rows, y=y)
        dataset = cls(
            X=table,
            y=y,
            weights=np.ones(n_rows) if weights is None else weights,
            splitter=splitter,
            columns={**kinds, **(columns or {})},
            roles={r: role_columns.get(r) for r, vector in vectors.items() if vector is not None},
            row_label="row" if line_numbers is None else "line",
            row_numbers=np.arange(n_rows) if line_numbers is None else line_numbers,
            n_input_rows=n_rows,
            n_missing_targets=int(np.isnan(y).sum()),
            series=series,
            horizon=horizon,
            monotone=resolve_directions("monotone", monotone, table.names),
            date_orders=date_orders or {},
        )
        return dataset if is_usable.all() else dataset._filter_rows(np.flatnonzero(is_usable))

    @cached_property
    def schema(self) -> Schema:
        if self.known_schema is not None:
            return self.known_schema
        return infer_training_schema(
            self.X,
            self.y,
            self.columns,
            self.date_orders,
            time=self.splitter.time,
            monotone=self.monotone,
            learns_tokens=not self.is_forecast_requested,
        )

    @property
    def is_forecast_requested(self) -> bool:
        return self.series is not None or self.horizon is not None

    @property
    def requirements(self) -> frozenset[Capability]:
        """What a family needs in order to train on this dataset."""
        return frozenset([Capability.MONOTONE] if self.monotone else [])

    @property
    def is_weighted(self) -> bool:
        return bool(np.ptp(self.weights) > 0)

    def take(self, rows: np.ndarray) -> Self:
        """Return the dataset as if `rows` had been the whole input."""
        return replace(self._filter_rows(rows), n_input_rows=len(rows), n_missing_targets=0)

    def _filter_rows(self, rows: np.ndarray) -> Self:
        return replace(
            self,
            X=self.X.take(rows),
            y=self.y[rows],
            weights=self.weights[rows],
            splitter=self.splitter.select_rows(rows, len(self.y)),
            row_numbers=self.row_numbers[rows],
        )


def _check_forecast_splits(time: Any, groups: Any, cv: Any) -> None:
    if time is None:
        raise ValueError("A forecast needs the times too: name their column (time= or --time).")
    if groups is not None:
        raise ValueError(
            "groups validates on unseen series, but a forecast continues the training series. "
            "Give either the groups, or the series and the horizon."
        )
    if not (cv is None or isinstance(cv, Integral)):
        raise ValueError("Series are validated by backtests, so cv must be None or their number.")


def _parse_horizon(horizon: Any) -> int | None:
    if horizon is None:
        return None
    is_integer = isinstance(horizon, Integral) and not isinstance(horizon, bool)
    if not (is_integer and 1 <= horizon <= _MAX_HORIZON):
        raise ValueError(
            f"horizon must be a whole number of periods from 1 to {_MAX_HORIZON:,}, such as 13 "
            f"for a quarter of weekly rows, got {horizon!r}."
        )
    return int(horizon)


def _parse_series(series: Any, columns: Sequence[str]) -> tuple[str, ...] | None:
    if series is None:
        return None
    names = [series] if isinstance(series, str) else series
    is_sequence = isinstance(names, list | tuple)
    if not (is_sequence and all(isinstance(name, str) and name in columns for name in names)):
        raise ValueError(
            "series must name columns of X, so that future rows can identify their series, but "
            f"got {quote_values(names, 3) if is_sequence else 'a vector'}. The columns are "
            f"{quote_values(columns)}."
        )
    return tuple(dict.fromkeys(names))


def find_target_outliers(y: np.ndarray) -> np.ndarray:
    """Return the indices of the few targets, if any, that are extremely far from all others."""
    distances = np.abs(y / 2 - np.median(y) / 2)  # Halved, so that they cannot overflow.
    max_count = max(_MAX_OUTLIERS, int(_MAX_OUTLIER_FRACTION * len(y)))
    ordered = np.sort(distances[distances > 0])
    factors = dict.fromkeys(range(max_count, 0, -1), _OUTLIER_FACTOR)
    n_farthest = int(np.count_nonzero(ordered == distances.max()))
    if max_count < n_farthest <= _MAX_REPEATED_OUTLIER_FRACTION * len(y):
        factors = {n_farthest: _REPEATED_OUTLIER_FACTOR, **factors}
    for count, factor in factors.items():
        inliers = ordered[:-count]
        if len(inliers) < _MIN_INLIERS:
            continue
        tail_ratio = inliers[-1] / inliers[int(0.9 * (len(inliers) - 1))]
        if ordered[-count] / inliers[-1] > factor * tail_ratio:
            return np.flatnonzero(distances > inliers[-1])
    return np.empty(0, np.int64)


def check_target_range(
    dataset: Dataset, metric: Metric, bounds: Any, allowed_targets: Sequence[float]
) -> None:
    """Raise ValueError if a target is outside `bounds`, or is an extreme outlier.

    An outlier is accepted if it is in `allowed_targets`, or if the user's `bounds` limit its side.
    """
    y = dataset.y
    low, high = to_float_bounds(resolve_bounds(bounds, y))
    if metric.tolerates_outliers:
        return
    is_bounded = (bounds is not None) & np.isfinite(np.where(y > np.median(y), high, low))
    rows = find_target_outliers(y)
    rows = rows[~(is_bounded | np.isin(y, allowed_targets))[rows]]
    if len(rows):
        inliers = np.delete(y, rows)
        outliers = (f"{y[i]:g} in {dataset.row_label} {dataset.row_numbers[i]}" for i in rows[:3])
        raise ValueError(
            f"The target has an extreme outlier: {', '.join(outliers)}, while all other values "
            f"are in [{inliers.min():g}, {inliers.max():g}]. Correct or remove such a row or, if "
            "it is valid, give bounds that include it (bounds= or --bounds), or use the metric "
            "rmsle."
        )
