"""Rewrites the loops that step through tensor lists, such as a recurrent layer's and its gradient's."""

from __future__ import annotations

from typing import Mapping, Sequence

from tf_ipu_ops.grappler.analysis import nesting
from tf_ipu_ops.grappler.analysis.branches import Branch, find_branches
from tf_ipu_ops.grappler.analysis.inference import is_invariant
from tf_ipu_ops.grappler.analysis.proofs import Proofs
from tf_ipu_ops.grappler.analysis.waiting import may_block
from tf_ipu_ops.grappler.graph import CONTROL_FLOW, Graph, Node, Output
from tf_ipu_ops.grappler.lowering import Declined
from tf_ipu_ops.grappler.options import Options
from tf_ipu_ops.grappler.passes.recurrence import hoisting, saving, splitting, summing
from tf_ipu_ops.grappler.passes.recurrence.form import Loop
from tf_ipu_ops.grappler.passes.unrolling import READS
from tf_ipu_ops.grappler.record import Record


def rewrite_loops(graph: Graph, options: Options, record: Record) -> None:
    if not options.fuse or not any(node.op == "Enter" for node in graph):
        return
    where = find_branches(graph)
    plain = [nodes for nodes in _innermost_loops(graph, where) if _is_plain(nodes, graph, where)]
    if not plain:
        return
    order, consumers, parents = list(graph), graph.consumers(), graph.parents()
    proofs, owners = Proofs(consumers), {}
    for nodes in plain:
        loop = Loop(graph, proofs, nodes[0].attribute("frame_name"), nodes[0])
        owners.update(dict.fromkeys(nodes, loop))
    exits = {node for node in owners if node.op == "Exit"}
    for node in order:
        node.controls = {owners[before].done if before in exits else before: None for before in node.controls}
    for nodes in plain:
        owners[nodes[0]].read(nodes, is_nested=where[nodes[0]] != Branch((owners[nodes[0]].name,)))

    families: dict[Loop, list[Loop]] = {}
    ends = [i for i, node in enumerate(order) if node in exits or node.op == "TensorListStack"]
    for node in order[: ends[-1] + 1]:
        if node in exits and owners[node] not in families:
            _rewrite(owners[node], families, consumers)
        if node not in owners or (node in exits and node.op == "Identity"):
            proofs.visit(node)
    earlier = _earlier_loops(order, parents, owners)
    firsts = [loop for loop, family in families.items() if family[0] is loop]
    for first in firsts:
        abreast = sum(first not in earlier[other] and other not in earlier[first] for other in firsts)
        for loop in splitting.split(families[first], graph.threads // abreast, consumers):
            loop.write()
    graph.tidy()


def _earlier_loops(
    order: Sequence[Node], parents: Mapping[Node, Sequence[Node]], owners: Mapping[Node, Loop]
) -> dict[Loop, frozenset[Loop]]:
    """For each loop, the others that it waits for."""
    before: dict[Node, frozenset[Loop]] = {}
    for node in order:
        inherited = {before[parent] for parent in parents[node]}
        before[node] = frozenset([owners[node]] if node in owners else ()).union(*inherited)
    return {loop: before[node] - {loop} for node in order if (loop := owners.get(node))}


def _rewrite(loop: Loop, families: dict[Loop, list[Loop]], consumers: Mapping[Output, Sequence[Node]]) -> None:
    """Adds it to the family of the loop that it mirrors, or to a new one."""
    saving.drop_unread(loop, consumers)
    forward = next((other for other in families if saving.is_mirror(other, loop)), None)
    saved = forward and saving.Saving(forward, loop, consumers)
    if saved:
        saved.drop_invariants()
    loop.prove()
    hoisting.simplify(loop)
    if saved:
        saved.keep_least()
        summing.sum_in_pieces(loop)
    families[loop] = families[forward] if forward else []
    families[loop].append(loop)


def _innermost_loops(graph: Graph, where: Mapping[Node, Branch]) -> list[list[Node]]:
    loops: dict[tuple[str, ...], list[Node]] = {}
    for node in graph:
        loops.setdefault(where[node.inputs[0].node if node.op == "Exit" else node].loops, []).append(node)
    outer = {(), *(frames[:-1] for frames in loops)}
    return [nodes for frames, nodes in loops.items() if frames not in outer]


def _is_plain(nodes: Sequence[Node], graph: Graph, where: Mapping[Node, Branch]) -> bool:
    """Whether it has lists, and no branch, effect or wait, so that only the values that it gives can matter."""
    if not any(node.op.startswith("TensorList") for node in nodes):
        return False
    read = {x.node for node in nodes for x in node.inputs}
    for node in nodes:
        has_effect = may_block(node) or (node.stateful and node.op not in READS)
        if has_effect or not node.on_host or node.device != nodes[0].device or node.name in graph.required:
            return False
        if any(x.dtype.endswith("_ref") for x in node.types):
            return False
        if node.op != "Enter" and not all(before in read or _is_only_order(before) for before in node.controls):
            return False
    try:
        loop = nesting.nest(nodes)
    except Declined:
        return False
    exits = [node.inputs[0] for node in nodes if node.op == "Exit"]
    is_straight = all(isinstance(step, Node) for step in (*loop.head, *loop.body))
    advances = any(merge.types[0].dtype != "variant" and not is_invariant(merge) for merge in loop.merges)
    return is_straight and advances and len(set(exits)) == len(exits) > 0 and len(set(map(where.get, loop.merges))) == 1


def _is_only_order(node: Node) -> bool:
    """Whether nothing is lost if its loop does not wait for it, as an error would be."""
    while node.op == "Identity":
        node = node.inputs[0].node
    return node.op in (*CONTROL_FLOW, *READS, "NoOp", "Const")
