"""Finds the values that differ between replicas, the only ones that a replicated program may compute by custom op.

Graphcore's compiler keeps the replicas' weights equal by proving which values are identical: it rounds those with one
seed, and shards their work. It takes a custom op's output for differing, unless the op declares it identical whatever
its operands. A custom op on a value that differs anyway leaves every such proof as it was.
"""

from __future__ import annotations

import re
import weakref
from typing import AbstractSet, Callable, Iterable, Optional

import tensorflow as tf

from tf_ipu_ops import compat

SHAPE_READERS = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")

_SOURCES = ("PopDatastreamInfeedDequeue", "ReplicationIndex")
# Collectives make values identical, and Graphcore's compiler merges accumulations with the collectives after them.
_MAY_EQUALIZE = re.compile("Replica|AllReduce|AllGather|Collective|Popdist|GradientAccumul")

Positions = AbstractSet[int]
CallRule = Callable[[tf.Operation, Positions], Optional[Positions]]
"""From the differing inputs of a node that calls functions to its differing outputs. None for any other node."""

_traces: weakref.WeakKeyDictionary[tf.Graph, tuple[int, set[str]]] = weakref.WeakKeyDictionary()


def ipu_count() -> int | None:
    """The most IPUs that a device has, in all its processes, or None before the system is configured."""
    ipu = compat.graphcore()
    with tf.init_scope():
        try:
            config = max(ipu.config.get_ipu_config(), key=lambda each: len(each.device_config))
        except RuntimeError:
            return None
    counts = [
        device.auto_count or ipu.utils.get_num_of_ipus_in_device(f"/device:IPU:{i}")
        for i, device in enumerate(config.device_config)
    ]
    return int(max(counts) * max(config.multi_replica_process_count, 1))


def differs(tensor: tf.Tensor) -> bool:
    """Whether the trace so far of the graph of `tensor` shows that it differs between replicas."""
    seen, names = _traces.get(tensor.graph, (0, set()))
    nodes = tensor.graph.get_operations()
    _traces[tensor.graph] = len(nodes), differing(nodes[seen:], names)
    return tensor.name in _traces[tensor.graph][1]


def differing(nodes: Iterable[tf.Operation], given: Iterable[str], call_rule: CallRule | None = None) -> set[str]:
    """The names of the tensors that are sure to differ if those `given` do."""
    names = set(given)
    for node in nodes:
        inputs = {i for i, x in enumerate(node.inputs) if x.name in names}
        outputs = call_rule(node, inputs) if call_rule else None
        names.update(node.outputs[i].name for i in (_outputs(node, inputs) if outputs is None else outputs))
    return names


def _outputs(node: tf.Operation, inputs: Positions) -> Iterable[int]:
    if node.type in _SOURCES:
        return range(len(node.outputs))
    calls = any(attribute.type in ("func", "list(func)") for attribute in node.op_def.attr)
    if not inputs or calls or node.type in SHAPE_READERS or _MAY_EQUALIZE.search(node.type):
        return ()
    if node.type == "IdentityN":
        return inputs
    if node.type.startswith("FusedBatchNorm"):
        return (0,)  # The statistics may be taken over all replicas.
    return range(len(node.outputs))
