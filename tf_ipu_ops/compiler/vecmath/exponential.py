"""exp, and the functions built on its argument reduction: expm1, sigmoid, sinh, cosh and tanh."""

from __future__ import annotations

import math

from tf_ipu_ops.compiler.vecmath import coefficients
from tf_ipu_ops.compiler.vecmath.nodes import (
    FORMATS,
    at_least,
    at_most,
    avx512,
    bits,
    copysign,
    fma,
    lookup,
    polynomial,
    shift_right,
)
from tf_ipu_ops.compiler.vecmath.pieces import odd_function
from tf_ipu_ops.ir.formula import Expr, bitcast, const, select

_SMALLER_MAGNITUDE = 0b0010  # For vrange: of two operands, the smaller magnitude, with the first one's sign.


def reach(dtype: str) -> float:
    """A bound on |x| that `Reduction` can take, and well beyond which e^x is 0 or infinite."""
    return FORMATS[dtype].bias * 1.0


class Reduction:
    """e^(x + tail) = 2^floor(n) T e^r, where n is x / log(2), rounded.

    With `tables`, n is a multiple of 1/16 and T is 2^(n - floor(n)). Without, n is whole and T is 1.
    `bounded` promises that |x| <= reach(dtype). NaN gives NaN.
    """

    def __init__(self, x: Expr, tables: bool, bounded: bool = False, tail: Expr | None = None) -> None:
        self.dtype, self.tables = x.dtype, tables
        _, fraction_bits, bias = FORMATS[x.dtype]
        if not (bounded or tables):
            x = at_least(at_most(x, reach(x.dtype)), -reach(x.dtype))
        # Adding `shift` rounds to n, and leaves the table's index, or n plus twice the bias, in the low bits.
        shift = 1.5 * 2.0 ** (fraction_bits - 4) if tables else 1.5 * 2.0**fraction_bits + 2 * bias
        self.shifted = fma(x, 1 / math.log(2), shift)
        self.n = self.shifted - shift
        ln2, self.ln2_low = coefficients.LN2[x.dtype]
        self.r_high = fma(self.n, -ln2, x)  # Exact.
        self.tail = tail
        self.r = fma(self.n, -self.ln2_low, self.r_high if tail is None else self.r_high + tail)
        if tables:
            self.power, self.power_error = (
                lookup(row, bits(self.shifted), x.dtype) for row in coefficients.EXP_TABLE[x.dtype]
            )
            if not bounded:  # For a huge x, r is noise. Any finite r lets n decide the result.
                self.r = avx512("range", self.r, const(0.5, x.dtype), immediate=_SMALLER_MAGNITUDE)

    def mantissa(self) -> Expr:
        """T e^r."""
        if not self.tables:
            return polynomial(self.r, (1, 1, *coefficients.EXP[self.dtype]))
        excess = polynomial(self.r, (self.power_error, 1, *coefficients.EXP_NARROW[self.dtype]))
        return fma(self.power, excess, self.power)

    def scale(self, value: Expr) -> Expr:
        """value 2^floor(n), which may overflow or underflow."""
        if self.tables:
            return avx512("scalef", value, self.n)
        half = shift_right(bits(self.shifted), 1)
        return value * self._with_exponent(half) * self._with_exponent(bits(self.shifted) - half)

    def split(self) -> tuple[Expr, Expr]:
        """(s, p) where e^x = s + s p, with p accurate relative to itself. 2^floor(n) must be a normal number."""
        if self.tables:
            s, r_low = self.scale(self.power), fma(self.n, -self.ln2_low, self.power_error)
        else:
            s, r_low = self._with_exponent(bits(self.shifted) - FORMATS[self.dtype].bias), self.n * -self.ln2_low
        r = self.r_high + r_low
        series = (coefficients.EXPM1_NARROW if self.tables else coefficients.EXPM1)[self.dtype]
        return s, self.r_high + fma(r * r, polynomial(r, series), r_low)

    def _with_exponent(self, biased: Expr) -> Expr:
        return bitcast(biased << FORMATS[self.dtype].fraction_bits, self.dtype)


def exp(x: Expr, tables: bool) -> Expr:
    reduction = Reduction(x, tables)
    return reduction.scale(reduction.mantissa())


def _saturation(dtype: str) -> float:
    """Beyond this, 1 is lost beside e^x."""
    return (FORMATS[dtype].fraction_bits + 4) * math.log(2)


def _bounded_expm1(x: Expr, tables: bool) -> Expr:
    s, p = Reduction(x, tables, bounded=True).split()
    return fma(s, p, s - 1)


def expm1(x: Expr, tables: bool) -> Expr:
    limit = _saturation(x.dtype)
    x = at_least(at_most(x, reach(x.dtype)), -limit)
    reduction = Reduction(x, tables, bounded=True)
    s, p = reduction.split()
    # Near overflow s is infinite before the result is.
    large = reduction.scale(fma(reduction.power, p, reduction.power) if tables else p + 1)
    return copysign(select(x > limit, large, fma(s, p, s - 1)), x)


def sigmoid(x: Expr, tables: bool) -> Expr:
    """1 / (1 + s + s p). The larger of 1 and s is added last, so that the sum is rounded about once."""
    limit = FORMATS[x.dtype].bias * math.log(2)  # Its sigmoid is subnormal, and its exponential is finite.
    reduction = Reduction(at_least(at_most(-x, limit), -_saturation(x.dtype)), tables, bounded=True)
    if tables:
        s = reduction.scale(reduction.power)
        p = polynomial(reduction.r, (reduction.power_error, 1, *coefficients.EXP_NARROW[x.dtype]))
    else:
        s, p = reduction.split()
    return 1 / (at_least(s, 1) + fma(s, p, at_most(s, 1)))


def _half_exp(a: Expr, tables: bool) -> Expr:
    """e^a / 2 for 0 <= a <= reach, which is finite a little further than e^a."""
    reduction = Reduction(a, tables, bounded=True)
    return reduction.scale(reduction.mantissa() * 0.5)


def cosh(x: Expr, tables: bool) -> Expr:
    half = _half_exp(at_most(abs(x), reach(x.dtype)), tables)
    return half + 0.25 / half


def sinh(x: Expr, tables: bool) -> Expr:
    """With t = e^a - 1, sinh(a) = t - t^2 / (2 t + 2)."""
    a = at_most(abs(x), reach(x.dtype))
    t = _bounded_expm1(a, tables)
    ratio = t / (t + 1)
    moderate = select(a < 0.5, fma(-0.5 * t, ratio, t), 0.5 * (t + ratio))
    return copysign(select(a > _saturation(x.dtype), _half_exp(a, tables), moderate), x)


def tanh(x: Expr, tables: bool) -> Expr:
    """With t = e^2a - 1, tanh(a) = t / (t + 2)."""
    if tables and x.dtype in coefficients.TANH_PIECES:
        return odd_function(x, coefficients.TANH_PIECES[x.dtype])
    t = _bounded_expm1(at_most(abs(x + x), _saturation(x.dtype)), tables)
    return copysign(t / (t + 2), x)
