"""Search spaces in the notations of other libraries, and the samplers that draw from them.

Every dimension maps a quantile in [0, 1] to a value, so a sampler only generates points of the
unit cube. The class and field names of `Space` and of the dimensions are part of the fingerprints
in stored journals.
"""

import inspect
import math
import random
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
lazy from scipy.stats.qmc import Sobol

from cookoff.argument_checks import check_choice

#: By name: whether the range is on a log scale, and whether it is of integers.
_RANGE_KINDS = {
    "uniform": (False, False),
    "loguniform": (True, False),
    "int": (False, True),
    "logint": (True, True),
}
_RANGE_ALIASES = {"intuniform": "int", "uniformint": "int", "intloguniform": "logint"}
_REMEDY = (
    "Use a list of values, a range such as ('uniform', low, high) (or 'loguniform', 'int', "
    "'logint'), a SciPy, Optuna or hyperopt distribution, or an object with a sample() method."
)
_GLOBAL_SEED_LOCK = threading.Lock()
# In a larger grid, duplicates are too rare to justify a shuffled list of its points.
_MAX_SHUFFLED_GRID_SIZE = 1_000_000
# A call to a SciPy distribution costs the same for one value as for this many.
_BATCH_SIZE = 16


@dataclass(frozen=True)
class Choice:
    """A finite set of equally likely values."""

    values: tuple[Any, ...]

    def get_value(self, quantile: float) -> Any:
        return self.values[min(int(quantile * len(self.values)), len(self.values) - 1)]


@dataclass(frozen=True)
class Range:
    """A closed interval."""

    low: float
    high: float
    log: bool = False
    integer: bool = False
    step: float | None = None

    def get_value(self, quantile: float) -> float:
        step = self.step or (1 if self.integer else 0)
        # Half a step beyond each end makes the ends as likely as the values between them.
        low, high = self.low - step / 2, self.high + step / 2
        value = low * (high / low) ** quantile if self.log else low + (high - low) * quantile
        if step:
            value = self.low + round((value - self.low) / step) * step
        value = min(max(value, self.low), self.high)
        return round(value) if self.integer else float(value)


@dataclass(frozen=True)
class Distribution:
    """A SciPy distribution."""

    inverse_cdf: Callable[[float], Any]
    integer: bool

    def get_value(self, quantile: Any) -> Any:
        """Return a value, or a list of values for an array of quantiles."""
        # The ends of an unbounded distribution are infinite.
        values = self.inverse_cdf(np.clip(quantile, 1e-12, 1 - 1e-12))
        return np.asarray(values, dtype=np.int64 if self.integer else float).tolist()


@dataclass(frozen=True)
class Drawn:
    """A distribution that has only a sampling function. The quantile serves as its seed."""

    draw: Callable[[int], Any]

    def get_value(self, quantile: float) -> Any:
        return _to_builtin(self.draw(int(quantile * (2**32 - 1))))


Dimension = Choice | Range | Distribution | Drawn


@dataclass(frozen=True)
class Space:
    """A parsed search space.

    Attributes
    ----------
    branches : tuple of dict
        One or more alternatives, each from parameter names to their dimensions.
    """

    branches: tuple[dict[str, Dimension], ...]

    @property
    def names(self) -> list[str]:
        """The sorted parameter names of all branches."""
        return sorted({name for branch in self.branches for name in branch})

    @property
    def size(self) -> int | None:
        """The number of parameter combinations, or None unless every dimension is a list."""
        sizes = [_count_grid_points(branch) for branch in self.branches]
        return sum(sizes) if all(sizes) else None

    @property
    def n_quantiles(self) -> int:
        """The number of coordinates of a point: one per dimension, and one for the branch."""
        return max(map(len, self.branches)) + 1

    def decode_points(self, points: np.ndarray) -> list[dict[str, Any]]:
        """Convert points of the unit cube to hyperparameters.

        Parameters
        ----------
        points : ndarray of shape (n_points, n_quantiles)
            Coordinates in [0, 1). The last one selects the branch.

        Returns
        -------
        params : list of dict
            The hyperparameters at each point.
        """
        params: list[dict[str, Any]] = [{} for _ in points]
        branch_indices = (points[:, -1] * len(self.branches)).astype(int)
        for branch_index in np.unique(branch_indices):
            rows = np.flatnonzero(branch_indices == branch_index)
            for column, (name, dimension) in enumerate(self.branches[branch_index].items()):
                quantiles = points[rows, column]
                if isinstance(dimension, Distribution):
                    values = dimension.get_value(quantiles)
                else:
                    values = map(dimension.get_value, quantiles.tolist())
                for row, value in zip(rows, values, strict=True):
                    params[row][name] = value
        return params

    def get_grid_point(self, index: int) -> dict[str, Any]:
        """Return one parameter combination of a space that consists of lists.

        Parameters
        ----------
        index : int
            From 0 to `size - 1`.

        Returns
        -------
        params : dict
            The hyperparameters.
        """
        for branch in self.branches:
            if index < _count_grid_points(branch):
                break
            index -= _count_grid_points(branch)
        params = {}
        for name, dimension in branch.items():
            if isinstance(dimension, Choice):
                index, value_index = divmod(index, len(dimension.values))
                params[name] = dimension.values[value_index]
        return params


