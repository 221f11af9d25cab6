"""Moves the elementwise work that follows a product into it, to be done while each tile is in the nearest cache."""

from __future__ import annotations

import collections
import dataclasses
from typing import Sequence

from tf_ipu_ops.compiler.costs import LONGEST_FORMULA
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.formula import Expr, placeholder, substitute
from tf_ipu_ops.ir.kernel import Access, Buffer, Contraction, Map, Stage
from tf_ipu_ops.ir.views import View


def fuse_epilogues(stages: Sequence[Stage], results: set[Buffer]) -> list[Stage]:
    """Takes the longest run of maps that has a single result. The product then runs where the last of them did."""
    position = {stage: i for i, stage in enumerate(stages)}
    readers: dict[Buffer, set[Stage]] = collections.defaultdict(set)
    for stage in stages:
        for read in stage.reads:
            readers[read.buffer].add(stage)
    replaced: dict[Stage, Stage | None] = {}
    for product in reversed(stages):  # Of two products that are added, the later one takes the sum.
        if not isinstance(product, Contraction) or product.summed[0] < product.kept[-1]:
            continue
        fusion = _Fusion(product)
        best, waiting, write = None, set(), product.writes[0]
        while fusion.passes_on(write) and write.buffer not in results:
            waiting |= readers[write.buffer]
            following = min(waiting, key=position.__getitem__)
            waiting.remove(following)
            if following in replaced or not isinstance(following, Map) or not fusion.take(following):
                break
            write = fusion.stage.writes[0]
            if not waiting:
                best = list(fusion.members), fusion.stage
        if best:
            replaced.update(dict.fromkeys((product, *best[0])))
            replaced[best[0][-1]] = best[1]
    return [stage for stage in (replaced.get(stage, stage) for stage in stages) if stage]


class _Fusion:
    def __init__(self, product: Contraction) -> None:
        self.stage = product
        self.members: list[Stage] = []
        (out,) = product.writes
        self._order = sorted(product.kept, key=lambda loop: -sizes.estimate(out.strides[loop]))
        self._dense = out[1:]
        self._values: dict[Buffer, Expr] = {out.buffer: placeholder(0, out.buffer.dtype)}
        self._operands: dict[Access, Expr] = {}
        self._cost = 0.0

    def passes_on(self, write: Access) -> bool:
        """Whether it fills its buffer in the product's own order."""
        return write[1:] == self._dense and View.of(write, self.stage.loops).transpose(self._order).is_whole

    def take(self, stage: Map) -> bool:
        self._cost += stage.cost
        if len(stage.values) != 1 or any(stage.reductions) or self._cost > LONGEST_FORMULA // 4:
            return False
        *reads, write = moved = [self._moved(access, stage) for access in stage.accesses]
        across = self.stage.kept[-1]
        if write is None or write.strides[across] != 1:
            return False
        if any(x is None or x.bounds or x.strides[across] not in (0, 1) for x in moved):
            return False
        inputs = []
        for read in filter(None, reads):
            if read.buffer not in self._values:
                inputs.append(self._operands.setdefault(read, placeholder(2 + len(self._operands), read.buffer.dtype)))
            elif read[1:] == self._dense:
                inputs.append(self._values[read.buffer])
            else:
                return False
        (value,) = substitute(stage.values, inputs)
        self._values[write.buffer] = value
        self.members.append(stage)
        all_reads = (*self.stage.reads[:2], *self._operands)
        self.stage = dataclasses.replace(self.stage, reads=all_reads, writes=(write,), epilogue=value)
        return True

    def _moved(self, access: Access, stage: Map) -> Access | None:
        """An access of `stage` in the product's loops."""
        shape, order = [self.stage.loops[loop] for loop in self._order], self._order
        view = (
            View.of(access, stage.loops).reshape(shape) if sizes.product(shape) == sizes.product(stage.loops) else None
        )
        loops = range(len(self.stage.loops))
        return view and view.access.restrided(lambda s: [s[order.index(i)] if i in order else 0 for i in loops])
