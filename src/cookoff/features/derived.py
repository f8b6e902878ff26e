"""Search for arithmetic features of two numbers, and for target-encoded categorical crosses.

Both searches use the training residuals of a small proxy model. Both are greedy: the effect of each
selected feature is subtracted from the residuals before the next one is chosen.
"""

from collections.abc import Callable
from itertools import combinations

import numpy as np

from cookoff.compilation import compiled
from cookoff.features.matrices import MatrixBuilder
from cookoff.features.preprocessor import (
    DIFFERENCE,
    PRODUCT,
    RATIO,
    SUM,
    KeyPart,
    LookupTable,
    Preprocessor,
)
from cookoff.features.target_encoding import fit_target_encoding

#: Sorted indices of the key parts that are crossed.
type Cross = tuple[int, ...]

_SAMPLE_ROWS = 8192

_MAX_OPERANDS = 10
_MAX_ARITHMETIC_FEATURES = 8
_ARITHMETIC_BINS = 16
# Enough rows to make the bins about equal.
_BIN_EDGE_ROWS = 512
# Chi-squared with 15 degrees of freedom exceeds this about once in 10,000.
_MIN_CHI_SQUARED = 44.0

_MAX_CROSSED_COLUMNS = 14
_MAX_CROSSES = 10
_MAX_CROSS_ORDER = 4
_MAX_KEYS = 1 << 20
_MAX_UNBINNED_VALUES = 64
_CROSS_BINS = 24
_BEAM_WIDTH = 3
# A cross must explain this fraction of the sum of squares, and this many times the variance.
_MIN_EXPLAINED_FRACTION, _MIN_EXPLAINED_VARIANCES = 0.002, 12.0


