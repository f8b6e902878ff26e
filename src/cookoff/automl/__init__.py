"""The one pipeline behind `AutoRegressor` and `cookoff fit`. Start reading at `pipeline.py`."""

from cookoff.automl.budget import Clock
from cookoff.automl.config import FitConfig, HoldoutConfig
from cookoff.automl.data.dataset import Dataset
from cookoff.automl.data.holdout import Holdout, split_holdout
from cookoff.automl.pipeline import check_dataset, fit_model
from cookoff.automl.refit import TargetRows, describe_degradation, refit_targets
from cookoff.automl.strategies import Retrain, Search
from cookoff.automl.targets import (
    TargetFit,
    describe_covered_targets,
    fit_targets,
    get_fitted_models,
    plan_targets,
)
from cookoff.automl.warm_up import start_clock, warm_up

__all__ = [
    "Clock",
    "Dataset",
    "FitConfig",
    "Holdout",
    "HoldoutConfig",
    "Retrain",
    "Search",
    "TargetFit",
    "TargetRows",
    "check_dataset",
    "describe_covered_targets",
    "describe_degradation",
    "fit_model",
    "fit_targets",
    "get_fitted_models",
    "plan_targets",
    "refit_targets",
    "split_holdout",
    "start_clock",
    "warm_up",
]
