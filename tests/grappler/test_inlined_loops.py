"""A loop's own machine code gives what its instructions would, and hands over to them wherever it cannot go on."""

from __future__ import annotations

import pytest
import tensorflow as tf
from tensorflow.compiler.tf2xla.python.xla import dynamic_update_slice
from tensorflow.python.ops import list_ops

from tests.grappler.harness import Optimized, assert_same, needs_the_pass, real_numbers, stock_copy, whole_numbers
from tests.grappler.test_loops import COUNT, repeat, stock
from tf_ipu_ops.compiler import target
from tf_ipu_ops.grappler.passes import streams

pytestmark = needs_the_pass


def left_out(optimized):
    return [op for loop in optimized.report.loops for name, op in loop.steps if name not in loop.inlined]


def components(n, x):
    def step(i, h):
        a, b, c = tf.unstack(h, axis=1)
        return tf.stack([b - a, tf.maximum(a, c), 1 - b], 1) + x

    return repeat(n, step, x)


def collatz(n, x):
    def steps(k):
        halved = lambda k: tf.cond(k % 2 == 0, lambda: k // 2, lambda: 3 * k + 1)  # noqa: E731
        return tf.while_loop(lambda k, _: k != 1, lambda k, count: (halved(k), count + 1), (k, 0))[1]

    return repeat(n * 3000, lambda i, total: total + steps(i + 1), 0)


def positions(n, x):
    return repeat(n, lambda i, h: h + x[i, i % 3] + x[-1 - i] + tf.slice(x, [i, 1], [3, 1])[:, 0] + x[2:5, i % 3], x[0])


def scanning(n, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.scan(lambda h, row: tf.maximum(row - h, h), tf.tile(x, [n + 1, 1]), reverse=True)
    return y, tape.gradient(y, x)


def growing_list(n, x):
    array = tf.TensorArray(x.dtype, 0, dynamic_size=True, element_shape=[3])
    return repeat(n * 100, lambda i, array: array.write(i, x[i % 19] + tf.cast(i, x.dtype)), array).stack()


def list_with_gaps(n, x):
    array = tf.TensorArray(x.dtype, 30, clear_after_read=False, element_shape=[3])
    return repeat(n, lambda i, array: array.write(2 * i + 1, array.read(i) + x[i]), array).stack()


def list_that_others_hold(n, x):
    array = tf.TensorArray(x.dtype, 19, clear_after_read=False).unstack(x)
    return repeat(n, lambda i, own: own.write(i, own.read(i + 1) * 2), array).stack(), array.stack()


def picking_from_a_list(n, x):
    array = tf.TensorArray(x.dtype, 19, clear_after_read=False).unstack(x)
    return repeat(n, lambda i, h: h - array.gather([i, 18 - i]), x[:2])


def large_caches(n, x):
    def step(i, caches):
        rows, blocks = caches
        rows = tf.tensor_scatter_nd_update(rows, [[i + 1], [900]], [rows[i] + x[i], x[0]])
        return rows, dynamic_update_slice(blocks, blocks[i, :2] + x[:2, 1:], [i * 200 - 100, i % 3])

    start = tf.tile(x, [50, 1])
    return start, repeat(n, step, (start, start))


def asserting(n, x):
    def step(i, h):
        with tf.control_dependencies([tf.raw_ops.Assert(condition=i < 9, data=["too far"])]):
            return h * 2

    return repeat(n, step, x)


@pytest.mark.parametrize(
    "fn",
    [
        *(components, collatz, positions, scanning, large_caches, asserting),
        *(growing_list, list_with_gaps, list_that_others_hold, picking_from_a_list),
    ],
)
def test_a_small_loop_is_all_one_function(fn):
    optimized, x = Optimized(fn, [COUNT, tf.TensorSpec([19, 3])]), whole_numbers((19, 3))
    expected = tf.function(fn, jit_compile=True, autograph=False) if fn is collatz else stock(fn)
    for n in map(tf.constant, (6, 0, 1)):
        assert_same(optimized(n, x), expected(n, x))
        assert_same(x, whole_numbers((19, 3)))
        assert not optimized.fallbacks
    inlined = {name for loop in optimized.report.loops for name in loop.inlined}
    assert inlined
    assert not any(refusal.node in inlined and not refusal.variant for refusal in optimized.report.declined)
    assert not left_out(optimized)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "int8", "int64"])
def test_other_types(dtype):
    optimized, arguments = Optimized(components), (tf.constant(3), whole_numbers((19, 3), dtype, low=-1, high=1))
    assert_same(optimized(*arguments), stock(components)(*arguments))
    assert not left_out(optimized)


@pytest.mark.skipif(not target.host().is_x86, reason="This processor cannot run AVX2.")
def test_with_avx2_only(monkeypatch):
    monkeypatch.setenv("TF_IPU_OPS_CPU", "haswell")
    optimized, arguments = Optimized(components), (tf.constant(3), whole_numbers((19, 3)))
    assert_same(optimized(*arguments), stock(components)(*arguments))
    assert "<8 x float>" in optimized.report.loops[0].source


