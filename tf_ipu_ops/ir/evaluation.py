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


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{op: getattr(np, op) for op in ("abs", "add", "fmod", "maximum", "minimum", "floor", "ceil", "rint", "sqrt")},
    **{op: _wide(op) for op in (*TRANSCENDENTALS, "atan2") if op not in ("sigmoid", "erf", "erfc")},
    **{op: getattr(np, f"bitwise_{op}") for op in ("and", "or", "xor", "not")},
    **{"neg": np.negative, "sub": np.subtract, "mul": np.multiply, "div": _divide, "pow": _power},
    **{"lt": np.less, "le": np.less_equal, "eq": np.equal, "ne": np.not_equal},
    **{"shl": np.left_shift, "shr": np.right_shift, "copysign": np.copysign, "select": np.where},
    **{"erf": _each(math.erf), "erfc": _each(math.erfc), "fma": _each(_fused)},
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
