"""Finds which nodes may be made to wait for which, without a deadlock that the graph's edges do not show.

A dequeue may wait for another thread, which waits for this graph's enqueue. Fusing an op that leads to the enqueue
with one that follows the dequeue would close the circle, and so would an ordering edge between the two. So no node
that others can wait for may come to follow a blocking op that it did not follow already.

Sets of blocking ops are bit masks.
"""

from __future__ import annotations

import functools
import operator
import re
import weakref
from typing import Callable, Collection, Hashable, Iterable, Sequence

from tf_ipu_ops.grappler.graph import Graph, Node

_READS = re.compile(
    r"_Arg|_Retval|ReadVariableOp|VariableShape|Var(Handle|IsInitialized)Op|ResourceGather(Nd)?|Timestamp|DeepCopy"
    r"|Random(?!ShuffleQueue|Dataset)\w+|\w*TruncatedNormal|Multinomial|HashTable(V2)?|LookupTable(Find|Size)(V2)?"
)
_SIGNALS = re.compile(
    r"Assign(Add|Sub)?VariableOp|Resource(Scatter|Apply|SparseApply|StridedSlice)\w+|IpuStatefulKernel|Rng\w+"
    r"|Assert|CheckNumerics(V2)?|Print(V2)?|Write\w*Summary|LookupTable(Insert|Remove|Import)(V2)?"
)
"""These return at once, but others can see what they do. Any stateful op that is in neither list may block."""
_INPUT_PIPELINE = re.compile("Iterator|Dataset")
_EVERY = -1
_polling: weakref.WeakKeyDictionary[Node, bool] = weakref.WeakKeyDictionary()
"""The first answer stands: once a loop's counter shares a kernel with its body, it seems to depend on the weights."""


class Waits:
    def __init__(self, graph: Graph) -> None:
        blocking = [node for node in graph if may_block(node)]
        if all(_INPUT_PIPELINE.search(node.op) for node in blocking):
            # Were a pipeline taken to wait for its reader's variables, each training step would be cut at its counters.
            self._awaited = {node for node in blocking if "GetNext" not in node.op}
        else:
            self._awaited = {*blocking, *(node for node in graph if node.stateful and _SIGNALS.fullmatch(node.op))}
        self._bits = {node: 1 << i for i, node in enumerate(blocking)}
        self._solve(graph.nodes)

    def _solve(self, nodes: Sequence[Node]) -> None:
        bits = dict(self._bits)
        self._possible = possible = dict.fromkeys(nodes, 0)
        """The blocking ops that may have to end before each node does."""
        self._certain = certain = dict.fromkeys(nodes, 0)
        """Those that have to, whichever branches are taken."""
        self._harmless = harmless = dict.fromkeys(nodes, _EVERY)
        """Those that each node could follow, because every awaited node after it does."""
        if not self._awaited:
            return
        parents = {node: [*(x.node for x in node.inputs), *node.controls] for node in nodes}
        children: dict[Node, list[Node]] = {node: [] for node in nodes}
        for node in nodes:
            for parent in parents[node]:
                children[parent].append(node)
        _settle(possible, nodes, lambda node: _union(possible[p] for p in parents[node]) | bits.get(node, 0))
        for node in nodes:
            if node.op == "Merge":
                arms = [x.node for x in node.inputs if x.node.op != "NextIteration"]
                if len({possible[arm] for arm in arms}) > 1:  # Whether it waits is up to its own predicate.
                    bits[node] = 1 << len(bits)
                before = _common(certain[arm] for arm in arms) | _union(certain[p] for p in node.controls)
            else:
                before = _union(certain[p] for p in parents[node])
            certain[node] = before | bits.get(node, 0)
            if node in self._awaited:
                harmless[node] = before
        _settle(harmless, nodes[::-1], lambda node: _common(harmless[n] for n in (node, *children[node])))

    def groups(self, nodes: Collection[Node]) -> dict[Node, Hashable]:
        """A key for each of `nodes`. Those with equal keys may become one."""
        at_stake = [(masks, _union(masks[node] for node in nodes)) for masks in (self._possible, self._certain)]
        return {node: tuple((masks[node] | self._harmless[node]) & some for masks, some in at_stake) for node in nodes}

    def may_order(self, before: Node, after: Node) -> bool:
        """Whether an ordering edge may be added."""
        return not self._possible[before] & ~self._certain[after] & ~self._harmless[after]

    def relies_on(self, before: Node, after: Node) -> bool:
        """Whether an edge puts a blocking op before an awaited one, so that dropping it could show."""
        return bool(self._possible[before]) and self._harmless[after] != _EVERY

    def note_edge(self, before: Node, after: Node, order: Sequence[Node]) -> None:
        """To be called once the graph has a new edge, with its nodes in an order that respects it."""
        if self._possible[before] & ~self._possible[after] or self._harmless[before] & ~self._harmless[after]:
            self._solve(order)


def may_block(node: Node) -> bool:
    if node.op == "LoopCond":
        return _polling[node] if node in _polling else _polling.setdefault(node, _polls(node))
    return node.op == "PyFuncStateless" or (node.stateful and not _is_prompt(node.op))


@functools.lru_cache(maxsize=None)
def _is_prompt(op: str) -> bool:
    return bool(_READS.fullmatch(op) or _SIGNALS.fullmatch(op))


def _polls(condition: Node) -> bool:
    """Whether a loop's end depends on a variable that it reads again in each iteration."""
    seen, pending = {condition}, [condition]
    while pending:
        fresh = {x.node for x in pending.pop().inputs if x.node.op != "Enter"} - seen
        seen |= fresh
        pending += fresh
    return any(node.op in ("ReadVariableOp", "ResourceGather", "IpuStatefulKernel") for node in seen)


def _union(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)


def _common(masks: Iterable[int]) -> int:
    return functools.reduce(operator.and_, masks, _EVERY)


def _settle(masks: dict[Node, int], order: Sequence[Node], rule: Callable[[Node], int]) -> None:
    """Applies `rule` until nothing changes, which takes more than one round only in loops."""
    earlier = None
    while masks != earlier:
        earlier = dict(masks)
        for node in order:
            masks[node] = rule(node)
