"""The three forms of a function or a Keras model that the suites compare."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from benchmarks import workloads
from tf_ipu_ops import grappler, switch

FUNCTION_FORMS: dict[str, Callable[..., Any]] = {
    "stock": tf.function,
    "XLA": lambda function: tf.function(function, jit_compile=True),
    "ours": lambda function: grappler.optimize(function),
}

KERAS_TRAINING = ("mlp", "transformer", "recommender", "lstm", "separable_cnn")
KERAS_INFERENCE = ("efficientnet_inference", "convnext_inference")


def seeded_step(name: str, among: Mapping[str, Callable[[], Any]] = workloads.MODELS) -> Any:
    """The workload `name`, with the same weights and dropout masks each time."""
    keras.utils.set_random_seed(0)
    return among[name]()


def keras_workload(name: str, form: str) -> tuple[keras.Model, int]:
    """The compiled model inside the workload `name`, and its batch size."""
    parts = inspect.getclosurevars(seeded_step(name)).nonlocals
    model, batch = parts["model"], next(parts[key] for key in ("x", "images", "image") if key in parts)
    model.compile(parts.get("optimizer"), parts.get("loss_fn"), jit_compile=form in ("XLA", "JAX"))
    return model, batch.shape[0]


def called_as(form: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Callable[[], Any]:
    """A call of `function` that has the pass on only if `form` is ours."""

    def call() -> Any:
        with switch.enabled() if form == "ours" else contextlib.nullcontext():
            return function(*args, **kwargs)

    return call
