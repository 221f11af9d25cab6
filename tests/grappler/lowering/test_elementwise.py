from __future__ import annotations

import pytest
import tensorflow as tf

import tf_ipu_ops as ipu
from tests.grappler.harness import Optimized, assert_same, bits, needs_the_pass, real_numbers, whole_numbers
from tests.grappler.lowering.cases import (
    FLOATS,
    Case,
    Labels,
    N,
    check,
    every_variant,
    with_gradients,
)
from tf_ipu_ops.compiler import target

pytestmark = needs_the_pass


def chain(x, y):
    """Each step rounds, so contracting or reordering any two would show."""
    return (x * y + x) / (y * y + 3) - x * 0.1


CASES = [
    Case("Mul AddV2", lambda x, y: x * y + x, [(N, 37), (N, 37)], (*FLOATS, "int8", "int32", "int64")),
    Case("Sub Mul", lambda x, y, z: (x - y) * z, [(N, 1, 19), (3, 1), ()]),
    Case("Sub", lambda x, y: x - y, [(N, 1), (2,)]),
    Case("AddN", lambda x, y: tf.add_n([x, y, x]), [(N, 3), (N, 3)]),
    Case("BiasAdd", tf.nn.bias_add, [(N, 2, 33), (33,)], FLOATS),
    Case("SelectV2 Less LogicalOr", lambda x, y: tf.where((x < y) | (y < 0), x, y), [(N, 21), (21,)]),
    Case("Cast", lambda x: [tf.cast(x, to) for to in ("bool", "int8", "int64", "float16")], [(N, 21)]),
    Case("FloorDiv FloorMod", lambda x, i: [x // i, x % i, x // -3], [(N, 9), Labels((9,), 1, 5)], ("int32",)),
    Case("Pow", lambda x, i: [x**i, x**3], [(N, 9), Labels((9,), 0, 5)], ("int32",)),
    Case("Relu", with_gradients(ipu.relu), [(N, 21)], FLOATS),
    Case("Pow", with_gradients(lambda x, y: ipu.pow(x * x + 1, y)), [(N, 5), (5,)], ("float64",), exact=False),
]


@every_variant(CASES)
def test_matches_eager_tensorflow(case, dtype, known):
    check(case, dtype, known)


@pytest.mark.parametrize("dtype", FLOATS)
def test_arithmetic_is_equal_bit_for_bit(dtype):
    x, y = real_numbers((301, 333), dtype), real_numbers((333,), dtype, seed=1)
    optimized = Optimized(chain)
    assert bits(optimized(x, y)) == bits(chain(x, y))
    assert (len(optimized.report.kernels), optimized.fallbacks) == (1, 0)


@pytest.mark.parametrize("shapes", [[(1, 3), (4, 3)], [(4, 3), (1, 3)], [(0, 3), (0, 3)], [(0, 3), (1, 3)]])
def test_an_unknown_size_may_turn_out_to_broadcast_or_to_be_empty(shapes):
    optimized = Optimized(with_gradients(chain), [tf.TensorSpec([None, 3])] * 2)
    arguments = [real_numbers(shape, seed=i) for i, shape in enumerate(shapes)]
    assert_same(optimized(*arguments), with_gradients(chain)(*arguments), 1e-6)
    assert optimized.fallbacks > 0
    optimized(tf.ones([2, 3]), tf.ones([2, 3]))
    assert optimized.fallbacks == 0


def test_constants_keep_every_bit():
    def fn(x, i):
        return (x * tf.constant([-0.0])) * 1.0, (i + tf.constant([2**62 + 1], "int64")) // (2**53 + 1)

    arguments = whole_numbers((9,)), whole_numbers((9,), "int64")
    optimized = Optimized(fn)
    assert bits(optimized(*arguments)) == bits(fn(*arguments))
    assert {"Mul", "FloorDiv"} <= optimized.fused_ops


def test_results_too_large_for_the_cache():
    def fn(x):
        return x * 2 + 1, x * x

    optimized, x = Optimized(fn), real_numbers((3_500_003,))
    assert bits(optimized(x)) == bits(fn(x))
    assert ("nontemporal" in optimized.report.kernels[0].source) == target.host().is_x86
