"""Error compensation, for the precise side of `refined`. A pair `(high, low)` stands for their exact sum."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Sequence

from tf_ipu_ops.ir.dtypes import PRECISION
from tf_ipu_ops.ir.formula import Expr, Operand, apply, const, select

_LN2 = Fraction("0.693147180559945309417232121458176568")
_NEAR_UNDERFLOW = {"float32": -80, "float64": -700}
_HEADROOM_BITS = 64


def refined(plain: Expr, precise: Expr) -> Expr:
    """`precise` on the CPU back end and `plain` elsewhere. Derivatives follow `plain`."""
    return apply("refined", plain, precise)


def fma(a: Operand, b: Operand, c: Operand) -> Expr:
    """a * b + c, rounded once."""
    return apply("fma", a, b, c)


def product(a: Operand, b: Expr) -> tuple[Expr, Expr]:
    """a * b exactly, as a pair."""
    high = a * b
    return high, fma(a, b, -high)


def split(value: Fraction, dtype: str, spare_bits: int = 0) -> tuple[float, float]:
    """A constant as a pair, whose high part leaves the last `spare_bits` of `dtype` empty."""
    unit = Fraction(2) ** (math.frexp(value)[1] - PRECISION[dtype] + spare_bits)
    high = round(value / unit) * unit
    return float(high), float(value - high)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The polynomial with `coefficients`, constant term first."""
    result = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def lift_exponent(high: Expr, low: Operand) -> tuple[Expr, Expr, Expr]:
    """`(h, l, scale)` with e^(high + low) = e^h (1 + l) scale, where `scale` is a power of two.

    A product such as x e^x can be a normal number where e^x would be flushed to zero. e^h is normal there.
    """
    shift, shift_low = split(_HEADROOM_BITS * _LN2, high.dtype, spare_bits=4)  # Adding it to `high` is exact.
    lifts = high < _NEAR_UNDERFLOW[high.dtype]
    return (
        select(lifts, high + shift, high),
        select(lifts, low + shift_low, low),
        select(lifts, 2.0**-_HEADROOM_BITS, 1),
    )


def scaled_exp(factor: Fraction, high: Expr, low: Operand = 0) -> Expr:
    """factor e^(high + low)."""
    factor_high, factor_low = split(factor, high.dtype)
    high, low, scale = lift_exponent(high, low)
    return apply("exp", high) * (fma(low, factor_high, factor_low) + factor_high) * scale
