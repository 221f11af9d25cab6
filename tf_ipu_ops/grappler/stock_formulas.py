"""The formula of each stock elementwise op, with the order of operations and the special values of its CPU kernel.

TensorFlow's kernels have a vector loop and a scalar tail, and a few round differently in the two. These follow the
vector loop. Transcendentals are the CPU back end's own. Reciprocal and Rsqrt divide, where TensorFlow refines the
processor's estimate in float32.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import Any, Callable, NamedTuple

from tf_ipu_ops import compat
from tf_ipu_ops.ir import dtypes
from tf_ipu_ops.ir.dtypes import rounded
from tf_ipu_ops.ir.formula import Expr, Formula, Operand, apply, cast, const, placeholder, rewrite, select
from tf_ipu_ops.ir.primitives import GAMMAS, TRANSCENDENTALS

Attributes = Callable[..., Any]
"""Looks up one of a node's attributes by name, with an optional default."""

_INEXACT = frozenset(("add", "sub", "mul", "div", "sqrt", "pow", "atan2", *TRANSCENDENTALS, *GAMMAS))


class StockOp(NamedTuple):
    formula: Callable[..., Expr]
    """It receives operands of the half types as float32."""
    dtypes: tuple[str, ...] = dtypes.FLOATS
    """Those that its last operand may have."""
    broadcasts: bool = True
    attributes: tuple[str, ...] = ()
    """Those that `formula` takes after its operands."""
    rounds_once: bool = False
    """Whether a half type is rounded only at the end, rather than after each operation."""
    rejects: Callable[[Any], Any] | None = None
    """For which integers, as its last operand, the op raises. `formula` gives any value for them."""

    def __call__(self, attribute: Attributes, *operands: Expr) -> Expr:
        settings = tuple(map(attribute, self.attributes))
        return _traced(self, tuple(x.dtype for x in operands), settings, repr(settings))(*operands)[0]


@functools.lru_cache(maxsize=1024)
def _traced(op: StockOp, input_dtypes: tuple[str, ...], settings: tuple[Any, ...], spelling: str) -> Formula:
    """`spelling` keeps a setting of -0.0 apart from one of 0.0 in the cache."""
    inputs, dtype = [placeholder(i, each) for i, each in enumerate(input_dtypes)], input_dtypes[-1]
    if dtype not in dtypes.HALVES or op.formula in (_cast, select):
        return Formula(input_dtypes, (op.formula(*inputs, *settings),))

    def round_to_half(node: Expr) -> Expr:
        if node.op == "const":
            return const(rounded(node.value, dtype), node.dtype)
        return cast(cast(node, dtype), "float32") if node.op in _INEXACT and node.dtype == "float32" else node

    result = op.formula(*(cast(x, "float32") for x in inputs), *settings)
    if not op.rounds_once:
        (result,) = rewrite([result], round_to_half)
    return Formula(input_dtypes, (result if result.dtype == "bool" else _narrowed(result, dtype),))


def _narrowed(x: Expr, half: str) -> Expr:
    """The float32 `x` in the type `half`, without rounding again what has just been widened."""
    if x.op == "select":
        return select(x.args[0], _narrowed(x.args[1], half), _narrowed(x.args[2], half))
    return const(x.value, half) if x.op == "const" else cast(x.args[0] if x.op == "cast" else x, half)


def _gradient(formula: Callable[..., Expr], attributes: tuple[str, ...] = ()) -> StockOp:
    return StockOp(formula, broadcasts=False, attributes=attributes)


def _division(formula: Callable[..., Expr], types: tuple[str, ...] = dtypes.NUMBERS) -> StockOp:
    return StockOp(formula, types, rejects=lambda divisor: divisor == 0)


def _primitive(name: str) -> Callable[..., Expr]:
    return functools.partial(apply, name)


def _cast(x: Expr, dtype: str) -> Expr:
    """From some types, the vector loop saturates to uint16 on its way to uint8, and then reads that as signed."""
    if dtype == "uint8" and x.dtype in compat.CAST_TO_UINT8_THROUGH_UINT16:
        x = cast(x, dtypes.working_type(x.dtype))
        x = select(x < 2.0**15, x, 0)
    return cast(x, dtype)


def _mul_no_nan(x: Expr, y: Expr) -> Expr:
    return select(y == 0, 0, x * y)


def _sign(x: Expr) -> Expr:
    result = select(x > 0, 1, select(x < 0, const(-1, x.dtype), 0))
    return select(x != x, x, result) if x.dtype in dtypes.FLOATS else result


def _floor_mod(x: Expr, y: Expr) -> Expr:
    rest = apply("fmod", x, y)
    return select((rest != 0) & ((y < 0) != (rest < 0)), rest + y, rest)


