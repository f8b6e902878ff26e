"""The protocol of fitted objects, and the one writer and reader of a graph of them.

A component is stored as a JSON object, its *node*. The key `type` holds its `type_name`, and
`arrays` identifies its group of arrays, which are named `GROUP/KEY`. The other keys are those of
its state: JSON values, and the nodes of its children.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, ClassVar, Protocol, Self, is_protocol

import msgspec
import numpy as np

from cookoff.serialization.archive import (
    FORMAT_VERSION,
    Arrays,
    Document,
    FilePath,
    ModelFileError,
    convert_to_builtin,
    read_archive,
    write_model_file,
)
from cookoff.serialization.registry import import_component_type

#: By stored key: an array, a component, a list or tuple of components, or a JSON value.
type State = dict[str, Any]
#: Rewrites the document and arrays of a file, given its format version, in the current format.
type Migration = Callable[[Document, Arrays, int], tuple[Document, Arrays]]
#: A component class, any of several, or a runtime-checkable protocol of registered types.
type ExpectedType[T] = Callable[..., T] | Iterable[type[T]]

MAX_FLOAT = sys.float_info.max
FiniteFloat = Annotated[float, msgspec.Meta(ge=-MAX_FLOAT, le=MAX_FLOAT)]
NonNegativeFloat = Annotated[float, msgspec.Meta(ge=0, le=MAX_FLOAT)]

# What indexing a document of the wrong structure can raise.
_MALFORMED_DOCUMENT_ERRORS = TypeError, LookupError, AttributeError, ArithmeticError, RecursionError


class Component(Protocol):
    """A fitted object that a model file can hold.

    A component of arrays that also has a `digest` attribute is shared: those with equal digests are
    stored and loaded once.

    Attributes
    ----------
    type_name : str
        Identifies the class in files. It is part of the format, so it never changes.
    """

    type_name: ClassVar[str]

    def get_state(self) -> State:
        """Return everything that `from_state` needs.

        Returns
        -------
        state : dict
            Each value is a numeric array, a component, a list or tuple of components, or a JSON
            value, which may contain tuples, enums and `msgspec.Struct` records. The keys are part
            of the format, so write them as literals. `type` and `arrays` are reserved.
        """

    @classmethod
    def from_state(cls, state: StateReader) -> Self:
        """Rebuild the component from untrusted values.

        Compiled code checks no index, so validate every dtype, shape and index here.

        Parameters
        ----------
        state : StateReader
            Reads and validates the values that `get_state` returned.

        Returns
        -------
        component : Component
        """


class StateReader:
    """Validating access to the stored state of one component.

    Every method raises ValueError for a value that is missing or invalid.

    Attributes
    ----------
    context : dict
        What the component's ancestors passed to `read_child` for validation.
    max_magnitude : float
        The bound on the absolute values of arrays that are read without `within`. Assign to it to
        lower the default, which admits every finite value.
    """

    def __init__(
        self, graph: _GraphReader, node: Document, arrays: Arrays, context: Mapping[str, Any]
    ) -> None:
        self._graph, self._node, self._arrays = graph, node, arrays
        self.context = context
        self.max_magnitude = MAX_FLOAT

    @property
    def feature_count(self) -> int:
        """The number of columns of the matrix that the component takes."""
        return self.context["feature_count"]

    @property
    def feature_index_type(self) -> Any:
        """The annotation for `read_field` of an index of one of those columns."""
        return Annotated[int, msgspec.Meta(ge=0, lt=self.feature_count)]

    def has(self, key: str) -> bool:
        """Return whether the optional value `key` was stored and is not None."""
        return key in self._arrays or self._node.get(key) is not None

    def require(self, condition: Any, problem: str) -> None:
        """Raise ValueError, with `problem` as its cause, unless `condition` is true."""
        if not condition:
            raise ValueError(f"the {self._node['type']} component is damaged: {problem}")

    def read_field(self, key: str, annotation: Any) -> Any:
        """Return the JSON value `key`, which msgspec validates and converts to `annotation`."""
        self.require(key in self._node, f"its field {key!r} is missing")
        try:
            return msgspec.convert(self._node[key], annotation)
        except msgspec.ValidationError as error:
            self.require(False, f"its field {key!r} is invalid ({error})")

    def read_array(
        self, key: str, dtype: Any, *shape: int | None, within: tuple[float, float] | None = None
    ) -> np.ndarray:
        """Return the array `key`, which has `dtype`, `shape` and values in the range `within`.

        None in `shape` is any length. The range is closed, and NaN lies outside every range.
        """
        array = self.read_array_with_nan(key, dtype, *shape)
        low, high = within or (-self.max_magnitude, self.max_magnitude)
        is_in_range = not array.size or low <= array.min().item() <= array.max().item() <= high
        self.require(is_in_range, f"its array {key!r} has values outside [{low}, {high}]")
        return array

    def read_array_with_nan(self, key: str, dtype: Any, *shape: int | None) -> np.ndarray:
        """Return the array `key`, which has `dtype` and `shape`, without checking its values."""
        array: Any = self._arrays.get(key)
        self.require(
            array is not None
            and (array.dtype, array.ndim) == (dtype, len(shape))
            and all(
                size in (None, actual) for size, actual in zip(shape, array.shape, strict=True)
            ),
            f"its array {key!r} is missing or malformed",
        )
        return np.require(array, requirements=["C", "A", "W"])

    def read_feature_indices(self, key: str) -> np.ndarray:
        """Return between 1 and `feature_count` column indices of the component's input."""
        indices = self.read_array(key, np.int64, None, within=(0, self.feature_count - 1))
        self.require(0 < len(indices) <= self.feature_count, f"it uses {len(indices)} columns")
        return indices

    def read_limits(self, key: str, column_count: int) -> np.ndarray:
        """Return the minimum and maximum of each column, shape (2, column_count)."""
        limits = self.read_array(key, np.float64, 2, column_count, within=(-np.inf, np.inf))
        self.require((limits[0] <= limits[1]).all(), f"a minimum in {key!r} exceeds its maximum")
        return np.where(np.isfinite(limits), limits, [[-np.inf], [np.inf]])

    def read_offsets(
        self, key: str, segment_count: int | None, total: int, min_length: int
    ) -> np.ndarray:
        """Return the boundaries of consecutive segments that cover `total` entries."""
        length = segment_count and segment_count + 1
        offsets = self.read_array(key, np.int64, length, within=(0, total))
        covers_all = len(offsets) and offsets[0] == 0 and offsets[-1] == total
        self.require(covers_all and (np.diff(offsets) >= min_length).all(), f"{key!r} is malformed")
        return offsets

    def read_child[T](self, key: str, expected: ExpectedType[T], **context: Any) -> T:
        """Return the component `key`. It inherits this one's context, updated with `context`."""
        node = self.read_field(key, dict)
        return self._graph.read_node(node, expected, {**self.context, **context})

    def read_optional_child[T](
        self, key: str, expected: ExpectedType[T], **context: Any
    ) -> T | None:
        """Return `read_child`, or None if `key` is None."""
        return self.read_child(key, expected, **context) if self.has(key) else None

    def read_children[T](
        self, key: str, expected: ExpectedType[T], **context: Any
    ) -> tuple[T, ...]:
        """Return `read_child` for each item of the list `key`."""
        nodes, context = self.read_field(key, list[dict]), {**self.context, **context}
        return tuple(self._graph.read_node(node, expected, context) for node in nodes)


