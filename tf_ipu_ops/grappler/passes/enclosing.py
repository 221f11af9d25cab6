"""Replaces each loop that can do without TensorFlow's executor by one node, which carries its nodes and a routine.

The routine runs the same nodes one after another, in an order that the graph allows. So results, errors and effects
are among those that the executor may give.
"""

from __future__ import annotations

import dataclasses
from typing import Container, Iterable, Mapping, Sequence

import tensorflow as tf
from tensorflow.core.framework import attr_value_pb2, graph_pb2

from tf_ipu_ops.compiler import Assembler, Form, Operation, host, inline
from tf_ipu_ops.custom_ops.cpu import plans
from tf_ipu_ops.grappler import marks
from tf_ipu_ops.grappler.analysis import loops
from tf_ipu_ops.grappler.analysis.branches import find_branches
from tf_ipu_ops.grappler.analysis.nesting import SWITCHES, Choice, Loop, Step, following
from tf_ipu_ops.grappler.analysis.waiting import may_block
from tf_ipu_ops.grappler.graph import Graph, Node, Output, attribute_value, carried, constant_node
from tf_ipu_ops.grappler.lowering import RULES
from tf_ipu_ops.grappler.options import Options
from tf_ipu_ops.grappler.passes import operations, streams
from tf_ipu_ops.grappler.passes.emission import proven_shapes
from tf_ipu_ops.grappler.passes.fusion import KernelNode
from tf_ipu_ops.grappler.record import LoopReport, Record

_ALIASES = (*SWITCHES, "Enter", "Exit", "NextIteration", "LoopCond", "Identity", "IdentityN", "StopGradient")


def enclose_loops(graph: Graph, options: Options, record: Record) -> None:
    if not options.fuse or not any(node.op == "Enter" for node in graph):
        return
    marks.restore(graph)
    chosen, refusals = loops.choose(graph, find_branches(graph), lambda node: isinstance(node, KernelNode))
    record.declined += refusals
    replacements: dict[Node, Node] = {}
    made: list[Node] = []
    for enclosure in chosen:
        made += _enclose(graph, enclosure, replacements, record)
    enclosed = {node for enclosure in chosen for node in enclosure.nodes}
    graph.nodes = [*(node for node in graph if node not in enclosed or node in replacements), *made]
    graph.substitute(replacements)
    _keep_lists_packed(graph)
    inlined = {name for loop in record.loops for name in loop.inlined}
    record.declined = [refusal for refusal in record.declined if refusal.variant or refusal.node not in inlined]


def _keep_lists_packed(graph: Graph) -> None:
    """Lists are made and stacked by routines of one instruction, where that spares a tensor for each element."""
    consumers = graph.consumers()

    def users(x: Output) -> list[Node]:
        return [
            own for user in consumers.get(x, ()) for own in (users(user.output()) if user.op == "Identity" else [user])
        ]

    def may_stay_packed(x: Output) -> bool:
        knowing = (
            user.op in ("IpuLoop", *operations.AROUND_LOOPS) and user.device == x.node.device for user in users(x)
        )
        return x.type.dtype == "variant" and all(knowing)

    routines = {node: node for node in graph if node.op == "IpuLoop"}
    packed: set[Node] = set()
    for node in graph if routines else ():
        outputs = list(map(node.output, range(len(node.types))))
        if node.op in operations.AROUND_LOOPS and node.on_host:
            feeds_loop = may_stay_packed(outputs[0]) and any(user.op == "IpuLoop" for user in users(outputs[0]))
            if node in packed or (feeds_loop and node.op != "ZerosLike"):
                writer = _Writer(node.inputs, (), outputs, {})
                writer.block([node])
                routines[node] = writer.finish(node.name, node.device, node.inputs, node.controls, graph.threads)[0]
        if node in routines:
            kept = [x for x in outputs if may_stay_packed(x)]
            routines[node].attributes = {**routines[node].attributes, "_packed": _numbers(x.index for x in kept)}
            packed.update(user for x in kept for user in users(x))
    graph.substitute({node: routine for node, routine in routines.items() if routine is not node})


