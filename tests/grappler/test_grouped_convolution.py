"""Keras's grouped convolution leaves its XLA call."""

from __future__ import annotations

import pytest
import tensorflow as tf

from tests.grappler.harness import Optimized, assert_same, needs_the_pass, whole_numbers

pytestmark = needs_the_pass


def training_step(filters=8, groups=8, taps=(3, 2), **settings):
    layer = getattr(tf.keras.layers, f"Conv{len(taps)}D")(filters, taps, groups=groups, **settings)
    layer.build((None, *[7] * len(taps), 8))
    layer.kernel.assign(whole_numbers(layer.kernel.shape))

    def fn(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x)
        return y, tape.gradient(y, [x, layer.kernel], y % 3)

    return fn


@pytest.mark.parametrize("settings", [{"padding": "same"}, {"strides": 2}, {"filters": 16}])
def test_becomes_depthwise_with_its_gradients(settings):
    fn, x = training_step(**settings), whole_numbers((3, 7, 6, 8))
    optimized = Optimized(fn, [tf.TensorSpec([None, 7, 6, 8])])
    assert_same(optimized(x), fn(x))
    assert {f"DepthwiseConv2dNative{end}" for end in ("", "BackpropInput", "BackpropFilter")} <= optimized.fused_ops
    assert (optimized.report.patterns, optimized.fallbacks) == ({"DepthwiseConvolution": 2}, 0)


@pytest.mark.parametrize("taps", [(3,), (3, 2), (2, 1, 2)])
def test_larger_groups_fuse_and_can_fall_back(taps):
    fn, shape = training_step(12, 4, taps, strides=2, padding="same"), [*[7] * len(taps), 8]
    optimized = Optimized(fn, [tf.TensorSpec([None, *shape])])
    for batch, fallbacks in ((3, False), (0, True)):
        x = whole_numbers((batch, *shape))
        assert_same(optimized(x)[1], fn(x)[1] if batch else [x, tf.zeros([*taps, 2, 12])])
        assert bool(optimized.fallbacks) == fallbacks
    assert_same(optimized(whole_numbers((2, *shape))), fn(whole_numbers((2, *shape))))
    assert (optimized.report.patterns, len(optimized.report.kernels)) == ({"GroupedConvolution": 2}, 1)


@pytest.mark.parametrize(("groups", "pattern"), [(4, "GroupedConvolution"), (8, "DepthwiseConvolution")])
def test_is_left_alone_if_switched_off(groups, pattern):
    fn, x = training_step(groups=groups), whole_numbers((3, 7, 6, 8))
    optimized = Optimized(fn, patterns={pattern: False})
    assert_same(optimized(x), fn(x))
    assert optimized.report.patterns == {}
