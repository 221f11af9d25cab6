"""The geometry of a window that slides over an image, which convolutions and pooling share."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from tf_ipu_ops.grappler.graph import Node
from tf_ipu_ops.grappler.lowering.context import Lowering, require
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.sizes import Dim
from tf_ipu_ops.ir.views import View


class Axis(NamedTuple):
    """Output i reads the inputs `i * stride + tap * dilation - before`."""

    size: int
    taps: int
    stride: int
    dilation: int
    before: int
    outputs: int

    @property
    def after(self) -> int:
        """How far the last window reaches past the image."""
        return (self.outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1 - self.before - self.size


def spatial(node: Node, name: str) -> list[int]:
    """The height and the width of an attribute that has a number for each axis of the image."""
    values = node.attribute(name) or [1] * 4
    require(len(values) == 4 and values[0] == values[3] == 1 and min(values) > 0, f"its {name} are not only spatial")
    return list(values[1:3])


def sliding_axes(node: Node, image: Sequence[Dim], window: Sequence[Dim]) -> list[Axis]:
    require(len(image) == 4 and node.attribute("data_format", "NHWC") == "NHWC", "its channels are not last")
    require(not sizes.symbols((*image[1:3], *window)), "its image size is unknown")
    padding = node.attribute("padding")
    require(padding in ("SAME", "VALID"), "its padding is explicit")
    axes = []
    for size, taps, stride, dilation in zip(
        map(sizes.estimate, image[1:3]),
        map(sizes.estimate, window),
        spatial(node, "strides"),
        spatial(node, "dilations"),
    ):
        span = (taps - 1) * dilation + 1
        outputs = -(-(size if padding == "SAME" else size - span + 1) // stride)
        require(outputs > 0, "its image is smaller than its window")
        axes.append(Axis(size, taps, stride, dilation, max(0, (outputs - 1) * stride + span - size) // 2, outputs))
    return axes


def windows(b: Lowering, x: View, axes: Sequence[Axis], padding: float = 0) -> View:
    """A view of `x`, padded as need be, with the axes batch, two outputs, two taps and channel."""
    for i, axis in enumerate(axes, 1):
        if axis.before < 0:
            x = x.slice(i, -axis.before, axis.size + axis.before)
    widths = [(0, 0), *((max(0, axis.before), max(0, axis.after)) for axis in axes), (0, 0)]
    x = b.pad(x if x.strides[3] == 1 else b.whole(x), widths, b.constant(padding, x.dtype))
    shape = (*(axis.outputs for axis in axes), *(axis.taps for axis in axes))
    steps = (*(axis.stride for axis in axes), *(axis.dilation for axis in axes))
    strides = (stride * step for stride, step in zip(x.strides[1:3] * 2, steps))
    return x._replace(shape=(x.shape[0], *shape, x.shape[3]), strides=(x.strides[0], *strides, x.strides[3]))
