"""The predictor of a linear model."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from cookoff.serialization.component import State, StateReader


@dataclass(frozen=True)
class LinearPredictor:
    """A linear function of the features, which a model file can hold.

    Parameters
    ----------
    coefficients : ndarray of shape (n_features + 1,)
        One for each feature, then the intercept.
    limits : ndarray of shape (2, n_features), optional
        The minimum and the maximum to which each feature is clipped. By default none is clipped.

    Examples
    --------
    >>> import numpy as np
    >>> from cookoff.model.linear import LinearPredictor
    >>> LinearPredictor(np.array([2.0, 1.0])).predict(np.array([[0.0], [3.0]]))
    array([1., 7.])
    """

    type_name: ClassVar[str] = "linear"

    coefficients: np.ndarray
    limits: np.ndarray | None = None

    def predict(self, X: np.ndarray) -> np.ndarray:
        """Predict the target of each row.

        Parameters
        ----------
        X : ndarray of shape (n_samples, n_features)

        Returns
        -------
        raw_predictions : ndarray of shape (n_samples,)
        """
        if self.limits is not None:
            # Unlike clip, these also replace the NaNs of a column whose coefficient is 0.
            X = np.fmin(np.fmax(X, self.limits[0]), self.limits[1])
        return np.einsum("ij,j->i", X, self.coefficients[:-1]) + self.coefficients[-1]

    def get_state(self) -> State:
        """Return the arrays to store.

        Returns
        -------
        state : dict
        """
        limits = None if self.limits is None else np.asarray(self.limits, np.float64)
        return {"coefficients": np.asarray(self.coefficients, np.float64), "limits": limits}

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        """Rebuild the predictor from a model file.

        Parameters
        ----------
        state : StateReader

        Returns
        -------
        predictor : LinearPredictor
        """
        coefficients = state.read_array("coefficients", np.float64, state.feature_count + 1)
        limits = state.read_limits("limits", state.feature_count) if state.has("limits") else None
        return cls(coefficients, limits)
