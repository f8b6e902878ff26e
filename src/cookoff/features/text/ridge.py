"""Cross-fit the effect of each token column on the target, by 16 sparse ridge regressions at once.

The validation rows of a fold get the regression on its training rows. Those are divided into inner
folds, each of which gets a regression on the others. The folds share their inner folds, so that the
regression without 1 and 2 serves both fold 1 and fold 2: eight folds need 37 regressions, not 73.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from cookoff.compilation import compiled
from cookoff.features.text.sparse import LANES, Mapper, Term, make_lanes
from cookoff.splits.splitter import Fold, InnerFolds, Splitter

_INNER_FOLDS = 8
# Fewer would leave each regression too few of a fold's rows.
_MIN_INNER_FOLDS = 5
# In time order, the first has no training rows, and most regressions serve every fold.
_ORDERED_INNER_FOLDS = 12
# For cells of norm 1: from a text that almost determines the target, to an uninformative one.
_ALPHAS = np.array([0.03, 0.2, 1.4, 10.0])
# Rare tokens may be informative, as names are, or only a way to memorize rows.
_RARITY_PENALTIES = 0.0, 20.0
#: The number of inner folds on which each penalty is validated.
TUNING_FOLDS = LANES // len(_ALPHAS)
# Predictions converge long before the coefficients do.
_TOLERANCE = 1e-3


class Penalty(NamedTuple):
    """A coefficient that `n` rows have is penalized by `alpha * (1 + rarity / n)`."""

    alpha: float
    rarity: float


class Regression(NamedTuple):
    is_training: np.ndarray
    #: (fold, rows) for each fold in which it predicts rows.
    outputs: list[tuple[int, np.ndarray]]


class Effects(NamedTuple):
    #: Shape (n_folds + 2, n_rows, n_columns), with the folds of `plan_regressions`.
    cross_fitted: np.ndarray
    #: For new rows: each column's coefficients, and the mean of its effect.
    coefficients: list[np.ndarray]
    offsets: np.ndarray


def plan_regressions(n_rows: int, splitter: Splitter, folds: list[Fold]) -> list[Regression]:
    """Return the distinct regressions. The first trains on all rows, and serves new rows.

    Two folds are appended to `folds`: one that treats every row as new, and one that trains on all.
    """
    inner = _make_shared_inner_folds(n_rows, splitter, folds)
    regressions: dict[bytes, Regression] = {}

    def add_output(is_training: np.ndarray, fold_index: int, rows: np.ndarray) -> None:
        key = np.packbits(is_training).tobytes()
        regressions.setdefault(key, Regression(is_training, [])).outputs.append((fold_index, rows))

    all_rows = np.arange(n_rows)
    add_output(np.ones(n_rows, np.bool_), len(folds), all_rows)
    for index, fold in [*enumerate(folds), (len(folds) + 1, Fold(all_rows, all_rows[:0]))]:
        is_training = np.zeros(n_rows, np.bool_)
        is_training[fold.train] = True
        add_output(is_training, index, fold.valid)
        for inner_fold in np.flatnonzero(np.bincount(inner.ids[is_training])).tolist():
            rows = np.flatnonzero(is_training & (inner.ids == inner_fold))
            add_output(is_training & inner.get_training_mask(inner_fold), index, rows)
    return list(regressions.values())


def _make_shared_inner_folds(n_rows: int, splitter: Splitter, folds: list[Fold]) -> InnerFolds:
    """Use the validation sets of `folds` as inner folds, where possible."""
    if splitter.time is not None:
        return splitter.make_inner_folds(np.arange(n_rows), _ORDERED_INNER_FOLDS)
    ids = np.full(n_rows, -1)
    for index, fold in enumerate(folds):
        ids[fold.valid] = index
    rest = np.flatnonzero(ids < 0)
    if splitter.is_user_defined or not (
        len(rest) or _MIN_INNER_FOLDS <= len(folds) <= _INNER_FOLDS
    ):
        return splitter.make_inner_folds(np.arange(n_rows), _MIN_INNER_FOLDS)
    if len(rest):
        count = max(_INNER_FOLDS - len(folds), round(_INNER_FOLDS * len(rest) / n_rows) - 1, 1)
        ids[rest] = len(folds) + splitter.make_inner_folds(rest, count).ids
    return InnerFolds(ids, is_independent=splitter.is_independent)


@dataclass(frozen=True)
class RidgeProblem:
    #: The token columns, with all rows.
    columns: Sequence[Term]
    #: The rows that the time budget allows for training. The fields below hold only these.
    rows: np.ndarray
    #: The token columns, then the covariates.
    terms: Sequence[Term]
    y: np.ndarray
    weights: np.ndarray
    max_steps: int

    def sample_rows(self, stride: int) -> RidgeProblem:
        if stride == 1:
            return self
        sample = np.arange(0, len(self.rows), stride)
        terms = [term.take(sample) for term in self.terms]
        return replace(
            self,
            rows=self.rows[sample],
            terms=terms,
            y=self.y[sample],
            weights=self.weights[sample],
        )

    def select_penalty(
        self, is_training: np.ndarray, is_held_out: np.ndarray, mapper: Mapper = map
    ) -> Penalty:
        """Minimize the held-out error. The masks have shape (all rows, TUNING_FOLDS)."""
        is_training = np.tile(is_training[self.rows], len(_ALPHAS))
        is_held_out = np.tile(is_held_out[self.rows], len(_ALPHAS))

        def compute_errors(rarity: float) -> np.ndarray:
            alphas = np.repeat(_ALPHAS, TUNING_FOLDS)
            coefficients, _, residuals = self._solve(is_training, alphas, rarity)
            for term, term_coefficients in zip(self.terms, coefficients, strict=True):
                term.multiply(-term_coefficients, residuals)
            lane_errors = self.weights @ (residuals**2 * is_held_out)
            return lane_errors.reshape(len(_ALPHAS), -1).sum(axis=1)

        errors = np.array(list(mapper(compute_errors, _RARITY_PENALTIES)))
        best = int(np.argmin(errors.min(axis=1)))
        return Penalty(_interpolate_best_alpha(errors[best]), _RARITY_PENALTIES[best])

    def fit_joint_effects(
        self,
        regressions: Sequence[Regression],
        n_folds: int,
        penalty: Penalty,
        mapper: Mapper = map,
    ) -> Effects:
        cross_fitted = np.zeros((n_folds + 2, self.columns[0].n_rows, len(self.columns)), "f4")
        batches = [
            regressions[start : start + LANES] for start in range(0, len(regressions), LANES)
        ]
        first, *_ = mapper(partial(self._fit_batch, penalty, cross_fitted), batches)
        return Effects(cross_fitted, *first)

    def fit_marginal_effects(
        self, regressions: Sequence[Regression], n_folds: int, joint: Penalty, mapper: Mapper
    ) -> Effects:
        """Fit each column alone. That leaves more noise, so the penalty exceeds `joint`."""
        penalty = joint._replace(alpha=2 * joint.alpha + 0.3)

        def fit(column: Term, term: Term) -> Effects:
            problem = replace(self, columns=[column], terms=[term])
            return problem.fit_joint_effects(regressions, n_folds, penalty)

        values, coefficients, offsets = zip(*mapper(fit, self.columns, self.terms), strict=True)
        return Effects(np.dstack(values), [each for (each,) in coefficients], np.hstack(offsets))

    def _fit_batch(
        self, penalty: Penalty, cross_fitted: np.ndarray, batch: Sequence[Regression]
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """Write the batch's part of `cross_fitted`, and return its first regression."""
        is_training = np.zeros((len(self.rows), LANES), np.bool_)
        for lane, regression in enumerate(batch):
            is_training[:, lane] = regression.is_training[self.rows]
        alphas = np.full(LANES, penalty.alpha)
        coefficients, normalized_weights, _ = self._solve(is_training, alphas, penalty.rarity)
        offsets = np.empty(len(self.columns), np.float32)
        for index, column in enumerate(self.columns):
            effects = column.multiply(coefficients[index])
            # A constant can move between columns, and would do so differently in each regression.
            means = np.einsum("ij,ij->j", normalized_weights, effects[self.rows])
            offsets[index] = means[0]
            for lane, regression in enumerate(batch):
                for fold, rows in regression.outputs:
                    cross_fitted[fold, rows, index] = effects[rows, lane] - means[lane]
        return [each[:, 0].copy() for each in coefficients[: len(self.columns)]], offsets

    def _solve(
        self, is_training: np.ndarray, alphas: np.ndarray, rarity: float
    ) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
        """Return the coefficients, and each lane's normalized weights and centered target."""
        weights = make_lanes(len(self.y), is_training * self.weights[:, None])
        normalized = weights / np.maximum(weights.sum(axis=0, dtype=float), 1e-30).astype("f4")
        y = make_lanes(len(self.y), self.y[:, None] - np.einsum("i,ij->j", self.y, normalized))
        return (
            solve_sparse_ridge(self.terms, y, weights, alphas, self.max_steps, rarity),
            normalized,
            y,
        )


