"""Cuts the graph into regions, each of which becomes one op.

Nodes get levels: odd ones for those that can be lowered, even ones for the rest. An edge never leads
to a lower level, and leads to a higher one unless both its ends can share a region. So no path leaves
the nodes of one level and returns to them, and regions are convex by construction.
"""

from __future__ import annotations

from typing import Collection, Hashable, Mapping, Sequence

from tf_ipu_ops.grappler.analysis.branches import Branch
from tf_ipu_ops.grappler.analysis.inference import Analysis
from tf_ipu_ops.grappler.analysis.waiting import Waits
from tf_ipu_ops.grappler.graph import Graph, Node

_SCALAR_BYTES = 64


def hoist_constants_controls(graph: Graph, analysis: Analysis) -> None:
    """Gives a constant's ordering edges to the nodes that use it, so that a kernel can copy its value."""
    for node in graph:
        if node in analysis.stages or node in analysis.constants:
            for parent in (*(x.node for x in node.inputs), *node.controls):
                if parent in analysis.constants:
                    node.controls.update({c: None for c in parent.controls if c not in analysis.constants})
        if node in analysis.stages:
            node.controls = {before: None for before in node.controls if before not in analysis.constants}


def find_regions(
    graph: Graph, analysis: Analysis, branches: Mapping[Node, Branch], enclosed: Collection[Node]
) -> list[list[Node]]:
    """Nodes that are `enclosed` in a loop's op run in turn anyway, so they need no link to share a region."""
    together = {node for node in enclosed if not branches[node].is_in_arm}
    idle = {node for node in enclosed if node.op in ("NoOp", "Identity", "NextIteration") or node in analysis.stages}
    waits = Waits(graph).groups(analysis.stages)
    kinds: dict[Node, Hashable] = {node: (node.device, branches[node], waits[node]) for node in analysis.stages}
    parents = graph.parents()
    for node in kinds:
        parents[node] = [parent for parent in parents[node] if parent not in analysis.constants]
    while True:
        levels = _levels(graph.nodes, parents, kinds, analysis, idle)
        regions = _connected(graph.nodes, parents, kinds, levels, together)
        # A kernel would have to copy a variable in order to hand it on, where TensorFlow only lends it.
        # Nor could it overwrite a tensor that it only checks and hands on.
        lent = [
            node
            for node, region in regions.items()
            if (node.op == "ReadVariableOp" or (node.op == "EnsureShape" and node.inputs[0].node not in kinds))
            and any(regions.get(user) is not region for user in analysis.consumers.get(node.output(), ()))
        ]
        if not lent:
            return list({id(region): region for region in regions.values()}.values())
        for node in lent:
            del kinds[node]


def _gap(before: Hashable, after: Hashable) -> int:
    """The least rise in level along an edge between nodes of these kinds. None is TensorFlow's own."""
    return 0 if before == after else 1 if before is None or after is None else 2


def _levels(
    nodes: Sequence[Node],
    parents: Mapping[Node, Sequence[Node]],
    kinds: Mapping[Node, Hashable],
    analysis: Analysis,
    idle: Collection[Node],
) -> dict[Node, int]:
    """As early as can be, and then as late as can be for nodes whose results are no smaller than what they need.

    The `idle` ones wait too, or a loop's ordering edges would keep its reads of variables apart from their users.
    """
    levels: dict[Node, int] = {}
    for node in nodes:
        kind = kinds.get(node)
        levels[node] = max((levels[p] + _gap(kinds.get(p), kind) for p in parents[node]), default=int(node in kinds))
    latest: dict[Node, int] = {}
    for node in reversed(nodes):
        kind = kinds.get(node)
        if node in latest and (node in idle or (kind is not None and node.types and _should_wait(node, analysis))):
            levels[node] = latest[node]
        for parent in parents[node]:
            limit = levels[node] - _gap(kinds.get(parent), kind)
            latest[parent] = min(limit, latest.get(parent, limit))
    return levels


def _should_wait(node: Node, analysis: Analysis) -> bool:
    held = {x for x in node.inputs if x.node.op not in ("_Arg", "ReadVariableOp") and x.node not in analysis.constants}
    made = sum(output.bytes for output in node.types)
    large = [x.type.bytes for x in held if x.type.bytes * 4 > made]
    return sum(large) <= made + _SCALAR_BYTES


def _connected(
    nodes: Sequence[Node],
    parents: Mapping[Node, Sequence[Node]],
    kinds: Mapping[Node, Hashable],
    levels: Mapping[Node, int],
    together: Collection[Node],
) -> dict[Node, list[Node]]:
    """For each node that can be lowered, its region's members, in order: those linked by edges or shared inputs."""
    neighbours: dict[Node, list[Node]] = {node: [] for node in kinds}
    first_readers: dict[Hashable, Node] = {}
    for node, kind in kinds.items():
        shared: list[Hashable] = [x for x in node.inputs if x.node.op != "Const" and x.type.shape]
        shared += [None] * (node in together)
        fellows = [first_readers.setdefault((x, kind, levels[node]), node) for x in shared]
        for other in (*parents[node], *fellows):
            if levels[other] == levels[node]:
                neighbours[node].append(other)
                neighbours[other].append(node)
    regions: dict[Node, list[Node]] = {}
    for node in (node for node in nodes if node in kinds):
        region, pending = regions.get(node, []), [node]
        while pending:
            member = pending.pop()
            if member not in regions:
                regions[member] = region
                pending.extend(neighbours[member])
        region.append(node)
    return regions
