"""The gradient patterns, and the rewrites that the pass must never make."""

from __future__ import annotations

import itertools

import numpy as np
import pytest
import tensorflow as tf

import tf_ipu_ops as ipu
from tests.grappler.harness import Optimized, assert_same, needs_the_pass, real_numbers, whole_numbers
from tests.grappler.lowering.cases import with_gradients
from tf_ipu_ops.grappler.lowering import RULES

pytestmark = needs_the_pass
SPECIAL = [-np.inf, -2, -0.5, 0, 0.5, 2, 3, np.inf, np.nan]


def ops_of(report):
    return [node.op for node in report.graph_def.node]


def gradients(fn):
    def differentiated(*args):
        with tf.GradientTape() as tape:
            tape.watch(args)
            y = fn(*args)
        return tape.gradient(y, args)

    return differentiated


def test_tensorflows_reciprocal_gradient_becomes_primitive_ops():
    fn, x = gradients(tf.math.reciprocal), tf.constant(SPECIAL, "float64")
    optimized = Optimized(fn, fuse=False)
    assert_same(optimized(x), fn(x))
    ops = ops_of(optimized.report)
    assert optimized.report.patterns == {"ReciprocalGrad": 1}
    assert [ops.count(op) for op in ("ReciprocalGrad", "Reciprocal", "Square", "Neg", "MulNoNan")] == [0, 1, 1, 1, 1]


@pytest.mark.parametrize("fuse", [False, True])
def test_the_packages_reciprocal_gradient_divides_twice(fuse):
    optimized = Optimized(gradients(lambda x: ipu.reciprocal(x) * 1e-30), fuse=fuse)
    assert_same(optimized(tf.constant([1e-20])), tf.constant([-1e10]), 1e-6)
    assert optimized.report.patterns == {"ReciprocalGrad": 1}
    assert ("ReciprocalGrad" in optimized.fused_ops, "RealDiv" in ops_of(optimized.report)) == (fuse, not fuse)


@pytest.mark.parametrize("fuse", [False, True])
def test_pow_gradients_keep_their_special_values(fuse):
    x, y = (tf.constant(grid, "float32") for grid in np.meshgrid(SPECIAL, SPECIAL))
    optimized = Optimized(gradients(ipu.pow), fuse=fuse)
    assert_same(optimized(x, y), gradients(ipu.pow)(x, y), 1e-6)
    assert optimized.report.patterns == {"PowArg0Grad": 1, "PowArg1Grad": 1}


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float16", 2e-3)])
def test_pow_gradients_undo_a_broadcast(fuse, dtype, tolerance):
    x, y = abs(real_numbers((4, 1, 4), dtype)) + 0.5, real_numbers((3, 1), dtype, seed=1)
    optimized = Optimized(with_gradients(ipu.pow), fuse=fuse)
    expected = with_gradients(tf.pow)(tf.cast(x, "float64"), tf.cast(y, "float64"))
    assert_same(optimized(x, y), [tf.cast(t, dtype) for t in tf.nest.flatten(expected)], tolerance)
    assert optimized.report.patterns == {"PowArg0Grad": 1, "PowArg1Grad": 1}


def test_a_gradient_that_nothing_needs_is_no_pattern():
    assert ipu.explain(gradients(lambda x: ipu.pow(x, 3.0)), tf.ones([4])).patterns == {"PowArg0Grad": 1}


def test_identities_go_but_what_they_fetch_stays():
    def fn(x):
        values = list(itertools.accumulate(range(6), lambda t, _: tf.identity(t), initial=ipu.relu(x)))
        return values[2], values[6]

    optimized, x = Optimized(fn, fuse=False), whole_numbers((9,))
    assert_same(optimized(x), fn(x))
    assert "Identity" not in ops_of(optimized.report)


@pytest.mark.parametrize("size", [1, 1000])
@pytest.mark.parametrize(
    ("fn", "values", "expected"),
    [
        (lambda x: -tf.math.log((1 - x) + 1e-9), [1.0], [20.7232658]),
        (lambda x: tf.maximum(x, 2 * x), [-1.0, 1.0], [-1.0, 2.0]),
    ],
)
def test_is_right_where_stock_graph_mode_is_not(fn, values, expected, size):
    optimized = Optimized(fn)
    assert_same(optimized(tf.constant(values * size)), tf.constant(expected * size), 1e-7)
    assert (len(optimized.report.kernels), optimized.fallbacks) == (1, 0)


@pytest.mark.parametrize("taken", [False, True])
def test_grappler_keeps_a_stock_op_in_its_branch(taken):
    """It turns min(-x) into -max(x), and in doing so forgets which output of its node x is."""

    def fn(flag, x):
        return tf.cond(flag, lambda: tf.reduce_min(-x), lambda: tf.reduce_sum(x + x)), ipu.relu(x)

    optimized, arguments = Optimized(fn, fuse=False), (tf.constant(taken), whole_numbers((9,)))
    assert_same(optimized(*arguments), fn(*arguments))
    assert optimized.report.kernels


def test_grappler_keeps_a_stock_op_on_its_output_of_a_kernel(monkeypatch):
    def fn(x):
        y = x * 2 + 1
        return y, tf.reduce_min(tf.sinh(y * y))

    monkeypatch.delitem(RULES, "Sinh")
    optimized, x = Optimized(fn), whole_numbers((9,)) / 4
    assert_same(optimized(x), fn(x))
    assert optimized.fused_ops == {"Mul", "AddV2"}
