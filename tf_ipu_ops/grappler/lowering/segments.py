"""Reductions of the rows that bear the same label, and running sums and products."""

from __future__ import annotations

import math
import operator
from typing import Sequence

from tf_ipu_ops.grappler.graph import Node
from tf_ipu_ops.grappler.lowering.context import Lowering, axis, equal, known, require, rule
from tf_ipu_ops.grappler.lowering.gathers import check_indices
from tf_ipu_ops.grappler.lowering.shapes import INDEX_TYPES
from tf_ipu_ops.ir import dtypes, sizes
from tf_ipu_ops.ir.formula import apply, cast, select
from tf_ipu_ops.ir.segments import reduce_segments, scan
from tf_ipu_ops.ir.sizes import Dim
from tf_ipu_ops.ir.views import View

_UNSORTED = {
    "UnsortedSegmentSum": "add",
    "UnsortedSegmentProd": "mul",
    "UnsortedSegmentMax": "maximum",
    "UnsortedSegmentMin": "minimum",
}
_SPARSE_KINDS = ("Sum", "Mean", "SqrtN")


def _count(segments: View, labels: View) -> Dim:
    require(labels.dtype in INDEX_TYPES, f"its indices are {labels.dtype}; cast them to int32")
    require(segments.rank == 0, "its number of segments is not a scalar")
    (count,) = map(sizes.extent, known(segments, "number of segments"))
    require(sizes.is_extent(count) and sizes.estimate(count) < 2**31, "its number of segments is not valid")
    return count


@rule(*_UNSORTED)
def unsorted(b: Lowering, node: Node, data: View, labels: View, segments: View) -> View:
    """A negative label drops its row. Maxima and minima start from the farthest finite number."""
    equal(labels.shape, data.shape[: labels.rank])
    count, primitive = _count(segments, labels), _UNSORTED[node.op]
    b.check(b.map(lambda i, n: cast(i, "int64") >= n, labels, b.number(count)))
    out = reduce_segments(b, primitive, b.widened(data), labels, count)
    if primitive in ("maximum", "minimum") and data.dtype in dtypes.FLOATS:
        b.check_special(b.map(lambda x: x != x, out))  # Whether TensorFlow passes a NaN on depends on its position.
        start = math.copysign(dtypes.LARGEST[data.dtype], -1 if primitive == "maximum" else 1)
        out = b.map(lambda x: apply(primitive, x, start), out)
    return b.cast(out, data.dtype)


@rule(*(f"SparseSegment{kind}WithNumSegments" for kind in _SPARSE_KINDS))
def sparse(b: Lowering, node: Node, data: View, indices: View, labels: View, segments: View) -> View:
    count = _count(segments, labels)
    _check_bags(b, data, indices, labels, (*data.shape[:1], count))
    total = reduce_segments(b, "add", b.widened(b.gather(data, indices, 0)), labels, count)
    return b.cast(_shared_out(b, node, total, labels), data.dtype)


@rule(*(f"SparseSegment{kind}Grad" for kind in _SPARSE_KINDS))
def sparse_gradient(b: Lowering, node: Node, dy: View, indices: View, labels: View, rows: View) -> View:
    count = _count(rows, indices)
    _check_bags(b, dy, indices, labels, (count, *dy.shape[:1]))
    shares = b.gather(_shared_out(b, node, b.widened(dy), labels), labels, 0)
    return b.cast(reduce_segments(b, "add", shares, indices, count), dy.dtype)


def _check_bags(b: Lowering, data: View, indices: View, labels: View, limits: Sequence[Dim]) -> None:
    """Both must be below their limits, and the labels sorted."""
    require(data.rank >= 1 and indices.rank == 1, "its indices are not a vector, or its data is a scalar")
    equal(labels.shape, indices.shape)
    for numbers, limit in zip((indices, labels), limits):
        check_indices(b, numbers, limit)
    b.check(b.map(operator.lt, labels, labels.extended(0, -1, labels.size)))


def _shared_out(b: Lowering, node: Node, x: View, labels: View) -> View:
    """Each segment's row of `x`, divided as the op asks for its number of members."""
    if "Sum" in node.op:
        return x
    members = reduce_segments(b, "add", b.constant(1, "int64").broadcast(labels.shape), labels, x.shape[0])
    divisor = b.map(lambda n: cast(select(n == 0, 1, n), x.dtype), members)
    divisor = b.map(lambda n: apply("sqrt", n), divisor) if "SqrtN" in node.op else divisor
    return b.map(operator.truediv, x, b.reshape(divisor, (x.shape[0], *[1] * (x.rank - 1))))


@rule("Cumsum", "Cumprod")
def running(b: Lowering, node: Node, x: View, along: View) -> View:
    require(along.rank == 0, "its axis is not a scalar")
    require(x.size != 0, "an operand is empty")
    at, (is_reversed, is_exclusive) = axis(along, x.rank), map(bool, map(node.attribute, ("reverse", "exclusive")))
    if node.op == "Cumsum" and x.dtype in dtypes.INTEGERS and not x.access.varies(at):  # So Keras counts positions.
        count = x.shape[at]
        terms = b.arange(count, count - is_exclusive, -1) if is_reversed else b.arange(count, 1 - is_exclusive)
        return b.map(lambda v, n: v * cast(n, v.dtype), x, b.reshape(terms, (count, *[1] * (x.rank - 1 - at))))
    primitive = "add" if node.op == "Cumsum" else "mul"
    return b.cast(scan(b, primitive, b.widened(x), at, is_reversed, is_exclusive), x.dtype)
