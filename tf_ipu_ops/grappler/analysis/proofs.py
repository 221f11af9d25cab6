"""Proves shapes, for the rewrites that no kernel checks when it runs. `inference.py` only guesses them.

A symbol here is the size of one axis of one tensor, and may be 0. Each fact holds unless the function fails.
"""

from __future__ import annotations

import itertools
from typing import Any, Dict, Mapping, NamedTuple, Optional, Sequence, Tuple

from tf_ipu_ops.grappler.graph import CONTROL_FLOW, Node, Output, TensorType, small_constant, variable_shape
from tf_ipu_ops.grappler.lowering import RULES, Declined, Lowering
from tf_ipu_ops.grappler.lowering.shapes import ARITHMETIC, INDEX_TYPES
from tf_ipu_ops.grappler.marks import PACKAGE_OP
from tf_ipu_ops.grappler.stock_formulas import CPU_OPS
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.formula import FormulaError
from tf_ipu_ops.ir.sizes import Dim

Shape = Optional[Tuple[Dim, ...]]

ELEMENTWISE = frozenset({*CPU_OPS, PACKAGE_OP, "BiasAdd"})
_FOR_EMPTY_OPERANDS = ELEMENTWISE | {
    *("MatMul", "BatchMatMulV2", "Einsum", "BiasAddGrad", "Sum", "Mean", "All", "Any", "Softmax", "LogSoftmax"),
    *("Identity", "Reshape", "ExpandDims", "Squeeze", "Transpose", "ReverseV2", "Tile", "BroadcastTo", "Fill"),
    *(
        "ZerosLike",
        "OnesLike",
        "EnsureShape",
        "ConcatV2",
        "Pack",
        "Split",
        "SplitV",
        "Unpack",
        "GatherV2",
        "ResourceGather",
    ),
    *("Shape", "ShapeN", "BroadcastGradientArgs", "ConcatOffset", "DynamicStitch"),
}
"""Rules take an open size to be at least 1. What these conclude is also true of 0."""
_SHAPE_OPERANDS = {"Reshape": 1, "BroadcastTo": 1, "Fill": 0, "StridedSliceGrad": 0, "StatelessRandomUniformV2": 0}
_SHAPE_OF_READ = {"TensorListGetItem": 2, "TensorListPopBack": 1, "TensorListStack": 1}


class ListType(NamedTuple):
    """A tensor list whose elements have one shape."""

    length: Dim | None
    element: Shape
    """None while nothing has been put in."""
    declared: Any = -1
    """What the list demands of its elements, as TensorFlow writes that."""


class _Types(Dict[Output, TensorType]):
    def __missing__(self, x: Output) -> TensorType:
        return TensorType(x.type.dtype)