def _floor_div(x: Expr, y: Expr) -> Expr:
    q = x / y
    return apply("floor", q) if x.dtype in dtypes.FLOATS else select((q * y != x) & ((x < 0) != (y < 0)), q - 1, q)


def _truncate_div(x: Expr, y: Expr) -> Expr:
    q = x / y
    return select(q < 0, apply("ceil", q), apply("floor", q)) if x.dtype in dtypes.FLOATS else q


def _extremum(name: str, x: Operand, y: Operand, dtype: str) -> Expr:
    """Between 0 and -0, the vector loop picks the second. The half types have none, and pick the first."""
    return apply(name, x, y) if dtype in dtypes.HALVES else apply(name, y, x)


def _relu(x: Expr, dtype: str) -> Expr:
    return _extremum("maximum", x, 0, dtype)


def _clip(x: Expr, low: Operand, high: Operand) -> Expr:
    """A bound that is NaN has no effect."""
    x = select(x > high, high, x)
    return select(x < low, low, x)


def _shift(direction: str) -> Callable[..., Expr]:
    return lambda x, count: apply(direction, x, _clip(count, 0, 8 * dtypes.ITEMSIZE[x.dtype] - 1))


def _add_n(*terms: Expr) -> Expr:
    """Two to nine terms from left to right, and then the sum of each further eight."""
    cuts = [0, *range((len(terms) - 2) % 8 + 2, len(terms), 8), len(terms)]
    sums = [functools.reduce(operator.add, terms[start:stop]) for start, stop in zip(cuts, cuts[1:])]
    return functools.reduce(operator.add, sums)


_SELU_SCALE, _SELU_SCALE_ALPHA = 1.0507009873554805, 1.7580993408473768


def _selu_grad(dy: Expr, y: Expr) -> Expr:
    return select(y != y, y, dy * select(y < 0, y + _SELU_SCALE_ALPHA, _SELU_SCALE))


def _softplus(x: Expr) -> Expr:
    """TensorFlow's kernel cuts over to x and to e^x, which costs it several ULP. This form needs no threshold."""
    return apply("maximum", x, 0) + apply("log1p", apply("exp", -abs(x)))


def _square(x: Expr) -> Expr:
    return x * x


_COMPARISONS = {"Less": operator.lt, "LessEqual": operator.le, "Greater": operator.gt, "GreaterEqual": operator.ge}
_WIDE = ("float32", "float64")
_SIGNED_NUMBERS = (*dtypes.FLOATS, *dtypes.SIGNED)

