"""A wide sparse matrix as one column. Its other features are learned as from text."""

from collections.abc import Sequence
from typing import Annotated, Any, Self

import msgspec
import numpy as np
import polars as pl

from cookoff.columns.kinds.base import ColumnEncoder, Feature, TrainingColumn
from cookoff.columns.polars_pool import require_polars
from cookoff.columns.table import MAX_DENSIFIED_COLUMNS, Table


class SparseEncoder(ColumnEncoder, frozen=True):
    """One feature: the number of nonzero entries in the row."""

    type_name = "sparse"
    is_selectable = False

    width: Annotated[int, msgspec.Meta(gt=MAX_DENSIFIED_COLUMNS)]

    @classmethod
    def infer_encoder(cls, column: TrainingColumn) -> Self | None:
        return cls.fit(column) if column.sparse_width else None

    @classmethod
    def fit(cls, column: TrainingColumn) -> Self:
        return cls(column.name, column.sparse_width)

    @property
    def features(self) -> list[Feature]:
        return [Feature(f"{self.column} (entries)", self.column, allows_missing=False)]

    def transform(self, series: pl.Series) -> list[np.ndarray]:
        return [series.to_numpy()]

    def transform_cell(self, value: Any) -> Sequence[float]:
        return [value]

    def compute_identity_codes(self, table: Table, index: int) -> np.ndarray:
        require_polars("Hashing the rows of a sparse X")
        matrix = table.sparse
        with np.errstate(over="ignore"):
            bits = matrix.data.astype(np.float32).view(np.uint32).astype(np.uint64) << np.uint64(32)
        entry_hashes = pl.Series(bits | matrix.indices.astype(np.uint64)).hash().to_numpy()
        row_hashes = np.diff(np.append(np.uint64(0), np.cumsum(entry_hashes))[matrix.indptr])
        return np.unique(row_hashes, return_inverse=True)[1]

    @property
    def has_tokens(self) -> bool:
        return True

    def describe(self) -> str:
        return f"a sparse matrix of {self.width:,} columns"
