"""Categories, encoded as integer codes."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Annotated, Any, Self, cast

import numpy as np
import polars as pl
from msgspec import Meta, field
from msgspec.structs import replace

from cookoff.columns.cells import (
    MISSING_TEXT,
    compute_match_key,
    normalize_text,
    shorten_text,
    to_label,
    to_number,
)
from cookoff.columns.kinds.base import (
    MISSING_LABEL,
    CellGetter,
    ColumnEncoder,
    DriftResult,
    DriftType,
    Exclusion,
    Feature,
    TrainingColumn,
    summarize_drift,
)
from cookoff.columns.parsing.formats import ParseFormat
from cookoff.columns.series import DEFAULT_FORMAT, convert_remaining, is_text

NonEmptyString = Annotated[str, Meta(min_length=1)]
UnseenRate = Annotated[float, Meta(ge=0, lt=1)]

#: Added to the code of a category that substitutes for a similar, unseen one. Predictors truncate
#: it, while drift warnings and intervals treat the value as unseen.
SIMILAR_CATEGORY_OFFSET = 0.5
# Below this rate a column is closed: every unseen value is reported, in a batch of any size.
_MIN_UNSEEN_RATE = 0.005
# With fewer categories, each has enough rows to be learned without its tokens.
_MIN_TOKENIZED_CATEGORIES = 33
# Codes such as JFK or N14228 have fewer letters. In bytes, so that two Chinese characters suffice.
_MIN_LETTER_BYTES = 6
_SAMPLED_CATEGORIES = 200
_DESCRIBED_CATEGORIES = 5


class CategoryEncoder(ColumnEncoder, frozen=True):
    """`categories[i]` has the code `i`. If `has_missing`, a missing value has the next code."""

    type_name = "category"

    categories: Annotated[tuple[NonEmptyString, ...], Meta(min_length=1)] = field(name="levels")
    has_missing: bool = field(name="gaps")
    is_ordered: bool = field(name="ordered")
    format: ParseFormat | None = field(name="spelling")
    #: The expected fraction of new rows with an unseen category.
    unseen_rate: UnseenRate

    @classmethod
    def infer_encoder(cls, column: TrainingColumn) -> ColumnEncoder | Exclusion:
        return cls.fit(column)

    @classmethod
    def fit(cls, column: TrainingColumn) -> ColumnEncoder | Exclusion:
        distinct, is_ordered = column.distinct, column.values.dtype == pl.Enum
        if is_text(distinct):
            distinct = (distinct if is_ordered else distinct.cast(pl.String)).sort().cast(pl.String)
            labels = distinct.replace("", None).to_list()
        else:
            labels = [to_label(value) for value in distinct.sort().to_list()]
        categories = [label for label in dict.fromkeys(labels) if label is not None]
        has_missing = None in labels
        if len(categories) + has_missing < 2:
            return Exclusion.CONSTANT if categories else Exclusion.EMPTY
        if not is_ordered and all(map(_is_number, categories)):
            categories.sort(key=lambda label: (to_number(label), label))
        rate = estimate_unseen_rate(len(categories), len(column.series), lambda: column.series)
        return cls(column.name, tuple(categories), has_missing, is_ordered, DEFAULT_FORMAT, rate)

    def make_ordinal(self, series: pl.Series) -> Self:
        """Include the declared categories that no training row has, so that each has a rank."""
        if not self.is_ordered:
            return super().make_ordinal(series)
        return replace(self, categories=tuple(filter(None, cast(pl.Enum, series.dtype).categories)))

    @property
    def features(self) -> list[Feature]:
        feature = Feature(
            self.column,
            self.column,
            len(self.categories) + self.has_missing,
            allows_missing=False,  # A known missing value has a code, so NaN is always drift.
            labels=(*self.categories, MISSING_LABEL),
            missing_code=self._missing_code,
        )
        return [feature]

    def transform(self, series: pl.Series) -> list[np.ndarray]:
        if is_text(series) or series.dtype.is_integer():
            series = series.cast(pl.String)
            exact_codes = series.cast(pl.Enum(self.categories), strict=False).to_physical()
        else:
            exact_codes = series.clear(len(series)).cast(pl.Float64)
        codes = convert_remaining(exact_codes, series, self._find_code)[0]
        if self.has_missing and series.has_nulls():
            codes = np.where(series.is_null().to_numpy(), len(self.categories), codes)
        return [codes]

    def transform_cell(self, value: Any) -> Sequence[float]:
        code = self._find_code(value)
        return (math.nan if code is None else code,)

    @property
    def has_tokens(self) -> bool:
        """Whether the categories are many, and are names rather than codes."""
        if len(self.categories) < _MIN_TOKENIZED_CATEGORIES:
            return False
        sample = self.categories[:: -(-len(self.categories) // _SAMPLED_CATEGORIES)]
        # Names that differ only in their digits, such as "customer 17", are codes too.
        letters = ["".join(filter(str.isalpha, label[:100])) for label in sample]
        sizes = [len(text.encode()) for text in letters]
        return bool(np.median(sizes) >= _MIN_LETTER_BYTES and len(set(letters)) > len(sample) / 8)

    def detect_drift(self, features: np.ndarray, get_cells: CellGetter) -> Iterator[DriftResult]:
        # These codes are NaN, or include `SIMILAR_CATEGORY_OFFSET`.
        counts = Counter(get_cells(np.flatnonzero(features[:, 0] != np.floor(features[:, 0]))))
        unseen = {value for value in counts if self._find_code(value) is None}
        yield summarize_drift(
            DriftType.UNSEEN_CATEGORY, counts, lambda value: value in unseen, self.unseen_rate
        )
        if not self.has_missing:
            yield summarize_drift(DriftType.MISSING, counts, lambda value: value not in unseen)

    def describe(self) -> str:
        count = len(self.categories)
        labels = [shorten_text(label, 30) for label in self.categories[:_DESCRIBED_CATEGORIES]]
        labels += ["..."] * (count > _DESCRIBED_CATEGORIES)
        noun = "ordered " * self.is_ordered + ("category" if count == 1 else "categories")
        return f"{count:,} {noun}: {', '.join(labels)}"

    @property
    def is_valid(self) -> bool:
        return len(set(self.categories)) == len(self.categories)

    @property
    def _missing_code(self) -> float:
        return len(self.categories) if self.has_missing else math.nan

    @cached_property
    def _codes(self) -> dict[str | None, float]:
        codes: dict[str | None, float] = {None: self._missing_code}
        codes.update((label, code) for code, label in enumerate(self.categories))
        return codes

    @cached_property
    def _fallback_codes(self) -> dict[Callable[[str], object], dict[object, int]]:
        """For key functions of decreasing strictness, the code of each unambiguous key."""
        codes: dict[Callable[[str], object], dict[object, int]] = {}
        for compute_key in (normalize_text, compute_match_key):
            keys: list[object] = [compute_key(label) for label in self.categories]
            counts = Counter(keys)
            codes[compute_key] = {key: code for code, key in enumerate(keys) if counts[key] == 1}
        return codes

    def _find_code(self, value: Any) -> float | None:
        """Return the code of `value`, or None if it is unseen."""
        label = to_label(value)
        if label is None or label in self._codes:
            return self._codes[label]
        if self.format and normalize_text(label) in (*MISSING_TEXT, *self.format.na):
            return self._codes.get(normalize_text(label), self._missing_code)
        for compute_key, codes in self._fallback_codes.items():
            if (code := codes.get(compute_key(label))) is not None:
                return code
        return None


def estimate_unseen_rate(
    category_count: int, row_count: int, get_labels: Callable[[], pl.Series]
) -> float:
    """Return the leave-one-out (Good-Turing) estimate: the fraction of labels that are unique."""
    if category_count < _MIN_UNSEEN_RATE * row_count:  # Closed, even if all of them are unique.
        return 0.0
    # A closed column can have a rare value too, so the first unique value is no evidence.
    rate = (int(get_labels().drop_nulls().is_unique().sum()) - 1) / row_count
    return rate if rate >= _MIN_UNSEEN_RATE else 0.0


def _is_number(text: str) -> bool:
    number = to_number(text)
    return number is not None and not math.isnan(number)
