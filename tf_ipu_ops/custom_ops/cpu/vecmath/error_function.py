"""erf and erfc."""

from __future__ import annotations

from tf_ipu_ops.custom_ops.cpu.vecmath import coefficients
from tf_ipu_ops.custom_ops.cpu.vecmath.exponential import Reduction
from tf_ipu_ops.custom_ops.cpu.vecmath.nodes import at_most, copysign, exact_product, fma, polynomial
from tf_ipu_ops.custom_ops.cpu.vecmath.pieces import odd_function, piecewise
from tf_ipu_ops.ir.formula import Expr, select


def _erfc_of_magnitude(x: Expr, tables: bool) -> Expr:
    """e^(-x^2) times a smooth factor. The exponential is the one that exp(-(x * x)) expands to, so they share it."""
    reduction = Reduction(-(x * x), tables)
    mantissa = reduction.mantissa()
    table = coefficients.ERFCX_PIECES[x.dtype]
    a = at_most(abs(x), table[0])
    _, lost = exact_product(a, a)  # What rounding took from x^2: the exponential is 1 + lost times too large.
    if tables:
        constant, offset, slope = piecewise(abs(x), table)
        rest = fma(offset, slope, -lost * fma(offset, slope, constant))
        return reduction.scale(fma(mantissa, constant, mantissa * rest))
    t, root_pi = a / (a + 3), coefficients.ROOT_PI[x.dtype]
    rest = polynomial(t, (1, *coefficients.ERFC[x.dtype]))
    rest = fma(lost, fma(a, root_pi, rest), rest)
    return reduction.scale(mantissa / fma(a, root_pi, rest))


def erfc(x: Expr, tables: bool) -> Expr:
    tail = _erfc_of_magnitude(x, tables)
    return select(x < 0, 2 - tail, tail)


def erf(x: Expr, tables: bool) -> Expr:
    if tables:
        return odd_function(x, coefficients.ERF_PIECES[x.dtype])
    central = fma(x, polynomial(x * x, coefficients.ERF[x.dtype]), x)
    return select(abs(x) < 1, central, copysign(1 - _erfc_of_magnitude(x, tables), x))
