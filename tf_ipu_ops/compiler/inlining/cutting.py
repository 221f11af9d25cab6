"""Cuts a routine whose rows never meet into chunks, each small enough to be inlined whole.

Every chunk has a frame of its own, and a thread takes it through many iterations at once. No branch and no check can
depend on a row, so all chunks take the same path and stop at the same instruction.
"""

from __future__ import annotations

import copy
import dataclasses
from typing import Any, Mapping, NamedTuple, Sequence

from tf_ipu_ops.compiler.inlining import kernels
from tf_ipu_ops.compiler.inlining.choice import MOST_ELEMENTS
from tf_ipu_ops.compiler.inlining.operations import Advance, Operation
from tf_ipu_ops.compiler.machine import Machine
from tf_ipu_ops.compiler.plan_format import Action
from tf_ipu_ops.compiler.routines import Assembler, Form
from tf_ipu_ops.compiler.schedule import rows
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.kernel import POSITIONS, Access, Buffer, Contraction, Gather, Kernel, Map, Stage, Tensor, live_stages
from tf_ipu_ops.ir.sizes import Dim

_CHUNKS = (128, 64, 32, 16, 8, 4, 2, 1)
_MOST_OPEN_ROWS = 32
"""Fewer rows take as long as a whole chunk does."""
_FEWEST_ROWS_OF_PRODUCTS = 8
_LONGEST_CODE = 1500


class Cut(NamedTuple):
    routine: Assembler
    operations: dict[int, Kernel]
    registers: set[int]
    """Those whose tensors or variables have the rows."""
    rows: int
    """0 if they are open."""
    chunk: int


def cut(routine: Assembler, operations: Mapping[int, Operation], machine: Machine) -> Cut | None:
    """The rows are those of the largest tensor that it makes and returns."""
    runs = [own for own in routine.instructions if own.action == Action.RUN]
    whole = {own.node: kernel for own in runs if isinstance(kernel := operations.get(own.node), Kernel)}
    written = {register for own in routine.instructions for register in own.outputs}
    shapes = [routine.forms[register].shape or () for register in routine.results if register in written]
    shape = max(shapes, key=lambda shape: sizes.estimate(sizes.product(shape)), default=())
    if len(whole) < len(runs) or not shape or shape[0] == 1:
        return None
    count = shape[0] if isinstance(shape[0], int) else 0
    counts = {node: count or _open_rows(kernel) for node, kernel in whole.items()}
    found = {node: _row_stages(kernel, counts[node]) for node, kernel in whole.items()}
    registers = {i for i, (_, shape) in enumerate(routine.forms) if _has_rows(shape, count)}
    for own in runs:
        handles = zip(own.inputs[len(whole[own.node].inputs) :], whole[own.node].variables)
        registers.update(register for register, (_, shape) in handles if _has_rows(shape, count))
    moves = [own for own in routine.instructions if own.action == Action.MOVE]
    pairs = (pair for own in moves for pair in zip(own.inputs, own.outputs))
    if None in found.values() or any(len(registers.intersection(pair)) == 1 for pair in pairs):
        return None
    has_products = any(isinstance(stage, Contraction) for kernel in whole.values() for stage in kernel.stages)
    fewest, most = _FEWEST_ROWS_OF_PRODUCTS if has_products else 1, count // 2 or _MOST_OPEN_ROWS
    for chunk in (chunk for chunk in _CHUNKS if fewest <= chunk <= most):
        parts = {node: _resized(kernel, found[node] or [], counts[node], chunk) for node, kernel in whole.items()}
        largest = max((sizes.estimate(x.size) for part in parts.values() for x in part.results), default=0)
        if largest <= MOST_ELEMENTS and sum(kernels.instructions(x, machine) for x in parts.values()) <= _LONGEST_CODE:
            smaller = copy.copy(routine)
            smaller.instructions = copy.deepcopy(routine.instructions)
            smaller.forms = [Form(dtype, _shape(shape, count, chunk)) for dtype, shape in routine.forms]
            return Cut(smaller, parts, registers, count, chunk)
    return None


def _open_rows(kernel: Kernel) -> Dim:
    """Each kernel may have another name for them. The shim sees to it that all tensors with rows have as many."""
    return next((shape[0] for _, shape in kernel.inputs if shape and _has_rows(shape, 0)), -1)