def add_arithmetic_features(
    builder: MatrixBuilder, ranked: np.ndarray, n_categories: np.ndarray, residuals: np.ndarray
) -> None:
    """Add differences, ratios, sums and products of the first numeric columns in `ranked`."""
    operands = [int(j) for j in ranked if n_categories[j] == 0][:_MAX_OPERANDS]
    candidates = [
        (operation, a, b)
        for a, b in combinations(operands, 2)
        for operation in (DIFFERENCE, RATIO, SUM, PRODUCT)
    ]
    n_rows = min(len(residuals), _SAMPLE_ROWS)
    if not candidates or n_rows < 8 * _ARITHMETIC_BINS:
        return
    rows = np.random.default_rng(0).choice(len(residuals), n_rows, replace=False)
    values = Preprocessor.build(candidates).transform(builder.X[rows])
    sample = np.sort(values[:_BIN_EDGE_ROWS], axis=0)
    edges = sample[np.arange(1, _ARITHMETIC_BINS) * len(sample) // _ARITHMETIC_BINS]
    bins, residuals = _bin_values(values, edges), _winsorize(residuals[rows])
    for _ in range(min(_MAX_ARITHMETIC_FEATURES, len(candidates))):
        means, explained = _compute_bin_means(bins, residuals)
        order = np.argsort(-explained)[: 4 * _MAX_ARITHMETIC_FEATURES]
        best = order[0]
        if not explained[best] > _MIN_CHI_SQUARED * residuals.var():
            return
        builder.columns.append(candidates[best])
        residuals -= means[best, bins[:, best]]
        candidates, bins = [candidates[i] for i in order[1:]], bins.take(order[1:], axis=1)


@compiled()
def _bin_values(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return how many of its column's edges each value reaches. NaN gets an extra, last bin."""
    bins = np.empty(values.shape, np.uint8)
    for i in range(values.shape[0]):
        for j in range(values.shape[1]):
            count = 0 if values[i, j] == values[i, j] else _ARITHMETIC_BINS
            for k in range(_ARITHMETIC_BINS - 1):
                count += values[i, j] >= edges[k, j]
            bins[i, j] = count
    return bins


@compiled()
def _compute_bin_means(bins: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each column, the mean `y` by bin and the sum of squares that it explains."""
    means = np.zeros((bins.shape[1], _ARITHMETIC_BINS + 1))
    counts, explained = np.zeros(means.shape), np.zeros(len(means))
    for i in range(bins.shape[0]):
        for j in range(bins.shape[1]):
            means[j, bins[i, j]] += y[i]
            counts[j, bins[i, j]] += 1
    for j in range(len(means)):
        for k in range(_ARITHMETIC_BINS + 1):
            means[j, k] /= max(counts[j, k], 1.0)
            explained[j] += counts[j, k] * means[j, k] ** 2
    return means, explained


def add_categorical_crosses(
    builder: MatrixBuilder,
    ranked: np.ndarray,
    n_categories: np.ndarray,
    residuals: np.ndarray,
    should_stop: Callable[[], bool],
) -> None:
    """Add the mean residual by combinations of the first columns in `ranked`."""
    columns = ranked[:_MAX_CROSSED_COLUMNS]
    parts = [_make_key_part(builder.X, int(j), int(n_categories[j])) for j in columns]
    search, unexplained = _CrossSearch(parts, builder.X), _winsorize(residuals)
    min_fraction = max(_MIN_EXPLAINED_FRACTION, _MIN_EXPLAINED_VARIANCES / len(unexplained))
    min_gain = min_fraction * float(unexplained @ unexplained)
    gains = search.find_candidates(unexplained, min_gain, should_stop)
    for _ in range(_MAX_CROSSES):
        # Lazy greedy selection: gains only fall, so most need no update.
        updated = set()
        while gains and (cross := max(gains, key=gains.__getitem__)) not in updated:
            gains[cross] = search.compute_gain(cross, unexplained)
            updated.add(cross)
            gains = {each: gain for each, gain in gains.items() if gain > min_gain}
        if not gains or should_stop():
            return
        del gains[cross]
        row_keys = search.compute_keys(cross)
        is_present = np.bincount(row_keys) > 0
        keys, codes = np.flatnonzero(is_present), (np.cumsum(is_present) - 1)[row_keys]
        encoding = fit_target_encoding(codes, len(keys), residuals, builder.weights, builder.folds)
        table = LookupTable(tuple(parts[i] for i in cross), keys, encoding.coefficients)
        builder.add_lookup(table, encoding.cross_fitted)
        unexplained -= (np.bincount(codes, unexplained) / (np.bincount(codes) + 4.0))[codes]


def _winsorize(residuals: np.ndarray) -> np.ndarray:
    """Return a clipped and centered copy, so that a few outliers cannot look like an effect."""
    limit = 4 * residuals.std()
    clipped = np.clip(residuals, -limit, limit)
    return clipped - clipped.mean()


def _make_key_part(X: np.ndarray, column: int, n_categories: int) -> KeyPart:
    if n_categories:
        return KeyPart(column, n_categories)
    sample = X[:: -(-len(X) // _SAMPLE_ROWS), column]
    sample = np.sort(sample[~np.isnan(sample)])
    edges = np.unique(sample)
    if len(edges) > _MAX_UNBINNED_VALUES:
        edges = np.unique(sample[np.arange(1, _CROSS_BINS) * len(sample) // _CROSS_BINS])
    return KeyPart(column, 0, edges)


class _CrossSearch:
    def __init__(self, parts: list[KeyPart], X: np.ndarray) -> None:
        self._sizes = [part.n_codes for part in parts]
        self._codes = np.array([part.compute_codes(X) for part in parts], np.int32)
        self._buffer = np.zeros((min(_MAX_KEYS, max(4096, 16 * len(X))), 3), np.float32)

    def compute_keys(self, cross: Cross) -> np.ndarray:
        keys = self._codes[cross[0]]
        for i in cross[1:]:
            keys = keys * np.int32(self._sizes[i]) + self._codes[i]
        return keys

    def compute_gain(self, cross: Cross, residuals: np.ndarray) -> float:
        n_keys = np.prod([float(self._sizes[i]) for i in cross])
        if n_keys > len(self._buffer):
            return 0.0
        return float(
            _compute_gain(self.compute_keys(cross), residuals, self._buffer[: int(n_keys)])
        )

    def find_candidates(
        self, residuals: np.ndarray, min_gain: float, should_stop: Callable[[], bool]
    ) -> dict[Cross, float]:
        """Return the best gains of a beam search that starts from all pairs."""
        parts = range(len(self._sizes))
        gains: dict[Cross, float] = {}
        beam: list[Cross] = [(i,) for i in parts]
        for _ in range(_MAX_CROSS_ORDER - 1):
            crosses = {tuple(sorted({*cross, i})) for cross in beam for i in parts} - gains.keys()
            new = {c: self.compute_gain(c, residuals) for c in sorted(crosses) if not should_stop()}
            gains |= new
            beam = [c for c in sorted(new, key=lambda c: -new[c]) if new[c] > min_gain][
                :_BEAM_WIDTH
            ]
        best = sorted(gains, key=lambda cross: -gains[cross])[: 3 * _MAX_CROSSES]
        return {cross: gains[cross] for cross in best}


@compiled()
def _compute_gain(keys: np.ndarray, residuals: np.ndarray, buffer: np.ndarray) -> float:
    """Return the leave-one-out reduction in squared error by the shrunk mean of each key.

    It is the better of a weak and a strong shrinkage. `buffer` holds zeros, before and after.
    """
    for i in range(len(keys)):
        key, residual = np.uint32(keys[i]), np.float32(residuals[i])
        buffer[key, 0] += np.float32(1)
        buffer[key, 1] += residual
        buffer[key, 2] += residual * residual
    weak = strong = 0.0
    for k in range(len(buffer)):
        count, total, squares = buffer[k, 0], buffer[k, 1], buffer[k, 2]
        if count > 1:
            linear, quadratic = 2 * (total * total - squares), (count - 2) * total * total + squares
            weak += linear / (count + 2) - quadratic / (count + 2) ** 2
            strong += linear / (count + 15) - quadratic / (count + 15) ** 2
        buffer[k, 0] = buffer[k, 1] = buffer[k, 2] = 0
    return weak if weak > strong else strong


def warm_up() -> None:
    bins = _bin_values(np.zeros((1, 1)), np.zeros((_ARITHMETIC_BINS - 1, 1)))
    _compute_bin_means(bins, np.zeros(1))
    _compute_gain(np.zeros(1, np.int32), np.zeros(1), np.zeros((1, 3), np.float32))
