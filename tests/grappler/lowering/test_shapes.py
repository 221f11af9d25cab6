from __future__ import annotations

import tensorflow as tf

from tests.grappler.harness import Optimized, assert_same, needs_the_pass, whole_numbers
from tests.grappler.lowering.cases import (
    Case,
    N,
    check,
    check_declined,
    every_variant,
    with_gradients,
    with_neighbours,
)

pytestmark = needs_the_pass
raw = tf.raw_ops


def shape(x, dtype="int32"):
    """`tf.shape` would be folded while tracing."""
    return raw.Shape(input=x, out_type=dtype)


def stitched(x):
    return tf.dynamic_stitch([tf.range(3), [0, 2]], [shape(x), [1, 1]])


CASES = [
    Case("Shape", lambda x: [shape(x), shape(x, "int64")], [(N, 3)]),
    Case("ShapeN", lambda x, y: raw.ShapeN(input=[x, y]), [(N, 3), (2, N, 4)]),
    Case("Size Rank", lambda x: [raw.Size(input=x) + raw.Rank(input=x)], [(N, 3, 2)]),
    Case("Range", lambda x: tf.range(shape(x)[0]), [(N, 2)]),
    Case("Range", lambda x: [tf.range(3, shape(x)[1], 2), tf.range(-2, shape(x, "int64")[2])], [(N, 200, 4)]),
    Case("Mul FloorDiv Reshape", lambda x: tf.reshape(x, [shape(x)[0] * 6 // 2, 2]), [(N, 6)]),
    Case("Maximum Minimum", lambda x: [tf.maximum(shape(x), 1), tf.minimum(shape(x), 2)], [(N, 6)]),
    Case("Sub Neg FloorMod", lambda x: [shape(x) - 2, -shape(x), shape(x) % -4, shape(x) // -4], [(N, 6)]),
    Case("Prod", lambda x: tf.reshape(x, [tf.reduce_prod(shape(x)[:2]), -1]), [(N, 3, 4)]),
    Case("BroadcastArgs", lambda x, y: raw.BroadcastArgs(s0=shape(x), s1=shape(y)), [(N, 1, 3), (5, 1)]),
    Case("Sum Reshape", with_gradients(lambda x, y: x * y), [(N, 1, 3), (5, 1)]),
    Case(
        "BroadcastGradientArgs",
        lambda x, y: tf.reduce_sum(x * y, raw.BroadcastGradientArgs(s0=shape(x), s1=shape(y))[1], keepdims=True),
        [(N, 4, 3), (4, 1)],
    ),
    Case(
        "AddV2",
        lambda x: [axes + tf.cast(x[0, 0], "int32") for axes in raw.BroadcastGradientArgs(s0=shape(x), s1=[3])],
        [(1, 3)],
    ),
    Case("ConcatOffset", lambda x, y: raw.ConcatOffset(concat_dim=0, shape=[shape(x), shape(y)]), [(N, 3), (2, 3)]),
    Case("InvertPermutation", lambda x: tf.math.invert_permutation(shape(x)[1:] - 1), [(N, 2, 3, 1)]),
    Case("DynamicStitch", stitched, [(N, 4, 3)]),
    Case(
        "Range",
        lambda x: [tf.range(tf.cast(shape(x)[0], x.dtype)), tf.range(9.0, -70, -2)],
        [(N, 2)],
        ("float32", "float64"),
    ),
    Case("Range", lambda x: tf.range(tf.cast(shape(x)[0], x.dtype), -1, -3), [(N, 2)]),
    Case("Range", lambda x: x * tf.range(0.1, 100, 0.3), [(N, 1)]),
    Case("GatherV2", lambda x: tf.gather(shape(x), [2, 0, 0]), [(N, 4, 3)]),
    Case("Mean", with_gradients(lambda x: tf.reduce_mean(x, [0, 2])), [(N, 4, 3)], exact=False),
]


@every_variant(CASES)
def test_matches_eager_tensorflow(case, dtype, known):
    check(case, dtype, known)


def test_the_axes_of_a_broadcast_are_guessed_only_for_a_sum():
    def axes(x, y):
        return raw.BroadcastGradientArgs(s0=shape(x), s1=shape(y))

    signature = [tf.TensorSpec([None, 2]), tf.TensorSpec([2])]
    check_declined(axes, [tf.ones([1, 2]), tf.ones([2])], "does not just undo a broadcast", signature)


def test_a_float_limit_may_come_from_another_kernel():
    def fn(x):
        limit = tf.cast(shape(x)[0], "float32")
        start = tf.sort(x * limit * 2 + 1)
        return tf.range(limit) + start, start * tf.range(limit, 0, -1)

    optimized = Optimized(with_neighbours(fn), [tf.TensorSpec([None])])
    assert_same(optimized(whole_numbers((70,))), with_neighbours(fn)(whole_numbers((70,))))
    assert ("Range" in optimized.fused_ops, optimized.fallbacks) == (True, 0)


def test_a_range_keeps_the_sign_of_its_first_zero():
    fn, x = with_neighbours(lambda x: x / tf.range(-0.0, -3, -1)), tf.ones(3)
    assert_same(Optimized(fn)(x), fn(x))
