"""Whole calls of Keras's on a small model, where what surrounds the steps outweighs them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from benchmarks import processes
from benchmarks.suite import VS_JAX, VS_STOCK, Ratio, Row, Suite

ROWS, BATCH = 3000, 32
X = np.random.default_rng(0).standard_normal((ROWS, 20), "float32")
Y = np.arange(ROWS) % 10


class _Batches(keras.utils.PyDataset):
    def __len__(self) -> int:
        return -(-ROWS // BATCH)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        return X[index * BATCH : (index + 1) * BATCH], Y[index * BATCH : (index + 1) * BATCH]


@functools.lru_cache(maxsize=None)
def _dataset() -> Any:
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(BATCH).prefetch(tf.data.AUTOTUNE)


def _fit(model: keras.Model, *data: Any, **options: Any) -> list[float]:
    return model.fit(*data, epochs=5, verbose=0, **options).history["loss"]


CALLS: dict[str, Callable[[keras.Model], Any]] = {
    "predict one row": lambda model: model.predict(X[:1], verbose=0),
    "fit": lambda model: _fit(model, X, Y, BATCH, validation_split=0.2),
    "evaluate": lambda model: model.evaluate(X, Y, BATCH, verbose=0),
    "predict": lambda model: model.predict(X, BATCH, verbose=0),
    "train_on_batch": lambda model: model.train_on_batch(X[:BATCH], Y[:BATCH]),
    "fit Dataset": lambda model: _fit(model, _dataset(), shuffle=False),
    "fit PyDataset": lambda model: _fit(model, _Batches(), shuffle=False),
}


def make(name: str, form: str) -> Callable[[], Any]:
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((20,)), keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"], jit_compile=form in ("XLA", "JAX"))
    return functools.partial(CALLS[name], model)


def measure(name: str, seconds: float) -> Row:
    row, results = processes.interleaved(
        {form: functools.partial(make, name, form) for form in processes.FORMS}, seconds
    )
    np.testing.assert_allclose(results["ours"], results["stock"], rtol=1e-3, atol=1e-6)
    return row


def measure_function(seconds: float) -> Row:
    import tensorflow as tf

    from benchmarks import forms, timing

    x = tf.ones((8, 8))
    wrapped = {form: wrap(lambda x, y: x * tf.tanh(y) + 1) for form, wrap in forms.FUNCTION_FORMS.items()}
    return timing.interleaved({form: functools.partial(function, x, x) for form, function in wrapped.items()}, seconds)


SUITE = Suite(
    f"Milliseconds a whole call, on a model of two dense layers with {ROWS:,} rows at batch {BATCH}. `fit` is five "
    "epochs, on arrays with a fifth of them for validation. `JAX` is Keras on that back end. `function` is no call of "
    "Keras's, but three ops on 8 x 8 tensors under `tf.function` or `optimize`.",
    {**{name: functools.partial(measure, name) for name in CALLS}, "function": measure_function},
    ratios=(VS_STOCK, Ratio("vs XLA", ("XLA",)), VS_JAX),
    groups=(),
    seconds=4,
)
