"""Solves Burgers' equation with a physics-informed network, and times its step beside stock TensorFlow and XLA.

    u_t + u u_x = viscosity u_xx,   u(x, 0) = -sin(pi x),   u(-1, t) = u(1, t) = 0

The loss holds u_xx, so its gradient takes third derivatives of the activation.
"""

from __future__ import annotations

import math
import statistics
import time
from typing import Callable

import numpy as np
import tensorflow as tf
from absl import app, flags
from matplotlib.figure import Figure
from tqdm import trange

import tf_ipu_ops as ipu
from tf_ipu_ops import addons

keras = tf.keras

STEPS = flags.DEFINE_integer("steps", 6000, "Training steps.", lower_bound=1)
POINTS = flags.DEFINE_integer("points", 2500, "Random points at which each step tests the equation.", lower_bound=2)
WIDTH = flags.DEFINE_integer("width", 32, "Units in each hidden layer.", lower_bound=1)
DEPTH = flags.DEFINE_integer("depth", 4, "Hidden layers.", lower_bound=1)
VISCOSITY = flags.DEFINE_float("viscosity", 0.01 / math.pi, "Less makes a steeper shock.", lower_bound=0.002)
SEED = flags.DEFINE_integer("seed", 0, "Seeds the weights and the points.")
PLOT = flags.DEFINE_string("plot", "burgers.png", "Where to save the plot.")
TIMED_STEPS = flags.DEFINE_integer("timed_steps", 100, "Steps to time in each form; 0 skips that.", lower_bound=0)


def exact(x: np.ndarray, t: np.ndarray, viscosity: float) -> np.ndarray:
    """The Cole-Hopf solution, by Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(200)
    source = np.pi * (x[..., None] - np.sqrt(4 * viscosity * t)[..., None] * nodes)
    density = weights * np.exp(-np.cos(source) / (2 * np.pi * viscosity))
    return -np.sum(np.sin(source) * density, axis=-1) / np.sum(density, axis=-1)


class Solver:
    """`graphcore` is `ipu_tensorflow_addons.keras`, whose layers and optimizer are used if it is given."""

    def __init__(self, activation: Callable[[tf.Tensor], tf.Tensor], graphcore=None) -> None:
        dense = (graphcore or keras).layers.Dense
        layers = [
            dense(units, activation=function, kernel_initializer=keras.initializers.GlorotNormal(SEED.value + i))
            for i, (units, function) in enumerate([*[(WIDTH.value, activation)] * DEPTH.value, (1, None)])
        ]
        self.network = keras.Sequential([keras.Input((2,)), *layers])
        adam = graphcore.optimizers.AdamIpuOptimizer if graphcore else keras.optimizers.Adam
        self.optimizer = adam(keras.optimizers.schedules.CosineDecay(1e-2, STEPS.value), beta_2=0.99)

    def u(self, x: tf.Tensor, t: tf.Tensor) -> tf.Tensor:
        """Meets the initial and boundary conditions whatever the weights, so the loss is the equation alone."""
        return t * (1 - x * x) * self.network(tf.concat([4 * x, 2 * t - 1], 1)) - (1 - t) * tf.sin(math.pi * x)

    def step(self, x: tf.Tensor, t: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            with tf.GradientTape() as second:
                second.watch(x)
                with tf.GradientTape() as first:
                    first.watch([x, t])
                    u = self.u(x, t)
                u_x, u_t = first.gradient(u, [x, t])
            residual = u_t + u * u_x - VISCOSITY.value * second.gradient(u_x, x)
            loss = tf.reduce_mean(tf.square(residual))
        weights = self.network.trainable_variables
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
        return loss


def sample(random: np.random.Generator) -> tuple[tf.Tensor, ...]:
    """Points (x, t), denser near x = 0, where the shock forms."""
    x, t = random.uniform([-1, 0], 1, (POINTS.value, 2)).astype("float32").T[..., None]
    return tf.constant(x * np.sqrt(np.abs(x))), tf.constant(t)


def milliseconds(steps: dict[str, Callable[..., tf.Tensor]], points: tuple[tf.Tensor, ...]) -> dict[str, float]:
    """Each step's median time. They take turns in bursts, so that a busy machine slows all alike."""
    samples = {name: [] for name in steps}
    for done in range(0, TIMED_STEPS.value, 10):
        for name, step in steps.items():
            step(*points)
            for _ in range(min(10, TIMED_STEPS.value - done)):
                start = time.perf_counter()
                step(*points).numpy()
                samples[name].append((time.perf_counter() - start) * 1e3)
    return {name: statistics.median(times) for name, times in samples.items()}


def plot(x: np.ndarray, t: np.ndarray, learned: np.ndarray, truth: np.ndarray) -> Figure:
    figure = Figure(figsize=(12, 6.5), constrained_layout=True)
    maps, slices = figure.subplots(2, 3)
    fields = {"Exact u(x, t)": truth, "Network": learned, "Network minus exact": learned - truth}
    for axes, (title, field) in zip(maps, fields.items()):
        limit = np.abs(field).max()
        figure.colorbar(axes.pcolormesh(t, x, field, cmap="RdBu_r", vmin=-limit, vmax=limit, shading="auto"), ax=axes)
        axes.set(title=title, xlabel="t", ylabel="x")
    for axes, row in zip(slices, (25, 50, 75)):
        axes.plot(x[row], truth[row], color="0.7", linewidth=4, label="Exact")
        axes.plot(x[row], learned[row], color="C3", linestyle="--", label="Network")
        axes.set(title=f"t = {t[row, 0]:.2f}", xlabel="x", ylabel="u", ylim=(-1.1, 1.1))
    slices[0].legend()
    return figure


def main(argv: list[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected arguments: {argv[1:]}")
    random = np.random.default_rng(SEED.value)
    strategy = ipu.IPUStrategy()
    with strategy.scope():
        solver = Solver(ipu.tanh, addons.load())
    step = tf.function(solver.step)
    train = tf.function(lambda x, t: strategy.run(step, (x, t)))
    progress = trange(STEPS.value, unit="step")
    for i in progress:
        loss = train(*sample(random))
        if i % 100 == 0:
            progress.set_postfix(loss=f"{loss:.2e}")

    x, t = np.meshgrid(np.linspace(-1, 1, 256), np.linspace(0, 1, 101))
    learned = solver.u(*(tf.constant(grid.reshape(-1, 1), "float32") for grid in (x, t))).numpy().reshape(x.shape)
    truth = exact(x, t, VISCOSITY.value)
    print(
        f"Relative L2 error against the exact solution: {np.linalg.norm(learned - truth) / np.linalg.norm(truth):.2e}"
    )
    plot(x, t, learned, truth).savefig(PLOT.value, dpi=110)
    print(f"Saved the plot to {PLOT.value}")

    if TIMED_STEPS.value:
        steps = {
            "tf_ipu_ops": train,
            "stock TensorFlow": tf.function(Solver(tf.tanh).step),
            "XLA": tf.function(Solver(tf.tanh).step, jit_compile=True),
        }
        for name, median in milliseconds(steps, sample(random)).items():
            print(f"{name:16}  {median:7.2f} ms a step")


if __name__ == "__main__":
    app.run(main)
