"""Convolutions with fewer multiplications, by Winograd's minimal filtering (Lavin and Gray, 2016).

Along an axis, m outputs of a filter of r taps follow from m + r - 1 products: the pixels and the taps are taken to that
many points, multiplied there, and brought back. A filter's gradient is the same form read the other way.

The sums mix pixels that no window joins, so a NaN or an infinity could spread. A result that is not finite therefore
fails a check, and TensorFlow's own ops run.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from typing import Container, Iterator, NamedTuple, Sequence

import numpy as np

from tf_ipu_ops.compiler.costs import MEMORY_BYTES_PER_CYCLE, Costs
from tf_ipu_ops.compiler.machine import LINE
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.builder import Builder
from tf_ipu_ops.ir.formula import Expr, apply, cast, const, placeholder
from tf_ipu_ops.ir.kernel import Buffer, Contraction, Map, Stage, Store
from tf_ipu_ops.ir.products import einsum
from tf_ipu_ops.ir.sizes import Dim, Size
from tf_ipu_ops.ir.views import View

_POINTS = {4: (1,), 6: (0.625, 1.5), 8: (0.5, 1, 2)}
"""By the number of products: the points besides 0 and infinity, each with both signs. These round least."""
_MOST_POINTS = 36
"""In all axes together. With more, the error would pass four times that of TensorFlow's own sums. Those of a
gradient are more exact, so it gets four points along each axis."""
_RUN_TERMS = 64
"""The way back from the points magnifies the error of the sums there, so they are made in short runs."""
_FEWEST_CHANNELS = 32
_TRANSFORM_CYCLES = 3
"""For each vector that goes to or from the points, and one more for every eight of those."""


class _Axis(NamedTuple):
    pixels: int
    taps: int
    """The two loops that slide over each other."""
    outputs: int
    """In a tile."""


class _Choice(NamedTuple):
    axes: tuple[_Axis, ...]
    cycles: float
    weight_bytes: float


def use_fewer_products(
    stages: Sequence[Stage], costs: Costs, steady: Container[Buffer]
) -> tuple[list[Stage], list[Buffer]]:
    """The new stages, and their checks. All kept weights together grow to at most twice their size."""
    choices = {
        stage: list(_choices(stage, costs, stage.reads[1].buffer in steady))
        for stage in stages
        if isinstance(stage, Contraction)
    }
    chosen = {stage: own[0] for stage, own in choices.items()}
    spare = sum(choice.weight_bytes for choice in chosen.values())
    while True:
        steps = [
            (
                (chosen[stage].cycles - choice.cycles) / max(1, choice.weight_bytes - chosen[stage].weight_bytes),
                i,
                choice,
            )
            for i, (stage, own) in enumerate(choices.items())
            for choice in own
            if choice.cycles < chosen[stage].cycles and choice.weight_bytes - chosen[stage].weight_bytes <= spare
        ]
        if not steps:
            break
        _, i, choice = max(steps)
        best = list(choices)[i]
        spare -= choice.weight_bytes - chosen[best].weight_bytes
        chosen[best] = choice
    builder = Builder()
    for stage in stages:
        builder.origin = stage.origin
        if isinstance(stage, Contraction) and chosen[stage].axes:
            _rewrite(builder, stage, chosen[stage].axes, stage.reads[1].buffer in steady)
        else:
            builder.kernel.stages.append(stage)
    return builder.kernel.stages, builder.kernel.checks


def gains(stage: Contraction, costs: Costs) -> bool:
    """Whether some form of a product with a kept weight beats the plain one."""
    plain, *others = _choices(stage, costs, is_steady=True)
    return any(choice.cycles < plain.cycles for choice in others)


class _Convolution(NamedTuple):
    sliding: list[tuple[int, int]]
    """The loops of the pixels and of the taps, for each axis."""
    images: Dim
    inputs: int
    outputs: int
    makes_filter: bool
    is_gradient: bool
    """Whether it is that of the filter or of the image."""


def _as_convolution(stage: Contraction) -> _Convolution | None:
    """If it is a float32 convolution without strides, with enough channels to pay for the way to the points."""
    (image, other), (out,), loops = stage.reads, stage.writes, range(len(stage.loops))
    makes_filter = 1 in image.strides and out.varies(image.strides.index(1))
    sliding = [
        (p, t)
        for p, t in itertools.permutations(loops, 2)
        if stage.loops[t] in (3, 5, 7) and image.varies(t) and all(i.strides[p] == i.strides[t] for i in image.indices)
        if out.varies(t) == other.varies(p) == makes_filter and out.varies(p) == other.varies(t) != makes_filter
    ]
    weight, result = (out, other) if makes_filter else (other, out)
    paired = [loop for pair in sliding for loop in pair]
    inputs = [i for i in loops if i not in paired and image.varies(i) and weight.varies(i)]
    outputs = [i for i in loops if not image.varies(i)]
    if not sliding or len(set(paired)) < len(paired) or image.buffer.dtype != "float32" or other.bounds:
        return None
    if len(outputs) != 1 or not inputs or image.strides[inputs[-1]] != 1 or any(map(result.varies, inputs)):
        return None
    c, o = (sizes.product(stage.loops[i] for i in own) for own in (inputs, outputs))
    if isinstance(c, Size) or isinstance(o, Size) or min(sizes.estimate(stage.loops[inputs[-1]]), o) < _FEWEST_CHANNELS:
        return None
    images = sizes.product(stage.loops[i] for i in loops if i not in (*paired, *inputs, *outputs))
    is_flipped = any(sizes.estimate(weight.strides[t]) < 0 for _, t in sliding)
    return _Convolution(sliding, images, c, o, makes_filter, makes_filter or is_flipped)


def _choices(stage: Contraction, costs: Costs, is_steady: bool) -> Iterator[_Choice]:
    """The plain form first."""
    found = None if stage.packed else _as_convolution(stage)
    if found is None:
        yield _Choice((), 0, sizes.estimate(stage.reads[1].buffer.bytes) * is_steady)
        return
    sliding, images, c, o, makes_filter, is_gradient = found
    lanes, taps = costs.machine.lanes("float32"), [sizes.estimate(stage.loops[t]) for _, t in sliding]
    batch = sizes.estimate(images, 1 if is_steady else sizes.TYPICAL)  # Inference often runs on a single image.
    for tile in itertools.product(*([1, *(n + 1 - r for n in _POINTS if r < n <= r + 3)] for r in taps)):
        axes = tuple(_Axis(p, t, m) for (p, t), m in zip(sliding, tile) if m > 1)
        counts = [m + r - 1 for m, r in zip(tile, taps)]
        points = [n for n, m in zip(counts, tile) if m > 1]
        if math.prod(points) > _MOST_POINTS or max(points, default=0) > (
            4 if is_gradient else 8 if len(axes) == 1 else 6
        ):
            continue
        tiles = batch * math.prod(-(-costs.side(stage.loops[p]) // m) for (p, _), m in zip(sliding, tile))
        elements = math.prod(counts) * c * o
        cycles = max(tiles * elements / lanes / 2, 4 * elements / MEMORY_BYTES_PER_CYCLE)
        cycles += 0 if is_steady else costs.passing_cycles(4 * elements) * (4 if axes else 1)
        if axes:
            moved = tiles * (math.prod(counts) * c + math.prod(points) * o)
            cycles += moved / lanes * (_TRANSFORM_CYCLES + math.prod(points) / 8)
            if makes_filter:  # Either each thread has a result, or the factors are stored.
                cycles += 2 * min(costs.threads * costs.passing_cycles(4 * elements), costs.passing_cycles(4 * moved))
            cycles *= 1.1  # A small gain is not worth the rounding.
        yield _Choice(axes, cycles, 4 * elements * is_steady)


def _rewrite(b: Builder, stage: Contraction, axes: Sequence[_Axis], is_steady: bool) -> None:
    image, other, out = (View.of(access, stage.loops) for access in stage.accesses)
    is_gradient = out.strides[axes[0].pixels] == 0
    weight, result = (out, other) if is_gradient else (other, out)
    taps = [sizes.estimate(stage.loops[axis.taps]) for axis in axes]
    to_image, to_taps, to_outputs = zip(*(_matrices(axis.outputs, r) for axis, r in zip(axes, taps)))
    letters = "abcdefghijklmno"[: len(stage.loops)]
    tap_loops = [axis.taps for axis in axes]
    # The tiles' rows come first, and the channels last.
    order = sorted((i for i in range(len(letters)) if i not in tap_loops), key=lambda i: weight.strides[i] != 0)
    order.sort(key=lambda i: not image.access.varies(i))

    def parts(x: View, lengths: Sequence[int], is_tiled: bool, extra: Sequence[int]) -> tuple[list[View], str]:
        """A view for each element of a tile, and the letters of their axes."""
        own = [i for i in order if x.access.varies(i)]
        views = []
        for place in itertools.product(*map(range, lengths)):
            part = x
            for axis, index, more in zip(axes, place, extra):
                if is_tiled:
                    pixels = stage.loops[axis.pixels]
                    part = part._replace(
                        shape=tuple(n + more if i == axis.pixels else n for i, n in enumerate(part.shape))
                    )
                    count = sizes.extent(sizes.divide_up(pixels, axis.outputs))
                    part = part.extended(axis.pixels, index, count, axis.outputs)
                else:
                    part = part.slice(axis.taps, index, 1)
            views.append(part.transpose(own))
        return views, "".join(letters[i] for i in own)

    images, image_axes = parts(image, [len(m) for m in to_image], True, [r - 1 for r in taps])
    weights, weight_axes = parts(weight, taps, False, taps)
    results, result_axes = parts(result, [axis.outputs for axis in axes], True, [0] * len(axes))
    count = math.prod(map(len, to_image))
    tile_rank = len(result_axes) - 1

    def at_points(views: Sequence[View], labels: str, rank: int) -> tuple[View, list[View], str]:
        """A buffer whose axis `rank` is the points. Rows are a line longer, so that they fall in different sets."""
        *outer, last = views[0].shape
        spare = LINE // 4 * (rank > 0 and sizes.estimate(last) % 128 == 0)
        whole = View.new("float32", (*outer[:rank], count, *outer[rank:], last + spare))
        whole = whole.slice(whole.rank - 1, 0, last)
        kept = [i for i in range(whole.rank) if i != rank]
        each = [whole.slice(rank, i, 1).transpose(kept) for i in range(count)]
        return whole, each, f"{labels[:rank]}z{labels[rank:]}"

    v, v_parts, v_axes = at_points(images, image_axes, tile_rank)
    u, u_parts, u_axes = at_points(weights, weight_axes, 0)
    m, m_parts, m_axes = at_points(results, result_axes, tile_rank)
    _transform(b, to_image, images, v_parts)
    if is_gradient:
        _transform(b, to_outputs, results, m_parts)
        _multiply(b, f"{v_axes},{m_axes}->{u_axes}", v, m, u)
        _transform(b, [matrix.T for matrix in to_taps], u_parts, weights, is_checked=True)
    else:
        _transform(b, to_taps, weights, u_parts, "float64" if is_steady else "float32")
        _multiply(b, f"{v_axes},{u_axes}->{m_axes}", v, u, m)
        _transform(b, [matrix.T for matrix in to_outputs], m_parts, results, is_checked=True)


def _multiply(b: Builder, equation: str, x: View, y: View, out: View) -> None:
    einsum(b, equation, x, y, into=out)
    b.kernel.stages[-1] = dataclasses.replace(b.kernel.stages[-1], run_terms=_RUN_TERMS)  # type: ignore[call-arg]


def _transform(
    b: Builder,
    matrices: Sequence[np.ndarray],
    sources: Sequence[View],
    targets: Sequence[View],
    dtype: str = "float32",
    is_checked: bool = False,
) -> None:
    """One stage that applies a matrix along each axis of a tile."""
    tile = np.empty(len(sources), object)
    tile[:] = [[cast(placeholder(i, "float32"), dtype)] for i in range(len(sources))]
    tile = tile.reshape([matrix.shape[1] for matrix in matrices])
    for matrix in matrices:
        lines = tile.reshape(tile.shape[0], -1).T
        mixed = np.empty(len(lines) * len(matrix), object)
        mixed[:] = [[y] for line in lines for y in _product(matrix, [x for (x,) in line])]
        tile = mixed.reshape(*tile.shape[1:], len(matrix))
    values = [cast(x, "float32") for (x,) in tile.flat]
    shape = targets[0].shape
    if is_checked:
        targets = [*targets, View.new("float32", shape)]
        values.append(functools.reduce(Expr.__add__, values))
    reads, writes = (tuple(x.access for x in views) for views in (sources, targets))
    b.add(Map(shape, reads, writes, len(shape), b.origin, tuple(Store((value,)) for value in values)))
    if is_checked:
        b.check(b.map(lambda total: ~(abs(total) < math.inf), targets[-1]))


def _product(matrix: np.ndarray, xs: Sequence[Expr]) -> list[Expr]:
    """Points come in pairs of opposite sign. Rows or columns that are such a pair share their even and odd terms."""
    rows, columns = matrix.shape

    def combined(weights: Sequence[float], terms: Sequence[Expr]) -> Expr:
        (weight, x), *rest = sorted(((w, x) for w, x in zip(weights, terms) if w), key=lambda pair: pair[0] != 1)
        total = x if weight == 1 else x * weight
        for weight, x in rest:
            total = apply("fma", x, const(weight, x.dtype), total)
        return total

    if rows < columns:
        sums, differences = (
            [op(xs[i], xs[i + 1]) for i in range(1, columns - 1, 2)] for op in (Expr.__add__, Expr.__sub__)
        )
        return [
            combined([row[0], *row[1:-1:2], row[-1]], [xs[0], *(differences if i % 2 else sums), xs[-1]])
            for i, row in enumerate(matrix.tolist())
        ]
    halves = [[combined(row[i::2], xs[i::2]) for i in (0, 1)] for row in matrix[1:-1:2].tolist()]
    pairs = [x for even, odd in halves for x in (even + odd, even - odd)]
    return [combined(matrix[0].tolist(), xs), *pairs, combined(matrix[-1].tolist(), xs)]


@functools.lru_cache(maxsize=None)
def _matrices(outputs: int, taps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """What takes the pixels, the taps and the outputs to the points 0, p, -p, ... and infinity (Toom and Cook)."""
    count = outputs + taps - 1
    points = [0.0, *(sign * float(point) for point in _POINTS[count] for sign in (1, -1))]

    def powers(length: int) -> np.ndarray:
        return np.vstack([np.vander(points, length, increasing=True), np.eye(length)[-1]])

    others = [np.poly(np.delete(points, i)) for i in range(count - 1)]
    pixels = np.vstack([*(np.append(polynomial[::-1], 0) for polynomial in others), np.poly(points)[::-1]])
    scales = np.array([*(np.polyval(polynomial, point) for polynomial, point in zip(others, points)), 1])
    return pixels, powers(taps) / scales[:, None], powers(outputs)
