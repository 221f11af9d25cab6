"""Loops that run as one op give the results, the errors and the effects that TensorFlow's executor does."""

from __future__ import annotations

import re
import threading
import time
from unittest import mock

import pytest
import tensorflow as tf
from tensorflow.compiler.tf2xla.python.xla import dynamic_update_slice
from tensorflow.python.framework.function import Defun
from tensorflow.python.ops import control_flow_util

from tests.grappler.harness import Optimized, assert_same, needs_the_pass, real_numbers, whole_numbers
from tf_ipu_ops import grappler

pytestmark = needs_the_pass
layers = tf.keras.layers
COUNT = tf.TensorSpec([], "int32")


def repeat(count, step, x, **settings):
    return tf.while_loop(lambda i, _: i < count, lambda i, h: (i + 1, step(i, h)), (0, x), **settings)[1]


def stock(fn):
    return tf.function(fn, autograph=False)


def assert_enclosed(optimized, loops=1):
    assert len({re.sub(r"/part_\d+", "", loop.node) for loop in optimized.report.loops}) == loops
    assert not any(node.op == "LoopCond" for node in optimized.report.graph_def.node)


def steps(optimized):
    return [op for loop in optimized.report.loops for _, op in loop.steps]


def swapping(n, x):
    return repeat(n, lambda i, pair: (pair[1], pair[0] - pair[1]), (x, x + 1))


def shared_state(n, x):
    return repeat(n, lambda i, state: (state[0] + 1,) * 2 + (state[1] * 2 - state[2],), (x, x, x))


def nested(n, x):
    return repeat(n, lambda i, h: repeat(i, lambda j, g: tf.maximum(g - h, -g) + tf.cast(j, x.dtype), h) - x, x)


def branching(n, x):
    def step(i, h):
        is_even = i % 2 == 0
        h = tf.cond(is_even, lambda: h + x, lambda: tf.cond(h[0, 0] > 0, lambda: -h, lambda: h))
        return tf.cond(is_even, lambda: repeat(i, lambda j, g: g - 1, h), lambda: h * 2)

    return repeat(n, step, x)


def alternating(n, x):
    return repeat(n, lambda i, h: tf.cond(i % 2 == 0, lambda: h * x, lambda: tf.tanh(h)), x)


def cases(n, x):
    return repeat(n, lambda i, h: tf.switch_case(i - 1, [lambda: h + 1, lambda: h * 2, lambda: x - h]), x)


def until_large(n, x):
    return tf.while_loop(lambda h: tf.reduce_sum(h) < tf.cast(n * 1000, x.dtype), lambda h: [h * 2], [abs(x) + 1])


def growing(n, x):
    shapes = (tf.TensorShape([]), tf.TensorShape([None, x.shape[1]]))
    return repeat(n, lambda i, h: tf.concat([h * 2 - 1, x], 0), x, shape_invariants=shapes)


def updating(n, x):
    return x, repeat(n, lambda i, h: tf.tensor_scatter_nd_update(h, [[i % 3]], [h[(i + 1) % 3] * 2 + h[i % 3]]), x * 1)


def scattering(n, x):
    return repeat(n, lambda i, h: tf.tensor_scatter_nd_update(h, [[i % 3, 4], [2, i % 4]], h[1, :2] + 1) + h, x)


def caching(n, x):
    """Some of the positions are out of range, and count as the nearest that is not."""
    return x, repeat(n, lambda i, h: dynamic_update_slice(h, h[:2, :3] + 1, [i % 3, i - 1]), x)


def history(n, x):
    def step(i, state):
        h, kept = state
        return h * 2 - x, kept.write(i, h)

    return repeat(n, step, (x, tf.TensorArray(x.dtype, 0, dynamic_size=True, element_shape=x.shape)))[1].stack()


def looking_up(n, x):
    """Each iteration starts from the same constant list, whatever the one before wrote to it."""

    def step(i, h):
        table = tf.TensorArray(x.dtype, 3, clear_after_read=False).unstack([1.0, 2.0, 3.0]).write(i % 3, h[0, 0])
        return h + table.read((i + 2) % 3)

    return repeat(n, step, x)


def in_a_branch(n, x):
    return tf.cond(n > 1, lambda: repeat(n, lambda i, h: h * 2 + 1, x), lambda: -x)


