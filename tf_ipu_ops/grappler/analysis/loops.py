"""Chooses the loops that run as one op, and says why the others stay with TensorFlow's executor."""

from __future__ import annotations

import re
from typing import Callable, Mapping, NamedTuple, Sequence

from tf_ipu_ops import compat
from tf_ipu_ops.grappler.analysis import nesting
from tf_ipu_ops.grappler.analysis.branches import Branch
from tf_ipu_ops.grappler.analysis.waiting import Waits, may_block
from tf_ipu_ops.grappler.graph import CONTROL_FLOW, Graph, Node, TensorType
from tf_ipu_ops.grappler.lowering import RULES
from tf_ipu_ops.grappler.lowering.context import Declined, require
from tf_ipu_ops.grappler.marks import PACKAGE_OP
from tf_ipu_ops.grappler.record import Refusal
from tf_ipu_ops.ir import dtypes, sizes

_PASSING = re.compile(r"TensorList\w+|EmptyTensorList|Optional\w+|Const|NoOp|Identity(N)?|ReadVariableOp")
"""These do no arithmetic."""
_LIGHT = re.compile(
    r"\w*(Scatter|Gather|Slice|Stitch|Variable)\w*|Rng\w+|Assert|CheckNumerics(V2)?|Print(V2)?|StringFormat|Bitcast"
    r"|EnsureShape|Where|Matrix(Band|Diag|SetDiag)\w*"
)
"""Like most ops that have a rule, these take about as long as reading their operands."""
_PRODUCTS = re.compile("MatMul|Einsum")
_FOR_ONEDNN = re.compile("Conv|Pool|BatchNorm|LRN|Quantiz")
"""TensorFlow puts other kernels in their place, and its own lack some of their forms."""
_SMALL_BYTES = 2048
"""An op of unknown cost is taken to be quick if no operand or result is larger."""


class Enclosure(NamedTuple):
    name: str
    nodes: list[Node]
    """With its entries, its exits and all that is nested in it."""
    loop: nesting.Loop
    is_outermost: bool


def choose(
    graph: Graph, branches: Mapping[Node, Branch], is_fused: Callable[[Node], bool]
) -> tuple[list[Enclosure], list[Refusal]]:
    """Where a loop is refused, those inside it are tried. A refusal stands, as fusion can hide its cause."""
    chosen: list[Enclosure] = []
    refusals: list[Refusal] = []
    frames = {node: branches[node.inputs[0].node if node.op == "Exit" else node].loops for node in graph}
    pending = [(0, [node for node in graph if frames[node]])]
    waits = Waits(graph) if pending[0][1] else None
    while pending and waits:
        depth, around = pending.pop()
        loops: dict[str, list[Node]] = {}
        for node in around:
            if len(frames[node]) > depth:
                loops.setdefault(frames[node][depth], []).append(node)
        for name, nodes in loops.items():
            try:
                require(name not in graph.refused_loops, graph.refused_loops.get(name, ""))
                own = [node for node in nodes if len(frames[node]) == depth + 1]
                for node in nodes:
                    _require_runnable(node, own, is_fused(node))
                _require_no_new_wait(own, nodes, waits)
                chosen.append(Enclosure(name, nodes, nesting.nest(nodes), depth == 0))
            except Declined as refusal:
                graph.refused_loops[name] = str(refusal)
                refusals.append(Refusal(name, f"TensorFlow runs the loop, as {refusal}"))
                pending.append((depth + 1, nodes))
    return chosen, refusals


def _require_runnable(node: Node, own: Sequence[Node], is_fused: bool) -> None:
    """`own` are the loop's nodes that are in no inner loop."""
    label, device = f"{node.name} ({node.op})", own[0].device
    require(node.on_host, f"{label} runs on {node.device}; place the whole loop on this process's CPU")
    require(node.device == device, f"{label} runs on {node.device} and its loop on {device}; use one device")
    if is_fused or node.op in CONTROL_FLOW:
        return
    tensors = [*(x.type for x in node.inputs), *node.types]
    require(not any(x.dtype.endswith("_ref") for x in tensors), f"{label} uses a reference variable; use tf.Variable")
    require(not _is_call(node), f"{label} calls a function that is not inlined; move the call out of the loop")
    require(not may_block(node), f"{label} may wait for another thread; move it out of the loop")
    if _PASSING.fullmatch(node.op):
        return
    is_small = all(map(_is_small, tensors))
    is_plain = not _FOR_ONEDNN.search(node.op) and all(x.dtype != "bfloat16" for x in tensors)
    require(
        is_plain and (is_small or not _PRODUCTS.search(node.op)),
        f"{label} does not fuse, and only TensorFlow's executor gives it its fastest kernel; make it fuse",
    )
    has_light_rule = node.op in RULES and node.op != "TopKV2"
    is_light = _LIGHT.fullmatch(node.op) or has_light_rule or any(x.dtype == "variant" for x in tensors)
    require(
        is_small or is_light or _is_serial(node, own),
        f"{label} does not fuse and may gain from running in several iterations at once; move it out of the loop",
    )


def _is_call(node: Node) -> bool:
    """A node names its function in an attribute or, as in the exports of TensorFlow 1, in place of its op."""
    is_op = node.op == PACKAGE_OP or compat.is_registered_op(node.op)
    return not is_op or any(value.HasField("func") or value.list.func for value in node.attributes.values())


def _is_serial(node: Node, own: Sequence[Node]) -> bool:
    """Whether it needs what it gave in the iteration before, so that no two iterations could run it at once."""
    entries = {entry for entry in own if entry.op == "Enter"}
    merges = {merge: later.node for merge in own if merge.op == "Merge" and (later := nesting.following(merge))}

    def ancestors(pending: list[Node]) -> set[Node]:
        found = set(pending)
        while pending:
            last = pending.pop()
            if last not in entries and last not in merges:
                fresh = {*(x.node for x in last.inputs), *last.controls} - found
                found |= fresh
                pending += fresh
        return found

    return node in ancestors([merges[merge] for merge in ancestors([node]) if merge in merges])


def _is_small(x: TensorType) -> bool:
    return x.dtype in dtypes.ALL and x.shape is not None and not sizes.symbols(x.shape) and x.bytes <= _SMALL_BYTES


def _require_no_new_wait(own: Sequence[Node], nodes: Sequence[Node], waits: Waits) -> None:
    """As one op, all of a loop waits for all that enters it."""
    ends = [*(node for node in own if node.op == "Exit"), *(node for node in nodes if node.stateful)]
    for entry in (node for node in own if node.op == "Enter"):
        require(
            all(waits.may_order(entry, end) for end in ends),
            f"only a part of it waits for {entry.inputs[0].name}, which may wait for another thread; split the loop",
        )
