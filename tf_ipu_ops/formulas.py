"""What a formula for `tf_ipu_ops.elementwise` is written with, beside Python's operators.

`where(condition, a, b)` stands for `if`. Every op of the package is here too, under its usual name, and keeps its
gradient and its limits inside a formula: `exp`, `tanh`, `maximum`, `clip`, `softplus`, `gelu` and the rest.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from tf_ipu_ops.ir.formula import Expr, FormulaError
from tf_ipu_ops.ir.formula import select as where
from tf_ipu_ops.ops import FUNCTIONS, Op

__all__ = ["Expr", "FormulaError", "is_finite", "is_inf", "is_nan", "stop_gradient", "where", *FUNCTIONS]

globals().update(FUNCTIONS)

if TYPE_CHECKING:

    def __getattr__(name: str) -> Op: ...


def is_nan(x: Expr) -> Expr:
    return x != x


def is_inf(x: Expr) -> Expr:
    return abs(x) == math.inf


def is_finite(x: Expr) -> Expr:
    return abs(x) < math.inf


@Op
def stop_gradient(x: Expr) -> Expr:
    """x, with a derivative of 0."""
    return x


stop_gradient.define_gradient(lambda: None)
