"""Keras's grouped convolution with one channel to a group is a depthwise one."""

from __future__ import annotations

import pytest
import tensorflow as tf

from tests.grappler.harness import Optimized, assert_same, needs_the_pass, whole_numbers

pytestmark = needs_the_pass


def training_step(filters=8, groups=8, **settings):
    layer = tf.keras.layers.Conv2D(filters, (3, 2), groups=groups, **settings)
    layer.build((None, 7, 6, 8))
    layer.kernel.assign(whole_numbers(layer.kernel.shape))

    def fn(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x)
        return y, tape.gradient(y, [x, layer.kernel], y % 3)

    return fn


@pytest.mark.parametrize("settings", [{"padding": "same"}, {"strides": 2}])
def test_becomes_depthwise_with_its_gradients(settings):
    fn, x = training_step(**settings), whole_numbers((3, 7, 6, 8))
    optimized = Optimized(fn, [tf.TensorSpec([None, 7, 6, 8])])
    assert_same(optimized(x), fn(x))
    assert {f"DepthwiseConv2dNative{end}" for end in ("", "BackpropInput", "BackpropFilter")} <= optimized.fused_ops
    assert (optimized.report.patterns, optimized.fallbacks) == ({"DepthwiseConvolution": 2}, 0)


@pytest.mark.parametrize(
    ("settings", "patterns"), [({"groups": 4}, None), ({"filters": 16}, None), ({}, {"DepthwiseConvolution": False})]
)
def test_is_left_alone_with_larger_groups_or_if_switched_off(settings, patterns):
    fn, x = training_step(**settings), whole_numbers((3, 7, 6, 8))
    optimized = Optimized(fn, patterns=patterns)
    assert_same(optimized(x), fn(x))
    assert optimized.report.patterns == {}
