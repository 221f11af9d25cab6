"""Things that could hang or crash a process. `python -m tests.scenarios NAME[,NAME...] [COUNT]` does them."""

from __future__ import annotations

import atexit
import concurrent.futures
import contextlib
import ctypes
import gc
import itertools
import multiprocessing
import signal
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import tf_ipu_ops as ipu
from tf_ipu_ops.compiler import jit
from tf_ipu_ops.custom_ops.cpu import runtime
from tf_ipu_ops.grappler import pipeline

X = np.linspace(-2, 2, 512 * 256, dtype="float32").reshape(512, 256)
"""Large enough for a kernel to use several threads."""


def run(names, limit=240):
    """Does scenarios in a new process, which must reach its end and exit cleanly within `limit` seconds."""
    command = [sys.executable, "-X", "faulthandler", "-m", __name__, names]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=limit)
    assert result.returncode == 0 and "finished" in result.stdout, result.stderr[-4000:]
    assert "Traceback" not in result.stderr, result.stderr[-4000:]


def chain(x):
    return tf.tanh(x * 0.5) * x + 1.0


def check(result, x=X):
    np.testing.assert_allclose(result, np.tanh(x * 0.5) * x + 1.0, rtol=1e-5)


def new_function():
    return tf.function(lambda x: chain(x), autograph=False)


@contextlib.contextmanager
def uses_kernels(functions=1):
    before = {id(report): report for report in ipu.reports()}
    yield
    assert sum(bool(report.kernels) for report in ipu.reports() if id(report) not in before) >= functions
    assert runtime.fallback_runs() == 0


def first_call():
    with uses_kernels():
        check(new_function()(X))


def during_the_pass(action):
    """A context in which the pass starts by calling `action`."""
    return mock.patch.object(pipeline, "PASSES", (lambda *_: action(), *pipeline.PASSES))


def at_once(*jobs):
    barrier = threading.Barrier(len(jobs))
    with concurrent.futures.ThreadPoolExecutor(len(jobs)) as pool:
        list(pool.map(lambda job: (barrier.wait(), job()), jobs))


def concurrent_first_calls():
    """The threads also race to load the shim, and to update two variables in opposite orders."""
    ipu.disable()
    shared = ipu.optimize(chain)
    with uses_kernels(4):
        at_once(
            *[lambda: check(shared(X))] * 3,
            *[lambda: check(ipu.optimize(chain)(X))] * 3,
            lambda: check(ipu.tanh(X * 0.5) * X + 1.0),
            lambda: ipu.explain(chain, X).kernels[0],
        )

    def count(first, second):
        @ipu.optimize
        def step():
            first.assign_add(tf.ones_like(X))
            second.assign_add(first * 0.0 + 1.0)

        for _ in range(100):
            step()

    a, b = tf.Variable(0 * X), tf.Variable(0 * X)
    with uses_kernels(4):
        at_once(*[lambda: count(a, b), lambda: count(b, a)] * 2)
    assert np.all(a == 400) and np.all(b == 400)


def data_pipelines():
    ipu.enable()
    optimized, in_generator = ipu.optimize(chain), new_function()
    source = tf.data.Dataset.from_tensors(X).repeat(8)
    spec = tf.TensorSpec(X.shape)
    for dataset in (
        source.map(lambda x: ipu.tanh(x * 0.5) * x + 1.0, num_parallel_calls=4),
        source.map(optimized, num_parallel_calls=tf.data.AUTOTUNE),
        source.interleave(lambda x: tf.data.Dataset.from_tensors(x).map(optimized), 2, num_parallel_calls=2),
        source.map(lambda x: tf.py_function(optimized, [x], tf.float32), num_parallel_calls=4),
        tf.data.Dataset.from_generator(lambda: (in_generator(X) for _ in range(8)), output_signature=spec),
    ):
        next(iter(dataset.prefetch(4)))  # Dropped with work in flight.
        check(np.stack(list(dataset.prefetch(2))), np.stack([X] * 8))

    @tf.function
    def total(dataset):
        result = tf.zeros_like(X)
        for x in iter(dataset):
            result += chain(x) / 8
        return result

    with uses_kernels():
        check(total(source.prefetch(2)))


def python_functions():
    ipu.enable()
    for call in (tf.py_function, tf.numpy_function):
        inner = new_function()
        with uses_kernels(2):
            outer = tf.function(lambda x, call=call, inner=inner: call(inner, [tf.abs(x) * 2.0 - 1.0], tf.float32))
            check(outer(X), abs(X) * 2 - 1)

    def fail(x):
        raise ValueError("from Python")

    with pytest.raises(tf.errors.InvalidArgumentError, match="from Python"):
        tf.function(lambda x: tf.py_function(fail, [chain(x)], tf.float32))(X)
    first_call()


