"""Finds when each node runs. Two nodes can become one only if they run in the same iterations and branches."""

from __future__ import annotations

from typing import FrozenSet, NamedTuple, Tuple

from tf_ipu_ops.grappler.graph import Graph, Node, Output

_Condition = Tuple[Output, int, int]
"""A predicate, the branch taken on it, and the depth of the loop in which it is tested."""


class Branch(NamedTuple):
    loops: tuple[str, ...] = ()
    conditions: FrozenSet[_Condition] = frozenset()  # noqa: UP006  Evaluated on Python 3.8.

    @property
    def is_in_arm(self) -> bool:
        """Whether it runs in only some iterations of its innermost loop."""
        return any(depth == len(self.loops) and test.node.op != "LoopCond" for test, _, depth in self.conditions)


def find_branches(graph: Graph) -> dict[Node, Branch]:
    branches: dict[Node, Branch] = {}

    def carrying(x: Output) -> Branch:
        branch = branches[x.node]
        if x.node.op not in ("Switch", "_SwitchN"):
            return branch
        return branch._replace(conditions=branch.conditions | {(x.node.inputs[1], x.index, len(branch.loops))})

    for node in graph:
        arriving = {carrying(x) for x in node.inputs if x.node.op != "NextIteration"}
        if node.op == "Merge" and len(arriving) > 1:
            arriving = {_merged(node, arriving)}
        if node.op != "Merge":  # A Merge runs even if a node that it waits for does not.
            arriving.update(branches[before] for before in node.controls)
        loops = max((branch.loops for branch in arriving), key=len, default=())
        conditions = frozenset().union(*(branch.conditions for branch in arriving))
        if node.op == "Enter":
            loops += (node.attribute("frame_name"),)
        elif node.op == "Exit":
            loops = loops[:-1]
            conditions = frozenset(condition for condition in conditions if condition[2] <= len(loops))
        branches[node] = Branch(loops, conditions)
    return branches


def _merged(merge: Node, arms: set[Branch]) -> Branch:
    """The two arms of one `if` together always run. Any other merge gets a condition of its own."""
    loops = next(iter(arms)).loops
    shared = frozenset.intersection(*(arm.conditions for arm in arms))
    own = [arm.conditions - shared for arm in arms]
    tests = {predicate for conditions in own for predicate, _, _ in conditions}
    is_if = all(len(conditions) == 1 for conditions in own) and [x.type.dtype for x in tests] == ["bool"]
    return Branch(loops, shared if is_if else shared | {(merge.output(), 0, len(loops))})
