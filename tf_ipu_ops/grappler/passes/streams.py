"""Takes a loop's stateful random op apart, so that the loop's own code can draw the same numbers."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_ipu_ops.grappler.graph import Graph, Node, TensorType
from tf_ipu_ops.grappler.passes import operations

_STATELESS = {
    "RandomUniform": "StatelessRandomUniformV2",
    "RandomUniformInt": "StatelessRandomUniformIntV2",
    "RandomStandardNormal": "StatelessRandomNormalV2",
}
_MOST_NUMBERS = 256
_STEPS_PER_NUMBER = 256
"""TensorFlow's kernels advance their generators by so much."""


class Parts(NamedTuple):
    stream: Node
    """It runs before the loop, and holds the state."""
    draw: Node
    numbers: Node


def taken_apart(graph: Graph, node: Node) -> Parts | None:
    """None unless it draws a few numbers, of a constant shape."""
    shape = operations.constant(node.inputs[0]) if node.op in _STATELESS else None
    if shape is None or shape.ndim != 1 or (shape < 1).any() or np.prod(shape, dtype=float) > _MOST_NUMBERS:
        return None
    seeds = {name: node.attribute(name, 0) for name in ("seed", "seed2")}
    stream = node.derive(
        graph.unique_name(f"{node.name}/stream"), "IpuStream", [], [TensorType("uint64", (3,))], **seeds
    )
    stream.stateful = True
    state = [TensorType("uint64", (1,)), TensorType("uint64", (2,)), TensorType("int32", (), np.array(1))]
    count = int(np.prod(shape)) * _STEPS_PER_NUMBER
    draw = node.derive(graph.unique_name(f"{node.name}/draw"), "IpuDraw", [stream.output()], state, count=count)
    inputs = [node.inputs[0], *map(draw.output, range(3)), *node.inputs[1:]]
    types = {"dtype": node.dtype, "Tshape": tf.as_dtype(node.inputs[0].type.dtype)}
    numbers = node.derive(node.name, _STATELESS[node.op], inputs, node.types, **types)
    return None if operations.of_stock_op(numbers) is None else Parts(stream, draw, numbers)
