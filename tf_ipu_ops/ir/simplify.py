"""Exact simplifications: constants are folded, and operations that change nothing are dropped."""

from __future__ import annotations

import operator
from typing import Any, Callable

import numpy as np

from tf_ipu_ops.ir.formula import Expr, const

_FOLDS: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("neg", "abs", "add", "sub", "mul", "lt", "le", "eq", "ne")},
    "div": operator.truediv,
}


def is_constant(node: Expr, value: float) -> bool:
    return node.op == "const" and node.value == value


def simplify(node: Expr) -> Expr:
    """A rule for `formula.rewrite`. The result has the same value for every input, NaN and infinity included."""
    op, args = node.op, node.args
    if op in _FOLDS and all(arg.op == "const" and arg.dtype in ("float32", "float64") for arg in args):
        with np.errstate(all="ignore"):
            return const(_FOLDS[op](*(np.dtype(arg.dtype).type(arg.value) for arg in args)).item(), node.dtype)
    if op == "select":
        condition, if_true, if_false = args
        if condition.op == "const" or if_true is if_false:
            return if_true if condition.value else if_false
    if op in ("and", "or") and node.dtype == "bool":
        for a, b in (args, args[::-1]):
            if a.op == "const" or a is b:
                return a if a.value == (op == "or") else b
    if op in ("neg", "not") and args[0].op == op:
        return args[0].args[0]
    if op in ("mul", "div") and is_constant(args[1], 1):
        return args[0]
    if op == "mul" and is_constant(args[0], 1):
        return args[1]
    return node
