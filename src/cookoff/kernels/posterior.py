"""A Gaussian process with one kernel: its marginal likelihood, and exact and sparse posteriors."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
lazy from scipy.optimize import minimize

from cookoff.kernels import cholesky
from cookoff.kernels.functions import (
    as_points,
    compute_covariance,
    compute_covariance_gradient,
    compute_kernel_sum,
    compute_squared_norms,
    split_rows,
)

#: BLAS needs this many rows at a time to run at full speed.
BLOCK_ROWS = 512
# Relative to the signal variance. It keeps near-duplicate inducing points from being singular.
_INDUCING_JITTER = 1e-10
# Bounds for standardized columns and targets.
_LENGTH_BOUNDS, _SIGNAL_BOUNDS, _NOISE_BOUNDS = (1e-3, 1e4), (1e-4, 1e4), (1e-8, 1e2)
_FIRST_BLOCK_SIZE = 250
# The minimum gain per row of an iteration. It grows with the block size, as the cost does.
_TOLERANCE = 3e-5


class Hyperparameters(NamedTuple):
    length_scale: np.ndarray
    signal_variance: float
    noise_variance: float


@dataclass
class Posterior:
    kernel: str
    params: Hyperparameters
    points: np.ndarray
    coefficients: np.ndarray
    #: The Cholesky factor of the points' covariance, with the noise if the posterior is exact.
    factor: np.ndarray
    #: That of the precision of the whitened inducing values. None if the posterior is exact.
    precision_factor: np.ndarray | None = None

    def predict_mean(self, X: np.ndarray) -> np.ndarray:
        Z = as_points(X / self.params.length_scale)
        coefficients = self.params.signal_variance * self.coefficients
        return compute_kernel_sum(self.kernel, Z, self.points, coefficients)

    def predict_variance(self, X: np.ndarray) -> np.ndarray:
        """Return the variance of the latent function, without the noise."""
        out = np.full(len(X), self.params.signal_variance)
        for block, features in self.iter_features(X):
            out[block] -= compute_squared_norms(features)
            if self.precision_factor is not None:
                whitened = cholesky.whiten(self.precision_factor, features)
                out[block] += compute_squared_norms(whitened)
        return np.maximum(out, 0.0)

    def iter_features(self, X: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield blocks of rows of `X`, with their whitened covariances with the points."""
        for block in split_rows(len(X), len(self.factor), BLOCK_ROWS):
            Z = as_points(X[block] / self.params.length_scale)
            cross = compute_covariance(self.kernel, Z, self.points, self.params.signal_variance)
            yield block, cholesky.whiten(self.factor, cross)


class FittedPosterior(NamedTuple):
    posterior: Posterior
    #: With inducing points, its variational lower bound.
    log_likelihood: float
    loo_residuals: np.ndarray


def fit_exact(
    kernel: str, params: Hyperparameters, X: np.ndarray, y: np.ndarray, weights: np.ndarray
) -> FittedPosterior:
    Z = as_points(X / params.length_scale)
    R = _factorize_covariance(kernel, Z, params.signal_variance, params.noise_variance / weights)
    coefficients = cholesky.solve(R, y)
    return FittedPosterior(
        Posterior(kernel, params, Z, coefficients, R),
        -_compute_negative_log_likelihood(R, y, coefficients),
        coefficients / cholesky.compute_inverse_diagonal(R),
    )


def fit_sparse(
    kernel: str,
    params: Hyperparameters,
    X: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    inducing: np.ndarray,
) -> FittedPosterior:
    """Fit the variational posterior of Titsias (2009): ridge regression on whitened covariances."""
    signal, precision = params.signal_variance, weights / params.noise_variance
    Z = as_points(inducing / params.length_scale)
    R = _factorize_covariance(kernel, Z, signal, np.full(len(inducing), _INDUCING_JITTER * signal))
    posterior = Posterior(kernel, params, Z, np.zeros(len(R)), R)

    gram, projection = np.zeros_like(R), np.zeros(len(R))
    for block, features in posterior.iter_features(X):
        projection += (precision[block] * y[block]) @ features
        features *= np.sqrt(precision[block])[:, None]
        cholesky.add_gram(gram, features, 1.0)
    trace_term = signal * precision.sum() - np.trace(gram)
    posterior.precision_factor = P = cholesky.factorize_with_noise(gram.copy, 1.0)
    whitened_mean = cholesky.solve(P, projection)
    # R⁻¹v = K⁻¹Rᵀv
    posterior.coefficients = cholesky.solve(R, whitened_mean @ np.triu(R))

    residuals = np.empty(len(y))
    for block, features in posterior.iter_features(X):
        residuals[block] = y[block] - features @ whitened_mean
        leverage = precision[block] * compute_squared_norms(cholesky.whiten(P, features))
        residuals[block] /= np.maximum(1 - leverage, np.finfo(float).eps)

    misfit = precision @ y**2 - projection @ whitened_mean
    log_determinant = 2 * np.log(np.diagonal(P)).sum() + np.log(2 * np.pi / precision).sum()
    return FittedPosterior(posterior, -float(misfit + log_determinant + trace_term) / 2, residuals)


