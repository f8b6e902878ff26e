"""The encoders of a table's columns, which together produce the float matrix that models read."""

from collections.abc import Iterable, Mapping, Sequence
from copy import replace
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, ClassVar, Protocol, runtime_checkable

import numpy as np

from cookoff.columns.cells import quote_values
from cookoff.columns.inference import Decision, infer_encoders, reads_embedded_dates
from cookoff.columns.kinds import ENCODERS, get_selectable_kinds
from cookoff.columns.kinds.base import ColumnEncoder, Exclusion, Feature
from cookoff.columns.kinds.number import compute_infinity_substitutes
from cookoff.columns.kinds.pattern import PatternEncoder
from cookoff.columns.polars_pool import is_polars_usable
from cookoff.columns.table import (
    MAX_COLUMNS,
    MAX_DENSIFIED_COLUMNS,
    SPARSE_COLUMN,
    Table,
    is_sparse,
    resolve_column_keys,
    suggest_name,
)
from cookoff.serialization.component import State, StateReader

# Columns are copied into the row-major matrix in blocks that fit in the CPU cache.
_BLOCK_ROWS = 2048
_EXCLUSION_DESCRIPTIONS = {
    Exclusion.IDENTIFIER: "Not used: nearly every row has its own value",
    Exclusion.CONSTANT: "Not used: it has one value",
    Exclusion.EMPTY: "Not used: it has no values",
    Exclusion.DROPPED: "Not used: you excluded it, or gave it another role",
}


@runtime_checkable
class LearnedFeatures(Protocol):
    """A component with additional features of some columns, which were fitted to the target."""

    @property
    def features(self) -> list[Feature]: ...

    def transform(
        self, table: Table, indices: Mapping[str, int], encoded: np.ndarray
    ) -> np.ndarray:
        """Return the features, given the index in `table` of each used column.

        `encoded` holds the encoders' features. Its codes of unseen categories may be overwritten.
        """


