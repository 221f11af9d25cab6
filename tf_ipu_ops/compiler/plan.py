"""Compiles a scheduled kernel into the plan that the shim runs. `shim/plan.h` has the same fields in the same order."""

from __future__ import annotations

import array
import dataclasses
import enum
from typing import Any, Mapping, NamedTuple, Sequence

import tensorflow as tf
from tensorflow.core.framework import attr_value_pb2

from tf_ipu_ops.compiler import codegen, jit, target
from tf_ipu_ops.compiler.codegen.function import ROWS, itemsize
from tf_ipu_ops.compiler.schedule.blocks import GRID_RANK, BlockedPhase, Step
from tf_ipu_ops.compiler.schedule.memory import Memory
from tf_ipu_ops.custom_ops.cpu import runtime
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.kernel import POSITIONS, Buffer, Kernel, Tensor
from tf_ipu_ops.ir.sizes import Dim

_PackedIntegers = attr_value_pb2.AttrValue.ListValue
"""A compact encoding matters, since TensorFlow copies and hashes an eager op's attributes on every call."""
_LINE = 64
_ARENA_BYTES = 4096
"""Temporaries up to this size share one allocation."""


class _Kind(enum.IntEnum):
    ARGUMENT, CONSTANT, ARENA, ALLOCATED, POSITION = range(5)


class _Slot(NamedTuple):
    kind: _Kind
    source: int = -1
    """The byte offset of a constant or in the arena; or the slot that an allocated one may overwrite."""


def _flatten(record: Any, addresses: Mapping[str, int], words: list[int]) -> None:
    """A tuple is a struct, a list is a vector, which starts with its length, and a function's text is its address."""
    if isinstance(record, list):
        words.append(len(record))
    for field in record:
        if isinstance(field, int):
            words.append(int(field))
        elif isinstance(field, str):
            words.append(addresses[field])
        else:
            _flatten(field, addresses, words)


def link(plans: Sequence[Plan]) -> list[bytes]:
    """Compiles the code of all `plans` together, and returns the `kernel` attribute of each."""
    texts = list({text: None for plan in plans for text in plan.sources})
    addresses = dict(zip(texts, jit.load(texts)))
    attributes = []
    for plan in plans:
        words: list[int] = []
        _flatten(plan.record, addresses, words)
        attributes.append(runtime.seal(_PackedIntegers(i=words).SerializeToString()))
    return attributes


