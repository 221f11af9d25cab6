"""Ops that move blocks of elements about, or read their bits in another way."""

from __future__ import annotations

import functools
import itertools
import operator
from typing import Sequence

import tensorflow as tf

from tf_ipu_ops.grappler.graph import Node
from tf_ipu_ops.grappler.lowering.context import Lowering, axes, equal, integers, known, require, rule
from tf_ipu_ops.ir import dtypes, sizes
from tf_ipu_ops.ir.formula import Expr, apply, bitcast, cast, select
from tf_ipu_ops.ir.sizes import Dim
from tf_ipu_ops.ir.views import View

_MOST_MIRRORED_AXES = 5
_MOST_BLOCK_AXES = 4
"""TensorFlow's kernels have no code for more."""


@rule("EnsureShape")
def ensure_shape(b: Lowering, node: Node, x: View) -> View:
    require(isinstance(x, View), "it passes on a handle")
    wanted = tf.TensorShape(node.attribute("shape"))
    if wanted.rank is not None:
        require(wanted.rank == x.rank, "its operand has another rank")
        equal(x.shape, [own if size is None else size for own, size in zip(x.shape, wanted.as_list())])
    return x


@rule("Bitcast")
def reinterpret(b: Lowering, node: Node, x: View) -> View:
    """The least significant part of a wider element comes first."""
    dtype = node.types[0].dtype
    require(x.dtype in dtypes.NUMBERS and dtype in dtypes.NUMBERS, f"{dtype} has no generated code")
    old, new = (8 * dtypes.ITEMSIZE[own] for own in (x.dtype, dtype))
    x = b.map(lambda element: bitcast(element, f"uint{old}"), x)
    if old > new:
        shifts = b.constant(range(0, old, new), x.dtype)
        x = b.map(lambda word, shift: cast(word >> shift, f"uint{new}"), b.reshape(x, (*x.shape, 1)), shifts)
    elif old < new:

        def joined(*parts: Expr) -> Expr:
            return functools.reduce(operator.or_, (cast(part, f"uint{new}") << i * old for i, part in enumerate(parts)))

        equal(x.shape[-1:], [new // old])
        x = b.map(joined, *(x.slice(x.rank - 1, i, 1).transpose(range(x.rank - 1)) for i in range(new // old)))
    return b.map(lambda word: bitcast(word, dtype), x)


@rule("Roll")
def roll(b: Lowering, node: Node, x: View, shifts: View, along: View) -> View:
    require(x.rank >= 1 >= shifts.rank and shifts.shape == along.shape, "it does not have one shift for each axis")
    require(x.size != 0, "an operand is empty")
    shifts = b.reshape(shifts, [shifts.size])
    for i, given in enumerate(integers(along, "axes")):
        (at,), shift = axes([given], x.rank), shifts.slice(0, i, 1)
        size, places = x.shape[at], None if shift.known is None else shift.known.item()
        if not (isinstance(size, int) and isinstance(places, int)):
            rest = b.map(lambda s, n: apply("fmod", cast(s, "int64"), n), shift, b.number(size))
            x = b.gather(x, b.map(_wrapped, b.arange(size), rest, b.number(size)), at)
        elif places % size:
            x = _rotated(b, x, at, size, places % size)
    return x


def _rotated(b: Lowering, x: View, at: int, size: int, places: int) -> View:
    """Along the rows, two shifted reads spare a copy that all threads would have to finish first."""
    if at or x.rank == 1 or x.bounds:
        return b.concat([x.slice(at, size - places, places), x.slice(at, 0, size - places)], at)
    rows = b.reshape(b.arange(size), (size, *[1] * (x.rank - 1)))
    wrapped, shifted = (x.extended(0, start, size) for start in (size - places, -places))
    return b.map(lambda i, n, first, rest: select(i < n, first, rest), rows, b.number(places), wrapped, shifted)


def _wrapped(position: Expr, shift: Expr, size: Expr) -> Expr:
    source = position - shift
    return select(source < 0, source + size, select(source >= size, source - size, source))


@rule("MatrixBandPart")
def band_part(b: Lowering, node: Node, x: View, lower: View, upper: View) -> View:
    """A negative number keeps that whole triangle."""
    require(x.rank >= 2 and lower.rank == upper.rank == 0, "it is not given matrices and two numbers")
    rows, columns = x.shape[-2:]
    for width, size in ((lower, rows), (upper, columns)):
        if width.known is None:
            b.check(b.map(lambda w, n: cast(w, "int64") > n, width, b.number(size)))
        else:
            b.assume(size, width.known.item(), "its band is wider than its matrices")

    b.assume(2**31 - 1, rows + columns, "int32 cannot count its rows and columns")
    row, column = b.reshape(b.arange(rows), (rows, 1)), b.cast(b.arange(columns), "int32")
    first = b.map(lambda i, n: cast(select(n < 0, 0, i - cast(n, "int64")), "int32"), row, lower)
    last = b.map(lambda i, n: cast(select(n < 0, 2**31 - 1, i + cast(n, "int64")), "int32"), row, upper)
    band = b.map(lambda j, start, end: (start <= j) & (j <= end), column, first, last)
    return b.map(select, band, x, b.constant(0, x.dtype))


def _mirrors(
    b: Lowering, node: Node, shape: Sequence[Dim], widths: Sequence[Dim]
) -> list[list[tuple[Dim, Dim, Dim, int]]]:
    """For each axis, its parts: where each starts after padding and before, its length, and its direction."""
    require(len(shape) <= _MOST_MIRRORED_AXES, f"it has over {_MOST_MIRRORED_AXES} axes")
    require(all(n == 0 or sizes.is_extent(n) for n in widths), "its padding may be 0 or less")
    skip, found = int(node.attribute("mode") == "REFLECT"), []
    for size, before, after in zip(shape, widths[::2], widths[1::2]):
        b.assume(size - skip, sizes.maximum(before, after), "its padding is wider than its operand")
        parts = [(before, 0, size, 1), (0, before - 1 + skip, before, -1), (before + size, size - 1 - skip, after, -1)]
        found.append([part for part in parts if part[2] != 0])
    return found


def _pairs(x: View, count: int, what: str) -> list[Dim]:
    require(x.shape == (count, 2), f"its {what} is not a pair for each axis")
    return known(x, what)


@rule("MirrorPad")
def mirror_pad(b: Lowering, node: Node, x: View, paddings: View) -> View:
    found = _mirrors(b, node, x.shape, _pairs(paddings, x.rank, "padding"))
    out = View.new(x.dtype, [sizes.extent(sum(part[2] for part in parts)) for parts in found])
    for corner in itertools.product(*found):
        target, source = out, x
        for i, (place, start, length, step) in enumerate(corner):
            target, source = target.slice(i, place, length), source.slice(i, start, length, step)
        b.write(target, source)
    return out


@rule("MirrorPadGrad")
def mirror_pad_gradient(b: Lowering, node: Node, dy: View, paddings: View) -> View:
    widths = _pairs(paddings, dy.rank, "padding")
    shape = [size - before - after for size, before, after in zip(dy.shape, widths[::2], widths[1::2])]
    for size in shape:
        b.assume(size, 1, "its result is empty")
    dx = b.widened(dy)
    for i, ((before, _, size, _), *margins) in enumerate(_mirrors(b, node, list(map(sizes.extent, shape)), widths)):
        folded = [
            dx.slice(i, place + length - 1, length, -1).extended(i, length - 1 - start, size)
            for place, start, length, _ in margins
        ]
        dx = b.map(lambda *xs: functools.reduce(operator.add, xs), dx.slice(i, before, size), *folded) if folded else dx
    return b.cast(dx, dy.dtype)


def _cut(b: Lowering, x: View, at: int, inner: int) -> View:
    """Makes two axes of one, of which the second has the size `inner`."""
    count = sizes.extent(x.shape[at] // inner)
    b.assume_equal(count * inner, x.shape[at])
    return x.windows(at, count, inner, inner)


def _blocks(x: View, blocks: View) -> list[int]:
    shape = integers(blocks, "block shape")
    require(blocks.rank == 1 and 0 < len(shape) < x.rank and min(shape) > 0, "its block shape is not valid")
    require(len(shape) <= _MOST_BLOCK_AXES, f"its blocks have over {_MOST_BLOCK_AXES} axes")
    return shape


@rule("SpaceToBatchND")
def space_to_batch(b: Lowering, node: Node, x: View, blocks: View, paddings: View) -> View:
    steps = _blocks(x, blocks)
    widths, count, rest = _pairs(paddings, len(steps), "padding"), len(steps), x.shape[len(steps) + 1 :]
    for width in widths:
        b.assume(width, 0, "its padding is not valid")
    x = b.pad(x, [(0, 0), *zip(widths[::2], widths[1::2]), *[(0, 0)] * len(rest)])
    for i in reversed(range(count)):
        x = _cut(b, x, 1 + i, steps[i])
    end = 2 * count + 1
    x = x.transpose([*range(2, end, 2), 0, *range(1, end, 2), *range(end, x.rank)])
    return b.reshape(x, (sizes.product(x.shape[: count + 1]), *x.shape[count + 1 :]))


@rule("BatchToSpaceND")
def batch_to_space(b: Lowering, node: Node, x: View, blocks: View, crops: View) -> View:
    steps = _blocks(x, blocks)
    widths, count = _pairs(crops, len(steps), "cropping"), len(steps)
    batch = sizes.extent(x.shape[0] // sizes.product(steps))
    b.assume_equal(batch * sizes.product(steps), x.shape[0])
    full = [batch, *map(operator.mul, x.shape[1:], steps), *x.shape[count + 1 :]]
    x = x.restrided(
        (*steps, batch, *x.shape[1:]),
        lambda s: (*(s[0] * batch * sizes.product(steps[i + 1 :]) for i in range(count)), *s),
    )
    pairs = (axis for i in range(count) for axis in (count + 1 + i, i))
    x = b.reshape(x.transpose([count, *pairs, *range(2 * count + 1, x.rank)]), full)
    for i, (before, after) in enumerate(zip(widths[::2], widths[1::2]), 1):
        length = sizes.expanded(full[i] - before - after)
        for value, least in ((before, 0), (after, 0), (length, 1)):
            b.assume(value, least, "its cropping is not valid")
        x = x.slice(i, before, sizes.extent(length))
    return x


@rule("DepthToSpace", "SpaceToDepth")
def shuffle_pixels(b: Lowering, node: Node, x: View) -> View:
    require(x.rank == 4 and node.attribute("data_format", "NHWC") == "NHWC", "its channels are not last")
    side = node.attribute("block_size")
    if node.op == "SpaceToDepth":
        x = _cut(b, _cut(b, x, 2, side), 1, side).transpose([0, 1, 3, 2, 4, 5])
        return b.reshape(x, (*x.shape[:3], sizes.product(x.shape[3:])))
    batch, height, width, depth = x.shape
    channels = sizes.extent(depth // side**2)
    b.assume_equal(channels * side**2, depth)
    x = x.windows(3, side, channels * side, channels * side).windows(4, side, channels, channels)
    return b.reshape(x.transpose([0, 1, 3, 2, 4, 5]), (batch, height * side, width * side, channels))
