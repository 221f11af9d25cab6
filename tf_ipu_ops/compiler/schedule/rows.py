"""The arithmetic of rows.

A stage's leading loops number its rows. Two stages can share blocks of rows if they count them in
compatible factors, and if whatever passes between them lies row by row in memory.
"""

from __future__ import annotations

import dataclasses
from typing import Sequence, Tuple, TypeVar

from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.kernel import Access, Stage
from tf_ipu_ops.ir.sizes import Dim

Factors = Tuple[Dim, ...]
_Stage = TypeVar("_Stage", bound=Stage)


def common(a: Factors, b: Factors) -> Factors:
    """The longest run of leading factors into which both can be split: (6, 4) and (2, 9) give (2, 3)."""
    if a == b:
        return a
    shared = []
    left, right = list(a), list(b)
    while left and right:
        factor = sizes.gcd(left[0], right[0])
        if factor != 1:
            shared.append(factor)
        if factor not in (left[0], right[0]):
            break
        for side in (left, right):
            side[:1] = [] if side[0] == factor else [sizes.exactly(side[0], factor)]
    return tuple(shared)


def local_factors(stage: Stage, access: Access) -> Factors:
    """The leading loops for which row i of the stage touches only the i-th equal share of the buffer."""
    share = access.buffer.size
    for count, (size, stride) in enumerate(zip(stage.loops, access.strides)):
        if size * stride != share or any(bound.strides[count] != 0 for bound in access.bounds):
            return stage.loops[:count]
        share = stride
    return stage.loops


def is_local(stage: Stage, access: Access, grid: Factors) -> bool:
    return sizes.product(common(grid, local_factors(stage, access))) == sizes.product(grid)


def split(stage: _Stage, factors: Sequence[Dim]) -> _Stage:
    """The same stage with `factors` as its leading loops."""
    if stage.loops[: len(factors)] == tuple(factors):
        return stage
    pieces: list[tuple[Dim, int, Dim]] = []  # Size, the loop that it is part of, and its step in that loop.
    pending = list(factors)
    for loop, size in enumerate(stage.loops):
        while size != 1:
            factor = pending.pop(0) if pending else size
            size = sizes.exactly(size, factor)
            pieces.append((factor, loop, size))
    result = stage.with_loops([size for size, _, _ in pieces], lambda strides: [strides[i] * n for _, i, n in pieces])
    return dataclasses.replace(result, divisible=sum(loop < stage.divisible for _, loop, _ in pieces))
