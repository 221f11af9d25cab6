"""The Keras models through `model.fit`, with a ragged last batch."""

from __future__ import annotations

import functools

import numpy as np

from benchmarks import timing
from benchmarks.forms import FUNCTION_FORMS, KERAS_TRAINING, called_as, keras_workload
from benchmarks.suite import Row, Suite

FULL_BATCHES = 24


def measure(name: str, seconds: float) -> Row:
    epochs = {}
    for form in FUNCTION_FORMS:
        model, batch = keras_workload(name, form)
        rows = FULL_BATCHES * batch + batch // 3
        x = np.random.default_rng(0).standard_normal((rows, *model.input_shape[1:]), "float32")
        epochs[form] = called_as(form, model.fit, x, np.arange(rows) % 10, batch, verbose=0, shuffle=False)
    stock, ours = (epochs[form]().history["loss"][0] for form in ("stock", "ours"))
    return {**timing.interleaved(epochs, seconds, min_rounds=3), "loss difference": abs(ours / stock - 1)}


SUITE = Suite(
    f"Milliseconds for a call of `fit` on {FULL_BATCHES} batches and a third of one. `loss difference` is between "
    "our first epoch's loss and stock's, relative, from the same seed.",
    {name: functools.partial(measure, name) for name in KERAS_TRAINING},
    seconds=3,
)
