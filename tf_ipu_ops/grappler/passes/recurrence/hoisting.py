"""Takes out of a loop's body what is the same in every iteration, and what changes nothing."""

from __future__ import annotations

from tf_ipu_ops.grappler.graph import Node, Output
from tf_ipu_ops.grappler.passes.recurrence.form import Loop
from tf_ipu_ops.ir import dtypes


def simplify(loop: Loop) -> None:
    """Only what cannot fail moves, as the loop may make no iteration."""
    replaced: dict[Output, Output] = {}
    reads: dict[tuple[str, Output], Node] = {}
    for node in loop.body():
        node.inputs = [replaced.get(x, x) for x in node.inputs]
        outputs = list(map(node.output, range(len(node.types))))
        is_invariant = not any(x.node in loop.members for x in node.inputs)
        if node.op == "ReadVariableOp" and is_invariant:
            replaced[node.output()] = reads.setdefault((node.types[0].dtype, node.inputs[0]), node).output()
            loop.hoist(node)
        elif node not in loop.proofs.cycles:
            continue
        elif node.op != "Const" and all(_is_known(loop, x) for x in outputs):
            replaced.update({x: loop.value(loop.proofs.value(x), x.type.dtype) for x in outputs})
        elif _changes_nothing(loop, node):
            replaced[node.output()] = node.inputs[0]
        elif node.op == "ZerosLike" and node.types[0].dtype in dtypes.NUMBERS:
            replaced[node.output()] = loop.zeros(loop.proofs.types[node.output()])
        elif is_invariant and not _spreads(loop, node):
            loop.hoist(node)
    loop.replace(replaced)
    for read in reads.values():
        read.controls.update(loop.waits)
    loop.waits.update(dict.fromkeys(reads.values()))


def _is_known(loop: Loop, x: Output) -> bool:
    """Whether `Loop.value` can make it."""
    known = loop.proofs.types[x].known
    is_flat = known is not None and known.ndim < 2
    return is_flat and all(isinstance(n, int) or n in loop.proofs.axes for n in known.reshape(-1).tolist())


def _changes_nothing(loop: Loop, node: Node) -> bool:
    """As most of what undoes a broadcast in a gradient does."""
    if node.op == "Sum":
        return bool(loop.proofs.value(node.inputs[1]) == [])
    is_layout = node.op in ("Reshape", "Tile", "BroadcastTo", "EnsureShape")
    return is_layout and loop.proofs.shape(node.inputs[0]) == loop.proofs.shape(node.output())


def _spreads(loop: Loop, node: Node) -> bool:
    """Whether it is larger than its operands. In the loop's kernel, a broadcast takes no memory."""
    types = loop.proofs.types
    return node.op not in ("Const", "Fill") and types[node.output()].bytes > sum(types[x].bytes for x in node.inputs)
