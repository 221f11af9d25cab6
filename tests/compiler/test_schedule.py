"""What the schedule saves. That its results are right is tested through the pass."""

from __future__ import annotations

import pytest
import tensorflow as tf

from tests.grappler.harness import Optimized, needs_the_pass, real_numbers
from tf_ipu_ops import compiler
from tf_ipu_ops.compiler import jit, machine
from tf_ipu_ops.compiler.schedule import rows
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.builder import Builder
from tf_ipu_ops.ir.formula import apply

n = sizes.symbol(0)
SHAPE = (4096, 96)


def scheduled(builder, outputs, assigned=()):
    kernel = builder.finish(outputs, dict(assigned))
    (own,) = compiler.compile(kernel, machine.host(threads=2)).schedules
    return kernel, own.phases, own.memory


def stored(memory):
    """The buffers of the full size that reach memory."""
    return [buffer for buffer in memory.first if buffer.size == sizes.product(SHAPE)]


@pytest.mark.parametrize(
    ("a", "b", "shared"), [((6, 4), (2, 9), (2, 3)), ((n * 6,), (n, 4), (n, 2)), ((2, 3), (3, 2), ()), ((4,), (), ())]
)
def test_common_rows(a, b, shared):
    assert rows.common(a, b) == rows.common(b, a) == shared


def test_a_chain_is_one_loop():
    b = Builder()
    x, bias = b.argument("float32", SHAPE), b.argument("float32", SHAPE[1:])
    _, (phase,), memory = scheduled(b, [b.map(lambda u, v: u * v, b.map(lambda u, v: u + v, x, bias), x)])
    assert (len(phase.steps), len(stored(memory))) == (1, 1)


@pytest.mark.parametrize(("cheap", "count"), [(True, 1), (False, 2)])
def test_a_cheap_value_is_recomputed_and_a_dear_one_is_stored(cheap, count):
    b = Builder()
    y = b.argument("float32", SHAPE)
    for _ in range(1 if cheap else 8):
        y = b.map(lambda v: v * v if cheap else apply("sin", v), y)
    _, _, memory = scheduled(b, [b.map(lambda v, total: v / total, y, b.sum(y, [0]))])
    assert len(stored(memory)) == count


@pytest.mark.parametrize("reversed_", [False, True])
def test_a_variable_is_updated_in_place_unless_it_is_read_out_of_order(reversed_):
    b = Builder()
    v, x = b.argument("float32", SHAPE, variable=True), b.argument("float32", SHAPE)
    old = v.slice(0, SHAPE[0] - 1, SHAPE[0], -1) if reversed_ else v
    kernel, _, memory = scheduled(b, [], {v.buffer: b.map(lambda p, q: p - q, old, x)})
    assert memory.targets.get(v.buffer, []) == ([] if reversed_ else [kernel.assigned[v.buffer]])


def layer_norm(x):
    centred = x - tf.reduce_mean(x, -1, keepdims=True)
    return centred * tf.math.rsqrt(tf.reduce_mean(centred * centred, -1, keepdims=True) + 1e-3)


@needs_the_pass
@pytest.mark.parametrize("fn", [layer_norm, tf.nn.softmax])
def test_a_row_wise_op_is_one_phase_for_every_batch_size(fn):
    optimized = Optimized(fn, [tf.TensorSpec([None, 96])])
    optimized(real_numbers((8, 96)))
    assert [kernel.phases for kernel in optimized.report.kernels] == [1]
    report, loaded = optimized.report, vars(jit.counters).copy()
    for batch in (1, 77, 4096):
        optimized(real_numbers((batch, 96)))
        assert optimized.fallbacks == 0
    assert optimized.report is report and vars(jit.counters) == loaded


@needs_the_pass
def test_a_new_trace_for_another_batch_size_has_the_same_code():
    def sources(batch):
        optimized = Optimized(layer_norm)
        optimized(real_numbers((batch, 96)))
        return [kernel.sources for kernel in optimized.report.kernels]

    assert sources(64) == sources(200) != []
