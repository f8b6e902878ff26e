"""The families that are specific to time series."""

from dataclasses import replace

import numpy as np

from cookoff.families.base import Cost, Family, Fit, Params, Shape, Task
from cookoff.families.linear import LinearFamily
from cookoff.model.linear import LinearPredictor

#: Generalized cross-validation assumes independent rows, but a target recurs for several forecast
#: origins and series are correlated. The backtests choose one of these bounds on its penalty.
MIN_PENALTIES = (0.1, 0.01, 1.0)


class SeriesLinearFamily(LinearFamily):
    """Ridge regression with a lower bound on the penalty. It replaces `LinearFamily`."""

    def portfolio(self, shape: Shape) -> list[Params]:
        defaults = super().portfolio(shape)[0]
        return [defaults | {"least_penalty": penalty} for penalty in MIN_PENALTIES]

    def fit(self, task: Task, params: Params, resource: int) -> Fit:
        return super().fit(replace(task, min_penalty=params["least_penalty"]), params, resource)


class SimpleForecastFamily(Family):
    """Offers the baseline forecasts, which are columns of `X`, as ensemble candidates."""

    name = "simple"
    view = "tree"
    scores_itself = False
    prior_share = 0.01
    resource_name = "forecasts"

    def __init__(self, columns: dict[str, int | None]) -> None:
        #: The column of each forecast, which is on the scale of `y_original`. None forecasts 0.
        self._columns = columns

    def portfolio(self, shape: Shape) -> list[Params]:
        no_preprocessing = {"formulas": False, "keys": False, "target": "plain"}
        return [no_preprocessing | {"forecast": name} for name in self._columns]

    def space(self, shape: Shape) -> Params:
        return {}

    def ladder(self, shape: Shape) -> list[int]:
        return [1]

    def cost(self, shape: Shape, params: Params, resource: int) -> Cost:
        return Cost(1e-4 + 3e-9 * shape.validation_rows * shape.columns, 8 * shape.validation_rows)

    def fit(self, task: Task, params: Params, resource: int) -> Fit:
        n_columns, scaler = task.X.shape[1], task.target_scaler
        coefficients, limits = np.zeros(n_columns + 1), np.zeros((2, n_columns))
        coefficients[-1] = -scaler.mean / scaler.std
        if (column := self._columns.get(params["forecast"])) is not None:
            coefficients[column], limits[:, column] = 1 / scaler.std, (-np.inf, np.inf)
        predictor = LinearPredictor(coefficients, limits)
        return Fit(predictor, None if task.X_valid is None else predictor.predict(task.X_valid))
