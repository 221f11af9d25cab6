"""A function that is called directly behaves as TensorFlow's does."""

from __future__ import annotations

import collections
import copy
import gc
import logging
import weakref

import numpy as np
import pytest
import tensorflow as tf

import tf_ipu_ops as ipu
from tf_ipu_ops import compat

pytestmark = pytest.mark.skipif(not compat.HAS_FUNCTION_TYPES, reason="This TensorFlow's functions are left alone.")

A, B, C = (tf.constant([value, 1.0]) for value in (2.0, 3.0, 5.0))
U, V = tf.Variable([7.0, 1.0]), tf.Variable([11.0, 1.0])
Pair = collections.namedtuple("Pair", "second first")


def weighted(x, z=0.0, y=C, *rest, scale=1, **named):
    """Tells its arguments apart by position and by name."""
    values = [x, y, z, *rest, *(named[name] for name in sorted(named))]
    terms = [tf.reduce_sum(tf.cast(leaf, "float32")) for leaf in tf.nest.flatten(values)]
    return {"sum": scale * sum(term * 10**place for place, term in enumerate(terms)), "rest": (None, [len(terms)])}


CALLS = [
    ((A, B, C), {}),
    ((A, A, A), {}),
    ((B, A, C), {}),
    ((A,), {}),
    ((A,), {"y": B, "z": C}),
    ((A,), {"z": B, "y": C}),
    ((), {"q": A, "y": B, "p": C, "x": A * 4, "scale": B[0]}),
    ((A, 1, B), {}),
    ((A, 2, B), {}),
    ((A, 2, B), {"scale": 3}),
    ((A, float("nan"), B), {}),
    (({"b": A, "a": B}, [C], (A,)), {}),
    (({"a": A, "b": B}, [C], (A,)), {}),
    ((Pair(A, B), collections.OrderedDict(b=A, a=C), B), {}),
    ((np.arange(3), np.float64(2), np.ones((2, 2), "float32").T), {}),
    ((np.arange(3) + 1, np.float64(4), np.eye(2, dtype="float32")), {}),
    ((U, V, A), {}),
    ((V, U, A), {}),
    ((U, U, A), {}),
    ((tf.ragged.constant([[1.0], [2.0, 3.0]]), A, B), {}),
]


@pytest.fixture
def matched(monkeypatch):
    """The functions that go through TensorFlow's matching of arguments."""
    functions, stock = [], compat.Function._call
    monkeypatch.setattr(compat.Function, "_call", lambda f, *a, **k: functions.append(f) or stock(f, *a, **k))
    return functions


def test_results_and_traces_are_those_of_tf_function():
    ours, stock = ipu.optimize(weighted), tf.function(weighted)
    for args, kwargs in CALLS * 3:
        np.testing.assert_equal(
            *(tf.nest.map_structure(np.array, function(*args, **kwargs)) for function in (ours, stock))
        )
        assert ours.experimental_get_tracing_count() == stock.experimental_get_tracing_count()


@pytest.mark.parametrize("args", [(A, B), (np.ones(2, "float32"), 2.0), ([A, B], np.float32(1)), (U, V)])
def test_only_the_first_call_is_matched(args, matched):
    function = ipu.optimize(lambda x, y: tf.multiply(x, y))
    for _ in range(3):
        np.testing.assert_array_equal(function(*args), tf.multiply(*args))
    assert len(matched) == 1


def test_a_method_is_called_directly_too(matched):
    class Scale(tf.Module):
        @ipu.optimize
        def apply(self, x):
            return x * U

    scale = Scale()
    assert [scale.apply(x).numpy()[0] for x in (A, B, C)] == [14, 21, 35]
    assert len(matched) == 1


def test_an_input_signature_converts_and_refuses_on_every_call(matched):
    function = ipu.optimize(lambda x, n: x * n, input_signature=[tf.TensorSpec([None]), tf.TensorSpec([])])
    assert [function(np.array([1.0, n]), float(n)).numpy().tolist() for n in (2, 3)] == [[2, 4], [3, 9]]
    assert len(matched) == 1
    assert [function([x], 2).numpy().tolist() for x in (1.0, 4.0)] == [[2], [8]]
    for _ in range(2):
        with pytest.raises(TypeError, match="Binding inputs"):
            function(np.ones((2, 2)), 1.0)


@pytest.mark.parametrize("size", [64, 1 << 16])
@pytest.mark.parametrize("offset", [0, 4])
def test_a_result_does_not_share_memory_with_an_array(size, offset):
    function = ipu.optimize(lambda x: x)
    memory = np.zeros(size + 32, "float32")
    start = -memory.ctypes.data % 64 // 4 + offset  # TensorFlow borrows only aligned memory.
    results = [function(memory[start : start + size]) for _ in range(2)]
    memory += 1
    assert not np.any(results)


