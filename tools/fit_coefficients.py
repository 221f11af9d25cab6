"""Fits the polynomials and tables of the CPU back end: `python tools/fit_coefficients.py` rewrites coefficients.py.

A fit is weighted least squares at Chebyshev nodes, which is close to minimax. Coefficients are rounded from the lowest
up, and the higher ones absorb each rounding. A stated error is relative to the function's result, in exact arithmetic.
"""

from __future__ import annotations

import textwrap
from pathlib import Path
from typing import Any, Callable, Iterator, Sequence, Tuple

from mpmath import mp, mpf

OUTPUT = Path(__file__).parents[1] / "tf_ipu_ops/compiler/vecmath/coefficients.py"
PRECISION = {"float32": 24, "float64": 53}
NODES = 96
mp.prec = 400

Function = Callable[[Any], Any]
Entry = Tuple[str, str, Any]  # Name, comment and value.


def nearest(x: Any, bits: int) -> Any:
    with mp.workprec(bits):
        return +x


def fit(f: Function, weight: Function, low: Any, high: Any, degree: int, bits: int) -> tuple[list[Any], Any]:
    """The coefficients of the P that makes weight * (P - f) small, and the greatest value of that."""
    xs = [(mpf(low) + high + (mpf(high) - low) * mp.cospi(mpf(2 * i + 1) / (2 * NODES))) / 2 for i in range(NODES)]
    ys, weights = [f(x) for x in xs], [weight(x) for x in xs]
    moments = [mp.fsum(w * w * x**k for x, w in zip(xs, weights)) for k in range(2 * degree + 1)]
    rows = [
        [*moments[k : k + degree + 1], mp.fsum(w * w * y * x**k for x, y, w in zip(xs, ys, weights))]
        for k in range(degree + 1)
    ]
    for k in range(degree, 0, -1):
        rows[:k] = [[a - b * row[k] / rows[k][k] for a, b in zip(row, rows[k])] for row in rows[:k]]
    result: list[Any] = []
    for k, row in enumerate(rows):
        result.append(nearest((row[-1] - mp.fdot(row[:k], result)) / row[k], bits))
    fitted = (mp.fsum(c * x**power for power, c in enumerate(result)) for x in xs)
    return result, max(abs(w * (value - y)) for value, y, w in zip(fitted, ys, weights))


def power_of_two(error: Any) -> str:
    return f"2^{float(mp.log(error, 2)):.1f}"


def erfcx(x: Any) -> Any:
    return mp.exp(x * x) * mp.erfc(x)


def polynomials(dtype: str) -> Iterator[Entry]:
    bits, double = PRECISION[dtype], dtype == "float64"

    def entry(name: str, form: str, f: Function, weight: Function, low: Any, high: Any, *degrees: int) -> Entry:
        coefficients, error = fit(f, weight, low, high, degrees[double], bits)
        return name, f"{form} on [{float(low):.4g}, {float(high):.4g}], within {power_of_two(error)}", coefficients

    def odd(name: str, f: Function, limit: float, *degrees: int) -> Entry:
        def rest(z: Any) -> Any:
            return (f(mp.sqrt(z)) / mp.sqrt(z) - 1) / z

        form = f"{name.lower()}(x) = x + x z P(z), z = x^2"
        return entry(name, form, rest, lambda z: z / (1 + z * rest(z)), 0, limit**2, *degrees)

    def exp_rest(r: Any) -> Any:
        return (mp.expm1(r) - r) / r**2

    for suffix, reach, exp, expm1 in (("", 0.3467, (4, 9), (5, 10)), ("_NARROW", 0.0218, (1, 4), (2, 5))):
        form = "e^r = 1 + r + r^2 P(r)"
        yield entry("EXP" + suffix, form, exp_rest, lambda r: r * r / mp.exp(r), -reach, reach, *exp)
        yield entry("EXPM1" + suffix, form, exp_rest, lambda r: r * r / mp.expm1(r), -reach, reach, *expm1)

    def log_rest(r: Any) -> Any:
        return (mp.log1p(r) - r) / r**2

    *_, low, high = log_table(dtype)
    yield entry("LOG_NARROW", "log(1 + r) = r + r^2 P(r)", log_rest, lambda r: r, low, high, 2, 8)
    form = "log(1 + r) = r - r^2 / 2 + r^3 P(r)"
    yield entry("POW_NARROW", form, lambda r: (log_rest(r) + 0.5) / r, lambda r: r * r, low, high, 2, 9)

    def atanh_rest(z: Any) -> Any:
        return (2 * mp.atanh(mp.sqrt(z) / 2) / mp.sqrt(z) - 1) / z

    yield entry("LOG", "2 atanh(u / 2) = u + u z P(z), z = u^2", atanh_rest, lambda z: z, 0, 0.1178, 2, 6)
    twelfth, form = nearest(mpf(1) / 12, bits), "2 atanh(u / 2) = u + u z (round(1 / 12) + P(z)), z = u^2"
    yield entry("POW", form, lambda z: atanh_rest(z) - twelfth, lambda z: z, 0, 0.1178, 3, 7)

    yield odd("SIN", mp.sin, 0.8, 3, 6)
    form = "cos(x) = 1 - z / 2 + z^2 P(z), z = x^2"
    yield entry("COS", form, lambda z: (mp.cos(mp.sqrt(z)) - 1 + z / 2) / z**2, lambda z: z * z, 0, 0.64, 2, 5)
    yield odd("ASIN", mp.asin, 0.5, 4, 12)
    yield odd("ATAN", mp.atan, 1, 8, 19)

    def erf_ratio(z: Any) -> Any:
        return mp.erf(mp.sqrt(z)) / mp.sqrt(z)

    form = "erf(x) = x + x P(z), z = x^2"
    yield entry("ERF", form, lambda z: erf_ratio(z) - 1, lambda z: 1 / erf_ratio(z), 0, 1, 6, 11)

    def erfcx_rest(t: Any) -> Any:
        x = 3 * t / (1 - t)
        return (1 / erfcx(x) - nearest(mp.sqrt(mp.pi), bits) * x - 1) / t

    form = "exp(-x^2) / erfc(x) = round(sqrt(pi)) x + 1 + t P(t), t = x / (x + 3)"
    yield entry("ERFC", form, erfcx_rest, lambda t: t * erfcx(3 * t / (1 - t)), 0, (0.76, 0.9)[double], 9, 22)


