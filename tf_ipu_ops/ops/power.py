"""Powers and roots."""

from __future__ import annotations

import math

from tf_ipu_ops.ir import dtypes
from tf_ipu_ops.ir.derivative import surrogate
from tf_ipu_ops.ir.formula import Expr, apply, select
from tf_ipu_ops.ops.arithmetic import sign
from tf_ipu_ops.ops.exponential import log
from tf_ipu_ops.ops.op import Op
from tf_ipu_ops.ops.table import define

HUGE = 2.0**60
"""Its square is a finite float32, and beside it 1 is lost even in float64."""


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
    if logs:
        by_x = select(x <= 0, 0, _term(dy * c * y, x, y - 1, logs) + _term(dy * c * logs, x, y - 1, logs - 1))
    else:
        by_x = _lowered_power(dy * c * y, x, y)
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
    return _lowered_power(dy * y, x, y), _term(dy, x, y, logs=1)


def _lowered_power(c: Expr, x: Expr, y: Expr) -> Expr:
    """c x^(y - 1). Where y - 1 would be rounded, an error that ln x magnifies, it is c x^y / x."""
    rounded = (y < 0.5) | (y > 2.0 ** dtypes.PRECISION[x.dtype])
    divides = rounded & (x != 0) & (abs(x) != math.inf)
    power = x ** select(divides, y, y - 1)
    # For y < 0, x^y and 1 / x lie on one side of 1, so `c` goes in first. Otherwise their product is in range.
    quotient = select(y < 0, c * power, power) / select(divides, x, 1)
    value = select((c == 0) | (power == 0), 0, select(y < 0, quotient, c * quotient))
    return surrogate(value, _term(c, x, y - 1))


@define(dtypes.NUMBERS)
def square(x: Expr) -> Expr:
    """x²"""
    return x * x


@square.define_gradient
def _square_grad(dy: Expr, x: Expr) -> Expr:
    return 2 * (dy * x)


@define()
def sqrt(x: Expr) -> Expr:
    """√x"""
    return apply("sqrt", x)


@sqrt.define_gradient
def _sqrt_grad(dy: Expr, x: Expr) -> Expr:
    return 0.5 * dy / sqrt(x)  # In the half types, the output has lost too many digits.


@define()
def rsqrt(x: Expr) -> Expr:
    """1 / √x"""
    return 1 / sqrt(x)


@rsqrt.define_gradient
def _rsqrt_grad(dy: Expr, x: Expr) -> Expr:
    x = surrogate(select(x == 0, 0, x), x)  # The root of -0 is -0, whose infinities would cancel at higher orders.
    return -0.5 * dy / sqrt(x) / x  # The cube of the output would triple its error.


def quadratic_root(x: Expr, a: float, b: float) -> Expr:
    """√(a x² + b), as √(x² + b) with b > 0, √(x² - 1) or √(1 - x²), with neither cancellation nor overflow."""
    root = sqrt(x * x + b if a * b > 0 else (x - 1) * (x + 1) if a > 0 else (1 - x) * (1 + x))
    return select(abs(x) > HUGE, abs(x), root) if a > 0 else root


@Op
def inverse_root(x: Expr, a: float = 1, b: float = 1) -> Expr:
    """1 / √(a x² + b). Its derivatives are products of it and `_x_over_root`, so they have limits where those do."""
    return 1 / quadratic_root(x, a, b)


@inverse_root.define_gradient
def _inverse_root_grad(dy: Expr, x: Expr, y: Expr, a: float, b: float) -> Expr:
    return -a * dy * _x_over_root(x, a, b) * y * y


@Op
def _x_over_root(x: Expr, a: float = 1, b: float = 1) -> Expr:
    return select(abs(x) == math.inf, sign(x), x / quadratic_root(x, a, b))


@_x_over_root.define_gradient
def _x_over_root_grad(dy: Expr, x: Expr, a: float, b: float) -> Expr:
    inverse = inverse_root(x, a, b)
    return b * dy * inverse * inverse * inverse
