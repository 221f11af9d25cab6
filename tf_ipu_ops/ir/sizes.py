"""Sizes, strides and offsets: plain integers, or polynomials in sizes that are known only at run time."""

from __future__ import annotations

import functools
import math
from typing import Callable, Iterable, Tuple, Union

Dim = Union[int, "Size"]
_Symbols = Tuple[int, ...]

TYPICAL = 32
"""What an unknown size is taken to be where a choice depends on it: Keras's default batch."""


class Size:
    """A polynomial with at least one symbol. Every symbol stands for a number that is 1 or more."""

    __slots__ = ("terms",)

    def __init__(self, terms: tuple[tuple[_Symbols, int], ...]) -> None:
        self.terms = terms

    def __add__(self, other: Dim) -> Dim:
        return _collect((*self.terms, *terms(other)))

    def __mul__(self, other: Dim) -> Dim:
        return _collect((tuple(sorted(s + t)), a * b) for s, a in self.terms for t, b in terms(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(self.terms)

    def __repr__(self) -> str:
        return " + ".join("*".join([str(c)] * (c != 1 or not s) + [f"n{i}" for i in s]) for s, c in self.terms)


def symbol(number: int) -> Size:
    return Size((((number,), 1),))


def terms(dim: Dim) -> tuple[tuple[_Symbols, int], ...]:
    """(symbols, coefficient) pairs. The constant term has no symbols."""
    return dim.terms if isinstance(dim, Size) else (((), dim),)


def _collect(parts: Iterable[tuple[_Symbols, int]]) -> Dim:
    total: dict[_Symbols, int] = {}
    for names, coefficient in parts:
        total[names] = total.get(names, 0) + coefficient
    kept = tuple(sorted(term for term in total.items() if term[1]))
    return Size(kept) if any(names for names, _ in kept) else total.get((), 0)


def symbols(dims: Iterable[Dim]) -> set[int]:
    return {number for dim in dims if isinstance(dim, Size) for names, _ in dim.terms for number in names}


def lone_symbol(dim: Dim) -> int | None:
    """The symbol of which `dim` is a multiple, if there is one: its value follows from `dim`'s."""
    (names, coefficient), *others = terms(dim)
    return names[0] if len(names) == 1 and coefficient > 0 and not others else None


def is_extent(dim: Dim) -> bool:
    """Whether `dim` is a product of positive factors, as the size of every axis and loop must be."""
    return len(terms(dim)) == 1 and terms(dim)[0][1] > 0


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def divide(a: Dim, b: Dim) -> Dim | None:
    """a / b for an extent `b`, or None unless it is exact whatever the symbols are."""
    if isinstance(a, int) and isinstance(b, int):
        return None if a % b else a // b
    ((divisors, scale),) = terms(b)
    quotient = []
    for names, coefficient in terms(a):
        left = _without(names, divisors)
        if coefficient % scale or (coefficient and len(left) != len(names) - len(divisors)):
            return None
        quotient.append((left, coefficient // scale))
    return _collect(quotient)


def exactly(a: Dim, b: Dim) -> Dim:
    """a / b, where that is known to be exact."""
    quotient = divide(a, b)
    if quotient is None:
        raise ArithmeticError(f"{b} does not divide {a}.")
    return quotient


def gcd(a: Dim, b: Dim) -> Dim:
    """The greatest common divisor of two extents."""
    ((s, x),), ((t, y),) = terms(a), terms(b)
    return _collect([(_without(s, _without(s, t)), math.gcd(x, y))])


def _without(names: _Symbols, removed: _Symbols) -> _Symbols:
    left = list(names)
    for number in removed:
        if number in left:
            left.remove(number)
    return tuple(left)


def substitute(dim: Dim, value: Callable[[int], Dim]) -> Dim:
    if isinstance(dim, int):
        return dim
    return sum(coefficient * product(map(value, names)) for names, coefficient in dim.terms)


def scaled(extent: Dim, factor: float) -> Dim:
    """About `extent * factor`, and at least 1."""
    ((names, coefficient),) = terms(extent)
    return _collect([(names, max(1, round(coefficient * factor)))])


@functools.lru_cache(maxsize=4096)
def estimate(dim: Dim, unknown: int = TYPICAL) -> int:
    return sum(coefficient * unknown ** len(names) for names, coefficient in terms(dim))
