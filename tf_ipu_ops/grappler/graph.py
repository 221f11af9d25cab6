"""The graph that the passes edit: a GraphDef with its edges resolved and its outputs' types attached."""

from __future__ import annotations

import collections
import dataclasses
from typing import Any, Iterable, Iterator, Mapping, NamedTuple, Sequence

import tensorflow as tf
from tensorflow.core.framework import attr_value_pb2, function_pb2, graph_pb2, node_def_pb2

from tf_ipu_ops.ir import convex, dtypes, sizes
from tf_ipu_ops.ir.sizes import Dim

CONTROL_FLOW = frozenset({"Switch", "_SwitchN", "Merge", "Enter", "Exit", "NextIteration", "LoopCond"})


_SMALL_CONSTANT_BYTES = 1 << 13


class TensorType(NamedTuple):
    """What a tensor is expected to be. Kernels check this when they run, so it need not be proven."""

    dtype: str
    shape: tuple[Dim, ...] | None = None
    known: Any = None
    """Its values, as a NumPy array."""

    @property
    def bytes(self) -> int:
        """An estimate, which is 0 if the rank is unknown."""
        return (
            0 if self.shape is None else sizes.estimate(sizes.product(self.shape)) * dtypes.ITEMSIZE.get(self.dtype, 0)
        )


class Output(NamedTuple):
    node: Node
    index: int  # type: ignore[assignment]

    @property
    def type(self) -> TensorType:
        return self.node.types[self.index]

    @property
    def name(self) -> str:
        return f"{self.node.name}:{self.index}" if self.index else self.node.name


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    name: str
    op: str
    device: str = ""
    attributes: Mapping[str, attr_value_pb2.AttrValue] = dataclasses.field(default_factory=dict)
    inputs: list[Output] = dataclasses.field(default_factory=list)
    types: list[TensorType] = dataclasses.field(default_factory=list)
    controls: dict[Node, None] = dataclasses.field(default_factory=dict)
    stateful: bool = False
    on_host: bool = True
    """Whether it runs on this process's CPU."""
    source: node_def_pb2.NodeDef | None = None
    """The definition that it was read from."""
    inferred: Sequence[Sequence[int | None] | None] = ()
    """What TensorFlow has proven of its outputs' shapes, as opposed to what `types` expects."""

    def __repr__(self) -> str:
        return f"<{self.op} {self.name}>"

    @property
    def dtype(self) -> tf.DType:
        return tf.as_dtype(self.types[0].dtype)

    def output(self, index: int = 0) -> Output:
        return Output(self, index)

    def attribute(self, name: str, default: Any = None) -> Any:
        """An attribute as a Python value. Types come as names, and strings as `str`."""
        if name not in self.attributes:
            return default
        value = self.attributes[name]
        kind = value.WhichOneof("value")
        if kind == "list":
            return list(value.list.i)
        if kind == "type":
            return tf.as_dtype(value.type).name
        return value.s.decode() if kind == "s" else kind and getattr(value, kind)

    def derive(
        self, name: str, op: str, inputs: Sequence[Output], types: Sequence[TensorType], **attributes: Any
    ) -> Node:
        """A new node that runs where this one does, and no earlier."""
        values = {key: attribute_value(value) for key, value in attributes.items()}
        unproven = [None] * len(types)
        return Node(name, op, self.device, values, list(inputs), list(types), dict(self.controls), inferred=unproven)

    def write(self, graph: graph_pb2.GraphDef, inputs: Iterable[str] | None = None) -> node_def_pb2.NodeDef:
        definition = graph.node.add()
        if self.source is not None:
            definition.CopyFrom(self.source)
            del definition.input[:]
        else:
            for key, value in self.attributes.items():
                definition.attr[key].CopyFrom(value)
        definition.name, definition.op, definition.device = self.name, self.op, self.device
        if inputs is None:
            inputs = [*(x.name for x in self.inputs), *(f"^{node.name}" for node in self.controls)]
        definition.input.extend(inputs)
        return definition


def attribute_value(value: Any) -> attr_value_pb2.AttrValue:
    if isinstance(value, attr_value_pb2.AttrValue):
        return value
    if isinstance(value, list):
        return attr_value_pb2.AttrValue(list={"type": [dtype.as_datatype_enum for dtype in value]})
    if isinstance(value, tf.DType):
        return attr_value_pb2.AttrValue(type=value.as_datatype_enum)
    return attr_value_pb2.AttrValue(**{{bytes: "s", bool: "b", int: "i"}[type(value)]: value})


def constant_node(name: str, device: str, value: TensorType) -> Node:
    dtype = tf.as_dtype(value.dtype)
    tensor = attr_value_pb2.AttrValue(tensor=tf.make_tensor_proto(value.known.astype(dtype.as_numpy_dtype), dtype))
    return Node(
        name, "Const", device, {"dtype": attribute_value(dtype), "value": tensor}, types=[value], inferred=[None]
    )


