"""The fitted text models, which append features to the schema's matrix."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from cookoff.columns.kinds.base import ColumnEncoder, Feature
from cookoff.columns.schema import Schema
from cookoff.columns.table import Table
from cookoff.features.text.similar_categories import CategoryMatcher
from cookoff.features.text.sparse import LANES, MAX_SPARSE_COLUMNS, CsrMatrix, make_lanes
from cookoff.features.text.tokens import N_HASHES, Vocabulary, count_tokens
from cookoff.serialization.component import State, StateReader

#: The features from ridge regressions: jointly with all other columns, and of one column alone.
EFFECTS = "effect", "effect alone"
# Texts are tokenized in batches, which bounds the memory.
_BATCH_TEXTS = 4096
# A row of a sparse matrix may lie far outside the training range.
_MAX_MAGNITUDE = 1e30


class TopWord(NamedTuple):
    """A word that is associated with the target. The field names are keys of the report."""

    word: str
    n_rows: int
    #: The mean target of the training rows that have the word, minus that of all rows.
    difference: float


@dataclass(frozen=True, eq=False)
class TextModel:
    """The learned features of one column, which are linear in the weighted tokens of a cell."""

    type_name: ClassVar[str] = "text_model"

    encoder: ColumnEncoder
    has_char_ngrams: bool
    vocabulary: Vocabulary
    #: Shape (n_tokens, n_effects), for the first of `EFFECTS`. `offsets` centers each effect.
    coefficients: np.ndarray
    offsets: np.ndarray
    #: Indices in the vocabulary, and their loadings on the principal components.
    frequent_tokens: np.ndarray
    loadings: np.ndarray
    #: The columns of a sparse matrix that are copied as features.
    dense_columns: np.ndarray
    top_words: tuple[TopWord, ...]
    matcher: CategoryMatcher | None

    @property
    def column(self) -> str:
        return self.encoder.column

    @property
    def features(self) -> list[Feature]:
        components = [f"topic {index + 1}" for index in range(self.loadings.shape[1])]
        names = *EFFECTS[: len(self.offsets)], *components, *(f"x{j}" for j in self.dense_columns)
        return [Feature(f"{self.column} ({name})", self.column, is_learned=True) for name in names]

    def transform(self, table: Table, index: int, encoded: np.ndarray) -> np.ndarray:
        if table.sparse is not None:
            values = np.nan_to_num(self._project(CsrMatrix.from_scipy(table.sparse)))
            dense = extract_dense_columns(table.sparse, self.dense_columns)
            return np.hstack([values.clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE), dense])
        texts, text_indices = read_distinct_texts(table, index, self.encoder)
        if self.matcher is not None:
            self.matcher.replace_unseen(
                texts, text_indices, encoded, lambda batch: self._transform_texts(batch)[:, 0]
            )
        batches = (texts[i : i + _BATCH_TEXTS] for i in range(0, len(texts), _BATCH_TEXTS))
        return np.concatenate(list(map(self._transform_texts, batches)))[text_indices]

    def _transform_texts(self, texts: list[str]) -> np.ndarray:
        return self._project(count_tokens(texts, char_ngrams=self.has_char_ngrams))

    def _project(self, counts: CsrMatrix) -> np.ndarray:
        n_effects = len(self.offsets)
        values = self.vocabulary.transform(counts).multiply(self._projection)
        values[:, :n_effects] -= self.offsets
        return values[:, : n_effects + self.loadings.shape[1]]

    @cached_property
    def _projection(self) -> np.ndarray:
        vectors, n_effects = make_lanes(len(self.coefficients)), len(self.offsets)
        vectors[:, :n_effects] = self.coefficients
        vectors[self.frequent_tokens, n_effects : n_effects + self.loadings.shape[1]] = (
            self.loadings
        )
        return vectors

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_projection"}

    def get_state(self) -> State:
        return {
            "column": self.column,
            "pieces": self.has_char_ngrams,
            "unseen_weight": self.vocabulary.unseen_weight,
            "telling_words": self.top_words,
            "borrows": self.matcher and self.matcher.substitutes_new,
            "hashes": self.vocabulary.hashes,
            "weights": self.vocabulary.weights,
            "coefficients": self.coefficients,
            "offsets": self.offsets,
            "common": self.frequent_tokens,
            "loadings": self.loadings,
            "dense": self.dense_columns,
        }

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        schema: Schema = state.context["schema"]
        encoder = schema.encoders[state.read_field("column", str)]
        sparse_width = encoder.width if encoder.width > 1 else 0
        n_hashes = min(sparse_width, MAX_SPARSE_COLUMNS) or N_HASHES
        unseen_weight = state.read_field("unseen_weight", float)
        is_valid_weight = unseen_weight == 0 if sparse_width else 1 <= unseen_weight < 100
        state.require(is_valid_weight, "its unseen_weight is out of range")
        hashes = state.read_array("hashes", np.uint32, None, within=(0, n_hashes - 1))
        weights = state.read_array("weights", np.float32, len(hashes), within=(1e-45, 1e38))
        offsets = state.read_array("offsets", np.float32, None)
        frequent_tokens = state.read_array("common", np.int64, None, within=(0, len(hashes) - 1))
        loadings = state.read_array("loadings", np.float16, len(frequent_tokens), None)
        max_effects = min(len(EFFECTS), LANES - loadings.shape[1])
        state.require(1 <= len(offsets) <= max_effects, "it has too many features")
        matcher = None
        if (substitutes_new := state.read_field("borrows", bool | None)) is not None:
            state.require(encoder.categories, f"column {encoder.column!r} has no categories")
            matcher = CategoryMatcher(schema, encoder.column, substitutes_new=substitutes_new)
        return cls(
            encoder,
            state.read_field("pieces", bool),
            Vocabulary(hashes, weights, n_hashes, unseen_weight),
            state.read_array("coefficients", np.float32, len(hashes), len(offsets)),
            offsets,
            frequent_tokens,
            loadings,
            np.sort(state.read_array("dense", np.int64, None, within=(0, sparse_width - 1))),
            state.read_field("telling_words", tuple[TopWord, ...]),
            matcher,
        )


@dataclass(frozen=True, eq=False)
class TextFeatures:
    """The joint effects of all models come first, so that `RANGE_SUM` can add them."""

    type_name: ClassVar[str] = "text_features"

    models: tuple[TextModel, ...]

    @property
    def features(self) -> list[Feature]:
        by_model = [model.features for model in self.models]
        return [each[0] for each in by_model] + [f for each in by_model for f in each[1:]]

    def transform(
        self, table: Table, indices: Mapping[str, int], encoded: np.ndarray
    ) -> np.ndarray:
        return self.concatenate(
            [m.transform(table, indices[m.column], encoded) for m in self.models]
        )

    @staticmethod
    def concatenate(by_model: list[np.ndarray]) -> np.ndarray:
        """Combine the matrices of all models in the order of `features`."""
        return np.hstack([each[:, :1] for each in by_model] + [each[:, 1:] for each in by_model])

    def get_state(self) -> State:
        return {"models": self.models}

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        models = state.read_children("models", TextModel)
        column_count = len({model.column for model in models})
        state.require(0 < column_count == len(models), "it has no models, or two for one column")
        return cls(models)


def get_text_models(schema: Schema) -> tuple[TextModel, ...]:
    return schema.learned.models if isinstance(schema.learned, TextFeatures) else ()


def get_top_words(schema: Schema) -> dict[str, tuple[TopWord, ...]]:
    """Return the top words of the columns that have any."""
    return {model.column: model.top_words for model in get_text_models(schema) if model.top_words}


def read_distinct_texts(
    table: Table, index: int, encoder: ColumnEncoder
) -> tuple[list[str], np.ndarray]:
    """Return the texts of a column, with "" for missing, and each row's index among them.

    A table that is read by row is not deduplicated.
    """
    if table.is_read_by_row:
        return [encoder.read_text(row[index]) for row in table.rows], np.arange(table.n_rows)
    series = encoder.read_texts(table.get_series(index)).fill_null("")
    _, first_rows, text_indices = np.unique(series.hash().to_numpy(), True, True)
    # Order by first occurrence, since the hashes differ between versions of Polars.
    order = np.argsort(first_rows)
    return series.gather(first_rows[order]).to_list(), np.argsort(order)[text_indices]


def extract_dense_columns(matrix: Any, columns: np.ndarray) -> np.ndarray:
    """Return the ascending `columns` of a SciPy CSR matrix, with NaN for infinity."""
    dense, is_selected = np.zeros((matrix.shape[0], len(columns))), np.isin(matrix.indices, columns)
    rows = np.searchsorted(matrix.indptr, np.flatnonzero(is_selected), side="right") - 1
    dense[rows, np.searchsorted(columns, matrix.indices[is_selected])] = matrix.data[is_selected]
    return np.where(np.isinf(dense), np.nan, dense)
