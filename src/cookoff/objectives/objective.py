"""What a fit minimizes: a metric, fitted to the scale of the training targets."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache
from typing import Any, ClassVar, Protocol

import numpy as np

from cookoff.objectives.bounds import UNBOUNDED, Bounds, to_float_bounds
from cookoff.objectives.metrics import (
    RMSE,
    Metric,
    PinballLoss,
    TrainingLoss,
    TweedieDeviance,
    compute_weighted_quantile,
)
from cookoff.objectives.registry import get_report_metric, parse_metric
from cookoff.objectives.transformers import MemberTransformer, PerRowScaler, TargetScaler

# A user's function can be slow, so it is minimized on a sample, over a few ever finer grids.
_MAX_SAMPLE_ROWS = 4000
_SHIFT_ROUNDS = 6
# A quantile replaces the mean as the surrogate of a user's function if it gains this fraction.
_MIN_QUANTILE_GAIN = 0.02
# With a deviance, no member predicts less than a fraction of the mean target. A member with a log
# link needs only protection from rounding. Any other may predict 0, whose deviance is infinite.
_FLOOR_WITH_LINK, _FLOOR_WITHOUT_LINK = 1e-12, 0.02


class Capability(Enum):
    """A property of a family, which an objective or a dataset may require."""

    ANY_LOSS = auto()
    MONOTONE = auto()
    LEAVE_ONE_OUT = auto()
    HOMOSCEDASTIC = auto()
    BLACK_BOX = auto()


class PostprocessingStep(Enum):
    """A step after ensemble selection that suits only some objectives."""

    STACKING = auto()
    RESCALING = auto()


class Objective(Protocol):
    """All that the search and the ensemble know of the task.

    `y` is always on the original scale. `raw_predictions` are on the standardized scale, and have
    shape (n_samples, n_outputs); with one output, shape (n_samples,) is accepted too.
    """

    #: The number of raw predictions for each row.
    n_outputs: ClassVar[int]
    #: What a family needs in order to take part.
    requirements: ClassVar[frozenset[Capability]]

    @property
    def name(self) -> str:
        """The name of the metric, for the model's history."""

    @property
    def metric(self) -> Metric:
        """The metric. RMSE stands in for a user's function, which has no loss for each row."""

    @property
    def scaler(self) -> TargetScaler:
        """The transformer from the original scale to the standardized one."""

    @property
    def training_losses(self) -> tuple[TrainingLoss, ...]:
        """What families may train on. The search chooses, if there are several."""

    @property
    def quantile_level(self) -> float:
        """The level at which families train on the quantile loss."""

    @property
    def is_squared(self) -> bool:
        """Whether least squares on the standardized scale minimizes the loss."""

    @property
    def is_positive(self) -> bool:
        """Whether every prediction must be above 0."""

    @property
    def postprocessing_steps(self) -> frozenset[PostprocessingStep]:
        """The optional steps that apply to the ensemble."""

    def compute_loss(
        self, y: np.ndarray, raw_predictions: np.ndarray, sample_weight: np.ndarray
    ) -> float:
        """Return the value of the metric."""

    def compute_loss_or_inf(
        self, y: np.ndarray, raw_predictions: np.ndarray, sample_weight: np.ndarray
    ) -> float:
        """Return `compute_loss`, or infinity if the predictions lie outside its domain."""

    def compute_row_losses(self, y: np.ndarray, raw_predictions: np.ndarray) -> np.ndarray:
        """Return each row's unweighted loss, shape (n_samples,), up to a common factor."""

    def get_loss_weights(self, y: np.ndarray, sample_weight: np.ndarray) -> np.ndarray:
        """Return the weights with which the training loss equals the metric."""

    def get_target_transforms(self, y: np.ndarray) -> list[str]:
        """Return the kinds of `MemberTransformer` to try on a skewed target, the default first."""

    def fit_transformer(self, kind: str, y_standardized: np.ndarray) -> MemberTransformer:
        """Return the transformer with which a member learns the target."""

    def calibrate_transformer(
        self,
        transformer: MemberTransformer,
        member_predictions: np.ndarray,
        y: np.ndarray,
        sample_weight: np.ndarray,
    ) -> MemberTransformer:
        """Return `transformer` with the corrections that minimize the loss on validation rows.

        `member_predictions` are on the scale of `transformer.transform`.
        """

    def fit_surrogate(
        self,
        row_scaler: PerRowScaler,
        y: np.ndarray,
        sample_weight: np.ndarray,
        surrogate_weights: np.ndarray,
    ) -> Objective:
        """Return the objective that replaces this one for the target `row_scaler.transform(y)`."""


