"""Unrolls short loops whose trip count is a constant, such as a recurrent layer's.

A loop runs its kernels in turn, and passes its state through memory. Unrolled, a block of rows goes through all
steps, forward and backward, in one kernel, which for a short loop is 1.1 to 3 times as fast.
"""

from __future__ import annotations

import dataclasses
import itertools
import re
from typing import Mapping, Sequence

from tf_ipu_ops.grappler.analysis import branches
from tf_ipu_ops.grappler.analysis.counting import Counter
from tf_ipu_ops.grappler.analysis.inference import is_invariant
from tf_ipu_ops.grappler.analysis.waiting import Waits
from tf_ipu_ops.grappler.graph import (
    CONTROL_FLOW,
    Graph,
    Node,
    Output,
    TensorType,
    carried,
    constant_node,
)
from tf_ipu_ops.grappler.lowering import RULES
from tf_ipu_ops.grappler.options import Options
from tf_ipu_ops.grappler.passes import identities
from tf_ipu_ops.grappler.passes.tensor_lists import LIST_OPS, forward_elements
from tf_ipu_ops.grappler.record import Record
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.sizes import Dim

_MOST_NODES = 4000
"""In all of a function's unrolled loops. With more, none is unrolled, so that a loop and its gradient stay alike."""
_STENCILS = re.compile("Roll|Pad|Conv[23]D|Pool")
_MOST_STENCIL_NODES = 200
"""In one loop with such an op. Its threads meet in every iteration anyway, so it gains less than compiling costs."""
_FIRST_NEW_SYMBOL = 1 << 32
READS = ("ReadVariableOp", "VariableShape")


def unroll_loops(graph: Graph, options: Options, record: Record) -> None:
    if not options.fuse or not any(node.op == "Enter" or node.op in LIST_OPS for node in graph):
        return
    where = branches.find_branches(graph)
    homes = _varying_sizes(graph, where)
    loops: dict[str, list[Node]] = {}
    for node in graph:
        frames = where[node.inputs[0].node if node.op == "Exit" else node].loops
        if frames:
            loops.setdefault(frames[0], []).append(node)
    counter = Counter()
    exits = counter.replaced
    made: dict[Node, None] = {}
    for nodes in sorted(loops.values(), key=lambda nodes: graph.nodes.index(nodes[-1])):
        loop = _Loop(graph, nodes, counter)
        if loop.is_plain(where) and loop.unroll(min(loop.most_nodes, _MOST_NODES - len(made))):
            made.update(dict.fromkeys(loop.made))
            exits.update(loop.exits)
        elif len(made) + len(loop.made) > _MOST_NODES:
            made, exits = {}, {}
            break
    graph.nodes += made
    graph.substitute(exits)
    if exits:
        forward_elements(graph)
        identities.bypass(graph, options, record)
        # Waiting for a loop meant waiting for all its results, of which only its reads and blocking ops can matter.
        waits = Waits(graph)
        for node in graph:
            idle = [n for n in node.controls if n.op in LIST_OPS or (n in made and n.op not in READS)]
            for before in idle:
                if not waits.relies_on(before, node):
                    del node.controls[before]
        graph.tidy()
    _separate_sizes(graph, homes, where)


def _varying_sizes(graph: Graph, where: Mapping[Node, branches.Branch]) -> dict[Dim, tuple[str, ...]]:
    """The unknown sizes that arise in a loop or come out of a list, each with the loops around that place."""
    origins: dict[Dim, Node] = {}
    for node in graph:
        for output in node.types:
            origins.update({n: node for n in output.shape or () if not isinstance(n, int) and n not in origins})
    return {n: where[node].loops for n, node in origins.items() if where[node].loops or node.op in LIST_OPS}


def _separate_sizes(graph: Graph, homes: Mapping[Dim, tuple[str, ...]], where: Mapping[Node, branches.Branch]) -> None:
    """TensorFlow names such a size once for all iterations and elements. Outside its loop, each use gets a name."""
    numbers = itertools.count(_FIRST_NEW_SYMBOL)
    for node in graph:
        loops = where[node].loops if node in where else ()
        types = []
        for output in node.types:
            away = [n for n in output.shape or () if n in homes and not (loops and loops == homes[n])]
            new = {n: sizes.symbol(next(numbers)) for n in away}
            types.append(output._replace(shape=tuple(new.get(n, n) for n in output.shape or ())) if new else output)
        node.types = types