def _has_rows(shape: Sequence[Dim] | None, count: Dim) -> bool:
    """A `count` of 0 stands for any unknown size."""
    return bool(shape and (shape[0] == count if count != 0 else sizes.lone_symbol(shape[0])))


def _shape(shape: tuple[Dim, ...] | None, count: Dim, chunk: int) -> tuple[Dim, ...] | None:
    return (chunk, *shape[1:]) if shape and _has_rows(shape, count) else shape


def _row_stages(kernel: Kernel, count: Dim) -> list[tuple[Stage, set[Buffer]]] | None:
    """Its stages, each with those of its buffers that have rows. If there are any, its first loop runs over them."""
    stages, tensors = live_stages(kernel.stages, kernel.results), (*kernel.inputs, *kernel.variables, *kernel.outputs)
    with_rows = {x for x, shape in tensors if _has_rows(shape, count)}
    without = {POSITIONS, *kernel.checks, *(x for x, shape in tensors if not _has_rows(shape, count))}
    split: dict[Stage, Stage] = {}
    while fresh := [x for x in stages if x not in split and any(access.buffer in with_rows for access in x.accesses)]:
        for stage in fresh:
            if not isinstance(stage, (Map, Contraction, Gather)) or not stage.loops:
                return None
            if sizes.divide(stage.loops[0], count) is None:
                return None
            split[stage] = rows.split(stage, (count,))
            with_rows.update(access.buffer for access in split[stage].accesses if access.varies(0))
    for own in split.values():
        table = own.reads[0].buffer if isinstance(own, Gather) else None
        if table in with_rows or not all(_is_local(own, x) for x in own.accesses if x.buffer in with_rows):
            return None
        if not all(write.buffer in with_rows for write in own.writes):
            return None
    has_effects = kernel.assigned or any(isinstance(stage, Advance) for stage in stages)
    if has_effects or kernel.conditions or any(x in without or x.known is not None for x in with_rows):
        return None
    found = [(split.get(x, x), with_rows if x in split else set()) for x in stages]
    numbers = (n for stage, own in found for n in _numbers(stage, 1 if own else 0))
    return None if sizes.symbols(numbers) else found


def _numbers(stage: Stage, first_loop: int) -> list[Dim]:
    indices = [index for access in stage.accesses for index in access.indices]
    limits = [bound.limit for access in stage.accesses for bound in access.bounds]
    extras = [stage.limit, stage.pitch] if isinstance(stage, Gather) else []
    return [
        *stage.loops[first_loop:],
        *limits,
        *extras,
        *(n for index in indices for n in (index.offset, *index.strides)),
    ]


def _is_local(stage: Stage, access: Access) -> bool:
    """Whether iteration i of the first loop touches only row i."""
    pitch, spans = access.strides[0], [stride * (n - 1) for n, stride in zip(stage.loops[1:], access.strides[1:])]
    if access.bounds or pitch * stage.loops[0] != access.buffer.size or sizes.symbols([access.offset, pitch, *spans]):
        return False
    numbers: Any = spans
    lowest, highest = (access.offset + sum(extreme(span, 0) for span in numbers) for extreme in (min, max))
    return sizes.at_least(lowest, 0) and sizes.at_least(pitch, highest + 1)


def _resized(kernel: Kernel, stages: Sequence[tuple[Stage, set[Buffer]]], count: Dim, chunk: int) -> Kernel:
    tensors = kernel.inputs, kernel.variables, kernel.outputs
    with_rows = {x for side in tensors for x, shape in side if _has_rows(shape, count)}
    with_rows.update(x for _, own in stages for x in own)
    buffers = {x: Buffer(x.dtype, sizes.exactly(x.size, count) * chunk) for x in with_rows}

    def resized(stage: Stage) -> Stage:
        reads, writes = (
            tuple(x._replace(buffer=buffers.get(x.buffer, x.buffer)) for x in side)
            for side in (stage.reads, stage.writes)
        )
        return dataclasses.replace(stage, loops=(chunk, *stage.loops[1:]), reads=reads, writes=writes)

    inputs, variables, outputs = (
        [Tensor(buffers.get(x, x), _shape(shape, count, chunk)) for x, shape in side] for side in tensors
    )
    own = [resized(stage) if has_rows else stage for stage, has_rows in stages]
    return dataclasses.replace(kernel, stages=own, inputs=inputs, variables=variables, outputs=outputs)
