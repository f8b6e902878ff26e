import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.utils.estimator_checks import parametrize_with_checks

from cookoff import KernelSmoother
from cookoff.kernels.local_fit import WINDOWS, LocalFit

FORMULAS = {
    "gaussian": lambda u: np.exp(-(u**2) / 2),
    "epanechnikov": lambda u: np.maximum(1 - u**2, 0),
    "tricube": lambda u: np.maximum(1 - u**3, 0) ** 3,
}


def make_table(n, d=2, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, size=(n, d))
    return X, np.sin(3 * X[:, 0]) + X[:, -1] + 0.1 * rng.normal(size=n)


@parametrize_with_checks(
    [KernelSmoother(), KernelSmoother("knn", 0, kernel="tricube", n_neighbors=5)]
)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("degree", [0, 1])
@pytest.mark.parametrize("bandwidth", [[0.02], [0.2, 0.5], [0.9] * 8])
def test_matches_statsmodels(degree, bandwidth):
    regression = pytest.importorskip("statsmodels.nonparametric.kernel_regression")
    d = len(bandwidth)
    (X, y), (queries, _) = make_table(3000, d), make_table(70, d, 1)
    reference = regression.KernelReg(y, X, "c" * d, ["lc", "ll"][degree], bandwidth, rng=0)
    model = KernelSmoother(bandwidth, degree).fit(X, y)
    assert np.abs(model.predict(queries) - reference.fit(queries)[0]).max() < 1e-8


@given(st.sampled_from(WINDOWS), st.integers(0, 1), st.booleans(), st.integers(1, 3))
def test_equals_weighted_least_squares(kernel, degree, adaptive, d):
    (X, y), (queries, _) = make_table(400, d), make_table(5, d, 1)
    weight = np.random.default_rng(0).uniform(0.2, 3, 400)
    model = KernelSmoother("knn" if adaptive else 1.5, degree, kernel=kernel).fit(X, y, weight)
    for query, prediction in zip(queries, model.predict(queries), strict=True):
        u = np.linalg.norm((X - query) / model.bandwidth_, axis=1)
        root = np.sqrt(weight * FORMULAS[kernel](u / (1.001 * np.sort(u)[29]) if adaptive else u))
        if adaptive and kernel != "gaussian":
            root[np.argsort(u)[30:]] = 0
        design = np.c_[np.ones(400), X - query][:, : 1 + degree * d]
        assert prediction == pytest.approx(np.linalg.lstsq(design * root[:, None], y * root)[0][0])


@given(st.sampled_from(WINDOWS), st.integers(0, 1), st.sampled_from([None, 12]), st.integers(0, 99))
def test_leaving_a_row_out_equals_a_fit_without_it(window, degree, n_neighbors, row):
    X, y = make_table(100)
    others = np.arange(100) != row
    # Without a ridge, a window with too few rows for a plane has no unique solution.
    full = LocalFit(X, y, np.ones(100), window, degree, n_neighbors, ridge=1e-6)
    without = LocalFit(X[others], y[others], np.ones(99), window, degree, n_neighbors, ridge=1e-6)
    assert full.predict(X, np.arange(100))[row] == pytest.approx(without.predict(X[[row]])[0])


def test_leave_one_out_beats_scotts_rule_on_an_oscillating_target():
    train, test = make_table(1000), make_table(500, seed=1)
    loo, scott = (KernelSmoother(rule).fit(*train).score(*test) for rule in ("loo", "scott"))
    assert loo > 0.98 > scott


@pytest.mark.parametrize("kernel", WINDOWS)
@pytest.mark.parametrize("bandwidth", ["loo", "knn", 1e-9])
def test_duplicates_constants_and_far_queries(kernel, bandwidth):
    X, _ = make_table(100, 1)
    X = np.tile(np.c_[X, X, np.full(100, 0.1)], (2, 1))
    y = 2 * X[:, 0]
    model = KernelSmoother(bandwidth, kernel=kernel).fit(X, y)
    np.testing.assert_allclose(model.predict(X), y, atol=1e-3)
    far = model.predict(np.array([[1e4, 1e4, 0.1], [1e200, 0, 0]]))
    assert y.max() - 0.5 < far[0] <= y.max() + np.ptp(y) + 1e-9
    assert np.isfinite(far[1])


@pytest.mark.parametrize(
    "params", [{"bandwidth": -1}, {"bandwidth": "best"}, {"bandwidth": [1] * 3}, {"degree": 2}]
)
def test_invalid_parameters_are_named(params):
    with pytest.raises(ValueError, match=next(iter(params))):
        KernelSmoother(**params).fit(*make_table(10))


def test_a_fit_that_exceeds_memory_is_rejected():
    with pytest.raises(ValueError, match="GB of memory"):
        KernelSmoother().fit(np.zeros((100, 100_000)), np.zeros(100))
