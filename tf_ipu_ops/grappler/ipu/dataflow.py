"""The live part of a trace, with each mark taken as one node, and plain identities looked through."""

from __future__ import annotations

import functools
from typing import Callable, Container, NamedTuple, Sequence

import tensorflow as tf

from tf_ipu_ops import compat
from tf_ipu_ops.custom_ops.mark_attributes import FORMULA_ATTRIBUTE, NAME_ATTRIBUTE
from tf_ipu_ops.custom_ops.poplar import binding as poplar
from tf_ipu_ops.custom_ops.poplar.lowering import Unsupported
from tf_ipu_ops.custom_ops.poplar.replicas import SHAPE_READERS
from tf_ipu_ops.grappler.record import Refusal
from tf_ipu_ops.ir import serialize
from tf_ipu_ops.ir.formula import Formula

_loads = functools.lru_cache(maxsize=1024)(serialize.loads)


class Mark(NamedTuple):
    name: str
    formula: Formula


class Dataflow:
    """`nodes` are those that `results` or an effect needs, in the order in which they were made."""

    def __init__(
        self,
        nodes: Sequence[tf.Operation],
        results: Sequence[tf.Tensor | tf.Operation],
        why_stock: Callable[[tf.Operation], str | None],
        unread_inputs: Callable[[tf.Operation], Container[int]],
    ) -> None:
        self._unread_inputs = unread_inputs
        self.why_stock = why_stock
        """Why a node must not become part of a Poplar call, if it must not."""
        self.marks: dict[tf.Operation, Mark] = {}
        """Those that will become Poplar calls. The others stand for their stock form."""
        self.declined: list[Refusal] = []
        self.results = {_source(x).ref() for x in results if isinstance(x, tf.Tensor)}
        known = set(nodes)
        pending = [_source(x).op if isinstance(x, tf.Tensor) else x for x in results]
        pending += [node for node in nodes if node.op_def.is_stateful]
        live = set()
        while pending:
            node = pending.pop()
            if node in known and node not in live:
                live.add(node)
                self._note_mark(node)
                pending += [*(x.op for x in self.operands(node)), *node.control_inputs]
        self.nodes = [node for node in nodes if node in live]

        self._readers: dict[object, set[tf.Operation]] = {}
        self._bits = {node: 1 << i for i, node in enumerate(self.nodes)}
        self._ancestors: dict[tf.Operation, int] = {}
        for node in self.nodes:
            self._ancestors[node] = self._bits[node]
            for x in self.operands(node):
                self._ancestors[node] |= self._ancestors.get(x.op, 0)
                if node.type not in SHAPE_READERS or not x.shape.is_fully_defined():
                    self._readers.setdefault(x.ref(), set()).add(node)

    def operands(self, node: tf.Operation) -> list[tf.Tensor]:
        unread = (0,) if node in self.marks else self._unread_inputs(node)
        return [_source(x) for i, x in enumerate(node.inputs) if i not in unread]

    def is_needed(self, tensor: tf.Tensor) -> bool:
        return bool(self.readers(tensor)) or tensor.ref() in self.results

    def op_name(self, node: tf.Operation) -> str:
        return self.marks[node].name if node in self.marks else str(node.type)

    def readers(self, tensor: tf.Tensor) -> set[tf.Operation]:
        """The nodes that need the values of `tensor`."""
        return self._readers.get(tensor.ref(), set())

    def depends(self, node: tf.Operation, on: tf.Operation) -> bool:
        return bool(self._ancestors[node] & self._bits[on])

    def _note_mark(self, node: tf.Operation) -> None:
        attributes = node.node_def.attr if node.type == "IdentityN" else {}
        if FORMULA_ATTRIBUTE not in attributes or not runs_on_ipu(node) or poplar.is_constant(node.outputs[0]):
            return
        mark = Mark(attributes[NAME_ATTRIBUTE].s.decode(), _loads(attributes[FORMULA_ATTRIBUTE].s))
        reason = self.why_stock(node)
        try:
            poplar.plan(*mark, [x.shape for x in list(node.inputs)[1:]])
        except Unsupported as error:
            reason = str(error)
        if reason:
            self.declined.append(Refusal(node.name, f"{mark.name} stays in stock ops: {reason}"))
        else:
            self.marks[node] = mark


def _source(x: tf.Tensor) -> tf.Tensor:
    while x.op.type == "Identity" and not x.op.control_inputs and runs_on_ipu(x.op):
        x = x.op.inputs[0]
    return x


def runs_on_ipu(node: tf.Operation) -> bool:
    """A node without a device runs where its function does."""
    device = tf.DeviceSpec.from_string(node.device).device_type
    return device in (None, "IPU") and compat.OUTSIDE_COMPILATION not in node.node_def.attr
