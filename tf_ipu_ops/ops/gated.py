"""Activations of the form x g(x), where the gate g rises from 0 to 1.

x is clipped where the gate has reached its limit, so that neither the value nor any derivative forms inf * 0. Each
gradient has a zero near x = -1, around which its error bound is absolute.
"""

from __future__ import annotations

import math
from fractions import Fraction
from typing import NamedTuple

from tf_ipu_ops.ir.formula import Expr, Operand, select
from tf_ipu_ops.ops.arithmetic import clip, maximum, minimum
from tf_ipu_ops.ops.exponential import exp
from tf_ipu_ops.ops.gaussian import ROOT_TWO_PI, VANISHED, erfc, normal_tail
from tf_ipu_ops.ops.precision import fma, lift_exponent, product, refined, split
from tf_ipu_ops.ops.sigmoids import hard_sigmoid, sigmoid, tailed_sigmoid
from tf_ipu_ops.ops.table import define

# Beyond these, x e^-x and the tanh form of GELU round to 0, yet a lifted exponential is still finite.
_EXP_LIMIT = {"float32": 120, "float64": 753}
_CUBIC_LIMIT = {"float32": 11, "float64": 21.58}
_MISH_SATURATED = 21  # Its gate is 1 from here on, and e^(4x) is a finite float32.

# GELU's tanh form is x sigmoid(x (_LINEAR + _CUBIC x²)).
_LINEAR = 4 / ROOT_TWO_PI
_CUBIC = _LINEAR * Fraction("0.044715")


class _Logistic(NamedTuple):
    """sigmoid(u) = scale / denominator, where denominator = 1 + odds."""

    odds: Expr
    denominator: Expr
    scale: Expr

    @classmethod
    def of(cls, high: Expr, low: Operand = 0) -> _Logistic:
        high, low, scale = lift_exponent(high, low)
        odds = exp(-high)
        return cls(fma(-low, odds, odds), odds + fma(-low, odds, 1), scale)

    def gate(self, x: Operand) -> Expr:
        return x / self.denominator * self.scale

    def slope(self, k: Expr, one_plus_k: Expr) -> Expr:
        """The derivative of x sigmoid(u), which is sigmoid(u) (1 + k sigmoid(-u)) with k = x du/dx."""
        gate = self.gate(1)
        return select(k < 0, self.gate(fma(-k, gate, one_plus_k)), fma(k * gate - 1, self.odds * gate, 1))


def _plain_slope(u: Expr, k: Expr) -> Expr:
    """The plain form of `_Logistic.slope`."""
    return tailed_sigmoid(u) * (1 + k * tailed_sigmoid(-u))


@define(aliases=["swish"])
def silu(x: Expr) -> Expr:
    """x sigmoid(x)"""
    x = maximum(x, -_EXP_LIMIT[x.dtype])
    return refined(x * sigmoid(x), _Logistic.of(x).gate(x))


@silu.define_gradient
def _silu_grad(dy: Expr, x: Expr) -> Expr:
    x = maximum(x, -_EXP_LIMIT[x.dtype])
    k = minimum(x, _EXP_LIMIT[x.dtype])
    return dy * refined(_plain_slope(x, k), _Logistic.of(x).slope(k, 1 + k))


@define(aliases=["hard_swish"])
def hard_silu(x: Expr) -> Expr:
    """x hard_sigmoid(x)"""
    return maximum(x, -3) * hard_sigmoid(x)


@hard_silu.define_gradient
def _hard_silu_grad(dy: Expr, x: Expr) -> Expr:
    return select(x <= -3, 0, select(x >= 3, dy, dy * ((x + 1.5) * (1 / 3))))


@define()
def gelu(x: Expr, approximate: bool = False) -> Expr:
    """x Φ(x), where Φ is the normal distribution function

    With `approximate`, Φ(x) is (1 + tanh(√(2/π) (x + 0.044715 x³))) / 2.
    """
    if approximate:
        bounded, u = _cubic(x)
        x = maximum(x, -_CUBIC_LIMIT[x.dtype])
        return refined(x * sigmoid(u), _cubic_gate(bounded)[0].gate(x))
    a, tail, _, scale = normal_tail(x)
    z = maximum(x, -VANISHED)  # TFLite recognizes GELU in the plain form below.
    return refined(0.5 * z * erfc(-z * math.sqrt(0.5)), fma(-a * scale, tail, maximum(x, 0)))


