"""Random kernels, compiled for simulated machines, against the interpreter."""

from __future__ import annotations

import collections
import contextlib
import operator
import random
import sys
from unittest import mock

import hypothesis
import numpy as np
import pytest

from tests.compiler import launcher
from tests.compiler.harness import TARGETS
from tests.compiler.random_kernels import LARGEST_ARGUMENT, RandomKernel
from tf_ipu_ops import compiler
from tf_ipu_ops.compiler.codegen import depthwise
from tf_ipu_ops.compiler.costs import CHUNK_CYCLES
from tf_ipu_ops.ir import printer, sizes
from tf_ipu_ops.ir.builder import Builder
from tf_ipu_ops.ir.formula import cast, select
from tf_ipu_ops.ir.interpreter import RefusedError, interpret
from tf_ipu_ops.ir.kernel import Contraction
from tf_ipu_ops.ir.products import einsum
from tf_ipu_ops.ir.verifier import verify

PATHS = {
    *(f"vectors of {target.vector_bytes}" for target in TARGETS),
    *("Map", "Contraction", "Gather", "SegmentReduction", "LinkedReduction", "Scan"),
    *("Winograd", "map with bounds", "map with several results", "failed check"),
    *("epilogue", "prepared weight", "packed weight", "standing alone", "packing panel by panel", "several panels"),
    *("runs of terms", "product with partial sums", "factor with bounds", "write with bounds", "prefetching"),
    *("scratch", "grid of several axes", "several blocks", "several chunks", "several partial results", "shared sum"),
    *("phases in one wave", "schedule 1 of 2", "schedule 2 of 2", "result too large for the cache"),
    *("sliding window", "bands"),
    *("input overwritten", "variable overwritten", "temporary overwritten"),
}


def random_machine(rng):
    l1 = rng.choice([256, 1 << 10, 4 << 10, 32 << 10])
    l2 = l1 * rng.choice([2, 8, 32])
    return compiler.Machine(rng.choice(TARGETS), rng.choice([1, 2, 2, 3, 4, 8, 16, 64]), l1, l2, 4 * l2)


@contextlib.contextmanager
def thresholds(**values):
    """Sets constants of the compiler, in each of its modules that has them."""
    modules = [module for name, module in sys.modules.items() if name.startswith(compiler.__name__)]
    with contextlib.ExitStack() as stack:
        for name, value in values.items():
            owners = [module for module in modules if hasattr(module, name)]
            assert owners, name
            for module in owners:
                stack.enter_context(mock.patch.object(module, name, value))
        yield


def random_arguments(kernel, symbols, rng):
    """None if those sizes leave an argument empty."""
    numbers, tensors = np.random.default_rng(rng.getrandbits(32)), (*kernel.inputs, *kernel.variables)
    shapes = [[sizes.substitute(size, symbols) for size in x.shape] for x in tensors]
    if any(size < 1 for shape in shapes for size in shape):
        return None
    drawn = (numbers.integers(-LARGEST_ARGUMENT, LARGEST_ARGUMENT + 1, shape) for shape in shapes)
    return [np.asarray(values, x.buffer.dtype) for values, x in zip(drawn, tensors)]


def outcome(function, *arguments):
    """The outputs and the variables, or None after a refusal."""
    with contextlib.suppress(RefusedError):
        return [x for group in function(*arguments) for x in group]


def assert_same(actual, expected, where):
    assert (actual is None) == (expected is None), f"{where}: only one of the two refuses the arguments."
    for number, (a, b) in enumerate(zip(actual or (), expected or ())):
        assert (a.dtype, a.shape) == (b.dtype, b.shape), where
        wrong = np.argwhere(~(np.abs(a.astype(float) - b) < 0.1))
        assert not len(wrong), f"{where}: result {number} of shape {a.shape} differs at {wrong[:5].tolist()}."


