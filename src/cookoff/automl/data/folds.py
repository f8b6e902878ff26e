"""The numbers of rows, folds and threads per job that the time and the memory allow."""

import math

import numpy as np

from cookoff.automl.config import FitConfig
from cookoff.families.registry import FAMILIES
from cookoff.machine import get_total_memory
from cookoff.search.executors import count_cores
from cookoff.splits.splitter import Fold, Splitter

#: The fraction of the total memory for feature matrices, and of the free memory for running jobs.
MEMORY_FRACTION = 0.35
# For one fold's rows, feature matrices and bins.
_BYTES_PER_CELL = 120
# Beyond this, more training on fewer rows gives the lower loss.
_CELLS_PER_SECOND = 2_000_000
_MIN_SAMPLE_ROWS = 500
_MIN_SAMPLE_TIMES = 8

# The time to train one fold model to convergence. Columns beyond the limit add little to it.
_FOLD_SECONDS_PER_CELL = 1.3e-6
_MAX_FULL_COST_COLUMNS = 20
# Leaves time for a few such models after the search among cheap ones.
_FOLDS_BUDGET_FRACTION = 0.3
# More folds would hardly add training rows or, with `time`, would train on too short a history.
_MAX_FOLDS, _MAX_TEMPORAL_FOLDS = 8, 3
# Enough to rank trials. Further rows are more useful for training.
_VALIDATION_ROWS, _VALIDATION_GROUPS = 8_000, 30
# Rows that are close in time are correlated, so more are needed.
_TEMPORAL_VALIDATION_ROWS, _TEMPORAL_HOLDOUT_FRACTIONS = 40_000, (0.05, 0.2)
# A merged fold holds out the first over sqrt(seconds) of the rows, and at most the second: kernel
# parameters and target encodings are learned from the other rows only.
_MERGED_FRACTION_SCALE, _MAX_MERGED_FRACTION = 0.85, 0.37

# Each divides `_MAX_FOLDS`.
_JOB_THREAD_COUNTS = (8, 4, 2)
_MAX_UNUSED_CORE_FRACTION = 0.15


def get_max_cells() -> float:
    """Return how many cells fit in memory: the total, not the free, so that fits are repeatable."""
    return MEMORY_FRACTION * get_total_memory() / _BYTES_PER_CELL