class Proofs:
    def __init__(self, consumers: Mapping[Output, Sequence[Node]]) -> None:
        self._consumers = consumers
        self._numbers = itertools.count()
        self.types: dict[Output, TensorType] = _Types()
        self.lists: dict[Output, ListType] = {}
        self.cycles: dict[Node, int] = {}
        """The nodes that cannot fail, with an estimate of what they take."""
        self.axes: dict[Dim, tuple[Output, int]] = {}
        """What each symbol stands for."""

    def shape(self, x: Output) -> Shape:
        return self.types[x].shape

    def value(self, x: Output) -> Any:
        """Nested lists of numbers and symbols, or None."""
        known = self.types[x].known
        return None if known is None else known.tolist()

    def assume(self, x: Output, shape: Shape, as_list: ListType | None = None) -> None:
        self.types[x] = TensorType(x.type.dtype, shape)
        self.lists.pop(x, None)
        if as_list:
            self.lists[x] = as_list

    def visit(self, node: Node, is_repeated: bool = False) -> None:
        """Its inputs must have been visited. If it `is_repeated` by a loop, no symbol can stand for its sizes."""
        outputs = list(map(node.output, range(len(node.types))))
        self.cycles.pop(node, None)
        for x in outputs:
            self.assume(x, None)
        if node.op == "Const":
            node.types = [node.types[0]._replace(known=small_constant(node))]  # Rules may look it up there.
            self.types[node.output()], self.cycles[node] = node.types[0], 0
        elif node.op in ("ReadVariableOp", "_Arg"):
            self.assume(node.output(), self._named(node.output(), _declared(node), is_repeated))
        elif node.op in CONTROL_FLOW or not outputs:
            pass
        elif any(x.type.dtype == "variant" for x in (*node.inputs, *outputs)):
            self._visit_list(node, is_repeated)
        elif not is_repeated and self._is_plainly_static(node):
            self.assume(node.output(), node.types[0].shape)
        elif not self._apply_rule(node):
            self.assume(node.output(), self._demanded(node))
        self.name_sizes([] if is_repeated else outputs)

    def name_sizes(self, tensors: Sequence[Output]) -> None:
        """Gives those of which nothing is proven TensorFlow's own shape, with new symbols."""
        for x in tensors:
            if self.shape(x) is None and x.type.shape is not None:
                self.types[x] = TensorType(x.type.dtype, self._named(x, x.type.shape, False))

    def _named(self, x: Output, shape: Sequence[Any] | None, is_repeated: bool) -> Shape:
        if shape is None or (is_repeated and not all(isinstance(size, int) for size in shape)):
            return None
        named = tuple(n if isinstance(n, int) else sizes.symbol(f"size{next(self._numbers)}") for n in shape)
        self.axes.update({size: (x, i) for i, size in enumerate(named) if not isinstance(size, int)})
        return named

    def _is_plainly_static(self, node: Node) -> bool:
        """Whether its rule could add nothing to what TensorFlow has inferred."""
        tensors = [*node.types, *(self.types[x] for x in node.inputs if x.type.dtype != "resource")]
        is_single = len(node.types) == 1 and node.types[0].dtype not in INDEX_TYPES
        return is_single and all(x.shape is not None and not _has_symbols(x) for x in tensors)

    def _apply_rule(self, node: Node) -> bool:
        if node.op not in RULES or not self._holds_if_empty(node):
            return False
        b = Lowering(self._consumers)
        try:
            results = b.lower(node, lambda x: b.receive(self.types[x], self.types[x].known is not None))
        except (Declined, FormulaError):
            return False
        if b.kernel.conditions or not all(self._is_plain(size) for x in results for size in x.shape):
            return False
        is_exact = node.op not in ARITHMETIC or not any(_has_symbols(self.types[x]) for x in node.inputs)
        for i, x in enumerate(results):
            known = x.known if x.dtype in INDEX_TYPES and is_exact else None
            self.types[node.output(i)] = TensorType(x.dtype, x.shape, known)
        if not b.kernel.checks:
            self.cycles[node] = sum(sizes.estimate(stage.work) for stage in b.kernel.stages)
        return True

    def _is_plain(self, size: Dim) -> bool:
        return size >= 0 if isinstance(size, int) else size in self.axes

    def _holds_if_empty(self, node: Node) -> bool:
        open_ones = [x for x in node.inputs if _has_symbols(self.types[x])]
        if not open_ones or node.op in _FOR_EMPTY_OPERANDS:
            return True
        bounds = node.inputs[1 : 2 if node.op == "Slice" else 4]
        if node.op not in ("Slice", "StridedSlice", "StridedSliceGrad") or any(x in open_ones for x in bounds):
            return False
        return all(isinstance(size, int) or self.takes_whole(node, i) for i, size in enumerate(self._sliced(node)))

    def _sliced(self, node: Node) -> Sequence[Dim]:
        return (self.value if node.op == "StridedSliceGrad" else self.shape)(node.inputs[0]) or ()

    def takes_whole(self, node: Node, axis: int) -> bool:
        """Whether a slice leaves that axis of its operand as it is."""
        if node.op == "Slice":
            starts, lengths = map(self.value, node.inputs[1:])
            whole = (-1, self._sliced(node)[axis])
            return starts is not None and lengths is not None and starts[axis] == 0 and lengths[axis] in whole
        steps, ellipsis = self.value(node.inputs[3]), node.attribute("ellipsis_mask", 0)
        if steps is None or node.attribute("new_axis_mask") or ellipsis > 1:
            return False
        if ellipsis:
            return bool(axis <= len(self._sliced(node)) - len(steps))
        whole = node.attribute("begin_mask", 0) & node.attribute("end_mask", 0) & ~node.attribute("shrink_axis_mask", 0)
        return axis >= len(steps) or bool(whole >> axis & 1 and steps[axis] == 1)

    def _demanded(self, node: Node) -> Shape:
        """The only shape that a node which may fail can give."""
        if node.op == "AddN":
            return min(filter(None, map(self.shape, node.inputs)), key=self._novelty, default=None)
        if node.op == "StridedSlice" and not node.attribute("ellipsis_mask"):
            shape, dropped = self.shape(node.inputs[0]), node.attribute("shrink_axis_mask", 0)
            kept = [axis for axis in range(len(shape or ())) if not dropped >> axis & 1]
            is_whole = shape and kept and all(self.takes_whole(node, axis) for axis in kept)
            return tuple(shape[axis] for axis in kept) if shape and is_whole else None
        return self._whole(self.value(node.inputs[_SHAPE_OPERANDS[node.op]])) if node.op in _SHAPE_OPERANDS else None

    def _novelty(self, shape: Sequence[Dim]) -> int:
        """The older of two symbols is likelier to meet itself again."""
        return max((list(self.axes).index(size) for size in shape if size in self.axes), default=-1)

    def _whole(self, value: Any) -> Shape:
        return tuple(value) if isinstance(value, list) and all(map(self._is_plain, value)) else None

    def _visit_list(self, node: Node, is_repeated: bool) -> None:
        op, out, own = node.op, node.output(), self.lists.get(node.inputs[0]) if node.inputs else None
        if op in ("TensorListReserve", "EmptyTensorList"):
            length = self.value(node.inputs[1]) if op == "TensorListReserve" else None
            self.lists[out] = ListType(length, None, self.value(node.inputs[0]))
        elif op == "TensorListFromTensor" and (shape := self.shape(node.inputs[0])):
            self.lists[out] = ListType(shape[0], shape[1:])
        elif own is None:
            return
        elif op in ("Identity", "ZerosLike"):
            self.lists[out] = own
        elif op in ("TensorListSetItem", "TensorListPushBack"):
            shape = self.shape(node.inputs[-1])
            keeps_length = op == "TensorListSetItem" and not node.attribute("resize_if_index_out_of_bounds")
            if shape is not None and own.element in (None, shape) and agrees(own.declared, shape):
                self.lists[out] = ListType(own.length if keeps_length else None, shape, own.declared)
        elif op in _SHAPE_OF_READ:
            # An element that was never set is zeros, of the shape that its list and its reader name, or else another's.
            named = self.value(node.inputs[_SHAPE_OF_READ[op]])
            shape = self._whole(named) if own.element is None else own.element
            shape = shape if shape is not None and agrees(named, shape) else None
            if op == "TensorListPopBack":
                self.lists[out], out = own._replace(length=None), node.output(1)
            if op == "TensorListStack" and shape is not None:
                length = self._whole([own.length]) or self._named(out, [None], is_repeated)
                shape = length and length + shape
            self.assume(out, shape)


def agrees(declared: Any, shape: Sequence[Dim]) -> bool:
    """Whether `shape` is certain to fit one that has -1 for an open size, or is -1 for an open rank."""
    if not isinstance(declared, list):
        return bool(declared == -1)
    return len(declared) == len(shape) and all(a in (-1, b) for a, b in zip(declared, shape))


def _has_symbols(x: TensorType) -> bool:
    is_symbolic = x.known is not None and x.known.dtype == object
    return bool(sizes.symbols((*(x.shape or ()), *(x.known.flat if is_symbolic else ()))))


def _declared(node: Node) -> Sequence[int | None] | None:
    """TensorFlow's own inference fixes an open size that any op needs, even one in a loop that makes no iteration."""
    if node.op == "ReadVariableOp":
        shape = node.types[0].shape
        return variable_shape(node.inputs[0]) or (None if shape is None else [None] * len(shape))
    given = node.attributes["_output_shapes"].list.shape if "_output_shapes" in node.attributes else ()
    return [n.size if n.size >= 0 else None for n in given[0].dim] if given and not given[0].unknown_rank else None
