"""Lets random numbers, which come four at a time, be made a row at a time whatever the length of a row.

Dropout of attention's scores can then make them again for the gradient, instead of storing them.
"""

from __future__ import annotations

import dataclasses
from typing import Sequence

from tf_ipu_ops.compiler.costs import Costs
from tf_ipu_ops.compiler.schedule.wide import is_wide_product
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.formula import cast, placeholder, select, substitute
from tf_ipu_ops.ir.kernel import POSITIONS, Access, Buffer, Map, Stage, Store
from tf_ipu_ops.ir.sizes import Dim


def align_generators(stages: Sequence[Stage], results: set[Buffer], costs: Costs) -> list[Stage]:
    """Those that make as many numbers as a long, wide product has elements get the rows of that product."""
    lengths = {
        out.buffer.size: stage.loops[out.strides.index(1)]
        for stage in stages
        for out in stage.writes
        if is_wide_product(stage) and 1 in out.strides and costs.is_long(out.buffer.size)
    }
    moved: dict[Buffer, Buffer] = {}
    aligned: list[Stage] = []
    for stage in stages:
        if moved and any(read.buffer in moved for read in stage.reads):
            reads = tuple(read._replace(buffer=moved.get(read.buffer, read.buffer)) for read in stage.reads)
            stage = dataclasses.replace(stage, reads=reads)
        own, out = [stage], stage.writes[0].buffer
        if lengths and isinstance(stage, Map) and is_generator(stage) and len(stage.loops) == 1 and out not in results:
            uses = {(type(x), x.loops, read[1:3]) for x in stages for read in x.reads if read.buffer is out}
            for count, length in lengths.items():
                if uses == {(Map, (count,), (0, (1,)))} and sizes.divide(length, len(stage.values)) is None:
                    moved[out] = Buffer(out.dtype, count)
                    own = _by_rows(stage, moved[out], length)
        aligned += own
    return aligned


def is_generator(stage: Stage) -> bool:
    """Whether each iteration makes the next few elements from its own number and from scalars."""
    if not isinstance(stage, Map) or stage.reductions != (None,) or len(stage.values) not in (2, 4) or not stage.loops:
        return False
    counting = (x.strides[-1] in (0, 1) if x.buffer is POSITIONS else set(x.strides) == {0} for x in stage.reads)
    is_given = all(counting) and not any(x.bounds for x in stage.reads)
    return is_given and stage.writes[0].offset == 0 and stage.writes[0].strides[-1] == len(stage.values)


def spanned_groups(length: Dim, width: int) -> Dim:
    """The most groups of `width` that `length` consecutive elements lie in."""
    return (length + 2 * (width - 1)) // width


def _by_rows(stage: Map, out: Buffer, length: Dim) -> list[Stage]:
    """Each row makes the groups that it lies in, and then picks its elements from them."""
    width, count = len(stage.values), sizes.exactly(out.size, length)
    groups = sizes.extent(spanned_groups(length, width))
    spread, start = Buffer(out.dtype, count * groups * width), Access(POSITIONS, 0, (length, 0))
    first = placeholder(len(stage.reads), "int64") >> width.bit_length() - 1
    inputs = [placeholder(i, read.buffer.dtype) for i, read in enumerate(stage.reads)]
    inputs = [x + first if read.strides == (1,) else x for x, read in zip(inputs, stage.reads)]
    reads = (*(read.restrided(lambda strides: (0, *strides)) for read in stage.reads), start)
    write, store = Access(spread, 0, (groups * width, width)), Store(tuple(substitute(stage.values, inputs)))
    make = Map((count, groups), reads, (write,), 2, stage.origin, (store,))

    skipped, value = cast(placeholder(width, "int64"), "int32") & width - 1, placeholder(0, out.dtype)
    for shift in range(1, width):
        value = select(skipped == shift, placeholder(shift, out.dtype), value)
    shifted = (*(Access(spread, shift, (groups * width, 1)) for shift in range(width)), start)
    pick = Map((count, length), shifted, (Access(out, 0, (length, 1)),), 2, stage.origin, (Store((value,)),))
    return [make.simplified(), pick.simplified()]
