"""Piecewise polynomials, whose coefficients are looked up in registers."""

from __future__ import annotations

from typing import Any, Sequence

from tf_ipu_ops.custom_ops.cpu.vecmath.nodes import FORMATS, at_most, bits, copysign, fma, lookup, polynomial
from tf_ipu_ops.ir.formula import Expr


def piecewise(a: Expr, table: Sequence[Any]) -> tuple[Expr, Expr, Expr]:
    """(c, t, s) where f(a) = c + t s, for a >= 0. Beyond the table's limit, f keeps its last value."""
    limit, stretch, *rows = table
    a = at_most(a, limit)
    index = bits(fma(a, stretch, 2)) >> (FORMATS[a.dtype].fraction_bits - 2)  # Four pieces to a binade.
    centre, constant, *rest = (lookup(row, index, a.dtype) for row in rows)
    return constant, a - centre, polynomial(a - centre, rest)


def odd_function(x: Expr, table: Sequence[Any]) -> Expr:
    constant, offset, slope = piecewise(abs(x), table)
    return copysign(fma(offset, slope, constant), x)
