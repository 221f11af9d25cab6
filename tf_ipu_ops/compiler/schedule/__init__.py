"""Decides how a kernel's stages share threads, caches and registers.

A schedule is a list of waves of phases. The stages of a phase agree on a grid of rows, and each block of rows passes
through all of them while it is in cache. Threads meet only between waves.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from tf_ipu_ops.compiler.costs import CHUNK_CYCLES, Costs
from tf_ipu_ops.compiler.schedule import (
    bands,
    blocks,
    epilogues,
    loop_fusion,
    masking,
    narrowing,
    orientation,
    outer_values,
    packing,
    pairing,
    phases,
    preparation,
    recompute,
    row_generators,
    shared_sums,
    shortening,
    sparsity,
    sums,
    waves,
    wide,
    winograd,
)
from tf_ipu_ops.compiler.schedule.blocks import BlockedPhase
from tf_ipu_ops.compiler.schedule.memory import Memory
from tf_ipu_ops.compiler.schedule.steps import Watch, announce
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.kernel import Buffer, Contraction, Kernel, live_stages
from tf_ipu_ops.ir.sizes import Dim


class Schedule(NamedTuple):
    waves: list[list[BlockedPhase]]
    memory: Memory
    prepared: dict[Buffer, Kernel]
    """The buffers that are kept from call to call, and the kernel that makes each from steady arguments."""
    checks: list[Buffer]
    """The kernel's, and those that its rewrites need."""
    room: Dim | None = None
    """If it is for one thread: a size that is negative where there is work for more."""

    @property
    def phases(self) -> list[BlockedPhase]:
        return [phase for wave in self.waves for phase in wave]

    @property
    def conditions(self) -> list[Dim]:
        """One of these is negative for the sizes that it suits badly."""
        own = (condition for phase in self.phases for condition in phase.conditions)
        found = dict.fromkeys(own if self.room is None else [self.room])
        return [condition for condition in found if not isinstance(condition, int) and not sizes.at_least(condition, 0)]


def schedule(kernel: Kernel, costs: Costs, watch: Watch = None) -> Schedule:
    found = _schedule(kernel, costs, set(), watch)
    crowded = [
        phase
        for phase in found.phases
        if phase.most_slabs is not None
        and sizes.estimate(phase.most_slabs) < costs.threads * 0.8
        and costs.many(phase.cycles) > 4 * CHUNK_CYCLES * sizes.estimate(phase.most_slabs)
    ]
    # Where the partial results of all threads would take too much memory, the threads share out the results instead.
    origins = {
        step.stage.origin
        for phase in crowded
        for step in phase.steps
        if isinstance(step.stage, Contraction) and step.partial[0]
    }
    return _schedule(kernel, costs, origins, watch) if origins else found


def _schedule(kernel: Kernel, costs: Costs, uncut: set[str], watch: Watch) -> Schedule:
    """The products of the nodes `uncut` keep no partial results."""
    variables = {tensor.buffer for tensor in kernel.variables}
    given = variables | {tensor.buffer for tensor in kernel.inputs}
    stages = live_stages(kernel.stages, kernel.results)
    stages = orientation.orient_products(stages, kernel.results, preparation.steady_buffers(stages, kernel), costs)
    stages = live_stages(outer_values.inline_outer_values(stages, costs), kernel.results)
    stages = row_generators.align_generators(stages, kernel.results, costs)
    announce(watch, "laying values out", kernel, stages)
    precisions = kernel.precisions
    if precisions:
        weights = preparation.steady_buffers(stages, dataclasses.replace(kernel, steady=kernel.steady - kernel.passing))
        stages, precisions = narrowing.narrow_products(stages, precisions, costs, weights)
        announce(watch, "narrowing products", kernel, stages)
    steady = preparation.steady_buffers(stages, kernel)
    stages, masked = masking.find_reaches(stages, costs, steady | variables, kernel.results)
    stages, checks = winograd.use_fewer_products(stages, costs, steady)
    if precisions:  # See `Builder.check_special`.
        stages = live_stages(stages, kernel.results)
    else:
        kernel = dataclasses.replace(kernel, checks=kernel.checks + masked + checks)
    announce(watch, "saving multiplications", kernel, stages)
    steady = preparation.steady_buffers(stages, kernel)
    whole = {stage.writes[0].buffer for stage in stages if isinstance(stage, Contraction) and stage.origin in uncut}
    # In a loop on one thread, a weight's gradient is added to in place, as its product's epilogue.
    direct = {stage.writes[0].buffer for stage in stages} if kernel.passing and costs.threads == 1 else whole
    stages = [part for stage in stages for part in sums.arrange(stage, costs, steady, direct)]
    stages = pairing.pair_terms(stages, costs, kernel.results)
    stages = pairing.round_to_pairs(stages, precisions, costs, steady)
    steady |= preparation.steady_buffers(stages, kernel)
    announce(watch, "arranging sums", kernel, stages)
    stages = epilogues.fuse_epilogues(stages, kernel.results | whole)
    announce(watch, "fusing epilogues", kernel, stages)
    stages = bands.cut_into_bands(stages, kernel.results, costs)
    announce(watch, "cutting bands", kernel, stages)
    stages = sparsity.skip_zeros(stages, costs, steady)
    stages = packing.pack_operands(stages, costs, steady, given)
    announce(watch, "packing operands", kernel, stages)
    stages, prepared = preparation.set_aside(stages, kernel, preparation.steady_buffers(stages, kernel))
    stages, waits = sums.in_turns(stages, whole)
    announce(watch, "ordering products", kernel, stages, prepared)
    scores = wide.wide_values(stages, {*steady, *prepared, *variables})
    found = phases.form_phases(stages, costs, waits, scores)
    found = phases.in_order(recompute.recompute_cheap_values(found, stages, kernel, set(scores), costs), kernel, waits)
    announce(watch, "forming phases", kernel, (stage for phase in found for stage in phase.stages), prepared)
    shared_sums.share_accumulators(found, kernel)
    loop_fusion.fuse_loops(found, kernel)
    announce(watch, "fusing loops", kernel, (stage for phase in found for stage in phase.stages), prepared)
    blocked = blocks.cut_into_blocks(found, kernel, costs)
    for phase in blocked:
        shortening.shorten(phase, costs)
    together = waves.form_waves(blocked, costs)
    return Schedule(together, Memory(kernel, together), prepared, kernel.checks)
