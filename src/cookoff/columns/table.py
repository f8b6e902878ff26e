"""Validate and convert a user's table, target and weights, whichever library holds them."""

import difflib
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
lazy import narwhals as nw
lazy from scipy.sparse import csr_array

from cookoff.columns.cells import quote_values
from cookoff.columns.parsing.parser import mask_missing_markers
from cookoff.columns.polars_pool import is_polars_usable, require_polars
from cookoff.columns.rows import check_length
from cookoff.columns.series import is_numeric, read_numbers, to_series
from cookoff.data_warning import warn_about_data

MAX_ROWS = 100_000_000
MAX_COLUMNS = 20_000
#: A sparse matrix with up to this many columns is converted to a dense array.
MAX_DENSIFIED_COLUMNS = 100
#: The name of the single column that represents a wider sparse matrix.
SPARSE_COLUMN = "X"
# Up to this many rows, iterating over Python values is faster than converting each column.
_MAX_ROW_WISE_ROWS = 16
# Matches the name of a pandas or Arrow type such as "timestamp[us, tz=+05:30]".
_FIXED_OFFSET = re.compile(r"[+-]\d\d:?\d\d]")


class Table:
    """A user's `X`, whose columns are converted to normalized series on first use.

    Every function that accepts `X` also accepts a `Table`, so that the conversions are shared. A
    wide sparse matrix is stored in `sparse`, and appears as one column of entry counts.
    """

    def __init__(self, X: Any) -> None:
        self.sparse: Any = None
        if is_sparse(X):
            matrix = _to_canonical_csr(X)
            if matrix.shape[1] > MAX_DENSIFIED_COLUMNS:
                self.sparse = matrix
            X = matrix.toarray() if self.sparse is None else np.diff(matrix.indptr)[:, None]
        self._native = X = _to_frame_or_array(X)
        self._series: dict[int, pl.Series] = {}
        self.n_rows, n_columns = X.shape
        _check_shape(self.n_rows, n_columns)
        self.has_names = not isinstance(X, np.ndarray)
        if isinstance(X, pl.DataFrame):
            self.names = X.columns
        elif self.has_names:
            self.names = _read_column_names(X)
        elif self.sparse is not None:
            self.names = [SPARSE_COLUMN]
        else:
            self.names = [f"x{index}" for index in range(n_columns)]

    @classmethod
    def wrap(cls, X: Any) -> Table:
        """Return `X` itself if it is a `Table`, or else a new one."""
        return X if isinstance(X, cls) else cls(X)

    @property
    def width(self) -> int:
        """The number of columns of the user's `X`."""
        return len(self.names) if self.sparse is None else int(self.sparse.shape[1])

    @property
    def matrix(self) -> np.ndarray | None:
        """The user's `X`, if it is a dense numeric array."""
        is_array = not self.has_names and self.sparse is None
        return self._native if is_array and self._native.dtype.kind in "biuf" else None

    @property
    def is_read_by_row(self) -> bool:
        """Whether to use `rows`, because `get_series` would be slower or would deadlock."""
        return self.n_rows <= _MAX_ROW_WISE_ROWS or not is_polars_usable()

    @cached_property
    def rows(self) -> Sequence[Any] | np.ndarray:
        """The rows as sequences of Python values."""
        X = self._native
        if isinstance(X, pl.DataFrame):
            if is_polars_usable():  # `rows` may merge chunks in the thread pool.
                return X.rows()
            return list(zip(*(column.to_list() for column in X.get_columns()), strict=True))
        if isinstance(X, np.ndarray):
            return X if X.dtype.kind in "Mm" else X.tolist()
        if hasattr(X, "iloc"):
            return X.to_numpy(dtype=object).tolist()
        return list(zip(*(column.to_pylist() for column in X.columns), strict=True))

    def convert_sparsity(self) -> Table:
        """Return a wide sparse table as a dense one, or a dense table as a sparse one."""
        if self.sparse is not None:
            return Table(self.sparse.toarray())
        return Table(csr_array(np.asarray(self._native, dtype=np.float64)))

    def take(self, rows: np.ndarray) -> Table:
        X = self._native
        if self.sparse is not None:
            return Table(self.sparse[rows])
        if isinstance(X, pl.DataFrame):
            require_polars("Selecting rows of X")
        return Table(X[rows] if isinstance(X, np.ndarray | pl.DataFrame) else X.take(rows))

    def get_series(self, index: int) -> pl.Series:
        require_polars(f"Processing column {self.names[index]!r}")
        if index not in self._series:
            try:
                self._series[index] = to_series(self._get_native_column(index))
            except (TypeError, ValueError) as error:
                error_type = TypeError if isinstance(error, TypeError) else ValueError
                raise error_type(f"Column {self.names[index]!r}: {error}") from error
        return self._series[index]

    def get_column(self, name: str) -> pl.Series:
        return self.get_series(self.names.index(name))

    def get_cells(self, index: int, row_indices: np.ndarray) -> list[Any]:
        """Return the Python values of the column at `index` in the rows `row_indices`."""
        if not len(row_indices):
            return []
        if self.is_read_by_row:
            return [self.rows[row][index] for row in row_indices.tolist()]
        return self.get_series(index).gather(row_indices).to_list()

    def get_utc_offset(self, index: int) -> int:
        """Return the fixed offset in seconds that `get_series` removed from a column, or 0."""
        series = self.get_series(index)
        is_utc = series.dtype == pl.Datetime("us", "UTC") and series.count() > 0
        if not is_utc or isinstance(self._native, pl.DataFrame):
            return 0
        first_row = self.take(series.is_not_null().arg_true()[:1].to_numpy()).rows[0]
        offset = getattr(first_row[index], "utcoffset", lambda: None)()
        return int(offset.total_seconds()) if offset else 0

    def _get_native_column(self, index: int) -> Any:
        X = self._native
        if isinstance(X, pl.DataFrame):
            return X.to_series(index)
        if isinstance(X, np.ndarray):
            return X[:, index]
        return X.iloc[:, index] if hasattr(X, "iloc") else X.column(index)


