"""How much code a new batch size needs."""

from __future__ import annotations

import functools

import numpy as np

from benchmarks import timing
from benchmarks.forms import KERAS_TRAINING, called_as, keras_workload
from benchmarks.suite import Row, Suite
from tf_ipu_ops.compiler import jit


def measure(name: str, seconds: float) -> Row:
    return timing.in_new_process(_functions_loaded, name)


def _functions_loaded(name: str) -> Row:
    model, batch = keras_workload(name, "ours")
    row = {}
    for label, rows in (("first size", batch), ("second size", batch + 7), ("third size", 2 * batch + 1)):
        x = np.ones((rows, *model.input_shape[1:]), "float32")
        called_as("ours", model.train_on_batch, x, np.arange(rows) % 10)()
        row[label] = jit.counters.compiled + jit.counters.read_from_disk - sum(row.values())
    return row


SUITE = Suite(
    "Functions compiled or read from the cache as `train_on_batch` meets three batch sizes. Keras traces again for "
    "the second, with the size unknown.",
    {name: functools.partial(measure, name) for name in KERAS_TRAINING},
)
