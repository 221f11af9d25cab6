"""Lets a map's vectors run on across rows that are too short to fill them, such as the three colours of a pixel.

What is the same for every row is laid out on the stack several times over, and read from where a vector starts.
"""

from __future__ import annotations

import dataclasses

from tf_ipu_ops.compiler import llvm
from tf_ipu_ops.compiler.codegen.function import Function, Pointer, itemsize
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.kernel import POSITIONS, Map

_FEWEST_ROWS = 16
_MOST_VECTORS = 4
"""That a map has in flight."""


def periodic_reads(stage: Map, lanes: int) -> list[int]:
    """Those that keep its last two loops from being one, if short rows make that worth mending."""
    if len(stage.loops) < 2 or any(stage.reductions) or len(stage.values) > len(stage.writes):
        return []
    count, period = stage.loops[-2:]
    if not isinstance(period, int) or period > lanes // 2 or sizes.estimate(count) < _FEWEST_ROWS:
        return []
    apart = [i for i, x in enumerate(stage.accesses) if x.bounds or x.strides[-2:] not in ((period, 1), (0, 0))]
    steady = (*[0] * (len(stage.loops) - 1), 1)
    is_mendable = all(x[2:4] == (steady, ()) and x.buffer is not POSITIONS for x in (stage.accesses[i] for i in apart))
    return apart if is_mendable else []


def flattened(stage: Map) -> Map:
    flat = stage.with_loops((*stage.loops[:-2], stage.loops[-2] * stage.loops[-1]), lambda s: (*s[:-2], s[-1]))
    return dataclasses.replace(flat, divisible=len(flat.loops))


def repeated(function: Function, row: Pointer, period: int, lanes: int) -> Pointer:
    """Enough copies of a row that the widest vector may start anywhere in the first."""
    dtype, count = row.buffer.dtype, period + _MOST_VECTORS * lanes
    table = Pointer(function.body.value(f"alloca i8, i64 {count * itemsize(row.buffer)}, align 64"), row.buffer)
    values = function.load(row, "1", period)
    picks = [i % period for i in range(count)]
    function.store(table, "1", count, function.shuffle(values, "poison", llvm.vector_type(dtype, period), picks))
    return table
