"""Lays a product's weight out as its tiles read it, and decides which products are too large to share a phase."""

from __future__ import annotations

import dataclasses
from typing import Container, Sequence

from tf_ipu_ops.compiler.costs import CHUNK_CYCLES, REUSE_ROWS, Costs
from tf_ipu_ops.compiler.schedule.families import Scores
from tf_ipu_ops.ir import dtypes, sizes
from tf_ipu_ops.ir.builder import Builder
from tf_ipu_ops.ir.formula import placeholder
from tf_ipu_ops.ir.kernel import Access, Buffer, Contraction, Map, Stage, Store
from tf_ipu_ops.ir.views import View


def pack_operands(stages: Sequence[Stage], costs: Costs, steady: Container[Buffer], given: set[Buffer]) -> list[Stage]:
    """`given` are the kernel's arguments."""
    builder = Builder()
    for stage in stages:
        builder.origin = stage.origin
        if isinstance(stage, Contraction):
            stage = _packed_product(
                builder, stage, costs, stage.reads[1].buffer in steady, stage.reads[1].buffer in given
            )
        builder.kernel.stages.append(stage)
    return builder.kernel.stages


def columns_of(stage: Contraction) -> int:
    return stage.kept[-1]


def _packed_product(builder: Builder, stage: Contraction, costs: Costs, is_steady: bool, is_given: bool) -> Contraction:
    across = columns_of(stage)
    if stage.summed[0] > across and _should_stand_alone(stage, costs, is_steady or is_given):
        own = sorted(range(across), key=lambda loop: not stage.reads[1].varies(loop))
        stage = dataclasses.replace(stage.reordered([*own, *range(across, len(stage.loops))], across), alone=True)
    a, b = (View.of(x, stage.loops) for x in stage.reads[:2])
    width, columns = costs.machine.panel(b.dtype), stage.loops[across]
    is_batched = any(b.strides[loop] != 0 for loop in stage.kept[:-1])
    is_weight = a.strides[across] == 0 and b.strides[across] != 0 and stage.summed[0] > across
    is_paged = (
        isinstance(columns, int)
        and min(columns, costs.few(a.strides[-1])) * dtypes.ITEMSIZE[a.dtype] >= costs.far_bytes
    )
    if stage.alone and is_paged and not a.bounds:  # Every panel would walk through a page for each term.
        a = _contiguous_along(builder, a, a.rank - 1)
        stage = dataclasses.replace(stage, reads=(a.access, *stage.reads[1:]))
    # Each thread packs the panel that it needs, unless many would hold a copy of the same one.
    is_shared = isinstance(columns, int) and costs.threads > 4 * sizes.divide_up(columns, width)  # type: ignore[operator]
    if stage.alone and not is_steady and not is_batched and not is_shared:
        return stage
    is_far = costs.many(b.buffer.bytes) > costs.block_bytes
    panel = None
    if is_weight and isinstance(columns, int) and is_far and (is_steady or stage.alone or b.strides[across] != 1):
        b, panel = _in_panels(builder, b, across, stage.summed, min(width, columns))
        if across < stage.divisible:  # It has no rows, and blocks would cut its columns without regard to the panels.
            stage = dataclasses.replace(stage, divisible=across, alone=True)
    else:
        a, b = (_contiguous_along(builder, x, across) for x in (a, b))
        panel = (width, width) if stage.alone else None
    return dataclasses.replace(stage, reads=(a.access, b.access, *stage.reads[2:]), panel=panel)


