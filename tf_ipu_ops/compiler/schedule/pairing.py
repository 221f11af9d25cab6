"""Halves the terms of a product of bfloat16 numbers, on a processor that takes two of them in each lane."""

from __future__ import annotations

import dataclasses
from typing import Container, Mapping, Sequence

from tf_ipu_ops.compiler.costs import Costs
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.builder import Builder
from tf_ipu_ops.ir.formula import Expr, bitcast, cast, placeholder
from tf_ipu_ops.ir.kernel import Access, Buffer, Contraction, Map, Packed, Stage, Store, live_stages, writers
from tf_ipu_ops.ir.views import View

_NARROW = placeholder(0, "bfloat16")
_FEWEST_USES = 64
"""Of each element that is rounded at run time, and the fewest terms of a sum, for the pairs to gain."""


def pair_terms(stages: Sequence[Stage], costs: Costs, results: set[Buffer]) -> list[Stage]:
    """Finds the factors that were widened from bfloat16, and packs them instead. The products are already arranged."""
    widening = {
        buffer: stage
        for buffer, ((stage, _), *others) in writers(stages).items()
        if isinstance(stage, Map) and not others and stage.reductions == (None,)
        if stage.values[0] is cast(_NARROW, "float32")
    }
    if not widening or not costs.machine.target.has("avx512bf16"):
        return list(stages)
    builder = Builder()
    for stage in stages:
        builder.origin = stage.origin
        if isinstance(stage, Contraction) and all(read.buffer in widening for read in stage.reads):
            stage = _paired(builder, stage, widening)
        builder.kernel.stages.append(stage)
    return live_stages(builder.kernel.stages, results)


def round_to_pairs(
    stages: Sequence[Stage], precisions: Mapping[str, str], costs: Costs, steady: Container[Buffer]
) -> list[Stage]:
    """Rounds and packs the float32 factors of the nodes whose precision is bfloat16, where that gains."""
    if "bfloat16" not in precisions.values() or not costs.machine.target.has("avx512bf16"):
        return list(stages)
    builder = Builder()
    for stage in stages:
        builder.origin = stage.origin
        if isinstance(stage, Contraction) and precisions.get(stage.origin) == "bfloat16" and _gains(stage, steady):
            stage = _paired(builder, stage, {})
        builder.kernel.stages.append(stage)
    return builder.kernel.stages


def _gains(stage: Contraction, steady: Container[Buffer]) -> bool:
    """A product that is summed in short runs, as Winograd's are, cannot spare the bits."""
    if stage.packed or stage.writes[0].buffer.dtype != "float32" or stage.run_terms < Contraction.run_terms:
        return False
    products = sizes.estimate(sizes.product(stage.loops), _FEWEST_USES)
    buffers = (x.buffer for x in stage.accesses if x.buffer not in steady)
    return all(products >= _FEWEST_USES * sizes.estimate(buffer.size, _FEWEST_USES) for buffer in buffers)


def _paired(builder: Builder, stage: Contraction, widening: Mapping[Buffer, Map]) -> Contraction:
    loop = next((i for i in reversed(stage.summed) if all(_can_pair(stage, x, i) for x in stage.reads)), None)
    if loop is None or stage.reads[0].varies(stage.kept[-1]):  # Packing would cost a depthwise one more than it saves.
        return stage
    reads = tuple(_packed(builder, x, loop, widening.get(x.buffer)) for x in stage.reads)
    loops = tuple(size // 2 if i == loop else size for i, size in enumerate(stage.loops))
    return dataclasses.replace(stage, loops=loops, reads=reads, packed=Packed("bfloat16"))


def _can_pair(stage: Contraction, x: Access, loop: int) -> bool:
    """Whether each pair of terms is one of the pairs of rows into which the loop's stride cuts the buffer."""
    row = x.strides[loop]
    if stage.loops[loop] == 2 or sizes.divide(stage.loops[loop], 2) is None or not sizes.is_extent(row):
        return False
    others = [(size, stride) for i, (size, stride) in enumerate(zip(stage.loops, x.strides)) if i != loop]
    within = [(size - 1) * stride for size, stride in others if sizes.divide(stride, 2 * row) is None]
    return (
        all(sizes.divide(whole, 2 * row) is not None for whole in (x.offset, x.buffer.size))
        and all(bound.strides[loop] == 0 for bound in x.bounds)
        and all(sizes.at_least(span, 0) for span in within)
        and sizes.at_least(row - 1, sum(within))
    )


def _packed(builder: Builder, x: Access, loop: int, widening: Map | None) -> Access:
    def narrow() -> View:
        if widening is None:
            return View.whole(x.buffer, (x.buffer.size,))
        (read,), (write,), size = widening.reads, widening.writes, x.buffer.size
        if read[1:] == write[1:] and read.buffer.size == size:
            return View.whole(read.buffer, (size,))
        copy = View.new("bfloat16", (size,))
        builder.add(
            dataclasses.replace(widening, writes=(write._replace(buffer=copy.buffer),), stores=(Store((_NARROW,)),))
        )
        return copy

    row = x.strides[loop]
    rows = View.whole(builder.once(x.buffer, narrow).buffer, (sizes.exactly(x.buffer.size, 2 * row), 2, row))
    pairs = builder.map(pair, rows.slice(1, 0, 1), rows.slice(1, 1, 1))
    strides = tuple(stride if sizes.divide(stride, 2 * row) is None else stride // 2 for stride in x.strides)
    return x._replace(buffer=pairs.buffer, offset=x.offset // 2, strides=strides)


def pair(*terms: Expr) -> Expr:
    """The word that holds two terms as bfloat16."""
    low, high = (cast(bitcast(cast(term, "bfloat16"), "uint16"), "uint32") for term in terms)
    return bitcast(low | high << 16, "float32")
