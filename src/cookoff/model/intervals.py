"""Quantiles around the ensemble's prediction, calibrated on validation rows."""

import math
from dataclasses import dataclass
from numbers import Real
from statistics import NormalDist
from typing import Annotated, Any, ClassVar, Protocol, Self, runtime_checkable

import numpy as np
from msgspec import Meta

from cookoff.model.novelty import NoveltyModel
from cookoff.model.quantile_trees import QuantileTrees
from cookoff.objectives.bounds import UNBOUNDED, Bounds, check_bounds, to_float_bounds
from cookoff.objectives.transformers import TargetScaler
from cookoff.serialization.component import Component, State, StateReader

#: On the standardized scale. An exact prediction's interval must contain its target after rounding.
ROUNDING_MARGIN = 1e-12


@runtime_checkable
class IntervalModel(Component, Protocol):
    """The distribution of each row's target around its prediction."""

    @property
    def max_coverage(self) -> float:
        """The largest coverage that the number of validation rows supports."""

    @property
    def lower_tail_fraction(self) -> float:
        """Of the targets outside an interval, the fraction that lies below it."""

    @property
    def point_masses(self) -> Bounds:
        """The minimum and the maximum target, where many rows have exactly that value."""

    def predict_quantiles(
        self,
        X: np.ndarray,
        predictions: np.ndarray,
        disagreement: np.ndarray,
        levels: np.ndarray,
        scaler: TargetScaler,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the quantiles, shape (n_samples, n_levels), and the medians.

        `X` is the ensemble's input. The other arrays and the results are on the standardized scale.
        """


@dataclass(frozen=True)
class CalibratedIntervals:
    """Quantile trees with a conformal calibration.

    A *score* is the position of an error in the distribution that `trees` predict for its row.
    """

    type_name: ClassVar[str] = "intervals"

    #: Their inputs are the prediction, the members' disagreement and `features`.
    trees: QuantileTrees
    features: np.ndarray
    #: The validation rows' scores, ascending, and the quantile level of each for a new row.
    scores: np.ndarray
    levels: np.ndarray
    #: On the original scale.
    point_masses: Bounds = UNBOUNDED
    #: None if no feature matters.
    novelty: NoveltyModel | None = None
    lower_tail_fraction: float = 0.5

    @property
    def max_coverage(self) -> float:
        return self.levels[-1]

    def predict_quantiles(
        self,
        X: np.ndarray,
        predictions: np.ndarray,
        disagreement: np.ndarray,
        levels: np.ndarray,
        scaler: TargetScaler,
    ) -> tuple[np.ndarray, np.ndarray]:
        limits = standardize_bounds(self.point_masses, scaler)
        centers = np.clip(predictions, *limits)
        inputs = np.ascontiguousarray(np.column_stack([centers, disagreement, X[:, self.features]]))
        errors = self.trees.predict_errors(inputs, self._interpolate_scores(np.append(levels, 0.5)))
        errors[:, :-1] += ROUNDING_MARGIN * np.sign(levels - 0.5)
        calibrated = np.clip(centers[:, None] + errors, *limits)
        quantiles, medians = calibrated[:, :-1], calibrated[:, -1:]
        if self.novelty is None or not (std := self.novelty.compute_extra_std(X)[:, None]).any():
            return quantiles, medians[:, 0]
        # A novel row has a normal error on top of the validation error, and may pass a point mass.
        normal = np.array([NormalDist().inv_cdf(level) for level in levels])
        widened = np.sign(normal) * np.hypot(quantiles - medians, normal * std)
        medians = medians + (std > 0) * (predictions - centers)[:, None]
        return np.where(std > 0, medians + widened, quantiles), medians[:, 0]

    def _interpolate_scores(self, levels: np.ndarray) -> np.ndarray:
        below = extrapolate_tail(levels, -self.scores[::-1], self.levels[0])
        above = extrapolate_tail(1 - levels, self.scores, 1 - self.levels[-1])
        return np.interp(levels, self.levels, self.scores) - below + above

    def get_state(self) -> State:
        return {
            "trees": self.trees,
            "features": self.features,
            "scores": self.scores,
            "levels": self.levels,
            "piles": self.point_masses,
            "novelty": self.novelty,
            "share_below": self.lower_tail_fraction,
        }

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        features, scores, levels = read_calibration(state)
        return cls(
            state.read_child("trees", QuantileTrees, feature_count=len(features) + 2),
            features,
            scores,
            levels,
            check_bounds(state.read_field("piles", Any)),
            state.read_optional_child("novelty", NoveltyModel),
            state.read_field("share_below", Annotated[float, Meta(gt=0, lt=1)]),
        )


def read_calibration(state: StateReader) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the stored `features`, `scores` and `levels` of an interval model."""
    features = state.read_array("features", np.int64, None, within=(0, state.feature_count - 1))
    scores = state.read_array("scores", np.float64, None)
    levels = state.read_array("levels", np.float64, len(scores), within=(0, 1))
    is_sorted = (np.diff(scores) >= 0).all() and (np.diff(levels) >= 0).all()
    state.require(len(scores) and is_sorted, "its scores do not ascend")
    return features, scores, levels


def snap_to_point_masses(
    quantiles: np.ndarray, point_masses: Bounds, scaler: TargetScaler
) -> np.ndarray:
    """Undo the rounding that would put a point mass on the wrong side of its own quantile."""
    for value in point_masses:
        if value is not None:
            is_close = np.abs(quantiles - value) <= scaler.estimate_rounding_error(value)
            quantiles = np.where(is_close, value, quantiles)
    return quantiles


def standardize_bounds(bounds: Bounds, scaler: TargetScaler) -> tuple[float, float]:
    """Return `bounds` on the standardized scale. An end outside the link's domain is infinite."""
    with np.errstate(invalid="ignore", divide="ignore"):
        low, high = scaler.transform(np.array(to_float_bounds(bounds)))
    return float(np.fmax(low, -np.inf)), float(high)


def extrapolate_tail(
    probabilities: np.ndarray, scores: np.ndarray, last_probability: float
) -> np.ndarray:
    """Return the excess over the last of `scores` that has each of the tail `probabilities`.

    The tail is exponential, and the last score is exceeded with `last_probability`.
    """
    top = scores[-2 - len(scores) // 50 :]
    mean_excess = (top - top[0]).sum() / max(len(top) - 1, 1)
    log_ratios = math.log(max(last_probability, 1e-300)) - np.log(probabilities)
    return mean_excess * np.maximum(log_ratios, 0)


def check_levels(levels: Any) -> np.ndarray:
    """Return one quantile level or several as a vector."""
    values = np.atleast_1d(np.asarray(levels, dtype=object))
    if values.ndim != 1 or not len(values) or not all(map(_is_probability, values)):
        raise ValueError(
            f"levels must be numbers between 0 and 1, such as [0.1, 0.5, 0.9], got {levels!r}."
        )
    return values.astype(np.float64)


def check_coverage(coverage: float, max_coverage: float) -> float:
    if not _is_probability(coverage):
        raise ValueError(f"coverage must lie between 0 and 1, such as 0.9, got {coverage!r}.")
    if float(coverage) - 1e-12 > max_coverage:
        raise ValueError(
            f"This model was validated on too few rows for coverage={coverage}. "
            f"Ask for at most {math.floor(max_coverage * 1e4) / 1e4}, or fit on more rows."
        )
    return float(coverage)


def _is_probability(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) < 1
