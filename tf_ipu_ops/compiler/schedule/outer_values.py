"""Keeps out of memory what follows cheaply from far smaller tensors, as a causal mask does from two ranges."""

from __future__ import annotations

import dataclasses
import functools
from typing import Sequence

from tf_ipu_ops.compiler.costs import LONG_SIZE, OUTER_COST, WIDE_RATIO, Costs
from tf_ipu_ops.compiler.schedule import rows
from tf_ipu_ops.compiler.schedule.wide import wide_values
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.formula import Expr, placeholder, substitute
from tf_ipu_ops.ir.kernel import Access, Buffer, Map, Stage, Store
from tf_ipu_ops.ir.sizes import Dim
from tf_ipu_ops.ir.views import View


def inline_outer_values(stages: Sequence[Stage], costs: Costs) -> list[Stage]:
    """A map that reads such a value many times over, as for each head of attention, works it out instead.

    So does one on the scores of a single head, whose mask would otherwise tie all layers' scores together.
    """
    recipes: dict[Buffer, Map] = {}
    wide = functools.lru_cache(maxsize=None)(lambda: wide_values(stages, ()))

    def inlined(stage: Map, if_repeated: bool) -> Map:
        for buffer in dict.fromkeys(read.buffer for read in stage.reads if read.buffer in recipes):
            read = next(read for read in stage.reads if read.buffer is buffer)
            if 0 in read.strides or not if_repeated or buffer in wide():
                stage = _inlined(stage, read, recipes[buffer]) or stage
        return stage

    changed = []
    for stage in stages:
        if isinstance(stage, Map):
            if costs.is_long(stage.writes[0].buffer.size):
                recipe = inlined(stage, if_repeated=False)
                recipes.update({stage.writes[0].buffer: recipe} if _is_outer(recipe) else {})
            stage = inlined(stage, if_repeated=True)
        changed.append(stage)
    return changed


def _is_outer(stage: Map) -> bool:
    if stage.reductions != (None,) or len(stage.values) != 1 or stage.cost > OUTER_COST:
        return False
    (out,) = stage.writes
    most = sizes.estimate(out.buffer.size, LONG_SIZE) // WIDE_RATIO
    return View.of(out, stage.loops).is_whole and all(
        0 in read.strides and read.strides[-1] in (0, 1) and sizes.estimate(read.buffer.size, LONG_SIZE) <= most
        for read in stage.reads
    )


def _inlined(stage: Map, read: Access, recipe: Map) -> Map | None:
    """None unless `read` runs through all of the recipe's result in order."""
    moving = [loop for loop, stride in enumerate(read.strides) if stride != 0]
    if not View.of(read, stage.loops).transpose(moving).is_whole:
        return None
    factors = list(rows.common(tuple(stage.loops[loop] for loop in moving), recipe.loops))
    if sizes.product(factors) != read.buffer.size:
        return None
    source = rows.split(recipe, factors)
    loops: list[Dim] = []
    for loop, size in enumerate(stage.loops):
        start = len(loops)
        while sizes.product(loops[start:]) != size:
            loops.append(factors.pop(0) if loop in moving else size)
    position, stage = stage.reads.index(read), rows.split(stage, loops)
    read = stage.reads[position]

    def spread(strides: Sequence[Dim]) -> list[Dim]:
        own = iter(strides)
        return [0 if stride == 0 else next(own) for stride in read.strides]

    reads: dict[Access, Expr] = {}

    def operand(access: Access) -> Expr:
        return reads.setdefault(access, placeholder(len(reads), access.buffer.dtype))

    (value,) = substitute(source.values, [operand(access.restrided(spread)) for access in source.reads])
    operands = [value if access == read else operand(access) for access in stage.reads]
    stores = tuple(Store(tuple(substitute(store.values, operands)), store.reduction) for store in stage.stores)
    return dataclasses.replace(stage, reads=tuple(reads), stores=stores).simplified()
