"""Solvers, samplers and recurrences over small tensors, beside those of `everyday.LOOPS`."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from benchmarks.workloads import Step


def _normal(*shape: int, dtype: str = "float32") -> tf.Variable:
    return tf.Variable(tf.random.normal(shape, dtype=dtype), trainable=False)


def dormand_prince() -> Step:
    """TensorFlow Probability's adaptive solver, on 64 Lotka-Volterra systems."""
    import tensorflow_probability as tfp

    start, times = _normal(64, 2), tf.linspace(0.5, 20.0, 40)

    def slope(t: tf.Tensor, state: tf.Tensor) -> tf.Tensor:
        prey, hunters = tf.unstack(state, axis=1)
        return tf.stack([1.5 * prey - prey * hunters, prey * hunters - 3 * hunters], 1)

    solver = tfp.math.ode.DormandPrince(rtol=1e-5, atol=1e-6)
    return lambda: solver.solve(slope, 0.0, 2 + tf.tanh(start), times).states


def no_u_turn() -> Step:
    """TensorFlow Probability's NUTS, on four chains of a logistic regression."""
    import tensorflow_probability as tfp

    features, start, signs = _normal(200, 10), _normal(4, 10), tf.sign(_normal(200))

    def log_density(w: tf.Tensor) -> tf.Tensor:
        margins = signs * tf.matmul(w, features, transpose_b=True)
        return tf.reduce_sum(tf.math.log_sigmoid(margins), -1) - tf.reduce_sum(w * w, -1) / 2

    kernel = tfp.mcmc.NoUTurnSampler(log_density, 0.05, max_tree_depth=6)
    return lambda: tfp.mcmc.sample_chain(10, start * 0.1, kernel=kernel, trace_fn=None, seed=(1, 2))


def pendulum() -> Step:
    """Leapfrog steps of one scalar system, whose angles are kept."""
    start, count = _normal(), tf.Variable(2000, trainable=False)

    def step() -> tf.Tensor:
        angle, speed, angles = start.read_value(), 0.0, tf.TensorArray("float32", count)
        for i in tf.range(count):
            speed -= 0.01 * tf.sin(angle)
            angle += 0.01 * speed
            angles = angles.write(i, angle)
        return angles.stack()

    return step


def n_body() -> Step:
    start, count = _normal(16, 3), tf.Variable(300, trainable=False)

    def advance(i: tf.Tensor, x: tf.Tensor, v: tf.Tensor) -> tuple[tf.Tensor, ...]:
        gaps = x[None] - x[:, None]
        v += 1e-3 * tf.reduce_sum(gaps * tf.math.rsqrt(tf.reduce_sum(gaps**2, -1, keepdims=True) + 0.1) ** 3, 1)
        return i + 1, x + 1e-3 * v, v

    return lambda: tf.while_loop(lambda i, *_: i < count, advance, (0, start.read_value(), tf.zeros((16, 3))))[1]


def newton() -> Step:
    """Kepler's equation for 256 orbits, by damped steps until all have converged."""
    mean = _normal(256)

    def error(x: tf.Tensor) -> tf.Tensor:
        return x - 0.6 * tf.sin(x) - mean

    def advance(x: tf.Tensor) -> list[tf.Tensor]:
        return [x - 0.05 * error(x) / (1 - 0.6 * tf.cos(x))]

    return lambda: tf.while_loop(lambda x: tf.reduce_max(tf.abs(error(x))) > 1e-4, advance, [tf.zeros(256)])[0]


def conjugate_gradients() -> Step:
    root, target, count = _normal(64, 64), _normal(64), tf.Variable(100, trainable=False)
    matrix = tf.matmul(root, root, transpose_b=True) + tf.eye(64)

    def step() -> tf.Tensor:
        x, r, p = tf.zeros(64), target.read_value(), target.read_value()
        for _ in tf.range(count):
            q, old = tf.linalg.matvec(matrix, p), tf.tensordot(r, r, 1)
            length = old / tf.tensordot(p, q, 1)
            x, r = x + length * p, r - length * q
            p = r + tf.tensordot(r, r, 1) / old * p
        return x

    return step


def discounted_returns() -> Step:
    rewards, ends = _normal(1000, 8), tf.cast(_normal(1000, 8) > 2, "float32")
    return lambda: tf.scan(
        lambda later, x: x[0] + 0.99 * later * (1 - x[1]), (rewards, ends), tf.zeros(8), reverse=True
    )


def scan_gradient() -> Step:
    inputs, weights = _normal(300, 4, 8), _normal(8, 8)

    def step() -> tf.Tensor:
        with tf.GradientTape() as tape:
            tape.watch(weights)
            states = tf.scan(lambda h, x: tf.tanh(h @ weights * 0.2 + x), inputs, tf.zeros((4, 8)))
            loss = tf.reduce_mean(states**2)
        return tape.gradient(loss, weights)

    return step


def map_rows() -> Step:
    rows = _normal(500, 20)
    return lambda: tf.map_fn(lambda x: tf.reduce_logsumexp(x) - tf.reduce_mean(x), rows)


