"""What each op should compute, written apart from the op table. It needs only NumPy and mpmath.

Each function takes a namespace `m` first, so that one definition serves NumPy's wide types and mpmath.
"""

from __future__ import annotations

import math
from types import SimpleNamespace
from typing import Any, Callable, NamedTuple

import mpmath
import numpy as np

from tf_ipu_ops import ops

INF = math.inf
EVERYWHERE = (-INF, INF)
NEAR_MINUS_ONE = (-2.5, -0.25)

_SHARED = ("exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tan", "sinh", "cosh", "tanh", "floor", "ceil", "sign")
_INVERSES = ("asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh")

NUMPY = SimpleNamespace(
    **{name: getattr(np, name) for name in (*_SHARED, "where", "maximum", "minimum", "rint", "fmod", "mod", "power")},
    **{name: getattr(np, "arc" + name[1:]) for name in _INVERSES},
    **{name: np.vectorize(getattr(math, name), otypes=[np.float64]) for name in ("erf", "erfc")},
    number=lambda text, like: like.dtype.type(text),
    pi=np.pi,
)
MPMATH = SimpleNamespace(
    **{name: getattr(mpmath, name) for name in (*_SHARED, *_INVERSES, "erf", "erfc", "power", "pi")},
    where=lambda condition, a, b: a if condition else b,
    maximum=max,
    minimum=min,
    rint=mpmath.nint,
    fmod=lambda x, y: mpmath.sign(x) * (abs(x) % abs(y)),
    mod=lambda x, y: x % y,
    number=lambda text, like: mpmath.mpf(text),
)


class Case(NamedTuple):
    op: ops.Op
    value: Callable[..., Any]
    slopes: tuple[Callable[..., Any], ...]
    absolute: tuple[float, float] | None
    """The range of x in which the gradient's error bound is absolute."""
    needs_mpmath: bool
    """Whether long double is too short to be the reference for float64."""
    passes_through: Callable[..., Any] | None
    """An intermediate result. Where it is subnormal or overflows, the error bound does not hold."""


CASES: dict[str, Case] = {}


def case(name, value, *slopes, absolute=None, needs_mpmath=False, passes_through=None, **parameters):
    """Parameters other than Keras's defaults are exact in every float type."""
    label = name + (f"({', '.join(f'{key}={number}' for key, number in parameters.items())})" if parameters else "")
    CASES[label] = Case(ops.FUNCTIONS[name].bind(**parameters), value, slopes, absolute, needs_mpmath, passes_through)


def constant(number):
    return lambda m, *xs: number


def clip(m, x, low, high):
    return m.minimum(m.maximum(x, low), high)


def bounded(m, x):
    """Nothing that decays as e^-|x| is left of float64 beyond this."""
    return clip(m, x, -2000, 2000)


def logistic(m, x):
    small = m.exp(-abs(bounded(m, x)))
    return m.where(x < 0, small, 1) / (1 + small)


def softplus(m, x):
    return m.maximum(x, 0) + m.log1p(m.exp(-abs(bounded(m, x))))


def bell(m, x):
    return 2 / m.sqrt(m.pi) * m.exp(-(bounded(m, x) ** 2))


def gated(name, gate, rise, **options):
    """x gate(x), where `rise` is the derivative of the gate."""
    case(
        name,
        lambda m, x: m.maximum(x, -2000) * gate(m, bounded(m, x)),
        lambda m, x: gate(m, bounded(m, x)) + bounded(m, x) * rise(m, bounded(m, x)),
        absolute=NEAR_MINUS_ONE,
        **options,
    )


def cubic(m, x, weight=1):
    return m.sqrt(8 / m.pi) * (1 + weight * m.number("0.044715", x) * x * x)


def exponential_unit(name, right, left, rate=1, **parameters):
    """right x for x > 0, and left (e^(x / rate) - 1) below."""
    case(
        name,
        lambda m, x: m.where(x > 0, m.number(right, x) * x, m.number(left, x) * m.expm1(bounded(m, x / rate))),
        lambda m, x: m.where(
            x >= 0 if name == "selu" else x > 0,
            m.number(right, x),
            m.number(left, x) / rate * m.exp(bounded(m, x / rate)),
        ),
        **parameters,
    )


