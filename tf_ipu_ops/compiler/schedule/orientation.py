"""Has a product write its result in the order in which it is read, where that spares a transposition.

Keras's attention multiplies keys by queries and transposes the scores. Queries by keys give them as they are wanted.
"""

from __future__ import annotations

import collections
import dataclasses
from typing import Container, Sequence

from tf_ipu_ops.compiler.costs import Costs
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.kernel import Access, Buffer, Contraction, Map, Stage, writers
from tf_ipu_ops.ir.sizes import Dim
from tf_ipu_ops.ir.views import View


def orient_products(
    stages: Sequence[Stage], results: set[Buffer], steady: Container[Buffer], costs: Costs
) -> list[Stage]:
    turned, written = list(stages), writers(stages)
    readers: dict[Buffer, dict[int, None]] = collections.defaultdict(dict)
    for number, stage in enumerate(stages):
        for read in stage.reads:
            readers[read.buffer][number] = None
    for number, stage in enumerate(turned):
        out = stage.writes[0].buffer
        if not isinstance(stage, Contraction) or out in results or len(written[out]) > 1:
            continue
        if not any(x.buffer in steady or x.bounds for x in stage.accesses):
            changed = _turned(stage, [turned[reader] for reader in readers[out]], costs)
            for place, new in zip((number, *readers[out]), changed):
                turned[place] = new
    return turned


def _turned(product: Contraction, readers: Sequence[Stage], costs: Costs) -> list[Stage]:
    """The product and its readers in the new order, or nothing."""
    (out,), kept = product.writes, product.kept
    before = sorted(kept, key=lambda loop: -sizes.estimate(out.strides[loop]))
    if not View.of(out, product.loops).transpose(before).is_whole:
        return []
    if not all(isinstance(reader, (Map, Contraction)) for reader in readers):
        return []
    reads = [(reader, read) for reader in readers for read in reader.reads if read.buffer is out.buffer]
    runs = {}
    for reader, read in reads:
        own = [_axes(product, before, size, stride) for size, stride in zip(reader.loops, read.strides)]
        if read.offset != 0 or read.bounds or None in own:
            return []
        runs[reader, read] = [run or [] for run in own]
    orders = [[axis for run in own for axis in run] for (reader, _), own in runs.items() if isinstance(reader, Map)]
    if not orders or sorted(orders[0]) != kept or len({tuple(order[-1:]) for order in orders}) > 1:
        return []
    after = orders[0]
    if not after or not _pays(product, before[-1], after[-1], costs):
        return []
    if any(after[after.index(run[0]) :][: len(run)] != run for own in runs.values() for run in own if run):
        return []
    strides = dict(zip(after, View.new("bool", [product.loops[axis] for axis in after]).strides))

    def moved(reader: Stage, read: Access) -> Access:
        if read.buffer is not out.buffer:
            return read
        return read._replace(strides=tuple(strides[run[-1]] if run else 0 for run in runs[reader, read]))

    write = out._replace(strides=tuple(strides.get(loop, 0) for loop in range(len(product.loops))))
    return [
        dataclasses.replace(product, writes=(write,)).reordered(after + product.summed, 0),
        *(dataclasses.replace(reader, reads=tuple(moved(reader, x) for x in reader.reads)) for reader in readers),
    ]


def _axes(product: Contraction, order: Sequence[int], size: Dim, stride: Dim) -> list[int] | None:
    """The product's loops that a reader's loop runs through whole, if there are such."""
    if stride == 0:
        return []
    strides = product.writes[0].strides
    last = next((i for i, axis in enumerate(order) if strides[axis] == stride and product.loops[axis] != 1), -1)
    runs = (list(order[first : last + 1]) for first in range(last + 1))
    return next((run for run in runs if sizes.product(product.loops[axis] for axis in run) == size), None)


def _pays(product: Contraction, old: int, new: int, costs: Costs) -> bool:
    """Whether vectors along loop `new` are as full as along `old`, and leave less to transpose."""
    factors = product.reads[:2]

    def crosswise(loop: int) -> int:
        return sum(costs.many(x.buffer.size) for x in factors if x.strides[loop] not in (0, 1))

    full = min(costs.many(product.loops[old]), costs.machine.lanes(factors[0].buffer.dtype))
    if old == new or all(x.varies(new) for x in factors) or costs.many(product.loops[new]) < full:
        return False
    return crosswise(new) < crosswise(old) + costs.many(product.writes[0].buffer.size)
