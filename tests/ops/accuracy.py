"""The inputs that ops are tried on, and their errors in units in the last place. It needs only NumPy and mpmath.

Numbers travel as float64 arrays whose values are exact in the dtype under test.
"""

from __future__ import annotations

import functools

import numpy as np

from tests.ops import reference
from tf_ipu_ops.ir.dtypes import HALVES, PRECISION, working_type

MAX_EXPONENT = {"float16": 15, "bfloat16": 127, "float32": 127, "float64": 1023}


def smallest_normal(dtype):
    return 2.0 ** (1 - MAX_EXPONENT[dtype])


def largest(dtype):
    return (2 - 2.0 ** (1 - PRECISION[dtype])) * 2.0 ** MAX_EXPONENT[dtype]


def unit(x, dtype):
    """The spacing of `dtype` around x."""
    exponent = np.frexp(np.clip(np.abs(x), smallest_normal(dtype), largest(dtype)))[1]
    return np.ldexp(np.ones_like(x), exponent - PRECISION[dtype])


def flushed(x, dtype):
    """Subnormal numbers count as zero, except in float16, where they are normal float32 numbers."""
    return x if dtype == "float16" else np.where(np.abs(x) < smallest_normal(dtype), np.copysign(0, x), x)


def rounded(x, dtype):
    with np.errstate(all="ignore"):
        x = np.asarray(x, np.float64)
        x = np.rint(x / unit(x, dtype)) * unit(x, dtype)
        return flushed(np.where(np.abs(x) > largest(dtype), x * np.inf, x), dtype)


def special_values(dtype):
    values = [0, smallest_normal(dtype), 1e-30, 1e-8, 1e-3, 0.5, 1, 1.5, 2, 3, 4, 6, 300, 1e20, largest(dtype), np.inf]
    return rounded([*values, *np.negative(values), np.nan], dtype)


def every_value(dtype):
    words = np.arange(2**16, dtype=np.uint32)
    values = words.astype(np.uint16).view(np.float16) if dtype == "float16" else (words << 16).view(np.float32)
    with np.errstate(all="ignore"):
        return values.astype(np.float64)


def _any_size(dtype, count, rng):
    top = MAX_EXPONENT[dtype]
    return rng.choice([-1, 1], count) * np.ldexp(rng.uniform(1, 1.99, count), rng.integers(1 - top, top + 1, count))


@functools.lru_cache(maxsize=8)
def inputs(arity, dtype, count, seed=0):
    """One array an operand: special values and about `count` others, or for one half operand, every value."""
    rng, special = np.random.default_rng(seed), special_values(dtype)
    if arity == 1 and dtype in HALVES:
        return [every_value(dtype)]
    underflow = -np.log(smallest_normal(dtype))
    if arity == 1:
        n = count // 12
        small = rng.choice([-1, 1], n) * 2 ** rng.uniform(-PRECISION[dtype] - 2, 0, n)
        tails = [underflow + 3, np.sqrt(underflow), np.sqrt(2 * underflow), np.cbrt(14 * underflow) - 0.5]
        groups = [rng.uniform(-limit, limit, n) for limit in (0.3, 1.2, 2.5, 5, 12, 40, 1.1 * underflow)]
        groups += [_any_size(dtype, n, rng), small, 1 + small, small - 1]
        groups.append(rng.choice([*tails, *np.negative(tails)], n) * rng.uniform(0.95, 1.05, n))
        return [rounded(np.concatenate([special, *groups]), dtype)]
    n = count // 5
    base = np.abs(_any_size(dtype, n, rng)) * 0.75
    pairs = [
        [grid.ravel() for grid in np.meshgrid(special, special)],
        [_any_size(dtype, n, rng), _any_size(dtype, n, rng)],
        rng.uniform(-4, 4, (2, n)) / 3,
        [base, rng.uniform(-1.05, 1.05, n) * underflow / np.log(base)],  # Powers of every size.
        [rng.uniform(0, 9, n), rng.normal(0, 3, n)],
        [rng.uniform(-9, 9, n), rng.integers(-20, 20, n)],
    ]
    return [rounded(np.concatenate(column), dtype) for column in zip(*pairs)]


def ulp_errors(actual, exact, dtype, floor=0.0):
    """In units of the last place of `exact`, or of `floor` if that is larger. A wrong NaN or infinity is infinite."""
    with np.errstate(all="ignore"):
        # Infinity is the number after the largest.
        limit = np.longdouble(2) ** (MAX_EXPONENT[dtype] + 1)
        distance = np.abs(np.clip(actual.astype(exact.dtype), -limit, limit) - np.clip(exact, -limit, limit))
        if dtype != "float16":
            is_zero = flushed(actual, dtype) == 0
            distance = np.where(is_zero, np.maximum(np.abs(exact) - smallest_normal(dtype), 0), distance)
        errors = (distance / unit(np.maximum(np.abs(exact), floor), dtype)).astype(np.float64)
    return np.where(np.isnan(actual) & np.isnan(exact), 0, np.where(np.isnan(errors), np.inf, errors))


def expected(case, xs, dtype):
    return reference.evaluate(case, [flushed(x, dtype) for x in xs], dtype)


def errors(case, xs, dtype, results, exact):
    """The errors of `results`, which like `exact` are the value and then the gradient for each operand at dy = 1.

    A gradient counts wherever it, the value and the operands are numbers.
    """
    low, high = case.absolute or (np.inf, -np.inf)
    floor = np.where((low <= xs[0]) & (xs[0] <= high), 1.0, 0.0)
    counts = ~np.isnan(exact[0]) & ~np.any(np.isnan(xs), axis=0)
    holds = np.full(counts.shape, True)
    if case.passes_through:
        with np.errstate(all="ignore"):
            size = np.abs(case.passes_through(*(x.astype(np.longdouble) for x in xs)))
        working = working_type(dtype)
        holds = ~(((size > 0) & (size < smallest_normal(working))) | ((size > largest(working)) & (size < np.inf)))
    counts &= ~((xs[0] == 0) & np.signbit(xs[0]) & np.isinf(exact[1]) & np.isinf(results[1]))  # A pole has two signs.
    gradients = [
        np.where(counts & holds & ~np.isnan(slope), ulp_errors(actual, slope, dtype, floor), 0)
        for actual, slope in zip(results[1:], exact[1:])
    ]
    excused = ~holds if case.passes_through is np.fmod else False
    return [np.where(excused, 0, ulp_errors(results[0], exact[0], dtype)), *gradients]
