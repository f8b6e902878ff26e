"""Everything about model files of format versions 1 to 3.

The functions rewrite the JSON document and the arrays in the current format, before any object is
built. They validate nothing that the components validate, and allocate no more than the file holds.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from cookoff.columns.migration import migrate_schema
from cookoff.model.ensemble import Predictor
from cookoff.model.intervals import extrapolate_tail, read_calibration
from cookoff.objectives.bounds import UNBOUNDED, Bounds
from cookoff.objectives.transformers import TargetScaler
from cookoff.serialization.archive import Arrays, Document
from cookoff.serialization.component import NonNegativeFloat, State, StateReader

_TREE_ARRAYS = "nodes", "tree_starts", "edges", "edge_starts", "offset_and_scale", "bounds"
_VERSION_1_CORRECTIONS = {"shift": 0.0, "floor": 0.0, "zero": 0.0, "gain": 1.0}


def migrate_model_file(document: Document, arrays: Arrays, version: int) -> tuple[Document, Arrays]:
    """The `Migration` of a model of one target or of several."""
    if not (targets := document.get("targets")):
        return _migrate_model(document, arrays), arrays
    models = [_migrate_model(entry, arrays) for entry in targets.values()]
    if len(models) == 1:
        return models[0], arrays
    return {"type": "multi_target_model", "targets": list(targets), "models": models}, arrays


def _migrate_model(entry: Document, arrays: Arrays) -> Document:
    target, history = entry["target"], _migrate_history(entry["history"])
    ensemble = _migrate_ensemble(entry["blend"], arrays)
    if not entry["history"].get("arguments"):
        _add_version_1_specs(ensemble, history["trials"])
    node = {
        "type": "model",
        "schema": migrate_schema(entry["schema"], entry.get("text", ())),
        "target": {**target, "type": "target_scaler", "link": _migrate_link(target)},
        "blend": ensemble,
        "linear_baseline": _migrate_ensemble(entry["linear_baseline"], arrays),
        "intervals": _migrate_intervals(entry["intervals"], arrays),
        "history": history,
        "bounds": entry.get("bounds", UNBOUNDED),
        "known_groups": _migrate_known_groups(entry, arrays),
        "transformation": _migrate_transformation(entry.get("transformation"), arrays),
    }
    if (group := node.setdefault("arrays", entry.get("background"))) is not None:
        values, is_missing = arrays.pop(f"{group}/values"), arrays.pop(f"{group}/gaps")
        if values.shape != is_missing.shape:
            raise ValueError("the background rows are malformed")
        arrays[f"{group}/background"] = np.where(is_missing, np.nan, values)
    return node


def _migrate_link(entry: Document) -> Document:
    return {"type": "log1p_link" if entry["logarithmic"] else "identity_link"}


def _migrate_ensemble(entry: Document, arrays: Arrays) -> Document:
    return {
        "type": "ensemble",
        "members": [migrate_member(member, arrays) for member in entry["members"]],
        "weights": entry["weights"],
        "stacker": {"type": "stacker", "arrays": entry["stacker"]} if "stacker" in entry else None,
    }


def migrate_member(entry: Document, arrays: Arrays) -> Document:
    """Return the node of a member of a model or of a checkpoint. `arrays` is updated in place."""
    models = [
        {
            "type": "fold_model",
            "encoder": {"type": "encoder", "arrays": model["encoder"]},
            "predictor": _migrate_predictor(model, arrays),
        }
        for model in entry["models"]
    ]
    spec = entry.get("recipe")
    return {
        "type": "member",
        "models": models,
        "warp": {**_VERSION_1_CORRECTIONS, **entry["warp"], "type": "member_transformer"},
        "recipe": {**spec, "type": "member_spec"} if spec else None,
    }


def _migrate_predictor(entry: Document, arrays: Arrays) -> Document:
    kind, group = entry["kind"], entry["arrays"]
    if kind == "network_with_effect":  # Its two parts shared one group.
        return {
            **_move_arrays(arrays, group, kind, ["columns"]),
            "effect": _move_arrays(arrays, group, "trees", _TREE_ARRAYS),
            "network": {"type": "network", "arrays": group},
        }
    # Version 1 clipped no input, and its Gaussian processes had no gains.
    if kind in ("kernel_expansion", "smoother") and f"{group}/limits" not in arrays:
        column_count = arrays[f"{group}/columns"].size
        arrays[f"{group}/limits"] = np.repeat([[-np.inf], [np.inf]], column_count, axis=1)
    if kind == "experts" and f"{group}/gains" not in arrays:
        arrays[f"{group}/gains"] = np.zeros_like(arrays[f"{group}/tables"])
    return {"type": kind, "arrays": group}


def _move_arrays(arrays: Arrays, group: int, type_name: str, keys: Any) -> Document:
    """Move those of `keys` that `group` has to a new group, and return a node that refers to it."""
    new_group = f"{group}/{type_name}"
    for key in keys:
        if f"{group}/{key}" in arrays:
            arrays[f"{new_group}/{key}"] = arrays.pop(f"{group}/{key}")
    return {"type": type_name, "arrays": new_group}


def _migrate_intervals(entry: Document, arrays: Arrays) -> Document:
    if "error_models" in entry:
        models = [_migrate_predictor(model, arrays) for model in entry["error_models"]]
        return {**entry, "type": "symmetric_intervals", "error_models": models}
    node = {**entry, "type": "intervals"}
    node["trees"] = {"type": "quantile_trees", "arrays": entry["trees"]}
    if (group := entry["novelty"]) is not None:
        node["novelty"] = {"type": "novelty", "arrays": group}
        if f"{group}/missing_codes" not in arrays:  # Version 2 did not calibrate missing values.
            feature_count = arrays[f"{group}/effects"].size
            arrays[f"{group}/missing_codes"] = np.full(feature_count, np.inf)
            arrays[f"{group}/missing_spreads"] = np.zeros(feature_count)
    return node


def _migrate_known_groups(model: Document, arrays: Arrays) -> Document | None:
    entry = model.get("known_groups")
    if (recall := model["blend"].get("recall")) is not None:
        # Versions 1 and 2 matched rows in all features, and gave their target the weight `trust`.
        group, trust = recall["arrays"], recall["trust"]
        arrays[f"{group}/means"] = means = arrays.pop(f"{group}/values")
        arrays[f"{group}/sizes"] = np.ones(means.size)
        lookup = {"prior_size": (1 - trust) / max(trust, 1e-300), "max_error": 0.0}
        entry = {"arrays": group, "lookup": lookup, "intervals": None}
    if entry is None:
        return None
    group, lookup, intervals = entry["arrays"], entry["lookup"], entry["intervals"]
    return {
        "type": "known_groups",
        "arrays": group,
        "lookup": lookup and lookup | _move_arrays(arrays, group, "group_means", ["means"]),
        "intervals": intervals and _migrate_intervals(intervals, arrays),
        "adjusts_quantiles": "error_models" not in model["intervals"],
    }


def _migrate_transformation(entry: Document | None, arrays: Arrays) -> Document | None:
    if entry is None:
        return None
    if "trend" in entry:
        return {**entry["trend"], "type": "trend", "link": _migrate_link(entry["trend"])}
    series, group = entry["series"], entry["arrays"]
    history_keys = "keys", "starts", "periods", "values"
    return {
        **series,
        "type": "forecaster",
        "layout": series
        | {"type": "series_layout", "grid": series["grid"] | {"type": "time_grid"}},
        "history": _move_arrays(arrays, group, "series_history", history_keys),
        "combiner": {"type": "forecast_combiner", "arrays": group},
        "link": _migrate_link(series),
    }


def _migrate_history(entry: Document) -> Document:
    node = {"roles": {}, "timeline": {}, "inferred_groups": {}, "extras": {}, **entry}
    description, config = entry["validation"], entry.get("arguments")
    if not config:  # Version 1 has only its description of the folds, and the file's weight column.
        config = {"time_budget": entry["time_budget"], "metric": entry["metric"]}
        phrases = {"time": "later than", "groups": "each group"}
        node["roles"] = {role: None for role, phrase in phrases.items() if phrase in description}
        if weight_column := node["extras"].get("weight"):
            node["roles"]["sample_weight"] = weight_column
    has_user_splits = ", as the given splitter chose." in description
    return node | {"type": "history", "arguments": config | {"has_user_splits": has_user_splits}}


def _add_version_1_specs(ensemble: Document, trials: list[Document]) -> None:
    """Give each member the parameters of the leaderboard's trial that has the same weight rank."""
    members = zip(ensemble["members"], ensemble["weights"], strict=True)
    for (member, _), trial in zip(
        sorted(members, key=lambda pair: -pair[1]),
        sorted((trial for trial in trials if trial["weight"]), key=lambda trial: -trial["weight"]),
        strict=False,
    ):
        member["recipe"] = trial | {"type": "member_spec", "details": {}, "slowness": 1.0}


