"""References for the transcendentals, the inputs to try them on, and errors in units in the last place."""

from __future__ import annotations

import math

import mpmath
import numpy as np


def _by_mpmath(function):
    def one(x):
        with mpmath.workprec(80):
            return np.longdouble(str(function(mpmath.mpf(x))))

    return lambda xs: np.array([x if np.isnan(x) else one(float(x)) for x in np.clip(xs, -40, 40)], np.longdouble)


def _error_function(name):
    precise, plain = _by_mpmath(getattr(mpmath, name)), np.vectorize(getattr(math, name), otypes=[np.float64])
    return lambda x: plain(x) if x.dtype == np.float64 else np.where(x == 0, plain(x.astype(np.float64)), precise(x))


REFERENCES = {
    **{op: getattr(np, op) for op in ("exp", "expm1", "log", "log1p", "sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{op: getattr(np, "arc" + op[1:]) for op in ("asin", "acos", "atan", "asinh", "acosh", "atanh", "atan2")},
    **{op: _error_function(op) for op in ("erf", "erfc")},
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "pow": np.power,
}


def reference(op, *arrays):
    """`op` in a wider type than that of `arrays`."""
    wide = np.float64 if arrays[0].dtype == np.float32 else np.longdouble
    with np.errstate(all="ignore"):
        return REFERENCES[op](*(x.astype(wide) for x in arrays))


def special_values(dtype):
    info = np.finfo(dtype)
    values = np.array([0, info.tiny, info.eps, 0.5, 1, 1.5, 2, 3, 1e3, 1 / info.eps + 1, 1e30, info.max, np.inf], dtype)
    return np.concatenate([values, -values, np.array([np.nan], dtype)])


def any_normal(dtype, count, rng):
    """Numbers of either sign, spread evenly over the binades."""
    info = np.finfo(dtype)
    magnitudes = np.ldexp(rng.uniform(1, 1.9999999, count), rng.integers(info.minexp, info.maxexp, count))
    return (magnitudes * rng.choice([-1, 1], count)).astype(dtype)


def unary_inputs(dtype, count, seed=0):
    """About 12 `count` numbers: the whole range, and the places where some function is hard."""
    rng, info = np.random.default_rng(seed), np.finfo(dtype)
    small = rng.choice([-1, 1], count) * 2 ** rng.uniform(-info.nmant - 3, 0, count)
    thresholds = np.log([float(info.max), float(info.tiny)])
    groups = [
        *(rng.uniform(-limit, limit, count) for limit in (0.1, 1, 3, 10, 30, 1.1 * thresholds[0])),
        *(any_normal(dtype, count, rng), small, 1 + small, small - 1),
        rng.choice([*thresholds, *-thresholds, np.sqrt(-thresholds[1])], count) + small,
        np.rint(2 ** rng.uniform(0, info.nmant, count)) * (np.pi / 2),
    ]
    return np.concatenate([special_values(dtype), *groups]).astype(dtype)


def binary_inputs(op, dtype, count, seed=0):
    rng = np.random.default_rng(seed)
    pairs = [[grid.ravel() for grid in np.meshgrid(special_values(dtype), special_values(dtype))]]
    pairs.append([any_normal(dtype, count, rng), any_normal(dtype, count, rng)])
    pairs.append(rng.uniform(-4, 4, (2, count)))
    if op == "pow":  # Results over the whole range, where the logarithm's error is magnified most.
        near_one = 1 + rng.choice([-1, 1], count) * 2 ** rng.uniform(-20, -1, count)
        for x in (np.abs(any_normal(dtype, count, rng)), rng.uniform(0.6, 1.5, count), near_one):
            pairs.append([x, rng.uniform(-1.05, 1.05, count) * np.log(np.finfo(dtype).max) / np.log(x)])
        pairs.append([rng.uniform(-9, 0, count), rng.integers(-50, 50, count)])
    return [np.concatenate(column).astype(dtype) for column in zip(*pairs)]


def ulp_errors(actual, exact):
    """Infinite where a NaN, an infinity or the sign of a zero is wrong. A subnormal result may be flushed."""
    info = np.finfo(actual.dtype)
    with np.errstate(all="ignore"):
        nearest = exact.astype(actual.dtype)
        unit = np.ldexp(exact.dtype.type(1), np.maximum(np.frexp(exact)[1] - 1, info.minexp) - info.nmant)
        errors = np.abs(actual - exact) / unit
        errors = np.where(actual == 0, np.maximum(np.abs(exact) - info.tiny, 0) / unit, errors)
    errors = np.where(np.isnan(errors) | (np.signbit(actual) != np.signbit(exact)), np.inf, errors)
    agreed = (np.isnan(actual) & np.isnan(exact)) | (np.isinf(actual) & (actual == nearest))
    return np.where(agreed, 0, np.where((exact == 0) & (actual != 0), np.inf, errors)).astype(np.float64)
