"""True derivatives to third order, by finite differences in as many digits as a point needs. Only mpmath and NumPy."""

from __future__ import annotations

import functools
import itertools
import math

import mpmath
import numpy as np

from tests.ops import accuracy, reference

ORDER = 3
_STEP_BITS = 70
_BEYOND_BITS = 2200  # An infinity or a pole is approached this closely, which puts even a square root out of float64.

_MAGNITUDES = (2.0**-100, 2.0**-40, 2.0**-10, 0.3125, 0.875, 1, 1.75, 2.5, 5, 14, 50, 100, 320, 2.0**15, 2.0**70)
POINTS = (0.0, *(sign * x for x in (*_MAGNITUDES, 2.0**126, 2.0**520, 2.0**1022, math.inf) for sign in (1, -1)))
"""Exact in every float type whose range holds them."""

PAIRS = tuple(itertools.product((-2.75, 0.4375, 1.625, 9.5), (-3.0, -0.625, 0.421875, 2.0)))


def _real(function, *xs):
    try:
        y = mpmath.mpmathify(function(reference.MPMATH, *xs))
    except (ZeroDivisionError, OverflowError):
        return None
    return y if isinstance(y, mpmath.mpf) and mpmath.isfinite(y) else None


def _one_sided(function, x, side):
    """Derivatives 1 to ORDER from one side of x, or None if the function is not real there."""
    with mpmath.workprec(4 * _BEYOND_BITS):
        near = mpmath.sign(x) * mpmath.ldexp(1, _BEYOND_BITS) if math.isinf(x) else mpmath.mpf(x)
        scale = -int(math.log2(abs(x))) if 0 < abs(x) < 1 else 0
        with mpmath.workprec(200):
            is_edge = abs(x) <= 1 and any(_real(function, near + d) is None for d in (0, 2.0**-150, -(2.0**-150)))
        if is_edge:
            near, scale = near + side * mpmath.ldexp(1, -_BEYOND_BITS), _BEYOND_BITS
    step_bits = scale + _STEP_BITS
    with mpmath.workprec((ORDER + 1) * step_bits + 2 * max(0, mpmath.mag(near)) + 64):
        step = side * mpmath.ldexp(1, -step_bits)
        ys = [_real(function, near + k * step) for k in range(1, ORDER + 2)]
        if any(y is None for y in ys):
            return None
        results = []
        for _ in range(ORDER):
            ys = [(b - a) / step for a, b in zip(ys, ys[1:])]
            results.append(reference.to_long_double(ys[0]))
        return np.array(results)


@functools.lru_cache(maxsize=None)
def _unary(label):
    """An array of derivatives by order and point. NaN where there is none: outside the domain, or at a corner."""
    function = reference.CASES[label].value
    columns = []
    for x in POINTS:
        sides = [_one_sided(function, x, side) for side in ((1, -1) if abs(x) < 8 else (1,))]
        sides = [side for side in sides if side is not None] or [np.full(ORDER, np.nan)]
        # +0 belongs to the right of a pole, and a derivative exists only if the lower ones do.
        agree = np.isclose(sides[0], sides[-1], 1e-9, 1e-15) | (np.abs(sides[0]) > np.finfo(np.float64).max)
        columns.append(np.where(np.logical_and.accumulate(agree), sides[0], np.nan))
    (values, _) = reference.evaluate(reference.CASES[label], [np.array(POINTS)], "float32")
    return np.where(np.isnan(values), np.nan, np.array(columns, np.longdouble).T)  # sin has no limit at infinity.


@functools.lru_cache(maxsize=None)
def _binary(label):
    """An array by derivative and pair, in the order of nested gradients: x, y, xx, xy, yx, yy, xxx, and so on."""
    function = reference.CASES[label].value

    @functools.lru_cache(maxsize=None)
    def partial(pair, counts):
        with mpmath.workprec(70):
            y = mpmath.diff(functools.partial(function, reference.MPMATH), pair, counts)
        return float(y) if mpmath.im(y) == 0 else np.nan

    paths = [path for order in range(1, ORDER + 1) for path in itertools.product((0, 1), repeat=order)]
    return np.array(
        [[partial(pair, (path.count(0), path.count(1))) for pair in PAIRS] for path in paths], np.longdouble
    )


def derivatives(label, dtype):
    """The points that `dtype` holds, one array an operand, and the true derivatives there, one array a derivative."""
    is_unary = reference.CASES[label].op.arity == 1
    points, true = (np.array([POINTS]), _unary(label)) if is_unary else (np.array(PAIRS).T, _binary(label))
    held = (accuracy.rounded(points, dtype) == points).all(axis=0)
    return list(points[:, held]), true[:, held]
