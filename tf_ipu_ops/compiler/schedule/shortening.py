"""Ends a phase's loops over attention's columns at its rows' reach, if `masking.py` has shown that to be exact."""

from __future__ import annotations

from tf_ipu_ops.compiler.costs import Costs
from tf_ipu_ops.compiler.schedule.blocks import BlockedPhase, BlockStage, Shortened
from tf_ipu_ops.compiler.schedule.families import Family, Reaches, Scores
from tf_ipu_ops.compiler.schedule.row_generators import is_generator, spanned_groups
from tf_ipu_ops.ir import convex, sizes
from tf_ipu_ops.ir.kernel import Access, Contraction, Stage, writers


def shorten(phase: BlockedPhase, costs: Costs) -> None:
    reaches = {x.buffer.family: x for step in phase.steps for x in step.stage.reads if isinstance(x.buffer, Reaches)}
    for family, reach in reaches.items():
        if family and phase.grid and all(stride == 0 for stride in reach.strides[len(phase.grid) :]):
            _shorten_family(phase, family, Access(reach.buffer, reach.offset, reach.strides[: len(phase.grid)]), costs)


def _shorten_family(phase: BlockedPhase, family: Family, reach: Access, costs: Costs) -> None:
    """Either all of the phase's steps on the family's scores are shortened, or none."""
    steps, granule = {}, costs.machine.panel("float32")
    for step in phase.steps:
        stage = step.stage
        if any(getattr(x.buffer, "family", None) is family for x in _scores(stage)):
            loop = _columns(step, phase, family)
            if loop is None:
                return
            step = step._replace(shortened=Shortened(loop - len(stage.loops), reach, granule, _width(stage)))
        steps[stage] = step
    written = writers(steps)

    def needed(stage: Stage) -> list[Stage]:
        short = steps[stage].shortened
        reads = [*stage.reads, short.reach] if short else stage.reads
        return [writer for read in reads for writer, _ in written.get(read.buffer, ())]

    phase.steps = [steps[stage] for stage in convex.topological_order({stage: needed(stage) for stage in steps})]


def _scores(stage: Stage) -> list[Access]:
    return [access for access in stage.accesses if isinstance(access.buffer, Scores)]


def _width(stage: Stage) -> int:
    return sizes.estimate(stage.writes[0].strides[-1]) if is_generator(stage) else 1


def _columns(step: BlockStage, phase: BlockedPhase, family: Family) -> int | None:
    """The step's loop over the columns, if nothing that outlasts the block needs the removed ones."""
    stage, scores, width = step.stage, _scores(step.stage), _width(step.stage)
    if any(x.buffer not in phase.scratch or getattr(x.buffer, "family", None) is not family for x in scores):
        return None
    lengths = (sizes.divide(family.length, width), sizes.extent(spanned_groups(family.length, width)))
    loops = (
        loop
        for loop in range(len(phase.grid), len(stage.loops))
        if stage.loops[loop] in lengths and all(x.strides[loop] == width for x in scores)
    )
    loop = next(loops, None)
    if loop is None:
        return None
    for write, is_partial in zip(stage.writes, step.partial):
        if isinstance(write.buffer, Scores) or write.buffer in family.totals:
            continue
        (factor, *others) = scores
        is_zero = factor in stage.reads[:2] and getattr(factor.buffer, "is_zero", False) and not others
        if not (isinstance(stage, Contraction) and is_zero and (is_partial or not write.varies(loop))):
            return None
    return loop
