"""The error function, and the normal distribution that GELU is made of."""

from __future__ import annotations

from fractions import Fraction

from tf_ipu_ops.ir.formula import Expr, apply
from tf_ipu_ops.ops.arithmetic import clip, minimum
from tf_ipu_ops.ops.exponential import exp
from tf_ipu_ops.ops.precision import fma, lift_exponent, polynomial, product, refined, scaled_exp, split
from tf_ipu_ops.ops.table import define

ROOT_TWO_PI = Fraction("2.506628274631000502415765284811045253")
_TWO_OVER_ROOT_PI = Fraction("1.128379167095512573896158903121545172")

VANISHED = 40
"""e^(-x² / 2) is 0 from here on in every type, even times a small power of x."""

# P(s - 1/2), in e^(-a² / 2) / Φ(-a) = √(2π) a + 2 + s P with s = a / (a + 4). The coefficients are from
# mpmath.chebyfit, for a up to 14 in float32 and 39 in float64; tests/ops/test_gaussian.py fits them again.
_HAZARD = {
    "float32": (
        *(-2.8689733, 1.9942226, -0.017646557, -1.6419544),
        *(1.2261789, 1.0289929, -2.1945598, -0.4545734),
        *(2.9510612, 1.7682973),
    ),
    "float64": (
        *(-2.8689735053278604, 1.9942204063592845, -0.017537543876520872, -1.6415522957616586),
        *(1.220225528583614, 1.0072288204433686, -2.096560364441747, -0.014564094066632064),
        *(2.6459468943448265, -1.2973341638351965, -2.7538989036378516, 2.7970803257714834),
        *(2.3137805504956597, -4.265872545543481, -1.2795669793457414, 5.419191510992794),
        *(-0.27471807405073306, -5.976360748715201, 1.9991629179544754, 5.775981434338156),
        *(-2.9670864371387804, -4.710050153131547, 2.0122486022216233, 2.487298329653699),
        *(-0.05849081193981903,),
    ),
}


@define()
def erf(x: Expr) -> Expr:
    """erf x"""
    # TensorFlow's float64 Erf gives NaN where x² overflows.
    return apply("erf", clip(x, -VANISHED, VANISHED) if x.dtype == "float64" else x)


@erf.define_gradient
def _erf_grad(dy: Expr, x: Expr) -> Expr:
    return dy * _erf_slope(x)


@define()
def erfc(x: Expr) -> Expr:
    """1 - erf x"""
    return apply("erfc", x)


@erfc.define_gradient
def _erfc_grad(dy: Expr, x: Expr) -> Expr:
    return -dy * _erf_slope(x)


def _erf_slope(x: Expr) -> Expr:
    x = clip(x, -VANISHED, VANISHED)
    return refined(float(_TWO_OVER_ROOT_PI) * exp(-x * x), scaled_exp(_TWO_OVER_ROOT_PI, *product(-x, x)))


def normal_tail(x: Expr) -> tuple[Expr, Expr, Expr, Expr]:
    """`(a, tail, slope, scale)`, precisely: a = |x|, Φ(-a) = tail scale, and Φ(-a) - a φ(a) = slope scale."""
    a = minimum(abs(x), VANISHED)
    high, low, scale = lift_exponent(*product(-0.5 * a, a))
    decay = exp(high)
    s = a / (a + 4)
    rest = fma(s, polynomial(s - 0.5, _HAZARD[x.dtype]), 2)
    root, root_low = split(ROOT_TWO_PI, x.dtype)
    correction = fma(-low, fma(a, root, rest), a * root_low)
    tail = decay / fma(a, root, rest + correction)
    peak, peak_low = split(1 / ROOT_TWO_PI, x.dtype)
    return a, tail, fma(-fma(a, peak, a * fma(low, peak, peak_low)), decay, tail), scale
