"""A function that is one kernel is run without its captures being handed over, and behaves as TensorFlow's does."""

from __future__ import annotations

import concurrent.futures
import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import cancellation, context
from tensorflow.python.framework import op_callbacks

import tf_ipu_ops as ipu
from tf_ipu_ops import compat, direct_call, switch
from tf_ipu_ops.custom_ops.cpu import runtime

pytestmark = pytest.mark.skipif(not runtime.available(), reason="It needs the shim.")

RANDOM = np.random.default_rng(0)
X = tf.constant(RANDOM.integers(-3, 4, (16, 64)), "float32")


def weights(*shape):
    """Small whole numbers, so that every order of summing gives the same."""
    return RANDOM.integers(-3, 4, shape).astype("float32")


class Dense(tf.Module):
    def __init__(self):
        self.w, self.b = tf.Variable(weights(64, 96)), tf.Variable(weights(96))

    def __call__(self, x):
        return tf.nn.relu(x @ self.w + self.b)


@pytest.fixture
def ordinary(monkeypatch):
    """The names of the functions that go through TensorFlow's executor."""
    names, stock = [], context.Context.call_function
    monkeypatch.setattr(context.Context, "call_function", lambda ctx, *a: names.append(a[0]) or stock(ctx, *a))
    return names


@pytest.fixture
def warm(ordinary):
    """Calls a function until it takes the shortcut, which it must."""

    def warm(function, *args, **kwargs):
        for _ in range(3):
            ordinary.clear()
            function(*args, **kwargs)
        assert not ordinary
        return function

    return warm


def restore(variable, value, folder):
    path = tf.train.Checkpoint(v=tf.Variable(value)).write(str(folder / "checkpoint"))
    tf.train.Checkpoint(v=variable).read(path).assert_consumed()


CHANGES = {
    "assign": lambda v, _: v.assign(weights(64, 96)),
    "assign_add": lambda v, _: v.assign_add(weights(64, 96)),
    "slice": lambda v, _: v[3].assign(weights(96)),
    "scatter": lambda v, _: v.scatter_add(tf.IndexedSlices(weights(2, 96), [1, 5])),
    "scatter_nd": lambda v, _: v.scatter_nd_add([[2, 3]], [9.0]),
    "apply": lambda v, _: tf.raw_ops.ResourceApplyGradientDescent(var=v.handle, alpha=1.0, delta=weights(64, 96)),
    "function": lambda v, _: tf.function(lambda: v.assign_sub(tf.sign(v)))(),
    "kernel": lambda v, _: ipu.optimize(lambda: v.assign(v * 2 + 1))(),
    "checkpoint": lambda v, folder: restore(v, weights(64, 96), folder),
    "destroy": lambda v, _: (tf.raw_ops.DestroyResourceOp(resource=v.handle), v.assign(weights(64, 96))),
}


@pytest.mark.parametrize("change", CHANGES)
def test_every_change_of_a_variable_shows_in_the_next_call(change, warm, ordinary, tmp_path):
    model = Dense()
    function = warm(ipu.optimize(model), X)
    for _ in range(3):
        before = function(X)
        CHANGES[change](model.w, tmp_path)
        ordinary.clear()
        after = function(X)
        assert not ordinary and np.any(after != before)
        np.testing.assert_array_equal(after, model(X))


def test_a_variable_that_has_a_name_can_be_destroyed_and_made_anew():
    shape = (64,)
    handle = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=shape, shared_name="shortcut")
    function = ipu.optimize(
        lambda x: tf.tanh(x) * tf.ensure_shape(tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32), shape) + 1
    )
    for value in (2.0, 3.0):
        compat.assign_variable(handle, tf.fill(shape, value))
        for _ in range(3):
            np.testing.assert_allclose(function(X), np.tanh(X) * value + 1, atol=1e-5)
        tf.raw_ops.DestroyResourceOp(resource=handle)
        with pytest.raises(tf.errors.FailedPreconditionError):
            function(X)


