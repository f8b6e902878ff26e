"""The reports of `ASHASearchCV.scout`, `audit` and `stability`, and the runs behind them."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.stats import rankdata
lazy import matplotlib.pyplot as plt

from cookoff.search.jobs import TrialStatus
from cookoff.search.options import SchedulerOptions
from cookoff.search.resources import MIN_RUNG_ROWS
from cookoff.search.space import Sampler, Space
from cookoff.search_cv.runner import SearchRunner
from cookoff.search_cv.task import CVSplit, SearchTask
from cookoff.search_cv.trials import TrialHistory

DEFAULT_SCOUT_TRIALS = 8
MIN_SCOUT_TRIALS = 3
MAX_SCOUT_TRIALS = 100
# Among 8 trials, a rank correlation this high occurs by chance with a probability of about 3%.
_MIN_RANK_CORRELATION = 0.7
# The scout starts at 1/64 of the maximum resource.
_N_HALVINGS = 6


@dataclass(frozen=True)
class ScoutReport:
    """The result of `ASHASearchCV.scout`. Print it for a summary.

    Losses are negated scores, so lower is better.

    Attributes
    ----------
    resource : str
        The name of the resource.
    amounts : list of int
        The increasing amounts of the resource that were evaluated, up to the maximum.
    settings : list of dict
        The hyperparameters of the trials that reached the maximum.
    losses : ndarray of shape (len(settings), len(amounts))
        The learning curves of those trials.
    agreement : ndarray of shape (len(amounts),)
        The Spearman correlation between the losses at each amount and those at the maximum.
    min_resource : int
        The first amount from which `agreement` stays at 0.7 or above.
    spread : ndarray of shape (n_trials,)
        The sorted losses at `min_resource`, of those trials and of additional ones.
    """

    resource: str
    amounts: list[int]
    settings: list[dict[str, Any]]
    losses: np.ndarray
    agreement: np.ndarray
    min_resource: int
    spread: np.ndarray

    def __str__(self) -> str:
        lines = [f"{self.resource:>14}  rank correlation with the final losses"]
        for amount, correlation in zip(self.amounts, self.agreement, strict=True):
            marker = "  <- min_resource" if amount == self.min_resource else ""
            lines.append(f"{amount:>14,}  {correlation:5.2f}{marker}")
        best, median, worst = np.quantile(self.spread, [0, 0.5, 1])
        lines.append(
            f"Losses of {len(self.spread)} trials at min_resource: "
            f"best {best:.4g}, median {median:.4g}, worst {worst:.4g}"
        )
        return "\n".join(lines)

    def plot(self, ax: Any = None) -> Any:
        """Plot the learning curves, and the distribution of the losses at `min_resource`.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, default=None
            The axes to draw on. If None, the current axes.

        Returns
        -------
        ax : matplotlib.axes.Axes
            The axes with the plot.
        """
        if ax is None:
            ax = plt.gca()
        ax.plot(self.amounts, self.losses.T, marker=".", linewidth=1)
        ax.axvline(self.min_resource, color="grey", linestyle=":", label="min_resource")
        x = np.full(len(self.spread), self.min_resource)
        ax.scatter(x, self.spread, marker="_", color="black", label="losses at min_resource")
        ax.set_xscale("log")
        ax.set_xticks(self.amounts, map(str, self.amounts))
        ax.minorticks_off()
        ax.set(xlabel=self.resource, ylabel="validation loss")
        ax.legend()
        return ax


class ScoutError(ValueError):
    """Too few of the scout's trials reached the maximum resource to compute a rank correlation."""


