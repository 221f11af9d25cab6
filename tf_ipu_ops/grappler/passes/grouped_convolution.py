"""Keras runs a grouped convolution on the CPU as a nested XLA call. With one channel to a group, it is depthwise."""

from __future__ import annotations

import dataclasses
from typing import Sequence

import numpy as np
import tensorflow as tf

from tf_ipu_ops import compat
from tf_ipu_ops.grappler.graph import Graph, Node, Output, TensorType, constant_node, variable_shape

_CONVOLUTIONS = {"Conv2D": "", "Conv2DBackpropInput": "BackpropInput", "Conv2DBackpropFilter": "BackpropFilter"}
_PLUMBING = {"ReadVariableOp", "Identity", "NoOp", "Const", "Shape", "ShapeN"}
_SHARED_ATTRIBUTES = ("T", "strides", "padding", "data_format", "dilations")


def rewrite(graph: Graph, call: Node) -> Sequence[Node] | None:
    """Inlines a call that holds nothing but such a convolution, or its gradients."""
    if call.op not in ("PartitionedCall", "StatefulPartitionedCall"):
        return None
    function = graph.functions.get(call.attribute("f").name)
    used = {node.op for node in function.node_def} - _PLUMBING if function else set()
    if not used or not used <= _CONVOLUTIONS.keys():
        return None
    body = compat.function_def_to_graph.function_def_to_graph(function)
    for parameter, given in zip(body.inputs, call.inputs):
        if given.type.dtype != "resource":
            parameter.set_shape(given.node.inferred[given.index])
        for read in (op for op in parameter.consumers() if op.type == "ReadVariableOp"):
            read.outputs[0].set_shape(variable_shape(given))
    if not all(_is_depthwise(op) for op in body.get_operations() if op.type in _CONVOLUTIONS):
        return None

    outputs = {x.name: given for x, given in zip(body.inputs, call.inputs)}
    # In a loop or a branch, the body's constants need an edge that says when they run.
    start = call.inputs[-1]
    pivot = call.derive(
        graph.unique_name(f"{call.name}/start"), "Identity", [start], [start.type], T=tf.as_dtype(start.type.dtype)
    )
    nodes = [pivot]
    for op in body.get_operations():
        if op.type in ("Placeholder", "NoOp"):
            continue
        types = [TensorType(x.dtype.name, tuple(x.shape) if x.shape.is_fully_defined() else None) for x in op.outputs]
        name = graph.unique_name(f"{call.name}/{op.name}")
        attributes = {key: value for key, value in op.node_def.attr.items() if not key.startswith("_")}
        node = call.derive(name, op.type, [outputs[x.name] for x in op.inputs], types, **attributes)
        node.controls.update({pivot: None} if op.type in ("Const", *_CONVOLUTIONS) else {})
        node.stateful = op.type == "ReadVariableOp"
        nodes += _depthwise(graph, node, _filter_shape(op)) if op.type in _CONVOLUTIONS else [node]
        outputs.update((x.name, nodes[-1].output(i)) for i, x in enumerate(op.outputs))
    results = [outputs[x.name] for x in body.outputs]
    end = call.derive(call.name, "IdentityN", results, call.types, T=[x.dtype for x in body.outputs])
    return [*nodes, dataclasses.replace(end, inferred=call.inferred)]


def _filter_shape(op: tf.Operation) -> list[int]:
    return list((op.outputs[0] if op.type.endswith("Filter") else op.inputs[1]).shape.with_rank(4))


def _is_depthwise(op: tf.Operation) -> bool:
    image = op.outputs[0] if op.type.endswith("Input") else op.inputs[0]
    shape, strides = _filter_shape(op), op.get_attr("strides")
    return bool(
        None not in shape
        and shape[2:] == [1, image.shape.with_rank(4)[3]]
        and image.dtype in (tf.float32, tf.float64)
        and op.get_attr("data_format") == b"NHWC"
        and op.get_attr("padding") != b"EXPLICIT"
        and strides[1] == strides[2]  # TensorFlow's own depthwise kernels need these two.
        and set(op.get_attr("dilations")) == {1}
    )


def _depthwise(graph: Graph, node: Node, grouped: Sequence[int]) -> list[Node]:
    """The filters of the two forms hold the same numbers in the same order, with the last two axes exchanged."""
    nodes: list[Node] = []

    def add(op: str, inputs: Sequence[Output], shape: Sequence[int] | None, **attributes: object) -> Output:
        types = [TensorType(node.types[0].dtype, None if shape is None else tuple(shape))]
        nodes.append(node.derive(graph.unique_name(f"{node.name}/{op}"), op, inputs, types, **attributes))
        return nodes[-1].output()

    def constant(shape: Sequence[int]) -> Output:
        value = TensorType("int32", (4,), np.array(shape))
        made = constant_node(graph.unique_name(f"{node.name}/shape"), node.device, value)
        nodes.append(dataclasses.replace(made, controls=dict(node.controls)))
        return nodes[-1].output()

    def reshaped(x: Output, shape: Sequence[int]) -> Output:
        return add("Reshape", [x, constant(shape)], shape, T=node.dtype, Tshape=tf.int32)

    exchanged = [*grouped[:2], grouped[3], 1]
    op = f"DepthwiseConv2dNative{_CONVOLUTIONS[node.op]}"
    attributes = {key: value for key, value in node.attributes.items() if key in _SHARED_ATTRIBUTES}
    first, second, *rest = node.inputs
    if op.endswith("Filter"):
        reshaped(add(op, [first, constant(exchanged), *rest], exchanged, **attributes), grouped)
    else:
        add(op, [first, reshaped(second, exchanged), *rest], None, **attributes)
    return nodes
