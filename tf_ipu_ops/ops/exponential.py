"""Exponentials and logarithms."""

from __future__ import annotations

from tf_ipu_ops.ir.formula import Expr, apply
from tf_ipu_ops.ops.table import define


@define(aliases=["exponential"])
def exp(x: Expr) -> Expr:
    """e^x"""
    return apply("exp", x)


@exp.define_gradient
def _exp_grad(dy: Expr, y: Expr) -> Expr:
    return dy * y


@define()
def expm1(x: Expr) -> Expr:
    """e^x - 1"""
    return apply("expm1", x)


@expm1.define_gradient
def _expm1_grad(dy: Expr, x: Expr) -> Expr:
    return dy * exp(x)  # y + 1 would cancel for negative x.


@define()
def log(x: Expr) -> Expr:
    """ln x"""
    return apply("log", x)


@log.define_gradient
def _log_grad(dy: Expr, x: Expr) -> Expr:
    return dy / x


@define()
def log1p(x: Expr) -> Expr:
    """ln(1 + x)"""
    return apply("log1p", x)


@log1p.define_gradient
def _log1p_grad(dy: Expr, x: Expr) -> Expr:
    return dy / (1 + x)