def run_scout(
    task: SearchTask,
    space: Space,
    runner: SearchRunner,
    max_resource: int,
    n_full_trials: int = DEFAULT_SCOUT_TRIALS,
    n_total_trials: int = 0,
    timeout_seconds: float | None = None,
) -> ScoutReport:
    """Compare the ranking at each amount with the final one.

    Comparing consecutive rankings would not do: early ones can be stable and still wrong, since
    the highest learning rate leads for a while.
    """
    min_amount = min(max_resource, MIN_RUNG_ROWS) if task.has_row_resource else 1
    amounts = sorted({max(min_amount, max_resource >> n) for n in range(_N_HALVINGS + 1)})
    task = replace(task, rungs=tuple(amounts), options=SchedulerOptions())
    sampler = Sampler(space, task.seed)
    n_trials = min(max(n_full_trials, n_total_trials), space.size or MAX_SCOUT_TRIALS)
    params = [(number, sampler.settings(number)) for number in range(n_trials)]

    trials = runner.train_all_rungs(task, dict(params[:n_full_trials]), timeout_seconds).values()
    completed = [trial for trial in trials if trial.get_status(task) is TrialStatus.COMPLETED]
    if len(completed) < MIN_SCOUT_TRIALS:
        cause = next((f" The first failure: {trial.error}" for trial in trials if trial.error), "")
        raise ScoutError(
            f"The scout needs {MIN_SCOUT_TRIALS} trials that train from {task.resource}="
            f"{amounts[0]} to {max_resource}, and had {len(completed)}. Set min_resource to a "
            f"number.{cause}"
        )
    losses = np.array([[_get_loss(trial, amount) for amount in amounts] for trial in completed])
    agreement = np.array([_compute_rank_correlation(column, losses[:, -1]) for column in losses.T])
    low_indices = np.flatnonzero(agreement < _MIN_RANK_CORRELATION)
    index = low_indices[-1] + 1 if len(low_indices) else 0

    min_resource, sampled_losses = amounts[index], list(losses[:, index])
    if extra_params := dict(params[n_full_trials:]):
        trials = runner.train_all_rungs(replace(task, rungs=(min_resource,)), extra_params).values()
        sampled_losses += [_get_loss(trial, min_resource) for trial in trials if trial.succeeded]
    settings = [trial.params for trial in completed]
    return ScoutReport(
        task.resource, amounts, settings, losses, agreement, min_resource, np.sort(sampled_losses)
    )


def sample_training_rows(task: SearchTask, fraction: float) -> SearchTask:
    """Return `task` with a random `fraction` of each fold's training rows."""
    rng = np.random.default_rng(task.seed)
    folds = []
    for train, validation in task.folds:
        indices = rng.choice(len(train), max(1, round(fraction * len(train))), replace=False)
        folds.append(CVSplit(train[np.sort(indices)], validation))
    return replace(task, folds=folds)


def _get_loss(trial: TrialHistory, amount: int) -> float:
    """A trial that stopped early, before `amount`, keeps its last loss."""
    return -next(score for resource, score in reversed(trial.curve) if resource <= amount)


def _compute_rank_correlation(losses: np.ndarray, final_losses: np.ndarray) -> float:
    if np.ptp(final_losses) == 0:
        return 1.0
    if np.ptp(losses) == 0:
        return 0.0
    return float(np.corrcoef(rankdata(losses), rankdata(final_losses))[0, 1])


@dataclass(frozen=True)
class AuditedTrial:
    """An eliminated trial that `ASHASearchCV.audit` has trained with the maximum resource.

    Attributes
    ----------
    trial : int
        The trial number.
    params : dict
        The parameters that rebuild its best model, as in `ASHASearchCV.best_params_`.
    eliminated_at : int
        The amount of the resource at which the search eliminated it.
    full_score : float
        Its best validation score up to the maximum resource. NaN if it failed.
    """

    trial: int
    params: dict[str, Any]
    eliminated_at: int
    full_score: float


