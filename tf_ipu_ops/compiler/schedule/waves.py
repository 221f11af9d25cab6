"""Lets phases that need nothing of each other run at once, so that threads meet less often and share small work."""

from __future__ import annotations

from typing import Sequence

from tf_ipu_ops.compiler.costs import Costs
from tf_ipu_ops.compiler.schedule.blocks import BlockedPhase


def form_waves(phases: Sequence[BlockedPhase], costs: Costs) -> list[list[BlockedPhase]]:
    """`phases` are in order. One that allocates little runs as early as it can; the others keep their places."""
    waves: list[list[BlockedPhase]] = []
    allocated: list[int] = []
    numbers: dict[BlockedPhase, int] = {}
    for phase in phases:
        earliest = max((numbers[other] + 1 for other in phase.after if other in numbers), default=0)
        written = {write.buffer for step in phase.steps for write in step.stage.writes} - phase.scratch.keys()
        size = sum(costs.many(buffer.bytes) for buffer in written)
        room = costs.resident_bytes * costs.threads
        choices = range(earliest if size <= costs.small_bytes else max(earliest, len(waves) - 1), len(waves))
        number = next((i for i in choices if size <= costs.block_bytes or allocated[i] + size <= room), len(waves))
        if number == len(waves):
            waves.append([])
            allocated.append(0)
        waves[number].append(phase)
        allocated[number] += size
        numbers[phase] = number
    return waves