def learn_hyperparameters(
    kernel: str,
    X: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    fixed: np.ndarray,
    block_size: int,
    max_iter: int,
) -> tuple[Hyperparameters, int]:
    """Maximize the likelihood of independent blocks of rows. Also return the iteration count.

    Small blocks of consecutive rows give rough values cheaply. Blocks of growing size, of rows that
    are neighbors under those values, refine them and approximate the full likelihood well. `fixed`
    has the length scales, the signal variance and the noise variance, with NaN for those to learn.
    """
    is_free, n_columns = np.isnan(fixed), X.shape[1]
    std, mean_square = X.std(axis=0), float(np.mean(y**2)) or 1.0
    std[np.ptp(X, axis=0) == 0] = 1.0
    scales = np.r_[std, mean_square, mean_square * np.mean(weights)]
    initial = np.r_[np.full(n_columns, np.sqrt(n_columns)), 1.0, 0.1]
    logs = np.log(np.where(is_free, scales * initial, fixed))
    bounds = np.log(
        scales[:, None] * [*[_LENGTH_BOUNDS] * n_columns, _SIGNAL_BOUNDS, _NOISE_BOUNDS]
    )

    def evaluate(free_logs: np.ndarray, blocks: list[np.ndarray]) -> tuple[float, np.ndarray]:
        logs[is_free] = free_logs
        terms = [compute_loss_and_gradient(logs, kernel, X[i], y[i], weights[i]) for i in blocks]
        # Per row and independent of the target's scale, so that one tolerance suits every table.
        loss = sum(loss for loss, _ in terms) / len(y) - np.log(mean_square) / 2
        return loss, np.sum([gradient for _, gradient in terms], axis=0)[is_free] / len(y)

    n_iter, size = 0, min(_FIRST_BLOCK_SIZE, block_size)
    blocks = np.array_split(np.arange(len(y)), -(-len(y) // size))
    while is_free.any():
        result = minimize(
            evaluate,
            logs[is_free],
            args=(blocks,),
            method="L-BFGS-B",
            jac=True,
            bounds=bounds[is_free],
            options={"maxiter": max_iter, "ftol": _TOLERANCE * size / _FIRST_BLOCK_SIZE},
        )
        logs[is_free], n_iter = result.x, n_iter + result.nit
        if size >= min(block_size, len(y)):
            break
        size = min(2 * size, block_size)
        blocks = _split_by_kd_tree(X / np.exp(logs[:-2]), np.arange(len(y)), size)
    values = np.where(is_free, np.exp(logs), fixed)
    return Hyperparameters(values[:-2], float(values[-2]), float(values[-1])), n_iter


def compute_loss_and_gradient(
    logs: np.ndarray, kernel: str, X: np.ndarray, y: np.ndarray, weights: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the negative log likelihood, and its gradient by `logs`.

    `logs` has the logarithms of the length scales, the signal variance and the noise variance.
    """
    values = np.exp(logs)
    Z, signal, noise = as_points(X / values[:-2]), values[-2], values[-1] / weights
    R = _factorize_covariance(kernel, Z, signal, noise)
    coefficients = cholesky.solve(R, y)
    # K⁻¹ − K⁻¹yyᵀK⁻¹ is twice the gradient by K.
    grad_K = cholesky.invert(R)
    cholesky.add_gram(grad_K, coefficients[None], -1.0)
    grad_points, grad_signal = compute_covariance_gradient(kernel, Z, signal, grad_K)
    gradient = np.r_[-(grad_points * Z).sum(axis=1), grad_signal, np.diagonal(grad_K) @ noise]
    return _compute_negative_log_likelihood(R, y, coefficients), gradient / 2


def _compute_negative_log_likelihood(R: np.ndarray, y: np.ndarray, alpha: np.ndarray) -> float:
    """Return −log N(y | 0, K), from the factor of K and alpha = K⁻¹y."""
    log_determinant = 2 * np.log(np.diagonal(R)).sum()
    return float(y @ alpha + log_determinant + len(y) * np.log(2 * np.pi)) / 2


def _factorize_covariance(
    kernel: str, Z: np.ndarray, variance: float, noise: np.ndarray
) -> np.ndarray:
    """Return the Cholesky factor of the covariance of noisy targets at the points `Z`."""
    return cholesky.factorize_with_noise(
        lambda: compute_covariance(kernel, Z, None, variance), noise
    )


def _split_by_kd_tree(Z: np.ndarray, rows: np.ndarray, max_size: int) -> list[np.ndarray]:
    if len(rows) <= max_size:
        return [rows]
    halves = np.array_split(rows[np.argsort(Z[rows, Z[rows].std(axis=0).argmax()])], 2)
    return [block for half in halves for block in _split_by_kd_tree(Z, half, max_size)]
