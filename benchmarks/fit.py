"""The Keras models through `model.fit`, with a ragged last batch."""

from __future__ import annotations

import functools
import statistics
import time

import keras
import numpy as np

from benchmarks import timing
from benchmarks.forms import FUNCTION_FORMS, called_as, keras_workload
from benchmarks.suite import VS_BETTER, VS_STOCK, Ratio, Row, Suite

# Enough that the epoch outweighs the input pipeline, which each call of fit builds anew.
FULL_BATCHES = {"mlp": 150, "transformer": 40, "recommender": 40, "lstm": 60, "separable_cnn": 16}
_ROUNDS = 3


class _Stopwatch(keras.callbacks.Callback):
    """Times the epoch alone. After it, `fit` often waits up to a second for its input pipeline to shut down."""

    def __init__(self) -> None:
        super().__init__()
        self.milliseconds: list[float] = []

    def on_epoch_begin(self, epoch, logs=None) -> None:
        self.started = time.perf_counter()

    def on_epoch_end(self, epoch, logs=None) -> None:
        self.milliseconds.append((time.perf_counter() - self.started) * 1e3)


def measure(name: str, seconds: float) -> Row:
    calls, watches = {}, {form: _Stopwatch() for form in FUNCTION_FORMS}
    for form, watch in watches.items():
        model, batch = keras_workload(name, form)
        rows = FULL_BATCHES[name] * batch + batch // 3
        x = np.random.default_rng(0).standard_normal((rows, *model.input_shape[1:]), "float32")
        options = {"verbose": 0, "shuffle": False, "callbacks": [watch]}
        calls[form] = called_as(form, model.fit, x, np.arange(rows) % 10, batch, **options)
    stock, ours = (calls[form]().history["loss"][0] for form in ("stock", "ours"))
    whole = timing.interleaved(calls, seconds, min_rounds=_ROUNDS)
    epochs = {form: statistics.median(watch.milliseconds[-_ROUNDS:]) for form, watch in watches.items()}
    return {**epochs, "stock call": whole["stock"], "our call": whole["ours"], "loss difference": abs(ours / stock - 1)}


SUITE = Suite(
    "Milliseconds for an epoch of that many batches and a third of one, and for the whole `call` of `fit`, which "
    "often also waits for TensorFlow's input pipeline to shut down. `loss difference` is between our first epoch's "
    "loss and stock's, relative, from the same seed.",
    {f"{name} {count}": functools.partial(measure, name) for name, count in FULL_BATCHES.items()},
    ratios=(VS_STOCK, VS_BETTER, Ratio("call vs stock", ("stock call",), "our call")),
    seconds=3,
)
