"""Loops over tensor lists are slimmed and cut into parts, and give what they gave before."""

from __future__ import annotations

import collections

import pytest
import tensorflow as tf

from tests.grappler.harness import Optimized, assert_same, needs_the_pass, real_numbers, whole_numbers
from tf_ipu_ops.grappler.passes.recurrence import splitting

pytestmark = needs_the_pass
layers = tf.keras.layers
COUNT = tf.TensorSpec([], "int32")


@pytest.fixture
def three_parts(monkeypatch):
    """Whatever the machine and the work."""
    monkeypatch.setattr(splitting, "count_parts", lambda *_: 3)


def steps(optimized):
    return [collections.Counter(op for _, op in loop.steps) for loop in optimized.report.loops]


def parts(optimized):
    return sum("/part_" in loop.node for loop in optimized.report.loops)


def with_gradients(fn, weights=()):
    def both(x, *others):
        with tf.GradientTape() as tape:
            tape.watch(x)
            ys = tf.nest.flatten(fn(x, *others))
            loss = sum(tf.reduce_sum(y * y) for y in ys)
        return ys, tape.gradient(loss, [x, *weights], unconnected_gradients="zero")

    return both


def recur(cell, x, h, count=None):
    """The last state and all of them, along the first axis of `x`."""
    rows = tf.TensorArray(x.dtype, tf.shape(x)[0], element_shape=x.shape[1:]).unstack(x)
    states = tf.TensorArray(h.dtype, tf.shape(x)[0], element_shape=h.shape)

    def body(i, h, states):
        h = cell(h, rows.read(i))
        return i + 1, h, states.write(i, h)

    count = tf.shape(x)[0] if count is None else count
    _, h, states = tf.while_loop(lambda i, *_: i < count, body, (0, h, states))
    return h, states.stack()


