"""Finds the nodes that can be lowered, and the shapes and shape values that every tensor is expected to have.

Unknown sizes become symbols, and two are taken to be equal once an op combines them. That is a guess
where the op could broadcast instead. It is safe because each kernel checks its own arguments. What
only one branch of a `cond` needs is assumed only there.
"""

from __future__ import annotations

import dataclasses
from typing import Any, Hashable, Sequence

import numpy as np

from tf_ipu_ops.grappler.analysis.branches import Branch, find_branches
from tf_ipu_ops.grappler.graph import Graph, Node, Output, TensorType, carried, small_constant, variable_shape
from tf_ipu_ops.grappler.lowering import RULES, Declined, Lowering
from tf_ipu_ops.grappler.lowering.context import Unequal, binding
from tf_ipu_ops.grappler.lowering.shapes import INDEX_TYPES
from tf_ipu_ops.grappler.marks import MarkedNode
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.formula import FormulaError
from tf_ipu_ops.ir.kernel import Contraction, Stage
from tf_ipu_ops.ir.sizes import Dim, Symbol
from tf_ipu_ops.ir.views import View

PASSES_ON = ("Enter", "Exit", "Switch", "Merge", "Identity")
_MATRIX_UNIT_PRODUCTS = 1 << 24


@dataclasses.dataclass
class Analysis:
    consumers: dict[Output, list[Node]]
    branches: dict[Node, Branch]
    stages: dict[Node, list[Stage]] = dataclasses.field(default_factory=dict)
    """For each node that can be lowered, what it comes to on its own."""
    constants: set[Node] = dataclasses.field(default_factory=set)
    """Nodes whose values depend on no tensor. They stay in the graph, and kernels copy those values."""
    refusals: dict[Node, str] = dataclasses.field(default_factory=dict)
    cycles: dict[Node, int] = dataclasses.field(default_factory=dict)
    """An estimate of what its `stages` take."""


def analyze(graph: Graph, has_matrix_unit: bool = False) -> Analysis:
    """Also refines the `types` of every node."""
    given = {node: list(node.types) for node in graph}
    inference = _Inference(Analysis(graph.consumers(), find_branches(graph)), has_matrix_unit)
    for node in graph:
        inference.visit(node)
    for node in graph:
        node.types = list(map(inference.resolved, node.types))
    guessed = (node for node in graph if node.op == "Merge" and given[node][0].shape is None)
    opened = {merge: own for merge in guessed if (own := _with_growing_sizes_open(merge)) != merge.types[0].shape}
    if not opened:
        return inference.analysis
    for node, types in given.items():
        node.types = [TensorType(types[0].dtype, opened[node]), *types[1:]] if node in opened else types
    return analyze(graph, has_matrix_unit)


def _with_growing_sizes_open(merge: Node) -> tuple[Dim, ...] | None:
    """A loop's variable of unknown rank is taken to keep its first shape, but for sizes that its body changes."""
    first = merge.types[0].shape
    second = next((x.node.inputs[0].type.shape for x in merge.inputs if x.node.op == "NextIteration"), None)
    if first is None or second is None or len(first) != len(second):
        return first
    differs = [a != b and (sizes.at_least(a, b) or sizes.at_least(b, a)) for a, b in zip(first, second)]
    return tuple(sizes.symbol(f"{merge.name}_{i}") if differs[i] else size for i, size in enumerate(first))


