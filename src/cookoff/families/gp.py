"""The Gaussian process family: a learned kernel, solved exactly or by local experts.

The resource is the number of optimizer steps. The number of rows and the expert size grow with it.
"""

import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from cookoff.families.base import Capability, Cost, Fit, Params, Shape, Task
from cookoff.kernels.expert_fitting import OVERLAP, fit_experts, hash_positions, warm_up
from cookoff.kernels.mixture import Grid
from cookoff.kernels.mixture_gradient import ParameterLayout
from cookoff.kernels.mixture_learning import GridRows, LearnedMixture, learn_mixture
from cookoff.kernels.predictors import Experts
from cookoff.search.jobs import JobStoppedError

# A smooth term for the trend, rough terms for local detail, and Laplace for steps along a column.
_KERNEL_SUMS = [
    "rbf+matern12+laplace",
    "rbf+matern32+matern12+laplace",
    "rbf+rbf+matern32+matern12+laplace+laplace",
    "matern52+laplace+laplace",
]
_PORTFOLIO = [
    {"kernels": _KERNEL_SUMS[0], "hidden_units": 0, "uneven": True, "regularisation": 1.0},
    {"kernels": _KERNEL_SUMS[1], "hidden_units": 32, "uneven": True, "regularisation": 2.0},
    {"kernels": _KERNEL_SUMS[2], "hidden_units": 0, "uneven": True, "regularisation": 1.0},
    {"kernels": _KERNEL_SUMS[3], "hidden_units": 0, "uneven": False, "regularisation": 1.0},
]
# With fewer rows, a hidden layer overfits, and so do input-dependent amplitudes ("uneven").
_MIN_HIDDEN_LAYER_ROWS, _MIN_UNEVEN_ROWS_PER_COLUMN = 5000, 30
# The learning rate for 150 steps, and the exponent by which it falls with the number of steps.
_LEARNING_RATE, _RATE_EXPONENT = 0.13, 0.2
# A batch that consists of duplicate rows carries no information on the length scales.
_MAX_DUPLICATES = 8
# Enough steps to rank the columns. The scales of a full fit serve other kernels no better.
_SCALING_STEPS = 60
#: The duration of the first `get_column_scales` call on a table.
SCALING_SECONDS = 0.035
# The sample sizes for measuring the column scales, and for ranking the columns of a wide table.
_SCALING_ROWS, _RANKING_CELLS = 128, 4_000_000
# The time of a step grows with the columns, and more length scales are poorly estimated.
_MAX_COLUMNS = 96
# The speed of the nominal core in float32.
_FLOPS = 1.1e11
# Many small batches approach the optimum fastest, and large ones refine it best.
_MIN_BATCH_ROWS, _MAX_BATCH_ROWS = 160, 768
# The expert size determines the cost of a prediction, and the row count the size of the file.
_EXPERT_SIZES = (1536, 1152, 896, 704, 512, 384, 256)
_MAX_EXACT_ROWS, _MAX_ROWS = 4000, 400_000
# Per row in all batches: rows for the experts, and rows from which the batches are drawn.
_ROWS_PER_VISIT, _LEARNING_ROWS_PER_VISIT = 2.5, 0.6
# On a small table, the kernel is fine-tuned on the validation rows for this fraction of the steps.
# A run with fewer steps was already cut for time, and skips that.
_MAX_FINE_TUNING_ROWS, _FINE_TUNING_FRACTION, _MIN_STEPS_TO_FINE_TUNE = 2500, 0.35, 80


class GaussianProcessFamily:
    name = "gp"
    view = "dense"
    scores_itself = False
    capabilities = frozenset({Capability.LEAVE_ONE_OUT, Capability.HOMOSCEDASTIC})
    prior_share = 0.3
    resource_name = "steps"
    warm_up = staticmethod(warm_up)

    def portfolio(self, shape: Shape) -> list[Params]:
        first, second, *others = _PORTFOLIO
        if shape.rows < _MIN_HIDDEN_LAYER_ROWS:
            second = second | {"hidden_units": 0, "uneven": False}
        if shape.rows + shape.validation_rows < _MIN_UNEVEN_ROWS_PER_COLUMN * shape.columns:
            first = first | {"uneven": False}
        return [first, second, *others]

    def space(self, shape: Shape) -> Params:
        return {
            "kernels": _KERNEL_SUMS,
            "hidden_units": [0] if shape.rows < _MIN_HIDDEN_LAYER_ROWS else [0, 32],
            "uneven": [True, False],
            "regularisation": ("loguniform", 1.0, 4.0),
        }

    def ladder(self, shape: Shape) -> list[int]:
        # The batch size grows with the steps. On few rows, long runs only overfit.
        n_rows = shape.rows + shape.validation_rows
        return [80, 200, 380] + [steps for steps in (650, 1100, 2500) if steps**2 < 15 * n_rows]

    def cost(self, shape: Shape, params: Params, resource: int) -> Cost:
        return _plan_fit(shape, params, resource).cost

    def fit(self, task: Task, params: Params, resource: int) -> Fit:
        return _GPTrainer(task, params, resource).fit()


