import pickle
import threading
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import pytest
import sklearn
from lightgbm import LGBMRegressor
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor, StackingRegressor
from sklearn.gaussian_process.kernels import RBF, Matern
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

import cookoff
from cookoff.families.base import Fit, Task
from cookoff.families.estimator import build_estimator_families, fit_within_time_limit
from cookoff.search.jobs import JobStoppedError

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 3))
Y = 50 + 5 * X[:, 0] * X[:, 1] + X[:, 2] + RNG.normal(0, 0.1, 300)


class Broken(RegressorMixin, BaseEstimator):
    def __init__(self, level=0.0):
        self.level = level

    def fit(self, X, y):
        raise ArithmeticError("never works")

    def predict(self, X):
        return X[:, 0]


class Spy(RegressorMixin, BaseEstimator):
    seen: ClassVar[list] = []

    def __init__(self, n_jobs=-1, random_state=None):
        self.n_jobs, self.random_state = n_jobs, random_state

    def fit(self, X, y, sample_weight=None):
        self.seen.append((np.isnan(X).any(), y.copy(), sample_weight, self.get_params()))
        X[:], y[:], self.is_fitted_ = 0, 0, True
        return self

    def predict(self, X):
        X[:] = 0
        return np.zeros(len(X))


def fit_regressor(families, X=X, y=Y, sample_weight=None, **arguments):
    arguments = {"max_trials": 4, "cv": 3, "n_jobs": 1, "random_state": 0} | arguments
    return cookoff.AutoRegressor(families=families, **arguments).fit(X, y, sample_weight)


def make_quadratic_pipeline(alpha=0.01):
    return make_pipeline(PolynomialFeatures(2), Ridge(alpha))


def test_well_specified_pipeline_ranks_first_and_can_be_pickled_but_not_saved(tmp_path):
    model = fit_regressor([make_quadratic_pipeline(), KNeighborsRegressor(), Ridge(), Ridge(1e4)])
    names = ["Ridge pipeline", "KNeighborsRegressor", "Ridge", "Ridge 2"]
    assert set(model.leaderboard_["family"]) == set(names)
    assert model.leaderboard_["family"][0] == names[0] and model.score(X, Y) > 0.999
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X))
    assert cookoff.refit(model, X, Y + 100).score(X, Y + 100) > 0.999
    with pytest.raises(ValueError, match=r"Ridge pipeline.*pickle"):
        model.save(tmp_path / "model.cookoff")
    assert not list(tmp_path.iterdir())
    model.report(tmp_path / "report.html", X, Y)


def test_finite_space_has_no_repeats_and_the_estimator_is_unchanged(capfd):
    estimator = LGBMRegressor(n_estimators=27, n_jobs=4)
    before = pickle.dumps(estimator)
    model = fit_regressor((estimator, {"num_leaves": [2, 4, 15]}), max_trials=20)
    leaderboard = model.leaderboard_
    assert leaderboard["settings"].n_unique() == leaderboard.height == 4
    assert (leaderboard["resource"][0], leaderboard["resource"].min()) == (27, 3)
    assert pickle.dumps(estimator) == before and not capfd.readouterr().out


def test_an_estimator_that_always_raises_is_disabled_and_named():
    with pytest.warns(cookoff.DataWarning, match="Broken gave no result.*never works"):
        model = fit_regressor(
            [make_quadratic_pipeline(), (Broken(), {"level": ("uniform", 0, 1)})], max_trials=40
        )
    assert model.score(X, Y) > 0.999 and model.leaderboard_.height < 20
    with pytest.raises(RuntimeError, match="never works"):
        fit_regressor(Broken())


def test_estimator_gets_copied_rows_the_original_target_weights_a_seed_and_one_thread():
    X_missing, weights = np.where(X > 2, np.nan, X), np.arange(300) % 3 + 1.0
    Spy.seen.clear()
    model = fit_regressor(
        [make_pipeline(StandardScaler(), Spy()), Spy(), make_quadratic_pipeline()],
        X_missing,
        Y,
        weights,
    )
    assert len(Spy.seen) == 6 and model.score(X_missing, Y) > 0.5
    for has_missing, y, received_weights, parameters in Spy.seen:
        assert not has_missing and np.isin(y, Y).all()
        assert received_weights.max() == pytest.approx(3 * received_weights.min())
        assert parameters["n_jobs"] == 1 and parameters["random_state"] is not None


