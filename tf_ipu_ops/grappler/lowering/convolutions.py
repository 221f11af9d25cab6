"""Two-dimensional convolutions and their gradients, as products with a view of overlapping windows."""

from __future__ import annotations

import itertools
from typing import NamedTuple, Sequence

from tf_ipu_ops.grappler.graph import Node
from tf_ipu_ops.grappler.lowering.context import Lowering, equal, require, rule, shape_of
from tf_ipu_ops.grappler.lowering.products import require_gain
from tf_ipu_ops.grappler.lowering.windows import Axis, sliding_axes, windows
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.products import einsum
from tf_ipu_ops.ir.sizes import Dim
from tf_ipu_ops.ir.views import View

_FEWEST_CHANNELS = 8
"""The vectors run along the channels, and fewer would leave most lanes idle."""


class _Convolution(NamedTuple):
    axes: list[Axis]
    depthwise: bool
    output_shape: tuple[Dim, ...]


def _describe(node: Node, dtype: str, image: Sequence[Dim], kernel: Sequence[Dim]) -> _Convolution:
    require(len(kernel) == 4 and not sizes.symbols(kernel), "its filter's shape is unknown")
    axes = sliding_axes(node, image, kernel[:2])
    depthwise = node.op.startswith("Depthwise")
    require(not depthwise or kernel[3] == 1, "it has a depth multiplier")
    equal([image[3]], [kernel[2]])
    channels = kernel[2] if depthwise else kernel[3]
    require(
        depthwise or kernel[0] == kernel[1] == 1 or sizes.estimate(channels) >= _FEWEST_CHANNELS,
        "it has too few channels",
    )
    pixels = image[0] * axes[0].outputs * axes[1].outputs
    require_gain(dtype, pixels, sizes.product(kernel), is_weight_gradient=node.op.endswith("Filter"))
    return _Convolution(axes, depthwise, (image[0], axes[0].outputs, axes[1].outputs, channels))


@rule("Conv2D", "DepthwiseConv2dNative")
def convolution(b: Lowering, node: Node, x: View, kernel: View) -> View:
    axes, depthwise, _ = _describe(node, x.dtype, x.shape, kernel.shape)
    return einsum(b, "nhwijc,ijco->nhw" + ("c" if depthwise else "o"), windows(b, x, axes), kernel)


@rule("Conv2DBackpropFilter", "DepthwiseConv2dNativeBackpropFilter")
def filter_gradient(b: Lowering, node: Node, x: View, kernel_shape: View, dy: View) -> View:
    shape = shape_of(kernel_shape)
    axes, depthwise, output_shape = _describe(node, x.dtype, x.shape, shape)
    equal(dy.shape, output_shape)
    return b.reshape(
        einsum(b, "nhwijc,nhwc->ijc" if depthwise else "nhwijc,nhwo->ijco", windows(b, x, axes), dy), shape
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
            transposed.append(Axis(axis.outputs, len(taps), 1, axis.dilation, before, pixels))
        if flipped.size == 0 or any(axis.size + axis.before <= 0 for axis in transposed):
            b.write(part, b.constant(0, dy.dtype))
        else:
            equation = "nhwijc,ijco->nhwc" if depthwise else "nhwijo,ijco->nhwc"
            einsum(b, equation, windows(b, dy, transposed), flipped, into=part)
    return dx
