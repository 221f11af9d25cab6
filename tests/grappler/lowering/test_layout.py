from __future__ import annotations

import pytest
import tensorflow as tf

from tests.grappler.harness import Optimized, bits, needs_the_pass, whole_numbers
from tests.grappler.lowering.cases import (
    WIDE,
    Case,
    Labels,
    N,
    check,
    check_declined,
    check_raises,
    every_variant,
    with_gradients,
)

pytestmark = needs_the_pass
raw = tf.raw_ops

SIZES = ("float32", "float64", "bfloat16", "int8")  # One dtype of each width.

CASES = [
    Case("Tile Sum", with_gradients(lambda x: tf.repeat(x, 2, 1)), [(N, 3, 5)]),
    Case("Snapshot", lambda x: raw.Snapshot(input=x), [(N, 7)]),
    Case("Reshape", lambda x: tf.reshape(x, [-1, 3, 2]), [(N, 12)]),
    Case("Reshape Transpose", lambda x: tf.reshape(tf.transpose(x, [0, 2, 1]), [-1, 5]), [(N, 5, 6)]),
    Case("Reshape", lambda x: tf.reshape(x, [-1]), [(N, 3, 2)]),
    Case("ExpandDims Squeeze", lambda x: tf.squeeze(tf.expand_dims(x, -2), [1]), [(N, 1, 9)]),
    Case("Squeeze", tf.squeeze, [(1, 4, 1, 3)]),
    Case("Transpose", tf.transpose, [(N, 37)], SIZES),
    Case("Transpose", lambda x: tf.transpose(x, [0, 3, 1, 2]), [(N, 5, 9, 19)], WIDE),
    Case("Transpose", lambda x: tf.transpose(x, [2, 0, 1, 3]), [(N, 3, 4, 5)]),
    Case("Transpose", lambda x: tf.transpose(x)[::-1], [(64, 48)], ("float32", "int64")),
    Case("BroadcastTo", lambda x: tf.broadcast_to(x, [2, tf.shape(x)[0], 3, 5]), [(N, 1, 5)]),
    Case("Tile", lambda x: tf.tile(x, [2, 1, 3]), [(N, 2, 7)], ("float32", "float16")),
    Case("Tile", lambda x, y: tf.tile(y, [tf.shape(x)[0], 1]), [(N, 6), (1, 9)]),
    Case("Fill", lambda x, value: tf.fill(tf.shape(x), value) + x, [(N, 3), ()]),
    Case("ZerosLike OnesLike", lambda x: [raw.ZerosLike(x=x), raw.OnesLike(x=x)], [(N, 3)], ("float32", "int32")),
    Case("OneHot", lambda i: tf.one_hot(i, 11), [Labels((N,), -2, 12)]),
    Case("OneHot", lambda i: tf.one_hot(i, 4, 5, -1, axis=1), [Labels((N, 3), -1, 4, "int64")]),
    Case("OneHot", lambda i: tf.one_hot(i, 300, axis=0), [Labels((7,), 0, 255, "uint8")]),
    Case("ReverseV2", lambda x: tf.reverse(x, [0, -1]), [(N, 3, 21)], SIZES),
    Case("Slice", lambda x: tf.slice(x, [0, 1, 2], [-1, 2, -1]), [(N, 4, 21)]),
    Case("Slice", lambda x: tf.slice(x, [0, 3], [tf.shape(x)[0], 2]), [(N, 6)]),
    Case("StridedSlice", lambda x: x[:, 1:-1, ::2], [(N, 5, 41)], SIZES),
    Case("StridedSlice", lambda x: [x[-1], x[0, ::-1], x[..., None, 2], x[None, :, -2::-3]], [(N, 8, 5)]),
    Case("StridedSlice", lambda x: [x[-100:100, 7:0:-2], x[2, 3]], [(6, 9)]),
    Case(
        "StridedSlice",
        lambda x, i: [x[:, i], x[..., 1:, None, i], x[::-1, i, ::2]],
        [(N, 5, 21), Labels((), -5, 4)],
        SIZES,
    ),
    Case("StridedSlice", lambda x, i: [x[i[0], :, i[1]], x[::-1][i[0], 1, i[1]]], [(4, 3, 6), Labels((2,), -4, 3)]),
    Case("Slice", lambda x, i: tf.slice(x, [0, i, 1], [-1, 2, 3]), [(N, 6, 21), Labels((), 0, 4)]),
    Case("Slice", lambda x, i: tf.slice(x, i, [2, 17]), [(6, 21), Labels((2,), 0, 4, "int64")]),
    Case("StridedSliceGrad", with_gradients(lambda x: x[:, 1:3, -1]), [(N, 4, 5)], ("float32", "float16")),
    Case("StridedSliceGrad", with_gradients(lambda x: x[:, ::-2, 1::3]), [(N, 4, 8)]),
    Case("Pad", lambda x: tf.pad(x, [[0, 0], [1, 2], [0, 3]]), [(N, 4, 17)], SIZES),
    Case("Pad Slice", with_gradients(lambda x: tf.pad(x, [[1, 0], [2, 2]])), [(5, 6)]),
    Case("PadV2", lambda x, filler: tf.pad(x, [[0, 0], [3, 1]], constant_values=filler), [(N, 6), ()]),
    Case("ConcatV2", lambda x, y: tf.concat([x, y, x], -1), [(N, 3), (N, 34)], SIZES),
    Case("ConcatV2", lambda x: tf.concat([x, -x], 0), [(N, 5)]),
    Case("ConcatV2", lambda x: tf.concat([x, tf.zeros([0, 3])], 0), [(4, 3)]),
    Case("ConcatV2 Slice", with_gradients(lambda x, y: tf.concat([x, y], 1)), [(N, 3), (N, 4)]),
    Case("Pack", lambda x, y: [tf.stack([x, y], axis) for axis in (0, 1, -1)], [(N, 9), (N, 9)]),
    Case("Pack Unpack", lambda x, y: [2 * part for part in tf.unstack(tf.stack([-x, y], 1), axis=1)], [(N, 9), (N, 9)]),
    Case("ConcatV2 SplitV", lambda x, y: tf.split(tf.concat([-x, y], 1)[:, ::-1], [4, 2, 2], 1), [(N, 4), (N, 4)]),
    Case("Split", lambda x: tf.split(x, 4, 1), [(N, 28)], ("float32", "float16")),
    Case("SplitV", lambda x: tf.split(x, [1, -1, 3], -1), [(N, 2, 11)]),
    Case("Unpack", lambda x: tf.unstack(x, axis=1), [(N, 3, 10)]),
]


