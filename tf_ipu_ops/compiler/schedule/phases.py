"""Groups stages into phases, and orders the phases."""

from __future__ import annotations

import collections
import dataclasses
from typing import Iterator, NamedTuple, Sequence

from tf_ipu_ops.compiler.schedule import rows
from tf_ipu_ops.ir import convex, sizes
from tf_ipu_ops.ir.kernel import Access, Buffer, Kernel, Map, Stage, writers

_ROW_BYTES = 1 << 19
"""No phase is made so coarse that one row of one tensor overflows the second-level cache."""


@dataclasses.dataclass(eq=False)
class Phase:
    stages: list[Stage]
    factors: rows.Factors
    """The finest rows on which its stages agree."""


class _Rows(NamedTuple):
    factors: rows.Factors
    widest: int
    """The bytes of the largest tensor that is cut into these rows."""
    depth: int


def shared_rows(writer: Stage, write: Access, reader: Stage, read: Access) -> rows.Factors:
    """The finest rows such that each row of `reader` needs only the same row of `writer`."""
    return rows.common(rows.local_factors(writer, write), rows.local_factors(reader, read))


def fellow_readers(stages: Sequence[Stage]) -> Iterator[tuple[Stage, Access, Stage, Access]]:
    """Successive maps that each read all of one buffer, once. Together they would read it only once."""
    last: dict[Buffer, tuple[Stage, Access]] = {}
    for stage in stages:
        for read in stage.reads if isinstance(stage, Map) and stage.loops else ():
            if read.buffer.size == sizes.product(stage.loops) and 0 not in read.strides:
                if read.buffer in last:
                    yield (*last[read.buffer], stage, read)
                last[read.buffer] = stage, read


def widest_bytes(stage: Stage) -> int:
    cut = [a.buffer.bytes for a in stage.accesses if stage.loops and a.strides[0] != 0]
    return max(map(sizes.estimate, cut), default=0)


def form_phases(stages: Sequence[Stage], threads: int, trains: bool) -> list[Phase]:
    """Joins stages wherever the rows that they share are small enough for the cache and enough for the threads."""
    written = writers(stages)
    depths: dict[Stage, int] = {}
    unknown = sizes.TYPICAL if trains else 1  # Inference often runs on a single example.

    def edges(stage: Stage) -> Iterator[tuple[Stage, rows.Factors]]:
        for read in sorted(stage.reads, key=lambda a: -sizes.estimate(a.buffer.bytes)):
            for writer, write in written.get(read.buffer, ()):
                yield writer, shared_rows(writer, write, stage, read)

    def start(stage: Stage) -> _Rows:
        sources = [writer for read in stage.reads for writer, _ in written.get(read.buffer, ())]
        depths[stage] = max((depths[writer] + bool(writer.loops) for writer in sources), default=0)
        return _Rows(stage.loops[: stage.divisible], widest_bytes(stage), depths[stage])

    def join(a: _Rows, b: _Rows, limits: Sequence[rows.Factors]) -> _Rows | None:
        if not a.factors and not b.factors:
            # An early scalar that waited for a late one would split every phase that uses it.
            return a if a.depth == b.depth else None
        factors = a.factors
        for limit in {b.factors, *limits}:
            factors = rows.common(factors, limit)
        count, widest = sizes.product(factors), max(a.widest, b.widest)
        if not factors:
            return None
        if not count == sizes.product(a.factors) == sizes.product(b.factors):
            row_bytes, fewest = widest // sizes.estimate(count), sizes.estimate(count, unknown)
            balanced = fewest % threads == 0 or fewest >= 4 * threads or row_bytes <= _ROW_BYTES // 32
            if row_bytes > _ROW_BYTES or not balanced:
                return None
        return _Rows(factors, widest, 0)

    position = {stage: i for i, stage in enumerate(stages)}
    siblings = ((pair[0], pair[2], shared_rows(*pair)) for pair in fellow_readers(stages))
    groups = sorted(convex.grow_groups(stages, edges, start, join, siblings), key=lambda group: position[group[0][0]])
    return [Phase(members, state.factors) for members, state in groups]


def in_dependency_order(stages: Sequence[Stage]) -> list[Stage]:
    written = writers(stages)
    return convex.topological_order(
        {stage: [writer for read in stage.reads for writer, _ in written.get(read.buffer, ())] for stage in stages}
    )


def in_order(phases: Sequence[Phase], kernel: Kernel) -> list[Phase]:
    """Checks come first, and a variable's readers before its update, so that memory can be overwritten."""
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
    return convex.topological_order(parents, preferred)
