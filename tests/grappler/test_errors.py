"""Whatever raises or is reproducible without the pass is so with it, and the pass's own faults are harmless."""

from __future__ import annotations

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import config

import tf_ipu_ops as ipu
from tests.grappler.harness import Optimized, assert_same, bits, needs_the_pass, real_numbers, whole_numbers
from tf_ipu_ops.custom_ops.cpu import elementwise, runtime
from tf_ipu_ops.grappler import pipeline
from tf_ipu_ops.ops import TABLE

pytestmark = needs_the_pass
MATRIX = tf.TensorSpec([None, None])


@pytest.mark.parametrize(
    ("op", "good", "bad"),
    [
        (tf.add, (2, 3), (2, 4)),
        (ipu.pow, (2, 3), (3, 3)),
        (tf.matmul, (3, 2), (4, 2)),
        (lambda x, y: tf.broadcast_to(x, tf.shape(y)), (2, 3), (4, 2)),
        (lambda x, y: tf.stack([x, y]), (2, 3), (3, 2)),
    ],
)
def test_a_shape_error_names_the_users_op(op, good, bad):
    def fn(x, y):
        x = x * 2
        with tf.name_scope("culprit"):
            z = op(x, y)
        return z + 1

    optimized, x = Optimized(fn, [MATRIX, MATRIX]), tf.ones([2, 3])
    with pytest.raises(tf.errors.InvalidArgumentError, match="culprit/"):
        optimized(x, tf.ones(bad))
    assert optimized.fallbacks == 1
    assert_same(optimized(x, tf.ones(good)), fn(x, tf.ones(good)))
    assert optimized.fallbacks == 0


def cross_entropy(weights, labels):
    return tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(features=weights, labels=labels)[1]


