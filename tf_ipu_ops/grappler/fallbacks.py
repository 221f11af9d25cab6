"""Puts into words why a kernel ran its original ops.

Each kernel carries a description of what it expects. The shim hands that back with what the kernel received, so a
function can be explained long after its record has gone.
"""

from __future__ import annotations

import enum
import json
import math
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence

import tensorflow as tf

from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.kernel import Kernel
from tf_ipu_ops.ir.sizes import Dim, Symbol

_Terms = Sequence[Any]
"""A size, as `sizes.terms` gives it but with its symbols numbered."""


class Cause(enum.IntEnum):
    ARGUMENTS, CHECK, VARIABLES, ERROR = range(4)


class _Expected(NamedTuple):
    name: str
    dtype: str
    is_flat: bool
    """Whether only its number of elements matters, which is then all of `shape`."""
    shape: Sequence[_Terms]
    values: Sequence[_Terms]


class _Received(NamedTuple):
    dtype: int
    shape: list[int]
    values: list[int]


def describe(
    function: str, node: str, kernel: Kernel, arguments: Sequence[str], ops: Mapping[str, str], checked: Sequence[str]
) -> bytes:
    """A kernel's `description` attribute. `arguments` has its inputs' names, `ops` the op of each member, and `checked`
    the members whose values are checked."""
    table = _SymbolTable()

    def label(name: str) -> str:
        return f"{name} ({ops[name]})" if name in ops else name

    expected = [
        _Expected(
            name,
            buffer.dtype,
            shape is None,
            [table.write(size) for size in ([buffer.size] if shape is None else shape)],
            [table.write(value) for value in ([] if buffer.known is None else buffer.known.tolist())],
        )
        for name, (buffer, shape) in zip(arguments, (*kernel.inputs, *kernel.variables))
    ]
    description = {
        "function": function,
        "node": node,
        "arguments": expected,
        "conditions": [(table.write(size), label(origin)) for size, origin in kernel.conditions.items()],
        "checks": [label(name) for name in checked],
        "symbols": table.definitions,
    }
    return json.dumps(description).encode()


class _SymbolTable:
    """Numbers the symbols of sizes, each after those that define it."""

    def __init__(self) -> None:
        self.numbers: dict[Symbol, int] = {}
        self.definitions: list[tuple[str, list[_Terms]]] = []

    def write(self, size: Dim) -> _Terms:
        return [([*map(self._number, names)], coefficient) for names, coefficient in sizes.terms(size)]

    def _number(self, symbol: Symbol) -> int:
        if symbol not in self.numbers:
            definition = symbol.kind, [self.write(operand) for operand in symbol.operands]
            self.numbers[symbol] = len(self.definitions)
            self.definitions.append(definition)
        return self.numbers[symbol]


def _read_symbols(definitions: Sequence[Any]) -> Callable[[_Terms], Dim]:
    """The inverse of `_SymbolTable.write`."""
    symbols: list[Dim] = []

    def read(size: _Terms) -> Dim:
        return sum(coefficient * sizes.product(symbols[i] for i in names) for names, coefficient in size)

    for kind, operands in definitions:
        symbols.append(Symbol(kind, *map(read, operands)).size)
    return read


def in_words(cause: int, description: Mapping[str, Any], arguments: Sequence[Any], error: str) -> str:
    if cause == Cause.ERROR:
        return f"its original ops raised an error: {' '.join(bytes.fromhex(error).decode(errors='replace').split())}"
    if cause == Cause.CHECK:
        return f"the check of the values that reach {' or '.join(description['checks'])} failed"
    if cause == Cause.VARIABLES:
        return "a variable that it updates was given to it twice, or one of its variables had no value"
    pairs = [(_Expected(*x), _Received(*y)) for x, y in zip(description["arguments"], arguments)]
    shapes = ", ".join(f"{expected.name} {received.shape}" for expected, received in pairs if received.shape)
    sizing = _Sizing(_read_symbols(description["symbols"]))
    found = sizing.mismatches(pairs, description["conditions"])
    return next(found, f"the sizes of its arguments did not fit together: {shapes}")


class _Sizing:
    """Takes each unknown size to be what it was in the first argument that has it, and finds what then does not fit."""

    def __init__(self, read: Callable[[_Terms], Dim]) -> None:
        self._read = read
        self._values: dict[Symbol, Dim] = {}
        self._sources: dict[Symbol, str] = {}

    def mismatches(self, pairs: Sequence[tuple[_Expected, _Received]], conditions: Sequence[Any]) -> Iterator[str]:
        facts = []
        for (name, dtype, is_flat, shape, values), received in pairs:
            had = f"{name} had the shape {received.shape}"
            if tf.as_dtype(received.dtype) != dtype:
                yield f"{name} was {tf.as_dtype(received.dtype).name} where {dtype} was expected"
            if not is_flat and len(received.shape) != len(shape):
                yield f"{had} where {len(shape)} axes were expected"
            if 0 in received.shape and any(names for size in shape for names, _ in size):
                yield f"{had} where at least one element was expected"
            count = math.prod(received.shape)
            facts.append(
                (f"{name} had the size {[count]}", shape, [count]) if is_flat else (had, shape, received.shape)
            )
            facts.append((f"{name} held {received.values}", values, received.values))
        for fact, wanted, actual in facts:
            self._learn(fact, wanted, actual)
        for fact, wanted, actual in facts:
            numbers = [self._value(size) for size in wanted]
            wrong = [size for size, x, y in zip(wanted, numbers, actual) if isinstance(x, int) and x != y]
            if wrong:
                yield f"{fact} where {numbers} was expected{self._because(wrong, fact)}"
        for size, origin in conditions:
            margin = self._value(size)
            if isinstance(margin, int) and margin < 0:
                yield f"a size was {-margin} outside the range that {origin} expected{self._because([size], '')}"

    def _learn(self, fact: str, wanted: Sequence[_Terms], actual: Sequence[int]) -> None:
        for size, number in zip(wanted, actual):
            (names, scale), *others = sizes.terms(self._value(size))
            if len(names) == 1 and not others and not names[0].operands and number >= scale > 0:
                self._values[names[0]], self._sources[names[0]] = number // scale, fact

    def _value(self, size: _Terms) -> Dim:
        return sizes.substitute(self._read(size), self._values)

    def _because(self, wrong: Sequence[_Terms], fact: str) -> str:
        symbols = sizes.free_symbols(map(self._read, wrong))
        others = dict.fromkeys(source for name, source in self._sources.items() if name in symbols and source != fact)
        return f", as {' and '.join(others)}" if others else ""
