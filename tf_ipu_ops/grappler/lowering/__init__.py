"""Rules that express TensorFlow's ops as stages of a kernel, one family to a module."""

from __future__ import annotations

from tf_ipu_ops.grappler.lowering import (  # noqa: F401  Importing a family registers its rules.
    convolutions,
    elementwise,
    gathers,
    layout,
    normalization,
    pooling,
    products,
    random,
    rearranging,
    reductions,
    resizing,
    scatters,
    segments,
    shapes,
    variables,
)
from tf_ipu_ops.grappler.lowering.context import RULES, Declined, Lowering

__all__ = ["RULES", "Declined", "Lowering"]
