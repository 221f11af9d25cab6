"""The Keras models through `model.fit`, with a ragged last batch."""

from __future__ import annotations

import functools

import numpy as np

from benchmarks import timing
from benchmarks.forms import FUNCTION_FORMS, called_as, keras_workload
from benchmarks.suite import Row, Suite

# Enough that the epoch outweighs the input pipeline, which each call of fit builds anew.
FULL_BATCHES = {"mlp": 150, "transformer": 40, "recommender": 40, "lstm": 60, "separable_cnn": 16}


def measure(name: str, seconds: float) -> Row:
    epochs = {}
    for form in FUNCTION_FORMS:
        model, batch = keras_workload(name, form)
        rows = FULL_BATCHES[name] * batch + batch // 3
        x = np.random.default_rng(0).standard_normal((rows, *model.input_shape[1:]), "float32")
        epochs[form] = called_as(form, model.fit, x, np.arange(rows) % 10, batch, verbose=0, shuffle=False)
    stock, ours = (epochs[form]().history["loss"][0] for form in ("stock", "ours"))
    return {**timing.interleaved(epochs, seconds, min_rounds=3), "loss difference": abs(ours / stock - 1)}


SUITE = Suite(
    "Milliseconds for a call of `fit` on that many batches and a third of one. `loss difference` is between "
    "our first epoch's loss and stock's, relative, from the same seed.",
    {f"{name} {count}": functools.partial(measure, name) for name, count in FULL_BATCHES.items()},
    seconds=3,
)