class Sampler:
    """Samples the hyperparameters of numbered trials. Create one with `make_sampler`.

    This base class draws independently, so a trial's hyperparameters depend only on the seed and
    the trial number. A space that consists of lists is sampled without replacement until it is
    exhausted.

    Parameters
    ----------
    space : Space
        The parsed search space.
    seed : int
        The non-negative random seed.
    """

    def __init__(self, space: Space, seed: int) -> None:
        self.space = space
        self.seed = seed
        self._batch: dict[int, dict[str, Any]] = {}
        self._grid_order = None
        if space.size is not None and space.size <= _MAX_SHUFFLED_GRID_SIZE:
            self._grid_order = np.random.default_rng(seed).permutation(space.size)

    def settings(self, trial: int) -> dict[str, Any]:
        """Return the hyperparameters of a trial. Repeated calls return equal values.

        Parameters
        ----------
        trial : int
            The trial number, counted from 0.

        Returns
        -------
        params : dict
            A value for each parameter name.
        """
        if self._grid_order is not None:
            return self.space.get_grid_point(int(self._grid_order[trial % len(self._grid_order)]))
        return dict(self._sample_params(trial))

    def observe(self, trial: int, loss: float) -> None:
        """Report a trial's loss on the first rung. Only the "tpe" sampler uses it.

        Parameters
        ----------
        trial : int
            The trial number.
        loss : float
            The validation loss. Lower is better.
        """

    def get_state(self, trial: int) -> dict[str, Any]:
        """Return what a later run needs, beyond the seed, to reproduce a trial's hyperparameters.

        Parameters
        ----------
        trial : int
            The trial number.

        Returns
        -------
        state : dict
            JSON values for `restore`. Empty unless the sampler is "tpe".
        """
        return {}

    def restore(self, trial: int, state: dict[str, Any]) -> dict[str, Any]:
        """Reproduce the hyperparameters of a trial of an earlier run with the same seed.

        Parameters
        ----------
        trial : int
            The trial number.
        state : dict
            The result of `get_state` in the earlier run.

        Returns
        -------
        params : dict
            A value for each parameter name.
        """
        return self.settings(trial)

    def _sample_params(self, trial: int) -> dict[str, Any]:
        if trial not in self._batch:
            trials = range(trial, trial + _BATCH_SIZE)
            points = np.array([self._sample_point(number) for number in trials])
            self._batch = dict(zip(trials, self.space.decode_points(points), strict=True))
        return self._batch[trial]

    def _sample_point(self, trial: int) -> np.ndarray:
        return np.random.default_rng([self.seed, trial]).random(self.space.n_quantiles)


class SobolSampler(Sampler):
    """A scrambled Sobol sequence, which covers the space more evenly than independent draws."""

    def __init__(self, space: Space, seed: int) -> None:
        super().__init__(space, seed)
        self._points = np.empty((0, space.n_quantiles))

    def _sample_point(self, trial: int) -> np.ndarray:
        if trial >= len(self._points):
            sequence = Sobol(self.space.n_quantiles, rng=self.seed)
            self._points = sequence.random_base2(max(7, int(trial).bit_length()))
        return self._points[trial]