def _interpolate_best_alpha(errors: np.ndarray) -> float:
    """Return the vertex of the parabola through the best of `_ALPHAS` and its neighbors."""
    index = int(np.clip(np.argmin(errors), 1, len(errors) - 2))
    lower, middle, upper = errors[index - 1 : index + 2]
    if (curvature := lower + upper - 2 * middle) <= 0:
        return float(_ALPHAS[np.argmin(errors)])
    shift = np.clip((lower - upper) / (2 * curvature), -1.5, 1.5)
    return float(_ALPHAS[index] * (_ALPHAS[1] / _ALPHAS[0]) ** shift)


def solve_sparse_ridge(
    terms: Sequence[Term],
    y: np.ndarray,
    weights: np.ndarray,
    alphas: np.ndarray,
    max_steps: int,
    rarity: float = 0.0,
) -> list[np.ndarray]:
    """Return each term's coefficients, by preconditioned conjugate gradients.

    `y` and `weights` have shape (n_rows, LANES), and each lane has one of `alphas`. Lanes share
    nothing, not even their stopping test, so none can learn from a row that has no weight in it.
    """
    bounds = np.cumsum([0, *(term.cells.n_columns for term in terms)])
    penalties = make_lanes(bounds[-1], alphas)

    def split(vectors: np.ndarray) -> list[np.ndarray]:
        return np.split(vectors, bounds[1:-1])

    solution, residual, direction, product, inverse = (make_lanes(bounds[-1]) for _ in range(5))
    weighted = weights * y
    for term, diagonal, term_residual in zip(terms, split(inverse), split(residual), strict=True):
        term.map_entries(np.square).multiply_transposed(weights, diagonal)
        term.multiply_transposed(weighted, term_residual)
    if rarity:
        for term, term_penalties in zip(terms, split(penalties), strict=True):
            row_counts = term.map_entries(np.ones_like).multiply_transposed(weights)
            term_penalties *= 1 + rarity / np.maximum(row_counts, 1)
    inverse += penalties
    # The preconditioner is the square root of the diagonal. The diagonal itself would overweight
    # rare tokens, many of which are collinear.
    np.reciprocal(np.sqrt(inverse, out=inverse), out=inverse)

    zeros = np.zeros(LANES, np.float32)
    norm = _take_step(solution, residual, direction, product, inverse, zeros)
    threshold, beta = _TOLERANCE**2 * norm, zeros
    for _ in range(max_steps):
        if not (is_active := norm > threshold).any():
            break
        curvature = _update_direction(direction, residual, product, inverse, beta, penalties)
        fitted = make_lanes(len(y))
        for term, term_direction in zip(terms, split(direction), strict=True):
            term.multiply(term_direction, fitted)
        weighted = fitted * weights
        curvature += np.einsum("ij,ij->j", weighted, fitted)
        for term, term_product in zip(terms, split(product), strict=True):
            term.multiply_transposed(weighted, term_product)
        step = np.divide(norm, curvature, out=zeros.copy(), where=is_active)
        previous_norm, norm = (
            norm,
            _take_step(solution, residual, direction, product, inverse, step),
        )
        beta = np.divide(norm, previous_norm, out=zeros.copy(), where=is_active)
    return split(solution)


