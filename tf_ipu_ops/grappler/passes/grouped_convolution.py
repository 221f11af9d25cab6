"""Keras runs a grouped convolution on the CPU as a nested XLA call, which this replaces by ops that can fuse.

TensorFlow can run those too. With one channel to a group, they are depthwise convolutions. Otherwise only its
`Conv2D` has groups, so the others become one for each group.
"""

from __future__ import annotations

import copy
import dataclasses
from typing import Any, NamedTuple, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import attr_value_pb2

from tf_ipu_ops import compat
from tf_ipu_ops.grappler.graph import Graph, Node, Output, TensorType, constant_node, variable_shape
from tf_ipu_ops.ir import dtypes

_DEPTHWISE = {"Conv2D": "", "Conv2DBackpropInput": "BackpropInput", "Conv2DBackpropFilter": "BackpropFilter"}
_CONVOLUTIONS = {*_DEPTHWISE, "Conv3D", "Conv3DBackpropInputV2", "Conv3DBackpropFilterV2"}
_PLUMBING = {"ReadVariableOp", "Identity", "NoOp", "Const", "Shape", "ShapeN", "ExpandDims", "Squeeze", "Reshape"}
_SHARED_ATTRIBUTES = ("T", "strides", "padding", "data_format", "dilations")


def rewrite(graph: Graph, call: Node, depthwise: bool) -> Sequence[Node] | None:
    """Inlines a call that holds nothing but such a convolution, or its gradients, if it is or is not `depthwise`."""
    if call.op not in ("PartitionedCall", "StatefulPartitionedCall"):
        return None
    function = graph.functions.get(call.attribute("f").name)
    used = {node.op for node in function.node_def} - _PLUMBING if function else set()
    if not used or not used <= _CONVOLUTIONS:
        return None
    body = _imported(function, call)
    forms = {op: _form(op) for op in body.get_operations() if op.type in _CONVOLUTIONS}
    if not all(form and form.is_depthwise == depthwise for form in forms.values()):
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
        form = forms.get(op)
        nodes += _Replacement(graph, node).of(form) if form else [node]
        outputs.update((x.name, nodes[-1].output(i)) for i, x in enumerate(op.outputs))
    results = [outputs[x.name] for x in body.outputs]
    end = call.derive(call.name, "IdentityN", results, call.types, T=[x.dtype for x in body.outputs])
    return [*nodes, dataclasses.replace(end, inferred=call.inferred)]


def _imported(function: Any, call: Node) -> Any:
    """The function's graph, with all the shapes that follow from those of the call's operands."""
    function = copy.deepcopy(function)
    given = {parameter.name: x for parameter, x in zip(function.signature.input_arg, call.inputs)}
    for read in (node for node in function.node_def if node.op == "ReadVariableOp" and node.input[0] in given):
        shape = tf.TensorShape(variable_shape(given[read.input[0]]))
        read.attr["_output_shapes"].CopyFrom(attr_value_pb2.AttrValue(list={"shape": [shape.as_proto()]}))
    shapes = [None if x.type.dtype == "resource" else tf.TensorShape(x.node.inferred[x.index]) for x in call.inputs]
    return compat.function_def_to_graph.function_def_to_graph(function, input_shapes=shapes)


class _Form(NamedTuple):
    filter_shape: list[int]
    groups: int
    is_depthwise: bool
    example_shape: list[int]


