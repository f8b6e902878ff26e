"""The component types that a file may name where any implementation of a protocol is allowed."""

from pkgutil import resolve_name
from typing import Any

#: Import paths by `type_name`, so that loading imports only the types that a file uses. A type that
#: its parent names directly in `StateReader.read_child` needs no entry.
COMPONENT_TYPES = {
    # Predictors
    "experts": "cookoff.kernels.predictors.Experts",
    "kernel_expansion": "cookoff.kernels.predictors.ExpansionPredictor",
    "linear": "cookoff.model.linear.LinearPredictor",
    "network": "cookoff.network.predictor.Network",
    "network_with_effect": "cookoff.model.network_with_effect.NetworkWithEffect",
    "smoother": "cookoff.kernels.predictors.SmootherPredictor",
    "trees": "cookoff.trees.ensemble.TreeEnsemble",
    # Interval models
    "intervals": "cookoff.model.intervals.CalibratedIntervals",
    "symmetric_intervals": "cookoff.model.migration.SymmetricIntervals",
    # Links
    "identity_link": "cookoff.objectives.transformers.IdentityLink",
    "log1p_link": "cookoff.objectives.transformers.Log1pLink",
    # Temporal transformers
    "forecaster": "cookoff.forecasting.forecaster.Forecaster",
    "trend": "cookoff.forecasting.temporal.Trend",
    # Learned features
    "text_features": "cookoff.features.text.features.TextFeatures",
}


def import_component_type(type_name: str) -> Any:
    if type_name not in COMPONENT_TYPES:
        raise ValueError(f"unknown component type {type_name!r}")
    return resolve_name(":".join(COMPONENT_TYPES[type_name].rsplit(".", 1)))


def is_registered(component: object) -> bool:
    """Return whether a file that holds `component` behind a protocol could be loaded again."""
    return f"{type(component).__module__}.{type(component).__name__}" in COMPONENT_TYPES.values()
