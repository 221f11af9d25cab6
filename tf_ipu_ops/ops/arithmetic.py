"""Arithmetic, signs and rounding."""

from __future__ import annotations

from tf_ipu_ops.ir import dtypes
from tf_ipu_ops.ir.formula import Expr, apply, select
from tf_ipu_ops.ops.table import define

SIGNED_NUMBERS = (*dtypes.FLOATS, *dtypes.SIGNED)


@define(SIGNED_NUMBERS)
def abs(x: Expr) -> Expr:
    """|x|

    The gradient at 0 is 0.
    """
    return apply("abs", x)


@abs.define_gradient
def _abs_grad(dy: Expr, x: Expr) -> Expr:
    return select(x == 0, 0, select(x < 0, -dy, dy))


@define(dtypes.NUMBERS)
def maximum(x: Expr, y: Expr) -> Expr:
    """max(x, y)

    A tie sends the gradient to `x`.
    """
    return apply("maximum", x, y)


@maximum.define_gradient
def _maximum_grad(dy: Expr, x: Expr, y: Expr) -> tuple[Expr, Expr]:
    return select(x < y, 0, dy), select(x < y, dy, 0)


@define(dtypes.NUMBERS)
def minimum(x: Expr, y: Expr) -> Expr:
    """min(x, y)

    A tie sends the gradient to `x`.
    """
    return apply("minimum", x, y)


@minimum.define_gradient
def _minimum_grad(dy: Expr, x: Expr, y: Expr) -> tuple[Expr, Expr]:
    return select(x > y, 0, dy), select(x > y, dy, 0)


@define()
def reciprocal(x: Expr) -> Expr:
    """1 / x"""
    return 1 / x


@reciprocal.define_gradient
def _reciprocal_grad(dy: Expr, x: Expr) -> Expr:
    return -dy / x / x  # Divides twice: the square could overflow.
