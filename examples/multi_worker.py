"""Trains one model on several workers under MultiWorkerMirroredStrategy, with the pass and without, and compares them.

Run alone, it starts its own workers on this machine. Where TF_CONFIG is set, it is one worker of that cluster.
TensorFlow's workers listen on every interface and authenticate nobody, so run it on a network that you trust.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import subprocess
import sys
import time

import numpy as np
import tensorflow as tf
from absl import app, flags

import tf_ipu_ops as ipu

keras = tf.keras

WORKERS = flags.DEFINE_integer("workers", 2, "Workers to start, if TF_CONFIG is not set.", lower_bound=1)
STEPS = flags.DEFINE_integer("steps", 200, "Training steps.", lower_bound=1)
BATCH_SIZE = flags.DEFINE_integer("batch_size", 64, "Samples a step on each worker.", lower_bound=1)
WIDTH = flags.DEFINE_integer("width", 32, "Units in each hidden layer.", lower_bound=1)
SEED = flags.DEFINE_integer("seed", 0, "Seeds the weights and the samples.", lower_bound=0)

FEATURES = 4


def samples(context: tf.distribute.InputContext) -> tf.data.Dataset:
    """Points of a smooth function. Each worker draws its own."""
    random = np.random.default_rng([SEED.value, context.input_pipeline_id])
    x = random.uniform(-1, 1, (STEPS.value, BATCH_SIZE.value, FEATURES)).astype("float32")
    return tf.data.Dataset.from_tensor_slices((x, np.sin(2 * x).sum(axis=-1, keepdims=True)))


def train(strategy: tf.distribute.Strategy) -> tuple[np.ndarray, list[float]]:
    """The final weights as one vector, and the loss at each step."""
    keras.utils.set_random_seed(SEED.value)
    with strategy.scope():
        hidden = [keras.layers.Dense(WIDTH.value, "tanh") for _ in range(2)]
        model = keras.Sequential([keras.Input((FEATURES,)), *hidden, keras.layers.Dense(1)])
        optimizer = keras.optimizers.Adam(1e-2)

    def replica_step(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x) - y)) / strategy.num_replicas_in_sync
        optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables))
        return loss

    @tf.function
    def step(batch: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        return strategy.reduce("sum", strategy.run(replica_step, batch), axis=None)

    losses = [float(step(batch)) for batch in strategy.distribute_datasets_from_function(samples)]
    return np.concatenate([weight.ravel() for weight in model.get_weights()]), losses


def work() -> None:
    tf.get_logger().setLevel("WARNING")
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    stock_weights, _ = train(strategy)
    with ipu.enabled():
        weights, losses = train(strategy)
    kernels = max((len(report.kernels) for report in ipu.reports()), default=0)
    sys.stdout.write(  # One write, so that the workers' lines do not mingle.
        f"worker {strategy.cluster_resolver.task_id}: {kernels} kernels, loss {losses[0]:.4f} -> {losses[-1]:.4f}, "
        f"weights of norm {np.linalg.norm(weights):.6f} within {np.abs(weights - stock_weights).max():.1e} of stock's\n"
    )


def free_addresses(count: int) -> list[str]:
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]


def launch() -> None:
    """Runs the workers until all have finished or one has failed, for which the others would wait."""
    cluster = {"worker": free_addresses(WORKERS.value)}
    with contextlib.ExitStack() as stack:
        workers = []
        for index in range(WORKERS.value):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            worker = subprocess.Popen([sys.executable, *sys.argv], env={**os.environ, "TF_CONFIG": config})
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        while (codes := {worker.poll() for worker in workers}) != {0}:
            if codes - {0, None}:
                sys.exit("A worker failed.")
            time.sleep(0.1)


def main(argv: list[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected arguments: {argv[1:]}")
    if "TF_CONFIG" in os.environ:
        work()
    else:
        launch()


if __name__ == "__main__":
    app.run(main)
