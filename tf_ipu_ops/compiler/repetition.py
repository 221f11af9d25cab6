"""Decides whether threads share a kernel that a loop runs. Each meeting moves the loop's state between caches."""

from __future__ import annotations

import dataclasses
from typing import Iterable, Sequence

from tf_ipu_ops.compiler import schedule
from tf_ipu_ops.compiler.costs import MEMORY_BYTES_PER_CYCLE, Costs
from tf_ipu_ops.compiler.machine import Machine
from tf_ipu_ops.compiler.schedule import Schedule
from tf_ipu_ops.compiler.schedule.blocks import BlockedPhase
from tf_ipu_ops.compiler.schedule.steps import Watch
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.kernel import Contraction, Kernel, Stage
from tf_ipu_ops.ir.sizes import Dim

_MEETING_CYCLES = 60_000
_SHARING_CYCLES = 500_000
"""What the meetings and the partial sums of a whole kernel cost. Other threads must take over more than that."""
_CACHED_BYTES = 1 << 19
"""One thread would fetch a larger operand again in each iteration, where several can each keep a part."""


def schedule_alone(kernel: Kernel, machine: Machine, watch: Watch) -> list[Schedule]:
    """A schedule for one thread, if it may suit. With open sizes, only products repay a schedule more."""
    most = _SHARING_CYCLES * machine.threads // max(1, machine.threads - 1)
    room = most - Costs(machine).cycles(kernel.stages)
    has_products = any(isinstance(stage, Contraction) for stage in kernel.stages)
    is_large = sizes.estimate(room, 1) < 0 or _fetching(kernel.stages)
    if machine.threads == 1 or is_large or not (isinstance(room, int) or has_products):
        return []
    costs = Costs.for_small_examples(dataclasses.replace(machine, threads=1))
    return [schedule.schedule(kernel, costs, watch)._replace(room=room)]


def gain_of_sharing(wave: Sequence[BlockedPhase]) -> Dim:
    """Roughly, the cycles that a second thread would save."""
    whole = sorted((phase.cycles for phase in wave if phase.chunks == 1), key=sizes.estimate)
    cut = [phase for phase in wave if phase.chunks != 1]
    fetching = _fetching(step.stage for phase in cut for step in phase.steps)
    return sum(whole[:-1]) + sum(sizes.quotient(phase.cycles, 2) for phase in cut) + fetching // 2 - _MEETING_CYCLES


def _fetching(stages: Iterable[Stage]) -> int:
    """The cycles that products wait for their large operands."""
    read = {x.buffer: x.buffer.bytes for stage in stages if isinstance(stage, Contraction) for x in stage.reads}
    return sum(n // MEMORY_BYTES_PER_CYCLE for n in read.values() if isinstance(n, int) and n > _CACHED_BYTES)
