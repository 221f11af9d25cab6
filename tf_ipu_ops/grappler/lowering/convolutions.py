"""Two-dimensional convolutions and their gradients, as products with a view of overlapping windows."""

from __future__ import annotations

import itertools
from typing import NamedTuple, Sequence

from tf_ipu_ops.grappler.graph import Node
from tf_ipu_ops.grappler.lowering.context import Lowering, equal, require, rule, shape_of
from tf_ipu_ops.grappler.lowering.products import require_gain
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.products import einsum
from tf_ipu_ops.ir.sizes import Dim
from tf_ipu_ops.ir.views import View

_FEWEST_CHANNELS = 8
"""The vectors run along the channels, and fewer would leave most lanes idle."""


class _Axis(NamedTuple):
    """Output i reads the inputs `i * stride + tap * dilation - before`."""

    size: int
    taps: int
    stride: int
    dilation: int
    before: int
    outputs: int


class _Convolution(NamedTuple):
    axes: list[_Axis]
    depthwise: bool
    output_shape: tuple[Dim, ...]


def _describe(node: Node, dtype: str, image: Sequence[Dim], kernel: Sequence[Dim]) -> _Convolution:
    require(
        len(image) == len(kernel) == 4 and node.attribute("data_format", "NHWC") == "NHWC", "its channels are not last"
    )
    require(not sizes.symbols((*image[1:3], *kernel)), "its image size is unknown")
    strides, dilations = node.attribute("strides"), node.attribute("dilations") or [1] * 4
    require(
        all(len(v) == 4 and v[0] == v[3] == 1 and min(v) > 0 for v in (strides, dilations)), "its strides are not valid"
    )
    padding = node.attribute("padding")
    require(padding in ("SAME", "VALID"), "its padding is explicit")
    depthwise = node.op.startswith("Depthwise")
    require(not depthwise or kernel[3] == 1, "it has a depth multiplier")
    equal([image[3]], [kernel[2]])
    channels = kernel[2] if depthwise else kernel[3]
    require(
        depthwise or kernel[0] == kernel[1] == 1 or sizes.estimate(channels) >= _FEWEST_CHANNELS,
        "it has too few channels",
    )
    axes = []
    for i in (1, 2):
        size, taps = sizes.estimate(image[i]), sizes.estimate(kernel[i - 1])
        span = (taps - 1) * dilations[i] + 1
        outputs = -(-(size if padding == "SAME" else size - span + 1) // strides[i])
        require(outputs > 0, "its image is smaller than its filter")
        before = max(0, (outputs - 1) * strides[i] + span - size) // 2
        axes.append(_Axis(size, taps, strides[i], dilations[i], before, outputs))
    pixels = image[0] * axes[0].outputs * axes[1].outputs
    require_gain(dtype, pixels, sizes.product(kernel), is_weight_gradient=node.op.endswith("Filter"))
    return _Convolution(axes, depthwise, (image[0], axes[0].outputs, axes[1].outputs, channels))


def _windows(b: Lowering, x: View, axes: Sequence[_Axis]) -> View:
    """A view of `x`, padded with zeros, with the axes batch, two outputs, two taps and channel."""
    widths = []
    for i, axis in enumerate(axes, 1):
        reach = (axis.outputs - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1
        if axis.before < 0:
            x = x.slice(i, -axis.before, axis.size + axis.before)
        widths.append((max(0, axis.before), max(0, reach - axis.before - axis.size)))
    x = b.pad(x if x.strides[3] == 1 else b.whole(x), [(0, 0), *widths, (0, 0)])
    shape = (*(axis.outputs for axis in axes), *(axis.taps for axis in axes))
    steps = (*(axis.stride for axis in axes), *(axis.dilation for axis in axes))
    strides = (stride * step for stride, step in zip(x.strides[1:3] * 2, steps))
    return x._replace(shape=(x.shape[0], *shape, x.shape[3]), strides=(x.strides[0], *strides, x.strides[3]))


@rule("Conv2D", "DepthwiseConv2dNative")
def convolution(b: Lowering, node: Node, x: View, kernel: View) -> View:
    axes, depthwise, _ = _describe(node, x.dtype, x.shape, kernel.shape)
    return einsum(b, "nhwijc,ijco->nhw" + ("c" if depthwise else "o"), _windows(b, x, axes), kernel)


@rule("Conv2DBackpropFilter", "DepthwiseConv2dNativeBackpropFilter")
def filter_gradient(b: Lowering, node: Node, x: View, kernel_shape: View, dy: View) -> View:
    shape = shape_of(kernel_shape)
    axes, depthwise, output_shape = _describe(node, x.dtype, x.shape, shape)
    equal(dy.shape, output_shape)
    return b.reshape(
        einsum(b, "nhwijc,nhwc->ijc" if depthwise else "nhwijc,nhwo->ijco", _windows(b, x, axes), dy), shape
    )


@rule("Conv2DBackpropInput", "DepthwiseConv2dNativeBackpropInput")
def input_gradient(b: Lowering, node: Node, image_shape: View, kernel: View, dy: View) -> View:
    """A convolution of `dy` with the flipped filter; with strides, one for each set of taps in use."""
    shape = shape_of(image_shape)
    axes, depthwise, output_shape = _describe(node, dy.dtype, shape, kernel.shape)
    equal(dy.shape, output_shape)
    require(all(1 in (axis.stride, axis.dilation) for axis in axes), "it has both strides and dilations")
    dx = View.new(dy.dtype, shape)
    for starts in itertools.product(*(range(min(axis.stride, axis.size)) for axis in axes)):
        part, flipped, transposed = dx, kernel, []
        for i, (start, axis) in enumerate(zip(starts, axes)):
            pixels = len(range(start, axis.size, axis.stride))
            shift, first = divmod(start + axis.before, axis.stride)
            taps = range(first, axis.taps, axis.stride)
            part = part.slice(i + 1, start, pixels, axis.stride)
            flipped = flipped.slice(i, taps[-1] if taps else 0, len(taps), -axis.stride)
            before = (len(taps) - 1) * axis.dilation - shift
            transposed.append(_Axis(axis.outputs, len(taps), 1, axis.dilation, before, pixels))
        if flipped.size == 0 or any(axis.size + axis.before <= 0 for axis in transposed):
            b.write(part, b.constant(0, dy.dtype))
        else:
            equation = "nhwijc,ijco->nhwc" if depthwise else "nhwijo,ijco->nhwc"
            einsum(b, equation, _windows(b, dy, transposed), flipped, into=part)
    return dx