def is_sparse(X: Any) -> bool:
    """Return whether `X` is a SciPy sparse matrix, without the slow import of SciPy."""
    return hasattr(type(X), "nnz")


def _to_canonical_csr(X: Any) -> Any:
    """Return `X` in CSR format, without duplicate entries or explicit zeros. `X` is unchanged."""
    if X.ndim != 2 or X.dtype.kind not in "biuf":
        raise ValueError(
            f"Expected a sparse 2D matrix of real numbers, got shape {X.shape} of {X.dtype}. "
            "One row of a sparse array is X[[0]], not X[0]."
        )
    matrix = X.tocsr()
    if not (matrix.has_canonical_format and matrix.data.all()):
        matrix = matrix.copy()
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
    return matrix


def _to_frame_or_array(X: Any) -> Any:
    """Return `X` as a data frame of Polars, pandas or Arrow, or as a 2-D array."""
    if isinstance(X, pl.DataFrame):
        return X
    if hasattr(type(X), "column_names") or (hasattr(X, "iloc") and X.ndim == 2):
        return X
    if isinstance(X, Mapping) and X and all(map(_is_scalar, X.values())):
        X = [X]
    if isinstance(X, list) and X and isinstance(X[0], Mapping):
        if not all(isinstance(row, Mapping) for row in X):
            raise TypeError("X[0] is a dict, so every row of X must be a dict of column values.")
        names = dict.fromkeys(name for row in X for name in row)
        X = {name: [row.get(name) for row in X] for name in names}
    if isinstance(X, Mapping):
        columns = {str(name): _convert_dict_column(values, name) for name, values in X.items()}
        if len({len(series) for series in columns.values()}) > 1:
            raise ValueError("The columns of X differ in length.")
        return pl.DataFrame(columns)
    if not isinstance(X, np.ndarray | list | tuple):
        frame = nw.from_native(X, pass_through=True)
        if isinstance(frame, nw.LazyFrame):
            raise TypeError("X is a lazy table. Collect its rows first, as with X.collect().")
        if isinstance(frame, nw.DataFrame):
            return frame.to_polars()
    array = _to_array(X)
    if array.dtype.names and array.ndim == 1:
        return _to_frame_or_array({name: array[name] for name in array.dtype.names})
    if array.dtype.kind == "c":
        raise ValueError("Complex data not supported. Pass real and imaginary parts as columns.")
    if array.ndim != 2:
        actual = f"shape {array.shape}" if array.ndim else f"a {type(X).__name__}"
        raise ValueError(
            f"Expected a 2D table with rows of equal length, got {actual}. Reshape your data with "
            "X.reshape(-1, 1) if it is one column, or X.reshape(1, -1) if it is one row."
        )
    return array


