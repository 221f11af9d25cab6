"""Rewrites that replace one node by others. They run before fusion, which hides the nodes that they match."""

from __future__ import annotations

import dataclasses
import functools
from typing import Callable, Sequence

from tf_ipu_ops.grappler.graph import Graph, Node, Output
from tf_ipu_ops.grappler.marks import MarkedNode
from tf_ipu_ops.grappler.options import MANDATORY_PATTERNS, Options
from tf_ipu_ops.grappler.passes import grouped_convolution
from tf_ipu_ops.grappler.record import Record
from tf_ipu_ops.ir import dtypes


def _reciprocal_grad(graph: Graph, node: Node) -> Sequence[Node] | None:
    """ReciprocalGrad(y, dy) -> -(y * y) * dy, and 0 where dy is 0, as in TensorFlow's own kernel."""
    if node.op not in ("ReciprocalGrad", "InvGrad") or node.types[0].dtype not in dtypes.FLOATS:
        return None

    def primitive(op: str, *inputs: Output) -> Node:
        return node.derive(graph.unique_name(f"{node.name}/{op}"), op, inputs, node.types, T=node.dtype)

    y, dy = node.inputs
    square = primitive("Square", y)
    slope = primitive("Neg", square.output())
    return square, slope, dataclasses.replace(primitive("MulNoNan", slope.output(), dy), name=node.name)


_REWRITES: dict[str, Callable[[Graph, Node], Sequence[Node] | None]] = {
    "ReciprocalGrad": _reciprocal_grad,
    "DepthwiseConvolution": functools.partial(grouped_convolution.rewrite, depthwise=True),
    "GroupedConvolution": functools.partial(grouped_convolution.rewrite, depthwise=False),
}
"""Each returns the new nodes, the last of which takes the old one's place, or None if it does not match."""


def rewrite_patterns(graph: Graph, options: Options, record: Record) -> None:
    """The package's own gradient nodes carry their primitive ops with them, as their stock form."""
    replaced: dict[Node, Node] = {}
    for node in [node for node in graph if node.on_host]:
        applied = []
        if isinstance(node, MarkedNode) and node.table_name in options.patterns.intersection(MANDATORY_PATTERNS):
            node.is_pattern = True
            applied.append(node.table_name)
        for name, rewrite in _REWRITES.items():
            nodes = rewrite(graph, node) if name in options.patterns else None
            if nodes:
                graph.nodes += nodes[:-1]
                replaced[node] = nodes[-1]
                applied.append(name)
        for name in applied:
            record.patterns[name] = record.patterns.get(name, 0) + 1
    graph.substitute(replaced)
