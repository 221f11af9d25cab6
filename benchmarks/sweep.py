"""A dense network over widths and batch sizes, odd ones included, to find where the pass loses."""

from __future__ import annotations

import functools

import keras
import tensorflow as tf

from benchmarks import timing, workloads
from benchmarks.forms import FUNCTION_FORMS
from benchmarks.suite import VS_STOCK, Row, Suite

WIDTHS = (8, 33, 128, 257, 1024)
BATCHES = (1, 7, 100, 1001, 10_000, 100_000)
_MOST_MULTIPLICATIONS_A_LAYER = 1.1e10


def measure(mode: str, width: int, batch: int, seconds: float) -> Row:
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(width, activation) for activation in ("relu", "tanh")]
    model = keras.Sequential([keras.Input((width,)), *hidden, keras.layers.Dense(10)])
    x = tf.Variable(tf.random.normal((batch, width)))
    step = workloads.training_step(model, batch, keras.optimizers.Adam()) if mode == "train" else lambda: model(x)
    return timing.interleaved({form: FUNCTION_FORMS[form](step) for form in ("stock", "ours")}, seconds)


SUITE = Suite(
    "Milliseconds a step of a network with two hidden layers.",
    {
        f"{mode} width={width} batch={batch}": functools.partial(measure, mode, width, batch)
        for mode in ("train", "infer")
        for width in WIDTHS
        for batch in BATCHES
        if width * width * batch <= _MOST_MULTIPLICATIONS_A_LAYER
    },
    ratios=(VS_STOCK,),
    groups=("train", "infer"),
    seconds=0.5,
    publishes_rows=False,
)