@pytest.mark.parametrize("rows", [4, 20_000])
@pytest.mark.parametrize(
    ("gradient", "bad", "message"),
    [
        (cross_entropy, 5, "label value of 5"),
        (cross_entropy, -1, "label value of -1"),
        (lambda w, i: tf.math.unsorted_segment_sum(w, i, w.shape[0]), 20_000, "out of range"),
        (lambda w, i: tf.cast(7 // i, "float32")[:, None] * w, 0, "division by zero"),
        (lambda w, i: tf.cast(ipu.pow(2, i), "float32")[:, None] * w, -1, "negative"),
    ],
)
def test_a_bad_value_raises_and_changes_no_variable(gradient, bad, message, rows):
    weights, steps = tf.Variable(real_numbers((rows, 5))), tf.Variable(0.0)

    def step(labels):
        change = gradient(weights * 2, labels)
        weights.assign_sub(change * 0.5)
        return steps.assign_add(tf.reduce_max(change * 0) + 1)

    optimized, labels = Optimized(step), np.ones(rows, "int32")
    optimized(tf.constant(labels))
    assert ("AssignSubVariableOp" in optimized.fused_ops, optimized.fallbacks) == (True, 0)
    before, labels[-1] = bits([weights, steps]), bad
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        optimized(tf.constant(labels))
    assert bits([weights, steps]) == before


@pytest.mark.parametrize(
    "check",
    [
        lambda y: tf.debugging.assert_positive(y, message="my check"),
        lambda y: tf.debugging.Assert(tf.reduce_all(y > 0), ["my check"]),
        lambda y: tf.debugging.check_numerics(tf.math.log(y), "my check"),
    ],
)
def test_a_debugging_check_raises_before_what_waits_for_it(check):
    variable = tf.Variable(tf.zeros([8]))

    def fn(x):
        y = x * 2 + 1
        with tf.control_dependencies([check(y)]):
            return variable.assign_add(y * 3 - 1)

    optimized = Optimized(fn)
    optimized(tf.ones([8]))
    with pytest.raises(tf.errors.InvalidArgumentError, match="my check"):
        optimized(-tf.ones([8]))
    assert_same(variable.read_value(), tf.fill([8], 8.0))
    assert "AssignAddVariableOp" in optimized.fused_ops


def test_an_assertion_that_nothing_waits_for_still_runs():
    def fn(x):
        tf.debugging.assert_less(x * 2 + 1, 0.0, message="my check")
        return x * 3 + 1

    with pytest.raises(tf.errors.InvalidArgumentError, match="my check"):
        Optimized(fn)(tf.ones([8]))


def test_seeded_random_streams_are_the_same():
    def stream(wrap):
        tf.random.set_seed(7)
        generator = tf.random.Generator.from_seed(1)

        def fn(x):
            noise = tf.random.normal([64]) * 2 + tf.random.uniform([64], seed=3) - generator.uniform([64])
            return tf.nn.dropout(x * 2, 0.5) + noise

        function = wrap(fn)
        return function, [function(tf.ones([64])) for _ in range(3)]

    try:
        (optimized, actual), (_, expected) = stream(Optimized), stream(tf.function)
    finally:
        tf.random.set_seed(None)
    assert_same(actual, expected, 1e-6)
    assert len(set(bits(actual))) == 3
    assert optimized.report.kernels


def test_results_repeat_under_op_determinism():
    x, w = real_numbers((20_000, 24)), real_numbers((24, 8), seed=1)

    def fn(x, w):
        y = tf.tanh(x @ w)
        return tf.matmul(x, y, transpose_a=True), tf.reduce_sum(y)

    tf.config.experimental.enable_op_determinism()
    try:
        forms = Optimized(fn), Optimized(fn)
        assert len({tuple(bits(form(x, w))) for form in forms for _ in range(10)}) == 1
        with pytest.raises(RuntimeError, match="seed"):
            Optimized(lambda x: x * tf.random.normal([]))(x)
    finally:
        config.disable_op_determinism()
    assert "MatMul" in forms[0].fused_ops


def _raises(graph, options, report):
    raise ZeroDivisionError("planted")


def _breaks_the_graph(graph, options, report):
    next(node for node in graph if node.op == "IpuKernel").op = "NoSuchOp"


@pytest.mark.parametrize(
    ("step", "message"), [(_raises, "planted"), (_breaks_the_graph, "rejected the rewritten graph")]
)
def test_a_failing_pass_leaves_the_original_graph_and_one_warning(step, message, monkeypatch):
    monkeypatch.setattr(pipeline, "PASSES", (*pipeline.PASSES, step))
    optimized, x = Optimized(lambda x: ipu.relu(x * 2) + 1), whole_numbers((9,))
    with pytest.warns(ipu.PassFailedWarning, match=message) as caught:
        for _ in range(2):
            assert_same(optimized(x), tf.nn.relu(x * 2) + 1)
    assert [warning.category for warning in caught] == [ipu.PassFailedWarning]


DAMAGE = {
    "empty": lambda kernel: b"",
    "truncated": lambda kernel: kernel[:-8],
    "one bit": lambda kernel: bytes([kernel[0] ^ 1]) + kernel[1:],
    "noise": lambda kernel: np.random.default_rng(0).bytes(len(kernel)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_malformed_kernel_attribute_is_an_error(damage):
    kernel, x = elementwise.kernel_key(TABLE["Relu"].formula("float32"), None), tf.constant([-1.0, 2.0])
    region = {"Tout": [tf.float32], "shapes": [None], "original": b""}
    assert_same(runtime.library().IpuElementwise(inputs=[x], kernel=kernel), tf.constant([0.0, 2.0]))
    for op, attributes in ((runtime.library().IpuElementwise, {}), (runtime.library().IpuKernel, region)):
        with pytest.raises(tf.errors.InvalidArgumentError, match="`kernel` attribute is malformed"):
            op(inputs=[x], kernel=DAMAGE[damage](kernel), **attributes)


@pytest.mark.parametrize("inputs", [["float32", "float32"], ["float64"]])
def test_a_kernel_made_for_other_operands_is_an_error(inputs):
    kernel = elementwise.kernel_key(TABLE["Relu"].formula("float32"), None)
    with pytest.raises(tf.errors.InvalidArgumentError, match="made for other operands"):
        runtime.library().IpuElementwise(inputs=[tf.ones([2], dtype) for dtype in inputs], kernel=kernel)
