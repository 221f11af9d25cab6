"""Segment reductions and scans along one axis of a tensor, as stages of a kernel."""

from __future__ import annotations

from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.builder import Builder
from tf_ipu_ops.ir.kernel import POSITIONS, Access, Scan, SegmentReduction
from tf_ipu_ops.ir.sizes import Dim
from tf_ipu_ops.ir.views import View


def reduce_segments(b: Builder, primitive: str, x: View, labels: View, count: Dim, axis: int = 0) -> View:
    """`x` with `count` segments in place of its axes from `axis` to the last of `labels`, which broadcasts to those.

    A label outside `range(count)` drops its row, and a segment without rows holds the identity of `primitive`.
    """
    end = labels.rank
    outer, rows, width = (sizes.product(part) for part in (x.shape[:axis], x.shape[axis:end], x.shape[end:]))
    out = View.new(x.dtype, (*x.shape[:axis], count, *x.shape[end:]))
    labels = b.whole(labels) if labels.buffer is POSITIONS else labels
    labels, x = b.reshape(labels.broadcast(x.shape[:end]), (outer, rows)), b.reshape(x, (outer, rows, width))
    x = x if x.buffer is not POSITIONS and (width == 1 or x.strides[2] == 1) else b.whole(x)
    reads, write = (x.transpose([0, 1]).access, labels.access), Access(out.buffer, 0, (count * width, 0))
    b.add(SegmentReduction((outer, rows), reads, (write,), 1 + (outer == 1), b.origin, primitive, width, count))
    return out


def scan(b: Builder, primitive: str, x: View, axis: int, is_reversed: bool, is_exclusive: bool) -> View:
    x, out = b.copy(x) if x.buffer is POSITIONS else b.whole(x), View.new(x.dtype, x.shape)
    outer, length, width = sizes.product(x.shape[:axis]), x.shape[axis], sizes.product(x.shape[axis + 1 :])
    read, write = (Access(own.buffer, 0, (length * width,)) for own in (x, out))
    b.add(Scan((outer,), (read,), (write,), 1, b.origin, primitive, width, length, is_reversed, is_exclusive))
    return out
