"""Summarize a token matrix: by its principal components, and by its most informative tokens."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from cookoff.features.text.features import TopWord
from cookoff.features.text.sparse import LANES, Term, make_lanes
from cookoff.features.text.tokens import BIGRAM, Vocabulary, extract_words, get_token_types
from cookoff.splits.splitter import Fold

# Rarer tokens hardly affect a component, and would enlarge the model file.
_MAX_COMPONENT_TOKENS, _MIN_TOKEN_CELLS = 8192, 2
_MAX_COMPONENT_ENTRIES = 1_500_000
_POWER_ITERATIONS = 5

_WORDS_PER_SIGN = 6
_CANDIDATE_WORDS = 24
# A rarer word cannot be significant, so it does not count as a test.
_MIN_TESTED_ROWS = 10
# A word in a smaller fraction of the rows needs a larger difference to rank as high.
_FREQUENT_FRACTION = 0.02
# A top word usually occurs within this many entries, which saves a scan of all.
_SCANNED_ENTRIES = 300_000
_DECODED_CELLS = 5

_MAX_INFORMATIVE_COLUMNS, _MAX_DENSE_COLUMNS = 32, 64
_MIN_DENSITY = 0.02


def fit_principal_components(term: Term, max_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the most frequent tokens and their loadings, by subspace iteration."""
    if (stride := -(-len(term.cells.indices) // _MAX_COMPONENT_ENTRIES)) > 1:
        term = term.take(np.arange(0, term.n_rows, stride))
    cell_counts = term.cells.summarize_columns()[0]
    tokens = np.argsort(-cell_counts, kind="stable")[:_MAX_COMPONENT_TOKENS]
    tokens = np.sort(tokens[cell_counts[tokens] >= _MIN_TOKEN_CELLS])
    cells = term.cells.select_columns(tokens)

    # The square root keeps one frequent cell from getting a component of its own.
    weights = np.sqrt(term.count_rows_per_cell())[:, None].astype(np.float32)
    axes = make_lanes(len(tokens), np.random.default_rng(0).normal(size=(len(tokens), LANES)))
    for _ in range(_POWER_ITERATIONS):
        scores = cells.multiply(axes)
        scores -= np.einsum("ij,ik->j", scores, weights) / weights.sum()
        product = cells.multiply_transposed(scores * weights).astype(np.float64)
        eigenvalues, rotation = np.linalg.eigh(product.T @ product)
        nonzero = np.flatnonzero(eigenvalues > 1e-8 * eigenvalues[-1] + 1e-12)[::-1]
        axes[:] = 0
        axes[:, : len(nonzero)] = product @ (rotation[:, nonzero] / np.sqrt(eigenvalues[nonzero]))
    loadings = axes[:, : min(max_count, len(nonzero))]
    # The sign is arbitrary, and must not depend on the machine.
    return tokens, (loadings * np.sign(np.sum(loadings**3, axis=0) + 1e-30)).astype(np.float16)


def select_top_words(
    term: Term,
    vocabulary: Vocabulary,
    texts: Sequence[str] | None,
    y: np.ndarray,
    weights: np.ndarray,
) -> tuple[TopWord, ...]:
    """Return words by descending mean of `y`. Without `texts`, they are named x0, x1 and so on."""
    scale = float(np.abs(y).max()) or 1.0
    centered = y / scale - np.average(y / scale, weights=weights)
    moments = make_lanes(len(y))
    moments[:, 0], moments[:, 1], moments[:, 2] = 1, weights, weights * centered
    moments[:, 3] = moments[:, 2] ** 2
    totals = term.map_entries(np.ones_like).multiply_transposed(moments)
    n_rows, weight_sums, sums, squares = totals[:, :4].T.astype(float)
    is_eligible = _are_significant(sums, squares, int(np.sum(n_rows >= _MIN_TESTED_ROWS)))
    if texts is not None:
        is_eligible &= get_token_types(vocabulary.hashes) <= BIGRAM
    differences = sums / np.maximum(weight_sums, 1e-30)
    scores = is_eligible * differences * np.sqrt(n_rows / (n_rows + _FREQUENT_FRACTION * len(y)))

    top_words: list[TopWord] = []
    for signed in (scores, -scores):
        selected: list[TopWord] = []
        # In a tie the bigram comes first, since in Chinese that is the word.
        candidates = np.flatnonzero(signed > 0)[::-1]
        for token in candidates[np.argsort(-signed[candidates], kind="stable")[:_CANDIDATE_WORDS]]:
            if len(selected) == _WORDS_PER_SIGN:
                break
            word = _decode_token(token, int(vocabulary.hashes[token]), term, texts)
            if word and not any(texts and _has_overlap(word, other.word) for other in selected):
                selected.append(
                    TopWord(word, int(n_rows[token]), float(differences[token]) * scale)
                )
        top_words += selected
    return tuple(sorted(top_words, key=lambda word: -word.difference))


def select_dense_columns(
    term: Term, vocabulary: Vocabulary, y: np.ndarray, folds: Sequence[Fold]
) -> np.ndarray:
    """Return the columns of a sparse matrix that correlate with `y`, and then the densest.

    The correlation must be significant in every fold's training rows, so that no validation row
    decides.
    """
    folds, centered = folds[:LANES], make_lanes(len(y))
    for lane, fold in enumerate(folds):
        centered[fold.train, lane] = y[fold.train] - y[fold.train].mean()
    sums = term.multiply_transposed(centered)[:, : len(folds)]
    squares = term.map_entries(np.square).multiply_transposed(centered**2)[:, : len(folds)]
    informative = np.flatnonzero(_are_significant(sums, squares, len(sums)).all(axis=1))
    scores = np.min(sums[informative] ** 2 / squares[informative], axis=1)
    informative = informative[np.argsort(-scores, kind="stable")[:_MAX_INFORMATIVE_COLUMNS]]
    counts = term.cells.summarize_columns()[0]
    densest = np.argsort(-counts, kind="stable")[:_MAX_DENSE_COLUMNS]
    selected = dict.fromkeys([*informative, *densest[counts[densest] >= _MIN_DENSITY * len(y)]])
    return np.sort(vocabulary.hashes[list(selected)[:_MAX_DENSE_COLUMNS]]).astype(np.int64)


def _are_significant(sums: np.ndarray, squares: np.ndarray, test_count: int) -> np.ndarray:
    """Return whether each sum is further from 0 than the maximum of `test_count` sums of noise."""
    return sums**2 > 2 * np.log(10 * max(test_count, 10)) * squares


def _decode_token(token: int, token_hash: int, term: Term, texts: Sequence[str] | None) -> str:
    if texts is None:
        return f"x{token_hash}"
    entries = np.flatnonzero(term.cells.indices[:_SCANNED_ENTRIES] == token)
    entries = entries if len(entries) else np.flatnonzero(term.cells.indices == token)
    cells = np.searchsorted(term.cells.indptr, entries[:_DECODED_CELLS], side="right") - 1
    # Rare words may collide with it, so take the majority.
    words = Counter(extract_words(texts[cell])[token_hash] for cell in cells)
    return words.most_common(1)[0][0][:60]


def _has_overlap(first: str, second: str) -> bool:
    if first.isascii() and second.isascii():
        return bool({*first.split()} & {*second.split()})
    return first in second or second in first
