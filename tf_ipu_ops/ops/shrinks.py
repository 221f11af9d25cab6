"""Activations that pull small values to zero."""

from __future__ import annotations

import functools
from typing import Iterable

from numpy.polynomial import Polynomial

from tf_ipu_ops.ir.formula import Expr, const, select
from tf_ipu_ops.ops.exponential import exp
from tf_ipu_ops.ops.hyperbolic import tanh
from tf_ipu_ops.ops.precision import fma, refined
from tf_ipu_ops.ops.table import define

_NEAR_ZERO = 1.125
_LAST_DENOMINATOR = {"float32": 11, "float64": 21}  # Enough of the continued fraction for |x| < _NEAR_ZERO.


@define()
def shrink(x: Expr, lambd: float = 0.5, bias: float = 0.0) -> Expr:
    """x - bias if x > lambd, x + bias if x < -lambd, else 0"""
    moved = select(x > lambd, x - bias, x + bias) if bias else x
    return select(abs(x) <= lambd, 0, moved)


@define()
def hard_shrink(x: Expr, threshold: float = 0.5) -> Expr:
    """x if |x| > threshold, else 0"""
    return shrink(x, threshold)


@define()
def soft_shrink(x: Expr, threshold: float = 0.5) -> Expr:
    """sign(x) max(|x| - threshold, 0)"""
    return shrink(x, threshold, threshold)


@define()
def tanh_shrink(x: Expr) -> Expr:
    """x - tanh x"""
    far = abs(x) - 1 + 2 * _decay(x) / (1 + _decay(x))
    return select(abs(x) < _NEAR_ZERO, _small_tanh_shrink(x), refined(x - tanh(x), select(x < 0, -far, far)))


@tanh_shrink.define_gradient
def _tanh_shrink_grad(dy: Expr, x: Expr) -> Expr:
    # Squaring doubles the error of tanh x, so near zero it is kept as a pair.
    high = x - _small_tanh_shrink(x)
    low = (x - high) - _small_tanh_shrink(x)
    decay = _decay(x)
    far = 1 - 4 * decay / fma(decay, decay + 2, 1)
    return dy * refined(tanh(x) * tanh(x), select(abs(x) < _NEAR_ZERO, fma(high, high, 2 * high * low), far))


def _decay(x: Expr) -> Expr:
    return exp(-2 * abs(x))


def _small_tanh_shrink(x: Expr) -> Expr:
    """x - tanh x without cancellation, from Lambert's tanh x = x / (1 + z / (3 + z / (5 + ...))) with z = x²."""
    z = x * x
    top, bottom = Polynomial([0]), Polynomial([1])  # z / (5 + ...) as one fraction, to spare divisions.
    for odd in range(_LAST_DENOMINATOR[x.dtype], 3, -2):
        top, bottom = Polynomial([0, 1]) * bottom, odd * bottom + top
    return x * z / (3 + (z + z * _horner(z, top.coef[1:]) / _horner(z, bottom.coef)))


def _horner(z: Expr, coefficients: Iterable[float]) -> Expr:
    *lower, highest = coefficients
    return functools.reduce(lambda rest, c: rest * z + float(c), reversed(lower), const(highest, z.dtype))
