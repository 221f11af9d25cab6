"""Loops of constant length are unrolled, and give what they gave as loops."""

from __future__ import annotations

import pytest
import tensorflow as tf

from tests.grappler.harness import Optimized, assert_same, needs_the_pass, real_numbers, stock_copy, whole_numbers
from tests.grappler.lowering.cases import with_gradients

pytestmark = needs_the_pass
layers = tf.keras.layers


def loops_left(optimized):
    return sum(node.op in ("LoopCond", "IpuLoop") for node in optimized.report.graph_def.node)


def repeat(count, step, x, **settings):
    return tf.while_loop(lambda i, _: i < count, lambda i, h: (i + 1, step(i, h)), (0, x), **settings)[1]


@pytest.mark.parametrize(
    ("make", "masked"),
    [
        (lambda: [layers.LSTM(5)], False),
        (lambda: [layers.GRU(5, return_sequences=True, go_backwards=True)], True),
        (lambda: [layers.SimpleRNN(5, return_sequences=True), layers.SimpleRNN(2)], True),
    ],
)
def test_recurrent_layers_and_their_gradients(make, masked):
    tf.keras.utils.set_random_seed(0)
    model = tf.keras.Sequential([tf.keras.Input((4, 3)), *[layers.Masking()] * masked, *make()])

    def fn(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = model(x)
            loss = tf.reduce_sum(y * y)
        return y, tape.gradient(loss, [x, *model.trainable_weights])

    optimized = Optimized(fn, [tf.TensorSpec([None, 4, 3])])
    for batch in (2, 300):
        x = real_numbers((batch, 4, 3)) * whole_numbers((batch, 4, 1), low=0, high=1)
        assert_same(optimized(x), fn(x), 2e-5)
        assert (loops_left(optimized), optimized.fallbacks) == (0, 0)


def sparse_array(x):
    def body(i, array):
        return i + 1, array.write(2 * i, x[i] * 2)

    array = tf.while_loop(lambda i, _: i < 2, body, (0, tf.TensorArray(x.dtype, 4, element_shape=x.shape[1:])))[1]
    return array.stack() + tf.cast(array.size(), x.dtype)


LOOPS = {
    "counter": lambda x: repeat(3, lambda i, h: h * tf.cast(i + 1, h.dtype) - x, x),
    "limit": lambda x: repeat(9, lambda i, h: h * 2 - 1, x, maximum_iterations=2),
    "one after another": lambda x: repeat(2, lambda i, h: h * x, repeat(2, lambda i, h: h - x[i], x)),
    "map_fn": lambda x: tf.map_fn(lambda row: row * row - x[0], x),
    "scan": lambda x: tf.scan(lambda h, row: h * row + 1, x, reverse=True),
    "foldl": lambda x: tf.foldl(lambda h, row: h * 2 - row, x),
    "elements never written": sparse_array,
}


@pytest.mark.parametrize("name", LOOPS)
def test_loops_and_their_gradients(name):
    fn, x = with_gradients(LOOPS[name]), whole_numbers((4, 5))
    optimized = Optimized(fn)
    assert_same(optimized(x), fn(x))
    assert not any(node.op == "LoopCond" and "grad" not in node.name for node in optimized.report.graph_def.node)
    assert (bool(optimized.report.kernels), optimized.fallbacks) == (True, 0)


def test_values_may_swap_and_grow():
    def fn(x):
        shapes = (tf.TensorShape([]), *[tf.TensorShape([None])] * 2)
        return tf.while_loop(
            lambda i, *_: i < 3, lambda i, a, b: (i + 1, tf.concat([b, -a], 0), a), (0, x, x * 2), shapes
        )

    optimized, x = Optimized(fn), whole_numbers((3,))
    assert_same(optimized(x)[1:], fn(x)[1:])
    assert loops_left(optimized) == 0


def test_a_loop_reads_a_variable_between_the_writes_around_it():
    def history(wrap):
        v = tf.Variable(whole_numbers((9,)))

        def fn(x):
            v.assign(stock_copy(v) + x)
            y = repeat(3, lambda i, h: tf.maximum(h - v, -h), x)
            v.assign(x * 2 - 1)
            return y, repeat(2, lambda i, h: h + v, x)

        function = wrap(fn)
        return function, [function(whole_numbers((9,), seed=seed)) for seed in range(20)]

    optimized, actual = history(Optimized)
    assert_same(actual, history(lambda fn: fn)[1])
    assert loops_left(optimized) == 0


@pytest.mark.parametrize("taken", [False, True])
def test_a_list_in_a_branch_stays_there(taken):
    def size(x):
        return tf.TensorArray(x.dtype, 1, dynamic_size=True).write(0, x).size()

    def fn(flag, x):
        return repeat(2, lambda i, h: h * 2, x), tf.cond(flag, lambda: size(x), lambda: tf.argmax(x, 0, "int32"))

    optimized, arguments = Optimized(fn), (tf.constant(taken), tf.range(5.0))
    assert_same(optimized(*arguments), fn(*arguments))
    assert loops_left(optimized) == 0


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: repeat(tf.cast(x[0], "int32"), lambda i, h: h * 2, x),
        lambda x: repeat(0, lambda i, h: h * 2, x),
        lambda x: repeat(2, lambda i, h: tf.math.bessel_i0e(h), x),
        lambda x: repeat(2, lambda i, h: tf.cond(i > 0, lambda: h * 2, lambda: -h), x),
        lambda x: repeat(2, lambda i, h: repeat(2, lambda j, g: g * 2, h), x),
        lambda x: tf.cond(x[0] > 9, lambda: repeat(2, lambda i, h: h * 2, x), lambda: x),
        lambda x: repeat(10_000, lambda i, h: -h, x),
        lambda x: repeat(150, lambda i, h: -tf.roll(h, 1, 0), x),
    ],
)
def test_other_loops_stay_loops(fn):
    optimized, x = Optimized(fn), tf.constant([3.0, 1.0])
    assert_same(optimized(x), fn(x))
    assert loops_left(optimized)


def test_a_large_constant_in_the_body_keeps_its_value():
    def fn(x):
        return repeat(2, lambda i, h: h * whole_numbers((100, 100), seed=1), x)

    optimized, x = Optimized(fn), whole_numbers((100, 100))
    assert_same(optimized(x), fn(x))
    assert loops_left(optimized) == 0
