"""Finds whether a loop and its gradient's loop treat the rows of a batch independently, and how each value does."""

from __future__ import annotations

import enum
from typing import Sequence

from tf_ipu_ops.grappler.analysis.proofs import ELEMENTWISE, agrees
from tf_ipu_ops.grappler.graph import Node, Output
from tf_ipu_ops.grappler.lowering.context import Declined, require
from tf_ipu_ops.grappler.passes.recurrence.form import Loop, Variable, source
from tf_ipu_ops.grappler.passes.recurrence.summing import sums
from tf_ipu_ops.ir import dtypes
from tf_ipu_ops.ir.sizes import Dim


class Role(enum.Enum):
    """What becomes of a value when the batch is cut into parts."""

    SHARED = enum.auto()
    """Each part has all of it."""
    ROWS = enum.auto()
    """Each has its own rows of it, or of each element if it is a list."""
    TERM = enum.auto()
    """It is the sum of what the parts have."""
    SHAPE = enum.auto()
    """It is the shape of rows."""


SHARED, ROWS, TERM, SHAPE = Role

_LIST_OPERANDS = {
    "TensorListGetItem": [ROWS, SHARED, SHAPE],
    "TensorListSetItem": [ROWS, SHARED, ROWS],
    "TensorListPushBack": [ROWS, ROWS],
    "TensorListPopBack": [ROWS, SHAPE],
}
_SLICE_OPERANDS = {
    "Slice": [ROWS, SHARED, SHAPE],
    "StridedSlice": [ROWS, SHARED, SHARED, SHARED],
    "StridedSliceGrad": [SHAPE, SHARED, SHARED, SHARED, ROWS],
}
_REDUCTIONS = ("Sum", "Mean", "Max", "Min", "Prod", "All", "Any", "ArgMax", "ArgMin")
_AXIS_OPERANDS = {"ConcatV2": -1, "Split": 0, "SplitV": 2, **dict.fromkeys((*_REDUCTIONS, "ExpandDims", "Cumsum"), 1)}


