"""The additional uncertainty of a row that is unlike the training rows."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from cookoff.columns.kinds.category import SIMILAR_CATEGORY_OFFSET
from cookoff.serialization.component import MAX_FLOAT, State, StateReader

# On the standardized scale, this standard deviation already says that nothing is known.
_MAX_STD = 1e9


@dataclass(frozen=True)
class NoveltyModel:
    """What training saw of each feature that matters, and how much that feature moves the target.

    It is independent of the interval model: `compute_extra_std` can widen any distribution.
    """

    type_name: ClassVar[str] = "novelty"

    features: np.ndarray
    #: The standard deviation of the standardized target that is due to each feature.
    importances: np.ndarray
    #: The training range, and the standard deviation that each unit beyond it adds.
    low: np.ndarray
    high: np.ndarray
    slopes: np.ndarray
    #: A feature's value is unknown where its indicator feature is NaN or has the code. Except for
    #: text, a feature is its own indicator. Only a rarely missing category has a finite code.
    indicator_features: np.ndarray
    unknown_codes: np.ndarray
    #: Whether the feature had missing values in training, and the largest variance that such
    #: values hid in one training row.
    has_missing: np.ndarray
    max_missing_variance: np.ndarray
    #: `compute_category_keys` of the schema's categories that no training row had, ascending.
    untrained_category_keys: np.ndarray
    #: The indicator's code for a missing value, as `match_codes` takes it. Infinite if it has none.
    missing_codes: np.ndarray
    #: The standard deviation that validation rows with that code needed on top of their interval.
    missing_stds: np.ndarray

    def compute_extra_std(self, X: np.ndarray) -> np.ndarray:
        """Return each row's standard deviation on top of the validation error: 0 if not novel."""
        values = X[:, self.features]
        with np.errstate(over="ignore", invalid="ignore"):
            # fmax ignores NaN, so a missing value is never out of range.
            excess = np.fmax(np.fmax(self.low - values, values - self.high) * self.slopes, 0)
        # Features that leave their ranges together mostly measure one thing, so their errors add.
        variance = np.square(np.minimum(excess, _MAX_STD).sum(axis=1))

        # An unseen category is encoded as missing, or as similar to a known one.
        indicators = X[:, self.indicator_features]
        is_unknown = np.isnan(values) | np.isnan(indicators) | (indicators == self.unknown_codes)
        is_unknown |= (self.slopes == 0) & (values - np.floor(values) == SIMILAR_CATEGORY_OFFSET)
        if len(self.untrained_category_keys):
            is_unknown |= self._is_untrained(values)
        if is_unknown.any():
            hidden_variances = is_unknown * np.square(self.importances)
            variance += hidden_variances[:, ~self.has_missing].sum(axis=1)
            missing_variance = hidden_variances[:, self.has_missing].sum(axis=1)
            variance += np.maximum(missing_variance - self.max_missing_variance, 0)
        if self.missing_stds.any():
            # The maximum, since columns that are missing together were calibrated on the same rows.
            variance += np.square(self.find_missing(X) * self.missing_stds).max(axis=1)
        return np.sqrt(variance)

    def find_missing(self, X: np.ndarray) -> np.ndarray:
        """Return a mask of shape (n_samples, len(features)) of the missing values."""
        return match_codes(X[:, self.indicator_features], self.missing_codes)

    def _is_untrained(self, values: np.ndarray) -> np.ndarray:
        untrained, feature_count = self.untrained_category_keys, len(self.features)
        # Integers, so that no number can match another feature's key.
        codes = np.floor(np.clip(values, -1, 2**31))
        keys = compute_category_keys(codes, np.arange(feature_count), feature_count)
        return untrained[np.minimum(np.searchsorted(untrained, keys), len(untrained) - 1)] == keys

    def get_state(self) -> State:
        return {
            "features": self.features,
            "effects": self.importances,
            "low": self.low,
            "high": self.high,
            "slopes": self.slopes,
            "gap_witnesses": self.indicator_features,
            "gap_codes": self.unknown_codes,
            "has_gaps": self.has_missing,
            "familiar_gap_variance": np.asarray(self.max_missing_variance),
            "untrained_levels": self.untrained_category_keys,
            "missing_codes": self.missing_codes,
            "missing_spreads": self.missing_stds,
        }

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        features = state.read_feature_indices("features")
        count, unbounded = len(features), (-np.inf, np.inf)
        return cls(
            features,
            state.read_array("effects", np.float64, count, within=(0, _MAX_STD)),
            state.read_array("low", np.float64, count, within=unbounded),
            state.read_array("high", np.float64, count, within=unbounded),
            state.read_array("slopes", np.float64, count, within=(0, MAX_FLOAT)),
            state.read_array("gap_witnesses", np.int64, count, within=(0, state.feature_count - 1)),
            state.read_array("gap_codes", np.float64, count, within=(0, np.inf)),
            state.read_array("has_gaps", np.bool_, count),
            state.read_array("familiar_gap_variance", np.float64, within=(0, MAX_FLOAT)),
            state.read_array("untrained_levels", np.int64, None),
            state.read_array("missing_codes", np.float64, count, within=unbounded),
            state.read_array("missing_spreads", np.float64, count, within=(0, _MAX_STD)),
        )


def match_codes(values: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return where `values` has its column's code. The code -1 stands for NaN."""
    return np.where(codes < 0, np.isnan(values), values == codes)


def compute_category_keys(
    codes: np.ndarray, positions: np.ndarray | int, position_count: int
) -> np.ndarray:
    """Return one number for each pair of a category's code and its position in `features`."""
    return codes * position_count + positions
