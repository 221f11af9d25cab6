"""Convolutions and their gradients, as products with a view of overlapping windows."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from tf_ipu_ops.grappler.graph import Node
from tf_ipu_ops.grappler.lowering.context import Lowering, equal, require, rule, shape_of
from tf_ipu_ops.grappler.lowering.products import require_real
from tf_ipu_ops.grappler.lowering.windows import Axis, padded_windows, shares, sliding_axes, windows
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.products import einsum
from tf_ipu_ops.ir.sizes import Dim
from tf_ipu_ops.ir.views import View

_THIN_CHANNELS = 16
"""With fewer, testing each tap against the image's edges would take longer than its products."""


class _Convolution(NamedTuple):
    axes: list[Axis]
    depthwise: bool
    output_shape: tuple[Dim, ...]

    def equation(self, text: str) -> str:
        """`text` with P and T spelled out as the axes of the pixels and the taps, and O as the outputs' channel."""
        pixels, taps = "dhw"[-len(self.axes) :], "ijk"[-len(self.axes) :]
        return text.replace("P", pixels).replace("T", taps).replace("O", "c" if self.depthwise else "o")

    def windows(self, b: Lowering, x: View, axes: Sequence[Axis]) -> View:
        is_thin = not self.depthwise and sizes.estimate(x.shape[-1]) < _THIN_CHANNELS
        return (padded_windows if is_thin else windows)(b, x if x.strides[-1] == 1 else b.whole(x), axes)


def _describe(b: Lowering, node: Node, dtype: str, image: Sequence[Dim], kernel: Sequence[Dim]) -> _Convolution:
    require_real(dtype)
    require(len(kernel) == (5 if "3D" in node.op else 4) and not sizes.symbols(kernel), "its filter's shape is unknown")
    axes = sliding_axes(b, node, image, kernel[:-2])
    depthwise = node.op.startswith("Depthwise")
    is_dilated = any(axis.dilation > 1 for axis in axes)
    require(node.op == "Conv2D" or not is_dilated, "TensorFlow's own kernel has no dilations on a CPU")
    require(not depthwise or axes[0].stride == axes[1].stride, "TensorFlow's own kernel needs equal strides")
    require(not depthwise or kernel[-1] == 1, "it has a depth multiplier")
    # An unknown number of channels could be several groups.
    require(isinstance(image[-1], sizes.Size) or image[-1] == kernel[-2], "its channels are in groups")
    equal([image[-1]], [kernel[-2]])
    return _Convolution(axes, depthwise, (image[0], *(axis.outputs for axis in axes), kernel[-1 - depthwise]))


@rule("Conv2D", "Conv3D", "DepthwiseConv2dNative")
def convolution(b: Lowering, node: Node, x: View, kernel: View) -> View:
    own = _describe(b, node, x.dtype, x.shape, kernel.shape)
    return einsum(b, own.equation("nPTc,Tco->nPO"), own.windows(b, x, own.axes), kernel)


@rule("Conv2DBackpropFilter", "Conv3DBackpropFilterV2", "DepthwiseConv2dNativeBackpropFilter")
def filter_gradient(b: Lowering, node: Node, x: View, kernel_shape: View, dy: View) -> View:
    shape = shape_of(kernel_shape)
    own = _describe(b, node, x.dtype, x.shape, shape)
    equal(dy.shape, own.output_shape)
    equation = own.equation("nPTc,nPO->Tc" + "o" * (not own.depthwise))
    return b.reshape(einsum(b, equation, own.windows(b, x, own.axes), dy), shape)


@rule("Conv2DBackpropInput", "Conv3DBackpropInputV2", "DepthwiseConv2dNativeBackpropInput")
def input_gradient(b: Lowering, node: Node, image_shape: View, kernel: View, dy: View) -> View:
    """A convolution of `dy` with the flipped filter; with strides, one for each set of taps in use."""
    shape = shape_of(image_shape)
    own = _describe(b, node, dy.dtype, shape, kernel.shape)
    equal(dy.shape, own.output_shape)
    dx = View.new(dy.dtype, shape)
    for pixels, taps, axes in shares(dx, own.axes):
        flipped = kernel
        for i, used in enumerate(taps):
            flipped = flipped.slice(i, used.start, len(used), used.step)
        if flipped.size == 0:
            b.write(pixels, b.constant(0, dy.dtype))
        else:
            einsum(b, own.equation("nPTO,Tco->nPc"), own.windows(b, dy, axes), flipped, into=pixels)
    return dx
