"""Each node that stays with TensorFlow has a reason, which names the root cause and what the user can change."""

from __future__ import annotations

import pytest
import tensorflow as tf

import tf_ipu_ops as ipu

X = tf.ones([64, 16])


def reasons(fn, *args, **options):
    return {
        refusal.node: refusal.reason for refusal in ipu.explain(fn, *args, **options).declined if not refusal.variant
    }


def chain(x):
    return tf.tanh(x * x) + x


def test_an_op_without_a_rule_has_a_reason_unless_fusion_is_off():
    def fn(x):
        return chain(tf.math.bessel_i0e(tf.linalg.cholesky(chain(x), name="mine")))

    square = tf.eye(64)
    assert reasons(fn, square)["mine"] == "there is no generated code for Cholesky"
    assert reasons(fn, square, fuse=False) == {}
    assert reasons(chain, X) == {}


def test_a_lone_op_names_the_neighbours_that_leave_it_alone():
    found = reasons(lambda x: tf.linalg.cholesky(tf.add(x, 1.0, name="lone")), tf.eye(64))
    assert found["lone"].endswith(
        "nothing beside it to fuse it with, with the neighbouring Cholesky left to TensorFlow"
    )


def test_an_unknown_rank_is_traced_to_the_argument():
    found = reasons(chain, tf.TensorSpec(None))
    assert len(found) == 3
    assert set(found.values()) == {"the rank of the argument x is unknown; give it a shape in the input signature"}


def test_an_unknown_rank_is_traced_to_the_op_that_loses_it_and_the_advice_works():
    def opaque(x):
        return tf.numpy_function(abs, [x], x.dtype, name="opaque")

    found = reasons(lambda x: chain(opaque(x)), X)
    assert found.pop("opaque") == "there is no generated code for PyFunc"
    assert set(found.values()) == {
        "the rank of the result of opaque (PyFunc) is unknown; give it one with tf.ensure_shape"
    }
    assert ipu.explain(lambda x: chain(tf.ensure_shape(opaque(x), x.shape)), X).kernels


def test_an_unknown_axis_is_traced_to_the_argument_and_the_advice_works():
    def fn(x, axis):
        return tf.reduce_sum(chain(x), axis - 1, name="total")

    reason = reasons(fn, X, tf.constant(1))["total"]
    assert reason.endswith("as it comes from the argument axis; pass a Python number instead of a tensor")
    assert reasons(fn, X, 1) == {}


@pytest.mark.parametrize(
    ("fn", "refused", "advice", "accepted"),
    [
        (tf.nn.l2_loss, tf.TensorSpec([64, 16], "float16"), "it fuses in float32", tf.TensorSpec([64, 16])),
        (
            lambda x: tf.reshape(tf.squeeze(x), [-1]),
            tf.TensorSpec([None, 1, 16]),
            "it fuses if its input's sizes are fixed",
            tf.TensorSpec([64, 1, 16]),
        ),
    ],
)
def test_a_remedy_is_advised_where_it_works(fn, refused, advice, accepted):
    assert any(reason.endswith(f"; {advice}") for reason in reasons(lambda x: fn(chain(x)), refused).values())
    assert reasons(lambda x: fn(chain(x)), accepted) == {}


def test_no_remedy_is_advised_where_none_works():
    found = reasons(lambda x: tf.einsum("bii,bij->bj", x, x), tf.TensorSpec([None, 8, 8], "float64"))
    assert list(found.values()) == ["it takes a diagonal"]
