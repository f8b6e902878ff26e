"""The interface of a column kind, and the records that it exchanges with the schema."""

import math
import re
from abc import ABCMeta, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import msgspec
import numpy as np
import polars as pl
from msgspec.structs import replace

from cookoff.columns.cells import to_label
from cookoff.columns.parsing.formats import ParseFormat
from cookoff.columns.series import DEFAULT_FORMAT, is_text
from cookoff.columns.table import Table
from cookoff.serialization.component import State, StateReader

#: Returns the raw values of a column at an array of row indices.
type CellGetter = Callable[[np.ndarray], list[Any]]

MISSING_LABEL = "(missing)"
#: A column with this fraction of distinct values counts as unique, despite some duplicate rows.
MIN_UNIQUE_FRACTION = 0.9
MAX_DRIFT_EXAMPLES = 100
# A value is out of range once it is this fraction of the training range beyond either end.
_RANGE_MARGIN = 0.5
# "index" and "row" match only as the whole name: a price index is a measurement.
_IDENTIFIER_NAME = re.compile(
    r"(?i:(^|[^a-z])(id|uuid|guid|key|pk)$|^id[^a-z]"
    r"|^(|#|index|idx|no\.?|nr|serial|row.?(|id|index|nr|no|num|number|names?))$"
    r"|^(unnamed: \d+|level_0|__index_level_\d+__)$"
    r"|^(serial|record|order|invoice|account|customer|user|case|ticket).?(id|no\.?|nr|number)$)"
    r"|[a-z]I[dD]$"
)


class Exclusion(StrEnum):
    """The reason why a column has no encoder. `Schema.kinds` reports it as the column's kind."""

    IDENTIFIER = "identifier"
    CONSTANT = "constant"
    EMPTY = "empty"
    DROPPED = "dropped"


class Feature(NamedTuple):
    """One column of the encoded matrix.

    Attributes
    ----------
    name : str
        The name in reports.
    column : str
        The name of the source column.
    n_categories : int
        The number of codes of a categorical feature, or 0 for a numeric one.
    low, high : float
        The training range, for drift warnings. The default disables them.
    allows_missing : bool
        If False, NaN is reported as drift.
    labels : tuple of str
        The display label of each of the values 0, 1, 2 and so on, if they have labels.
    is_timestamp : bool
        Whether the values are seconds since 1970.
    missing_code : float
        The value that represents a missing cell.
    is_missing_indicator : bool
        Whether this is the column's first feature, and the only one that is NaN for a missing cell.
    is_learned : bool
        Whether the feature was fitted to the target, and so belongs to no encoder.
    """

    name: str
    column: str
    n_categories: int = 0
    low: float = -math.inf
    high: float = math.inf
    allows_missing: bool = True
    labels: tuple[str, ...] = ()
    is_timestamp: bool = False
    missing_code: float = math.nan
    is_missing_indicator: bool = False
    is_learned: bool = False

    def is_out_of_range(self, values: Any) -> Any:
        """Test whether values are far enough outside the training range to be reported.

        Parameters
        ----------
        values : float or ndarray

        Returns
        -------
        is_out_of_range : bool or ndarray of bool
        """
        margin = _RANGE_MARGIN * self.high - _RANGE_MARGIN * self.low
        return (values < self.low - margin) | (values > self.high + margin)


class DriftType(StrEnum):
    """The standard kinds of drift, as they complete the sentence "Column 'a' has ..."."""

    MISSING = "new missing values"
    OUT_OF_RANGE = "values far outside the training range"
    UNSEEN_CATEGORY = "categories not seen in training"
    UNSEEN_PATTERN = "patterns not seen in training"


class DriftResult(NamedTuple):
    """The rows of one batch and one column that differ from the training data in one way.

    Attributes
    ----------
    problem : str
        A `DriftType`, or another phrase of that form.
    row_count : int
    examples : sequence
        Raw values to quote.
    normal_rate : float
        The fraction of rows that are expected to have the problem. Only an excess is reported.
    """

    problem: str
    row_count: int
    examples: Sequence[Any] = ()
    normal_rate: float = 0.0


