from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pytest

from cookoff import ModelFileError
from cookoff.model.ensemble import Predictor
from cookoff.serialization.archive import write_model_file
from cookoff.serialization.component import (
    FiniteFloat,
    count_array_bytes,
    deserialize_component,
    load_component,
    restore_component,
    save_component,
    serialize_component,
)
from cookoff.serialization.registry import COMPONENT_TYPES, import_component_type


@dataclass
class Leaf:
    type_name: ClassVar[str] = "leaf"
    indices: np.ndarray

    def get_state(self):
        return {"indices": self.indices}

    @classmethod
    def from_state(cls, state):
        return cls(state.read_feature_indices("indices"))


class SharedLeaf(Leaf):
    type_name = "shared_leaf"

    @property
    def digest(self):
        return self.indices.tobytes()


@dataclass
class Branch:
    type_name: ClassVar[str] = "branch"
    weight: float
    children: tuple

    def get_state(self):
        return {"weight": self.weight, "children": self.children}

    @classmethod
    def from_state(cls, state):
        children = state.read_children("children", (Branch, Leaf, SharedLeaf))
        return cls(state.read_field("weight", FiniteFloat), children)


def test_graph_round_trips_and_equal_shared_children_are_stored_once(tmp_path):
    leaves = [leaf_type(np.arange(3)) for leaf_type in (Leaf, Leaf, SharedLeaf, SharedLeaf)]
    graph = Branch(np.float32(0.5), (*leaves, Branch(1.0, ())))
    assert len(serialize_component(graph)[1]) == 3
    assert count_array_bytes(graph) == 3 * leaves[0].indices.nbytes
    save_component(tmp_path / "graph", graph)
    loaded = load_component(tmp_path / "graph", Branch, migrate=None, feature_count=3)
    first, second, third, fourth, branch = loaded.children
    assert first is not second and third is fourth
    assert (loaded.weight, branch, first.indices.tolist()) == (0.5, Branch(1.0, ()), [0, 1, 2])


def test_arrays_of_an_unshared_component_cannot_be_used_twice():
    document, arrays = serialize_component(Branch(1.0, (Leaf(np.arange(3)),)))
    document["children"] *= 2
    with pytest.raises(ValueError, match="missing"):
        deserialize_component(document, arrays, Branch, feature_count=3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": np.nan}, "field 'weight' is invalid"),
        ({"weight": np.inf}, "field 'weight' is invalid"),
        ({"weight": "1"}, "field 'weight' is invalid"),
        ({"children": [1]}, "field 'children' is invalid"),
        ({"children": [{}]}, "'type' is missing"),
        ({"children": [{"type": "linear"}]}, "unexpected component type 'linear'"),
        ({"children": [Leaf(np.array([3]))]}, "array 'indices' has values outside"),
        ({"children": [Leaf(np.zeros(1))]}, "array 'indices' is missing or malformed"),
        ({"arrays": 1}, "reserved key 'arrays'"),
    ],
)
def test_invalid_state_is_rejected(change, message):
    with pytest.raises(ValueError, match=message):
        restore_component(Branch, {"weight": 1.0, "children": []} | change, feature_count=3)


@pytest.mark.parametrize(
    ("type_name", "message"), [("os.system", "unknown"), ("identity_link", "is no Predictor")]
)
def test_protocol_admits_only_its_registered_implementations(type_name, message):
    with pytest.raises(ValueError, match=message):
        deserialize_component({"type": type_name}, {}, Predictor)


def test_deeply_nested_file_is_rejected(tmp_path):
    node = {"type": "branch", "weight": 1.0, "children": []}
    for _ in range(2000):
        node = node | {"children": [node]}
    write_model_file(tmp_path / "graph", node, {})
    with pytest.raises(ModelFileError, match="recursion"):
        load_component(tmp_path / "graph", Branch, migrate=None)


@pytest.mark.parametrize("type_name", COMPONENT_TYPES)
def test_registered_type_has_its_name(type_name):
    assert import_component_type(type_name).type_name == type_name
