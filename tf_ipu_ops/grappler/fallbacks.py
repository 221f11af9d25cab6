"""Reads the shim's count of a function's calls, and puts into words why its kernels ran their original ops.

Each kernel carries a description of what it expects. The shim hands that back with what the kernel received, so a
function can be explained long after its record has gone.
"""

from __future__ import annotations

import ctypes
import enum
import functools
import itertools
import json
import math
import weakref
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

import tensorflow as tf

from tf_ipu_ops.custom_ops.cpu import runtime
from tf_ipu_ops.grappler.record import Fallback, Runs
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.kernel import Kernel, writers

_numbers = itertools.count(1)
_Terms = Sequence[Any]
"""A size, as `sizes.terms` gives it."""


class _Cause(enum.IntEnum):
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


class Tally:
    """The counters of one function. Calling it reads them."""

    def __init__(self) -> None:
        native = runtime.native()
        native.ipu_tally_hold.restype, native.ipu_tally_read.restype = ctypes.c_void_p, ctypes.c_char_p
        self.number = next(_numbers)
        self._held = ctypes.c_void_p(native.ipu_tally_hold(ctypes.c_int64(self.number)))
        weakref.finalize(self, native.ipu_tally_release, self._held).atexit = False

    def __call__(self) -> Runs:
        return _runs(*json.loads(runtime.native().ipu_tally_read(self._held)))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy keeps the counts of its moment."""
        return functools.partial, (Runs, *self())


def describe(function: str, node: str, kernel: Kernel, arguments: Sequence[str], ops: Mapping[str, str]) -> bytes:
    """A kernel's `description` attribute. `arguments` has its inputs' names, and `ops` the op of each member."""
    expected = [
        _Expected(
            name,
            buffer.dtype,
            shape is None,
            [sizes.terms(size) for size in ([buffer.size] if shape is None else shape)],
            [sizes.terms(value) for value in ([] if buffer.known is None else buffer.known.tolist())],
        )
        for name, (buffer, shape) in zip(arguments, (*kernel.inputs, *kernel.variables))
    ]
    written = writers(kernel.stages) if kernel.checks else {}
    checked = dict.fromkeys(stage.origin for check in kernel.checks for stage, _ in written.get(check, ()))
    checks = [f"{name} ({ops[name]})" if name in ops else name for name in checked]
    return json.dumps({"function": function, "node": node, "arguments": expected, "checks": checks}).encode()


def warning(tally: bytes) -> str:
    calls, fallbacks, entries = json.loads(tally)
    _, _, (description, _, _) = entries[0]
    commonest = _runs(calls, fallbacks, [entry for entry in entries if entry[0] != _Cause.ERROR]).causes[0]
    return (
        f"{description['function']} keeps falling back to TensorFlow's own ops, in {fallbacks} of its calls so far: "
        f"{commonest.cause}. Its results are right, but gain nothing from the kernel {commonest.node}. "
        "tf_ipu_ops.reports() has every cause."
    )


def _runs(calls: int, fallbacks: int, entries: Sequence[Any]) -> Runs:
    causes = (Fallback(evidence[0]["node"], _in_words(cause, *evidence), runs) for cause, runs, evidence in entries)
    return Runs(calls, fallbacks, tuple(sorted(causes, key=lambda fallback: -fallback.runs)))


def _in_words(cause: int, description: Mapping[str, Any], arguments: Sequence[Any], error: str) -> str:
    if cause == _Cause.ERROR:
        return f"its original ops raised an error: {' '.join(bytes.fromhex(error).decode(errors='replace').split())}"
    if cause == _Cause.CHECK:
        return f"the check of the values that reach {' or '.join(description['checks'])} failed"
    if cause == _Cause.VARIABLES:
        return "a variable that it updates was given to it twice, or one of its variables had no value"
    pairs = [(_Expected(*x), _Received(*y)) for x, y in zip(description["arguments"], arguments)]
    shapes = ", ".join(f"{expected.name} {received.shape}" for expected, received in pairs if received.shape)
    return next(_mismatches(pairs), f"the sizes of its arguments did not fit together: {shapes}")


def _mismatches(pairs: Sequence[tuple[_Expected, _Received]]) -> Iterator[str]:
    """An unknown size is expected to be what it was in the first argument that has it."""
    values: dict[int, int] = {}
    sources: dict[int, str] = {}
    for expected, received in pairs:
        shape = [math.prod(received.shape)] if expected.is_flat else received.shape
        had = f"{expected.name} had the shape {received.shape}"
        if tf.as_dtype(received.dtype) != expected.dtype:
            yield f"{expected.name} was {tf.as_dtype(received.dtype).name} where {expected.dtype} was expected"
        if len(shape) != len(expected.shape):
            yield f"{had} where {len(expected.shape)} axes were expected"
        if 0 in shape and any(names for size in expected.shape for names, _ in size):
            yield f"{had} where at least one element was expected"
        held = f"{expected.name} held {received.values}"
        for wanted, actual, what in ((expected.shape, shape, had), (expected.values, received.values, held)):
            for size, number in zip(wanted, actual):
                _solve(size, number, values)
            sources = {**dict.fromkeys(values, what), **sources}
            numbers = [_evaluate(size, values) for size in wanted]
            wrong = [size for size, x, y in zip(wanted, numbers, actual) if x not in (None, y)]
            if wrong:
                others = {sources[symbol]: None for size in wrong for names, _ in size for symbol in names}
                others.pop(what, None)
                goal = f"{numbers[0]} elements were" if expected.is_flat and what is had else f"{numbers} was"
                yield f"{what} where {goal} expected" + (f", as {' and '.join(others)}" if others else "")


def _solve(size: _Terms, actual: int, values: dict[int, int]) -> None:
    """Gives a value to the one symbol of `size` that has none, if that is all that it lacks."""
    unknown = [symbol for names, _ in size for symbol in names if symbol not in values]
    if len(unknown) == 1:
        at_zero, at_one = (_evaluate(size, {**values, unknown[0]: x}) or 0 for x in (0, 1))
        values[unknown[0]] = max(1, (actual - at_zero) // (at_one - at_zero))


def _evaluate(size: _Terms, values: Mapping[int, int]) -> int | None:
    if any(symbol not in values for names, _ in size for symbol in names):
        return None
    return sum(coefficient * math.prod(values[symbol] for symbol in names) for names, coefficient in size)
