"""Finds the work on weights that need not be done again until they change."""

from __future__ import annotations

import collections
from typing import Sequence

from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.kernel import POSITIONS, Buffer, Kernel, Map, Stage, Tensor, live_stages, writers

_MOST_GROWTH = 4


def steady_buffers(stages: Sequence[Stage], kernel: Kernel) -> set[Buffer]:
    """The kernel's steady arguments, and what maps make of them that has not many more elements."""
    steady, written, results = set(kernel.steady), writers(stages), kernel.results
    for stage in stages if steady else ():
        buffer = stage.writes[-1].buffer
        makers = [maker for maker, _ in written[buffer]]
        if stage is not makers[-1] or buffer in results:
            continue
        sources = {read.buffer for maker in makers for read in maker.reads if not read.buffer.is_constant} - {POSITIONS}
        if not (sources and sources <= steady and all(isinstance(x, Map) and x.is_fixed for x in makers)):
            continue
        if buffer.size <= _MOST_GROWTH * sum(source.size for source in sources):  # type: ignore[operator]
            steady.add(buffer)
    return steady


_FEW_ELEMENTS = 8192


def set_aside(stages: Sequence[Stage], kernel: Kernel, steady: set[Buffer]) -> tuple[list[Stage], dict[Buffer, Kernel]]:
    """The stages that remain, and a kernel for each steady buffer that they use as a weight.

    A weight is what a product reads in panels, or what a stage reads many times over, such as a scale for each channel.
    A large one is kept in one form only, though a gradient may also want it transposed.
    """
    written = writers(stages)
    weights = {
        read.buffer: None
        for stage in stages
        if stage.writes[0].buffer not in steady
        for i, read in enumerate(stage.reads)
        if read.buffer in steady and read.buffer in written and (i or isinstance(stage, Map))
        if 0 in read.strides or getattr(stage, "panel", None)
    }
    prepared = {}
    copied: collections.Counter[Buffer] = collections.Counter()
    position = {stage: i for i, stage in enumerate(stages)}
    for buffer in weights:
        own, pending = set(), [buffer]
        while pending:
            for stage, _ in written.get(pending.pop(), ()):
                if stage not in own:
                    own.add(stage)
                    pending.extend(read.buffer for read in stage.reads)
        ordered = sorted(own, key=position.__getitem__)
        sources = dict.fromkeys(
            read.buffer for stage in ordered for read in stage.reads if read.buffer in kernel.steady
        )
        largest = max(sources, key=lambda source: sizes.estimate(source.size))
        size = sizes.estimate(largest.size)
        if min(size, sizes.estimate(buffer.size)) > _FEW_ELEMENTS and copied[largest] >= size:
            continue
        copied[largest] += sizes.estimate(buffer.size)
        prepared[buffer] = Kernel(ordered, [Tensor(x, None) for x in sources], outputs=[Tensor(buffer, None)])
    return live_stages([stage for stage in stages if stage.writes[0].buffer not in prepared], kernel.results), prepared