def changing_weights(n, x):
    """The inner loop packs its weights, which the outer one changes."""
    start = tf.transpose(x)[:, :3] @ x % 2
    return repeat(
        n, lambda i, w: tf.transpose(x) @ repeat(n, lambda j, h: tf.matmul(h, w, False, True) % 3, x) % 5, start
    )


@pytest.mark.parametrize("width", [5, 900])
@pytest.mark.parametrize(
    "fn",
    [
        *(swapping, shared_state, nested, branching, cases, until_large, growing),
        *(updating, scattering, caching, history, looking_up, in_a_branch),
    ],
)
def test_results(fn, width):
    optimized, expected = Optimized(fn, [COUNT, tf.TensorSpec([3, width])]), stock(fn)
    for n in map(tf.constant, (6, 0, 1, 5)):
        x = whole_numbers((3, width))
        assert_same(optimized(n, x), expected(n, x))
        assert_same(x, whole_numbers((3, width)))
        assert not optimized.fallbacks
    assert_enclosed(optimized)


def test_control_flow_of_tensorflow_1():
    def fn(n, x):
        def step(i, h):
            return tf.cond(i % 2 < 1, lambda: h * x, lambda: tf.cond(h[0, 0] > 0, lambda: -h, lambda: tf.ones((3, 4))))

        return repeat(n, step, x)

    graph = tf.Graph()
    with graph.as_default(), mock.patch.object(control_flow_util, "ENABLE_CONTROL_FLOW_V2", False):
        result = fn(tf.compat.v1.placeholder("int32", [], "n"), tf.compat.v1.placeholder("float32", [3, 4], "x"))
    arguments = tf.constant(4), real_numbers((3, 4))
    imported = tf.compat.v1.wrap_function(lambda: tf.import_graph_def(graph.as_graph_def(), name=""), [])
    optimized = Optimized(imported.prune(["n:0", "x:0"], result.name))
    actual = optimized(*arguments)
    assert_same(actual, stock(fn)(*arguments), 1e-6)
    assert not any("body/" in node.name for node in optimized.report.original_graph_def.node)
    assert_enclosed(optimized)


def test_packed_weights_follow_an_outer_loop():
    optimized, arguments = Optimized(changing_weights), (tf.constant(4), whole_numbers((3, 40)))
    assert_same(optimized(*arguments), stock(changing_weights)(*arguments))
    assert any(kernel.packed_bytes for kernel in optimized.report.kernels)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_packed_weights_follow_a_variable(is_sparse):
    """One loop changes it in every iteration, and the other only reads it."""

    def history(wrap):
        w = tf.Variable(whole_numbers((40, 40)))

        def change():
            row = tf.IndexedSlices(tf.ones((1, 40)), tf.constant([2]))
            return w.scatter_add(row) if is_sparse else w.assign(tf.transpose(w) + 1)

        reading = wrap(lambda n, x: repeat(n, lambda i, h: tf.matmul(h, w, transpose_b=True) % 7, x))
        changing = wrap(lambda n, x: repeat(n, lambda i, h: tf.matmul(h, change(), transpose_b=True) % 7, x))
        return reading, [f(tf.constant(3), whole_numbers((3, 40))) for f in (reading, changing) * 3]

    optimized, actual = history(Optimized)
    assert_same(actual, history(stock)[1])
    assert any(kernel.packed_bytes for kernel in optimized.report.kernels)


