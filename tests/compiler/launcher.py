"""Runs a plan's machine code as the shim does, but on one thread and in the least forgiving way.

Chunks run in any order. Each buffer and scratch place starts out poisoned, and lies between two pages that may not be
touched, flush against one of them. No two chunks of a wave may change the same byte.
"""

from __future__ import annotations

import ctypes
import math
import mmap
import multiprocessing
import operator
import warnings

import numpy as np

from tf_ipu_ops.compiler import jit
from tf_ipu_ops.compiler.plan_format import Place, Rule
from tf_ipu_ops.ir import dtypes
from tf_ipu_ops.ir.interpreter import RefusedError, Results

dtype_number = dtypes.ALL.index
_POISON = 0xFF
_MOST_COMPARED_BYTES = 30 << 20
_STEP = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class Guarded:
    def __init__(self, size, rng):
        assert size >= 0
        page = mmap.PAGESIZE
        room = -(-size // page) * page
        whole = np.frombuffer(mmap.mmap(-1, room + 2 * page, mmap.MAP_PRIVATE), np.uint8)
        assert not any(_protect(whole.ctypes.data + start, page, 0) for start in (0, page + room))
        inside, start = whole[page : page + room], rng.choice([0, room - size])
        inside[:] = _POISON
        self.bytes, self._slack = inside[start : start + size], (inside[:start], inside[start + size :])
        self.address = whole.ctypes.data + page + start

    @classmethod
    def of(cls, data, rng):
        self = cls(len(data), rng)
        self.bytes[:] = np.frombuffer(data, np.uint8)
        return self

    def check(self):
        assert all((part == _POISON).all() for part in self._slack), "Code wrote beside a buffer."


def define(definitions, arguments, symbols):
    """Appends the value of each definition to `symbols`."""
    rules = {
        Rule.AXIS: lambda a, b: arguments[a].shape[b],
        Rule.VALUE: lambda a, b: int(arguments[a].flat[b]),
        Rule.ELEMENTS: lambda a, b: arguments[a].size,
        Rule.EXTENT: lambda a, b: a,
        Rule.QUOTIENT: lambda a, b: a // b if b > 0 else 0,
        Rule.MIN: min,
        Rule.MAX: max,
    }
    for rule, a, b in definitions:
        symbols.append(rules[rule](evaluate(a, symbols), evaluate(b, symbols)))
    return symbols


def evaluate(size, symbols):
    value = size.constant + sum(c * math.prod(symbols[i] for i in names) for c, names in size.terms)
    assert abs(value) < 2**63
    return value


def bind(record, arguments):
    """The values of the plan's symbols."""
    signatures = list(zip((*record.inputs, *record.variables), arguments))
    for own, x in signatures:
        if (
            own.dtype != dtype_number(x.dtype.name)
            or len(own.values) > x.size
            or not (own.flat or x.ndim == len(own.shape))
        ):
            raise RefusedError("An argument has another form.")
    symbols = define(record.definitions, arguments, [])
    if any(evaluate(condition, symbols) < 0 for condition in record.conditions):
        raise RefusedError("A condition fails.")
    for own, x in signatures:
        actual = [*([x.size] if own.flat else x.shape), *x.flat[: len(own.values)]]
        if [evaluate(size, symbols) for size in (*own.shape, *own.values)] != actual:
            raise RefusedError("An argument has other sizes.")
    return symbols


class Launch:
    def __init__(self, plan, rng):
        self.record, self.image, self.rng = plan.record, plan.image, rng
        self._code, start = jit.mapped(plan.image)
        self.functions = [_STEP(start + offset) for offset in plan.record.functions]
        self.paths = set()
        """What happened that only the sizes decide."""

    def value(self, size):
        return evaluate(size, self.symbols)

    def run(self, arguments):
        record = self.record
        self.symbols = bind(record, arguments)
        number, schedule = next(
            (i, own) for i, own in enumerate(record.schedules) if all(self.value(x) >= 0 for x in own.conditions)
        )
        self.paths.add(f"schedule {number + 1} of {len(record.schedules)}")
        define(schedule.definitions, arguments, self.symbols)
        self.given = [Guarded.of(x.tobytes(), self.rng) for x in arguments]
        self.taken = set()
        try:
            slots = self._execute(schedule, self.given)
        except RefusedError:
            self.taken.clear()
            self.paths.add("failed check")
            raise
        finally:
            for i, (x, memory) in enumerate(zip(arguments, self.given)):
                assert i in self.taken or memory.bytes.tobytes() == x.tobytes(), f"Argument {i} was changed."

        def array(slot):
            return slots[slot].bytes.view(dtypes.ALL[schedule.slots[slot].dtype]).copy()

        outputs = [array(x.slot).reshape([self.value(size) for size in x.shape]) for x in record.outputs]
        held = [own if slot < 0 else slot for own, slot in enumerate(record.assigned, len(record.inputs))]
        return Results(
            outputs, [array(slot).reshape(x.shape) for slot, x in zip(held, arguments[len(record.inputs) :])]
        )

    def _bytes(self, slot):
        return self.value(slot.size) * dtypes.ITEMSIZE[dtypes.ALL[slot.dtype]]

    def _execute(self, schedule, arguments):
        slots, arena_end = {}, 0
        for i, slot in enumerate(schedule.slots):
            if slot.place == Place.ARGUMENT:
                slots[i] = arguments[slot.source]
            elif slot.place == Place.CONSTANT:
                slots[i] = Guarded.of(self.image[slot.source : slot.source + self._bytes(slot)], self.rng)
        for i, slot in sorted(enumerate(schedule.slots), key=lambda pair: pair[1].source):
            if slot.place == Place.ARENA:
                assert arena_end <= slot.source <= schedule.arena_bytes - self._bytes(slot)
                slots[i], arena_end = Guarded(self._bytes(slot), self.rng), slot.source + self._bytes(slot)
        for wave in schedule.waves:
            for i in wave.allocate:
                slots[i] = self._allocate(schedule, schedule.slots[i], slots)
            bases = {i: 0 for i, slot in enumerate(schedule.slots) if slot.place == Place.POSITION}
            self._run_wave(wave, {**bases, **{i: memory.address for i, memory in slots.items()}}, slots)
            if any(slots[i].bytes[0] for i in wave.checks):
                raise RefusedError("A check failed.")
            for i in wave.release:
                del slots[i]
        return slots

    def _allocate(self, schedule, slot, slots):
        if slot.place == Place.PREPARED:
            own = self.record.preparations[slot.source]
            made = self._execute(own.schedule, [self.given[i] for i in own.sources])[len(own.sources)]
            assert made.bytes.size == self._bytes(slot)
            return made
        if slot.source >= 0:
            is_temporary = schedule.slots[slot.source].place == Place.ALLOCATED
            if is_temporary or self.rng.random() < 0.8:  # Otherwise something else refers to the argument.
                kind = "temporary" if is_temporary else "input" if slot.source < len(self.record.inputs) else "variable"
                self.paths.add(f"{kind} overwritten")
                self.taken.update([] if is_temporary else [slot.source])
                assert slots[slot.source].bytes.size == self._bytes(slot)
                return slots[slot.source]
        return Guarded(self._bytes(slot), self.rng)

    def _run_wave(self, wave, bases, slots):
        phases = [_SizedPhase(self, phase, bases) for phase in wave.phases]
        jobs = [(phase, chunk) for phase in phases for chunk in range(phase.chunks)]
        self.rng.shuffle(jobs)
        used = {slots.get(x.slot) for phase in wave.phases for step in phase.steps for x in step.operands} - {None}
        watched = [(memory.bytes, memory.bytes.copy(), np.zeros(memory.bytes.size, bool)) for memory in used]
        is_affordable = len(jobs) > 1 and len(jobs) * sum(x.bytes.size for x in used) < _MOST_COMPARED_BYTES
        for phase, chunk in jobs:
            phase.run_chunk(chunk)
            for now, before, was_changed in watched if is_affordable else ():
                changed = now != before
                assert not (changed & was_changed).any(), "Two chunks of one wave write to the same place."
                was_changed |= changed
                before[:] = now
        for memory in (*used, *(place for phase in phases for place in phase.scratch)):
            memory.check()


class _SizedPhase:
    def __init__(self, launch, phase, bases):
        value, self.paths = launch.value, launch.paths
        self.grid = [value(size) for size in phase.grid] or [1]
        numbers = [value(size) for size in (phase.unit, phase.block, phase.slabs, phase.columns, phase.chunks)]
        assert min(*numbers, *self.grid) >= 1, "A phase is empty."
        self.unit, self.block, self.slabs, self.columns, self.chunks = numbers
        self.panel, self.panels = phase.panel, -(-self.columns // phase.panel)
        self.scratch = [Guarded(value(size), launch.rng) for size in phase.scratch]

        def sized(step):
            assert all(x.slot < 0 or x.slot in bases for x in step.operands), "A step uses a slot that has no memory."
            starts = [self.scratch[~x.slot].address if x.slot < 0 else bases[x.slot] for x in step.operands]
            operands = [(a + value(x.offset), list(map(value, x.strides))) for a, x in zip(starts, step.operands)]
            parameters = (ctypes.c_int64 * len(step.parameters))(*map(value, step.parameters))
            return launch.functions[step.function], operands, parameters

        self.prologue, self.steps = list(map(sized, phase.prologue)), list(map(sized, phase.steps))
        several = {"chunks": self.chunks, "panels": self.panels, "partial results": self.slabs * bool(phase.prologue)}
        self.paths.update(f"several {name}" for name, count in several.items() if count > 1)

    def run_chunk(self, chunk):
        pieces = self.slabs * self.panels
        for piece in range(chunk * pieces // self.chunks, (chunk + 1) * pieces // self.chunks):
            for place in self.scratch:
                place.bytes[:] = _POISON
            self._run_piece(*divmod(piece, self.panels))

    def _run_piece(self, slab, panel):
        columns, rows = min(self.panel, self.columns - panel * self.panel), math.prod(self.grid)

        def run(steps, at, count):
            for function, operands, parameters in steps:
                addresses = [start + sum(map(operator.mul, at, strides)) for start, strides in operands]
                function((ctypes.c_int64 * len(addresses))(*addresses), parameters, count, columns)

        run(self.prologue, (slab, panel), 1)
        units = -(-rows // self.unit)
        row, end = (min(rows, i * units // self.slabs * self.unit) for i in (slab, slab + 1))
        self.paths.update(["several blocks"] * (end - row > self.block))
        while row < end:
            at = [int(i) for i in np.unravel_index(row, self.grid)]
            count = min(self.block, end - row, self.grid[-1] - at[-1])
            run(self.steps, (slab, panel, *at), count)
            row += count


def in_a_child(function):
    """What `function` returns or raises in a process of its own, so that a touched guard page fails only a test."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def child():
        try:
            sender.send(function())
        except Exception as error:
            sender.send(error)

    process = context.Process(target=child)
    with warnings.catch_warnings(), sender:
        warnings.simplefilter("ignore", DeprecationWarning)  # The child needs none of the other threads.
        process.start()
    try:
        result = receiver.recv()
    except EOFError:
        process.join()
        result = AssertionError(f"Generated code ended its process by signal {-process.exitcode}.")
    finally:
        process.kill()
        process.join()
        receiver.close()
    if isinstance(result, Exception):
        raise result
    return result