def squareplus(b, /, **parameters):
    def small(m, x):
        return b / 2 / (abs(x) + m.sqrt(x * x + b))

    case(
        "squareplus",
        lambda m, x: m.maximum(x, 0) + small(m, x),
        lambda m, x: m.where(x < 0, small(m, x) / m.sqrt(x * x + b), 1 - small(m, x) / m.sqrt(x * x + b)),
        **parameters,
    )


def shrink(name, width, shift, **parameters):
    case(
        name,
        lambda m, x: m.where(abs(x) <= width, 0, x - m.sign(x) * shift),
        lambda m, x: m.where(abs(x) <= width, 0, 1),
        **parameters,
    )


def step(name, edge, below, **parameters):
    case(name, lambda m, x: m.where(x <= edge, below, x), lambda m, x: m.where(x <= edge, 0, 1), **parameters)


def tanh_shrink(m, x):
    series = x**3 * (1 - x**2 * (2 - x**2 * (17 - x**2 * 62 / 9) / 21) / 5) / 3
    return m.where(abs(x) < 2.0**-9, series, x - m.tanh(x))


def over_squared_norm(m, a, b):
    norm = a * a + b * b
    return m.where((norm == 0) | (norm == INF), 0, a / m.where(norm == 0, 1, norm))


def quotient(m, x, y):
    return m.rint((x - m.fmod(x, y)) / y)


def zero_wins(m, a, b):
    return m.where((a == 0) | (b == 0), 0, a * b)


# Arithmetic and rounding.
case("linear", lambda m, x: x, constant(1))
case("negative", lambda m, x: -x, constant(-1))
case("scale", lambda m, x: x, constant(1))
case("scale", lambda m, x: -0.375 * x, constant(-0.375), factor=-0.375)
case("reciprocal", lambda m, x: 1 / x, lambda m, x: -1 / x**2)
case("abs", lambda m, x: abs(x), lambda m, x: m.sign(x))
case("sign", lambda m, x: m.sign(x), constant(0))
case("floor", lambda m, x: m.floor(x), constant(0))
case("ceil", lambda m, x: m.ceil(x), constant(0))
case("round", lambda m, x: m.rint(x), constant(0))
case("clip", lambda m, x: x, constant(1))
case(
    "clip",
    lambda m, x: clip(m, x, -0.5, 2),
    lambda m, x: m.where((x >= -0.5) & (x <= 2), 1, 0),
    min_value=-0.5,
    max_value=2,
)
case("add", lambda m, x, y: x + y, constant(1), constant(1))
case("subtract", lambda m, x, y: x - y, constant(1), constant(-1))
case("multiply", lambda m, x, y: x * y, lambda m, x, y: y, lambda m, x, y: x)
case("divide", lambda m, x, y: x / y, lambda m, x, y: 1 / y, lambda m, x, y: -x / y**2)
case(
    "maximum",
    lambda m, x, y: m.maximum(x, y),
    lambda m, x, y: m.where(x >= y, 1, 0),
    lambda m, x, y: m.where(x >= y, 0, 1),
)
case(
    "minimum",
    lambda m, x, y: m.minimum(x, y),
    lambda m, x, y: m.where(x <= y, 1, 0),
    lambda m, x, y: m.where(x <= y, 0, 1),
)
case("fmod", lambda m, x, y: m.fmod(x, y), constant(1), lambda m, x, y: -quotient(m, x, y), passes_through=np.fmod)
case(
    "mod",
    lambda m, x, y: m.mod(x, y),
    constant(1),
    lambda m, x, y: m.where(m.mod(x, y) == m.fmod(x, y), 0, 1) - quotient(m, x, y),
    passes_through=np.fmod,
)

