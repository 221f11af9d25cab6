from __future__ import annotations

import itertools

import numpy as np
import pytest
import tensorflow as tf

from tests.grappler.harness import Optimized, assert_same, needs_the_pass, real_numbers, whole_numbers
from tests.grappler.lowering.cases import (
    FLOATS,
    WIDE,
    Case,
    Labels,
    N,
    check,
    check_declined,
    every_variant,
    with_gradients,
    with_neighbours,
)
from tf_ipu_ops.ir import dtypes

pytestmark = needs_the_pass
raw = tf.raw_ops


def over(reduce, axes, keepdims=False):
    return lambda x: reduce(x, axes, keepdims)


def normalize(axes):
    return lambda x: tf.nn.batch_normalization(x, *tf.nn.moments(x, axes, keepdims=True), None, None, 1.0)


def sparse_cross_entropy(x, labels):
    return raw.SparseSoftmaxCrossEntropyWithLogits(features=x, labels=labels)


def cross_entropy(x, y):
    return raw.SoftmaxCrossEntropyWithLogits(features=x, labels=tf.cast(y > 0, y.dtype))


CASES = [
    Case("Sum", over(tf.reduce_sum, -1), [(N, 37)], (*FLOATS, "int8", "int32", "int64")),
    Case("Sum", over(tf.reduce_sum, 0), [(N, 37)], (*FLOATS, "int32")),
    Case("Sum", over(tf.reduce_sum, None), [(N, 3)]),
    Case("Sum", over(tf.reduce_sum, 1, True), [(N, 5, 300)]),
    Case("Sum", over(tf.reduce_sum, [0, 2]), [(N, 5, 3)]),
    Case("Sum", over(tf.reduce_sum, [1, 3]), [(N, 4, 3, 2, 17)]),
    Case("Sum", over(tf.reduce_sum, 1), [(3, N, 2)]),
    Case("Sum", over(tf.reduce_sum, 0), [(3, 70_001)]),
    Case("Sum", over(tf.reduce_sum, 1), [(2, 100_003)]),
    Case("Sum", lambda x: [tf.reduce_sum(x, []), tf.reduce_sum(x, 1)], [(N, 1, 4)]),
    Case("Sum", lambda x: tf.reduce_sum(tf.broadcast_to(x, [7, tf.shape(x)[0], 3]), [0, 2]), [(N, 1)]),
    Case("Mean", over(tf.reduce_mean, -1), [(N, 37)], FLOATS, exact=False),
    Case("Mean", over(tf.reduce_mean, [0, 1]), [(N, 3, 20)], exact=False),
    Case("Prod", over(tf.reduce_prod, 1), [(N, 5, 3)], ("float32", "float64", "int32")),
    Case("Max", lambda x: tf.reduce_max(x - 9, -1), [(N, 5)], (*FLOATS, "int8", "int64")),
    Case("Max", lambda i: tf.reduce_max(i, 0), [Labels((N, 70), 0, 255, "uint8")]),
    Case("Min", lambda x: [tf.reduce_min(x + 9, 0), tf.reduce_min(x + 9)], [(N, 35)], ("float32", "int32")),
    Case("Max", with_gradients(over(tf.reduce_max, 1)), [(N, 19)], exact=False),
    Case("All Any", lambda x: [tf.reduce_all(x > -4, 1), tf.reduce_any(x > 3, 1), tf.reduce_any(x > 4)], [(N, 7)]),
    Case("BiasAddGrad", lambda dy: raw.BiasAddGrad(out_backprop=dy), [(N, 3, 21)], FLOATS),
    Case("L2Loss", tf.nn.l2_loss, [(N, 11)], WIDE),
    Case("Softmax", tf.nn.softmax, [(N, 10)], FLOATS, exact=False),
    Case("Softmax", with_gradients(tf.nn.softmax), [(N, 2, 67)], exact=False),
    Case("Softmax", tf.nn.softmax, [(N,)], exact=False),
    Case("LogSoftmax", tf.nn.log_softmax, [(N, 35)], FLOATS, exact=False),
    Case("SoftmaxCrossEntropyWithLogits", cross_entropy, [(N, 10), (N, 10)], FLOATS, exact=False),
    Case("SparseSoftmaxCrossEntropyWithLogits", sparse_cross_entropy, [(N, 10), Labels((N,), 0, 9)], FLOATS, False),
    Case("SparseSoftmaxCrossEntropyWithLogits", sparse_cross_entropy, [(4, 1), Labels((4,), 0, 0, "int64")]),
    Case("Mean Rsqrt", with_gradients(normalize([-1])), [(N, 3, 50)], exact=False),
    Case("Mean Rsqrt", with_gradients(normalize([0, 1])), [(N, 6, 20)], exact=False),
    Case("ArgMax", lambda x: tf.argmax(x, -1), [(N, 37)], (*FLOATS, "int8", "int64", "bool")),
    Case("ArgMin", lambda x: tf.argmin(x, 0, "int32"), [(N, 3, 5)], ("float32", "int32")),
    Case("ArgMax ArgMin", lambda x: [tf.argmax(x, 1), tf.argmin(x, 2)], [(N, 4, 1)]),
    Case("TopKV2", lambda x: tf.math.top_k(x, 5), [(N, 37)], (*FLOATS, "int32", "int64")),
    Case("TopKV2", lambda x: tf.math.top_k(x, 1, sorted=False, index_type="int64"), [(N, 2, 300)]),
    Case("TopKV2", lambda x: tf.math.top_k(x, 11), [(N, 2, 19)], ("float32", "int32")),
    Case("TopKV2", lambda x: [tf.sort(x), tf.argsort(x, direction="DESCENDING")], [(N, 20)]),
]