def compare(kernel, machine, trials, rng):
    """Checks the program after each step, and its code, for each set of sizes in `trials`. Returns the paths taken."""
    verify(kernel)
    calls = [(symbols, random_arguments(kernel, symbols, rng)) for symbols in trials]
    calls = [(symbols, given, outcome(interpret, kernel, given, symbols)) for symbols, given in calls if given]
    steps = []

    def watch(step, program):
        verify(program)
        steps.append((step, program))

    program = compiler.compile(kernel, machine, watch)
    program.overwritten = [x.buffer for x in kernel.inputs if rng.random() < 0.7]
    for phase in (phase for own in program.schedules for phase in own.phases):
        assert all(step.stage.divisible >= len(phase.grid) for step in phase.steps), program.text()
    (plan,) = compiler.Program.link([program], launcher.dtype_number)

    def run():
        launch = launcher.Launch(plan, rng)
        for symbols, given, expected in calls:
            assert_same(outcome(launch.run, given), expected, f"The code, with {symbols}")
        return launch.paths

    try:
        return launcher.in_a_child(run) | set(scheduled_paths(program, trials[0]))
    except AssertionError as error:
        for step, changed in steps:  # The first step that changed the meaning is to blame, if one did.
            for symbols, given, expected in calls:
                assert_same(
                    outcome(interpret, changed, given, symbols), expected, f"After {step}\n{printer.text(changed)}"
                )
        raise AssertionError(f"{error}\n{machine}\n{program.text()}") from None


def scheduled_paths(program, symbols):
    assert program.text()
    yield f"vectors of {program.machine.target.vector_bytes}"
    for own in program.schedules:
        yield from _true({"prepared weight": own.prepared, "phases in one wave": any(wave[1:] for wave in own.waves)})
        yield from _true({"Winograd": len(own.checks) > len(program.kernel.checks)})
        for phase in own.phases:
            totals = [w.buffer for step in phase.steps for w, cut in zip(step.stage.writes, step.partial) if cut]
            yield from _true({"scratch": phase.scratch, "grid of several axes": phase.grid[1:]})
            yield from _true({"shared sum": len(set(totals)) < len(totals)})
            for step in phase.steps:
                yield type(step.stage).__name__
                yield from _true(_step_paths(step, phase, program.machine, symbols))


def _step_paths(step, phase, machine, symbols):
    stage = step.stage
    if not isinstance(stage, Contraction):
        return {
            "map with bounds": any(read.bounds for read in stage.reads),
            "map with several results": len(stage.writes) > 1,
            "result too large for the cache": sizes.substitute(step.streamed_bytes, symbols) > machine.l3,
        }
    terms = sizes.product(stage.loops[loop] for loop in stage.summed if loop >= len(phase.grid))
    return {
        "epilogue": stage.epilogue is not None,
        "packed weight": stage.panel and not stage.alone,
        "standing alone": stage.alone and not phase.prologue,
        "packing panel by panel": stage.alone and phase.prologue,
        "runs of terms": sizes.substitute(terms, symbols) > stage.run_terms,
        "product with partial sums": step.partial[0],
        "factor with bounds": stage.reads[0].bounds,
        "write with bounds": stage.writes[0].bounds,
        "prefetching": step.streams,
        "skipping zeros": stage.skipping,
        "shortened loop": step.shortened,
        "sliding window": depthwise.applies(stage) and not step.partial[0],
        "bands": any(read.buffer.is_constant and read.buffer.dtype == "bool" for read in stage.reads[2:]),
    }


def _true(facts):
    return [name for name, is_so in facts.items() if is_so]


def check(seed, steps=None):
    """With fewer `steps`, a failure is easier to read."""
    rng = random.Random(seed)
    machine, chunk, arena = random_machine(rng), rng.choice([10, 300, CHUNK_CYCLES]), rng.choice([0, 4096])
    count = rng.randint(1, rng.choice([8, 8, 16]))
    drawn = RandomKernel(rng, steps or count)
    fewer = [{name: rng.choice([1, most, rng.randint(1, most)]) for name, most in drawn.most.items()} for _ in range(3)]
    with thresholds(CHUNK_CYCLES=chunk, _ARENA_BYTES=arena):
        return compare(drawn.kernel, machine, [drawn.most, *fewer[: 3 if drawn.most else 1]], rng)


def test_seeded_kernels_are_right_on_every_path():
    """It goes on past its 50 kernels until each path has been taken."""
    counts = collections.Counter()
    for seed in range(400):
        print("seed", seed)
        counts.update(check(seed))
        if seed >= 50 and counts.keys() >= PATHS:
            break
    assert PATHS - counts.keys() == set(), counts


