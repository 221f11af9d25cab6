"""Lets sums over a phase's rows that are only ever added together accumulate in one buffer.

A weight that is used at each of fifty time steps has fifty terms in its gradient. Kept apart, each
would need its own partial results, which together would overflow the cache.
"""

from __future__ import annotations

import collections
import dataclasses
from typing import Sequence

from tf_ipu_ops.compiler.schedule.phases import Phase
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.formula import const, placeholder, substitute, walk
from tf_ipu_ops.ir.kernel import Buffer, Kernel, Map, Stage, Store, writers


def share_accumulators(phases: Sequence[Phase], kernel: Kernel) -> None:
    """`phases` are in order. A sum that has moved into another's buffer reads as zero where it was added."""
    stages = [stage for phase in phases for stage in phase.stages]
    uses = collections.Counter([*kernel.results, *(read.buffer for stage in stages for read in stage.reads)])
    written = writers(stages)
    # For a buffer that is used once: the accumulators of which it is the sum, by their phase and dtype.
    terms: dict[Buffer, dict[tuple[Phase, str], Buffer]] = {}
    moved: dict[Buffer, Buffer] = {}
    for phase in phases:
        for stage in phase.stages:
            write = stage.writes[0]
            if stage.reductions == ("add",) and phase.factors and write.strides[0] == 0:
                found = {(phase, write.buffer.dtype): write.buffer}
            elif _is_plain_sum(stage):
                found = {}
                for key, total in (term for read in stage.reads for term in terms.pop(read.buffer, {}).items()):
                    if found.setdefault(key, total) is not total:
                        moved[total] = found[key]
            else:
                continue
            if uses[write.buffer] == 1 == len(written[write.buffer]):
                terms[write.buffer] = found
    for phase in phases:
        phase.stages = [_redirected(stage, moved) for stage in phase.stages]


def _is_plain_sum(stage: Stage) -> bool:
    """Whether it adds up whole buffers of floats, each once, element by element."""
    if not isinstance(stage, Map) or any(stage.reductions) or len(stage.loops) > 1 or len(stage.writes) > 1:
        return False
    nodes = walk(stage.values)
    operands = [arg for node in nodes for arg in node.args]
    size = sizes.product(stage.loops)
    return (
        all(node.op in ("add", "cast", "input", "const") and node.dtype in ("float32", "float64") for node in nodes)
        and len(operands) == len(set(operands))
        and sum(node.op == "input" for node in nodes) == len(stage.reads)
        and all(access.buffer.size == size and access.strides in ((), (1,)) for access in stage.accesses)
        and not any(access.bounds for access in stage.accesses)
    )


def _redirected(stage: Stage, moved: dict[Buffer, Buffer]) -> Stage:
    write = stage.writes[0]
    if write.buffer in moved:
        total = write.buffer
        while total in moved:
            total = moved[total]
        return dataclasses.replace(stage, writes=(write._replace(buffer=total),))
    kept = [read for read in stage.reads if read.buffer not in moved]
    if len(kept) == len(stage.reads):
        return stage
    assert isinstance(stage, Map)
    inputs = [
        const(0, read.buffer.dtype) if read.buffer in moved else placeholder(kept.index(read), read.buffer.dtype)
        for read in stage.reads
    ]
    return dataclasses.replace(stage, reads=tuple(kept), stores=(Store(tuple(substitute(stage.values, inputs))),))
