"""log, and the functions built on it: log1p, asinh, acosh and atanh."""

from __future__ import annotations

import math

from tf_ipu_ops.compiler.vecmath import coefficients
from tf_ipu_ops.compiler.vecmath.nodes import (
    FORMATS,
    avx512,
    bits,
    copysign,
    exact_product,
    fma,
    lookup,
    ordered_sum,
    polynomial,
    shift_right,
)
from tf_ipu_ops.ir.formula import Expr, apply, bitcast, const, select

_POSITIVE_MANTISSA = 0b0100  # For vgetmant: in [1, 2), whatever the sign.


def _reduce(x: Expr, tables: bool) -> tuple[Expr, Expr, Expr]:
    """(high, low, r) where log|x| = high + low + log(1 + r). `high` and `r` are exact, and `low` is small.

    If x is 0, infinite or NaN, `high` and `low` are both log|x|.
    """
    _, fraction_bits, bias = FORMATS[x.dtype]
    inverses, highs, lows = coefficients.LOG_TABLE[x.dtype]
    ln2_high, ln2_low = highs[-1], lows[-1]  # Just below 1, the last entry cancels the exponent's share exactly.
    if tables:
        exponent, mantissa = avx512("getexp", x), avx512("getmant", x, immediate=_POSITIVE_MANTISSA)
        steps = len(inverses) - 1
        index = bits(fma(mantissa, steps, 1.5 * 2.0**fraction_bits - steps))
        inverse, high, low = (lookup(row, index, x.dtype) for row in (inverses, highs, lows))
        return fma(exponent, ln2_high, high), fma(exponent, ln2_low, low), fma(mantissa, inverse, -1)
    a, one, whole = abs(x), bits(const(1, x.dtype)), const(2.0**fraction_bits, x.dtype)
    biased = shift_right(bits(a) + (one - bits(const(math.sqrt(0.5), x.dtype))), fraction_bits)
    mantissa = bitcast(bits(a) + one - (biased << fraction_bits), x.dtype)  # Between sqrt(1/2) and sqrt(2).
    exponent = bitcast(biased | bits(whole), x.dtype) - (whole.value + bias)
    exponent = select(a == 0, -math.inf, select(a < math.inf, exponent, a))
    return exponent * ln2_high, exponent * ln2_low, mantissa - 1


def _log(x: Expr, tables: bool, correction: Expr | None = None) -> Expr:
    high, low, r = _reduce(x, tables)
    low = low if correction is None else low + correction
    if tables:
        rest = fma(r * r, polynomial(r, coefficients.LOG_NARROW[x.dtype]), low)
    else:  # log(1 + r) = 2 atanh(u / 2), and u = r - u r / 2.
        u = r / fma(r, 0.5, 1)
        rest = fma(u, fma(u * u, polynomial(u * u, coefficients.LOG[x.dtype]), r * -0.5), low)
    return select(x < 0, math.nan, high + (r + rest))


def extended_log(x: Expr, tables: bool) -> tuple[Expr, Expr]:
    """log|x| as a sum of two floats, with as many extra bits as pow needs. NaN if x is 0 or not finite."""
    high, low, r = _reduce(x, tables)
    if tables:
        total, error = ordered_sum(high, r)
        series = coefficients.POW_NARROW[x.dtype]
        total, second_error = _add_product(total, r * -0.5, r)
        return ordered_sum(total, fma(r * r * r, polynomial(r, series), low + error + second_error))
    u = r / fma(r, 0.5, 1)
    u_share = fma(u, r * -0.5, r - u) / fma(u, 0.5, 1)  # What the rounding of u took from the logarithm.
    square, square_error = exact_product(u, u)
    cube, cube_error = exact_product(square, u)
    total, error = ordered_sum(high, u)
    total, second_error = _add_product(total, cube, const(1 / 12, x.dtype))
    small = fma(fma(square_error, u, cube_error), 1 / 12, low + error + second_error + u_share)
    return ordered_sum(total, fma(cube, polynomial(square, coefficients.POW[x.dtype]), small))


def _add_product(total: Expr, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """total + a b and its rounding error, where a b is much the smaller."""
    result = fma(a, b, total)
    return result, fma(a, b, total - result)


def log(x: Expr, tables: bool) -> Expr:
    if x.op == "select" and x.args[2] is const(1, x.dtype):  # As in pow's gradient, which then shares pow's work.
        return select(x.args[0], _log(x.args[1], tables), 0)
    return _log(x, tables)


def _log1p(x: Expr, tables: bool) -> Expr:
    """log(1 + x), except for the sign of zero: the logarithm of the rounded sum, plus what rounding took from it."""
    total = x + 1
    correction = (x - (total - 1)) / total
    return _log(total, tables, select(correction < 1, correction, 1))  # At -1 and infinity it is NaN.


def log1p(x: Expr, tables: bool) -> Expr:
    return copysign(_log1p(x, tables), x)


def _log1p_or_doubled(argument: Expr, a: Expr, tables: bool) -> Expr:
    """log(1 + argument), or log(2 a) where `a` is so large that the argument could overflow."""
    large = a > 2.0 ** (FORMATS[a.dtype].fraction_bits + 1)
    return _log1p(select(large, a, argument), tables) + select(large, const(math.log(2), a.dtype), 0)


def asinh(x: Expr, tables: bool) -> Expr:
    a = abs(x)
    return copysign(_log1p_or_doubled(fma(a, a / (1 + apply("sqrt", fma(a, a, 1))), a), a, tables), x)


def acosh(x: Expr, tables: bool) -> Expr:
    t = x - 1
    return select(x < 1, math.nan, _log1p_or_doubled(t + apply("sqrt", fma(t, t, t + t)), x, tables))


def atanh(x: Expr, tables: bool) -> Expr:
    """log(1 + 2 a / (1 - a)) / 2."""
    a = abs(x)
    ratio = (a + a) / (1 - a)
    return copysign(0.5 * _log1p(select(a < 0.5, fma(ratio, a, a + a), ratio), tables), x)
