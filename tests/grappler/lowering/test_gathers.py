from __future__ import annotations

import pytest
import tensorflow as tf

from tests.grappler.harness import Optimized, assert_same, needs_the_pass, whole_numbers
from tests.grappler.lowering.cases import FLOATS, Case, Labels, N, check, check_raises, every_variant, with_gradients

pytestmark = needs_the_pass
raw = tf.raw_ops
VARIABLE_OPS = "ResourceGather ResourceGatherNd"


def gather(axis=0, batch_dims=0):
    return lambda x, i: raw.GatherV2(params=x, indices=i, axis=axis, batch_dims=batch_dims)


CASES = [
    Case("GatherV2", gather(), [(50, 37), Labels((N, 3), 0, 49)], (*FLOATS, "int8", "bool")),
    Case("GatherV2", gather(), [(50,), Labels((N,), 0, 49, "int64")], ("float32", "float64", "bool")),
    Case("GatherV2", gather(), [(N, 3), Labels((), 0, 0)]),
    Case("GatherV2", gather(), [(9,), Labels((), 0, 8)]),
    Case("GatherV2", gather(1), [(N, 6, 16), Labels((2, 5), 0, 5)]),
    Case("GatherV2", gather(-1), [(N, 2, 9), Labels((21,), 0, 8)]),
    Case("GatherV2", gather(1, 1), [(N, 11), Labels((N,), 0, 10)]),
    Case("GatherV2", gather(2, -1), [(N, 2, 7, 3), Labels((N, 4), 0, 6)]),
    Case("GatherV2", lambda x, i: tf.gather(tf.transpose(x * 2)[::-1], i), [(20, 8), Labels((N,), 0, 7)]),
    Case("GatherV2", lambda x: tf.gather(x + 1, tf.range(tf.shape(x)[0])[::-1]), [(N, 5)]),
    Case("GatherV2", lambda x: [tf.gather(x, [2, 0], axis=1), tf.gather(x, tf.shape(x)[0] - 1)], [(N, 5)]),
    Case("GatherV2", lambda i: tf.gather(tf.range(3, 300, dtype="int64"), i), [Labels((N,), 0, 296)]),
    Case("GatherV2 UnsortedSegmentSum", with_gradients(tf.gather), [(40, 18), Labels((N, 2), 0, 39)]),
    Case("GatherNd", tf.gather_nd, [(4, 5, 19), Labels((N, 2), 0, 3)]),
    Case("GatherNd", tf.gather_nd, [(4, 5, 6), Labels((N, 2, 3), 0, 3, "int64")]),
    Case("GatherNd", tf.gather_nd, [(N, 5), Labels((1,), 0, 0)]),
]


@every_variant(CASES)
def test_matches_eager_tensorflow(case, dtype, known):
    check(case, dtype, known)


def test_reads_a_variable_as_it_is_at_that_point():
    def fn(table, i):
        before = table.sparse_read(i)
        table.assign_add(tf.ones_like(table))
        batched = raw.ResourceGather(resource=table.handle, indices=i, dtype="float32", batch_dims=1)
        return before * 2, batched * 2, table.gather_nd(i) * 2

    ours, theirs = (tf.Variable(whole_numbers((6, 6, 20))) for _ in range(2))
    optimized, i = Optimized(lambda i: fn(ours, i)), whole_numbers((6, 2), "int32", low=0, high=5)
    for _ in range(2):
        assert_same(optimized(i), fn(theirs, i))
    assert set(VARIABLE_OPS.split()) <= optimized.fused_ops
    assert (len(optimized.report.kernels), optimized.fallbacks) == (1, 0)


@pytest.mark.parametrize("fn", [gather(), gather(1), gather(1, 1), tf.gather_nd])
def test_a_bad_index_raises_tensorflows_error_however_far_out_it_is(fn):
    bad = [tf.constant([[0, 1]] * 4 + [[0, index]], "int64") for index in (5, -1, 2**32, 2**62, -(2**63))]
    check_raises(fn, [[whole_numbers((5, 5)), indices] for indices in bad], "not in|does not index")
