"""Expose any estimator as a function of a numeric matrix, whose cells can be permuted."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
import polars as pl

from cookoff.columns.polars_pool import require_polars
from cookoff.columns.rows import take_rows
from cookoff.columns.table import Table

_BATCH_CELLS = 1_000_000


def to_nullable_series(values: np.ndarray) -> pl.Series:
    require_polars("Plotting")
    return pl.Series(values, nan_to_null=True)


class FeatureInfo(NamedTuple):
    """How to display one column of the matrix."""

    name: str
    #: Maps the matrix's values to numbers or category labels, with null for missing values.
    decode: Callable[[np.ndarray], pl.Series] = to_nullable_series
    #: The values are seconds since 1970.
    is_timestamp: bool = False
    #: Learned from text. Such features are not interpretable, and only change together.
    is_learned: bool = False


@dataclass(frozen=True)
class PredictionAdapter:
    predict: Callable[[np.ndarray], np.ndarray]
    #: For each input column that the estimator uses, the indices of its features.
    columns: dict[str, list[int]]
    features: list[FeatureInfo]

    def predict_each(self, matrices: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield each matrix's predictions. Small ones are batched, so that all cores are used."""
        batch: list[np.ndarray] = []
        for matrix in matrices:
            batch.append(matrix)
            if sum(part.size for part in batch) >= _BATCH_CELLS:
                yield from self._predict_batch(batch)
                batch = []
        yield from self._predict_batch(batch)

    def _predict_batch(self, batch: list[np.ndarray]) -> list[np.ndarray]:
        if not sum(map(len, batch)):
            return [np.empty(0) for _ in batch]
        ends = np.cumsum([len(part) for part in batch])
        return np.split(self.predict(np.concatenate(batch)), ends[:-1])


def make_estimator_adapter(estimator: Any, X: Any) -> tuple[PredictionAdapter, np.ndarray]:
    """Return an adapter for a scikit-learn estimator, and the matrix that represents `X`.

    Each entry of the matrix is the index of the row of `X` to take that cell from, so the
    estimator receives the type of table that it was fitted on. Inputs without separate columns,
    such as a list of documents or a sparse matrix, are indexed by whole rows.
    """
    if isinstance(X, list | tuple) and np.ndim(X[:1]) == 2:
        X = np.array(X, dtype=object)
    gather, features = _make_cell_gatherer(X), []
    if gather is not None:
        table = Table.wrap(X)
        features = [
            FeatureInfo(name, partial(_decode_cells, table, index))
            for index, name in enumerate(table.names)
        ]

    def predict(rows: np.ndarray) -> np.ndarray:
        inputs = take_rows(X, rows[:, 0]) if gather is None else gather(rows)
        return np.asarray(estimator.predict(inputs), float).reshape(len(rows))

    rows = np.arange(X.shape[0] if hasattr(X, "shape") else len(X), dtype=np.int32)
    matrix = np.broadcast_to(rows[:, None], (len(rows), max(len(features), 1)))
    columns = {feature.name: [index] for index, feature in enumerate(features)}
    return PredictionAdapter(predict, columns, features), matrix


def _make_cell_gatherer(X: Any) -> Callable[[np.ndarray], Any] | None:
    """Return a function from a matrix of row indices to a table of the type of `X`."""
    if isinstance(X, np.ndarray):
        return partial(np.take_along_axis, X, axis=0) if X.ndim == 2 else None
    frame = nw.from_native(X, eager_only=True, pass_through=True)
    if not isinstance(frame, nw.DataFrame):
        return None
    if frame.implementation.is_pandas():
        return _make_pandas_gatherer(X)
    columns = list(frame.iter_columns())

    def gather(rows: np.ndarray) -> Any:
        parts = [column[rows[:, j]].to_frame() for j, column in enumerate(columns)]
        return nw.concat(parts, how="horizontal").to_native()

    return gather


def _make_pandas_gatherer(X: Any) -> Callable[[np.ndarray], Any]:
    if set(X.dtypes) == {np.dtype(float)}:
        # pandas has a large overhead per column, and the widest tables hold only floats.
        values = X.to_numpy()
        return lambda rows: type(X)(np.take_along_axis(values, rows, 0), columns=X.columns)
    columns = [column for _, column in X.items()]

    def gather(rows: np.ndarray) -> Any:
        cells = {j: c.take(rows[:, j]).reset_index(drop=True) for j, c in enumerate(columns)}
        return type(X)(cells).set_axis(X.columns, axis=1)

    return gather


def _decode_cells(table: Table, column_index: int, rows: np.ndarray) -> pl.Series:
    series = table.get_series(column_index).gather(rows)
    if series.dtype.is_numeric():
        return series.cast(pl.Float64).replace([np.inf, -np.inf], None).fill_nan(None)
    return series.cast(pl.String)
