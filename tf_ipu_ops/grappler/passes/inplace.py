"""Chooses which kernels write their results over their inputs, and orders the other readers first.

A choice only permits the overwrite. It happens if the tensor has no other reference when the kernel
starts, so a wrong choice could cost an allocation but never a value.
"""

from __future__ import annotations

from typing import Iterator, NamedTuple

from tf_ipu_ops import ops
from tf_ipu_ops.grappler.analysis import branches
from tf_ipu_ops.grappler.analysis.inference import is_invariant
from tf_ipu_ops.grappler.analysis.waiting import Waits
from tf_ipu_ops.grappler.graph import CONTROL_FLOW, Graph, Node, Output
from tf_ipu_ops.grappler.lowering import Declined
from tf_ipu_ops.grappler.options import DEFAULT_PRIORITY, FUSED_VARIANT, Options
from tf_ipu_ops.grappler.passes.fusion import KernelNode
from tf_ipu_ops.grappler.record import InplaceChoice, Record, Refusal

_VIEWS = frozenset({"Identity", "StopGradient", "Reshape", "Squeeze", "ExpandDims", "Bitcast", "EnsureShape"})
_SLICES = {"Slice": 0, "StridedSlice": 0, "Unpack": 0, "SplitV": 0, "Split": 1}
_PROTECTED = {"_Arg": "an argument", "Const": "a constant", "ReadVariableOp": "a variable"}


class _Candidate(NamedTuple):
    priority: float
    node: KernelNode
    variant: str
    position: int
    """Which input would be overwritten; -1 if that is a constant or variable inside the kernel."""


def select_in_place(graph: Graph, options: Options, record: Record) -> None:
    """Candidates go by falling priority, and later nodes first among equals."""
    kernels = [node for node in reversed(graph.nodes) if isinstance(node, KernelNode)]
    if not options.inplace or not kernels:
        return
    selection = _Selection(graph)
    candidates = [candidate for node in kernels for candidate in _candidates(node, options)]
    for candidate in sorted(candidates, key=lambda candidate: -candidate.priority):
        try:
            record.inplace.append(selection.accept(candidate))
        except Declined as refusal:
            record.declined.append(Refusal(candidate.node.name, str(refusal), candidate.variant))
    for node in kernels:
        selection.free_variables(node)
    graph.tidy()


def _candidates(node: KernelNode, options: Options) -> Iterator[_Candidate]:
    variant, priority = FUSED_VARIANT, DEFAULT_PRIORITY
    positions = [i for i, (buffer, _) in enumerate(node.kernel.inputs) if buffer in node.memory.targets]
    single = node.single_op
    entry = single and ops.TABLE.get(single.table_name)
    if single and entry and entry.inplace:
        variant, priority = entry.inplace.variant, entry.inplace.priority
        target = node.members[single][0][entry.inplace.operand]
        positions = [node.arguments.index(target) if target in node.arguments else -1]
    priority = options.priority(variant, priority, [member.name for member in (node, *node.members)])
    return (_Candidate(priority, node, variant, position) for position in positions)


def _viewed(x: Output) -> Output | None:
    """The tensor whose memory `x` may share. A slice is a view only if it cuts nothing but the first axis."""
    node = x.node
    if node.op in _VIEWS or node.op == "Switch":  # Not an Exit: the loop's body never sees that value.
        return node.inputs[0]
    if node.op in _SLICES:
        whole = node.inputs[_SLICES[node.op]]
        part, full = x.type.shape, whole.type.shape
        return whole if part is None or full is None or full[1:] in (part, part[1:]) else None
    if isinstance(node, KernelNode):
        inputs = [tensor.buffer for tensor in node.kernel.inputs]
        buffer = node.kernel.outputs[x.index].buffer
        return node.inputs[inputs.index(buffer)] if buffer in inputs else None
    return None


