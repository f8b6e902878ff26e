import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from scipy import sparse
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.datasets import make_friedman1
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.exceptions import FitFailedWarning
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import KFold, cross_val_score
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from cookoff import ASHASearchCV, SchedulerOptions

X, y = make_friedman1(160, noise=1, random_state=0)
ALPHAS = {"alpha": ("loguniform", 1e-3, 1e2)}
HOLDOUT = [(np.arange(120), np.arange(120, 160))]


def make_boosting_search(**params):
    space = {"learning_rate": ("loguniform", 0.01, 1), "max_depth": [1, 2, 3]}
    params = {"n_initial_configs": 9, "random_state": 0, **params}
    return ASHASearchCV(GradientBoostingRegressor(n_estimators=18, subsample=0.8), space, **params)


def make_ridge_search(estimator=None, space=ALPHAS, **params):
    params = {"n_initial_configs": 4, "random_state": 0, **params}
    return ASHASearchCV(Ridge() if estimator is None else estimator, space, **params)


def get_curves(search):
    return search.cv_results_["curve"].tolist()


def test_results_follow_scikit_learn_conventions():
    search = make_boosting_search(n_initial_configs=27).fit(X, y)
    table = pd.DataFrame(search.cv_results_).sort_values("rank_test_score")
    assert (search.resource_, search.rungs_) == ("n_estimators", [2, 6, 18])
    assert table.index[0] == search.best_index_
    assert table.params.iloc[0] == search.best_params_
    assert table.mean_test_score.iloc[0] == search.best_score_
    assert table.rung.tolist() == [2] * 3 + [1] * 6 + [0] * 18
    assert table.status.tolist() == ["completed"] * 3 + ["eliminated"] * 24
    assert all(rung.mean_test_score.is_monotonic_decreasing for _, rung in table.groupby("rung"))
    assert [amount for amount, _ in table.curve.iloc[0]] == [2, 6, 18]
    assert (len(search.records_), search.stop_reason_) == (39, "every trial was decided")
    assert 0 < search.scheduling_share_ < 1
    rebuilt = clone(search.estimator).set_params(**search.best_params_).fit(X, y)
    assert np.array_equal(rebuilt.predict(X), pickle.loads(pickle.dumps(search)).predict(X))


def test_best_iteration_is_selected_when_more_trees_overfit():
    estimator = GradientBoostingRegressor(n_estimators=60, max_depth=5, random_state=0)
    noisy = y + np.random.default_rng(0).normal(0, 5, len(y))
    search = ASHASearchCV(estimator, {"learning_rate": [0.3]}, cv=HOLDOUT).fit(X, noisy)
    full_model = estimator.set_params(learning_rate=0.3).fit(X[:120], noisy[:120])
    errors = [np.mean((p - noisy[120:]) ** 2) for p in full_model.staged_predict(X[120:])]
    assert search.best_params_["n_estimators"] == np.argmin(errors) + 1 < 60
    assert len(search.best_estimator_.estimators_) == np.argmin(errors) + 1


@pytest.mark.parametrize(
    "scoring",
    [None, "explained_variance", "neg_mean_absolute_error", "neg_root_mean_squared_error"],
)
def test_folds_are_averaged_as_cross_val_score_does(scoring):
    search = make_boosting_search(cv=3, scoring=scoring, n_initial_configs=3).fit(X, y)
    scores = cross_val_score(search.best_estimator_, X, y, cv=3, scoring=scoring)
    splits = [search.cv_results_[f"split{i}_test_score"][search.best_index_] for i in range(3)]
    assert splits == pytest.approx(scores)
    assert search.best_score_ == pytest.approx(scores.mean())


@pytest.mark.parametrize("name", ["sample_weight", "ridge__sample_weight"])
def test_weights_apply_to_fit_and_score(name):
    weights = np.random.default_rng(0).exponential(size=len(y)) ** 3
    pipeline = make_pipeline(StandardScaler(), Ridge())
    search = make_ridge_search(pipeline, {"ridge__alpha": [3.0]}, cv=HOLDOUT).fit(
        X, y, **{name: weights}
    )
    model = pipeline.set_params(ridge__alpha=3.0)
    model.fit(X[:120], y[:120], ridge__sample_weight=weights[:120])
    assert search.best_score_ == pytest.approx(model.score(X[120:], y[120:], weights[120:]))
    assert np.allclose(search.predict(X), model.fit(X, y, ridge__sample_weight=weights).predict(X))


