"""Select rows, and validate per-row arguments, without converting the user's containers."""

from typing import Any

import numpy as np
lazy import narwhals as nw
lazy from sklearn.utils import check_array

from cookoff.data_warning import warn_about_data


def take_rows(values: Any, indices: np.ndarray) -> Any:
    """Return the rows of an array, sparse matrix, data frame, series or list at `indices`."""
    if isinstance(values, np.ndarray):
        return values[indices]
    if hasattr(values, "iloc"):  # Narwhals rejects duplicate column names.
        return values.take(indices)
    if hasattr(values, "tocsr"):
        return values.tocsr()[indices]
    wrapped = nw.from_native(values, allow_series=True, pass_through=True)
    if wrapped is not values:
        return wrapped[indices].to_native()
    return values[indices] if hasattr(values, "shape") else [values[index] for index in indices]


def sample_rows(n_rows: int, max_count: int) -> np.ndarray:
    """Return up to `max_count` sorted row indices, drawn uniformly with a fixed seed."""
    if n_rows <= max_count:
        return np.arange(n_rows)
    return np.sort(np.random.default_rng(0).choice(n_rows, max_count, replace=False))


def find_usable_rows(y: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Return a mask of the rows that have a finite target and a positive weight."""
    has_target = np.isfinite(y)
    return has_target if weights is None else has_target & np.isfinite(weights) & (weights > 0)


def check_length(name: str, length: int, n_rows: int) -> None:
    if length != n_rows:
        raise ValueError(
            f"Found inconsistent numbers of samples: {name} has {length:,} values, "
            f"but X has {n_rows:,} rows."
        )


def check_sample_weight(sample_weight: Any, row_count: int) -> np.ndarray:
    """Return one float64 weight per row, validated by scikit-learn. A scalar is broadcast."""
    if np.isscalar(sample_weight):
        sample_weight = np.full(row_count, sample_weight)
    weights = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weights.shape != (row_count,):
        raise ValueError(f"sample_weight must have shape ({row_count},), got {weights.shape}.")
    if weights.min() < 0 or not weights.any():
        raise ValueError("sample_weight must hold no negative weight, and not be all zero.")
    return weights


def warn_if_reordered(X: Any, **vectors: Any) -> None:
    """Warn if the pandas index of a vector is a permutation of that of `X`."""
    for name, vector in vectors.items():
        if not (hasattr(X, "iloc") and hasattr(vector, "iloc")):
            continue
        index, other = X.index, vector.index
        if (len(index), index.nlevels) != (len(other), other.nlevels) or index.equals(other):
            continue
        if index.isin(other).all() and other.isin(index).all():
            warn_about_data(
                f"X and {name} hold the same index in different orders, and their rows are paired "
                f"by position. To pair them by index, pass {name}.loc[X.index]; if the positions "
                f"are right, pass {name}.to_numpy()."
            )