class _Selection:
    def __init__(self, graph: Graph) -> None:
        self.consumers = graph.consumers()
        self.parents = graph.parents()
        self.branches = branches.find_branches(graph)
        self.waits = Waits(graph)
        self.order = list(graph.nodes)
        self.position = {node: i for i, node in enumerate(self.order)}
        self.roots: dict[Output, Output] = {}
        self.aliases: dict[Output, list[Output]] = {}
        self.reads: dict[Output, list[Node]] = {}
        self.writers: dict[Output, Node] = {}
        for node in graph:
            if node.op == "ReadVariableOp":
                self.reads.setdefault(node.inputs[0], []).append(node)
            for x in map(node.output, range(len(node.types))):
                viewed = _viewed(x)
                self.roots[x] = self.roots[viewed] if viewed else x
                self.aliases.setdefault(self.roots[x], []).append(x)

    def accept(self, candidate: _Candidate) -> InplaceChoice:
        priority, node, variant, position = candidate
        if priority <= 0:
            raise Declined(f"its priority is {priority:g}")
        if position < 0:
            raise Declined("it would overwrite a constant or a variable")
        x, source = node.inputs[position], node.kernel.inputs[position].buffer
        root = self.roots[x]
        self._require_unprotected(root, node)
        free = [target for target in node.memory.targets.get(source, ()) if target not in node.overwrites.values()]
        free = [target for target in free if target not in node.kernel.assigned.values()]
        if not free:
            raise Declined(f"{x.name} does not have the size and type of a result that still needs memory")
        if sum(self.roots[other] == root for other in node.inputs) > 1:
            raise Declined(f"{x.name} shares its memory with another operand")
        readers = self._other_readers(root, node)
        for reader in readers:
            self._require_orderable(reader, node, x)
        added = [reader.name for reader in readers if self._order_before(reader, node)]
        node.overwrites[source], self.writers[root] = free[0], node
        return InplaceChoice(node.name, variant, x.name, tuple(added), x.type.bytes)

    def free_variables(self, node: KernelNode) -> None:
        """A variable is updated in place only if the ops that borrowed its value are done with it."""
        for handle, (buffer, _) in zip(node.inputs[len(node.kernel.inputs) :], node.kernel.variables):
            for read in self.reads.get(handle, ()) if buffer in node.kernel.assigned else ():
                for reader in self._other_readers(read.output(), node):
                    if self._can_precede(reader, node) and reader not in self._reached(node, reader):
                        self._order_before(reader, node)

    def _require_unprotected(self, root: Output, node: Node) -> None:
        if root.node.op in _PROTECTED:
            raise Declined(f"it would overwrite {_PROTECTED[root.node.op]}, {root.name}")
        if root.node.op == "Enter" or (root.node.op == "Merge" and is_invariant(root.node)):
            raise Declined(f"it would overwrite {root.name}, which its loop takes from outside")
        if any(user.op == "_Retval" for x in self.aliases[root] for user in self.consumers.get(x, ())):
            raise Declined(f"it would overwrite a fetched value, {root.name}")
        if root in self.writers:
            raise Declined(f"{self.writers[root].name} already overwrites {root.name}")

    def _other_readers(self, root: Output, node: Node) -> list[Node]:
        users = {user: None for x in self.aliases[root] for user in self.consumers.get(x, ()) if user is not node}
        return [user for user in users if user.op not in ("Switch", "Exit")]

    def _can_precede(self, reader: Node, node: Node) -> bool:
        """An edge from a node that may not run, or may block, would stop `node` too."""
        before, after = self.branches[reader], self.branches[node]
        same_branch = before.loops == after.loops and before.conditions <= after.conditions
        is_plain = not (reader.stateful and not isinstance(reader, KernelNode)) and reader.op not in CONTROL_FLOW
        is_near = same_branch and reader.device == node.device
        return is_near and is_plain and reader.op != "_Retval" and self.waits.may_order(reader, node)

    def _require_orderable(self, reader: Node, node: Node, x: Output) -> None:
        if reader in self._reached(node, reader):
            raise Declined(
                f"{reader.name} reads {x.name} and needs this result first, so ordering it would make a cycle"
            )
        if not self._can_precede(reader, node) or any(t.dtype == "variant" for t in reader.types):
            raise Declined(f"{reader.name} reads {x.name} too, and may keep it or not run first")

    def _reached(self, node: Node, last: Node) -> set[Node]:
        """`node` and what follows from it, up to `last` in the present order."""
        reached = {node}
        for later in self.order[self.position[node] + 1 : self.position[last] + 1]:
            if not reached.isdisjoint(self.parents[later]):
                reached.add(later)
        return reached

    def _order_before(self, reader: Node, node: Node) -> bool:
        """Adds the edge unless it is there already, and keeps `order` topological."""
        if reader in self.parents[node]:
            return False
        start, stop = self.position[node], self.position[reader] + 1
        reached = self._reached(node, reader)
        self.order[start:stop] = sorted(self.order[start:stop], key=reached.__contains__)
        self.position.update({moved: i for i, moved in enumerate(self.order[start:stop], start)})
        node.controls[reader] = None
        self.parents[node].append(reader)
        self.waits.note_edge(reader, node, self.order)
        return True
