"""The formulas of TensorFlow's own elementwise ops, with eager TensorFlow's order of operations and special values."""

from __future__ import annotations

import functools
import operator
from typing import Any, Callable, NamedTuple, Sequence

from tf_ipu_ops.ir import dtypes
from tf_ipu_ops.ir.formula import Expr, apply, cast, select
from tf_ipu_ops.ir.primitives import TRANSCENDENTALS

Attributes = Callable[..., Any]
"""Looks up one of a node's attributes by name, with an optional default."""


class StockOp(NamedTuple):
    formula: Callable[..., Expr]
    dtypes: Sequence[str] = dtypes.FLOATS
    """Those that its last operand may have."""
    broadcasts: bool = True
    attributes: tuple[str, ...] = ()
    """Those that `formula` takes after its operands."""

    def __call__(self, attribute: Attributes, *operands: Expr) -> Expr:
        """The half types are computed in float32 and rounded once for each node."""
        dtype = operands[-1].dtype
        widened = (cast(x, dtypes.working_type(x.dtype)) for x in operands)
        result = self.formula(*widened, *map(attribute, self.attributes))
        return cast(result, dtype) if result.dtype == "float32" and "DstT" not in self.attributes else result


def _primitive(name: str) -> Callable[..., Expr]:
    return functools.partial(apply, name)


def _softplus(x: Expr) -> Expr:
    return apply("maximum", x, 0) + apply("log1p", apply("exp", -abs(x)))


def _unless_zero(guard: Expr, value: Expr) -> Expr:
    return select(guard == 0, 0, value)


_NUMBERS = dtypes.NUMBERS
_WIDE = ("float32", "float64")

STOCK_OPS: dict[str, StockOp] = {
    **{name.capitalize(): StockOp(_primitive(name)) for name in (*TRANSCENDENTALS, "floor", "ceil", "rint", "sqrt")},
    **{name: StockOp(_primitive(name.lower()), _NUMBERS) for name in ("Add", "Sub", "Mul", "Maximum", "Minimum")},
    **{name: StockOp(_primitive(name.lower()), _NUMBERS) for name in ("Neg", "Abs")},
    "AddV2": StockOp(operator.add, _NUMBERS),
    "RealDiv": StockOp(operator.truediv),
    "Pow": StockOp(operator.pow),
    "Square": StockOp(lambda x: x * x, _NUMBERS),
    "SquaredDifference": StockOp(lambda x, y: (x - y) * (x - y), _WIDE),
    "Reciprocal": StockOp(lambda x: 1 / x),
    "Rsqrt": StockOp(lambda x: 1 / apply("sqrt", x)),
    "DivNoNan": StockOp(lambda x, y: _unless_zero(y, x / y)),
    "MulNoNan": StockOp(lambda x, y: _unless_zero(y, x * y)),
    "Relu": StockOp(lambda x: apply("maximum", x, 0), _NUMBERS),
    "Softsign": StockOp(lambda x: x / (abs(x) + 1), _WIDE),
    "Softplus": StockOp(_softplus, _WIDE),
    "Less": StockOp(operator.lt, _NUMBERS),
    "LessEqual": StockOp(operator.le, _NUMBERS),
    "Greater": StockOp(operator.gt, _NUMBERS),
    "GreaterEqual": StockOp(operator.ge, _NUMBERS),
    "Equal": StockOp(operator.eq, dtypes.ALL),
    "NotEqual": StockOp(operator.ne, dtypes.ALL),
    "LogicalAnd": StockOp(operator.and_, ("bool",)),
    "LogicalOr": StockOp(operator.or_, ("bool",)),
    "LogicalNot": StockOp(operator.invert, ("bool",)),
    "SelectV2": StockOp(select, dtypes.ALL),
    "Select": StockOp(select, dtypes.ALL, broadcasts=False),
    "Cast": StockOp(cast, dtypes.ALL, attributes=("DstT",)),
    "AddN": StockOp(lambda *terms: functools.reduce(operator.add, terms), _WIDE, broadcasts=False),
    "ReluGrad": StockOp(lambda dy, x: dy * cast(x > 0, x.dtype), broadcasts=False),
    "TanhGrad": StockOp(lambda y, dy: dy * (1 - y * y), _WIDE, broadcasts=False),
    "SigmoidGrad": StockOp(lambda y, dy: dy * y * (1 - y), _WIDE, broadcasts=False),
    "RsqrtGrad": StockOp(lambda y, dy: -0.5 * (dy * y) * (y * y), _WIDE, broadcasts=False),
    "SqrtGrad": StockOp(lambda y, dy: 0.5 * dy / y, _WIDE, broadcasts=False),
    "SoftsignGrad": StockOp(lambda dy, x: dy / ((abs(x) + 1) * (abs(x) + 1)), _WIDE, broadcasts=False),
}
