"""Generates one function for each stage: `void stage(char **operands, int64 *parameters, int64 rows)`."""

from __future__ import annotations

from typing import Hashable, NamedTuple, Sequence

from tf_ipu_ops.custom_ops.cpu.codegen import contraction, maps, segment_sum, transpose
from tf_ipu_ops.custom_ops.cpu.codegen.function import Function
from tf_ipu_ops.custom_ops.cpu.schedule.streams import Stream
from tf_ipu_ops.custom_ops.cpu.target import Target
from tf_ipu_ops.ir.formula import Expr
from tf_ipu_ops.ir.kernel import POSITIONS, Contraction, Map, SegmentSum, Stage
from tf_ipu_ops.ir.sizes import Dim


class Code(NamedTuple):
    text: str
    parameters: list[Dim]


_MOST_REMEMBERED = 2048
_generated: dict[Hashable, tuple[Code, Sequence[Expr]]] = {}
"""Each entry holds on to its expressions, so that no other can take their identities."""


def generate(stage: Stage, partial: tuple[bool, ...], target: Target, streams: Sequence[Stream] = ()) -> Code:
    """Code for one block of `stage`, whose first loop counts `function.ROWS`.

    The writes marked in `partial` add to what is already in memory. The operands of `streams` follow the stage's own.
    """
    fetched = tuple((s.start.buffer.dtype, s.start.strides[-1], *s[1:]) for s in streams)
    key = (target, partial, fetched, *_outline(stage))
    if key not in _generated:
        if len(_generated) >= _MOST_REMEMBERED:
            _generated.clear()
        _generated[key] = _generate(stage, partial, target, streams), stage.values if isinstance(stage, Map) else ()
    return _generated[key][0]


def _outline(stage: Stage) -> tuple[Hashable, ...]:
    """All that the code depends on. Expressions are interned, so their identities stand for them."""
    accesses = tuple((a.buffer.dtype, a.buffer is POSITIONS, a.strides) for a in stage.accesses)
    formulas = tuple(tuple(map(id, store.values)) for store in stage.stores) if isinstance(stage, Map) else ()
    extents = (stage.count, stage.width) if isinstance(stage, SegmentSum) else ()
    return type(stage), stage.loops, accesses, stage.reductions, formulas, extents


def _generate(stage: Stage, partial: tuple[bool, ...], target: Target, streams: Sequence[Stream] = ()) -> Code:
    function = Function(stage, target)
    if isinstance(stage, Contraction):
        contraction.generate(function, stage, partial[0], streams)
    elif isinstance(stage, SegmentSum):
        segment_sum.generate(function, stage)
    elif isinstance(stage, Map) and transpose.applies(stage, target):
        transpose.generate(function, stage)
    elif isinstance(stage, Map):
        maps.generate(function, stage, partial)
    return Code(function.finish(), function.parameters)
