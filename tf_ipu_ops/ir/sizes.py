"""Sizes, strides and offsets: plain integers, or polynomials in sizes that are known only at run time.

What a polynomial cannot say, such as half an image's height, is a symbol that is defined by other sizes.
"""

from __future__ import annotations

import functools
import hashlib
import math
import operator
from typing import Callable, Iterable, Mapping, Tuple, Union

Dim = Union[int, "Size"]
_Symbols = Tuple["Symbol", ...]

TYPICAL = 32
"""What an unknown size is taken to be in an estimate that decides nothing else: Keras's default batch."""

_remembered = functools.lru_cache(maxsize=4096, typed=True)
"""A model has few sizes, and every stage asks the same of them."""


class Symbol(int):
    """A number that is known at run time. As an `int` it is a digest of its definition, so equal ones are equal.

    A free symbol has no operands and stands for 1 or more. The others are a "quotient" that is rounded down, a "min",
    a "max", or an "extent": a polynomial that its kernel requires to be positive, so that it can be an axis's size.
    """

    kind: str
    operands: tuple[Dim, ...]
    least: float

    def __new__(cls, kind: str, *operands: Dim) -> Symbol:
        text = repr((kind, [[([*map(int, names)], c) for names, c in terms(x)] for x in operands]))
        self = super().__new__(cls, int.from_bytes(hashlib.blake2b(text.encode(), digest_size=12).digest(), "big"))
        self.kind, self.operands, self.least = kind, operands, _least_of(kind, operands)
        return self

    def __getnewargs__(self) -> tuple[object, ...]:  # type: ignore[override]
        return (self.kind, *self.operands)

    @property
    def size(self) -> Size:
        return Size((((self,), 1),))

    def __repr__(self) -> str:
        if self.kind == "quotient":
            bare = (isinstance(x, int) or lone_symbol(x) is not None for x in self.operands)
            return " // ".join(str(x) if alone else f"({x})" for x, alone in zip(self.operands, bare)).join("()")
        listed = f"({', '.join(map(repr, self.operands))})" * bool(self.operands)
        return listed if self.kind == "extent" else self.kind + listed

    __str__ = __repr__


