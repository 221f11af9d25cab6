"""lgamma and digamma. Both work in float64, so that float32 keeps its accuracy near their negative zeros too."""

from __future__ import annotations

import math

from tf_ipu_ops.compiler.vecmath import coefficients
from tf_ipu_ops.compiler.vecmath.logarithm import extended_log, log
from tf_ipu_ops.compiler.vecmath.nodes import fma, polynomial, rarely
from tf_ipu_ops.ir.formula import Expr, apply, cast, const, select

_LARGE = 3
"""From here on, each is a logarithm and a polynomial in 1 / x."""


def _fitted(name: str, x: Expr) -> Expr:
    return polynomial(x, getattr(coefficients, name)["float64"])


def _sine(r: Expr) -> Expr:
    """sin(pi r) / pi, for |r| <= 1/2."""
    return fma(r * r * r, _fitted("SINC", r * r), r)


def _reflected_lgamma(x: Expr, of_magnitude: Expr) -> Expr:
    return -log(abs(x * _sine(x - apply("rint", x))), tables=False) - of_magnitude


def lgamma(given: Expr, tables: bool) -> Expr:
    """Below 3, it steps to lgamma(2 + t) with -3/4 <= t < 1, and takes off the logarithm of the factors between."""
    x = cast(given, "float64")
    is_reflected = x < -0.75
    a = select(is_reflected, -x, x)
    t = a - select(a < 0.25, const(0, "float64"), select(a < 1.25, const(1, "float64"), 2))
    high, low = extended_log(select(a < 0.25, fma(a, a, a), select((a < 1.25) | (a >= _LARGE), a, 1)), tables)
    small = fma(t, _fitted("LGAMMA", t), -high) - low + 0.0
    large = fma(a - 0.5, high - 1, fma(a - 0.5, low, _fitted("STIRLING", 1 / a)))
    result = select(a < _LARGE, small, large)
    result = rarely(is_reflected, _reflected_lgamma, (x, result), result)
    is_infinite = (x == math.inf) | ((x <= 0) & (x == apply("rint", x)))
    return cast(select(is_infinite, math.inf, result), given.dtype)


def _reflected_digamma(x: Expr, of_complement: Expr) -> Expr:
    r = x - apply("rint", x)
    result = of_complement - math.pi * _sine(0.5 - abs(r)) / _sine(r)
    return select(x == 0, -math.inf, select(r == 0, math.nan, result))


def digamma(given: Expr, tables: bool) -> Expr:
    """Between 1 and 3 its zero and its nearest pole are taken out, which leaves a smooth function."""
    x = cast(given, "float64")
    a = select(x <= 0, 1 - x, x)
    step = select(a < 1, const(1, "float64"), 0)
    zero_high, zero_low = coefficients.DIGAMMA_ZERO["float64"]
    middle = ((a - (zero_high - step)) - zero_low) * _fitted("DIGAMMA", a - (2 - step))
    inverse = 1 / a
    small = middle / (a + step) - step * inverse
    result = select(a < _LARGE, small, fma(inverse, _fitted("DIGAMMA_TAIL", inverse), log(a, tables)))
    return cast(rarely(x <= 0, _reflected_digamma, (x, result), result), given.dtype)