def _form(op: tf.Operation) -> _Form | None:
    """None unless it has groups, and TensorFlow's own kernels can take its place."""
    rank, strides = 5 if "3D" in op.type else 4, op.get_attr("strides")
    image = op.outputs[0] if "Input" in op.type else op.inputs[0]
    shape = list((op.outputs[0] if "Filter" in op.type else op.inputs[1]).shape.with_rank(rank))
    channels, is_dilated = image.shape.with_rank(rank)[-1], set(op.get_attr("dilations")) != {1}
    if not (all(shape) and channels and image.dtype.is_floating and op.get_attr("data_format").endswith(b"C")):
        return None
    groups, rest = divmod(channels, shape[-2])
    if groups < 2 or rest or shape[-1] % groups or (is_dilated and op.type != "Conv2D"):
        return None
    is_plain = rank == 4 and strides[1] == strides[2] and not is_dilated and op.get_attr("padding") != b"EXPLICIT"
    return _Form(shape, groups, shape[-2] == 1 and is_plain, op.outputs[0].shape.with_rank(rank).as_list()[1:])


class _Replacement:
    """The nodes that take the place of one convolution. The last gives its result."""

    def __init__(self, graph: Graph, node: Node) -> None:
        self.graph, self.node = graph, node
        self.nodes: list[Node] = []

    def of(self, form: _Form) -> list[Node]:
        if form.is_depthwise:
            self._depthwise(form)
        elif self.node.op == "Conv2D":
            self.nodes.append(self.node)
        else:
            self._one_for_each_group(form)
        if "Backprop" not in self.node.op and all(form.example_shape):  # oneDNN gives an empty batch the wrong shape.
            self._reshaped(self.nodes[-1].output(), [-1, *form.example_shape])
        return self.nodes

    def _depthwise(self, form: _Form) -> None:
        """The filters of the two forms hold the same numbers in the same order."""
        shape = [*form.filter_shape[:2], form.groups, form.filter_shape[3] // form.groups]
        op = f"DepthwiseConv2dNative{_DEPTHWISE[self.node.op]}"
        attributes = {key: value for key, value in self.node.attributes.items() if key in _SHARED_ATTRIBUTES}
        first, second, *rest = self.node.inputs
        if "Filter" in op:
            self._reshaped(self._add(op, [first, self._constant(shape), *rest], **attributes), form.filter_shape)
        else:
            self._add(op, [first, self._reshaped(second, shape), *rest], **attributes)

    def _one_for_each_group(self, form: _Form) -> None:
        """Every tensor is cut along its last axis, and the operand that is a shape follows suit."""
        node, count, last = self.node, form.groups, self._constant(-1)
        operands = []
        for x in node.inputs:
            if x.type.dtype in dtypes.INTEGERS:
                divisors = self._constant([*[1] * (len(form.filter_shape) - 1), count], x.type.dtype)
                operands.append(
                    [self._add("FloorDiv", [x, divisors], x.type.dtype, T=tf.as_dtype(x.type.dtype))] * count
                )
            else:
                parts = self._add("Split", [last, x], outputs=count, T=node.dtype, num_split=count).node
                operands.append(list(map(parts.output, range(count))))
        results = [self._add(node.op, own, **node.attributes) for own in zip(*operands)]
        self._add("ConcatV2", [*results, last], T=node.dtype, N=count, Tidx=tf.int32)

    def _add(self, op: str, inputs: Sequence[Output], dtype: Any = None, outputs: Any = 1, **attributes: Any) -> Output:
        types = [TensorType(dtype or self.node.types[0].dtype)] * outputs
        name = self.graph.unique_name(f"{self.node.name}/{op}")
        self.nodes.append(self.node.derive(name, op, inputs, types, **attributes))
        return self.nodes[-1].output()

    def _constant(self, values: int | Sequence[int], dtype: str = "int32") -> Output:
        node, array = self.node, np.array(values)
        made = constant_node(
            self.graph.unique_name(f"{node.name}/shape"), node.device, TensorType(dtype, array.shape, array)
        )
        self.nodes.append(dataclasses.replace(made, controls=dict(node.controls)))
        return self.nodes[-1].output()

    def _reshaped(self, x: Output, shape: Sequence[int]) -> Output:
        return self._add("Reshape", [x, self._constant(shape)], T=self.node.dtype, Tshape=tf.int32, _ipu_keep=True)
