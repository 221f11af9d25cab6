"""Groups stages into phases, and orders the phases."""

from __future__ import annotations

import collections
import dataclasses
from typing import Iterable, Iterator, Mapping, NamedTuple, Sequence

from tf_ipu_ops.compiler.costs import CHUNK_CYCLES, Costs
from tf_ipu_ops.compiler.schedule import rows
from tf_ipu_ops.ir import convex, sizes
from tf_ipu_ops.ir.kernel import Access, Buffer, Contraction, Kernel, Map, Stage, writers
from tf_ipu_ops.ir.sizes import Dim


@dataclasses.dataclass(eq=False)
class Phase:
    stages: list[Stage]
    factors: rows.Factors
    """The finest rows on which its stages agree."""
    after: set[Phase] = dataclasses.field(default_factory=set)
    """The phases that it waits for, if they come before it."""


class _Rows(NamedTuple):
    factors: rows.Factors
    widest: Dim
    """The bytes of the largest tensor that is cut into these rows."""
    cycles: Dim
    depth: int
    """Negative for a product that stands alone, which joins no scalars even if it has no rows."""


def shared_rows(writer: Stage, write: Access, reader: Stage, read: Access) -> rows.Factors:
    """The finest rows such that each row of `reader` needs only the same row of `writer`."""
    return rows.common(rows.local_factors(writer, write), rows.local_factors(reader, read))


def fellow_readers(
    stages: Sequence[Stage], wide: Mapping[Buffer, Buffer]
) -> Iterator[tuple[Stage, Access, Stage, Access]]:
    """Successive maps that each read all of one buffer, once. Together they would read it only once.

    Of the buffers `wide`, every kind of reader counts, and those that map to the same one count as one.
    """
    last: dict[Buffer, tuple[Stage, Access]] = {}
    for stage in stages:
        for read in stage.reads if stage.loops and not stands_alone(stage) else ():
            is_once = isinstance(stage, Map) and 0 not in read.strides and not read.bounds
            if read.buffer in wide or (is_once and read.buffer.size == sizes.product(stage.loops)):
                key = wide.get(read.buffer, read.buffer)
                if key in last:
                    yield (*last[key], stage, read)
                last[key] = stage, read


def widest_bytes(stages: Iterable[Stage], costs: Costs) -> Dim:
    """Of the tensors that are cut into rows."""
    cut = (a.buffer.bytes for stage in stages for a in stage.accesses if stage.loops and a.strides[0] != 0)
    return max(cut, key=costs.many, default=0)


def stands_alone(stage: Stage) -> bool:
    return isinstance(stage, Contraction) and stage.alone


def may_coarsen(count: Dim, widest: Dim, cycles: Dim, costs: Costs) -> bool:
    """Whether so few rows are each small enough for the cache, and together enough for the threads."""
    row_bytes, row_cycles = (costs.many(x) // costs.many(count) for x in (widest, cycles))
    is_light = row_cycles <= CHUNK_CYCLES or (row_bytes <= costs.block_bytes and not isinstance(count, int))
    return row_bytes <= costs.resident_bytes and (is_light or costs.is_balanced(count))


def form_phases(
    stages: Sequence[Stage], costs: Costs, waits: Mapping[Stage, Sequence[Stage]], wide: Mapping[Buffer, Buffer]
) -> list[Phase]:
    """Joins stages wherever the rows that they share are small enough for the cache and enough for the threads.

    A stage is kept out of the phases before those that it `waits` for.
    """
    written = writers(stages)
    depths: dict[Stage, int] = {}

    def edges(stage: Stage) -> Iterator[tuple[Stage, rows.Factors]]:
        yield from ((earlier, ()) for earlier in waits.get(stage, ()))
        for read in sorted(stage.reads, key=lambda a: -costs.many(a.buffer.bytes)):
            for writer, write in written.get(read.buffer, ()):
                is_apart = stands_alone(writer) or stands_alone(stage)
                yield writer, () if is_apart else shared_rows(writer, write, stage, read)

    def start(stage: Stage) -> _Rows:
        sources = [writer for read in stage.reads for writer, _ in written.get(read.buffer, ())]
        depths[stage] = max((depths[writer] + bool(writer.loops) for writer in sources), default=0)
        depth = -1 if stands_alone(stage) else depths[stage]
        return _Rows(stage.loops[: stage.divisible], widest_bytes([stage], costs), costs.cycles([stage]), depth)

    def join(a: _Rows, b: _Rows, limits: Sequence[rows.Factors]) -> _Rows | None:
        if not a.factors and not b.factors:
            # An early scalar that waited for a late one would split every phase that uses it.
            return a if a.depth == b.depth >= 0 else None
        factors = a.factors
        for limit in {b.factors, *limits}:
            factors = rows.common(factors, limit)
        if not factors:
            return None
        count, widest = sizes.product(factors), max(a.widest, b.widest, key=costs.many)
        is_coarser = not count == sizes.product(a.factors) == sizes.product(b.factors)
        if is_coarser and not may_coarsen(count, widest, a.cycles + b.cycles, costs):
            return None
        return _Rows(factors, widest, a.cycles + b.cycles, 0)

    position = {stage: i for i, stage in enumerate(stages)}
    siblings = ((pair[0], pair[2], shared_rows(*pair)) for pair in fellow_readers(stages, wide))
    groups = sorted(convex.grow_groups(stages, edges, start, join, siblings), key=lambda group: position[group[0][0]])
    return [Phase(members, state.factors) for members, state in groups]


def in_dependency_order(stages: Sequence[Stage]) -> list[Stage]:
    written = writers(stages)
    return convex.topological_order(
        {stage: [writer for read in stage.reads for writer, _ in written.get(read.buffer, ())] for stage in stages}
    )


def in_order(phases: Sequence[Phase], kernel: Kernel, waits: Mapping[Stage, Sequence[Stage]]) -> list[Phase]:
    """Sets each phase's `after`, and sorts them accordingly.

    Checks come first, and a variable's readers before its update, so that memory can be overwritten.
    """
    producers, readers = collections.defaultdict(set), collections.defaultdict(set)
    for phase in phases:
        for stage in phase.stages:
            for write in stage.writes:
                producers[write.buffer].add(phase)
            for read in stage.reads:
                readers[read.buffer].add(phase)
    parents = {
        phase: {p for stage in phase.stages for read in stage.reads for p in producers[read.buffer]} - {phase}
        for phase in phases
    }
    checking = {phase for check in kernel.checks for phase in producers[check]}
    preferred: dict[Phase, set[Phase]] = collections.defaultdict(set)
    for variable, value in kernel.assigned.items():
        for phase in producers[value]:
            preferred[phase] |= (readers[variable] | checking) - {phase}
    for stage, earlier in waits.items():
        for phase in producers[stage.writes[0].buffer]:
            preferred[phase] |= {p for other in earlier for p in producers[other.writes[0].buffer]} - {phase}
    for phase in phases:
        phase.after = parents[phase] | preferred[phase]
    return convex.topological_order(parents, preferred)
