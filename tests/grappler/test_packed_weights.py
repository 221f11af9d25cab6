"""A weight is packed once, and every way of changing it shows in the next call."""

from __future__ import annotations

import concurrent.futures
import inspect

import numpy as np
import pytest
import tensorflow as tf

from benchmarks import stopwatch
from tests.grappler.harness import Optimized, assert_same, needs_the_pass, real_numbers, whole_numbers
from tf_ipu_ops import grappler

pytestmark = needs_the_pass
keras = tf.keras
SHAPE = (160, 192)
ROWS = tf.constant([3, 100])


def packs(function, *args):
    return any(wave.number < 0 for wave in stopwatch.waves_of(lambda: function(*args))[1])


def assert_shows(change, fn, *args, tolerance=1e-5):
    """`change` is made twice: a variable's first sparse update moves it, and later ones write in place."""
    function = Optimized(fn)
    assert packs(function, *args)
    assert not packs(function, *args)
    for _ in range(2):
        before = function(*args)
        change()
        expected = fn(*args)
        assert np.abs(expected - before).max() > 100 * tolerance * np.abs(expected).max()
        for _ in range(2):
            assert_same(function(*args), expected, tolerance)
            assert function.fallbacks == 0


def weight(seed=0):
    return tf.Variable(whole_numbers(SHAPE, seed=seed))


def dense(w):
    return lambda x: x @ w + 1, whole_numbers((5, SHAPE[0]))


def on_another_thread(call):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(call).result()


def sliced(values):
    return tf.IndexedSlices(values, ROWS, tf.constant(SHAPE))


def rows(w):
    """Read without `sparse_read`, which would itself switch the variable to copying on read."""
    return tf.constant(w.numpy()[ROWS.numpy()])


UPDATES = {
    "assign": lambda w: w.assign(w * 2 + 1),
    "assign an array": lambda w: w.assign(w.numpy() + 1),
    "assign twice": lambda w: [w.assign(w + 1), w.assign(w + 1)],
    "assign_add": lambda w: w.assign_add(tf.ones(SHAPE)),
    "assign_sub": lambda w: w.assign_sub(tf.ones(SHAPE)),
    "scatter_add": lambda w: w.scatter_add(sliced(rows(w) + 9)),
    "scatter_sub": lambda w: w.scatter_sub(sliced(abs(rows(w)) + 9)),
    "scatter_mul": lambda w: w.scatter_mul(sliced(rows(w) * 0 + 3)),
    "scatter_div": lambda w: w.scatter_div(sliced(rows(w) * 0 + 0.25)),
    "scatter_min": lambda w: w.scatter_min(sliced(rows(w) - 9)),
    "scatter_max": lambda w: w.scatter_max(sliced(rows(w) + 9)),
    "scatter_update": lambda w: w.scatter_update(sliced(rows(w) + 9)),
    "batch_scatter_update": lambda w: w.batch_scatter_update(sliced(rows(w) + 9)),
    "scatter_nd_add": lambda w: w.scatter_nd_add(ROWS[:, None], rows(w) + 9),
    "scatter_nd_sub": lambda w: w.scatter_nd_sub(ROWS[:, None], abs(rows(w)) + 9),
    "scatter_nd_min": lambda w: w.scatter_nd_min(ROWS[:, None], rows(w) - 9),
    "scatter_nd_max": lambda w: w.scatter_nd_max(ROWS[:, None], rows(w) + 9),
    "scatter_nd_update": lambda w: w.scatter_nd_update(ROWS[:, None], rows(w) + 9),
    "strided slice": lambda w: w[3:101:97].assign(rows(w) + 9),
    "gather, then assign_add": lambda w: [w.sparse_read(ROWS), w.assign_add(tf.ones(SHAPE))],
    "tf.function": lambda w: tf.function(lambda: w.assign_add(tf.ones(SHAPE)))(),
    "XLA": lambda w: tf.function(lambda: w.assign(w * 2 + 1), jit_compile=True)(),
    "XLA scatter": lambda w: tf.function(lambda x: w.scatter_add(sliced(x)), jit_compile=True)(rows(w) + 9),
    "our kernel": lambda w: grappler.optimize(lambda: w.assign(w * 2 + 1)[0, 0])(),
    "our kernel, after a gather": lambda w: [w.sparse_read(ROWS), UPDATES["our kernel"](w)],
    "another thread": lambda w: on_another_thread(lambda: w.assign_add(tf.ones(SHAPE))),
}


@pytest.mark.parametrize("name", UPDATES)
def test_an_update_shows(name):
    w = weight()
    assert_shows(lambda: UPDATES[name](w), *dense(w))


BORROWERS = {
    "DLPack": lambda array: tf.experimental.dlpack.from_dlpack(array.__dlpack__()),
    "numpy_function": lambda array: tf.function(lambda: tf.numpy_function(array.view, [], tf.float32))(),
}


@pytest.mark.parametrize("name", BORROWERS)
def test_an_array_that_is_filled_and_assigned_again_shows(name):
    w, memory = weight(), np.ones(SHAPE[0] * SHAPE[1] + 16, "float32")
    array = memory[-memory.ctypes.data % 64 // 4 :][: memory.size - 16].reshape(
        SHAPE
    )  # Only aligned memory is borrowed.
    w.assign(BORROWERS[name](array))
    assert_shows(lambda: w.assign(BORROWERS[name](np.add(array, 1, out=array))), *dense(w))


