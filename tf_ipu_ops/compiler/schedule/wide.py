"""Finds attention's scores and their like: values that dwarf what they are made from, and so should not be stored."""

from __future__ import annotations

from typing import Container, Sequence

from tf_ipu_ops.compiler.costs import LONG_SIZE, WIDE_RATIO
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.kernel import Buffer, Contraction, Map, Stage, writers

_FEW_TERMS = 256


def _size(buffer: Buffer) -> int:
    return sizes.estimate(buffer.size, LONG_SIZE)


def is_wide_product(stage: Stage) -> bool:
    """Whether it has few terms and dwarfs both its factors."""
    if not isinstance(stage, Contraction) or stage.alone:
        return False
    terms = sizes.estimate(sizes.product(stage.loops[loop] for loop in stage.summed), LONG_SIZE)
    read = (sizes.product(n for i, n in enumerate(stage.loops) if x.varies(i)) for x in stage.reads[:2])
    larger = max(min(sizes.estimate(count, LONG_SIZE), _size(x.buffer)) for count, x in zip(read, stage.reads))
    return terms <= _FEW_TERMS and _size(stage.writes[0].buffer) >= WIDE_RATIO * larger


def wide_values(stages: Sequence[Stage], weights: Container[Buffer]) -> dict[Buffer, Buffer]:
    """Wide products of what are not weights, and what maps make of them. Those that meet map to the same one."""
    wide: set[Buffer] = set()
    written = writers(stages)
    for stage in stages:
        out = stage.writes[0].buffer
        if len(written[out]) > 1 or len(stage.writes) > 1:
            continue
        if is_wide_product(stage):
            b = stage.reads[1].buffer
            sources = [read.buffer for maker, _ in written.get(b, ()) for read in maker.reads]
            is_weight = b in weights or (sources and all(x in weights or x.is_constant for x in sources))
            wide.update([out] * (not is_weight))
        elif isinstance(stage, Map) and not any(stage.reductions):
            wide.update([out] * any(read.buffer in wide and _size(read.buffer) == _size(out) for read in stage.reads))
    # So is what goes into those from nothing large, such as random numbers, whose rows may be a little longer.
    for stage in reversed(stages) if wide else ():
        out = stage.writes[0].buffer
        for buffer in (read.buffer for read in stage.reads) if out in wide else ():
            makers = [maker for maker, _ in written.get(buffer, ())]
            is_map = len(makers) == 1 and isinstance(makers[0], Map) and makers[0].reductions == (None,)
            wide.update([buffer] * (is_map and _size(out) <= _size(buffer) < 1.25 * _size(out)))
    return _connected(stages, wide)


def _connected(stages: Sequence[Stage], buffers: set[Buffer]) -> dict[Buffer, Buffer]:
    groups = {buffer: [buffer] for buffer in buffers}
    for stage in stages if buffers else ():
        met = {groups[x.buffer][0]: None for x in stage.accesses if x.buffer in buffers}
        if len(met) > 1:
            joined = [member for first in met for member in groups[first]]
            groups.update(dict.fromkeys(joined, joined))
    return {buffer: group[0] for buffer, group in groups.items()}
