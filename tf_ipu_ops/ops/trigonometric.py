"""The trigonometric functions and their inverses."""

from __future__ import annotations

import math

from tf_ipu_ops.ir.derivative import surrogate
from tf_ipu_ops.ir.formula import Expr, apply, select
from tf_ipu_ops.ops.arithmetic import maximum
from tf_ipu_ops.ops.op import Op
from tf_ipu_ops.ops.power import HUGE, inverse_root
from tf_ipu_ops.ops.precision import fma, product, refined
from tf_ipu_ops.ops.table import define

# Sums of squares of numbers beyond `limit`, or below its reciprocal, are formed after scaling by `factor`.
_RESCALING = {"float32": (2.0**40, 2.0**80), "float64": (2.0**400, 2.0**600)}


@define()
def sin(x: Expr) -> Expr:
    """sin x"""
    return apply("sin", x)


@sin.define_gradient
def _sin_grad(dy: Expr, x: Expr) -> Expr:
    return dy * cos(x)


@define()
def cos(x: Expr) -> Expr:
    """cos x"""
    return apply("cos", x)


@cos.define_gradient
def _cos_grad(dy: Expr, x: Expr) -> Expr:
    return -dy * sin(x)


@define()
def tan(x: Expr) -> Expr:
    """tan x"""
    return apply("tan", x)


@tan.define_gradient
def _tan_grad(dy: Expr, x: Expr) -> Expr:
    # Squaring doubles the cosine's error, which leaves no room for a second rounding.
    square, square_low = product(cos(x), cos(x))
    slope = 1 / square
    return dy * refined(slope, fma(fma(-slope, square_low, fma(-slope, square, 1)), slope, slope))


@define()
def asin(x: Expr) -> Expr:
    """arcsin x"""
    return apply("asin", x)


@asin.define_gradient
def _asin_grad(dy: Expr, x: Expr) -> Expr:
    return dy * inverse_root(x, -1, 1)


@define()
def acos(x: Expr) -> Expr:
    """arccos x"""
    return apply("acos", x)


@acos.define_gradient
def _acos_grad(dy: Expr, x: Expr) -> Expr:
    return -dy * inverse_root(x, -1, 1)


@define()
def atan(x: Expr) -> Expr:
    """arctan x"""
    return apply("atan", x)


@atan.define_gradient
def _atan_grad(dy: Expr, x: Expr) -> Expr:
    huge = abs(x) > HUGE
    return surrogate(dy / select(huge, x, 1) / select(huge, x, 1 + x * x), dy * inverse_root(x) * inverse_root(x))


@define()
def atan2(y: Expr, x: Expr) -> Expr:
    """the angle of the point (x, y)

    Both gradients are 0 at the origin.
    """
    return apply("atan2", y, x)


@atan2.define_gradient
def _atan2_grad(dy: Expr, y: Expr, x: Expr) -> tuple[Expr, Expr]:
    return dy * _over_squared_norm(x, y), -dy * _over_squared_norm(y, x)


@Op
def _over_squared_norm(a: Expr, b: Expr) -> Expr:
    """a / (a² + b²), and 0 at the origin and at infinity."""
    limit, factor = _RESCALING[a.dtype]
    size = maximum(abs(a), abs(b))
    scale = select(size > limit, 1 / factor, select(size < 1 / limit, factor, 1))
    a, b = a * scale, b * scale
    return select((size == 0) | (size == math.inf), 0, a / (a * a + b * b) * scale)


@_over_squared_norm.define_gradient
def _over_squared_norm_grad(dy: Expr, a: Expr, b: Expr, y: Expr) -> tuple[Expr, Expr]:
    other = _over_squared_norm(b, a)
    return dy * (other - y) * (other + y), -2 * dy * y * other