def _should_stand_alone(stage: Contraction, costs: Costs, is_parameter: bool) -> bool:
    across, (a, b), (out,) = columns_of(stage), stage.reads[:2], stage.writes
    if a.strides[across] != 0 or b.strides[across] == 0:
        return False
    smaller, larger = sorted(costs.many(x.buffer.bytes) for x in (a, b, out))[1:]
    is_attention = isinstance(a.buffer, Scores) or isinstance(out.buffer, Scores)
    if (is_attention or not is_parameter) and larger >= 8 * smaller:  # That tensor should not be stored.
        return False
    first = next((loop for loop in range(across) if b.strides[loop] == 0), across)
    is_batched = any(b.strides[loop] != 0 for loop in range(first, across))
    is_tall = costs.in_one_image(sizes.product(stage.loops[first : first + 1])) >= costs.threads * REUSE_ROWS // 2
    if (
        is_batched
        and is_tall
        and 3 * costs.in_one_image(a.buffer.bytes + out.buffer.bytes) > 2 * costs.many(b.buffer.bytes)
    ):
        return False  # Alone, it would move more through memory than it spared.
    weight = sizes.product(size for size, stride in list(zip(stage.loops, b.strides))[first:] if stride != 0)
    if costs.many(weight) * dtypes.ITEMSIZE[b.buffer.dtype] > costs.resident_bytes:
        return True
    # With few rows, each thread would read all of the weight to do little with it.
    enough = REUSE_ROWS // 2 if costs.many(b.buffer.bytes) > costs.small_bytes else REUSE_ROWS // 8
    is_short = costs.few(sizes.product(stage.loops[:across])) < costs.threads * enough
    is_wide = costs.few(stage.loops[across]) > costs.machine.panel(b.buffer.dtype)
    is_shared = costs.threads > 1 and costs.few(costs.cycles([stage])) > CHUNK_CYCLES * min(costs.threads, 4)
    return is_parameter and is_short and is_wide and is_shared


def _in_panels(
    builder: Builder, x: View, across: int, summed: Sequence[int], width: int
) -> tuple[View, tuple[int, int | sizes.Size]]:
    """A copy of `x` that holds, panel after panel, each term's columns side by side. The last panel may have a gap."""
    columns = sizes.estimate(x.shape[across])
    order = [*(i for i in range(x.rank) if i != across and i not in summed), *summed, across]
    distinct = x._replace(shape=tuple(1 if stride == 0 else size for size, stride in zip(x.shape, x.strides)))
    source = distinct.transpose(order)
    lead = x.rank - len(summed) - 1
    count, rest = divmod(columns, width)

    def make() -> View:
        out = View.new(x.dtype, (*source.shape[:lead], count + bool(rest), *source.shape[lead:-1], width))
        for start, panels, size in ((0, count, width), (count, 1, rest)):
            part = source.slice(x.rank - 1, start * width, size).windows(x.rank - 1, panels, width, size)
            part = part.transpose([*range(lead), x.rank - 1, *range(lead, x.rank - 1), x.rank])
            builder.write(out.slice(lead, start, panels).slice(x.rank, 0, size), part)
        return out

    packed = (
        builder.once(("panels", source.squeezed(), lead, width), make) if columns > width else builder.whole(source)
    )
    packed = View.whole(packed.buffer, (*source.shape[:lead], count + bool(rest), *source.shape[lead:-1], width))
    flat = packed.transpose([i for i in range(packed.rank) if i != lead])._replace(shape=source.shape)
    return flat.transpose([order.index(i) for i in range(x.rank)]).broadcast(x.shape), (width, packed.strides[lead])


def _contiguous_along(builder: Builder, x: View, axis: int) -> View:
    if x.strides[axis] in (0, 1):
        return x
    order = sorted(range(x.rank), key=lambda i: (i == axis, -abs(sizes.estimate(x.strides[i]))))
    distinct = x._replace(shape=tuple(1 if stride == 0 else size for size, stride in zip(x.shape, x.strides)))
    packed = builder.whole(distinct.transpose(order))
    return packed.transpose([order.index(i) for i in range(x.rank)]).broadcast(x.shape)


def panel_by_panel(stage: Contraction, width: int) -> tuple[Map, Contraction]:
    """A stage that packs one panel into a small buffer, and the product that reads it there.

    Both have a loop over all columns, of which each call runs one panel's.
    """
    order, weight = [*stage.summed, columns_of(stage)], stage.reads[1]
    panel = View.new(weight.buffer.dtype, [*(stage.loops[loop] for loop in stage.summed), width])
    strides = tuple(panel.strides[order.index(loop)] if loop in order else 0 for loop in range(len(stage.loops)))
    packed, copy = Access(panel.buffer, 0, strides), Store((placeholder(0, panel.dtype),))
    pack = Map(stage.loops, (weight,), (packed,), 0, stage.origin, (copy,)).reordered(order, len(order) - 1)
    reads = (stage.reads[0], packed, *stage.reads[2:])
    return pack.simplified(), dataclasses.replace(stage, reads=reads, panel=(width, 0))
