"""Held-out rows, and the predictions of an estimator and its baselines for them."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from cookoff.columns.cells import quote_values
from cookoff.columns.rows import find_usable_rows, warn_if_reordered
from cookoff.columns.table import Table, read_floats, read_target, read_vector, read_weights
from cookoff.splits.row_keys import encode_groups

#: The keys of the built-in baselines, and their labels. A user's baseline is labeled by its key.
BASELINE_LABELS = {
    "linear": "linear model",
    "mean": "predicting the mean",
    "quantile": "one quantile for all rows",
    "last value": "the last value",
    "last season": "the last season's value",
}
# A sample of the test rows is a multiple of this size, however slow the model is.
_SAMPLE_STEP = 1000


class Stopwatch:
    #: The only clock that sample sizes depend on, so that tests can replace it.
    clock: Callable[[], float] = time.perf_counter

    def __init__(self) -> None:
        self._started = Stopwatch.clock()

    @property
    def seconds(self) -> float:
        """The elapsed time. It is positive, so it can be a divisor."""
        return max(Stopwatch.clock() - self._started, 1e-6)


class RowLabels(NamedTuple):
    """The labels by which the user finds a row, and their kind, such as "line" or "index"."""

    kind: str
    labels: Sequence[Any] | np.ndarray


@dataclass(frozen=True)
class HeldOutRows:
    """The rows that have a target and a positive weight, in a fixed random order.

    Any leading slice of them is therefore a random sample.
    """

    #: The user's table and its labels, complete and in the original order.
    table: Any
    row_labels: RowLabels
    #: The index of each row in `table`.
    indices: np.ndarray
    encoded: np.ndarray
    actual: np.ndarray
    weights: np.ndarray
    groups: np.ndarray | None
    #: Rows of one cluster are dependent, and count as one observation in significance tests.
    clusters: np.ndarray
    #: The row count before sampling.
    n_usable: int
    n_without_target: int

    @classmethod
    def from_table(
        cls, X: Any, encoded: np.ndarray, y: Any, sample_weight: Any = None, groups: Any = None
    ) -> Self:
        warn_if_reordered(X, y=y, sample_weight=sample_weight)
        n_rows = len(encoded)
        actual, weights = read_target(y, n_rows), read_weights(sample_weight, n_rows)
        weights = np.ones(n_rows) if weights is None else weights / weights.max()
        indices = np.random.default_rng(0).permutation(n_rows)
        indices = indices[find_usable_rows(actual, weights)[indices]]
        if not len(indices):
            raise ValueError("No test row has both a target and a positive weight.")
        if groups is not None:
            groups = encode_groups(read_vector(groups, "groups", n_rows))[indices]
        row_labels = RowLabels("position", range(n_rows))
        if hasattr(X, "iloc") and X.index.is_unique:
            row_labels = RowLabels("index", X.index.to_flat_index())
        return cls(
            table=X,
            row_labels=row_labels,
            indices=indices,
            encoded=encoded[indices],
            actual=actual[indices],
            weights=weights[indices],
            groups=groups,
            clusters=np.arange(len(indices)) if groups is None else groups,
            n_usable=len(indices),
            n_without_target=int(np.isnan(actual).sum()),
        )

    def take_first(self, n_rows: int) -> Self:
        return replace(
            self,
            indices=self.indices[:n_rows],
            encoded=self.encoded[:n_rows],
            actual=self.actual[:n_rows],
            weights=self.weights[:n_rows],
            groups=None if self.groups is None else self.groups[:n_rows],
            clusters=self.clusters[:n_rows],
        )


class Baseline(NamedTuple):
    #: NaN where the baseline has no prediction.
    predicted: np.ndarray
    is_user_defined: bool = False


@dataclass(frozen=True)
class Predictions:
    """An estimator's predictions for `rows`, and the `seconds` that they took."""

    rows: HeldOutRows
    predicted: np.ndarray
    seconds: float
    baselines: dict[str, Baseline] = field(default_factory=dict)
    #: Bounds of shape (n, 2) by coverage. A model validated on few rows lacks high coverages.
    intervals: dict[float, np.ndarray] = field(default_factory=dict)
    #: For a model of dependent rows: whether each row matches one of its training groups.
    is_known_group: np.ndarray | None = None

    def add_baselines(
        self, user_defined: Mapping[str, np.ndarray], built_in: Mapping[str, np.ndarray | float]
    ) -> Self:
        """Return a copy with baselines. `user_defined` covers the table, `built_in` only `rows`."""
        indices = self.rows.indices
        baselines = {name: Baseline(values[indices], True) for name, values in user_defined.items()}
        for name, values in built_in.items():
            baselines[name] = Baseline(np.full(len(indices), values))
        return replace(self, baselines=baselines)


