"""Finds how long each buffer of a schedule lives, and which may overwrite which."""

from __future__ import annotations

import collections
from typing import Mapping, Sequence

from tf_ipu_ops.compiler.schedule import rows
from tf_ipu_ops.compiler.schedule.blocks import BlockedPhase
from tf_ipu_ops.ir.kernel import Access, Buffer, Contraction, Kernel, Map, Stage, writers


class Memory:
    def __init__(self, kernel: Kernel, waves: Sequence[Sequence[BlockedPhase]]) -> None:
        self.first: dict[Buffer, int] = {}
        """For each buffer that is written and is not scratch, the wave that first writes it."""
        self.needed: dict[Buffer, int] = {}
        self.last: dict[Buffer, int] = {}
        """For every buffer, the first and the last wave that uses it."""
        self._last_users: dict[Buffer, set[BlockedPhase]] = {}
        self._writers: collections.Counter[Buffer] = collections.Counter()
        phases = [(number, phase) for number, wave in enumerate(waves) for phase in wave]
        for number, phase in phases:
            for stage, *_ in (*phase.prologue, *phase.steps):
                for access in stage.accesses:
                    self.needed.setdefault(access.buffer, number)
                    if self.last.get(access.buffer) != number:
                        self.last[access.buffer], self._last_users[access.buffer] = number, set()
                    self._last_users[access.buffer].add(phase)
                for write in stage.writes:
                    if write.buffer not in phase.scratch:
                        self.first.setdefault(write.buffer, number)
                        self._writers[write.buffer] += 1
        self.targets = self._find_targets(kernel, phases)
        """For each buffer, those that may be written over it, the better ones first."""

    def _find_targets(self, kernel: Kernel, phases: Sequence[tuple[int, BlockedPhase]]) -> dict[Buffer, list[Buffer]]:
        # Arguments stay whole until every check has passed, since a refusal hands them on.
        checked = max((self.first[check] for check in kernel.checks), default=-1)
        inputs = {tensor.buffer for tensor in kernel.inputs}
        variables = {value: variable for variable, value in kernel.assigned.items()}
        results = kernel.results
        targets = collections.defaultdict(list)
        for number, phase in phases:
            stages = [step.stage for step in phase.steps]
            early = {read.buffer for step in phase.prologue for read in step.stage.reads}
            order = {stage: i for i, stage in enumerate(stages)}
            reads: dict[Buffer, list[tuple[Stage, Access]]] = collections.defaultdict(list)
            for stage in stages:
                for read in stage.reads:
                    reads[read.buffer].append((stage, read))
            dying = [
                buffer
                for buffer in reads
                if self._last_users[buffer] == {phase}
                and buffer not in early
                and buffer not in results
                and (self.first.get(buffer, number) < number or (buffer in inputs and number > checked))
            ]
            for target, writes in writers(stages).items():
                if self.first.get(target) != number or len(writes) != self._writers[target]:
                    continue
                variable = variables.get(target)
                sources = dying
                if variable is not None and number > checked and variable not in early:
                    is_free = self.last.get(variable, -1) < number or self._last_users[variable] == {phase}
                    sources = [variable] * is_free + dying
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
    if reader is writer:
        is_factor = isinstance(writer, Contraction) and read.buffer in (x.buffer for x in writer.reads[:2])
        is_elementwise = (
            not is_factor if isinstance(writer, Contraction) else isinstance(writer, Map) and 0 not in write.strides
        )
        is_same = read[1:] == write[1:] and not write.bounds
        return is_same and is_elementwise and rows.is_local(writer, write, grid)
    return rows.is_local(reader, read, grid) and rows.is_local(writer, write, grid) and order[reader] < order[writer]
