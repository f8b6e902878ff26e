"""Input validation and preparation for the two kernel estimators."""

from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted, validate_data

from cookoff.columns.polars_pool import check_polars_input
from cookoff.columns.rows import check_sample_weight
from cookoff.machine import get_available_memory


def validate_training_data(
    estimator: Any, X: Any, y: Any, sample_weight: Any
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `X`, `y` and the weights as float64 arrays."""
    check_polars_input(X)
    X, y = validate_data(estimator, X, y, dtype=np.float64, y_numeric=True)
    weights = check_sample_weight(1.0 if sample_weight is None else sample_weight, len(X))
    return X, np.asarray(y, dtype=np.float64), np.ascontiguousarray(weights)


def validate_queries(estimator: Any, X: Any) -> np.ndarray:
    """Return `X` as a float64 matrix with the columns of the fitted `estimator`."""
    check_is_fitted(estimator)
    check_polars_input(X)
    return validate_data(estimator, X, dtype=np.float64, reset=False)


def merge_duplicates(
    X: np.ndarray, y: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Merge rows with equal features and target into one row with their total weight.

    Otherwise duplicates would predict each other exactly, and the noise would be estimated as 0.
    """
    rows, inverse = np.unique(np.column_stack([X, y])[weights > 0], axis=0, return_inverse=True)
    return rows[:, :-1], rows[:, -1], np.bincount(inverse.ravel(), weights[weights > 0])


def broadcast_positive(name: str, value: Any, count: int) -> np.ndarray:
    """Return the parameter `name` as `count` positive numbers, given that many or one."""
    expected = "a positive number" + (f", or one for each of the {count} columns" * (count > 1))
    try:
        numbers = np.broadcast_to(np.asarray(value, dtype=np.float64), count)
    except TypeError, ValueError:
        numbers = np.zeros(1)
    if not np.all(np.isfinite(numbers) & (numbers > 0)):
        raise ValueError(f"{name} must be {expected}; got {value!r}.")
    return numbers.copy()


def check_memory(n_bytes: int, request: str, remedy: str) -> None:
    if n_bytes > (available := get_available_memory()):
        raise ValueError(
            f"{request} needs about {n_bytes / 1e9:,.1f} GB of memory, and "
            f"{available / 1e9:,.1f} GB is available. {remedy}"
        )