def exp_table(dtype: str) -> Iterator[Entry]:
    exact = [mpf(2) ** (mpf(j) / 16) for j in range(16)]
    powers = [nearest(x, PRECISION[dtype]) for x in exact]
    errors = [nearest(mp.log(x / power), PRECISION[dtype]) for x, power in zip(exact, powers)]
    yield "EXP_TABLE", "rows T and d, where 2^(j / 16) = T[j] e^d[j]", [powers, errors]


def log_table(dtype: str) -> tuple[list[list[Any]], Any, Any]:
    """The table, and the range of r = m R[j] - 1 for 1 <= m < 2 and j = round((m - 1) (size - 1))."""
    bits = PRECISION[dtype]
    size = 32 if dtype == "float32" else 16
    grid = mpf(2) ** (bits - (7 if dtype == "float32" else 10))  # Leaves room to add any exponent times log(2).
    columns, ends = [], []
    for j in range(size):
        inverse = mp.nint(2 * size / (1 + mpf(j) / (size - 1))) / (2 * size)
        ends += [min(max(1 + mpf(j + side) / (size - 1), 1), 2) * inverse - 1 for side in (-0.5001, 0.5001)]
        high = mp.floor(-mp.log(inverse) * grid) / grid
        columns.append((inverse, high, nearest(-mp.log(inverse) - high, bits)))
    assert max(map(abs, ends)) <= 1 / size, "r must be exact"
    return [list(row) for row in zip(*columns)], min(ends), max(ends)


