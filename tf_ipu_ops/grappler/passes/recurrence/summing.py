"""Adds up a weight's gradient in the pieces in which a loop computes it, and assembles those once, afterwards.

A cell that uses a quarter of its kernel for each gate would otherwise pad four products with zeros in every iteration.
"""

from __future__ import annotations

from tf_ipu_ops.grappler.graph import Node, Output
from tf_ipu_ops.grappler.passes.recurrence.form import Loop, Variable, become
from tf_ipu_ops.ir import dtypes, sizes

_LINEAR = {
    **dict.fromkeys(("AddN", "Pack"), slice(None)),
    **dict.fromkeys(("Reshape", "Transpose", "Pad"), slice(1)),
    "ConcatV2": slice(-1),
    "StridedSliceGrad": slice(4, 5),
}
"""Ops that only place or add some of their operands, and which those are."""


def sums(loop: Loop) -> list[Variable]:
    """The variables to which the loop only adds, as TensorFlow does for a gradient."""
    users = loop.users()
    found = (v for v in loop.variables if v.following.node.op == "AddN" and v.types[0].dtype in dtypes.FLOATS)
    return [v for v in found if users[v.following] == [v] and users.get(v.output()) == [v.following.node]]


def sum_in_pieces(loop: Loop) -> None:
    for variable in sums(loop):
        total = variable.following.node
        terms = [x for x in total.inputs if x.node is not variable]
        if _is_linear(loop, total) and any(_is_linear(loop, x.node) for x in terms):
            loop.variables.remove(variable)
            inputs = [variable.first, *(_summed(loop, x) for x in terms)]
            become(variable.result, loop.repeat(total, inputs, is_member=False))


def _is_linear(loop: Loop, node: Node) -> bool:
    if node.op not in _LINEAR or node not in loop.members or node not in loop.proofs.cycles:
        return False
    terms = node.inputs[_LINEAR[node.op]]
    is_fixed = not sizes.symbols(size for x in terms for size in loop.proofs.shape(x) or ())
    return is_fixed and not any(x.node in loop.members for x in node.inputs if x not in terms)


def _summed(loop: Loop, term: Output) -> Output:
    """After the loop, the sum of `term` over its iterations."""
    node, dtype = term.node, term.type.dtype
    if _is_linear(loop, node):
        inputs = list(node.inputs)
        inputs[_LINEAR[node.op]] = [_summed(loop, x) for x in inputs[_LINEAR[node.op]]]
        return loop.repeat(node, inputs, is_member=False).output()
    zeros = loop.zeros(loop.proofs.types[term])
    return loop.carry(zeros, lambda x: loop.inside("AddN", [x, term], dtype, T=dtype, N=2).output()).result.output()
