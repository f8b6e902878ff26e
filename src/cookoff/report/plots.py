"""The plots of the HTML report, as Matplotlib functions.

Each function takes a fitted `AutoRegressor` or a loaded `Model`, draws on `ax` and returns it.
All but `explanation` and `forest_shape` also take a fitted `ASHASearchCV`. For a model of several
targets, pass one of `model.models`.
"""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
lazy import matplotlib.pyplot as plt

from cookoff.columns.cells import quote_values
from cookoff.columns.table import Table
from cookoff.model.explanation import BASE_COLUMN
from cookoff.model.model import Model
from cookoff.objectives.metrics import RMSE
from cookoff.objectives.registry import get_report_metric
from cookoff.report import drawing
from cookoff.report.adapters import PredictionAdapter, make_estimator_adapter
from cookoff.report.details import MAX_POINTS, Points, sample_points
from cookoff.report.evaluation import get_validation_sample, make_model_adapter
from cookoff.report.inspection import (
    compute_importances,
    compute_partial_dependence,
    screen_columns,
)
from cookoff.report.model_report import sample_trees, summarize_search
from cookoff.report.predictions import HeldOutRows, has_test_rows, predict_rows
from cookoff.report.search_cv_report import summarize_search_cv
from cookoff.report.summary import SearchLog, SearchSummary

__all__ = [
    "explanation",
    "family_time",
    "forest_shape",
    "importance",
    "partial_dependence",
    "predicted_against_actual",
    "progress",
    "residuals",
    "trials",
]

# The number of predictions for screening columns, and for one partial dependence.
_PREDICTION_BUDGET = 5000


def __dir__() -> list[str]:
    return __all__


