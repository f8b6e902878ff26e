"""Greedy ensemble selection with replacement (Caruana et al., 2004).

Each step adds the candidate that lowers the loss most, so the weights are non-negative and sum to
1. The small number of steps regularizes the ensemble, and limits its size.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from cookoff.automl.data.training_set import TrainingSet
from cookoff.automl.search.trial import TrialOutput
from cookoff.model.ensemble import Ensemble
from cookoff.search.jobs import JobRecord

_SQUARED_ERROR_STEPS = 24
# Few rows cannot rank similar candidates, so an L2 penalty distributes the weight among them.
_PENALTY_SCALE, _MAX_PENALTY = 1.4, 0.06
# Other losses are slow to evaluate. The search uses few steps on each family's best candidate, and
# the final selection uses more on a shortlist.
_SEARCH_STEPS, _FINAL_STEPS, _SHORTLIST_SIZE = 6, 12, 10
# Beyond this rank in a family only members are retained, so memory does not grow with the budget.
_MAX_CANDIDATES_PER_FAMILY = 8


@dataclass(frozen=True, eq=False)
class Candidate:
    """The result of a successful job."""

    record: JobRecord
    output: TrialOutput

    @property
    def family(self) -> str:
        return self.record.job.family

    @property
    def sort_key(self) -> tuple[float, int, int]:
        return self.record.loss, self.record.job.trial, self.record.job.rung


@dataclass(frozen=True)
class EnsembleFit:
    """An ensemble and its out-of-fold predictions."""

    ensemble: Ensemble
    #: Standardized, shape (len(rows), n_outputs).
    predictions: np.ndarray
    #: Indices into the training set.
    rows: np.ndarray
    #: The weighted standard deviation of the members' predictions for each of `rows`.
    disagreement: np.ndarray | float = 0.0
    warnings: list[str] = field(default_factory=list)
    #: Whether Ctrl-C stopped a step after the search.
    is_interrupted: bool = False
    #: Shape (n_members, len(rows), n_outputs). None unless the ensemble was selected on `rows`.
    member_predictions: np.ndarray | None = None


class CandidatePool:
    """Each trial's best candidate, and the ensemble weights among them so far."""

    def __init__(self, data: TrainingSet) -> None:
        self._data = data
        self._sqrt_weights = np.sqrt(data.weights_valid / data.weights_valid.sum())
        #: Lowest loss first.
        self.ranked: list[Candidate] = []
        self.weights: dict[Candidate, float] = {}
        #: The loss of `weights`, or of the best candidate if that is lower.
        self.loss = np.inf
        #: The weighted residuals of `ranked`, and their Gram matrix.
        self._residuals: list[np.ndarray] = []
        self._gram = np.empty((0, 0))
        self._family_bests: list[Candidate] = []

    @property
    def best(self) -> Candidate:
        return self.ranked[0]

    def add(self, candidate: Candidate) -> None:
        residuals = candidate.output.predictions - self._data.y_valid_standardized[:, None]
        self.ranked.append(candidate)
        self._residuals.append((residuals * self._sqrt_weights[:, None]).ravel())
        gram = np.empty((len(self.ranked),) * 2)
        gram[:-1, :-1] = self._gram
        gram[-1] = gram[:, -1] = [self._residuals[-1] @ other for other in self._residuals]
        self._gram = gram

        order = sorted(range(len(gram)), key=lambda index: self.ranked[index].sort_key)
        best_by_trial = {self.ranked[index].record.job.trial: index for index in reversed(order)}
        self._keep_indices([index for index in order if index in best_by_trial.values()])
        if self._data.objective.is_squared:
            weights = select_squared_error_weights(self._gram, len(self._sqrt_weights))
            self.weights = _drop_zero_weights(self.ranked, weights)
        elif (bests := self._list_family_bests()) != self._family_bests:
            self._family_bests, self.weights = bests, self._select_weights(bests, _SEARCH_STEPS)
        ensemble_loss = self._data.compute_loss(average_predictions(self.weights))
        self.loss = min(ensemble_loss, self.best.record.loss)

        family_ranks, indices = Counter[str](), []
        for index, other in enumerate(self.ranked):
            family_ranks[other.family] += 1
            if family_ranks[other.family] <= _MAX_CANDIDATES_PER_FAMILY or other in self.weights:
                indices.append(index)
        self._keep_indices(indices)

    def list_family(self, family: str) -> list[Candidate]:
        return [candidate for candidate in self.ranked if candidate.family == family]

    def get_family_best(self, family: str) -> Candidate | None:
        return next((candidate for candidate in self.ranked if candidate.family == family), None)

    def get_family_weights(self, family: str) -> dict[Candidate, float]:
        return {c: weight for c, weight in self.weights.items() if c.family == family}

    def list_checkpoint_candidates(self) -> list[Candidate]:
        """Return those that the final ensemble can select, and each family's best."""
        return [*self._build_shortlist(), *self._list_family_bests()]

    def compute_final_weights(self) -> dict[Candidate, float]:
        if self._data.objective.is_squared or not self.ranked:
            return self.weights
        return self._select_weights(self._build_shortlist(), _FINAL_STEPS)

    def _list_family_bests(self) -> list[Candidate]:
        return [*{candidate.family: candidate for candidate in reversed(self.ranked)}.values()]

    def _select_weights(self, candidates: list[Candidate], n_steps: int) -> dict[Candidate, float]:
        predictions = np.array([candidate.output.predictions for candidate in candidates])
        weights = select_weights(predictions, self._data.compute_loss, n_steps)
        return _drop_zero_weights(candidates, weights)

    def _build_shortlist(self) -> list[Candidate]:
        if self._data.objective.is_squared:
            return [*self.weights]
        candidates = [*self.ranked[: _SHORTLIST_SIZE // 2], *self.weights, *self.ranked]
        return list(dict.fromkeys(candidates))[:_SHORTLIST_SIZE]

    def _keep_indices(self, indices: list[int]) -> None:
        self.ranked = [self.ranked[index] for index in indices]
        self._residuals = [self._residuals[index] for index in indices]
        self._gram = self._gram[np.ix_(indices, indices)]


def _drop_zero_weights(candidates: list[Candidate], weights: np.ndarray) -> dict[Candidate, float]:
    return {c: float(weight) for c, weight in zip(candidates, weights, strict=True) if weight}


def average_predictions(weights: dict[Candidate, float]) -> np.ndarray:
    return np.sum([weight * c.output.predictions for c, weight in weights.items()], axis=0)


def select_squared_error_weights(gram: np.ndarray, n_rows: int) -> np.ndarray:
    """Select from `gram`, the mean products of the candidates' residuals on `n_rows` rows."""
    penalty = min(_PENALTY_SCALE / n_rows**0.5, _MAX_PENALTY) * np.diag(gram).min()
    gram = gram + penalty * np.eye(len(gram))
    counts, cross_terms, diagonal = np.zeros(len(gram)), np.zeros(len(gram)), np.diag(gram)
    for _ in range(_SQUARED_ERROR_STEPS):
        best = (2 * cross_terms + diagonal).argmin()
        counts[best] += 1
        cross_terms += gram[best]
    return counts / _SQUARED_ERROR_STEPS


def select_weights(
    predictions: np.ndarray, compute_loss: Callable[[np.ndarray], float], n_steps: int
) -> np.ndarray:
    """Select for any loss. The first axis of `predictions` is the candidate."""
    counts, total = np.zeros(len(predictions)), np.zeros(predictions.shape[1:])
    for step in range(1, n_steps + 1):
        best = np.argmin([compute_loss((total + candidate) / step) for candidate in predictions])
        counts[best] += 1
        total += predictions[best]
    return counts / counts.sum()
