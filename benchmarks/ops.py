"""Every op, alone and with its gradient, eager and traced, beside what a user would write without the package."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tf_ipu_ops as ipu
from benchmarks import timing
from benchmarks.suite import VS_BETTER, VS_STOCK, Ratio, Row, Suite
from tf_ipu_ops import ops

SIZES = {"1K": 1_000, "4M": 4_000_000}

# The ops that neither tf.math, tf.nn nor keras.activations has under the same name and defaults.
_WRITTEN_OUT: dict[str, Callable[..., Any]] = {
    "linear": tf.identity,
    "scale": lambda x: x * 2.0,
    "clip": lambda x: tf.clip_by_value(x, -1.0, 1.0),
    "prelu": lambda x, alpha: tf.nn.relu(x) - alpha * tf.nn.relu(-x),
    "threshold": lambda x: keras.activations.threshold(x, 0.0, 0.0),
    "thresholded_relu": lambda x: keras.activations.relu(x, threshold=1.0),
    "shrink": keras.activations.hard_shrink,
    "fmod": tf.math.floormod,  # The same on positive operands, and TruncateMod has no gradient.
}
_PARAMETERS = {"scale": {"factor": 2.0}, "clip": {"min_value": -1.0, "max_value": 1.0}}
_DOMAINS = {
    **dict.fromkeys(("log", "log1p", "sqrt", "rsqrt", "pow", "acosh", "fmod", "mod"), (1.1, 4.0)),
    **dict.fromkeys(("asin", "acos", "atanh"), (-0.99, 0.99)),
}


def stock_form(name: str) -> Callable[..., Any]:
    """TensorFlow's own function where there is one, since Keras's wrappers add to an eager call."""
    return _WRITTEN_OUT.get(name) or next(
        getattr(m, name) for m in (tf.math, tf.nn, keras.activations) if hasattr(m, name)
    )


def is_composite_activation(name: str) -> bool:
    """Whether Keras has `name` as an activation that TensorFlow has no single op for."""
    return hasattr(keras.activations, name) and not hasattr(tf.raw_ops, ops.FUNCTIONS[name].name) and name != "linear"


def with_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    def value_and_gradient(dy: tf.Tensor, *operands: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(operands[0])
            y = function(*operands)
        return [y, tape.gradient(y, operands[0], dy, unconnected_gradients="zero")]

    return value_and_gradient


@functools.lru_cache(maxsize=8)
def uniform(size: int, low: float, high: float, seed: int) -> tf.Tensor:
    return tf.constant(np.random.default_rng(seed).uniform(low, high, size), "float32")


def measure(name: str, gradient: bool, traced: bool, size: int, seconds: float) -> Row:
    args = [uniform(size, *_DOMAINS.get(name, (-4.0, 4.0)), i) for i in range(ops.FUNCTIONS[name].arity)]
    ours = getattr(ipu, name)
    forms = {"stock": stock_form(name), "ours": functools.partial(ours, **_PARAMETERS.get(name, {}))}
    if gradient:
        forms = {form: with_gradient(function) for form, function in forms.items()}
        args = [uniform(size, -4.0, 4.0, 2), *args]
    if traced:  # A plain tf.function: the package's own ops need no pass.
        stock, ours = forms["stock"], forms["ours"]
        forms = {"stock": tf.function(stock, autograph=False), "ours": tf.function(ours, autograph=False)}
        if is_composite_activation(name):
            forms.update({"XLA": tf.function(stock, jit_compile=True), "optimized": ipu.optimize(ours)})
    calls = {form: functools.partial(function, *args) for form, function in forms.items()}
    for got, expected in zip(tf.nest.flatten(calls["ours"]()), tf.nest.flatten(calls["stock"]())):
        np.testing.assert_allclose(got[:100], expected[:100], rtol=1e-3, atol=1e-4, err_msg=name)
    return timing.interleaved(calls, seconds, min_rounds=3)


def _cases() -> dict[str, Callable[[float], Row]]:
    names = dict.fromkeys(op.python_name for op in ops.FUNCTIONS.values())
    cases = {}
    for label, name, gradient, traced in itertools.product(SIZES, names, (False, True), (False, True)):
        words = [name, "gradient" if gradient else "value", "traced" if traced else "eager", label]
        words += ["composite"] * is_composite_activation(name)
        cases[" ".join(words)] = functools.partial(measure, name, gradient, traced, SIZES[label])
    return cases


SUITE = Suite(
    "Milliseconds a call, in float32. A `gradient` row is the value and its gradient for the first operand. A "
    "`composite` activation is one that TensorFlow has no single op for; `optimized` is ours with the pass.",
    _cases(),
    ratios=(VS_STOCK, VS_BETTER, Ratio("optimized vs better", VS_BETTER.rivals, "optimized")),
    groups=(
        "value eager 1K",
        "gradient eager 1K",
        "traced 1K",
        "eager 4M",
        "traced 4M",
        "composite gradient traced 4M",
    ),
    seconds=0.1,
    publishes_rows=False,
)
