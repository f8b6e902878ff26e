"""The fitted transformation from the schema's matrix to the feature matrix of one predictor."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import numpy as np

from cookoff.compilation import compiled
from cookoff.serialization.component import State, StateReader

# The operations that compute an output column from the operands `a` and `b`; their values are
# stored. The operands are input columns, except that `a` of LOOKUP is the index of a lookup table
# and `b` of IS_CATEGORY is a code. RANGE_SUM adds the columns from `a` to `b`, inclusive.
COPY, IS_MISSING, IS_CATEGORY, LOOKUP, DIFFERENCE, SUM, RATIO, PRODUCT, RANGE_SUM = range(9)
#: (operation, a, b)
type ColumnSpec = tuple[int, int, int]

#: As the `log_factor` of a column: no logarithm and no soft clipping.
LINEAR = -1.0
# Scaled values grow only logarithmically beyond this many standard deviations.
_SOFT_CLIP = 3.0
# Prevents overflow, and keeps the order of the values.
_MAX_SCALED = 1e150


class KeyPart(NamedTuple):
    """An input column as a small integer: its category code, or its bin among `edges`."""

    column: int
    n_categories: int
    edges: np.ndarray = np.empty(0)

    @property
    def n_codes(self) -> int:
        """The last code is for a missing number or an unseen category."""
        return (self.n_categories or len(self.edges) + 1) + 1

    def compute_codes(self, X: np.ndarray) -> np.ndarray:
        values = np.ascontiguousarray(X[:, self.column])
        codes = values if self.n_categories else np.searchsorted(self.edges, values)
        return np.where(np.isnan(values), self.n_codes - 1, codes).astype(np.int64)


class LookupTable(NamedTuple):
    """A target encoding. A key combines the codes of `parts`, and an absent key maps to 0."""

    parts: tuple[KeyPart, ...]
    keys: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class Preprocessor:
    """Column specifications and lookup tables, flattened into arrays for compiled code."""

    type_name: ClassVar[str] = "encoder"

    #: A `ColumnSpec` per output column.
    columns: np.ndarray
    #: Per lookup table: its range in `parts`, and its range in `keys` and `values`.
    tables: np.ndarray
    #: Per key part: the input column, `n_categories`, and its range in `edges`.
    parts: np.ndarray
    edges: np.ndarray
    keys: np.ndarray
    values: np.ndarray
    #: Empty, or per output column the parameters of `scale_in_place`.
    scaling: np.ndarray

    @classmethod
    def build(cls, columns: Sequence[ColumnSpec], tables: Sequence[LookupTable] = ()) -> Self:
        parts = [part for table in tables for part in table.parts]
        part_ranges = _compute_ranges([len(table.parts) for table in tables])
        key_ranges = _compute_ranges([len(table.keys) for table in tables])
        sources = np.array([part[:2] for part in parts], np.int64).reshape(-1, 2)
        return cls(
            columns=np.array(columns, np.int64).reshape(-1, 3),
            tables=np.hstack([part_ranges, key_ranges]),
            parts=np.hstack([sources, _compute_ranges([len(part.edges) for part in parts])]),
            edges=np.concatenate([np.empty(0), *(part.edges for part in parts)]),
            keys=np.concatenate([np.empty(0, np.int64), *(table.keys for table in tables)]),
            values=np.concatenate([np.empty(0), *(table.values for table in tables)]),
            scaling=np.empty((0, 4)),
        )

    @property
    def n_columns(self) -> int:
        return len(self.columns)

    @cached_property
    def digest(self) -> bytes:
        """Equal for equal preprocessors, in any process."""
        digest = hashlib.sha256()
        for array in self.get_state().values():
            digest.update(b"%d:%b" % (array.size, array.tobytes()))
        return digest.digest()

    def transform(self, X: np.ndarray) -> np.ndarray:
        out = np.empty((len(X), len(self.columns)))
        _transform(
            X, self.columns, self.tables, self.parts, self.edges, self.keys, self.values, out
        )
        if len(self.scaling):
            scale_in_place(out, self.scaling)
        return out

    def get_state(self) -> State:
        return {
            "columns": self.columns,
            "statistics": self.tables,
            "parts": self.parts,
            "edges": self.edges,
            "keys": self.keys,
            "values": self.values,
            "scaling": self.scaling,
        }

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        columns = state.read_array("columns", np.int64, None, 3)
        edges = state.read_array("edges", np.float64, None)
        keys = state.read_array("keys", np.int64, None)
        values = state.read_array("values", np.float64, len(keys))
        parts = state.read_array("parts", np.int64, None, 4)
        tables = state.read_array("statistics", np.int64, None, 4)
        scaling = state.read_array("scaling", np.float64, None, 4)
        operation, a, b = columns.T
        for indices, end in (
            (operation, RANGE_SUM + 1),
            (a[operation != LOOKUP], state.feature_count),
            (a[operation == LOOKUP], len(tables)),
            (b[operation > LOOKUP], state.feature_count),
            (tables[:, :2], len(parts) + 1),
            (tables[:, 2:], len(keys) + 1),
            (parts[:, 0], state.feature_count),
            (parts[:, 2:], len(edges) + 1),
        ):
            state.require(np.all((indices >= 0) & (indices < end)), "an index is out of range")
        state.require(len(scaling) in (0, len(columns)), "its scaling is malformed")
        return cls(columns, tables, parts, edges, keys, values, scaling)


def _compute_ranges(lengths: list[int]) -> np.ndarray:
    ends = np.cumsum(lengths, dtype=np.int64)
    return np.column_stack([ends - np.array(lengths, np.int64), ends])


@compiled(no_cpython_wrapper=True)
def _search_sorted(values: np.ndarray, low: int, high: int, value: float) -> int:
    """Return the first index from `low` to `high` whose entry is not below `value`."""
    while low < high:
        middle = (low + high) >> 1
        is_below = values[middle] < value
        low = middle + 1 if is_below else low
        high = high if is_below else middle
    return low


@compiled()
def _transform(
    X: np.ndarray,
    columns: np.ndarray,
    tables: np.ndarray,
    parts: np.ndarray,
    edges: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    out: np.ndarray,
) -> None:
    for i in range(X.shape[0]):
        for j in range(columns.shape[0]):
            operation, a, b = columns[j, 0], columns[j, 1], columns[j, 2]
            if operation == COPY:
                value = X[i, a]
            elif operation == LOOKUP:
                key = 0
                for p in range(tables[a, 0], tables[a, 1]):
                    x, last, start, end = X[i, parts[p, 0]], parts[p, 1], parts[p, 2], parts[p, 3]
                    if last > 0:
                        code = np.int64(x) if x == x else last
                    else:
                        last = end - start + 1
                        code = _search_sorted(edges, start, end, x) - start if x == x else last
                    key = key * (last + 1) + code
                index = _search_sorted(keys, tables[a, 2], tables[a, 3], key)
                value = values[index] if index < tables[a, 3] and keys[index] == key else 0.0
            elif operation == IS_MISSING:
                value = 1.0 if X[i, a] != X[i, a] else 0.0
            elif operation == IS_CATEGORY:
                value = 1.0 if X[i, a] == b else 0.0
            elif operation == RANGE_SUM:
                value = 0.0
                for source in range(a, b + 1):
                    value += X[i, source]
            else:
                if operation == DIFFERENCE:
                    value = X[i, a] - X[i, b]
                elif operation == SUM:
                    value = X[i, a] + X[i, b]
                elif operation == RATIO:
                    value = X[i, a] / X[i, b]
                else:
                    value = X[i, a] * X[i, b]
                if not abs(value) < np.inf:
                    value = np.nan
            out[i, j] = value


@compiled()
def scale_in_place(X: np.ndarray, scaling: np.ndarray) -> None:
    """Unskew, standardize, soft-clip and impute each column of `X`.

    A row of `scaling` is (low, log_factor, center, 1 / scale). If `log_factor` is positive, `x`
    first becomes `log1p((x - low) * log_factor)`. NaN becomes 0.
    """
    for i in range(X.shape[0]):
        for j in range(X.shape[1]):
            x = X[i, j]
            if scaling[j, 1] > 0:
                x = (x - scaling[j, 0]) * scaling[j, 1]
                if x > 0:
                    x = np.log(1.0 + x)
            x = (x - scaling[j, 2]) * scaling[j, 3]
            if abs(x) > _MAX_SCALED:
                x = np.copysign(_MAX_SCALED, x)
            excess = abs(x) - _SOFT_CLIP
            if x != x:
                x = 0.0
            elif excess > 0 and scaling[j, 1] != LINEAR:
                x = np.copysign(_SOFT_CLIP + np.log(1.0 + excess), x)
            X[i, j] = x


def warm_up() -> None:
    scale_in_place(Preprocessor.build([(COPY, 0, 0)]).transform(np.zeros((1, 1))), np.zeros((1, 4)))
