"""Pooling over small windows, as a formula of one shifted view for each tap."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from typing import Callable, Sequence

from tf_ipu_ops.grappler.graph import Node
from tf_ipu_ops.grappler.lowering.context import Lowering, equal, require, rule, shape_of
from tf_ipu_ops.grappler.lowering.windows import Axis, shares, sliding_axes, spatial, windows
from tf_ipu_ops.ir.formula import Expr, apply, const, select
from tf_ipu_ops.ir.sizes import Dim
from tf_ipu_ops.ir.views import View

_MOST_TAPS = 27


def _axes(b: Lowering, node: Node, dtype: str, image: Sequence[Dim]) -> list[Axis]:
    require(dtype in ("float32", "float64"), f"pooling of {dtype} has no generated code")
    require(node.attribute("padding") != "EXPLICIT", "its padding is explicit")
    axes = sliding_axes(b, node, image, spatial(node, "ksize", 5 if "3D" in node.op else 4))
    require(math.prod(axis.taps for axis in axes) <= _MOST_TAPS, f"its window has over {_MOST_TAPS} elements")
    return axes


def _taps(b: Lowering, x: View, axes: Sequence[Axis], filler: float = 0) -> list[View]:
    spread, rank = windows(b, x, axes, filler), len(axes)
    taps = []
    for place in itertools.product(*(range(axis.taps) for axis in axes)):
        tap = spread
        for i, index in enumerate(place, 1 + rank):
            tap = tap.slice(i, index, 1)
        taps.append(tap.transpose([*range(1 + rank), spread.rank - 1]))
    return taps


def _total(*terms: Expr) -> Expr:
    return functools.reduce(operator.add, terms)


def _maximum(b: Lowering, taps: Sequence[View]) -> View:
    """TensorFlow's kernels disagree about windows with NaN or nothing finite, so those are left to them."""
    top = b.map(lambda *xs: functools.reduce(functools.partial(apply, "maximum"), xs), *taps)
    b.check(b.map(lambda x: ~(x > -math.inf), top))
    return top


def _averaged(b: Lowering, total: View, axes: Sequence[Axis]) -> View:
    """Each window's `total` over the number of its pixels that are in the image."""
    if not any(axis.is_padded for axis in axes):
        return b.map(lambda x: x / math.prod(axis.taps for axis in axes), total)
    ones = b.constant(1, total.dtype).broadcast((1, *(axis.size for axis in axes), 1))
    return b.map(operator.truediv, total, b.map(_total, *_taps(b, ones, axes)))


@rule("MaxPool", "MaxPool3D")
def max_pool(b: Lowering, node: Node, x: View) -> View:
    return _maximum(b, _taps(b, x, _axes(b, node, x.dtype, x.shape), -math.inf))


@rule("AvgPool", "AvgPool3D")
def average_pool(b: Lowering, node: Node, x: View) -> View:
    axes = _axes(b, node, x.dtype, x.shape)
    return _averaged(b, b.map(_total, *_taps(b, x, axes)), axes)


def _scattered(
    b: Lowering, image: Sequence[Dim], axes: Sequence[Axis], term: Callable[..., Expr], *outputs: View
) -> View:
    """An image in which each pixel has the sum, over the windows that hold it, of `term(tap, *outputs)`."""
    equal(outputs[-1].shape, (image[0], *(axis.outputs for axis in axes), image[-1]))
    dx = View.new(outputs[-1].dtype, image)
    for pixels, taps, transposed in shares(dx, axes):
        numbers = [
            functools.reduce(lambda number, pair: number * pair[0].taps + pair[1], zip(axes, place), 0)
            for place in itertools.product(*taps)
        ]

        def formula(*scalars: Expr, numbers: list[int] = numbers) -> Expr:
            return _total(*(term(number, *scalars[i :: len(numbers)]) for i, number in enumerate(numbers)))

        views = [tap for y in outputs for tap in _taps(b, y, transposed)] if numbers else []
        b.write(pixels, b.map(formula, *views) if numbers else b.constant(0, dx.dtype))
    return dx


@rule("MaxPoolGrad")
def max_pool_gradient(b: Lowering, node: Node, x: View, y: View, dy: View) -> View:
    """All of a window's gradient goes to the first of its largest elements."""
    axes = _axes(b, node, x.dtype, x.shape)
    equal(y.shape, dy.shape)

    def first_place(top: Expr, *xs: Expr) -> Expr:
        place = const(len(xs) - 1, top.dtype)
        for i in reversed(range(len(xs) - 1)):
            place = select(xs[i] == top, i, place)
        return place

    taps = _taps(b, x, axes, -math.inf)
    chosen = b.map(first_place, _maximum(b, taps), *taps)
    return _scattered(b, x.shape, axes, lambda tap, place, g: select(place == tap, g, 0), chosen, dy)


@rule("AvgPoolGrad", "AvgPool3DGrad")
def average_pool_gradient(b: Lowering, node: Node, image_shape: View, dy: View) -> View:
    shape = shape_of(image_shape)
    axes = _axes(b, node, dy.dtype, shape)
    equal(dy.shape, (shape[0], *(axis.outputs for axis in axes), shape[-1]))
    return _scattered(b, shape, axes, lambda tap, share: share, _averaged(b, dy, axes))
