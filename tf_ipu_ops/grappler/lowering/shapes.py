"""Shapes and the arithmetic on them, which is done before the kernel runs, in terms of its sizes."""

from __future__ import annotations

import operator
from typing import Any, Callable, Sequence

import numpy as np

from tf_ipu_ops.grappler.graph import Node
from tf_ipu_ops.grappler.lowering.context import Lowering, axis, broadcastable, integers, known, require, rule, shape_of
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.builder import broadcast_shape
from tf_ipu_ops.ir.formula import cast
from tf_ipu_ops.ir.sizes import Dim
from tf_ipu_ops.ir.views import View

INDEX_TYPES = ("int32", "int64")
_REAL = ("float32", "float64")
_MOST_KNOWN = 64
_MOST_COUNTED = 2**23
"""Up to here, float32 holds whole numbers and their differences."""


def _floor_divide(a: Dim, b: Dim) -> Dim | None:
    return a // b if sizes.is_extent(b) else None


ARITHMETIC: dict[str, Callable[..., Dim | None]] = {
    **dict.fromkeys(("Add", "AddV2"), operator.add),
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Cast": lambda x: x,
    "FloorDiv": _floor_divide,
    "FloorMod": lambda a, b: a - a // b * b if sizes.is_extent(b) else None,
    "Maximum": sizes.maximum,
    "Minimum": sizes.minimum,
}


def fold(b: Lowering, node: Node, operands: Sequence[View]) -> View | None:
    """The result of arithmetic on known indices, if it is again a small number or a size."""
    if node.op not in ARITHMETIC or not all(x.dtype in INDEX_TYPES for x in operands):
        return None
    arrays, dtype = [x.known for x in operands], node.types[0].dtype
    if dtype in _REAL and arrays[0] is not None and arrays[0].ndim == 0:
        return _bound_of_range(b, node, arrays[0].item())
    if dtype not in INDEX_TYPES or any(array is None or array.size > _MOST_KNOWN for array in arrays):
        return None
    spread = np.broadcast_arrays(*arrays)
    values: list[Any] = list(map(ARITHMETIC[node.op], *(array.reshape(-1).tolist() for array in spread)))
    if not all(abs(x) < 2**31 if isinstance(x, int) else x is not None and _is_small(x) for x in values):
        return None
    for value in values if node.op == "Mul" and dtype == "int32" else ():
        b.assume(2**31 - 1, value, "its product wraps")
        b.assume(value, -(2**31), "its product wraps")
    return b.constant(np.array(values, object).reshape(spread[0].shape), dtype)


def _bound_of_range(b: Lowering, node: Node, value: Dim) -> View | None:
    """A size stays known as a float if it gives the length of a range, as in a table of positions."""
    is_wanted = any(user.op == "Range" for user in b.consumers.get(node.output(), ()))
    if not is_wanted or abs(sizes.estimate(value)) > _MOST_COUNTED:
        return None
    for signed in (value, -value):
        b.assume(_MOST_COUNTED, signed, "float32 cannot count that far")
    return _indices(b, node, value)


def _is_small(size: Dim) -> bool:
    """Integer tensors that are computed from sizes, as a seed may be, must wrap as TensorFlow's do."""
    return len(sizes.terms(size)) <= 8 and all(abs(coefficient) < 2**24 for _, coefficient in sizes.terms(size))


def _indices(b: Lowering, node: Node, values: Any) -> View:
    return b.constant(np.array(values, object), node.types[0].dtype)


@rule("Shape", "ShapeN")
def shape(b: Lowering, node: Node, *operands: View) -> list[View]:
    return [_indices(b, node, x.shape) for x in operands]


@rule("Size")
def size(b: Lowering, node: Node, x: View) -> View:
    return _indices(b, node, x.size)


@rule("Rank")
def rank(b: Lowering, node: Node, x: View) -> View:
    return _indices(b, node, x.rank)


