import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import approx_fprime
from scipy.spatial.distance import cdist
from sklearn.gaussian_process.kernels import RBF, Matern

from cookoff.kernels import cholesky
from cookoff.kernels.functions import (
    KERNELS,
    as_points,
    compute_covariance,
    compute_kernel_sum,
    compute_squared_distances,
)
from cookoff.kernels.posterior import compute_loss_and_gradient

REFERENCES = {
    "rbf": RBF(),
    "matern12": Matern(nu=0.5),
    "matern32": Matern(nu=1.5),
    "matern52": Matern(nu=2.5),
    "laplace": lambda A, B: np.exp(-cdist(A, B, "cityblock")),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-6), (np.float64, 1e-14)])
@given(
    kernel=st.sampled_from(list(REFERENCES)),
    shape=st.tuples(st.integers(1, 150), st.integers(1, 150), st.integers(1, 9)),
    scale=st.sampled_from([1e-3, 1.0, 1e3]),
)
def test_covariances_match_the_formulas(dtype, tolerance, kernel, shape, scale):
    rng = np.random.default_rng(0)
    A, B = ((scale * rng.normal(size=(n, shape[2]))).astype(dtype) for n in shape[:2])
    a, b = as_points(A, dtype), as_points(B, dtype)
    A, B, reference = A.astype(float), B.astype(float), REFERENCES[kernel]
    assert np.abs(compute_covariance(kernel, a, b) - reference(A, B)).max() < tolerance
    assert np.abs(np.triu(compute_covariance(kernel, a) - reference(A, A))).max() < tolerance


def test_blocked_sums_and_distances_equal_dense_ones():
    rng = np.random.default_rng(0)
    A, B, coefficients = (
        rng.normal(size=(500, 3)),
        rng.normal(size=(900, 3)),
        np.arange(900.0),
    )
    sums = compute_kernel_sum("rbf", as_points(A), as_points(B), coefficients)
    np.testing.assert_allclose(sums, RBF()(A, B) @ coefficients)
    distances = compute_squared_distances(as_points(A), as_points(B), slice(5, 70))
    np.testing.assert_allclose(distances, cdist(A, B[5:70], "sqeuclidean"))


@pytest.mark.parametrize("kernel", KERNELS)
def test_likelihood_gradient_matches_finite_differences(kernel):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, 3)).round(1)
    X[1] = X[0]
    data = (kernel, X, rng.normal(size=150), rng.uniform(0.5, 2, 150))
    logs = rng.normal(size=5) / 2
    numeric = approx_fprime(logs, lambda logs: compute_loss_and_gradient(logs, *data)[0], 1e-7)
    np.testing.assert_allclose(
        compute_loss_and_gradient(logs, *data)[1], numeric, rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("size", [1, 7, 300, 700])
def test_blocked_cholesky_equals_numpy(size, monkeypatch):
    monkeypatch.setattr(cholesky, "_MAX_UNBLOCKED_ROWS", 256)
    rows = np.random.default_rng(0).normal(size=(size + 5, size))
    K = rows.T @ rows + np.eye(size)
    R, inverse = cholesky.factorize(np.triu(K)), np.linalg.inv(K)
    np.testing.assert_allclose(R, np.linalg.cholesky(K).T, atol=1e-10)
    np.testing.assert_allclose(cholesky.solve(R, rows[0]), inverse @ rows[0], atol=1e-10)
    np.testing.assert_allclose(cholesky.invert(R), np.triu(inverse), atol=1e-10)
    first = size // 3
    np.testing.assert_allclose(
        cholesky.compute_inverse_diagonal(R, first), np.diag(inverse)[first:]
    )


def test_jitter_factorizes_a_singular_matrix_but_not_nan():
    R = np.triu(cholesky.factorize_with_noise(lambda: np.ones((4, 4)), 0.0))
    np.testing.assert_allclose(R.T @ R, 1.0)
    with pytest.raises(np.linalg.LinAlgError):
        cholesky.factorize_with_noise(lambda: np.full((4, 4), np.nan), 0.0)


def test_lapack_rejects_non_contiguous_rows():
    with pytest.raises(TypeError, match="contiguous rows"):
        cholesky.whiten(np.eye(3), np.ones((3, 6))[:, ::2])