class TPESampler(Sampler):
    """Optuna's tree-structured Parzen estimator, which also depends on the observed losses."""

    def __init__(self, space: Space, seed: int) -> None:
        super().__init__(space, seed)
        try:
            import optuna
        except ImportError as error:
            raise ImportError("sampler='tpe' needs Optuna: pip install optuna") from error
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        try:
            self._study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed % 2**32))
        finally:
            optuna.logging.set_verbosity(verbosity)
        self._optuna_trials: dict[int, Any] = {}
        self._params: dict[int, dict[str, Any]] = {}

    def observe(self, trial: int, loss: float) -> None:
        if trial in self._optuna_trials:
            self._study.tell(self._optuna_trials[trial], loss if math.isfinite(loss) else math.inf)

    def get_state(self, trial: int) -> dict[str, Any]:
        return self._optuna_trials[trial].params if trial in self._optuna_trials else {}

    def restore(self, trial: int, state: dict[str, Any]) -> dict[str, Any]:
        if state and trial not in self._params:
            self._study.enqueue_trial(state)
            # The original seed would repeat the earlier run's first draws as new trials.
            self._study.sampler = type(self._study.sampler)(seed=(self.seed + trial + 1) % 2**32)
        return self.settings(trial)

    def _sample_params(self, trial: int) -> dict[str, Any]:
        if trial not in self._params:
            self._optuna_trials[trial] = self._study.ask()
            self._params[trial] = self._suggest_params(self._optuna_trials[trial])
        return self._params[trial]

    def _suggest_params(self, optuna_trial: Any) -> dict[str, Any]:
        branch = optuna_trial.suggest_categorical("branch", range(len(self.space.branches)))
        params = {}
        for name, dimension in self.space.branches[branch].items():
            key = f"{branch} {name}"
            if isinstance(dimension, Choice):
                index = optuna_trial.suggest_categorical(key, range(len(dimension.values)))
                params[name] = dimension.values[index]
            else:
                params[name] = dimension.get_value(optuna_trial.suggest_float(key, 0, 1))
        return params


_SAMPLERS = {"random": Sampler, "sobol": SobolSampler, "tpe": TPESampler}


def make_sampler(space: Any, seed: int, kind: str = "random") -> Sampler:
    """Create a sampler of hyperparameters, for your own training loop.

    Parameters
    ----------
    space : dict or list of dict
        The search space, in any notation of `ASHASearchCV`'s `param_distributions`.
    seed : int
        The non-negative random seed.
    kind : {"random", "sobol", "tpe"}, default="random"
        "random" draws independently. "sobol" uses a scrambled Sobol sequence, which covers the
        space more evenly. "tpe" learns from the losses passed to `Sampler.observe`, and requires
        Optuna.

    Returns
    -------
    sampler : Sampler
        `sampler.settings(trial)` returns the hyperparameters of a trial.

    Examples
    --------
    >>> from cookoff import make_sampler
    >>> sampler = make_sampler({"max_depth": [3, 5, 7]}, seed=0)
    >>> sorted(sampler.settings(trial)["max_depth"] for trial in range(3))
    [3, 5, 7]
    """
    check_choice("sampler", kind, _SAMPLERS)
    return _SAMPLERS[kind](parse_space(space), seed)


def parse_space(description: Any) -> Space:
    """Parse a dict from parameter names to dimensions, or a list of such dicts."""
    if isinstance(description, Space):
        return description
    branches = description if isinstance(description, list | tuple) else [description]
    if not branches or not all(isinstance(branch, Mapping) for branch in branches):
        raise TypeError(
            "The search space must be a dict from parameter names to values, or a list of such "
            f"dicts, got {description!r}."
        )
    for name in (name for branch in branches for name in branch):
        if not isinstance(name, str):
            raise TypeError(f"Parameter names must be strings, got {name!r}.")
    return Space(
        tuple({name: _parse_dimension(name, b[name]) for name in sorted(b)} for b in branches)
    )


def is_from_library(library: str, value: Any) -> bool:
    """Return whether the class of `value`, or a base, is from `library`, without importing that."""
    return any(cls.__module__.partition(".")[0] == library for cls in type(value).__mro__)


def _count_grid_points(branch: dict[str, Dimension]) -> int:
    return math.prod(len(d.values) if isinstance(d, Choice) else 0 for d in branch.values())