@gelu.define_gradient
def _gelu_grad(dy: Expr, x: Expr, approximate: bool) -> Expr:
    if approximate:
        x, u = _cubic(x)
        k = x * (float(_LINEAR) + float(3 * _CUBIC) * (x * x))
        gate, one_plus_k = _cubic_gate(x)
        return dy * refined(_plain_slope(u, k), gate.slope(one_plus_k - 1, one_plus_k))
    _, _, slope, scale = normal_tail(x)
    z = clip(x, -VANISHED, VANISHED)
    plain = 0.5 * erfc(-z * math.sqrt(0.5)) + float(1 / ROOT_TWO_PI) * z * exp(-0.5 * z * z)
    return dy * refined(plain, select(x < 0, slope * scale, fma(-slope, scale, 1)))


def _cubic(x: Expr) -> tuple[Expr, Expr]:
    """x clipped, and the plain argument of the sigmoid in GELU's tanh form."""
    x = clip(x, -_CUBIC_LIMIT[x.dtype], _CUBIC_LIMIT[x.dtype])
    return x, x * (float(_LINEAR) + float(_CUBIC) * (x * x))


def _cubic_gate(x: Expr) -> tuple[_Logistic, Expr]:
    """The precise gate of GELU's tanh form, and 1 + x du/dx. The gate magnifies errors in u, so u is a pair."""
    linear, linear_low = split(_LINEAR, x.dtype, spare_bits=5)  # So that `growth` is exact.
    cubic, cubic_low = split(_CUBIC, x.dtype)
    square, square_low = product(x, x)
    factor = fma(cubic, square, linear)
    growth = factor - linear
    growth_low = fma(cubic, square_low, fma(cubic_low, square, fma(cubic, square, -growth)))
    u, u_low = product(x, factor)
    u_low = fma(x, growth_low + linear_low, u_low)
    return _Logistic.of(u, u_low), fma(2 * x, growth, u + fma(2 * x, growth_low, u_low + 1))


def _mish_parts(x: Expr) -> tuple[Expr, Expr]:
    """The gate and its derivative. With s = sigmoid(x), tanh(softplus(x)) = s (2 - s) / (1 + (1 - s)²)."""
    s, complement = tailed_sigmoid(x), tailed_sigmoid(-x)
    square = complement * complement
    return s * (1 + complement) / (1 + square), 4 * s * square / (1 + square) / (1 + square)


def _precise_mish(x: Expr) -> tuple[Expr, Expr]:
    """The value and the derivative. The gate is n / (n + 2) with n = e (e + 2) and e = e^x.

    Both are written as their limit on x's side of 0 plus a correction, in which rounding counts for less.
    """
    k = minimum(x, _MISH_SATURATED)
    high, low, scale = lift_exponent(k, 0)
    lifted = exp(high)
    e = lifted * scale
    n = fma(e, e, 2 * e)
    inverse = 1 / (n + 2)
    shortfall = select(x < 0, fma(fma(e, e, e), inverse, -low), 2 * inverse)
    limit = select(x < 0, lifted, 1)
    lag = fma(n, n, 4 * (n - e)) * inverse * inverse  # 1 - 4 (e + 1) / (n + 2)²
    left = fma(1 + x, lifted, -fma(x, lag - low, shortfall) * lifted) * scale
    right = 1 + fma(4 * k * inverse, fma(e, e, e) * inverse, -shortfall)
    return x * fma(-limit, shortfall, limit) * scale, select(x < 0, left, right)


@define()
def mish(x: Expr) -> Expr:
    """x tanh(softplus(x))"""
    x = maximum(x, -_EXP_LIMIT[x.dtype])
    return refined(x * _mish_parts(x)[0], _precise_mish(x)[0])


@mish.define_gradient
def _mish_grad(dy: Expr, x: Expr) -> Expr:
    x = maximum(x, -_EXP_LIMIT[x.dtype])
    gate, rise = _mish_parts(x)
    return dy * refined(gate + minimum(x, _MISH_SATURATED) * rise, _precise_mish(x)[1])
