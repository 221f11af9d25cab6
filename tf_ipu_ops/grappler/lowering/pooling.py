"""Pooling: a small window as a formula of one shifted view for each tap, and a large one an axis at a time."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
from typing import Callable, Sequence

import numpy as np
from tensorflow.core.framework.attr_value_pb2 import AttrValue

from tf_ipu_ops import compat
from tf_ipu_ops.grappler.graph import Node
from tf_ipu_ops.grappler.lowering.context import Lowering, equal, integers, require, rule, shape_of
from tf_ipu_ops.grappler.lowering.windows import Axis, shares, sliding_axes, spatial, windows
from tf_ipu_ops.ir import dtypes, sizes
from tf_ipu_ops.ir.formula import Expr, apply, cast, const, select
from tf_ipu_ops.ir.kernel import identity
from tf_ipu_ops.ir.segments import reduce_segments
from tf_ipu_ops.ir.sizes import Dim
from tf_ipu_ops.ir.views import View

_MOST_TAPS = 27
_TIE = 1e-5
"""How near to a window's maximum an element is that TensorFlow's own `MaxPool3DGrad` takes for it."""


def _axes(b: Lowering, node: Node, dtype: str, image: Sequence[Dim], *settings: View) -> list[Axis]:
    """The ops that end in V2 take their window and strides as operands."""
    require(dtype in dtypes.FLOATS, f"pooling of {dtype} has no generated code")
    require(all(x.shape == (4,) for x in settings) and 0 not in image, "it is empty, or its window is not valid")
    given = {name: AttrValue(list={"i": integers(x, name)}) for name, x in zip(("ksize", "strides"), settings)}
    node = dataclasses.replace(node, attributes={**node.attributes, **given})
    axes = sliding_axes(b, node, image, spatial(node, "ksize", 5 if "3D" in node.op else 4))
    widths = (node.attribute("explicit_paddings") or [])[2:-2]
    require(all(width < axes[i // 2].taps for i, width in enumerate(widths)), "it pads by a whole window")
    return axes


def _is_small(axes: Sequence[Axis]) -> bool:
    return math.prod(axis.taps for axis in axes) <= _MOST_TAPS


def _steps(axes: Sequence[Axis]) -> list[list[Axis]]:
    """Poolings along one axis each, which in turn come to the same."""

    def whole(size: Dim) -> Axis:
        return Axis(size, 1, 1, 1, 0, size, is_padded=False)

    return [
        [*(whole(done.outputs) for done in axes[:i]), axis, *(whole(later.size) for later in axes[i + 1 :])]
        for i, axis in enumerate(axes)
    ]


def _with_taps(y: View, rank: int) -> View:
    """One value for each window, in the shape of `windows`."""
    return y.restrided((*y.shape[:-1], *[1] * rank, y.shape[-1]), lambda s: (*s[:-1], *[0] * rank, s[-1]))


def _over_taps(b: Lowering, primitive: str, spread: View, rank: int) -> View:
    kept = spread.rank - 1 - rank
    total = b.cast(b.reduce(primitive, spread, range(kept, kept + rank)), spread.dtype)
    return total.transpose([*range(kept), spread.rank - 1])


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


def _pooled(b: Lowering, primitive: str, x: View, axes: Sequence[Axis]) -> View:
    filler = identity(primitive, x.dtype)
    if _is_small(axes):
        return b.map(lambda *xs: functools.reduce(functools.partial(apply, primitive), xs), *_taps(b, x, axes, filler))
    if sum(axis.taps > 1 for axis in axes) == 1:
        return _over_taps(b, primitive, windows(b, x, axes, filler), len(axes))
    return functools.reduce(functools.partial(_pooled, b, primitive), _steps(axes), x)


def _checked(b: Lowering, top: View) -> View:
    """TensorFlow's kernels disagree about windows with NaN or nothing finite, so those are left to them."""
    b.check_special(b.map(lambda x: ~(x > -math.inf), top))
    return top


def _averaged(b: Lowering, total: View, axes: Sequence[Axis]) -> View:
    """Each window's `total` over the number of its pixels that are in the image."""
    if not any(axis.is_padded for axis in axes):
        return b.map(lambda x: x / math.prod(axis.taps for axis in axes), total)
    ones = b.constant(1, total.dtype).broadcast((1, *(axis.size for axis in axes), 1))
    return b.map(operator.truediv, total, _pooled(b, "add", ones, axes))


@rule("MaxPool", "MaxPoolV2", "MaxPool3D")
def max_pool(b: Lowering, node: Node, x: View, *settings: View) -> View:
    axes = _axes(b, node, x.dtype, x.shape, *settings)
    return b.cast(_checked(b, _pooled(b, "maximum", b.widened(x), axes)), x.dtype)


@rule("AvgPool", "AvgPool3D")
def average_pool(b: Lowering, node: Node, x: View) -> View:
    axes = _axes(b, node, x.dtype, x.shape)
    return b.cast(_averaged(b, _pooled(b, "add", b.widened(x), axes), axes), x.dtype)


def _scattered(
    b: Lowering, image: Sequence[Dim], axes: Sequence[Axis], term: Callable[..., Expr], *outputs: View
) -> View:
    """An image in which each pixel has the sum, over the windows that hold it, of `term(tap, *outputs)`."""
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


