"""Substitute a known category for an unseen one with a similar label.

A category with one row is unseen to the regression that predicts it, so such singletons teach the
models how to treat a new category. They teach nothing about typos in frequent ones.
"""

import re
from collections.abc import Callable, Sequence
from difflib import SequenceMatcher
from functools import cached_property
from typing import Self

import numpy as np

from cookoff.columns.kinds.category import SIMILAR_CATEGORY_OFFSET
from cookoff.columns.schema import Schema
from cookoff.features.text.sparse import LANES, CsrMatrix, make_lanes
from cookoff.features.text.tokens import count_tokens

# The search is too slow with more categories, or with a larger fraction of unseen rows.
_MAX_CATEGORIES, _MAX_UNSEEN_FRACTION = 20_000, 0.1
# With this many singletons, the models handle a new category without a substitute.
_SUFFICIENT_SINGLETONS = 20
_CANDIDATE_COUNT = 4
# The cosine similarity of tokens: about one word in three.
_MIN_SIMILARITY = 0.3
# The distance from a typo to its category: absolute, and relative to the next nearest category.
_MAX_TYPO_DISTANCE, _MAX_DISTANCE_RATIO = 0.2, 0.6
_COMPARED_CHARACTERS = 200
_WORD = re.compile(r"\w+")


class CategoryMatcher:
    """Corrects typos in one column. With `substitutes_new`, it also replaces new categories."""

    def __init__(self, schema: Schema, column: str, *, substitutes_new: bool) -> None:
        self.substitutes_new, self._categories = substitutes_new, schema.encoders[column].categories
        self._feature = [feature.column for feature in schema.features].index(column)

    @classmethod
    def fit(cls, schema: Schema, column: str, row_counts: np.ndarray) -> Self | None:
        """Return a matcher if `column` is a category whose labels, with `row_counts`, need one."""
        singleton_count = int(np.count_nonzero(row_counts == 1))
        is_open = singleton_count > _MAX_UNSEEN_FRACTION * row_counts.sum()
        if not schema.encoders[column].categories or is_open or len(row_counts) > _MAX_CATEGORIES:
            return None
        return cls(schema, column, substitutes_new=singleton_count < _SUFFICIENT_SINGLETONS)

    def replace_unseen(
        self,
        texts: list[str],
        text_indices: np.ndarray,
        encoded: np.ndarray,
        predict_effects: Callable[[list[str]], np.ndarray],
    ) -> None:
        """Update `texts` and the codes in `encoded`, whose row `i` has `texts[text_indices[i]]`.

        A typo gets the code and the text of its category. A new category keeps its text, and gets
        the code of the similar category whose effect is closest to its own.
        """
        codes = encoded[:, self._feature]
        if not (is_unseen := np.isnan(codes)).any():
            return
        substitutes, unseen = np.full(len(texts), np.nan), np.unique(text_indices[is_unseen])
        candidates = self._index.find_similar([texts[index] for index in unseen])
        for index, similarities in zip(unseen, candidates, strict=True):
            similar = [code for code, value in similarities.items() if value >= _MIN_SIMILARITY]
            if (code := self._index.correct_typo(texts[index], similarities)) is not None:
                texts[index], substitutes[index] = self._categories[code], code
            elif self.substitutes_new and similar:
                effects = predict_effects([texts[index], *(self._categories[c] for c in similar)])
                substitutes[index] = similar[np.argmin(np.abs(effects[1:] - effects[0]))]
        codes[is_unseen] = substitutes[text_indices[is_unseen]] + SIMILAR_CATEGORY_OFFSET

    @cached_property
    def _index(self) -> LabelIndex:
        return LabelIndex(self._categories)


class LabelIndex:
    """A nearest-neighbor index of labels, by the cosine similarity of their tokens."""

    def __init__(self, labels: Sequence[str]) -> None:
        self._labels = [_normalize_label(label) for label in labels]
        self._words = {word for label in self._labels for word in _WORD.findall(label)}
        tokens = _to_unit_vectors(self._labels)
        self._hashes, columns = np.unique(tokens.indices, return_inverse=True)
        self._tokens = tokens._replace(indices=columns.astype("u4"), n_columns=len(self._hashes))

    def find_similar(self, texts: Sequence[str]) -> list[dict[int, float]]:
        """Return, for each text, the similarities of the closest few labels by their indices."""
        results = []
        for start in range(0, len(texts), LANES):
            batch = [_normalize_label(text) for text in texts[start : start + LANES]]
            tokens, vectors = _to_unit_vectors(batch), make_lanes(len(self._hashes))
            columns = np.searchsorted(self._hashes, tokens.indices).clip(max=len(self._hashes) - 1)
            lanes = np.repeat(np.arange(len(batch)), np.diff(tokens.indptr))
            is_known = self._hashes[columns] == tokens.indices
            vectors[columns[is_known], lanes[is_known]] = tokens.data[is_known]
            for similarities in self._tokens.multiply(vectors).T[: len(batch)]:
                closest = np.argsort(-similarities, kind="stable")[:_CANDIDATE_COUNT].tolist()
                results.append({index: float(similarities[index]) for index in closest})
        return results

    def correct_typo(self, text: str, similarities: dict[int, float]) -> int | None:
        """Return the index of the label that `text` misspells or reorders, if any."""
        text = _normalize_label(text)
        distances = [
            (1 - max(similarity, SequenceMatcher(None, text, self._labels[index]).ratio()), index)
            for index, similarity in similarities.items()
        ]
        (distance, index), (next_distance, _) = sorted([*distances, (1.0, 0)])[:2]
        # A number, a word of another label, or an omitted word is intended: "Clerk I" is not a typo
        # of "Clerk II".
        words, expected = set(_WORD.findall(text)), set(_WORD.findall(self._labels[index]))
        if words < expected or any(w in self._words or w.isdigit() for w in words - expected):
            return None
        is_close = distance < min(_MAX_TYPO_DISTANCE, _MAX_DISTANCE_RATIO * next_distance)
        return index if is_close else None


def _normalize_label(text: str) -> str:
    return text[:_COMPARED_CHARACTERS].casefold()


def _to_unit_vectors(texts: Sequence[str]) -> CsrMatrix:
    tokens = count_tokens(texts, char_ngrams=True)
    sizes = np.diff(tokens.indptr)
    return tokens._replace(data=np.repeat(sizes**-0.5, sizes).astype(np.float32))
