"""The nodes that only the CPU back end has, and the formats of float32 and float64."""

from __future__ import annotations

import functools
from typing import Any, Callable, NamedTuple, Sequence

from tf_ipu_ops.ir.formula import Expr, Operand, apply, bitcast, const, placeholder, select


class Format(NamedTuple):
    integer: str
    """The signed integer type of the same width."""
    fraction_bits: int
    bias: int


FORMATS = {"float32": Format("int32", 23, 127), "float64": Format("int64", 52, 1023)}


class Routine:
    """Expressions over inputs of their own. A node holds one as its value, out of reach of rewrites and hoisting."""

    def __init__(self, outputs: Sequence[Expr]) -> None:
        self.outputs = tuple(outputs)


@functools.lru_cache(maxsize=None)
def _trace(function: Callable[..., Any], input_dtypes: tuple[str, ...]) -> Routine:
    result = function(*(placeholder(position, dtype) for position, dtype in enumerate(input_dtypes)))
    return Routine(result if isinstance(result, tuple) else (result,))


def rarely(condition: Expr, function: Callable[..., Expr], operands: Sequence[Expr], otherwise: Expr) -> Expr:
    """`select(condition, function(*operands), otherwise)`, where `function` runs only if some lane needs it."""
    routine = _trace(function, tuple(x.dtype for x in operands))
    return Expr("rarely", (condition, otherwise, *operands), otherwise.dtype, routine)


def iterate(step: Callable[..., tuple[Expr, ...]], *state: Expr) -> Expr:
    """Repeats `unfinished, *state = step(*state)` until every lane has finished, and gives `state[0]`.

    A further step must not change a finished lane's result, or it would depend on the lane's neighbours.
    """
    return Expr("iterate", state, state[0].dtype, _trace(step, tuple(x.dtype for x in state)))


def bits(x: Expr) -> Expr:
    """The bits of a float, as a signed integer."""
    return bitcast(x, FORMATS[x.dtype].integer)


def lookup(table: Sequence[float], index: Expr, dtype: str) -> Expr:
    """`table[index % len(table)]`. The length is a power of two, and `index` is as wide as `dtype`.

    It is one instruction on AVX-512 for a table of 64 or 128 bytes, and otherwise a slow gather.
    """
    return Expr("lookup", (index,), dtype, tuple(table))


def avx512(instruction: str, *operands: Expr, immediate: int | None = None) -> Expr:
    """An AVX-512 instruction by its stem, such as `scalef`. The result has the first operand's type."""
    return Expr("avx512", operands, operands[0].dtype, (instruction, immediate))


def fma(a: Operand, b: Operand, c: Operand) -> Expr:
    return apply("fma", a, b, c)


def copysign(magnitude: Operand, sign: Expr) -> Expr:
    return apply("copysign", magnitude, sign)


def at_most(x: Expr, limit: float) -> Expr:
    """min(x, limit) in one instruction. NaN stays."""
    return select(x > limit, limit, x)


def at_least(x: Expr, limit: float) -> Expr:
    """max(x, limit) in one instruction. NaN stays."""
    return select(x < limit, limit, x)


def sign_bit(x: Expr) -> Expr:
    """The bits of `x` with all but the sign cleared."""
    return bits(x) & bits(const(-0.0, x.dtype))


def flip_sign(x: Expr, sign: Expr) -> Expr:
    """`x`, negated where the integer `sign`, which has no other bit, has its top bit set."""
    return bitcast(bits(x) ^ sign, x.dtype)


def polynomial(x: Expr, coefficients: Sequence[Operand]) -> Expr:
    """c[0] + c[1] x + c[2] x^2 + ..., by Horner's rule."""
    *rest, last = coefficients
    result = last if isinstance(last, Expr) else const(last, x.dtype)
    for coefficient in reversed(rest):
        result = fma(result, x, coefficient)
    return result


def shift_right(word: Expr, count: int) -> Expr:
    """A logical shift of a signed integer. AVX2 has no arithmetic shift of 64 bits."""
    return bitcast(bitcast(word, "u" + word.dtype) >> count, word.dtype)


def ordered_sum(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """a + b and its rounding error, provided that `a` is a multiple of b's last place, as when |a| >= |b|."""
    return a + b, (a - (a + b)) + b


def exact_sum(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """a + b and its rounding error."""
    part = (a + b) - a
    return a + b, (a - ((a + b) - part)) + (b - part)


def exact_product(a: Expr, b: Operand) -> tuple[Expr, Expr]:
    """a b and its rounding error."""
    return a * b, fma(a, b, -(a * b))
