"""The scikit-learn interface of the search."""

import math
import os
import time
import warnings
from copy import copy
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator, MetaEstimatorMixin, clone, is_classifier
from sklearn.model_selection import GroupKFold
from sklearn.utils import RegressorTags, check_random_state, get_tags
from sklearn.utils.metadata_routing import UNUSED, MetadataRouter, MethodMapping, process_routing
from sklearn.utils.validation import check_is_fitted

from cookoff.argument_checks import (
    check_between,
    check_count,
    check_fraction,
    check_positive,
    resolve_seed,
)
from cookoff.columns.polars_pool import check_polars_input
from cookoff.search import resources
from cookoff.search.executors import SharedExecutorMixin
from cookoff.search.jobs import JobRecord, StopReason
from cookoff.search.options import SchedulerOptions, resolve_options
from cookoff.search.scheduler import Scheduler, check_reduction_factor
from cookoff.search.space import Sampler, Space, make_sampler, parse_space
from cookoff.search_cv import diagnostics
from cookoff.search_cv.diagnostics import AuditReport, ScoutReport, StabilityReport
from cookoff.search_cv.planners import HalvingPlanner
from cookoff.search_cv.runner import (
    SearchRunner,
    check_outcome,
    get_stop_reason,
    open_search_journal,
    print_record,
    read_search_header,
)
from cookoff.search_cv.scoring import Scoring, check_scorer
from cookoff.search_cv.task import SearchTask, check_inputs, make_folds, route_fit_metadata
from cookoff.search_cv.trials import build_cv_results
lazy from cookoff.report.search_cv_report import write_search_cv_report

# The fraction of `time_budget` that `min_resource="auto"` may spend on the scout.
_SCOUT_BUDGET_FRACTION = 0.25


