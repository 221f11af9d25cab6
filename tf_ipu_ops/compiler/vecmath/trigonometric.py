"""sin, cos and tan over the whole range, and their inverses. None of them uses tables in registers."""

from __future__ import annotations

import functools
import math
from typing import Callable

from tf_ipu_ops.compiler.vecmath import coefficients
from tf_ipu_ops.compiler.vecmath.nodes import (
    FORMATS,
    bits,
    copysign,
    exact_product,
    exact_sum,
    flip_sign,
    fma,
    lookup,
    ordered_sum,
    polynomial,
    rarely,
    shift_right,
    sign_bit,
)
from tf_ipu_ops.ir import dtypes
from tf_ipu_ops.ir.formula import Expr, apply, bitcast, const, select

# From 2^_HUGE on, three words of pi / 2 are too few. Each 2^_STRIDE binades there share a window on the bits of 2 / pi.
_HUGE = {"float32": 17, "float64": 40}
_STRIDE = {"float32": 2, "float64": 4}

Finish = Callable[[Expr, Expr, Expr], Expr]
"""A function of the angle q pi / 2 + r, from the integer q, sin(r) and cos(r)."""


def _periodic(a: Expr, finish: Finish) -> Expr:
    shift = 1.5 * 2.0 ** FORMATS[a.dtype].fraction_bits
    first, second, third = coefficients.HALF_PI[a.dtype]
    shifted = fma(a, 2 / math.pi, shift)
    n = shifted - shift
    product, product_error = exact_product(n, -second)
    r, error = ordered_sum(fma(n, -first, a), product)
    result = finish(bits(shifted), *_sin_cos(r, fma(n, -third, error + product_error)))
    return rarely(a >= 2.0 ** _HUGE[a.dtype], _for_huge_angles(finish), (a,), result)


def _sin_cos(r: Expr, r_low: Expr) -> tuple[Expr, Expr]:
    z = r * r
    sine = r + fma(z, fma(r, polynomial(z, coefficients.SIN[r.dtype]), r_low * -0.5), r_low)
    return sine, 1 + fma(z, polynomial(z, (-0.5, *coefficients.COS[r.dtype])), -(r * r_low))


@functools.lru_cache(maxsize=None)
def _for_huge_angles(finish: Finish) -> Callable[[Expr], Expr]:
    def function(a: Expr) -> Expr:
        quadrant, turn, turn_low = _quarter_turns(a)
        first, second, _ = coefficients.HALF_PI[a.dtype]
        r, error = exact_product(turn, first)
        return finish(quadrant, *_sin_cos(r, fma(turn_low, first, fma(turn, second, error))))

    return function


def _quarter_turns(a: Expr) -> tuple[Expr, Expr, Expr]:
    """a 2 / pi modulo 4, as an integer and a fraction in two floats (Payne and Hanek's method).

    With a = m 2^k for a whole m, only 2^k 2 / pi modulo 4 matters.
    """
    _, fraction_bits, bias = FORMATS[a.dtype]
    huge, stride = _HUGE[a.dtype], _STRIDE[a.dtype]
    index = shift_right(shift_right(bits(a), fraction_bits) - (bias + huge), stride)
    m = a * bitcast(((bias + fraction_bits - huge) - (index << stride)) << fraction_bits, a.dtype)
    products = [exact_product(m, lookup(row, index, a.dtype)) for row in _windows(a.dtype)]
    (p0, e0), (p1, e1), (p2, e2), (p3, _) = products
    turn, error = exact_sum(_modulo_four(_modulo_four(p0) + _modulo_four(e0)), p1)
    shift = 1.5 * 2.0**fraction_bits
    shifted = turn + shift
    turn, low = turn - (shifted - shift), e2 + p3
    for term in (error, e1, p2):
        turn, error = exact_sum(turn, term)
        low = low + error
    return bits(shifted), turn, low