def test_state_in_its_own_layout_passes_through_stock_ops():
    def fn(n, x):
        return repeat(n, lambda i, h: tf.cond(i % 2 == 0, lambda: components(i, h), lambda: stock_copy(h) - x), x)

    optimized, arguments = Optimized(fn), (tf.constant(5), whole_numbers((19, 3)))
    assert_same(optimized(*arguments), stock(fn)(*arguments))
    assert left_out(optimized) == ["NextAfter"]


def test_a_tensor_of_another_shape_than_was_expected():
    def fn(n, x):
        shapes = (tf.TensorShape([]), tf.TensorShape(None))
        return repeat(
            n, lambda i, h: tf.cond(i == 2, lambda: stock_copy(h[None]), lambda: h) * 2, x, shape_invariants=shapes
        )

    optimized, arguments = Optimized(fn), (tf.constant(5), whole_numbers((4,)))
    assert_same(optimized(*arguments), stock(fn)(*arguments))


def test_a_list_whose_elements_differ():
    def fn(n, x):
        array = tf.TensorArray(x.dtype, 100, infer_shape=False, clear_after_read=False).write(99, x[:1])
        array = repeat(n, lambda i, array: array.write(i, x + tf.cast(i, x.dtype)), array)
        return array.read(99), array.read(n - 1)

    optimized, arguments = Optimized(fn), (tf.constant(40), whole_numbers((4,)))
    assert_same(optimized(*arguments), stock(fn)(*arguments))


@pytest.mark.parametrize(
    ("step", "finish", "message"),
    [
        (lambda i, a: list_ops.tensor_list_push_back(a, [1.0]), None, "Tried to push item into a full list"),
        (lambda i, a: list_ops.tensor_list_pop_back(a, "float32")[0], None, "Trying to pop from an empty list"),
        (lambda i, a: list_ops.tensor_list_set_item(a, i, [1.0]), None, "Trying to modify element 0"),
        (lambda i, a: list_ops.tensor_list_push_back(a, [1.0]), 3, "expected a list with 3 elements"),
    ],
)
def test_a_list_gives_tensorflows_errors(step, finish, message):
    def fn(n):
        filled = repeat(n, step, list_ops.empty_tensor_list([1], "float32", max_num_elements=5))
        return list_ops.tensor_list_stack(filled, "float32", num_elements=finish or -1)

    for function in (stock(fn), Optimized(fn)):
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            function(tf.constant(4 if finish else 9))


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (positions, "Expected size"),
        (large_caches, "slice index 19 of dimension 0 out of bounds"),
        (asserting, "too far"),
        (picking_from_a_list, "list only has 19 elements"),
        (list_with_gaps, "Trying to modify element 31"),
    ],
)
def test_an_iteration_too_many_gives_tensorflows_error(fn, message):
    count = {positions: 18, large_caches: 20, picking_from_a_list: 20, list_with_gaps: 16}.get(fn, 10)
    for function in (stock(fn), Optimized(fn)):
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            function(tf.constant(count), whole_numbers((19, 3)))


def test_a_variable_is_updated_without_changing_what_was_read_from_it():
    def history(wrap):
        v, w = tf.Variable(whole_numbers((5, 3))), tf.Variable(whole_numbers((5, 3), seed=1))

        def fn(n, other):
            def step(i, h):
                """TensorFlow does not know that the two handles may be one variable, so the order is spelled out."""
                h = h + v.assign_add(h % 3)
                with tf.control_dependencies([h]):
                    return h - other.assign(-other)

            before = v.read_value()
            with tf.control_dependencies([before]):
                return before, repeat(n, step, before, parallel_iterations=1)

        function = wrap(fn)
        results = [function(tf.constant(4), other) for other in (w, w, v)]
        return function, [results, v.read_value(), w.read_value()]

    optimized, actual = history(Optimized)
    assert_same(actual, history(stock)[1])
    assert not left_out(optimized)


@pytest.mark.parametrize("shape", [(), (7,), (5, 24)])
def test_normal_numbers_are_tensorflows_to_the_last_bit(shape):
    def fn(n):
        array = tf.TensorArray("float32", n, element_shape=shape)
        return repeat(n, lambda i, array: array.write(i, tf.random.stateless_normal(shape, [i, 3])), array).stack()

    optimized = Optimized(fn)
    assert_same(optimized(tf.constant(500)), stock(fn)(tf.constant(500)))
    assert not left_out(optimized)