@dataclass(frozen=True)
class AuditReport:
    """The result of `ASHASearchCV.audit`. Print it for a summary.

    Attributes
    ----------
    winner_score : float
        The score of the search's best trial, on the same folds as the audited trials.
    trials : list of AuditedTrial
        The audited trials, best first.
    n_eliminated : int
        The number of eliminated trials from which those were sampled.
    scheduling_share : float
        The fraction of the search time that was spent on scheduling.
    """

    winner_score: float
    trials: list[AuditedTrial]
    n_eliminated: int
    scheduling_share: float

    @property
    def slow_starters(self) -> list[AuditedTrial]:
        """The audited trials whose `full_score` is above `winner_score`."""
        return [trial for trial in self.trials if trial.full_score > self.winner_score]

    def __str__(self) -> str:
        lines = [
            f"Trained {len(self.trials)} of {self.n_eliminated} eliminated trials in full. "
            f"{len(self.slow_starters)} beat the winner's score of {self.winner_score:.4g}."
        ]
        lines += [
            f"  trial {t.trial}, dropped at {t.eliminated_at}: {t.full_score:.4g} with {t.params}"
            for t in self.slow_starters
        ]
        lines.append(f"Scheduling took {self.scheduling_share:.1%} of the search's time.")
        return "\n".join(lines)


def run_audit(
    task: SearchTask,
    runner: SearchRunner,
    trials: list[TrialHistory],
    best_trial: TrialHistory,
    n_trials: int,
    scheduling_share: float,
) -> AuditReport:
    others = (trial for trial in trials if trial is not best_trial)
    eliminated = [trial for trial in others if trial.get_status(task) is TrialStatus.ELIMINATED]
    order = np.random.default_rng(task.seed).permutation(len(eliminated))
    sample = [eliminated[index] for index in order[:n_trials]]
    # The best trial runs again too, since a splitter without a seed gives other folds each time.
    params_by_trial = {trial.number: trial.params for trial in (best_trial, *sample)}
    options = SchedulerOptions(eval_interval=task.options.eval_interval)
    retrained = runner.train_all_rungs(replace(task, options=options), params_by_trial)
    winner = retrained[best_trial.number]
    if not winner.succeeded:
        raise ValueError(f"The best trial failed with the maximum resource: {winner.error}")
    audited = [
        AuditedTrial(
            trial.number,
            retrained[trial.number].get_best_params(task),
            trial.progress.resource,
            retrained[trial.number].score,
        )
        for trial in sample
    ]
    audited.sort(key=lambda trial: math.inf if math.isnan(trial.full_score) else -trial.full_score)
    return AuditReport(winner.score, audited, len(eliminated), scheduling_share)


@dataclass(frozen=True)
class StabilityReport:
    """The result of `ASHASearchCV.stability`. Print it for a summary.

    Attributes
    ----------
    seeds : list of int
        The `random_state` of each repetition.
    winners : list of dict
        The best hyperparameters of each repetition, without the resource.
    scores : ndarray of shape (n_seeds,)
        The `best_score_` of each repetition.
    """

    seeds: list[int]
    winners: list[dict[str, Any]]
    scores: np.ndarray

    @property
    def agreement(self) -> float:
        """The fraction of the repetitions that selected the most frequent hyperparameters."""
        return max(Counter(map(repr, self.winners)).values()) / len(self.winners)

    def __str__(self) -> str:
        lines = [
            f"Best score over {len(self.seeds)} seeds: {self.scores.mean():.4g} "
            f"± {self.scores.std(ddof=1):.2g}. "
            f"The most frequent winner won {self.agreement:.0%} of them."
        ]
        for name in sorted(set().union(*self.winners)):
            values = [winner[name] for winner in self.winners if name in winner]
            if all(isinstance(value, float) for value in values):
                summary = f"{min(values):.3g} to {max(values):.3g}, median {np.median(values):.3g}"
            else:
                counts = Counter(map(repr, values)).most_common()
                summary = ", ".join(f"{value} ({count}×)" for value, count in counts)
            lines.append(f"  {name}: {summary}")
        return "\n".join(lines)
