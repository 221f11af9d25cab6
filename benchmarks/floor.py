"""The least time that a step could take on this machine, with its matrix products done as the graph states them."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Iterator

import numpy as np
import opt_einsum
import tensorflow as tf

from benchmarks import peak, timing

_WRITES = ("Assign", "ResourceApply", "ResourceScatter")
_LOOKUPS = ("GatherV2", "ResourceGather")
CAPTION = (
    "`floor` is the longer of the products, as the graph states them, at the measured peak rate of multiply-adds, and "
    "of the variables' bytes at the memory's measured rate."
)


def milliseconds(step: tf.types.experimental.ConcreteFunction) -> float:
    """The longer of the step's products at the peak rate, and of its variables' bytes at the memory's rate."""
    arithmetic = sum(count / peak.flops_a_millisecond(dtype) for dtype, count in flops(step.graph).items())
    traffic = unavoidable_bytes(step)
    return max(arithmetic, traffic / memory_rate(traffic))


def memory_rate(traffic: int) -> float:
    """Bytes a millisecond when there are about `traffic` of them, by the faster of copying and only reading."""
    whole, half = (tf.ones(max(traffic // 4, 1 << 19) // parts) for parts in (1, 2))
    passes = (lambda: -half, lambda: tf.reduce_sum(whole))
    return 4 * whole.shape[0] / min(timing.elapsed(one) for one in passes for _ in range(8))


def unavoidable_bytes(step: tf.types.experimental.ConcreteFunction) -> int:
    """Each variable read once, and written once if the step updates it. Of a table, only the rows that it looks up."""
    sizes = {id(v.handle): v.shape.num_elements() * v.dtype.size for v in step.variables}
    return sum(_bytes_moved(placeholder, sizes.get(id(handle), 0)) for handle, placeholder in step.graph.captures)


def _bytes_moved(handle: tf.Tensor, size: int) -> int:
    if any(op.type.startswith(_WRITES) for op in handle.consumers()):
        return 2 * size
    users = [
        u for op in handle.consumers() for u in (op.outputs[0].consumers() if op.type == "ReadVariableOp" else [op])
    ]
    if all(op.type in _LOOKUPS and op.outputs[0].shape.is_fully_defined() for op in users):
        return min(size, sum(op.outputs[0].shape.num_elements() * op.outputs[0].dtype.size for op in users))
    return size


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
    if op.type.startswith(("Conv2D", "Conv3D", "DepthwiseConv2d")):
        image = op.inputs[2] if "Backprop" in op.type else op.outputs[0]
        kernel = op.outputs[0] if "Filter" in op.type else op.inputs[1]
        return image.shape.num_elements() * math.prod(kernel.shape[: -2 if op.type.startswith("Depthwise") else -1])
    return 0