@dataclass(frozen=True)
class SymmetricIntervals:
    """The `IntervalModel` of version 1: the prediction, plus or minus a multiple of its error."""

    type_name: ClassVar[str] = "symmetric_intervals"
    point_masses: ClassVar[Bounds] = UNBOUNDED
    lower_tail_fraction: ClassVar[float] = 0.5

    #: Each predicts the absolute error from `features` and the prediction. There may be none.
    error_models: tuple[Predictor, ...]
    min_error: float
    features: np.ndarray
    #: Validation errors over their expected size, ascending, and the coverage that each gives.
    scores: np.ndarray
    levels: np.ndarray

    @property
    def max_coverage(self) -> float:
        return self.levels[-1]

    def predict_quantiles(
        self,
        X: np.ndarray,
        predictions: np.ndarray,
        disagreement: np.ndarray,
        levels: np.ndarray,
        scaler: TargetScaler,
    ) -> tuple[np.ndarray, np.ndarray]:
        expected_errors = np.full(len(X), self.min_error)
        if self.error_models:
            inputs = np.ascontiguousarray(np.column_stack([X[:, self.features], predictions]))
            errors = np.mean([model.predict(inputs) for model in self.error_models], axis=0)
            expected_errors = np.maximum(errors, self.min_error)
        tails = 2 * np.minimum(levels, 1 - levels)
        scores = self.scores[np.searchsorted(self.levels[:-1], 1 - tails - 1e-12)]
        scores = scores + extrapolate_tail(tails, self.scores, 1 - self.levels[-1])
        offsets = expected_errors[:, None] * (np.sign(levels - 0.5) * scores)
        return predictions[:, None] + offsets, predictions

    def get_state(self) -> State:
        return {
            "error_models": self.error_models,
            "floor": self.min_error,
            "features": self.features,
            "scores": self.scores,
            "levels": self.levels,
        }

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        features, scores, levels = read_calibration(state)
        models = state.read_children("error_models", Predictor, feature_count=len(features) + 1)
        return cls(models, state.read_field("floor", NonNegativeFloat), features, scores, levels)
