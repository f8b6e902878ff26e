import lightgbm
import numpy as np
import pytest
import xgboost
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.datasets import make_friedman1
from sklearn.decomposition import PCA
from sklearn.ensemble import (
    BaggingRegressor,
    GradientBoostingRegressor,
    HistGradientBoostingRegressor,
    RandomForestRegressor,
)
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, Matern
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Lasso, Ridge
from sklearn.metrics import r2_score
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVR

from cookoff import ASHASearchCV, SchedulerOptions
from cookoff.kernels.gp import SparseGPRegressor
from cookoff.kernels.smoother import KernelSmoother
from cookoff.search_cv import training
from cookoff.trees.boosted import BoostedTreesRegressor
from cookoff.trees.chef import ChefDecisionTreeRegressor, ChefRandomForestRegressor

X, y = make_friedman1(160, n_features=5, noise=1, random_state=0)
HOLDOUT = [(np.arange(120), np.arange(120, 160))]
RATE_SPACE = {"learning_rate": ("loguniform", 0.05, 1)}
BOOSTING = GradientBoostingRegressor(n_estimators=12, subsample=0.7, max_features=0.6)
# estimator, space, resource, whether it resumes
CASES = {
    "boosting": (BOOSTING, RATE_SPACE, "n_estimators", True),
    "boosting that stops": (
        GradientBoostingRegressor(n_estimators=60, n_iter_no_change=2),
        {"learning_rate": [0.5, 0.9]},
        "n_estimators",
        False,
    ),
    "histograms": (HistGradientBoostingRegressor(max_iter=12), RATE_SPACE, "max_iter", True),
    "histograms that stop": (
        HistGradientBoostingRegressor(max_iter=90, early_stopping=True, n_iter_no_change=2),
        {"learning_rate": [0.5, 0.9]},
        "max_iter",
        True,
    ),
    "forest": (RandomForestRegressor(9), {"max_features": [1, 3, 5]}, "n_estimators", True),
    "bagging": (BaggingRegressor(n_estimators=9), {"max_features": [3, 5]}, "n_estimators", True),
    "lightgbm": (
        lightgbm.LGBMRegressor(n_estimators=30, verbose=-1),
        RATE_SPACE,
        "n_estimators",
        False,
    ),
    "xgboost": (
        xgboost.XGBRegressor(n_estimators=12, subsample=0.7),
        RATE_SPACE,
        "n_estimators",
        False,
    ),
    "svr": (SVR(), {"C": ("loguniform", 1, 100)}, "n_samples", False),
    "kernel ridge": (KernelRidge(kernel="rbf"), {"alpha": [0.01, 1]}, "n_samples", False),
    "gp": (
        GaussianProcessRegressor(alpha=0.1, optimizer=None),
        {"kernel": [RBF(), Matern()]},
        "n_samples",
        False,
    ),
    "lasso": (Lasso(warm_start=True), {"alpha": [0.01, 0.1]}, "n_samples", False),
    "pipeline": (
        Pipeline([("pca", PCA(svd_solver="randomized")), ("none", None), ("gb", BOOSTING)]),
        {"pca__n_components": [3, 4], "gb__max_depth": [2, 3]},
        "gb__n_estimators",
        True,
    ),
    "nested pipeline": (
        make_pipeline(StandardScaler(), Pipeline([("gb", BOOSTING)])),
        {"standardscaler": ["passthrough", StandardScaler()]},
        "pipeline__gb__n_estimators",
        True,
    ),
    "swapped regressor": (Pipeline([("m", BOOSTING)]), {"m": [Ridge(), SVR()]}, "n_samples", False),
    "transformed target": (
        TransformedTargetRegressor(BOOSTING, transformer=StandardScaler()),
        {"regressor__max_depth": [2, 3]},
        "regressor__n_estimators",
        False,
    ),
    "cookoff boosting": (
        BoostedTreesRegressor(30, subsample=0.7),
        RATE_SPACE,
        "n_estimators",
        True,
    ),
    "cookoff boosting that stops": (
        BoostedTreesRegressor(90, early_stopping=True, n_iter_no_change=5),
        RATE_SPACE,
        "n_estimators",
        False,
    ),
    "cookoff forest": (ChefRandomForestRegressor(9), {"lambda_beta": [0, 1]}, "n_estimators", True),
    "cookoff tree": (ChefDecisionTreeRegressor(), {"max_depth": [2, 4]}, "n_samples", False),
    "cookoff gp": (
        SparseGPRegressor(max_iter=3),
        {"kernel": ["rbf", "laplace"]},
        "n_samples",
        False,
    ),
    "cookoff smoother": (KernelSmoother(), {"bandwidth": [0.3, 1.0]}, "n_samples", False),
}


