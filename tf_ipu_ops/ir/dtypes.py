"""Element types, under the names that TensorFlow and NumPy give them."""

from __future__ import annotations

import math

HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32", "float64")
SIGNED = ("int8", "int16", "int32", "int64")
UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
INTEGERS = (*SIGNED, *UNSIGNED)
NUMBERS = (*FLOATS, *INTEGERS)
ALL = (*NUMBERS, "bool")
PRECISIONS = ("float32", "bfloat16", "int8")
"""What a user may have the factors of float32 products rounded to."""

ITEMSIZE = {"bool": 1, **{name: int("".join(filter(str.isdigit, name))) // 8 for name in NUMBERS}}
PRECISION = {"float16": 11, "bfloat16": 8, "float32": 24, "float64": 53}  # Significant bits.
LARGEST = {
    name: (2 - 2.0 ** (1 - bits)) * 2.0 ** (2 ** (8 * ITEMSIZE[name] - bits - 1) - 1)
    for name, bits in PRECISION.items()
}
"""The largest finite number of each float type."""
# Significant bits, then the exponents, as `math.frexp` counts them, of the least and the greatest normal number.
_FORMATS = {"float16": (11, -13, 16), "bfloat16": (8, -125, 128), "float32": (24, -125, 128)}


def holds(dtype: str, value: float) -> bool:
    """Whether `value` is in the range of `dtype`. A float type takes any number, and rounds it."""
    bits = 1 if dtype == "bool" else 8 * ITEMSIZE[dtype]
    lowest = -(2 ** (bits - 1)) if dtype in SIGNED else 0
    return dtype in FLOATS or bool(lowest <= value < lowest + 2**bits)


def rounded(value: float, dtype: str) -> float:
    """The number of the floating-point type `dtype` that is nearest to `value`, with ties to even."""
    if dtype == "float64" or value == 0 or not math.isfinite(value):
        return float(value)
    bits, least, greatest = _FORMATS[dtype]
    unit = max(math.frexp(value)[1], least) - bits
    nearest = round(math.ldexp(abs(value), -unit)) * 2.0**unit
    return math.copysign(nearest if nearest < 2.0**greatest else math.inf, value)


def working_type(dtype: str) -> str:
    """The type in which arithmetic on `dtype` is done: float32 for the half types."""
    return "float32" if dtype in HALVES else dtype
