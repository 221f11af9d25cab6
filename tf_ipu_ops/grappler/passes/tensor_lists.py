"""Connects what is taken from a tensor list to what was put in, once unrolling has made the indices constants.

The list's own ops are left in place. They vanish if nothing that this could not follow still needs them.
"""

from __future__ import annotations

import math
from typing import Any, Optional, Sequence, Tuple

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import attr_value_pb2

from tf_ipu_ops.grappler.analysis import branches
from tf_ipu_ops.grappler.analysis.counting import Counter
from tf_ipu_ops.grappler.graph import Graph, Node, Output, TensorType, constant_node, small_constant
from tf_ipu_ops.ir import dtypes

LIST_OPS = frozenset(
    {"EmptyTensorList"}
    | {f"TensorList{name}" for name in ("FromTensor", "Reserve", "GetItem", "SetItem", "PushBack", "PopBack")}
    | {f"TensorList{name}" for name in ("Stack", "Length", "ElementShape")}
)

_Items = Tuple[Optional[Output], ...]
"""None is an element that was never set. It counts as zeros, of a shape that its reader decides."""


def forward_elements(graph: Graph) -> None:
    lists = _Lists(graph)
    for node, branch in branches.find_branches(graph).items():
        node.inputs = [lists.replaced.get(x, x) for x in node.inputs]
        is_list = node.op in LIST_OPS or (node.types and node.types[0].dtype == "variant")
        # In a branch or a loop, a constant that replaced an op would no longer run only when that did.
        if is_list and node.on_host and branch == branches.Branch():
            lists.visit(node)
    graph.substitute({}, lists.replaced)


def _source(x: Output) -> Node:
    return _source(x.node.inputs[0]) if x.node.op == "Identity" else x.node


def _constant_value(x: Output) -> Any:
    node = _source(x)
    return small_constant(node) if node.op == "Const" else None