class _Loop:
    def __init__(self, graph: Graph, nodes: Sequence[Node], counter: Counter) -> None:
        self.graph, self.nodes, self.counter = graph, nodes, counter
        self.merges = [node for node in nodes if node.op == "Merge"]
        self.made: list[Node] = []
        self.exits: dict[Node, Node] = {}
        self.copies: dict[tuple[Node, tuple[Output, ...]], Sequence[Output]] = {}
        has_lists = any(node.op in LIST_OPS for node in nodes)
        is_stencil = not has_lists and any(_STENCILS.search(node.op) for node in nodes)
        self.most_nodes = _MOST_STENCIL_NODES if is_stencil else _MOST_NODES
        self.waits = {before: None for node in nodes if node.op == "Enter" for before in node.controls}

    def is_plain(self, where: Mapping[Node, branches.Branch]) -> bool:
        """Whether it is in no branch, and holds no branch, loop, effect or op without generated code."""
        entries = [node for node in self.nodes if node.op == "Enter"]
        if any(len(where[node].loops) > 1 or where[node].conditions for node in entries):
            return False
        if any(carried(merge).node.op != "Enter" for merge in self.merges):
            return False
        for node in self.nodes:
            known = node.op in RULES or node.op in LIST_OPS or node.op in CONTROL_FLOW or node.op == "Const"
            if (
                not (known and node.on_host)
                or (node.stateful and node.op not in READS)
                or node.name in self.graph.required
            ):
                return False
        return True

    def unroll(self, room: int) -> bool:
        """False unless it runs a constant, small number of times. It has no effect, so its ordering edges can go."""
        (test,) = (node.inputs[0] for node in self.nodes if node.op == "LoopCond")
        values = {node.output(): node.inputs[0] for node in self.nodes if node.op == "Enter"}
        state = {merge: values[carried(merge)] for merge in self.merges}
        following = {
            merge: next(x.node.inputs[0] for x in merge.inputs if x.node.op == "NextIteration")
            for merge in self.merges
            if not is_invariant(merge)
        }
        trips = 0
        while True:
            current = {**values, **{merge.output(): value for merge, value in state.items()}}
            going = self.counter.value(self._evaluate(test, current))
            if going is None:
                return False
            if not going:
                break
            state.update({merge: self._evaluate(x, current) for merge, x in following.items()})
            trips += 1
            if max(trips, len(self.made)) > room:
                return False
        if not trips:
            return False
        reads = {node: None for node in self.made if node.op in READS}
        for node in (node for node in self.nodes if node.op == "Exit"):
            result = state[node.inputs[0].node.inputs[0].node]
            # Whatever waited for the loop, in order to update a variable, now waits for its reads.
            end = node.derive(node.name, "Identity", [result], node.types, T=node.dtype)
            self.exits[node] = dataclasses.replace(end, controls={**self.waits, **reads}, inferred=node.inferred)
        return True

    def _evaluate(self, wanted: Output, current: dict[Output, Output]) -> Output:
        """The copy of `wanted` for the iteration that `current` describes."""
        pending = [wanted]
        while pending:
            x = pending[-1]
            passes_on = x.node.op in ("Switch", "Identity")
            inputs = x.node.inputs[:1] if passes_on else x.node.inputs
            missing = [] if x in current else [y for y in inputs if y not in current]
            if missing:
                pending += missing
                continue
            pending.pop()
            if x not in current:
                operands = tuple(current[y] for y in inputs)
                current[x] = operands[0] if passes_on else self._copy(x.node, operands)[x.index]
        return current[wanted]

    def _copy(self, node: Node, inputs: tuple[Output, ...]) -> Sequence[Output]:
        """What does not change between iterations is made once, and counters become constants."""
        if (node, inputs) not in self.copies:
            # A constant is copied once, and the shim gives a large one its value back by name.
            name = node.name if node.op == "Const" else self.graph.unique_name(node.name)
            copy = dataclasses.replace(node, name=name, inputs=list(inputs), types=list(node.types), controls={})
            copy.controls = dict(self.waits) if node.op in READS else {}
            number = self.counter.value(copy.output())
            if number is not None:
                copy = constant_node(name, node.device, TensorType(node.types[0].dtype, (), number))
            self.made.append(copy)
            self.copies[node, inputs] = [copy.output(i) for i in range(len(copy.types))]
        return self.copies[node, inputs]