def test_sklearn_config_reaches_the_trials():
    weights = np.random.default_rng(0).exponential(size=len(y))
    with sklearn.config_context(enable_metadata_routing=True):
        model = make_pipeline(
            StandardScaler().set_fit_request(sample_weight=True),
            Ridge().set_fit_request(sample_weight=True).set_score_request(sample_weight=True),
        )
        search = make_ridge_search(model, {"ridge__alpha": [1.0]}, cv=HOLDOUT).fit(
            X, y, sample_weight=weights
        )
        model.fit(X[:120], y[:120], sample_weight=weights[:120])
        expected = model.score(X[120:], y[120:], sample_weight=weights[120:])
    assert search.best_score_ == pytest.approx(expected)


@pytest.mark.parametrize("cv", [None, 3])
def test_groups_do_not_span_a_split(cv):
    groups = np.arange(160) % 40
    duplicate_rows, noise = X[groups], np.random.default_rng(0).normal(size=40)[groups]
    search = make_ridge_search(KNeighborsRegressor(), {"n_neighbors": [1]}, cv=cv)
    assert search.fit(duplicate_rows, noise).best_score_ > 0.8
    assert search.fit(duplicate_rows, noise, groups=groups).best_score_ < 0


@pytest.mark.parametrize(
    "convert", [pd.DataFrame, pl.DataFrame, sparse.coo_array, np.ndarray.tolist]
)
def test_every_container_type_gives_the_same_search(convert):
    search = make_ridge_search(KernelRidge())
    expected = search.fit(X, y).best_score_
    assert search.fit(convert(X), pd.Series(y, index=range(5, 165))).best_score_ == pytest.approx(
        expected
    )


def test_precomputed_kernel_is_sliced_on_both_axes():
    precomputed = make_ridge_search(KernelRidge(kernel="precomputed")).fit(X @ X.T, y)
    assert precomputed.best_score_ == pytest.approx(
        make_ridge_search(KernelRidge()).fit(X, y).best_score_
    )


class FailingRegressor(RegressorMixin, BaseEstimator):
    def __init__(self, mode="succeeds", steps=9):
        self.mode = mode
        self.steps = steps

    def fit(self, X, y):
        if self.mode == "raises" or (self.mode == "fails late" and self.steps == 9):
            raise ArithmeticError("fit failed")
        return self

    def score(self, X, y):
        return {"nan": np.nan, "fails late": 9.0}.get(self.mode, 0.0)


def make_failing_search(modes, **params):
    return ASHASearchCV(FailingRegressor(), {"mode": modes}, resource="steps", **params)


def test_failed_trials_report_their_errors_and_rank_last():
    search = make_failing_search(["raises", "nan", "fails late", "succeeds"], error_score=99.0)
    with pytest.warns(FitFailedWarning, match="3 trials failed"):
        search.fit(X, y)
    table = pd.DataFrame(search.cv_results_).set_index("param_mode")
    assert search.best_params_["mode"] == "succeeds"
    assert table.error["raises"] == table.error["fails late"] == "ArithmeticError: fit failed"
    assert table.error["nan"] == "the score was nan"
    assert (table.status["nan"], table.mean_test_score["nan"]) == ("failed", 99)


def test_first_error_is_raised_if_all_trials_fail_or_error_score_is_raise():
    with pytest.raises(ValueError, match=r"All 1 trials failed.*ArithmeticError: fit failed"):
        make_failing_search(["raises"]).fit(X, y)
    with pytest.raises(ArithmeticError, match="fit failed"):
        make_failing_search(["succeeds", "raises"], error_score="raise").fit(X, y)


def test_synchronous_mode_gives_the_same_result_for_any_workers():
    search = make_boosting_search(options=SchedulerOptions(synchronous=True))
    expected = get_curves(search.fit(X, y))
    assert get_curves(search.set_params(n_jobs=2).fit(X, y)) == expected
    with ThreadPoolExecutor(3) as executor:
        cloned = clone(search.set_params(n_jobs=None, executor=executor))
        assert cloned.executor is executor
        assert get_curves(pickle.loads(pickle.dumps(cloned.fit(X, y)))) == expected