def widening_pieces(name: str, f: Function, limit: float, degree: int, bits: int) -> Entry:
    """16 polynomials that cover [0, limit], four for each binade of 2 + stretch x."""
    stretch = nearest(mpf(29.9) / limit, 12)
    edges = [(2 ** (j // 4 + 1) * (1 + mpf(j % 4) / 4) - 2) / stretch for j in range(17)]
    return pieces(name, f, limit, stretch, edges, degree, bits)


def narrowing_pieces(name: str, f: Function, limit: float, degree: int, bits: int) -> Entry:
    """16 polynomials that cover [0, limit], one for each value of round(x (2 + stretch x))."""
    stretch = nearest((mpf(15.49) / limit - 2) / limit, 12)
    edges = [mpf(0), *((mp.sqrt(1 + stretch * (j + 0.5)) - 1) / stretch for j in range(16))]
    return pieces(name, f, limit, stretch, edges, degree, bits)


def pieces(name: str, f: Function, limit: float, stretch: Any, edges: list[Any], degree: int, bits: int) -> Entry:
    columns, errors = [], []
    for low, high in zip(edges, edges[1:]):
        # The centre is one at which f is almost a float, so the constant term needs no second word.
        candidates = [nearest((low + high) / 2 + (high - low) * k / 997, bits) for k in range(-40, 41)]
        centre = min(candidates, key=lambda x: abs(nearest(f(x), bits) / f(x) - 1)) if low else mpf(0)
        constant = nearest(f(centre), bits)
        rest, error = fit_piece(f, centre, constant, low, high, degree, bits)
        columns.append((centre, constant, *rest))
        errors.append(error)
    comment = f"limit, stretch, centres and coefficients on [0, {limit}], within {power_of_two(max(errors))}"
    return name, comment, [limit, stretch, *map(list, zip(*columns))]


def fit_piece(f: Function, centre: Any, constant: Any, low: Any, high: Any, degree: int, bits: int) -> Any:
    slope, weight = lambda t: (f(centre + t) - constant) / t, lambda t: t / f(centre + t)
    return fit(slope, weight, low - centre, high - centre, degree - 1, bits)


def gamma_polynomials(bits: int) -> Iterator[Entry]:
    def entry(name: str, form: str, f: Function, weight: Function, low: Any, high: Any, degree: int) -> Entry:
        coefficients, error = fit(f, weight, low, high, degree, bits)
        return name, f"{form} on [{low:.4g}, {high:.4g}], within {power_of_two(error)}", coefficients

    def relative(name: str, form: str, f: Function, low: Any, high: Any, degree: int) -> Entry:
        return entry(name, form, f, lambda x: 1 / f(x), low, high, degree)

    def stirling(w: Any) -> Any:
        return mp.loggamma(1 / w) - (1 / w - 0.5) * (-mp.log(w) - 1)

    def middle(t: Any) -> Any:
        return mp.digamma(2 + t) * (2 + t) / (2 + t - zero)

    zero = mp.findroot(mp.digamma, 1.46)
    yield "DIGAMMA_ZERO", "the positive zero of digamma, as a sum", words(zero, 2, bits)
    form = "sin(pi r) / pi = r + r z P(z), z = r^2"
    yield entry("SINC", form, lambda z: (mp.sincpi(mp.sqrt(z)) - 1) / z, lambda z: z, 0, 0.25, 7)
    yield relative("LGAMMA", "lgamma(2 + t) = t P(t)", lambda t: mp.loggamma(2 + t) / t, -0.75, 1, 24)
    yield relative("STIRLING", "lgamma(x) = (x - 1/2) (log(x) - 1) + P(w), w = 1 / x", stirling, 0, 1 / 3, 13)
    yield relative("DIGAMMA", "digamma(x) = (x - zero) P(t) / x, t = x - 2", middle, -1, 1, 20)
    form = "digamma(x) = log(x) + w P(w), w = 1 / x"
    yield entry("DIGAMMA_TAIL", form, lambda w: (mp.digamma(1 / w) + mp.log(w)) / w, lambda w: w, 0, 1 / 3, 12)


def words(x: Any, count: int, bits: int) -> list[Any]:
    return [nearest(x, bits), *words(x - nearest(x, bits), count - 1, bits)] if count else []


def entries(dtype: str) -> Iterator[Entry]:
    bits, double = PRECISION[dtype], dtype == "float64"
    yield "LN2", "log(2) as a sum", words(mp.ln2, 2, bits)
    yield "HALF_PI", "pi / 2 as a sum", words(mp.pi / 2, 3, bits)
    yield "ROOT_PI", "sqrt(pi)", nearest(mp.sqrt(mp.pi), bits)
    yield from polynomials(dtype)
    yield from exp_table(dtype)
    yield "LOG_TABLE", "rows R, high and low, where -log(R[j]) = high[j] + low[j]", log_table(dtype)[0]
    yield widening_pieces("ERF_PIECES", mp.erf, (4, 6)[double], (6, 13)[double], bits)
    yield widening_pieces("ERFCX_PIECES", erfcx, (9.25, 26.75)[double], (6, 14)[double], bits)
    yield narrowing_pieces("ERFC_PIECES", mp.erfc, 4, (7, 13)[double], bits)
    if not double:
        yield widening_pieces("TANH_PIECES", mp.tanh, 9.5, 6, bits)
    else:
        yield from gamma_polynomials(bits)


def literal(value: Any, dtype: str, indent: str) -> str:
    """`value`, a number or nested lists of them, as lines of source that end in a comma."""

    def number(x: Any) -> str:
        return repr(float(f"{float(x):.9g}" if dtype == "float32" else x))

    if not isinstance(value, list):
        return f"{indent}{number(value)},"
    if any(isinstance(item, list) for item in value):
        return "\n".join((f"{indent}(", *(literal(item, dtype, indent + "    ") for item in value), f"{indent}),"))
    text = f"({', '.join(map(number, value))}),"
    return textwrap.fill(text, 120, initial_indent=indent, subsequent_indent=indent + " ", break_on_hyphens=False)


def source() -> Sequence[str]:
    tables: dict[str, list[str]] = {}
    for dtype in PRECISION:
        for name, comment, value in entries(dtype):
            tables.setdefault(name, []).extend((f"    # {comment}", f'    "{dtype}":', literal(value, dtype, " " * 8)))
    with mp.workprec(1400):
        digits = textwrap.wrap(f"{int(mp.ldexp(2 / mp.pi, 1280)):x}", 80)
    return [
        '"""Written by tools/fit_coefficients.py. Polynomials start with their constant term."""',
        "\nfrom __future__ import annotations\n\nfrom typing import Any\n\n# fmt: off",
        *(line for name, lines in tables.items() for line in (f"{name}: dict[str, Any] = {{", *lines, "}")),
        "TWO_OVER_PI_BITS = 1280",
        *("TWO_OVER_PI = int(", *(f'    "{line}"' for line in digits), "    , 16)", ""),
    ]


if __name__ == "__main__":
    OUTPUT.write_text("\n".join(source()))