STOCK_OPS: dict[str, StockOp] = {
    # Arithmetic.
    "Add": StockOp(operator.add, (*_SIGNED_NUMBERS, "uint8")),
    "AddV2": StockOp(operator.add, dtypes.NUMBERS),
    "AddN": StockOp(_add_n, dtypes.NUMBERS, broadcasts=False),
    "Sub": StockOp(operator.sub, dtypes.NUMBERS),
    "Mul": StockOp(operator.mul, dtypes.NUMBERS),
    "Div": _division(operator.truediv),
    "RealDiv": StockOp(operator.truediv),
    **dict.fromkeys(("Inv", "Reciprocal"), StockOp(lambda x: 1 / x)),
    "Neg": StockOp(operator.neg, _SIGNED_NUMBERS),
    "Abs": StockOp(operator.abs, _SIGNED_NUMBERS),
    "Sign": StockOp(_sign, _SIGNED_NUMBERS),
    "Square": StockOp(_square, dtypes.NUMBERS),
    "SquaredDifference": StockOp(lambda x, y: _square(x - y), (*dtypes.FLOATS, "int32", "int64")),
    "Sqrt": StockOp(_primitive("sqrt")),
    "Rsqrt": StockOp(lambda x: 1 / apply("sqrt", x), rounds_once=True),
    "Maximum": StockOp(functools.partial(_extremum, "maximum"), dtypes.NUMBERS, attributes=("T",)),
    "Minimum": StockOp(functools.partial(_extremum, "minimum"), dtypes.NUMBERS, attributes=("T",)),
    "ClipByValue": StockOp(_clip, (*_SIGNED_NUMBERS, "uint8", "uint16"), broadcasts=False),
    "MulNoNan": StockOp(_mul_no_nan),
    "DivNoNan": StockOp(lambda x, y: select(y == 0, 0, x / y)),
    "Xdivy": StockOp(lambda x, y: select(x == 0, x, x / y)),
    # Rounding and remainders.
    "Cast": StockOp(_cast, dtypes.ALL, attributes=("DstT",)),
    "Floor": StockOp(_primitive("floor")),
    "Ceil": StockOp(_primitive("ceil")),
    "Rint": StockOp(_primitive("rint"), _WIDE),
    "Round": StockOp(_primitive("rint")),
    "FloorDiv": _division(_floor_div),
    "TruncateDiv": _division(_truncate_div),
    "FloorMod": _division(_floor_mod),
    **dict.fromkeys(("Mod", "TruncateMod"), _division(_primitive("fmod"), (*_WIDE, "int32", "int64"))),
    # Transcendentals.
    **{name.capitalize(): StockOp(_primitive(name)) for name in (*TRANSCENDENTALS, "atan2")},
    "Pow": StockOp(operator.pow, _SIGNED_NUMBERS, rejects=lambda exponent: exponent < 0),
    "Xlogy": StockOp(lambda x, y: select(x == 0, x, x * apply("log", y))),
    "Xlog1py": StockOp(lambda x, y: select(x == 0, x, x * apply("log1p", y))),
    # Gradients from the output.
    "TanhGrad": _gradient(lambda y, dy: dy * (1 - y * y)),
    "SigmoidGrad": _gradient(lambda y, dy: dy * (y * (1 - y))),
    **dict.fromkeys(("InvGrad", "ReciprocalGrad"), _gradient(lambda y, dy: _mul_no_nan(-(y * y), dy))),
    "SqrtGrad": _gradient(lambda y, dy: _mul_no_nan(0.5 / y, dy)),
    "RsqrtGrad": _gradient(lambda y, dy: _mul_no_nan(-0.5 * (y * y), _mul_no_nan(y, dy))),
    # Activations and their gradients.
    "Relu": StockOp(_relu, dtypes.NUMBERS, attributes=("T",)),
    "ReluGrad": _gradient(lambda dy, x: dy * cast(x > 0, x.dtype)),
    "Relu6": StockOp(lambda x, dtype: apply("minimum", _relu(x, dtype), 6), dtypes.NUMBERS, attributes=("T",)),
    "Relu6Grad": _gradient(lambda dy, x: dy * cast((x > 0) & (x < 6), x.dtype)),
    "LeakyRelu": StockOp(lambda x, alpha: select(x > 0, x, x * alpha), attributes=("alpha",)),
    "LeakyReluGrad": _gradient(lambda dy, x, alpha: select(x > 0, dy, dy * alpha), attributes=("alpha",)),
    "Elu": StockOp(lambda x: select(x < 0, apply("exp", x) - 1, x)),
    "EluGrad": _gradient(lambda dy, y: select(y < 0, (y + 1) * dy, dy)),
    "Selu": StockOp(lambda x: select(x < 0, _SELU_SCALE_ALPHA * (apply("exp", x) - 1), _SELU_SCALE * x)),
    "SeluGrad": _gradient(_selu_grad),
    "Softplus": StockOp(_softplus, rounds_once=True),
    "SoftplusGrad": _gradient(lambda dy, x: dy / (apply("exp", -x) + 1)),
    "Softsign": StockOp(lambda x: x / (abs(x) + 1)),
    "SoftsignGrad": _gradient(lambda dy, x: dy / _square(abs(x) + 1)),
    # Conditions.
    **{name: StockOp(function, dtypes.NUMBERS) for name, function in _COMPARISONS.items()},
    "Equal": StockOp(operator.eq, dtypes.ALL),
    "NotEqual": StockOp(operator.ne, dtypes.ALL),
    "IsNan": StockOp(lambda x: x != x),
    "IsInf": StockOp(lambda x: abs(x) == math.inf),
    "IsFinite": StockOp(lambda x: abs(x) < math.inf),
    "LogicalAnd": StockOp(operator.and_, ("bool",)),
    "LogicalOr": StockOp(operator.or_, ("bool",)),
    "LogicalNot": StockOp(operator.invert, ("bool",)),
    "Select": StockOp(select, dtypes.ALL, broadcasts=False),
    "SelectV2": StockOp(select, dtypes.ALL),
    # Bits.
    "BitwiseAnd": StockOp(operator.and_, dtypes.INTEGERS),
    "BitwiseOr": StockOp(operator.or_, dtypes.INTEGERS),
    "BitwiseXor": StockOp(operator.xor, dtypes.INTEGERS),
    "Invert": StockOp(operator.invert, dtypes.INTEGERS),
    "LeftShift": StockOp(_shift("shl"), dtypes.INTEGERS),
    "RightShift": StockOp(_shift("shr"), dtypes.INTEGERS),
}
CPU_OPS = {**STOCK_OPS, **{name.capitalize(): StockOp(_primitive(name), (*_WIDE, "float16")) for name in GAMMAS}}
"""With those that only the CPU back end has."""
