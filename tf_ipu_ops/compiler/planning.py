"""Writes a kernel's schedules down as the tables that the shim walks, and generates the code of their steps."""

from __future__ import annotations

import dataclasses
import hashlib
import struct
from typing import Callable, Mapping, Sequence

from tf_ipu_ops.compiler import codegen, plan_format, repetition, schedule
from tf_ipu_ops.compiler.binding import Symbols
from tf_ipu_ops.compiler.codegen.function import COLUMNS, ROWS, itemsize, numbered_bounds, operands_of
from tf_ipu_ops.compiler.costs import CHUNK_CYCLES, WAKE_CYCLES, Costs
from tf_ipu_ops.compiler.machine import LINE, Machine
from tf_ipu_ops.compiler.plan_format import GRID_RANK, Operand, Place, PlanRecord, Preparation, Result, Signature
from tf_ipu_ops.compiler.schedule import Schedule
from tf_ipu_ops.compiler.schedule.blocks import BlockedPhase, BlockStage, place_scratch
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.formula import walk
from tf_ipu_ops.ir.kernel import POSITIONS, Buffer, Contraction, Kernel, Map, Tensor
from tf_ipu_ops.ir.sizes import Dim

_ARENA_BYTES = 4096
"""Temporaries up to this size share one allocation."""


class Draft:
    """A plan that lacks only the places of its functions."""

    def __init__(
        self,
        kernel: Kernel,
        machine: Machine,
        schedules: Sequence[Schedule],
        overwritten: Sequence[Buffer],
        dtype_number: Callable[[str], int],
    ) -> None:
        self.machine, self.dtype_number = machine, dtype_number
        self.functions: dict[str, int] = {}
        self.constants = bytearray()
        self._offsets: dict[bytes, int] = {}
        arguments = (*kernel.inputs, *kernel.variables)
        self._arguments = {tensor.buffer: number for number, tensor in enumerate(arguments)}
        self._preparations: dict[tuple[str, tuple[int, ...]], tuple[int, Preparation]] = {}
        self._passing = kernel.passing
        self._recipes: dict[str, plan_format.Schedule] = {}

        symbols = Symbols(arguments)
        inputs, variables = ([self._signature(x, symbols) for x in own] for own in (kernel.inputs, kernel.variables))
        axes = (size for buffer, shape in arguments for size in shape or [buffer.size])
        positive = {*symbols.solved, *(name for name in sizes.symbols(axes) if name.kind == "extent")}
        needed = (*(name.size - 1 for name in sorted(positive)), *kernel.conditions)
        conditions = symbols.sizes(needed)
        shapes = [symbols.sizes(shape or ()) for _, shape in kernel.outputs]
        suits = [symbols.sizes(own.conditions) for own in schedules[:-1]] + [[]]
        tables = [_Tables(self, kernel, own, overwritten, symbols.continued()) for own in schedules]
        numbers = tables[0].numbers
        self.record = PlanRecord(
            symbols.definitions,
            conditions,
            inputs,
            variables,
            [Result(numbers[x], dtype_number(x.dtype), shape) for (x, _), shape in zip(kernel.outputs, shapes)],
            [numbers[kernel.assigned[x]] if x in kernel.assigned else -1 for x, _ in kernel.variables],
            [own.record._replace(conditions=wanted) for own, wanted in zip(tables, suits)],
            [preparation for _, preparation in self._preparations.values()],
            [],
        )

    def _signature(self, tensor: Tensor, symbols: Symbols) -> Signature:
        buffer, shape = tensor
        values = symbols.sizes(() if buffer.known is None else buffer.known)
        return Signature(
            self.dtype_number(buffer.dtype),
            shape is None,
            symbols.sizes([buffer.size] if shape is None else shape),
            values,
        )

    def constant(self, data: bytes) -> int:
        """Its offset in the image."""
        if data not in self._offsets:
            self._offsets[data] = len(self.constants)
            self.constants += data + bytes(-len(data) % 8)
        return self._offsets[data]

    def preparation(self, kernel: Kernel) -> int:
        """The number of the preparation that runs `kernel`."""
        recipe, sources = _recipe(kernel), tuple(self._arguments[tensor.buffer] for tensor in kernel.inputs)
        if recipe not in self._recipes:
            own = schedule.schedule(kernel, Costs(self.machine))
            self._recipes[recipe] = _Tables(self, kernel, own, (), Symbols(())).record
        digest = struct.unpack("2q", hashlib.blake2b(recipe.encode(), digest_size=16).digest())
        lasting = self._passing.isdisjoint(tensor.buffer for tensor in kernel.inputs)
        preparation = Preparation(list(digest), lasting, list(sources), self._recipes[recipe])
        return self._preparations.setdefault((recipe, sources), (len(self._preparations), preparation))[0]