_STATE = ("m", "v", "vhat", "accum", "accum_update", "linear", "ms", "mg", "mom")
_STATE += ("gradient_accumulator", "gradient_squared_accumulator")
_SETTINGS = {"lr_power": -0.5, "l1": 0.0, "l2": 0.0, "global_step": np.int64(1), "indices": ROWS}


@pytest.mark.parametrize(
    "name", [name for name in dir(tf.raw_ops) if name.startswith(("ResourceApply", "ResourceSparseApply"))]
)
def test_a_raw_optimizer_shows(name):
    w, op = weight(), getattr(tf.raw_ops, name)
    state = {key: tf.Variable(tf.fill(SHAPE, 9.0 if key == "ms" else 1.0)) for key in _STATE}
    gradient = tf.ones((2, SHAPE[1]) if "Sparse" in name else SHAPE) * 2
    given = {**_SETTINGS, **{key: x.handle for key, x in state.items()}, "var": w.handle, "lr": 4.0}
    given.update(grad=gradient, delta=gradient)
    needed = [p.name for p in inspect.signature(op).parameters.values() if p.default is p.empty]
    assert_shows(lambda: op(**{key: given.get(key, 0.5) for key in needed}), *dense(w))


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function, grappler.optimize], ids=["eager", "function", "ours"])
@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("name", ["SGD", "Adam"])
def test_a_keras_optimizer_shows(name, is_sparse, wrap):
    model, optimizer = small_model(), getattr(keras.optimizers, name)(1.0)
    optimizer.build(model.trainable_variables)
    gradient = sliced(tf.ones((2, SHAPE[1]))) if is_sparse else tf.ones(SHAPE)

    def step():
        optimizer.apply_gradients([(gradient, model.trainable_variables[0])])

    assert_shows(wrap(step), model, real_numbers((5, SHAPE[0])))


def small_model():
    return keras.Sequential([keras.Input(SHAPE[:1]), keras.layers.Dense(SHAPE[1], "relu")])


def _restore(model, other, folder):
    tf.train.Checkpoint(model).read(tf.train.Checkpoint(other).write(str(folder / "checkpoint"))).assert_consumed()


def _load_weights(model, other, folder):
    other.save_weights(folder / "other.weights.h5")
    model.load_weights(folder / "other.weights.h5")


def _set_weights(model, other, folder):
    model.set_weights(other.get_weights())


@pytest.mark.parametrize("load", [_restore, _load_weights, _set_weights])
def test_loading_shows(load, tmp_path):
    model = small_model()
    assert_shows(lambda: load(model, small_model(), tmp_path), model, real_numbers((5, SHAPE[0])))


@pytest.mark.parametrize("index", range(6), ids=["kernel", "bias", "gamma", "beta", "mean", "variance"])
def test_each_weight_of_a_normalized_convolution_shows(index):
    model = keras.Sequential([keras.Input((8, 8, 32)), keras.layers.Conv2D(96, 3), keras.layers.BatchNormalization()])
    w = model.weights[index]
    assert_shows(lambda: w.assign(w * 2 + 1), lambda x: model(x, training=False), real_numbers((2, 8, 8, 32)))


def test_a_variable_that_copies_on_read_from_the_start():
    w = weight()
    w.sparse_read(ROWS)
    fn, x = dense(w)
    function = Optimized(fn)
    for _ in range(3):
        assert_same(function(x), fn(x))
        UPDATES["scatter_add"](w)


@pytest.mark.parametrize("name", ["assign_add", "scatter_add"])
def test_an_update_of_an_argument_shows(name):
    w = weight()
    assert_shows(lambda: UPDATES[name](w), lambda x, w: x @ w + 1, whole_numbers((5, SHAPE[0])), w)


def test_one_trace_tells_its_variables_apart():
    """Also one that has taken over the addresses of a deleted one."""
    function, x, lasting = Optimized(lambda x, w: x @ w + 1), whole_numbers((5, SHAPE[0])), weight()
    for seed in range(1, 6):
        for w in (lasting, weight(seed), weight(seed + 10)):
            assert_same(function(x, w), x @ w + 1)
        assert_same(function(x, weight(seed + 20)), x @ weight(seed + 20) + 1)
        assert_same(function(x, weight(seed + 30)), x @ weight(seed + 30) + 1)


def test_a_weight_that_changed_before_every_call_is_kept_again_once_it_rests():
    w = weight()
    fn, x = dense(w)
    function = Optimized(fn)
    for _ in range(20):
        w.assign_add(tf.ones(SHAPE))
        assert_same(function(x), fn(x))
    assert not all(packs(function, x) for _ in range(10))
    assert not packs(function, x)


def test_calls_beside_updates_see_whole_weights_and_never_older_ones():
    w, x = tf.Variable(tf.zeros(SHAPE)), tf.ones((5, SHAPE[0]))
    function = grappler.optimize(lambda x: x @ w + 1)
    assert packs(function, x)

    def watch():
        for _ in range(100):
            least = w.numpy()[0, 0]
            (value,) = np.unique(function(x))
            assert value >= least * SHAPE[0] + 1

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        watchers = [pool.submit(watch) for _ in range(2)]
        for _ in range(200):
            w.assign_add(tf.ones(SHAPE))
        for watcher in watchers:
            watcher.result()


def test_traces_and_functions_share_a_packed_copy():
    fn, x = dense(weight())
    first, second = Optimized(fn), Optimized(lambda x: tf.tanh(fn(x)), [tf.TensorSpec((None, SHAPE[0]))])
    assert packs(first, x)
    assert not packs(first, x[:2])
    assert not packs(second, x)
    assert first.report.kernels
    assert second.report.kernels
