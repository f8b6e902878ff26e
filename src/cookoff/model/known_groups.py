"""What a model stores of its training groups, for new rows that match one of them."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from cookoff.model.intervals import ROUNDING_MARGIN, CalibratedIntervals
from cookoff.objectives.transformers import TargetScaler
from cookoff.serialization.component import NonNegativeFloat, State, StateReader
from cookoff.splits.row_keys import hash_rows

# Without calibrated intervals, a match keeps at least this fraction of the interval's width.
_MIN_WIDTH_FRACTION = 0.01


@dataclass(frozen=True)
class GroupMeans:
    """What replaces the ensemble's prediction for a known group, on the standardized scale."""

    type_name: ClassVar[str] = "group_means"

    means: np.ndarray
    #: The ensemble's prediction counts as this many rows of the group.
    prior_size: float
    #: The largest validation error. Where some are exactly 0, the others' quantiles can diverge.
    max_error: float

    def get_state(self) -> State:
        return {"means": self.means, "prior_size": self.prior_size, "max_error": self.max_error}

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        return cls(
            state.read_array("means", np.float64, state.context["group_count"]),
            state.read_field("prior_size", NonNegativeFloat),
            state.read_field("max_error", NonNegativeFloat),
        )


@dataclass(frozen=True)
class KnownGroups:
    """Adjusts predictions and quantiles, on the standardized scale, for rows of training groups."""

    type_name: ClassVar[str] = "known_groups"

    #: The features whose hash is a row's key, or None for all.
    key_features: np.ndarray | None
    #: For each group: its key, ascending, and its row count.
    keys: np.ndarray
    sizes: np.ndarray
    #: None if the ensemble predicts the known groups too.
    lookup: GroupMeans | None = None
    #: The errors of matching rows. Without it, their intervals shrink as their predictions do.
    intervals: CalibratedIntervals | None = None
    #: False if matching rows have the intervals of new groups.
    adjusts_quantiles: bool = True

    def find_groups(self, X: np.ndarray) -> np.ndarray:
        """Return each row's index in `keys`, or -1 if its group is new."""
        hashes = hash_rows(X if self.key_features is None else X[:, self.key_features])
        indices = np.minimum(np.searchsorted(self.keys, hashes), len(self.keys) - 1)
        return np.where(self.keys[indices] == hashes, indices, -1)

    def adjust_predictions(self, X: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        """Return the ensemble's `predictions`, moved towards the group's mean where it is known."""
        if (lookup := self.lookup) is None:
            return predictions
        groups = self.find_groups(X)
        means = shrink_means(
            lookup.means[groups], self.sizes[groups], predictions, lookup.prior_size
        )
        return np.where(groups >= 0, means, predictions)

    def adjust_quantiles(
        self,
        X: np.ndarray,
        predictions: np.ndarray,
        disagreement: np.ndarray,
        quantiles: np.ndarray,
        medians: np.ndarray,
        levels: np.ndarray,
        scaler: TargetScaler,
    ) -> np.ndarray:
        """Return `quantiles`, which are those of new groups, with the known groups' replaced.

        Tails that too few matching rows were validated for stay as wide as for a new group.
        """
        groups = self.find_groups(X)
        rows = np.flatnonzero(groups >= 0)
        if not (self.adjusts_quantiles and len(rows)):
            return quantiles
        groups, centers, wide = groups[rows, None], predictions[rows], quantiles[rows]
        tails, lookup, narrow = np.minimum(levels, 1 - levels), self.lookup, wide
        if self.intervals is not None:
            narrow, _ = self.intervals.predict_quantiles(
                X[rows], centers, disagreement[rows], levels, scaler
            )
            limit = lookup.max_error + ROUNDING_MARGIN if lookup else np.inf
            narrow = np.clip(narrow, centers[:, None] - limit, centers[:, None] + limit)
            outer = np.where(levels < 0.5, np.minimum(narrow, wide), np.maximum(narrow, wide))
            narrow = np.where(tails < 0.5 / self.sizes[self.sizes > 1].sum(), outer, narrow)
        elif lookup is not None:
            fraction = max(lookup.prior_size / (1 + lookup.prior_size), _MIN_WIDTH_FRACTION)
            fractions = np.where(tails < fraction / 2, 1, fraction)
            narrow = lookup.means[groups] + fractions * (wide - medians[rows, None])
        adjusted = quantiles.copy()
        adjusted[rows] = narrow
        return adjusted

    def get_state(self) -> State:
        return {
            "key_features": self.key_features,
            "keys": self.keys,
            "sizes": self.sizes,
            "lookup": self.lookup,
            "intervals": self.intervals,
            "adjusts_quantiles": self.adjusts_quantiles,
        }

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        keys = state.read_array("keys", np.uint64, None)
        state.require(len(keys), "it has no keys")
        return cls(
            state.read_feature_indices("key_features") if state.has("key_features") else None,
            keys,
            state.read_array("sizes", np.float64, len(keys), within=(1, 2**53)),
            state.read_optional_child("lookup", GroupMeans, group_count=len(keys)),
            state.read_optional_child("intervals", CalibratedIntervals),
            state.read_field("adjusts_quantiles", bool),
        )


def shrink_means(
    means: np.ndarray, sizes: np.ndarray, predictions: np.ndarray, prior_size: float
) -> np.ndarray:
    """Return the average of `sizes` rows at `means` and of `prior_size` rows at `predictions`."""
    return means + prior_size / (sizes + prior_size) * (predictions - means)
