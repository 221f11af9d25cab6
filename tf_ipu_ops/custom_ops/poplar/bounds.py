"""The range of a float32 expression while one of its nodes stays within an interval."""

from __future__ import annotations

import itertools
from typing import Any, Callable, Tuple

import numpy as np

from tf_ipu_ops.ir.formula import Expr, walk

Interval = Tuple[float, float]

# Each takes its extremes where its operands take theirs, or at an operand of 0.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("abs", "add", "ceil", "exp", "expm1", "floor", "log", "log1p")},
    **{name: getattr(np, name) for name in ("sqrt", "tanh", "maximum", "minimum", "fmax", "fmin")},
    "neg": np.negative,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "sigmoid": lambda x: 0.5 + 0.5 * np.tanh(x / 2),
}


def finite_bounds(y: Expr, x: Expr, interval: Interval) -> Interval | None:
    """Bounds on `y` for `x` in `interval`, or None unless `y` is sure to be finite there and to depend on `x` alone."""
    known = {x: interval}
    for node in walk([y]):
        if node is x or node.dtype != "float32":
            continue
        with np.errstate(all="ignore"):
            if node.op == "const":
                values = [np.float32(node.value)]
            elif node.op in _FUNCTIONS and all(arg in known for arg in node.args):
                corners = itertools.product(*(_corners(*known[arg]) for arg in node.args))
                values = [_FUNCTIONS[node.op](*corner) for corner in corners]
            else:
                continue
        if np.isfinite(values).all():
            known[node] = float(min(values)), float(max(values))
    return known.get(y)


def _corners(low: float, high: float) -> Any:
    return np.array([low, high, 0] if low < 0 < high else [low, high], np.float32)
