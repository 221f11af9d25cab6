"""Exponentials and logarithms."""

from __future__ import annotations

from tf_ipu_ops.ir.formula import Expr, apply
from tf_ipu_ops.ops.table import define


@define()
def log(x: Expr) -> Expr:
    """ln x"""
    return apply("log", x)


@log.define_gradient
def _log_grad(dy: Expr, x: Expr) -> Expr:
    return dy / x