def trials(model: Any, family: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Plot each trial's validation loss against its resource, for one model family.

    The best 500 trials are drawn. A cross marks an eliminated trial, and a dashed line a rung.

    Parameters
    ----------
    model : AutoRegressor, Model or ASHASearchCV
        A fitted model of one target, or a fitted search.
    family : str, optional
        The name of the family. The default is that of the best trial.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. The default is the current axes.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> import cookoff
    >>> from matplotlib.figure import Figure
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> model = cookoff.AutoRegressor(max_trials=1, families=["linear"], random_state=0)
    >>> model = model.fit(X[:300], y[:300])
    >>> ax = cookoff.plots.trials(model, "linear", ax=Figure().subplots())
    >>> ax.get_xlabel()
    'columns'
    """
    search, log = _summarize_search(model)
    families = list(log.group_by_family())
    if family not in families and (family is not None or not families):
        raise ValueError(f"No trial of family {family!r} has a result. These do: {families}.")
    return drawing.draw_trials(ax or plt.gca(), search, log, family or families[0])


def progress(model: Any, *, ax: Axes | None = None) -> Axes:
    """Plot the best validation loss against the search time, with a dot for each trial result.

    Parameters
    ----------
    model : AutoRegressor, Model or ASHASearchCV
        A fitted model of one target, or a fitted search.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. The default is the current axes.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> import cookoff
    >>> from matplotlib.figure import Figure
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> model = cookoff.AutoRegressor(max_trials=1, families=["linear"], random_state=0)
    >>> model = model.fit(X[:300], y[:300])
    >>> ax = cookoff.plots.progress(model, ax=Figure().subplots())
    >>> ax.get_xlabel()
    'seconds'
    """
    search, log = _summarize_search(model)
    return drawing.draw_progress(ax or plt.gca(), search, log)


def family_time(model: Any, *, ax: Axes | None = None) -> Axes:
    """Plot the training time of each model family, summed over the workers.

    Parameters
    ----------
    model : AutoRegressor, Model or ASHASearchCV
        A fitted model of one target, or a fitted search.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. The default is the current axes.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> import cookoff
    >>> from matplotlib.figure import Figure
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> model = cookoff.AutoRegressor(max_trials=1, families=["linear"], random_state=0)
    >>> model = model.fit(X[:300], y[:300])
    >>> ax = cookoff.plots.family_time(model, ax=Figure().subplots())
    >>> ax.get_xlabel()
    'seconds of work'
    """
    search, _ = _summarize_search(model)
    return drawing.draw_family_time(ax or plt.gca(), search)


def predicted_against_actual(
    model: Any, X: Any = None, y: Any = None, *, ax: Axes | None = None
) -> Axes:
    """Plot the predictions against the targets.

    Parameters
    ----------
    model : AutoRegressor, Model or ASHASearchCV
        A fitted model of one target, or a fitted search.
    X : array-like or DataFrame of shape (n_samples, n_features), optional
        Rows that the model was not trained on, of which up to 1,500 are drawn. The default is the
        model's stored validation rows. An `ASHASearchCV` needs `X` and `y`.
    y : array-like of shape (n_samples,), optional
        The targets of `X`.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. The default is the current axes.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> import cookoff
    >>> from matplotlib.figure import Figure
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> model = cookoff.AutoRegressor(max_trials=1, families=["linear"], random_state=0)
    >>> model = model.fit(X[:300], y[:300])
    >>> ax = cookoff.plots.predicted_against_actual(model, ax=Figure().subplots())
    >>> ax.get_xlabel()
    'actual'
    """
    points = _predict_points(model, X, y)
    return drawing.draw_predictions(ax or plt.gca(), points)


def residuals(model: Any, X: Any = None, y: Any = None, *, ax: Axes | None = None) -> Axes:
    """Plot the residuals (actual minus predicted) against the predictions, with their local mean.

    Parameters
    ----------
    model : AutoRegressor, Model or ASHASearchCV
        A fitted model of one target, or a fitted search.
    X : array-like or DataFrame of shape (n_samples, n_features), optional
        Rows that the model was not trained on, of which up to 1,500 are drawn. The default is the
        model's stored validation rows. An `ASHASearchCV` needs `X` and `y`.
    y : array-like of shape (n_samples,), optional
        The targets of `X`.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. The default is the current axes.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> import cookoff
    >>> from matplotlib.figure import Figure
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> model = cookoff.AutoRegressor(max_trials=1, families=["linear"], random_state=0)
    >>> model = model.fit(X[:300], y[:300])
    >>> ax = cookoff.plots.residuals(model, X[300:], y[300:], ax=Figure().subplots())
    >>> ax.get_xlabel()
    'predicted'
    """
    points = _predict_points(model, X, y)
    return drawing.draw_residuals(ax or plt.gca(), points)


def importance(
    model: Any, X: Any, y: Any, sample_weight: Any = None, *, top: int = 12, ax: Axes | None = None
) -> Axes:
    """Plot the permutation importance of the most important columns.

    The error bars span two standard errors in each direction. The error is the model's metric, or
    RMSE for a custom metric and for an `ASHASearchCV`.

    Parameters
    ----------
    model : AutoRegressor, Model or ASHASearchCV
        A fitted model of one target, or a fitted search.
    X : array-like or DataFrame of shape (n_samples, n_features)
        Rows that the model was not trained on. Up to 1,500 are used.
    y : array-like of shape (n_samples,)
        The targets of `X`.
    sample_weight : array-like of shape (n_samples,), optional
        The weights of the rows.
    top : int, default=12
        The number of columns to show.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. The default is the current axes.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> import cookoff
    >>> from matplotlib.figure import Figure
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> model = cookoff.AutoRegressor(max_trials=1, families=["linear"], random_state=0)
    >>> model = model.fit(X[:300], y[:300])
    >>> ax = cookoff.plots.importance(model, X[300:], y[300:], top=3, ax=Figure().subplots())
    >>> ax.get_xlabel()
    'rise in RMSE when shuffled'
    """
    _check_top(top)
    adapter, rows = _sample_rows(model, X, y, sample_weight)
    predictions = predict_rows(adapter.predict, rows)
    if not adapter.columns:
        raise TypeError(f"Importance needs a data frame or a 2-D array, got {type(X).__name__}.")
    metric = RMSE if _is_search_cv(model) else get_report_metric(_get_model(model).history.metric)
    names = screen_columns(adapter, predictions, adapter.columns, 2 * top, _PREDICTION_BUDGET)
    importances = compute_importances(adapter, predictions, names, MAX_POINTS, metric)
    return drawing.draw_importances(ax or plt.gca(), importances[:top], metric.name)


def partial_dependence(model: Any, X: Any, column: str, *, ax: Axes | None = None) -> Axes:
    """Plot the mean prediction when one column is set to each of a few of its values.

    The values are 12 quantiles, or the 8 most frequent categories. A date is plotted along its
    most influential part, such as the weekday, and a text along the effect of its words.

    Parameters
    ----------
    model : AutoRegressor, Model or ASHASearchCV
        A fitted model of one target, or a fitted search.
    X : array-like or DataFrame of shape (n_samples, n_features)
        The rows to average over, which also supply the values.
    column : str
        The name of a column that the model uses.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. The default is the current axes.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> import cookoff
    >>> from matplotlib.figure import Figure
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> model = cookoff.AutoRegressor(max_trials=1, families=["linear"], random_state=0)
    >>> model = model.fit(X[:300], y[:300])
    >>> ax = cookoff.plots.partial_dependence(model, X[300:], "bmi", ax=Figure().subplots())
    >>> ax.get_xlabel()
    'bmi'
    """
    adapter, rows = _sample_rows(model, X, None)
    predictions = predict_rows(adapter.predict, rows)
    if column not in adapter.columns:
        used = quote_values(adapter.columns)
        raise ValueError(f"The model uses no column {column!r}. It uses {used}.")
    curve = compute_partial_dependence(adapter, predictions, column, _PREDICTION_BUDGET)
    if curve is None:
        raise ValueError(f"Column {column!r} has fewer than two values in X. Give more rows.")
    return drawing.draw_partial_dependence(ax or plt.gca(), curve)


def explanation(
    model: Any,
    X: Any,
    row: int = 0,
    *,
    background: Any = None,
    top: int = 10,
    ax: Axes | None = None,
) -> Axes:
    """Plot one row's Shapley values as a waterfall from the base value to its prediction.

    Parameters
    ----------
    model : AutoRegressor or Model
        A fitted model of one target.
    X : array-like or DataFrame of shape (n_samples, n_features)
        The table that holds the row.
    row : int, default=0
        The position of the row in `X`. A negative one counts from the end.
    background : array-like or DataFrame, optional
        The reference rows, as in `Model.explain`. The default is a sample of the training rows.
    top : int, default=10
        The number of columns to show. The other columns are summed into one bar.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. The default is the current axes.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> import cookoff
    >>> from matplotlib.figure import Figure
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> model = cookoff.AutoRegressor(max_trials=1, families=["linear"], random_state=0)
    >>> model = model.fit(X[:300], y[:300])
    >>> ax = cookoff.plots.explanation(model, X, row=300, top=5, ax=Figure().subplots())
    >>> ax.get_xlabel()
    'prediction'
    """
    _check_top(top)
    model, table = _get_model(model), Table.wrap(X)
    if not isinstance(row, int | np.integer) or not -table.n_rows <= row < table.n_rows:
        raise ValueError(f"row must be a position among X's {table.n_rows:,} rows, got {row!r}.")
    table, schema = table.take(np.array([row % table.n_rows])), model.schema
    effects = model.explain(table, background).row(0, named=True)
    indices = zip(schema.used_columns, schema.locate_columns(table), strict=True)
    cells = {name: table.get_series(index)[0] for name, index in indices}
    return drawing.draw_waterfall(ax or plt.gca(), effects.pop(BASE_COLUMN), effects, cells, top)


def forest_shape(
    model: Any, X: Any = None, measure: str = "leaf_depth", *, ax: Axes | None = None
) -> Axes:
    """Plot the distribution of a measure of tree shape.

    It shows the ensemble's forest with the largest weight or, if there is no forest, its boosted
    trees with the largest weight.

    Parameters
    ----------
    model : AutoRegressor or Model
        A fitted model of one target.
    X : array-like or DataFrame of shape (n_samples, n_features), optional
        The rows on which "node_size" and "split_imbalance" are counted.
    measure : {"leaf_depth", "node_size", "split_imbalance"}, default="leaf_depth"
        The measure to plot.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. The default is the current axes.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> import cookoff
    >>> from matplotlib.figure import Figure
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> model = cookoff.AutoRegressor(max_trials=1, families=["forest"], random_state=0)
    >>> model = model.fit(X[:300], y[:300])
    >>> ax = cookoff.plots.forest_shape(model, ax=Figure().subplots())
    >>> ax.get_xlabel()
    'depth'
    """
    model = _get_model(model)
    sample = sample_trees(model, None if X is None else model.schema.encode(X))
    if sample is None:
        raise ValueError("This model's ensemble has no trees.")
    return drawing.draw_tree_shape(ax or plt.gca(), sample, measure)


def _check_top(top: Any) -> None:
    if isinstance(top, bool) or not isinstance(top, int | np.integer) or top < 1:
        raise ValueError(f"top must be an integer of at least 1, got {top!r}.")


def _is_search_cv(model: Any) -> bool:
    return hasattr(model, "cv_results_")


def _get_model(estimator: Any) -> Model:
    if not isinstance(model := getattr(estimator, "model_", estimator), Model):
        raise TypeError(
            f"Expected a fitted AutoRegressor or a loaded model, got {type(estimator).__name__}. "
            "Has it been fitted? Of several targets, pass one: model.model_.models[name]."
        )
    return model


def _summarize_search(model: Any) -> tuple[SearchSummary, SearchLog]:
    if _is_search_cv(model):
        return summarize_search_cv(model)
    return summarize_search(_get_model(model).history)


def _sample_rows(
    model: Any, X: Any, y: Any, sample_weight: Any = None
) -> tuple[PredictionAdapter, HeldOutRows]:
    if _is_search_cv(model):
        adapter, encoded = make_estimator_adapter(model, X)
    else:
        model = _get_model(model)
        adapter, encoded = make_model_adapter(model), model.schema.encode(X)
    y = np.zeros(len(encoded)) if y is None else y
    return adapter, HeldOutRows.from_table(X, encoded, y, sample_weight).take_first(MAX_POINTS)


def _predict_points(model: Any, X: Any, y: Any) -> Points:
    if has_test_rows(X, y):
        adapter, rows = _sample_rows(model, X, y)
        # A model's adapter omits the lookup of known groups, which the residuals must include.
        predict = adapter.predict if _is_search_cv(model) else _get_model(model).predict_encoded
        return sample_points(rows.actual, predict(rows.encoded))
    if _is_search_cv(model):
        raise ValueError("An ASHASearchCV stores no predictions. Give X and y.")
    sample = get_validation_sample(_get_model(model))
    return sample_points(sample["actual"], sample["predicted"])
