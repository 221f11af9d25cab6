"""Elementwise ops: TensorFlow's own, and the package's."""

from __future__ import annotations

from typing import Callable

from tf_ipu_ops.grappler import marks
from tf_ipu_ops.grappler.graph import Node
from tf_ipu_ops.grappler.lowering import shapes
from tf_ipu_ops.grappler.lowering.context import Lowering, broadcastable, equal, require, rule
from tf_ipu_ops.grappler.stock_formulas import CPU_OPS
from tf_ipu_ops.ir import dtypes
from tf_ipu_ops.ir.formula import Expr, const, rewrite, walk
from tf_ipu_ops.ir.simplify import simplify
from tf_ipu_ops.ir.views import View


@rule(*CPU_OPS, *shapes.ARITHMETIC)
def stock(b: Lowering, node: Node, *operands: View) -> View:
    broadcastable(*(x.shape for x in operands))
    op = CPU_OPS.get(node.op)
    if op and not op.broadcasts:
        for x in operands[1:]:
            equal(x.shape, operands[0].shape)
    folded = shapes.fold(b, node, operands)
    if folded:
        return folded
    dtype = operands[-1].dtype
    require(op and dtype in op.dtypes, f"{node.op} has no generated code for {dtype}")
    require(node.types[0].dtype in dtypes.ALL and not node.attribute("Truncate"), "that cast has no generated code")
    assert op is not None
    can_raise = op.rejects is not None and dtype in dtypes.INTEGERS
    if op.rejects and can_raise:
        last = operands[-1]
        if not last.buffer.is_constant or any(map(op.rejects, last.buffer.known.tolist())):
            b.check(b.map(op.rejects, last))
    return _map(b, lambda *scalars: op(node.attribute, *scalars), operands, specialize=node.op == "Pow" or can_raise)


@rule("BiasAdd")
def bias_add(b: Lowering, node: Node, x: View, bias: View) -> View:
    require(x.rank >= 2 and node.attribute("data_format", "NHWC") == "NHWC", "its channels are not last")
    equal(x.shape[-1:], bias.shape)
    return b.map(lambda *scalars: CPU_OPS["AddV2"](node.attribute, *scalars), x, bias)


@rule(marks.PACKAGE_OP)
def package_op(b: Lowering, node: marks.MarkedNode, *operands: View) -> View:
    broadcastable(*(x.shape for x in operands))
    steps = walk(node.formula.outputs)
    if operands[0].dtype in dtypes.INTEGERS and any(step.op == "pow" for step in steps):
        b.check(b.map(lambda exponent: exponent < 0, operands[-1]))
    return _map(b, lambda *scalars: node.formula(*scalars)[0], operands, specialize=node.table_name.startswith("Pow"))


def _map(b: Lowering, formula: Callable[..., Expr], operands: tuple[View, ...], specialize: bool) -> View:
    """To `specialize` is to write a constant last operand into the code, where powers and quotients become products."""
    last = operands[-1]
    if not (specialize and last.buffer.is_constant and last.buffer.size == 1):
        return b.map(formula, *operands)
    exponent = const(last.buffer.known.tolist()[0], last.dtype)
    return b.map(lambda *scalars: rewrite([formula(*scalars[:-1], exponent)], simplify)[0], *operands)
