"""The metrics by name. Imports no NumPy, so that the command line's help can list them."""

from contextlib import suppress
from pkgutil import resolve_name
from typing import Any

lazy from cookoff.objectives.metrics import MAE, RMSE, Metric

#: The import path of each subclass of `Metric`, by the name that `metric=` and `--metric` take.
#: After a colon, a placeholder stands for the one number that the class is constructed with.
METRIC_TYPES = {
    "rmse": "cookoff.objectives.metrics:RootMeanSquaredError",
    "mae": "cookoff.objectives.metrics:MeanAbsoluteError",
    "rmsle": "cookoff.objectives.metrics:RootMeanSquaredLogError",
    "mape": "cookoff.objectives.metrics:MeanAbsolutePercentageError",
    "poisson": "cookoff.objectives.metrics:PoissonDeviance",
    "gamma": "cookoff.objectives.metrics:GammaDeviance",
    "tweedie": "cookoff.objectives.metrics:TweedieDeviance",
    "tweedie:POWER": "cookoff.objectives.metrics:TweedieDeviance",
    "quantile:LEVEL": "cookoff.objectives.metrics:PinballLoss",
}


def parse_metric(metric: Any) -> Metric:
    """Return the metric for a name, a pair such as `("quantile", 0.9)`, or "quantile:0.9"."""
    pair = metric
    if isinstance(metric, str):
        name, separator, parameter = metric.partition(":")
        if not separator and name in METRIC_TYPES:
            return resolve_name(METRIC_TYPES[name])()
        with suppress(ValueError):
            pair = name, float(parameter)
    if isinstance(pair, tuple | list) and len(pair) == 2:
        for key, path in METRIC_TYPES.items():
            if key.startswith(f"{pair[0]}:"):
                return resolve_name(path)(pair[1])
    raise ValueError(
        f"metric must be one of {', '.join(METRIC_TYPES)} or a function of (y_true, y_pred), "
        f"got {metric!r}."
    )


def resolve_metric(metric: Any) -> Metric:
    """Return `parse_metric(metric)`, or RMSE in place of a callable."""
    return RMSE if callable(metric) else parse_metric(metric)


def get_report_metric(name: str) -> Metric:
    """Return the metric that `History.metric` names, or RMSE in place of a callable."""
    try:
        return parse_metric(name)
    except ValueError:
        return RMSE


def list_report_metrics(metric: Metric) -> list[Metric]:
    """Return the metrics that the reports of a model fitted with `metric` list."""
    return list({each.name: each for each in (RMSE, MAE, metric)}.values())