# Powers, exponentials and the error function.
case("square", lambda m, x: x * x, lambda m, x: 2 * x)
case("sqrt", lambda m, x: m.sqrt(x), lambda m, x: 0.5 / m.sqrt(x))
case("rsqrt", lambda m, x: 1 / m.sqrt(x), lambda m, x: -0.5 / (x * m.sqrt(x)))
case(
    "pow",
    lambda m, x, y: m.power(x, y),
    lambda m, x, y: zero_wins(
        m, y, m.where((x == 0) | (abs(x) == INF), m.power(x, y - 1), m.power(x, y) / m.where(x == 0, 1, x))
    ),
    lambda m, x, y: m.where(x <= 0, 0, zero_wins(m, m.power(x, y), m.log(x))),
    passes_through=np.power,
)
case("exp", lambda m, x: m.exp(x), lambda m, x: m.exp(x))
case("expm1", lambda m, x: m.expm1(x), lambda m, x: m.exp(x))
case("log", lambda m, x: m.log(x), lambda m, x: 1 / x)
case("log1p", lambda m, x: m.log1p(x), lambda m, x: 1 / (1 + x))
case("erf", lambda m, x: m.erf(bounded(m, x)), bell, needs_mpmath=True)
case("erfc", lambda m, x: m.erfc(bounded(m, x)), lambda m, x: -bell(m, x), needs_mpmath=True)

# Trigonometric and hyperbolic functions.
case("sin", lambda m, x: m.sin(x), lambda m, x: m.cos(x))
case("cos", lambda m, x: m.cos(x), lambda m, x: -m.sin(x))
case("tan", lambda m, x: m.tan(x), lambda m, x: 1 / m.cos(x) ** 2)
case("asin", lambda m, x: m.asin(x), lambda m, x: 1 / m.sqrt((1 - x) * (1 + x)))
case("acos", lambda m, x: m.acos(x), lambda m, x: -1 / m.sqrt((1 - x) * (1 + x)))
case("atan", lambda m, x: m.atan(x), lambda m, x: 1 / (1 + x * x))
case(
    "atan2",
    lambda m, y, x: m.atan2(y, x),
    lambda m, y, x: over_squared_norm(m, x, y),
    lambda m, y, x: -over_squared_norm(m, y, x),
)
case("sinh", lambda m, x: m.sinh(x), lambda m, x: m.cosh(x))
case("cosh", lambda m, x: m.cosh(x), lambda m, x: m.sinh(x))
case("tanh", lambda m, x: m.tanh(x), lambda m, x: 1 / m.cosh(x) ** 2, absolute=EVERYWHERE)
case("asinh", lambda m, x: m.asinh(x), lambda m, x: 1 / m.sqrt(x * x + 1))
case("acosh", lambda m, x: m.acosh(x), lambda m, x: 1 / m.sqrt((x - 1) * (x + 1)))
case("atanh", lambda m, x: m.atanh(x), lambda m, x: 1 / ((1 - x) * (1 + x)))

# Activations with straight pieces.
case("relu", lambda m, x: m.maximum(x, 0), lambda m, x: m.where(x > 0, 1, 0))
case(
    "relu",
    lambda m, x: m.where(x <= 0.5, 0.375 * (x - 0.5), m.minimum(x, 4)),
    lambda m, x: m.where(x < 0.5, 0.375, m.where((x > 0.5) & (x <= 4), 1, 0)),
    negative_slope=0.375,
    max_value=4,
    threshold=0.5,
)
case("relu6", lambda m, x: clip(m, x, 0, 6), lambda m, x: m.where((x > 0) & (x < 6), 1, 0))
case("leaky_relu", lambda m, x: m.where(x > 0, x, x / 5), lambda m, x: m.where(x > 0, 1, m.number("0.2", x)))
case(
    "prelu",
    lambda m, x, alpha: m.where(x >= 0, x, m.where(x != x, x, zero_wins(m, alpha, x))),
    lambda m, x, alpha: m.where(x < 0, alpha, m.sign(x)),
    lambda m, x, alpha: m.minimum(x, 0),
)
step("threshold", 0, 0)
step("threshold", -1.5, 7, threshold=-1.5, default_value=7)
step("thresholded_relu", 1, 0)
shrink("shrink", 0.5, 0)
shrink("shrink", 2, 1.25, lambd=2, bias=1.25)
shrink("hard_shrink", 0.5, 0)
shrink("soft_shrink", 0.5, 0.5)
case("hard_tanh", lambda m, x: clip(m, x, -1, 1), lambda m, x: m.where(abs(x) <= 1, 1, 0))
case("hard_sigmoid", lambda m, x: clip(m, (x + 3) / 6, 0, 1), lambda m, x: m.where(abs(x) < 3, x**0 / 6, 0))
case("sparse_sigmoid", lambda m, x: clip(m, (x + 1) / 2, 0, 1), lambda m, x: m.where(abs(x) < 1, 0.5, 0))

