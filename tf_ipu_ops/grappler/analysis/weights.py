"""Finds the weights that a function only reads, whose packed forms are worth keeping from call to call."""

from __future__ import annotations

from typing import Mapping

from tf_ipu_ops.grappler.analysis.branches import Branch
from tf_ipu_ops.grappler.analysis.inference import is_invariant, list_origin
from tf_ipu_ops.grappler.graph import CONTROL_FLOW, Graph, Node, Output, carried

_PASS_ON = (*CONTROL_FLOW, "Identity")
_READERS = ("ReadVariableOp", "VariableShape", "ResourceGather", *_PASS_ON)


class Weights:
    """A wrong answer costs time and never a value: the shim looks whether each weight has changed."""

    def __init__(self, graph: Graph, branches: Mapping[Node, Branch]) -> None:
        users = (node for node in graph if node.op not in _READERS)
        changes = [(_source(x), node) for node in users for x in node.inputs if x.type.dtype == "resource"]
        self._changed = {handle for handle, _ in changes}
        self._changed_in_loops = {handle for handle, node in changes if branches[node].loops}
        self._gathered = {_source(node.inputs[0]) for node in graph if node.op.startswith("ResourceGather")}
        self._pushed = {
            list_origin(node.inputs[0]): node.inputs[1] for node in graph if node.op == "TensorListPushBack"
        }

    def __contains__(self, x: Output) -> bool:
        """`x` is a tensor or a variable's handle."""
        x = _source(x)
        if x.node.op == "ReadVariableOp":
            return x.node.inputs[0] in self
        return x.node.op == "Const" or (x.type.dtype == "resource" and x not in self._changed)

    def is_gathered(self, x: Output) -> bool:
        """Once TensorFlow has gathered from a variable, there is no telling whether it has changed."""
        x = _source(x)
        return (_source(x.node.inputs[0]) if x.node.op == "ReadVariableOp" else x) in self._gathered

    def is_so_only_in_loop(self, x: Output) -> bool:
        """Whether `x` is no weight, but is the same in all iterations of the innermost loop around it."""
        return x not in self and self._is_invariant(x)

    def _is_invariant(self, x: Output, may_pop: bool = True) -> bool:
        if x.type.dtype == "resource":
            return _source(x) not in self._changed_in_loops
        while x.node.op in ("Switch", "_SwitchN", "Identity"):
            x = x.node.inputs[0]
        node = x.node
        if node.op == "TensorListPopBack" and may_pop:  # A gradient's loop is handed the weights of each iteration.
            pushed = self._pushed.get(list_origin(node.inputs[0]))
            return pushed is not None and self._is_invariant(pushed, may_pop=False)
        if node.op == "ReadVariableOp":
            return self._is_invariant(node.inputs[0])
        return node.op == "Enter" or (node.op == "Merge" and is_invariant(node))


def _source(x: Output) -> Output:
    while x.node.op in _PASS_ON and (x.node.op != "Merge" or x.type.dtype == "resource" or is_invariant(x.node)):
        x = carried(x.node)
    return x