def _numbers(values: Iterable[int]) -> attr_value_pb2.AttrValue:
    return attr_value_pb2.AttrValue(list={"i": list(values)})


def _enclose(graph: Graph, enclosure: loops.Enclosure, replacements: dict[Node, Node], record: Record) -> list[Node]:
    """Returns the new nodes. Constants stay in the graph, where the shim gives large ones their values back."""
    inside = set(enclosure.nodes)
    frame = [node for node in enclosure.nodes if node.op == "Enter" and node.attribute("frame_name") == enclosure.name]
    exits = [node for node in enclosure.nodes if node.op == "Exit" and _is_exit_of(node, enclosure.loop)]
    first = carried(enclosure.loop.merges[0]).node
    anchors = [] if enclosure.is_outermost else [_identity(first, graph.unique_name(first.name), first.inputs[0])]
    fixed = _constant_nodes(enclosure.nodes)
    read = {x: None for node in enclosure.nodes if node not in fixed for x in node.inputs if x.node in fixed}
    constants: dict[Output, Node] = {}

    def hoisted(x: Output) -> Output:
        if x not in constants:
            is_folded = x.node.op not in ("Const", "TensorListFromTensor")
            node = constant_node(graph.unique_name(x.node.name), x.node.device, x.type) if is_folded else x.node
            inputs = list(map(hoisted, node.inputs))
            constants[x] = dataclasses.replace(node, inputs=inputs, controls=dict.fromkeys(anchors))
        return constants[x].output()

    random = {node: parts for node in enclosure.nodes if (parts := streams.taken_apart(graph, node))}
    states = [parts.stream for parts in random.values()]
    for state in states:
        state.controls = dict.fromkeys(anchors)
    arguments = list(dict.fromkeys((*(entry.inputs[0] for entry in frame), *read, *(x.output() for x in states))))
    writer = _Writer(arguments, fixed, [node.output() for node in exits], random)
    writer.loop(enclosure.loop)
    inputs = [hoisted(x) if x in read else x for x in arguments]
    controls = {before: None for entry in frame for before in entry.controls if before not in inside}
    loop, report = writer.finish(
        graph.unique_name(f"{enclosure.name}/loop"), first.device, inputs, controls, graph.threads
    )
    loop.attributes = {**loop.attributes, "_polls": attribute_value(any(map(may_block, enclosure.nodes)))}
    replacements.update({node: _identity(node, node.name, loop.output(i)) for i, node in enumerate(exits)})
    record.loops.append(report)
    return [loop, *anchors, *states, *constants.values()]


def _constant_nodes(nodes: Sequence[Node]) -> set[Node]:
    """Those that depend on constants alone and cannot fail, so that they may run once, before the loop."""
    found: set[Node] = set()
    for node in nodes:
        is_known = node.op in RULES and node.inputs and node.types and all(x.known is not None for x in node.types)
        if node.op == "Const" or ((is_known or _is_valid_list(node)) and all(x.node in found for x in node.inputs)):
            found.add(node)
    return found


def _is_valid_list(node: Node) -> bool:
    if node.op != "TensorListFromTensor":
        return False
    shape, declared = node.inputs[0].type.shape, node.inputs[1].type.known
    return bool(shape) and declared is not None and declared.tolist() in (-1, list(shape or ())[1:])


def _is_exit_of(node: Node, loop: Loop) -> bool:
    source = node.inputs[0].node
    return source.op == "Switch" and source.inputs[1] == loop.test


def _identity(like: Node, name: str, x: Output) -> Node:
    return Node(name, "Identity", like.device, {"T": attribute_value(like.dtype)}, [x], like.types[:1], inferred=[None])


def _passed(x: Output) -> Output:
    return x.node.inputs[x.index if x.node.op == "IdentityN" else 0]


def _form(x: Output) -> Form:
    return Form(x.type.dtype, x.type.shape)


def _operation(node: Node) -> Operation | None:
    if isinstance(node, KernelNode):
        return None if node.program.narrowed else node.kernel
    return operations.of_stock_op(node)