# Curved activations.
case("sigmoid", logistic, lambda m, x: logistic(m, x) * logistic(m, -x), absolute=EVERYWHERE)
case("softsign", lambda m, x: m.where(abs(x) == INF, m.sign(x), x / (1 + abs(x))), lambda m, x: 1 / (1 + abs(x)) ** 2)
case("softplus", softplus, logistic)
case("log_sigmoid", lambda m, x: -softplus(m, -x), lambda m, x: logistic(m, -x))
case(
    "sparse_plus",
    lambda m, x: m.where(x >= 1, x, m.maximum(x + 1, 0) ** 2 / 4),
    lambda m, x: clip(m, (x + 1) / 2, 0, 1),
)
case("tanh_shrink", tanh_shrink, lambda m, x: m.tanh(x) ** 2, needs_mpmath=True)
case(
    "hard_silu",
    lambda m, x: m.maximum(x, -3) * clip(m, (x + 3) / 6, 0, 1),
    lambda m, x: m.where(abs(x) < 3, (2 * x + 3) / 6, m.where(x > 0, 1, 0)),
)
squareplus(4)
squareplus(0.75, b=0.75)
exponential_unit("elu", "1", "1")
exponential_unit("elu", "1", "2.5", alpha=2.5)
exponential_unit("celu", "1", "1")
exponential_unit("celu", "1", "0.75", rate=0.75, alpha=0.75)
exponential_unit("selu", "1.0507009873554804934193349852946", "1.7580993408473768599402175208123")
gated("silu", logistic, lambda m, x: logistic(m, x) * logistic(m, -x))
gated("mish", lambda m, x: m.tanh(softplus(m, x)), lambda m, x: logistic(m, x) / m.cosh(softplus(m, x)) ** 2)
gated(
    "gelu",
    lambda m, x: m.erfc(-x / m.sqrt(2)) / 2,
    lambda m, x: m.exp(-x * x / 2) / m.sqrt(2 * m.pi),
    needs_mpmath=True,
)
gated(
    "gelu",
    lambda m, x: logistic(m, x * cubic(m, x)),
    lambda m, x: logistic(m, x * cubic(m, x)) * logistic(m, -x * cubic(m, x)) * cubic(m, x, 3),
    needs_mpmath=True,
    approximate=True,
)


def evaluate(case, xs, dtype):
    """The value and then each slope at the arrays `xs`, in a type wider than `dtype`."""
    wide = np.longdouble if dtype == "float64" else np.float64
    functions = (case.value, *case.slopes)
    with np.errstate(all="ignore"):
        if case.needs_mpmath and dtype == "float64":
            return [np.array([_by_mpmath(f, x) for x in xs[0].tolist()], wide) for f in functions]
        xs = [np.asarray(x, wide) for x in xs]
        return [np.broadcast_to(np.asarray(f(NUMPY, *xs), wide), xs[0].shape) for f in functions]


def _by_mpmath(function, x):
    with mpmath.workprec(96):
        y = mpmath.nan if math.isnan(x) else function(MPMATH, mpmath.mpf(x))
        return to_long_double(y)


def to_long_double(y):
    if not mpmath.isfinite(y):
        return np.longdouble(float(y))
    fraction, exponent = mpmath.frexp(y)
    high = float(fraction)
    return np.ldexp(np.longdouble(high) + float(fraction - high), max(-5000, min(5000, int(exponent))))
