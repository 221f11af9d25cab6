"""The primitives that popops lacks, or defines otherwise, in terms of those that it has. All take float32."""

from __future__ import annotations

import functools
import math
from typing import Callable, Sequence

from tf_ipu_ops.ir.formula import Expr, apply, const, select

_LARGE = 2.0**13  # From here on, x² ± 1 rounds to x².

# exp(x²) erfc(x) is their quotient, within 6.6e-9 relative on [0, 10.5]: a minimax fit by reweighted least squares.
_ERFC_NUMERATOR = (1, 1.23966478, 0.732812362, 0.229751135, 0.0328897801)
_ERFC_DENOMINATOR = (1, 2.36804436, 2.40485613, 1.32760431, 0.407248646, 0.0582949574)
_ERFC_UNDERFLOW = 10.5


def _polynomial(coefficients: Sequence[float], x: Expr) -> Expr:
    *lower, highest = coefficients
    return functools.reduce(lambda total, c: total * x + c, reversed(lower), const(highest, x.dtype))


def _sign(x: Expr) -> Expr:
    """-1 below 0, else 1. Multiplying by it keeps the other factor once in the tree, where a select has it twice."""
    return select(x < 0, const(-1, x.dtype), 1)


def _erfc(x: Expr) -> Expr:
    a = abs(x)
    tail = apply("exp", -(a * a)) * (_polynomial(_ERFC_NUMERATOR, a) / _polynomial(_ERFC_DENOMINATOR, a))
    return select(a > _ERFC_UNDERFLOW, 0, tail) * _sign(x) + (1 - _sign(x))


def _cosh(x: Expr) -> Expr:
    root = apply("exp", x * 0.5)  # exp(x) overflows before cosh(x) does.
    return root * 0.5 * root + 0.5 / root / root


def _asinh(x: Expr) -> Expr:
    a = abs(x)
    small = apply("log1p", a + x * x / (apply("sqrt", x * x + 1) + 1))
    return select(a > _LARGE, apply("log", a) + math.log(2), small) * _sign(x)


def _acosh(x: Expr) -> Expr:
    small = apply("log1p", x - 1 + apply("sqrt", x - 1) * apply("sqrt", x + 1))
    return select(x > _LARGE, apply("log", x) + math.log(2), small)


def _rint(x: Expr) -> Expr:
    """NEARBY_INT is missing before SDK 3.3, and ROUND sends ties away from zero."""
    below = apply("floor", x)
    is_odd = apply("floor", below * 0.5) * 2 != below
    return select((x - below > 0.5) | ((x - below == 0.5) & is_odd), apply("ceil", x), below)


def _extreme(x: Expr, y: Expr, beats: Callable[[Expr, Expr], Expr]) -> Expr:
    """The one of `x` and `y` that beats the other, or NaN if either is. popops's Max and Min drop NaN."""
    if x.op == "const":
        x, y = y, x
    is_number = y.op == "const" and not math.isnan(y.value)
    return select(beats(y, x) if is_number else beats(y, x) | (y != y), y, x)


def _pow(x: Expr, y: Expr) -> Expr:
    """The constant powers that cheaper ops give with the same special values."""
    cheap = {1: x, 2: x * x, -1: 1 / x}
    return cheap[y.value] if y.op == "const" and y.value in cheap else x**y


EXPANSIONS: dict[str, Callable[..., Expr]] = {
    "erfc": _erfc,
    "acos": lambda x: apply("atan2", apply("sqrt", (1 - x) * (1 + x)), x),
    "atan": lambda x: apply("atan2", x, 1),
    "sinh": lambda x: apply("tanh", x) * _cosh(x),
    "cosh": _cosh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": lambda x: (apply("log1p", x) - apply("log1p", -x)) * 0.5,
    "rint": _rint,
    "pow": _pow,
}

COMPARING_EXTREMES: dict[str, Callable[..., Expr]] = {
    "maximum": functools.partial(_extreme, beats=Expr.__gt__),
    "minimum": functools.partial(_extreme, beats=Expr.__lt__),
}
"""For a codelet that works on one element at a time anyway."""
