"""The minimum and the maximum that a model may predict."""

import math
from numbers import Real
from typing import Any

import numpy as np

#: On the original scale of the target. None leaves that end open.
type Bounds = tuple[float | None, float | None]
UNBOUNDED: Bounds = (None, None)


def resolve_bounds(bounds: Any, y: np.ndarray) -> Bounds:
    """Return the user's `bounds`, checked against `y`, in which NaN is a missing target.

    For None, return (0, 1) if `y` is binary, and otherwise (0, None) if `y` is never negative.
    """
    if bounds is None:
        is_binary = np.nanmax(y) == 1 and np.isin(y[~np.isnan(y)], (0, 1)).all()
        return UNBOUNDED if (y < 0).any() else (0.0, 1.0 if is_binary else None)
    checked = check_bounds(bounds)
    low, high = to_float_bounds(checked)
    if (is_outside := (y < low) | (y > high)).any():
        first = int(is_outside.argmax())
        raise ValueError(
            f"The target lies outside bounds={checked} in {is_outside.sum():,} of {len(y):,} rows "
            f"(the first is {float(y[first])!r}, at position {first}). Correct or remove such "
            "rows, or widen the bounds."
        )
    return checked


def check_bounds(bounds: Any) -> Bounds:
    """Return `bounds` as a pair of floats, with None for an infinite end."""
    ends = list(bounds) if isinstance(bounds, tuple | list) or np.ndim(bounds) == 1 else []
    if len(ends) != 2 or not all(
        end is None or (isinstance(end, Real) and not isinstance(end, bool)) for end in ends
    ):
        raise ValueError(
            f"bounds must be a pair of numbers or None, such as (0, 100) or (0, None), "
            f"got {bounds!r}."
        )
    low, high = to_float_bounds((ends[0], ends[1]))
    if not low < high:
        raise ValueError(f"bounds must be (low, high) with low below high, got {bounds!r}.")
    return (None if math.isinf(low) else low, None if math.isinf(high) else high)


def to_float_bounds(bounds: Bounds) -> tuple[float, float]:
    """Return `bounds` with an infinity for each open end."""
    low, high = bounds
    return -math.inf if low is None else float(low), math.inf if high is None else float(high)