@pytest.mark.parametrize("is_requested", [True, False])
def test_weights_follow_the_fit_request_under_metadata_routing(is_requested):
    Spy.seen.clear()
    with sklearn.config_context(enable_metadata_routing=True):
        spy = Spy().set_fit_request(sample_weight=is_requested)
        fit_regressor(
            [make_pipeline(StandardScaler(), spy), spy], sample_weight=np.arange(300) % 3 + 1.0
        )
    assert [weights is not None for _, _, weights, _ in Spy.seen] == [is_requested] * 6


def test_estimators_that_need_the_original_target_work():
    counts = RNG.poisson(np.exp(X[:, 0])).astype(float)
    log_ridge = TransformedTargetRegressor(Ridge(), func=np.log1p, inverse_func=np.expm1)
    trees = HistGradientBoostingRegressor(max_iter=5), {"loss": ["poisson"]}
    model = fit_regressor(
        [PoissonRegressor(alpha=0), log_ridge, trees], X, counts, 1 + (X[:, 1] > 0)
    )
    assert model.leaderboard_["error"].null_count() == 4
    assert model.leaderboard_["family"][0] == "PoissonRegressor"


def test_only_estimators_that_accept_missing_values_get_them():
    forest = RandomForestRegressor()
    entries = [
        forest,
        make_pipeline(StandardScaler(), forest),
        StackingRegressor([("r", Ridge())]),
        make_quadratic_pipeline(),
    ]
    assert [f.view for f in build_estimator_families(entries, [])] == [
        "tree",
        "tree",
        "dense",
        "dense",
    ]


def test_run_directory_resumes_objects_in_a_space_and_detects_a_change(tmp_path):
    def run(alpha, kernels):
        return fit_regressor([(KernelRidge(alpha), {"kernel": kernels}), Ridge()], run_dir=tmp_path)

    first = run(0.1, [RBF(), Matern()])
    assert first.leaderboard_["settings"].str.contains("#2 Matern").any()
    np.testing.assert_allclose(run(0.1, [RBF(), Matern()]).predict(X), first.predict(X))
    for changed in [(0.2, [RBF(), Matern()]), (0.1, [RBF(2), Matern()])]:
        with pytest.raises(ValueError, match="families"):
            run(*changed)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (Ridge, r"Ridge\(\)"),
        (LogisticRegression(), "regressors"),
        (StandardScaler(), "regressors"),
        ((Ridge(), {"alfa": [1, 2]}), "alfa"),
        ((Ridge(), [1, 2]), "pairs"),
    ],
)
def test_invalid_entry_is_rejected_before_the_search(entry, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit_regressor(["linear", entry])


@pytest.mark.parametrize("power", [1, 2, 3])
@pytest.mark.parametrize("full_seconds", [0.1, 1000])
def test_fits_of_unknown_cost_meet_their_time_limit(monkeypatch, power, full_seconds):
    now, fractions = [0.0], []
    monkeypatch.setattr(
        "cookoff.families.estimator.time", SimpleNamespace(perf_counter=lambda: now[0])
    )

    def fit_sample(task, fraction):
        now[0] += full_seconds * fraction**power
        fractions.append(fraction)
        return Fit(None, None)

    rows = np.zeros(1_000_000)
    tasks = [Task(rows, rows, rows, 0, X_valid=rows, seconds=10.0)] * 4
    fits = fit_within_time_limit(fit_sample, tasks, 1.0)
    assert len(fits) == 4 and now[0] < 10
    assert fractions[-1] == 1 if full_seconds < 1 else now[0] > 2


def test_blocked_fit_is_abandoned():
    started, release = threading.Event(), threading.Event()

    def block_until_released(task, fraction):
        started.set()
        release.wait()

    task = Task(X, Y, Y, 0, should_stop=started.is_set)
    with pytest.raises(JobStoppedError):
        fit_within_time_limit(block_until_released, [task], 1.0)
    release.set()