class Size:
    """A polynomial with at least one symbol."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: tuple[tuple[_Symbols, int], ...]) -> None:
        self.terms, self._hash = terms, hash(terms)

    def __add__(self, other: Dim) -> Dim:
        return _sum(self, other)

    def __mul__(self, other: Dim) -> Dim:
        return _times(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return quotient(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return quotient(other, self)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Size) and self.terms == other.terms)

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        ordered = sorted(self.terms, key=lambda term: (term[1] < 0, not term[0]))
        parts = ("*".join([str(c)] * (c != 1 or not s) + sorted(map(repr, s))) for s, c in ordered)
        return " + ".join(parts).replace("-1*", "-").replace("+ -", "- ")


@_remembered
def _sum(a: Size, b: Dim) -> Dim:
    return a if b == 0 else _collect((*a.terms, *terms(b)))


@_remembered
def _times(a: Size, b: Dim) -> Dim:
    if not isinstance(b, Size):
        return Size(tuple((s, x * int(b)) for s, x in a.terms)) if b else 0
    return _collect((tuple(sorted(s + t)), x * y) for s, x in a.terms for t, y in b.terms)


def symbol(name: int | str) -> Size:
    """The free symbol of that name or number."""
    return Symbol(name if isinstance(name, str) else f"n{name}").size


def terms(dim: Dim) -> tuple[tuple[_Symbols, int], ...]:
    """(symbols, coefficient) pairs. The constant term has no symbols."""
    return dim.terms if isinstance(dim, Size) else (((), dim),)


def _collect(parts: Iterable[tuple[_Symbols, int]]) -> Dim:
    total: dict[_Symbols, int] = {}
    for names, coefficient in parts:
        total[names] = total.get(names, 0) + coefficient
    kept = tuple(sorted(term for term in total.items() if term[1]))
    return Size(kept) if any(names for names, _ in kept) else total.get((), 0)


def symbols(dims: Iterable[Dim]) -> set[Symbol]:
    """The symbols that `dims` are polynomials in."""
    return {name for dim in dims if type(dim) is Size for names, _ in dim.terms for name in names}


def all_symbols(dims: Iterable[Dim]) -> set[Symbol]:
    """The symbols of `dims`, and those that define them."""
    seen: set[Symbol] = set()
    pending = symbols(dims)
    while pending:
        seen |= pending
        pending = symbols(x for name in pending for x in name.operands) - seen
    return seen


def free_symbols(dims: Iterable[Dim]) -> set[Symbol]:
    """The free symbols on which `dims` depend."""
    return {name for name in all_symbols(dims) if not name.operands}


def lone_symbol(dim: Dim) -> Symbol | None:
    """The symbol that `dim` is, if it is nothing more."""
    (names, coefficient), *others = terms(dim)
    return names[0] if len(names) == 1 == coefficient and not others else None


def least(dim: Dim) -> float:
    """A bound below `dim`, whatever the symbols are."""
    total = 0.0
    for names, coefficient in terms(dim):
        if names and (coefficient < 0 or any(name.least < 0 for name in names)):
            return -math.inf
        total += coefficient * math.prod(name.least for name in names)
    return total


def _least_of(kind: str, operands: tuple[Dim, ...]) -> float:
    bounds = [least(x) for x in operands]
    if kind == "quotient":
        return -math.inf if bounds[0] < 0 else bounds[0] // operands[1] if isinstance(operands[1], int) else 0
    return {"min": min, "max": max}[kind](bounds) if kind in ("min", "max") else max([1, *bounds])


def at_least(a: Dim, b: Dim) -> bool:
    """Whether a >= b is certain."""
    difference = a - b
    return difference >= 0 if isinstance(difference, int) else _is_never_negative(difference)


@_remembered
def _is_never_negative(difference: Size) -> bool:
    if least(difference) >= 0 or least(expanded(difference)) >= 0:
        return True
    for names, coefficient in terms(expanded(difference)):  # A minimum is at most each operand, and so on.
        if len(names) == 1 and names[0].kind == ("min" if coefficient < 0 else "max"):
            rest = expanded(difference) - names[0].size * coefficient
            return any(least(expanded(rest + x * coefficient)) >= 0 for x in names[0].operands)
    return False


def is_extent(dim: Dim) -> bool:
    """Whether `dim` is a product of positive factors, as the size of every axis and loop must be."""
    (names, coefficient), *others = terms(dim)
    return not others and coefficient > 0 and all(name.least >= 1 for name in names)


@_remembered
def extent(dim: Dim) -> Dim:
    """`dim` as a product of positive factors. Unless it is an integer, the caller ensures that it is positive."""
    if isinstance(dim, int) or is_extent(dim):
        return dim
    dim = expanded(dim)
    if isinstance(dim, int) or is_extent(dim):
        return dim
    shared = functools.reduce(math.gcd, (abs(coefficient) for _, coefficient in dim.terms))
    return Symbol("extent", exactly(dim, shared)).size * shared


def expanded(dim: Dim) -> Dim:
    """`dim` with each extent replaced by its polynomial. Sizes that are reached in different ways meet in this form."""
    if isinstance(dim, int) or all(name.kind != "extent" for names, _ in dim.terms for name in names):
        return dim
    return _mapped(dim, lambda name: name.operands[0] if name.kind == "extent" else name.size)


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def quotient(a: Dim, b: Dim) -> Dim:
    """a // b for a positive `b`. Nested quotients by integers become one, so each has a single form."""
    return a // b if isinstance(a, int) and isinstance(b, int) else _quotient(a, b)


