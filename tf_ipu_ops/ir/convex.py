"""Grows groups in a DAG for as long as they stay convex.

No path may leave a group and re-enter it. With a -> b -> c and a -> c, the group {a, c} would have
to run both before and after b.
"""

from __future__ import annotations

import heapq
from typing import Callable, Generic, Hashable, Iterable, Mapping, Sequence, TypeVar

Item = TypeVar("Item", bound=Hashable)
State = TypeVar("State")
Edge = TypeVar("Edge")


class _Group(Generic[Item, State, Edge]):
    def __init__(self, item: Item, position: int, state: State) -> None:
        self.members = [item]
        self.state = state
        self.bits = 1 << position
        self.ancestors = 0  # Has a bit of every group upstream.
        self.parents: dict[_Group[Item, State, Edge], list[Edge]] = {}
        self.children: dict[_Group[Item, State, Edge], None] = {}

    def reaches_indirectly(self, other: _Group[Item, State, Edge]) -> bool:
        if not other.ancestors & self.bits:
            return False
        return any(parent is not self and parent.ancestors & self.bits for parent in other.parents)

    def absorb(self, other: _Group[Item, State, Edge]) -> None:
        for parent, edges in other.parents.items():
            del parent.children[other]
            if parent is not self:
                self.parents.setdefault(parent, []).extend(edges)
                parent.children[self] = None
        for child in other.children:
            edges = child.parents.pop(other)
            if child is not self:
                child.parents.setdefault(self, []).extend(edges)
                self.children[child] = None
        self.members += other.members
        self.bits |= other.bits
        self.ancestors = (self.ancestors | other.ancestors) & ~self.bits
        stale = list(self.children)
        while stale:
            group = stale.pop()
            if self.ancestors & ~group.ancestors:
                group.ancestors |= self.ancestors
                stale.extend(group.children)


def grow_groups(
    items: Sequence[Item],
    edges: Callable[[Item], Iterable[tuple[Item, Edge]]],
    start: Callable[[Item], State],
    join: Callable[[State, State, Sequence[Edge]], State | None],
    siblings: Iterable[tuple[Item, Item, Edge]] = (),
) -> list[tuple[list[Item], State]]:
    """Joins each of `items`, which are in topological order, to as many of its producers' groups as it can.

    `edges` gives an item's producers, the most valuable first. `join` gives the state of two groups
    together, from theirs and from all edges between them, or None to keep them apart. `siblings` are
    pairs that gain from being together though neither needs the other; they are tried last. Members
    come back in order; the groups themselves are in no useful order.
    """
    position = {item: i for i, item in enumerate(items)}
    groups: dict[Item, _Group[Item, State, Edge]] = {}

    def merge(first: Item, second: Item, *extra: Edge) -> bool:
        """False if only a path through other groups is in the way, which a later merge may remove."""
        a, b = groups[first], groups[second]
        state = None if a is b else join(a.state, b.state, [*b.parents.get(a, ()), *a.parents.get(b, ()), *extra])
        if state is None:
            return True
        if a.reaches_indirectly(b) or b.reaches_indirectly(a):
            return False
        larger, smaller = (a, b) if len(a.members) >= len(b.members) else (b, a)
        groups.update(dict.fromkeys(smaller.members, larger))
        larger.absorb(smaller)
        larger.state = state
        return True

    for item in items:
        group = groups[item] = _Group(item, position[item], start(item))
        candidates = []
        for producer, edge in edges(item):
            parent = groups[producer]
            group.parents.setdefault(parent, []).append(edge)
            parent.children[group] = None
            group.ancestors |= parent.ancestors | parent.bits
            candidates.append(producer)
        while candidates:
            blocked = [producer for producer in candidates if not merge(producer, item)]
            candidates = blocked if len(blocked) < len(candidates) else []
    for first, second, edge in siblings:
        merge(first, second, edge)
    return [(sorted(group.members, key=position.__getitem__), group.state) for group in dict.fromkeys(groups.values())]


def topological_order(
    parents: Mapping[Item, Iterable[Item]], preferred_parents: Mapping[Item, Iterable[Item]] | None = None
) -> list[Item]:
    """The keys of `parents`, each after its own, and otherwise as near to their given order as can be.

    An item also waits for its `preferred_parents` while anything else can run.
    """
    items = list(parents)
    position = {item: i for i, item in enumerate(items)}
    children: list[list[int]] = [[] for _ in items]
    waiting = [0] * len(items)
    for i, item in enumerate(items):
        for parent in parents[item]:
            children[position[parent]].append(i)
            waiting[i] += 1
    ready = [i for i, count in enumerate(waiting) if not count]
    order: dict[Item, None] = {}
    preferred = preferred_parents or {}
    while ready:
        passed_over = []
        while ready and any(parent not in order for parent in preferred.get(items[ready[0]], ())):
            passed_over.append(heapq.heappop(ready))
        i = heapq.heappop(ready) if ready else passed_over.pop(0)
        order[items[i]] = None
        for child in children[i]:
            waiting[child] -= 1
        for j in {*passed_over, *(child for child in children[i] if not waiting[child])}:
            heapq.heappush(ready, j)
    if len(order) != len(items):
        raise ValueError("The graph has a cycle.")
    return list(order)
