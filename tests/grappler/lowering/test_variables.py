from __future__ import annotations

import pytest
import tensorflow as tf

from tests.grappler.harness import Optimized, assert_same, needs_the_pass, whole_numbers

pytestmark = needs_the_pass

OPS = "ReadVariableOp AssignVariableOp AssignAddVariableOp AssignSubVariableOp NoOp"


def momentum(v, w, x):
    v.assign(v * 2 - x)
    w.assign_add(v * x)
    return w * 2


def old_and_new(v, w, x):
    old = v.read_value()
    v.assign_sub(x * 2)
    return old, v.read_value(), old - v


def swap(v, w, x):
    a, b = v + x, w - x
    v.assign(b)
    w.assign(a)
    return a * b


def reverse(v, w, x):
    v.assign(tf.reverse(v, [0, 1]) + x)
    w.assign(w - w[:1] + x)
    return x


def share_one_value(v, w, x):
    y = -x * 2
    v.assign(y)
    w.assign(y)
    return y


def keep_the_argument(v, w, x):
    w.assign(v * 2 + x)
    v.assign(x)
    return w - v


def normalize(v, w, x):
    v.assign(v - tf.reduce_max(v * x, 0) + tf.reduce_min(v, 1, keepdims=True))
    return tf.reduce_sum(v * w)


def scatter_between(v, w, x):
    v.assign(v * 2 + x)
    before = v * 1 - w
    v.scatter_nd_add([[0, 0]], tf.ones([1], v.dtype))
    w.assign_add(v - before)
    return before


def compare(step, shape, dtype="float32"):
    """Takes three steps each way, and holds on to all that is returned until the end."""
    x = whole_numbers(shape, dtype, low=-1, high=1)

    def history(wrap):
        v, w = (tf.Variable(whole_numbers(shape, dtype, seed, -1, 1)) for seed in (1, 2))
        fn = wrap(step)
        return fn, [[fn(v, w, x) for _ in range(2)], v.read_value(), fn(v, w, x), w.read_value()]

    optimized, actual = history(Optimized)
    assert_same(actual, history(lambda fn: fn)[1])
    assert_same(x, whole_numbers(shape, dtype, low=-1, high=1))
    return optimized


@pytest.mark.parametrize("shape", [(3, 7), (301, 333)])
@pytest.mark.parametrize(
    "step", [momentum, old_and_new, swap, reverse, share_one_value, keep_the_argument, normalize, scatter_between]
)
def test_matches_eager_tensorflow(step, shape):
    optimized = compare(step, shape)
    assert optimized.fused_ops & {"AssignVariableOp", "AssignSubVariableOp"}
    assert optimized.fallbacks == 0


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16", "int32", "int64"])
def test_every_op_in_every_dtype(dtype):
    def step(v, w, x):
        updates = [v.assign(v * 2 - x, read_value=False), w.assign_add(x * x, read_value=False)]
        with tf.control_dependencies([tf.group(updates)] if tf.inside_function() else []):
            return w.assign_sub(v * x) * 2

    optimized = compare(step, (5, 9), dtype)
    assert set(OPS.split()) <= optimized.fused_ops
    assert optimized.fallbacks == 0


def test_one_variable_under_two_names():
    v = tf.Variable(tf.zeros([5]))
    alias = type(v)(handle=tf.identity(v.handle), shape=v.shape, dtype=v.dtype)

    def step(x):
        with tf.control_dependencies([v.assign_add(x, read_value=False)]):
            return alias * 2 + 1

    optimized = Optimized(step)
    assert_same(optimized(tf.ones([5])), tf.fill([5], 3.0))
    assert optimized.fallbacks == 1


def test_a_variable_may_change_its_shape():
    v = tf.Variable(tf.ones([2]), shape=tf.TensorShape(None))
    optimized = Optimized(lambda x: [v.assign(x * 2 + 1), x][1])
    for _ in range(2):
        optimized(tf.ones([3]))
        assert_same(v.read_value(), tf.fill([3], 3.0))
    assert ("AssignVariableOp" in optimized.fused_ops, optimized.fallbacks) == (True, 0)


def test_sparse_updates_after_a_kernel_change_nothing_else():
    v, w, x = tf.Variable(tf.zeros([64])), tf.Variable(tf.zeros([64])), tf.ones([64])
    v.sparse_read([0])  # From now on, TensorFlow updates it in place without looking for other references.
    y = Optimized(lambda x: share_one_value(v, w, x))(x)
    v.scatter_add(tf.IndexedSlices([5.0], [0]))
    assert (v[0], w[0], y[0], x[0]) == (3, -2, -2, 1)


def test_the_shape_of_a_variable():
    v = tf.Variable(whole_numbers((4, 3)))
    optimized = Optimized(lambda x: tf.reshape(x * 2, tf.raw_ops.VariableShape(input=v.handle)) + v)
    assert_same(optimized(tf.ones([12])), v + 2)
    assert "Reshape" in optimized.fused_ops


@pytest.mark.parametrize("taken", [False, True])
def test_what_follows_from_a_variables_shape_alone_stays_in_its_branch(taken):
    v = tf.Variable(whole_numbers((4, 3)))

    def fn(flag, x):
        return tf.cond(flag, lambda: -tf.square(tf.cast(tf.raw_ops.VariableShape(input=v.handle), x.dtype)), lambda: -x)

    optimized, arguments = Optimized(fn), (tf.constant(taken), tf.ones([2]))
    assert_same(optimized(*arguments), fn(*arguments))
    assert "Square" in optimized.fused_ops