def count_job_threads(config: FitConfig) -> int:
    """Return the maximum number of threads per job, with which more cores train larger models.

    It is 1 without a time budget, where a seed must give the same model on any machine, and with
    a user-defined family, which may hold the GIL or start threads itself.
    """
    if config.time_budget is None or any(FAMILIES.get(f.name) is not f for f in config.families):
        return 1
    total_cores, worker_cores = count_cores(config.executor, config.n_jobs)
    for n_threads in _JOB_THREAD_COUNTS:
        fills_worker = worker_cores % n_threads <= _MAX_UNUSED_CORE_FRACTION * worker_cores
        # With fewer jobs than threads per job, a slow first job would delay the whole search.
        if fills_worker and n_threads <= min(worker_cores, total_cores // n_threads):
            return n_threads
    return 1


def sample_rows(
    shape: tuple[int, int], splitter: Splitter, seconds: float | None, row_limit: float = math.inf
) -> np.ndarray:
    """Return as many rows as time and memory allow: the newest with `time`, else random ones."""
    n_rows, n_columns = shape
    rows = np.arange(n_rows)
    n_folds = (
        len(splitter.make_folds(n_rows)) if splitter.is_user_defined else splitter.n_folds or 1
    )
    max_cells = get_max_cells() / (n_folds + 1)  # One more for the matrix of all rows.
    if seconds is not None:
        max_cells = min(max_cells, seconds * _CELLS_PER_SECOND)
    max_rows = max(_MIN_SAMPLE_ROWS, int(min(max_cells / max(n_columns, 8), row_limit)))
    if n_rows <= max_rows:
        return rows
    if (time := splitter.time) is not None:
        newest = np.argpartition(time, -max_rows)[-max_rows:]
        if len(np.unique(time[newest])) >= _MIN_SAMPLE_TIMES:
            return np.sort(newest)
        # Temporal folds need several distinct times.
        rows = rows[time >= np.unique(time)[-_MIN_SAMPLE_TIMES:][0]]
    return np.sort(np.random.default_rng(splitter.seed).choice(rows, max_rows, replace=False))


def plan_folds(
    shape: tuple[int, int],
    splitter: Splitter,
    seconds: float,
    rarity: float = 1.0,
    n_threads: int = 1,
) -> list[Fold]:
    """Return all folds of a small table, and as many of a large one as `seconds` allow.

    A target with a high `rarity` needs more validation rows, and its models converge sooner. A job
    trains `n_threads` folds at a time.
    """
    n_rows = shape[0]
    if splitter.is_user_defined or splitter.n_folds:
        return [Fold(*map(np.sort, fold)) for fold in splitter.make_folds(n_rows)]
    n_used = count_affordable_folds(shape, n_threads * seconds * rarity ** (1 / 3))
    n_used -= n_used % min(n_threads, n_used)
    if splitter.time is not None and n_used == 1:
        fraction = np.clip(_TEMPORAL_VALIDATION_ROWS / n_rows, *_TEMPORAL_HOLDOUT_FRACTIONS)
        return [splitter.split_test_rows(n_rows, float(fraction))]
    if splitter.time is not None:
        return splitter.make_folds(n_rows, min(n_used, _MAX_TEMPORAL_FOLDS))
    n_folds = n_used
    if n_used < _MAX_FOLDS:
        n_folds = int(np.clip(n_rows * n_used / (_VALIDATION_ROWS * rarity), 10, 40))
    if splitter.groups is not None:
        # A few groups do not represent the others, however many rows they have.
        n_groups = int(splitter.groups.max()) + 1
        n_folds = int(np.clip(n_groups * n_used // _VALIDATION_GROUPS, min(5, n_folds), n_folds))
    return splitter.make_folds(n_rows, n_folds)[:n_used]


def count_affordable_folds(shape: tuple[int, int], seconds: float) -> int:
    n_rows, n_columns = shape
    cost_per_row = 4 + min(n_columns, _MAX_FULL_COST_COLUMNS) + n_columns / 5
    fold_seconds = n_rows * cost_per_row * _FOLD_SECONDS_PER_CELL
    within_time = _FOLDS_BUDGET_FRACTION * seconds / fold_seconds
    within_memory = get_max_cells() / (n_rows * n_columns) - 1
    return int(np.clip(min(within_time, within_memory), 1, _MAX_FOLDS))


def merge_folds(folds: list[Fold], n_rows: int, seconds: float) -> list[Fold]:
    """Return fewer folds with the same validation rows in order, or none if `seconds` suffice."""
    fraction = min(_MERGED_FRACTION_SCALE / seconds**0.5, _MAX_MERGED_FRACTION)
    batch_size = round(fraction * n_rows / max((len(fold.valid) for fold in folds), default=1))
    if min(batch_size, len(folds)) < 2:
        return []
    batches = np.array_split(np.arange(len(folds)), -(-len(folds) // batch_size))
    merged = (np.concatenate([folds[index].valid for index in batch]) for batch in batches)
    return [Fold(np.delete(np.arange(n_rows), valid), valid) for valid in merged]


def describe_folds(splitter: Splitter, folds: list[Fold], n_rows: int) -> str:
    n_validation_rows = sum(len(fold.valid) for fold in folds)
    text = "One holdout" if len(folds) == 1 else f"{len(folds)} folds"
    text += f" scored {n_validation_rows:,} of the {n_rows:,} training rows"
    if splitter.is_user_defined:
        return f"{text}, as the given splitter chose."
    rules = ["each later than the rows that its model trained on"] * (splitter.time is not None)
    rules += ["with each group on one side"] * (splitter.groups is not None)
    return f"{text}, {' and '.join(rules) or 'drawn at random'}."
