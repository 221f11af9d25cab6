"""Activations made of straight pieces."""

from __future__ import annotations

from tf_ipu_ops.ir import dtypes
from tf_ipu_ops.ir.formula import Expr, select
from tf_ipu_ops.ops.arithmetic import maximum, minimum
from tf_ipu_ops.ops.table import define


@define(dtypes.NUMBERS)
def relu(x: Expr, negative_slope: float = 0.0, max_value: float | None = None, threshold: float = 0.0) -> Expr:
    """max(x, 0)

    With parameters, as in Keras: `negative_slope * (x - threshold)` up to `threshold`, then `x`, capped at
    `max_value`. Without them, the gradient reads only the output.
    """
    y = maximum(x, 0) if threshold == 0 else select(x <= threshold, 0, x)
    if max_value is not None:
        y = minimum(maximum(y, 0) if threshold < 0 else y, max_value)
    return select(x < threshold, negative_slope * (x - threshold), y) if negative_slope else y


@relu.define_gradient
def _relu_grad(dy: Expr, x: Expr, y: Expr, negative_slope: float, max_value: float | None, threshold: float) -> Expr:
    if not negative_slope and not threshold and max_value is None:
        return select(y <= 0, 0, dy)
    above = dy if max_value is None else select((x >= max_value) | (x < 0), 0, dy)
    return select(x <= threshold, dy * negative_slope if negative_slope else 0, above)
