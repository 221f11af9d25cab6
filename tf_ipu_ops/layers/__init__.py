"""Keras layers: one for each op (`Relu`, `Gelu`, `Pow`, ...), `PReLU` with its weights, and `Elementwise`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tf_ipu_ops.layers.elementwise import Elementwise
from tf_ipu_ops.layers.prelu import PReLU
from tf_ipu_ops.layers.table import LAYERS

globals().update(LAYERS)
__all__ = ["Elementwise", "PReLU"]
__all__ += LAYERS

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
