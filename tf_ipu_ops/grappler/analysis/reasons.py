"""Says why a node stays with TensorFlow: the root cause, and after a semicolon what the user can change, if anything.

A rule may write that advice into its reason. Otherwise each of `_REMEDIES` is tried on the node, and advised only if
the rule then accepts it.
"""

from __future__ import annotations

import dataclasses
from typing import Callable, Iterator, Sequence

import numpy as np

from tf_ipu_ops.grappler.analysis.costs import FREE_OPS
from tf_ipu_ops.grappler.analysis.inference import Analysis
from tf_ipu_ops.grappler.graph import Graph, Node, Output, TensorType
from tf_ipu_ops.grappler.lowering import RULES, Declined, Lowering
from tf_ipu_ops.grappler.lowering.shapes import INDEX_TYPES
from tf_ipu_ops.grappler.marks import MarkedNode
from tf_ipu_ops.grappler.record import Refusal
from tf_ipu_ops.ir import dtypes, sizes
from tf_ipu_ops.ir.formula import FormulaError

_WORKLESS_OPS = FREE_OPS | {"IdentityN"}
_SIZED_BY_VALUES = {
    f"{family}{kind}": f"the size of its result depends on its labels' values; {advice}"
    for family, kinds, advice in (
        ("Segment", ("Sum", "Mean", "Prod", "Max", "Min"), "the tf.math.unsorted_segment_* functions fuse"),
        ("SparseSegment", ("Sum", "Mean", "SqrtN"), "it fuses if it is given `num_segments`"),
    )
    for kind in kinds
}


def _with_fixed_sizes(x: TensorType) -> TensorType:
    if x.known is not None and x.known.dtype == object:
        x = x._replace(known=np.array([*map(sizes.estimate, x.known.flat)], object).reshape(x.known.shape))
    return x._replace(shape=x.shape and tuple(map(sizes.estimate, x.shape)))


def _in_float32(x: TensorType) -> TensorType:
    if x.dtype == "float32" or x.dtype not in dtypes.FLOATS:
        return x
    return TensorType("float32", x.shape, None if x.known is None else x.known.astype("float32"))


_REMEDIES: dict[str, Callable[[TensorType], TensorType]] = {
    "it fuses if its input's sizes are fixed": _with_fixed_sizes,
    "it fuses in float32": _in_float32,
}


def refused_nodes(graph: Graph, analysis: Analysis, package_ops_only: bool) -> Iterator[Refusal]:
    """One for each node that does some work and cannot be lowered."""
    roots = _Roots(analysis)
    for node in graph:
        if _is_refused(node, analysis) and (isinstance(node, MarkedNode) or not package_ops_only):
            yield Refusal(node.name, _reason(node, analysis, roots))


def refused_region(members: Sequence[Node], analysis: Analysis, reason: str) -> Iterator[Refusal]:
    """One for each working member of a region that is no kernel. It names the refused nodes that bound the region."""
    beside = (
        other
        for node in members
        for other in (
            *(x.node for x in node.inputs),
            *(user for i in range(len(node.types)) for user in analysis.consumers.get(node.output(i), ())),
        )
    )
    ops = sorted({other.op for other in beside if _is_refused(other, analysis)})
    if ops:
        reason = f"{reason}, with the neighbouring {', '.join(ops)} left to TensorFlow"
    return (Refusal(node.name, reason) for node in members if analysis.stages[node])


def _is_refused(node: Node, analysis: Analysis) -> bool:
    return node.op not in _WORKLESS_OPS and (node in analysis.refusals or node.op not in RULES or not node.on_host)


def _reason(node: Node, analysis: Analysis, roots: _Roots) -> str:
    if not node.on_host:
        return f"it runs on {node.device}, not on this process's CPU"
    if node.attribute("_XlaMustCompile"):
        return f"{analysis.refusals[node]}; without that, its ops can fuse"
    if node.op not in RULES:
        return _SIZED_BY_VALUES.get(node.op, f"there is no generated code for {node.op}")
    reason = analysis.refusals[node]
    unranked = next(filter(_has_no_rank, node.inputs), None)
    if unranked is not None:
        root = roots.of_rank(unranked)
        if root.op == "_Arg":
            return f"the rank of the argument {root.name} is unknown; give it a shape in the input signature"
        return f"the rank of the result of {root.name} ({root.op}) is unknown; give it one with tf.ensure_shape"
    if ";" in reason:
        return reason
    if node.attribute("data_format", "").startswith("NC"):
        return f"{reason}; put the channels last"
    unknown = next(filter(_is_unknown_index, reversed(node.inputs)), None)
    if "cannot be known" in reason and unknown is not None:
        root = roots.of_value(unknown)
        if root.op == "_Arg" and root.types[0].dtype in INDEX_TYPES and root.types[0].shape == ():
            return f"{reason}, as it comes from the argument {root.name}; pass a Python number instead of a tensor"
        source = f"the values of {root.name}" if root.op == "_Arg" else f"{root.name} ({root.op})"
        return f"{reason}, as it comes from {source}"
    advice = next((advice for advice, change in _REMEDIES.items() if _is_accepted(node, analysis, change)), None)
    return f"{reason}; {advice}" if advice else reason


def _has_no_rank(x: Output) -> bool:
    return x.type.shape is None and x.type.dtype in dtypes.ALL


def _is_unknown_index(x: Output) -> bool:
    return x.type.known is None and x.type.dtype in INDEX_TYPES


class _Roots:
    """Follows what is unknown about a tensor back to the node at which it starts."""

    def __init__(self, analysis: Analysis) -> None:
        self._lowered = analysis.stages
        self._of_rank: dict[Node, Node] = {}

    def of_rank(self, x: Output) -> Node:
        """Only through ops that would have passed a rank on."""
        path = {x.node: None}
        node = x.node
        while node not in self._of_rank and (node.op in RULES or node.op in _WORKLESS_OPS):
            source = next((y.node for y in node.inputs if _has_no_rank(y) and y.node not in path), None)
            if source is None:
                break
            node, path[source] = source, None
        root = self._of_rank.get(node, node)
        self._of_rank.update(dict.fromkeys(path, root))
        return root

    def of_value(self, x: Output) -> Node:
        node = x.node
        while node in self._lowered and node.op != "ReadVariableOp":
            source = next((y.node for y in node.inputs if y.type.known is None), None)
            if source is None:
                break
            node = source
        return node


def _is_accepted(node: Node, analysis: Analysis, change: Callable[[TensorType], TensorType]) -> bool:
    """Whether the node's rule accepts it once `change` has been made to its operands and results."""
    if all(change(x.type)[:2] == x.type[:2] and x.type.known is None for x in node.inputs):
        return False
    b = Lowering(analysis.consumers)
    changed = dataclasses.replace(node, types=list(map(change, node.types)))
    try:
        results = b.lower(changed, lambda x: b.receive(change(x.type), x.node in analysis.constants))
    except (Declined, FormulaError):
        return False
    return all(x.size != 0 for x in results)
