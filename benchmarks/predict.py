"""Keras inference, from one row of a tiny model to large batches."""

from __future__ import annotations

import functools

import keras
import numpy as np

from benchmarks import timing
from benchmarks.forms import KERAS_INFERENCE, KERAS_TRAINING, called_as, keras_workload
from benchmarks.suite import VS_STOCK, Row, Suite

LARGE_BATCHES = 16


def measure(name: str, kind: str, seconds: float) -> Row:
    calls = {}
    for form in ("stock", "ours"):
        model, batch = (_tiny(), 32) if name == "tiny" else keras_workload(name, form)
        batch *= 1 if name in KERAS_INFERENCE else 4
        rows = LARGE_BATCHES * batch if kind == "large" else 1
        x = np.random.default_rng(0).standard_normal((rows, *model.input_shape[1:]), "float32")
        predict = functools.partial(model.predict, batch_size=batch, verbose=0)
        calls[form] = called_as(form, model.predict_on_batch if kind == "on_batch" else predict, x)
    np.testing.assert_allclose(calls["ours"](), calls["stock"](), rtol=1e-3, atol=1e-4)
    return timing.interleaved(calls, seconds, min_rounds=3)


def _tiny() -> keras.Model:
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((4,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(1, "sigmoid")])


SUITE = Suite(
    "Milliseconds a call. `single` is `predict` on one row, `on_batch` is `predict_on_batch` on one row, and `large` "
    f"is `predict` on {LARGE_BATCHES} batches, each four times the training batch or else the workload's own.",
    {
        f"{name} {kind}": functools.partial(measure, name, kind)
        for kind in ("single", "on_batch", "large")
        for name in ("tiny", *KERAS_TRAINING, *KERAS_INFERENCE)
        if kind != "single" or name not in KERAS_INFERENCE
    },
    ratios=(VS_STOCK,),
    groups=("single,on_batch", "large"),
    seconds=1.5,
)
