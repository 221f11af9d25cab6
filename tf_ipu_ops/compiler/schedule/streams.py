"""Finds the memory that each product should fetch for the stages after it.

A product keeps the arithmetic units busy and leaves the memory system idle, and the stages around it
do the opposite. Prefetching lets the two overlap.
"""

from __future__ import annotations

from typing import NamedTuple, Sequence

from tf_ipu_ops.ir import dtypes, sizes
from tf_ipu_ops.ir.kernel import POSITIONS, Access, Buffer, Contraction, Stage

_MOST_STREAMS = 3
_WINDOW = 8


class Stream(NamedTuple):
    start: Access
    """Its strides are those of the grid."""
    in_next_block: bool


def find_streams(stages: Sequence[Stage], rank: int, scratch: set[Buffer]) -> list[tuple[Stream, ...]]:
    """For each of a phase's stages, whose first `rank` loops are its grid."""
    streams: list[tuple[Stream, ...]] = [() for _ in stages]
    products = [i for i, stage in enumerate(stages) if isinstance(stage, Contraction)]
    totals = (write.buffer for stage in stages for write in stage.writes if 0 in write.strides[:rank])
    seen = {POSITIONS, *scratch, *totals}  # A total does not exist yet: its phase writes partial results.
    for i, stage in enumerate(stages if products and rank else ()):
        host = max((j for j in products if j < i), default=products[-1])
        for access in stage.accesses:
            stream = None if access.buffer in seen else _stream(stage, access, rank, host >= i)
            if stream and len(streams[host]) < _MOST_STREAMS:
                streams[host] += (stream,)
                seen.add(access.buffer)
    return streams


def _stream(stage: Stage, access: Access, rank: int, in_next_block: bool) -> Stream | None:
    row = sizes.estimate(access.strides[rank - 1])
    if row * dtypes.ITEMSIZE[access.buffer.dtype] < 64:
        return None
    far = [(n, s) for n, s in zip(stage.loops[rank:], access.strides[rank:]) if sizes.estimate(s) > row]
    start = Access(access.buffer, access.offset, access.strides[:rank])
    if sizes.estimate(sizes.product(n for n, _ in far)) <= _WINDOW:  # Of a sliding window, only the far edge is new.
        return Stream(start._replace(offset=start.offset + sum((n - 1) * s for n, s in far)), in_next_block)
    return None
