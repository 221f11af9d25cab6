"""A small kernel as straight code: every loop of its stages is unrolled into vectors."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any, Sequence

import numpy as np

from tf_ipu_ops.compiler.inlining.operations import Advance, BoxMuller
from tf_ipu_ops.compiler.inlining.vectors import BOX_MULLER, Groups, Places, Value, Vectors, expansion, take
from tf_ipu_ops.compiler.machine import Machine
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.formula import Expr, apply, placeholder
from tf_ipu_ops.ir.kernel import (
    POSITIONS,
    Access,
    Bound,
    Buffer,
    Contraction,
    Gather,
    Kernel,
    Map,
    Scan,
    Stage,
    identity,
    live_stages,
)

_RUNNING_SUMS = 4


def instructions(kernel: Kernel, machine: Machine) -> float:
    """Roughly, how long its code would be. Infinite if it cannot be unrolled."""
    tensors = (*kernel.inputs, *kernel.variables)
    values = (value for x, _ in tensors if x.known is not None for value in x.known)
    if kernel.conditions or sizes.symbols([*(x.size for x, _ in tensors), *values]):
        return math.inf
    return sum(_instructions(stage, machine) for stage in live_stages(kernel.stages, kernel.results))


def _instructions(stage: Stage, machine: Machine) -> float:
    if any(write.bounds for write in stage.writes):
        return math.inf
    points, lanes = sizes.estimate(sizes.product(stage.loops)), machine.lanes("float32")
    vectors = -(-points // lanes)
    if isinstance(stage, Map) and len(stage.stores) == 1:
        return vectors * (expansion(machine.target, *stage.values).instructions + 0.5 + 2 * any(stage.reductions))
    if isinstance(stage, Contraction):
        return 2 * vectors
    if isinstance(stage, Gather):
        indices = sizes.estimate(sizes.product(n for i, n in enumerate(stage.loops) if stage.reads[1].varies(i)))
        return 8 * indices + 2 * (vectors if 1 in stage.reads[0].strides else points)
    if isinstance(stage, (Advance, BoxMuller)):
        return 10 * sizes.estimate(stage.reads[0].buffer.size)
    if isinstance(stage, Scan):
        return 3 * sizes.estimate(stage.length) * -(-points * sizes.estimate(stage.width) // lanes)
    return math.inf


class Unrolled:
    """The places of a kernel's buffers. Only the code for those that are then used is emitted."""

    def __init__(self, code: Vectors, kernel: Kernel, arguments: Sequence[Places]) -> None:
        self._code = code
        self._contents = {x: places for (x, _), places in zip((*kernel.inputs, *kernel.variables), arguments)}
        methods = {Map: self._map, Contraction: self._contraction, Gather: self._gather, Scan: self._scan}
        methods.update({Advance: self._advance, BoxMuller: self._box_muller})
        for stage in live_stages(kernel.stages, kernel.results):
            methods[type(stage)](stage)  # type: ignore[operator]

    def __getitem__(self, buffer: Buffer) -> Places:
        if buffer not in self._contents:
            self._contents[buffer] = self._code.constant(buffer.known, buffer.dtype)
        return self._contents[buffer]

    def _read(self, access: Access, loops: Sequence[Any]) -> Places:
        code, index = self._code, _indices(access, loops)
        if not access.bounds and access.buffer is not POSITIONS:
            return np.asarray(take(self[access.buffer], index))
        is_inside = np.ones(index.shape, bool)
        for bound in access.bounds:
            is_inside &= (_indices(bound, loops) >= 0) & (_indices(bound, loops) < bound.limit)
        if access.buffer is POSITIONS:
            places = code.constant(index, "int64")
        else:
            places = take(self[access.buffer], index * is_inside)
        filler = code.constant(access.filler, access.buffer.dtype) if access.bounds else 0
        return np.where(is_inside, places, filler)

    def _write(self, buffer: Buffer, index: Any, places: Places) -> None:
        self._contents.setdefault(buffer, np.zeros(buffer.size, np.int64))[index] = places  # type: ignore[arg-type]

    def _by_result(self, stage: Stage, *terms: Places) -> list[Any]:
        """The indices that a reduction writes, and then each of `terms` with one more axis than those."""
        (write,) = stage.writes
        summed = [loop for loop, stride in enumerate(write.strides) if stride == 0]
        kept = [loop for loop in range(len(stage.loops)) if loop not in summed]
        shape = (*(stage.loops[loop] for loop in kept), -1)
        index, *rows = (x.transpose(kept + summed).reshape(shape) for x in (_indices(write, stage.loops), *terms))
        return [index[..., 0], *rows]

    def _map(self, stage: Map) -> None:
        code, (write,), (primitive,), (first, *others) = self._code, stage.writes, stage.reductions, stage.values
        operands = [self._read(read, stage.loops) for read in stage.reads or [write._replace(buffer=POSITIONS)]]
        if first.op == "input" and not others:
            results = [operands[first.value]]
        elif first.op == "const" and not others:
            results = [np.full_like(operands[0], code.constant(first.value, first.dtype))]
        else:
            results = code.apply_all(stage.values, operands)
        for offset, places in enumerate(results):
            index = _indices(write, stage.loops)
            if primitive:
                index, terms = self._by_result(stage, places)
                places = fold(code, primitive, terms, first.dtype)
            self._write(write.buffer, index + offset, places)

    def _contraction(self, stage: Contraction) -> None:
        """The lanes hold several results, or terms of one, or both: whichever needs the fewest instructions."""
        code, buffer = self._code, stage.writes[0].buffer
        index, a, b = self._by_result(stage, *(self._read(read, stage.loops) for read in stage.reads))
        count = a.shape[-1]

        def choice(abreast: int) -> tuple[float, int, list[Places], Groups]:
            factors = [x[..., i : i + abreast] for i in range(0, count - abreast + 1, abreast) for x in (a, b)]
            cost, groups = code.cheapest([_sum_of_products(count // abreast, buffer.dtype)], factors)
            folding = 3 * index.size * (abreast - 1 + count % abreast) / code.lanes + 4 * math.log2(abreast)
            return cost + folding, abreast, factors, groups

        _, abreast, factors, groups = min(map(choice, {1, min(count, code.lanes)}), key=lambda own: own[:2])
        terms = [code.apply(_sum_of_products(count // abreast, buffer.dtype), factors, groups)]
        if count % abreast:
            terms.append(code.apply(_sum_of_products(1, buffer.dtype), [x[..., -(count % abreast) :] for x in (a, b)]))
        self._write(buffer, index, fold(code, "add", np.concatenate(terms, -1), buffer.dtype))

    def _gather(self, stage: Gather) -> None:
        code, (table, indices), (write,) = self._code, stage.reads, stage.writes
        dtype, offsets, picks = table.buffer.dtype, _indices(table, stage.loops), self._read(indices, stage.loops)
        start, places = code.address_of(self[table.buffer], dtype), np.empty_like(offsets)
        for pick in np.unique(picks).tolist():
            own, index = offsets[picks == pick], code.scalar(pick)
            is_valid = code.instruction(f"icmp ult i64 {{}}, {stage.limit}", index)
            index = code.instruction("select i1 {}, i64 {}, i64 0", is_valid, index)
            row = code.moved(start, dtype, code.instruction(f"mul i64 {{}}, {stage.pitch}", index))
            first = int(own.min())
            memory = code.memory(code.moved(row, dtype, first), dtype, int(own.max()) - first + 1)
            places[picks == pick] = take(memory, own - first)
        self._write(write.buffer, _indices(write, stage.loops), places)

    def _advance(self, stage: Advance) -> None:
        code, (read,) = self._code, stage.reads
        address = code.moved(code.address_of(self[read.buffer], "uint64"), "uint64", sizes.estimate(read.offset))
        before = code.instruction(f"atomicrmw add ptr {{}}, i64 {stage.count} monotonic", address)
        vector = code.instruction("bitcast i64 {} to <1 x i64>", before)
        vector.dtype, vector.lanes = "uint64", 1
        self._contents[stage.writes[0].buffer] = code.held([vector], code.in_order(1))

    def _box_muller(self, stage: BoxMuller) -> None:
        code, words, count = self._code, stage.reads[0].buffer, sizes.estimate(stage.reads[0].buffer.size)

        def call(function: str, address: str) -> str:
            code.body.line(f"call void {function}(ptr {address}, i64 {count})")
            return address

        function = code.instruction("load ptr, ptr {}", code.in_frame(BOX_MULLER))
        numbers = Value(call, function, code.address_of(self[words], words.dtype))
        self._contents[stage.writes[0].buffer] = code.memory(numbers, "float32", count)

    def _scan(self, stage: Scan) -> None:
        code, dtype, loops = self._code, stage.writes[0].buffer.dtype, (*stage.loops, stage.length, stage.width)
        read, write = (x.restrided(lambda strides: (*strides, stage.width, 1)) for x in stage.accesses)
        terms, index = self._read(read, loops), _indices(write, loops)
        total = np.full_like(terms[..., 0, :], code.constant(identity(stage.primitive, dtype), dtype))
        for step in range(terms.shape[-2])[:: -1 if stage.is_reversed else 1]:
            before, total = total, code.apply(_combination(stage.primitive, dtype), [total, terms[..., step, :]])
            self._write(write.buffer, index[..., step, :], before if stage.is_exclusive else total)


def fold(code: Vectors, primitive: str, terms: Places, dtype: str) -> Places:
    """Reduces the last axis by halves."""
    while terms.shape[-1] > 1:
        half = 1 << (terms.shape[-1] - 1).bit_length() - 1
        paired = terms.shape[-1] - half
        combined = code.apply(_combination(primitive, dtype), [terms[..., :paired], terms[..., half:]])
        terms = np.concatenate([combined, terms[..., paired:half]], -1)
    return terms[..., 0]


def _combination(primitive: str, dtype: str) -> Expr:
    return apply(primitive, placeholder(0, dtype), placeholder(1, dtype))


@functools.lru_cache(maxsize=256)
def _sum_of_products(count: int, dtype: str) -> Expr:
    sums: list[Expr] = []
    for i in range(count):
        a, b = placeholder(2 * i, dtype), placeholder(2 * i + 1, dtype)
        sums.append(apply("fma", a, b, sums.pop(0)) if i >= min(_RUNNING_SUMS, 1 + count // 4) else a * b)
    return functools.reduce(operator.add, sums)


def _indices(index: Access | Bound, loops: Sequence[Any]) -> Any:
    total = np.array(index.offset, np.int64)
    for size, stride in zip(loops, index.strides):
        total = total[..., None] + np.arange(size) * stride
    return total