@every_variant(CASES)
def test_matches_eager_tensorflow(case, dtype, known):
    check(case, dtype, known)


@pytest.mark.parametrize("reduce", [tf.reduce_max, tf.reduce_min, tf.reduce_sum])
@pytest.mark.parametrize("axis", [0, 1])
def test_nan_and_infinity_are_passed_on_from_any_position(reduce, axis):
    x = np.ones((70, 70), "float32")
    x[np.arange(0, 69, 2), np.arange(0, 69, 2)], x[1, 1], x[69, 69] = np.nan, np.inf, -np.inf
    optimized = Optimized(with_neighbours(over(reduce, axis)))
    assert_same(optimized(x)[0], tf.constant(getattr(np, reduce.__name__[len("reduce_") :])(x, axis)))
    assert optimized.fused_ops & {"Max", "Min", "Sum"}


def test_softmax_takes_masked_and_huge_logits():
    x = tf.constant([[0, -np.inf, -np.inf], [1e30, 1e30, -1e30]])
    optimized = Optimized(with_neighbours(tf.nn.softmax))
    assert_same(optimized(x)[0], tf.constant([[1, 0, 0], [0.5, 0.5, 0]]))
    assert "Softmax" in optimized.fused_ops


@pytest.mark.parametrize("axis", [0, 1])
def test_a_long_sum_is_rounded_once(axis):
    x = abs(real_numbers([(500_000, 2), (2, 500_000)][axis]))
    optimized = Optimized(with_neighbours(over(tf.reduce_sum, axis)))
    assert_same(optimized(x)[0], tf.cast(tf.reduce_sum(tf.cast(x, "float64"), axis), "float32"))
    assert "Sum" in optimized.fused_ops


@pytest.mark.parametrize(
    "reduce",
    [
        lambda: tf.nn.l2_loss(tf.zeros([0, 3])),
        lambda: raw.BiasAddGrad(out_backprop=tf.zeros([0, 3])),
        lambda: tf.reduce_sum(tf.zeros([0, 3]), 0),
        lambda: tf.zeros([3, 0]) @ tf.zeros([0, 3]),
    ],
)
def test_a_sum_of_nothing_stays_with_tensorflow(reduce):
    check_declined(lambda x: x + reduce(), [whole_numbers((3,))], "empty")


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_place_of_an_extreme_passes_over_nan(dtype):
    values = [np.nan, -np.inf, -dtypes.LARGEST[dtype], -0.0, 0.0, np.inf]
    x = tf.cast(np.array(list(itertools.product(values, repeat=3))), dtype)
    fn = with_neighbours(lambda x: [tf.argmax(x, 1), tf.argmin(-x, 1)])
    optimized = Optimized(fn)
    assert_same(optimized(x), fn(x))
    assert {"ArgMax", "ArgMin"} <= optimized.fused_ops
    assert optimized.fallbacks == 0


@pytest.mark.parametrize("count", [3, 9])
def test_the_largest_among_special_values(count):
    def fn(x):
        return tf.math.top_k(x * 1.5, count)

    optimized, lowest = Optimized(fn), [-np.inf] * 6
    for row, fallbacks in [([0.0, -0.0, np.inf, *lowest], 0), ([-np.inf, 1, -np.inf, *lowest], 0), ([np.nan] * 9, 1)]:
        assert_same(optimized(tf.constant([row] * 4)), fn(tf.constant([row] * 4)))
        assert ("TopKV2" in optimized.fused_ops, optimized.fallbacks) == (True, fallbacks)


def test_too_many_of_the_largest():
    check_declined(lambda x: tf.math.top_k(x, 50), [whole_numbers((3, 1000))], "sorts so many")
    check_declined(lambda x: tf.math.top_k(x, 3, sorted=False), [whole_numbers((3, 10))], "order")
    optimized = Optimized(lambda x: tf.math.top_k(x + 1, 4), [tf.TensorSpec([2, None])])
    with pytest.raises(tf.errors.InvalidArgumentError, match="at least k columns"):
        optimized(whole_numbers((2, 3)))
