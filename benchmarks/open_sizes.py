"""One trace with all sizes open, against a trace for each size."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from benchmarks import answers, timing, workloads
from benchmarks.suite import Ratio, Row, Suite
from tf_ipu_ops import grappler
from tf_ipu_ops.compiler import jit
from tf_ipu_ops.custom_ops.cpu import runtime


class Family(NamedTuple):
    build: Callable[[], Callable[[tf.Tensor], Any]]
    shape: tuple[int | None, ...]
    sizes: tuple[tuple[int, ...], ...]
    """Values for the open axes, which lead."""


def attention() -> keras.Model:
    x = inputs = keras.Input((None, 64))
    h = layers.LayerNormalization()(x)
    x = x + layers.MultiHeadAttention(4, 16)(h, h)
    return keras.Model(inputs, x + layers.Dense(64)(layers.Dense(256, "gelu")(layers.LayerNormalization()(x))))


def convolutions() -> keras.Model:
    stack = [layers.Conv2D(16, 3, padding="same", activation="relu"), layers.MaxPooling2D(padding="same")]
    stack += [layers.Conv2D(32, 3, padding="same", activation="relu"), layers.AveragePooling2D(2, padding="same")]
    stack += [layers.Conv2D(64, 3, 2, "same", activation="relu"), layers.GlobalAveragePooling2D(), layers.Dense(10)]
    return keras.Sequential([keras.Input((None, None, 3)), *stack])


def mlp() -> keras.Model:
    return keras.Sequential(
        [keras.Input((128,)), layers.Dense(256, "relu"), layers.Dense(256, "tanh"), layers.Dense(10)]
    )


def training(build: Callable[[], keras.Model]) -> Callable[[tf.Tensor], Any]:
    """The loss and the norm of its gradients. An optimizer's update would have no open size."""
    model = build()

    def step(x: tf.Tensor) -> Any:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x) - 0.5))
        return loss, tf.linalg.global_norm(tape.gradient(loss, model.trainable_variables))

    return step


def projection() -> Callable[[tf.Tensor], tf.Tensor]:
    weight = workloads._normal(384, 12, 32)
    return lambda x: tf.einsum("abc,cde->abde", x, weight) + 1


def gram_matrix() -> Callable[[tf.Tensor], tf.Tensor]:
    return lambda x: tf.tanh(tf.matmul(x, x / 4096, transpose_a=True))


_MODELS = {
    "attention": Family(attention, (None, None, 64), ((1, 1), (1, 24), (32, 128), (1000, 7), (1, 2000))),
    "convolutions": Family(
        convolutions, (None, None, None, 3), ((1, 1, 1), (32, 32, 32), (1000, 8, 9), (1, 201, 1000))
    ),
    "mlp": Family(mlp, (None, 128), ((1,), (33,), (500,), (8000,))),
}
FAMILIES = {
    **{f"{name} infer": family for name, family in _MODELS.items()},
    **{f"{name} train": x._replace(build=functools.partial(training, x.build)) for name, x in _MODELS.items()},
    "projection infer": Family(projection, (None, None, 384), ((16, 128),)),
    "gram_matrix infer": Family(gram_matrix, (None, None), ((4096, 4096),)),
}


def _example(family: Family, sizes: tuple[int, ...]) -> tf.Tensor:
    return tf.constant(np.random.default_rng(0).standard_normal((*sizes, *family.shape[len(sizes) :]), "float32"))


@functools.lru_cache(maxsize=1)
def _open_forms(name: str) -> tuple[Any, Any, Any]:
    """The plain function, and its stock and optimized open forms, which have met only sizes of 3."""
    keras.utils.set_random_seed(0)
    family = FAMILIES[name]
    built, signature = family.build(), [tf.TensorSpec(family.shape)]
    forms = [wrap(lambda x: built(x), input_signature=signature) for wrap in (tf.function, grappler.optimize)]
    for form in forms:
        form(_example(family, (3,) * family.shape.count(None)))
    return built, *forms


def _functions_loaded() -> int:
    return jit.counters.compiled + jit.counters.read_from_disk


def measure(name: str, sizes: tuple[int, ...], seconds: float) -> Row:
    built, stock, ours = _open_forms(name)
    x, loaded, fallbacks = _example(FAMILIES[name], sizes), _functions_loaded(), runtime.fallback_runs()
    answers.checked(ours(x), stock(x))
    counts = {"compiled": _functions_loaded() - loaded, "fallbacks": runtime.fallback_runs() - fallbacks}
    forms = {"stock": stock, "fixed": grappler.optimize(lambda x: built(x)), "open": ours}
    calls = {form: functools.partial(function, x) for form, function in forms.items()}
    return {**timing.interleaved(calls, seconds, min_rounds=3), **counts}


SUITE = Suite(
    "Milliseconds a call of a function traced for those sizes (`fixed`), and of one whose batch, length, height and "
    "width are all `open`, as they are in `stock`. `train` is the loss and its gradients. `compiled` counts the "
    "functions that the open one compiled or loaded on meeting the size.",
    {
        f"{name} {'x'.join(map(str, sizes))}": functools.partial(measure, name, sizes)
        for name, family in FAMILIES.items()
        for sizes in family.sizes
    },
    ratios=(Ratio("open vs stock", ("stock",), "open"), Ratio("open vs fixed", ("fixed",), "open")),
    groups=("infer", "train"),
    seconds=0.6,
)