def has_test_rows(X: Any, y: Any, *dependent_arguments: Any) -> bool:
    """Return whether `X` and `y` were passed. Raise if only one was, or only other arguments."""
    missing = [name for name, value in (("X_test", X), ("y_test", y)) if value is None]
    if missing and any(value is not None for value in (X, y, *dependent_arguments)):
        raise ValueError(
            f"Test rows need both X_test and y_test, but {' and '.join(missing)} was not given."
        )
    return not missing


def predict_rows(
    predict: Callable[[np.ndarray], np.ndarray], rows: HeldOutRows, seconds: float | None = None
) -> Predictions:
    """Predict all `rows` or, if that would take over `2 * seconds`, a sample within `seconds`."""
    predict(rows.encoded[:1])  # Loads compiled code, which must not be timed.
    stopwatch, n_rows, predicted = Stopwatch(), len(rows.actual), np.empty(0)
    end = n_rows if seconds is None else min(n_rows, _SAMPLE_STEP)
    while len(predicted) < end:
        predicted = np.concatenate([predicted, predict(rows.encoded[len(predicted) : end])])
        if seconds is not None:
            max_rows = int(end * seconds / stopwatch.seconds)
            end = n_rows if n_rows <= 2 * max_rows else max_rows - max_rows % _SAMPLE_STEP
    return Predictions(rows.take_first(len(predicted)), predicted, stopwatch.seconds)


def read_baselines(baselines: Any, X: Any, n_rows: int) -> dict[str, np.ndarray]:
    """Resolve the `baselines` argument to one prediction or NaN for each row of `X`, by name."""
    predictions: dict[str, np.ndarray] = {}
    for name, baseline in _list_named_baselines(baselines):
        while name in predictions or name in BASELINE_LABELS:
            name += " (yours)"
        argument = f"baselines[{name!r}]"
        if isinstance(baseline, str):
            table = Table.wrap(X)
            if baseline not in table.names:
                raise ValueError(
                    f"baselines names {baseline!r}, which is not a column of X. Give one of "
                    f"{quote_values(table.names)}, one prediction for each row, or a fitted "
                    "estimator."
                )
            baseline = table.get_column(baseline)
        elif hasattr(baseline, "predict"):
            # scikit-learn rejects columns that it was not fitted on, such as another baseline's.
            names = list(getattr(baseline, "feature_names_in_", ()))
            has_names = names and set(names) <= set(getattr(X, "columns", ()))
            baseline = baseline.predict(X[names] if has_names else X)
        warn_if_reordered(X, **{argument: baseline})
        predictions[name] = read_floats(baseline, n_rows, name=argument)
    return predictions


def get_vector_name(vector: Any) -> str | None:
    """Return the name of a pandas or Polars series, if it is a non-empty string."""
    name = getattr(vector, "name", None)
    return name if isinstance(name, str) and name else None


def _list_named_baselines(baselines: Any) -> list[tuple[str, Any]]:
    if baselines is None:
        return []
    if isinstance(baselines, Mapping):
        return [(str(name), baseline) for name, baseline in baselines.items()]
    if hasattr(type(baselines), "columns"):
        return [(str(name), baselines[name]) for name in baselines.columns]
    # A list of scalars is one baseline's predictions.
    is_list = isinstance(baselines, list | tuple) and all(
        hasattr(item, "predict") or hasattr(item, "__len__") for item in baselines
    )
    pairs = []
    for number, baseline in enumerate(baselines if is_list else [baselines], start=1):
        name = baseline if isinstance(baseline, str) else get_vector_name(baseline)
        default = type(baseline).__name__ if hasattr(baseline, "predict") else f"baseline {number}"
        pairs.append((name or default, baseline))
    return pairs
