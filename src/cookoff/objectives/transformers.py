"""Invertible transformations of the target, between its original scale and a family's.

They compose in this order: `PerRowScaler` (only for series and trends), `TargetScaler`, whose
result is the *standardized* scale on which members are combined, and one `MemberTransformer` for
each member. The metric's `Link` is applied by whichever of the first two comes first.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Protocol, Self, runtime_checkable

import numpy as np

from cookoff.serialization.component import Component, FiniteFloat, State, StateReader

#: With "link", a member learns the target divided by its mean, and predicts the log of that.
type TransformKind = Literal["plain", "sqrt", "log", "link"]

_MIN_DISTANCE_FROM_ORIGIN = 0.005
# A member with a log link predicts at most e to this power times the largest target.
_LINK_HEADROOM = 2.0
_MAX_EXPONENT = 700  # exp overflows near 710.


class TargetTransformer(Component, Protocol):
    """An invertible transformation of the target."""

    def transform(self, y: np.ndarray) -> np.ndarray:
        """Transform targets to the scale on which the next stage learns.

        Parameters
        ----------
        y : ndarray of shape (n_samples,) or (n_samples, n_outputs)

        Returns
        -------
        y_transformed : ndarray of the same shape
        """

    def inverse_transform(self, raw_predictions: np.ndarray) -> np.ndarray:
        """Transform predictions back to the scale of the targets.

        Parameters
        ----------
        raw_predictions : ndarray of shape (n_samples,) or (n_samples, n_outputs)

        Returns
        -------
        predictions : ndarray of the same shape
        """


@runtime_checkable
class Link(TargetTransformer, Protocol):
    """An increasing transformation without parameters, on whose scale a metric measures errors.

    A new one needs a line in `cookoff.serialization.registry.COMPONENT_TYPES`.

    Attributes
    ----------
    is_linear : bool
        It preserves ratios of targets.
    min_target : float
        The smallest target that it accepts.
    """

    is_linear: ClassVar[bool]
    min_target: ClassVar[float]

    def get_state(self) -> State:
        return {}

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        return cls()


@dataclass(frozen=True)
class IdentityLink(Link):
    type_name = "identity_link"
    is_linear = True
    min_target = -np.inf

    def transform(self, y: np.ndarray) -> np.ndarray:
        return y

    def inverse_transform(self, raw_predictions: np.ndarray) -> np.ndarray:
        return raw_predictions


@dataclass(frozen=True)
class Log1pLink(Link):
    type_name = "log1p_link"
    is_linear = False
    min_target = 0.0

    def transform(self, y: np.ndarray) -> np.ndarray:
        return np.log1p(y)

    def inverse_transform(self, raw_predictions: np.ndarray) -> np.ndarray:
        return np.expm1(np.clip(raw_predictions, 0, _MAX_EXPONENT))


IDENTITY_LINK, LOG1P_LINK = IdentityLink(), Log1pLink()


@dataclass(frozen=True)
class TargetScaler:
    """Standardizes the target, after `link`."""

    type_name: ClassVar[str] = "target_scaler"

    mean: float
    std: float
    link: Link = IDENTITY_LINK

    @classmethod
    def fit(cls, y: np.ndarray, sample_weight: np.ndarray, link: Link = IDENTITY_LINK) -> Self:
        y = link.transform(y)
        mean = float(np.average(y, weights=sample_weight))
        # Dividing first keeps the squares of huge or tiny targets finite.
        scale = float(np.abs(y - mean).max()) or 1.0
        std = scale * float(np.average(((y - mean) / scale) ** 2, weights=sample_weight)) ** 0.5
        return cls(mean, std or 1.0, link)

    @property
    def zero(self) -> float:
        """A target of 0, on the standardized scale."""
        return -self.mean / self.std

    def transform(self, y: np.ndarray) -> np.ndarray:
        return (self.link.transform(y) - self.mean) / self.std

    def inverse_transform(self, raw_predictions: np.ndarray) -> np.ndarray:
        return self.link.inverse_transform(raw_predictions * self.std + self.mean)

    def estimate_rounding_error(self, target: float) -> float:
        """Return a bound on how far `transform` and its inverse move `target`."""
        return 1e-14 * (abs(target) + (abs(self.mean) if self.link.is_linear else 1))

    def get_state(self) -> State:
        return {"centre": self.mean, "spread": self.std, "link": self.link}

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        mean, std = (state.read_field(key, FiniteFloat) for key in ("centre", "spread"))
        return cls(mean, std, state.read_child("link", Link))


@dataclass(frozen=True)
class PerRowScaler:
    """Subtracts an offset from each row's target, after `link`, and divides by the row's scale."""

    type_name: ClassVar[str] = "per_row_scaler"

    offsets: np.ndarray
    scales: np.ndarray
    link: Link = IDENTITY_LINK

    def transform(self, y: np.ndarray) -> np.ndarray:
        return ((self.link.transform(y).T - self.offsets) / self.scales).T

    def inverse_transform(self, raw_predictions: np.ndarray) -> np.ndarray:
        return self.link.inverse_transform((raw_predictions.T * self.scales + self.offsets).T)

    def take(self, rows: np.ndarray) -> Self:
        return replace(self, offsets=self.offsets[rows], scales=self.scales[rows])

    def get_state(self) -> State:
        return {"offsets": self.offsets, "scales": self.scales, "link": self.link}

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        offsets = state.read_array("offsets", np.float64, None)
        scales = state.read_array("scales", np.float64, len(offsets))
        return cls(offsets, scales, state.read_child("link", Link))


@dataclass(frozen=True)
class MemberTransformer:
    """Maps the standardized target to the scale on which one member learns it.

    `inverse_transform` also applies the corrections that `Objective.calibrate_transformer` found.
    """

    type_name: ClassVar[str] = "member_transformer"

    kind: str = "plain"
    #: The standardized target that the square root or the logarithm takes for 0.
    origin: float = 0.0
    #: These standardize the transformed target again, and limit its predictions.
    mean: float = 0.0
    std: float = 1.0
    ceiling: float = 0.0
    #: Corrects the retransformation bias: the mean of a logarithm is not the logarithm of the mean.
    factor: float = 1.0
    #: Moves predictions to where the metric is lowest.
    shift: float = 0.0
    #: For a deviance: predictions lie at least `floor` above `zero`, the standardized target 0, and
    #: their distance from it is multiplied by `gain`, so that they add up to the targets' total.
    floor: float = 0.0
    zero: float = 0.0
    gain: float = 1.0

    @classmethod
    def fit(cls, kind: str, y_standardized: np.ndarray, zero: float) -> Self:
        """Fit a transformer of a `TransformKind`. `zero` is `TargetScaler.zero`."""
        if kind == "plain":
            return cls()
        if kind == "link":
            log_max = float(np.log(1 - y_standardized.max() / zero))
            return cls(kind, zero, ceiling=log_max + _LINK_HEADROOM)
        # Start from the true zero if possible, but keep a few rows near it from dominating the log.
        low, median = np.quantile(y_standardized, [0, 0.5])
        origin = float(min(zero, low - max(0.05 * (median - low), _MIN_DISTANCE_FROM_ORIGIN)))
        transformed = cls(kind, origin).transform(y_standardized)
        std = float(transformed.std()) or 1.0
        return cls(kind, origin, float(transformed.mean()), std, float(transformed.max()) + std)

    def transform(self, y: np.ndarray) -> np.ndarray:
        if self.kind == "plain":
            return y
        if self.kind == "link":
            return 1 - y / self.origin
        function = np.log if self.kind == "log" else np.sqrt
        # A refit may bring targets below those that chose the origin.
        distances = np.maximum(y - self.origin, _MIN_DISTANCE_FROM_ORIGIN)
        return (function(distances) - self.mean) / self.std

    def inverse_transform(self, raw_predictions: np.ndarray) -> np.ndarray:
        y = raw_predictions
        if self.kind != "plain":
            y = self.origin + self.factor * self.compute_origin_distances(raw_predictions)
        y = y + self.shift
        return self.zero + self.gain * np.maximum(y - self.zero, self.floor) if self.floor else y

    def compute_origin_distances(self, raw_predictions: np.ndarray) -> np.ndarray:
        """Return how far above `origin` the predictions lie, before any correction."""
        transformed = np.minimum(raw_predictions * self.std + self.mean, self.ceiling)
        if self.kind == "sqrt":
            return np.maximum(transformed, 0) ** 2
        return np.exp(transformed) * (-self.origin if self.kind == "link" else 1.0)

    def copy_corrections(self, other: Self) -> Self:
        """Return this transformer with the corrections that validation found for `other`."""
        return replace(self, factor=other.factor, shift=other.shift, gain=other.gain)

    def get_state(self) -> State:
        numbers = {key: getattr(self, name) for key, name in _MEMBER_TRANSFORMER_FIELDS.items()}
        return {"kind": self.kind, **numbers}

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        fields = _MEMBER_TRANSFORMER_FIELDS.items()
        numbers = {name: state.read_field(key, FiniteFloat) for key, name in fields}
        return cls(state.read_field("kind", TransformKind), **numbers)


# The attribute of each stored key.
_MEMBER_TRANSFORMER_FIELDS = {
    "origin": "origin",
    "centre": "mean",
    "spread": "std",
    "ceiling": "ceiling",
    "factor": "factor",
    "shift": "shift",
    "floor": "floor",
    "zero": "zero",
    "gain": "gain",
}
