"""Generates one function for each stage: `void stage(char **operands, int64 *parameters, int64 rows)`."""

from __future__ import annotations

import sys
from typing import Any, Hashable, NamedTuple, Sequence

from tf_ipu_ops.compiler.codegen import contraction, maps, segment_sum, transpose
from tf_ipu_ops.compiler.codegen.function import Function
from tf_ipu_ops.compiler.schedule.blocks import Step
from tf_ipu_ops.compiler.target import Target
from tf_ipu_ops.ir.formula import Expr
from tf_ipu_ops.ir.kernel import POSITIONS, Contraction, Map, SegmentSum
from tf_ipu_ops.ir.sizes import Dim


class Code(NamedTuple):
    text: str
    parameters: list[Dim]


_MOST_REMEMBERED = 2048
_generated: dict[Hashable, tuple[Code, Sequence[Expr]]] = {}
"""Each entry holds on to its expressions, so that no other can take their identities."""


def generate(step: Step, target: Target) -> Code:
    """Code for one block of a step whose first loop counts `function.ROWS`. Its streams are its last operands."""
    key = (target, *_outline(step))
    if key not in _generated:
        if len(_generated) >= _MOST_REMEMBERED:
            _generated.clear()
        _generated[key] = _generate(step, target), step.stage.values if isinstance(step.stage, Map) else ()
    return _generated[key][0]


def _outline(step: Step) -> tuple[Any, ...]:
    """All that the code depends on. Expressions are interned, so their identities stand for them."""
    stage = step.stage
    accesses = tuple((a.buffer.dtype, a.buffer is POSITIONS, a.strides) for a in stage.accesses)
    streams = tuple((s.start.buffer.dtype, s.start.strides[-1], *s[1:]) for s in step.streams)
    formulas = tuple(tuple(map(id, store.values)) for store in stage.stores) if isinstance(stage, Map) else ()
    extents = (stage.count, stage.width) if isinstance(stage, SegmentSum) else step.streamed_bytes
    return type(stage), stage.loops, accesses, streams, stage.reductions, step.partial, formulas, extents


def _generate(step: Step, target: Target) -> Code:
    stage = step.stage
    function = Function(stage, target)
    if isinstance(stage, Contraction):
        contraction.generate(function, stage, step.partial[0], step.streams)
    elif isinstance(stage, SegmentSum):
        segment_sum.generate(function, stage)
    elif isinstance(stage, Map) and transpose.applies(stage, target):
        transpose.generate(function, stage)
    elif isinstance(stage, Map):
        maps.generate(function, stage, step.partial, step.streamed_bytes)
    return Code(sys.intern(function.finish()), function.parameters)  # Many sizes come to one text.
