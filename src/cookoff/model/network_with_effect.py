"""A network that does not see some columns, plus trees that see only those."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from cookoff.network.predictor import Network
from cookoff.serialization.component import State, StateReader
from cookoff.trees.ensemble import TreeEnsemble


def mask_columns(X: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return a copy of `X` in which `columns` are 0."""
    X = X.copy()
    X[:, columns] = 0
    return X


@dataclass(frozen=True)
class NetworkWithEffect:
    """Monotone in `columns`, because the trees of `effect` are and `network` ignores them."""

    type_name: ClassVar[str] = "network_with_effect"

    network: Network
    columns: np.ndarray
    effect: TreeEnsemble

    def predict(self, X: np.ndarray) -> np.ndarray:
        effect = self.effect.predict(X[:, self.columns])
        return self.network.predict(mask_columns(X, self.columns)) + effect

    def get_state(self) -> State:
        return {"network": self.network, "columns": self.columns, "effect": self.effect}

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        columns = state.read_feature_indices("columns")
        effect = state.read_child("effect", TreeEnsemble, feature_count=len(columns))
        return cls(state.read_child("network", Network), columns, effect)
