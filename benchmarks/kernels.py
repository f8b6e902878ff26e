"""The kernel estimators beside scikit-learn's and statsmodels'."""

import numpy as np
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel
from sklearn.preprocessing import StandardScaler
from statsmodels.nonparametric.kernel_regression import KernelReg

from benchmarks.runner import Options, Rows
from benchmarks.synthetic import generate_friedman
from benchmarks.tables import load_splits
from benchmarks.timing import time_call
from cookoff import KernelSmoother, SparseGPRegressor


def measure_gp(options: Options) -> Rows:
    """An RBF Gaussian process on 2,000 rows beside scikit-learn's; memory on a million rows."""
    large = generate_friedman(1_000_000, 10)
    SparseGPRegressor().fit(large.X_train[:20], large.y_train[:20])
    for split in load_splits(options, ["kin8nm"]):
        (X, X_test), y = split.to_arrays(), split.y_train[:2000]
        scaler = StandardScaler().fit(X[:2000])
        X, X_test = scaler.transform(X[:2000]), scaler.transform(X_test)
        kernel = ConstantKernel() * RBF(np.ones(X.shape[1])) + WhiteKernel(0.1)
        models = {
            "scikit-learn": GaussianProcessRegressor(kernel, normalize_y=True),
            "cookoff": SparseGPRegressor(kernel="rbf"),
        }
        for name, model in models.items():
            seconds = time_call(model.fit, X, y).seconds
            rmse = split.compute_rmse(model.predict(X_test))
            yield f"{split.label}, {name}", {"fit s": seconds, "RMSE": rmse}
    timing = time_call(SparseGPRegressor(500).fit, large.X_train, large.y_train, track_memory=True)
    yield large.label, {"fit s": timing.seconds, "peak MB": timing.megabytes}


def measure_smoother(options: Options) -> Rows:
    """2,000 queries of a kernel smoother on 10,000 rows, beside statsmodels."""
    random = np.random.default_rng(options.seeds[0])
    for column_count in (2, 8):
        X, queries = np.split(random.normal(size=(12_000, column_count)), [10_000])
        y = np.sin(2 * X[:, 0]) + X[:, 0] * X[:, 1] + random.normal(0, 0.1, len(X))
        for degree, regression_type in enumerate(("lc", "ll")):
            model = KernelSmoother("scott", degree).fit(X, y)
            model.predict(queries[:1])
            timing = time_call(model.predict, queries, repeat_seconds=0.3)
            peer = KernelReg(y, X, "c" * column_count, regression_type, model.bandwidth_, rng=0)
            peer_timing = time_call(peer.fit, queries)
            metrics = {
                "ms": 1e3 * timing.seconds,
                "speed-up": peer_timing.seconds / timing.seconds,
                "max difference": np.abs(timing.result - peer_timing.result[0]).max(),
            }
            yield f"{column_count} columns, degree {degree}", metrics