@hypothesis.given(hypothesis.strategies.integers(min_value=400))
@hypothesis.settings(max_examples=max(1, hypothesis.settings().max_examples - 58), phases=[hypothesis.Phase.generate])
def test_any_kernel_is_right(seed):
    """It tries many only under `make fuzz`."""
    check(seed)


def shifted(x, *starts):
    for axis, start in enumerate(starts):
        x = x.extended(axis, start, x.shape[axis])
    return x


def test_bounds_that_differ_only_along_the_grid_stay_apart():
    b, shape = Builder(), [sizes.symbol(i) for i in range(3)]
    x = b.argument("float32", shape)
    kernel = b.finish([b.map(operator.add, shifted(x, -1, 0), shifted(x, 0, -1))], {})
    trial = dict(zip(map(sizes.lone_symbol, shape), (3, 4, 5)))
    compare(kernel, compiler.Machine(TARGETS[0], l1=64), [trial], random.Random(0))


def test_a_read_that_is_wholly_out_of_bounds_is_not_passed_in_registers():
    b = Builder()
    y = b.map(abs, b.argument("float32", (1, 40)))
    kernel = b.finish([b.map(operator.add, y, shifted(y, 1))], {})
    compare(kernel, compiler.Machine(TARGETS[0]), [{}], random.Random(0))


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_a_narrowed_last_column_touches_nothing_beside_it(dtype):
    b = Builder()
    y = einsum(b, "ik,kj->ij", b.argument("float32", (5, 3)), b.argument("float32", (3, 65)))
    kernel = b.finish([b.map(lambda v: cast(v, dtype), y)], {})
    compare(kernel, compiler.Machine(TARGETS[0]), [{}], random.Random(0))


@pytest.mark.parametrize("shape", [(50, 3), (4, 37, 3), (1000, 2), (2, 99, 7)])
@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.cpu)
def test_vectors_run_on_across_short_rows(shape, target):
    b = Builder()
    x, scale, kept = (b.argument(*own) for own in (("float32", shape), ("float64", shape[-1:]), ("bool", shape[-1:])))
    y = b.map(lambda v, s, is_kept: select(is_kept, v * cast(s, "float32"), -v), x, scale, kept)
    kernel = b.finish([b.pad(y, [(0, 0)] * (y.rank - 2) + [(1, 2), (0, 0)])], {})
    compare(kernel, compiler.Machine(target), [{}], random.Random(0))


def test_a_total_is_not_prefetched_before_it_exists():
    b = Builder()
    y = einsum(b, "nik,kj->nij", b.argument("float32", (5, 96, 8)), b.argument("float32", (8, 32)))
    kernel = b.finish([b.reduce("maximum", b.map(operator.sub, y, b.reduce("minimum", y, [2])), [0])], {})
    compare(kernel, compiler.Machine(TARGETS[0], l1=4096), [{}], random.Random(0))


@pytest.mark.parametrize("shape", [(128, 256), (300, 48)])
@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.cpu)
def test_one_row_meets_a_packed_weight(shape, target):
    b = Builder()
    x, w = b.argument("float32", (1, shape[0])), b.argument("float32", shape, variable=True)
    kernel = b.finish([einsum(b, "ik,kj->ij", x, w)], {})
    kernel.steady.add(w.buffer)
    compare(kernel, compiler.Machine(target), [{}], random.Random(0))


def test_a_recomputed_product_is_not_cut_along_its_columns():
    b = Builder()
    x, y = b.argument("float32", (64, 4)), b.map(operator.neg, b.argument("float32", (1025, 4)))
    scores = einsum(b, "ik,jk->ij", x, y)
    kernel = b.finish([b.map(operator.sub, scores, b.reduce("maximum", scores, [0, 1]))], {})
    compare(kernel, compiler.Machine(TARGETS[0], l1=1024), [{}], random.Random(0))


def test_a_product_that_stands_alone_shares_no_phase_with_a_scalar():
    b = Builder()
    scale, x = b.map(operator.neg, b.argument("float32", ())), b.argument("float32", (64,))
    y = einsum(b, "k,kj->j", x, b.argument("float32", (64, 200), variable=True))
    kernel = b.finish([b.map(operator.mul, y, scale)], {})
    kernel.steady.add(kernel.variables[0].buffer)
    assert "standing alone" in compare(kernel, compiler.Machine(TARGETS[0], l2=8192), [{}], random.Random(0))