def _recipe(kernel: Kernel) -> str:
    """A text that kernels of maps share if they compute the same from the same inputs."""
    buffers = {tensor.buffer: number for number, tensor in enumerate((*kernel.inputs, *kernel.outputs))}
    parts: list[object] = []
    for stage in kernel.stages:
        assert isinstance(stage, Map)
        nodes = {node: number for number, node in enumerate(walk(stage.values))}
        parts += [stage.loops, [(n.op, n.dtype, n.value, [nodes[x] for x in n.args]) for n in nodes], stage.reductions]
        parts += [[nodes[value] for value in stage.values]]
        parts += [(buffers.setdefault(access.buffer, len(buffers)), *access[1:]) for access in stage.accesses]
    return repr((parts, [(x.dtype, x.size, x.known.tobytes() if x.is_constant else None) for x in buffers]))


class _Tables:
    """One schedule's slots and waves. Arguments and results have the same slots in every schedule of a kernel."""

    def __init__(
        self, draft: Draft, kernel: Kernel, own: Schedule, overwritten: Sequence[Buffer], symbols: Symbols
    ) -> None:
        self.draft, self.symbols, self.prepared = draft, symbols, own.prepared
        arguments = [tensor.buffer for tensor in (*kernel.inputs, *kernel.variables)]
        results = [*(tensor.buffer for tensor in kernel.outputs), *kernel.assigned.values()]
        memory = own.memory
        self.numbers = {x: i for i, x in enumerate(dict.fromkeys((*arguments, *results, *memory.first, POSITIONS)))}
        self.places = {x: (Place.ARGUMENT, i) for i, x in enumerate(arguments)}
        self.places[POSITIONS] = Place.POSITION, 0
        arena_bytes = self._place_temporaries(kernel, own, overwritten, set(results))

        waves = [
            plan_format.Wave([], [], [], list(map(self._phase, wave)), symbols.size(repetition.gain_of_sharing(wave)))
            for wave in own.waves or [[]]
        ]
        kept = {*kernel.results, *own.checks}
        for buffer, (place, _) in self.places.items():
            if place in (Place.ALLOCATED, Place.PREPARED):
                waves[memory.needed.get(buffer, 0)].allocate.append(self.numbers[buffer])
                if buffer not in kept:
                    waves[memory.last[buffer]].release.append(self.numbers[buffer])
        for check in own.checks:
            waves[memory.last[check]].checks.append(self.numbers[check])
        slots = [
            plan_format.Slot(self.places[x][0], draft.dtype_number(x.dtype), symbols.size(x.size), self.places[x][1])
            for x in self.numbers
        ]
        shared = (sum(phase.cycles for phase in wave) for wave in own.waves)
        cycles = sum(x for x in shared if not sizes.at_least(2 * CHUNK_CYCLES, x))
        parallel = symbols.size(cycles - WAKE_CYCLES)
        self.record = plan_format.Schedule([], symbols.definitions, parallel, arena_bytes, slots, waves)

    def _place_temporaries(
        self, kernel: Kernel, own: Schedule, overwritten: Sequence[Buffer], handed_on: set[Buffer]
    ) -> int:
        """Returns the size of the arena."""
        targets, arena_bytes = own.memory.targets, 0
        sources = {value: old for old, value in kernel.assigned.items() if value in targets.get(old, ())}

        def bequeath(buffer: Buffer) -> None:
            heir = next((target for target in targets.get(buffer, ()) if target not in sources), None)
            if heir is not None:
                sources[heir] = buffer

        for buffer in overwritten:
            bequeath(buffer)
        for buffer in (*own.memory.first, *(output.buffer for output in kernel.outputs)):
            size = buffer.bytes
            if buffer in self.places:
                continue
            if isinstance(size, int) and size <= _ARENA_BYTES and buffer not in handed_on and buffer not in sources:
                self.places[buffer] = Place.ARENA, arena_bytes
                arena_bytes += -(-size // LINE) * LINE
            else:
                self.places[buffer] = Place.ALLOCATED, self.numbers[sources[buffer]] if buffer in sources else -1
                bequeath(buffer)
        return arena_bytes

    def _slot(self, buffer: Buffer) -> int:
        if buffer not in self.numbers:
            self.numbers[buffer] = len(self.numbers)
            if buffer in self.prepared:
                self.places[buffer] = Place.PREPARED, self.draft.preparation(self.prepared[buffer])
            else:
                self.places[buffer] = Place.CONSTANT, self.draft.constant(buffer.known.tobytes())
        return self.numbers[buffer]

    def _phase(self, phase: BlockedPhase) -> plan_format.Phase:
        size = self.symbols.size
        places, scratch = place_scratch([step.stage for step in (*phase.prologue, *phase.steps)], phase.scratch)
        return plan_format.Phase(
            self.symbols.sizes(phase.grid),
            size(phase.unit),
            size(phase.block),
            size(phase.slabs),
            size(phase.columns),
            phase.panel,
            size(phase.chunks),
            self.symbols.sizes(scratch),
            [self._step(step, 0, phase, places) for step in phase.prologue],
            [self._step(step, len(phase.grid), phase, places) for step in phase.steps],
        )

    def _step(self, step: BlockStage, rank: int, phase: BlockedPhase, places: Mapping[Buffer, int]) -> plan_format.Step:
        """The shim applies the first `rank` loops to each operand's address; the code runs the last over a block."""
        stage = step.stage
        assert rank <= GRID_RANK
        operands = []
        accesses, _ = operands_of(stage)
        for i, (buffer, offset, strides, *_) in enumerate((*accesses, *step.further_operands)):
            steps: list[Dim] = []
            if buffer not in places:
                panel = 0 if step.columns is None else strides[step.columns] * phase.panel
                if i == 1 and isinstance(stage, Contraction) and stage.alone and stage.panel:
                    panel = stage.panel[1] * (phase.panel // stage.panel[0])
                steps = [phase.pitches.get(buffer, 0), panel, *strides[:rank]]
            while steps and steps[-1] == 0:
                steps.pop()
            slot = ~places[buffer] if buffer in places else self._slot(buffer)
            scaled = self.symbols.sizes(x * itemsize(buffer) for x in (offset, *steps))
            operands.append(Operand(slot, scaled[0], scaled[1:]))
        stage = numbered_bounds(stage)
        if step.columns is not None and isinstance(stage, Map):
            stage = stage.with_loops((*stage.loops[:-1], COLUMNS), lambda strides: strides)
        if rank:
            stage = stage.with_loops((ROWS, *stage.loops[rank:]), lambda strides: strides[rank - 1 :])
        code = codegen.generate(step._replace(stage=dataclasses.replace(stage, origin="")), self.draft.machine)
        function = self.draft.functions.setdefault(code.text, len(self.draft.functions))
        return plan_format.Step(function, operands, self.symbols.sizes(code.parameters))
