"""Compiles each kernel node, and gives it the attributes of the shim's op."""

from __future__ import annotations

from typing import Iterable, Sequence

import tensorflow as tf
from tensorflow.core.framework import attr_value_pb2, graph_pb2

from tf_ipu_ops.custom_ops.cpu import plans
from tf_ipu_ops.grappler import fallbacks
from tf_ipu_ops.grappler.graph import Graph, Node, Output, attribute_value, constant_node, variable_shape
from tf_ipu_ops.grappler.marks import MarkedNode
from tf_ipu_ops.grappler.options import Options
from tf_ipu_ops.grappler.passes.fusion import KernelNode
from tf_ipu_ops.grappler.record import Deferred, KernelReport, Record
from tf_ipu_ops.ir import sizes

_SUMS = ("Add", "AddV2", "AddN", "Sub")
_IDLE = ("_Arg", "_Retval", "Const", "NoOp")


def compile_kernels(graph: Graph, options: Options, record: Record) -> None:
    nodes = [node for node in graph if isinstance(node, KernelNode)]
    for node in nodes:
        node.program.overwritten = list(node.overwrites)
    for node, (attribute, sources) in zip(nodes, plans.link([node.program for node in nodes])):
        members = tuple((m.name, m.table_name if isinstance(m, MarkedNode) else m.op) for m in node.members)
        arguments = [x.name for x in node.arguments]
        description = fallbacks.describe(
            record.title, node.name, node.kernel, arguments, dict(members), node.program.checked
        )
        node.attributes = {
            "Tin": attribute_value([tf.as_dtype(x.type.dtype) for x in node.arguments]),
            "Tout": attribute_value([tf.as_dtype(output.dtype) for output in node.types]),
            "shapes": proven_shapes(node.results),
            "kernel": attribute_value(attribute),
            "original": attribute_value(_original(node, graph).SerializeToString()),
            "description": attribute_value(description),
        }
        if len(nodes) == 1:
            node.attributes.update(_as_whole_function(node, graph, record.function))
        program = node.program
        record.narrowed.update(program.narrowed)
        figures = len(program.schedules[0].phases), _bytes_saved(node), program.packed_bytes
        record.kernels.append(KernelReport(node.name, members, sources, *figures, Deferred(program.text)))


def _as_whole_function(kernel: KernelNode, graph: Graph, function: str) -> dict[str, attr_value_pb2.AttrValue]:
    """If the function does nothing but run `kernel`, the attributes with which the shim can take a shortcut to it."""
    if kernel.overwrites or not all(node is kernel or (node.op in _IDLE and node.on_host) for node in graph):
        return {}
    results = {node.attribute("index"): node.inputs[0] for node in graph if node.op == "_Retval"}
    if any(x.node is not kernel for x in results.values()):
        return {}
    sources = [x.node.attribute("index") if x.node.op == "_Arg" else -1 for x in kernel.inputs]
    return {
        "function": attribute_value(function.encode()),
        "sources": attr_value_pb2.AttrValue(list={"i": sources}),
        "results": attr_value_pb2.AttrValue(list={"i": [results[i].index for i in range(len(results))]}),
    }


def proven_shapes(tensors: Sequence[Output]) -> attr_value_pb2.AttrValue:
    """Not the expected shapes: those are guesses, which Grappler would take for facts."""
    return _shapes(x.node.inferred[x.index] for x in tensors)


def _shapes(shapes: Iterable[Sequence[int | None] | None]) -> attr_value_pb2.AttrValue:
    return attr_value_pb2.AttrValue(list={"shape": [tf.TensorShape(shape).as_proto() for shape in shapes]})


def _bytes_saved(node: KernelNode) -> int:
    made = {write.buffer for stage in node.kernel.stages for write in stage.writes}
    return sum(sizes.estimate(buffer.bytes) for buffer in made if buffer not in node.memory.first)


def _shielded(node: KernelNode) -> set[Node]:
    """The members that Grappler must keep as they are.

    It would reassociate sums, which loses small guards and misnames errors, and take any maximum(x, a * x) for a leaky
    rectifier. A product's bias is left for it to fuse.
    """

    def is_bias(member: Node) -> bool:
        return any("MatMul" in x.node.op or "Conv" in x.node.op for x in node.members[member][0])

    edges = ((x.node, user) for user, (inputs, _) in node.members.items() for x in inputs if x.node in node.members)
    return {
        source
        for source, user in edges
        if (source.op in _SUMS and user.op in _SUMS and not is_bias(source))
        or (source.op, user.op) == ("Mul", "Maximum")
    }


def _original(node: KernelNode, graph: Graph) -> graph_pb2.GraphDef:
    """The kernel's members as a graph of their own, for arguments that it was not made for."""
    result = graph_pb2.GraphDef(versions=graph.definition.versions)
    names: dict[Output, str] = {}

    def boundary(op: str, index: int, x: Output, inputs: list[str], **facts: attr_value_pb2.AttrValue) -> str:
        attributes = {"T": attribute_value(tf.as_dtype(x.type.dtype)), "index": attribute_value(index), **facts}
        return str(Node(graph.unique_name(f"ipu{op}"), op, node.device, attributes).write(result, inputs).name)

    def name(x: Output) -> str:
        if x not in names and x.node not in node.members:
            names[x] = constant_node(graph.unique_name("ipu_Const"), node.device, x.type).write(result).name
        return names.get(x, x.name)

    shielded = _shielded(node)
    count = len(node.kernel.inputs)
    for i, x in enumerate(node.arguments[:count]):
        names[x] = boundary("_Arg", i, x, [], _output_shapes=proven_shapes([x]))
    for i, (x, (variable, _)) in enumerate(zip(node.arguments[count:], node.kernel.variables), count):
        dtypes, shapes = attribute_value([tf.as_dtype(variable.dtype)]), _shapes([variable_shape(x)])
        names[x] = boundary("_Arg", i, x, [], _handle_dtypes=dtypes, _handle_shapes=shapes)
    for member, (inputs, controls) in node.members.items():
        waits = [f"^{before.name}" for before in controls if before in node.members]
        if isinstance(member, MarkedNode):
            form = member.stock_form(graph.unique_name, inputs)
            for step in form:
                step.write(result, [*(x.name if x.node in form else name(x) for x in step.inputs), *waits])
        else:
            definition = member.write(result, [*map(name, inputs), *waits])
            if member in shielded:
                definition.attr["_ipu_keep"].b = True
    for i, x in enumerate(node.results):
        boundary("_Retval", i, x, [x.name])
    return result
