"""The op table: each op's formula, gradient, dtypes and in-place variant, a family to a file. No TensorFlow here."""

from __future__ import annotations

from types import MappingProxyType
from typing import Mapping

from tf_ipu_ops.ops import (  # noqa: F401
    arithmetic,
    exponential,
    gated,
    gaussian,
    hyperbolic,
    power,
    rectifiers,
    rounding,
    shrinks,
    sigmoids,
    smooth_rectifiers,
    table,
    trigonometric,
)
from tf_ipu_ops.ops.op import Gradient, Inplace, Op
from tf_ipu_ops.ops.user import from_function

__all__ = ["FUNCTIONS", "TABLE", "Gradient", "Inplace", "Op", "from_function"]

FUNCTIONS: Mapping[str, Op] = MappingProxyType(table.FUNCTIONS)
"""The public ops by Python name (`leaky_relu`), aliases included."""

TABLE: Mapping[str, Op] = MappingProxyType(table.complete())
"""The public ops and their gradients by name (`LeakyRelu`, `LeakyReluGrad`, `PowArg0Grad`)."""
