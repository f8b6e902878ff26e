"""Validation of scalar arguments. Each error names the argument, its value and what is allowed."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

lazy import numpy as np


def check_count(name: str, value: Any, minimum: int = 1) -> None:
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    _check(is_integer and value >= minimum, name, value, f"an integer of at least {minimum}")


def check_fraction(name: str, value: Any) -> None:
    _check(_is_finite(value) and 0 < value <= 1, name, value, "a number above 0 and at most 1")


def check_quantile_level(name: str, value: Any) -> None:
    _check(_is_finite(value) and 0 < value < 1, name, value, "a number between 0 and 1")


def check_between(name: str, value: Any, low: float, high: float) -> None:
    is_between = _is_finite(value) and low <= value <= high
    _check(is_between, name, value, f"a number from {low} to {high}")


def check_probability(name: str, value: Any) -> None:
    check_between(name, value, 0, 1)


def check_nonnegative(name: str, value: Any) -> None:
    _check(_is_finite(value) and value >= 0, name, value, "a finite number of at least 0")


def check_positive(name: str, value: Any) -> None:
    _check(_is_finite(value) and value > 0, name, value, "a finite number above 0")


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    _check(value in list(choices), name, value, "one of " + ", ".join(map(repr, choices)))


def resolve_seed(random_state: Any, *, n_bits: int = 31) -> int:
    """Return the integer seed for `random_state`, without using NumPy's global generator.

    An integer is its own seed. A `Generator`, or fresh entropy for None, gives `n_bits` bits; the
    default suits libraries that take a signed 32-bit seed. A `RandomState` gives 31.
    """
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31 - 1))
    if random_state is None or isinstance(random_state, np.random.Generator):
        return int(np.random.default_rng(random_state).integers(2**n_bits))
    is_valid = isinstance(random_state, Integral) and int(random_state) >= 0
    allowed = "None, an integer of at least 0, a RandomState or a Generator"
    _check(is_valid, "random_state", random_state, allowed)
    return int(random_state)


def _is_finite(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _check(is_valid: bool, name: str, value: Any, allowed: str) -> None:
    if not is_valid:
        raise ValueError(f"{name} must be {allowed}, got {value!r}.")
