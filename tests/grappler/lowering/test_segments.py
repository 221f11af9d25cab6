from __future__ import annotations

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
    check_raises,
    every_variant,
    with_gradients,
    with_neighbours,
)

pytestmark = needs_the_pass
raw = tf.raw_ops


def unsorted(count, reduce=tf.math.unsorted_segment_sum):
    return lambda x, labels: reduce(x, labels, count)


def counted(x):
    """Running sums along an axis that only repeats."""
    repeated = tf.broadcast_to(x, [tf.shape(x)[0], 70, 3])
    return [tf.cumsum(repeated, 1, exclusive, reverse) for exclusive in (False, True) for reverse in (False, True)]


def sparse(reduce):
    def fn(x, indices):
        return reduce(x, indices, tf.range(tf.size(indices)) // 3 * 2, num_segments=tf.size(indices) + 1)

    return with_gradients(fn)


def extremes(x, labels):
    return tf.math.unsorted_segment_max(x, labels, 9), tf.math.unsorted_segment_min(x, labels, 9)


BAGS = [(30, 19), Labels((N,), 0, 29)]
CASES = [
    Case("UnsortedSegmentSum", unsorted(30_000), [(N, 21), Labels((N,), -5, 29_999)], WIDE),
    Case("UnsortedSegmentSum", unsorted(300), [(N, 21), Labels((N,), -5, 299)], ("float32", "bfloat16", "int32")),
    Case("UnsortedSegmentSum", unsorted(7), [(45, 3), Labels((45, 3), -1, 6, "int64")]),
    Case("UnsortedSegmentSum", unsorted(1), [(N, 2, 16), Labels((N,), -1, 0)]),
    Case("UnsortedSegmentSum", unsorted(5), [(3,), Labels((), 0, 4)]),
    Case("UnsortedSegmentSum", unsorted(400_000), [(300_000,), Labels((300_000,), 0, 399_999)]),
    Case("UnsortedSegmentSum", lambda x, i: unsorted(tf.shape(x)[0])(x[:, 2:], i), [(N, 600), Labels((N,), -1, 0)]),
    Case(
        "UnsortedSegmentSum", with_gradients(unsorted(6, tf.math.unsorted_segment_mean)), [(N, 4), Labels((N,), -1, 4)]
    ),
    Case("UnsortedSegmentMax UnsortedSegmentMin", extremes, [(N, 5), Labels((N,), -1, 7)], (*WIDE, "int32")),
    Case("UnsortedSegmentProd", unsorted(9, tf.math.unsorted_segment_prod), [(12, 3), Labels((12,), -1, 7)]),
    Case("SparseSegmentSumWithNumSegments SparseSegmentSumGrad", sparse(tf.sparse.segment_sum), BAGS),
    Case("SparseSegmentMeanWithNumSegments SparseSegmentMeanGrad", sparse(tf.sparse.segment_mean), BAGS, exact=False),
    Case(
        "SparseSegmentSqrtNWithNumSegments SparseSegmentSqrtNGrad", sparse(tf.sparse.segment_sqrt_n), BAGS, exact=False
    ),
    Case("Cumsum", with_gradients(lambda x: tf.cumsum(x, -1)), [(N, 9)], FLOATS),
    Case("Cumsum", lambda x: tf.cumsum(x, exclusive=True), [(N, 70)], ("float32", "int32", "int8")),
    Case("Cumsum", lambda x: tf.cumsum(x, 1, True, True), [(2, N, 3)]),
    Case("Cumsum", counted, [(N, 1, 3)], ("int32", "int8")),
    Case("Cumprod", lambda x: tf.math.cumprod(x, 1, reverse=True), [(N, 5, 16)], ("float32", "int64")),
]


@every_variant(CASES)
def test_matches_eager_tensorflow(case, dtype, known):
    check(case, dtype, known)


def test_a_segment_sum_of_no_rows_is_zero():
    def fn(x):
        return x + tf.math.unsorted_segment_sum(tf.zeros([0]), tf.zeros([0], "int32"), 3)

    assert_same(Optimized(with_neighbours(fn))(whole_numbers((3,)))[0], whole_numbers((3,)))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("odd", [np.inf, np.nan])
def test_extremes_start_from_the_farthest_finite_number(odd, dtype):
    x, labels = tf.cast([odd, -odd, 1, odd], dtype), tf.constant([0, 1, 2, 2])
    assert_same(Optimized(with_neighbours(extremes))(x, labels), with_neighbours(extremes)(x, labels))


def test_a_running_sum_is_rounded_as_in_tensorflow():
    fn, x = with_neighbours(lambda x: [tf.cumsum(x), tf.cumsum(x, 1)]), real_numbers((300, 200))
    assert_same(Optimized(fn)(x), fn(x))


def test_sparse_forms_raise_for_bad_indices_and_labels():
    pairs = [([0, 4], [0, 1]), ([-1, 0], [0, 1]), ([0, 1], [1, 0]), ([0, 1], [0, 3]), ([0, 1], [-1, 0])]
    calls = [[whole_numbers((4, 2)), *map(tf.constant, pair)] for pair in pairs]
    check_raises(lambda *xs: tf.sparse.segment_sum(*xs, num_segments=3), calls, "(?i)out of range|segment id")


@pytest.mark.parametrize(
    ("fn", "advice"),
    [
        (tf.math.segment_sum, "tf.math.unsorted_segment_"),
        (lambda x, i: tf.sparse.segment_mean(x, i, i), "num_segments"),
    ],
)
def test_a_result_whose_size_depends_on_the_labels_gets_advice(fn, advice):
    check_declined(fn, [whole_numbers((3, 2)), tf.constant([0, 0, 2])], advice)
