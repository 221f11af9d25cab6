from __future__ import annotations

import pytest
import tensorflow as tf

from tests.grappler.harness import Optimized, assert_same, needs_the_pass, whole_numbers
from tests.grappler.lowering.cases import FLOATS, Case, Labels, N, check, check_declined, check_raises, every_variant

pytestmark = needs_the_pass
update, add, subtract = tf.tensor_scatter_nd_update, tf.tensor_scatter_nd_add, tf.tensor_scatter_nd_sub
VARIABLE_OPS = "ResourceScatterNdUpdate ResourceScatterNdAdd ResourceScatterNdSub"

CASES = [
    Case("TensorScatterUpdate", update, [(5, 7), Labels((1, 1), 0, 4), (1, 7)], (*FLOATS, "int8", "bool")),
    Case("TensorScatterUpdate", update, [(3, 3, 2), Labels((2, 6, 2), 0, 2, "int64"), (2, 6, 2)]),
    Case("TensorScatterUpdate", lambda x, y: update(x, [[2, 0]], y), [(3, 4), (1,)]),
    Case("TensorScatterAdd", add, [(4, 19), Labels((9, 1), 0, 3), (9, 19)], ("float32", "float16", "int32")),
    Case("TensorScatterSub", subtract, [(6,), Labels((8, 1), 0, 5), (8,)]),
    Case("MatrixDiagV3", lambda x: tf.linalg.diag(x, padding_value=2), [(N, 5)], ("float32", "int32")),
    Case("MatrixDiagV3", lambda x: x + tf.eye(4), [(N, 4, 4)]),
    Case("MatrixDiagPartV3", lambda x: [tf.linalg.diag_part(y) for y in (x, x[:, 1:], x[..., 2:])], [(N, 5, 5)]),
    Case("MatrixSetDiagV3", tf.linalg.set_diag, [(N, 3, 5), (N, 3)]),
    Case("MatrixSetDiagV3", tf.linalg.set_diag, [(6, 2), (2,)]),
]


@every_variant(CASES)
def test_matches_eager_tensorflow(case, dtype, known):
    check(case, dtype, known)


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x: update(x, [[3]], x[:1]), "not small"),
        (lambda x: tf.linalg.diag_part(x, k=1), "not the main diagonal"),
        (lambda x: tf.linalg.diag(x[0], num_rows=80, num_cols=70), "not that of its diagonal"),
    ],
)
def test_declines(fn, reason):
    check_declined(fn, [whole_numbers((70, 70))], reason)


def test_into_a_variable():
    def fn(v, i):
        before = v * 2
        v.scatter_nd_update(i[:1], before[:1])
        v.scatter_nd_add(i, before[:3])
        v.scatter_nd_sub(tf.concat([i, i], 1), [1.0, 2.0, 3.0])
        return before

    ours, theirs = (tf.Variable(whole_numbers((5, 6))) for _ in range(2))
    optimized, i = Optimized(lambda i: fn(ours, i)), tf.constant([[4], [1], [4]])
    for _ in range(2):
        assert_same([optimized(i), ours.read_value()], [fn(theirs, i), theirs.read_value()])
    assert set(VARIABLE_OPS.split()) <= optimized.fused_ops
    assert not optimized.fallbacks


def test_a_bad_index_raises_tensorflows_error():
    indices = [tf.constant([[0, 1], [0, index]], "int64") for index in (5, -1, 2**32)]
    check_raises(update, [[whole_numbers((5, 5)), own, tf.ones(2)] for own in indices], "does not index")
