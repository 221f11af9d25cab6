"""The primitives that formulas are made of, with the operands that each accepts.

Arithmetic is IEEE 754, one rounding to a primitive; integers wrap. `maximum` and `minimum` pass NaN
on. The half types are only stored, selected and cast: arithmetic on them is written in float32.
"""

from __future__ import annotations

from typing import NamedTuple

from tf_ipu_ops.ir import dtypes


class Primitive(NamedTuple):
    arity: int
    dtypes: tuple[str, ...]
    returns_bool: bool = False
    portable: bool = True
    """False for those that only the CPU back end has. They may appear in `refined`'s second operand."""


_REAL = ("float32", "float64")
_NUMBER = (*_REAL, *dtypes.INTEGERS)

TRANSCENDENTALS = (
    *("exp", "expm1", "log", "log1p", "sigmoid", "erf", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
GAMMAS = ("lgamma", "digamma")

PRIMITIVES: dict[str, Primitive] = {
    **dict.fromkeys(("neg", "abs"), Primitive(1, _NUMBER)),
    # Integer `div` truncates, and `fmod` has the dividend's sign. Neither traps on a zero divisor.
    **dict.fromkeys(("add", "sub", "mul", "div", "fmod", "pow"), Primitive(2, _NUMBER)),
    **dict.fromkeys(("maximum", "minimum"), Primitive(2, _NUMBER)),
    **dict.fromkeys(("floor", "ceil", "rint", "sqrt", *TRANSCENDENTALS), Primitive(1, _REAL)),
    "atan2": Primitive(2, _REAL),
    **dict.fromkeys(("lt", "le"), Primitive(2, _NUMBER, returns_bool=True)),
    **dict.fromkeys(("eq", "ne"), Primitive(2, (*_NUMBER, "bool"), returns_bool=True)),
    **dict.fromkeys(("and", "or", "xor"), Primitive(2, ("bool", *dtypes.INTEGERS))),
    "not": Primitive(1, ("bool", *dtypes.INTEGERS)),
    # refined(plain, precise): the CPU back end evaluates `precise`, and the others `plain`.
    "refined": Primitive(2, _REAL),
    "fma": Primitive(3, _REAL, portable=False),
    **dict.fromkeys(GAMMAS, Primitive(1, _REAL, portable=False)),
    "copysign": Primitive(2, _REAL, portable=False),
    # `shr` is arithmetic on signed types and logical on unsigned ones.
    **dict.fromkeys(("shl", "shr"), Primitive(2, dtypes.INTEGERS, portable=False)),
}
