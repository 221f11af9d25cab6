"""Activations that join a level left side to a rising right side with a curve."""

from __future__ import annotations

import math
from fractions import Fraction

from tf_ipu_ops.ir.formula import Expr, select
from tf_ipu_ops.ops.arithmetic import maximum
from tf_ipu_ops.ops.exponential import exp, expm1, log1p
from tf_ipu_ops.ops.op import Op
from tf_ipu_ops.ops.power import inverse_root, quadratic_root
from tf_ipu_ops.ops.precision import fma, refined, scaled_exp
from tf_ipu_ops.ops.sigmoids import sparse_sigmoid, tailed_sigmoid
from tf_ipu_ops.ops.table import define

_SELU_SCALE = 1.0507009873554804934193349852946
_SELU_FLOOR = Fraction("1.7580993408473768599402175208123")  # scale * alpha


@define()
def elu(x: Expr, alpha: float = 1.0) -> Expr:
    """x if x > 0, else alpha (e^x - 1)"""
    if math.isinf(alpha):
        raise ValueError(f"Elu: `alpha` must be finite, but received {alpha}.")
    return select(x > 0, x, alpha * expm1(x))


@elu.define_gradient
def _elu_grad(dy: Expr, x: Expr, alpha: float) -> Expr:
    return select(x > 0, dy, dy * _times_exp(Fraction(alpha), x))


@define()
def selu(x: Expr) -> Expr:
    """1.0507 elu(x, alpha=1.6733)"""
    return select(x > 0, _SELU_SCALE * x, float(_SELU_FLOOR) * expm1(x))


@selu.define_gradient
def _selu_grad(dy: Expr, x: Expr) -> Expr:
    return dy * select(x >= 0, _SELU_SCALE, _times_exp(_SELU_FLOOR, x))


def _times_exp(factor: Fraction, x: Expr) -> Expr:
    plain = float(factor) * exp(x)
    return refined(plain, scaled_exp(factor, x)) if abs(factor) > 1 else plain


@define()
def celu(x: Expr, alpha: float = 1.0) -> Expr:
    """x if x > 0, else alpha (e^(x / alpha) - 1)"""
    if not 0 < alpha < math.inf:
        raise ValueError(f"Celu: `alpha` must be positive and finite, but received {alpha}.")
    return select(x > 0, x, alpha * expm1(x / alpha))


@celu.define_gradient
def _celu_grad(dy: Expr, x: Expr, alpha: float) -> Expr:
    slope = exp(x / alpha)
    if math.frexp(alpha)[0] != 0.5:  # The quotient is rounded, and exp magnifies that.
        remainder = fma(x / alpha, -alpha, x)
        slope = refined(slope, select(slope == 0, 0, fma(slope, remainder * (1 / alpha), slope)))
    return select(x > 0, dy, dy * slope)


@define()
def softplus(x: Expr) -> Expr:
    """ln(1 + e^x)"""
    return maximum(x, 0) + log1p(exp(-abs(x)))


@softplus.define_gradient
def _softplus_grad(dy: Expr, x: Expr) -> Expr:
    return dy * tailed_sigmoid(x)


@define()
def log_sigmoid(x: Expr) -> Expr:
    """-ln(1 + e^-x)"""
    return -softplus(-x)


@define()
def sparse_plus(x: Expr) -> Expr:
    """0 if x ≤ -1, x if x ≥ 1, else (x + 1)² / 4"""
    return select(x >= 1, x, sparse_sigmoid(x) * sparse_sigmoid(x))


@sparse_plus.define_gradient
def _sparse_plus_grad(dy: Expr, x: Expr) -> Expr:
    return dy * sparse_sigmoid(x)


@define()
def squareplus(x: Expr, b: float = 4) -> Expr:
    """(x + √(x² + b)) / 2"""
    if b < 0:
        raise ValueError(f"Squareplus: `b` must not be negative, but received {b}.")
    right = 0.5 * abs(x) + 0.5 * quadratic_root(x, 1, b)
    return select(x < 0, b / 4 / right, right) if b else maximum(x, 0)  # f(x) f(-x) = b / 4, which does not cancel.


@squareplus.define_gradient
def _squareplus_grad(dy: Expr, x: Expr, b: float) -> Expr:
    return dy * _squareplus_slope(x, b) if b else select(x <= 0, 0, dy)


@Op
def _squareplus_slope(x: Expr, b: float = 4) -> Expr:
    left = b / 2 / (x * x + b + abs(x) * quadratic_root(x, 1, b))
    return select(x < 0, left, 1 - left)


@_squareplus_slope.define_gradient
def _squareplus_slope_grad(dy: Expr, x: Expr, b: float) -> Expr:
    inverse = inverse_root(x, 1, b)
    return b / 2 * dy * inverse * inverse * inverse
