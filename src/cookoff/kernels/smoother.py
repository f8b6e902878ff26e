"""Kernel smoothing as a scikit-learn estimator."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin

from cookoff.argument_checks import check_choice, check_count
from cookoff.kernels import inputs
from cookoff.kernels.local_fit import WINDOWS, LocalFit, count_moments

_BANDWIDTH_RULES = ("loo", "scott", "knn")
# Leave-one-out tries these multiples of Scott's rule, then these factors around the best so far.
_COARSE_MULTIPLES, _FINE_STEPS = 2.0 ** np.arange(4, -6, -1), 2.0 ** np.array([0.5, 0.25, 0.125])
_MAX_LOO_ROWS = 1000


class KernelSmoother(RegressorMixin, BaseEstimator):
    """Nadaraya–Watson or local linear regression.

    Parameters
    ----------
    bandwidth : float, array-like of shape (n_features,) or {"loo", "scott", "knn"}, default="loo"
        Numbers are in the scale of the columns: the standard deviation of the Gaussian kernel, or
        the radius of the others. "scott" is Scott's rule, from each column's standard deviation
        and the number of rows. "loo" is the multiple of that rule with the lowest leave-one-out
        error. "knn" is each query's distance to its `n_neighbors`-th nearest row, over
        standardized columns.
    degree : {0, 1}, default=1
        0 fits a weighted mean around each query, and 1 a weighted linear model.
    kernel : {"gaussian", "epanechnikov", "tricube"}, default="gaussian"
        The weight as a function of the Euclidean distance in bandwidths.
    n_neighbors : int, default=30
        Used only with `bandwidth="knn"`.

    Attributes
    ----------
    bandwidth_ : ndarray of shape (n_features,)
        The bandwidth of each column; with "knn", its standard deviation.
    n_features_in_ : int
        The number of columns seen in `fit`.
    feature_names_in_ : ndarray of str
        Their names, if `X` had any.

    Examples
    --------
    >>> import numpy as np
    >>> from cookoff import KernelSmoother
    >>> X = np.linspace(0, 6, 200).reshape(-1, 1)
    >>> KernelSmoother(bandwidth=0.05).fit(X, np.sin(X[:, 0])).predict([[1.0]]).round(2)
    array([0.84])
    """

    def __init__(
        self,
        bandwidth: Any = "loo",
        degree: int = 1,
        *,
        kernel: str = "gaussian",
        n_neighbors: int = 30,
    ) -> None:
        self.bandwidth = bandwidth
        self.degree = degree
        self.kernel = kernel
        self.n_neighbors = n_neighbors

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Store the training rows, and choose the bandwidth.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The training rows, which must be finite numbers.
        y : array-like of shape (n_samples,)
            The targets.
        sample_weight : float or array-like of shape (n_samples,), default=None
            Non-negative weights. Rows of weight 0 are ignored.

        Returns
        -------
        self : KernelSmoother
            The fitted estimator.
        """
        check_choice("degree", self.degree, (0, 1))
        check_choice("kernel", self.kernel, WINDOWS)
        check_count("n_neighbors", self.n_neighbors)
        rule = self.bandwidth if isinstance(self.bandwidth, str) else None
        if rule is not None:
            check_choice("bandwidth, unless it is numeric,", rule, _BANDWIDTH_RULES)
        X, y, weights = inputs.validate_training_data(self, X, y, sample_weight)
        inputs.check_memory(
            3 * 8 * len(X) * (X.shape[1] + count_moments(X.shape[1], self.degree)),
            f"degree={self.degree} on {len(X):,} rows of {X.shape[1]:,} columns",
            "Use degree=0, or fewer columns.",
        )
        X, y, weights = inputs.merge_duplicates(X, y, weights)
        self._X_mean = np.average(X, axis=0, weights=weights)
        X = X - self._X_mean
        std = np.sqrt(np.average(X**2, axis=0, weights=weights))
        std[np.ptp(X, axis=0) == 0] = 1.0

        if rule is None:
            self.bandwidth_ = inputs.broadcast_positive("bandwidth", self.bandwidth, X.shape[1])
        elif rule == "knn":
            self.bandwidth_ = std
        else:
            self.bandwidth_ = std * self._compute_scott_factor(*X.shape)
            if rule == "loo" and len(y) > 1:
                self.bandwidth_ *= self._search_multiple(X / self.bandwidth_, y, weights)
        Z, n_neighbors = X / self.bandwidth_, self.n_neighbors if rule == "knn" else None
        self._local_fit = LocalFit(Z, y, weights, self.kernel, self.degree, n_neighbors)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Predict the target of each row by a local fit around it.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows with the columns seen in `fit`.

        Returns
        -------
        ndarray of shape (n_samples,)
            The predictions.
        """
        Z = (inputs.validate_queries(self, X) - self._X_mean) / self.bandwidth_
        return self._local_fit.predict(Z)

    def _compute_scott_factor(self, n_rows: int, n_columns: int) -> float:
        # An Epanechnikov window of this radius has the variance of a standard Gaussian one.
        radius = 1.0 if self.kernel == "gaussian" else np.sqrt(n_columns + 4)
        return float(1.06 * radius * n_rows ** (-1 / (n_columns + 4)))

    def _search_multiple(self, Z: np.ndarray, y: np.ndarray, weights: np.ndarray) -> float:
        """Return the factor on the bandwidth of `Z` that has the lowest leave-one-out error."""
        rows = np.random.default_rng(0).permutation(len(y))[:_MAX_LOO_ROWS]

        def compute_error(multiple: float) -> float:
            fit = LocalFit(Z / multiple, y, weights, self.kernel, self.degree)
            return float(weights[rows] @ (fit.predict(Z[rows] / multiple, rows) - y[rows]) ** 2)

        errors = {multiple: compute_error(multiple) for multiple in _COARSE_MULTIPLES}
        for step in _FINE_STEPS:
            best = min(errors, key=errors.__getitem__)
            errors |= {multiple: compute_error(multiple) for multiple in (best * step, best / step)}
        return float(min(errors, key=errors.__getitem__))
