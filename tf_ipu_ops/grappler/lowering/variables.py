"""Reads and updates of resource variables. A kernel stores only the last value that each is given."""

from __future__ import annotations

import operator
from typing import Sequence

from tf_ipu_ops.grappler.graph import Node, Output, variable_shape
from tf_ipu_ops.grappler.lowering.context import Lowering, require, rule
from tf_ipu_ops.grappler.stock_formulas import StockOp
from tf_ipu_ops.ir import dtypes
from tf_ipu_ops.ir.views import View

_UPDATES = {"AssignAddVariableOp": StockOp(operator.add), "AssignSubVariableOp": StockOp(operator.sub)}


@rule("ReadVariableOp")
def read(b: Lowering, node: Node, handle: Output) -> View:
    return b.variable(handle, node.types[0].dtype, node.types[0].shape)


@rule("VariableShape")
def shape(b: Lowering, node: Node, handle: Output) -> View:
    declared = variable_shape(handle)
    require(declared is not None, "the variable's shape can change")
    return b.constant(declared, node.types[0].dtype)


@rule("AssignVariableOp", *_UPDATES)
def assign(b: Lowering, node: Node, handle: Output, value: View) -> Sequence[View]:
    old = b.variable(handle, value.dtype, value.shape)
    if node.op in _UPDATES:
        require(value.dtype in dtypes.NUMBERS, "it adds to a variable that holds no numbers")
        value = b.map(lambda *operands: _UPDATES[node.op](node.attribute, *operands), old, value)
    b.assigned[b.handles[handle].buffer] = value
    return ()


@rule("NoOp")
def order_only(b: Lowering, node: Node) -> Sequence[View]:
    return ()
