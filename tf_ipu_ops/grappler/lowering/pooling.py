"""Pooling over small windows, as a formula of one shifted view for each tap."""

from __future__ import annotations

import functools
import math
import operator
from typing import Sequence

import numpy as np

from tf_ipu_ops.grappler.graph import Node
from tf_ipu_ops.grappler.lowering.context import Lowering, equal, require, rule, shape_of
from tf_ipu_ops.grappler.lowering.windows import Axis, sliding_axes, spatial, windows
from tf_ipu_ops.ir.formula import Expr, apply, const, select
from tf_ipu_ops.ir.sizes import Dim
from tf_ipu_ops.ir.views import View

_MOST_TAPS = 16


def _axes(node: Node, dtype: str, image: Sequence[Dim]) -> list[Axis]:
    require(dtype in ("float32", "float64"), f"pooling of {dtype} has no generated code")
    axes = sliding_axes(node, image, spatial(node, "ksize"))
    require(axes[0].taps * axes[1].taps <= _MOST_TAPS, f"its window has over {_MOST_TAPS} elements")
    return axes


def _is_padded(axes: Sequence[Axis]) -> bool:
    return any(axis.before > 0 or axis.after > 0 for axis in axes)


def _require_tiling(axes: Sequence[Axis]) -> None:
    tiles = not _is_padded(axes) and all(axis.taps == axis.stride for axis in axes)
    require(tiles, "its windows overlap, leave gaps or reach past the image, and its gradient is needed")


def _taps(b: Lowering, x: View, axes: Sequence[Axis]) -> list[View]:
    spread = windows(b, x, axes, -math.inf)
    places = ((i, j) for i in range(axes[0].taps) for j in range(axes[1].taps))
    return [spread.slice(3, i, 1).slice(4, j, 1).transpose((0, 1, 2, 5)) for i, j in places]


def _maximum(b: Lowering, taps: Sequence[View]) -> View:
    """TensorFlow's kernels disagree about windows with NaN or nothing finite, so those are left to them."""
    top = b.map(lambda *xs: functools.reduce(functools.partial(apply, "maximum"), xs), *taps)
    b.check(b.map(lambda x: ~(x > -math.inf), top))
    return top


@rule("MaxPool")
def max_pool(b: Lowering, node: Node, x: View) -> View:
    axes = _axes(node, x.dtype, x.shape)
    if any(user.op == "MaxPoolGrad" for user in b.consumers.get(node.output(), ())):
        _require_tiling(axes)  # oneDNN's gradient is fast only beside its own pooling.
    return _maximum(b, _taps(b, x, axes))


@rule("AvgPool")
def average_pool(b: Lowering, node: Node, x: View) -> View:
    axes = _axes(node, x.dtype, x.shape)
    require(not _is_padded(axes), "its windows reach past the image")
    return b.map(lambda *xs: functools.reduce(operator.add, xs) / len(xs), *_taps(b, x, axes))


def _per_tap(y: View) -> View:
    """`y` with the axes batch, row, tap, column, tap and channel."""
    (n, h, w, c), (sn, sh, sw, sc) = y.shape, y.strides
    return y._replace(shape=(n, h, 1, w, 1, c), strides=(sn, sh, 0, sw, 0, sc))


def _image(b: Lowering, tiles: View, axes: Sequence[Axis]) -> View:
    """Joins tiles, which have `_per_tap`'s axes, and fills what no window covers with zeros."""
    (n, *_, c), (rows, columns) = tiles.shape, axes
    tiles = tiles.broadcast((n, rows.outputs, rows.taps, columns.outputs, columns.taps, c))
    covered = b.reshape(tiles, (n, rows.outputs * rows.taps, columns.outputs * columns.taps, c))
    return b.pad(covered, [(0, 0), *((0, -axis.after) for axis in axes), (0, 0)])


def _require_output(y: View, image: Sequence[Dim], axes: Sequence[Axis]) -> None:
    _require_tiling(axes)
    equal(y.shape, (image[0], axes[0].outputs, axes[1].outputs, image[3]))


@rule("MaxPoolGrad")
def max_pool_gradient(b: Lowering, node: Node, x: View, y: View, dy: View) -> View:
    """All of a window's gradient goes to the first of its largest elements."""
    axes = _axes(node, x.dtype, x.shape)
    _require_output(dy, x.shape, axes)
    equal(y.shape, dy.shape)

    def first_place(top: Expr, *xs: Expr) -> Expr:
        place = const(len(xs) - 1, top.dtype)
        for i in reversed(range(len(xs) - 1)):
            place = select(xs[i] == top, i, place)
        return place

    taps = _taps(b, x, axes)
    chosen = b.map(first_place, _maximum(b, taps), *taps)
    places = b.constant(np.arange(len(taps)).reshape(axes[0].taps, 1, axes[1].taps, 1), x.dtype)
    return _image(b, b.map(lambda i, j, g: select(i == j, g, 0), _per_tap(chosen), places, _per_tap(dy)), axes)


@rule("AvgPoolGrad")
def average_pool_gradient(b: Lowering, node: Node, image_shape: View, dy: View) -> View:
    shape = shape_of(image_shape)
    axes = _axes(node, dy.dtype, shape)
    _require_output(dy, shape, axes)
    return _image(b, _per_tap(b.map(lambda g: g / (axes[0].taps * axes[1].taps), dy)), axes)
