"""Nearest and bilinear resizing, one axis at a time. Positions are computed in float32, as TensorFlow computes them."""

from __future__ import annotations

import operator
from typing import Sequence

from tf_ipu_ops.grappler.graph import Node
from tf_ipu_ops.grappler.lowering.context import Lowering, equal, require, rule, shape_of
from tf_ipu_ops.ir import dtypes, sizes
from tf_ipu_ops.ir.formula import Expr, apply, cast, select
from tf_ipu_ops.ir.segments import reduce_segments
from tf_ipu_ops.ir.sizes import Dim
from tf_ipu_ops.ir.views import View

_THIN_CHANNELS = 8
"""With fewer, a vector runs along a whole row of the image and not along one pixel."""


def _sides(b: Lowering, node: Node, x: View, wanted: Sequence[Dim]) -> list[Dim]:
    require(
        x.rank == 4 and len(wanted) == 2 and 0 not in (*wanted, x.size), "it is not given images and their new size"
    )
    require(not (node.attribute("align_corners") and node.attribute("half_pixel_centers")), "its settings conflict")
    for side in (*x.shape[1:3], *wanted):
        b.assume(2**24 - 1, side, "float32 cannot count its pixels")
    return list(wanted)


def _positions(b: Lowering, node: Node, old: Dim, new: Dim) -> View:
    """Where each new pixel lies among the old ones, counted from their edge if centres are at halves."""
    ends = (old - 1, sizes.maximum(new - 1, 1)) if node.attribute("align_corners") else (old, new)
    scale = b.map(lambda p, q: cast(p, "float32") / cast(q, "float32"), *map(b.number, ends))
    centre = 0.5 if node.attribute("half_pixel_centers") else 0
    return b.map(lambda i, s: (cast(i, "float32") + centre) * s, b.arange(new), scale)


def _clamped(position: Expr, size: Expr) -> Expr:
    return apply("minimum", apply("maximum", cast(position, "int32"), 0), cast(size - 1, "int32"))


def _nearest(b: Lowering, node: Node, old: Dim, new: Dim) -> View:
    def index(position: Expr, size: Expr) -> Expr:
        whole = apply("floor", position)
        rounded = select(position - whole < 0.5, whole, whole + 1)
        return _clamped(rounded if node.attribute("align_corners") else whole, size)

    return b.map(index, _positions(b, node, old, new), b.number(old))


def _neighbours(b: Lowering, node: Node, old: Dim, new: Dim) -> tuple[list[View], View]:
    """The old pixels on either side of each new one, and the share of the second."""
    centre = 0.5 if node.attribute("half_pixel_centers") else 0
    position = b.map(lambda p: p - centre, _positions(b, node, old, new))
    sides = [b.map(lambda p, n, op=op: _clamped(apply(op, p), n), position, b.number(old)) for op in ("floor", "ceil")]
    return sides, b.map(lambda p: p - apply("floor", p), position)


def _along(b: Lowering, values: View, axis: int) -> View:
    return b.reshape(values, (*values.shape, *[1] * (3 - axis)))


def _weights(b: Lowering, shares: View, x: View, axis: int) -> View:
    shares, is_thin = _along(b, shares, axis), axis == 2 and sizes.at_least(_THIN_CHANNELS, x.shape[3] + 1)
    return b.whole(shares.broadcast((shares.shape[0], x.shape[3]))) if is_thin else shares


def _returned(b: Lowering, dy: View, indices: View, axis: int, count: Dim) -> View:
    """The gradient of a gather."""
    return reduce_segments(b, "add", dy, b.reshape(indices, (*[1] * axis, *indices.shape)), count, axis)


@rule("ResizeNearestNeighbor")
def nearest(b: Lowering, node: Node, x: View, size: View) -> View:
    sides = _sides(b, node, x, shape_of(size))
    for axis in (1, 2) if sizes.estimate(sides[0]) < sizes.estimate(x.shape[1]) else (2, 1):
        x = b.gather(x, _nearest(b, node, x.shape[axis], sides[axis - 1]), axis)
    return x


@rule("ResizeNearestNeighborGrad")
def nearest_gradient(b: Lowering, node: Node, dy: View, size: View) -> View:
    dx = b.widened(dy)
    for axis, old in enumerate(_sides(b, node, dy, shape_of(size)), 1):
        dx = _returned(b, dx, _nearest(b, node, old, dy.shape[axis]), axis, old)
    return b.cast(dx, dy.dtype)


@rule("ResizeBilinear")
def bilinear(b: Lowering, node: Node, x: View, size: View) -> View:
    """Along the width and then along the height. An image that keeps its size also keeps its infinities."""
    height, width = _sides(b, node, x, shape_of(size))
    if (height, width) == x.shape[1:3]:
        return b.cast(x, "float32")
    changes = (height - x.shape[1], width - x.shape[2])
    is_kept = b.constant(False, "bool")
    if not any(isinstance(change, int) and change for change in changes):
        is_kept = b.map(lambda p, q: (p == 0) & (q == 0), *map(b.number, changes))

    def blend(first: Expr, second: Expr, share: Expr, keeps: Expr) -> Expr:
        first, second = cast(first, "float32"), cast(second, "float32")
        return select(keeps, first, first + (second - first) * share)

    def across(rows: View) -> View:
        pair = (b.gather(rows, indices, 2) for indices in columns)
        return b.map(blend, *pair, _weights(b, right, rows, 2), is_kept)

    (lines, lower), (columns, right) = _neighbours(b, node, x.shape[1], height), _neighbours(b, node, x.shape[2], width)
    if sizes.estimate(height) <= sizes.estimate(x.shape[1]):
        pair = [across(b.gather(x, indices, 1)) for indices in lines]
    else:
        pair = [b.gather(across(x), indices, 1) for indices in lines]
    return b.map(blend, *pair, _along(b, lower, 1), is_kept)


@rule("ResizeBilinearGrad")
def bilinear_gradient(b: Lowering, node: Node, dy: View, image: View) -> View:
    require(image.rank == 4 and image.dtype in dtypes.FLOATS, "it is not given images of floats")
    sides = _sides(b, node, dy, image.shape[1:3])
    equal(dy.shape[::3], image.shape[::3])
    dx = b.cast(dy, dtypes.working_type(image.dtype))
    for axis, old in enumerate(sides, 1):
        neighbours, second = _neighbours(b, node, old, dy.shape[axis])
        shares = (_weights(b, b.cast(share, dx.dtype), dx, axis) for share in (b.map(lambda s: 1 - s, second), second))
        terms = (b.map(operator.mul, dx, share) for share in shares)
        dx = b.map(operator.add, *(_returned(b, term, i, axis, old) for term, i in zip(terms, neighbours)))
    return b.cast(dx, image.dtype)