class _Inference:
    def __init__(self, analysis: Analysis, has_matrix_unit: bool) -> None:
        self.analysis, self.has_matrix_unit = analysis, has_matrix_unit
        self.bindings: dict[Symbol, Dim] = {}
        self.list_elements: dict[Node, TensorType] = {}
        self.seen: dict[Hashable, Node] = {}

    def visit(self, node: Node) -> None:
        if node.op == "Const":
            self._read_constant(node)
        elif node.attribute("_XlaMustCompile"):
            self.analysis.refusals[node] = "it is a call with jit_compile=True, which XLA compiles"
        elif node.op in RULES and node.on_host:
            try:
                self._lower(node)
            except (Declined, FormulaError) as refusal:
                self.analysis.refusals[node] = str(refusal)
        if node not in self.analysis.stages:
            self._pass_on(node)

    def _read_constant(self, node: Node) -> None:
        array = small_constant(node)
        if array is not None:
            node.types = [TensorType(node.types[0].dtype, array.shape, array)]
            self.analysis.constants.add(node)

    def _lower(self, node: Node) -> None:
        """Layers and unrolled steps repeat, so most nodes have a twin that has been lowered already."""
        analysis = self.analysis
        is_certain = all(test.node.op == "LoopCond" for test, _, _ in analysis.branches[node].conditions)
        likeness = self._likeness(node)
        twin = self.seen.setdefault((likeness, is_certain), node) if likeness else node
        if twin is not node and twin in analysis.stages:
            node.types = list(twin.types)
            analysis.stages[node], analysis.cycles[node] = analysis.stages[twin], analysis.cycles[twin]
            return
        while True:
            b = Lowering(analysis.consumers, may_bind=is_certain)
            try:
                results = b.lower(node, lambda x, b=b: b.receive(self.resolved(x.type), x.node in analysis.constants))  # type: ignore[misc]
                break
            except Unequal as unequal:
                self._equate(*unequal.sizes)
        if self.has_matrix_unit and any(x.dtype == "bfloat16" for x in results):
            products = (sizes.product(stage.loops) for stage in b.kernel.stages if isinstance(stage, Contraction))
            if sizes.estimate(sum(products)) >= _MATRIX_UNIT_PRODUCTS:
                raise Declined("TensorFlow runs a bfloat16 product of this size on the processor's matrix unit")
        values = [x.known for x in results]
        if any(value is None and x.size == 0 for x, value in zip(results, values)):
            raise Declined("its result is empty")
        has_values = bool(values) and all(value is not None for value in values)
        if has_values and (node.op == "VariableShape" or all(x.node in analysis.constants for x in node.inputs)):
            analysis.constants.add(node)
            node.types = [TensorType(x.dtype, x.shape, value) for x, value in zip(results, values)]
        else:
            analysis.stages[node] = [stage for stage in b.kernel.stages if stage.writes[0].buffer.known is None]
            analysis.cycles[node] = sum(sizes.estimate(stage.work) for stage in analysis.stages[node])
            node.types = [_expected(node, x) for x in results]

    def _likeness(self, node: Node) -> Hashable:
        """All that its rule goes by. None for arithmetic on shapes, whose rules also look at its readers."""
        operands = [self.resolved(x.type) for x in node.inputs]
        if all(x.known is not None for x in operands):
            return None
        parts: list[Hashable] = [node.op, (node.table_name, node.formula) if isinstance(node, MarkedNode) else None]
        for x, (dtype, shape, known) in zip(node.inputs, operands):
            value = variable_shape(x) if dtype == "resource" else None if known is None else repr(known.tolist())
            parts += dtype, shape, value, x.node.op, x.node in self.analysis.constants
        parts += (x[:2] if node.op == "ReadVariableOp" else x.dtype for x in node.types)
        settings = sorted(name for name in node.attributes if not name.startswith("_"))
        return *parts, *((name, node.attributes[name].SerializeToString()) for name in settings)

    def _pass_on(self, node: Node) -> None:
        """Carries ranks and shape values through control flow, and through the lists that loops keep for gradients."""
        if node.op == "TensorListPushBack":
            pushed, origin = node.inputs[1].type, list_origin(node.inputs[0])
            is_first = origin not in self.list_elements  # Otherwise, a pop may give the element of either push.
            self.list_elements[origin] = pushed if is_first else TensorType(pushed.dtype)
        elif node.op == "TensorListPopBack" and list_origin(node.inputs[0]) in self.list_elements:
            pushed = self.resolved(self.list_elements[list_origin(node.inputs[0])])
            node.types[1] = _with_fixed_sizes(_refined(node.types[1], pushed, keeps_values=True), pushed)
        elif node.op == "StridedSlice" and node.types[0].shape is None:
            node.types[0] = node.types[0]._replace(shape=_indexed_shape(node))
        elif node.op == "TensorListGetItem" and node.types[0].shape is None:
            node.types[0] = _element(node.types[0], self.resolved(node.inputs[2].type).known)
        elif node.op in PASSES_ON and node not in self.analysis.constants:
            source = carried(node).type
            for i in range(2 if node.op == "Switch" else 1):
                own = TensorType(source.dtype) if self._keeps_shape(node) else node.types[i]
                node.types[i] = _refined(own, source, keeps_values=node.op != "Merge" or is_invariant(node))

    def _keeps_shape(self, node: Node) -> bool:
        """Whether it starts or ends the arms of a branch, and one shape arrives. Their sizes are then the same."""
        is_start = node.op == "Switch" and node.inputs[1].node.op != "LoopCond"
        arriving = node.inputs[:1] if is_start else node.inputs if node.op == "Merge" else ()
        shapes = {None if x.node.op == "NextIteration" else self.resolved(x.type).shape for x in arriving}
        return len(shapes) == 1 and None not in shapes

    def _equate(self, a: Dim, b: Dim) -> None:
        found = binding(a, b)
        assert found is not None
        self.bindings.update([found])

    def _resolved(self, dim: Dim) -> Dim:
        bound = [] if isinstance(dim, int) else [name for name in sizes.free_symbols([dim]) if name in self.bindings]
        for name in bound:
            self.bindings[name] = self._resolved(self.bindings[name])
        return sizes.substitute(dim, self.bindings) if bound else dim

    def resolved(self, expected: TensorType) -> TensorType:
        dtype, shape, known = expected
        if not self.bindings or shape is None:
            return expected
        if known is not None and known.dtype == object:
            known = np.array(self._all(known.reshape(-1).tolist()), object).reshape(known.shape)
        return TensorType(dtype, tuple(self._all(shape)), known)

    def _all(self, dims: Sequence[Dim]) -> list[Dim]:
        return list(map(self._resolved, dims))


