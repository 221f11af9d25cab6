"""Chooses each phase's grid and block size, and gives reductions across blocks their partial results."""

from __future__ import annotations

import collections
import dataclasses
from typing import NamedTuple, Sequence

from tf_ipu_ops.compiler.schedule import rows
from tf_ipu_ops.compiler.schedule.phases import Phase, widest_bytes
from tf_ipu_ops.compiler.schedule.streams import Stream, find_streams
from tf_ipu_ops.ir import dtypes, sizes
from tf_ipu_ops.ir.formula import const, placeholder
from tf_ipu_ops.ir.kernel import Access, Buffer, Contraction, Kernel, Map, Stage, Store, identity
from tf_ipu_ops.ir.sizes import Dim, Size

GRID_RANK = 3
_COARSEST_ROW_BYTES = 1 << 15
_COARSEST_ROW_CYCLES = 40_000
_STREAMED_BYTES = 1 << 16  # Of one tensor in one block, if no other stage will read it again.
_CACHED_BYTES = 1 << 13  # The same, if several tensors must stay in the first-level cache.
_PRODUCT_ROWS = 48  # Enough rows to pay for bringing a weight into that cache.
_CHUNKS_PER_THREAD = 16


class Step(NamedTuple):
    """A stage whose leading loops are its phase's grid."""

    stage: Stage
    partial: tuple[bool, ...]
    """For each write, whether it adds to its chunk's partial result instead of replacing what is there."""
    streams: tuple[Stream, ...] = ()
    streamed_bytes: Dim = 0
    """If it is alone in its phase, the bytes that it writes in all. No cache keeps a great many."""


@dataclasses.dataclass(eq=False)
class BlockedPhase:
    """Threads claim chunks of rows, and run `prologue` and then, block by block, `steps` on each."""

    grid: rows.Factors
    steps: list[Step]
    cycles: Dim
    block: int
    granule: int
    """Blocks and chunks are multiples of this many rows where they can be."""
    scratch: set[Buffer]
    """Buffers of which only the current block's rows exist."""
    prologue: list[Step] = dataclasses.field(default_factory=list)
    chunks: Size | None = None
    chunks_per_thread: int = _CHUNKS_PER_THREAD


def cut_into_blocks(phases: Sequence[Phase], kernel: Kernel) -> list[BlockedPhase]:
    users: dict[Buffer, set[Phase | None]] = collections.defaultdict(set, {b: {None} for b in kernel.results})
    for phase in phases:
        for stage in phase.stages:
            for access in stage.accesses:
                users[access.buffer].add(phase)
    blocked = []
    for number, phase in enumerate(phases):
        private = {write.buffer for stage in phase.stages for write in stage.writes if len(users[write.buffer]) == 1}
        blocked.append(_blocked(phase, private))
        for combine in _add_partial_results(blocked[-1], sizes.symbol(-2 - number)):
            blocked.append(_blocked(Phase([combine], combine.loops[: combine.divisible]), set()))
    return blocked


def cycles(stage: Stage) -> Dim:
    itemsize = max(dtypes.ITEMSIZE[access.buffer.dtype] for access in stage.reads or stage.writes)
    instructions = stage.cost if isinstance(stage, Contraction) else stage.cost + 3 * len(stage.accesses)
    return sizes.scaled(sizes.product(stage.loops), instructions * max(itemsize, 4) / 64)


def _blocked(phase: Phase, scratch: set[Buffer]) -> BlockedPhase:
    work = sum(map(cycles, phase.stages))
    widest = max(map(widest_bytes, phase.stages))
    for rank in range(1, GRID_RANK + 1):
        grid = phase.factors[:rank]
        count = sizes.estimate(sizes.product(grid))
        if widest <= count * _COARSEST_ROW_BYTES and sizes.estimate(work) <= count * _COARSEST_ROW_CYCLES:
            break
    stages = [rows.split(stage, grid) for stage in phase.stages]
    row_bytes = max(1, widest // count)
    is_reread = scratch or any(any(stage.reductions) for stage in stages)
    block = max(1, (_CACHED_BYTES if is_reread else _STREAMED_BYTES) // row_bytes)
    granule = max(1, 256 // row_bytes)
    products = [stage for stage in stages if isinstance(stage, Contraction)]
    if products:
        heaviest = max(products, key=lambda stage: sizes.estimate(cycles(stage)))
        height = sizes.estimate(sizes.product(heaviest.loops[len(grid) : heaviest.divisible]))
        if heaviest.reads[1].strides[len(grid) - 1] == 0 or heaviest.writes[0].strides[len(grid) - 1] == 0:
            block, granule = max(block, _PRODUCT_ROWS // height), max(granule, 8 // height)
    streamed = sum(write.buffer.bytes for write in stages[0].writes) if len(stages) == 1 and not is_reread else 0
    steps = [
        Step(stage, tuple(0 in write.strides[: len(grid)] for write in stage.writes), streams, streamed)
        for stage, streams in zip(stages, find_streams(stages, len(grid), scratch))
    ]
    return BlockedPhase(grid, steps, work, -(-block // granule) * granule, granule, scratch)


def _add_partial_results(phase: BlockedPhase, chunks: Size) -> list[Map]:
    """Redirects reductions over the grid to one buffer for each chunk, and returns the stages that combine those."""
    partials: dict[Buffer, Buffer] = {}
    combines = []
    for i, step in enumerate(phase.steps):
        stage, partial = step.stage, step.partial
        for (total, _, _), primitive, crosses in zip(stage.writes, stage.reductions, partial):
            if not crosses or total in partials:
                continue
            assert primitive is not None
            # Chunks lie a cache line apart, so that no two threads write to one.
            pitch = total.size + 64 // dtypes.ITEMSIZE[total.dtype]
            parts = partials[total] = Buffer(total.dtype, pitch * chunks)
            start = Store((const(identity(primitive, total.dtype), total.dtype),))
            fill = Map((total.size,), (), (Access(parts, 0, (1,)),), 1, stage.origin, (start,))
            phase.prologue.append(Step(fill.simplified(), (False,)))
            reads, store = (Access(parts, 0, (1, pitch)),), Store((placeholder(0, total.dtype),), primitive)
            combine = Map((total.size, chunks), reads, (Access(total, 0, (1, 0)),), 1, stage.origin, (store,))
            combines.append(combine.simplified())
        if any(partial):
            writes = tuple(write._replace(buffer=partials.get(write.buffer, write.buffer)) for write in stage.writes)
            phase.steps[i] = step._replace(stage=dataclasses.replace(stage, writes=writes))
    if partials:
        # Each chunk costs a pass over the partial results, so there are only as many as the work dwarfs.
        partial_bytes = sum(sizes.estimate(total.bytes) for total in partials)
        phase.chunks = chunks
        phase.chunks_per_thread = max(1, min(_CHUNKS_PER_THREAD, _STREAMED_BYTES * 2 // partial_bytes))
    return combines
