"""Groups elementwise nodes into programs that PopLibs turns into one codelet each.

A codelet has one result. So a node joins a group only if all its readers are in that group: nothing is computed twice,
and no path can leave the group and re-enter it. In `e = exp(x); y = e * sum(e)`, `exp` stays out of the product's.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Iterator, NamedTuple

import tensorflow as tf

from tf_ipu_ops import compat
from tf_ipu_ops.custom_ops.poplar import binding as poplar
from tf_ipu_ops.custom_ops.poplar.lowering import Unsupported, is_vectorized, lower
from tf_ipu_ops.grappler.graph import Node
from tf_ipu_ops.grappler.ipu.dataflow import Dataflow, runs_on_ipu
from tf_ipu_ops.grappler.record import Refusal
from tf_ipu_ops.grappler.stock_formulas import STOCK_OPS
from tf_ipu_ops.ir.formula import Expr, Formula, const, placeholder

_POPNN = "Graphcore's compiler calls popnn's assembly for it"
_GUARDED = "its own vertex is faster than a formula with the same special values"
_LEFT_ALONE = {
    **dict.fromkeys(("Maximum", "Minimum", "ClipByValue", "Relu6", "Sign", "Rint", "Round"), _GUARDED),
    **dict.fromkeys(("Mod", "FloorMod", "TruncateMod"), "a codelet with a remainder does not compile for vectors"),
    **dict.fromkeys(("SqrtGrad", "RsqrtGrad", "ReciprocalGrad"), _GUARDED),
    **dict.fromkeys(("Relu", "ReluGrad", "Sigmoid", "SigmoidGrad", "TanhGrad"), _POPNN),
    "Cast": "a codelet with a cast is not vectorized",
}
_OUTLINED_ELEMENTS = 8  # Graphcore's compiler fuses work on tensors up to this size itself.
_MAX_OPERANDS = 20  # Each is a pointer in the state of every vertex.


@dataclasses.dataclass
class Group:
    members: list[tf.Operation]
    """Readers before what they read, so the first gives the result."""
    formula: Formula
    operands: list[tf.Tensor]

    @property
    def root(self) -> tf.Operation:
        return self.members[0]


def find_groups(flow: Dataflow, fuse: bool, declined: list[Refusal]) -> list[Group]:
    """A group for every mark, and for the stock nodes that are worth fusing, in the order in which they run."""
    groups: list[Group] = []
    growing: dict[tf.Operation, Group] = {}
    for node in reversed(flow.nodes):
        if node not in flow.marks and not (fuse and _is_candidate(node)):
            continue
        if reason := flow.why_stock(node):
            declined.append(Refusal(node.name, reason))
            continue
        obstacle = _obstacle(flow, node) if fuse else None
        if obstacle:
            declined.append(Refusal(node.name, obstacle))
        group = _group_of_readers(flow, node, growing)
        if obstacle or group is None or not _absorb(flow, group, node):
            group = Group([node], *_compose(flow, [node]))
            groups.append(group)
        if fuse and not obstacle:
            growing[node] = group
    return list(_worthwhile(flow, reversed(groups), declined))


def _is_candidate(node: tf.Operation) -> bool:
    """Integer work is left out, because XLA may need its values for shapes."""
    if node.type not in STOCK_OPS or not runs_on_ipu(node):
        return False
    types = {x.dtype.name for x in (*node.inputs, *node.outputs)}
    has_formula = node.inputs[-1].dtype.name in STOCK_OPS[node.type].dtypes
    return has_formula and types <= {"float16", "float32", "bool"} and not poplar.is_constant(node.outputs[0])


def _obstacle(flow: Dataflow, node: tf.Operation) -> str | None:
    """Why `node` cannot share a codelet with any other."""
    shape, shapes = node.outputs[0].shape, [x.shape for x in flow.operands(node)]
    if node.type in _LEFT_ALONE:
        return _LEFT_ALONE[node.type]
    if _follows_erf(node):
        return "Graphcore's compiler may make one GELU vertex of it and the erf"
    if node in flow.marks and poplar.calls_popnn(*flow.marks[node]):
        return "it calls popnn's assembly"
    if not all(other.is_fully_defined() for other in (shape, *shapes)):
        return "a shape is not static"
    if shape.num_elements() <= _OUTLINED_ELEMENTS:
        return "Graphcore's compiler fuses work on small tensors itself"
    if shape not in shapes or any(other != shape and other.num_elements() != 1 for other in shapes):
        return "PopLibs makes no codelet for a broadcast"
    if node not in flow.marks and _cost(_compose(flow, [node])[0]) != (1, True):
        return "a codelet with its comparisons, casts or erf is not vectorized"
    return None


def _follows_erf(node: tf.Operation, reach: int = 3) -> bool:
    """Whether it may be the sum or a product in x (1 + erf) / 2."""
    if node.type not in ("AddV2", "Mul") or not reach:
        return False
    return any(x.op.type == "Erf" or _follows_erf(x.op, reach - 1) for x in node.inputs)


def _group_of_readers(flow: Dataflow, node: tf.Operation, groups: dict[tf.Operation, Group]) -> Group | None:
    """The group that holds every reader of `node`, if it runs in the same place."""
    y = node.outputs[0]
    found = [groups.get(reader) for reader in flow.readers(y)]
    if y.ref() in flow.results or not found or any(group is not found[0] for group in found) or found[0] is None:
        return None
    return found[0] if compat.xla_placement(node) == compat.xla_placement(found[0].root) else None


def _absorb(flow: Dataflow, group: Group, node: tf.Operation) -> bool:
    """Adds `node` to `group`, if that saves a step and takes vector code from neither."""
    formula, operands = _compose(flow, [*group.members, node])
    if node.outputs[0].shape != group.root.outputs[0].shape or len(operands) > _MAX_OPERANDS:
        return False
    merged, parts = _cost(formula), [_cost(group.formula), _cost(_compose(flow, [node])[0])]
    if merged.steps >= sum(part.steps for part in parts) or merged.vectorized < max(part.vectorized for part in parts):
        return False
    group.members, group.formula, group.operands = [*group.members, node], formula, operands
    return True


class _Cost(NamedTuple):
    steps: float
    vectorized: bool


def _cost(formula: Formula) -> _Cost:
    try:
        steps = lower(formula)
    except Unsupported:
        return _Cost(math.inf, False)
    return _Cost(len(steps.outputs), is_vectorized(steps))


def _compose(flow: Dataflow, members: list[tf.Operation]) -> tuple[Formula, list[tf.Tensor]]:
    """The formula of `members` and its operands. Scalar constants become part of the formula."""
    values: dict[Any, Expr] = {}
    operands: list[tf.Tensor] = []

    def value(x: tf.Tensor) -> Expr:
        if x.ref() not in values:
            number = tf.get_static_value(x) if x.shape.rank == 0 else None
            if number is None:
                values[x.ref()] = placeholder(len(operands), x.dtype.name)
                operands.append(x)
            else:
                values[x.ref()] = const(number.item(), x.dtype.name)
        return values[x.ref()]

    for node in reversed(members):
        args = [value(x) for x in flow.operands(node)]
        if node in flow.marks:
            (y,) = flow.marks[node].formula(*args)
        else:
            y = STOCK_OPS[node.type](Node(node.name, node.type, attributes=node.node_def.attr).attribute, *args)
        values[node.outputs[0].ref()] = y
    return Formula(tuple(x.dtype.name for x in operands), (y,)), operands


def _worthwhile(flow: Dataflow, groups: Iterator[Group], declined: list[Refusal]) -> Iterator[Group]:
    for group in groups:
        if any(node in flow.marks for node in group.members):
            yield group
        elif len(group.members) > 1 and _is_scaled_sum(group):
            declined.append(Refusal(group.root.name, "Graphcore's compiler calls popops::scaledAdd for it"))
        elif len(group.members) > 1:
            yield group


def _is_scaled_sum(group: Group) -> bool:
    """Whether it has the form a x ± b y, for scalars a and b."""

    def is_tensor(node: Expr) -> bool:
        return node.op == "input" and group.operands[node.value].shape.num_elements() != 1

    def is_term(node: Expr) -> bool:
        is_product = node.op == "mul" and not any(arg.args for arg in node.args)
        return is_tensor(node) or (is_product and sum(map(is_tensor, node.args)) == 1)

    y = lower(group.formula).outputs[-1]
    return y.op in ("add", "sub") and all(map(is_term, y.args))