@pytest.mark.parametrize("name", CASES)
def test_best_params_rebuild_the_model_that_was_scored(name):
    estimator, space, resource, resumes = CASES[name]
    search = ASHASearchCV(estimator, space, n_initial_configs=3, cv=HOLDOUT, random_state=0)
    search.set_params(error_score="raise").fit(X, y)
    assert search.resource_ == resource
    assert len(search.rungs_) > 1
    assert search.records_[-1].details["resumes"] == resumes
    model = clone(estimator).set_params(**search.best_params_)
    assert model.fit(X[:120], y[:120]).score(X[120:], y[120:]) == pytest.approx(search.best_score_)
    assert np.allclose(clone(model).fit(X, y).predict(X), search.predict(X))


def test_best_iteration_of_a_booster_with_a_log_link_is_selected_on_its_predictions():
    booster = BoostedTreesRegressor(40, loss="poisson", learning_rate=0.6, random_state=0)
    counts = np.random.default_rng(0).poisson(y / 4).astype(float)
    search = ASHASearchCV(booster, {}, cv=HOLDOUT, refit=False).fit(X, counts)
    stages = booster.fit(X[:120], counts[:120]).staged_predict(X[120:])
    scores = [r2_score(counts[120:], predictions) for predictions in stages]
    assert search.best_params_["n_estimators"] == np.argmax(scores) + 1
    assert search.best_params_["n_estimators"] not in search.rungs_
    assert search.best_score_ == pytest.approx(max(scores), abs=1e-6)


def test_warm_start_builds_each_tree_once(monkeypatch):
    fitted_stages, fit_stage = [], GradientBoostingRegressor._fit_stage

    def fit_and_count_stage(self, stage, *arguments, **kwargs):
        fitted_stages.append(stage)
        return fit_stage(self, stage, *arguments, **kwargs)

    monkeypatch.setattr(GradientBoostingRegressor, "_fit_stage", fit_and_count_stage)
    space = {"gradientboostingregressor__learning_rate": RATE_SPACE["learning_rate"]}
    pipeline = make_pipeline(StandardScaler(), BOOSTING)
    ASHASearchCV(pipeline, space, rungs=[2, 6, 20], n_initial_configs=9, refit=False).fit(X, y)
    assert len(fitted_stages) == 9 * 2 + 3 * 4 + 14


def test_trees_are_discarded_when_a_transformer_changes_between_rungs():
    class RandomShift(FunctionTransformer):
        def fit(self, X, y=None):
            self.shift_ = np.random.default_rng().normal(0, 100)
            return self

        def transform(self, X):
            return X + self.shift_

    boosting = GradientBoostingRegressor(n_estimators=30, max_depth=1, random_state=0)
    pipeline = Pipeline([("shift", RandomShift()), ("gb", boosting)])
    search = ASHASearchCV(pipeline, {"gb__max_depth": [1]}, cv=HOLDOUT).fit(X, y)
    expected = boosting.fit(X[:120], y[:120]).score(X[120:], y[120:])
    assert search.cv_results_["curve"][0][-1][1] == pytest.approx(expected, abs=0.02)


@pytest.mark.filterwarnings("error")
def test_network_resumes_by_epochs():
    network = MLPRegressor(hidden_layer_sizes=(4,), max_iter=9, random_state=0)
    search = ASHASearchCV(network, {"learning_rate_init": [0.05]}, cv=HOLDOUT, refit=False).fit(
        X, y
    )
    network.set_params(learning_rate_init=0.05)
    for _ in range(9):
        network.partial_fit(X[:120], y[:120])
    assert search.best_score_ == pytest.approx(network.score(X[120:], y[120:]))


