"""The boosting losses: their gradients, leaf values and validation losses.

`state` is the struct of `Booster._make_state`. The absolute error is the quantile loss at 0.5.

With the Tweedie loss, the raw prediction F is the log of the mean, and half of a row's deviance is
∫ exp((2 - power) F) - y exp((1 - power) F) dF. Power 1 is Poisson, and power 2 is gamma.
"""

import math

import numpy as np

from cookoff.trees.primitives import (
    Pointer,
    Struct,
    cast_from_bits,
    cast_to_bits,
    draw_integer,
    entry_point,
    inlined,
    maximum,
    minimum,
    reduction,
    subroutine,
)

#: `state.loss` is an index into these.
LOSSES = ("squared_error", "absolute_error", "huber", "quantile", "tweedie")
SQUARED, ABSOLUTE, HUBER, QUANTILE, TWEEDIE = range(len(LOSSES))

_LOG_2 = math.log(2)
# Adding this to an integer leaves that integer plus the exponent bias in the low bits.
_EXPONENT_OFFSET = 1.5 * 2**52 + 1023
# Beyond this, sums of exponentials could overflow.
_MAX_EXPONENT = 200.0


@subroutine
def _select_quantile(values: Pointer, weights: Pointer, size: int, quantile: float) -> float:
    """Return the weighted inverted-CDF quantile, by quickselect. Reorders both arrays."""
    rank = 0.0
    for i in range(size):
        rank += weights[i]
    rank *= quantile * (1 - 1e-12)
    low, high = 0, size
    while True:
        pivot = values[low + draw_integer(size, high - low, high - low)]
        below, i, above, weight_below, weight_equal = low, low, high, 0.0, 0.0
        while i < above:
            value, weight = values[i], weights[i]
            if value < pivot:
                j, below, weight_below = below, below + 1, weight_below + weight
            elif value > pivot:
                j = above = above - 1
            else:
                j, weight_equal = i, weight_equal + weight
            values[i], weights[i] = values[j], weights[j]
            values[j], weights[j] = value, weight
            i += j <= i and not value > pivot
        if rank <= weight_below and below > low:
            high = below
        elif rank <= weight_below + weight_equal or above == high:
            return pivot
        else:
            low, rank = above, rank - weight_below - weight_equal


@subroutine
def fill_robust_gradients(state: Struct, weights: Pointer, n_rows: int) -> float:
    """Write the negative gradients of the Huber or quantile loss. Return Huber's delta, or 0."""
    residuals, delta = state.residuals, 0.0
    if state.loss == HUBER:
        values, value_weights = state.scratch_values, state.scratch_weights
        for row in range(n_rows):
            values[row], value_weights[row] = abs(residuals[row]), weights[row]
        delta = _select_quantile(values, value_weights, n_rows, state.huber_quantile)
    for row in range(n_rows):
        if state.loss == HUBER and delta > 0:
            state.gradients[row] = minimum(maximum(residuals[row], -delta), delta)
        else:  # a zero residual gets a zero subgradient
            is_above, is_below = residuals[row] > 0, residuals[row] < 0
            state.gradients[row] = state.quantile * is_above - (1 - state.quantile) * is_below
    return delta


@subroutine
def compute_robust_leaf_value(
    state: Struct, weights: Pointer, rows: Pointer, n_rows: int, delta: float
) -> float:
    """Return the residuals' quantile; for Huber, their median plus one step (Friedman, 2001)."""
    values, value_weights = state.scratch_values, state.scratch_weights
    for i in range(n_rows):
        values[i] = state.residuals[rows[i]]
        value_weights[i] = weights[rows[i]]
    quantile = _select_quantile(values, value_weights, n_rows, state.quantile)
    clipped_sum, total_weight = 0.0, 0.0
    for i in range(n_rows if delta > 0 else 0):
        clipped_sum += value_weights[i] * minimum(maximum(values[i] - quantile, -delta), delta)
        total_weight += value_weights[i]
    return quantile + clipped_sum / total_weight if delta > 0 else quantile


@inlined
def _compute_exp(x: float) -> float:
    """Return exp(x) within 1e-11. It has no branch and no call, so loops over it vectorize."""
    x = minimum(maximum(x, -_MAX_EXPONENT), _MAX_EXPONENT)
    exponent = np.rint(x * (1 / _LOG_2))
    r = x - exponent * _LOG_2
    tail = 1 / 120 + r * (1 / 720 + r * (1 / 5040 + r * (1 / 40320 + r * (1 / 362880))))
    series = 1.0 + r * (1.0 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * tail))))
    return series * cast_from_bits(cast_to_bits(exponent + _EXPONENT_OFFSET) << 52)


@reduction
def fill_newton_steps(state: Struct, weights: Pointer, n_rows: int) -> None:
    """Write each row's quantized Tweedie hessian to `weights`, and its Newton step as its gradient.

    A leaf's weighted mean is then its Newton step. `state.residuals` holds -F.
    """
    power, steps, total = state.power, state.gradients, 0.0
    for row in range(n_rows):
        weight, negated = state.sample_weight[row], state.residuals[row]
        observed = weight * state.y[row] * _compute_exp((power - 1) * negated)
        expected = weight * _compute_exp((power - 2) * negated)
        hessian = (power - 1) * observed + (2 - power) * expected
        steps[row], weights[row] = observed - expected, hessian
        total += hessian
    scale = state.max_total_weight / total
    for row in range(n_rows):
        weights[row] = np.ceil(weights[row] * scale)
        steps[row] *= scale / maximum(weights[row], 1.0)


@inlined
def _compute_exp_integral(rate: float, x: float) -> float:
    """Return an antiderivative of exp(rate * x)."""
    value = _compute_exp(rate * x) * (1 / rate)
    return x if rate == 0 else value


@reduction
def _compute_validation_deviance(state: Struct) -> float:
    total, power = 0.0, state.power
    for row in range(state.n_valid):
        raw, y = state.valid_predictions[row], state.valid_y[row]
        half = _compute_exp_integral(2 - power, raw) - y * _compute_exp_integral(1 - power, raw)
        total += state.valid_weights[row] * half
    return 2 * total


def compute_deviance_offset(y: np.ndarray, normalized_weights: np.ndarray, power: float) -> float:
    """Return the constant that `compute_validation_loss` omits from the mean Tweedie deviance."""
    y, normalized_weights = y[y > 0], normalized_weights[y > 0]
    first, second = (y**rate / rate if rate else np.log(y) for rate in (2 - power, 1 - power))
    return -2 * float(normalized_weights @ (first - y * second))


@reduction
def _compute_residual_loss(state: Struct) -> float:
    total, delta = 0.0, state.valid_huber_delta
    for row in range(state.n_valid):
        residual = state.valid_y[row] - state.valid_predictions[row]
        error = abs(residual)
        if state.loss == SQUARED:
            loss = error * error
        elif state.loss == QUANTILE:
            loss = maximum(state.quantile * residual, (state.quantile - 1) * residual)
        elif state.loss == HUBER and delta > 0:
            loss = minimum(error, delta) * (error - 0.5 * minimum(error, delta))
        else:
            loss = error
        total += state.valid_weights[row] * loss
    return total


@entry_point
def compute_validation_loss(state: Struct) -> float:
    """Return the weighted mean loss of `state.valid_predictions`."""
    if state.loss == TWEEDIE:
        return _compute_validation_deviance(state)
    return _compute_residual_loss(state)