def test_tapes_and_accumulators_see_later_calls():
    function = ipu.optimize(lambda x: x * x * U)
    function(A), function(A)
    with tf.GradientTape() as tape:
        tape.watch(A)
        y = function(A)
    assert [gradient.numpy()[0] for gradient in tape.gradient(y, [A, U])] == [28, 4]
    with tf.autodiff.ForwardAccumulator(A, tf.ones(2)) as accumulator:
        y = function(A)
    assert accumulator.jvp(y).numpy()[0] == 28


def test_a_later_call_fails_with_the_place_of_the_fault():
    def lookup(index):
        return tf.gather(A, index)

    function = ipu.optimize(lookup)
    function(tf.constant(0))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"(?s)in lookup.*indices = 9 is not in"):
        function(tf.constant(9))


def test_running_functions_eagerly_takes_effect_at_once():
    function = ipu.optimize(lambda: tf.constant(tf.executing_eagerly()))
    assert not function() and not function()
    tf.config.run_functions_eagerly(True)
    try:
        assert function()
    finally:
        tf.config.run_functions_eagerly(False)


def test_a_strategy_s_scope_has_a_trace_of_its_own():
    function = ipu.optimize(lambda: tf.constant(tf.distribute.in_cross_replica_context()))
    assert not function() and not function()
    with tf.distribute.OneDeviceStrategy("CPU:0").scope():
        assert function()


def test_rare_retracing_is_not_warned_of(caplog, monkeypatch):
    monkeypatch.setattr(tf.get_logger(), "propagate", True)
    function = ipu.optimize(lambda x: x + 1)
    with caplog.at_level(logging.WARNING, "tensorflow"):
        for size in range(8):
            for _ in range(5):
                function(tf.ones(size))
        assert "retracing" not in caplog.text
        for size in range(8, 16):
            function(tf.ones(size))
        assert "retracing" in caplog.text


def test_it_can_be_copied_and_is_freed_without_the_collector():
    function = ipu.optimize(lambda x: x + 1)
    assert copy.copy(function)(A).numpy()[0] == function(A).numpy()[0] == function(A).numpy()[0] == 3
    reference = weakref.ref(function)
    gc.disable()
    try:
        del function
        assert reference() is None
    finally:
        gc.enable()


def test_the_first_calls_of_many_functions_are_no_retracing(caplog, monkeypatch):
    monkeypatch.setattr(tf.get_logger(), "propagate", True)
    functions = [eval(f"lambda x: x + {n}") for n in range(12)]
    with caplog.at_level(logging.WARNING, "tensorflow"):
        for function in functions:
            ipu.optimize(function)(tf.ones(3))
    assert "retracing" not in caplog.text


def test_functions_of_one_source_that_are_each_called_often_are_no_retracing(caplog, monkeypatch):
    monkeypatch.setattr(tf.get_logger(), "propagate", True)
    with caplog.at_level(logging.WARNING, "tensorflow"):
        for _ in range(8):
            function = ipu.optimize(lambda x: x + 1)
            for _ in range(5):
                function(A)
    assert "retracing" not in caplog.text


def test_new_shapes_go_straight_to_an_open_trace(matched):
    signature = [tf.TensorSpec([None, 2]), tf.TensorSpec([None])]
    function = ipu.optimize(lambda x, y: tf.reduce_sum(x) + tf.reduce_sum(y), input_signature=signature)
    assert [function(tf.ones((n, 2)), np.ones(n + 1, "float32")) for n in range(5)] == [1, 4, 7, 10, 13]
    assert len(matched) == 1
    for x in (tf.ones((3, 3)), tf.ones(2), tf.ones((3, 2), "int32")):
        with pytest.raises(TypeError, match="Binding inputs"):
            function(x, np.ones(1, "float32"))


def test_new_shapes_take_the_trace_that_tensorflow_would():
    def traced_shape(x):
        return tf.constant(str(x.shape))

    stock = tf.function(traced_shape, reduce_retracing=True)
    ours = ipu.optimize(tf.function(traced_shape, reduce_retracing=True))
    for shape in [(1, 2), (1, 3), (1, 4), (1, 2), (2, 2), (3, 3), (1, 5), (4, 4), (2,), (3,), (1, 2), (4,)] * 2:
        for x in (tf.ones(shape), np.ones(shape, "float32")):
            assert ours(x) == stock(x), shape


def test_a_default_that_is_changed_takes_effect(matched):
    factors, x = [2.0], tf.ones(())
    scaled = tf.function(lambda x, factors=factors: x * factors[0])
    with ipu.enabled():
        assert [float(scaled(x)) for _ in range(3)] == [2, 2, 2]
        assert len(matched) == 1
        factors[0] = 3.0
        assert float(scaled(x)) == 3


def test_a_default_variable_is_not_taken_for_an_argument():
    own, other = tf.Variable(2.0), tf.Variable(5.0)
    product = tf.function(lambda a, b=own: a * b)
    with ipu.enabled():
        assert [float(product(a)) for a in (own, own, other, other, own)] == [4, 4, 10, 10, 4]