def _modulo_four(x: Expr) -> Expr:
    return fma(apply("rint", x * 0.25), -4, x)


@functools.lru_cache(maxsize=None)
def _windows(dtype: str) -> list[list[float]]:
    """Row j holds word j of 2^k 2 / pi modulo 4, for each k that `_quarter_turns` uses."""
    _, fraction_bits, bias = FORMATS[dtype]
    width, first = fraction_bits + 1, _HUGE[dtype] - fraction_bits
    exponents = range(first, first + bias + 1, 1 << _STRIDE[dtype])

    def word(k: int, place: int) -> float:
        return math.ldexp((coefficients.TWO_OVER_PI >> (coefficients.TWO_OVER_PI_BITS - k + place)) % 2**width, place)

    return [[word(k, 2 - width * (j + 1)) for k in exponents] for j in range(4)]


def _sine(quadrant: Expr, sine: Expr, cosine: Expr) -> Expr:
    top = 8 * dtypes.ITEMSIZE[sine.dtype] - 1
    return flip_sign(select((quadrant & 1) == 0, sine, cosine), (quadrant & 2) << (top - 1))


def _cosine(quadrant: Expr, sine: Expr, cosine: Expr) -> Expr:
    return _sine(quadrant + 1, sine, cosine)


def _tangent(quadrant: Expr, sine: Expr, cosine: Expr) -> Expr:
    even = (quadrant & 1) == 0
    return select(even, sine, -cosine) / select(even, cosine, sine)


def sin(x: Expr) -> Expr:
    return flip_sign(_periodic(abs(x), _sine), sign_bit(x))


def cos(x: Expr) -> Expr:
    return _periodic(abs(x), _cosine)


def tan(x: Expr) -> Expr:
    return flip_sign(_periodic(abs(x), _tangent), sign_bit(x))


def _quarter_turns_plus(count: Expr, leading: Expr, rest: Expr) -> Expr:
    """count pi / 2 + leading + rest, for a count of 0, 1 or 2."""
    first, second, _ = coefficients.HALF_PI[leading.dtype]
    return fma(count, first, leading) + fma(count, second, rest)


def _arcsine(x: Expr) -> tuple[Expr, Expr, Expr]:
    """(central, s, p): s + s p is asin|x| where `central` holds, and acos|x| elsewhere."""
    a = abs(x)
    central = a < 0.5
    z = select(central, a * a, fma(a, -0.5, 0.5))
    return central, select(central, a, 2 * apply("sqrt", z)), z * polynomial(z, coefficients.ASIN[x.dtype])


def asin(x: Expr) -> Expr:
    central, s, p = _arcsine(x)
    return copysign(select(central, fma(s, p, s), _quarter_turns_plus(const(1, x.dtype), -s, -s * p)), x)


def acos(x: Expr) -> Expr:
    central, s, p = _arcsine(x)
    s = copysign(s, select(central, -x, x))
    return _quarter_turns_plus(select(central, 1, select(x < 0, const(2, x.dtype), 0)), s, s * p)


def _arctangent(count: Expr, q: Expr) -> Expr:
    """count pi / 2 + atan(q), for |q| <= 1."""
    return _quarter_turns_plus(count, q, q * (q * q) * polynomial(q * q, coefficients.ATAN[q.dtype]))


def atan(x: Expr) -> Expr:
    a = abs(x)
    return copysign(_arctangent(select(a > 1, const(1, x.dtype), 0), select(a > 1, -1 / a, a)), x)


def atan2(y: Expr, x: Expr) -> Expr:
    a, b = abs(y), abs(x)
    steep = a > b
    q = select(steep, -b, a) / select(steep, a, b)
    q = select(a == b, select(a == 0, const(0, x.dtype), 1), q)  # 0 / 0 and inf / inf have angles too.
    count = select(steep, 1, select(bits(x) < 0, const(2, x.dtype), 0))
    return copysign(_arctangent(count, flip_sign(q, sign_bit(x))), y)
