from __future__ import annotations

import pytest
import tensorflow as tf

import tf_ipu_ops as ipu
from tests.grappler.harness import needs_the_pass, whole_numbers
from tests.grappler.lowering.cases import (
    FLOATS,
    WIDE,
    Case,
    N,
    check,
    every_variant,
    with_gradients,
    with_neighbours,
)

pytestmark = needs_the_pass
raw = tf.raw_ops

DENSE = "Conv2D Conv2DBackpropInput Conv2DBackpropFilter"
VOLUME = "Conv3D Conv3DBackpropInputV2 Conv3DBackpropFilterV2"
PADS = [[0, 0], [1, 2], [0, 1], [0, 0]]
DEPTHWISE = "DepthwiseConv2dNative DepthwiseConv2dNativeBackpropInput DepthwiseConv2dNativeBackpropFilter"


def convolution(strides=(1, 1), padding="SAME", dilations=(1, 1), depthwise=False):
    op = raw.DepthwiseConv2dNative if depthwise else raw.Conv2D
    return lambda x, k: op(input=x, filter=k, strides=[1, *strides, 1], padding=padding, dilations=[1, *dilations, 1])


def volume(stride, padding):
    return with_gradients(lambda x, kernel: tf.nn.conv3d(x, kernel, [1, stride, 1, stride, 1], padding))


def zero_padded(x, kernel):
    return tf.nn.conv2d(tf.pad(x, [[0, 0], [2, 1], [0, 3], [0, 0]]), kernel, 2, "SAME")


def dense(image, kernel, dtypes=("float32",), **settings):
    return Case(DENSE, with_gradients(convolution(**settings)), [image, kernel], dtypes)


def depthwise(image, taps, dtypes=("float32",), **settings):
    fn = with_gradients(convolution(**settings, depthwise=True))
    return Case(DEPTHWISE, fn, [image, (*taps, image[3], 1)], dtypes)


def pooled_gradient(kernel, dy):
    """As after global pooling, every pixel has the same gradient. Its parts must not replace each other."""
    spread = tf.broadcast_to(dy, [1, 3, 3, 8])
    kernel = tf.transpose(kernel, [0, 1, 3, 2])
    settings = {"strides": [1, 2, 2, 1], "padding": "VALID"}
    return raw.Conv2DBackpropInput(input_sizes=[1, 6, 6, 5], filter=kernel, out_backprop=spread, **settings)


CASES = [
    dense((N, 7, 6, 3), (3, 3, 3, 8), FLOATS),
    dense((N, 8, 9, 17), (3, 2, 17, 35), padding="VALID"),
    dense((N, 8, 7, 4), (3, 3, 4, 16), strides=(2, 2)),
    dense((N, 9, 10, 5), (2, 4, 5, 9), strides=(3, 2), padding="VALID"),
    dense((N, 5, 6, 20), (1, 1, 20, 3)),
    dense((N, 5, 6, 9), (1, 1, 9, 12), strides=(2, 2)),
    Case("Conv2D", convolution(dilations=(2, 3)), [(N, 9, 8, 18), (3, 2, 18, 8)]),
    Case("Conv2D", convolution(dilations=(2, 2), padding="VALID"), [(2, 9, 8, 1), (3, 3, 1, 8)]),
    dense((N, 5, 5, 4), (3, 3, 4, 2)),
    dense((N, 6, 5, 20), (3, 3, 20, 1), strides=(2, 2)),
    dense((N, 7, 7, 31), (3, 3, 31, 70)),
    dense((2, 5, 4, 150), (3, 3, 150, 200), strides=(2, 1)),
    Case(DENSE, with_gradients(lambda x, k: tf.nn.conv2d(x, k, 2, PADS)), [(N, 5, 5, 16), (3, 3, 16, 8)]),
    Case(f"{DENSE} Pad", with_gradients(zero_padded), [(N, 6, 5, 16), (3, 3, 16, 8)]),
    Case(VOLUME, volume(1, "VALID"), [(N, 4, 5, 6, 1), (3, 3, 3, 1, 16)]),
    Case(VOLUME, volume(2, "SAME"), [(N, 5, 3, 4, 16), (3, 2, 3, 16, 20)]),
    dense((2, 2, 1, 3), (5, 4, 3, 8), strides=(3, 3)),
    dense((1, 2, 2, 3), (2, 2, 3, 8), strides=(2, 2), padding="VALID"),
    dense((1, 40, 41, 8), (3, 3, 8, 16)),
    dense((2, 4, 4, 130), (3, 3, 130, 24)),
    depthwise((N, 7, 6, 19), (3, 3), WIDE),
    depthwise((N, 8, 9, 32), (3, 3), strides=(2, 2)),
    depthwise((N, 9, 7, 3), (5, 2), strides=(2, 2), padding="VALID"),
    depthwise((N, 1, 12, 8), (1, 4)),
    depthwise((2, 9, 8, 1), (3, 3)),
    depthwise((1, 7, 7, 70), (7, 7)),
    depthwise((1, 3, 20, 9), (1, 9)),
    depthwise((1, 40, 41, 24), (5, 5)),
    Case("Conv2D", convolution(strides=(2, 3), dilations=(3, 2)), [(N, 11, 12, 2), (2, 3, 2, 8)]),
    Case(DEPTHWISE, with_gradients(convolution(depthwise=True)), [(N, 5, 6, 7), (3, 3, 7, 3)], ("float32", "bfloat16")),
    Case("Conv2D", convolution(strides=(2, 1)), [(N, 5, 6, 24), (3, 3, 8, 15)]),
    Case("Conv2D", convolution(dilations=(2, 1)), [(2, 5, 6, 4), (3, 3, 2, 2)]),
    Case("Conv2D", convolution(strides=(2, 1)), [(2, 5, 6, 4), (3, 3, 1, 8)]),
    Case("Conv2D", convolution(), [(N, 5, 9, 21), (3, 3, 3, 28)]),
    dense((N, 6, 9, 32), (3, 3, 32, 3)),
    dense((N, 6, 8, 18), (3, 2, 18, 20), ("bfloat16",), strides=(2, 1)),
    dense((N, 6, 5, 2), (5, 3, 2, 48), strides=(2, 2)),
    dense((2, 9, 8, 3), (3, 3, 3, 1), padding="VALID"),
    Case("Conv2DBackpropInput", pooled_gradient, [(2, 2, 8, 5), (8,)]),
]


@every_variant(CASES)
def test_matches_eager_tensorflow(case, dtype, known):
    check(case, dtype, known)


@pytest.mark.parametrize(
    ("fn", "kernel"),
    [
        (with_gradients(convolution(dilations=(2, 2))), (3, 3, 8, 8)),
        (lambda x, k: tf.nn.conv2d_transpose(x, k, x.shape, 1, dilations=2), (3, 3, 8, 8)),
        (convolution(strides=(2, 1), depthwise=True), (3, 3, 8, 1)),
        (with_gradients(convolution()), (3, 3, 4, 8)),
    ],
)
def test_what_tensorflows_own_kernel_rejects_stays_with_it(fn, kernel):
    """So it raises wherever stock does, as without oneDNN, and not only once a kernel falls back."""
    report = ipu.explain(with_neighbours(fn), whole_numbers((2, 7, 7, 8)), whole_numbers(kernel))
    fused = {op for kernel in report.kernels for _, op in kernel.members}
    assert not fused & {*DEPTHWISE.split(), *DENSE.split()[1:]}
    assert any("TensorFlow's own kernel" in refusal.reason for refusal in report.declined)
