"""Tokenize text in any script into hashed words, bigrams and character n-grams, and weight them.

Model files store the hashes, so the tokenization may never change.
"""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cache, cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from cookoff.compilation import compiled
from cookoff.features.text.sparse import CsrMatrix, Mapper

#: A longer cell is truncated.
MAX_CHARACTERS = 20_000
#: The token types. The last is the whole text, so that equal cells share more than their words.
WORD, BIGRAM, CHAR_NGRAM, WHOLE_TEXT = range(4)
N_HASHES = 8 << 16

# Each type has its own range of hashes, so that the many rare bigrams cannot collide with words.
_HASH_BITS = 18, 16, 16, 17
_HASH_OFFSETS = 0, 4 << 16, 5 << 16, 6 << 16
# By type. A word has many character n-grams, so each has a lower weight.
_TYPE_WEIGHTS = np.array([1.0, 0.7, 0.3, 2.0])
# Character classes: separates words, ends a phrase, is part of a word, or is a word by itself.
_SPACE, _STOP, _LETTER, _STANDALONE = range(4)
# Thai to Burmese, Khmer, Japanese and Chinese are written without spaces.
_UNSPACED = (0x0E00, 0x10A0), (0x1780, 0x1800), (0x3040, 0x3100), (0x3400, 0xA000), (0xF900, 0xFB00)
_BATCH_CHARACTERS = 1 << 17
_FNV_OFFSET, _FNV_PRIME = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3)
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


def count_tokens(texts: Sequence[str], *, char_ngrams: bool, mapper: Mapper = map) -> CsrMatrix:
    """Return the count of each hash in each text."""
    batch_ids = np.cumsum([len(text) + 1 for text in texts]) // _BATCH_CHARACTERS
    bounds = [0, *(np.flatnonzero(np.diff(batch_ids)) + 1).tolist(), len(texts)]

    def count_batch(ends: tuple[int, int]) -> CsrMatrix:
        indptr, hashes, counts = _count_hashes(*_tokenize(texts[slice(*ends)], char_ngrams)[1:3])
        return CsrMatrix(indptr, hashes, counts, N_HASHES)

    parts = list(mapper(count_batch, pairwise(bounds)))
    return CsrMatrix.stack(parts) if len(parts) > 1 else parts[0]


def get_token_types(hashes: np.ndarray) -> np.ndarray:
    return np.searchsorted(_HASH_OFFSETS, hashes, side="right") - 1


def extract_words(text: str) -> dict[int, str]:
    """Return the words and bigrams of `text`, by hash."""
    folded, _, hashes, spans = _tokenize([text], False)
    return {key: folded[a:b] for key, (a, b) in zip(hashes.tolist(), spans.tolist(), strict=True)}


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """The tokens of a training column, and their weights."""

    #: Ascending, and below `n_hashes`. For a sparse matrix, these are column indices.
    hashes: np.ndarray
    weights: np.ndarray
    n_hashes: int
    #: The weight of an unseen word, or 0 for a sparse matrix.
    unseen_weight: float

    @classmethod
    def fit_text(cls, counts: CsrMatrix) -> Vocabulary:
        """Weight each token by its inverse document frequency."""
        text_counts = counts.summarize_columns()[0]
        hashes = np.flatnonzero(text_counts)
        max_idf = float(np.log((1 + counts.n_rows) / 2) + 1)
        idf = max_idf - np.log((1 + text_counts[hashes]) / 2)
        weights = idf * _TYPE_WEIGHTS[get_token_types(hashes)]
        return cls(hashes.astype(np.uint32), weights.astype("f4"), counts.n_columns, max_idf)

    @classmethod
    def fit_numbers(cls, matrix: CsrMatrix) -> Vocabulary:
        """Scale the entries of all columns to the same magnitude, and rows to a norm near 1."""
        counts, squares = matrix.summarize_columns()
        hashes = np.flatnonzero(squares > 1e-60)
        counts = counts[hashes]
        weights = np.sqrt(counts / squares[hashes] * matrix.n_rows / max(counts.sum(), 1))
        return cls(hashes.astype(np.uint32), weights.astype("f4"), matrix.n_columns, 0.0)

    def transform(self, counts: CsrMatrix) -> CsrMatrix:
        """Return a column per known token. A text is scaled to norm 1, with its unseen tokens."""
        lookups = self._columns, self.weights, self._unseen_weights
        indptr, indices, data = _apply_weights(*counts[:3], *lookups)
        return CsrMatrix(indptr, indices, data, len(self.hashes))

    @cached_property
    def _columns(self) -> np.ndarray:
        """The output column of each hash, or -1 minus its token type if it is unseen."""
        columns = np.full(self.n_hashes, -1, np.int32)
        if self.unseen_weight:
            eighths = columns.reshape(8, -1)  # Each type has a whole number of these.
            eighths -= get_token_types(np.arange(8) * eighths.shape[1])[:, None]
        columns[self.hashes] = np.arange(len(self.hashes))
        return columns

    @cached_property
    def _unseen_weights(self) -> np.ndarray:
        return (self.unseen_weight * _TYPE_WEIGHTS).astype(np.float32)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


def _tokenize(
    texts: Sequence[str], char_ngrams: bool
) -> tuple[str, np.ndarray, np.ndarray, np.ndarray]:
    """Return the normalized and concatenated texts, and the results of `_scan` for them."""
    folded = [unicodedata.normalize("NFKC", text[:MAX_CHARACTERS]).casefold() for text in texts]
    joined = " ".join(folded) + " "
    characters = np.frombuffer(joined.encode("utf-32-le", "replace"), np.uint32)
    ends = np.cumsum([len(text) + 1 for text in folded], dtype=np.int64)
    classes = _build_character_classes(128 if joined.isascii() else 1 << 16)
    indptr, hashes, spans = _scan(characters, ends, classes, char_ngrams)
    return joined, indptr, hashes, spans


