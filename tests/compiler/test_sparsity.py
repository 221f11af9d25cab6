"""Products that pass over a ReLU's zeros."""

from __future__ import annotations

import random

import numpy as np
import pytest
import tensorflow as tf

from tests.compiler.harness import TARGETS
from tests.compiler.test_random_kernels import compare
from tests.grappler.harness import Optimized, assert_same, bits, needs_the_pass, real_numbers
from tf_ipu_ops import compiler
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.builder import Builder
from tf_ipu_ops.ir.formula import apply
from tf_ipu_ops.ir.products import einsum


def skipping(program):
    steps = (step for phase in program.schedules[-1].phases for step in phase.steps)
    return [step for step in steps if getattr(step.stage, "skipping", None)]


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.cpu)
@pytest.mark.parametrize(
    ("rows", "taps", "terms", "columns", "threads"),
    [(40, 1, 64, 128, 1), (230, 1, 96, 333, 2), (70, 1, 2080, 192, 2), (None, 1, 64, 200, 2), (45, 3, 512, 130, 1)],
)
def test_the_sums_are_right(rows, taps, terms, columns, threads, target):
    b, count = Builder(), rows or sizes.symbol(0)
    x = b.map(lambda v: apply("maximum", v - 1, 0), b.argument("float32", (count, terms)))
    w = b.argument("float32", (taps, terms, columns), variable=True)
    spread = x.extended(0, -(taps // 2), (count - 1) * taps + taps).windows(0, count, taps, taps)
    y = b.map(lambda v, bias: v + bias, einsum(b, "itk,tkj->ij", spread, w), b.argument("float32", (columns,)))
    kernel = b.finish([y], {})
    kernel.steady.add(w.buffer)
    trials = [{}] if rows else [{sizes.lone_symbol(count): n} for n in (130, 1, 16)]
    machine = compiler.Machine(target, threads, l1=48 << 10)
    assert "skipping zeros" in compare(kernel, machine, trials, random.Random(0))


@needs_the_pass
@pytest.mark.parametrize("terms", [256, 1600])
def test_a_row_keeps_its_bits_whatever_the_others_hold(terms, programs):
    w = tf.Variable(real_numbers((terms, 256)))
    optimized, x = Optimized(lambda x: tf.nn.relu(x) @ w), real_numbers((120, terms), seed=1)
    sparse, dense = (optimized(tf.concat([x[:1], x[1:] + shift], 0))[0] for shift in (-2, 9))
    assert skipping(programs[-1]) and bits(sparse) == bits(dense)


@needs_the_pass
def test_zero_times_a_weight_that_is_not_finite_is_nan(programs):
    w, x = tf.Variable(real_numbers((128, 256))), real_numbers((100, 128), seed=1) - 1

    def fn(x):
        return tf.nn.relu(x) @ w

    optimized = Optimized(fn)
    for value in (1, np.inf, np.nan, 2):
        w[3, 5].assign(value)
        assert_same(optimized(x), fn(x), 1e-6)
        assert optimized.fallbacks == 0
    assert skipping(programs[-1])
