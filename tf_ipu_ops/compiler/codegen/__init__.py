"""Generates one function for each step of a plan."""

from __future__ import annotations

import dataclasses
import sys
from typing import Any, Hashable, NamedTuple

from tf_ipu_ops.compiler.codegen import contraction, gather, maps, quantization, reach, segments, transpose
from tf_ipu_ops.compiler.codegen.function import Function
from tf_ipu_ops.compiler.machine import Machine
from tf_ipu_ops.compiler.schedule.blocks import BlockStage
from tf_ipu_ops.ir.formula import Expr
from tf_ipu_ops.ir.kernel import (
    POSITIONS,
    Access,
    Contraction,
    Gather,
    LinkedReduction,
    Linking,
    Map,
    Quantization,
    Scan,
    SegmentReduction,
    Stage,
)
from tf_ipu_ops.ir.sizes import Dim


class Code(NamedTuple):
    text: str
    parameters: list[Dim]


_MOST_REMEMBERED = 512
_generated: dict[Hashable, tuple[Code, list[Expr]]] = {}
"""Each entry holds on to its expressions, so that no other can take their identities."""


def generate(step: BlockStage, machine: Machine) -> Code:
    """Code for one block of a step whose first loop counts `function.ROWS`. Its `further_operands` come last."""
    expressions: list[Expr] = []
    key = (machine, _outline(step, expressions))
    if key not in _generated:
        if len(_generated) >= _MOST_REMEMBERED:
            _generated.clear()
        _generated[key] = _generate(step, machine), expressions
    return _generated[key][0]


def _outline(x: Any, expressions: list[Expr]) -> Hashable:
    """Every field of `x`, but for what the shim applies: which buffer an access is to, and its offset."""
    if isinstance(x, Access):
        return x.buffer.dtype, x.buffer is POSITIONS, x.strides, x.bounds, repr(x.filler)
    if isinstance(x, Expr):
        expressions.append(x)
        return id(x)
    if isinstance(x, Stage):
        return type(x), *(_outline(getattr(x, field.name), expressions) for field in dataclasses.fields(x))
    return tuple(_outline(item, expressions) for item in x) if isinstance(x, tuple) else x


def _generate(step: BlockStage, machine: Machine) -> Code:
    stage = reach.shortened(step.stage, step.shortened) if step.shortened else step.stage
    stage = dataclasses.replace(stage, divisible=len(stage.loops)).simplified()
    function = Function(stage, machine)
    if step.shortened:
        reach.work_out(function, step.stage, step.shortened)
    if isinstance(stage, Contraction):
        contraction.generate(function, stage, step.partial[0], step.streams)
    elif isinstance(stage, Gather):
        gather.generate(function, stage)
    elif isinstance(stage, SegmentReduction):
        segments.reduction(function, stage, step.partial[0])
    elif isinstance(stage, Linking):
        segments.linking(function, stage)
    elif isinstance(stage, LinkedReduction):
        segments.linked_reduction(function, stage)
    elif isinstance(stage, Scan):
        segments.scan(function, stage)
    elif isinstance(stage, Quantization):
        quantization.generate(function, stage)
    elif isinstance(stage, Map) and transpose.applies(stage, machine.target):
        transpose.generate(function, stage)
    elif isinstance(stage, Map):
        maps.generate(function, stage, step.partial, step.streamed_bytes)
    return Code(sys.intern(function.finish()), function.parameters)  # Many sizes come to one text.
