"""The geometry of a window that slides over an image, which convolutions and pooling share."""

from __future__ import annotations

import itertools
from typing import Iterator, NamedTuple, Sequence

from tf_ipu_ops.grappler.graph import Node
from tf_ipu_ops.grappler.lowering.context import Lowering, require
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.sizes import Dim
from tf_ipu_ops.ir.views import View


class Axis(NamedTuple):
    """Output i reads the inputs `i * stride + tap * dilation - before`."""

    size: Dim
    taps: int
    stride: int
    dilation: int
    before: Dim
    outputs: Dim
    is_padded: bool = True
    """False if it is certain that no window reaches past the image."""

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def reach(self) -> Dim:
        """From the start of the first window to the end of the last."""
        return (self.outputs - 1) * self.stride + self.span


def spatial(node: Node, name: str, rank: int) -> list[int]:
    """The spatial part of an attribute that has a number for each of an image's `rank` axes."""
    values = node.attribute(name) or [1] * rank
    require(
        len(values) == rank and values[0] == values[-1] == 1 and min(values) > 0, f"its {name} are not only spatial"
    )
    return list(values[1:-1])


def sliding_axes(b: Lowering, node: Node, image: Sequence[Dim], window: Sequence[Dim]) -> list[Axis]:
    rank, padding = len(window) + 2, node.attribute("padding")
    require(len(image) == rank and node.attribute("data_format", "NHWC")[-1] == "C", "its channels are not last")
    require(not sizes.symbols(window), "its window's size is unknown")
    given = node.attribute("explicit_paddings") if padding == "EXPLICIT" else [0] * 2 * rank
    require(len(given) == 2 * rank and min(given) >= 0 == max(*given[:2], *given[-2:]), "it pads more than the image")
    axes = []
    steps = zip(spatial(node, "strides", rank), spatial(node, "dilations", rank))
    for i, (size, taps, (stride, dilation)) in enumerate(zip(image[1:], map(sizes.estimate, window), steps), 1):
        span, (before, after) = (taps - 1) * dilation + 1, given[2 * i : 2 * i + 2]
        outputs = sizes.divide_up(size if padding == "SAME" else size + before + after - span + 1, stride)
        b.assume(outputs, 1, "its image is smaller than its window")
        if padding == "SAME":
            after = sizes.maximum(0, sizes.expanded((outputs - 1) * stride + span - size)) if span > 1 else 0
            before = after // 2
        axes.append(Axis(size, taps, stride, dilation, before, sizes.extent(outputs), (before, after) != (0, 0)))
    return axes


def windows(b: Lowering, x: View, axes: Sequence[Axis], filler: float = 0) -> View:
    """A view of `x` with the axes batch, outputs, taps and channel, which holds `filler` outside the image."""
    if filler == 0 or not any(axis.is_padded for axis in axes):
        x = b.unpadded(x)
    if any(axis.is_padded for axis in axes):
        x = x._replace(filler=filler)
    for i, axis in enumerate(axes, 1):
        x = (x.extended if axis.is_padded else x.slice)(i, -axis.before, axis.reach)
    return _spread(x, axes)


def padded_windows(b: Lowering, x: View, axes: Sequence[Axis]) -> View:
    """The same for a filler of 0, as a view of a padded copy, in which a row of taps lies side by side."""
    widths: list[tuple[Dim, Dim]] = []
    for axis in axes:
        exact = (axis.before, sizes.expanded(axis.reach - axis.before - axis.size))
        most = sizes.estimate(axis.before) + axis.span + axis.stride if axis.is_padded else 0
        before, after = (max(0, width) if isinstance(width, int) else most for width in exact)
        widths.append((before, after))
    x = b.pad(x, [(0, 0), *widths, (0, 0)])
    for i, (axis, (start, _)) in enumerate(zip(axes, widths), 1):
        x = x.slice(i, start - axis.before, axis.reach)
    return _spread(x, axes)


def _spread(x: View, axes: Sequence[Axis]) -> View:
    for i, axis in reversed(list(enumerate(axes, 1))):
        x = x.windows(i, axis.outputs, axis.stride, axis.taps, axis.dilation)
    return x.transpose([0, *range(1, x.rank - 1, 2), *range(2, x.rank - 1, 2), x.rank - 1])


class Share(NamedTuple):
    """Pixels of an image that lie a stride apart, and so meet the same taps. The gradient of a window goes to them."""

    pixels: View
    taps: list[range]
    """For each axis, from last to first."""
    axes: list[Axis]
    """How each pixel's taps slide over the outputs."""


def shares(image: View, axes: Sequence[Axis]) -> Iterator[Share]:
    """They cover the image. No axis may have both a stride and a dilation."""
    for firsts in itertools.product(*(range(axis.stride) for axis in axes)):
        share = Share(image, [], [])
        for i, (first, axis) in enumerate(zip(firsts, axes), 1):
            # Pixel q of the share is `q * stride + first - before`, and the first tap of output q.
            start = first - axis.before
            skipped = -start // axis.stride + (-start % axis.stride > 0) if isinstance(start, int) else 0
            start = start + skipped * axis.stride
            count = sizes.divide_up(axis.size - start, axis.stride)
            if isinstance(count, int) or axis.stride == 1:
                pixels = share.pixels.slice(
                    i, start, max(count, 0) if isinstance(count, int) else axis.size, axis.stride
                )
            else:  # At least one, so that no size leaves the share empty.
                count = sizes.divide_up(axis.size + (0 if isinstance(start, int) else axis.before), axis.stride)
                pixels = share.pixels.extended(i, start, sizes.extent(count), axis.stride)
            taps = range(first, axis.taps, axis.stride)[::-1]
            before = (len(taps) - 1) * axis.dilation - skipped
            transposed = Axis(axis.outputs, len(taps), 1, axis.dilation, before, pixels.shape[i])
            share = Share(pixels, [*share.taps, taps], [*share.axes, transposed])
        if share.pixels.size != 0:
            yield share