@_remembered
def _quotient(a: Dim, b: Dim) -> Dim:
    exact = divide(a, b) if is_extent(b) else None
    if exact is not None:
        return exact
    if not isinstance(b, int):
        return Symbol("quotient", a, b).size
    parts = terms(expanded(a))
    whole = _collect((names, c // b) for names, c in parts if not names or c % b == 0)
    rest = _collect((names, c if names else c % b) for names, c in parts if not names or c % b)
    if isinstance(rest, int):
        return whole
    shared = functools.reduce(math.gcd, (abs(c) for names, c in rest.terms if names), b)
    if shared > 1:
        return whole + quotient(_collect((names, c // shared) for names, c in rest.terms), b // shared)
    for names, coefficient in rest.terms:
        if len(names) == 1 == coefficient and names[0].kind == "quotient" and isinstance(names[0].operands[1], int):
            inner, divisor = names[0].operands
            return whole + quotient(inner + (rest - names[0].size) * divisor, divisor * b)
    return whole + Symbol("quotient", rest, b).size


def divide_up(a: Dim, b: Dim) -> Dim:
    return quotient(a + b - 1, b)


def minimum(*dims: Dim) -> Dim:
    return functools.reduce(lambda a, b: b if at_least(a, b) else a if at_least(b, a) else _pair("min", a, b), dims)


def maximum(*dims: Dim) -> Dim:
    return functools.reduce(lambda a, b: a if at_least(a, b) else b if at_least(b, a) else _pair("max", a, b), dims)


def _pair(kind: str, a: Dim, b: Dim) -> Dim:
    return Symbol(kind, *sorted((a, b), key=terms)).size


@_remembered
def divide(a: Dim, b: Dim) -> Dim | None:
    """a / b for an extent `b`, or None unless it is exact whatever the symbols are."""
    if isinstance(a, int) and isinstance(b, int):
        return None if a % b else a // b
    ((divisors, scale),) = terms(b)
    parts = []
    for names, coefficient in terms(a):
        left = _without(names, divisors)
        if coefficient % scale or (coefficient and len(left) != len(names) - len(divisors)):
            return None
        parts.append((left, coefficient // scale))
    return _collect(parts)


def exactly(a: Dim, b: Dim) -> Dim:
    """a / b, where that is known to be exact."""
    result = divide(a, b)
    if result is None:
        raise ArithmeticError(f"{b} does not divide {a}.")
    return result


@_remembered
def gcd(a: Dim, b: Dim) -> Dim:
    """The greatest common divisor of two extents."""
    ((s, x),), ((t, y),) = terms(a), terms(b)
    return _collect([(_without(s, _without(s, t)), math.gcd(x, y))])


def _without(names: _Symbols, removed: _Symbols) -> _Symbols:
    left = list(names)
    for name in removed:
        if name in left:
            left.remove(name)
    return tuple(left)


def _mapped(dim: Dim, value: Callable[[Symbol], Dim]) -> Dim:
    return sum(coefficient * product(map(value, names)) for names, coefficient in terms(dim))


_DEFINITIONS: dict[str, Callable[..., Dim]] = {"quotient": quotient, "min": minimum, "max": maximum, "extent": extent}
_ESTIMATES: dict[str, Callable[..., int]] = {
    **{"quotient": operator.floordiv, "min": min, "max": max},
    "extent": functools.partial(max, 1),
}


def substitute(dim: Dim, values: Mapping[Symbol, Dim]) -> Dim:
    """`dim` with some symbols replaced, also in the definitions of the others."""
    found: dict[Symbol, Dim] = {}

    def value(name: Symbol) -> Dim:
        if name not in found:
            operands = tuple(_mapped(x, value) for x in name.operands)
            changed = operands != name.operands
            found[name] = (
                values[name] if name in values else _DEFINITIONS[name.kind](*operands) if changed else name.size
            )
        return found[name]

    return dim if isinstance(dim, int) else _mapped(dim, value)


@_remembered
def scaled(dim: Dim, factor: float) -> Dim:
    """About `dim * factor` for an extent `dim`, and at least 1."""
    ((names, coefficient),) = terms(dim)
    return _collect([(names, max(1, round(coefficient * factor)))])


def estimate(dim: Dim, unknown: int = TYPICAL) -> int:
    """The value of `dim` if every free symbol is `unknown`."""
    return dim if isinstance(dim, int) else _estimate(dim, unknown)


@_remembered
def _estimate(dim: Size, unknown: int) -> int:
    def value(name: Symbol) -> int:
        return _ESTIMATES[name.kind](*(estimate(x, unknown) for x in name.operands)) if name.operands else unknown

    return sum(coefficient * math.prod(map(value, names)) for names, coefficient in dim.terms)
