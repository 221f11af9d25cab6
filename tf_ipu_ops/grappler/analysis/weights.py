"""Finds the weights that a function only reads, whose packed forms are worth keeping from call to call."""

from __future__ import annotations

from tf_ipu_ops.grappler.analysis.inference import is_invariant
from tf_ipu_ops.grappler.graph import CONTROL_FLOW, Graph, Output, carried

_PASS_ON = (*CONTROL_FLOW, "Identity")
_READERS = ("ReadVariableOp", "VariableShape", "ResourceGather", *_PASS_ON)


class Weights:
    """A wrong answer costs time and never a value: the shim looks whether each weight has changed."""

    def __init__(self, graph: Graph) -> None:
        users = (node for node in graph if node.op not in _READERS)
        self._changed = {_source(x) for node in users for x in node.inputs if x.type.dtype == "resource"}

    def __contains__(self, x: Output) -> bool:
        """`x` is a tensor or a variable's handle."""
        x = _source(x)
        if x.node.op == "ReadVariableOp":
            return x.node.inputs[0] in self
        return x.node.op == "Const" or (x.type.dtype == "resource" and x not in self._changed)


def _source(x: Output) -> Output:
    while x.node.op in _PASS_ON and (x.node.op != "Merge" or x.type.dtype == "resource" or is_invariant(x.node)):
        x = carried(x.node)
    return x