@pytest.mark.filterwarnings("error")
def test_warm_start_of_a_linear_model_is_not_used_to_resume():
    search = ASHASearchCV(Lasso(max_iter=9, warm_start=True), {"alpha": [1e-3]}, refit=False)
    search.set_params(resource="max_iter").fit(X, y)
    assert not search.records_[-1].details["resumes"]


def test_row_subsets_are_nested_and_the_validation_rows_never_change():
    fitted, predicted_inputs = [], []

    class RecordingRegressor(RegressorMixin, BaseEstimator):
        def __init__(self, a=0):
            self.a = a

        def fit(self, X, y):
            fitted.append(set(y))
            return self

        def predict(self, X):
            predicted_inputs.append(X.tobytes())
            return X[:, 0]

    ASHASearchCV(RecordingRegressor(), {"a": [1]}, rungs=[0.1, 0.5, 1]).fit(X, y)
    assert [len(rows) for rows in fitted] == [12, 60, 120, 160]
    assert fitted[0] < fitted[1] < fitted[2] < fitted[3]
    assert predicted_inputs == predicted_inputs[:1] * 3


@pytest.mark.parametrize(
    ("arguments", "rungs"),
    [
        ({}, [1, 4, 12]),
        ({"min_resource": 2, "max_resource": 20}, [2, 6, 20]),
        ({"min_resource": 0.25}, [3, 12]),
        ({"rungs": np.array([1, 5])}, [1, 5]),
        ({"rungs": [0.25, 1.0], "max_resource": 8}, [2, 8]),
        ({"resource": "n_samples", "max_resource": 0.5, "reduction_factor": 2}, [30, 60]),
    ],
)
def test_rungs_follow_the_arguments(arguments, rungs):
    search = ASHASearchCV(BOOSTING, {"max_depth": [1]}, refit=False, **arguments)
    assert search.fit(X, y).rungs_ == rungs


def test_training_in_chunks_under_a_deadline_gives_the_same_curves():
    search = ASHASearchCV(BOOSTING, RATE_SPACE, n_initial_configs=3, random_state=0)
    search.set_params(options=SchedulerOptions(synchronous=True))
    expected = search.fit(X, y).cv_results_["curve"].tolist()
    assert search.set_params(time_budget=1000).fit(X, y).cv_results_["curve"].tolist() == expected


def test_booster_that_cannot_resume_is_fitted_once_per_rung():
    fits = []

    class CountingRegressor(lightgbm.LGBMRegressor):
        def fit(self, X, y):
            fits.append(self.n_estimators)
            return super().fit(X, y)

    estimator = CountingRegressor(verbose=-1, random_state=0)
    search = ASHASearchCV(estimator, {"max_depth": [-1]}, rungs=[4, 9], cv=HOLDOUT, refit=False)
    search.set_params(options=SchedulerOptions(eval_interval=3)).fit(X, y)
    assert fits == [4, 9]
    assert [count for count, _ in search.cv_results_["curve"][0]] == [3, 4, 6, 9]
    for count, score in search.cv_results_["curve"][0]:
        estimator.set_params(n_estimators=count).fit(X[:120], y[:120])
        assert score == pytest.approx(estimator.score(X[120:], y[120:]))


@pytest.mark.parametrize("estimator", [BOOSTING, BoostedTreesRegressor(12)])
def test_stage_blocks_equal_staged_predict(estimator, monkeypatch):
    monkeypatch.setattr(training, "_BLOCK_SIZE", 5 * len(X))
    model = clone(estimator).fit(X, y)
    expected = np.array(list(model.staged_predict(X)))
    counts, blocks = zip(*training.iterate_stage_blocks(model, X, len(X), 11), strict=True)
    assert np.concatenate(counts).tolist() == list(range(1, 12))
    assert np.allclose(np.vstack(blocks), expected[:11])
    assert np.allclose(training.predict_stage(model, X, 7), expected[6])
