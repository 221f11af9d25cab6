"""Relu and its relatives with straight pieces. At a corner, the gradient is the one that Keras gives."""

from __future__ import annotations

from tf_ipu_ops.ir import dtypes
from tf_ipu_ops.ir.formula import Expr, select
from tf_ipu_ops.ops.arithmetic import clip, maximum
from tf_ipu_ops.ops.table import define


@define(dtypes.NUMBERS)
def relu(x: Expr, negative_slope: float = 0.0, max_value: float | None = None, threshold: float = 0.0) -> Expr:
    """max(x, 0)

    With parameters, as in Keras: `negative_slope * (x - threshold)` up to `threshold`, then `x`, capped at
    `max_value`. Without them, the gradient reads only the output.
    """
    if max_value is not None and max_value < 0:
        raise ValueError(f"Relu: `max_value` must not be negative, but received {max_value}.")
    y = select(x <= threshold, 0, x) if threshold else maximum(x, 0)
    if max_value is not None:
        y = clip(y, 0 if threshold < 0 else None, max_value)
    return select(x < threshold, negative_slope * (x - threshold), y) if negative_slope else y


@relu.define_gradient
def _relu_grad(dy: Expr, x: Expr, y: Expr, negative_slope: float, max_value: float | None, threshold: float) -> Expr:
    if max_value is None and not threshold:
        return select(x <= 0, dy * negative_slope, dy) if negative_slope else select(y <= 0, 0, dy)
    flat = x <= threshold
    if max_value is not None:
        flat |= (x < 0) | (x >= 6 if (max_value, threshold) == (6, 0) else x > max_value)
    above = select(flat, 0, dy)
    return select(x < threshold, dy * negative_slope, above) if negative_slope else above


@define(dtypes.NUMBERS)
def relu6(x: Expr) -> Expr:
    """clip(x, 0, 6)

    The gradient reads only the output.
    """
    return clip(x, 0, 6)


@relu6.define_gradient
def _relu6_grad(dy: Expr, y: Expr) -> Expr:
    return select((y <= 0) | (y >= 6), 0, dy)


@define()
def leaky_relu(x: Expr, negative_slope: float = 0.2) -> Expr:
    """x if x > 0, else negative_slope x"""
    return relu(x, negative_slope)


@define()
def prelu(x: Expr, alpha: Expr) -> Expr:
    """x if x > 0, else alpha x"""
    # 0 * -inf would be NaN. `alpha` is not a bare factor, since TFLite folds a product with constant zeros wrongly.
    return select(x >= 0, 1, alpha) * select(alpha == 0, maximum(x, -1), x)


@prelu.define_gradient
def _prelu_grad(dy: Expr, x: Expr, alpha: Expr) -> tuple[Expr, Expr]:
    return select(x == 0, 0, select(x < 0, dy * alpha, dy)), select(x >= 0, 0, dy * x)


@define()
def threshold(x: Expr, threshold: float = 0.0, default_value: float = 0.0) -> Expr:
    """x if x > threshold, else default_value"""
    return select(x <= threshold, default_value, x)


@define()
def thresholded_relu(x: Expr, theta: float = 1.0) -> Expr:
    """x if x > theta, else 0"""
    return threshold(x, theta, 0.0)
