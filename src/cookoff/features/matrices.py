"""Fit a `Preprocessor` to training rows, and build their cross-fitted feature matrix.

The *tree* matrix keeps numbers and NaN, and target-encodes categories. The *dense* matrix, for
kernels and networks, has no NaN and no codes, and every column near unit scale.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

import numpy as np

from cookoff.features.preprocessor import (
    COPY,
    IS_CATEGORY,
    IS_MISSING,
    LINEAR,
    LOOKUP,
    ColumnSpec,
    KeyPart,
    LookupTable,
    Preprocessor,
    scale_in_place,
)
from cookoff.features.ridge import fit_additive_model
from cookoff.features.target_encoding import (
    MIN_JOINT_CATEGORIES,
    TargetEncoding,
    fit_joint_encodings,
    fit_target_encoding,
)
from cookoff.splits.splitter import InnerFolds

# Up to this many categories, a tree can isolate them by their codes without overfitting.
_MAX_ORDINAL_CATEGORIES = 32
_MAX_ONE_HOT_CATEGORIES = 8
_MAX_ONE_HOT_COLUMNS = 24  # A kernel must learn a length scale for each.
_MAX_MISSING_INDICATORS = 16
_SCALING_SAMPLE_ROWS = 4096
_MIN_SKEW_FOR_LOG = 1.0


class MatrixBuilder:
    """Collects the output columns for the training rows `X`, with their cross-fitted values."""

    def __init__(self, X: np.ndarray, weights: np.ndarray, folds: InnerFolds) -> None:
        self.X, self.weights, self.folds = X, weights, folds
        self.columns: list[ColumnSpec] = []
        # By output column. Its LOOKUP operand is its rank among these keys.
        self._lookups: dict[int, tuple[LookupTable, np.ndarray]] = {}

    def concatenate(self, other: MatrixBuilder) -> MatrixBuilder:
        """Return a new builder with the columns of this one, and then those of `other`."""
        combined = MatrixBuilder(self.X, self.weights, self.folds)
        for source in (self, other):
            for index, column in enumerate(source.columns):
                if index in source._lookups:
                    combined.add_lookup(*source._lookups[index])
                else:
                    combined.columns.append(column)
        return combined

    def add_lookup(self, table: LookupTable, cross_fitted: np.ndarray) -> None:
        self.columns.append((LOOKUP, len(self._lookups), 0))
        self._lookups[len(self.columns) - 1] = table, cross_fitted

    def add_inputs(
        self,
        n_categories: np.ndarray,
        y: np.ndarray,
        is_one_hot: np.ndarray,
        learned: Collection[int],
    ) -> None:
        """Add each input column: one-hot, target-encoded if it has over two categories, or copied.

        The `learned` columns contain other rows' targets. As covariates of the joint encoding, they
        would return each row's own target to it.
        """
        large_parts = {}
        for column, count in enumerate(n_categories.tolist()):
            if is_one_hot[column]:
                self.columns += [(IS_CATEGORY, column, code) for code in range(count)]
            elif count > 2:
                part = KeyPart(column, count)
                if count >= MIN_JOINT_CATEGORIES:
                    large_parts[len(self.columns)] = part
                codes = part.compute_codes(self.X)
                encoding = fit_target_encoding(codes, part.n_codes, y, self.weights, self.folds)
                self.add_lookup(*_make_lookup(part, encoding))
            else:
                self.columns.append((COPY, column, 0))
        if not large_parts:
            return
        small = np.flatnonzero(n_categories < MIN_JOINT_CATEGORIES).tolist()
        encodings = fit_joint_encodings(
            [part.compute_codes(self.X) for part in large_parts.values()],
            [part.n_codes for part in large_parts.values()],
            y,
            self.weights,
            self.folds,
            partial(
                fit_additive_model, self.X, n_categories, [j for j in small if j not in learned]
            ),
        )
        for (index, part), encoding in zip(large_parts.items(), encodings, strict=False):
            self._lookups[index] = _make_lookup(part, encoding)

    def build(self) -> tuple[Preprocessor, np.ndarray]:
        """Return the preprocessor and the training matrix, which may be `X` itself."""
        preprocessor = Preprocessor.build(self.columns, [t for t, _ in self._lookups.values()])
        if self.columns == [(COPY, j, 0) for j in range(self.X.shape[1])]:
            return preprocessor, self.X
        without_lookups = preprocessor.columns.copy()
        without_lookups[list(self._lookups)] = COPY, 0, 0
        matrix = replace(preprocessor, columns=without_lookups).transform(self.X)
        for index, (_, cross_fitted) in self._lookups.items():
            matrix[:, index] = cross_fitted
        return preprocessor, matrix


def _make_lookup(part: KeyPart, encoding: TargetEncoding) -> tuple[LookupTable, np.ndarray]:
    keys = np.flatnonzero(encoding.coefficients)
    return LookupTable((part,), keys, encoding.coefficients[keys]), encoding.cross_fitted


def plan_tree_matrix(
    X: np.ndarray,
    n_categories: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    folds: InnerFolds,
    learned: Collection[int] = (),
) -> MatrixBuilder:
    """Return a builder whose first columns correspond to those of `X`."""
    builder = MatrixBuilder(X, weights, folds)
    builder.add_inputs(n_categories, y, np.zeros(len(n_categories), np.bool_), learned)
    if not folds.is_independent:
        # Every encoding is then cross-fitted and no longer identifies its category, so add codes.
        small = np.flatnonzero((n_categories > 2) & (n_categories <= _MAX_ORDINAL_CATEGORIES))
        builder.columns += [(COPY, int(column), 0) for column in small]
    return builder


def plan_dense_matrix(
    X: np.ndarray,
    n_categories: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    folds: InnerFolds,
    learned: Collection[int] = (),
) -> MatrixBuilder:
    """Return a builder for `build_dense_matrix`, with one-hot and missing-indicator columns."""
    builder = MatrixBuilder(X, weights, folds)
    builder.add_inputs(n_categories, y, select_one_hot(n_categories), learned)
    missing_counts = np.isnan(X).sum(axis=0) * (n_categories == 0)
    selected = np.sort(np.argsort(-missing_counts, kind="stable")[:_MAX_MISSING_INDICATORS])
    builder.columns += [(IS_MISSING, int(j), 0) for j in selected if missing_counts[j]]
    return builder


def select_one_hot(n_categories: np.ndarray) -> np.ndarray:
    """Return a mask of the features that the dense matrix encodes one-hot."""
    is_small = (n_categories > 2) & (n_categories <= _MAX_ONE_HOT_CATEGORIES)
    return is_small & (n_categories[is_small].sum() <= _MAX_ONE_HOT_COLUMNS)


def build_dense_matrix(
    builder: MatrixBuilder, *, unskew: bool = True
) -> tuple[Preprocessor, np.ndarray]:
    """Return `builder.build()` with robust scaling and imputation.

    Without `unskew`, every column remains a linear function of its input.
    """
    preprocessor, matrix = builder.build()
    if matrix is builder.X:
        matrix = matrix.copy()
    scaling = _fit_scaling(matrix[:: -(-len(matrix) // _SCALING_SAMPLE_ROWS)], unskew)
    if not unskew:
        scaling[:, 1] = LINEAR
    # Standardizing would turn a rare indicator into an outlier.
    scaling[np.isin(preprocessor.columns[:, 0], (IS_CATEGORY, IS_MISSING))] = 0, 0, 0, 1.5
    scale_in_place(matrix, scaling)
    return replace(preprocessor, scaling=scaling), matrix


def _fit_scaling(sample: np.ndarray, unskew: bool) -> np.ndarray:
    sorted_values = np.sort(sample.T, axis=1)  # NaN sorts last.
    present_counts = np.count_nonzero(~np.isnan(sorted_values), axis=1)
    ranks = (np.linspace(0.002, 0.998, 256) * present_counts[:, None]).astype(np.int64)
    quantiles = np.nan_to_num(np.take_along_axis(sorted_values, ranks, axis=1))
    low = quantiles[:, :1]
    distinct_counts = 1 + np.count_nonzero(np.diff(quantiles, axis=1), axis=1)

    # Choose the weakest logarithm whose skewness is at most 0.5, or else minimal.
    span = np.maximum(quantiles[:, -1:] - low, np.finfo(float).tiny ** 0.5)
    strengths = np.array([0.0, 3, 10, 30, 100, 300, 1000])
    normalized = (quantiles - low) / span
    skews = np.array(
        [_compute_skew(np.log1p(normalized * s) if s else normalized) for s in strengths]
    )
    strength = strengths[np.argmax(skews <= np.maximum(skews.min(axis=0), 0.5), axis=0)]
    strength[(skews[0] < _MIN_SKEW_FOR_LOG) | (distinct_counts < 5) | (not unskew)] = 0
    log_factor = strength[:, None] / span
    transformed = np.where(log_factor > 0, np.log1p((quantiles - low) * log_factor), quantiles)

    center = np.median(transformed, axis=1)
    # The range bounds the scale from below, for columns that are nearly constant.
    scale = np.maximum(np.std(transformed[:, 2:-2], axis=1), np.ptp(transformed, axis=1) / 20)
    scale[scale == 0] = np.maximum(np.abs(center[scale == 0]), 1.0)
    return np.column_stack([low, log_factor, center, 1 / scale])


def _compute_skew(values: np.ndarray) -> np.ndarray:
    centered = values - values.mean(axis=1, keepdims=True)
    squares = centered * centered
    return (squares * centered).mean(axis=1) / np.maximum(squares.mean(axis=1), 1e-30) ** 1.5
