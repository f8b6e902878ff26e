"""The smoother and support vector families. The resource of both is the number of rows."""

from functools import cache
from time import perf_counter
from typing import Any

import numpy as np
lazy from sklearn.svm import SVR

from cookoff.families.base import Cost, Fit, Params, Shape, Task
from cookoff.families.gp import SCALING_SECONDS, get_column_scales
from cookoff.kernels.expert_fitting import warm_up
from cookoff.kernels.functions import KERNELS, as_points, compute_covariance
from cookoff.kernels.local_fit import count_moments
from cookoff.kernels.predictors import MAX_SMOOTHER_COLUMNS, ExpansionPredictor, SmootherPredictor
from cookoff.search.jobs import JobStoppedError

# A column whose scale is below this fraction of the largest has no effect on distances.
_MIN_RELATIVE_SCALE = 0.02
# The model file stores all of a smoother's rows.
_MAX_SMOOTHER_ROWS = 100_000
# The number of rows that are predicted between two checks of the deadline.
_BATCH_ROWS = 1024
# libsvm cannot be interrupted. With a precomputed kernel, an iteration takes a fixed time per row,
# so these two limits bound the call.
_MAX_SVR_ROWS, _ITERATIONS_PER_ROW = 4000, 4
# The time to build and solve the kernel matrix, per pair of rows.
_SECONDS_PER_PAIR = 4e-8
# Each column slows every prediction, and the model file stores it for each support vector.
_MAX_SVR_COLUMNS = 48


class SmootherFamily:
    """Local constant or local linear regression over the nearest neighbors."""

    name = "smoother"
    view = "dense"
    # Leave-one-out predictions would leak, since the column scales depend on all targets.
    scores_itself = False
    prior_share = 0.02
    resource_name = "rows"

    def portfolio(self, shape: Shape) -> list[Params]:
        return [
            {"degree": 1, "window": 1.0, "ridge": 0.01},
            {"degree": 0, "window": 0.7, "ridge": 0.01},
        ]

    def space(self, shape: Shape) -> Params:
        return {
            "degree": [0, 1, 1],
            "window": ("loguniform", 0.3, 3.0),
            "ridge": ("loguniform", 1e-3, 0.1),
        }

    def ladder(self, shape: Shape) -> list[int]:
        return _build_row_rungs(2000, min(shape.rows, _MAX_SMOOTHER_ROWS), growth=4)

    def cost(self, shape: Shape, params: Params, resource: int) -> Cost:
        rows, columns = min(resource, shape.rows), min(shape.columns, MAX_SMOOTHER_COLUMNS)
        moments = count_moments(columns, params["degree"])
        query = 4e-6 + _count_neighbors(params, rows) * (60 + 25 * columns + moments) * 1e-9
        seconds = SCALING_SECONDS + rows * 1e-6 + shape.validation_rows * query
        return Cost(seconds, 24 * rows * (columns + moments))

    def fit(self, task: Task, params: Params, resource: int) -> Fit:
        rows = task.sample_rows(resource)
        columns, scales, limits = _select_scaled_columns(task, MAX_SMOOTHER_COLUMNS)
        weights = np.maximum(task.weights[rows], np.finfo(np.float32).tiny)
        table = np.column_stack([task.X[np.ix_(rows, columns)] * scales, task.y[rows], weights])
        n_neighbors = min(_count_neighbors(params, len(rows)), len(rows))
        degree, ridge = params["degree"], params["ridge"]
        predictor = SmootherPredictor(
            columns, scales, limits, table.astype(np.float32), degree, n_neighbors, ridge
        )
        predictions = None
        if task.X_valid is not None:
            predictions = np.empty(len(task.X_valid))
            for start in range(0, len(predictions), _BATCH_ROWS):
                task.raise_if_stopped()
                batch = slice(start, start + _BATCH_ROWS)
                predictions[batch] = predictor.predict(task.X_valid[batch])
        return Fit(predictor, predictions, {"rows": len(rows), "n_neighbors": n_neighbors})

    def warm_up(self) -> None:
        import scipy.spatial  # noqa: F401

        warm_up()


