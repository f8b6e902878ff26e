"""Gaussian process regression as a scikit-learn estimator."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import check_random_state

from cookoff.argument_checks import check_choice, check_count
from cookoff.kernels import inputs
from cookoff.kernels.functions import KERNELS
from cookoff.kernels.posterior import BLOCK_ROWS, fit_exact, fit_sparse, learn_hyperparameters

# The hyperparameters are learned on this many blocks of rows. More rows barely change them.
_N_LEARNING_BLOCKS = 2
# This many times the required rows are sampled, since some may be duplicates.
_OVERSAMPLING = 20


class SparseGPRegressor(RegressorMixin, BaseEstimator):
    """Gaussian process regression: exact on small tables, with inducing points on large ones.

    Parameters
    ----------
    n_inducing : int, default=2000
        With at most this many rows, the posterior is exact. Otherwise it is the variational one on
        this many distinct random rows; for one seed, smaller sets are subsets of larger ones. Time
        is O(n_samples · n_inducing²), and memory O(n_inducing²).
    kernel : {"matern52", "matern32", "matern12", "rbf", "laplace"}, default="matern52"
        The covariance function. "laplace" uses the L1 distance.
    length_scale : float or array-like of shape (n_features,), default=None
        In the scale of the columns. None learns one per column.
    signal_variance : float, default=None
        The prior variance of the function, in the scale of the squared target. None learns it.
    noise_variance : float, default=None
        A row of weight w has the noise variance `noise_variance / w`. None learns it.
    center_y : bool, default=True
        Use the mean of the targets as the prior mean, instead of zero.
    block_size : int, default=1000
        The hyperparameters maximize the marginal likelihood of up to two blocks of this many rows.
        With at most this many rows, that is the exact marginal likelihood.
    max_iter : int, default=50
        The maximum number of L-BFGS iterations at each block size, which doubles from 250 rows.
    random_state : int, RandomState or None, default=0
        Seeds the choice of the blocks and of the inducing points.

    Attributes
    ----------
    length_scale_ : ndarray of shape (n_features,)
        The length scales, specified or learned.
    signal_variance_ : float
        The signal variance, specified or learned.
    noise_variance_ : float
        The noise variance, specified or learned.
    log_marginal_likelihood_value_ : float
        That of all training rows; with inducing points, its variational lower bound.
    loo_residuals_ : ndarray of shape (n_samples,)
        Each target minus its leave-one-out prediction, at the same hyperparameters and prior mean.
    inducing_points_ : ndarray of shape (n_points, n_features)
        The inducing rows; for an exact posterior, all rows of positive weight.
    n_iter_ : int
        The total number of L-BFGS iterations.
    n_features_in_ : int
        The number of columns seen in `fit`.
    feature_names_in_ : ndarray of str
        Their names, if `X` had any.

    Examples
    --------
    >>> import numpy as np
    >>> from cookoff import SparseGPRegressor
    >>> X = np.linspace(0, 6, 50).reshape(-1, 1)
    >>> model = SparseGPRegressor().fit(X, np.sin(X[:, 0]))
    >>> mean, std = model.predict([[1.0]], return_std=True)
    >>> mean.round(2), std.round(2)
    (array([0.84]), array([0.]))
    """

    def __init__(
        self,
        n_inducing: int = 2000,
        kernel: str = "matern52",
        *,
        length_scale: Any = None,
        signal_variance: float | None = None,
        noise_variance: float | None = None,
        center_y: bool = True,
        block_size: int = 1000,
        max_iter: int = 50,
        random_state: Any = 0,
    ) -> None:
        self.n_inducing = n_inducing
        self.kernel = kernel
        self.length_scale = length_scale
        self.signal_variance = signal_variance
        self.noise_variance = noise_variance
        self.center_y = center_y
        self.block_size = block_size
        self.max_iter = max_iter
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn the hyperparameters that are None, and compute the posterior.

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
        self : SparseGPRegressor
            The fitted estimator.
        """
        check_choice("kernel", self.kernel, KERNELS)
        for name in ("n_inducing", "block_size", "max_iter"):
            check_count(name, getattr(self, name))
        X, y, weights = inputs.validate_training_data(self, X, y, sample_weight)
        fixed = self._get_fixed_hyperparameters(X.shape[1])
        is_used = weights > 0
        self._check_memory(int(is_used.sum()))

        self._X_mean = weights @ X / weights.sum()
        self._y_mean = float(np.average(y, weights=weights)) if self.center_y else 0.0
        X_used, y_used, weights = X[is_used], y[is_used] - self._y_mean, weights[is_used]
        X_used -= self._X_mean

        rng = check_random_state(self.random_state)
        order, n_learning = rng.permutation(len(y_used)), _N_LEARNING_BLOCKS * self.block_size
        rows = order[: _OVERSAMPLING * n_learning]
        X_few, y_few, w_few = inputs.merge_duplicates(X_used[rows], y_used[rows], weights[rows])
        rows = rng.permutation(len(y_few))[:n_learning]
        params, self.n_iter_ = learn_hyperparameters(
            self.kernel,
            X_few[rows],
            y_few[rows],
            w_few[rows],
            fixed,
            self.block_size,
            self.max_iter,
        )

        if len(y_used) <= self.n_inducing:
            inducing = X_used
            fit = fit_exact(self.kernel, params, X_used, y_used, weights)
        else:
            inducing = _take_distinct_rows(X_used, order, self.n_inducing)
            fit = fit_sparse(self.kernel, params, X_used, y_used, weights, inducing)
        self._posterior, self.log_marginal_likelihood_value_ = fit.posterior, fit.log_likelihood
        self.inducing_points_ = inducing + self._X_mean
        self.length_scale_, self.signal_variance_, self.noise_variance_ = params
        self.loo_residuals_ = y - self._y_mean
        self.loo_residuals_[is_used] = fit.loo_residuals
        self.loo_residuals_[~is_used] -= fit.posterior.predict_mean(X[~is_used] - self._X_mean)
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Predict the posterior mean and, optionally, the standard deviation.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows with the columns seen in `fit`.
        return_std : bool, default=False
            Also return the standard deviation.

        Returns
        -------
        mean : ndarray of shape (n_samples,)
            The posterior mean.
        std : ndarray of shape (n_samples,)
            Only with `return_std`: the standard deviation of the function. For that of a new
            observation, add `noise_variance_` to its square.
        """
        X = inputs.validate_queries(self, X) - self._X_mean
        mean = self._posterior.predict_mean(X) + self._y_mean
        return (mean, np.sqrt(self._posterior.predict_variance(X))) if return_std else mean

    def _get_fixed_hyperparameters(self, n_columns: int) -> np.ndarray:
        """Return the `fixed` argument of `learn_hyperparameters`."""
        counts = {"length_scale": n_columns, "signal_variance": 1, "noise_variance": 1}
        values = [
            np.full(count, np.nan)
            if getattr(self, name) is None
            else inputs.broadcast_positive(name, getattr(self, name), count)
            for name, count in counts.items()
        ]
        return np.concatenate(values)

    def _check_memory(self, n_rows: int) -> None:
        n_points, block_size = min(n_rows, self.n_inducing), min(n_rows, self.block_size)
        n_matrices = 1 if n_points == n_rows else 4
        inputs.check_memory(
            8 * max(n_points * (n_matrices * n_points + 2 * BLOCK_ROWS), 2 * block_size**2),
            f"n_inducing={self.n_inducing} with block_size={self.block_size} on {n_rows:,} rows",
            "Lower the larger of the two.",
        )


def _take_distinct_rows(X: np.ndarray, order: np.ndarray, count: int) -> np.ndarray:
    """Return the first `count` distinct rows of `X[order]`, or all if there are fewer."""
    n_searched = count
    while True:
        n_searched *= _OVERSAMPLING
        first = np.sort(np.unique(X[order[:n_searched]], axis=0, return_index=True)[1])
        if len(first) >= count or n_searched >= len(X):
            return X[order[first[:count]]]
