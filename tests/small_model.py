"""A model whose middle layer the pass cannot take, so that a report on it has something of each kind."""

from __future__ import annotations

import keras


def small_model() -> keras.Model:
    keras.utils.set_random_seed(0)
    x = keras.Input((16,), name="features")
    h = keras.layers.Dense(32, "gelu", name="hidden")(x)
    h = keras.ops.erfinv(keras.ops.softsign(h))
    return keras.Model(x, keras.layers.Dense(4, "softmax", name="head")(h), name="small")
