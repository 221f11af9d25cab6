"""Cuts each phase into blocks and chunks, and gives reductions across chunks their partial results.

Every number here may be an expression in the unknown sizes, which the shim evaluates for each call.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from typing import Iterator, NamedTuple, Sequence

from tf_ipu_ops.compiler.costs import CHUNK_CYCLES, CHUNKS_PER_THREAD, REUSE_ROWS, Costs
from tf_ipu_ops.compiler.machine import LINE
from tf_ipu_ops.compiler.plan_format import GRID_RANK
from tf_ipu_ops.compiler.schedule import packing, rows
from tf_ipu_ops.compiler.schedule.phases import Phase, widest_bytes
from tf_ipu_ops.compiler.schedule.streams import Stream, find_streams
from tf_ipu_ops.ir import dtypes, sizes
from tf_ipu_ops.ir.formula import const, placeholder
from tf_ipu_ops.ir.kernel import Access, Buffer, Contraction, Kernel, Map, Stage, Store, identity
from tf_ipu_ops.ir.sizes import Dim, divide_up, maximum, minimum


class Shortened(NamedTuple):
    """A loop that stops where a mask has removed all further columns from all rows of the block."""

    loop: int
    """Counted from the end."""
    reach: Access
    """How many columns each row needs. Its strides are those of the grid."""
    granule: int
    """To a multiple of which that is rounded up."""
    width: int
    """The columns of one iteration."""


class BlockStage(NamedTuple):
    """A stage whose leading loops are its phase's grid."""

    stage: Stage
    partial: tuple[bool, ...]
    """For each write, whether it adds to its chunk's partial result instead of replacing what is there."""
    streams: tuple[Stream, ...] = ()
    streamed_bytes: Dim = 0
    """If it is alone in its phase, the bytes that it writes in all. No cache keeps a great many."""
    columns: int | None = None
    """The loop that runs over one panel's columns, if the phase has panels."""
    shortened: Shortened | None = None

    @property
    def further_operands(self) -> list[Access]:
        """Those that follow the stage's own."""
        return [*([self.shortened.reach] if self.shortened else []), *(stream.start for stream in self.streams)]


@dataclasses.dataclass(eq=False)
class BlockedPhase:
    """See `plan_format.Phase`."""

    grid: rows.Factors
    steps: list[BlockStage]
    cycles: Dim
    scratch: dict[Buffer, Dim]
    """The buffers of which only the current block's part exists, and its bytes."""
    block: Dim
    unit: Dim
    slabs: Dim
    chunks: Dim
    columns: Dim = 1
    panel: int = 1
    prologue: list[BlockStage] = dataclasses.field(default_factory=list)
    pitches: dict[Buffer, Dim] = dataclasses.field(default_factory=dict)
    """The buffers that hold a partial result for each slab, and how far apart."""
    most_slabs: Dim | None = None
    """How many partial results are worth their memory, if that may be fewer than there are threads."""
    conditions: list[Dim] = dataclasses.field(default_factory=list)
    """One of these is negative for the sizes that it suits badly."""
    after: set[BlockedPhase] = dataclasses.field(default_factory=set)


def cut_into_blocks(phases: Sequence[Phase], kernel: Kernel, costs: Costs) -> list[BlockedPhase]:
    users: dict[Buffer, set[Phase | None]] = collections.defaultdict(set, {b: {None} for b in kernel.results})
    for phase in phases:
        for stage in phase.stages:
            for access in stage.accesses:
                users[access.buffer].add(phase)
    made: dict[Phase, list[BlockedPhase]] = {}
    for phase in phases:
        first = phase.stages[0]
        if isinstance(first, Contraction) and first.alone:
            blocked = _in_panels(first, costs)
        else:
            private = [w.buffer for stage in phase.stages for w in stage.writes if len(users[w.buffer]) == 1]
            blocked = _in_rows(phase, private, costs)
        blocked.after = {earlier for other in phase.after for earlier in made.get(other, ())}
        made[phase] = [blocked]
        for combine in _add_partial_results(blocked):
            made[phase].append(_in_rows(Phase([combine], combine.loops[: combine.divisible]), (), costs))
            made[phase][-1].after = {blocked}
    return [blocked for group in made.values() for blocked in group]


