"""Reductions of the rows that bear the same label, and running sums and products."""

from __future__ import annotations

import math
import operator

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


def _count(segments: View, labels: View) -> Dim:
    require(labels.dtype in INDEX_TYPES, f"its labels are {labels.dtype}; cast them to int32")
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
        b.check(b.map(lambda x: x != x, out))  # Whether TensorFlow passes a NaN on depends on its position.
        start = math.copysign(dtypes.LARGEST[data.dtype], -1 if primitive == "maximum" else 1)
        out = b.map(lambda x: apply(primitive, x, start), out)
    return b.cast(out, data.dtype)


@rule(*(f"SparseSegment{kind}WithNumSegments" for kind in ("Sum", "Mean", "SqrtN")))
def sparse(b: Lowering, node: Node, data: View, indices: View, labels: View, segments: View) -> View:
    """Without `num_segments`, the result's size would depend on the labels' values."""
    require(data.rank >= 1 and indices.rank == 1, "its indices are not a vector, or its data is a scalar")
    equal(labels.shape, indices.shape)
    count, (rows,) = _count(segments, labels), labels.shape
    check_indices(b, indices, data.shape[0])
    check_indices(b, labels, count)
    b.check(b.map(operator.lt, labels, labels.extended(0, -1, rows)))
    total = reduce_segments(b, "add", b.widened(b.gather(data, indices, 0)), labels, count)
    if "Sum" not in node.op:
        members = reduce_segments(b, "add", b.constant(1, "int64").broadcast((rows,)), labels, count)
        divisor = b.map(lambda n: cast(select(n == 0, 1, n), total.dtype), members)
        divisor = b.map(lambda n: apply("sqrt", n), divisor) if "SqrtN" in node.op else divisor
        total = b.map(operator.truediv, total, b.reshape(divisor, (count, *[1] * (data.rank - 1))))
    return b.cast(total, data.dtype)


@rule("Cumsum", "Cumprod")
def running(b: Lowering, node: Node, x: View, along: View) -> View:
    require(along.rank == 0, "its axis is not a scalar")
    require(x.size != 0, "an operand is empty")
    settings = (bool(node.attribute(name)) for name in ("reverse", "exclusive"))
    return b.cast(
        scan(b, "add" if node.op == "Cumsum" else "mul", b.widened(x), axis(along, x.rank), *settings), x.dtype
    )
