"""Estimates of work: whether a region is worth a kernel, and how much of a graph no kernel takes."""

from __future__ import annotations

from typing import Container, Mapping, Sequence

from tf_ipu_ops.grappler.analysis.inference import Analysis
from tf_ipu_ops.grappler.graph import CONTROL_FLOW, Graph, Node, Output
from tf_ipu_ops.grappler.lowering.context import require
from tf_ipu_ops.grappler.marks import MarkedNode
from tf_ipu_ops.ir.kernel import Contraction

FREE_OPS = frozenset({"_Arg", "_Retval", "Const", "Identity", "NoOp", "ReadVariableOp", *CONTROL_FLOW})
VIEWS = ("Reshape", "ExpandDims", "Squeeze", "EnsureShape", "StopGradient", "VariableShape")
_HEAVY_COST = 8
"""From this many instructions an element, generated code beats TensorFlow's even for a single op."""
_FEWEST_SCALAR_OPS = 4
"""TensorFlow runs fewer in less time than a kernel takes to start."""


def require_gain(members: Sequence[Node], analysis: Analysis, is_enclosed: bool) -> None:
    """In a loop that `is_enclosed` in one op, any kernel starts sooner than a stock op does."""
    working = [node for node in members if analysis.stages[node]]
    stages = [stage for node in working for stage in analysis.stages[node]]
    if any(isinstance(node, MarkedNode) for node in working):
        return
    if is_enclosed and any(node.op not in VIEWS and node.op not in FREE_OPS for node in members):
        return
    if len(working) < 2:
        is_heavy = any(stage.cost >= _HEAVY_COST or isinstance(stage, Contraction) for stage in stages)
        require(is_heavy, "there is nothing beside it to fuse it with")
    else:
        require(len(working) >= _FEWEST_SCALAR_OPS or any(stage.loops for stage in stages), "it is too small to gain")


def stock_share(graph: Graph, analysis: Analysis, fused: Container[Node]) -> float:
    """A tensor of unknown rank counts as much as the largest that it is made from."""
    measures: dict[Output, int] = {}
    for node in graph:
        largest = max((measures.get(x, 0) for x in node.inputs), default=0)
        measures.update({node.output(i): largest if x.shape is None else x.bytes for i, x in enumerate(node.types)})
    work = {node: analysis.cycles[node] if node in analysis.stages else _stock_cycles(node, measures) for node in graph}
    return sum(cycles for node, cycles in work.items() if node not in fused) / max(1, sum(work.values()))


def _stock_cycles(node: Node, measures: Mapping[Output, int]) -> float:
    """A product does as many multiplications as the geometric mean of its three matrices implies."""
    if node.op in FREE_OPS:
        return 0
    outputs = [measures[node.output(i)] for i in range(len(node.types))]
    elements = sorted(size / 4 for size in (*(measures[x] for x in node.inputs), *outputs))
    if len(elements) >= 3 and any(word in node.op for word in ("MatMul", "Einsum", "Conv")):
        return float((elements[-1] * elements[-2] * elements[-3]) ** 0.5 / 16)
    return sum(outputs) / 8