def _spread_back(b: Lowering, axes: Sequence[Axis], term: Callable[..., Expr], x: View, *outputs: View) -> View:
    """Like `_scattered`, in one stage whatever the window, for `term(pixel of x, *outputs)`.

    Pixel r of the q-th stride is tap `r + k * stride` of window `q - k`.
    """
    rank, shape, masks = len(axes), x.shape, []
    backwards: list[Axis] = []
    for i, axis in reversed(list(enumerate(axes))):
        count, depth = sizes.extent(sizes.divide_up(axis.size + axis.before, axis.stride)), -(-axis.taps // axis.stride)
        backwards.insert(0, Axis(axis.outputs, depth, 1, 1, depth - 1, count))
        x = x.extended(1 + i, -axis.before, count * axis.stride).windows(1 + i, count, axis.stride, axis.stride)
        is_tap = np.arange(axis.stride)[:, None] + np.arange(depth)[::-1] * axis.stride < axis.taps
        place = [{2 * i + 2: axis.stride, 2 * rank + 1 + i: depth}.get(j, 1) for j in range(3 * rank + 2)]
        masks += [] if is_tap.all() else [b.constant(is_tap.reshape(place), "bool")]
    spread = [windows(b, y, backwards) for y in outputs]
    for i in reversed(range(1, 1 + rank)):
        spread = [y.windows(i, y.shape[i], 1, 1) for y in spread]

    def formula(*scalars: Expr) -> Expr:
        return functools.reduce(
            lambda value, mask: select(mask, value, 0), scalars[: len(masks)], term(*scalars[len(masks) :])
        )

    total = _over_taps(b, "add", b.map(formula, *masks, _with_taps(x, rank), *spread), rank)
    dx = b.reshape(total, (shape[0], *(a.outputs * axis.stride for a, axis in zip(backwards, axes)), shape[-1]))
    for i, axis in enumerate(axes, 1):
        dx = dx.slice(i, axis.before, axis.size)
    return dx


def _to_first_maxima(b: Lowering, x: View, dy: View, axes: Sequence[Axis]) -> View:
    def first_place(top: Expr, *xs: Expr) -> Expr:
        place = const(len(xs) - 1, top.dtype)
        for i in reversed(range(len(xs) - 1)):
            place = select(xs[i] == top, i, place)
        return place

    if _is_small(axes):
        chosen = b.map(first_place, _checked(b, _pooled(b, "maximum", x, axes)), *_taps(b, x, axes, -math.inf))
        return _scattered(b, x.shape, axes, lambda tap, place, g: select(place == tap, g, 0), chosen, dy)
    count, rank, top = sizes.product(x.shape[1:]), len(axes), x
    b.assume(2**31 - 1, count, "int32 cannot count an image's elements")
    places = b.reshape(b.cast(b.arange(count), "int32"), (1, *x.shape[1:]))
    for step in _steps(axes):
        spread, top = windows(b, top, step, -math.inf), _pooled(b, "maximum", top, step)
        operands = (spread, _with_taps(top, rank), windows(b, places, step))
        places = _over_taps(b, "minimum", b.map(lambda v, t, i: select(v == t, i, 2**31 - 1), *operands), rank)
    _checked(b, top)
    return b.reshape(reduce_segments(b, "add", dy, places, count, 1), x.shape)


@rule("MaxPoolGrad", "MaxPoolGradV2", "MaxPool3DGrad")
def max_pool_gradient(b: Lowering, node: Node, x: View, y: View, dy: View, *settings: View) -> View:
    """All of a window's gradient goes to the first of its largest elements.

    In three dimensions that is so only with oneDNN, beside the pooling itself. Otherwise it goes to each of them.
    """
    axes, dtype = _axes(b, node, x.dtype, x.shape, *settings), dy.dtype
    require(x.dtype == dtype, "it mixes dtypes")
    for output in (y, dy):
        equal(output.shape, (x.shape[0], *(axis.outputs for axis in axes), x.shape[-1]))
    x, y, dy = map(b.widened, (x, y, dy))
    if node.op == "MaxPool3DGrad" and not (compat.uses_onednn() and node.inputs[1].node.op == "MaxPool3D"):
        return b.cast(_spread_back(b, axes, lambda v, top, g: cast(abs(v - top) < _TIE, g.dtype) * g, x, y, dy), dtype)
    return b.cast(_to_first_maxima(b, x, dy, axes), dtype)


@rule("AvgPoolGrad", "AvgPool3DGrad")
def average_pool_gradient(b: Lowering, node: Node, image_shape: View, dy: View) -> View:
    shape = shape_of(image_shape)
    axes = _axes(b, node, dy.dtype, shape)
    equal(dy.shape, (shape[0], *(axis.outputs for axis in axes), shape[-1]))
    dx = _averaged(b, b.widened(dy), axes)
    for step in [axes] if _is_small(axes) else reversed(_steps(axes)):
        image = (shape[0], *(axis.size for axis in step), shape[-1])
        if _is_small(step) and (step is axes or all(axis.stride <= 2 for axis in step)):
            dx = _scattered(b, image, step, lambda tap, share: share, dx)
        else:
            dx = _spread_back(b, step, lambda _, share: share, b.constant(0, dx.dtype).broadcast(image), dx)
    return b.cast(dx, dy.dtype)
