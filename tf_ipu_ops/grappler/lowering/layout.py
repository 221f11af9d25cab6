"""Ops that only rearrange elements. Most become index arithmetic in the stages that read them."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from tf_ipu_ops.grappler.graph import Node, Output
from tf_ipu_ops.grappler.lowering.context import (
    Lowering,
    axes,
    axis,
    equal,
    integers,
    known,
    require,
    rule,
    shape_of,
)
from tf_ipu_ops.grappler.lowering.gathers import window
from tf_ipu_ops.grappler.lowering.shapes import INDEX_TYPES
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.formula import cast, select
from tf_ipu_ops.ir.sizes import Dim
from tf_ipu_ops.ir.views import View


@rule("Identity", "StopGradient", "PreventGradient", "Snapshot")
def identity(b: Lowering, node: Node, x: View) -> View:
    require(isinstance(x, View), "it passes on a handle")
    return x


@rule("Reshape")
def reshape(b: Lowering, node: Node, x: View, target: View) -> View:
    shape = list(map(sizes.extent, known(target, "shape")))
    given = [size for size in shape if size != -1]
    require(
        target.rank == 1 and len(given) >= len(shape) - 1 and all(map(sizes.is_extent, given)), "its shape is not valid"
    )
    if -1 in shape:
        shape[shape.index(-1)] = sizes.extent(x.size // sizes.product(given))
        require(all(shape), "its size does not divide evenly")
    b.assume_equal(x.size, sizes.product(shape))
    return b.reshape(x, shape)


def _expanded(b: Lowering, x: View, at: int) -> View:
    return b.reshape(x, (*x.shape[:at], 1, *x.shape[at:]))


def _squeezed(b: Lowering, x: View, dropped: Sequence[int]) -> View:
    return b.reshape(x, [size for i, size in enumerate(x.shape) if i not in dropped])


@rule("ExpandDims")
def expand_dims(b: Lowering, node: Node, x: View, at: View) -> View:
    return _expanded(b, x, axis(at, x.rank + 1))


@rule("Squeeze")
def squeeze(b: Lowering, node: Node, x: View) -> View:
    dropped = axes(node.attribute("squeeze_dims") or [], x.rank)
    require(dropped or not sizes.symbols(x.shape), "its rank depends on unknown sizes")
    equal([x.shape[i] for i in dropped], [1] * len(dropped))
    return _squeezed(b, x, dropped or [i for i, size in enumerate(x.shape) if size == 1])


@rule("Transpose")
def transpose(b: Lowering, node: Node, x: View, permutation: View) -> View:
    order = integers(permutation, "permutation")
    require(permutation.rank == 1 and sorted(order) == list(range(x.rank)), "it is given no permutation")
    return x.transpose(order)


@rule("BroadcastTo")
def broadcast_to(b: Lowering, node: Node, x: View, target: View) -> View:
    shape = shape_of(target)
    require(x.rank <= len(shape), "it would lower the rank")
    pairs = [(own, full) for own, full in zip(x.shape[::-1], shape[::-1]) if own != 1]
    equal([own for own, _ in pairs], [full for _, full in pairs])
    return x.broadcast(shape)


@rule("Tile")
def tile(b: Lowering, node: Node, x: View, multiples: View) -> View:
    counts = shape_of(multiples)
    require(len(counts) == x.rank and 0 not in counts, "its multiples are not valid")
    repeated = x._replace(
        shape=tuple(n for pair in zip(counts, x.shape) for n in pair),
        strides=tuple(n for stride in x.strides for n in (0, stride)),
    )
    return b.reshape(repeated, [count * size for count, size in zip(counts, x.shape)])


@rule("Fill")
def fill(b: Lowering, node: Node, target: View, value: View) -> View:
    require(value.rank == 0, "its value is not a scalar")
    return value.broadcast(shape_of(target))


@rule("ZerosLike", "OnesLike")
def constant_like(b: Lowering, node: Node, x: View) -> View:
    require(isinstance(x, View), "it is given a handle")
    return b.constant(node.op == "OnesLike", x.dtype).broadcast(x.shape)


@rule("OneHot")
def one_hot(b: Lowering, node: Node, labels: View, depth: View, on: View, off: View) -> View:
    require(depth.rank == on.rank == off.rank == 0, "its depth and values are not scalars")
    (count,), (at,) = known(depth, "depth"), axes([node.attribute("axis", -1)], labels.rank + 1)
    count = sizes.extent(count)
    require(sizes.is_extent(count), "its depth is not positive")
    classes = b.reshape(b.arange(count), (count, *(1,) * (labels.rank - at)))
    return b.map(lambda i, j, x, y: select(cast(i, "int64") == j, x, y), _expanded(b, labels, at), classes, on, off)


@rule("ReverseV2")
def reverse(b: Lowering, node: Node, x: View, along: View) -> View:
    require(along.rank == 1, "its axes are not a vector")
    for i in axes(integers(along, "axes"), x.rank):
        x = x.slice(i, x.shape[i] - 1, x.shape[i], -1)
    return x


def _part(b: Lowering, x: View, at: int, start: Dim, length: Dim) -> View:
    for larger, smaller in ((start, 0), (length, 1), (x.shape[at], start + length)):
        b.assume(larger, smaller, "its bounds are out of range")
    return x.slice(at, start, sizes.extent(length))


@rule("Slice")
def slice_(b: Lowering, node: Node, x: View, begin: View, size: View) -> View:
    require(begin.shape == size.shape == (x.rank,), "its bounds are not valid")
    starts, lengths = _entries(node.inputs[1], begin), known(size, "size")
    for i, (start, length) in enumerate(zip(starts, lengths)):
        if isinstance(start, View):
            require(sizes.is_extent(length), "its start cannot be known before it runs")
        else:
            x = _part(b, x, i, start, x.shape[i] - start if length == -1 else length)
    moving = {i: start for i, start in enumerate(starts) if isinstance(start, View)}
    return window(b, x, moving, [lengths[i] if i in moving else n for i, n in enumerate(x.shape)]) if moving else x


def _entries(source: Output, x: View) -> list[Any]:
    """The elements of a vector of indices: numbers where they are known, and otherwise views."""
    require(x.dtype in INDEX_TYPES or x.known is not None, f"its indices are {x.dtype}; cast them to int32")
    require(isinstance(x.size, int), "its bounds cannot be known before it runs")
    if x.known is not None:
        return known(x, "bounds")
    parts = source.node.inputs if source.node.op == "Pack" else ()
    fixed = {i: part.type.known.item() for i, part in enumerate(parts) if part.node.op == "Const"}
    return [fixed.get(i, x.slice(0, i, 1).transpose(())) for i in range(sizes.estimate(x.size))]


def _strided(b: Lowering, node: Node, x: View, bounds: Sequence[View]) -> tuple[View, list[tuple[Dim, Dim, int]]]:
    """The slice of `x`, and the start, length and step that it takes from each axis."""
    require(all(bound.rank == 1 and bound.shape == bounds[0].shape for bound in bounds), "its bounds are not valid")
    names = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    masks = {name: node.attribute(f"{name}_mask", 0) for name in names}
    entries = list(zip(*map(_entries, node.inputs[1:3], bounds), integers(bounds[2], "step")))
    flags = [{name for name in names if masks[name] >> i & 1} for i in range(len(entries))]
    spare = x.rank - sum(not own & {"ellipsis", "new_axis"} for own in flags)
    ellipses = sum("ellipsis" in own for own in flags)
    require(spare >= 0 and ellipses <= 1, "its bounds are not valid")
    ranges: list[tuple[Dim, Dim, int]] = []
    shape: list[Dim] = []
    moving: dict[int, View] = {}
    for (start, stop, step), own in (*zip(entries, flags), *[((0, 0, 1), {"ellipsis"})] * (1 - ellipses)):
        if "ellipsis" in own:
            rest = x.shape[len(ranges) : len(ranges) + spare]
            ranges.extend((0, size, 1) for size in rest)
            shape.extend(rest)
        elif "new_axis" in own:
            shape.append(1)
        elif "shrink_axis" in own and isinstance(start, View):
            require(step > 0 and node.op == "StridedSlice", "its start cannot be known before it runs")
            size = x.shape[len(ranges)]
            moving[len(ranges)] = b.map(lambda i, n: cast(i, "int64") + select(i < 0, n, 0), start, b.number(size))
            ranges.append((0, size, 1))
        elif "shrink_axis" in own:
            require(step > 0, "its index is not valid")
            start = _position(b, start, x.shape[len(ranges)])
            _part(b, x, len(ranges), start, 1)
            ranges.append((start, 1, 1))
        else:
            ends = (None if "begin" in own else start, None if "end" in own else stop)
            for end, what in zip(ends, ("start", "end")):
                require(not isinstance(end, View), f"its {what} cannot be known before it runs")
            ranges.append(_range(b, *ends, step, x.shape[len(ranges)]))
            shape.append(ranges[-1][1])
    for i, (start, length, step) in enumerate(ranges):
        x = x.slice(i, start, length, step)
    if moving:
        x = window(b, x, moving, [1 if i in moving else size for i, size in enumerate(x.shape)])
    return b.reshape(x, shape), ranges


def _position(b: Lowering, index: Dim, size: Dim) -> Dim:
    """An index that may or may not count from the end is expected not to."""
    if sizes.at_least(-1, index):
        return index + size
    b.assume(index, 0, "its index is not valid")
    return index


def _range(b: Lowering, start: Any, stop: Any, step: int, size: Dim) -> tuple[Dim, Dim, int]:
    require(step != 0, "its step is 0")
    if isinstance(size, int) and not sizes.symbols([start, stop]):
        picked = range(size)[start:stop:step]
        return picked.start, len(picked), step
    start, stop = (index if index is None else _position(b, index, size) for index in (start, stop))
    if step > 0:
        start, stop = (
            0 if start is None else sizes.maximum(start, 0),
            size if stop is None else sizes.minimum(stop, size),
        )
    else:
        start = size - 1 if start is None else sizes.minimum(start, size - 1)
        stop = -1 if stop is None else sizes.maximum(stop, -1)
    length = sizes.divide_up((stop - start) * (1 if step > 0 else -1), abs(step))
    b.assume(length, 1, "its result is empty")
    return start, sizes.extent(length), step


@rule("StridedSlice")
def strided_slice(b: Lowering, node: Node, x: View, *bounds: View) -> View:
    return _strided(b, node, x, bounds)[0]


@rule("StridedSliceGrad")
def strided_slice_grad(b: Lowering, node: Node, shape: View, begin: View, end: View, steps: View, dy: View) -> View:
    full = b.constant(0, dy.dtype).broadcast(shape_of(shape))
    part, ranges = _strided(b, node, full, (begin, end, steps))
    equal(dy.shape, part.shape)
    require(part.size != 0, "its slice is empty")
    dy, widths = b.reshape(dy, [length for _, length, _ in ranges]), []
    for i, (start, length, step) in enumerate(ranges):
        if step < 0:
            dy, start, step = dy.slice(i, length - 1, length, -1), start + (length - 1) * step, -step
        covered = sizes.extent((length - 1) * step + 1)
        if step > 1:
            gaps = [(0, (step - 1) * (axis == i + 1)) for axis in range(dy.rank + 1)]
            spaced = b.reshape(b.pad(_expanded(b, dy, i + 1), gaps), (*dy.shape[:i], length * step, *dy.shape[i + 1 :]))
            dy = spaced.slice(i, 0, covered)
        widths.append((start, sizes.expanded(full.shape[i] - start - covered)))
    return b.pad(dy, widths)


@rule("Pad", "PadV2")
def pad(b: Lowering, node: Node, x: View, paddings: View, filler: View | None = None) -> View:
    require(paddings.shape == (x.rank, 2) and not (filler and filler.rank), "its padding is not valid")
    widths = known(paddings, "padding")
    for width in widths:
        b.assume(width, 0, "its padding is not valid")
    return b.pad(x, list(zip(widths[::2], widths[1::2])), filler)


def _joined(b: Lowering, parts: Sequence[View], at: int) -> View:
    for x in parts:
        equal(x.shape[:at] + x.shape[at + 1 :], parts[0].shape[:at] + parts[0].shape[at + 1 :])
        require(x.rank == parts[0].rank, "its operands differ in rank")
    values = [x.known for x in parts]
    if parts[0].dtype in INDEX_TYPES and all(array is not None for array in values):
        return b.constant(np.concatenate([array.astype(object) for array in values], at), parts[0].dtype)
    require(any(x.size != 0 for x in parts), "its result is empty")
    return b.concat(parts, at)


@rule("ConcatV2")
def concat(b: Lowering, node: Node, *operands: View) -> View:
    return _joined(b, operands[:-1], axis(operands[-1], operands[0].rank))


@rule("Pack")
def pack(b: Lowering, node: Node, *parts: View) -> View:
    (at,) = axes([node.attribute("axis", 0)], min(x.rank for x in parts) + 1)
    return _joined(b, [_expanded(b, x, at) for x in parts], at)


def _pieces(b: Lowering, x: View, at: int, lengths: Sequence[Dim]) -> list[View]:
    b.assume_equal(sum(lengths), x.shape[at])
    return [_part(b, x, at, sum(lengths[:i]), length) for i, length in enumerate(lengths)]


@rule("Split")
def split(b: Lowering, node: Node, along: View, x: View) -> list[View]:
    at, count = axis(along, x.rank), len(node.types)
    return _pieces(b, x, at, [x.shape[at] // count] * count)


@rule("SplitV")
def split_unevenly(b: Lowering, node: Node, x: View, pieces: View, along: View) -> list[View]:
    at, lengths = axis(along, x.rank), known(pieces, "sizes")
    require(pieces.shape == (len(node.types),), "its sizes are not valid")
    if -1 in lengths:
        lengths[lengths.index(-1)] = x.shape[at] - sum(lengths) - 1
    return _pieces(b, x, at, lengths)


@rule("Unpack")
def unpack(b: Lowering, node: Node, x: View) -> list[View]:
    (at,) = axes([node.attribute("axis", 0)], x.rank)
    return [_squeezed(b, piece, [at]) for piece in _pieces(b, x, at, [1] * len(node.types))]
