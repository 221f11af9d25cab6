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
_FEW_OUTPUTS = 3
"""With no more, the vectors of a filter's gradient run along the input's channels."""
_FEW_GROUP_OUTPUTS = 4
"""With no more in each group, vectors run across the groups."""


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

    def image(self, b: Lowering, x: View) -> View:
        """With a depth multiplier, each channel is repeated for each of its outputs, so that vectors are full."""
        x, channels = b.widened(x), self.output_shape[-1]
        if not self.depthwise or channels == x.shape[-1]:
            return x
        repeated = b.reshape(x, (*x.shape, 1)).broadcast((*x.shape, channels // x.shape[-1]))
        return b.reshape(repeated, (*x.shape[:-1], channels))

    def filter(self, b: Lowering, kernel: View) -> View:
        kernel = b.widened(kernel)
        return b.reshape(kernel, (*kernel.shape[:-2], self.output_shape[-1], 1)) if self.depthwise else kernel


def _describe(b: Lowering, node: Node, dtype: str, image: Sequence[Dim], kernel: Sequence[Dim]) -> _Convolution:
    require_real(dtype)
    require(len(kernel) == (5 if "3D" in node.op else 4) and not sizes.symbols(kernel), "its filter's shape is unknown")
    require(0 not in (*image, *kernel), "an operand is empty")
    axes = sliding_axes(b, node, image, kernel[:-2])
    depthwise = node.op.startswith("Depthwise")
    is_dilated = any(axis.dilation > 1 for axis in axes)
    require(node.op == "Conv2D" or not is_dilated, "TensorFlow's own kernel has no dilations on a CPU")
    require(not depthwise or axes[0].stride == axes[1].stride, "TensorFlow's own kernel needs equal strides")
    groups = 1 if depthwise or isinstance(image[-1], sizes.Size) else max(1, image[-1] // kernel[-2])  # type: ignore[type-var]
    require(groups == 1 or node.op == "Conv2D", "TensorFlow's own kernel has no groups on a CPU")
    require(sizes.divide(kernel[-1], groups), "its outputs do not divide into its groups")
    equal([image[-1]], [kernel[-2] * groups])
    outputs = kernel[-1] * (kernel[-2] if depthwise else 1)
    return _Convolution(axes, depthwise or groups != 1 == kernel[-2], (image[0], *(a.outputs for a in axes), outputs))


@rule("Conv2D", "Conv3D", "DepthwiseConv2dNative")
def convolution(b: Lowering, node: Node, x: View, kernel: View) -> View:
    own = _describe(b, node, x.dtype, x.shape, kernel.shape)
    image, kernel = own.image(b, x), own.filter(b, kernel)
    groups = image.shape[-1] // kernel.shape[-2]
    if groups != 1 and sizes.at_least(_FEW_GROUP_OUTPUTS, kernel.shape[-1] // groups):
        return b.cast(_across_groups(b, own, image, kernel), x.dtype)
    spread = own.windows(b, image, own.axes)
    if groups == 1:
        return b.cast(einsum(b, own.equation("nPTc,Tco->nPO"), spread, kernel), x.dtype)
    spread, kernel = (
        v.windows(v.rank - 1, groups, v.shape[-1] // groups, v.shape[-1] // groups) for v in (spread, kernel)
    )
    return b.cast(b.reshape(einsum(b, own.equation("nPTgc,Tcgo->nPgo"), spread, kernel), own.output_shape), x.dtype)


def _across_groups(b: Lowering, own: _Convolution, x: View, kernel: View) -> View:
    """As a sum of depthwise convolutions: one for the first channel of every group, one for the second, and so on."""
    (channels, outputs), pixels = kernel.shape[-2:], x.shape[:-1]
    groups = x.shape[-1] // channels
    members = b.reshape(x, (*pixels, groups, channels, 1)).transpose([0, 1, 2, 4, 3, 5])
    repeated = b.reshape(
        members.broadcast((*pixels, channels, groups, outputs // groups)), (*pixels, channels * outputs)
    )
    spread = windows(b, repeated, own.axes).windows(5, channels, outputs, outputs)
    return einsum(b, own.equation("ncPTo,Tco->nPo"), spread.transpose([0, 5, 1, 2, 3, 4, 6]), kernel)


@rule("Conv2DBackpropFilter", "Conv3DBackpropFilterV2", "DepthwiseConv2dNativeBackpropFilter")
def filter_gradient(b: Lowering, node: Node, x: View, kernel_shape: View, dy: View) -> View:
    shape = shape_of(kernel_shape)
    own = _describe(b, node, x.dtype, x.shape, shape)
    equal(dy.shape, own.output_shape)
    image, dy = own.image(b, x), b.widened(dy)
    if not own.depthwise and sizes.estimate(shape[-1]) <= _FEW_OUTPUTS:
        total = einsum(b, own.equation("nPTc,nPo->oTc"), padded_windows(b, image, own.axes), dy)
        return b.cast(total.transpose([*range(1, total.rank), 0]), x.dtype)
    equation = own.equation("nPTc,nPO->Tc" + "o" * (not own.depthwise))
    return b.cast(b.reshape(einsum(b, equation, own.windows(b, image, own.axes), dy), shape), x.dtype)


@rule("Conv2DBackpropInput", "Conv3DBackpropInputV2", "DepthwiseConv2dNativeBackpropInput")
def input_gradient(b: Lowering, node: Node, image_shape: View, kernel: View, dy: View) -> View:
    """A convolution of `dy` with the flipped filter; with strides, one for each set of taps in use."""
    shape, dtype = shape_of(image_shape), dy.dtype
    own = _describe(b, node, dtype, shape, kernel.shape)
    equal(dy.shape, own.output_shape)
    kernel, dy = own.filter(b, kernel), b.widened(dy)
    dx = View.new(dy.dtype, (*shape[:-1], kernel.shape[-2]))
    for pixels, taps, axes in shares(dx, own.axes):
        flipped = kernel
        for i, used in enumerate(taps):
            flipped = flipped.slice(i, used.start, len(used), used.step)
        if flipped.size == 0:
            b.write(pixels, b.constant(0, dy.dtype))
        else:
            einsum(b, own.equation("nPTO,Tco->nPc"), own.windows(b, dy, axes), flipped, into=pixels)
    repeats = b.reshape(dx, (*shape, dx.shape[-1] // shape[-1]))
    return b.cast(b.reshape(b.sum(repeats, [dx.rank]), shape), dtype)
