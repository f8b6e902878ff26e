"""Fit a table's text features within a time budget: for new rows, and cross-fitted for each fold.

Costs are estimated, in seconds of one core, and never measured, so that the same rows always give
the same features.
"""

import copy
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from cookoff.columns.cells import quote_values
from cookoff.columns.rows import sample_rows
from cookoff.columns.schema import Schema
from cookoff.columns.table import Table
from cookoff.features.ridge import locate_in_knots
from cookoff.features.text.features import (
    EFFECTS,
    TextFeatures,
    TextModel,
    extract_dense_columns,
    read_distinct_texts,
)
from cookoff.features.text.ridge import TUNING_FOLDS, Effects, RidgeProblem, plan_regressions
from cookoff.features.text.selection import (
    fit_principal_components,
    select_dense_columns,
    select_top_words,
)
from cookoff.features.text.similar_categories import CategoryMatcher
from cookoff.features.text.sparse import LANES, CsrMatrix, Mapper, Term, make_lanes
from cookoff.features.text.tokens import MAX_CHARACTERS, Vocabulary, count_tokens
from cookoff.splits.splitter import Fold, Splitter

#: The memory of the tokens, per second of `estimate_seconds_per_row`.
BYTES_PER_SECOND = 200e6
# One solver step of one batch: per entry of the design matrix, per coefficient, and per row.
_ENTRY_SECONDS, _COEFFICIENT_SECONDS, _ROW_SECONDS = 5e-9, 30e-9, 30e-9
# Tokenizing and weighting: per character for words and for n-grams, and per sparse entry.
_CHARACTER_SECONDS, _NGRAM_SECONDS, _SPARSE_SECONDS = 25e-9, 90e-9, 80e-9
_CELL_SECONDS = 0.6e-6
_CHARACTERS_PER_ENTRY = 4
# Conjugate gradients are useful after the first number of steps, and converged after the second.
_MIN_STEPS, _MAX_STEPS = 12, 60
# The fractions of the budget for character n-grams, and for the regressions.
_NGRAM_FRACTION, _SOLVER_FRACTION = 0.25, 0.6
# Longer texts have enough words, and their n-grams would cost several times as much.
_MAX_NGRAM_TEXT_LENGTH = 150
# Over all columns. More would slow every family down, and dilute the kernels' distances.
_MAX_COMPONENTS = 40
_MAX_COVARIATES = 24
_COVARIATE_KNOTS = 7
_MIN_TRAINING_ROWS = 1000
# Penalties are tuned on a strided sample that keeps this many rows.
_MAX_TUNING_STRIDE, _MIN_TUNING_ROWS = 8, 5000
_COST_SAMPLE_ROWS, _SCREENING_SAMPLE_ROWS, _KNOT_SAMPLE_ROWS = 1000, 2000, 4096


@dataclass(frozen=True)
class TextTrainingData:
    """The rows of a search. `X` is the schema's matrix, which has no text features yet."""

    schema: Schema
    table: Table
    X: np.ndarray
    y: np.ndarray
    y_standardized: np.ndarray
    #: The standardized logarithm of a skewed target, or None.
    y_unskewed: np.ndarray | None
    weights: np.ndarray
    splitter: Splitter
    folds: list[Fold]


class FoldEffects(NamedTuple):
    """The features that depend on the target, with the values that each fold must use."""

    #: Their indices in the matrix. The first `n_columns` are adjacent, and sum to the joint effect.
    features: np.ndarray
    n_columns: int
    #: Shape (n_folds + 1, n_rows, n_features). The last entry treats the rows as new.
    values: np.ndarray


class LearnedText(NamedTuple):
    schema: Schema
    #: Includes the text features, cross-fitted over all rows.
    X: np.ndarray
    by_fold: FoldEffects
    warnings: list[str]


