from __future__ import annotations

import numpy as np
import pytest
import tensorflow as tf

from tests.grappler.harness import Optimized, assert_same, needs_the_pass
from tests.grappler.lowering.cases import (
    FLOATS,
    WIDE,
    Case,
    N,
    check,
    check_open,
    every_variant,
    with_gradients,
    with_neighbours,
)

pytestmark = needs_the_pass
raw = tf.raw_ops

NEAREST, BILINEAR = "ResizeNearestNeighbor ResizeNearestNeighborGrad", "ResizeBilinear ResizeBilinearGrad"
HALVES, CORNERS = {"half_pixel_centers": True}, {"align_corners": True}


def resize(op, size, **settings):
    return lambda x: op(images=x, size=size, **settings)


CASES = [
    Case(NEAREST, with_gradients(resize(raw.ResizeNearestNeighbor, [7, 10], **HALVES)), [(N, 3, 5, 17)], FLOATS),
    Case(NEAREST, with_gradients(resize(raw.ResizeNearestNeighbor, [3, 5], **CORNERS)), [(N, 6, 3, 3)]),
    Case(NEAREST, with_gradients(resize(raw.ResizeNearestNeighbor, [1, 9])), [(1, 6, 7, 1)]),
    Case(BILINEAR, with_gradients(resize(raw.ResizeBilinear, [6, 20], **HALVES)), [(N, 3, 5, 17)], WIDE),
    Case(BILINEAR, with_gradients(resize(raw.ResizeBilinear, [3, 9], **CORNERS)), [(N, 6, 3, 3)]),
]


@every_variant(CASES)
def test_matches_eager_tensorflow(case, dtype, known):
    check(case, dtype, known)


@pytest.mark.parametrize("settings", [HALVES, CORNERS, {}])
@pytest.mark.parametrize("size", [(41, 23), (1, 50)])
def test_is_bit_for_bit_at_any_ratio(settings, size):
    def fn(x):
        ops = (raw.ResizeBilinear, raw.ResizeNearestNeighbor)
        return [resize(op, size, **settings)(images) for op in ops for images in (x, tf.cast(x + 4, "uint8"))]

    check_open("ResizeBilinear ResizeNearestNeighbor", fn, [(2, 14, 46, 3), (1, 123, 1, 3)])


@pytest.mark.parametrize(("method", "ops"), [("nearest", NEAREST), ("bilinear", BILINEAR)])
def test_a_size_that_follows_an_open_one(method, ops):
    fn = with_gradients(lambda x: tf.image.resize(x, tf.shape(x)[1:3] * 3, method))
    check_open(ops, fn, [(2, 4, 5, 8), (1, 1, 2, 8)], 1e-6)


def test_an_image_that_keeps_its_size_keeps_its_infinities():
    fn, x = with_neighbours(resize(raw.ResizeBilinear, [2, 2])), tf.fill([1, 2, 2, 1], np.inf)
    assert_same(Optimized(fn, [tf.TensorSpec([1, None, None, 1])])(x), fn(x))
