"""Free text. The features that are learned from its tokens are in `cookoff.features.text`."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import polars as pl
from msgspec import field
from msgspec.structs import replace

from cookoff.columns.cells import MISSING_TEXT
from cookoff.columns.kinds.base import (
    MIN_UNIQUE_FRACTION,
    ColumnEncoder,
    Exclusion,
    Feature,
    TrainingColumn,
)
from cookoff.columns.kinds.category import NonEmptyString
from cookoff.columns.parsing.codes import (
    SERIAL_PATTERNS,
    are_codes,
    are_tokens,
    find_serial_position,
)
from cookoff.columns.parsing.parser import CATEGORY_THRESHOLD
from cookoff.columns.series import sample_strings
from cookoff.columns.table import Table

# An explicit class, because Python and Polars disagree on what \w matches.
_WORD = re.compile("[0-9a-z\u00c0-\u1fff\u3040-\ud7ff]+")
_MAX_WORDS = 32
# Frequent words occur within this many characters from the start of a text.
_SCANNED_CHARACTERS = 500


class TextEncoder(ColumnEncoder, frozen=True):
    """The length of the text, which is NaN if it is missing, and an indicator per word."""

    type_name = "text"

    words: tuple[NonEmptyString, ...]
    has_missing: bool = field(name="gaps")
    #: The key in `SERIAL_PATTERNS` of a number that identifies its row. It is replaced by 0, since
    #: in a sorted table its digits, and even their count, would leak the target.
    serial_position: str | None = field(name="serial")

    @classmethod
    def infer_encoder(cls, column: TrainingColumn) -> ColumnEncoder | Exclusion | None:
        if column.values.dtype in (pl.Categorical, pl.Enum):
            return None
        if (distinct_count := column.distinct.count()) < CATEGORY_THRESHOLD:
            return None
        strings = column.values.cast(pl.String)
        present = strings.filter(~strings.is_in(MISSING_TEXT))
        if distinct_count < len(present) / 2:
            return None
        sample = sample_strings(present)
        if are_codes(sample) or (column.has_identifier_name and are_tokens(sample)):
            is_unique = distinct_count >= MIN_UNIQUE_FRACTION * len(present)
            return Exclusion.IDENTIFIER if is_unique else None
        return replace(cls.fit(column), serial_position=find_serial_position(sorted(set(sample))))

    @classmethod
    def fit(cls, column: TrainingColumn) -> Self:
        texts = cls(column.name, (), False, None).read_texts(column.values)
        words = _select_words(sample_strings(texts.drop_nulls()))
        return cls(column.name, words, texts.has_nulls(), None)

    def select_features(self, *, has_time: bool, learns_tokens: bool) -> Self:
        return replace(self, words=()) if learns_tokens else self

    @property
    def features(self) -> list[Feature]:
        length, *indicators = (
            Feature(f"{self.column} ({name})", self.column, allows_missing=self.has_missing)
            for name in ("length", *(f"has {word}" for word in self.words))
        )
        return [length._replace(is_missing_indicator=True), *indicators]

    def transform(self, series: pl.Series) -> list[np.ndarray]:
        texts = self.read_texts(series)
        lengths = texts.str.len_chars().to_numpy()
        if not self.words:
            return [lengths]
        occurrences = (
            pl.LazyFrame({"word": texts})
            .with_row_index()
            .with_columns(pl.col("word").str.to_lowercase().str.extract_all(_WORD.pattern))
            .explode("word")
            .with_columns(pl.col("word").cast(pl.Enum(self.words), strict=False).to_physical())
            .drop_nulls()
            .collect()
        )
        indicators = np.zeros((len(self.words), len(texts)), dtype=np.bool_)
        indicators[occurrences["word"].to_numpy(), occurrences["index"].to_numpy()] = True
        return [lengths, *indicators]

    def transform_cell(self, value: Any) -> Sequence[float]:
        text = self.read_text(value)
        present = set(_WORD.findall(text.lower()) if self.words else ())
        return [len(text) or math.nan, *(word in present for word in self.words)]

    def compute_identity_codes(self, table: Table, index: int) -> np.ndarray:
        return self.read_texts(table.get_series(index)).rank("dense").fill_null(0).to_numpy()

    @property
    def has_tokens(self) -> bool:
        return True

    def read_texts(self, series: pl.Series) -> pl.Series:
        texts = super().read_texts(series)
        if self.serial_position is None:
            return texts
        return texts.str.replace(SERIAL_PATTERNS[self.serial_position].pattern, "${1}0")

    def read_text(self, value: Any) -> str:
        text = super().read_text(value)
        if self.serial_position is None:
            return text
        return SERIAL_PATTERNS[self.serial_position].sub(r"\g<1>0", text, 1)

    def describe(self) -> str:
        return super().describe() if self.words else "used by its words and its length"

    @property
    def is_valid(self) -> bool:
        are_words_unique = len(set(self.words)) == len(self.words)
        return are_words_unique and self.serial_position in (None, *SERIAL_PATTERNS)


def _select_words(texts: list[str]) -> tuple[str, ...]:
    """Return the words whose presence splits `texts` most evenly."""
    counts = Counter(
        word for text in texts for word in set(_WORD.findall(text[:_SCANNED_CHARACTERS].lower()))
    )
    minority_counts = {word: min(count, len(texts) - count) for word, count in counts.items()}
    min_count = max(3, len(texts) // 200)
    words = [w for w, count in minority_counts.items() if count >= min_count and not w.isdigit()]
    return tuple(sorted(words, key=lambda word: (-minority_counts[word], word))[:_MAX_WORDS])
