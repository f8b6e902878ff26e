import numpy as np
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, Matern
from sklearn.utils.estimator_checks import parametrize_with_checks

from cookoff import SparseGPRegressor

LENGTHS = [0.7, 1.5, 3.0]
FIXED = {"length_scale": LENGTHS, "signal_variance": 2.0, "noise_variance": 0.05, "center_y": False}


def make_table(n, seed=0, noise=0.1):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 3))
    return X, np.sin(2 * X[:, 0]) + X[:, 1] + noise * rng.normal(size=n)


@parametrize_with_checks([SparseGPRegressor(max_iter=10)])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("kernel", "reference"),
    [("rbf", RBF(LENGTHS))] + [(f"matern{k}2", Matern(LENGTHS, nu=k / 2)) for k in (1, 3, 5)],
)
def test_exact_posterior_matches_scikit_learn(kernel, reference):
    (X, y), (queries, _) = make_table(300), make_table(50, 1)
    weight = np.random.default_rng(0).uniform(0.5, 3, 300)
    model = SparseGPRegressor(kernel=kernel, **FIXED).fit(X, y, weight)
    expected = GaussianProcessRegressor(2.0 * reference, alpha=0.05 / weight, optimizer=None)
    expected.fit(X, y)
    np.testing.assert_allclose(
        model.predict(queries, return_std=True),
        expected.predict(queries, return_std=True),
        atol=1e-9,
    )
    assert model.log_marginal_likelihood_value_ == pytest.approx(
        expected.log_marginal_likelihood_value_, abs=1e-8
    )


def test_inducing_points_that_cover_the_distinct_rows_give_the_exact_posterior():
    (X, y), (queries, _) = make_table(1200), make_table(50, 1)
    X = X[np.arange(1200) % 40]
    exact, sparse = (SparseGPRegressor(m, **FIXED).fit(X, y) for m in (1200, 60))
    assert len(sparse.inducing_points_) == 40
    np.testing.assert_allclose(
        sparse.predict(queries, True), exact.predict(queries, True), atol=1e-6
    )
    np.testing.assert_allclose(sparse.loo_residuals_, exact.loo_residuals_, atol=1e-6)
    assert sparse.log_marginal_likelihood_value_ == pytest.approx(
        exact.log_marginal_likelihood_value_, abs=1e-4
    )


def test_inducing_sets_are_nested_and_tighten_the_bound():
    X, y = make_table(400)
    small, large, exact = (SparseGPRegressor(m, **FIXED).fit(X, y) for m in (20, 100, 400))
    np.testing.assert_array_equal(small.inducing_points_, large.inducing_points_[:20])
    bounds = [model.log_marginal_likelihood_value_ for model in (small, large, exact)]
    assert bounds[0] < bounds[1] < bounds[2]


def test_leave_one_out_residuals_equal_refits():
    X, y = make_table(60)
    residuals = SparseGPRegressor(**FIXED).fit(X, y).loo_residuals_
    for row in (0, 31, 59):
        without = SparseGPRegressor(**FIXED).fit(X, y, np.arange(60) != row)
        assert residuals[row] == pytest.approx(y[row] - without.predict(X[[row]])[0])
        assert residuals[row] == pytest.approx(without.loo_residuals_[row])


def test_learning_finds_the_noise_and_the_uninformative_column_at_any_scale():
    X, y = make_table(400)
    model = SparseGPRegressor().fit(X, y)
    assert model.noise_variance_ == pytest.approx(0.01, rel=0.3)
    assert model.length_scale_[2] > 10 * model.length_scale_[0]
    scales = np.array([1e-6, 1e3, 1.0])
    rescaled = SparseGPRegressor().fit(X * scales + 1e3, y * 1e6 + 1e12)
    predictions = (rescaled.predict(X * scales + 1e3) - 1e12) / 1e6
    np.testing.assert_allclose(predictions, model.predict(X), atol=5e-3)


@pytest.mark.parametrize("n_inducing", [100, 1000])
@pytest.mark.parametrize("kernel", ["rbf", "matern12"])
def test_duplicates_constants_no_noise_and_far_queries(kernel, n_inducing):
    X, y = make_table(150, noise=0)
    X, y = np.tile(np.c_[X[:, :2], np.full(150, 0.1)], (2, 1)), np.tile(y, 2)
    model = SparseGPRegressor(n_inducing, kernel).fit(X, y)
    assert model.score(X, y) > 0.97
    assert np.isfinite(model.loo_residuals_).all()
    mean, std = model.predict(np.array([[1e9, 0, 0], [1e300, 0, 0]]), return_std=True)
    np.testing.assert_allclose(mean, y.mean())
    np.testing.assert_allclose(std**2, model.signal_variance_)
    np.testing.assert_allclose(model.fit(X, np.full(300, 7.0)).predict(X), 7.0)


@pytest.mark.parametrize(
    "params",
    [{"kernel": "cubic"}, {"n_inducing": 0}, {"length_scale": [1, 2]}, {"noise_variance": -1}],
)
def test_invalid_parameters_are_named(params):
    with pytest.raises(ValueError, match=next(iter(params))):
        SparseGPRegressor(**params).fit(*make_table(10))


def test_a_fit_that_exceeds_memory_is_rejected():
    with pytest.raises(ValueError, match="GB of memory"):
        SparseGPRegressor(10**6).fit(*make_table(10**6))
