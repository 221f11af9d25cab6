"""Vector mathematics: each primitive that is not one instruction, as an expression over those that are.

The code assumes fused multiply-add, rounding to nearest, and that subnormal operands and results are zero. Functions
with a `tables` argument have two forms: one for AVX-512, which looks tables up in registers, and a portable one.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Callable, Sequence

from tf_ipu_ops.compiler.vecmath import arithmetic, error_function, exponential, gamma, logarithm, power, trigonometric
from tf_ipu_ops.ir import dtypes
from tf_ipu_ops.ir.formula import Expr, rewrite
from tf_ipu_ops.ir.simplify import simplify

if TYPE_CHECKING:
    from tf_ipu_ops.compiler.target import Target

_TWO_FORMS: dict[str, Callable[..., Expr]] = {
    **{op: getattr(exponential, op) for op in ("exp", "expm1", "sigmoid", "sinh", "cosh", "tanh")},
    **{op: getattr(logarithm, op) for op in ("log", "log1p", "asinh", "acosh", "atanh")},
    **{op: getattr(error_function, op) for op in ("erf", "erfc")},
    **{op: getattr(gamma, op) for op in ("lgamma", "digamma")},
    "pow": power.power,
}
_ONE_FORM: dict[str, Callable[..., Expr]] = {
    **{op: getattr(trigonometric, op) for op in ("sin", "cos", "tan", "asin", "acos", "atan", "atan2")},
    "fmod": arithmetic.fmod,
}


def expand(outputs: Sequence[Expr], target: Target) -> list[Expr]:
    """`outputs` in terms of the nodes that `emit` knows. What they share stays shared."""
    tables = target.has("avx512f") and target.has("avx512dq")

    def lower(node: Expr) -> Expr:
        if node.op == "refined":
            return node.args[1]
        if node.op == "cast":
            truncates = node.args[0].dtype in dtypes.FLOATS and node.dtype in dtypes.INTEGERS
            convert = arithmetic.truncate_as_on_x86 if truncates and target.is_x86 else arithmetic.convert
            return convert(node.args[0], node.dtype)
        if node.op in ("maximum", "minimum"):
            return arithmetic.extremum(node.args[0], node.args[1], greatest=node.op == "maximum")
        if node.dtype in dtypes.INTEGERS:
            return arithmetic.integer_power(*node.args) if node.op == "pow" else node
        if node.op in _TWO_FORMS:
            return _TWO_FORMS[node.op](*node.args, tables)
        if node.op in _ONE_FORM:
            return _ONE_FORM[node.op](*node.args)
        return simplify(node)  # So that pow(x, 3 - 1) is seen to be a square.

    return rewrite(outputs, lower)