def test_updates_are_made_once_and_calls_are_counted(warm):
    total = tf.Variable(tf.zeros(64))

    def add(x):
        total.assign_add(tf.reduce_sum(x * x, 0))

    function = warm(ipu.optimize(add), X)
    assert function(X) is None
    np.testing.assert_array_equal(total, 4 * np.sum(X * X, 0))
    assert ipu.reports()[-1].calls == 4


def test_arguments_captures_constants_and_results_keep_their_places(warm):
    captured, constant, v = tf.constant(weights(64, 96)), weights(96, 80), tf.Variable(weights(80))

    def formula(unused, a, b):
        y = (b - a * 2) @ captured
        z = y @ constant + v
        return {"z": z, "y": [y, None, z], "sum": tf.cast(tf.reduce_sum(a), "int32")}

    function = warm(ipu.optimize(formula), X, X * 2, X + 1)
    args = X * 7, X - 1, X * 3
    np.testing.assert_equal(*(tf.nest.map_structure(np.array, f(*args)) for f in (function, formula)))


def test_a_refused_call_falls_back_with_its_error_and_later_ones_return(warm, ordinary):
    table, count = tf.Variable(weights(8, 64)), tf.Variable(0.0)

    def lookup(indices, x):
        y = tf.gather(table, indices) * x
        count.assign_add(tf.reduce_sum(y) * 0 + 1)
        return y

    function = ipu.optimize(lookup, input_signature=[tf.TensorSpec([None], "int32"), tf.TensorSpec([None, 64])])
    good = tf.range(16) % 8
    warm(function, good, X)
    for _ in range(8):
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"(?s)in lookup.*= 8 is not in"):
            function(good + 1, X)
        warm(function, good, X)
    assert count == 27 and ipu.reports()[-1].fallbacks == 8
    for _ in range(3):  # It was made for operands of one size, and these broadcast.
        np.testing.assert_array_equal(function(good, X[:1]), tf.gather(table, good) * X[:1])
    assert count == 30
    ordinary.clear()
    function(good, X)
    assert not ordinary


def test_sizes_may_change_from_call_to_call_and_between_threads(warm):
    model = Dense()
    function = warm(ipu.optimize(model, input_signature=[tf.TensorSpec([None, 64])]), X)
    batches = [tf.constant(weights(rows, 64)) for rows in (1, 700, 16, 16, 33)] * 40
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(function, batches))
    for x, y in zip(batches, results):
        np.testing.assert_array_equal(y, model(x))


def test_threads_lose_no_update(warm):
    total = tf.Variable(tf.zeros((16, 64)))
    function = warm(ipu.optimize(lambda x: tf.reduce_sum(total.assign_add(x * x))), X)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(function, [X] * 400))
    np.testing.assert_array_equal(total, 403 * X * X)


def test_variables_that_are_arguments_are_not_kept():
    function, models = ipu.optimize(lambda x, w, b: tf.nn.relu(x @ w + b)), [Dense(), Dense()]
    for model in models * 3:
        np.testing.assert_array_equal(function(X, model.w, model.b), model(X))


def test_a_seeded_stream_goes_on_and_starts_again():
    def noisy(x):
        return tf.nn.relu(x) * tf.random.uniform(x.shape, seed=1) + 1

    def stream(function):
        tf.random.set_seed(3)
        return [function(X) for _ in range(5)]

    function, expected = ipu.optimize(noisy), stream(tf.function(noisy))
    for _ in range(2):
        np.testing.assert_allclose(stream(function), expected, rtol=1e-6)
    tf.random.set_seed(None)