def summarize_drift(
    problem: str, counts: Mapping[Any, int], has_problem: Callable[[Any], Any], rate: float = 0.0
) -> DriftResult:
    """Return the result for those values of `counts` that satisfy `has_problem`."""
    values = list(filter(has_problem, counts))
    return DriftResult(problem, sum(counts[value] for value in values), values, rate)


@dataclass(frozen=True)
class TrainingColumn:
    """A column of the training table, with at least one value.

    Attributes
    ----------
    name : str
    series : polars.Series
        The column as `ColumnEncoder.transform` will receive it. Its dtype is an integer, Float64,
        Boolean, Datetime, String, Categorical or Enum.
    values : polars.Series
        The result of parsing, if `series` holds numbers, dates or booleans as strings. Otherwise
        `series` itself.
    format : ParseFormat
        The format in which `values` was parsed.
    has_invalid : bool
        Whether some strings could not be parsed, and are null in `values`.
    sparse_width : int
        The number of columns, if the table is a wide sparse matrix. Otherwise 0.
    """

    name: str
    series: pl.Series
    values: pl.Series
    format: ParseFormat = DEFAULT_FORMAT
    has_invalid: bool = False
    sparse_width: int = 0

    @cached_property
    def distinct(self) -> pl.Series:
        """The distinct `values`, including null."""
        return self.values.unique()

    @property
    def has_identifier_name(self) -> bool:
        """Whether `name` is like "id" or "order_no"."""
        return bool(_IDENTIFIER_NAME.search(self.name.strip()))


class _AbstractStructMeta(msgspec.StructMeta, ABCMeta):
    pass