class Rows:
    """Raises `Declined` if rows meet other than in the sum of a gradient, or if that cannot be proven."""

    def __init__(self, family: Sequence[Loop]) -> None:
        self.proofs = proofs = family[0].proofs
        states = (proofs.shape(v.output()) or () for v in family[0].variables if v.types[0].dtype in dtypes.FLOATS)
        self.count: Dim = next((shape[0] for shape in states if len(shape) > 1), 0)
        require(self.count != 0, "it carries no matrix")
        self.roles: dict[Node, Role] = {}
        self.operands: dict[Node, list[Role]] = {}
        for loop in family:
            self._is_mirror = loop is not family[0]
            totals = [v for v in sums(loop) if self._is_mirror and any(map(self._sums_rows, v.following.node.inputs))]
            self.roles.update({v: TERM if v in totals else self._role(v) for v in loop.variables})
            self._demand(loop, loop.test, SHARED)
            for variable in loop.variables:
                self._demand(loop, variable.following, self.roles[variable])
                self._demand(loop, variable.first, self.roles[variable])
            for node in reversed(loop.body()):
                self.operands[node] = self._operands(node, self.roles[node])
                for x, role in zip(node.inputs, self.operands[node]):
                    self._demand(loop, x, role)
                    is_checked = node.op == "AddN" or x.type.dtype == "variant"
                    require(role is not ROWS or is_checked or self._has_rows(x), "an operand has other rows")

    def _role(self, variable: Variable) -> Role:
        own = self.proofs.lists.get(variable.output())
        shape = own.element if own else self.proofs.shape(variable.output())
        return ROWS if (shape is None and variable.is_list) or (shape and shape[0] == self.count) else SHARED

    def _sums_rows(self, x: Output) -> bool:
        node = x.node
        if node.op == "MatMul":
            return bool(node.attribute("transpose_a") and not node.attribute("transpose_b"))
        return node.op == "BiasAddGrad" or (node.op == "Sum" and 0 in self._axes(node))

    def _demand(self, loop: Loop, x: Output, role: Role) -> None:
        if x.node in loop.members:
            require(self.roles.setdefault(x.node, role) is role, "its rows meet")
        elif role is SHAPE:
            require(self._is_shape(x), "a shape is unknown")
        elif role is ROWS:
            require(self._has_rows(x), "an operand has other rows")
        else:
            require(x.type.dtype != "variant" or not self._is_result_with_rows(x), "a list is used as a whole")

    def _is_shape(self, x: Output) -> bool:
        value = self.proofs.value(x)
        return bool(value == -1 or (isinstance(value, list) and value and value[0] in (-1, self.count)))

    def _has_rows(self, x: Output) -> bool:
        """A list must be from outside, and made by an op that can be cut in its place."""
        if x.type.dtype != "variant":
            return (self.proofs.shape(x) or (None,))[0] == self.count
        node = source(x).node
        if node.op == "ZerosLike":
            return self._has_rows(node.inputs[0])
        if node.op in ("TensorListReserve", "EmptyTensorList"):
            return self._is_shape(node.inputs[0])
        if node.op == "TensorListFromTensor":
            shape, declared = self.proofs.shape(node.inputs[0]), self.proofs.value(node.inputs[1])
            # The rows of a gradient may be unproven. If they are wrong, cutting them fails as adding them would have.
            is_proven = shape is not None and shape[1:2] == (self.count,)
            return self._is_shape(node.inputs[1]) and (
                agrees(declared, (shape or ())[1:]) if is_proven else self._is_mirror
            )
        return self._is_result_with_rows(x)

    def _is_result_with_rows(self, x: Output) -> bool:
        node = source(x).node
        if node.op == "ZerosLike":
            return self._is_result_with_rows(node.inputs[0])
        return any(isinstance(v, Variable) and v.result is node and role is ROWS for v, role in self.roles.items())

    def _operands(self, node: Node, role: Role) -> list[Role]:
        if role is SHARED:
            return [SHARED] * len(node.inputs)
        if role is ROWS and node.op in _LIST_OPERANDS:
            return _LIST_OPERANDS[node.op]
        require(role is not SHAPE and (node in self.proofs.cycles or node.op == "AddN"), "an op may fail")
        if role is TERM:
            return self._operands_of_term(node)
        shapes = [self.proofs.shape(node.output(i)) or (None,) for i in range(len(node.types))]
        require(all(shape[0] == self.count for shape in shapes), "an op has other rows")
        return self._operands_of_rows(node, len(shapes[0]))

    def _operands_of_term(self, node: Node) -> list[Role]:
        if node.op == "AddN":
            require(self.proofs.shape(node.output()) is not None, "a sum's shape is unknown")
            return [TERM] * len(node.inputs)
        require(self._sums_rows(node.output()), "it is no sum over rows")
        return [ROWS, ROWS if node.op == "MatMul" else SHARED][: len(node.inputs)]

    def _operands_of_rows(self, node: Node, rank: int) -> list[Role]:
        op, proofs, count = node.op, self.proofs, len(node.inputs)
        first = [ROWS, *[SHARED] * (count - 1)]
        if op == "AddN" or (op == "Pack" and node.attribute("axis", 0) % rank):
            return [ROWS] * count
        if op in ELEMENTWISE or (op == "BatchMatMulV2" and rank > 2):
            shapes = [proofs.shape(x) or () for x in node.inputs]
            return [ROWS if len(shape) == rank and shape[0] == self.count else SHARED for shape in shapes]
        if op == "MatMul" and not node.attribute("transpose_a"):
            return first
        if op in _AXIS_OPERANDS and 0 not in self._axes(node):
            return [*[ROWS] * (count - 1), SHARED] if op == "ConcatV2" else first[::-1] if op == "Split" else first
        if op in ("Softmax", "LogSoftmax") and rank > 1:
            return first
        if op == "Unpack" and node.attribute("axis", 0) % (rank + 1):
            return first
        if op in _SLICE_OPERANDS and proofs.takes_whole(node, 0):
            return _SLICE_OPERANDS[op]
        source_shape = proofs.shape(node.inputs[0]) or (None,)
        if op == "Tile" and proofs.value(node.inputs[1])[0] == 1 and len(source_shape) == rank:
            return first
        if (op == "Reshape" or (op == "BroadcastTo" and len(source_shape) == rank)) and source_shape[0] == self.count:
            return [ROWS, SHAPE]
        raise Declined(f"{op} may join its rows")

    def _axes(self, node: Node) -> list[int]:
        given = self.proofs.value(node.inputs[_AXIS_OPERANDS[node.op]])
        rank = len(self.proofs.shape(node.inputs[node.op == "Split"]) or ()) + (node.op == "ExpandDims")
        require(given is not None and rank, "an axis is unknown")
        return [axis % rank for axis in (given if isinstance(given, list) else [given])]