def test_discarded_models_are_rebuilt_exactly():
    stateless = make_boosting_search(
        options=SchedulerOptions(synchronous=True, max_paused_states=0)
    )
    stateful = make_boosting_search(options=SchedulerOptions(synchronous=True))
    assert get_curves(stateless.fit(X, y)) == get_curves(stateful.fit(X, y))


def test_two_jobs_work_in_a_script_with_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(
        "import numpy as np\n"
        "lazy import os  # Still unused when the scorer is sent to the workers.\n"
        "from sklearn.linear_model import Ridge\n"
        "from cookoff import ASHASearchCV\n"
        "class CustomRidge(Ridge): pass\n"
        "X = np.arange(80.0).reshape(40, 2)\n"
        "pid = lambda *_: os.getpid()\n"
        "search = ASHASearchCV(CustomRidge(), {'alpha': [1, 2]}, n_jobs=2, scoring=pid)\n"
        "print(len({*search.fit(X, X[:, 0]).cv_results_['mean_test_score'], os.getpid()}))"
    )
    command = [sys.executable, tmp_path / "script.py"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120, env=os.environ)
    assert (process.stdout, process.stderr) == ("3\n", "")


@pytest.mark.parametrize("sampler", ["random", "tpe"])
def test_interrupted_search_keeps_its_best_trial_and_resumes(tmp_path, monkeypatch, sampler):
    def interrupt(planner, verbose, record):
        if record.job.rung == 1:
            raise KeyboardInterrupt

    options = SchedulerOptions(sampler=sampler)
    search = make_boosting_search(journal=tmp_path / "runs" / "journal", options=options)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("cookoff.search_cv.estimator.print_record", interrupt)
        search.set_params(verbose=1).fit(X, y)
    assert (search.stop_reason_, search.best_params_["n_estimators"]) == ("interrupted", 6)
    before = search.records_
    search.set_params(verbose=0, random_state=None).fit(X, y)
    assert search.records_[:10] == before
    assert get_curves(search) == get_curves(make_boosting_search(options=options).fit(X, y))
    with pytest.raises(ValueError, match="its y differs"):
        search.fit(X, y + 1)


def test_predict_without_refit_raises_with_a_remedy(capsys):
    search = make_ridge_search(refit=False, verbose=2).fit(X, y)
    assert capsys.readouterr().out.count("trial ") >= len(search.records_)
    with pytest.raises(AttributeError, match="refit=True"):
        search.predict(X)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"param_distributions": {"alhpa": [1]}}, "alhpa"),
        ({"resource": "trees"}, "resource must be"),
        ({"resource": "alpha"}, "cannot be searched too"),
        ({"resource": "max_iter"}, "give max_resource"),
        ({"max_resource": 160}, "only 120 are left"),
        ({"min_resource": 0}, "min_resource"),
        ({"rungs": [60, 30]}, "must increase"),
        ({"rungs": [30, 60], "min_resource": 30}, "not both"),
        ({"n_initial_configs": None}, "needs a time_budget"),
        ({"time_budget": -1}, "time_budget"),
        ({"scoring": ["r2"]}, "single score"),
        ({"options": {"synchronous": True}}, "SchedulerOptions"),
        ({"estimator": LogisticRegression()}, "regressors"),
        ({"cv": iter(())}, "no split"),
        ({"n_jobs": 0}, "n_jobs"),
    ],
)
def test_invalid_arguments_are_named_in_the_error(params, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make_ridge_search().set_params(**params).fit(X, y)


def test_unsupported_sample_weight_is_rejected():
    with pytest.raises(TypeError, match="takes no sample_weight"):
        make_ridge_search(scoring="neg_max_error").fit(X, y, sample_weight=np.ones(160))
    with pytest.raises(TypeError, match="takes no sample_weight"):
        make_ridge_search(KNeighborsRegressor(), {"p": [1]}).fit(X, y, sample_weight=np.ones(160))


@pytest.mark.filterwarnings("ignore")
def test_scikit_learn_estimator_checks():
    search = make_ridge_search(space={"alpha": [0.01]}, error_score="raise", cv=KFold(2))
    check_estimator(search)


def test_worker_processes_limit_the_threads_of_accelerate():
    def read_thread_limit(model, X, y):
        return float(os.environ["VECLIB_MAXIMUM_THREADS"])

    assert make_ridge_search(scoring=read_thread_limit, n_jobs=2).fit(X, y).best_score_ == 1
