"""Arithmetic, signs and bounds."""

from __future__ import annotations

import math

from tf_ipu_ops.ir import dtypes
from tf_ipu_ops.ir.formula import Expr, apply, select
from tf_ipu_ops.ops.table import define

SIGNED_NUMBERS = (*dtypes.FLOATS, *dtypes.SIGNED)


@define(dtypes.NUMBERS, aliases=["identity"])
def linear(x: Expr) -> Expr:
    """x"""
    return x


@define(SIGNED_NUMBERS)
def negative(x: Expr) -> Expr:
    """-x"""
    return -x


@define(dtypes.NUMBERS)
def add(x: Expr, y: Expr) -> Expr:
    """x + y"""
    return x + y


@define(dtypes.NUMBERS)
def subtract(x: Expr, y: Expr) -> Expr:
    """x - y"""
    return x - y


@define(dtypes.NUMBERS)
def multiply(x: Expr, y: Expr) -> Expr:
    """x y"""
    return x * y


@define(dtypes.NUMBERS)
def scale(x: Expr, factor: float = 1.0) -> Expr:
    """factor x"""
    return x * factor


@define()
def divide(x: Expr, y: Expr) -> Expr:
    """x / y"""
    return x / y


@divide.define_gradient
def _divide_grad(dy: Expr, x: Expr, y: Expr) -> tuple[Expr, Expr]:
    slope = x / y / y
    out_of_range = (slope == 0) | (abs(slope) == math.inf)  # `dy` may bring it back, if it goes in earlier.
    return dy / y, -select(out_of_range, dy * (x / y) / y, dy * slope)


@define()
def reciprocal(x: Expr) -> Expr:
    """1 / x"""
    return 1 / x


@reciprocal.define_gradient
def _reciprocal_grad(dy: Expr, x: Expr) -> Expr:
    return -dy / x / x  # Divides twice: the square could overflow.


@define(SIGNED_NUMBERS)
def abs(x: Expr) -> Expr:
    """|x|

    The gradient at 0 is 0.
    """
    return apply("abs", x)


@abs.define_gradient
def _abs_grad(dy: Expr, x: Expr) -> Expr:
    return select(x == 0, 0, select(x < 0, -dy, dy))


@define(SIGNED_NUMBERS)
def sign(x: Expr) -> Expr:
    """-1, 0 or 1, as x is below, at or above 0"""
    return select(x > 0, 1, select(x < 0, -1, x))


@sign.define_gradient
def _sign_grad() -> None:
    return None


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


@define(dtypes.NUMBERS)
def clip(x: Expr, min_value: float | None = None, max_value: float | None = None) -> Expr:
    """min(max(x, min_value), max_value)

    A bound that is None does not apply. The gradient passes on the bounds, as in `tf.clip_by_value`.
    """
    if min_value is not None and max_value is not None and min_value > max_value:
        raise ValueError(f"Clip: `min_value` must not exceed `max_value`, but received {min_value} and {max_value}.")
    x = x if min_value is None else maximum(x, min_value)
    return x if max_value is None else minimum(x, max_value)
