"""Vector mathematics: each primitive that is not one instruction, as an expression over those that are.

The code assumes fused multiply-add, rounding to nearest, and that subnormal operands and results are zero.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Sequence

from tf_ipu_ops.custom_ops.cpu.vecmath import arithmetic
from tf_ipu_ops.ir import dtypes
from tf_ipu_ops.ir.formula import Expr, rewrite

if TYPE_CHECKING:
    from tf_ipu_ops.custom_ops.cpu.target import Target


def expand(outputs: Sequence[Expr], target: Target) -> list[Expr]:
    """`outputs` in terms of the nodes that `emit` knows. What they share stays shared."""

    def lower(node: Expr) -> Expr:
        if node.op == "refined":
            return node.args[1]
        if node.op == "cast":
            return arithmetic.convert(node.args[0], node.dtype)
        if node.op in ("maximum", "minimum"):
            return arithmetic.extremum(node.args[0], node.args[1], greatest=node.op == "maximum")
        if node.dtype in dtypes.INTEGERS:
            return arithmetic.integer_power(*node.args) if node.op == "pow" else node
        if node.op == "fmod":
            return arithmetic.fmod(*node.args)
        return node

    return rewrite(outputs, lower)