@cache
def _build_character_classes(n_characters: int) -> np.ndarray:
    by_category = {"L": _LETTER, "M": _LETTER, "N": _LETTER, "P": _STOP, "S": _STANDALONE}
    categories = (unicodedata.category(chr(code))[0] for code in range(n_characters))
    classes = np.array([by_category.get(name, _SPACE) for name in categories], np.uint8)
    for start, end in _UNSPACED:
        classes[start:end][classes[start:end] == _LETTER] = _STANDALONE
    for value, characters in ((_SPACE, "-_'’"), (_STOP, "|\n"), (_STANDALONE, "!?%")):
        classes[[code for code in map(ord, characters) if code < n_characters]] = value
    return classes


@compiled(inline="always")
def _hash(state: np.uint64, token_type: int) -> np.uint32:
    shift = np.uint64(64 - _HASH_BITS[token_type])
    return np.uint32(_HASH_OFFSETS[token_type] + np.int64(state * _GOLDEN_RATIO >> shift))


@compiled(inline="always")
def _combine_states(first: np.uint64, second: np.uint64) -> np.uint64:
    return (first * _GOLDEN_RATIO >> np.uint64(7)) ^ second


@compiled()
def _scan(
    characters: np.ndarray, ends: np.ndarray, classes: np.ndarray, char_ngrams: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each text's first token, and each token's hash and span. Texts end in a space."""
    capacity = 4 * len(characters)
    indptr = np.zeros(len(ends) + 1, np.int64)
    hashes, spans = np.empty(capacity, np.uint32), np.empty((capacity, 2), np.int32)
    n = end = 0
    for text in range(len(ends)):
        whole = _FNV_OFFSET
        previous, previous_start = _FNV_OFFSET, -1  # The previous word of this phrase.
        while end < ends[text]:
            start, word = end, _FNV_OFFSET
            kind = classes[characters[end]] if characters[end] < len(classes) else _STANDALONE
            end += 1
            if kind == _STOP:
                previous_start = -1
            if kind < _LETTER:
                continue
            while (
                kind == _LETTER
                and characters[end] < len(classes)
                and classes[characters[end]] == kind
            ):
                end += 1
            for i in range(start, end):
                word = (word ^ np.uint64(characters[i])) * _FNV_PRIME
            hashes[n], spans[n, 0], spans[n, 1] = _hash(word, WORD), start, end
            n += 1
            if previous_start >= 0:
                bigram = _combine_states(previous, word)
                hashes[n], spans[n, 0], spans[n, 1] = _hash(bigram, BIGRAM), previous_start, end
                n += 1
            whole, previous, previous_start = _combine_states(whole, word), word, start
            if not char_ngrams or kind == _STANDALONE:
                continue
            # The 3-grams and 4-grams of the word, padded with a space at each end.
            for first in range(start - 1, end - 1):
                ngram = _FNV_OFFSET
                for i in range(first, min(first + 4, end + 1)):
                    character = characters[i] if start <= i < end else 32
                    ngram = (ngram ^ np.uint64(character)) * _FNV_PRIME
                    if i - first >= 2:
                        hashes[n], spans[n, 0], spans[n, 1] = _hash(ngram, CHAR_NGRAM), 0, 0
                        n += 1
        hashes[n], spans[n, 0], spans[n, 1] = _hash(whole, WHOLE_TEXT), 0, 0
        n += 1
        indptr[text + 1] = n
    return indptr, hashes[:n], spans[:n]


@compiled()
def _count_hashes(
    indptr: np.ndarray, hashes: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each text's distinct hashes and their counts, by a table with linear probing."""
    size = 16
    for text in range(len(indptr) - 1):
        while size < 4 * (indptr[text + 1] - indptr[text]):
            size *= 2
    entries = np.full(size, -1, np.int32)
    out_indptr = np.zeros(len(indptr), np.int64)
    keys, counts = np.empty(len(hashes), np.uint32), np.empty(len(hashes), np.float32)
    n = 0
    for text in range(len(indptr) - 1):
        first = n
        for key in hashes[indptr[text] : indptr[text + 1]]:
            slot = key & (size - 1)
            while entries[slot] >= first and keys[entries[slot]] != key:
                slot = (slot + 1) & (size - 1)
            if entries[slot] < first:
                entries[slot], keys[n], counts[n] = n, key, 0
                n += 1
            counts[entries[slot]] += 1
        out_indptr[text + 1] = n
    return out_indptr, keys[:n], counts[:n]


@compiled()
def _apply_weights(
    indptr: np.ndarray,
    hashes: np.ndarray,
    counts: np.ndarray,
    columns: np.ndarray,
    weights: np.ndarray,
    unseen_weights: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    is_text, out_indptr = unseen_weights[0] > 0, np.zeros(len(indptr), np.int64)
    indices, data = np.empty(len(hashes), np.uint32), np.empty(len(hashes), np.float32)
    n = 0
    for row in range(len(indptr) - 1):
        squares = 0.0
        for entry in range(indptr[row], indptr[row + 1]):
            column, value = columns[hashes[entry]], counts[entry]
            if is_text and value > 1:  # Sublinear term frequency.
                value = np.float32(1) + np.log(value)
            value *= weights[column] if column >= 0 else unseen_weights[-1 - column]
            squares += value * value
            if column >= 0:
                indices[n], data[n] = column, value
                n += 1
        if is_text:
            for entry in range(out_indptr[row], n):
                data[entry] /= np.float32(np.sqrt(squares))
        out_indptr[row + 1] = n
    return out_indptr, indices[:n], data[:n]