@dataclass
class Schema:
    """The encoder of each training column. It is never mutated, so threads may share it.

    Parameters
    ----------
    decisions : dict of str to ColumnEncoder or Exclusion
        For every training column, in order.
    has_names : bool
        False if the table was an array, whose columns are then named x0, x1 and so on.
    embedded : dict of str to ColumnEncoder, optional
        Additional encoders, for the numbers and dates inside text and categories.
    warnings : sequence of str, optional
        Messages about invalid or ambiguous training values. They are not saved.
    learned : LearnedFeatures, optional
    inactive : Schema, optional
        The earlier encoders of the columns that a refit excluded, for the next refit.

    Attributes
    ----------
    columns : list of str
        The names of all training columns.
    kinds : dict of str to str
        The kind of each column, such as "number", or why it is excluded, such as "constant".
    used_columns : list of str
        The columns that `encode` requires.
    encoders : dict of str to ColumnEncoder
        By used column.
    all_encoders : list of ColumnEncoder
        Those of `encoders`, then the embedded ones.
    features : list of Feature
        The columns that `encode` returns: those of `all_encoders`, then those of `learned`.
    feature_slices : list of slice
        The features of each of `all_encoders`.
    n_encoder_features : int
        The number of features, without the learned ones.
    width : int
        The number of columns of the training `X`.
    """

    type_name: ClassVar[str] = "schema"

    decisions: dict[str, Decision]
    has_names: bool
    embedded: dict[str, ColumnEncoder] = field(default_factory=dict)
    warnings: Sequence[str] = field(default=(), compare=False)
    learned: LearnedFeatures | None = field(default=None, compare=False)
    inactive: Schema | None = None
    columns: list[str] = field(init=False)

    def __post_init__(self) -> None:
        self.columns, decisions = list(self.decisions), self.decisions.items()
        self.encoders = {name: d for name, d in decisions if not isinstance(d, Exclusion)}
        self.kinds = {name: str(d) if isinstance(d, Exclusion) else d.kind for name, d in decisions}
        self.all_encoders = [*self.encoders.values(), *self.embedded.values()]
        self.used_columns = list(self.encoders)
        self.width = len(self.columns) + sum(each.width - 1 for each in self.encoders.values())

        feature_lists = [encoder.features for encoder in self.all_encoders]
        offsets = list(accumulate(map(len, feature_lists), initial=0))
        self.feature_slices = [slice(*bounds) for bounds in pairwise(offsets)]
        self.n_encoder_features = offsets[-1]
        self.features = [feature for features in feature_lists for feature in features]
        self.features += self.learned.features if self.learned else []

        self._is_sparse = self.width > len(self.columns)
        self._is_passthrough = all(encoder.is_passthrough for encoder in self.all_encoders)
        self._used_indices = [i for i, name in enumerate(self.columns) if name in self.encoders]

    @classmethod
    def infer(
        cls,
        X: Any,
        columns: Mapping[Any, str] | None = None,
        date_orders: Mapping[str, str] | None = None,
    ) -> Schema:
        """Infer the kind of each column, and fit its encoder.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_columns)
        columns : mapping, optional
            Kinds that override the inference, by column name or index.
        date_orders : mapping, optional
            "dmy", "mdy" or "ymd" for ambiguous dates, by column name.

        Returns
        -------
        schema : Schema
        """
        if is_sparse(X):  # `AutoRegressor` passes a `Table`, and learns the missing features.
            raise TypeError("Sparse input is for AutoRegressor only. Pass X.toarray() here.")
        table = Table.wrap(X)
        if table.sparse is not None and columns:
            raise ValueError(
                f"columns cannot give kinds to a sparse matrix of over {MAX_DENSIFIED_COLUMNS} "
                "columns. Omit columns, or pass a dense table."
            )
        kinds = resolve_kinds(columns, table.names)
        decisions, embedded, warnings = infer_encoders(table, kinds, date_orders)
        schema = cls(decisions, table.has_names, embedded, tuple(warnings))
        if not schema.features:
            reasons = [f"{name!r} ({kind})" for name, kind in list(schema.kinds.items())[:8]]
            raise ValueError(
                f"X has no column to learn from in its {table.n_rows:,} sample(s). Excluded: "
                f"{', '.join(reasons)}. Add a column whose values vary and are not identifiers."
                + "".join(f" {warning}" for warning in warnings[:8])
            )
        return schema

    @property
    def n_categories(self) -> np.ndarray:
        """The number of categories of each feature, which is 0 for a numeric one."""
        return np.array([feature.n_categories for feature in self.features], dtype=np.int64)

    def replace_encoders(self, encoders: Iterable[ColumnEncoder]) -> Schema:
        """Return a schema in which `encoders` replace those of the same columns."""
        decisions, embedded = dict(self.decisions), dict(self.embedded)
        for encoder in encoders:
            if encoder.column in embedded and embedded[encoder.column].kind == encoder.kind:
                embedded[encoder.column] = encoder
            else:
                decisions[encoder.column] = encoder
        if decisions == self.decisions and embedded == self.embedded:
            return self
        return replace(self, decisions=decisions, embedded=embedded)

    def mark_identifiers(self, names: Iterable[str]) -> Schema:
        """Return a schema that excludes the numeric columns `names` as identifiers."""
        return replace(self, decisions=self.decisions | dict.fromkeys(names, Exclusion.IDENTIFIER))

    def make_ordinal(self, table: Table, names: Iterable[str]) -> Schema:
        """Return a schema in which each used column of `names` is one increasing feature."""
        encoders = (self.encoders[name] for name in names if name in self.encoders)
        return self.replace_encoders(e.make_ordinal(table.get_column(e.column)) for e in encoders)

    def allow_invalid_values(self) -> Schema:
        """Return a schema that reads any number of unparsable strings as missing."""
        return self.replace_encoders(e.replace_format(e.format, True) for e in self.all_encoders)

    def replace_embedded_date_order(self, date_order: str | None) -> Schema:
        """Return a schema that reads ambiguous dates inside strings in `date_order`, if set."""
        return self.replace_encoders(
            encoder.replace_format(replace(encoder.format, date_order=date_order))
            for encoder in filter(reads_embedded_dates, self.all_encoders)
            if date_order and encoder.format
        )

    def open_table(self, X: Any) -> Table:
        """Return `X`, or a pandas row, as a table that is sparse if the training table was."""
        if hasattr(X, "iloc") and X.ndim == 1:
            # The index distinguishes a row from a column, which `Table` rejects.
            labels = X.index.tolist()
            if all(type(label) is str for label in labels) or [*map(str, labels)] == self.columns:
                X = X.to_frame().T
        table = Table.wrap(X)
        needs_conversion = (table.sparse is not None) != self._is_sparse
        return table.convert_sparsity() if needs_conversion and table.width == self.width else table

    def locate_columns(self, table: Table) -> list[int]:
        """Return the index in `table` of each used column: by name if both have names."""
        if not (self.has_names and table.has_names):
            if table.width != self.width:
                raise ValueError(
                    f"X has {table.width} features, but cookoff is expecting "
                    f"{self.width} features as input, in the order they had at fit time."
                )
            return self._used_indices
        if table.names == self.columns:
            return self._used_indices
        indices = {name: index for index, name in enumerate(table.names)}
        if absent := [name for name in self.used_columns if name not in indices]:
            unknown = [name for name in table.names if name not in self.kinds]
            raise ValueError(
                f"The table lacks columns that the model uses: {quote_values(absent)}."
                + suggest_name(absent[0], unknown)
            )
        return [indices[name] for name in self.used_columns]

    def locate_encoders(self, table: Table) -> list[tuple[int, ColumnEncoder]]:
        """Return (index of the column in `table`, encoder) for each of `all_encoders`."""
        indices = self.locate_columns(table)
        if self.embedded:
            index_by_name = dict(zip(self.used_columns, indices, strict=True))
            indices = indices + [index_by_name[name] for name in self.embedded]
        return list(zip(indices, self.all_encoders, strict=True))

    def encode(self, X: Any) -> np.ndarray:
        """Encode a table.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_samples, n_columns)

        Returns
        -------
        encoded : ndarray of shape (n_samples, n_features)
            A new C-ordered float64 array, with NaN for missing values and no infinity.
        """
        table = self.open_table(X)
        encoded = self.apply_encoders(table)
        if self.learned is None:
            return encoded
        indices = dict(zip(self.used_columns, self.locate_columns(table), strict=True))
        return np.hstack([encoded, self.learned.transform(table, indices, encoded)])

    def apply_encoders(self, table: Table) -> np.ndarray:
        """Return `encode` without the learned features."""
        located = self.locate_encoders(table)
        matrix = table.matrix if self._is_passthrough else None
        if matrix is None and table.is_read_by_row:
            if values := _transform_rows(table, located):
                return np.array(values, dtype=np.float64).reshape(table.n_rows, -1)
            if not is_polars_usable():
                return np.hstack(
                    [e.transform_cells([r[i] for r in table.rows]) for i, e in located]
                )

        columns = []
        if matrix is None:
            columns = [each for i, e in located for each in e.transform(table.get_series(i))]
        used = slice(None) if len(located) == len(table.names) else [i for i, _ in located]
        encoded = np.empty((table.n_rows, self.n_encoder_features))
        for start in range(0, table.n_rows, _BLOCK_ROWS):
            rows = slice(start, start + _BLOCK_ROWS)
            block = encoded[rows]
            if matrix is not None:
                block[:] = matrix[rows, used]
            for index, column in enumerate(columns):
                block[:, index] = column[rows]
            if (is_infinite := np.isinf(block)).any():
                for index in np.flatnonzero(is_infinite.any(axis=0)).tolist():
                    _replace_infinities(block[:, index], self.features[index])
        return encoded

    def get_missing_indicator(self, feature_index: int) -> tuple[int, float]:
        """Return the feature, and its value, that show a missing cell for `feature_index`."""
        feature = self.features[feature_index]
        first = next(i for i, each in enumerate(self.features) if each.column == feature.column)
        index = first if self.features[first].is_missing_indicator else feature_index
        return index, feature.missing_code

    def describe_column(self, name: str) -> str:
        """Return how the column `name` is encoded, or why it is not, for the report."""
        if isinstance(encoder := self.decisions[name], Exclusion):
            return _EXCLUSION_DESCRIPTIONS[encoder]
        parts = [encoder.describe()]
        if encoder.allows_invalid or encoder.has_missing:
            parts.append(
                "words count as missing" if encoder.allows_invalid else "has missing values"
            )
        if name in self.embedded:
            parts.append(f"also {self.embedded[name].describe()}")
        is_learned = any(each.column == name for each in self.features[self.n_encoder_features :])
        if is_learned and encoder.categories:
            parts.append("also used by the words of its categories")
        return "; ".join(parts)

    def describe_parsing(self) -> list[str]:
        """Return a sentence for each column from whose strings values are extracted."""
        return [
            f"Read {quote_values([e.column])} {'also ' * (e.column in self.embedded)}as {contents}."
            for e in self.all_encoders
            if (contents := e.describe_parsing())
        ]

    def get_state(self) -> State:
        return {
            "named": self.has_names,
            "columns": self.columns,
            "excluded": {n: kind for n, kind in self.kinds.items() if n not in self.encoders},
            "encoders": list(self.encoders.values()),
            "embedded": list(self.embedded.values()),
            "inactive": self.inactive,
            "learned": self.learned,
        }

    @classmethod
    def from_state(cls, state: StateReader) -> Schema:
        names, encoders = (
            state.read_field("columns", list[str]),
            state.read_children("encoders", ENCODERS),
        )
        decisions = state.read_field("excluded", dict[str, Exclusion])
        decided_names = [*decisions, *(encoder.column for encoder in encoders)]
        decisions |= {encoder.column: encoder for encoder in encoders}
        state.require(
            len(decisions) == len(names) <= MAX_COLUMNS, "it has duplicate or too many columns"
        )
        state.require(sorted(decided_names) == sorted(names), "a column has no kind, or two")
        schema = cls(
            {name: decisions[name] for name in names},
            has_names=state.read_field("named", bool),
            embedded={
                each.column: each for each in state.read_children("embedded", PatternEncoder)
            },
            inactive=state.read_optional_child("inactive", cls),
        )
        excluded = schema.kinds.keys() - schema.encoders.keys()
        state.require(schema.encoders, "it uses no column")
        primary_kinds = {schema.kinds.get(name) for name in schema.embedded}
        state.require(primary_kinds <= {"category", "text"}, "a pattern has no primary encoder")
        state.require(
            not schema.inactive or excluded >= {*schema.inactive.columns},
            "an inactive column is in use",
        )
        is_only_column = names == [SPARSE_COLUMN] and not schema.has_names
        state.require(is_only_column or not schema._is_sparse, "a sparse matrix is among columns")
        learned = state.read_optional_child("learned", LearnedFeatures, schema=schema)
        return replace(schema, learned=learned) if learned else schema

    def __repr__(self) -> str:
        return f"<Schema: {len(self.columns)} columns give {len(self.features)} features>"