def get_column_scales(task: Task) -> np.ndarray:
    """Return each column's weight in a distance, from a short fit on the training rows of `task`.

    Scales from another fold would leak the validation targets of `task`.
    """
    params = {"kernels": "matern32", "hidden_units": 0, "regularisation": 3.0}
    common_task = replace(task, seed=0, seconds=None)
    # Trials share `X`, but may differ in the target transform and the recency weights.
    key = "scales", zlib.crc32(task.y.tobytes()), zlib.crc32(task.weights.tobytes())
    return task.get_cached(
        key, lambda: _GPTrainer(common_task, params, _SCALING_STEPS).compute_scales()
    )


@dataclass(frozen=True)
class _GPPlan:
    """How a fit divides its time between learning the kernel and solving the experts."""

    shape: Shape
    n_kernels: int
    steps: int
    rows: int
    learning_rows: int
    expert_size: int

    @property
    def _columns(self) -> int:
        return min(self.shape.columns, _MAX_COLUMNS)

    @property
    def _pair_seconds(self) -> float:
        return self.n_kernels * (0.35 + 0.035 * self._columns) * 1e-9

    @property
    def _row_seconds(self) -> float:
        """The time to embed and project one row."""
        return (100 + 10 * self.n_kernels * self._columns) * 1e-9

    @property
    def fine_tuning_steps(self) -> int:
        n_valid = self.shape.validation_rows
        is_small = n_valid and self.shape.rows + n_valid <= _MAX_FINE_TUNING_ROWS
        has_time = self.steps >= _MIN_STEPS_TO_FINE_TUNE
        return int(_FINE_TUNING_FRACTION * self.steps) if is_small and has_time else 0

    @property
    def step_seconds(self) -> float:
        batch_rows = min(_get_batch_size(self.steps, 0.6), self.shape.rows)
        algebra = 3.5 * batch_rows**3 / _FLOPS + 3 * batch_rows**2 * self._pair_seconds
        searching = self.learning_rows * (1e-9 + 3 * self._row_seconds / max(self.steps, 60))
        return 2e-5 + 3e-6 * self._columns + algebra + searching

    @property
    def solve_seconds(self) -> float:
        size, is_exact = min(self.rows, self.expert_size), self.rows <= self.expert_size
        n_experts = 1 if is_exact else OVERLAP * self.rows / size
        per_expert = 3e-4 + size**3 / 3 / _FLOPS + 0.6 * size**2 * self._pair_seconds
        solve = n_experts * per_expert + self.rows * (self._row_seconds + 1.2e-9 * n_experts) + 1e-3
        n_valid = self.shape.validation_rows
        n_total = self.shape.rows + n_valid
        leave_one_out = is_exact * (size * n_valid / n_total) ** 3 / 3 / _FLOPS
        n_unused = n_valid * (1 - self.rows / n_total)
        predicting = n_unused * (size * self._pair_seconds + self._row_seconds)
        return (1 + bool(self.fine_tuning_steps)) * solve + leave_one_out + predicting

    @property
    def cost(self) -> Cost:
        seconds = (self.steps + self.fine_tuning_steps) * self.step_seconds + self.solve_seconds
        points = self.rows * (200 + 8 * self.n_kernels * self._columns)
        matrices = 8 * min(self.rows, 2 * self.expert_size) ** 2 + 20 * _MAX_BATCH_ROWS**2
        return Cost(seconds, points + matrices + 12 * self.shape.rows * self._columns)

    def shrink(self, max_solve_seconds: float, min_rows: int = 256) -> _GPPlan:
        """Reduce `expert_size`, and then `rows`, until solving takes `max_solve_seconds`."""
        plan = self
        for size in _EXPERT_SIZES:
            if plan.solve_seconds > max_solve_seconds and size < plan.expert_size:
                plan = min(plan, replace(plan, expert_size=size), key=lambda p: p.solve_seconds)
        while plan.solve_seconds > max_solve_seconds and plan.rows > min_rows:
            plan = replace(plan, rows=max(min_rows, plan.rows * 7 // 8))
        return plan


def _plan_fit(shape: Shape, params: Params, steps: int) -> _GPPlan:
    """Assume that the experts include the validation rows, which costs as much as predicting."""
    visits = steps * _get_batch_size(steps, 0.5)
    rows = min(shape.rows + shape.validation_rows, int(_ROWS_PER_VISIT * visits), _MAX_ROWS)
    learning_rows = min(rows, max(int(_LEARNING_ROWS_PER_VISIT * visits), 10_000))
    expert_size = _MAX_EXACT_ROWS if rows <= _MAX_EXACT_ROWS else _EXPERT_SIZES[0]
    plan = _GPPlan(shape, 1 + params["kernels"].count("+"), steps, rows, learning_rows, expert_size)
    # Solving may take as long as learning: larger experts gain as much as more steps.
    return plan.shrink(steps * plan.step_seconds, min_rows=rows)


def _get_batch_size(steps: int, progress: float) -> int:
    """Return the rows per batch at the fraction `progress` of a run of `steps`."""
    size = 192 * (steps / 120) ** 0.6 * (0.35 + 0.65 * progress)
    return int(min(max(size, _MIN_BATCH_ROWS), _MAX_BATCH_ROWS))


class _GPState(NamedTuple):
    steps: int
    kernel: LearnedMixture


class _GPTrainer:
    """One fit: learn the kernel, then solve the experts.

    With `task.can_train_on_valid`, the experts include the validation rows and predict them
    leave-one-out. To avoid leakage, those rows affect neither the columns nor the kernel before
    that. Predictions use a copy of the experts, so that no trial retains their cached points.
    """

    def __init__(self, task: Task, params: Params, steps: int) -> None:
        self._started = time.perf_counter()
        self._task, self._params, self._steps = task, params, steps
        n_valid = 0 if task.X_valid is None else len(task.X_valid)
        self._plan = _plan_fit(Shape(len(task.y), task.X.shape[1], n_valid), params, steps)
        self._rng = np.random.default_rng([task.seed, steps])
        self._steps_taken = 0

        columns = _select_columns(task)
        key = "grid", columns.tobytes(), task.can_train_on_valid
        self._grid, positions = task.get_cached(key, lambda: _fit_grid(task, columns))
        y, weights = task.y, task.weights
        if task.can_train_on_valid:
            y, weights = np.r_[y, task.y_valid], np.r_[weights, task.weights_valid]
        self._rows = GridRows(positions, y, weights)
        kernels = tuple(params["kernels"].split("+"))
        self._layout = ParameterLayout(
            self._grid, kernels, params["hidden_units"], heteroscedastic=params.get("uneven", False)
        )
        # Independent of the rung, so that a resumed fit keeps its prior and its row order.
        trial_rng = np.random.default_rng(task.seed)
        self._initial = LearnedMixture(self._layout.init_vector(trial_rng), np.ones(len(kernels)))
        self._order = trial_rng.permutation(len(y))

    def fit(self) -> Fit:
        task, state = self._task, self._task.state or _GPState(0, self._initial)
        fine_tuning_steps = self._plan.fine_tuning_steps * task.can_train_on_valid
        steps = max(self._steps - state.steps, self._steps // 4)
        kernel = self._learn_kernel(state.kernel, steps, len(task.y), fine_tuning_steps)
        state = _GPState(state.steps + self._steps_taken, kernel)
        plan = self._adjust_plan()
        experts, predictions = self._solve_experts(kernel, plan)
        if fine_tuning_steps:  # The validation rows are predicted, so they can no longer leak.
            tuned_kernel = self._learn_kernel(kernel, fine_tuning_steps, len(self._order))
            experts = self._solve_experts(tuned_kernel, plan)[0]
        nominal_seconds = self._steps_taken * plan.step_seconds + plan.solve_seconds
        details = {
            "steps": state.steps,
            "rows": min(plan.rows, len(self._order)),
            "experts": len(experts.centers),
            "noise": self._layout.get_noise_variance(kernel.vector),
            "work": nominal_seconds / self._plan.cost.seconds,
        }
        if task.X_valid is None:
            return Fit(experts, None, details, state)
        if not task.can_train_on_valid:
            predictions = replace(experts).predict(task.X_valid)
        return Fit(experts, predictions, details, state)

    def compute_scales(self) -> np.ndarray:
        """Return the RMS displacement in the kernel's space per unit change of each column."""
        vector, weights = self._learn_kernel(self._initial, self._steps, len(self._task.y))
        mixture = self._layout.build_mixture(vector)
        positions = self._rows.positions[self._order[:_SCALING_ROWS]]
        points = mixture.compute_layers(positions)
        differences = mixture.compute_layers(np.roll(positions, 1, axis=0)).warped - points.warped
        projections = mixture.shears + np.eye(positions.shape[1])
        squared_norms = np.ones(differences.shape[:2])
        squared_norms[: len(projections)] = (projections**2).sum(axis=1)
        displacements = weights @ (squared_norms * np.mean(differences**2, axis=2))
        scales = np.zeros(self._task.X.shape[1])
        scales[self._grid.columns] = np.sqrt(displacements / (points.inputs.var(axis=1) + 1e-6))
        return scales / scales.max() if scales.any() else scales + 1

    def _learn_kernel(
        self, start: LearnedMixture, steps: int, n_rows: int, later_steps: int = 0
    ) -> LearnedMixture:
        """Learn from the first `n_rows` rows, and reserve the time for `later_steps`."""
        rows = self._rows.take(self._order[self._order < n_rows][: self._plan.learning_rows])
        return learn_mixture(
            self._layout,
            self._initial.vector,
            start,
            _limit_duplicates(rows),
            self._iterate_schedule(steps, later_steps),
            self._rng,
            self._params["regularisation"],
        )

    def _iterate_schedule(self, steps: int, later_steps: int) -> Iterator[tuple[float, int]]:
        """Yield each step's learning rate and batch size. A time limit speeds up the decay."""
        rate = _LEARNING_RATE * (150 / max(self._steps, 30)) ** _RATE_EXPONENT
        started, time_limit = time.perf_counter(), np.inf
        if self._task.seconds is not None:
            seconds = steps * self._plan.step_seconds
            later_seconds = later_steps * self._plan.step_seconds + self._plan.solve_seconds
            time_limit = 0.9 * self._remaining_seconds * seconds / (seconds + later_seconds) + 1e-9
        for step in range(steps):
            self._raise_if_cancelled()
            progress = max(step / steps, (time.perf_counter() - started) / time_limit)
            if progress >= 1:
                return
            self._steps_taken += 1
            yield rate * (1 - progress), _get_batch_size(self._steps, progress)

    def _adjust_plan(self) -> _GPPlan:
        """Shrink the plan if the steps so far were slower than it assumes."""
        if self._task.seconds is None:
            return self._plan
        expected_seconds = max(self._steps_taken, 1) * self._plan.step_seconds
        runtime_ratio = min((time.perf_counter() - self._started) / expected_seconds, 4.0)
        return self._plan.shrink(0.8 * self._remaining_seconds / max(runtime_ratio, 0.8))

    def _solve_experts(self, kernel: LearnedMixture, plan: _GPPlan) -> tuple[Experts, np.ndarray]:
        """Return the experts, and predictions for the validation rows that `_rows` includes."""
        ranks = np.empty_like(self._order)
        ranks[self._order] = np.arange(len(ranks))
        valid = slice(len(self._task.y), None)
        is_used, predictions = ranks[valid] < plan.rows, np.empty(len(ranks[valid]))
        experts, predictions[is_used] = fit_experts(
            self._grid,
            self._layout.build_mixture(kernel.vector),
            self._layout.get_noise_variance(kernel.vector),
            kernel.weights,
            self._rows.take(self._order[: plan.rows]),
            plan.expert_size,
            ranks[valid][is_used],
            self._rng,
            self._raise_if_cancelled,
        )
        unused_positions = self._rows.positions[valid][~is_used]
        predictions[~is_used] = replace(experts).predict_positions(unused_positions)
        return experts, predictions

    @property
    def _remaining_seconds(self) -> float:
        return max((self._task.seconds or 0.0) - (time.perf_counter() - self._started), 0.0)

    def _raise_if_cancelled(self) -> None:
        if self._task.is_cancelled():
            raise JobStoppedError


def _fit_grid(task: Task, columns: np.ndarray) -> tuple[Grid, np.ndarray]:
    matrices = [task.X]
    if task.can_train_on_valid and task.X_valid is not None:
        matrices.append(task.X_valid)
    grid = Grid.fit(matrices, columns)
    return grid, np.vstack([grid.locate_rows(X) for X in matrices])


def _select_columns(task: Task) -> np.ndarray:
    """Return the `_MAX_COLUMNS` columns whose value or magnitude correlates most with `y`."""
    if task.X.shape[1] <= _MAX_COLUMNS:
        return np.arange(task.X.shape[1])
    rows = slice(None, None, -(-task.X.size // _RANKING_CELLS))
    X, y = task.X[rows], task.y[rows] - task.y[rows].mean()
    scores = sum((y @ values / (values.std(axis=0) + 1e-9)) ** 2 for values in (X, np.abs(X)))
    return np.sort(np.argsort(-scores, kind="stable")[:_MAX_COLUMNS])


def _limit_duplicates(rows: GridRows) -> GridRows:
    keys = hash_positions(rows.positions)
    order = np.argsort(keys, kind="stable")
    keys, keep_mask = keys[order], np.ones(len(keys), bool)
    keep_mask[order[_MAX_DUPLICATES:]] = keys[_MAX_DUPLICATES:] != keys[:-_MAX_DUPLICATES]
    return rows.take(keep_mask)