@dataclass(frozen=True)
class RegressionObjective:
    """The `Objective` of a `Metric` that has a training loss."""

    n_outputs: ClassVar[int] = 1
    requirements: ClassVar[frozenset[Capability]] = frozenset()

    name: str
    metric: Metric
    scaler: TargetScaler
    training_losses: tuple[TrainingLoss, ...]
    quantile_level: float
    is_squared: bool
    is_positive: bool

    @classmethod
    def from_metric(
        cls, metric: Metric, y: np.ndarray, sample_weight: np.ndarray
    ) -> RegressionObjective:
        """Create the objective of a `metric` that has a training loss."""
        return cls(
            metric.name,
            metric,
            TargetScaler.fit(y, sample_weight, metric.link),
            (metric.training_loss or "squared",),
            metric.quantile_level,
            is_squared=metric.is_squared_error,
            is_positive=metric.has_log_link,
        )

    @property
    def postprocessing_steps(self) -> frozenset[PostprocessingStep]:
        if self.metric.has_log_link:
            return frozenset([PostprocessingStep.RESCALING])
        return frozenset([PostprocessingStep.STACKING] if self.is_squared else [])

    def compute_loss(
        self, y: np.ndarray, raw_predictions: np.ndarray, sample_weight: np.ndarray
    ) -> float:
        return self.metric(y, self._to_original_scale(raw_predictions), sample_weight)

    def compute_loss_or_inf(
        self, y: np.ndarray, raw_predictions: np.ndarray, sample_weight: np.ndarray
    ) -> float:
        with suppress(ValueError, ArithmeticError), np.errstate(all="ignore"):
            if np.isfinite(loss := self.compute_loss(y, raw_predictions, sample_weight)):
                return loss
        return np.inf

    def compute_row_losses(self, y: np.ndarray, raw_predictions: np.ndarray) -> np.ndarray:
        errors = self.metric.compute_errors(y, self._to_original_scale(raw_predictions))
        return (errors / self.scaler.std) ** self.metric.power

    def get_loss_weights(self, y: np.ndarray, sample_weight: np.ndarray) -> np.ndarray:
        return self.metric.get_loss_weights(y, sample_weight, self.scaler.std)

    def get_target_transforms(self, y: np.ndarray) -> list[str]:
        if self.metric.prefers_log_target and y.min() > 0:
            return ["log", "plain", "sqrt"]
        return ["plain", "sqrt", "log"]

    def fit_transformer(self, kind: str, y_standardized: np.ndarray) -> MemberTransformer:
        zero = self.scaler.zero
        transformer = MemberTransformer.fit(kind, y_standardized, zero)
        if not self.is_positive:
            return transformer
        floor = -zero * _FLOOR_WITH_LINK
        if kind != "link":
            positive_targets = y_standardized[y_standardized > zero] - zero
            floor = max(floor, float(positive_targets.min(initial=-zero * _FLOOR_WITHOUT_LINK)))
        return replace(transformer, floor=floor, zero=zero)

    def calibrate_transformer(
        self,
        transformer: MemberTransformer,
        member_predictions: np.ndarray,
        y: np.ndarray,
        sample_weight: np.ndarray,
    ) -> MemberTransformer:
        member_predictions = member_predictions.reshape(len(y))
        y_standardized, weights = self.scaler.transform(y), self.get_loss_weights(y, sample_weight)
        if transformer.kind in ("sqrt", "log"):
            distances = transformer.compute_origin_distances(member_predictions)
            if (distances > 0).any():
                factor = self._fit_factor(y_standardized - transformer.origin, distances, weights)
                transformer = replace(transformer, factor=max(factor, 0.0))
        predictions, zero = transformer.inverse_transform(member_predictions), transformer.zero
        if self.metric.has_log_link:
            gain = weights @ (y_standardized - zero) / (weights @ (predictions - zero))
            return replace(transformer, gain=float(gain) or 1.0)
        return replace(transformer, shift=self._fit_shift(y, predictions, weights))

    def fit_surrogate(
        self,
        row_scaler: PerRowScaler,
        y: np.ndarray,
        sample_weight: np.ndarray,
        surrogate_weights: np.ndarray,
    ) -> Objective:
        metric = self._select_surrogate_metric(row_scaler, y, sample_weight, surrogate_weights)
        objective = RegressionObjective.from_metric(
            metric, row_scaler.transform(y), surrogate_weights
        )
        return replace(objective, name=self.name)

    def _to_original_scale(self, raw_predictions: np.ndarray) -> np.ndarray:
        return self.scaler.inverse_transform(raw_predictions.reshape(len(raw_predictions)))

    def _fit_factor(self, actual: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> float:
        """Return the multiple of `predicted` that has the mean, or the quantile, of `actual`."""
        if self.metric.training_loss != "quantile":
            return float(weights @ actual / (weights @ predicted))
        rows = predicted > 0
        ratios, ratio_weights = actual[rows] / predicted[rows], (weights * predicted)[rows]
        return compute_weighted_quantile(ratios, self.quantile_level, ratio_weights)

    def _fit_shift(self, y: np.ndarray, predictions: np.ndarray, weights: np.ndarray) -> float:
        """Return the constant to add to the standardized `predictions`."""
        if self.metric.training_loss != "quantile":
            return 0.0
        residuals = self.scaler.transform(y) - predictions
        return compute_weighted_quantile(residuals, self.quantile_level, weights)

    def _select_surrogate_metric(
        self,
        row_scaler: PerRowScaler,
        y: np.ndarray,
        sample_weight: np.ndarray,
        surrogate_weights: np.ndarray,
    ) -> Metric:
        """Return the training loss as a metric."""
        return {
            "squared": RMSE,
            "quantile": PinballLoss(self.quantile_level),
            "tweedie": TweedieDeviance(self.metric.tweedie_power),
        }[self.training_losses[0]]


@dataclass(frozen=True)
class CallableObjective(RegressionObjective):
    """The `Objective` of a function of `(y_true, y_pred)` on which no family can train.

    The function is a user's, or a `Metric` without a training loss.
    """

    function: Callable[..., float]
    #: The weights are the user's, and not only counts of duplicate rows, so `function` gets them.
    is_weighted: bool
    #: The model predicts within these, so `function` gets no other predictions.
    bounds: Bounds

    @classmethod
    def from_function(
        cls,
        function: Callable[..., float],
        y: np.ndarray,
        sample_weight: np.ndarray,
        is_weighted: bool,
        bounds: Bounds,
    ) -> CallableObjective:
        if isinstance(function, Metric):
            name, metric = function.name, function
        else:
            name, metric = getattr(function, "__name__", "custom"), RMSE
            name = f"custom {name}" if get_report_metric(name).has_variants else name
        scaler = TargetScaler.fit(y, sample_weight)
        objective = cls(
            name,
            metric,
            scaler,
            training_losses=("squared", "quantile"),
            quantile_level=0.5,
            is_squared=False,
            is_positive=False,
            function=function,
            is_weighted=is_weighted,
            bounds=bounds,
        )
        # The best constant prediction shows which quantile of the target the function aims at.
        y_standardized = scaler.transform(y)
        constant = objective._fit_shift(y, np.zeros(len(y)), sample_weight)
        ranks = (y_standardized < constant) + (y_standardized == constant) / 2
        level = float(np.clip(np.average(ranks, weights=sample_weight), 0.01, 0.99))
        # Like a deviance, the function may be undefined for a prediction of 0.
        negative_predictions = np.full(len(y), scaler.zero - 1)
        loss = objective.compute_loss_or_inf(y, negative_predictions, sample_weight)
        is_positive = bool(y.min() >= 0 and y.any() and loss == np.inf)
        return replace(objective, quantile_level=level, is_positive=is_positive)

    def compute_loss(
        self, y: np.ndarray, raw_predictions: np.ndarray, sample_weight: np.ndarray
    ) -> float:
        keywords = {"sample_weight": sample_weight} if self.is_weighted else {}
        y_pred = np.clip(self._to_original_scale(raw_predictions), *to_float_bounds(self.bounds))
        return float(self.function(y, y_pred, **keywords))

    def _fit_shift(self, y: np.ndarray, predictions: np.ndarray, weights: np.ndarray) -> float:
        rows = _sample_rows(len(y))
        y, predictions, weights = y[rows], predictions[rows], weights[rows]
        residuals = np.sort(self.scaler.transform(y) - predictions)
        get_loss = cache(lambda shift: self.compute_loss_or_inf(y, predictions + shift, weights))

        def get_shift(level: float) -> float:
            return float(residuals[round(level * (len(residuals) - 1))])

        level = 0.5
        for step in 0.25 / 2 ** np.arange(_SHIFT_ROUNDS):
            level = min((level, level - step, level + step), key=lambda q: get_loss(get_shift(q)))
        return min(0.0, get_shift(level), key=get_loss)

    def _select_surrogate_metric(
        self,
        row_scaler: PerRowScaler,
        y: np.ndarray,
        sample_weight: np.ndarray,
        surrogate_weights: np.ndarray,
    ) -> Metric:
        """Return RMSE or, if the function clearly prefers a quantile, its pinball loss."""
        rows = _sample_rows(len(y))
        y, row_scaler, weights = y[rows], row_scaler.take(rows), surrogate_weights[rows]
        y_scaled, levels = row_scaler.transform(y), np.linspace(0.02, 0.98, 25)

        def compute_constant_loss(constant: float) -> float:
            y_pred = row_scaler.inverse_transform(np.full(len(rows), constant))
            return self.compute_loss_or_inf(y, self.scaler.transform(y_pred), sample_weight[rows])

        losses = [*map(compute_constant_loss, compute_weighted_quantile(y_scaled, levels, weights))]
        loss_of_mean = compute_constant_loss(np.average(y_scaled, weights=weights))
        if min(losses) < loss_of_mean - _MIN_QUANTILE_GAIN * abs(min(losses)):
            return PinballLoss(float(levels[np.argmin(losses)]))
        return RMSE


def _sample_rows(row_count: int) -> np.ndarray:
    return np.arange(0, row_count, -(-row_count // _MAX_SAMPLE_ROWS))


def get_objective_type(metric: Any) -> type[Objective]:
    """Return the class of the objective that `fit_objective` creates for `metric`."""
    has_training_loss = not callable(metric) and parse_metric(metric).training_loss
    return RegressionObjective if has_training_loss else CallableObjective


def fit_objective(
    metric: Any,
    y: np.ndarray,
    sample_weight: np.ndarray,
    *,
    is_weighted: bool = False,
    bounds: Bounds = UNBOUNDED,
) -> Objective:
    """Return the objective for the user's `metric`. See `CallableObjective` for the keywords."""
    if callable(metric):
        return CallableObjective.from_function(metric, y, sample_weight, is_weighted, bounds)
    if (parsed := parse_metric(metric)).training_loss:
        return RegressionObjective.from_metric(parsed, y, sample_weight)
    return CallableObjective.from_function(parsed, y, sample_weight, True, bounds)


def check_metric(
    metric: Any, y: np.ndarray, row_word: str, row_numbers: np.ndarray, *, is_weighted: bool
) -> None:
    """Raise ValueError or TypeError if the user's `metric` cannot be minimized for `y`."""
    if not callable(metric):
        parsed = parse_metric(metric)
        parsed.check_targets(y, row_word, row_numbers)
        if parsed.has_log_link and not y.any():
            raise ValueError(f"The metric {parsed.name} needs a target above 0, but all are 0.")
    elif not _accepts_arguments(metric, y, y):
        raise TypeError(
            f"metric must be a function of (y_true, y_pred), got {metric!r}. In place of a scorer, "
            "pass the function inside it, such as mean_absolute_error."
        )
    # Slightly high rather than exact, since a deviance is undefined for a prediction of 0.
    elif metric(y, y + np.ptp(y) / 1e6) > metric(y, y + np.ptp(y)):
        raise ValueError(
            "metric must be a loss, which is lower for better predictions, but it is higher for "
            "good ones. Pass its negative."
        )
    elif is_weighted and not _accepts_arguments(metric, y, y, sample_weight=y):
        raise TypeError(
            "With sample weights, metric must take them: "
            "metric(y_true, y_pred, sample_weight=None)."
        )


def _accepts_arguments(function: Callable[..., float], *arguments: Any, **keywords: Any) -> bool:
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except TypeError:
        return False
    except ValueError:  # A compiled function may have no signature, so the call will tell.
        pass
    return True
