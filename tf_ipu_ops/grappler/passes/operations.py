"""Tells the compiler what a stock op in a loop does, so that the loop's own code can do it."""

from __future__ import annotations

import dataclasses
from typing import Any

from tf_ipu_ops.compiler import Advance, BoxMuller, ListAction, ListOperation, Operation, Update
from tf_ipu_ops.grappler.analysis.costs import VIEWS
from tf_ipu_ops.grappler.analysis.inference import is_invariant
from tf_ipu_ops.grappler.graph import Node, Output, TensorType, carried
from tf_ipu_ops.grappler.lowering import Declined, Lowering
from tf_ipu_ops.grappler.lowering.context import require
from tf_ipu_ops.grappler.lowering.shapes import INDEX_TYPES
from tf_ipu_ops.ir.formula import FormulaError
from tf_ipu_ops.ir.kernel import Access, Buffer, Kernel
from tf_ipu_ops.ir.views import View

_LIST_ACTIONS = {
    "TensorListGetItem": ListAction.GET,
    "TensorListGather": ListAction.GET,
    "TensorListSetItem": ListAction.SET,
    "TensorListPushBack": ListAction.PUSH,
    "TensorListPopBack": ListAction.POP,
}
_UPDATES = {"TensorScatterUpdate": Update.SCATTER, "XlaDynamicUpdateSlice": Update.SLICE}
_UNIFORM = ("StatelessRandomUniformV2", "StatelessRandomUniformIntV2")
AROUND_LOOPS = (*(f"TensorList{x}" for x in ("FromTensor", "Reserve", "Stack", "Length", "ElementShape")), "ZerosLike")
ON_PACKED_LISTS = (*_LIST_ACTIONS, *AROUND_LOOPS)
"""The shim's `lists.h` runs these on a list whose elements lie in one tensor."""


def of_stock_op(node: Node) -> Operation | None:
    if node.op in _LIST_ACTIONS:
        return _on_list(node, _LIST_ACTIONS[node.op])
    try:
        return _UPDATES.get(node.op) or _as_kernel(node)
    except (Declined, FormulaError):
        return None


def _on_list(node: Node, action: ListAction) -> ListOperation | None:
    if action in (ListAction.SET, ListAction.PUSH):
        grows = action == ListAction.PUSH or bool(node.attribute("resize_if_index_out_of_bounds"))
        is_scalar = action == ListAction.PUSH or node.inputs[1].type.shape == ()
        return ListOperation(action, grows=grows) if is_scalar else None
    shape, is_gather, named = node.types[-1].shape, node.op == "TensorListGather", node.inputs[-1]
    if shape is None or (action == ListAction.GET and node.inputs[1].type.shape != shape[:is_gather]):
        return None
    stated = None if (value := constant(named)) is None else value.tolist()
    is_whole = stated == list(shape[is_gather:])
    return ListOperation(action, gives_zeros=is_whole) if is_whole or stated == -1 or not is_gather else None


def constant(x: Output) -> Any:
    """Its value, if that is proven and no guess."""
    while x.node.op in ("Enter", "Switch", "Identity") or (x.node.op == "Merge" and is_invariant(x.node)):
        x = carried(x.node)
    return x.type.known if x.node.op == "Const" else None


def _as_kernel(node: Node) -> Kernel:
    """For one that has no kernel of its own, such as a view or a variable that is only passed on."""
    b = Lowering({})

    def view(x: Output) -> View:
        known = constant(x) if x.type.known is None else x.type.known
        return b.receive(x.type._replace(known=known if x.type.dtype in INDEX_TYPES else None), is_constant=False)

    if node.op == "Assert":
        require(node.inputs[0].type.shape == (), "its condition is not a scalar")
        b.check(b.map(lambda holds: ~holds, view(node.inputs[0])))
        return b.finish([], {})
    if node.op == "IpuDraw":
        stream, start = view(node.inputs[0]), View.new("uint64", (1,))
        b.add(
            Advance(
                (),
                (Access(stream.buffer, 1, ()),),
                (Access(start.buffer, 0, ()),),
                0,
                node.name,
                node.attribute("count"),
            )
        )
        counter = b.concat([start, stream.slice(0, 2, 1)], 0)
        return b.finish([stream.slice(0, 0, 1), counter, b.constant(node.types[2].known, "int32")], {})
    if node.op == "StatelessRandomNormalV2":
        require(node.types[0].dtype == "float32", "it is not float32")
        bits = dataclasses.replace(node, op="StatelessRandomUniformFullIntV2", types=[TensorType("uint32")])
        (words,) = b.lower(bits, view)
        numbers = Buffer("float32", words.buffer.size)
        b.add(BoxMuller((), (Access(words.buffer, 0, ()),), (Access(numbers, 0, ()),), 0, node.name))
        return b.finish([words._replace(buffer=numbers)], {})
    require(node.op in ("ReadVariableOp", *VIEWS, *_UNIFORM), "it has been refused a kernel")
    return b.finish(b.lower(node, view), b.assigned)
