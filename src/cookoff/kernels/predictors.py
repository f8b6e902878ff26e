"""The predictors of the "gp", "svr" and "smoother" families."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from cookoff.kernels.functions import (
    KERNELS,
    as_points,
    compute_kernel_sum,
    compute_squared_distances,
    split_rows,
)
from cookoff.kernels.local_fit import LocalFit
from cookoff.kernels.mixture import (
    N_SEGMENTS,
    N_STEPS,
    Grid,
    Mixture,
    PickleWithoutCachesMixin,
    gather_points,
    project_embeddings,
)
from cookoff.serialization.component import State, StateReader

#: With more columns, a k-d tree is no faster than a linear scan.
MAX_SMOOTHER_COLUMNS = 8
# The bound on stored values, such that float32 can still sum many of them.
_MAX_MAGNITUDE = 1e30
_KERNEL_NAMES = tuple(KERNELS)


@dataclass(frozen=True)
class Experts(PickleWithoutCachesMixin):
    """A Gaussian process as local experts: each Voronoi cell has an exact one on nearby rows.

    With one cell, this is the exact posterior mean.
    """

    type_name: ClassVar[str] = "experts"

    grid: Grid
    mixture: Mixture
    #: Those of the distinct training rows.
    positions: np.ndarray
    #: A query's cell is the nearest of the `centers`, after projection on the `axes`.
    axes: np.ndarray
    centers: np.ndarray
    #: Cell k has the entries `offsets[k] : offsets[k + 1]` of `members` and `coefficients`.
    offsets: np.ndarray
    members: np.ndarray
    coefficients: np.ndarray

    @cached_property
    def _cells(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each cell's points and coefficients, which take longer to build than a prediction."""
        cuts = self.offsets[1:-1]
        positions = (self.positions[rows] for rows in np.split(self.members, cuts))
        points = map(self.mixture.compute_points, positions)
        return list(zip(points, np.split(self.coefficients, cuts), strict=True))

    def predict(self, X: np.ndarray) -> np.ndarray:
        out = np.empty(len(X))
        for block in split_rows(len(X), 1):
            out[block] = self.predict_positions(self.grid.locate_rows(X[block]))
        return out

    def predict_positions(self, positions: np.ndarray) -> np.ndarray:
        """Predict rows that `grid` has already located."""
        embeddings, out = self.mixture.compute_embeddings(positions), np.empty(len(positions))
        cells = find_nearest_centers(project_embeddings(embeddings, self.axes), self.centers)
        for cell, rows in group_by_cell(cells).items():
            points = gather_points(embeddings, rows)
            out[rows] = self.mixture.compute_kernel_sum(points, *self._cells[cell])
        return out

    def get_state(self) -> State:
        return {
            "columns": self.grid.columns,
            "knots": self.grid.knots,
            "kernels": np.array([*map(_KERNEL_NAMES.index, self.mixture.kernels)], np.int64),
            "variances": self.mixture.variances,
            "tables": self.mixture.warp_tables,
            "shears": self.mixture.shears,
            "units": self.mixture.hidden_weights,
            "bends": self.mixture.output_weights,
            "gains": self.mixture.amplitude_tables,
            "positions": self.positions,
            "axes": self.axes,
            "centres": self.centers,
            "bounds": self.offsets,
            "members": self.members,
            "coefficients": self.coefficients,
        }

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        state.max_magnitude = _MAX_MAGNITUDE
        columns = state.read_feature_indices("columns")
        kernels = state.read_array("kernels", np.int64, None, within=(0, len(KERNELS) - 1))
        n, d = len(kernels), len(columns)
        hidden_weights = state.read_array("units", np.float32, None, d + 1)
        mixture = Mixture(
            tuple(_KERNEL_NAMES[index] for index in kernels),
            state.read_array("variances", np.float32, n),
            state.read_array("tables", np.float32, n + 1, d, N_SEGMENTS + 1),
            state.read_array("shears", np.float32, None, d, d),
            hidden_weights,
            state.read_array("bends", np.float32, None, d, len(hidden_weights)),
            state.read_array("gains", np.float32, n + 1, d, N_SEGMENTS + 1),
        )
        min_kernels = max(len(mixture.shears), len(mixture.output_weights), 1)
        state.require(min_kernels <= n, "it lacks a kernel")
        grid = Grid(columns, state.read_array("knots", np.float64, d, N_SEGMENTS + 1))
        position_range = 0, N_SEGMENTS * N_STEPS - 1
        positions = state.read_array("positions", np.uint16, None, d, within=position_range)
        axes = state.read_array("axes", np.float64, n * d, None)
        centers = state.read_array("centres", np.float32, None, axes.shape[1])
        state.require(centers.size, "it has no cells")
        members = state.read_array("members", np.int32, None, within=(0, len(positions) - 1))
        offsets = state.read_offsets("bounds", len(centers), len(members), min_length=1)
        coefficients = state.read_array("coefficients", np.float32, len(members))
        return cls(grid, mixture, positions, axes, centers, offsets, members, coefficients)