def _convert_dict_column(values: Any, name: Any) -> pl.Series:
    source_type = getattr(values, "dtype", getattr(values, "type", ""))
    if _FIXED_OFFSET.search(str(source_type)):  # Python datetimes keep the offset; Polars does not.
        values = values.to_pylist() if hasattr(values, "to_pylist") else list(values)
    return _convert_vector(values, f"X[{name!r}]")


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str | bytes) or not hasattr(value, "__len__")


def _to_array(values: Any) -> np.ndarray:
    if np.ma.is_masked(values):
        if values.dtype.kind in "biuf":
            return np.asarray(values.astype(np.float64).filled(np.nan))
        values = values.tolist()
    if not isinstance(values, list | tuple | range):
        return np.asarray(values)
    # Without dtype=object, one string would turn all numbers and missing values into strings.
    cells = np.array(values, dtype=object)
    are_numbers = all(issubclass(t, int | float | np.number) for t in set(map(type, cells.flat)))
    return np.asarray(values) if are_numbers else cells


def _read_column_names(frame: Any) -> list[str]:
    labels = frame.column_names if hasattr(type(frame), "column_names") else frame.columns
    names = list(map(str, labels.tolist() if hasattr(labels, "tolist") else labels))
    if len(set(names)) < len(names):
        duplicates = [name for name, count in Counter(names).items() if count > 1]
        raise ValueError(
            f"Expected unique column names, but X repeats {quote_values(duplicates)}. "
            "Rename or remove the duplicates."
        )
    return names


def _check_shape(n_rows: int, n_columns: int) -> None:
    for count, limit, sklearn_noun, noun in (
        (n_columns, MAX_COLUMNS, "feature(s)", "columns"),
        (n_rows, MAX_ROWS, "sample(s)", "rows"),
    ):
        if count == 0:
            raise ValueError(
                f"X has no {noun}: found 0 {sklearn_noun} (shape={(n_rows, n_columns)}) while a "
                "minimum of 1 is required."
            )
        if count > limit:
            raise ValueError(f"X has {count:,} {noun}, and the limit is {limit:,}. Pass fewer.")


def resolve_column_keys(
    argument: str, mapping: Mapping[Any, Any], names: Sequence[str]
) -> Iterator[tuple[str, Any]]:
    """Yield the items of `mapping`, whose keys are column names or indices, by column name."""
    known_names = set(names)
    for key, value in mapping.items():
        if str(key) in known_names:
            yield str(key), value
        elif np.issubdtype(type(key), np.integer) and -len(names) <= key < len(names):
            yield names[key], value
        else:
            hint = suggest_name(str(key), names) or f" The columns are {quote_values(names)}."
            raise ValueError(f"{argument} names {key!r}, which is not a column.{hint}")


def suggest_name(name: str, candidates: Sequence[str]) -> str:
    """Return a sentence that proposes the closest of `candidates`, or "" if none is close."""
    casefolded = {candidate.casefold(): candidate for candidate in candidates}
    matches = difflib.get_close_matches(name.casefold(), casefolded, n=1)
    return f" Is {casefolded[matches[0]]!r} meant?" if matches else ""


def read_vector(values: Any, name: str, n_rows: int | None = None) -> pl.Series:
    """Return the argument `name`, a vector or a table of one column, as a normalized series.

    Numbers are returned even where Polars is not usable, so call `require_polars` before a query.
    """
    series = _convert_vector(values, name)
    if not is_numeric(series):
        require_polars(f"Processing {name}, which is not numeric,")
    if n_rows is not None:
        check_length(name, len(series), n_rows)
    return series


