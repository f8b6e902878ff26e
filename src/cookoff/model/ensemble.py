"""The members of a model, and how their predictions are combined."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple, Protocol, Self, runtime_checkable

import numpy as np
from msgspec import Meta

from cookoff.features.preprocessor import Preprocessor
from cookoff.objectives.transformers import MemberTransformer
from cookoff.serialization.component import State, StateReader


@runtime_checkable
class Predictor(Protocol):
    """What a family's fit produces.

    A model can be saved if each of its predictors is also a `Component` with a line in
    `cookoff.serialization.registry.COMPONENT_TYPES`.
    """

    def predict(self, X: np.ndarray) -> np.ndarray:
        """Predict the transformed target. Several threads may call this at once.

        Parameters
        ----------
        X : ndarray of shape (n_samples, n_features)
            Float64 in C order, preprocessed as the training matrix was.

        Returns
        -------
        raw_predictions : ndarray of shape (n_samples, n_outputs)
            With one output, shape (n_samples,) is accepted too.
        """


class _FoldModelFields(NamedTuple):
    preprocessor: Preprocessor
    predictor: Predictor


class FoldModel(_FoldModelFields):
    """A predictor, and the preprocessor of the fold that it was trained on."""

    type_name: ClassVar[str] = "fold_model"

    def get_state(self) -> State:
        return {"encoder": self.preprocessor, "predictor": self.predictor}

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        preprocessor = state.read_child("encoder", Preprocessor)
        predictor = state.read_child("predictor", Predictor, feature_count=preprocessor.n_columns)
        return cls(preprocessor, predictor)


@dataclass(frozen=True)
class MemberSpec:
    """How to train a member again."""

    type_name: ClassVar[str] = "member_spec"

    family: str
    params: dict[str, Any]
    resource: int
    #: `Fit.details` of its first fold.
    details: dict[str, Any]
    #: Its measured time divided by the family's estimate.
    runtime_ratio: float

    def get_state(self) -> State:
        return {
            "family": self.family,
            "settings": self.params,
            "resource": self.resource,
            "details": self.details,
            "slowness": self.runtime_ratio,
        }

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        return cls(
            state.read_field("family", str),
            state.read_field("settings", dict[str, Any]),
            state.read_field("resource", int),
            state.read_field("details", dict[str, Any]),
            state.read_field("slowness", float),
        )


@dataclass(frozen=True)
class Member:
    """The models of one trial, whose predictions are averaged."""

    type_name: ClassVar[str] = "member"

    models: tuple[FoldModel, ...]
    target_transformer: MemberTransformer
    #: None if it is not the result of a trial, as the linear baseline is not.
    spec: MemberSpec | None = None

    def get_state(self) -> State:
        return {"models": self.models, "warp": self.target_transformer, "recipe": self.spec}

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        models = state.read_children("models", FoldModel)
        state.require(models, "it has no models")
        transformer = state.read_child("warp", MemberTransformer)
        return cls(models, transformer, state.read_optional_child("recipe", MemberSpec))


@dataclass(frozen=True)
class Stacker:
    """A correction to an ensemble of one output, from its prediction and its families' deviations.

    It is linear in its inputs and in random Fourier features of them, which let a family count for
    more in some regions. `member_predictions` has shape (n_members, n_samples[, 1]).
    """

    type_name: ClassVar[str] = "stacker"

    #: Shape (n_inputs, n_members): each input is a linear combination of the members' predictions.
    mixing: np.ndarray
    #: Shape (2, n_inputs): the inputs are clipped to the range that validation saw.
    limits: np.ndarray
    #: Shape (n_frequencies, n_inputs).
    frequencies: np.ndarray
    #: For the inputs, then the cosines, then the sines.
    coefficients: np.ndarray

    def predict(self, member_predictions: np.ndarray) -> np.ndarray:
        """Return the correction, shape (n_samples, 1)."""
        features = self.compute_features(member_predictions)
        return np.einsum("ij,j->i", features, self.coefficients)[:, None]

    def compute_features(self, member_predictions: np.ndarray) -> np.ndarray:
        # einsum avoids BLAS, so that a row's result is the same in any batch.
        by_row = np.ascontiguousarray(member_predictions.reshape(member_predictions.shape[:2]).T)
        inputs = np.clip(np.einsum("ij,kj->ik", by_row, self.mixing), *self.limits)
        phases = np.einsum("ij,kj->ik", np.arcsinh(inputs), self.frequencies).astype(np.float32)
        return np.hstack([inputs, np.cos(phases), np.sin(phases)])

    def get_state(self) -> State:
        return {
            "mixing": self.mixing,
            "limits": self.limits,
            "frequencies": self.frequencies,
            "coefficients": self.coefficients,
        }

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        state.max_magnitude = 1e30
        mixing = state.read_array("mixing", np.float64, None, state.feature_count)
        frequencies = state.read_array("frequencies", np.float64, None, len(mixing))
        return cls(
            mixing,
            state.read_array("limits", np.float64, 2, len(mixing)),
            frequencies,
            state.read_array("coefficients", np.float64, len(mixing) + 2 * len(frequencies)),
        )


class Ensemble:
    """A weighted mean of members. Its predictions are on the standardized scale."""

    type_name: ClassVar[str] = "ensemble"

    def __init__(
        self, members: Sequence[Member], weights: Sequence[float], stacker: Stacker | None = None
    ) -> None:
        self.members, self.weights, self.stacker = tuple(members), tuple(weights), stacker
        # Members that were trained on the same fold share a preprocessor, which runs once.
        by_digest: dict[bytes, tuple[Preprocessor, list[tuple[int, Predictor]]]] = {}
        for index, member in enumerate(self.members):
            for preprocessor, predictor in member.models:
                group = by_digest.setdefault(preprocessor.digest, (preprocessor, []))
                group[1].append((index, predictor))
        self._predictor_groups = list(by_digest.values())

    def predict_raw(self, X: np.ndarray) -> np.ndarray:
        """Return the predictions, shape (n_samples, n_outputs)."""
        return self._combine(self._predict_members(X))

    def predict_with_disagreement(self, X: np.ndarray) -> np.ndarray:
        """Return `predict_raw` and `compute_disagreement`, shape (n_samples, 2, n_outputs)."""
        member_predictions = self._predict_members(X)
        disagreement = compute_disagreement(member_predictions, self.weights)
        return np.stack([self._combine(member_predictions), disagreement], axis=1)

    def _predict_members(self, X: np.ndarray) -> np.ndarray:
        """Return each member's predictions, shape (n_members, n_samples, n_outputs)."""
        totals: list[Any] = [0.0] * len(self.members)
        for preprocessor, predictors in self._predictor_groups:
            features = preprocessor.transform(X)
            for index, predictor in predictors:
                raw = np.asarray(predictor.predict(features), np.float64)
                totals[index] += raw if raw.ndim == 2 else raw[:, None]
        return np.array(
            [
                member.target_transformer.inverse_transform(total / len(member.models))
                for member, total in zip(self.members, totals, strict=True)
            ]
        )

    def _combine(self, member_predictions: np.ndarray) -> np.ndarray:
        combined = np.zeros(member_predictions.shape[1:])
        for weight, predictions in zip(self.weights, member_predictions, strict=True):
            combined += weight * predictions
        if self.stacker is not None:
            combined += self.stacker.predict(member_predictions)
        return combined

    def get_state(self) -> State:
        return {"members": self.members, "weights": self.weights, "stacker": self.stacker}

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        members = state.read_children("members", Member)
        weights = state.read_field("weights", list[Annotated[float, Meta(gt=0, le=1)]])
        state.require(0 < len(members) == len(weights), "it needs one weight for each member")
        stacker = state.read_optional_child("stacker", Stacker, feature_count=len(members))
        return cls(members, weights, stacker)


def compute_disagreement(member_predictions: np.ndarray, weights: Sequence[float]) -> np.ndarray:
    """Return the weighted standard deviation over the first axis, which is that of the members."""
    member_weights = np.reshape(weights, (-1,) + (1,) * (member_predictions.ndim - 1))
    with np.errstate(over="ignore"):
        deviations = member_predictions - (member_weights * member_predictions).sum(axis=0)
        return np.sqrt((member_weights * deviations**2).sum(axis=0))