def find_nearest_centers(coordinates: np.ndarray, centers: np.ndarray) -> np.ndarray:
    out, centers = np.empty(len(coordinates), np.intp), as_points(centers, np.float32)
    for block in split_rows(len(coordinates), centers.shape[1]):
        points = as_points(coordinates[block], np.float32)
        out[block] = compute_squared_distances(points, centers).argmin(axis=1)
    return out


def group_by_cell(cells: np.ndarray) -> dict[int, np.ndarray]:
    """Return the row indices of each non-empty cell."""
    order, stops = np.argsort(cells, kind="stable"), np.bincount(cells).cumsum().tolist()
    ranges = enumerate(zip([0, *stops], stops, strict=False))
    return {cell: order[start:stop] for cell, (start, stop) in ranges if start < stop}


@dataclass(frozen=True)
class _ScaledInputs:
    """Selects the `columns` of the input, clips them to `limits` and multiplies by `scales`."""

    columns: np.ndarray
    scales: np.ndarray
    #: The minimum and the maximum of each column, of shape (2, len(columns)).
    limits: np.ndarray

    def _scale_inputs(self, X: np.ndarray) -> np.ndarray:
        return X[:, self.columns].clip(*self.limits) * self.scales

    def get_state(self) -> State:
        return {"columns": self.columns, "scales": self.scales, "limits": self.limits}

    @staticmethod
    def _read_inputs(
        state: StateReader, scale_range: tuple[float, float] | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        state.max_magnitude = _MAX_MAGNITUDE
        columns = state.read_feature_indices("columns")
        scales = state.read_array("scales", np.float64, len(columns), within=scale_range)
        return columns, scales, state.read_limits("limits", len(columns))


@dataclass(frozen=True)
class ExpansionPredictor(_ScaledInputs):
    """A weighted sum of kernels that are centered on support vectors."""

    type_name: ClassVar[str] = "kernel_expansion"

    #: An index into `KERNELS`.
    kernel: int
    #: The scaled support vectors, as float32 points.
    points: np.ndarray
    coefficients: np.ndarray
    intercept: float

    def predict(self, X: np.ndarray) -> np.ndarray:
        Z, kernel = as_points(self._scale_inputs(X), np.float32), _KERNEL_NAMES[self.kernel]
        return compute_kernel_sum(kernel, Z, self.points, self.coefficients) + self.intercept

    def get_state(self) -> State:
        return super().get_state() | {
            "kernel": np.array([self.kernel]),
            "points": self.points,
            "coefficients": self.coefficients,
            "intercept": np.array([self.intercept]),
        }

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        inputs = cls._read_inputs(state)
        kernel = state.read_array("kernel", np.int64, 1, within=(0, len(KERNELS) - 1)).item()
        points = state.read_array("points", np.float32, len(inputs[0]), None)
        coefficients = state.read_array("coefficients", np.float32, points.shape[1])
        intercept = state.read_array("intercept", np.float64, 1).item()
        return cls(*inputs, kernel, points, coefficients, intercept)


@dataclass(frozen=True)
class SmootherPredictor(_ScaledInputs):
    """Local regression in a tricube window that holds `n_neighbors` rows."""

    type_name: ClassVar[str] = "smoother"

    #: The training rows in float32: the scaled columns, the target and the weight.
    rows: np.ndarray
    degree: int
    n_neighbors: int
    ridge: float

    @cached_property
    def _local_fit(self) -> LocalFit:
        rows = self.rows.astype(np.float64)
        Z, y, weights = rows[:, :-2], rows[:, -2], rows[:, -1]
        return LocalFit(Z, y, weights, "tricube", self.degree, self.n_neighbors, self.ridge)

    def predict(self, X: np.ndarray) -> np.ndarray:
        rounded = self._scale_inputs(X).astype(np.float32)  # as the training rows are
        return self._local_fit.predict(rounded.astype(np.float64))

    def get_state(self) -> State:
        return super().get_state() | {
            "rows": self.rows,
            "degree": np.array([self.degree]),
            "n_neighbors": np.array([self.n_neighbors]),
            "ridge": np.array([self.ridge]),
        }

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        inputs = cls._read_inputs(state, scale_range=(0, 1e6))
        rows = state.read_array("rows", np.float32, None, len(inputs[0]) + 2)
        state.require(len(inputs[0]) <= MAX_SMOOTHER_COLUMNS, "it has too many columns")
        state.require(len(rows) and rows[:, -1].min() > 0, "its rows have no weight")
        degree = state.read_array("degree", np.int64, 1, within=(0, 1)).item()
        n_neighbors = state.read_array("n_neighbors", np.int64, 1, within=(1, len(rows))).item()
        ridge = state.read_array("ridge", np.float64, 1, within=(0, 1e6)).item()
        return cls(*inputs, rows, degree, n_neighbors, ridge)
