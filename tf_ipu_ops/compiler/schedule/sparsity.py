"""Lets a product pass over the zeros that a ReLU leaves in its first factor, which are often more than half.

A sum keeps its bits if the weight is finite, and that is worked out once, as the weight is packed.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Container, Sequence

from tf_ipu_ops.compiler.costs import Costs
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.builder import Builder
from tf_ipu_ops.ir.formula import Expr, placeholder
from tf_ipu_ops.ir.kernel import Buffer, Contraction, Map, Stage, ZeroSkipping
from tf_ipu_ops.ir.views import View

_FEWEST_VECTORS, _MOST_VECTORS = 8, 12
"""Of a row's sums. Fewer would wait for each other, and more would leave no registers or too few terms in cache."""
_SPANS = (64, 32)
"""The terms whose zeros are found at once. A run of terms is a whole number of either."""


def skip_zeros(stages: Sequence[Stage], costs: Costs, steady: Container[Buffer]) -> list[Stage]:
    b = Builder()
    rectified: set[Buffer] = set()
    for stage in stages:
        b.origin = stage.origin
        if isinstance(stage, Contraction) and stage.reads[0].buffer in rectified and stage.reads[1].buffer in steady:
            stage = _skipping(b, stage, costs)
        b.kernel.stages.append(stage)
        if isinstance(stage, Contraction):
            values = [] if stage.epilogue is None else [stage.epilogue]
        else:
            values = stage.values if isinstance(stage, Map) and stage.reductions == (None,) else []
        if values and _is_rectified(values[0], stage, rectified):
            rectified.add(stage.writes[0].buffer)
    return b.kernel.stages


def _is_rectified(value: Expr, stage: Stage, rectified: Container[Buffer]) -> bool:
    """Whether it may well be zero as often as not."""
    if value.op == "input":
        return isinstance(stage, Map) and stage.reads[value.value].buffer in rectified
    if value.op in ("maximum", "select") and any(arg.op == "const" and arg.value == 0 for arg in value.args):
        return value.op == "maximum" or any(_is_rectified(arg, stage, rectified) for arg in value.args[1:])
    return value.op in ("minimum", "mul") and any(_is_rectified(arg, stage, rectified) for arg in value.args)


def _skipping(b: Builder, stage: Contraction, costs: Costs) -> Contraction:
    (first, weight), across, machine = stage.reads[:2], stage.kept[-1], costs.machine
    columns, terms, lanes = stage.loops[across], stage.loops[-1], machine.lanes("float32")
    if stage.packed or first.buffer.dtype != "float32" or sizes.symbols([columns, terms]) or stage.summed[0] < across:
        return stage
    if first.varies(across) or first.strides[-1] != 1 or any(map(weight.varies, stage.kept[:-1])):
        return stage
    if any(bound.strides[-1] != 0 for bound in first.bounds) or costs.many(weight.buffer.bytes) <= costs.block_bytes:
        return stage
    options = [
        (sizes.estimate(columns) // width * width, span, width)
        for width in range(_FEWEST_VECTORS * lanes, _MOST_VECTORS * lanes + 1, machine.panel("float32"))
        for span in _SPANS
        if sizes.divide(terms, span) and 4 * span * width <= machine.l1 * 3 // 4
    ]
    covered, span, width = max(options, default=(0, 0, 0))
    if not covered or costs.many(sizes.product(stage.loops[:across])) < costs.skipping_rows:
        return stage
    elements = View.of(weight, stage.loops).transpose([*stage.summed, across])
    is_finite = b.reduce("and", b.map(lambda x: abs(x) < math.inf, elements), range(elements.rank))
    return dataclasses.replace(
        stage,
        reads=(*stage.reads, is_finite.transpose([]).broadcast(stage.loops).access),
        epilogue=placeholder(0, "float32") if stage.epilogue is None else stage.epilogue,
        skipping=ZeroSkipping(width, span),
    )
