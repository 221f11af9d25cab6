"""Keras inference, from one row of a tiny model to large batches."""

from __future__ import annotations

import functools
from collections.abc import Callable

import keras
import numpy as np

from benchmarks import processes
from benchmarks.forms import KERAS_INFERENCE, KERAS_TRAINING, keras_workload
from benchmarks.suite import VS_JAX, VS_STOCK, Row, Suite

LARGE_BATCHES = 16


def make(name: str, kind: str, form: str) -> Callable[[], np.ndarray]:
    model, batch = (_tiny(), 32) if name == "tiny" else keras_workload(name, form)
    batch *= 4
    rows = LARGE_BATCHES * batch if kind == "large" else 1
    x = np.random.default_rng(0).standard_normal((rows, *model.input_shape[1:]), "float32")
    return functools.partial(model.predict, x, batch, verbose=0)


def measure(name: str, kind: str, seconds: float) -> Row:
    makers = {form: functools.partial(make, name, kind, form) for form in processes.FORMS if form != "XLA"}
    row, results = processes.interleaved(makers, seconds, min_rounds=3)
    np.testing.assert_allclose(results["ours"], results["stock"], rtol=1e-3, atol=1e-4)
    return row


def _tiny() -> keras.Model:
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((4,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(1, "sigmoid")])


SUITE = Suite(
    f"Milliseconds a whole call of `predict`. `single` is one row, and `large` is {LARGE_BATCHES} batches, each four "
    "times the training batch.",
    {
        f"{name} {kind}": functools.partial(measure, name, kind)
        for kind in ("single", "large")
        for name in ("tiny", *KERAS_TRAINING, *KERAS_INFERENCE)
        if kind == "single" or name not in KERAS_INFERENCE
    },
    ratios=(VS_STOCK, VS_JAX),
    groups=("single", "large"),
    seconds=1.5,
)
