"""Formulas on NumPy arrays. Arithmetic is rounded as in generated code, and the functions are NumPy's."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any, Callable, Sequence

import numpy as np

from tf_ipu_ops.ir import dtypes
from tf_ipu_ops.ir.formula import Expr, walk
from tf_ipu_ops.ir.primitives import TRANSCENDENTALS


def _divide(x: Any, y: Any) -> Any:
    if x.dtype.kind == "f":
        return x / y
    y = np.where(y == 0, np.ones_like(y), y)
    return (x - np.fmod(x, y)) // y


def _power(x: Any, y: Any) -> Any:
    if x.dtype.kind == "f":
        return x**y
    return x.astype(np.uint64) ** y.astype(f"uint{8 * y.itemsize}").astype(np.uint64)


def _fused(x: float, y: float, z: float) -> float:
    plain = x * y + z
    return float(Fraction(x) * Fraction(y) + Fraction(z)) if math.isfinite(plain) and x * y != 0 else plain


def _each(function: Callable[..., float]) -> Callable[..., Any]:
    return lambda *arrays: np.vectorize(function, otypes=[float])(*(x.astype(float).astype(object) for x in arrays))


def _wide(name: str) -> Callable[..., Any]:
    function = getattr(np, f"arc{name[1:]}" if name.startswith("a") else name)
    return lambda *arrays: function(*(x.astype(float) for x in arrays))


def _digamma(given: Any) -> Any:
    """The asymptotic series, 40 steps further on."""
    x = given.astype(np.longdouble)
    a, turn = np.where(x <= 0, 1 - x, x), x - np.rint(x)
    far, pi = a + 40, np.arccos(np.longdouble(-1))
    series = np.polyval([1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12, 0], far**-2)
    result = np.log(far) - 0.5 / far - series - sum(1 / (a + step) for step in range(40))
    return np.select([x == 0, (x < 0) & (turn == 0), x < 0], [-np.inf, np.nan, result - pi / np.tan(pi * turn)], result)


def _lgamma(x: float) -> float:
    if x <= 0 and (x.is_integer() or math.isinf(x)):
        return math.inf
    return math.log(abs(math.gamma(x))) if 1e-300 < abs(x) < 100 else math.lgamma(x) if x < 1e305 else x * x


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{op: getattr(np, op) for op in ("abs", "add", "fmod", "maximum", "minimum", "floor", "ceil", "rint", "sqrt")},
    **{op: _wide(op) for op in (*TRANSCENDENTALS, "atan2") if op not in ("sigmoid", "erf", "erfc")},
    **{op: getattr(np, f"bitwise_{op}") for op in ("and", "or", "xor", "not")},
    **{"neg": np.negative, "sub": np.subtract, "mul": np.multiply, "div": _divide, "pow": _power},
    **{"lt": np.less, "le": np.less_equal, "eq": np.equal, "ne": np.not_equal},
    **{"shl": np.left_shift, "shr": np.right_shift, "copysign": np.copysign, "select": np.where},
    **{"erf": _each(math.erf), "erfc": _each(math.erfc), "fma": _each(_fused)},
    **{"lgamma": _each(_lgamma), "digamma": _digamma},
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x.astype(float))),
    "refined": lambda plain, precise: precise,
    "cast": lambda x: x,
}


def scalar(value: float, dtype: str) -> Any:
    """Floats round to `dtype`, and integers wrap."""
    return np.array(int(value) % 2**64 if dtype in dtypes.INTEGERS else value).astype(dtype)


def evaluate(values: Sequence[Expr], inputs: Sequence[Any]) -> list[Any]:
    """`inputs` are arrays that broadcast against each other."""
    found: dict[Expr, Any] = {}
    with np.errstate(all="ignore"):
        for node in walk(values):
            if node.op in ("input", "const"):
                result = inputs[node.value] if node.op == "input" else scalar(node.value, node.dtype)
            elif node.op == "bitcast":
                result = found[node.args[0]].view(node.dtype)
            else:
                result = FUNCTIONS[node.op](*(found[arg] for arg in node.args))
            found[node] = np.asarray(result).astype(node.dtype, copy=False)
    return [found[value] for value in values]
