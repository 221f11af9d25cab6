from __future__ import annotations

import numpy as np
import pytest
import tensorflow as tf

from tests.grappler.harness import needs_the_pass, whole_numbers
from tests.grappler.lowering.cases import (
    WIDE,
    Case,
    N,
    check,
    check_declined,
    every_variant,
    with_gradients,
)

pytestmark = needs_the_pass
raw = tf.raw_ops

DENSE = "Conv2D Conv2DBackpropInput Conv2DBackpropFilter"
DEPTHWISE = "DepthwiseConv2dNative DepthwiseConv2dNativeBackpropInput DepthwiseConv2dNativeBackpropFilter"


def by_definition(x, kernel, strides, padding, dilations, depthwise):
    """A sum over the taps, since TensorFlow's own gradients lack some of these settings on a CPU."""
    spans = [(taps - 1) * step + 1 for taps, step in zip(kernel.shape, dilations)]
    if padding == "SAME":
        extra = [max(0, (n - 1) // stride * stride + span - n) for n, stride, span in zip(x.shape[1:], strides, spans)]
        x = tf.pad(x, [[0, 0], *([n // 2, n - n // 2] for n in extra), [0, 0]])
    total = 0
    for tap in np.ndindex(*kernel.shape[:2]):
        rows, columns = (
            slice(i * step, i * step + n - span + 1, stride)
            for i, step, n, span, stride in zip(tap, dilations, x.shape[1:], spans, strides)
        )
        total += x[:, rows, columns] * kernel[tap][:, 0] if depthwise else x[:, rows, columns] @ kernel[tap]
    return total


def convolution(strides=(1, 1), padding="SAME", dilations=(1, 1), depthwise=False):
    def fn(x, kernel):
        if tf.executing_eagerly() and (dilations != (1, 1) or (depthwise and strides[0] != strides[1])):
            return by_definition(x, kernel, strides, padding, dilations, depthwise)
        op = raw.DepthwiseConv2dNative if depthwise else raw.Conv2D
        return op(input=x, filter=kernel, strides=[1, *strides, 1], padding=padding, dilations=[1, *dilations, 1])

    return fn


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
    dense((N, 7, 6, 3), (3, 3, 3, 8), WIDE),
    dense((N, 8, 9, 17), (3, 2, 17, 35), padding="VALID"),
    dense((N, 8, 7, 4), (3, 3, 4, 16), strides=(2, 2)),
    dense((N, 9, 10, 5), (2, 4, 5, 9), strides=(3, 2), padding="VALID"),
    dense((N, 5, 6, 20), (1, 1, 20, 3)),
    dense((N, 5, 6, 9), (1, 1, 9, 12), strides=(2, 2)),
    dense((N, 9, 8, 3), (3, 2, 3, 8), dilations=(2, 3)),
    dense((2, 9, 8, 1), (3, 3, 1, 8), dilations=(2, 2), padding="VALID"),
    dense((2, 2, 1, 3), (5, 4, 3, 8), strides=(3, 3)),
    dense((1, 2, 2, 3), (2, 2, 3, 8), strides=(2, 2), padding="VALID"),
    dense((1, 40, 41, 8), (3, 3, 8, 16)),
    dense((2, 4, 4, 130), (3, 3, 130, 24)),
    depthwise((N, 7, 6, 19), (3, 3), WIDE),
    depthwise((N, 8, 9, 32), (3, 3), strides=(2, 2)),
    depthwise((N, 9, 7, 3), (5, 2), strides=(2, 2), padding="VALID"),
    depthwise((N, 1, 12, 8), (1, 4)),
    depthwise((2, 9, 8, 1), (3, 3), dilations=(2, 2)),
    depthwise((1, 40, 41, 24), (5, 5)),
    Case("Conv2D", convolution(strides=(2, 3), dilations=(3, 2)), [(N, 11, 12, 2), (2, 3, 2, 8)]),
    Case("Conv2DBackpropInput", pooled_gradient, [(2, 2, 8, 5), (8,)]),
]


@every_variant(CASES)
def test_matches_eager_tensorflow(case, dtype, known):
    check(case, dtype, known)


@pytest.mark.parametrize(
    ("fn", "kernel", "reason"),
    [
        (convolution(), (3, 3, 4, 2), "too few channels"),
        (convolution(depthwise=True), (3, 3, 4, 2), "depth multiplier"),
        (convolution(), (3, 3, 2, 8), "sizes 4 and 2"),
        (lambda x, k: tf.nn.conv2d(x, k, 1, [[0, 0], [1, 2], [0, 1], [0, 0]]), (3, 3, 4, 8), "padding is explicit"),
    ],
)
def test_declines(fn, kernel, reason):
    check_declined(fn, [whole_numbers((2, 5, 5, 4)), whole_numbers(kernel)], reason)
