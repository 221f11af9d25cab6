"""Powers and roots."""

from __future__ import annotations

import math

from tf_ipu_ops.ir import dtypes
from tf_ipu_ops.ir.derivative import surrogate
from tf_ipu_ops.ir.formula import Expr, select
from tf_ipu_ops.ops.exponential import log
from tf_ipu_ops.ops.op import Op
from tf_ipu_ops.ops.table import define


@Op
def _term(c: Expr, x: Expr, y: Expr, logs: int = 0) -> Expr:
    """c x^y (ln x)^logs. Every derivative of a power is a sum of these.

    A zero `c` or x^y outweighs an infinite factor, and ln x counts as 0 for x <= 0.
    """
    power = x**y
    vanishes = (c == 0) | (power == 0)
    for _ in range(logs):
        c = c * log(x)
    return select(vanishes | (x <= 0) if logs else vanishes, 0, c * power)


@_term.define_gradient
def _term_grad(dy: Expr, c: Expr, x: Expr, y: Expr, logs: int) -> tuple[Expr, Expr, Expr]:
    by_x = _term(dy * c * y, x, y - 1, logs)
    if logs:
        by_x = select(x <= 0, 0, by_x + _term(dy * c * logs, x, y - 1, logs - 1))
    return _term(dy, x, y, logs), by_x, _term(dy * c, x, y, logs + 1)


@define((*dtypes.FLOATS, *dtypes.SIGNED))
def pow(x: Expr, y: Expr) -> Expr:
    """x^y

    The gradient for `x` is 0 where `y` is 0, and that for `y` is 0 where `x` is 0 or less. Integers wrap, and a
    negative integer exponent is an error.
    """
    return x**y


@pow.define_gradient
def _pow_grad(dy: Expr, x: Expr, y: Expr) -> tuple[Expr, Expr]:
    return surrogate(_lowered_power(dy * y, x, y), _term(dy * y, x, y - 1)), _term(dy, x, y, logs=1)


def _lowered_power(c: Expr, x: Expr, y: Expr) -> Expr:
    """c x^(y - 1). Where y - 1 would be rounded, an error that ln x magnifies, it is c x^y / x."""
    rounded = (y < 0.5) | (y > 2.0 ** dtypes.PRECISION[x.dtype])
    divides = rounded & (x != 0) & (abs(x) != math.inf)
    power = x ** select(divides, y, y - 1)
    # For y < 0, x^y and 1 / x lie on one side of 1, so `c` goes in first. Otherwise their product is in range.
    quotient = select(y < 0, c * power, power) / select(divides, x, 1)
    return select((c == 0) | (power == 0), 0, select(y < 0, quotient, c * quotient))
