"""Recovers the nesting of loops and branches from the Switch and Merge nodes that TensorFlow has lowered them to."""

from __future__ import annotations

from typing import Hashable, Iterable, NamedTuple, Sequence, Tuple, Union

from tf_ipu_ops.grappler.graph import Node, Output, carried
from tf_ipu_ops.grappler.lowering.context import require
from tf_ipu_ops.ir import convex

SWITCHES = ("Switch", "_SwitchN")
_UPDATES = ("TensorListSetItem", "TensorListPushBack", "TensorListPopBack", "TensorScatter", "XlaDynamicUpdateSlice")
_TANGLED = "its Switch and Merge nodes do not nest; build it with tf.while_loop and tf.cond"

_Scope = Tuple[Tuple[Hashable, int], ...]
"""From the outside in: a loop's name with 0, or a predicate with the arm that is taken on it."""
Step = Union[Node, "Loop", "Choice"]


class Loop(NamedTuple):
    """Runs `head`, and then, while `test` holds, `body` and `head` again."""

    merges: list[Node]
    head: list[Step]
    test: Output
    body: list[Step]


class Choice(NamedTuple):
    """Runs the arm that `test` numbers. Each merge has one input for each arm."""

    test: Output
    arms: list[list[Step]]
    merges: dict[Node, list[Output]]


def nest(nodes: Sequence[Node]) -> Loop:
    """`nodes` are one loop's, in order, with its entries and exits. Raises `Declined` if they do not nest."""
    return _Nesting(nodes).loop(nodes, 0)


def following(merge: Node) -> Output | None:
    """What a loop's `Merge` is in the next iteration. None for a branch's."""
    return next((x for x in merge.inputs if x.node.op == "NextIteration"), None)


def _test(switch: Node) -> Output:
    """The switches of one `cond` of TensorFlow 1 see its predicate through different identities."""
    x = switch.inputs[1]
    while x.node.op == "Identity":
        x = x.node.inputs[0]
    return x


def _parents(node: Node) -> list[Node]:
    return [*(x.node for x in node.inputs if x.node.op != "NextIteration"), *node.controls]


