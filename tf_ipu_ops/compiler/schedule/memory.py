"""Finds how long each buffer of a schedule lives, and which may overwrite which."""

from __future__ import annotations

import collections
from typing import Mapping, Sequence

from tf_ipu_ops.compiler.schedule import rows
from tf_ipu_ops.compiler.schedule.blocks import BlockedPhase
from tf_ipu_ops.ir.kernel import Access, Buffer, Kernel, Map, Stage, writers


class Memory:
    def __init__(self, kernel: Kernel, phases: Sequence[BlockedPhase]) -> None:
        self.first: dict[Buffer, int] = {}
        """For each buffer that is written and is not scratch, the phase that first writes it."""
        self.last: dict[Buffer, int] = {}
        for number, phase in enumerate(phases):
            for stage, *_ in (*phase.prologue, *phase.steps):
                self.last.update((access.buffer, number) for access in stage.accesses)
                for write in stage.writes:
                    if write.buffer not in phase.scratch:
                        self.first.setdefault(write.buffer, number)
        self.targets = self._find_targets(kernel, phases)
        """For each buffer, those that may be written over it, the better ones first."""

    def _find_targets(self, kernel: Kernel, phases: Sequence[BlockedPhase]) -> dict[Buffer, list[Buffer]]:
        # Arguments stay whole until every check has passed, since a refusal hands them on.
        checked = max((self.first[check] for check in kernel.checks), default=-1)
        inputs = {tensor.buffer for tensor in kernel.inputs}
        variables = {value: variable for variable, value in kernel.assigned.items()}
        results = kernel.results
        targets = collections.defaultdict(list)
        for number, phase in enumerate(phases):
            stages = [step.stage for step in phase.steps]
            order = {stage: i for i, stage in enumerate(stages)}
            reads: dict[Buffer, list[tuple[Stage, Access]]] = collections.defaultdict(list)
            for stage in stages:
                for read in stage.reads:
                    reads[read.buffer].append((stage, read))
            dying = [
                buffer
                for buffer in reads
                if self.last[buffer] == number
                and buffer not in results
                and (self.first.get(buffer, number) < number or (buffer in inputs and number > checked))
            ]
            for target, writes in writers(stages).items():
                if self.first.get(target) != number:
                    continue
                variable = variables.get(target)
                if variable is not None and number > checked and self.last.get(variable, number) <= number:
                    sources = [variable, *dying]
                else:
                    sources = dying
                for source in sources:
                    if (source.dtype, source.size) == (target.dtype, target.size) and all(
                        _is_read_first(reader, read, writer, write, order, phase.grid)
                        for reader, read in reads.get(source, ())
                        for writer, write in writes
                    ):
                        targets[source].append(target)
        return dict(targets)


def _is_read_first(
    reader: Stage, read: Access, writer: Stage, write: Access, order: Mapping[Stage, int], grid: rows.Factors
) -> bool:
    """Whether every element is read before it is written, in any order of blocks."""
    if not rows.is_local(reader, read, grid) or not rows.is_local(writer, write, grid):
        return False
    if reader is not writer:
        return order[reader] < order[writer]
    return isinstance(writer, Map) and read[1:] == write[1:] and 0 not in write.strides