class _TokenizedColumn(NamedTuple):
    #: Its `coefficients` and `offsets` are still empty.
    model: TextModel
    term: Term
    #: The values of its principal components and dense columns.
    X: np.ndarray
    truncated_count: int


def find_token_columns(schema: Schema) -> list[str]:
    return [name for name, encoder in schema.encoders.items() if encoder.has_tokens]


def count_components(n_columns: int) -> int:
    """Return the number of principal components for each of `n_columns` token columns."""
    return min(LANES - len(EFFECTS), max(_MAX_COMPONENTS // n_columns, 2))


def estimate_seconds_per_row(schema: Schema, table: Table) -> float:
    """Return the minimum cost of `fit_text_features`: with one fold, and `_MIN_STEPS`."""
    solver_seconds = 1.3 * _MIN_STEPS * _ENTRY_SECONDS
    if table.sparse is not None:
        return _CELL_SECONDS + table.sparse.nnz / table.n_rows * (_SPARSE_SECONDS + solver_seconds)
    seconds = 0.0
    for index, encoder in schema.locate_encoders(table):
        if not encoder.has_tokens:
            continue
        seconds += _CELL_SECONDS
        if not encoder.categories:  # A category's labels are tokenized once, whatever the rows.
            sample = table.get_series(index).gather_every(-(-table.n_rows // _COST_SAMPLE_ROWS))
            lengths = encoder.read_texts(sample).str.len_chars().fill_null(0).to_numpy()
            character_seconds = _CHARACTER_SECONDS + solver_seconds / _CHARACTERS_PER_ENTRY
            seconds += lengths.clip(0, MAX_CHARACTERS).mean() * character_seconds
    return seconds


def _estimate_step_seconds(terms: Sequence[Term], n_covariates: int = 0) -> float:
    n_rows = terms[0].n_rows
    n_entries = sum(len(t.cells.indices) + 2 * n_rows for t in terms) + 3 * n_covariates * n_rows
    n_coefficients = sum(term.cells.n_columns for term in terms)
    return (
        n_entries * _ENTRY_SECONDS + n_coefficients * _COEFFICIENT_SECONDS + n_rows * _ROW_SECONDS
    )


def fit_text_features(data: TextTrainingData, seconds: float, n_threads: int) -> LearnedText:
    """Use at most about `seconds` of one core. `n_threads` does not change the result."""
    names = find_token_columns(data.schema)
    # The jobs of the outer pool wait for those of the inner one, so a single pool would deadlock.
    with ThreadPoolExecutor(n_threads) as outer, ThreadPoolExecutor(n_threads) as inner:
        mappers: Sequence[Mapper] = (outer.map, inner.map) if n_threads > 1 else (map, map)
        columns = list(
            mappers[0](lambda name: _tokenize(data, name, len(names), seconds, mappers[1]), names)
        )
        fits = _fit_effects(data, [c.term for c in columns], _SOLVER_FRACTION * seconds, mappers[0])

    models, matrices = [], []
    for j, column in enumerate(columns):
        coefficients = np.column_stack([fit.coefficients[j] for fit in fits])
        offsets = np.array([fit.offsets[j] for fit in fits])
        models.append(replace(column.model, coefficients=coefficients, offsets=offsets))
        matrices.append(np.column_stack([*(fit.cross_fitted[-1, :, j] for fit in fits), column.X]))
    learned = TextFeatures(tuple(models))
    indices = {feature.name: j for j, feature in enumerate(learned.features, data.X.shape[1])}
    by_fold = FoldEffects(
        np.array(
            [indices[f"{name} ({effect})"] for effect in EFFECTS[: len(fits)] for name in names]
        ),
        len(names),
        np.concatenate([fit.cross_fitted[:-1] for fit in fits], axis=2),
    )
    warnings = [
        f"Only the first {MAX_CHARACTERS:,} characters of a text are read, which truncates "
        f"{column.truncated_count:,} of the cells of {quote_values([column.model.column])}."
        for column in columns
        if column.truncated_count
    ]
    X = np.hstack([data.X, learned.concatenate(matrices)])
    return LearnedText(copy.replace(data.schema, learned=learned), X, by_fold, warnings)


def _tokenize(
    data: TextTrainingData, name: str, n_columns: int, seconds: float, mapper: Mapper
) -> _TokenizedColumn:
    table, encoder = data.table, data.schema.encoders[name]
    texts, has_char_ngrams, truncated_count = None, False, 0
    if table.sparse is not None:
        counts = CsrMatrix.from_scipy(table.sparse)
        vocabulary = Vocabulary.fit_numbers(counts)
        term = Term(vocabulary.transform(counts), mapper=mapper)
        dense_columns = select_dense_columns(term, vocabulary, data.y_standardized, data.folds)
        dense = extract_dense_columns(table.sparse, dense_columns)
    else:
        index = data.schema.locate_columns(table)[data.schema.used_columns.index(name)]
        texts, text_indices = read_distinct_texts(table, index, encoder)
        lengths = np.array([len(text) for text in texts])
        truncated_count = int(np.sum(lengths[text_indices] > MAX_CHARACTERS))
        lengths = lengths.clip(0, MAX_CHARACTERS)
        is_within_budget = _NGRAM_SECONDS * lengths.sum() <= _NGRAM_FRACTION * seconds / n_columns
        has_char_ngrams = bool(is_within_budget and lengths.mean() <= _MAX_NGRAM_TEXT_LENGTH)
        counts = count_tokens(texts, char_ngrams=has_char_ngrams, mapper=mapper)
        vocabulary = Vocabulary.fit_text(counts)
        term = Term(vocabulary.transform(counts), mapper=mapper).assign_rows(text_indices)
        dense_columns, dense = np.arange(0), np.empty((table.n_rows, 0))
    del counts
    frequent_tokens, loadings = fit_principal_components(term, count_components(n_columns))
    axes = make_lanes(term.cells.n_columns)
    axes[frequent_tokens, : loadings.shape[1]] = loadings
    model = TextModel(
        encoder,
        has_char_ngrams,
        vocabulary,
        np.empty(0),
        np.empty(0),
        frequent_tokens,
        loadings,
        dense_columns,
        select_top_words(term, vocabulary, texts, data.y, data.weights),
        CategoryMatcher.fit(data.schema, name, term.count_rows_per_cell()),
    )
    X = np.hstack([term.multiply(axes)[:, : loadings.shape[1]], dense])
    return _TokenizedColumn(model, term, X, truncated_count)


def _fit_effects(
    data: TextTrainingData, columns: list[Term], seconds: float, mapper: Mapper
) -> list[Effects]:
    """Return the joint effects of `columns` and, if `seconds` allows, their marginal effects."""
    n_rows, n_folds = len(data.y), len(data.folds)
    regressions = plan_regressions(n_rows, data.splitter, data.folds)
    n_batches, covariates = -(-len(regressions) // LANES), _select_covariates(data)
    # The best penalty is the ratio of two variances, which a sample estimates as well.
    stride = int(np.clip(n_rows // _MIN_TUNING_ROWS, 1, _MAX_TUNING_STRIDE))
    joint_seconds = (2 / stride + n_batches) * _estimate_step_seconds(columns, len(covariates))
    steps_for_both = seconds / (joint_seconds + n_batches * _estimate_step_seconds(columns))
    # Words may act on a skewed target multiplicatively or additively, so each effect models one.
    y = data.y_standardized if data.y_unskewed is None else data.y_unskewed
    are_distinct = len(columns) > 1 or data.y_unskewed is not None
    fits_marginal = are_distinct and steps_for_both >= _MIN_STEPS
    steps = steps_for_both if fits_marginal else seconds / joint_seconds

    rows = sample_rows(n_rows, max(int(n_rows * steps / _MIN_STEPS), _MIN_TRAINING_ROWS))
    terms = [term.take(rows) for term in columns] if len(rows) < n_rows else list(columns)
    n_categories = data.schema.n_categories[covariates]
    terms += _make_covariate_terms(data.X[np.ix_(rows, covariates)], n_categories)
    max_steps = int(np.clip(steps, _MIN_STEPS, _MAX_STEPS))
    problem = RidgeProblem(columns, rows, terms, y[rows], data.weights[rows], max_steps)

    penalty = problem.sample_rows(stride).select_penalty(*_make_tuning_masks(data), mapper)
    fits = [problem.fit_joint_effects(regressions, n_folds, penalty, mapper)]
    if fits_marginal:
        problem = replace(problem, y=data.y_standardized[rows])
        fits.append(problem.fit_marginal_effects(regressions, n_folds, penalty, mapper))
    return fits


def _make_tuning_masks(data: TextTrainingData) -> tuple[np.ndarray, np.ndarray]:
    """Return training and held-out masks for the last inner folds of the first fold."""
    rows = data.folds[0].train
    inner = data.splitter.make_inner_folds(rows, TUNING_FOLDS + 2)
    is_training, is_held_out = np.zeros((2, len(data.y), TUNING_FOLDS), np.bool_)
    for index in range(TUNING_FOLDS):
        fold = inner.ids.max() - index
        is_training[rows, index] = inner.get_training_mask(fold)
        is_held_out[rows, index] = inner.ids == fold
    return is_training, is_held_out


def _select_covariates(data: TextTrainingData) -> np.ndarray:
    """Return the features whose effects the text must not absorb: the most informative, if many."""
    names, features = find_token_columns(data.schema), data.schema.features
    candidates = np.flatnonzero([f.column not in names or not f.n_categories for f in features])
    if len(candidates) <= _MAX_COVARIATES:
        return candidates
    # Shuffled, so that ties are not neighbors because the table is sorted.
    rows = np.random.default_rng(0).permutation(data.folds[0].train)[:_SCREENING_SAMPLE_ROWS]
    order = np.argsort(data.X[np.ix_(rows, candidates)], axis=0, kind="stable")
    # Neighbors in an informative feature have similar targets.
    unexplained = np.mean(np.diff(data.y_standardized[rows][order], axis=0) ** 2, axis=0)
    return np.sort(candidates[np.argsort(unexplained, kind="stable")[:_MAX_COVARIATES]])


def _make_covariate_terms(X: np.ndarray, n_categories: np.ndarray) -> list[Term]:
    """Return a one-hot term for each category, and a linear spline for each number."""
    terms = []
    for values, count in zip(X.T, n_categories.tolist(), strict=True):
        is_missing = np.isnan(values)
        if count:
            indices, entries = np.where(is_missing, count, values)[:, None], np.ones((len(X), 1))
        elif not is_missing.all():
            sample = values[~is_missing][:: -(-len(values) // _KNOT_SAMPLE_ROWS)]
            levels = np.linspace(0, 1, _COVARIATE_KNOTS)
            knots = np.unique(np.quantile(sample, levels, method="nearest"))
            count = len(knots) + 1
            lower, fraction = np.divmod(np.nan_to_num(locate_in_knots(values, knots)), 1)
            indices = np.column_stack([lower, lower + 1])
            entries = np.column_stack([1 - fraction, fraction])
        else:
            continue
        terms.append(Term(CsrMatrix.from_entries(indices, entries, count + 1)))
    return terms


def warm_up() -> None:
    counts = count_tokens(["a b", "b"], char_ngrams=True)
    term = Term(Vocabulary.fit_text(counts).transform(counts))
    fit_principal_components(term, 1)
    problem = RidgeProblem([term], np.arange(2), [term], np.arange(2.0), np.ones(2), 1)
    problem.select_penalty(*np.ones((2, 2, TUNING_FOLDS), np.bool_))