@every_variant(CASES)
def test_matches_eager_tensorflow(case, dtype, known):
    check(case, dtype, known)


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (tf.squeeze, "rank depends on unknown sizes"),
        (lambda x: x[:, 2:1], "empty"),
    ],
)
def test_declines_what_depends_on_an_unknown_size(fn, reason):
    check_declined(fn, [whole_numbers((4, 3))], reason, [tf.TensorSpec([None, 3])])


@pytest.mark.parametrize(
    ("fn", "indices"), [(lambda x, i: x[:, i], (5, -6, 2**31 - 1)), (lambda x, i: tf.slice(x, [0, i], [2, 2]), (4, -1))]
)
def test_a_position_out_of_range_raises_tensorflows_error(fn, indices):
    check_raises(fn, [[whole_numbers((4, 5)), tf.constant(i)] for i in indices], "out of bounds|Expected")


def test_moves_every_bit_pattern_unchanged():
    x = tf.bitcast(whole_numbers((40, 50), "int32", low=-(2**31), high=2**31 - 1), tf.float32)

    def fn(x):
        return tf.pad(tf.concat([tf.transpose(x)[::-1], tf.reshape(x, [50, 40])], 1), [[1, 0], [0, 1]])

    optimized = Optimized(fn)
    assert bits(optimized(x)) == bits(fn(x))
    assert {"Transpose", "ConcatV2"} <= optimized.fused_ops
