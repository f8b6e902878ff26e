"""The scikit-learn estimator, and `cookoff.refit`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, column_or_1d
lazy from sklearn.metrics import r2_score

from cookoff.argument_checks import resolve_seed
from cookoff.automl.config import FitConfig
from cookoff.automl.data.dataset import Dataset
from cookoff.automl.refit import TargetRows, describe_degradation, refit_targets
from cookoff.automl.search.run_directory import read_stored_seed
from cookoff.automl.targets import (
    describe_covered_targets,
    fit_targets,
    get_fitted_models,
    plan_targets,
)
from cookoff.automl.warm_up import start_clock
from cookoff.columns.cells import quote_values
from cookoff.columns.rows import find_usable_rows
from cookoff.columns.table import Table, read_target, read_weights, split_target_columns
from cookoff.data_warning import warn_about_data
from cookoff.model.model import (
    AnyModel,
    Model,
    MultiTargetModel,
    PredictionMixin,
    combine_models,
    get_first_model,
    get_models_by_target,
    name_target_in_errors,
)
from cookoff.report.sentences import list_fit_warnings
from cookoff.search.executors import SharedExecutorMixin
from cookoff.search.options import SchedulerOptions, resolve_options


class BaseAutoEstimator(PredictionMixin, SharedExecutorMixin, BaseEstimator):
    """What does not depend on the task: `metric` selects the objective. See `AutoRegressor`."""

    def __init__(
        self,
        time_budget: float | None = None,
        *,
        max_trials: int | None = None,
        families: Iterable[Any] | None = None,
        metric: Any = "rmse",
        columns: Mapping[Any, str] | None = None,
        bounds: tuple[float | None, float | None] | None = None,
        monotone: Mapping[Any, int] | None = None,
        cv: Any = None,
        n_jobs: int | None = None,
        executor: Any = None,
        run_dir: str | os.PathLike[str] | None = None,
        options: SchedulerOptions | None = None,
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self.time_budget = time_budget
        self.max_trials = max_trials
        self.families = families
        self.metric = metric
        self.columns = columns
        self.bounds = bounds
        self.monotone = monotone
        self.cv = cv
        self.n_jobs = n_jobs
        self.executor = executor
        self.run_dir = run_dir
        self.options = options
        self.random_state = random_state
        self.verbose = verbose

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        time: Any = None,
        series: str | Sequence[str] | None = None,
        horizon: int | None = None,
    ) -> Self:
        """Search for models of `y`, build their ensemble and calibrate its intervals.

        Parameters
        ----------
        X : DataFrame, array-like or sparse matrix of shape (n_samples, n_features)
            Columns may hold numbers, categories, dates or text, and missing values.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            Several targets get one model each, and share the time budget. A target's model
            ignores the rows in which that target is missing.
        sample_weight : array-like of shape (n_samples,) or str, optional
            Non-negative weights, or the name of their column in `X`.
        groups : array-like of shape (n_samples,) or str, optional
            Group labels, or the name of their column. No fold splits a group, so the validation
            error is that of new groups.
        time : array-like of shape (n_samples,) or str, optional
            Dates or numbers, or the name of their column. Every fold validates on rows that are
            later than its training rows.
        series : str or list of str, optional
            The columns that identify a series, to forecast each from its history. Requires `time`.
            If the times are evenly spaced, they are inferred by default.
        horizon : int, optional
            The number of periods to forecast. By default 12% of the history.

        Returns
        -------
        self : AutoRegressor
            The fitted estimator.

        Raises
        ------
        KeyboardInterrupt
            After an interrupt, once the best model so far is stored in `model_`. With several
            targets, `model_.models` holds those that have a model.

        Warns
        -----
        DataWarning
            If the data has a likely problem, such as a column that leaks the target.

        Examples
        --------
        >>> import numpy as np
        >>> import polars as pl
        >>> from cookoff import AutoRegressor
        >>> X = pl.DataFrame({"week": np.repeat(np.arange(40), 2), "shop": ["a", "b"] * 40})
        >>> y = np.random.default_rng(0).normal([10, 30] * 40, 0.1)
        >>> model = AutoRegressor(max_trials=1, families="linear", random_state=0)
        >>> model = model.fit(X, y, time="week", series="shop", horizon=4)
        >>> model.predict({"week": [40, 40], "shop": ["a", "b"]}).round()
        array([10., 30.])
        """
        config = self._make_config()
        clock = start_clock(config)
        if isinstance(y, np.ndarray) and y.shape[1:] == (1,):
            y = column_or_1d(y, warn=True)
        columns, datasets = split_target_columns(y) or {"": y}, {}
        if not hasattr(X, "iloc"):  # A pandas index must still be compared with that of `y`.
            X = Table.wrap(X)
        for name, column in columns.items():
            with name_target_in_errors(name):
                datasets[name] = Dataset.from_arguments(
                    X,
                    column,
                    sample_weight,
                    groups=groups,
                    time=time,
                    series=series,
                    horizon=horizon,
                    cv=self.cv,
                    columns=self.columns,
                    monotone=self.monotone,
                    seed=config.seed,
                )
        targets = plan_targets(datasets, config)
        try:
            fit_targets(targets, clock)
        except KeyboardInterrupt:
            if (models := get_fitted_models(targets)) and len(targets) > 1:
                self._set_model(MultiTargetModel(models))
                covered = describe_covered_targets(models, targets)
                raise KeyboardInterrupt(f"The best model so far was kept. {covered}") from None
            if models:
                self._set_model(combine_models(models))
            raise
        self._set_model(combine_models(get_fitted_models(targets)))
        _emit_warnings(self.model_)
        return self

    def _repr_mimebundle_(self, **kwargs: Any) -> dict[str, str]:
        bundle = super()._repr_mimebundle_(**kwargs)
        if isinstance(model := vars(self).get("model_"), Model):
            bundle["text/html"] = model._repr_html_()
        return bundle

    def _get_model(self) -> AnyModel:
        if "model_" not in vars(self):
            check_is_fitted(self)
        return self.model_

    def _get_default_n_jobs(self) -> int | None:
        return self.n_jobs

    def _set_model(self, model: AnyModel) -> None:
        self.model_, schema = model, get_first_model(model).schema
        self.n_features_in_ = schema.width
        if schema.has_names:
            self.feature_names_in_ = np.array(schema.columns, dtype=object)
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_

    def _make_config(self) -> FitConfig:
        run_dir = None if self.run_dir is None else Path(self.run_dir)
        random_state = self.random_state
        if random_state is None and run_dir is not None:
            random_state = read_stored_seed(run_dir)
        elif isinstance(random_state, np.random.RandomState):
            random_state = np.random.default_rng(random_state)
        return FitConfig(
            time_budget=self.time_budget,
            max_trials=self.max_trials,
            requested_families=self.families,
            metric=self.metric,
            bounds=self.bounds,
            n_jobs=self.n_jobs,
            executor=self.executor,
            run_dir=run_dir,
            options=resolve_options(self.options),
            seed=resolve_seed(random_state),
            verbose=bool(self.verbose),
        )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        tags.input_tags.string = True
        tags.target_tags.multi_output = True
        tags.non_deterministic = self.time_budget is not None or self.max_trials is None
        return tags


class AutoRegressor(RegressorMixin, BaseAutoEstimator):
    """Search several model families within a time budget, and predict with an ensemble of the best.

    Parameters
    ----------
    time_budget : float, optional
        The seconds for all of `fit`. By default 10, or no limit if `max_trials` is set.
    max_trials : int, optional
        The number of hyperparameter configurations to try. Without `time_budget`, a fixed
        `random_state` then gives the same model for any `n_jobs`.
    families : str or list, optional
        Any of "boosting", "network", "gp", "linear", "forest", "smoother" and "svr". By default
        all. A list may also hold scikit-learn regressors, `(regressor, space)` pairs and `Family`
        objects.
    metric : str, tuple or callable, default="rmse"
        The loss to minimize: "rmse", "mae", "rmsle", "mape", "poisson", "gamma", "tweedie",
        `("tweedie", power)` or `("quantile", level)`. With a deviance, predictions are positive
        and sum to the training total. A callable takes `(y_true, y_pred)`, and also
        `sample_weight=` if `fit` gets weights.
    columns : dict, optional
        The kinds of columns, instead of inferring them: "number", "category", "date", "text" or
        "ignore".
    bounds : tuple of (float or None, float or None), optional
        The minimum and the maximum of all predictions, where None is unbounded. By default the
        minimum is 0 if no training target is negative, and the maximum is 1 if all are 0 or 1.
    monotone : dict, optional
        Monotonic constraints by column: 1 for increasing, and -1 for decreasing.
    cv : int, splitter or list of (train, valid) pairs, optional
        The validation folds. By default, as many as the table's size and the budget allow.
    n_jobs : int, optional
        The number of threads. By default, every core that the process may use.
    executor : concurrent.futures.Executor or dask.distributed.Client, optional
        Runs the trials. By default they run in threads.
    run_dir : str or path-like, optional
        A directory for the journal and the checkpoints, from which the same `fit` resumes.
    options : SchedulerOptions, optional
        Controls how trials are sampled, ranked and promoted.
    random_state : int, RandomState or Generator, optional
        Seeds the folds, the search and the models. By default the seed is that of the run in
        `run_dir`, or else random.
    verbose : bool, default=False
        Show the progress of the search.

    Attributes
    ----------
    model_ : Model or MultiTargetModel
        The fitted model, which predicts and which `save` writes.
    n_features_in_ : int
        The number of columns passed to `fit`.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names. Only set if the columns had names.

    See Also
    --------
    cookoff.load : Read a saved model.
    cookoff.refit : Train the same ensemble on new rows.

    Examples
    --------
    >>> import numpy as np
    >>> from cookoff import AutoRegressor
    >>> X = np.random.default_rng(0).uniform(0, 10, (300, 2))
    >>> y = 3 * X[:, 0] + X[:, 1]
    >>> model = AutoRegressor(max_trials=1, families="linear", random_state=0).fit(X, y)
    >>> model.predict([[2.0, 5.0]]).round()
    array([11.])
    >>> model.predict_interval(X, coverage=0.8).shape
    (300, 2)
    """

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute the coefficient of determination on the rows that have a target.

        Parameters
        ----------
        X : DataFrame, array-like or sparse matrix of shape (n_samples, n_features)
            Test rows, with the columns of `fit`.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            Their targets.
        sample_weight : array-like of shape (n_samples,), optional
            Their weights.

        Returns
        -------
        score : float
            R², averaged uniformly over several targets.
        """
        predictions, columns = self.predict(X), self._get_model().split_targets(y)
        n_rows, scores = len(predictions), []
        weights = read_weights(sample_weight, n_rows)
        for name, predicted in zip(columns, predictions.reshape(n_rows, -1).T, strict=True):
            with name_target_in_errors(name):
                actual = read_target(columns[name], n_rows)
                rows = find_usable_rows(actual, weights)
                row_weights = None if weights is None else weights[rows]
                scores.append(r2_score(actual[rows], predicted[rows], sample_weight=row_weights))
        return float(np.mean(scores))