class SupportVectorFamily:
    """Support vector regression: libsvm on a precomputed kernel matrix."""

    name = "svr"
    view = "dense"
    scores_itself = False
    prior_share = 0.02
    resource_name = "rows"

    def portfolio(self, shape: Shape) -> list[Params]:
        return [
            {"kernel": "matern32", "length_scale": 0.8, "C": 4.0, "epsilon": 0.08},
            {"kernel": "laplace", "length_scale": 2.0, "C": 2.0, "epsilon": 0.08},
        ]

    def space(self, shape: Shape) -> Params:
        return {
            "kernel": ["rbf", "matern32", "laplace"],
            "length_scale": ("loguniform", 0.3, 4.0),
            "C": ("loguniform", 0.5, 20.0),
            "epsilon": ("loguniform", 0.02, 0.4),
        }

    def ladder(self, shape: Shape) -> list[int]:
        return _build_row_rungs(500, min(shape.rows, _MAX_SVR_ROWS), growth=2)

    def cost(self, shape: Shape, params: Params, resource: int) -> Cost:
        rows, columns = min(resource, shape.rows), min(shape.columns, _MAX_SVR_COLUMNS)
        predicting = shape.validation_rows * rows * (0.5 + 0.03 * columns) * 1e-9
        return Cost(SCALING_SECONDS + rows**2 * _SECONDS_PER_PAIR + predicting, 20 * rows**2)

    def fit(self, task: Task, params: Params, resource: int) -> Fit:
        started = perf_counter()
        columns, scales, limits = _select_scaled_columns(task, _MAX_SVR_COLUMNS)
        scales, row_count = scales / params["length_scale"], min(resource, _MAX_SVR_ROWS)
        if task.seconds is not None:
            remaining_seconds = max(task.seconds - (perf_counter() - started), 0.0)
            row_count = min(row_count, int(np.sqrt(remaining_seconds / _SECONDS_PER_PAIR)))
        if task.should_stop() or row_count < 1:
            raise JobStoppedError
        rows = task.sample_rows(row_count)
        points = as_points(task.X[np.ix_(rows, columns)] * scales, np.float32)
        solver = _get_solver_class()(
            kernel="precomputed",
            C=params["C"],
            epsilon=params["epsilon"],
            tol=1e-2,
            max_iter=_ITERATIONS_PER_ROW * len(rows) + 100,
        )
        solver.fit(
            compute_covariance(params["kernel"], points, points), task.y[rows], task.weights[rows]
        )
        predictor = ExpansionPredictor(
            columns,
            scales,
            limits,
            [*KERNELS].index(params["kernel"]),
            points.take(solver.support_, axis=1),
            solver.dual_coef_[0].astype(np.float32),
            float(solver.intercept_[0]),
        )
        predictions = None if task.X_valid is None else predictor.predict(task.X_valid)
        details = {"rows": len(rows), "support_vectors": len(solver.support_)}
        return Fit(predictor, predictions, details)

    def warm_up(self) -> None:
        _get_solver_class()
        warm_up()


@cache
def _get_solver_class() -> Any:
    class SilentSVR(SVR):
        # With status 1, `fit` warns that it reached `max_iter`, which is expected here. A warning
        # filter would not be thread-safe.
        fit_status_ = property(lambda self: 0, lambda self, status: None)

    return SilentSVR


def _count_neighbors(params: Params, n_rows: int) -> int:
    """Grow sublinearly with `n_rows`, so that one value of "window" suits any table size."""
    return max(3, round(params["window"] * (1.5 + 2.5 * params["degree"]) * n_rows**0.3))


def _build_row_rungs(min_rows: int, max_rows: int, growth: int) -> list[int]:
    rungs = [min_rows]
    while 1.5 * rungs[-1] < max_rows:
        rungs.append(growth * rungs[-1])
    return [*rungs[:-1], max_rows]


def _select_scaled_columns(
    task: Task, max_columns: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the most relevant columns, scales for a total variance of 1, and clipping limits.

    Values are clipped to the training range. Otherwise an extreme value in an uninformative column
    would move a row away from all of its neighbors.
    """
    scales = get_column_scales(task)
    stds = scales * task.X[:: -(-len(task.X) // 2048)].std(axis=0)
    columns = np.argsort(-stds, kind="stable")[:max_columns]
    columns = np.sort(columns[stds[columns] >= _MIN_RELATIVE_SCALE * stds.max()])
    limits = task.get_cached("limits", lambda: np.array([task.X.min(axis=0), task.X.max(axis=0)]))
    scales = scales[columns] / max(np.linalg.norm(stds[columns]), 1e-3)
    return columns.astype(np.int64), scales, limits[:, columns]
