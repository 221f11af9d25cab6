"""Activations that level off on both sides."""

from __future__ import annotations

from tf_ipu_ops.ir import dtypes
from tf_ipu_ops.ir.formula import Expr, apply, select
from tf_ipu_ops.ops.arithmetic import clip
from tf_ipu_ops.ops.op import Op
from tf_ipu_ops.ops.power import HUGE
from tf_ipu_ops.ops.table import define


@define()
def sigmoid(x: Expr) -> Expr:
    """1 / (1 + e^-x)

    The gradient reads only the output, so its error bound is absolute.
    """
    return apply("sigmoid", x)


@sigmoid.define_gradient
def _sigmoid_grad(dy: Expr, y: Expr) -> Expr:
    return dy * (y * (1 - y))


@Op
def tailed_sigmoid(x: Expr) -> Expr:
    """The sigmoid, with derivatives that keep their digits in both tails. They read the input."""
    return sigmoid(x)


@tailed_sigmoid.define_gradient
def _tailed_sigmoid_grad(dy: Expr, x: Expr) -> Expr:
    return dy * (tailed_sigmoid(x) * tailed_sigmoid(-x))


@define(dtypes.NUMBERS)
def softsign(x: Expr) -> Expr:
    """x / (1 + |x|)

    Integer division truncates, so integers give 0.
    """
    if x.dtype in dtypes.INTEGERS:
        return x - x
    x = clip(x, -HUGE, HUGE)  # The result is ±1 from here on, and inf / inf would be NaN.
    return x / (1 + abs(x))


@softsign.define_gradient
def _softsign_grad(dy: Expr, x: Expr) -> Expr:
    return dy / (1 + abs(x)) / (1 + abs(x))  # Divides twice: the square could overflow.


@define()
def hard_sigmoid(x: Expr) -> Expr:
    """clip(x + 3, 0, 6) / 6"""
    return clip(x + 3, 0, 6) / 6


@hard_sigmoid.define_gradient
def _hard_sigmoid_grad(dy: Expr, x: Expr) -> Expr:
    return select(abs(x) >= 3, 0, dy * (1 / 6))


@define()
def sparse_sigmoid(x: Expr) -> Expr:
    """clip(x + 1, 0, 2) / 2"""
    return clip(x + 1, 0, 2) * 0.5


@sparse_sigmoid.define_gradient
def _sparse_sigmoid_grad(dy: Expr, x: Expr) -> Expr:
    return select(abs(x) >= 1, 0, dy * 0.5)


@define()
def hard_tanh(x: Expr) -> Expr:
    """clip(x, -1, 1)"""
    return clip(x, -1, 1)
