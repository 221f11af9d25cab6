from __future__ import annotations

import numpy as np
import pytest
import tensorflow as tf

from tests.grappler.harness import needs_the_pass, whole_numbers
from tests.grappler.lowering.cases import Case, N, check, check_declined, every_variant, with_gradients
from tf_ipu_ops import grappler
from tf_ipu_ops.custom_ops.cpu import runtime

pytestmark = needs_the_pass


def pool(op, window, strides, padding="VALID"):
    return lambda x: op(x, window, strides, padding) + 1


# Small whole numbers tie often, which tests where a maximum's gradient goes.
CASES = [
    Case("MaxPool MaxPoolGrad", with_gradients(pool(tf.nn.max_pool2d, 2, 2)), [(N, 6, 8, 19)]),
    Case("MaxPool MaxPoolGrad", with_gradients(pool(tf.nn.max_pool2d, (3, 2), (3, 2))), [(N, 8, 5, 3)]),
    Case("MaxPool MaxPoolGrad", with_gradients(pool(tf.nn.max_pool2d, (1, 2), (1, 2), "SAME")), [(N, 1, 6, 32)]),
    Case("MaxPool", pool(tf.nn.max_pool2d, 3, 2, "SAME"), [(N, 7, 8, 5)]),
    Case("AvgPool AvgPoolGrad", with_gradients(pool(tf.nn.avg_pool2d, 2, 2)), [(N, 5, 6, 17)]),
    Case("AvgPool", pool(tf.nn.avg_pool2d, 3, 1), [(N, 5, 6, 4)], exact=False),
    Case("MaxPool MaxPoolGrad", with_gradients(pool(tf.nn.max_pool2d, 3, 2)), [(N, 7, 8, 4)]),
    Case("MaxPool MaxPoolGrad", with_gradients(pool(tf.nn.max_pool2d, 5, 1, "SAME")), [(N, 7, 3, 17)]),
    Case("MaxPool MaxPoolGrad", with_gradients(pool(tf.nn.max_pool2d, 2, 3)), [(N, 9, 7, 1)]),
    Case("AvgPool AvgPoolGrad", with_gradients(pool(tf.nn.avg_pool2d, 3, 2, "SAME")), [(N, 7, 6, 4)], exact=False),
    Case("MaxPool3D", pool(tf.nn.max_pool3d, 2, 2, "SAME"), [(N, 3, 4, 5, 16)]),
    Case("AvgPool3D AvgPool3DGrad", with_gradients(pool(tf.nn.avg_pool3d, 2, 2)), [(N, 3, 4, 5, 16)]),
]


@every_variant(CASES)
def test_matches_eager_tensorflow(case, dtype, known):
    check(case, dtype, known)


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (pool(tf.nn.max_pool2d, 6, 1), "over 27 elements"),
    ],
)
def test_declines(fn, reason):
    check_declined(fn, [whole_numbers((2, 7, 7, 4))], reason)


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_window_with_nothing_finite_is_left_to_tensorflow(value):
    x = np.ones((1, 4, 4, 8), "float32")
    x[0, :2, :2] = value
    before = runtime.fallback_runs()
    result = grappler.optimize(pool(tf.nn.max_pool2d, 2, 2))(x)
    assert runtime.fallback_runs() == before + 1
    np.testing.assert_array_equal(result[0, 1], 2)
