"""Every measure of error, defined once for the search, the report and the command line."""

from abc import ABC, abstractmethod
from enum import Enum, auto
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from cookoff.argument_checks import check_between, check_quantile_level
from cookoff.objectives.transformers import IDENTITY_LINK, LOG1P_LINK, Link

#: The absolute loss is the quantile loss at 0.5. With "tweedie", a model predicts a log mean.
type TrainingLoss = Literal["squared", "quantile", "tweedie"]

_DEFAULT_TWEEDIE_POWER = 1.5
# A deviance replaces a prediction of 0 or less with this fraction of the largest target.
_MIN_PREDICTION_FRACTION = 1e-12


class MetricKind(Enum):
    """How a report summarizes a model that was fitted with a metric."""

    ABSOLUTE = auto()
    RELATIVE = auto()
    QUANTILE = auto()
    DEVIANCE = auto()


class Domain(NamedTuple):
    """The targets for which a metric is defined."""

    description: str
    #: `is_invalid(y, 0)` marks the other targets.
    is_invalid: np.ufunc


NON_NEGATIVE = Domain("of 0 or more", np.less)
POSITIVE = Domain("above 0", np.less_equal)
NON_ZERO = Domain("other than 0", np.equal)


class Metric(ABC):
    """A measure of error, and what a fit needs to know to minimize it. Lower is better.

    Its value is `mean(compute_errors(y_true, y_pred) ** power) ** (1 / power)`. A subclass sets
    `name`, implements `compute_errors`, and overrides the attributes that differ. One line in
    `cookoff.objectives.registry.METRIC_TYPES` then makes it available everywhere.

    Attributes
    ----------
    name : str
        The key in the registry, in a model's history and in reports.
    unit_phrase : str
        The words that a report puts before the target's name to state the metric's unit.
    kind : MetricKind, default=MetricKind.ABSOLUTE
        How a report summarizes the model.
    power : int, default=1
        The exponent of the generalized mean of the errors.
    training_loss : {"squared", "quantile", "tweedie"}, optional
        The loss of the families that has the same minimum as the metric. By default there is none:
        the search then tries the squared and a quantile loss, and shifts each trial's predictions
        to minimize the metric. `link` and the next two attributes apply only with a training loss.
    quantile_level : float, default=0.5
        The level of the "quantile" training loss.
    tweedie_power : float, default=1.5
        The power of the "tweedie" training loss.
    link : Link, default=IDENTITY_LINK
        The transformation of the target on which the families train.
    is_squared_error : bool, default=False
        The metric is the root mean squared error after `link`, so least squares minimizes it.
    domain : Domain, optional
        The targets for which the metric is defined. By default all.
    clips_targets : bool, default=False
        `compute_errors` accepts test targets outside `domain`.
    tolerates_outliers : bool, default=False
        An extreme target does not spoil the fit, so it is not an error.
    prefers_log_target : bool, default=False
        Errors count relative to the target, so a skewed target's logarithm is tried first.
    has_variants : bool, default=True
        The name has several common definitions, so a user's function with the same name is
        reported as "custom NAME".

    Examples
    --------
    >>> import numpy as np
    >>> from cookoff.objectives.metrics import Metric
    >>> class HuberLoss(Metric):
    ...     name = "huber"
    ...     def compute_errors(self, y_true, y_pred):
    ...         errors = np.abs(y_pred - y_true)
    ...         return np.where(errors < 1, errors**2 / 2, errors - 0.5)
    >>> HuberLoss()(np.array([0.0, 0.0]), np.array([1.0, 3.0]))
    1.5
    """

    name: str
    unit_phrase = "In the unit of"
    kind = MetricKind.ABSOLUTE
    power = 1
    training_loss: TrainingLoss | None = None
    quantile_level = 0.5
    tweedie_power = _DEFAULT_TWEEDIE_POWER
    link: Link = IDENTITY_LINK
    is_squared_error = False
    domain: Domain | None = None
    clips_targets = False
    tolerates_outliers = False
    prefers_log_target = False
    has_variants = True

    @cached_property
    def label(self) -> str:
        """The name for display. By default `name` in capitals."""
        return self.name.upper()

    @abstractmethod
    def compute_errors(self, y_true: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
        """Compute the error of each row.

        Parameters
        ----------
        y_true : ndarray of shape (n_samples,)
            Targets on the original scale.
        y_pred : ndarray of shape (..., n_samples)
            Predictions on the original scale.

        Returns
        -------
        errors : ndarray of the shape of `y_pred`
            Never negative.
        """

    def __call__(
        self, y_true: np.ndarray, y_pred: np.ndarray, sample_weight: np.ndarray | None = None
    ) -> float:
        """Return the metric's value."""
        return self.aggregate_errors(self.compute_errors(y_true, y_pred), sample_weight)

    def aggregate_errors(self, errors: np.ndarray, weights: np.ndarray | None = None) -> float:
        """Reduce errors to the metric's value.

        Parameters
        ----------
        errors : ndarray of shape (n_samples,)
            The result of `compute_errors`, or the metric's value on each of several batches.
        weights : ndarray of shape (n_samples,), optional
            The weight of each row, or the total weight of each batch.

        Returns
        -------
        value : float
        """
        losses, scale = self._scale_errors(errors)
        return scale * float(np.average(losses, weights=weights)) ** (1 / self.power)

    def compute_scaled_losses(
        self, y_true: np.ndarray, y_pred: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """Compute each row's loss, on a scale on which it cannot overflow.

        Parameters
        ----------
        y_true : ndarray of shape (n_samples,)
        y_pred : ndarray of shape (..., n_samples)

        Returns
        -------
        losses : ndarray of the shape of `y_pred`
            `(errors / scale) ** power`.
        scale : float
        """
        return self._scale_errors(self.compute_errors(y_true, y_pred))

    def _scale_errors(self, errors: np.ndarray) -> tuple[np.ndarray, float]:
        scale = float(errors.max()) or 1.0
        return (errors / scale) ** self.power, scale

    @property
    def has_log_link(self) -> bool:
        """Whether the families predict a log mean, so that predictions are positive."""
        return self.training_loss == "tweedie"

    @property
    def scale_exponent(self) -> float:
        """The power of a row's scale by which it is weighted, if each row has a scale.

        It is half of the metric's, or a few large series would be all that the families learn.
        """
        return self.power / 2

    def get_loss_weights(
        self, y: np.ndarray, sample_weight: np.ndarray, target_std: float
    ) -> np.ndarray:
        """Return the weights with which the training loss equals the metric.

        Parameters
        ----------
        y : ndarray of shape (n_samples,)
        sample_weight : ndarray of shape (n_samples,)
        target_std : float
            The standard deviation of the training targets.

        Returns
        -------
        weights : ndarray of shape (n_samples,)
            By default `sample_weight`.
        """
        return sample_weight

    def estimate_rarity(self, y: np.ndarray, sample_weight: np.ndarray) -> float:
        """Estimate how many rows are as informative as one row of an ordinary target.

        Parameters
        ----------
        y : ndarray of shape (n_samples,)
        sample_weight : ndarray of shape (n_samples,)

        Returns
        -------
        rarity : float
            At least 1, which is the default. The search validates on that many times more rows.
        """
        return 1.0

    def find_invalid_targets(self, y: np.ndarray) -> np.ndarray:
        """Find the targets outside `domain`. A missing target is not one of them.

        Parameters
        ----------
        y : ndarray of shape (n_samples,)

        Returns
        -------
        is_invalid : ndarray of bool of shape (n_samples,)
        """
        return np.zeros(len(y), bool) if self.domain is None else self.domain.is_invalid(y, 0)

    def check_targets(
        self, y: np.ndarray, row_word: str = "row", row_numbers: np.ndarray | None = None
    ) -> None:
        """Check that the targets lie in `domain`.

        Parameters
        ----------
        y : ndarray of shape (n_samples,)
        row_word : str, default="row"
            What the message calls a row, such as "line".
        row_numbers : ndarray of shape (n_samples,), optional
            The number that the message gives each row. By default its index.

        Raises
        ------
        ValueError
            If one does not. The message names the first such row.
        """
        if self.domain is None or not (is_invalid := self.find_invalid_targets(y)).any():
            return
        first, other_count = int(is_invalid.argmax()), int(is_invalid.sum()) - 1
        row_number = first if row_numbers is None else row_numbers[first]
        others = f", and outside that range in {other_count:,} more" if other_count else ""
        raise ValueError(
            f"The metric {self.name} needs targets {self.domain.description}, but the target is "
            f"{y[first]:g} in {row_word} {row_number}{others}. Correct or remove such rows, or "
            "choose another metric."
        )


class MeanAbsoluteError(Metric):
    name = "mae"
    training_loss = "quantile"
    has_variants = False

    def compute_errors(self, y_true: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
        return np.abs(y_pred - y_true)


class RootMeanSquaredError(Metric):
    name = "rmse"
    training_loss = "squared"
    power = 2
    is_squared_error = True
    has_variants = False

    def compute_errors(self, y_true: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
        return np.abs(y_pred - y_true)


class RootMeanSquaredLogError(RootMeanSquaredError):
    name = "rmsle"
    unit_phrase = "On the log scale of"
    link = LOG1P_LINK
    domain = NON_NEGATIVE
    clips_targets = True
    tolerates_outliers = True

    def compute_errors(self, y_true: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
        return np.abs(np.log1p(np.maximum(y_pred, 0)) - np.log1p(np.maximum(y_true, 0)))


class MeanAbsolutePercentageError(Metric):
    name = "mape"
    unit_phrase = "As a fraction of"
    kind = MetricKind.RELATIVE
    training_loss = "quantile"
    domain = NON_ZERO
    prefers_log_target = True
    scale_exponent = 1.0  # Cancels the division by the target, so all scales weigh the same.

    def compute_errors(self, y_true: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
        return np.abs((y_pred - y_true) / y_true)

    def get_loss_weights(
        self, y: np.ndarray, sample_weight: np.ndarray, target_std: float
    ) -> np.ndarray:
        weights = sample_weight * (target_std / np.abs(y))
        return weights / weights.mean()


class PinballLoss(Metric):
    training_loss = "quantile"

    def __init__(self, level: Any) -> None:
        check_quantile_level("The level of the metric quantile", level)
        self.quantile_level = level = float(level)
        self.name, self.label = f"quantile:{level}", f"pinball loss ({level})"
        self.kind = MetricKind.ABSOLUTE if level == 0.5 else MetricKind.QUANTILE

    def compute_errors(self, y_true: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
        return compute_pinball_loss(y_true, y_pred, self.quantile_level)


class TweedieDeviance(Metric):
    unit_phrase = "The mean deviance of"
    kind = MetricKind.DEVIANCE
    training_loss = "tweedie"
    prefers_log_target = True

    def __init__(self, power: Any = _DEFAULT_TWEEDIE_POWER) -> None:
        check_between("The power of the metric tweedie", power, 1, 2)
        self.tweedie_power = power = float(power)
        names = {1: "poisson", _DEFAULT_TWEEDIE_POWER: "tweedie", 2: "gamma"}
        labels = {1: "Poisson deviance", 2: "gamma deviance"}
        self.name = names.get(power, f"tweedie:{power}")
        self.label = labels.get(power, f"Tweedie deviance ({power})")
        self.domain = POSITIVE if power == 2 else NON_NEGATIVE

    def compute_errors(self, y_true: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
        return compute_deviance(y_true, y_pred, self.tweedie_power)

    def estimate_rarity(self, y: np.ndarray, sample_weight: np.ndarray) -> float:
        return compute_rarity(y, sample_weight)


class PoissonDeviance(TweedieDeviance):
    def __init__(self) -> None:
        super().__init__(1)


class GammaDeviance(TweedieDeviance):
    def __init__(self) -> None:
        super().__init__(2)


RMSE, MAE = RootMeanSquaredError(), MeanAbsoluteError()


def compute_pinball_loss(y_true: np.ndarray, y_pred: np.ndarray, level: float) -> np.ndarray:
    residuals = y_true - y_pred
    return np.maximum(level * residuals, (level - 1) * residuals)


def compute_deviance(y_true: np.ndarray, y_pred: np.ndarray, power: float) -> np.ndarray:
    """Return each row's Tweedie deviance, for a `power` from 1 (Poisson) to 2 (gamma)."""
    y_pred = np.where(y_pred > 0, y_pred, _MIN_PREDICTION_FRACTION * (y_true.max() or 1))
    ratio = np.maximum(y_true / y_pred, 1e-300)
    if power == 2:
        half_deviance = ratio - 1 - np.log(ratio)
    elif power == 1:
        half_deviance = y_pred * (ratio * np.log(ratio) - ratio + 1)
    else:
        power_term = (ratio - ratio ** (2 - power)) / (power - 1)
        half_deviance = y_pred ** (2 - power) * (power_term + 1 - ratio) / (2 - power)
    return 2 * np.maximum(half_deviance, 0)


def compute_rarity(y: np.ndarray, sample_weight: np.ndarray) -> float:
    """Return how many rows of counts or claims are as informative as one of an ordinary target.

    That is the variance over the squared mean. It counts as noise only in proportion to the zero
    targets, and a table is still worth 100 rows.
    """
    weights = sample_weight / sample_weight.sum()
    dispersion = weights @ (y / (weights @ y or 1) - 1) ** 2
    return float(max(1, min(dispersion * (weights @ (y == 0)), len(y) / 100)))


def compute_r2(rmse: float, target_std: float) -> float:
    return 1 - (rmse / target_std) * (rmse / target_std)


def compute_coverage(y_true: np.ndarray, intervals: np.ndarray, weights: np.ndarray) -> float:
    """Return the weighted fraction of `y_true` inside `intervals`, of shape (n_samples, 2)."""
    is_inside = (intervals[:, 0] <= y_true) & (y_true <= intervals[:, 1])
    return float(np.average(is_inside, weights=weights))


def compute_weighted_quantile(values: Any, levels: Any, weights: Any) -> Any:
    """Return the smallest of `values` whose cumulative weight reaches each of `levels`.

    The result is a float for one level, and an array for a sequence.
    """
    quantiles = np.quantile(values, levels, weights=weights, method="inverted_cdf")
    return quantiles if np.ndim(levels) else float(quantiles)