class _Lists:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.counter = Counter()
        self.room: dict[Output, float] = {}
        """How many elements each list may hold."""
        self.declared: dict[Output, tf.TensorShape] = {}
        """The shape that each list demands of its elements, if it was reserved with a constant one."""
        self.items: dict[Output, _Items] = {}
        self.replaced: dict[Output, Output] = {}
        self.open_ended: set[Output] = set()
        self.zeros: dict[Output, Output] = {}
        """Zeros in the shape of each element. They stand for themselves."""
        taken = (self.counter.integer(node.inputs[1]) for node in graph if node.op == "TensorListGetItem")
        self.longest = min(len(graph.nodes), 1 + max((index or 0 for index in taken), default=0))

    def visit(self, node: Node) -> None:
        sources = [self.items.get(x) for x in node.inputs if x.type.dtype == "variant"]
        known = [items for items in sources if items is not None]
        if not node.inputs or len(known) < len(sources) or node.attribute("element_dtype") == "variant":
            return
        if not self.open_ended.isdisjoint(node.inputs):
            if node.op not in ("Identity", "TensorListGetItem", "TensorListSetItem"):
                return
            self.open_ended.update([node.output()] if node.op != "TensorListGetItem" else ())
        items = self._after(node, *known) if known else self._created(node)
        limit = self.counter.integer(node.inputs[1]) if node.op == "EmptyTensorList" else None
        room = limit if limit is not None and limit >= 0 else self.room.get(node.inputs[0], math.inf)
        if items is not None and len(items) <= room:
            self.items[node.output()], self.room[node.output()] = items, room
            self.declared[node.output()] = self._declared(node)

    def _declared(self, node: Node) -> tf.TensorShape:
        dims = _constant_value(node.inputs[0]) if node.op == "TensorListReserve" else None
        if dims is not None and dims.ndim == 1:
            return tf.TensorShape([None if n < 0 else n for n in dims.tolist()])
        return self.declared.get(node.inputs[0], tf.TensorShape(None))

    def _checked(self, node: Node, item: Output) -> Output:
        """`item`, or an error where the list would have refused it."""
        declared, proven = self._declared(node), tf.TensorShape(item.node.inferred[item.index])
        if proven.is_subtype_of(declared):
            return item
        shape = attr_value_pb2.AttrValue(shape=declared.as_proto())
        return self._add(node, "EnsureShape", [item], [item.type], shape=shape).output()

    def _created(self, node: Node) -> _Items | None:
        if node.op == "EmptyTensorList" and self.counter.integer(node.inputs[1]) is not None:
            return ()
        if node.op == "TensorListReserve":
            count = self.counter.integer(node.inputs[1])
            return None if count is None or count < 0 else (None,) * count
        if node.op != "TensorListFromTensor":
            return None
        stacked = node.inputs[0]
        shape = stacked.type.shape
        element = TensorType(stacked.type.dtype, shape[1:] if shape else None)
        if shape and isinstance(shape[0], int):
            if not shape[0]:
                return None
            unpack = self._add(node, "Unpack", [stacked], [element] * shape[0], num=shape[0], axis=0)
            return tuple(map(unpack.output, range(shape[0])))
        # Its length is unknown, so it is good for nothing but taking elements, each of which checks its own index.
        self.open_ended.add(node.output())
        return tuple(self._element(node, stacked, i, element) for i in range(self.longest))

    def _element(self, node: Node, stacked: Output, index: int, element: TensorType) -> Output:
        bounds = [self._constant(node, [number]) for number in (index, index + 1, 1)]
        return self._add(
            node, "StridedSlice", [stacked, *bounds], [element], Index=tf.int32, shrink_axis_mask=1
        ).output()

    def _constant(self, node: Node, value: Any, dtype: str = "int32") -> Output:
        made = constant_node(self._name(node), node.device, TensorType(dtype, np.shape(value), np.array(value)))
        made.controls = dict(node.controls)
        self.graph.nodes.append(made)
        return made.output()

    def _after(self, node: Node, items: _Items, *others: _Items) -> _Items | None:
        """The list that `node` returns, if it returns one. What else it returns is noted in `replaced`."""
        op = node.op.replace("TensorList", "")
        index = self.counter.integer(node.inputs[1]) if op in ("GetItem", "SetItem") else None
        if op == "Identity":
            return items
        if op == "ZerosLike":
            return tuple(x and self._zeros_like(node, x) for x in items)
        if op == "AddN" and all(len(other) == len(items) for other in others):
            return tuple(self._sum(node, [x for x in column if x]) for column in zip(items, *others))
        if op == "PushBack":
            return (*items, node.inputs[1])
        if op == "PopBack" and items and items[-1]:
            self.replaced[node.output(1)] = items[-1]
            return items[:-1]
        if op == "Length":
            self.replaced[node.output()] = self._constant(node, len(items))
        elif op == "Stack" and any(items) and node.attribute("num_elements", -1) in (-1, len(items)):
            like = next(x for x in items if x)  # Only elements of one shape can be stacked.
            filled = [x or self._zeros_like(node, like) for x in items]
            self.replaced[node.output()] = self._add(node, "Pack", filled, node.types, N=len(items), axis=0).output()
        elif index is not None and 0 <= index < len(items):
            if op == "SetItem":
                return (*items[:index], self._checked(node, node.inputs[2]), *items[index + 1 :])
            item = items[index] or self._unset(node)
            if item:
                self.replaced[node.output()] = item
        return None

    def _sum(self, node: Node, terms: Sequence[Output]) -> Output | None:
        terms = [x for x in terms if self.zeros.get(x) != x] or terms[:1]
        if len(terms) > 1:
            return self._add(node, "AddN", terms, [terms[0].type], N=len(terms)).output()
        return terms[0] if terms else None

    def _zeros_like(self, node: Node, like: Output) -> Output:
        if like not in self.zeros:
            zeros = self._add(node, "ZerosLike", [like], [like.type]).output()
            self.zeros[like] = self.zeros[zeros] = zeros
        return self.zeros[like]

    def _unset(self, node: Node) -> Output | None:
        """What `node` reads from an element that was never set, if it names the whole shape, as gradients do."""
        shape, dims = _source(node.inputs[2]), _constant_value(node.inputs[2])
        is_whole = shape.op in ("Shape", "ShapeN") or (dims is not None and dims.ndim == 1 and all(dims >= 0))
        if not is_whole or node.types[0].dtype not in dtypes.ALL:
            return None
        zero = self._constant(node, 0, node.types[0].dtype)
        return self._add(node, "Fill", [node.inputs[2], zero], node.types).output()

    def _name(self, node: Node) -> str:
        return self.graph.unique_name(node.name)

    def _add(
        self, node: Node, op: str, inputs: Sequence[Output], types: Sequence[TensorType], **attributes: Any
    ) -> Node:
        made = node.derive(self._name(node), op, inputs, types, T=tf.as_dtype(types[0].dtype), **attributes)
        self.graph.nodes.append(made)
        return made