@pytest.mark.parametrize("inner", [nested, alternating, history])
def test_gradients(inner):
    def fn(n, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = inner(n, x) ** 2
        return tape.gradient(y, x)

    optimized, expected, x = Optimized(fn), stock(fn), real_numbers((3, 4))
    for n in map(tf.constant, (4, 1)):
        assert_same(optimized(n, x), expected(n, x), 1e-5)
    assert_enclosed(optimized, 2)


@pytest.mark.parametrize(
    "make",
    [
        lambda: [layers.Masking(), layers.Bidirectional(layers.LSTM(5, return_sequences=True))],
        lambda: [layers.GRU(4, return_sequences=True, go_backwards=True), layers.SimpleRNN(2)],
    ],
)
def test_recurrent_layers_of_open_length(make):
    model = tf.keras.Sequential([tf.keras.Input((None, 3)), *make()])
    total = tf.Variable(0.0)

    def fn(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = model(x)
            loss = tf.reduce_sum(y * y)
        gradients = tape.gradient(loss, [x, *model.trainable_weights])
        total.assign_add(sum(map(tf.reduce_sum, gradients)))
        return y, gradients

    optimized = Optimized(fn, [tf.TensorSpec([None, None, 3])])
    for batch, length in ((2, 7), (70, 3), (1, 1)):
        x = real_numbers((batch, length, 3)) * whole_numbers((batch, length, 1), low=0, high=1)
        assert_same(optimized(x), fn(x), 2e-5)
    assert_enclosed(optimized, 4)
    assert "TensorListReserve" not in steps(optimized)


def test_an_element_that_is_read_twice_gets_both_gradients():
    def fn(n, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            rows = tf.TensorArray(x.dtype, 3, clear_after_read=False).unstack(x)
            y = repeat(n, lambda i, h: h * 2 + rows.read(i % 2), tf.zeros(4))
        return tape.gradient(y, x)

    optimized = Optimized(fn)
    assert_same(optimized(tf.constant(5), tf.ones((3, 4))), tf.constant([[21.0] * 4, [10.0] * 4, [0.0] * 4]))
    assert "TensorListReserve" not in steps(optimized)


def test_seeded_streams():
    def fn(n):
        def step(i, state):
            seed, total = state
            seed, other = tf.unstack(tf.random.split(seed))
            return seed, total + tf.random.stateless_normal([5], other) + tf.random.uniform([5], seed=3)

        return repeat(n, step, (tf.constant([1, 2]), tf.zeros(5)), parallel_iterations=1)

    def calls(function):
        tf.random.set_seed(1)
        return [function(tf.constant(n)) for n in (3, 4)]

    optimized = Optimized(fn)
    assert_same(calls(optimized), calls(stock(fn)), 1e-6)
    assert_enclosed(optimized)


@pytest.mark.parametrize(
    ("failing", "message"),
    [
        (lambda i: tf.gather(tf.range(4.0), i, name="culprit") * 2 + 1, r"indices = 4 is not in \[0, 4\)"),
        (lambda i: tf.TensorArray("float32", 4).unstack(tf.range(4.0)).read(i, name="culprit"), "element 4 in a list"),
        (lambda i: tf.tensor_scatter_nd_update(tf.ones(4), [[i]], [2.0], name="culprit")[0], "does not index into"),
        (lambda i: tf.Assert(i < 4, ["too far", i], name="culprit"), r"too far\] \[4"),
    ],
)
def test_an_error_leaves_variables_as_stock_does(failing, message):
    def outcome(wrap):
        count = tf.Variable(0.0)

        def step(i, h):
            result = failing(i)
            with tf.control_dependencies([result]):
                return count.assign_add(1.0) * 2 + h + (result if tf.is_tensor(result) else 0)

        function = wrap(lambda n: repeat(n, step, 0.0, parallel_iterations=1))
        with pytest.raises(tf.errors.InvalidArgumentError, match=message) as raised:
            function(tf.constant(9))
        assert "culprit" in raised.value.message
        return function, [count.read_value(), function(tf.constant(2))]

    optimized, actual = outcome(Optimized)
    assert_same(actual, outcome(stock)[1])
    assert actual[0] == 4
    assert_enclosed(optimized)


def test_a_kernel_that_falls_back_in_some_iterations():
    def fn(n, x):
        return repeat(n, lambda i, h: tf.ensure_shape(h * tf.ensure_shape(x[: i % 2 * 3 + 1], [None]) + 1, [4]), x)

    optimized, arguments = Optimized(fn), (tf.constant(5), whole_numbers((4,)))
    assert_same(optimized(*arguments), stock(fn)(*arguments))
    assert optimized.fallbacks
    assert_enclosed(optimized)


def spinning():
    """A function that counts until it is told to stop, the flag that tells it, and a wait for it to have counted."""
    count, stop = tf.Variable(0, dtype="int64"), tf.Variable(False)

    def fn():
        return tf.while_loop(lambda _: tf.logical_not(stop), lambda _: [count.assign_add(1) * 1], [count * 1])

    def wait_until_counting():
        while count.numpy() < 100:
            pass

    return (
        grappler.optimize(tf.autograph.experimental.do_not_convert(fn)).get_concrete_function(),
        stop,
        wait_until_counting,
    )


def test_other_threads_read_and_write_its_variables_meanwhile():
    function, stop, wait_until_counting = spinning()
    results = []
    thread = threading.Thread(target=lambda: results.extend(function()), daemon=True)
    thread.start()
    wait_until_counting()
    stop.assign(True)
    thread.join()
    assert results[0] >= 100


def test_it_can_be_cancelled():
    from tensorflow.python.eager.cancellation import CancellationManager

    function, _, wait_until_counting = spinning()
    manager = CancellationManager()
    threading.Thread(target=lambda: (wait_until_counting(), manager.start_cancel()), daemon=True).start()
    with pytest.raises(tf.errors.CancelledError):
        manager.get_cancelable_function(function)()


def test_a_costly_stock_op_is_enclosed_only_if_its_iterations_cannot_overlap():
    x = real_numbers((3, 2000))
    mapped = Optimized(lambda x: tf.map_fn(tf.sort, x), [tf.TensorSpec([None, 2000])])
    chained = Optimized(lambda x: tf.foldl(lambda h, row: tf.sort(h + row), x), [tf.TensorSpec([None, 2000])])
    assert_same(mapped(x), tf.sort(x))
    assert_same(chained(x), tf.sort(tf.sort(x[0] + x[1]) + x[2]))
    assert not mapped.report.loops
    assert_enclosed(chained)


def test_a_large_constant_keeps_its_value():
    def fn(n, x):
        return repeat(n, lambda i, h: h * whole_numbers((100, 100), seed=1), x)

    optimized, arguments = Optimized(fn), (tf.constant(2), whole_numbers((100, 100)))
    assert_same(optimized(*arguments), fn(*arguments))
    assert_enclosed(optimized)


@pytest.mark.parametrize(
    ("outside", "reason"),
    [
        (lambda h: tf.ensure_shape(tf.numpy_function(abs, [h], h.dtype), h.shape), "may wait for another thread; move"),
        (lambda h: tf.linalg.cholesky(tf.eye(40)) + h, r"(Cholesky) does not fuse and may gain"),
        (tf.function(lambda h: h + 1, jit_compile=True), "calls a function that is not inlined; move"),
    ],
)
def test_a_loop_that_tensorflow_runs_still_has_its_inner_loops_enclosed(outside, reason):
    def fn(n, x):
        return repeat(n, lambda i, h: repeat(i, lambda j, g: g * 2 - 1, outside(h)), x)

    optimized, arguments = Optimized(fn), (tf.constant(3), whole_numbers((40, 40)))
    assert_same(optimized(*arguments), stock(fn)(*arguments))
    assert sum(node.op == "LoopCond" for node in optimized.report.graph_def.node) == len(optimized.report.loops) == 1
    assert sum(reason in refusal.reason for refusal in optimized.report.declined) == 1


def test_a_loop_that_calls_a_function_by_name_stays_with_tensorflow():
    @Defun(tf.float32, noinline=True)
    def doubled(h):
        return h * 2

    assert doubled.definition  # It cannot be built inside a trace.
    optimized = Optimized(lambda n, x: repeat(n, lambda i, h: tf.reshape(doubled(h), [2]) - 1, x))
    assert_same(optimized(tf.constant(3), tf.constant([2.0, 3.0])), tf.constant([9.0, 17.0]))
    assert any("calls a function that is not inlined" in refusal.reason for refusal in optimized.report.declined)


def test_a_loop_that_waits_does_not_hold_up_the_op_that_ends_its_wait():
    stop, asked = tf.Variable(True), tf.Variable(0.0)

    def handshake(text):
        turns = tf.while_loop(lambda _: ~stop, lambda i: (i + 1,), (0,))
        return turns, asked.assign(tf.strings.to_number(tf.strings.join([text, text])))

    function = grappler.optimize(tf.autograph.experimental.do_not_convert(handshake))
    for _ in range(3000):  # TensorFlow's executor learns that the loop is quick.
        function(tf.constant("1"))
    stop.assign(False)
    thread = threading.Thread(target=function, args=[tf.constant("2")], daemon=True)
    thread.start()
    deadline = time.monotonic() + 30
    while asked.numpy() != 22 and time.monotonic() < deadline:
        time.sleep(0.01)
    answer = asked.numpy()
    stop.assign(True)
    thread.join()
    assert answer == 22