class _Writer:
    """Nodes that only pass a tensor on share its register."""

    def __init__(
        self,
        arguments: Sequence[Output],
        constants: Container[Node],
        results: Sequence[Output],
        random: Mapping[Node, streams.Parts],
    ) -> None:
        self._constants, self._results, self._random = constants, results, random
        self.assembler = Assembler(list(map(_form, arguments)))
        self._registers = {x: i for i, x in enumerate(arguments)}
        sides = {"Tin": arguments, "Tout": results}
        types = {name: attribute_value([tf.as_dtype(x.type.dtype) for x in side]) for name, side in sides.items()}
        self._nodes = [Node("types", "", attributes=types)]

    def finish(
        self, name: str, device: str, inputs: list[Output], controls: dict[Node, None], threads: int
    ) -> tuple[Node, LoopReport]:
        self.assembler.results = list(map(self.register, self._results))
        definitions, (note, *nodes) = graph_pb2.GraphDef(), self._nodes
        for node in self._nodes:
            node.write(definitions, [x.name for x in node.inputs])
        known = {i: own for i, node in enumerate(nodes, 1) if (own := _operation(node)) is not None}
        packing = {i for i, node in enumerate(nodes, 1) if node.op in operations.ON_PACKED_LISTS}
        code = inline(self.assembler, known, packing, host(threads), plans.dtype_number)
        routine = plans.routine_attribute(code.routine, definitions.SerializeToString(), code.image)
        attributes = {**note.attributes, "shapes": proven_shapes(self._results), "routine": attribute_value(routine)}
        op = Node(name, "IpuLoop", device, attributes, inputs, [x.type for x in self._results], controls, stateful=True)
        inlined = frozenset(node.name for i, node in enumerate(nodes, 1) if i in code.nodes)
        return op, LoopReport(name, tuple((node.name, node.op) for node in nodes), inlined, code.source)

    def register(self, x: Output) -> int:
        return self._registers[self._source(x)]

    def _source(self, x: Output) -> Output:
        while x not in self._registers and x.node.op in _ALIASES:
            x = _passed(x)
        return x

    def _define(self, outputs: Sequence[Output]) -> list[int]:
        self._registers.update({x: self.assembler.register(_form(x)) for x in outputs})
        return [self._registers[x] for x in outputs]

    def loop(self, loop: Loop) -> None:
        varying = {}
        for merge in loop.merges:
            later = following(merge)
            assert later is not None
            if self._source(later) == merge.output():
                self._registers[merge.output()] = self.register(carried(merge))
            else:
                varying[merge] = later
        state = self._define([merge.output() for merge in varying])
        self.assembler.move([self.register(carried(merge)) for merge in varying], state)
        start = self.assembler.here
        self.block(loop.head)
        targets = self.assembler.branch(self.register(loop.test))
        body = self.assembler.here
        self.block(loop.body)
        self.assembler.move(list(map(self.register, varying.values())), state)
        self.assembler.branch().append(start)
        targets += [self.assembler.here, body]

    def _choice(self, choice: Choice) -> None:
        merged = self._define([merge.output() for merge in choice.merges])
        targets, ends = self.assembler.branch(self.register(choice.test)), []
        for i, arm in enumerate(choice.arms):
            targets.append(self.assembler.here)
            self.block(arm)
            self.assembler.move([self.register(inputs[i]) for inputs in choice.merges.values()], merged)
            ends.append(self.assembler.branch())
        for end in ends:
            end.append(self.assembler.here)

    def block(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, Loop):
                self.loop(step)
            elif isinstance(step, Choice):
                self._choice(step)
            elif step in self._random:
                _, draw, numbers = self._random[step]
                self.block([draw, numbers])
                self._registers[step.output()] = self.register(numbers.output())
            elif step.op not in (*_ALIASES, "NoOp") and step not in self._constants:
                outputs = self._define(list(map(step.output, range(len(step.types)))))
                self.assembler.run(len(self._nodes), list(map(self.register, step.inputs)), outputs)
                self._nodes.append(step)
