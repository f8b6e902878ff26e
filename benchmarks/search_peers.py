"""Ways to tune gradient boosting. Each has two workers, one holdout and a refit."""

import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import optuna
from joblib import Parallel, delayed
from optuna.storages.journal import JournalFileBackend, JournalStorage
from scipy.stats import loguniform, uniform
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.experimental import enable_halving_search_cv  # noqa: F401
from sklearn.model_selection import (
    GridSearchCV,
    HalvingRandomSearchCV,
    RandomizedSearchCV,
    ShuffleSplit,
)

from cookoff import ASHASearchCV, BoostedTreesRegressor

WORKER_COUNT, TRIAL_COUNT = 2, 81
RUNGS, DEPTHS = [50, 150, 500], [3, 5, 7, 9]
SPACE = {
    "learning_rate": loguniform(0.01, 0.3),
    "max_depth": DEPTHS,
    "min_samples_split": uniform(0.01, 0.09),
    "subsample": uniform(0.7, 0.3),
    "max_features": uniform(0.5, 0.5),
}
GRID = {
    "learning_rate": [0.01, 0.055, 0.3],
    "max_depth": [3, 5, 9],
    "min_samples_split": [0.01, 0.055, 0.1],
    "subsample": [0.7, 0.85, 1.0],
    "max_features": [0.5, 1.0],
}


def make_booster(seed: int, **params: Any) -> GradientBoostingRegressor:
    return GradientBoostingRegressor(n_estimators=RUNGS[-1], random_state=seed, **params)


def make_holdout(seed: int) -> ShuffleSplit:
    return ShuffleSplit(n_splits=1, test_size=0.25, random_state=seed)


def make_search(kind: type, seed: int, estimator: Any = None, **arguments: Any) -> Any:
    if kind is not GridSearchCV:
        arguments["random_state"] = seed
    return kind(
        make_booster(seed) if estimator is None else estimator,
        GRID if kind is GridSearchCV else SPACE,
        cv=make_holdout(seed),
        scoring="neg_mean_squared_error",
        n_jobs=WORKER_COUNT,
        **arguments,
    )


make_asha = partial(make_search, ASHASearchCV, rungs=RUNGS, n_initial_configs=TRIAL_COUNT)


def make_asha_with_cookoff_trees(seed: int) -> ASHASearchCV:
    return make_asha(seed, BoostedTreesRegressor(min_samples_leaf=1, random_state=seed))


class OptunaSearch:
    """Runs in processes that share a journal, since Optuna's `n_jobs` contends for the GIL."""

    def __init__(self, seed: int, *, use_pruner: bool) -> None:
        self.seed, self.use_pruner = seed, use_pruner

    def fit(self, X: np.ndarray, y: np.ndarray) -> GradientBoostingRegressor:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        with tempfile.TemporaryDirectory() as directory:
            path = f"{directory}/journal"
            storage = JournalStorage(JournalFileBackend(path))
            study = optuna.create_study(study_name="search", storage=storage)
            jobs = (delayed(self._run_worker)(path, X, y, index) for index in range(WORKER_COUNT))
            Parallel(WORKER_COUNT)(jobs)
            return make_booster(self.seed, **study.best_params).fit(X, y)

    def _run_worker(self, path: str, X: np.ndarray, y: np.ndarray, worker_index: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        train, valid = next(make_holdout(self.seed).split(X))

        def evaluate_trial(trial: optuna.Trial) -> float:
            model = make_booster(
                self.seed,
                warm_start=True,
                learning_rate=trial.suggest_float("learning_rate", 0.01, 0.3, log=True),
                max_depth=trial.suggest_categorical("max_depth", DEPTHS),
                min_samples_split=trial.suggest_float("min_samples_split", 0.01, 0.1),
                subsample=trial.suggest_float("subsample", 0.7, 1),
                max_features=trial.suggest_float("max_features", 0.5, 1),
            )
            for tree_count in RUNGS if self.use_pruner else RUNGS[-1:]:
                model.set_params(n_estimators=tree_count).fit(X[train], y[train])
                loss = float(np.mean((model.predict(X[valid]) - y[valid]) ** 2))
                if tree_count < RUNGS[-1]:
                    trial.report(loss, tree_count)
                    if trial.should_prune():
                        raise optuna.TrialPruned
            return loss

        sampler = optuna.samplers.RandomSampler if self.use_pruner else optuna.samplers.TPESampler
        study = optuna.load_study(
            study_name="search",
            storage=JournalStorage(JournalFileBackend(path)),
            sampler=sampler(seed=WORKER_COUNT * self.seed + worker_index),
            pruner=optuna.pruners.SuccessiveHalvingPruner(RUNGS[0], reduction_factor=3),
        )
        limit = optuna.study.MaxTrialsCallback(TRIAL_COUNT if self.use_pruner else 30, states=None)
        study.optimize(evaluate_trial, callbacks=[limit])


#: Each takes a seed. The result of its `fit` predicts.
SEARCHES: dict[str, Callable[[int], Any]] = {
    "GridSearchCV": partial(make_search, GridSearchCV),
    "RandomizedSearchCV": partial(make_search, RandomizedSearchCV, n_iter=50),
    "OptunaTPE": partial(OptunaSearch, use_pruner=False),
    "OptunaHalving": partial(OptunaSearch, use_pruner=True),
    # It multiplies by exactly 3, so its top rung has 450 trees.
    "HalvingRandomSearchCV": partial(
        make_search,
        HalvingRandomSearchCV,
        n_candidates=TRIAL_COUNT,
        resource="n_estimators",
        min_resources=RUNGS[0],
        max_resources=RUNGS[-1],
        return_train_score=False,
    ),
    "ASHASearchCV": make_asha,
    "ASHASearchCV+BoostedTreesRegressor": make_asha_with_cookoff_trees,
}


def start_workers() -> None:
    """Start each library's worker processes and load compiled code, outside any timing."""
    X = np.random.default_rng(0).random((200, 3))
    for search in (make_asha(0), make_asha_with_cookoff_trees(0)):
        search.set_params(rungs=[2, 4], n_initial_configs=6).fit(X, X[:, 0])
    jobs = (delayed(make_holdout)(seed) for seed in range(16))
    Parallel(WORKER_COUNT, batch_size=1)(jobs)