def _expected(node: Node, x: View) -> TensorType:
    """Only shapes, axes and the floats that are cast from them are worth checking by value."""
    return TensorType(x.dtype, x.shape, x.known if x.dtype in INDEX_TYPES or x.size == 0 or node.op == "Cast" else None)


def _element(own: TensorType, shape: Any) -> TensorType:
    """With the shape that its reader names, if that is whole."""
    dims = None if shape is None or shape.ndim != 1 else tuple(shape.tolist())
    return own._replace(shape=dims) if dims is not None and all(map(sizes.is_extent, dims)) else own


def _with_fixed_sizes(own: TensorType, source: TensorType) -> TensorType:
    if own.shape is None or source.shape is None or len(own.shape) != len(source.shape):
        return own
    return own._replace(shape=tuple(b if isinstance(b, int) else a for a, b in zip(own.shape, source.shape)))


def _indexed_shape(node: Node) -> tuple[Dim, ...] | None:
    """Of a slice such as `x[:, i]`, which takes one element or all of each axis, wherever its indices point."""
    shape = node.inputs[0].type.shape
    masks = {name: node.attribute(f"{name}_mask", 0) for name in ("begin", "end", "ellipsis", "new_axis")}
    dropped, steps = node.attribute("shrink_axis_mask", 0), node.inputs[3].type.known
    if shape is None or steps is None or masks["ellipsis"] or masks["new_axis"]:
        return None
    whole = masks["begin"] & masks["end"]
    is_plain = all(dropped >> i & 1 or (whole >> i & 1 and step in (1, -1)) for i, step in enumerate(steps.flat))
    return tuple(size for i, size in enumerate(shape) if not dropped >> i & 1) if is_plain else None


def _refined(own: TensorType, source: TensorType, keeps_values: bool) -> TensorType:
    if source.shape is None or own.dtype != source.dtype:
        return own
    if keeps_values and source.known is not None and source.dtype in INDEX_TYPES and source.shape:
        return source
    return source._replace(known=None) if own.shape is None else own


def list_origin(x: Output) -> Node:
    while x.node.op in (*PASSES_ON, "TensorListPushBack", "TensorListPopBack"):
        x = carried(x.node)
    return x.node


def is_invariant(merge: Node) -> bool:
    """Whether a loop hands this variable round unchanged."""
    node = next((x.node for x in merge.inputs if x.node.op == "NextIteration"), None)
    while node is not None and node.op in ("NextIteration", "Identity", "Switch"):
        node = node.inputs[0].node
    return node is merge