class _Nesting:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self.scopes: dict[Node, _Scope] = {}
        self.readers: dict[Output, list[Node]] = {}
        for node in nodes:
            self.scopes[node] = self._scope(node)
            for x in node.inputs:
                self.readers.setdefault(x, []).append(node)
        require(not any(x.node.op == "Merge" and x.index for x in self.readers), _TANGLED)

    def _carrying(self, x: Output) -> _Scope:
        scope = self.scopes.get(x.node, ())
        return (*scope, (_test(x.node), x.index)) if x.node.op in SWITCHES and x.node in self.scopes else scope

    def _scope(self, node: Node) -> _Scope:
        arriving = [self._carrying(x) for x in node.inputs if x.node.op != "NextIteration"]
        if node.op == "Merge":  # It runs even if a node that it waits for does not.
            require(len({scope[:-1] for scope in arriving}) == 1, _TANGLED)
            return arriving[0] if following(node) else arriving[0][:-1]
        arriving += [self.scopes.get(before, ()) for before in node.controls]
        scope = max(arriving, key=len, default=())
        require(all(scope[: len(other)] == other for other in arriving), _TANGLED)
        if node.op == "Enter":
            return (*scope, (node.attribute("frame_name"), 0))
        return scope[:-2] if node.op == "Exit" else scope

    def loop(self, nodes: Sequence[Node], depth: int) -> Loop:
        own: dict[str, list[Node]] = {op: [] for op in ("Enter", "Merge", "LoopCond", "NextIteration", "Exit")}
        tests = [node for node in nodes if node.op == "LoopCond" and len(self.scopes[node]) == depth + 1]
        require(len(tests) == 1, _TANGLED)
        test, frame = tests[0].output(), self.scopes[tests[0]]
        going, leaving = ((*frame, (test, arm)) for arm in (1, 0))
        head: list[Node] = []
        body: list[Node] = []
        for node in nodes:
            scope = self.scopes[node]
            if node.op == "Exit" and len(scope) == depth:
                require(self._carrying(node.inputs[0]) == leaving, _TANGLED)
            elif (node.op == "NextIteration" and scope == going) or (
                scope == frame and (node.op in ("Enter", "LoopCond") or (node.op == "Merge" and following(node)))
            ):
                own[node.op].append(node)
            elif not (node.op == "Switch" and node.inputs[1] == test and scope == frame):
                require(scope[: depth + 1] == frame and scope[: depth + 2] != leaving, _TANGLED)
                (body if scope[: depth + 2] == going else head).append(node)
        once = {entry for entry in own["Enter"] if not entry.attribute("is_constant")}
        for merge in own["Merge"]:
            sources = [x.node for x in merge.inputs]
            require(len(sources) == 2 and carried(merge).node in once, _TANGLED)
            require(any(source in own["NextIteration"] for source in sources), _TANGLED)
        require(all(user in own["Merge"] for entry in once for user in self.readers.get(entry.output(), ())), _TANGLED)
        return Loop(own["Merge"], self._block(head, depth + 1), test, self._block(body, depth + 2))

    def _choice(self, nodes: Sequence[Node], depth: int) -> Choice:
        level = [node for node in nodes if len(self.scopes[node]) == depth]
        switches = [node for node in level if node.op in SWITCHES]
        require(len({(_test(node), len(node.types)) for node in switches}) == 1, _TANGLED)
        test = _test(switches[0])
        arms = [(test, arm) for arm in range(len(switches[0].types))]
        merges = {}
        for merge in (node for node in level if node.op not in SWITCHES):
            by_arm = {self._carrying(x)[-1]: x for x in merge.inputs}
            require(merge.op == "Merge" and len(merge.inputs) == len(arms) and by_arm.keys() == set(arms), _TANGLED)
            merges[merge] = [by_arm[arm] for arm in arms]
        members = [[node for node in nodes if self.scopes[node][depth : depth + 1] == (arm,)] for arm in arms]
        require(len(level) + sum(map(len, members)) == len(nodes), _TANGLED)
        return Choice(test, [self._block(own, depth + 1) for own in members], merges)

    def _block(self, nodes: Sequence[Node], depth: int) -> list[Step]:
        """The steps in an order that they can run in, with an update after the other readers of what it updates."""
        leaders = self._leaders(nodes, depth)
        units: dict[Node, list[Node]] = {}
        for node in nodes:
            units.setdefault(leaders[node], []).append(node)

        def others(unit: Node, found: Iterable[Node]) -> set[Node]:
            return {leaders[node] for node in found if node in leaders} - {unit}

        parents = {unit: others(unit, (p for node in own for p in _parents(node))) for unit, own in units.items()}
        readers = {unit: others(unit, self.readers[unit.inputs[0]]) for unit in units if unit.op.startswith(_UPDATES)}
        try:
            order = convex.topological_order(parents, readers)
        except ValueError:
            order = []
        require(len(order) == len(units), _TANGLED)
        return [self._step(units[unit], depth) for unit in order]

    def _step(self, nodes: Sequence[Node], depth: int) -> Step:
        if not self._is_nested(nodes[0], depth):
            require(nodes[0].op not in ("Enter", "NextIteration", "LoopCond"), _TANGLED)
            return nodes[0]
        is_loop = any(node.op == "Enter" and len(self.scopes[node]) == depth + 1 for node in nodes)
        return self.loop(nodes, depth) if is_loop else self._choice(nodes, depth)

    def _is_nested(self, node: Node, depth: int) -> bool:
        return len(self.scopes[node]) > depth or node.op in (*SWITCHES, "Merge", "Exit")

    def _leaders(self, nodes: Sequence[Node], depth: int) -> dict[Node, Node]:
        """One node for all that make up the same inner loop or choice. Any other node stands for itself."""
        leaders = {node: node for node in nodes}

        def leader(node: Node) -> Node:
            while leaders[node] is not node:
                leaders[node] = leaders[leaders[node]]
                node = leaders[node]
            return node

        for node in nodes:
            for parent in _parents(node) if self._is_nested(node, depth) else ():
                if parent in leaders and (len(self.scopes[parent]) > depth or parent.op in SWITCHES):
                    leaders[leader(node)] = leader(parent)
        return {node: leader(node) for node in nodes}