@rule("Range")
def arange(b: Lowering, node: Node, start: View, limit: View, delta: View) -> View:
    require(start.rank == limit.rank == delta.rank == 0, "its bounds are not scalars")
    require(start.dtype in (*INDEX_TYPES, *_REAL), f"a range of {start.dtype} has no generated code")
    given = [*known(start, "start"), *known(limit, "limit"), *integers(delta, "step")]
    require(given[2] != 0, "its step is 0")
    if any(isinstance(x, float) and not _is_counted(x) for x in given):
        return _fractions(b, start, delta, given)
    first, stop, step = (int(x) if isinstance(x, float) else x for x in given)
    distance = sizes.expanded(stop - first) * (1 if step > 0 else -1)
    b.assume(distance, 0, "it counts away from its limit")
    count = sizes.extent(sizes.divide_up(distance, abs(step)))
    if isinstance(count, int) and count <= _MOST_KNOWN and start.dtype in INDEX_TYPES:
        return _indices(b, node, [first + i * step for i in range(count)])
    return b.cast(b.arange(count, first, step), start.dtype)


def _is_counted(x: float) -> bool:
    return x.is_integer() and abs(x) <= _MOST_COUNTED and repr(x) != "-0.0"


def _fractions(b: Lowering, start: View, delta: View, given: Sequence[Any]) -> View:
    require(not sizes.symbols(given), "its length cannot be known before it runs")
    first, stop, step = np.array(given, start.dtype)
    with np.errstate(all="ignore"):
        count = np.ceil((stop - first) / step)
    require(0 < count <= _MOST_COUNTED, "it is empty, too long, or counts away from its limit")
    return b.map(lambda i, x, d: x + cast(i, x.dtype) * d, b.arange(int(count)), start, delta)


@rule("BroadcastArgs")
def broadcast_args(b: Lowering, node: Node, x: View, y: View) -> View:
    broadcastable(shape_of(x), shape_of(y))
    return _indices(b, node, broadcast_shape([shape_of(x), shape_of(y)]))


@rule("BroadcastGradientArgs")
def broadcast_gradient_args(b: Lowering, node: Node, x: View, y: View) -> list[View]:
    """TensorFlow would also list an unknown size that turns out to be 1, but a sum over that changes nothing."""
    shapes = shape_of(x), shape_of(y)
    broadcastable(*shapes)
    users = [user for i in (0, 1) for user in b.consumers.get(node.output(i), ())]
    for user in users if sizes.symbols((*shapes[0], *shapes[1])) else ():
        reshaped = all(after.op == "Reshape" for after in b.consumers.get(user.output(), ()))
        require(user.op == "Sum" and (reshaped or user.attribute("keep_dims")), "it does not just undo a broadcast")
    full = max(map(len, shapes))
    padded = [[1] * (full - len(own)) + own for own in shapes]
    return [_indices(b, node, [i for i, n in enumerate(own) if n == 1 and shapes[0] != shapes[1]]) for own in padded]


@rule("ConcatOffset")
def concat_offset(b: Lowering, node: Node, along: View, *parts: View) -> list[View]:
    shapes = [shape_of(part) for part in parts]
    joined = axis(along, len(shapes[0]))
    starts = [sum(earlier[joined] for earlier in shapes[:i]) for i in range(len(shapes))]
    return [_indices(b, node, [start if i == joined else 0 for i in range(len(shapes[0]))]) for start in starts]


@rule("InvertPermutation")
def invert_permutation(b: Lowering, node: Node, x: View) -> View:
    order = integers(x, "permutation")
    require(x.rank == 1 and sorted(order) == list(range(len(order))), "it is given no permutation")
    return _indices(b, node, [order.index(i) for i in range(len(order))])


@rule("DynamicStitch")
def dynamic_stitch(b: Lowering, node: Node, *operands: View) -> View:
    half = len(operands) // 2
    stitched: dict[int, Dim] = {}
    for positions, values in zip(operands[:half], operands[half:]):
        require(values.dtype in INDEX_TYPES and positions.shape == values.shape, "it does not stitch a shape")
        stitched.update(zip(integers(positions, "positions"), known(values, "values")))
    require(sorted(stitched) == list(range(len(stitched))), "it leaves gaps")
    return _indices(b, node, [stitched[i] for i in range(len(stitched))])