def _grid(phase: Phase, widest: Dim, cycles: Dim, costs: Costs) -> rows.Factors:
    """The coarsest rows that are small, since each further axis ends blocks early.

    A short last axis is left inside the rows of a phase with products, so that their tiles can run on across it.
    """
    products = [stage for stage in phase.stages if isinstance(stage, Contraction)]
    for rank in range(1, GRID_RANK + 1):
        grid, inner = phase.factors[:rank], sizes.product(phase.factors[rank:])
        count = sizes.product(grid)
        row_bytes, row_cycles = (costs.many(x) // costs.many(count) for x in (widest, cycles))
        if row_bytes <= costs.machine.l1 and row_cycles <= 3 * CHUNK_CYCLES:
            break
        is_enough = costs.is_balanced(count) or (rank > 1 and not isinstance(count, int))
        is_short = costs.many(inner) < REUSE_ROWS // 4 and any(_is_heavy(stage, costs) for stage in products)
        if is_short and isinstance(count, int):
            is_enough |= count >= 2 * costs.threads  # Blocks so short would lose more than idle threads do.
        if products and is_enough and row_bytes <= costs.resident_bytes:
            is_line = rank == len(phase.factors) - 1 > 1 and any(stage.reads[0].bounds for stage in products)
            if costs.many(inner) <= REUSE_ROWS + REUSE_ROWS // 4 or is_line:
                break
    return grid


def _is_heavy(product: Stage, costs: Costs) -> bool:
    """Whether each block fetches its weight from beyond the second-level cache."""
    weight = product.reads[1]
    return not weight.varies(0) and costs.many(weight.buffer.bytes) > costs.resident_bytes


def _reuses(products: Sequence[Contraction], rank: int, costs: Costs) -> Iterator[tuple[int, Dim]]:
    """For the products that decide a block's length: how many rows each wants, and how many one of the grid's holds."""
    heaviest = max(products, key=lambda stage: costs.many(stage.work))
    for product in (stage for stage in products if stage is heaviest or _is_heavy(stage, costs)):
        weight = product.reads[1]
        if weight.strides[rank - 1] == 0 or product.writes[0].strides[rank - 1] == 0:
            inner = (i for i in range(rank, product.divisible) if weight.strides[i] == 0 or i in product.summed)
            wanted = REUSE_ROWS if product is heaviest else 2 * REUSE_ROWS // 3
            yield wanted, sizes.product(product.loops[i] for i in inner)


def _in_rows(phase: Phase, private: Sequence[Buffer], costs: Costs) -> BlockedPhase:
    cycles, widest = costs.cycles(phase.stages), widest_bytes(phase.stages, costs)
    grid = _grid(phase, widest, cycles, costs)
    count, rank = sizes.product(grid), len(grid)
    stages = [rows.split(stage, grid) for stage in phase.stages]
    row_bytes = maximum(1, widest // count)
    is_reread = bool(private) or any(any(stage.reductions) for stage in stages)
    block: Dim = (costs.block_bytes if is_reread else costs.streamed_block_bytes) // row_bytes
    granule = maximum(1, 4 * LINE // row_bytes)
    products = [stage for stage in stages if isinstance(stage, Contraction)]
    for reuse, height in _reuses(products, rank, costs) if products and grid else ():
        block, granule = maximum(block, reuse // height), maximum(granule, REUSE_ROWS // 4 // height)
    scratch = {buffer: sizes.exactly(buffer.bytes, count) for buffer in private}
    block = divide_up(maximum(block, 1), granule) * granule
    block = maximum(1, minimum(block, costs.scratch_bytes // (sum(place_scratch(stages, scratch)[1]) + 1)))

    streamed = sum(write.buffer.bytes for write in stages[0].writes) if len(stages) == 1 and not is_reread else 0
    steps = [
        BlockStage(stage, tuple(0 in write.strides[:rank] for write in stage.writes), streams, streamed)
        for stage, streams in zip(stages, find_streams(stages, rank, set(private)))
    ]
    totals = {write.buffer for step in steps for write, crosses in zip(step.stage.writes, step.partial) if crosses}
    partial_bytes = sum(total.bytes for total in totals)
    worthwhile = minimum(count, cycles // CHUNK_CYCLES)
    # Each chunk costs a pass over the partial results, so there are only as many as the work dwarfs.
    most = (
        minimum(2 * CHUNKS_PER_THREAD // costs.threads, costs.small_bytes // partial_bytes)
        if totals
        else CHUNKS_PER_THREAD
    )
    each = minimum(worthwhile // (4 * costs.threads), count // (block * costs.threads), most)
    chunks = maximum(1, minimum(worthwhile, costs.threads * maximum(1, each))) if costs.threads > 1 else 1
    conditions: list[Dim] = []
    most_slabs = None
    if not sizes.at_least(costs.small_bytes, partial_bytes):
        touched = sum(buffer.bytes for buffer in {access.buffer for stage in stages for access in stage.accesses})
        most_slabs = maximum(2, touched // (4 * partial_bytes))
        chunks = minimum(chunks, most_slabs)
        conditions.append(maximum(costs.resident_bytes - partial_bytes, most_slabs - 4 * costs.threads))
        summing = [step.stage for step in steps if isinstance(step.stage, Contraction) and step.partial[0]]
        if summing:  # There must be enough rows to pay for them.
            terms = {*private, *(factor.buffer for stage in summing for factor in stage.reads[:2])}
            conditions.append(sum(buffer.bytes for buffer in terms) - 4 * partial_bytes)
    for weight in (stage.reads[1] for stage in products if not any(map(stage.reads[1].varies, range(rank)))):
        conditions.append(costs.resident_bytes - weight.buffer.bytes)
    if any(sizes.product(stage.loops[: stage.divisible]) != count for stage in stages) or rank < len(phase.factors):
        conditions.append(costs.resident_bytes - row_bytes)
        if not sizes.at_least(CHUNK_CYCLES, cycles // count):
            conditions.append(maximum(4 * CHUNK_CYCLES - cycles // count, -costs.imbalance(count)))
    unit = 1 + (granule - 1) * minimum(1, count // (2 * chunks * granule))
    block = minimum(block, divide_up(count, chunks) + unit, grid[-1] if grid else 1)
    scratch = {buffer: size * block for buffer, size in scratch.items()}
    return BlockedPhase(
        grid, steps, cycles, scratch, block, unit, chunks, chunks, most_slabs=most_slabs, conditions=conditions
    )


def _in_panels(stage: Contraction, costs: Costs) -> BlockedPhase:
    """A slab of rows stays in cache while it meets one panel of the weight after another."""
    across, machine, threads = stage.divisible, costs.machine, costs.threads
    dtype = stage.reads[0].buffer.dtype
    # The last loops of few rows are left inside a block, so that tiles can run on across them.
    rank = across
    while rank > 1 and (rank > GRID_RANK or _is_short(stage, rank, costs)):
        rank -= 1
    grid, panel = stage.loops[:rank], stage.skipping.columns if stage.skipping else machine.panel(dtype)
    count, height = sizes.product(grid), sizes.product(stage.loops[rank:across])
    panels, cycles = divide_up(stage.loops[across], panel), costs.cycles([stage])
    prologue, scratch, reuse = [], {}, 2 * REUSE_ROWS
    if stage.panel is None:
        pack, stage = packing.panel_by_panel(stage, panel)
        prologue = [BlockStage(pack, (False,), columns=len(pack.loops) - 1)]
        scratch, reuse = {pack.writes[0].buffer: pack.writes[0].buffer.bytes}, 8 * REUSE_ROWS
    tile = machine.tile_rows(machine.tile_vectors)
    cached = divide_up(stage.reads[0].buffer.bytes, costs.resident_bytes)
    if prologue:  # Each slab packs the weight again. If they would be too short to stay near, a few long ones will do.
        is_near = minimum(1, 2 * (count * height // reuse) // cached)
        cached = maximum(is_near * cached, divide_up(stage.reads[0].buffer.bytes, costs.shared_bytes))
    wanted = maximum(cached, divide_up(CHUNKS_PER_THREAD // 2 * threads, panels))
    unit = divide_up(tile, height)
    slabs = maximum(1, minimum(wanted, count * height // reuse))
    # Few pieces must come out even among the threads, if that leaves a slab a few tiles.
    is_few = minimum(1, (CHUNKS_PER_THREAD // 2 * threads - 1) // panels)
    is_regular = isinstance(panels, int) and 8 * sizes.estimate(stage.loops[across]) >= 7 * panels * panel
    even = threads // math.gcd(threads, sizes.estimate(panels) if is_regular else 1)
    slabs = maximum(slabs, is_few * minimum(divide_up(slabs, even) * even, count * height // (2 * tile)))
    slabs = maximum(1, minimum(maximum(slabs, threads // panels), count // unit))
    batches = sizes.product(size for size, stride in zip(grid, stage.reads[1].strides) if stride != 0)
    if sizes.at_least(batches, 4 * threads):  # Each slab then reads its weight from start to end.
        unit, slabs = count // batches, batches
    chunks = maximum(1, minimum(slabs * panels, cycles // CHUNK_CYCLES, CHUNKS_PER_THREAD * threads))
    step = BlockStage(stage, (False,), columns=across)
    return BlockedPhase(grid, [step], cycles, scratch, count, unit, slabs, chunks, stage.loops[across], panel, prologue)


def _is_short(stage: Contraction, rank: int, costs: Costs) -> bool:
    """Whether the weight is the same along the loop before loop `rank - 1`, and the rows from there on are few."""
    inner = sizes.product(stage.loops[rank - 1 : stage.divisible])
    is_shared = stage.reads[1].strides[rank - 2] == 0
    return is_shared and (costs.many(inner) < 2 * REUSE_ROWS or (rank == stage.divisible and rank > 2))


def place_scratch(stages: Sequence[Stage], scratch: dict[Buffer, Dim]) -> tuple[dict[Buffer, int], list[Dim]]:
    """Each scratch buffer's place, and each place's size. The place freed last is the one still in cache."""
    last = {access.buffer: stage for stage in stages for access in stage.accesses}
    places: dict[Buffer, int] = {}
    place_sizes: list[Dim] = []
    free: dict[Dim, list[int]] = {}
    for stage in stages:
        for buffer in (write.buffer for write in stage.writes):
            if buffer in scratch and buffer not in places:
                if not free.get(scratch[buffer]):
                    free[scratch[buffer]] = [len(place_sizes)]
                    place_sizes.append(scratch[buffer])
                places[buffer] = free[scratch[buffer]].pop()
        for buffer in dict.fromkeys(access.buffer for access in stage.accesses):
            if buffer in places and last[buffer] is stage:
                free[scratch[buffer]].append(places[buffer])
    return places, place_sizes


def _add_partial_results(phase: BlockedPhase) -> list[Map]:
    """Redirects reductions over the grid to one buffer for each slab, and returns the stages that combine those."""
    partials: dict[Buffer, Buffer] = {}
    combines = []
    slabs = sizes.extent(phase.slabs)
    for i, step in enumerate(phase.steps):
        stage, partial = step.stage, step.partial
        for total, primitive, crosses in zip((write.buffer for write in stage.writes), stage.reductions, partial):
            if not crosses or total in partials:
                continue
            assert primitive is not None
            # They lie a cache line apart, so that no two threads write to one.
            pitch = total.size + LINE // dtypes.ITEMSIZE[total.dtype]
            parts = partials[total] = Buffer(total.dtype, pitch * slabs)
            phase.pitches[parts] = pitch
            start = Store((const(identity(primitive, total.dtype), total.dtype),))
            fill = Map((total.size,), (), (Access(parts, 0, (1,)),), 1, stage.origin, (start,))
            phase.prologue.append(BlockStage(fill.simplified(), (False,)))
            # The loop over the slabs is there even if it runs once, so that the code is the same for any number.
            reads, store = (Access(parts, 0, (1, pitch)),), Store((placeholder(0, total.dtype),), primitive)
            combine = Map((total.size, slabs), reads, (Access(total, 0, (1, 0)),), 1, stage.origin, (store,))
            combines.append(combine if total.size != 1 else combine.reordered([1], 0))
        if any(partial):
            writes = tuple(write._replace(buffer=partials.get(write.buffer, write.buffer)) for write in stage.writes)
            phase.steps[i] = step._replace(stage=dataclasses.replace(stage, writes=writes))
    return combines