@pytest.mark.parametrize("is_refused", [False, True])
def test_a_seeded_stream_goes_on_from_call_to_call(is_refused):
    """If the state has another shape than was expected, the shim draws the numbers instead of the loop's code."""

    def fn(n, x):
        def step(i, h):
            whole = tf.random.uniform([5], 0, 1000, "int64", seed=1) + tf.cast(
                tf.random.uniform([], 0, 9, "int32"), "int64"
            )
            h = tf.cond((i == 1) & is_refused, lambda: stock_copy(h[None]), lambda: h)
            return tf.maximum(h * 0.5, tf.random.normal([2, 5]) * tf.random.uniform([5], seed=2)) - tf.cast(
                whole % 2, h.dtype
            )

        shapes = (tf.TensorShape([]), tf.TensorShape(None))
        return repeat(n, step, x, parallel_iterations=1, shape_invariants=shapes)

    def calls(function):
        tf.random.set_seed(7)
        return [function(tf.constant(n), tf.zeros((2, 5))) for n in (3, 0, 1, 40)]

    optimized = Optimized(fn)
    assert_same(calls(optimized), calls(stock(fn)))
    assert not any("Random" in op or "Draw" in op for op in left_out(optimized))


def test_a_stream_that_advances_too_little_is_noticed(monkeypatch):
    monkeypatch.setattr(streams, "_STEPS_PER_NUMBER", 1)
    with pytest.raises(AssertionError, match="not equal"):
        test_a_seeded_stream_goes_on_from_call_to_call(False)


def test_unseeded_streams_differ_and_give_all_rows_the_same_numbers():
    def fn(n):
        return repeat(n, lambda i, h: h + tf.random.uniform([2]), tf.zeros((3000, 2)))

    tf.random.set_seed(None)
    first, second = Optimized(fn), Optimized(fn)
    results = [f(tf.constant(9)).numpy() for f in (first, first, second)]
    assert len({x.tobytes() for x in results}) == 3
    assert all((x == x[0]).all() for x in results)


WEIGHT = whole_numbers((3, 3), seed=4, low=-1, high=1)
STEPS = {  # With whether its rows are cut, which is None if they are so only where their number is known.
    "components": (lambda i, h, x: components(i % 3, h) - x, True),
    "a product": (lambda i, h, x: h @ WEIGHT % 5 + x[:, :1], True),
    "each row's sum": (lambda i, h, x: tf.cond(i % 2 == 0, lambda: x - tf.reduce_sum(h, 1, True), lambda: -h), None),
    "each column's maximum": (lambda i, h, x: x - tf.reduce_max(h, 0), False),
    "reversed rows": (lambda i, h, x: x + h[::-1], False),
    "the first row": (lambda i, h, x: h + x[:1] * h[0, 0] % 3, False),
    "each row's number": (lambda i, h, x: h + tf.cast(tf.range(tf.shape(h)[0]), h.dtype)[:, None], False),
    "the number of rows": (lambda i, h, x: h + tf.cast(tf.shape(h)[0], h.dtype), None),
}


@pytest.mark.parametrize("rows", [701, None])
@pytest.mark.parametrize("name", STEPS)
def test_rows_that_never_meet_go_through_the_loop_in_chunks(name, rows):
    step, is_cut = STEPS[name]

    def fn(n, x):
        return repeat(n, lambda i, h: tf.ensure_shape(step(i, h, x), x.shape), x)

    optimized = Optimized(fn, [COUNT, tf.TensorSpec([rows, 3])])
    for n, count in ((5, rows or 32), (0, rows or 33), (4, rows or 5), (2, rows or 1), (3, rows or 2500)):
        arguments = tf.constant(n), whole_numbers((count, 3))
        assert_same(optimized(*arguments), stock(fn)(*arguments))
        assert not optimized.fallbacks
    assert bool(left_out(optimized)) != (bool(rows) if is_cut is None else is_cut)


def test_chunks_read_their_rows_of_a_variable_and_stop_together():
    v, table = tf.Variable(whole_numbers((900, 4))), tf.range(30_000.0) % 3

    def fn(n, x):
        return repeat(n, lambda i, h: tf.maximum(v - h, h - table[i]), x)

    optimized, x = Optimized(fn), whole_numbers((900, 4), seed=2)
    assert_same(optimized(tf.constant(20_000), x), tf.function(fn, jit_compile=True)(tf.constant(20_000), x))
    assert not left_out(optimized)
    with pytest.raises(tf.errors.InvalidArgumentError, match="slice index 30000 of dimension 0 out of bounds"):
        optimized(tf.constant(30_001), x)


def test_a_small_loop_is_inlined_at_any_precision():
    optimized = Optimized(lambda n, x: repeat(n, lambda i, h: h @ WEIGHT - x, x), precision="int8")
    optimized(tf.constant(2), whole_numbers((4, 3)))
    assert not left_out(optimized)


def test_an_adaptive_solver():
    tfp = pytest.importorskip("tensorflow_probability")

    def fn(y):
        return tfp.math.ode.DormandPrince().solve(lambda t, y: tf.sin(t) - y[::-1] * y, 0.0, y, [0.5, 1.0, 2.0]).states

    optimized, y = Optimized(fn), tf.abs(real_numbers((5,)))
    assert_same(optimized(y), stock(fn)(y), 1e-4)
    assert not left_out(optimized)
