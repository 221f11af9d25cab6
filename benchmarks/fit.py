"""How much of a step's gain is left in a whole call of `fit`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from benchmarks import processes, workloads
from benchmarks.forms import KERAS_INFERENCE, KERAS_TRAINING, keras_workload, seeded_step
from benchmarks.suite import VS_BETTER, VS_JAX, VS_STOCK, Ratio, Row, Suite

BATCHES = 10
_STEP_GAIN = Ratio("step vs stock", ("stock step",), "ours step")


def make_call(name: str, form: str) -> Callable[[], Any]:
    if name not in (*KERAS_TRAINING, *KERAS_INFERENCE):
        return _fit_with_own_step(name, form)
    model, batch = keras_workload(name, form)
    x = np.random.default_rng(0).standard_normal((BATCHES * batch, *model.input_shape[1:]), "float32")
    if name in KERAS_INFERENCE:
        return functools.partial(model.predict, x, batch, verbose=0)
    labels = np.arange(len(x)) % 10
    return lambda: model.fit(x, labels, batch, verbose=0).history["loss"]


def _fit_with_own_step(name: str, form: str) -> Callable[[], Any]:
    step, model = seeded_step(name), keras.Sequential([keras.Input((1,)), keras.layers.Identity()])
    model.train_step = lambda data: {"residual": step()}
    model.compile(jit_compile=form == "XLA")
    return lambda: model.fit(np.zeros((BATCHES, 1)), batch_size=1, verbose=0).history["residual"]


def make_step(name: str) -> Callable[[], None]:
    step = tf.function(seeded_step(name))

    def call() -> None:
        step()

    return call


def measure(name: str, seconds: float) -> Row:
    is_portable = name in (*KERAS_TRAINING, *KERAS_INFERENCE)
    makers = {
        form: functools.partial(make_call, name, form) for form in processes.FORMS if is_portable or form != "JAX"
    }
    makers.update({f"{form} step": functools.partial(make_step, name) for form in ("stock", "ours")})
    row, results = processes.interleaved(makers, seconds, min_rounds=3)
    np.testing.assert_allclose(results["ours"], results["stock"], rtol=1e-3, atol=1e-4)
    return {**row, "% kept": 100 * VS_STOCK.of(row) / _STEP_GAIN.of(row)}


SUITE = Suite(
    f"Milliseconds a whole `fit` of {BATCHES} batches, and a step of the same model as a bare `tf.function`. "
    "`% kept` is the call's gain over stock as a share of the step's. The PINNs have a custom `train_step`, and "
    "the inference models go through `predict`.",
    {name: functools.partial(measure, name) for name in workloads.MODELS},
    ratios=(VS_STOCK, VS_BETTER, VS_JAX, _STEP_GAIN),
    seconds=3,
)