class ASHASearchCV(SharedExecutorMixin, MetaEstimatorMixin, BaseEstimator):
    """Tune a regressor or a Pipeline by asynchronous successive halving.

    Each *trial*, a sample of hyperparameters, is trained with a small amount of a *resource*, such
    as trees or rows. The best trials are promoted to larger amounts, called *rungs*. The best trial
    on the highest rung is refitted on all rows.

    Parameters
    ----------
    estimator : estimator object
        A scikit-learn regressor, or a Pipeline that ends in one.
    param_distributions : dict or list of dict
        The search space. Each parameter name maps to one of:

        - a list or an array of values;
        - a closed range `(kind, low, high)`, where `kind` is "uniform", "loguniform", "int" or
          "logint";
        - a SciPy, Optuna or hyperopt distribution;
        - an object with a `sample` method.

        A list of dicts gives alternative spaces.
    resource : str, default="auto"
        The name of an integer parameter of `estimator`, or "n_samples" for the number of training
        rows. "auto" selects the number of trees or epochs if there is one, and otherwise the rows.
    min_resource : int, float or "auto", default=None
        The amount at the first rung: a count, or a fraction of `max_resource`. "auto" runs `scout`
        to choose it. If None, it is `max_resource / reduction_factor**2`.
    max_resource : int or float, default=None
        The amount at the top rung: a count, or a fraction of the training rows if those are the
        resource. If None, it is the value in `estimator`, or all training rows.
    reduction_factor : float, default=3
        The best `1 / reduction_factor` of each rung's trials are promoted, to `reduction_factor`
        times the resource.
    n_initial_configs : int or None, default=27
        The number of trials. If None, as many as `time_budget` allows.
    rungs : list of int or list of float, default=None
        The amount at every rung, as counts or as fractions of `max_resource`. It cannot be combined
        with `min_resource`.
    cv : int, cross-validation splitter or iterable, default=None
        The folds, which are the same at every rung. If None, one random holdout of 25% of the rows.
        If `fit` receives `groups`, None and an integer keep each group in one fold.
    scoring : str or callable, default=None
        One scikit-learn scorer. If None, the `score` method of `estimator`.
    refit : bool, default=True
        Whether to fit `best_params_` on all rows. `predict` and `score` require this.
    error_score : float or "raise", default=np.nan
        The score that `cv_results_` shows for a failed trial, which ranks last in any case. "raise"
        raises the trial's exception.
    time_budget : float, default=None
        The time limit of `fit` in seconds, including the refit. `fit` always waits for a first
        result, even beyond the limit.
    options : SchedulerOptions, default=None
        The sampler, the synchronous mode, and the safeguards against eliminating a good trial.
    n_jobs : int, default=None
        The number of trials that run in parallel, on one thread each; -1 uses all cores. If None,
        one trial runs at a time with the threads of `estimator`, or all workers of `executor` are
        used.
    executor : concurrent.futures.Executor or distributed.Client, default=None
        Where the trials run. Clones share it, and pickling omits it.
    journal : str or path-like, default=None
        A file to which each result is appended. If it exists, `fit` resumes from it, or raises
        ValueError if the data or the search has changed.
    random_state : int or RandomState, default=None
        Seeds the sampler, the holdout, and every `random_state` of `estimator` that is None.
    verbose : int, default=0
        1 prints the rungs, each new best result and the outcome. 2 prints every result.

    Attributes
    ----------
    best_estimator_ : estimator object
        `estimator` with `best_params_`, refitted. Only if `refit=True`.
    best_params_ : dict
        The best hyperparameters, with the best amount of the resource unless that is the rows, and
        with the `random_state` values that the search has set.
    best_score_ : float
        The mean validation score of the best trial.
    best_index_ : int
        The row of the best trial in `cv_results_`.
    cv_results_ : dict of ndarray
        One row per trial, with the columns of scikit-learn's searches and `trial`, `rung`,
        `n_resources`, `status` ("completed", "eliminated" or "failed"), `converged`, `error` and
        `curve`. Trials are ranked by the rung that they reached, and then by score.
    scorer_ : callable
        The scorer.
    n_splits_ : int
        The number of folds.
    resource_ : str
        The name of the resource.
    rungs_ : list of int
        The amount of the resource at each rung.
    seed_ : int
        The seed that was derived from `random_state`, or read from `journal`.
    stop_reason_ : str
        Why the search ended, such as "every trial was decided" or "time_budget was reached".
    records_ : list of JobRecord
        One record per job (one trial at one rung), in order of completion. Its loss is the negated
        score.
    scout_ : ScoutReport or None
        The report of the scout, if `min_resource="auto"` has run it.
    search_time_ : float
        The seconds that `fit` took before the refit.
    scheduling_share_ : float
        The fraction of `search_time_` that was spent on scheduling.
    refit_time_ : float
        The seconds that the refit took. Only if `refit=True`.
    n_refit_rows_ : int
        The number of rows of the refit: all, unless they are the resource and `time_budget` was
        too short for them. Only if `refit=True`.

    Examples
    --------
    >>> from sklearn.datasets import make_regression
    >>> from sklearn.linear_model import Ridge
    >>> from cookoff import ASHASearchCV
    >>> X, y = make_regression(400, 5, random_state=0)
    >>> search = ASHASearchCV(Ridge(), {"alpha": [0.1, 10, 1000]}, random_state=0).fit(X, y)
    >>> search.resource_, search.rungs_
    ('n_samples', [33, 100, 300])
    >>> search.best_params_["alpha"]
    0.1
    >>> search.predict(X).shape
    (400,)
    """

    # A router consumes no metadata, so it has no `set_fit_request` or `set_score_request`.
    __metadata_request__fit: ClassVar = {"sample_weight": UNUSED, "groups": UNUSED}
    __metadata_request__score: ClassVar = {"sample_weight": UNUSED}

    def __init__(
        self,
        estimator: Any,
        param_distributions: Any,
        *,
        resource: str = "auto",
        min_resource: float | str | None = None,
        max_resource: float | None = None,
        reduction_factor: float = 3,
        n_initial_configs: int | None = 27,
        rungs: Any = None,
        cv: Any = None,
        scoring: Any = None,
        refit: bool = True,
        error_score: Any = np.nan,
        time_budget: float | None = None,
        options: SchedulerOptions | None = None,
        n_jobs: int | None = None,
        executor: Any = None,
        journal: Any = None,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.estimator = estimator
        self.param_distributions = param_distributions
        self.resource = resource
        self.min_resource = min_resource
        self.max_resource = max_resource
        self.reduction_factor = reduction_factor
        self.n_initial_configs = n_initial_configs
        self.rungs = rungs
        self.cv = cv
        self.scoring = scoring
        self.refit = refit
        self.error_score = error_score
        self.time_budget = time_budget
        self.options = options
        self.n_jobs = n_jobs
        self.executor = executor
        self.journal = journal
        self.random_state = random_state
        self.verbose = verbose

    def fit(
        self, X: Any, y: Any, *, sample_weight: Any = None, groups: Any = None, **fit_params: Any
    ) -> Self:
        """Run the search, and refit the best trial on all rows.

        After a KeyboardInterrupt, `best_params_` and `cv_results_` hold the results so far.

        Parameters
        ----------
        X : array-like, DataFrame or sparse matrix of shape (n_samples, n_features)
            The training data.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            The target.
        sample_weight : array-like of shape (n_samples,), default=None
            Weights for both fitting and scoring.
        groups : array-like of shape (n_samples,), default=None
            Group labels for the splitter.
        **fit_params : dict
            Passed to the `fit` of `estimator`. With scikit-learn's metadata routing enabled, the
            estimator, the scorer and the splitter each receive the metadata that they request,
            including `sample_weight` and `groups`.

        Returns
        -------
        self : ASHASearchCV
            The fitted search.
        """
        start_time = time.perf_counter()
        check_polars_input(X)
        header = read_search_header(self.journal)
        is_seed_stored = self.random_state is None and "seed" in header
        seed = header["seed"] if is_seed_stored else self._draw_seed()
        task, space = self._make_task(X, y, sample_weight, groups, fit_params, seed)
        for name in ("best_estimator_", "refit_time_", "cv_results_"):
            if hasattr(self, name):
                delattr(self, name)
        rungs, self.scout_ = self._choose_rungs(task, space, header.get("rungs", []))
        task = replace(task, rungs=tuple(rungs))
        planner = self._run_search(task, space, start_time)
        if self.refit:
            refit_start_time = time.perf_counter()
            self.n_refit_rows_ = planner.count_refit_rows(refit_start_time - start_time)
            self.best_estimator_ = self._refit_best_trial(task, self.n_refit_rows_)
            self.refit_time_ = time.perf_counter() - refit_start_time
        return self

    def predict(self, X: Any, **params: Any) -> Any:
        """Predict with `best_estimator_`.

        Parameters
        ----------
        X : array-like, DataFrame or sparse matrix of shape (n_samples, n_features)
            The rows to predict.
        **params : dict
            Passed to `best_estimator_.predict`.

        Returns
        -------
        y_pred : ndarray of shape (n_samples,) or (n_samples, n_outputs)
            The predictions.
        """
        return self._get_best_estimator().predict(X, **params)

    def score(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> float:
        """Score `best_estimator_` with `scorer_`.

        Parameters
        ----------
        X : array-like, DataFrame or sparse matrix of shape (n_samples, n_features)
            The test data.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            The true target.
        sample_weight : array-like of shape (n_samples,), default=None
            Weights for the scorer.
        **params : dict
            Metadata for the scorer. It requires scikit-learn's metadata routing.

        Returns
        -------
        score : float
            Higher is better.
        """
        model = self._get_best_estimator()
        metadata = {} if sample_weight is None else {"sample_weight": sample_weight}
        if get_config()["enable_metadata_routing"]:
            metadata = process_routing(self, "score", **metadata, **params).scorer.score
        elif params:
            raise TypeError(
                f"score got the metadata {sorted(params)}, which requires "
                "sklearn.set_config(enable_metadata_routing=True)."
            )
        return float(self.scorer_(model, X, y, **metadata))

    def get_metadata_routing(self) -> MetadataRouter:
        """Return the metadata routing to the estimator, the scorer and the splitter.

        It is that of `GridSearchCV`, except that `cv=None` and an integer `cv` request `groups`.

        Returns
        -------
        routing : sklearn.utils.metadata_routing.MetadataRouter
            The routes.
        """
        scorer = check_scorer(self.estimator, self.scoring)
        splitter = GroupKFold() if self.cv is None or isinstance(self.cv, Integral) else self.cv
        to_estimator = MethodMapping().add(caller="fit", callee="fit")
        to_scorer = MethodMapping().add(caller="fit", callee="score")
        return (
            MetadataRouter(owner=self)
            .add(estimator=self.estimator, method_mapping=to_estimator)
            .add(scorer=scorer, method_mapping=to_scorer.add(caller="score", callee="score"))
            .add(
                splitter=splitter, method_mapping=MethodMapping().add(caller="fit", callee="split")
            )
        )

    @property
    def n_features_in_(self) -> int:
        """The number of features that `best_estimator_` has seen."""
        return self._get_best_estimator().n_features_in_

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The names of the features that `best_estimator_` has seen."""
        return self._get_best_estimator().feature_names_in_

    def scout(
        self,
        X: Any,
        y: Any,
        *,
        n_settings: int = diagnostics.DEFAULT_SCOUT_TRIALS,
        n_spread: int = 30,
        subsample: float | None = None,
        sample_weight: Any = None,
        groups: Any = None,
        **fit_params: Any,
    ) -> ScoutReport:
        """Find the smallest amount of the resource that ranks trials as `max_resource` does.

        Use it to choose `min_resource`. It does not require `fit`, and does not change the search.

        Parameters
        ----------
        X : array-like, DataFrame or sparse matrix of shape (n_samples, n_features)
            The training data.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            The target.
        n_settings : int, default=8
            The number of trials to train from 1/64 of `max_resource` to all of it. From 3 to 100.
        n_spread : int, default=30
            The total number of trials whose losses are reported at the selected amount, up to 100.
        subsample : float, default=None
            Use only this fraction of the training rows.
        sample_weight : array-like of shape (n_samples,), default=None
            As in `fit`.
        groups : array-like of shape (n_samples,), default=None
            As in `fit`.
        **fit_params : dict
            As in `fit`.

        Returns
        -------
        report : ScoutReport
            The learning curves, and the recommended `min_resource`.

        Examples
        --------
        >>> from sklearn.datasets import make_regression
        >>> from sklearn.linear_model import Ridge
        >>> from cookoff import ASHASearchCV
        >>> X, y = make_regression(400, 5, random_state=0)
        >>> search = ASHASearchCV(Ridge(), {"alpha": [0.1, 10, 1000]}, random_state=0)
        >>> search.scout(X, y).min_resource
        30
        """
        for name, value, minimum in [
            ("n_settings", n_settings, diagnostics.MIN_SCOUT_TRIALS),
            ("n_spread", n_spread, 0),
        ]:
            check_count(name, value, minimum)
            check_between(name, value, minimum, diagnostics.MAX_SCOUT_TRIALS)
        task, space = self._make_task(X, y, sample_weight, groups, fit_params, self._draw_seed())
        max_resource = self._resolve_max_resource(task)
        if subsample is not None:
            check_fraction("subsample", subsample)
            task = diagnostics.sample_training_rows(task, subsample)
            if task.has_row_resource:
                max_resource = min(max_resource, task.n_train)
        return diagnostics.run_scout(task, space, self._runner, max_resource, n_settings, n_spread)

    def audit(
        self,
        X: Any,
        y: Any,
        *,
        n_trials: int = 10,
        sample_weight: Any = None,
        groups: Any = None,
        **fit_params: Any,
    ) -> AuditReport:
        """Train a random sample of the eliminated trials in full, to find any that would have won.

        Parameters
        ----------
        X : array-like, DataFrame or sparse matrix of shape (n_samples, n_features)
            The data that was passed to `fit`.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            The target that was passed to `fit`.
        n_trials : int, default=10
            The maximum number of eliminated trials to train.
        sample_weight : array-like of shape (n_samples,), default=None
            As in `fit`.
        groups : array-like of shape (n_samples,), default=None
            As in `fit`.
        **fit_params : dict
            As in `fit`.

        Returns
        -------
        report : AuditReport
            The scores of the sampled trials and of the best trial.

        Examples
        --------
        >>> from sklearn.datasets import make_regression
        >>> from sklearn.linear_model import Ridge
        >>> from cookoff import ASHASearchCV
        >>> X, y = make_regression(400, 5, random_state=0)
        >>> search = ASHASearchCV(Ridge(), {"alpha": [0.1, 10, 1000]}, random_state=0).fit(X, y)
        >>> report = search.audit(X, y)
        >>> report.n_eliminated, report.slow_starters
        (2, [])
        """
        check_is_fitted(self, "cv_results_")
        check_count("n_trials", n_trials)
        task, _ = self._make_task(X, y, sample_weight, groups, fit_params, self.seed_)
        task, best_trial = replace(task, rungs=tuple(self.rungs_)), self._trials[self.best_index_]
        return diagnostics.run_audit(
            task, self._runner, self._trials, best_trial, n_trials, self.scheduling_share_
        )

    def stability(
        self, X: Any, y: Any, *, n_seeds: int = 5, same_settings: bool = False, **fit_params: Any
    ) -> StabilityReport:
        """Repeat the search with several seeds, to see whether they select the same trial.

        Parameters
        ----------
        X : array-like, DataFrame or sparse matrix of shape (n_samples, n_features)
            The training data.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            The target.
        n_seeds : int, default=5
            The number of repetitions, at least 2.
        same_settings : bool, default=False
            Reuse the hyperparameters of this fitted search's trials, so that only the holdout and
            the seeds of the models change.
        **fit_params : dict
            Passed to `fit`, including `sample_weight` and `groups`.

        Returns
        -------
        report : StabilityReport
            The best hyperparameters and the best score of each repetition.

        Examples
        --------
        >>> from sklearn.datasets import make_regression
        >>> from sklearn.linear_model import Ridge
        >>> from cookoff import ASHASearchCV
        >>> X, y = make_regression(400, 5, random_state=0)
        >>> search = ASHASearchCV(Ridge(), {"alpha": [0.1, 10, 1000]}, random_state=0)
        >>> search.stability(X, y, n_seeds=2).agreement
        1.0
        """
        check_count("n_seeds", n_seeds, 2)
        search = clone(self).set_params(refit=False, journal=None)
        if same_settings:
            check_is_fitted(self, "cv_results_")
            space = [{k: [value] for k, value in trial.params.items()} for trial in self._trials]
            search.set_params(param_distributions=space, n_initial_configs=len(space))
        first_seed = self._draw_seed()
        seeds = [(first_seed + offset) % 2**31 for offset in range(n_seeds)]
        winners, scores = [], []
        for seed in seeds:
            search.set_params(random_state=seed).fit(X, y, **fit_params)
            winners.append(search._trials[search.best_index_].params)
            scores.append(search.best_score_)
        return StabilityReport(seeds, winners, np.array(scores))

    def report(
        self,
        path: str | os.PathLike[str] | None = None,
        X_test: Any = None,
        y_test: Any = None,
        sample_weight: Any = None,
        *,
        baselines: Any = None,
    ) -> Any:
        """Create a self-contained HTML report of the search.

        Parameters
        ----------
        path : str or path-like, default=None
            The file to write. If None, no file is written.
        X_test : array-like, DataFrame or sparse matrix, default=None
            Test rows that `fit` has not seen. Without them, the report has validation metrics.
        y_test : array-like of shape (n_samples,), default=None
            The target of the test rows.
        sample_weight : array-like of shape (n_samples,), default=None
            The weights of the test rows.
        baselines : str, array-like, estimator, list or dict, default=None
            Predictions to compare with: a column of `X_test`, a vector or a fitted estimator, or a
            list of those, or a dict of those by name.

        Returns
        -------
        report : Report
            The page, which a notebook displays inline.
        """
        check_is_fitted(self, "cv_results_")
        return write_search_cv_report(self, path, X_test, y_test, sample_weight, baselines)

    @property
    def _runner(self) -> SearchRunner:
        return SearchRunner(self.executor, self.n_jobs)

    def _get_best_estimator(self) -> Any:
        check_is_fitted(self, "cv_results_")
        if not hasattr(self, "best_estimator_"):
            raise AttributeError(
                "This search has no refitted model. Fit it with refit=True, or fit the estimator "
                "with best_params_ yourself."
            )
        return self.best_estimator_

    def _draw_seed(self) -> int:
        # As in scikit-learn, an integer seeds a generator, and None uses NumPy's global one.
        return resolve_seed(check_random_state(self.random_state))

    def _check_params(self) -> None:
        if isinstance(self.estimator, type) or not hasattr(self.estimator, "get_params"):
            raise TypeError(f"estimator must be a regressor instance, got {self.estimator!r}.")
        if is_classifier(self.estimator):
            raise TypeError(
                f"ASHASearchCV tunes regressors, got the classifier {self.estimator!r}."
            )
        if self.time_budget is not None:
            check_positive("time_budget", self.time_budget)
        if self.n_initial_configs is not None:
            check_count("n_initial_configs", self.n_initial_configs)
        elif self.time_budget is None:
            raise ValueError("n_initial_configs=None needs a time_budget, or it would never end.")
        if self.error_score != "raise" and not isinstance(self.error_score, Real):
            raise ValueError(f"error_score must be 'raise' or a number, got {self.error_score!r}.")
        if not isinstance(self.refit, bool | np.bool_):
            raise ValueError(f"refit must be True or False, got {self.refit!r}.")
        if self.rungs is not None and self.min_resource is not None:
            raise ValueError("Pass either rungs or min_resource, not both.")
        check_reduction_factor(self.reduction_factor)

    def _make_task(
        self, X: Any, y: Any, sample_weight: Any, groups: Any, fit_params: dict[str, Any], seed: int
    ) -> tuple[SearchTask, Space]:
        self._check_params()
        space = parse_space(self.param_distributions)
        for branch in space.branches:
            # Reject a misspelled parameter name now, instead of failing every trial.
            params = Sampler(Space((branch,)), seed).settings(0)
            clone(self.estimator).set_params(**clone(params, safe=False))
        resource = resources.choose_resource(self.resource, self.estimator, space)
        X, y, groups = check_inputs(X, y, groups)
        metadata = route_fit_metadata(self, sample_weight, groups, fit_params, len(y))
        config = get_config()
        # With routing, the scorer's request decides whether it receives the weights.
        weighted = bool(metadata.score_params) and not config["enable_metadata_routing"]
        task = SearchTask(
            estimator=clone(self.estimator),
            X=X,
            y=y,
            metadata=metadata,
            folds=make_folds(self.cv, X, y, metadata.split_params, seed),
            scoring=Scoring.from_estimator(self.estimator, self.scoring, requires_weights=weighted),
            resource=resource,
            options=resolve_options(self.options),
            seed=seed,
            sklearn_config=config,
            has_deadline=self.time_budget is not None,
            raises_errors=self.error_score == "raise",
        )
        return task, space

    def _resolve_max_resource(self, task: SearchTask) -> int:
        rungs: Any = self.rungs if hasattr(self.rungs, "__len__") else ()
        ends_in_count = len(rungs) > 0 and isinstance(rungs[-1], Integral) and int(rungs[-1]) > 1
        requested = rungs[-1] if ends_in_count and self.max_resource is None else self.max_resource
        amount = resources.resolve_max_resource(
            task.estimator, task.resource, requested, task.n_train
        )
        if ends_in_count and rungs[-1] != amount:
            raise ValueError(f"rungs ends at {rungs[-1]}, but max_resource is {amount}. Omit one.")
        if task.has_row_resource and amount > task.n_train:
            raise ValueError(
                f"The top rung requires {amount:,} rows, but only {task.n_train:,} are left to "
                "train on after the validation split. Pass it as a fraction, such as 1.0."
            )
        return amount

    def _choose_rungs(
        self, task: SearchTask, space: Space, stored_rungs: list[int]
    ) -> tuple[list[int], ScoutReport | None]:
        """Return the rungs, and the scout's report if it ran. `stored_rungs` are the journal's."""
        max_resource, factor = self._resolve_max_resource(task), self.reduction_factor
        if self.rungs is not None:
            return resources.parse_rungs(self.rungs, max_resource), None
        min_resource, report = self.min_resource, None
        if min_resource == "auto":
            if stored_rungs[-1:] == [max_resource]:
                return stored_rungs, None
            timeout = self.time_budget and _SCOUT_BUDGET_FRACTION * self.time_budget
            try:
                report = diagnostics.run_scout(
                    task, space, self._runner, max_resource, timeout_seconds=timeout
                )
            except diagnostics.ScoutError as error:
                warnings.warn(f"{error} The default rungs are used.", stacklevel=3)
                min_resource = None
            else:
                # Without a rung below the top, no trial could be eliminated early.
                min_resource = min(report.min_resource, max(1, int(max_resource / factor)))
        rungs = resources.make_geometric_rungs(task.resource, min_resource, max_resource, factor)
        return rungs, report

    def _run_search(self, task: SearchTask, space: Space, start_time: float) -> HalvingPlanner:
        scheduler = Scheduler(
            task.rungs,
            self.reduction_factor,
            min(filter(None, (self.n_initial_configs, space.size)), default=None),
            task.options,
            seed=task.seed,
            resumes=resources.get_resume_method(task.estimator, task.resource) is not None,
        )
        sampler = make_sampler(space, task.seed, task.options.sampler)
        planner = HalvingPlanner(task, scheduler, sampler, self.time_budget, self.refit)
        if self.verbose:
            print(f"Rungs: {task.resource} = {', '.join(map(str, task.rungs))}")
        with open_search_journal(
            self.journal, task, space, self.scoring, self.reduction_factor
        ) as journal:
            planner.resume(journal.records)
            store_results = partial(self._store_results, task, planner, journal.records, start_time)
            try:
                summary = self._runner.run(
                    task,
                    planner,
                    journal,
                    start_time=planner.budget_start_time + time.perf_counter() - start_time,
                    deadline=planner.get_deadline,
                    grace_seconds=planner.grace_seconds,
                    on_record=partial(print_record, planner, self.verbose)
                    if self.verbose
                    else None,
                    count_stragglers=planner.count_stragglers,
                )
            except KeyboardInterrupt:
                if planner.best_trial is not None:
                    store_results(StopReason.INTERRUPTED, math.nan)
                raise
        check_outcome(planner, summary)
        store_results(reason := get_stop_reason(planner, summary), summary.scheduling_seconds)
        if self.verbose:
            print(f"Stopped: {reason}. Best score {self.best_score_:.6g} with {self.best_params_}")
        return planner

    def _store_results(
        self,
        task: SearchTask,
        planner: HalvingPlanner,
        records: list[JobRecord],
        start_time: float,
        stop_reason: StopReason | None,
        scheduling_seconds: float,
    ) -> None:
        self._trials = [trial for _, trial in sorted(planner.trials.items()) if trial.rung >= 0]
        error_score = np.nan if self.error_score == "raise" else self.error_score
        self.cv_results_ = build_cv_results(task, self._trials, error_score)
        self.best_index_ = int(self.cv_results_["rank_test_score"].argmin())
        self.best_params_ = self.cv_results_["params"][self.best_index_]
        self.best_score_ = float(self.cv_results_["mean_test_score"][self.best_index_])
        self.resource_, self.rungs_, self.seed_ = task.resource, list(task.rungs), task.seed
        self.scorer_, self.n_splits_ = task.scoring.scorer, len(task.folds)
        self.records_, self.stop_reason_ = records, stop_reason
        self.search_time_ = time.perf_counter() - start_time
        self.scheduling_share_ = scheduling_seconds / self.search_time_

    def _refit_best_trial(self, task: SearchTask, n_rows: int) -> Any:
        X, y, fit_params = task.X, task.y, task.metadata.fit_params
        if n_rows < task.n_rows:
            warnings.warn(
                f"time_budget={self.time_budget} covers a refit on only {n_rows:,} of the "
                f"{task.n_rows:,} rows. Raise it, or fit best_params_ on all rows yourself.",
                stacklevel=3,
            )
            rows = np.sort(np.random.default_rng(task.seed).permutation(task.n_rows)[:n_rows])
            X, y, fit_params = task.get_fit_inputs(rows)
        model = task.make_model(self.best_params_)
        model.fit(X, y, **fit_params)
        return model

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "cv_results_")

    def __sklearn_tags__(self) -> Any:
        tags, estimator_tags = super().__sklearn_tags__(), get_tags(self.estimator)
        tags.estimator_type = "regressor"
        tags.regressor_tags = copy(estimator_tags.regressor_tags) or RegressorTags()
        tags.input_tags = copy(estimator_tags.input_tags)
        tags.target_tags = copy(estimator_tags.target_tags)
        tags.target_tags.required = True
        return tags
