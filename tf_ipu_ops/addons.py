"""Graphcore's `ipu-tensorflow-addons`, which comes only inside the Poplar SDK."""

from __future__ import annotations

import importlib
import importlib.util
from types import SimpleNamespace

from tf_ipu_ops import compat


def load() -> SimpleNamespace | None:
    """The add-ons' Keras `.layers` and `.optimizers`, or None without them or without Graphcore's TensorFlow."""
    if compat.graphcore() is None or importlib.util.find_spec("ipu_tensorflow_addons") is None:
        return None
    modules = ("layers", "optimizers")
    return SimpleNamespace(**{name: importlib.import_module(f"ipu_tensorflow_addons.keras.{name}") for name in modules})
