"""The least time that a step could take on this machine, with its matrix products done as the graph states them."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Iterable, Iterator

import numpy as np
import opt_einsum
import tensorflow as tf

from benchmarks import timing

_WRITES = ("Assign", "ResourceApply", "ResourceScatter")


def milliseconds(step: tf.types.experimental.ConcreteFunction) -> float:
    """The longer of the step's products at the matrix rate, and of its variables' bytes at the copy rate."""
    arithmetic = sum(count / matrix_rate(dtype) for dtype, count in flops(step.graph).items())
    traffic = unavoidable_bytes(step)
    return max(arithmetic, traffic / copy_rate(traffic))


@functools.lru_cache(maxsize=None)
def matrix_rate(dtype: str, size: int = 1536) -> float:
    """Flops a millisecond on a large product, by the faster of TensorFlow and NumPy."""
    array = np.ones((size, size), dtype)
    tensor = tf.constant(array)
    products = (lambda: array @ array, lambda: tensor @ tensor)
    return 2 * size**3 / min(timing.elapsed(product) for product in products for _ in range(6))


def copy_rate(traffic: int) -> float:
    """Bytes read and written a millisecond, when there are about `traffic` of them."""
    tensor = tf.ones(max(traffic // 8, 1 << 18))
    return 8 * tensor.shape[0] / min(timing.elapsed(lambda: -tensor) for _ in range(8))


def unavoidable_bytes(step: tf.types.experimental.ConcreteFunction) -> int:
    """Each variable read once, and written once if the step updates it."""
    sizes = {id(v.handle): v.shape.num_elements() * v.dtype.size for v in step.variables}
    return sum(
        sizes.get(id(handle), 0) * (1 + any(op.type.startswith(_WRITES) for op in placeholder.consumers()))
        for handle, placeholder in step.graph.captures
    )


def flops(graph: tf.Graph) -> collections.Counter[str]:
    """The multiplications and additions, by dtype, in the products and convolutions that `graph` needs."""
    total: collections.Counter[str] = collections.Counter()
    for op in _needed([*(tensor.op for tensor in graph.outputs), *graph.control_outputs]):
        if op.type.endswith(("While", "PartitionedCall")):
            is_loop = op.type.endswith("While")
            trips = _trips(op) if is_loop else 1
            body = graph._get_function(op.get_attr("body" if is_loop else "f").name).graph
            total.update({dtype: trips * count for dtype, count in flops(body).items()})
        elif count := _multiplications(op):
            total[op.outputs[0].dtype.name] += 2 * count
    return total


def _trips(loop: tf.Operation) -> int:
    """The loop's maximum_iterations, which Keras gives as the maximum of a constant."""
    limit = loop.inputs[1]
    return int(np.max(tf.get_static_value(limit.op.inputs[0] if limit.op.type == "Max" else limit)))


def _needed(roots: Iterable[tf.Operation]) -> Iterator[tf.Operation]:
    pending, seen = list(roots), set()
    while pending:
        op = pending.pop()
        if op not in seen:
            seen.add(op)
            pending += [*(tensor.op for tensor in op.inputs), *op.control_inputs]
            yield op


def _multiplications(op: tf.Operation) -> int:
    if op.type == "MatMul" or op.type.startswith("BatchMatMul"):
        transposed = op.get_attr("transpose_a" if op.type == "MatMul" else "adj_x")
        return op.outputs[0].shape.num_elements() * op.inputs[0].shape[-2 if transposed else -1]
    if op.type == "Einsum" and len(op.inputs) == 2:
        shapes = [tuple(tensor.shape) for tensor in op.inputs]
        _, path = opt_einsum.contract_path(op.get_attr("equation").decode(), *shapes, shapes=True)
        return math.prod(path.size_dict.values())
    if op.type.startswith(("Conv2D", "DepthwiseConv2d")):
        image = op.inputs[2] if "Backprop" in op.type else op.outputs[0]
        kernel = op.outputs[0] if op.type.endswith("Filter") else op.inputs[1]
        return image.shape.num_elements() * math.prod(kernel.shape[: 2 if op.type.startswith("Depthwise") else 3])
    return 0
