"""Monotonic constraints: from the user's columns, to features, to the columns of a matrix."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Self

import numpy as np

from cookoff.columns.schema import Schema
from cookoff.columns.table import resolve_column_keys
from cookoff.features.preprocessor import COPY, IS_CATEGORY, ColumnSpec, Preprocessor


def resolve_directions(argument: str, value: Any, names: Sequence[str]) -> dict[str, int]:
    """Validate the user's mapping `value`, and return its nonzero directions by column name."""
    if not isinstance(value, Mapping | None):
        raise TypeError(f"{argument} must be a dict such as {{'age': 1}}, got {value!r}.")
    directions: dict[str, int] = {}
    for name, direction in resolve_column_keys(argument, value or {}, names):
        is_number = isinstance(direction, Real) and not isinstance(direction, bool)
        if not is_number or direction not in (-1, 0, 1):
            raise ValueError(
                f"{argument} gives {name!r} the direction {direction!r}. Use 1 for an increasing "
                "prediction, -1 for a decreasing one, or 0 for no constraint."
            )
        if directions.setdefault(name, int(direction)) != direction:
            raise ValueError(f"{argument} gives {name!r} two directions.")
    return {name: direction for name, direction in directions.items() if direction}


@dataclass(frozen=True)
class MonotoneConstraints:
    """The constrained features of a schema. A matrix may copy them, but derive nothing else."""

    #: 1 or -1, by feature index.
    directions: dict[int, int] = field(default_factory=dict)
    #: A missing category has the highest code. Its indicator exempts it from the constraint.
    missing_indicators: tuple[ColumnSpec, ...] = ()

    @classmethod
    def from_schema(cls, schema: Schema, directions: Mapping[str, int]) -> Self:
        """`schema` is the result of `Schema.make_ordinal`, and `directions` is by column."""
        features = {j: f for j, f in enumerate(schema.features) if f.column in directions}
        indicators = tuple(
            (IS_CATEGORY, j, int(feature.missing_code))
            for j, feature in features.items()
            if not math.isnan(feature.missing_code)
        )
        return cls({j: directions[f.column] for j, f in features.items()}, indicators)

    def mask_categories(self, n_categories: np.ndarray) -> np.ndarray:
        """Return a copy with 0 for constrained features, whose order target encoding would lose."""
        n_categories = n_categories.copy()
        n_categories[list(self.directions)] = 0
        return n_categories

    def select_unconstrained(self, features: np.ndarray) -> np.ndarray:
        return features[~np.isin(features, list(self.directions))]

    def get_directions(self, preprocessor: Preprocessor) -> tuple[int, ...]:
        """Return the direction of each output column, or () if there is no constraint."""
        if not self.directions:
            return ()
        return tuple(
            self.directions.get(source, 0) if operation == COPY else 0
            for operation, source, _ in preprocessor.columns.tolist()
        )
