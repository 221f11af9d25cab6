"""Finds a kernel's unknown sizes from its arguments, and numbers the symbols of a plan."""

from __future__ import annotations

import copy
from typing import Iterable, Iterator, Sequence

from tf_ipu_ops.compiler import plan_format
from tf_ipu_ops.compiler.plan_format import Definition, Rule, Term
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.kernel import Tensor
from tf_ipu_ops.ir.sizes import Dim, Symbol


class Symbols:
    """The definitions that the shim evaluates, in order, before it runs a kernel.

    Where the arguments leave a symbol open, as a product does its factors, any value that explains them serves: all
    that a kernel computes follows from its arguments' sizes. The shim checks that they are explained.
    """

    def __init__(self, arguments: Sequence[Tensor]) -> None:
        self.definitions: list[Definition] = []
        self._numbers: dict[Symbol, int] = {}
        self._sizes: dict[Dim, plan_format.Size] = {}
        self._measures: dict[Symbol, Definition] = {}
        self.solved: dict[Symbol, Dim] = {}
        equations: dict[Dim, Dim] = {}
        for expected, rule, a, b in _measurements(arguments):
            if not isinstance(expected, int) and expected not in equations:
                measure = Symbol(f"{rule.name}_{a}_{b}")
                measure.least = float("-inf")
                self._measures[measure] = Definition(rule, self.size(a), self.size(b))
                equations[expected] = measure.size
        self._solve(equations)

    def continued(self) -> Symbols:
        """A table whose definitions follow this one's."""
        other = copy.copy(self)
        other.definitions, other._numbers, other._sizes = [], dict(self._numbers), dict(self._sizes)
        return other

    def size(self, dim: Dim) -> plan_format.Size:
        if dim not in self._sizes:
            terms = dict(sizes.terms(dim))
            constant = int(terms.pop((), 0))
            self._sizes[dim] = plan_format.Size(
                constant, [Term(c, list(map(self._number, names))) for names, c in terms.items()]
            )
        return self._sizes[dim]

    def sizes(self, dims: Iterable[Dim]) -> list[plan_format.Size]:
        return list(map(self.size, dims))

    def _number(self, name: Symbol) -> int:
        if name not in self._numbers:
            operands = name.operands or (self.solved.get(name, 0),)
            alias = sizes.lone_symbol(operands[0]) if name in self.solved else None
            if name in self._measures or alias in self._measures:
                definition = self._measures[alias or name]
            elif name.operands or name in self.solved:
                rule = Rule[name.kind.upper()] if name.operands else Rule.EXTENT
                definition = Definition(rule, *self.sizes((*operands, 0)[:2]))
            else:
                raise ValueError(f"No argument tells the size {name}.")
            self._numbers[name] = len(self._numbers)
            self.definitions.append(definition)
        return self._numbers[name]

    def _unknown(self, dim: Dim) -> set[Symbol]:
        return sizes.free_symbols([dim]) - self.solved.keys()

    def _solve(self, equations: dict[Dim, Dim]) -> None:
        while True:
            equations = {expected: actual for expected, actual in equations.items() if self._unknown(expected)}
            if not equations:
                return
            candidates: dict[Symbol, list[tuple[bool, Dim]]] = {}
            for expected, actual in equations.items():
                for name, is_exact, value in self._inverted(expected, actual, choose=False):
                    candidates.setdefault(name, []).append((is_exact, value))
            exact = {name: value for name, found in candidates.items() for is_exact, value in found if is_exact}
            bounded = {name: sizes.maximum(1, *(value for _, value in found)) for name, found in candidates.items()}
            name, _, value = next(self._inverted(*next(iter(equations.items())), choose=True))
            self.solved.update(exact or bounded or {name: sizes.maximum(1, value)})

    def _inverted(self, expected: Dim, actual: Dim, choose: bool) -> Iterator[tuple[Symbol, bool, Dim]]:
        """A free symbol, whether `actual` fixes it, and its least value. If it must `choose`, that is a guess."""
        parts = sorted(part for part in sizes.terms(expected) for name in part[0] if self._unknown(name.size))
        names, coefficient = min(parts, key=lambda part: part[1])
        name = next(name for name in names if self._unknown(name.size))
        if len(parts) > 1 and not choose:
            return
        factor = sizes.product(other.size for other in names if other != name) * coefficient
        value = actual - (expected - name.size * factor)
        if len(parts) > 1:
            value = 1
        else:  # `actual` may be the least that a quotient's numerator can be, so `expected` must not fall short of it.
            value = sizes.divide_up(value, factor) if coefficient > 0 else sizes.quotient(-value, -factor)
        open_operands = [x for x in name.operands if self._unknown(x)]
        if not name.operands:
            yield name, True, value
        elif choose or len(open_operands) == 1:
            scale = name.operands[1] if name.kind == "quotient" and not self._unknown(name.operands[1]) else 1
            for found, is_exact, solution in self._inverted(open_operands[0], value * scale, choose):
                yield found, is_exact and name.kind == "extent", solution


def _measurements(arguments: Sequence[Tensor]) -> Iterator[tuple[Dim, Rule, int, int]]:
    for number, (buffer, shape) in enumerate(arguments):
        if shape is None:
            yield buffer.size, Rule.ELEMENTS, number, 0
        yield from ((size, Rule.AXIS, number, axis) for axis, size in enumerate(shape or ()))
    for number, (buffer, _) in enumerate(arguments):
        yield from (
            (value, Rule.VALUE, number, i) for i, value in enumerate(() if buffer.known is None else buffer.known)
        )