class _GraphWriter:
    def __init__(self) -> None:
        self.arrays: Arrays = {}
        self._group_count = 0
        self._shared_nodes: dict[tuple[type, bytes], Document] = {}

    def write_component(self, component: Any) -> Document:
        if not hasattr(component, "digest"):
            return self.write_node(component.type_name, component.get_state())
        if (key := (type(component), component.digest)) not in self._shared_nodes:
            self._shared_nodes[key] = self.write_node(component.type_name, component.get_state())
        return self._shared_nodes[key]

    def write_node(self, type_name: str, state: State) -> Document:
        if reserved := state.keys() & {"type", "arrays"}:
            raise ValueError(f"The state of {type_name!r} uses the reserved key {min(reserved)!r}.")
        node: Document = {"type": type_name}
        for key, value in state.items():
            if isinstance(value, np.ndarray):
                if "arrays" not in node:
                    self._group_count += 1
                    node["arrays"] = self._group_count
                self.arrays[f"{node['arrays']}/{key}"] = value
            elif _is_component(value):
                node[key] = self.write_component(value)
            elif _is_component_list(value):
                node[key] = list(map(self.write_component, value))
            else:
                node[key] = msgspec.to_builtins(value, enc_hook=convert_to_builtin)
        return node


class _GraphReader:
    def __init__(self, arrays: Arrays) -> None:
        self._shared_components: dict[tuple[Any, ...], Any] = {}
        self._groups: dict[str, Arrays] = defaultdict(dict)
        for name, array in arrays.items():
            group, _, key = name.rpartition("/")
            self._groups[group][key] = array

    def read_node(self, node: Document, expected: Any, context: Mapping[str, Any]) -> Any:
        component_type, group = _resolve_type(node["type"], expected), node.get("arrays")
        sharing_key = component_type, group, context.get("feature_count")
        if sharing_key in self._shared_components:
            return self._shared_components[sharing_key]
        # Each group is consumed, so a small file cannot refer to one large group many times.
        arrays = {} if group is None else self._groups.pop(str(group))
        component = component_type.from_state(StateReader(self, node, arrays, context))
        if is_protocol(expected) and not isinstance(component, expected):
            raise ValueError(f"a {node['type']} component is no {expected.__name__}")
        if arrays and hasattr(component_type, "digest"):
            self._shared_components[sharing_key] = component
        return component