@compiled()
def _take_step(
    solution: np.ndarray,
    residual: np.ndarray,
    direction: np.ndarray,
    product: np.ndarray,
    inverse: np.ndarray,
    step: np.ndarray,
) -> np.ndarray:
    """Update `solution` and `residual`, and return the latter's preconditioned squared norm."""
    norm = np.zeros(LANES, np.float32)
    for i in range(len(solution)):
        for lane in range(solution.shape[1]):
            solution[i, lane] += step[lane] * direction[i, lane]
        for lane in range(solution.shape[1]):
            residual[i, lane] -= step[lane] * product[i, lane]
        for lane in range(solution.shape[1]):
            norm[lane] += residual[i, lane] ** 2 * inverse[i, lane]
    return norm


@compiled()
def _update_direction(
    direction: np.ndarray,
    residual: np.ndarray,
    product: np.ndarray,
    inverse: np.ndarray,
    beta: np.ndarray,
    penalties: np.ndarray,
) -> np.ndarray:
    """Update `direction`. Set `product`, and the returned curvature, to the penalty's terms."""
    curvature = np.zeros(LANES, np.float32)
    for i in range(len(direction)):
        for lane in range(direction.shape[1]):
            value = beta[lane] * direction[i, lane] + residual[i, lane] * inverse[i, lane]
            direction[i, lane], product[i, lane] = value, penalties[i, lane] * value
            curvature[lane] += penalties[i, lane] * value * value
    return curvature