class Plan:
    """`overwrites` gives, for each input that may be overwritten, the buffer that takes its place."""

    def __init__(
        self, kernel: Kernel, phases: Sequence[BlockedPhase], memory: Memory, overwrites: Mapping[Buffer, Buffer]
    ) -> None:
        self.kernel, self.phases, self.memory = kernel, phases, memory
        self.sources: dict[str, None] = {}
        self.symbols: dict[int, int] = {}
        self.constants = bytearray()
        self.arena_bytes = 0
        self.numbers: dict[Buffer, int] = {}
        self.slots: dict[Buffer, _Slot] = {}
        for argument in (*kernel.inputs, *kernel.variables):
            self._add(argument.buffer, _Slot(_Kind.ARGUMENT))
        self._add(POSITIONS, _Slot(_Kind.POSITION))
        self._place_temporaries(overwrites)
        self.record = self._record()

    def _add(self, buffer: Buffer, slot: _Slot) -> None:
        self.numbers[buffer], self.slots[buffer] = len(self.slots), slot

    def _place_temporaries(self, overwrites: Mapping[Buffer, Buffer]) -> None:
        kernel, targets = self.kernel, self.memory.targets
        handed_on = kernel.results - set(kernel.checks)
        sources = {value: old for old, value in kernel.assigned.items() if value in targets.get(old, ())}
        sources = {**{value: old for old, value in overwrites.items()}, **sources}
        for buffer in (*self.memory.first, *(output.buffer for output in kernel.outputs)):
            if buffer in self.slots:
                continue
            size = buffer.bytes
            if isinstance(size, int) and size <= _ARENA_BYTES and buffer not in handed_on and buffer not in sources:
                self._add(buffer, _Slot(_Kind.ARENA, self.arena_bytes))
                self.arena_bytes += -(-size // _LINE) * _LINE
                continue
            self._add(buffer, _Slot(_Kind.ALLOCATED, self.numbers[sources[buffer]] if buffer in sources else -1))
            heir = next((target for target in targets.get(buffer, ()) if target not in sources), None)
            if heir is not None:
                sources[heir] = buffer

    def _record(self) -> tuple[Any, ...]:
        kernel = self.kernel
        allocated = [buffer for buffer, slot in self.slots.items() if slot.kind is _Kind.ALLOCATED]
        allocate: list[list[int]] = [[] for _ in self.phases]
        release: list[list[int]] = [[] for _ in self.phases]
        results = kernel.results
        for buffer in allocated:
            allocate[self.memory.first.get(buffer, 0)].append(self.numbers[buffer])
            if buffer not in results:
                release[self.memory.last[buffer]].append(self.numbers[buffer])
        phases = [self._phase(number, allocate[number], release[number]) for number in range(len(self.phases))]
        signatures = [[self._signature(tensor) for tensor in group] for group in (kernel.inputs, kernel.variables)]
        slots = [(s.kind, _dtype(buffer), self._size(buffer.size), s.source) for buffer, s in self.slots.items()]
        outputs = [(self.numbers[buffer], self._sizes(shape or ())) for buffer, shape in kernel.outputs]
        assigned = [self.numbers[kernel.assigned[v]] if v in kernel.assigned else -1 for v, _ in kernel.variables]
        constants = array.array("q", self.constants).tolist()
        return len(self.symbols), self.arena_bytes, *signatures, slots, phases, outputs, assigned, constants

    def _signature(self, tensor: Tensor) -> tuple[Any, ...]:
        """What an argument must be: its dtype, its shape or only its size, and its values if they are relied on."""
        buffer, shape = tensor
        values = [] if buffer.known is None else list(buffer.known)
        return (
            _dtype(buffer),
            shape is None,
            self._sizes([buffer.size] if shape is None else shape),
            self._sizes(values),
        )

    def _phase(self, number: int, allocate: list[int], release: list[int]) -> tuple[Any, ...]:
        phase = self.phases[number]
        places, row_bytes = _place_scratch(phase)
        return (
            self._sizes((1,) * (GRID_RANK - len(phase.grid)) + phase.grid),
            self._size(phase.cycles),
            phase.block,
            phase.granule,
            self._symbol(*sizes.symbols([phase.chunks])) if phase.chunks else -1,
            phase.chunks_per_thread,
            self._sizes(row_bytes),
            allocate,
            release,
            [self.numbers[check] for check in self.kernel.checks if self.memory.last[check] == number],
            [self._step(step, 0, phase, places) for step in phase.prologue],
            [self._step(step, len(phase.grid), phase, places) for step in phase.steps],
        )

    def _step(self, step: Step, rank: int, phase: BlockedPhase, places: Mapping[Buffer, int]) -> tuple[Any, ...]:
        """The shim applies the first `rank` loops to each operand's address; the code runs the last over a block."""
        stage = step.stage
        operands: list[tuple[Any, ...]] = []
        for buffer, offset, strides in (*stage.accesses, *(stream.start for stream in step.streams)):
            if buffer in places:
                operands.append((~places[buffer], self._size(offset * itemsize(buffer)), []))
                continue
            pitch = sizes.divide(buffer.size, phase.chunks) if phase.chunks and buffer is not POSITIONS else None
            steps = [pitch or 0, *(0,) * (GRID_RANK - rank), *strides[:rank]]
            operands.append(
                (self._slot(buffer), self._size(offset * itemsize(buffer)), self._sizes(steps, itemsize(buffer)))
            )
        if rank:
            stage = stage.with_loops((ROWS, *stage.loops[rank:]), lambda access: access.strides[rank - 1 :])
        stage = dataclasses.replace(stage, divisible=len(stage.loops)).simplified()
        code = codegen.generate(step._replace(stage=stage), target.host())
        self.sources[code.text] = None
        return code.text, operands, self._sizes(code.parameters)

    def _slot(self, buffer: Buffer) -> int:
        if buffer not in self.slots:
            self._add(buffer, _Slot(_Kind.CONSTANT, len(self.constants)))
            self.constants += buffer.known.tobytes() + bytes(-buffer.known.nbytes % 8)
        return self.numbers[buffer]

    def _symbol(self, number: int) -> int:
        return self.symbols.setdefault(number, len(self.symbols))

    def _size(self, dim: Dim) -> tuple[Any, ...]:
        if isinstance(dim, int):
            return dim, []
        terms = dict(dim.terms)
        return terms.pop((), 0), [(c, [self._symbol(number) for number in names]) for names, c in terms.items()]

    def _sizes(self, dims: Sequence[Dim], scale: int = 1) -> list[tuple[Any, ...]]:
        return [self._size(dim * scale) for dim in dims]


def _dtype(buffer: Buffer) -> int:
    return int(tf.as_dtype(buffer.dtype).as_datatype_enum)


def _place_scratch(phase: BlockedPhase) -> tuple[dict[Buffer, int], list[Dim]]:
    """Each scratch buffer's place, and each place's bytes in a row. The place freed last is the one still in cache."""
    stages = [step.stage for step in phase.steps]
    last = {access.buffer: stage for stage in stages for access in stage.accesses}
    places: dict[Buffer, int] = {}
    row_bytes: list[Dim] = []
    free: dict[Dim, list[int]] = {}
    for stage in stages:
        for buffer, _, _ in stage.writes:
            if buffer in phase.scratch and buffer not in places:
                size = sizes.exactly(buffer.bytes, sizes.product(phase.grid))
                if not free.get(size):
                    free[size] = [len(row_bytes)]
                    row_bytes.append(size)
                places[buffer] = free[size].pop()
        for buffer in dict.fromkeys(access.buffer for access in stage.accesses):
            if buffer in places and last[buffer] is stage:
                free[row_bytes[places[buffer]]].append(places[buffer])
    return places, row_bytes