LAYERS = {
    "LSTM with state": lambda: [layers.LSTM(5, return_state=True)],
    "masked GRU, backwards": lambda: [layers.Masking(), layers.GRU(5, return_sequences=True, go_backwards=True)],
    "SimpleRNN on SimpleRNN": lambda: [layers.SimpleRNN(4, return_sequences=True), layers.SimpleRNN(2)],
    "LSTM with dropout": lambda: [layers.LSTM(3, dropout=0.25, recurrent_dropout=0.25, seed=1)],
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_recurrent_layer_saves_little_and_runs_in_parts(name, three_parts):
    def results(wrap):
        tf.keras.utils.set_random_seed(0)
        y = x = tf.keras.Input((None, 3))
        for layer in LAYERS[name]():
            y = layer(y)
        model = tf.keras.Model(x, y)
        function = wrap(with_gradients(lambda x: model(x, training=True), model.trainable_weights))
        shapes = [(1, 4), (11, 1), (29, 6)]
        return function, [function(real_numbers((*n, 3)) * whole_numbers((*n, 1), low=0, high=1)) for n in shapes]

    signature = [tf.TensorSpec([None, None, 3])]
    optimized, actual = results(lambda fn: Optimized(fn, signature))
    assert_same(actual, results(lambda fn: tf.function(fn, signature, autograph=False))[1], 2e-5)
    assert parts(optimized) == len(steps(optimized)) == 6 * len([x for x in LAYERS[name]() if hasattr(x, "cell")])
    assert all(own["TensorListPushBack"] <= 3 and not own["ReadVariableOp"] for own in steps(optimized))


def test_a_part_without_rows_makes_no_kernel_fall_back(three_parts):
    layer = layers.LSTM(4, return_sequences=True)
    layer.build((None, None, 3))
    optimized = Optimized(with_gradients(layer, layer.trainable_weights), [tf.TensorSpec([None, None, 3])])
    optimized(real_numbers((1, 5, 3)))
    assert (parts(optimized), optimized.fallbacks) == (6, 0)


WEIGHT = whole_numbers((4, 4), seed=5, low=-1, high=1)
CELLS = {
    "a product": (lambda h, row: h @ WEIGHT - row, True),
    "slices": (lambda h, row: tf.concat([h[:, 2:], row[..., :2]], 1) + WEIGHT[0], True),
    "each row's sum": (lambda h, row: row - tf.reduce_sum(h, 1, keepdims=True), True),
    "a reshape": (lambda h, row: tf.reshape(tf.reshape(h, [-1, 2, 2]) * WEIGHT[:2, :2], [-1, 4]) + row, True),
    "a square": (lambda h, row: row - tf.square(h), True),
    "each column's sum": (lambda h, row: row - tf.reduce_max(h, 0), False),
    "a product of rows": (lambda h, row: row - h @ tf.sign(tf.matmul(row, h, transpose_a=True)), False),
    "the first row": (lambda h, row: row + h[:1], False),
    "reversed rows": (lambda h, row: row + h[::-1], False),
}


@pytest.mark.parametrize("rows", [4, None])
@pytest.mark.parametrize("name", CELLS)
def test_only_rows_that_never_meet_are_cut(name, rows, three_parts):
    cell, is_cut = CELLS[name]
    fn = with_gradients(lambda x: recur(cell, x, tf.zeros_like(x[0])))
    optimized, x = Optimized(fn, [tf.TensorSpec([None, rows, 4])]), whole_numbers((3, rows or 19, 4), low=-1, high=1)
    assert_same(optimized(x), fn(x), 1e-6)
    assert bool(parts(optimized)) == is_cut


def test_the_gradient_of_rows_that_every_step_reads(three_parts):
    fn = with_gradients(lambda x: (lambda context: recur(lambda h, row: h @ WEIGHT + row * context, x, x[0]))(x[1]))
    optimized, x = Optimized(fn, [tf.TensorSpec([None, None, 4])]), whole_numbers((3, 19, 4), low=-1, high=1)
    assert_same(optimized(x), fn(x))
    assert parts(optimized) == 6


def test_a_slice_at_a_run_time_position():
    fn = with_gradients(lambda x, n: recur(lambda h, row: h * row + x[n, 1:2], x, x[0], n))
    optimized, arguments = Optimized(fn), (whole_numbers((3, 2, 4)), tf.constant(2))
    assert_same(optimized(*arguments), fn(*arguments))
    assert len(optimized.report.loops) == 2


def test_a_state_of_one_row_may_broadcast(three_parts):
    fn = with_gradients(lambda x, h: recur(lambda h, row: h * row + h @ WEIGHT, x, h)[0])
    optimized = Optimized(fn, [tf.TensorSpec([None, None, 4]), tf.TensorSpec([None, 4])])
    for rows in [(9, 9), (1, 9)]:
        arguments = whole_numbers((2, rows[0], 4)), whole_numbers((rows[1], 4))
        assert_same(optimized(*arguments), fn(*arguments))


@pytest.mark.parametrize("shape", [(0, 9, 4), (3, 0, 4), (3, 9, 4)])
@pytest.mark.parametrize("count", [0, 2])
def test_no_rows_no_steps_and_too_few_elements(shape, count, three_parts):
    weight = tf.Variable(WEIGHT)

    def fn(x, n):
        return recur(lambda h, row: tf.maximum(h @ weight[:, :] + row, -h), x, tf.ones((tf.shape(x)[1], 4)), n)

    signature, arguments = [tf.TensorSpec([None, None, 4]), COUNT], (whole_numbers(shape), tf.constant(count))
    optimized = Optimized(with_gradients(fn, [weight]), signature)
    try:
        expected = tf.function(with_gradients(fn, [weight]), signature, autograph=False)(*arguments)
    except tf.errors.InvalidArgumentError:
        with pytest.raises(tf.errors.InvalidArgumentError):
            optimized(*arguments)
    else:
        assert_same(optimized(*arguments), expected)
    assert parts(optimized) == 6


@pytest.mark.parametrize("fails", [lambda w, k: w @ WEIGHT, lambda w, k: tf.gather(WEIGHT, k), lambda w, k: w[5]])
def test_what_may_fail_stays_in_a_loop_of_no_iterations(fails):
    def fn(x, w, k, n):
        return recur(lambda h, row: h + row * tf.reduce_sum(fails(w, k)), x, x[0], n)[0]

    optimized = Optimized(fn, [tf.TensorSpec([2, 3, 4]), tf.TensorSpec([None, None]), COUNT, COUNT])
    arguments = whole_numbers((2, 3, 4)), whole_numbers((3, 3)), tf.constant(7)
    assert_same(optimized(*arguments, tf.constant(0)), arguments[0][0])
    with pytest.raises(tf.errors.InvalidArgumentError):
        optimized(*arguments, tf.constant(1))


def test_a_weight_is_read_between_the_writes_around_its_loop(three_parts):
    def history(wrap):
        v = tf.Variable(WEIGHT)

        def fn(x):
            v.assign(-v)
            first = recur(lambda h, row: h @ v + row, x, x[0])
            v.assign(tf.transpose(v))
            return first, recur(lambda h, row: h @ v - row, x, x[0])

        function = wrap(fn)
        return [function(whole_numbers((3, 9, 4), seed=seed)) for seed in range(20)]

    assert_same(history(lambda fn: Optimized(fn, [tf.TensorSpec([None, 9, 4])])), history(lambda fn: fn))


@pytest.mark.parametrize("count", [0, 2])
def test_in_a_branch_and_in_another_loop(count, three_parts):
    weight = tf.Variable(WEIGHT)
    both = with_gradients(lambda x: recur(lambda h, row: h @ weight[:, ::-1] + row, x, x[0])[1], [weight])

    def fn(x, n):
        def step(i, x):
            return i + 1, tf.sign(both(x)[1][0] + both(x)[1][1][0])

        return tf.while_loop(lambda i, _: i < n, step, (0, x))[1], tf.cond(n > 0, lambda: both(x)[1][0], lambda: x)

    arguments = whole_numbers((3, 9, 4)), tf.constant(count)
    assert_same(Optimized(fn, [tf.TensorSpec([None, 9, 4]), COUNT])(*arguments), fn(*arguments))


def test_second_derivatives_and_a_tape_that_is_used_twice(three_parts):
    def fn(x):
        with tf.GradientTape(persistent=True) as outer:
            outer.watch(x)
            with tf.GradientTape(persistent=True) as tape:
                tape.watch(x)
                last, every = recur(lambda h, row: tf.tanh(h @ WEIGHT * row), x, x[0])
            slopes = tape.gradient(last, x), tape.gradient(every, x)
        return slopes, outer.gradient(slopes[0], x)

    optimized = Optimized(fn, [tf.TensorSpec([None, None, 4])])
    for x in (real_numbers((3, 9, 4)), real_numbers((2, 1, 4))):
        assert_same(optimized(x), fn(x), 1e-5)


@pytest.mark.parametrize("count", [0, 3])
def test_a_rewritten_loop_that_tensorflow_runs(count):
    weight = tf.Variable(real_numbers((40, 40)))

    def costly(row):
        return tf.linalg.cholesky(tf.matmul(row * weight, row * weight, transpose_b=True) + 99 * tf.eye(40))

    fn = with_gradients(lambda x, n: recur(lambda h, row: h / 2 + costly(row), x, x[0], n), [weight])
    optimized = Optimized(fn, [tf.TensorSpec([3, 40, 40]), COUNT])
    arguments = real_numbers((3, 40, 40), seed=1), tf.constant(count)
    assert_same(optimized(*arguments), fn(*arguments), 1e-5)
    assert any(node.op == "LoopCond" for node in optimized.report.graph_def.node)
