"""Prints the cycles of the five basic ops and of one model, beside stock ops. It needs the Poplar SDK's profiler.

Each figure is a whole execution, with its transfers, so only the differences within a row tell of the ops.
"""

from __future__ import annotations

import functools
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
from tabulate import tabulate

import tf_ipu_ops as ours

REPEATS = 20
SHAPE = (64, 256)  # It fits the IPU Model's 8 tiles.

OPS = {
    "relu": (ours.relu, tf.nn.relu),
    "tanh": (ours.tanh, tf.tanh),
    "pow": (lambda x: ours.pow(x, 2.5), lambda x: tf.pow(x, 2.5)),
    "softsign": (ours.softsign, tf.nn.softsign),
    "reciprocal": (ours.reciprocal, tf.math.reciprocal),
}


def repeated(op, dtype):
    """A loop over `op` and its gradient, on values that stay near 1, and its argument."""

    def loop(x):
        def body(x):
            y = op(x)
            return [1 + 0.01 * (y * tf.gradients(y, x, x)[0])]

        return tf.while_loop(lambda _: True, body, [x], maximum_iterations=REPEATS)[0]

    return loop, tf.constant(np.random.default_rng(0).uniform(0.5, 0.6, SHAPE).astype(dtype))


def training(ops, dtype):
    """Steps of gradient descent on a perceptron with each of `ops` after a layer, and its inputs."""
    random = np.random.default_rng(0)
    start = [random.normal(scale=0.02, size=(64, 64)).astype(dtype) for _ in ops]

    def loop(x):
        def body(*weights):
            y = x
            for op, weight in zip(ops, weights):
                y = op(tf.square(y @ weight) + 0.5)
            gradients = tf.gradients(tf.reduce_mean(tf.square(y - x)), weights)
            return [weight - 0.01 * gradient for weight, gradient in zip(weights, gradients)]

        return tf.stack(tf.while_loop(lambda *_: True, body, [*map(tf.constant, start)], maximum_iterations=REPEATS))

    return loop, tf.constant(random.normal(size=(64, 64)).astype(dtype))


def workloads():
    """For each row of the table, what makes the package's workload and the stock one."""
    for dtype in ("float32", "float16"):
        for name, pair in OPS.items():
            yield f"{name} and its gradient, {dtype}", [functools.partial(repeated, op, dtype) for op in pair]
        yield f"training a perceptron, {dtype}", [functools.partial(training, ops, dtype) for ops in zip(*OPS.values())]


def run(workload, with_pass):
    from tensorflow.python import ipu

    fn, x = workload()
    strategy = ours.IPUStrategy(require_ipu=True) if with_pass else ipu.ipu_strategy.IPUStrategy()
    return strategy.run(tf.function(fn, jit_compile=True, autograph=False), [x]).numpy()


def cycles(workload, with_pass):
    import pva
    from tensorflow.python import ipu

    with tempfile.TemporaryDirectory() as directory:
        config = ipu.config.IPUConfig()
        config.auto_select_ipus = 1
        config.compilation_poplar_options = {
            "autoReport.directory": directory,
            "autoReport.outputGraphProfile": "true",
            "autoReport.outputExecutionProfile": "true",
        }
        config.configure_ipu_system()
        run(workload, with_pass)
        ipu.config.reset_ipu_configuration()  # Ends the engine, which completes its profile.
        profile = max(Path(directory).glob("tf_report_*/*.pop"), key=lambda path: path.stat().st_mtime)
        return pva.openReport(str(profile)).execution.totalCycles.total


def main():
    rows = []
    for label, (package, stock) in workloads():
        counts = cycles(package, with_pass=True), cycles(stock, with_pass=False)
        rows.append([label, *counts, f"{counts[1] / counts[0]:.2f}"])
    print(tabulate(rows, [f"cycles for {REPEATS} iterations", "tf_ipu_ops", "stock", "stock / tf_ipu_ops"]))


if __name__ == "__main__":
    main()
