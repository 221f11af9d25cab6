"""Recomputes cheap values in the later phases that need them, instead of storing them until then."""

from __future__ import annotations

import dataclasses
from typing import Sequence

from tf_ipu_ops.compiler.costs import STORE_COST, Costs
from tf_ipu_ops.compiler.schedule import rows
from tf_ipu_ops.compiler.schedule.phases import (
    Phase,
    in_dependency_order,
    may_coarsen,
    shared_rows,
    stands_alone,
    widest_bytes,
)
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.kernel import Access, Buffer, Kernel, Map, Stage, live_stages, writers

_SMALL_RATIO = 4
"""A source that is this many times smaller than the value costs nothing to keep."""


def recompute_cheap_values(
    phases: Sequence[Phase], stages: Sequence[Stage], kernel: Kernel, wide: set[Buffer], costs: Costs
) -> list[Phase]:
    """A value is recomputed if it follows elementwise from at most one large tensor that is stored anyway.

    So are the `wide` ones, whatever that costs.
    """
    written = writers(stages)
    home = {stage: phase for phase in phases for stage in phase.stages}
    wanted: dict[Buffer, dict[Phase, None]] = {}
    for stage in stages:
        for read in stage.reads:
            if any(home[writer] is not home[stage] for writer, _ in written.get(read.buffer, ())):
                wanted.setdefault(read.buffer, {})[home[stage]] = None

    stored = kernel.results
    position = {stage: i for i, stage in enumerate(stages)}
    copies: dict[Phase, dict[Buffer, Buffer]] = {phase: {} for phase in phases}
    for buffer in written:
        if buffer in wanted and buffer not in stored:
            recipe = (
                _wide_recipe(buffer, written, wide - stored) if buffer in wide else _recipe(buffer, written, stored)
            )
            ordered = sorted(recipe or (), key=position.__getitem__)
            plans = [_inserted(ordered, phase, copies[phase], costs) for phase in wanted[buffer]] if recipe else [None]
            if None in plans or any(home[stage] in wanted[buffer] for stage in ordered):
                stored.add(buffer)
                continue
            for phase, plan in zip(wanted[buffer], plans):
                assert plan is not None
                phase.stages, phase.factors, copies[phase] = plan

    everything = [stage for phase in phases for stage in phase.stages]
    live = set(live_stages(everything, kernel.results))
    kept = [Phase([stage for stage in phase.stages if stage in live], phase.factors) for phase in phases]
    return [phase for phase in kept if phase.stages]


def _recipe(value: Buffer, written: dict[Buffer, list[tuple[Stage, Access]]], stored: set[Buffer]) -> set[Stage] | None:
    """The stages that would make `value` again, if that pays."""
    size = sizes.estimate(value.bytes)
    recipe: set[Stage] = set()
    sources, pending, cost = set(), [value], 0.0
    while pending:
        buffer = pending.pop()
        if sizes.estimate(buffer.bytes) * _SMALL_RATIO <= size:
            continue
        if buffer in stored or buffer not in written:
            sources.add(buffer)
            continue
        for stage, _ in written[buffer]:
            if stage not in recipe:
                cost += stage.cost + 1
                if not isinstance(stage, Map) or stage.reductions != (None,) or not stage.loops or cost > STORE_COST:
                    return None
                recipe.add(stage)
                pending.extend(read.buffer for read in stage.reads)
    return recipe if sum(sizes.estimate(source.bytes) for source in sources) < 1.5 * size else None


def _wide_recipe(value: Buffer, written: dict[Buffer, list[tuple[Stage, Access]]], wide: set[Buffer]) -> set[Stage]:
    recipe: set[Stage] = set()
    pending = [value]
    while pending:
        for stage, _ in written[pending.pop()]:
            if stage not in recipe:
                recipe.add(stage)
                pending.extend(read.buffer for read in stage.reads if read.buffer in wide)
    return recipe


def _inserted(
    recipe: Sequence[Stage], phase: Phase, made: dict[Buffer, Buffer], costs: Costs
) -> tuple[list[Stage], rows.Factors, dict[Buffer, Buffer]] | None:
    """`phase`'s stages, rows and private copies once it runs `recipe` itself; None if it would lose rows."""
    if stands_alone(phase.stages[0]):
        return None
    fresh = [stage for stage in recipe if stage.writes[0].buffer not in made]
    copies = {**made, **{stage.writes[0].buffer: dataclasses.replace(stage.writes[0].buffer) for stage in fresh}}

    def private(accesses: tuple[Access, ...]) -> tuple[Access, ...]:
        return tuple(access._replace(buffer=copies.get(access.buffer, access.buffer)) for access in accesses)

    added = [dataclasses.replace(s, reads=private(s.reads), writes=private(s.writes)) for s in fresh]
    new = {stage.writes[0].buffer for stage in fresh}
    stages, first_reader = list(phase.stages), len(phase.stages)
    for i, stage in enumerate(stages):
        if any(read.buffer in new for read in stage.reads):
            stages[i], first_reader = dataclasses.replace(stage, reads=private(stage.reads)), min(first_reader, i)
    stages[first_reader:first_reader] = added
    stages = in_dependency_order(stages)
    own = set(copies.values())

    factors = phase.factors
    for stage in added:
        factors = rows.common(factors, stage.loops[: stage.divisible])
    copied = writers(stage for stage in stages if stage.writes[0].buffer in own)
    for stage in stages:
        for read in stage.reads:
            for writer, write in copied.get(read.buffer, ()):
                factors = rows.common(factors, shared_rows(writer, write, stage, read))
    count = sizes.product(factors)
    if count != sizes.product(phase.factors):
        is_small = costs.many(recipe[-1].writes[0].buffer.bytes) <= costs.block_bytes // 2 * costs.many(count)
        if not (is_small and may_coarsen(count, widest_bytes(stages, costs), costs.cycles(stages), costs)):
            return None
    return (stages, factors, copies) if factors else None