def interrupts():
    def interrupt():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    start = threading.Thread.start
    interrupted_start = mock.patch.object(threading.Thread, "start", lambda thread: (start(thread), interrupt()))
    with interrupted_start, pytest.raises(KeyboardInterrupt):
        ipu.enable()
    ipu.enable()

    function = new_function()
    with during_the_pass(interrupt), pytest.raises(KeyboardInterrupt):
        function(X)
    for delay in (0.01, 0.02, 0.05):
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(delay, interrupt).start()
            while True:
                function(X)
        check(function(X))
    at_once(*[first_call] * 6)


def finalizers():
    """Garbage whose finalizer waits for a lock that the caller holds, or calls a new function."""
    ipu.enable()
    lock, called = threading.RLock(), []

    class Cycle:
        def __init__(self):
            self.itself = self

        def __del__(self):
            with lock:
                called.append(new_function()(X))

    with lock, during_the_pass(lambda: called or Cycle()):
        first_call()
    gc.collect()
    while not called:
        time.sleep(0.01)
    check(called[0])

    with during_the_pass(lambda: called.append(new_function()(X))):
        first_call()
    check(called[-1])


def held_interpreter():
    """Native code that holds the GIL until a function has run, which the pass has already started on."""
    ipu.enable()
    started, variable = threading.Event(), tf.Variable(0.0)
    with tempfile.TemporaryDirectory() as folder, pytest.warns(ipu.SlowPathWarning, match="blocked"):
        flag = Path(folder, "ran")
        function = tf.function(lambda x: (tf.io.write_file(str(flag), ""), chain(x))[1])
        rehearsal = threading.Thread(target=ipu.explain, args=(lambda: variable.assign_add(1.0),))

        def hold():
            started.wait()
            rehearsal.start()
            time.sleep(1)
            ctypes.PyDLL(None).system(f"timeout 60 sh -c 'until [ -e {flag} ]; do sleep .1; done'; sleep 2".encode())
            held.append(flag.exists())
            released.set()

        held, released = [], threading.Event()
        with during_the_pass(lambda: (started.set(), released.wait())):
            at_once(hold, lambda: check(function(X)))
        rehearsal.join()
        new_function()(X)  # The pass has warned by the time that it answers this.
    assert held == [True] and variable == 0
    first_call()


def broken_warnings():
    """The pass fails, and so does the report of that."""
    ipu.enable()
    with warnings.catch_warnings(), during_the_pass(lambda: 1 / 0), mock.patch("logging.Logger.handle") as log:
        warnings.simplefilter("always")
        with mock.patch.object(warnings, "showwarning", side_effect=ValueError):
            check(new_function()(X))
        warnings.simplefilter("error", ipu.PassFailedWarning)
        check(new_function()(X))
    assert sum("ZeroDivisionError" in call.args[0].getMessage() for call in log.call_args_list) == 2
    first_call()


def rehearsals():
    """`explain` changes no variable, whatever becomes of the pass."""
    variable = tf.Variable(0.0)
    with mock.patch("tf_ipu_ops.grappler.hook._read", side_effect=RuntimeError), pytest.warns(ipu.PassFailedWarning):
        ipu.explain(lambda: variable.assign_add(1.0))
    assert variable == 0
    tf.config.run_functions_eagerly(True)
    try:
        assert ipu.explain(lambda x: variable.assign_add(tf.reduce_sum(chain(x))), X).kernels
    finally:
        tf.config.run_functions_eagerly(False)
    assert variable == 0


def lite_conversion():
    ipu.enable()
    module = tf.Module()
    module.one = tf.Variable(1.0)
    module.call = ipu.optimize(lambda x: ipu.tanh(x * 0.5) * x + module.one)
    with uses_kernels():
        check(module.call(X))
    concrete = module.call.get_concrete_function(tf.TensorSpec(X.shape))
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(module, folder, concrete)
        for converter in (
            tf.lite.TFLiteConverter.from_saved_model(folder),
            tf.lite.TFLiteConverter.from_concrete_functions([concrete], module),
        ):
            interpreter = tf.lite.Interpreter(model_content=converter.convert())
            check(*interpreter.get_signature_runner()(x=X).values())
    first_call()