def _to_builtin(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _parse_dimension(name: str, values: Any) -> Dimension:
    if isinstance(values, Dimension):
        return values
    if isinstance(values, list | tuple | range) or (isinstance(values, np.ndarray) and values.ndim):
        return _parse_sequence(name, values)
    if is_from_library("optuna", values) and hasattr(values, "choices"):
        return Choice(tuple(values.choices))
    if is_from_library("optuna", values) and hasattr(values, "low"):
        is_integer = isinstance(values.low, Integral)
        return Range(values.low, values.high, values.log, is_integer, values.step)
    if is_from_library("hyperopt", values) and hasattr(values, "pos_args"):
        from hyperopt.pyll.stochastic import sample

        return Drawn(lambda seed: sample(values, rng=np.random.default_rng(seed)))
    if is_from_library("scipy", values) and hasattr(values, "ppf"):
        return _parse_scipy_distribution(name, values)
    if is_from_library("scipy", values) and hasattr(values, "icdf"):
        is_integer = any(cls.__name__ == "DiscreteDistribution" for cls in type(values).__mro__)
        return Distribution(values.icdf, is_integer)
    if hasattr(values, "to_list"):
        # A pandas or Polars Series, whose sample() returns another Series.
        return _parse_sequence(name, values.to_list())
    for method in ("rvs", "sample"):
        if callable(getattr(values, method, None)) and not isinstance(values, type):
            return Drawn(_make_seeded_function(getattr(values, method)))
    raise TypeError(f"The search space of {name!r} is not understood: {values!r}. {_REMEDY}")


def _parse_scipy_distribution(name: str, distribution: Any) -> Distribution:
    try:
        is_valid = math.isfinite(distribution.ppf(0.5))
    except TypeError:
        is_valid = False
    if not is_valid:
        raise ValueError(
            f"The SciPy distribution of {name!r} has missing or invalid arguments. "
            "Pass them as in loguniform(0.01, 1)."
        )
    return Distribution(distribution.ppf, integer=_has_integer_support(distribution))


def _has_integer_support(distribution: Any) -> bool:
    """A discrete distribution can have fractional values, through `values=` or `loc=`."""
    if not hasattr(distribution, "pmf"):
        return False
    steps = np.diff(getattr(getattr(distribution, "dist", distribution), "xk", []))
    return bool(distribution.ppf(0.5) % 1 == 0 and np.all(steps % 1 == 0))


def _parse_sequence(name: str, values: Any) -> Dimension:
    if len(values) == 0:
        raise ValueError(f"The search space of {name!r} is empty. Pass at least one value.")
    if isinstance(values, tuple) and len(values) == 2 and all(map(_is_number, values)):
        raise ValueError(
            f"The search space of {name!r}, {values!r}, could be a range or two values. "
            f"Write {('uniform', *values)!r} or {list(values)!r}."
        )
    if len(values) == 3 and isinstance(values[0], str):
        kind = values[0].lower().replace("_", "").replace("-", "")
        kind, bounds = _RANGE_ALIASES.get(kind, kind), values[1:]
        if kind in _RANGE_KINDS and not any(isinstance(bound, str) for bound in bounds):
            return _parse_range(name, kind, *bounds)
        if isinstance(values, tuple) and all(map(_is_number, bounds)):
            raise ValueError(f"The range of {name!r} has the unknown kind {values[0]!r}. {_REMEDY}")
    return Choice(tuple(map(_to_builtin, values)))


def _parse_range(name: str, kind: str, low: Any, high: Any) -> Range:
    is_log, is_integer = _RANGE_KINDS[kind]
    if not all(_is_number(bound) and math.isfinite(bound) for bound in (low, high)) or low > high:
        expected = "finite numbers with low <= high"
    elif is_log and low <= 0:
        expected = "positive bounds"
    elif is_integer and (low != int(low) or high != int(high)):
        expected = "integer bounds"
    else:
        return Range(low, high, is_log, is_integer)
    raise ValueError(f"The {kind!r} range of {name!r} needs {expected}, got {low!r} and {high!r}.")


def _make_seeded_function(sample: Callable[..., Any]) -> Callable[[int], Any]:
    """Wrap a user's `sample` as a function of a seed, through whichever parameter accepts one."""
    parameters = inspect.signature(sample).parameters
    if "random_state" in parameters:
        return lambda seed: sample(random_state=np.random.RandomState(seed))
    if "rng" in parameters:
        return lambda seed: sample(rng=np.random.default_rng(seed))
    if "seed" in parameters:
        return lambda seed: sample(seed=seed)

    def sample_with_global_seeds(seed: int) -> Any:
        with _GLOBAL_SEED_LOCK:
            python_state, numpy_state = random.getstate(), np.random.get_state()
            random.seed(seed)
            np.random.seed(seed)
            try:
                return sample()
            finally:
                random.setstate(python_state)
                np.random.set_state(numpy_state)

    return sample_with_global_seeds