def small_constant(node: Node) -> Any:
    """The value of a `Const` node as a NumPy array, or None if it is large or not numeric."""
    (expected,), value = node.types, node.attributes["value"]
    if expected.known is None and expected.dtype in dtypes.ALL and value.HasField("tensor"):
        return tf.make_ndarray(value.tensor) if expected.bytes <= _SMALL_CONSTANT_BYTES else None
    return expected.known


class Graph:
    """`nodes` is in topological order, the back edges of loops aside."""

    def __init__(self, definition: graph_pb2.GraphDef, required: Iterable[str] = (), threads: int = 1) -> None:
        self.definition = definition
        self.threads = threads
        self.required = set(required)
        """Names that must stay in the graph, and run."""
        self.refused_loops: dict[str, str] = {}
        """By name, why each loop stays with TensorFlow's executor."""
        self.functions: dict[str, function_pb2.FunctionDef] = {f.signature.name: f for f in definition.library.function}
        self.nodes = [Node(n.name, n.op, n.device, n.attr, source=n) for n in definition.node]
        self.names = {node.name for node in self.nodes}
        self._suffixes: collections.Counter[str] = collections.Counter()
        by_name = {node.name: node for node in self.nodes}
        for node, source in zip(self.nodes, definition.node):
            for name in source.input:
                if name.startswith("^"):
                    node.controls[by_name[name[1:]]] = None
                else:
                    name, _, index = name.partition(":")
                    node.inputs.append(Output(by_name[name], int(index or 0)))

    def unique_name(self, stem: str) -> str:
        name = stem
        while name in self.names:
            self._suffixes[stem] += 1
            name = f"{stem}_{self._suffixes[stem]}"
        self.names.add(name)
        return name

    def parents(self) -> dict[Node, list[Node]]:
        """What must run before each node. A loop counts as a whole: its exits follow its entries and its body."""
        loops: dict[str, list[Node]] = {}
        for node in self.nodes:
            if node.op == "Enter":
                loops.setdefault(node.attribute("frame_name"), []).append(node)
            elif node.op == "Merge" and any(x.node.op == "NextIteration" for x in node.inputs):
                loops.setdefault(_frame_name(node), []).extend(x.node for x in node.inputs)
        return {
            node: [
                *(x.node for x in node.inputs if x.node.op != "NextIteration"),
                *node.controls,
                *(loops[_frame_name(node)] if node.op == "Exit" else ()),
            ]
            for node in self.nodes
        }

    def consumers(self) -> dict[Output, list[Node]]:
        found: dict[Output, list[Node]] = {}
        for node in self.nodes:
            for x in node.inputs:
                found.setdefault(x, []).append(node)
        return found

    def substitute(self, nodes: Mapping[Node, Node], outputs: Mapping[Output, Output] | None = None) -> None:
        """Puts each of `nodes`' values in place of its keys. An output keeps its index unless `outputs` has it."""
        if not nodes and not outputs:
            return

        def moved(x: Output) -> Output:
            if outputs and x in outputs:
                return moved(outputs[x])
            return Output(nodes[x.node], x.index) if x.node in nodes else x

        self.nodes = list(dict.fromkeys(nodes.get(node, node) for node in self.nodes))
        for node in self.nodes:
            node.inputs = list(map(moved, node.inputs))
            if node.controls:
                node.controls = {nodes.get(before, before): None for before in node.controls}
        self.tidy()

    def tidy(self) -> None:
        """Drops what nothing needs, and restores the order."""
        pending = [node for node in self.nodes if node.name in self.required or _has_effect(node)]
        live = set(pending)
        while pending:
            node = pending.pop()
            for parent in (*(x.node for x in node.inputs), *node.controls):
                if parent not in live:
                    live.add(parent)
                    pending.append(parent)
        self.nodes = [node for node in self.nodes if node in live]
        self.nodes = convex.topological_order(self.parents())

    def __iter__(self) -> Iterator[Node]:
        return iter(self.nodes)

    def to_graph_def(self) -> graph_pb2.GraphDef:
        result = graph_pb2.GraphDef(versions=self.definition.versions)
        for node in self.nodes:
            node.write(result)
        return result


def carried(node: Node) -> Output:
    """The input that a control flow node passes on; for a loop's `Merge`, the one that enters the loop."""
    return next(x for x in node.inputs if x.node.op != "NextIteration")


def variable_shape(handle: Output) -> tuple[int, ...] | None:
    """The shape that a function's argument declares for the variable behind `handle`, if that is complete."""
    while handle.node.op in (*CONTROL_FLOW, "Identity"):
        handle = carried(handle.node)
    declared = handle.node.attributes["_handle_shapes"].list.shape if "_handle_shapes" in handle.node.attributes else ()
    shape = tf.TensorShape(declared[0] if declared else None)
    return tuple(shape) if shape.is_fully_defined() else None


def _has_effect(node: Node) -> bool:
    return node.op in ("_Arg", "_Retval") or (node.stateful and node.op not in ("ReadVariableOp", "VariableShape"))


def _frame_name(node: Node) -> str:
    """The loop that a `Merge` or an `Exit` belongs to."""
    while node.op != "Enter":
        node = carried(node).node
    return str(node.attribute("frame_name"))
