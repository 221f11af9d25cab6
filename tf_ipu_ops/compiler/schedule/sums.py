"""Chooses the form of each sum: the order of its loops, and which of them threads may cut.

Cutting a summed loop lets the sum join the phase that makes its terms, and costs a partial result for each thread.
"""

from __future__ import annotations

import dataclasses
from typing import Container, Sequence

from tf_ipu_ops.compiler.costs import Costs
from tf_ipu_ops.compiler.machine import LINE
from tf_ipu_ops.compiler.schedule.families import Scores
from tf_ipu_ops.ir import dtypes, sizes
from tf_ipu_ops.ir.formula import Expr, cast, placeholder
from tf_ipu_ops.ir.kernel import (
    Access,
    Buffer,
    Contraction,
    LinkedReduction,
    Linking,
    Map,
    SegmentReduction,
    Stage,
    Store,
)
from tf_ipu_ops.ir.views import View

_FEW_COLUMNS = 3


def arrange(stage: Stage, costs: Costs, steady: Container[Buffer], whole: Container[Buffer]) -> list[Stage]:
    """The sums into the buffers `whole` keep no partial results.

    A contraction comes back with its weight as read 1, and as maps if no tile suits it. Its loops are then its rows,
    its columns and its terms; or, if it sums over rows, those rows and then the result's.
    """
    if isinstance(stage, Contraction):
        stage, rest = _along_terms(stage, costs) or (stage, [])
        return _arranged_product(stage, costs, steady, stage.writes[0].buffer not in whole) + rest
    if isinstance(stage, SegmentReduction):
        return _arranged_segments(stage, costs)
    return [_arranged_reduction(stage, costs) if isinstance(stage, Map) and any(stage.reductions) else stage]


def _arranged_segments(stage: SegmentReduction, costs: Costs) -> list[Stage]:
    """A result that is too large for each thread to have one, such as an embedding's gradient, is cut among them.

    It then exists only a block at a time, in cache, on its way into the stages that read it.
    """
    (rows, labels), (out,), count, width = stage.reads, stage.writes, stage.count, stage.width
    if out.strides != (0,) or labels.strides != (1,) or costs.many(out.buffer.bytes) <= costs.resident_bytes:
        return [stage]
    is_narrow = costs.many(width) * dtypes.ITEMSIZE[out.buffer.dtype] < LINE
    if is_narrow or costs.many(stage.loops[0]) >= 2 * costs.threads * costs.many(count):
        return [stage]
    (given,), links = stage.loops, Buffer("int64", sizes.extent(count + stage.loops[0]))
    reads = (rows._replace(strides=(0,)), Access(links, 0, (1,)), Access(links, count, (0,)))
    writes = (out._replace(strides=(width,)),)
    return [
        Linking((), (labels._replace(strides=()),), (Access(links, 0, ()),), 0, stage.origin, count, given),
        LinkedReduction(
            (count,), reads, writes, 1, stage.origin, stage.primitive, width, given, rows.strides[0]
        ).simplified(),
    ]


def _arranged_reduction(stage: Map, costs: Costs) -> Map:
    (write,) = stage.writes
    reduced = [loop for loop, stride in enumerate(write.strides) if stride == 0]
    if not reduced:
        return stage
    kept = [loop for loop in range(len(stage.loops)) if loop not in reduced]
    inner = sizes.product(stage.loops[loop] for loop in kept if loop > reduced[0])
    if costs.many(inner) * dtypes.ITEMSIZE[write.buffer.dtype] > costs.resident_bytes:
        return stage.reordered(kept + reduced, len(kept)).simplified()
    is_large = costs.few(write.buffer.bytes) > costs.resident_bytes
    return dataclasses.replace(stage, divisible=reduced[0]) if is_large and reduced[0] else stage