def resolve_kinds(columns: Mapping[Any, str] | None, names: Sequence[str]) -> dict[str, str]:
    """Validate the user's `columns`, and return it by column name."""
    if not isinstance(columns, Mapping | None):
        raise TypeError(f"columns must be a dict such as {{'zip': 'category'}}, got {columns!r}.")
    kinds: dict[str, str] = {}
    allowed = get_selectable_kinds()
    for name, kind in resolve_column_keys("columns", columns or {}, names):
        if not isinstance(kind, str) or kind not in allowed:
            raise ValueError(
                f"columns gives {name!r} the kind {kind!r}. The kinds are {quote_values(allowed)}."
            )
        if kinds.setdefault(name, kind) != kind:
            raise ValueError(f"columns gives {name!r} two kinds, {kinds[name]!r} and {kind!r}.")
    return kinds


def _transform_rows(table: Table, located: list[tuple[int, ColumnEncoder]]) -> list[float] | None:
    """Return the flattened features of all rows, or None if a cell needs `transform`."""
    values: list[float] = []
    for row in table.rows:
        for index, encoder in located:
            if (features := encoder.transform_cell(row[index])) is None:
                return None
            values += features
    return values


def _replace_infinities(values: np.ndarray, feature: Feature) -> None:
    low, high = compute_infinity_substitutes(feature.low, feature.high)
    values[values == -np.inf], values[values == np.inf] = low, high