def metropolis() -> Step:
    start, count = _normal(5), tf.Variable(1000, trainable=False)

    def step() -> tf.Tensor:
        x, samples = start.read_value(), tf.TensorArray("float32", count)
        for i in tf.range(count):
            noise = tf.random.stateless_uniform([6], [i, 7])
            proposal = x + noise[:5] - 0.5
            if tf.math.log(noise[5]) < (tf.reduce_sum(x**2) - tf.reduce_sum(proposal**2)) / 2:
                x = proposal
            samples = samples.write(i, x)
        return samples.stack()

    return step


def langevin() -> Step:
    start, count = _normal(10), tf.Variable(1000, trainable=False)

    def advance(i: tf.Tensor, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return i + 1, x - 0.01 * x**3 + 0.1 * tf.random.stateless_normal([10], [i, 1])

    return lambda: tf.while_loop(lambda i, _: i < count, advance, (0, start.read_value()))[1]


def oscillators() -> Step:
    """Midpoint steps of 5,000 Van der Pol systems."""
    start, count = _normal(5000, 2), tf.Variable(200, trainable=False)

    def slope(state: tf.Tensor) -> tf.Tensor:
        x, v = tf.unstack(state, axis=1)
        return tf.stack([v, (1 - x * x) * v - x], 1)

    def advance(i: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return i + 1, y + 0.01 * slope(y + 0.005 * slope(y))

    return lambda: tf.while_loop(lambda i, _: i < count, advance, (0, start.read_value()))[1]


def mandelbrot() -> Step:
    real, imaginary = map(tf.Variable, tf.meshgrid(tf.linspace(-2.0, 1, 192), tf.linspace(-1.0, 1, 128)))
    count = tf.Variable(200, trainable=False)

    def step() -> tf.Tensor:
        x, y, steps = tf.zeros_like(real), tf.zeros_like(real), tf.zeros(real.shape, "int32")
        for _ in tf.range(count):
            is_inside = x * x + y * y < 4
            x, y = tf.where(is_inside, x * x - y * y + real, x), tf.where(is_inside, 2 * x * y + imaginary, y)
            steps += tf.cast(is_inside, "int32")
        return steps

    return step


def kalman_filter() -> Step:
    """Position and velocity in a plane, from 500 noisy positions."""
    seen = _normal(500, 2, 1)
    move, sense = tf.constant(np.eye(4) + 0.1 * np.eye(4, k=2), "float32"), tf.eye(2, 4)

    def update(state: tuple[tf.Tensor, tf.Tensor], z: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        x, p = move @ state[0], move @ state[1] @ tf.transpose(move) + 0.01 * tf.eye(4)
        gain = p @ tf.transpose(sense) @ tf.linalg.inv(sense @ p @ tf.transpose(sense) + tf.eye(2))
        return x + gain @ (z - sense @ x), p - gain @ sense @ p

    return lambda: tf.scan(update, seen, (tf.zeros((4, 1)), tf.eye(4)))[0]


def viterbi() -> Step:
    scores, moves = _normal(400, 12), _normal(12, 12)

    def step() -> tf.Tensor:
        best, origins = scores[0], tf.TensorArray("int32", 399)
        for t in tf.range(1, 400):
            paths = best[:, None] + moves
            best, origins = tf.reduce_max(paths, 0) + scores[t], origins.write(t - 1, tf.argmax(paths, 0, "int32"))
        return tf.scan(lambda state, row: row[state], origins.stack(), tf.argmax(best, 0, "int32"), reverse=True)

    return step


def beam_search() -> Step:
    table, cell, out, length = _normal(500, 64), _normal(64, 64), _normal(64, 500), tf.Variable(50, trainable=False)

    def step() -> tf.Tensor:
        words, state, totals = tf.zeros(4, "int32"), tf.zeros((4, 64)), tf.constant([0.0, -1e9, -1e9, -1e9])
        history = tf.zeros((50, 4), "int32")
        for t in tf.range(length):
            state = tf.tanh(tf.gather(table, words) + state @ cell / 16)
            totals, best = tf.math.top_k(tf.reshape(totals[:, None] + tf.nn.log_softmax(state @ out), [-1]), 4)
            words, state = best % 500, tf.gather(state, best // 500)
            history = tf.tensor_scatter_nd_update(tf.gather(history, best // 500, axis=1), [[t]], [words])
        return history

    return step


def collatz() -> Step:
    """Nested loops and a branch, all of scalars."""
    count = tf.Variable(300, trainable=False)

    def step() -> tf.Tensor:
        total = 0
        for n in tf.range(1, count):
            while n != 1:
                n = n // 2 if n % 2 == 0 else 3 * n + 1
                total += 1
        return total

    return step


def gradient_descent() -> Step:
    """A loop that trains a variable."""
    x, y, w, count = _normal(100, 5), _normal(100), tf.Variable(tf.zeros(5)), tf.Variable(500, trainable=False)

    def step() -> tf.Tensor:
        w.assign(tf.zeros(5))
        for _ in tf.range(count):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((tf.linalg.matvec(x, w) - y) ** 2)
            w.assign_sub(0.01 * tape.gradient(loss, w))
        return w.read_value()

    return step


_SOLVERS = (dormand_prince, pendulum, n_body, newton, conjugate_gradients, mandelbrot, collatz, gradient_descent)
_SEQUENCES = (discounted_returns, scan_gradient, map_rows, kalman_filter, viterbi, beam_search)
WORKLOADS = {f.__name__: f for f in (*_SOLVERS, oscillators, no_u_turn, metropolis, langevin, *_SEQUENCES)}