class ColumnEncoder(msgspec.Struct, frozen=True, dict=True, metaclass=_AbstractStructMeta):
    """A column kind. An instance converts one column to features, and never sees the target.

    A subclass sets `type_name`, declares its fitted state as annotated fields, and implements
    `fit`, `features` and `transform_cell`. Every other member has a default. List the subclass in
    `cookoff.columns.kinds.ENCODERS`.

    The fields are saved in model files, and validated against their annotations on loading. To
    rename one, keep its stored key with `msgspec.field(name=...)`.

    Attributes
    ----------
    type_name : str
        The name of the kind in `columns`, in reports and in model files.
    is_selectable : bool
        Whether `columns` accepts the kind.
    parsed_kind : {"number", "date", None}
        The type to which cookoff's parsers convert strings for this kind, if any.
    column : str
        The name of the column.

    Examples
    --------
    >>> from cookoff.columns.kinds.base import ColumnEncoder, Feature
    >>> class WordCountEncoder(ColumnEncoder, frozen=True):
    ...     type_name = "word_count"
    ...
    ...     @classmethod
    ...     def fit(cls, column):
    ...         return cls(column.name)
    ...
    ...     @property
    ...     def features(self):
    ...         return [Feature(f"{self.column} (words)", self.column)]
    ...
    ...     def transform_cell(self, value):
    ...         return [len(str(value or "").split())]
    >>> WordCountEncoder("title").transform_cell("The Long Goodbye")
    [3]
    """

    type_name: ClassVar[str]
    is_selectable: ClassVar[bool] = True
    parsed_kind: ClassVar[str | None] = None

    column: str

    # Fitting

    @classmethod
    def infer_encoder(cls, column: TrainingColumn) -> ColumnEncoder | Exclusion | None:
        """Fit an encoder if the column is of this kind. By default, no column is.

        Parameters
        ----------
        column : TrainingColumn
            A column for which the user chose no kind.

        Returns
        -------
        encoder : ColumnEncoder, Exclusion or None
            None passes the column to the next kind in the registry.
        """
        return None

    @classmethod
    @abstractmethod
    def fit(cls, column: TrainingColumn) -> ColumnEncoder | Exclusion:
        """Fit an encoder to a column that has this kind by `columns`, or by an earlier fit.

        Parameters
        ----------
        column : TrainingColumn

        Returns
        -------
        encoder : ColumnEncoder or Exclusion
        """

    def make_ordinal(self, series: pl.Series) -> Self:
        """Adapt to a monotonic constraint, or raise ValueError if the kind has no order.

        Parameters
        ----------
        series : polars.Series
            The training column.

        Returns
        -------
        encoder : ColumnEncoder
            An encoder whose only feature increases with the column's value.
        """
        raise ValueError(
            f"The prediction cannot be monotone in {self.column!r}, which is read as {self.kind} "
            "and so has no order. Pass it as numbers, booleans, dates or an ordered category."
        )

    def select_features(self, *, has_time: bool, learns_tokens: bool) -> Self:
        """Drop the features that are harmful or redundant in one fit. By default, none is.

        Parameters
        ----------
        has_time : bool
            Whether the model will predict rows that are later than the training rows.
        learns_tokens : bool
            Whether the fit learns features from the columns that have `has_tokens`.

        Returns
        -------
        encoder : ColumnEncoder
        """
        return self

    @property
    def refit_kind(self) -> str:
        """The kind as which a refit first encodes the column."""
        return self.kind

    def refit(
        self, table: Table, primary: ColumnEncoder, date_order: str | None
    ) -> tuple[ColumnEncoder | None, bool]:
        """Derive an encoder from this one in a refit, if `fit` cannot. By default, it can.

        Parameters
        ----------
        table : Table
            The new training table.
        primary : ColumnEncoder
            The encoder of the kind `refit_kind` that was fitted to `table`.
        date_order : str or None
            The user's order for ambiguous dates.

        Returns
        -------
        encoder : ColumnEncoder or None
        is_complete : bool
            Whether `encoder` makes `primary` redundant.
        """
        return None, False

    # Transforming

    @property
    @abstractmethod
    def features(self) -> list[Feature]:
        """The features, in the order of `transform` and `transform_cell`."""

    @abstractmethod
    def transform_cell(self, value: Any) -> Sequence[float] | None:
        """Encode one value without Polars: for a few rows, and in a forked process.

        Parameters
        ----------
        value : object
            A cell of any container. `cookoff.columns.cells` converts it to a string or a number.

        Returns
        -------
        features : sequence of float, or None
            Finite numbers or NaN, exactly as `transform` gives them. None defers to `transform`.
        """

    def transform(self, series: pl.Series) -> list[np.ndarray]:
        """Encode a column. Override this to vectorize `transform_cell`.

        Parameters
        ----------
        series : polars.Series
            Its dtype may differ from that of the training column.

        Returns
        -------
        features : list of ndarray of shape (n_rows,)
        """
        return list(self.transform_cells(series.to_list()).T)

    def transform_cells(self, values: Sequence[Any]) -> np.ndarray:
        """Encode a column without Polars.

        Parameters
        ----------
        values : sequence

        Returns
        -------
        features : ndarray of shape (n_rows, n_features)
            NaN where `transform_cell` returns None.
        """
        encoded = np.full((len(values), len(self.features)), np.nan)
        for row, value in enumerate(values):
            if (features := self.transform_cell(value)) is not None:
                encoded[row] = features
        return encoded

    def compute_identity_codes(self, table: Table, index: int) -> np.ndarray | None:
        """Distinguish cells whose features are equal, for the detection of duplicate rows.

        Parameters
        ----------
        table : Table
        index : int
            The index of the column in `table`.

        Returns
        -------
        codes : ndarray of int, or None
            Equal for equal cells. None, the default, if the features identify the cell.
        """
        return None

    @property
    def is_passthrough(self) -> bool:
        """Whether a numeric column is its own feature, so that an array can be copied whole."""
        return False

    @property
    def width(self) -> int:
        """The number of columns of the user's `X` that the encoder reads."""
        return 1

    # Parsing

    @property
    def format(self) -> ParseFormat | None:
        """The format and the missing-value markers of the column's strings, if it stores any."""
        return None

    @property
    def allows_invalid(self) -> bool:
        """Whether any number of unparsable strings count as missing, without a warning."""
        return False

    def replace_format(
        self, format: ParseFormat | None, allows_invalid: bool | None = None
    ) -> Self:
        """Set `format` and `allows_invalid`, where the encoder stores them.

        Parameters
        ----------
        format : ParseFormat or None
        allows_invalid : bool, optional
            None keeps the present value.

        Returns
        -------
        encoder : ColumnEncoder
        """
        changes: dict[str, Any] = {"format": format} if self.format else {}
        if self.parsed_kind and allows_invalid is not None:
            changes["allows_invalid"] = allows_invalid
        return replace(self, **changes)

    def parse(self, series: pl.Series) -> pl.Series:
        """Convert a column to `parsed_kind`. By default, it is returned unchanged.

        Parameters
        ----------
        series : polars.Series

        Returns
        -------
        values : polars.Series
        """
        return series

    # Tokens

    @property
    def has_tokens(self) -> bool:
        """Whether a fit should learn further features from the words of the column."""
        return False

    def read_texts(self, series: pl.Series) -> pl.Series:
        """Return the strings to tokenize.

        Parameters
        ----------
        series : polars.Series

        Returns
        -------
        texts : polars.Series
            Null for a missing value.
        """
        if not is_text(series):
            series = pl.Series([to_label(value) for value in series.to_list()], dtype=pl.String)
        return series.cast(pl.String).replace("", None)

    def read_text(self, value: Any) -> str:
        """Return `read_texts` for one value, without Polars.

        Parameters
        ----------
        value : object

        Returns
        -------
        text : str
            Empty for a missing value.
        """
        return to_label(value) or ""

    # Drift and reports

    @property
    def kind(self) -> str:
        """The same as `type_name`."""
        return self.type_name

    @property
    def has_missing(self) -> bool:
        """Whether the training column had missing values."""
        return self.features[0].allows_missing

    @property
    def categories(self) -> tuple[str, ...]:
        """The labels of the codes, if the whole cell is encoded as one category."""
        return ()

    def detect_drift(self, features: np.ndarray, get_cells: CellGetter) -> Iterator[DriftResult]:
        """Compare a batch with the training column, by default through `features`.

        `predict` calls this only if a value is outside a feature's range, or NaN where the feature
        does not allow it.

        Parameters
        ----------
        features : ndarray of shape (n_rows, n_features)
            The encoded column.
        get_cells : callable
            Returns the raw values at an array of row indices, without Polars if necessary.

        Yields
        ------
        result : DriftResult
        """
        rows = np.flatnonzero(self._find_out_of_range(features, get_cells))
        yield DriftResult(DriftType.OUT_OF_RANGE, len(rows), get_cells(rows[:MAX_DRIFT_EXAMPLES]))
        if not self.has_missing:
            yield DriftResult(DriftType.MISSING, int(np.isnan(features[:, 0]).sum()))

    def _find_out_of_range(self, features: np.ndarray, get_cells: CellGetter) -> np.ndarray:
        masks = map(Feature.is_out_of_range, self.features, features.T, strict=True)
        return np.any(list(masks), axis=0)

    def describe(self) -> str:
        """Summarize the fitted column for the report.

        Returns
        -------
        description : str
            A phrase such as "0 to 12".
        """
        count = len(self.features)
        return f"used as {count:,} feature{'s' * (count != 1)}"

    def describe_parsing(self) -> str:
        """Say what is extracted from the cells, if the user should be told before the fit.

        Returns
        -------
        description : str
            Completes the sentence "Read 'a' as ...". Empty by default.
        """
        return ""

    # Storage

    def get_state(self) -> State:
        """Return the fields, by their stored keys.

        Returns
        -------
        state : dict
        """
        return {"fields": msgspec.to_builtins(self)}

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        """Rebuild an encoder from untrusted values, or raise ValueError.

        Parameters
        ----------
        state : StateReader

        Returns
        -------
        encoder : ColumnEncoder
        """
        absent = set(cls.__struct_encode_fields__) - state.read_field("fields", dict).keys()
        state.require(not absent, f"it lacks the fields {sorted(absent)}")
        encoder = state.read_field("fields", cls)
        state.require(encoder.is_valid, f"the fields of column {encoder.column!r} are inconsistent")
        return encoder

    @property
    def is_valid(self) -> bool:
        """Whether loaded fields satisfy the constraints that their annotations cannot express."""
        return all(feature.low <= feature.high for feature in self.features)
