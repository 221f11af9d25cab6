"""pow, with the special values of C99."""

from __future__ import annotations

import math

from tf_ipu_ops.compiler.vecmath.arithmetic import repeated_product
from tf_ipu_ops.compiler.vecmath.exponential import Reduction, reach
from tf_ipu_ops.compiler.vecmath.logarithm import extended_log
from tf_ipu_ops.compiler.vecmath.nodes import copysign, exact_product, fma, rarely
from tf_ipu_ops.ir import dtypes
from tf_ipu_ops.ir.formula import Expr, apply, cast, const, select


def power(x: Expr, y: Expr, tables: bool) -> Expr:
    """e^(y log|x|), with the exponent held in two floats."""
    cheap = _constant_power(x, dtypes.rounded(y.value, y.dtype)) if y.op == "const" else None
    if cheap is not None:
        return cheap
    log, log_error = extended_log(x, tables)
    exponent, error = exact_product(y, log)
    reduction = Reduction(exponent, tables, bounded=True, tail=fma(y, log_error, error))
    result = reduction.scale(reduction.mantissa())
    return rarely(~((abs(exponent) < reach(x.dtype)) & (x > 0)), _special_power, (x, y, exponent, result), result)


def _special_power(x: Expr, y: Expr, exponent: Expr, result: Expr) -> Expr:
    """x^y, given a `result` that is |x|^y wherever `exponent` is within reach."""
    a = abs(x)
    extreme = select((a > 1) ^ (y > 0), const(0, x.dtype), math.inf)
    magnitude = select(a == 1, 1, select(abs(exponent) < reach(x.dtype), result, extreme))
    whole = apply("floor", y) == y
    odd = whole & (apply("floor", y * 0.5) != y * 0.5)
    undefined = (x != x) | (y != y) | ((x < 0) & (a < math.inf) & ~whole)
    signed = select(odd, copysign(magnitude, x), magnitude)
    return select((y == 0) | (x == 1), 1, select(undefined, math.nan, signed))


def _constant_power(x: Expr, y: float) -> Expr | None:
    """x^y in a few roundings, if there is such a form."""
    if abs(y) == 0.5:
        root = select(x == -math.inf, math.inf, abs(apply("sqrt", x)))
        return root if y > 0 else 1 / root
    if y in (0, 1, 2, 3, 4):
        return repeated_product(x, int(y))
    if y in (-1, -2):
        return 1 / x if y == -1 else 1 / x / x  # x^2 underflows before the result overflows.
    if x.dtype == "float32" and abs(y) <= 64 and y.is_integer():
        product = repeated_product(cast(x, "float64"), int(abs(y)))
        return cast(product if y > 0 else 1 / product, x.dtype)
    return None