def refit(
    model: AutoRegressor | AnyModel,
    X: Any,
    y: Any,
    sample_weight: Any = None,
    *,
    groups: Any = None,
    time: Any = None,
    series: Any = None,
    horizon: int | None = None,
    time_budget: float | None = None,
    metric: Any = None,
    cv: Any = None,
    n_jobs: int | None = None,
    allow_history_loss: bool = False,
) -> Any:
    """Train a model's ensemble members on new rows, without a search, and recalibrate intervals.

    Parameters
    ----------
    model : AutoRegressor, Model or MultiTargetModel
        A fitted model. It is not modified.
    X : DataFrame, array-like or sparse matrix of shape (n_samples, n_features)
        All rows to train on, old and new, with the columns of the fit.
    y : array-like of shape (n_samples,) or (n_samples, n_targets)
        Their targets.
    sample_weight, groups, time : array-like of shape (n_samples,) or str, optional
        As in `AutoRegressor.fit`. By default, the columns that the fit named. If it had vectors,
        they are required.
    series : str or list of str, optional
        As in `AutoRegressor.fit`. By default, that of the fit.
    horizon : int, optional
        As in `AutoRegressor.fit`. By default, that of the fit.
    time_budget : float, optional
        A limit in seconds. By default the work is sized for half of the fit's budget, and takes
        longer if the members need it.
    metric : str, tuple or callable, optional
        By default, that of the fit. Required for a `Model` whose metric was a callable.
    cv : int, splitter or list of (train, valid) pairs, optional
        By default, that of the fit. Required if that was a list of splits or, for a `Model`, a
        splitter.
    n_jobs : int, optional
        The number of threads. By default that of an `AutoRegressor`, or else every core.
    allow_history_loss : bool, default=False
        Accept rows that lack some of the history that a forecaster stores, as a rolling window
        does. By default they raise ValueError.

    Returns
    -------
    refitted : AutoRegressor, Model or MultiTargetModel
        A new model of the same type as `model`.

    Warns
    -----
    DataWarning
        If the new model's validation error is much larger than the old one's.

    Examples
    --------
    >>> import numpy as np
    >>> import cookoff
    >>> X = np.random.default_rng(0).uniform(0, 10, (300, 2))
    >>> y = 3 * X[:, 0] + X[:, 1]
    >>> model = cookoff.AutoRegressor(max_trials=1, families="linear", random_state=0).fit(X, y)
    >>> cookoff.refit(model, X, 2 * y).predict([[2.0, 5.0]]).round()
    array([22.])
    """
    if not isinstance(model, PredictionMixin):
        raise TypeError(f"model must be a fitted AutoRegressor or a loaded model, got {model!r}.")
    previous, config = model._get_model(), FitConfig()
    if isinstance(model, BaseAutoEstimator):
        config, metric = model._make_config(), metric or model.metric
        if cv is None and not isinstance(model.cv, Iterable):  # A list of splits indexes old rows.
            cv = model.cv
    old_models = get_models_by_target(previous)
    roles = {"sample_weight": sample_weight, "groups": groups, "time": time}
    new_models = refit_targets(
        old_models,
        [TargetRows(X, column) for column in previous.split_targets(y).values()],
        roles | {"series": series, "horizon": horizon, "cv": cv},
        history_loss_remedy=None if allow_history_loss else "pass allow_history_loss=True",
        time_budget=time_budget,
        custom_families=config.families,
        metric=metric,
        n_jobs=n_jobs or config.n_jobs,
        executor=config.executor,
    )
    refitted = new_models[""] if isinstance(previous, Model) else MultiTargetModel(new_models)
    _emit_warnings(refitted)
    for name, old_model in old_models.items():
        if message := describe_degradation(old_model, new_models[name]):
            warn_about_data(f"For {name!r}: {message}" if name else message)
    if not isinstance(model, BaseAutoEstimator):
        return refitted
    estimator = clone(model).set_params(metric=metric)
    estimator._set_model(refitted)
    return estimator


def _emit_warnings(model: AnyModel) -> None:
    """Emit each warning of the fit once, naming its targets unless it applies to all."""
    models = get_models_by_target(model)
    targets_by_message: dict[str, list[str]] = {}
    for name, target_model in models.items():
        for message in list_fit_warnings(target_model.history):
            targets_by_message.setdefault(message, []).append(name)
    for message, names in targets_by_message.items():
        warn_about_data(
            message if len(names) == len(models) else f"For {quote_values(names)}: {message}"
        )
