"""Rounding and remainders."""

from __future__ import annotations

from tf_ipu_ops.ir.formula import Expr, apply, select
from tf_ipu_ops.ops.table import define


@define()
def floor(x: Expr) -> Expr:
    """the greatest integer not above x"""
    return apply("floor", x)


@define()
def ceil(x: Expr) -> Expr:
    """the least integer not below x"""
    return apply("ceil", x)


@define(aliases=["rint"])
def round(x: Expr) -> Expr:
    """the nearest integer; ties go to the even one"""
    return apply("rint", x)


@floor.define_gradient
@ceil.define_gradient
@round.define_gradient
def _flat_grad() -> None:
    return None


@define()
def fmod(x: Expr, y: Expr) -> Expr:
    """x - y trunc(x / y)"""
    return apply("fmod", x, y)


@fmod.define_gradient
def _fmod_grad(dy: Expr, x: Expr, y: Expr, output: Expr) -> tuple[Expr, Expr]:
    return dy, dy * round((output - x) / y)  # x / y itself could round up to the next integer.


@define(aliases=["floormod", "remainder"])
def mod(x: Expr, y: Expr) -> Expr:
    """x - y floor(x / y)"""
    rest = fmod(x, y)
    return select((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest)
