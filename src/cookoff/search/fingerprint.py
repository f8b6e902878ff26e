"""Fingerprints: hashes that tell whether a run is resumed with the same inputs.

Journals store them, so the tags that are hashed here, such as "sequence", are part of the format.
"""

import copyreg
import hashlib
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import NoneType
from typing import Any

import narwhals as nw
import numpy as np
import polars as pl

from cookoff.search.code_fingerprint import is_code, iterate_code_parts, resolve_lazy_import
from cookoff.search.space import Distribution, Drawn

_QUANTILES = (0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99)
# Larger integers are rounded by a conversion to float64.
_MAX_EXACT_INTEGER = 2**53
_BLOCK_SIZE = 1 << 16
_POLARS_NUMERIC_TYPES = pl.Float64, pl.Float32, pl.Int64, pl.Int32


def compute_fingerprint(*values: Any) -> str:
    """Return a hash that is equal for equal `values`, in any process and any memory layout.

    A user's function is hashed by its code, its defaults and the variables that it reads, but not
    by its comments, docstring or formatting. A library's function or class is hashed by name, so
    that a run can be resumed after an upgrade.
    """
    return Fingerprinter(is_code, iterate_code_parts).compute_digest(values)


class Fingerprinter:
    """Hashes nested values. The two arguments handle code, which differs by format version."""

    def __init__(
        self, is_code: Callable[[Any], bool], iterate_code_parts: Callable[[Any], Iterator[Any]]
    ) -> None:
        self._is_code, self._iterate_code_parts = is_code, iterate_code_parts
        #: By id. Holding each value prevents its id from being reused.
        self._digests: dict[int, tuple[Any, str]] = {}

    def compute_digest(self, value: Any) -> str:
        value = resolve_lazy_import(value)
        if id(value) not in self._digests:
            self._digests[id(value)] = value, "a cycle"
            digest = hashlib.sha256()
            for part in self._iterate_parts(value):
                is_bytes = isinstance(part, memoryview)
                digest.update(part if is_bytes else f"{self._to_literal(part)!a},".encode())
            self._digests[id(value)] = value, digest.hexdigest()[:32]
        return self._digests[id(value)][1]

    def _to_literal(self, value: Any) -> Any:
        if type(value) in (str, int, float, bool, NoneType):
            return value
        if isinstance(value, np.bool_ | np.integer | np.floating | np.str_):
            return float(value) if isinstance(value, np.floating) else value.item()
        return [self.compute_digest(value)]

    def _iterate_parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, list | tuple):
            yield from ("sequence", *value)
        elif isinstance(value, pl.Series) or nw.dependencies.is_pandas_series(value):
            yield from _iterate_column_parts(value)
        elif isinstance(value, Mapping | set | frozenset):
            items = value.items() if isinstance(value, Mapping) else zip(value)
            yield from ("unordered", *sorted(map(self.compute_digest, items)))
        elif isinstance(value, bytes | bytearray):
            yield from ("bytes", memoryview(value))
        elif isinstance(value, np.ma.MaskedArray):
            yield from ("masked", np.ma.getmaskarray(value), value.compressed())
        elif isinstance(value, np.ndarray):
            yield from _iterate_array_parts(np.asarray(value))
        elif self._is_code(value):
            yield from self._iterate_code_parts(value)
        elif nw.dependencies.is_pandas_like_dataframe(value):
            # Narwhals rejects duplicate column names.
            yield from ("frame", *value.items())
        elif nw.dependencies.is_into_series(value):
            yield from _iterate_column_parts(value)
        elif isinstance(frame := nw.from_native(value, pass_through=True), nw.DataFrame):
            yield from ("frame", *((name, frame[name].to_native()) for name in frame.columns))
        else:
            yield from _iterate_object_parts(value)


def _iterate_array_parts(array: np.ndarray) -> Iterator[Any]:
    kind = array.dtype.kind
    yield str(array.shape)
    if kind in "mM":
        yield from (kind, array.astype(f"{kind}8[us]").view(np.int64))
    elif kind == "b":
        yield from ("flags", np.packbits(array).data)
    elif kind == "f" or (kind in "iu" and _is_exact_as_float(array)):
        yield "numbers"
        rows = np.atleast_1d(array)
        step = max(1, _BLOCK_SIZE * len(rows) // max(1, rows.size))
        for start in range(0, len(rows), step):
            # NaN has many bit patterns, and zero has two.
            block = np.add(rows[start : start + step], 0.0, dtype=np.float64, order="C")
            block[np.isnan(block)] = np.nan
            yield block.data
    elif kind in "iu":
        yield from ("integers", array.astype("<i8", order="C").data)
    else:
        yield from _get_cell_parts(array.ravel().tolist())


def _get_cell_parts(cells: list[Any]) -> list[Any]:
    with suppress(TypeError):  # Some cells are not strings.
        joined = "\0".join(cells)
        if joined.count("\0") == len(cells) - 1:
            return ["texts", memoryview(joined.encode(errors="surrogatepass"))]
    return cells


def _is_exact_as_float(integers: np.ndarray) -> bool:
    return max(int(integers.max(initial=0)), -int(integers.min(initial=0))) <= _MAX_EXACT_INTEGER


def _iterate_column_parts(native: Any) -> Iterator[Any]:
    dtype = getattr(native, "dtype", None)
    if (isinstance(dtype, np.dtype) and dtype.kind in "fiu") or isinstance(
        dtype, _POLARS_NUMERIC_TYPES
    ):
        # Missing values become NaN. On a wide table, Narwhals' overhead would exceed the hashing.
        yield from _iterate_array_parts(native.to_numpy())
        return
    column = nw.from_native(native, series_only=True)
    is_missing = column.is_null()
    if column.dtype.is_float() or (column.dtype.is_numeric() and is_missing.any()):
        column = column.cast(nw.Float64)
    elif is_missing.any():
        yield is_missing.to_numpy()
        column = column.drop_nulls()
    if column.dtype in (nw.Categorical, nw.Enum):
        yield "categories"
    if zone := getattr(column.dtype, "time_zone", None):
        yield zone
    yield from _iterate_array_parts(column.to_numpy())


def _iterate_object_parts(value: Any) -> Iterator[Any]:
    yield type(value) if not hasattr(value, "tocsr") else "sparse"
    if hasattr(value, "tocsr"):
        matrix = value.tocsr(copy=True)
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        yield from (matrix.shape, matrix.indptr, matrix.indices, matrix.data)
    elif isinstance(value, Distribution | Drawn):
        # These are known only by their values, whose last digits depend on the CPU.
        samples = map(value.get_value, _QUANTILES)
        yield from (f"{v:.8g}" if isinstance(v, float) else v for v in samples)
    elif hasattr(value, "ppf") and hasattr(value, "dist"):
        # A SciPy distribution also holds a random state, which keeps changing.
        yield Distribution(value.ppf, integer=False)
    elif hasattr(value, "get_params"):
        # Fitted attributes matter for a frozen model, or for one that a scorer calls.
        fitted = {k: v for k, v in vars(value).items() if k.endswith("_") and k[0] != "_"}
        yield from (value.get_params(deep=False), fitted)
    elif hasattr(value, "__wrapped__"):
        yield value.__wrapped__
    else:
        # What pickle would store. A lock or an open file is hashed by its type alone.
        with suppress(TypeError, RuntimeError, pickle.PicklingError):
            reducer = copyreg.dispatch_table.get(type(value))
            stored = reducer(value) if reducer else value.__reduce_ex__(4)
            for part in [stored] if isinstance(stored, str) else stored:
                yield list(part) if isinstance(part, Iterator) else part