def _arranged_product(stage: Contraction, costs: Costs, steady: Container[Buffer], may_cut: bool) -> list[Stage]:
    stage = stage.reordered(stage.kept + stage.summed, len(stage.kept)).simplified()
    kept, summed, (a, b), (out,) = stage.kept, stage.summed, stage.reads, stage.writes
    if not kept or not summed or out.strides[kept[-1]] != 1:
        return _as_maps(stage, costs)
    across = kept.pop()
    if a.varies(across) and (
        not b.varies(across) or (len(a.bounds), _count(stage, a)) < (len(b.bounds), _count(stage, b))
    ):
        a, b = b, a
    is_read_once = any(
        x.strides[across] not in (0, 1) and x.buffer not in steady and all(map(x.varies, kept)) for x in (a, b)
    )
    if is_read_once or b.bounds or any(bound.strides[across] != 0 for x in (a, out) for bound in x.bounds):
        return _as_maps(stage, costs)
    if a.bounds and a.strides[across] not in (0, 1):
        return _as_maps(stage, costs)
    stage = dataclasses.replace(stage, reads=(a, b))

    # Rows go in the order of the largest tensor, so that it need not be stored.
    largest = max((out, a, b), key=lambda x: costs.many(x.buffer.bytes))
    if all(largest.strides[loop] != 0 for loop in kept) and not largest.bounds:
        kept.sort(key=lambda loop: -_spacing(largest, loop, costs))
    batch = [loop for loop in kept if a.varies(loop) and b.varies(loop)]
    own = [loop for loop in (*kept, across) if loop not in batch]
    is_transposed = all(
        _spacing(x, summed[0], costs) >= _spacing(x, loop, costs) for x in (a, b) for loop in own + summed
    )
    result = costs.many(sizes.product(stage.loops[loop] for loop in own)) * dtypes.ITEMSIZE[out.buffer.dtype]
    is_cached = sizes.estimate(b.buffer.bytes) <= costs.resident_bytes and (
        isinstance(b.buffer.size, int) or costs.is_for_any_size
    )
    is_small = result <= (costs.small_bytes // 2 if is_cached else costs.resident_bytes)
    is_whole = View.of(out, stage.loops).transpose(sorted(stage.kept)).is_whole  # Partial sums replace a whole buffer.
    is_batch_first = all(_spacing(largest, loop, costs) >= _spacing(largest, summed[0], costs) for loop in batch)
    if may_cut and is_whole and b.buffer not in steady:
        if is_transposed and is_small and is_batch_first and not (batch and largest is out):
            return [stage.reordered(batch + summed + own, len(batch + summed))]
        if batch and _sums_long_rows(stage, costs):
            return [stage.reordered(summed + batch + own, len(summed))]
        if rows := _rows_of_scores(stage, batch + summed, costs):
            return [stage.reordered(rows + own, len(rows))]
    # A cut inside the last loop that shares the weight would leave each tile a single row.
    shared = max((i + 1 for i, loop in enumerate(kept) if not b.varies(loop)), default=len(kept))
    return [stage.reordered([*kept, across, *summed], max(1, shared))]


def _rows_of_scores(stage: Contraction, loops: Sequence[int], costs: Costs) -> list[int]:
    """`loops` in order, if they are the rows of attention's long scores, as in the gradients of its keys and values.

    However large the result, it is then summed as the rows pass. The scores would otherwise be stored.
    """
    scores = next((x for x in stage.reads if isinstance(x.buffer, Scores)), None)
    if scores is None:
        return []
    rows = sorted(loops, key=lambda loop: -_spacing(scores, loop, costs))
    columns = [loop for loop in range(len(stage.loops)) if loop not in rows and scores.varies(loop)]
    matrix = sizes.product(stage.loops[loop] for loop in (*stage.summed, *columns))
    is_by_rows = columns and View.of(scores, stage.loops).transpose(rows + columns).is_whole
    return rows if is_by_rows and costs.is_long(matrix) else []


def _sums_long_rows(stage: Contraction, costs: Costs) -> bool:
    """Whether each term is a row of both factors, and those dwarf all threads' results, as at Winograd's points."""
    factors, out = stage.reads, costs.many(stage.writes[0].buffer.bytes)
    is_outermost = all(
        _spacing(x, term, costs) >= _spacing(x, loop, costs)
        for x in factors
        for term in stage.summed
        for loop in stage.kept
    )
    stored = sum(sizes.estimate(x.buffer.bytes) for x in factors)
    return is_outermost and out <= costs.scratch_bytes and 2 * costs.threads * out <= stored


def _along_terms(stage: Contraction, costs: Costs) -> tuple[Contraction, list[Stage]] | None:
    """A convolution with too few outputs to fill a vector, as one whose lanes each sum their own input channels.

    The stages that follow add the lanes up.
    """
    (image, weight), (out,) = stage.reads, stage.writes
    columns = sizes.product(stage.loops[loop] for loop in stage.kept if weight.varies(loop))
    terms = costs.many(sizes.product(stage.loops)) // costs.many(columns)
    if (
        costs.many(columns) > _FEW_COLUMNS
        or weight.bounds
        or not (image.bounds or terms > costs.many(image.buffer.size))
    ):
        return None
    for form in (stage, stage.simplified()):
        image, lanes = form.reads[0], costs.machine.lanes(out.buffer.dtype)
        dense = (i for i in form.summed if image.strides[i] == 1 and all(b.strides[i] == 0 for b in image.bounds))
        loop = max(dense, key=lambda i: sizes.estimate(form.loops[i], 1), default=None)
        channels = 0 if loop is None else form.loops[loop]
        if loop is not None and isinstance(channels, int) and channels > 2 * _FEW_COLUMNS:
            break
    else:
        return None
    width, kept, others = channels if channels % lanes else lanes, form.kept, [i for i in form.summed if i != loop]
    partial = View.new(out.buffer.dtype, (*(form.loops[i] for i in kept), width))
    split = form.with_loops(
        (*partial.shape, channels // width, *(form.loops[i] for i in others)),
        lambda s: (*(s[i] for i in kept), s[loop], s[loop] * width, *(s[i] for i in others)),
    )
    write = partial.access.restrided(lambda strides: (*strides, *[0] * (1 + len(others))))
    total = form.writes[0].restrided(lambda s: (*(s[i] for i in kept), 0))
    fold = Stage(partial.shape, (partial.access,), (total,), 0, stage.origin)
    return dataclasses.replace(split, writes=(write,)), _summed(fold, placeholder(0, partial.dtype), costs)


def _count(stage: Stage, x: Access) -> int:
    """How many loops an operand varies along."""
    return sum(map(x.varies, range(len(stage.loops))))


def _spacing(x: Access, loop: int, costs: Costs) -> int:
    return abs(costs.many(x.strides[loop]))


def _as_maps(stage: Contraction, costs: Costs) -> list[Stage]:
    dtype = stage.writes[0].buffer.dtype
    term, last = placeholder(0, dtype) * placeholder(1, dtype), len(stage.loops) - 1
    is_dot = stage.kept and stage.summed == [last] and all(x.strides[last] == 1 for x in stage.reads)
    if is_dot and sizes.at_least(stage.run_terms, stage.loops[last]) and not stage.writes[0].bounds:
        # A tile would add as many terms one after another, so they need no wider type.
        return [Map(stage.loops, stage.reads, stage.writes, last, stage.origin, (Store((term,), "add"),))]
    return _summed(stage, term, costs)


def _summed(stage: Stage, term: Expr, costs: Costs) -> list[Stage]:
    """Maps that add `term` of the stage's reads up, in float64, into its write."""
    (out,), dtype = stage.writes, term.dtype
    kept = [loop for loop, stride in enumerate(out.strides) if stride != 0]
    if len(kept) == len(stage.loops):
        return [Map(stage.loops, stage.reads, stage.writes, len(stage.loops), stage.origin, (Store((term,)),))]
    total = View.new("float64", [size if loop in kept else 1 for loop, size in enumerate(stage.loops)])
    store = Store((cast(term, "float64"),), "add")
    sum_ = Map(stage.loops, stage.reads, (total.broadcast(stage.loops).access,), 0, stage.origin, (store,))
    largest = max(stage.reads, key=lambda x: costs.many(x.buffer.bytes))
    order = sorted(range(len(stage.loops)), key=lambda loop: -_spacing(largest, loop, costs))
    rounded = Store((cast(placeholder(0, "float64"), dtype),))
    finish = Map(stage.loops, (total.access,), (out,), 0, stage.origin, (rounded,)).reordered(kept, len(kept))
    return [_arranged_reduction(sum_.reordered(order, len(order)).simplified(), costs), finish.simplified()]


def in_turns(stages: Sequence[Stage], whole: Container[Buffer]) -> tuple[list[Stage], dict[Stage, list[Stage]]]:
    """Moves each product into `whole` up to its operands, and has the later products that read those wait for it.

    Otherwise one phase would run all of a model's backward pass first, and store what every layer gave.
    """
    position = {write.buffer: i for i, stage in enumerate(stages) for write in stage.writes}
    early = {
        stage: max((read.buffer for read in stage.reads[:2]), key=lambda buffer: position.get(buffer, -1))
        for stage in stages
        if isinstance(stage, Contraction) and stage.writes[0].buffer in whole and stage.epilogue is None
    }
    keys = {stage: (position.get(early[stage], -1), 1) if stage in early else (i, 0) for i, stage in enumerate(stages)}
    ordered = sorted(stages, key=keys.__getitem__)
    readers: dict[Buffer, list[Stage]] = {}
    waits: dict[Stage, list[Stage]] = {}
    for stage in ordered:
        if stage in early:
            readers.setdefault(early[stage], []).append(stage)
        elif isinstance(stage, Contraction) and stage.writes[0].strides[0] != 0:
            waits[stage] = [other for read in stage.reads[:2] for other in readers.get(read.buffer, ())]
    return ordered, waits
