"""Merges the maps of a phase that walk the same elements, so that values pass between them in registers."""

from __future__ import annotations

import collections
from typing import Iterator, NamedTuple, Sequence

from tf_ipu_ops.compiler.costs import LONGEST_FORMULA
from tf_ipu_ops.compiler.schedule import rows
from tf_ipu_ops.compiler.schedule.phases import Phase, fellow_readers, in_dependency_order, shared_rows
from tf_ipu_ops.ir import convex, sizes
from tf_ipu_ops.ir.formula import Expr, placeholder, substitute
from tf_ipu_ops.ir.kernel import Access, Buffer, Kernel, Map, Stage, Store, writers


class _Nest(NamedTuple):
    loops: rows.Factors
    cost: float


def fuse_loops(phases: Sequence[Phase], kernel: Kernel) -> None:
    readers: dict[Buffer, set[Stage | None]] = collections.defaultdict(set, {b: {None} for b in kernel.results})
    for phase in phases:
        for stage in phase.stages:
            for read in stage.reads:
                readers[read.buffer].add(stage)
    for phase in phases:
        if len(phase.stages) > 1:
            phase.stages = _fused(phase, readers)


def _fused(phase: Phase, readers: dict[Buffer, set[Stage | None]]) -> list[Stage]:
    stages = [rows.split(stage, phase.factors) for stage in phase.stages]
    original = dict(zip(stages, phase.stages))
    written = writers(stages)

    def edges(stage: Stage) -> Iterator[tuple[Stage, bool]]:
        for read in stage.reads:
            for writer, write in written.get(read.buffer, ()):
                yield writer, _passes_in_registers(writer, write, stage, read)

    def join(a: _Nest, b: _Nest, in_registers: Sequence[bool]) -> _Nest | None:
        if not all(in_registers) or a.cost + b.cost > LONGEST_FORMULA:
            return None
        loops = rows.common(a.loops, b.loops)
        return _Nest(loops, a.cost + b.cost) if sizes.product(loops) == sizes.product(a.loops) else None

    position = {stage: i for i, stage in enumerate(stages)}
    siblings = ((pair[0], pair[2], _passes_in_registers(*pair)) for pair in fellow_readers(stages, {}))
    groups = convex.grow_groups(stages, edges, lambda stage: _Nest(stage.loops, stage.cost), join, siblings)
    fused = []
    for members, nest in sorted(groups, key=lambda group: position[group[0][-1]]):
        inside = {original[stage] for stage in members}
        kept = {write.buffer for stage in members for write in stage.writes if readers[write.buffer] - inside}
        fused.append(_merged(members, nest.loops, kept) if len(members) > 1 else members[0])
    return in_dependency_order(fused)


def _passes_in_registers(writer: Stage, write: Access, reader: Stage, read: Access) -> bool:
    """Whether each iteration of `reader` takes exactly what the same iteration of `writer` gave."""
    if not isinstance(writer, Map) or not isinstance(reader, Map) or read.bounds or write.bounds:
        return False
    count = sizes.product(shared_rows(writer, write, reader, read))
    return count == write.buffer.size == sizes.product(writer.loops) == sizes.product(reader.loops)


def _merged(members: Sequence[Stage], loops: rows.Factors, kept: set[Buffer]) -> Map:
    registers: dict[Buffer, Expr] = {}
    reads: dict[Access, Expr] = {}
    writes, stores = [], []
    for member in members:
        stage = rows.split(member, loops)
        assert isinstance(stage, Map)
        operands = [
            registers[read.buffer]
            if read.buffer in registers
            else reads.setdefault(read, placeholder(len(reads), read.buffer.dtype))
            for read in stage.reads
        ]
        for write, store in zip(stage.writes, stage.stores):
            values = substitute(store.values, operands)
            registers[write.buffer] = values[0]
            if write.buffer in kept:
                writes.append(write)
                stores.append(Store(tuple(values), store.reduction))
    return Map(loops, tuple(reads), tuple(writes), len(loops), members[-1].origin, tuple(stores))
