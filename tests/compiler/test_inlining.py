"""Random small kernels as a routine's own machine code, between guard pages, against the interpreter."""

from __future__ import annotations

import collections
import ctypes
import math
import random

import hypothesis
import numpy as np
import pytest

from tests.compiler import launcher
from tests.compiler.harness import TARGETS
from tests.compiler.random_kernels import RandomKernel
from tests.compiler.test_random_kernels import assert_same, outcome, random_arguments
from tf_ipu_ops import compiler
from tf_ipu_ops.compiler import Assembler, Form, inlining, jit, target
from tf_ipu_ops.compiler.inlining.vectors import Vectors
from tf_ipu_ops.compiler.plan_format import Holding
from tf_ipu_ops.ir.interpreter import RefusedError, interpret
from tf_ipu_ops.ir.kernel import live_stages


class SmallKernel(RandomKernel):
    def size(self, room, is_open=None):
        return self.rng.choice([n for n in (1, 2, 2, 3, 3, 4, 5, 7, 8, 12, 16, 17, 33) if n <= max(room, 1)])


def inlined(kernel, machine):
    """The routine that only runs `kernel`."""
    forms = [Form(x.dtype, shape) for x, shape in kernel.inputs] + [Form("resource", ())] * len(kernel.variables)
    assembler = Assembler(forms)
    assembler.results = [assembler.register(Form(x.dtype, shape)) for x, shape in kernel.outputs]
    assembler.run(1, range(len(forms)), assembler.results)
    return inlining.inline(assembler, {1: kernel}, (), machine, launcher.dtype_number)


def run(code, kernel, arguments, rng):
    routine, (memory, address) = code.routine, jit.mapped(code.image)
    frame, given = (
        launcher.Guarded(routine.frame_bytes, rng),
        [launcher.Guarded.of(x.tobytes(), rng) for x in arguments],
    )
    for cell, x in zip(routine.cells, given):
        assert cell.holding != Holding.VALUE
        frame.bytes[cell.offset : cell.offset + 8] = np.array([x.address]).view(np.uint8)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(address)(frame.address, 0)
    memory.close()
    for x in (frame, *given):
        x.check()
    after = [np.frombuffer(x.bytes.tobytes(), old.dtype).reshape(old.shape) for x, old in zip(given, arguments)]
    unchanged = len(kernel.inputs) if frame.bytes[0] else len(arguments)
    assert all(map(np.array_equal, after[:unchanged], arguments))
    if not frame.bytes[0]:
        raise RefusedError

    def value(cell, dtype):
        positions = cell.positions or list(range(math.prod(cell.shape)))
        return np.frombuffer(frame.bytes.tobytes(), dtype, max(positions) + 1, cell.offset)[positions].reshape(
            cell.shape
        )

    return [value(routine.cells[i], x.dtype) for i, (x, _) in zip(routine.results, kernel.outputs)], after[unchanged:]


def run_in_chunks(code, kernel, arguments, rng):
    routine = code.routine
    outputs = [np.empty(shape, x.dtype) for x, shape in kernel.outputs]
    for start in (*range(0, routine.rows - routine.chunk, routine.chunk), routine.rows - routine.chunk):
        rows = [slice(start, start + routine.chunk) if cell.is_cut else ... for cell in routine.cells]
        parts, _ = run(code, kernel, [x[own] for x, own in zip(arguments, rows)], rng)
        for output, part, register in zip(outputs, parts, routine.results):
            output[rows[register]] = part
    return outputs, arguments[len(kernel.inputs) :]


def check(seed):
    """What the kernel held, if it was inlined."""
    rng = random.Random(seed)
    drawn, machine = SmallKernel(rng, rng.randint(1, 6)), compiler.Machine(rng.choice(TARGETS))
    kernel = drawn.kernel
    code = inlined(kernel, machine)
    if not code.nodes:
        return []
    arguments = random_arguments(kernel, {}, rng)
    actual = launcher.in_a_child(
        lambda: outcome(run_in_chunks if code.routine.chunk else run, code, kernel, arguments, rng)
    )
    assert_same(actual, outcome(interpret, kernel, arguments, {}), f"check({seed})")
    stages = live_stages(kernel.stages, kernel.results)
    facts = {
        "refusal": actual is None,
        "chunks": code.routine.chunk,
        "assignment": kernel.assigned,
        "bounds": any(read.bounds for stage in stages for read in stage.reads),
        "layout": any(cell.positions for cell in code.routine.cells),
    }
    return [*{type(stage).__name__ for stage in stages}, *(name for name, is_so in facts.items() if is_so)]


@pytest.mark.hypothesis
def test_random_kernels():
    counts = collections.Counter(x for seed in range(max(120, hypothesis.settings().max_examples)) for x in check(seed))
    assert set(counts) == {
        "Map",
        "Contraction",
        "Gather",
        "Scan",
        "refusal",
        "assignment",
        "bounds",
        "layout",
        "chunks",
    }


def test_a_shuffle_that_is_left_out_is_noticed(monkeypatch):
    shuffled = Vectors._shuffled

    def lazy(code, lanes, *parts):
        return parts[0] if len(parts) == 1 and parts[0][0].lanes == lanes else shuffled(code, lanes, *parts)

    monkeypatch.setattr(Vectors, "_shuffled", lazy)
    with pytest.raises(AssertionError, match="differs at"):
        for seed in range(250):
            check(seed)


def test_it_compiles_for_aarch64():
    machine = compiler.Machine(target.NAMED["neoverse-n1"])
    images = [inlined(SmallKernel(random.Random(seed), 3).kernel, machine).image for seed in range(20)]
    assert sum(map(bool, images)) >= 5