def in_child(job):
    child = multiprocessing.get_context("fork").Process(target=job)
    child.start()
    child.join(100)
    child.kill()
    assert child.exitcode == 0


def forks():
    """TensorFlow's thread pools do not survive a fork, so only a child forked before any op can call functions."""
    tf.config.threading.set_intra_op_parallelism_threads(2)
    ipu.enable()
    in_child(first_call)

    def eager_op():
        assert gc.isenabled()
        np.testing.assert_allclose(ipu.softsign(X), X / (1 + abs(X)), rtol=1e-6)

    def linger():
        busy.set()
        time.sleep(0.5)

    def compile_slowly():
        with jit._lock:
            linger()

    busy = threading.Event()
    for work in (first_call, compile_slowly):
        busy.clear()
        with during_the_pass(linger):
            thread = threading.Thread(target=work)
            thread.start()
            busy.wait()
            in_child(eager_op)
            thread.join()
    first_call()

    # Nothing empties the child's pool, whose queues hold 1024 jobs each. After that a job runs on its caller.
    x = tf.constant(X)
    in_child(lambda: [ipu.gelu(x).shape for _ in range(3000)])


def exit_with_work_in_flight():
    """At exit, one thread runs kernels, one waits for the compiler, and a later exit handler calls a new function."""
    atexit.register(lambda: check(new_function()(X)))
    ipu.enable()
    function, compiling = new_function(), threading.Event()
    function(X)

    def call_forever():
        while True:
            function(X)

    def long_chain(x):
        for i in range(60):
            x = tf.sin(x) + tf.exp(-x * x) * float(i)
        return x

    def compile_forever(texts, target, load=jit.pieces):
        compiling.set()
        jit.compile_object(max(texts, key=len), target)  # The cache may have it.
        return load(texts, target)

    jit.pieces = compile_forever
    for target in (call_forever, lambda: tf.function(long_chain, autograph=False)(X)):
        threading.Thread(target=target, daemon=True).start()
    compiling.wait()


def resident_megabytes():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 2**20


def growth(action, warm_up, count):
    """Megabytes that `count` calls of `action` add, after `warm_up` calls."""
    sizes = []
    for calls in (warm_up, count):
        for _ in range(calls):
            action()
        sizes.append(resident_megabytes())
    print(f"{sizes[1] - sizes[0]:.2f} MB over {count} calls")
    return sizes[1] - sizes[0]


def training_step():
    weights = tf.Variable(X[:256, :16] / 256)

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(chain(x @ weights))
        weights.assign_sub(0.01 * tape.gradient(loss, weights))
        return loss

    return step


def many_steps(count=2000):
    step, x = ipu.optimize(training_step()), tf.constant(X)
    with uses_kernels():
        assert growth(lambda: (step(x), ipu.relu(x)), 500, count) < 2


def many_retraces(count=100):
    """Each trace has a new size, which needs no new code. The warm-up fills `reports()`."""
    sizes = itertools.count(2)

    def retrace():
        x = X.ravel()[: next(sizes)]
        with uses_kernels():
            check(ipu.optimize(chain)(x), x)

    assert growth(retrace, 70, count) < min(2 + 0.05 * count, 10)


def mirrored_strategy():
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    x = np.random.default_rng(0).normal(size=(200, 8)).astype("float32")

    def train(activation):
        tf.keras.utils.set_random_seed(0)
        with strategy.scope():
            layers = tf.keras.layers
            hidden = [layers.Dense(16, activation), layers.BatchNormalization()]
            model = tf.keras.Sequential([tf.keras.Input((8,)), *hidden, layers.Dense(1)])
            model.compile("adam", "mse")
        initial = model.get_weights()
        model.fit(x, np.sin(x[:, :1]), batch_size=32, epochs=3, shuffle=False, verbose=0)
        assert all(np.any(a != b) for a, b in zip(initial, model.get_weights()))
        return [strategy.experimental_local_results(weight.value) for weight in model.weights]

    expected = train("tanh")
    ipu.enable()
    for ours, stock in zip(train(ipu.tanh), expected):
        np.testing.assert_allclose(ours, stock, atol=1e-5)
    nodes = ipu.reports()[-1].graph_def.node
    assert {node.device[-5:] for node in nodes if node.op == "IpuStatefulKernel"} == {"CPU:0", "CPU:1"}
    assert runtime.fallback_runs() == 0


if __name__ == "__main__":
    warnings.showwarning = lambda message, *_: print(message, file=sys.stderr)
    for name in sys.argv[1].split(","):
        globals()[name](*map(int, sys.argv[2:]))
    print("finished")
