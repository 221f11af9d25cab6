"""What the IPU route and the CPU back end both compute. As a program, it saves the CPU back end's results."""

from __future__ import annotations

import sys

import numpy as np
import tensorflow as tf

import tf_ipu_ops
from tests.ops.reference import CASES
from tf_ipu_ops import formulas, functions, ops

SPECIAL = [0.0, np.inf, -np.inf, np.nan, 1e-30, -1e-30, 20, -20, 88, -88, 89.2, 300, -300, 1e30, -1e30]


def _needs_several_codelets(x):
    """No step has a slope above 1. Steeper ones magnify float32's rounding beyond the tolerance, on any back end."""
    for _ in range(12):
        x = formulas.sin(x) * 0.75 + formulas.tanh(x) * 0.25
    return x


OPS = {
    **{label: case.op for label, case in CASES.items()},
    "user": ops.from_function(lambda x, y: formulas.where(x > y, formulas.exp(-x * x), y / (1 + x * x))),
    "long user": ops.from_function(_needs_several_codelets),
}


def operands(label: str, dtype: str) -> list[np.ndarray]:
    """Every float16 for a unary op, and otherwise a seeded sweep with the special values in all pairs."""
    op, random = OPS[label], np.random.default_rng(0)
    if op.arity == 1 and dtype == "float16":
        arrays = [np.arange(2**16, dtype=np.uint16).view(np.float16)]
    else:
        special = np.meshgrid(*[SPECIAL if op.arity > 1 else [*SPECIAL, 1e-8, -1e-8]] * op.arity)
        sweeps = [[*random.uniform(-1, 1, 300), *random.uniform(-8, 8, 300), *x.ravel()] for x in special]
        with np.errstate(over="ignore"):
            arrays = [np.array(sweep).astype(dtype) for sweep in sweeps]
    return arrays


def derivatives(label: str, *xs: tf.Tensor) -> tf.Tensor:
    """The op, its gradients, and those of the gradients' sum: to third order, or to first in float16."""

    def differentiate(order):
        if order == 0:
            return [[functions.call(OPS[label], xs)]]
        with tf.GradientTape() as tape:
            tape.watch(xs)
            lower = differentiate(order - 1)
        return [*lower, list(tape.gradient(lower[-1], xs, unconnected_gradients="zero"))]

    return tf.stack(tf.nest.flatten(differentiate(1 if xs[0].dtype == tf.float16 else 3)))


def keras_run(strategy) -> dict[str, np.ndarray]:
    """Trains, evaluates and uses a small model from fixed weights, on the five basic ops and GELU."""
    layers, random = tf.keras.layers, np.random.default_rng(0)
    x = random.normal(size=(64, 8)).astype(np.float32)
    data = tf.data.Dataset.from_tensor_slices((x, np.sin(x[:, :1] * x[:, 1:2]))).batch(16, drop_remainder=True)
    with strategy.scope():
        inputs = tf.keras.Input((8,), batch_size=16)
        hidden = tf_ipu_ops.layers.Relu()(layers.Dense(12)(inputs))
        hidden = tf_ipu_ops.layers.Tanh()(layers.Dense(12, tf_ipu_ops.gelu)(hidden))
        hidden = tf_ipu_ops.layers.Pow(exponent=2.0)(layers.Dense(12, tf_ipu_ops.softsign)(hidden))
        model = tf.keras.Model(inputs, layers.Dense(1)(tf_ipu_ops.layers.Reciprocal()(hidden + 1.0)))
        model.set_weights([random.normal(scale=0.4, size=w.shape) for w in model.get_weights()])
        model.compile(tf.keras.optimizers.SGD(0.02), "mse")
        results = {"losses": model.fit(data, epochs=4, shuffle=False, verbose=0).history["loss"]}
        results["evaluation"] = model.evaluate(data, verbose=0)
        results["predictions"] = model.predict(data.map(lambda x, y: x), verbose=0)
        results["weights"] = np.concatenate([w.ravel() for w in model.get_weights()])
    return {name: np.asarray(value) for name, value in results.items()}


def main(path: str) -> None:
    from tf_ipu_ops.custom_ops.cpu import runtime

    if not runtime.available():
        raise RuntimeError("The CPU back end is not available.")
    results = keras_run(tf_ipu_ops.IPUStrategy())
    for label in OPS:
        for dtype in ("float32", "float16"):
            results[f"{label} {dtype}"] = derivatives(label, *map(tf.constant, operands(label, dtype))).numpy()
    (x,) = operands("long user", "float32")
    results["long user float64"] = derivatives("long user", tf.constant(x.astype(np.float64))).numpy()
    np.savez(path, **results)


if __name__ == "__main__":
    main(sys.argv[1])
