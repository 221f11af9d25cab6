"""Generates one function for each stage: `void stage(char **operands, int64 *parameters, int64 rows)`."""

from __future__ import annotations

from typing import NamedTuple

from tf_ipu_ops.custom_ops.cpu.codegen import contraction, maps, segment_sum, transpose
from tf_ipu_ops.custom_ops.cpu.codegen.function import Function
from tf_ipu_ops.custom_ops.cpu.target import Target
from tf_ipu_ops.ir.kernel import Contraction, Map, SegmentSum, Stage
from tf_ipu_ops.ir.sizes import Dim


class Code(NamedTuple):
    text: str
    parameters: list[Dim]


def generate(stage: Stage, partial: tuple[bool, ...], target: Target) -> Code:
    """Code for one block of `stage`, whose first loop counts `function.ROWS`.

    The writes marked in `partial` add to what is already in memory.
    """
    function = Function(stage, target)
    if isinstance(stage, Contraction):
        contraction.generate(function, stage, partial[0])
    elif isinstance(stage, SegmentSum):
        segment_sum.generate(function, stage)
    elif isinstance(stage, Map) and transpose.applies(stage, target):
        transpose.generate(function, stage)
    elif isinstance(stage, Map):
        maps.generate(function, stage, partial)
    return Code(function.finish(), function.parameters)
