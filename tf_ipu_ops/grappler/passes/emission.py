"""Compiles each kernel node, and gives it the attributes of the shim's op."""

from __future__ import annotations

import tensorflow as tf
from tensorflow.core.framework import attr_value_pb2, graph_pb2

from tf_ipu_ops.custom_ops.cpu import plans
from tf_ipu_ops.grappler.graph import Graph, Node, Output, attribute_value, constant_node
from tf_ipu_ops.grappler.marks import MarkedNode
from tf_ipu_ops.grappler.options import Options
from tf_ipu_ops.grappler.passes.fusion import KernelNode
from tf_ipu_ops.grappler.record import KernelReport, Record
from tf_ipu_ops.ir import sizes


def compile_kernels(graph: Graph, options: Options, record: Record) -> None:
    nodes = [node for node in graph if isinstance(node, KernelNode)]
    for node in nodes:
        node.program.overwritten = list(node.overwrites)
    for node, (attribute, sources) in zip(nodes, plans.link([node.program for node in nodes])):
        # Not the expected shapes: those are guesses, which Grappler would take for facts.
        shapes = [tf.TensorShape(x.node.inferred[x.index]).as_proto() for x in node.results]
        node.attributes = {
            "Tin": attribute_value([tf.as_dtype(x.type.dtype) for x in node.arguments]),
            "Tout": attribute_value([tf.as_dtype(output.dtype) for output in node.types]),
            "shapes": attr_value_pb2.AttrValue(list={"shape": shapes}),
            "kernel": attribute_value(attribute),
            "original": attribute_value(_original(node, graph).SerializeToString()),
        }
        members = tuple((m.name, m.table_name if isinstance(m, MarkedNode) else m.op) for m in node.members)
        record.kernels.append(
            KernelReport(node.name, members, sources, len(node.program.schedules[0].phases), _bytes_saved(node))
        )


def _bytes_saved(node: KernelNode) -> int:
    made = {write.buffer for stage in node.kernel.stages for write in stage.writes}
    return sum(sizes.estimate(buffer.bytes) for buffer in made if buffer not in node.memory.first)


def _original(node: KernelNode, graph: Graph) -> graph_pb2.GraphDef:
    """The kernel's members as a graph of their own, for arguments that it was not made for."""
    result = graph_pb2.GraphDef(versions=graph.definition.versions)
    names: dict[Output, str] = {}

    def boundary(op: str, index: int, x: Output, inputs: list[str]) -> str:
        attributes = {"T": attribute_value(tf.as_dtype(x.type.dtype)), "index": attribute_value(index)}
        return str(Node(f"{op}{index}", op, node.device, attributes).write(result, inputs).name)

    def name(x: Output) -> str:
        if x not in names and x.node not in node.members:
            names[x] = constant_node(f"_Const{len(names)}", node.device, x.type).write(result).name
        return names.get(x, x.name)

    for i, x in enumerate(node.arguments):
        names[x] = boundary("_Arg", i, x, [])
    for member, (inputs, controls) in node.members.items():
        waits = [f"^{before.name}" for before in controls if before in node.members]
        if isinstance(member, MarkedNode):
            form = member.stock_form(graph.unique_name, inputs)
            for step in form:
                step.write(result, [*(x.name if x.node in form else name(x) for x in step.inputs), *waits])
        else:
            member.write(result, [*map(name, inputs), *waits])
    for i, x in enumerate(node.results):
        boundary("_Retval", i, x, [x.name])
    return result
