"""The exact primitives that are not one instruction: casts, maximum and minimum, fmod, and integer powers."""

from __future__ import annotations

import math

import numpy as np

from tf_ipu_ops.compiler.vecmath.nodes import FORMATS, at_least, bits, copysign, fma, iterate
from tf_ipu_ops.ir import dtypes
from tf_ipu_ops.ir.formula import Expr, apply, bitcast, cast, const, select


def convert(x: Expr, dtype: str) -> Expr:
    """TensorFlow's Cast, as casts that are one instruction each. The half types go by way of float32."""
    if x.dtype == dtype:
        return x
    if x.op == "const" and x.dtype in dtypes.FLOATS and dtype in FORMATS:
        return const(dtypes.rounded(x.value, x.dtype), dtype)
    if x.dtype == "bfloat16":
        return convert(bitcast(cast(bitcast(x, "uint16"), "uint32") << 16, "float32"), dtype)
    if x.dtype == "float16":
        return convert(cast(x, "float32"), dtype) if dtype != "float32" else cast(x, dtype)
    if dtype == "bool":
        return x != 0
    if x.dtype == "bool":
        return select(x, const(1, dtype), const(0, dtype))
    if dtype == "float16":
        return cast(convert(x, "float32"), dtype)
    if dtype == "bfloat16":
        return _round_to_bfloat16(convert(x, "float32"))
    if x.dtype in FORMATS and dtype in dtypes.INTEGERS and dtype not in ("int32", "int64", "uint64"):
        return cast(cast(x, "int64" if dtype == "uint32" else "int32"), dtype)  # Out of range, it wraps.
    return cast(x, dtype)


def truncate_as_on_x86(x: Expr, dtype: str) -> Expr:
    """A float as an integer, with what the vector loop of TensorFlow's x86-64 builds gives out of range.

    The processor converts to int32 or int64, and gives the lowest for NaN and for what does not fit. The narrow types
    are packed from int32, which saturates.
    """
    width = max(32, 8 * dtypes.ITEMSIZE[dtype])
    x, signed, limit = convert(x, dtypes.working_type(x.dtype)), f"int{width}", 2 ** (width - 1)
    word = select(abs(x) < float(limit), cast(x, signed), const(-limit, signed))
    if dtype == f"u{signed}":
        upper_half = (x >= float(limit)) & (x < 2.0 * limit)
        word = select(upper_half, cast(x - float(limit), signed) | word, word)
    elif dtype != signed:
        bounds = np.iinfo(dtype)
        word = extremum(extremum(word, const(bounds.min, signed), True), const(bounds.max, signed), False)
    return cast(word, dtype)


def _round_to_bfloat16(x: Expr) -> Expr:
    word = bitcast(x, "uint32")
    nearest_even = word + 0x7FFF + ((word >> 16) & 1)
    return bitcast(cast(select(x != x, word | 0x400000, nearest_even) >> 16, "uint16"), "bfloat16")


def extremum(a: Expr, b: Expr, greatest: bool) -> Expr:
    """The maximum or the minimum. NaN is passed on, and a tie between zeros gives `a`, as in TensorFlow."""
    if _is_number(a) and a.value != 0:
        a, b = b, a
    if _is_number(a):
        return select(a >= b if greatest else a <= b, a, b)
    result = select(a < b if greatest else a > b, b, a)
    return result if _is_number(b) or b.dtype in dtypes.INTEGERS else select(b != b, b, result)


def _is_number(x: Expr) -> bool:
    return x.op == "const" and not math.isnan(x.value)


def fmod(x: Expr, y: Expr) -> Expr:
    """The exact remainder of floats, by long division with digits almost as wide as the fraction."""
    valid = (abs(x) < math.inf) & (abs(y) > 0)
    return copysign(iterate(_subtract_digit, select(valid, abs(x), math.nan), abs(y)), x)


def _subtract_digit(remainder: Expr, divisor: Expr) -> tuple[Expr, ...]:
    width = FORMATS[divisor.dtype].fraction_bits
    gap = (bits(remainder) >> width) - (bits(divisor) >> width)
    scaled = bitcast(bits(divisor) + (at_least(gap - (width - 1), 0) << width), divisor.dtype)
    digit = apply("floor", remainder / scaled)
    # The quotient may have been rounded up. The sign bit tells, even if the difference is flushed to zero.
    digit = select(bits(fma(-digit, scaled, remainder)) < 0, digit - 1, digit)
    remainder = select(remainder >= divisor, fma(-digit, scaled, remainder), remainder)
    return remainder >= divisor, remainder, divisor


def integer_power(x: Expr, y: Expr) -> Expr:
    """x^y with wrapping, by repeated squaring. A negative exponent is read as unsigned."""
    if y.op == "const" and y.value >= 0:
        return repeated_product(x, y.value)
    return iterate(_square_and_multiply, const(1, x.dtype), x, bitcast(y, "u" + y.dtype.lstrip("u")))


def _square_and_multiply(product: Expr, square: Expr, exponent: Expr) -> tuple[Expr, ...]:
    rest = exponent >> 1
    return rest != 0, select((exponent & 1) != 0, product * square, product), square * square, rest


def repeated_product(x: Expr, count: int) -> Expr:
    if count < 2:
        return x if count else const(1, x.dtype)
    root = repeated_product(x, count // 2)
    return root * root * x if count % 2 else root * root
