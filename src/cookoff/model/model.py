"""The fitted models, and the prediction methods that they share with `AutoRegressor`."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl

from cookoff.columns.cells import quote_values
from cookoff.columns.polars_pool import require_polars
from cookoff.columns.table import split_target_columns
from cookoff.model.base import BaseModel
from cookoff.model.ensemble import Ensemble
from cookoff.model.intervals import check_levels
from cookoff.model.migration import migrate_model_file
from cookoff.serialization.archive import FilePath
from cookoff.serialization.component import (
    State,
    StateReader,
    load_component,
    save_component,
)
from cookoff.serialization.registry import is_registered
lazy from cookoff.report.evaluation import compute_importance_table, evaluate_model
lazy from cookoff.report.model_report import render_notebook_summary, write_model_report

_LEADERBOARD_SCHEMA = {
    "trial": pl.Int64,
    "family": pl.String,
    "status": pl.String,
    "rung": pl.Int64,
    "resource": pl.Int64,
    "loss": pl.Float64,
    "weight": pl.Float64,
    "seconds": pl.Float64,
    "settings": pl.String,
    "error": pl.String,
}


class PredictionMixin(ABC):
    """The methods that `AutoRegressor`, `Model` and `MultiTargetModel` have in common.

    With several targets, arrays gain an axis of targets after that of the rows, tables gain a
    column of target names, and any other result becomes a dict by target.
    """

    @abstractmethod
    def _get_model(self) -> AnyModel:
        """Return the fitted model that does the work."""

    def _get_default_n_jobs(self) -> int | None:
        return None

    def _resolve_n_jobs(self, n_jobs: int | None) -> int | None:
        return self._get_default_n_jobs() if n_jobs is None else n_jobs

    def _map_encoded(
        self, X: Any, strict: bool, function: Callable[[Model, np.ndarray], Any]
    ) -> list[Any]:
        """Return `function(model, encoded)` for the model of each target."""
        models = list(get_models_by_target(self._get_model()).values())
        table = models[0].schema.open_table(X)
        return [function(model, model._encode(table, strict)) for model in models]

    def predict(self, X: Any, *, strict: bool = False, n_jobs: int | None = None) -> np.ndarray:
        """Predict the target of each row.

        Parameters
        ----------
        X : table, dict of scalars or pandas Series
            A table as in `fit`, or one row. Columns are matched by name if they have names.
        strict : bool, default=False
            Raise ValueError instead of a `DataWarning` on new missing values, values far outside
            the training range, and more unseen categories than is normal for their column.
        n_jobs : int, optional
            The number of threads. By default that of the estimator, or else every core.

        Returns
        -------
        predictions : ndarray of shape (n_samples,) or (n_samples, n_targets)
        """
        n_jobs = self._resolve_n_jobs(n_jobs)
        results = self._map_encoded(
            X, strict, lambda model, encoded: model.predict_encoded(encoded, n_jobs=n_jobs)
        )
        return self._get_model()._join_arrays(results)

    def predict_quantiles(
        self, X: Any, levels: Any, *, strict: bool = False, n_jobs: int | None = None
    ) -> np.ndarray:
        """Predict conditional quantiles of the target.

        Parameters
        ----------
        X : table, dict of scalars or pandas Series
            As in `predict`.
        levels : float or array-like of float in (0, 1)
            Quantile levels, such as [0.1, 0.5, 0.9].
        strict : bool, default=False
            As in `predict`.
        n_jobs : int, optional
            As in `predict`.

        Returns
        -------
        quantiles : ndarray of shape (n_samples, n_levels) or (n_samples, n_targets, n_levels)
        """
        levels, n_jobs = check_levels(levels), self._resolve_n_jobs(n_jobs)

        def predict_target(model: Model, encoded: np.ndarray) -> np.ndarray:
            estimates = model.estimate_encoded(encoded, n_jobs=n_jobs)
            return model.predict_quantiles_encoded(encoded, estimates, levels, n_jobs=n_jobs)

        return self._get_model()._join_arrays(self._map_encoded(X, strict, predict_target))

    def predict_interval(
        self, X: Any, coverage: float = 0.9, *, strict: bool = False, n_jobs: int | None = None
    ) -> np.ndarray:
        """Predict an interval that contains each row's target with probability `coverage`.

        Parameters
        ----------
        X : table, dict of scalars or pandas Series
            As in `predict`.
        coverage : float in (0, 1), default=0.9
            It holds for each target separately. The number of validation rows limits it.
        strict : bool, default=False
            As in `predict`.
        n_jobs : int, optional
            As in `predict`.

        Returns
        -------
        intervals : ndarray of shape (n_samples, 2) or (n_samples, n_targets, 2)
            The lower and the upper end.
        """
        return self.predict_with_interval(X, coverage, strict=strict, n_jobs=n_jobs)[1]

    def predict_with_interval(
        self, X: Any, coverage: float = 0.9, *, strict: bool = False, n_jobs: int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the results of `predict` and `predict_interval` for the cost of one.

        Parameters
        ----------
        X : table, dict of scalars or pandas Series
            As in `predict`.
        coverage : float in (0, 1), default=0.9
            As in `predict_interval`.
        strict : bool, default=False
            As in `predict`.
        n_jobs : int, optional
            As in `predict`.

        Returns
        -------
        predictions : ndarray of shape (n_samples,) or (n_samples, n_targets)
        intervals : ndarray of shape (n_samples, 2) or (n_samples, n_targets, 2)
        """
        n_jobs = self._resolve_n_jobs(n_jobs)

        def predict_target(model: Model, encoded: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return model.predict_with_interval_encoded(encoded, coverage, n_jobs=n_jobs)

        results = self._map_encoded(X, strict, predict_target)
        predictions, intervals = map(self._get_model()._join_arrays, zip(*results, strict=True))
        return predictions, intervals

    def interval_levels(self, coverage: float = 0.9) -> Any:
        """Return the levels of the two quantiles that `predict_interval` predicts.

        Parameters
        ----------
        coverage : float in (0, 1), default=0.9
            As in `predict_interval`.

        Returns
        -------
        levels : (float, float), or a dict of those by target
        """
        fitted = self._get_model()
        models = get_models_by_target(fitted).items()
        return fitted._join_results({name: m.get_interval_levels(coverage) for name, m in models})

    def explain(self, X: Any, background: Any = None, *, n_jobs: int | None = None) -> pl.DataFrame:
        """Compute the Shapley value of each column for each row.

        Parameters
        ----------
        X : table, dict of scalars or pandas Series
            As in `predict`.
        background : table, optional
            The rows against which effects are measured. By default a sample of the training rows.
        n_jobs : int, optional
            As in `predict`.

        Returns
        -------
        explanation : polars.DataFrame
            `(base)` and each column's effect, which sum to the row's prediction. Several targets
            follow one another, named by the column `(target)`.
        """
        n_jobs = self._resolve_n_jobs(n_jobs)

        def explain_target(model: Model, encoded: np.ndarray) -> pl.DataFrame:
            rows = None if background is None else model.schema.encode(background)
            return model.explain_encoded(encoded, rows, n_jobs=n_jobs)

        tables = self._map_encoded(X, False, explain_target)
        return self._get_model()._join_tables(tables, "(target)")

    def evaluate(
        self, X: Any, y: Any, sample_weight: Any = None, *, by: Any = None, baselines: Any = None
    ) -> dict[str, Any]:
        """Measure the error and the coverage of the intervals on test rows.

        Parameters
        ----------
        X : table
            Rows that the model was not trained on.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            Their targets. Rows with a missing target are left out.
        sample_weight : array-like of shape (n_samples,) or str, optional
            Their weights, or the name of a column of `X`.
        by : str or array-like, optional
            A column of `X` or a vector, by whose values the metrics are also broken down.
        baselines : str, array-like, estimator, list or dict, optional
            Columns of `X`, vectors or fitted estimators to compare with: one, a list, or a dict by
            name. With several targets, a dict of those by target.

        Returns
        -------
        metrics : dict
            With several targets, one such dict for each.
        """
        fitted, results = self._get_model(), {}
        if by is not None:
            require_polars("evaluate with by=")
        models, baselines = get_models_by_target(fitted), fitted.split_baselines(baselines)
        for name, target in fitted.split_targets(y).items():
            with name_target_in_errors(name):
                results[name] = evaluate_model(
                    models[name], X, target, sample_weight, by=by, baselines=baselines.get(name)
                )
        return fitted._join_results(results)

    def importance(self, X: Any, y: Any, sample_weight: Any = None) -> pl.DataFrame:
        """Measure how much the error grows when each column is shuffled.

        Parameters
        ----------
        X : table
            Rows that the model was not trained on.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            Their targets.
        sample_weight : array-like of shape (n_samples,) or str, optional
            Their weights, or the name of a column of `X`.

        Returns
        -------
        importances : polars.DataFrame
            One row for each column, and with several targets for each `target`.
        """
        fitted = self._get_model()
        require_polars("importance")
        models, targets = get_models_by_target(fitted), fitted.split_targets(y)
        tables = [compute_importance_table(models[n], X, targets[n], sample_weight) for n in models]
        return fitted._join_tables(tables, "target")

    @property
    def leaderboard_(self) -> pl.DataFrame:
        """A table with one row for each trial, best first."""
        fitted, tables = self._get_model(), []
        for model in get_models_by_target(fitted).values():
            rows = [{**t, "settings": json.dumps(t["settings"])} for t in model.history.trials]
            tables.append(pl.DataFrame(rows, schema=_LEADERBOARD_SCHEMA))
        return fitted._join_tables(tables, "target")

    def report(
        self,
        path: FilePath | None = None,
        X_test: Any = None,
        y_test: Any = None,
        sample_weight: Any = None,
        *,
        baselines: Any = None,
    ) -> Any:
        """Create one self-contained HTML page about the model.

        Parameters
        ----------
        path : str or path-like, optional
            The file to write the page to.
        X_test : table, optional
            Rows that the model was not trained on. Without them, the page has validation metrics.
        y_test : array-like of shape (n_samples,) or (n_samples, n_targets), optional
            Their targets.
        sample_weight : array-like of shape (n_samples,) or str, optional
            Their weights, or the name of a column of `X_test`.
        baselines : str, array-like, estimator, list or dict, optional
            As in `evaluate`.

        Returns
        -------
        report : Report
            A notebook displays it, and its attribute `html` is the page.
        """
        fitted = self._get_model()
        require_polars("report")
        targets = {} if y_test is None else fitted.split_targets(y_test)
        models, baselines = get_models_by_target(fitted), fitted.split_baselines(baselines)
        return write_model_report(path, models, X_test, targets, sample_weight, baselines)

    def save(self, path: FilePath) -> None:
        """Write the model to one file, atomically. `cookoff.load` reads it.

        Parameters
        ----------
        path : str or path-like
            The file to write.

        Raises
        ------
        ValueError
            If the ensemble holds a predictor that is not cookoff's, since the file holds no code.
        """
        fitted = self._get_model()
        for model in get_models_by_target(fitted).values():
            _check_serializable(model.ensemble)
        save_component(path, fitted)


class Model(PredictionMixin, BaseModel):
    """A fitted model of one target: `AutoRegressor.model_`, or the result of `cookoff.load`.

    It is immutable, so any number of threads may predict with it at once. It is not meant to be
    constructed directly.

    Attributes
    ----------
    schema : Schema
        Encodes a table as a matrix of floats. `schema.kinds` has the kind of each column.
    target_scaler : TargetScaler
        Maps the target to the standardized scale, on which the ensemble predicts.
    ensemble : Ensemble
        The members and their weights.
    intervals : IntervalModel
        The distribution of each row's error.
    linear_baseline : Ensemble
        A linear model for reports to compare with.
    history : History
        The record of the fit.
    bounds : (float or None, float or None)
        No prediction and no quantile lies outside these.
    background : ndarray or None
        A few encoded training rows, for `explain`.
    temporal_transformer : TemporalTransformer or None
        For series or a trend: derives the ensemble's features, and a scale for each row's target.
    known_groups : KnownGroups or None
        For a table of dependent rows: adjusts the predictions of rows that match a training group.

    Examples
    --------
    >>> import numpy as np
    >>> import cookoff
    >>> X = np.random.default_rng(0).uniform(0, 10, (200, 2))
    >>> regressor = cookoff.AutoRegressor(max_trials=1, families="linear", random_state=0)
    >>> model = regressor.fit(X, 3 * X[:, 0] + 1).model_
    >>> model.predict([[2.0, 5.0]]).round()
    array([7.])
    >>> model.predict_interval(X, coverage=0.8).shape
    (200, 2)
    """

    def predict_linear_baseline(self, X: Any) -> np.ndarray:
        """Predict with the linear model that reports compare with.

        Parameters
        ----------
        X : table, dict of scalars or pandas Series
            As in `predict`.

        Returns
        -------
        predictions : ndarray of shape (n_samples,)
        """
        return self.predict_linear_encoded(self.schema.encode(X))

    def split_targets(self, y: Any) -> dict[str, Any]:
        """Return `y` by target name, which for a single target is empty.

        :meta private:

        Parameters
        ----------
        y : array-like

        Returns
        -------
        targets : dict
        """
        return {"": y}

    def split_baselines(self, baselines: Any) -> Mapping[str, Any]:
        """Return the argument `baselines` by target name.

        :meta private:

        Parameters
        ----------
        baselines : object
            As in `evaluate`.

        Returns
        -------
        baselines : dict
        """
        return {"": baselines}

    def _repr_html_(self) -> str:
        return render_notebook_summary(self)

    def _get_model(self) -> Self:
        return self

    def _join_arrays(self, arrays: Iterable[np.ndarray]) -> np.ndarray:
        return next(iter(arrays))

    def _join_tables(self, tables: list[pl.DataFrame], label: str) -> pl.DataFrame:
        return tables[0]

    def _join_results(self, results: dict[str, Any]) -> Any:
        return results[""]


@dataclass(frozen=True, eq=False, repr=False)
class MultiTargetModel(PredictionMixin):
    """A fitted model of several targets: one `Model` for each, behind the same methods.

    Arrays gain an axis of targets after that of the rows, tables gain a column of target names,
    and any other result becomes a dict by target.

    Attributes
    ----------
    models : dict of str to Model
        By the name of the target's column, or else by y0, y1 and so on.
    """

    type_name: ClassVar[str] = "multi_target_model"

    models: Mapping[str, Model]

    def split_targets(self, y: Any) -> dict[str, Any]:
        """Return each target's column of `y`: by name if both have names, else by position.

        :meta private:

        Parameters
        ----------
        y : array-like

        Returns
        -------
        targets : dict
        """
        columns, names = split_target_columns(y) or {"y0": y}, list(self.models)
        if set(names) <= set(columns):
            return {name: columns[name] for name in names}
        if len(columns) == len(names) and "y0" in (names[0], next(iter(columns))):
            return dict(zip(names, columns.values(), strict=True))
        raise ValueError(
            f"y must hold the targets {quote_values(names)}, but has {quote_values(columns)}."
        )

    def split_baselines(self, baselines: Any) -> Mapping[str, Any]:
        """Return the argument `baselines` by target name.

        :meta private:

        Parameters
        ----------
        baselines : object
            As in `evaluate`.

        Returns
        -------
        baselines : dict
        """
        if baselines is None:
            return {}
        if isinstance(baselines, Mapping) and set(baselines) <= set(self.models):
            return baselines
        raise ValueError(
            f"baselines must be a dict whose keys are among {quote_values(self.models)}."
        )

    def get_state(self) -> State:
        """Implement `Component`.

        :meta private:

        Returns
        -------
        state : dict
        """
        return {"targets": list(self.models), "models": list(self.models.values())}

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        """Implement `Component`.

        :meta private:

        Parameters
        ----------
        state : StateReader

        Returns
        -------
        model : Self
        """
        names, models = state.read_field("targets", list[str]), state.read_children("models", Model)
        state.require(0 < len(set(names)) == len(models), "it needs one name for each model")
        return cls(dict(zip(names, models, strict=True)))

    def __repr__(self) -> str:
        return f"<cookoff model of {len(self.models)} targets: {quote_values(self.models)}>"

    def _get_model(self) -> Self:
        return self

    def _join_arrays(self, arrays: Iterable[np.ndarray]) -> np.ndarray:
        return np.stack(list(arrays), axis=1)

    def _join_tables(self, tables: list[pl.DataFrame], label: str) -> pl.DataFrame:
        labeled = [
            table.insert_column(0, pl.Series(label, [name] * table.height, pl.String))
            for name, table in zip(self.models, tables, strict=True)
        ]
        return pl.concat(labeled, how="diagonal")

    def _join_results(self, results: dict[str, Any]) -> Any:
        return results


type AnyModel = Model | MultiTargetModel


def load(path: FilePath) -> AnyModel:
    """Read a model that `save` wrote, in this release or an earlier one.

    No code in the file is run, and every type, shape and index is checked.

    Parameters
    ----------
    path : str or path-like
        The model file.

    Returns
    -------
    model : Model or MultiTargetModel

    Raises
    ------
    ModelFileError
        If the file is damaged, is not a model, or is from a newer release.

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np
    >>> import cookoff
    >>> X = np.random.default_rng(0).uniform(0, 10, (200, 2))
    >>> regressor = cookoff.AutoRegressor(max_trials=1, families="linear", random_state=0)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     regressor.fit(X, 3 * X[:, 0] + 1).save(f"{directory}/model.cookoff")
    ...     model = cookoff.load(f"{directory}/model.cookoff")
    >>> model.predict([[2.0, 5.0]]).round()
    array([7.])
    """
    loaded: Any = load_component(path, (Model, MultiTargetModel), migrate_model_file)
    return combine_models(get_models_by_target(loaded))


def get_models_by_target(model: AnyModel) -> Mapping[str, Model]:
    """Return the models by target name, which for a single target is empty."""
    return model.models if isinstance(model, MultiTargetModel) else {"": model}


def get_first_model(model: AnyModel) -> Model:
    return next(iter(get_models_by_target(model).values()))


def combine_models(models: Mapping[str, Model]) -> AnyModel:
    """Invert `get_models_by_target`."""
    return MultiTargetModel(models) if len(models) > 1 else next(iter(models.values()))


@contextmanager
def name_target_in_errors(target: str) -> Iterator[None]:
    """Prefix the message of a ValueError with `target`, unless that is empty."""
    try:
        yield
    except ValueError as error:
        if not target:
            raise
        raise ValueError(f"Target {target!r}: {error}") from error


def _check_serializable(ensemble: Ensemble) -> None:
    for member in ensemble.members:
        for _, predictor in member.models:
            if not is_registered(predictor):
                name = getattr(predictor, "name", type(predictor).__name__)
                raise ValueError(
                    f"This model cannot be saved: its ensemble holds {name}, which is not "
                    "cookoff's, and a model file holds no code. Use pickle, or fit without that "
                    "family."
                )