def _resolve_type(type_name: str, expected: Any) -> Any:
    if is_protocol(expected):
        return import_component_type(type_name)
    candidates: Any = [expected] if isinstance(expected, type) else expected
    for candidate in candidates:
        if candidate.type_name == type_name:
            return candidate
    raise ValueError(f"unexpected component type {type_name!r}")


def _is_component(value: Any) -> bool:
    return hasattr(value, "type_name")


def _is_component_list(value: Any) -> bool:
    is_list = isinstance(value, list | tuple) and not _is_component(value)
    return is_list and len(value) > 0 and _is_component(value[0])


def serialize_component(component: Component) -> tuple[Document, Arrays]:
    """Return the JSON document and the arrays of `component` and all its descendants."""
    writer = _GraphWriter()
    return writer.write_component(component), writer.arrays


def deserialize_component[T](
    document: Document, arrays: Arrays, expected: ExpectedType[T], **context: Any
) -> T:
    """Invert `serialize_component`. Raise ValueError if the values are invalid."""
    try:
        return _GraphReader(arrays).read_node(document, expected, context)
    except _MALFORMED_DOCUMENT_ERRORS as error:
        raise ValueError(_describe_error(error)) from error


def restore_component[T: Component](component_type: type[T], state: State, **context: Any) -> T:
    """Build a component from the result of `get_state`, with all the checks of loading a file."""
    writer = _GraphWriter()
    document = writer.write_node(component_type.type_name, state)
    return deserialize_component(document, writer.arrays, component_type, **context)


def count_array_bytes(component: Component) -> int:
    """Return the size of the arrays that `serialize_component` would return."""
    total, pending, digests = 0, list[Any]([component]), set()
    while pending:
        value = pending.pop()
        if isinstance(value, np.ndarray):
            total += value.nbytes
        elif _is_component_list(value):
            pending += value
        elif _is_component(value) and (digest := getattr(value, "digest", object())) not in digests:
            digests.add(digest)
            pending += value.get_state().values()
    return total


def save_component(path: FilePath, component: Component) -> None:
    """Write `component` to one file, atomically."""
    write_model_file(path, *serialize_component(component))


def load_component[T](
    path: FilePath, expected: ExpectedType[T], migrate: Migration, **context: Any
) -> T:
    """Read a file of any format version. Raise ModelFileError if it is invalid."""
    document, arrays, version = read_archive(path)
    try:
        if version < FORMAT_VERSION:
            document, arrays = migrate(document, arrays, version)
        return deserialize_component(document, arrays, expected, **context)
    except (ValueError, *_MALFORMED_DOCUMENT_ERRORS) as error:
        cause = _describe_error(error)
        raise ModelFileError(f"{path} is not a valid cookoff model: {cause}.") from error


def _describe_error(error: Exception) -> str:
    return f"{error} is missing" if isinstance(error, KeyError) else str(error)
