"""Smooth activations that level off on both sides."""

from __future__ import annotations

from tf_ipu_ops.ir import dtypes
from tf_ipu_ops.ir.formula import Expr, apply
from tf_ipu_ops.ops.arithmetic import maximum, minimum
from tf_ipu_ops.ops.table import define


@define()
def tanh(x: Expr) -> Expr:
    """tanh x

    The gradient reads only the output, so its error bound is absolute.
    """
    return apply("tanh", x)


@tanh.define_gradient
def _tanh_grad(dy: Expr, y: Expr) -> Expr:
    return dy * (1 - y * y)


@define(dtypes.NUMBERS)
def softsign(x: Expr) -> Expr:
    """x / (1 + |x|)

    Integer division truncates, so integers give 0.
    """
    if x.dtype in dtypes.INTEGERS:
        return x - x
    x = minimum(maximum(x, -(2.0**60)), 2.0**60)  # The result is ±1 from here on, and inf / inf would be NaN.
    return x / (1 + abs(x))


@softsign.define_gradient
def _softsign_grad(dy: Expr, x: Expr) -> Expr:
    return dy / (1 + abs(x)) / (1 + abs(x))  # Divides twice: the square could overflow.
