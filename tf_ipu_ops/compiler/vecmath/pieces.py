"""Piecewise polynomials, whose coefficients are looked up in registers."""

from __future__ import annotations

from typing import Any, Sequence

from tf_ipu_ops.compiler.vecmath.nodes import FORMATS, at_most, bits, copysign, fma, lookup, polynomial
from tf_ipu_ops.ir.formula import Expr


def piecewise(a: Expr, table: Sequence[Any], narrowing: bool = False) -> tuple[Expr, Expr, Expr]:
    """(c, t, s) where f(a) = c + t s, for a >= 0. Beyond the table's limit, f keeps its last value.

    As `a` grows the pieces widen, four to a binade, or else they are `narrowing`, to follow a function like e^(-a^2).
    """
    limit, stretch, *rows = table
    a, fraction_bits = at_most(a, limit), FORMATS[a.dtype].fraction_bits
    position = fma(a, stretch, 2)
    index = bits(fma(a, position, 2.0**fraction_bits)) if narrowing else bits(position) >> (fraction_bits - 2)
    centre, constant, *rest = (lookup(row, index, a.dtype) for row in rows)
    return constant, a - centre, polynomial(a - centre, rest)


def odd_function(x: Expr, table: Sequence[Any]) -> Expr:
    constant, offset, slope = piecewise(abs(x), table)
    return copysign(fma(offset, slope, constant), x)
