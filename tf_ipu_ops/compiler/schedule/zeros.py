"""Proves which of a family's formulas are zero in the columns that its mask removes.

Zero times a NaN or an infinity is no zero. So each proof lists the values that must be finite, for the kernel to check.
"""

from __future__ import annotations

import math
from typing import Dict, Iterable, Optional

from tf_ipu_ops.compiler.schedule.families import Formulas
from tf_ipu_ops.ir import dtypes
from tf_ipu_ops.ir.formula import Expr, walk

Needs = Optional[Dict[Expr, None]]
"""The values that must be finite for something to hold, in order. None if that is not enough."""

_STAYING_FINITE = {"add", "sub", "mul", "neg", "abs", "cast", "maximum", "minimum", "tanh", "select"}


def prove_zeros(formulas: Formulas, vanished: Expr) -> dict[Expr, Needs]:
    """What each node needs to be zero wherever `vanished` is. Overflow of finite values is left aside."""
    zeros: dict[Expr, Needs] = {vanished: {}}
    finite: dict[Expr, Needs] = {vanished: {}}
    for node in walk([*formulas.values.values(), *formulas.along_rows.values()]):
        if node is not vanished:
            finite[node], zeros[node] = _finite_if(node, finite, formulas), _zero_if(node, zeros, finite, formulas)
    return zeros


def is_by_row(value: Expr, formulas: Formulas) -> bool:
    """Whether it is the same in all columns."""
    return not any(x.access.varies(x.rank - 1) for x in formulas.operands(value).values())


def _finite_if(node: Expr, finite: dict[Expr, Needs], formulas: Formulas) -> Needs:
    if node.dtype not in dtypes.FLOATS:
        return {}
    if node.op == "const":
        return {} if math.isfinite(node.value) else None
    if node.op == "input":
        buffer = formulas.views[node.value].buffer
        return {node: None} if buffer in formulas.products or buffer not in formulas.members else None
    if node.op == "div":
        return _all_of([finite[node.args[0]], _divides_if(node.args[1], formulas)])
    return _all_of(finite[arg] for arg in node.args) if node.op in _STAYING_FINITE else None


def _zero_if(node: Expr, zeros: dict[Expr, Needs], finite: dict[Expr, Needs], formulas: Formulas) -> Needs:
    if node.op == "const":
        return {} if node.value == 0 and node.dtype in dtypes.FLOATS else None
    if node.op == "mul":
        options = (_all_of([zeros[a], finite[b]]) for a, b in (node.args, node.args[::-1]))
        return next((needs for needs in options if needs is not None), None)
    if node.op == "div" and node.dtype in dtypes.FLOATS:
        return _all_of([zeros[node.args[0]], _divides_if(node.args[1], formulas)])
    if node.op in ("add", "sub", "neg", "cast"):
        return _all_of(zeros[arg] for arg in node.args)
    return _all_of(zeros[arg] for arg in node.args[1:]) if node.op == "select" else None


def _divides_if(divisor: Expr, formulas: Formulas) -> Needs:
    """What it needs to be neither zero nor NaN."""
    if divisor.op == "const":
        return {} if abs(divisor.value) > 0 else None
    return {1 / divisor: None} if is_by_row(divisor, formulas) else None


def _all_of(needs: Iterable[Needs]) -> Needs:
    listed = list(needs)
    return None if None in listed else {node: None for own in listed for node in own or ()}
