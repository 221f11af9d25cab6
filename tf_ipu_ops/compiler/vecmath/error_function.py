"""erf and erfc."""

from __future__ import annotations

from tf_ipu_ops.compiler.vecmath import coefficients
from tf_ipu_ops.compiler.vecmath.exponential import Reduction
from tf_ipu_ops.compiler.vecmath.nodes import at_most, copysign, exact_product, fma, polynomial, rarely
from tf_ipu_ops.compiler.vecmath.pieces import odd_function, piecewise
from tf_ipu_ops.ir.formula import Expr, select


def _lost_from_square(x: Expr) -> tuple[Expr, Expr]:
    """|x|, limited to where erfc has underflowed, and the d for which exp(-(x * x)) is 1 + d times too large."""
    a = at_most(abs(x), coefficients.ERFCX_PIECES[x.dtype][0])
    return a, exact_product(a, a)[1]


def _portable_tail(x: Expr) -> Expr:
    """erfc|x| as e^(-x^2) over a smooth function. exp(-(x * x)), as in the gradient, shares the exponential."""
    reduction = Reduction(-(x * x), tables=False)
    a, lost = _lost_from_square(x)
    root_pi = coefficients.ROOT_PI[x.dtype]
    rest = polynomial(a / (a + 3), (1, *coefficients.ERFC[x.dtype]))
    rest = fma(lost, fma(a, root_pi, rest), rest)
    return reduction.scale(reduction.mantissa() / fma(a, root_pi, rest))


def _far_tail(x: Expr) -> Expr:
    """erfc|x| as e^(-x^2) times a piecewise polynomial."""
    a, lost = _lost_from_square(x)
    reduction = Reduction(-(a * a), tables=True, bounded=True)
    constant, offset, slope = piecewise(abs(x), coefficients.ERFCX_PIECES[x.dtype])
    rest = fma(offset, slope, -lost * fma(offset, slope, constant))
    return reduction.scale(fma(reduction.mantissa(), constant, reduction.mantissa() * rest))


def _tabulated_tail(x: Expr) -> Expr:
    """erfc|x| with no exponential up to the table's limit. In float32, 2 - erfc|x| is 2 from there on."""
    table = coefficients.ERFC_PIECES[x.dtype]
    constant, offset, slope = piecewise(abs(x), table, narrowing=True)
    beyond = (x if x.dtype == "float32" else abs(x)) > table[0]
    return rarely(beyond, _far_tail, (x,), fma(offset, slope, constant))


def erfc(x: Expr, tables: bool) -> Expr:
    tail = _tabulated_tail(x) if tables else _portable_tail(x)
    return select(x < 0, 2 - tail, tail)


def erf(x: Expr, tables: bool) -> Expr:
    if tables:
        return odd_function(x, coefficients.ERF_PIECES[x.dtype])
    central = fma(x, polynomial(x * x, coefficients.ERF[x.dtype]), x)
    return select(abs(x) < 1, central, copysign(1 - _portable_tail(x), x))
