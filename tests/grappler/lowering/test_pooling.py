from __future__ import annotations

import numpy as np
import pytest
import tensorflow as tf

from tests.grappler.harness import Optimized, assert_same, needs_the_pass, whole_numbers
from tests.grappler.lowering.cases import (
    FLOATS,
    Case,
    N,
    check,
    check_open,
    every_variant,
    with_gradients,
    with_neighbours,
)
from tf_ipu_ops import grappler
from tf_ipu_ops.custom_ops.cpu import runtime

pytestmark = needs_the_pass


def pool(op, window, strides, padding="VALID"):
    return lambda x: op(x, window, strides, padding) + 1


def max_pool_v2(x, ksize, strides, padding):
    return tf.raw_ops.MaxPoolV2(input=x, ksize=ksize, strides=strides, padding=padding)


PADS = [[0, 0], [1, 2], [1, 0], [0, 0]]
VOLUME = with_gradients(pool(tf.nn.max_pool3d, 3, 2, "SAME"))
# Small whole numbers tie often, which tests where a maximum's gradient goes.
CASES = [
    Case("MaxPool MaxPoolGrad", with_gradients(pool(tf.nn.max_pool2d, 2, 2)), [(N, 6, 8, 19)], FLOATS),
    Case("MaxPool MaxPoolGrad", with_gradients(pool(tf.nn.max_pool2d, (3, 2), (3, 2))), [(N, 8, 5, 3)]),
    Case("MaxPool MaxPoolGrad", with_gradients(pool(tf.nn.max_pool2d, (1, 2), (1, 2), "SAME")), [(N, 1, 6, 32)]),
    Case("MaxPool", pool(tf.nn.max_pool2d, 3, 2, "SAME"), [(N, 7, 8, 5)]),
    Case("AvgPool AvgPoolGrad", with_gradients(pool(tf.nn.avg_pool2d, 2, 2)), [(N, 5, 6, 17)], FLOATS),
    Case("AvgPool", pool(tf.nn.avg_pool2d, 3, 1), [(N, 5, 6, 4)], exact=False),
    Case("MaxPool MaxPoolGrad", with_gradients(pool(tf.nn.max_pool2d, 3, 2)), [(N, 7, 8, 4)]),
    Case("MaxPool MaxPoolGrad", with_gradients(pool(tf.nn.max_pool2d, 5, 1, "SAME")), [(N, 7, 3, 17)]),
    Case("MaxPool MaxPoolGrad", with_gradients(pool(tf.nn.max_pool2d, 2, 3)), [(N, 9, 7, 1)]),
    Case("AvgPool AvgPoolGrad", with_gradients(pool(tf.nn.avg_pool2d, 3, 2, "SAME")), [(N, 7, 6, 4)], exact=False),
    Case("MaxPool3D", pool(tf.nn.max_pool3d, 2, 2, "SAME"), [(N, 3, 4, 5, 16)]),
    Case("AvgPool3D AvgPool3DGrad", with_gradients(pool(tf.nn.avg_pool3d, 2, 2)), [(N, 3, 4, 5, 16)]),
    Case("MaxPool MaxPoolGrad", with_gradients(pool(tf.nn.max_pool2d, 3, 2, PADS)), [(N, 6, 5, 4)]),
    Case(
        "MaxPoolV2 MaxPoolGradV2", with_gradients(pool(max_pool_v2, [1, 3, 2, 1], [1, 2, 1, 1], "SAME")), [(2, 6, 5, 4)]
    ),
    Case("MaxPool MaxPoolGrad", with_gradients(pool(tf.nn.max_pool2d, 9, 1, "SAME")), [(N, 11, 7, 17)]),
    Case("MaxPool MaxPoolGrad", with_gradients(pool(tf.nn.max_pool2d, (30, 1), (7, 1))), [(N, 50, 1, 3)]),
    Case("AvgPool AvgPoolGrad", with_gradients(pool(tf.nn.avg_pool2d, 8, 8)), [(N, 17, 8, 19)]),
    Case(
        "AvgPool AvgPoolGrad",
        with_gradients(pool(tf.nn.avg_pool2d, (7, 30), (1, 4), "SAME")),
        [(N, 9, 35, 2)],
        exact=False,
    ),
    Case(
        "MaxPool3D MaxPool3DGrad",
        lambda x: VOLUME(x + 10 * tf.reshape(tf.range(60.0) * 7 % 60, [3, 4, 5, 1])),
        [(N, 3, 4, 5, 16)],
    ),
]


@every_variant(CASES)
def test_matches_eager_tensorflow(case, dtype, known):
    check(case, dtype, known)


@pytest.mark.parametrize(("op", "name"), [(tf.nn.max_pool2d, "MaxPoolGrad"), (tf.nn.avg_pool2d, "AvgPoolGrad")])
def test_a_large_window_over_an_image_of_open_size(op, name):
    check_open(name, with_gradients(pool(op, 7, 3, "SAME")), [(2, 9, 13, 5), (1, 2, 7, 5)], 1e-6)


@pytest.mark.parametrize("between", [lambda y: y, tf.abs])
@pytest.mark.parametrize(("window", "padding"), [(2, "VALID"), (4, "SAME")])
def test_ties_in_three_dimensions_go_where_a_stock_graph_sends_them(between, window, padding):
    def gradient(x):
        y, shape = tf.nn.max_pool3d(x, window, 2, padding), {"ksize": [1, *[window] * 3, 1], "strides": [1, 2, 2, 2, 1]}
        return tf.raw_ops.MaxPool3DGrad(orig_input=x, orig_output=between(y), grad=y + 1, padding=padding, **shape)

    fn, x = with_neighbours(gradient), whole_numbers((2, 4, 5, 6, 3))
    optimized = Optimized(fn)
    assert_same(optimized(x), tf.function(fn)(x))
    assert "MaxPool3DGrad" in optimized.fused_ops


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_window_with_nothing_finite_is_left_to_tensorflow(value):
    x = np.ones((1, 4, 4, 8), "float32")
    x[0, :2, :2] = value
    before = runtime.fallback_runs()
    result = grappler.optimize(pool(tf.nn.max_pool2d, 2, 2))(x)
    assert runtime.fallback_runs() == before + 1
    np.testing.assert_array_equal(result[0, 1], 2)
