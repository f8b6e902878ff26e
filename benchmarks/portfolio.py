"""Learn a family's first configurations from out-of-fold predictions on many tables."""

from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks.runner import Options, Rows
from benchmarks.tables import Split, load_splits
from cookoff import make_sampler
from cookoff.automl.config import FitConfig
from cookoff.automl.data.dataset import Dataset
from cookoff.automl.data.preparation import prepare_table
from cookoff.automl.ensemble.selection import select_squared_error_weights
from cookoff.automl.search.trial import TrialDetails, TrialPlan, run_trial
from cookoff.families.base import Shape
from cookoff.families.registry import FAMILIES
from cookoff.search.jobs import Job

_CANDIDATE_COUNT, _PORTFOLIO_SIZE = 40, 6
_PARTNER_FAMILIES = "boosting", "network"
_TYPICAL_SHAPE = Shape(10_000, 15, 1000)
# Results are reported on the split of seed 0.
_SPLIT_SEED = 1
# It determines the rows and folds.
_PLANNED_SECONDS = 1.5


def measure_portfolio(options: Options) -> Rows:
    """Select the portfolio of boosting, or of the family in --variants. --cache keeps residuals.

    The first selection is the best alone. Each later one adds most to an ensemble of the earlier
    ones and the other families.
    """
    family = FAMILIES[options.variants[0] if options.variants else "boosting"]
    sampler = make_sampler(family.space(_TYPICAL_SHAPE), 0, "sobol")
    trials = [(family.name, sampler.settings(index)) for index in range(_CANDIDATE_COUNT)]
    for name in _PARTNER_FAMILIES:
        if name != family.name:
            trials.append((name, FAMILIES[name].portfolio(_TYPICAL_SHAPE)[0]))

    grams = []
    for split in load_splits(replace(options, seeds=[_SPLIT_SEED])):
        path = options.cache and options.cache / f"{family.name}-{split.name}.npy"
        residuals = np.load(path) if path and path.exists() else _compute_residuals(split, trials)
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            np.save(path, residuals)
        grams.append(residuals @ residuals.T)

    def compute_mean_log_rmse(indices: list[int]) -> float:
        blocks = [gram[np.ix_(indices, indices)] for gram in grams]
        weights = [select_squared_error_weights(block, _TYPICAL_SHAPE[2]) for block in blocks]
        return np.mean([np.log(w @ b @ w) / 2 for w, b in zip(weights, blocks, strict=True)])

    selected: list[int] = []
    best = compute_mean_log_rmse(list(range(len(trials))))
    for _ in range(_PORTFOLIO_SIZE):
        partners = list(range(_CANDIDATE_COUNT, len(trials))) if selected else []
        scores = {
            index: compute_mean_log_rmse([*partners, *selected, index])
            for index in range(_CANDIDATE_COUNT)
            if index not in selected
        }
        selected.append(index := min(scores, key=scores.__getitem__))
        yield str(trials[index][1]), {"RMSE / ensemble of all": np.exp(scores[index] - best)}


def _compute_residuals(split: Split, trials: list[tuple[str, dict[str, Any]]]) -> np.ndarray:
    """Return one row of validation residuals for each trial, at its second rung."""
    dataset = Dataset.from_arguments(split.X_train, split.y_train)
    data, rows = prepare_table(dataset, FitConfig(time_budget=_PLANNED_SECONDS)).data, []
    for name, params in trials:
        plan = TrialPlan(0, 2)
        for resource in FAMILIES[name].ladder(data.get_shape(FAMILIES[name], 0))[:2]:
            job = Job(0, 0, resource, {"formulas": True} | params, name, plan.to_json())
            result = run_trial(data, job, None, lambda: False)
            fold_details = TrialDetails.from_json(result.details).fold_details
            plan = TrialPlan(0, 2, previous_details=fold_details)
        rows.append(result.payload.predictions[:, 0] - data.y_valid_standardized)
    return np.array(rows)