def _convert_vector(values: Any, name: str) -> pl.Series:
    if isinstance(values, str):
        raise TypeError(f"{name} must hold one value per row, got the text {values!r}.")
    if is_sparse(values):
        raise TypeError(f"{name} is sparse. Pass a dense vector.")
    is_frame = hasattr(type(values), "columns")
    is_series = hasattr(type(values), "iloc") or hasattr(type(values), "null_count")
    if not is_frame and not is_series:
        values = _to_array(values.to_series() if hasattr(values, "to_series") else values)
    shape = getattr(values, "shape", None)
    if shape is not None and (not shape or shape[1:] not in ((), (1,))):
        raise ValueError(f"{name} should be a 1d array with one value per row, got shape {shape}.")
    if is_frame:
        return Table(values).get_series(0)
    return to_series(values if is_series else values.reshape(-1))


def read_floats(values: Any, n_rows: int | None = None, *, name: str) -> np.ndarray:
    """Return the argument `name` as a new float64 vector, with NaN but no infinity."""
    series = read_vector(values, name, n_rows)
    if series.dtype == pl.Datetime:
        raise ValueError(f"{name} must hold numbers, but holds dates. Subtract a starting date.")
    try:
        numbers, invalid = read_numbers(series, any_unit=True)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    if len(invalid):
        raise ValueError(
            f"{name} must hold numbers, but holds text in {len(invalid):,} of {len(series):,} "
            f"rows: {quote_values(invalid.unique(maintain_order=True), 3)} (the first at position "
            f"{series.cast(pl.String).index_of(invalid[0])}). cookoff predicts numbers, not "
            "classes; correct these values or mark them as missing."
        )
    numbers = np.array(numbers, dtype=np.float64)
    _reject_rows(name, numbers, np.isinf(numbers), "infinity", "Correct or remove such rows.")
    return numbers


def read_target(y: Any, n_rows: int | None = None, *, name: str = "y") -> np.ndarray:
    """Return `y` as a new vector, with NaN for missing values and strings without a digit."""
    if y is None:
        raise ValueError("cookoff requires y to be passed, but the target y is None.")
    cells, markers = mask_missing_markers(read_vector(y, name, n_rows))
    target = read_floats(cells, n_rows, name=name)
    if len(markers):
        warn_about_data(
            f"Cells of {name} without a digit count as missing in {len(markers):,} of "
            f"{len(target):,} rows: {quote_values(markers.unique(maintain_order=True), 5)}."
        )
    if np.isnan(target).all():
        raise ValueError(f"Input {name} contains NaN or nothing in every row: there is no target.")
    return target


def split_target_columns(y: Any) -> dict[str, Any] | None:
    """Return the columns of `y` by name (y0, y1, ... for an array), or None if it has one."""
    shape = getattr(y, "shape", None)
    if isinstance(y, list | tuple) and y and isinstance(y[0], list | tuple | np.ndarray):
        shape = len(y), len(y[0])
    if shape is None or len(shape) != 2 or shape[1] < 2 or is_sparse(y):
        return None
    table = Table.wrap(y)
    names = table.names if table.has_names else [f"y{index}" for index in range(shape[1])]
    if table.matrix is not None:  # Without Polars, so that it works after fork.
        return dict(zip(names, table.matrix.T, strict=True))
    # A pandas column keeps its index, which `warn_if_reordered` needs.
    get_column = (lambda index: y.iloc[:, index]) if hasattr(y, "iloc") else table.get_series
    return {name: get_column(index) for index, name in enumerate(names)}


def read_weights(
    sample_weight: Any, n_rows: int, *, name: str = "sample_weight"
) -> np.ndarray | None:
    """Return `sample_weight` as a new vector, or None if it is None. A scalar is broadcast."""
    if sample_weight is None:
        return None
    if isinstance(sample_weight, int | float | np.number):
        sample_weight = np.full(n_rows, sample_weight)
    weights = read_floats(sample_weight, n_rows, name=name)
    _reject_rows(name, weights, np.isnan(weights), "a missing value", "Set a weight, or 0.")
    _reject_rows(name, weights, weights < 0, "a negative weight", "Weights must be 0 or more.")
    if not weights.any():
        raise ValueError(f"Every weight in {name} is zero. At least one must be positive.")
    return weights


def _reject_rows(
    name: str, values: np.ndarray, is_invalid: np.ndarray, problem: str, remedy: str
) -> None:
    if is_invalid.any():
        first = int(is_invalid.argmax())
        raise ValueError(
            f"Input {name} contains {problem} in {is_invalid.sum():,} of {len(values):,} rows (the "
            f"first is {values[first]:g}, at position {first}). {remedy}"
        )
