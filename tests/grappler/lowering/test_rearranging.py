from __future__ import annotations

import pytest
import tensorflow as tf

from tests.grappler.harness import needs_the_pass, whole_numbers
from tests.grappler.lowering.cases import (
    FLOATS,
    Case,
    Labels,
    N,
    check,
    check_open,
    check_raises,
    every_variant,
    with_gradients,
)

pytestmark = needs_the_pass
raw = tf.raw_ops


def mirrored(mode, *widths):
    return lambda x: tf.pad(x, [[0, 0], *widths], mode)


def dilated(x):
    """As `tf.nn` goes round a convolution that has no dilations."""
    widths, crops = tf.required_space_to_batch_paddings(tf.shape(x)[1:3], [2, 3])
    return tf.batch_to_space(tf.space_to_batch(x, [2, 3], widths) + 1, [2, 3], crops)


def bitcasts(x):
    parts = tf.bitcast(x, "uint8")
    return (
        parts,
        tf.bitcast(x, "int32"),
        tf.bitcast(parts[..., ::-1], "int32"),
        tf.bitcast(tf.bitcast(x, "int64"), "float16")[..., 0],
    )


CASES = [
    Case("EnsureShape", lambda x: tf.ensure_shape(x * 2, [None, 3]), [(N, 3)]),
    Case("Bitcast", bitcasts, [(N, 5, 2)]),
    Case("Roll", with_gradients(lambda x: tf.roll(x, [-2, 7, 1, 4], [0, 1, 1, -1])), [(N, 5, 4)]),
    Case("Roll", lambda x, shift: tf.roll(x, shift, 1), [(N, 7), Labels((), -20, -8, "int64")]),
    Case("MatrixBandPart", with_gradients(lambda x: tf.linalg.band_part(x, -1, 0)), [(N, 4, 19)], FLOATS),
    Case("MatrixBandPart", lambda x, width: tf.linalg.band_part(x > 0, 1, width), [(N, 6), Labels((), 1, 3)]),
    Case("MirrorPad MirrorPadGrad", with_gradients(mirrored("REFLECT", [3, 2], [0, 4])), [(2, 4, 5)], FLOATS),
    Case("MirrorPad MirrorPadGrad", with_gradients(mirrored("SYMMETRIC", [3, 3], [0, 0])), [(N, 3, 17)]),
    Case("SpaceToBatchND", with_gradients(lambda x: tf.space_to_batch(x, [2, 3], [[1, 0], [1, 1]])), [(N, 5, 4, 3)]),
    Case("BatchToSpaceND", lambda x: tf.batch_to_space(x, [2], [[1, 2]]), [(6, 5, N)]),
    Case("DepthToSpace SpaceToDepth", with_gradients(lambda x: tf.nn.depth_to_space(x, 2)), [(N, 3, 2, 12)]),
]


@every_variant(CASES)
def test_matches_eager_tensorflow(case, dtype, known):
    check(case, dtype, known)


@pytest.mark.parametrize(
    ("ops", "fn"),
    [
        ("SpaceToBatchND BatchToSpaceND", dilated),
        ("MirrorPad MirrorPadGrad", with_gradients(mirrored("REFLECT", [1, 1], [2, 0], [0, 0]))),
        ("SpaceToDepth", lambda x: tf.nn.space_to_depth(x, 2)),
        ("EnsureShape", lambda x: tf.ensure_shape(x + 1, [2, None, None, None])),
    ],
)
def test_images_of_open_size(ops, fn):
    check_open(ops, fn, [(2, 4, 6, 3), (2, 2, 10, 3)])


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: tf.ensure_shape(x, [1, 3, 4, 3]), "compatible|must be equal"),
        (lambda x: tf.linalg.band_part(x, 4, 0), "num_lower"),
        (mirrored("REFLECT", [3, 0], [0, 0], [0, 0]), "paddings must be less"),
        (lambda x: tf.space_to_batch(x, [2], [[0, 0]]), "divisible"),
        (lambda x: tf.batch_to_space(x, [2], [[0, 0]]), "divisible"),
        (lambda x: tf.nn.space_to_depth(x, 2), "divisible"),
        (lambda x: tf.nn.depth_to_space(x, 2), "divisible"),
        (lambda x: tf.bitcast(x, "int64"), "bitcast"),
    ],
)
def test_raises_where_tensorflow_does(fn, message):
    check_raises(fn, [[whole_numbers((1, 3, 3, 3))]], message)