@pytest.mark.parametrize("kind", ["optimize", "function", "concrete"])
def test_variables_are_freed_with_their_model(kind, warm):
    """A variable's buffer is an array's memory here, so the array tells when it goes."""
    memory = np.ones(64 * 96 + 16, "float32")
    borrowed = memory[-memory.ctypes.data % 64 // 4 :][: 64 * 96].reshape(64, 96)
    model, reference = Dense(), weakref.ref(borrowed)
    model.w.assign(compat.eager_constant(borrowed, None, context.context()))
    del borrowed
    with switch.enabled():
        function = ipu.optimize(model) if kind == "optimize" else tf.function(model.__call__)
        function = warm(function.get_concrete_function(X) if kind == "concrete" else function, X)
    assert reference() is not None
    del function, model
    gc.collect()
    tf.constant(np.ones(3))  # TensorFlow lets go of arrays when it is given the next.
    assert reference() is None


def test_tapes_and_exports_see_the_variables_after_shortcuts(warm, tmp_path):
    model = Dense()
    model.serve = warm(ipu.optimize(model.__call__, input_signature=[tf.TensorSpec([None, 64])]), X)
    with tf.GradientTape(persistent=True) as tape:
        ours, stock = model.serve(X), model(X)
    np.testing.assert_array_equal(tape.gradient(ours, model.w), tape.gradient(stock, model.w))
    tf.saved_model.save(model, str(tmp_path), model.serve)
    with switch.enabled():
        loaded = tf.saved_model.load(str(tmp_path))
        serve, signature = warm(loaded.serve, X), warm(loaded.signatures["serving_default"], x=X)
        for each in (model, loaded):
            each.b.assign_add(tf.ones(96))
        np.testing.assert_array_equal(serve(X), model(X))
        np.testing.assert_array_equal(signature(x=X)["output_0"], model(X))
        with pytest.raises(TypeError):
            signature(y=X)


def test_a_concrete_function_can_be_given_other_captures(warm):
    model, other = Dense(), Dense()
    with switch.enabled():
        concrete = warm(tf.function(lambda x: model(x)).get_concrete_function(X), X)
        concrete.set_external_captures([other.w.handle, other.b.handle])
        np.testing.assert_array_equal(concrete(X), other(X))


def test_op_callbacks_and_cancellation_see_the_function(warm, ordinary, monkeypatch):
    monkeypatch.setattr(compat.execute, "execute", compat.execute.execute)  # A callback changes it for good.
    function, seen = warm(ipu.optimize(Dense()), X), []
    with cancellation.CancellationManagerContext(cancellation.CancellationManager()):
        function(X)
    assert len(ordinary) == 1

    def note(op_type, *_, **__):
        seen.append(str(op_type))

    op_callbacks.add_op_callback(note)
    try:
        function(X)
    finally:
        op_callbacks.remove_op_callback(note)
    assert len(seen) == 1 and "Dense" in seen[0]


def test_keras_s_steps_take_it(ordinary):
    layers = [compat.keras.Input((64,)), compat.keras.layers.Dense(32, "relu"), compat.keras.layers.Dense(1)]
    model, x, y = compat.keras.Sequential(layers), weights(64, 64), weights(64, 1)
    model.compile("sgd", "mse", jit_compile=False)
    with switch.enabled():
        for _ in range(3):
            ordinary.clear()
            model.fit(x, y * 0.01, 16, verbose=0)
            predicted = model.predict_on_batch(x)
    assert not ordinary or not compat.KERAS_3
    np.testing.assert_allclose(predicted, model(x), rtol=1e-4, atol=1e-4)


def test_disable_puts_tensorflow_s_calls_back_and_a_copy_is_its_own():
    function = tf.function(lambda x: -x)
    with switch.enabled():
        assert compat.Function.__call__ is not direct_call.Traces.stock_call
        function(X), function(X)
        other = copy.copy(function)
        other(X)
        assert other.experimental_get_tracing_count() == 1
        assert isinstance(pickle.loads(pickle.dumps(vars(function)["_direct_traces"])), direct_call.Traces)
    assert compat.Function.__call__ is direct_call.Traces.stock_call


def test_its_op_refuses_a_number_that_is_none():
    with pytest.raises(tf.errors.InvalidArgumentError, match="No shortcut"):
        runtime.library().ipu_shortcut([X], -1, [tf.float32])
