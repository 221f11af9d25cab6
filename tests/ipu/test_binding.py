"""When an op becomes a Poplar call, and what its gradient keeps. These use Graphcore's strategy, without the pass."""

from __future__ import annotations

import numpy as np
import pytest
import tensorflow as tf

import tf_ipu_ops

X = np.float32([[0.5, 1.5, 2], [0.25, 3, 4]])


def symbols(calls):
    return [call.get_attr("op_name").decode() for call in calls]


def op_types(graph_def):
    return {node.op for nodes in (graph_def.node, *(f.node_def for f in graph_def.library.function)) for node in nodes}


def source(tensor):
    """What `tensor` is a copy of."""
    while tensor.op.type in ("Identity", "IdentityN"):
        tensor = tensor.op.inputs[tensor.value_index]
    return tensor


@pytest.mark.parametrize(("name", "kept"), [("relu", "y"), ("tanh", "y"), ("softsign", "x"), ("reciprocal", "x")])
def test_a_gradient_reads_one_forward_tensor(run, name, kept):
    _, (forward, backward) = run(lambda x: tf.gradients(getattr(tf_ipu_ops, name)(x), x), X)
    _, read = map(source, backward.inputs)
    assert read is (forward.outputs[0] if kept == "y" else source(forward.inputs[0]))


@pytest.mark.parametrize("shapes", [((2, 3), ()), ((3,), (2, 3)), ((2, 1), (1, 3)), ((3,), (1, 1)), ((), ())])
def test_broadcasts_are_undone_to_second_order(run, shapes):
    def derivatives(power, x, y):
        with tf.GradientTape() as outer:
            outer.watch([x, y])
            with tf.GradientTape() as inner:
                inner.watch([x, y])
                z = power(x, y)
            first = inner.gradient(z, [x, y])
        return [z, *first, *outer.gradient(first, [x, y])]

    arrays = [np.random.default_rng(i).uniform(1, 2, shape).astype(np.float32) for i, shape in enumerate(shapes)]
    actual, calls = run(lambda x, y: derivatives(tf_ipu_ops.pow, x, y), *arrays)
    assert len(calls) > 3
    for ours, stock in zip(actual, derivatives(tf.pow, *map(tf.constant, arrays))):
        assert ours.shape == stock.shape
        np.testing.assert_allclose(ours, stock, rtol=1e-5)


def test_forward_mode_and_jacobians(run):
    def both(x):
        with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as forward, tf.GradientTape() as tape:
            tape.watch(x)
            y = tf_ipu_ops.softsign(x)
        return forward.jvp(y), tape.jacobian(y, x)

    (tangent, jacobian), _ = run(both, X[0])
    np.testing.assert_allclose(tangent, (1 + X[0]) ** -2, rtol=1e-5)
    np.testing.assert_allclose(jacobian, np.diag((1 + X[0]) ** -2), rtol=1e-5)


def test_gradient_through_a_loop(run):
    def gradient(softsign, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            _, y = tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, softsign(y)), (0, x), maximum_iterations=3)
        return tape.gradient(y, x)

    actual, _ = run(lambda x: gradient(tf_ipu_ops.softsign, x), X)
    np.testing.assert_allclose(actual, gradient(tf.nn.softsign, tf.constant(X)), rtol=1e-5)


@pytest.mark.parametrize("dtype", [tf.float64, tf.bfloat16, tf.int64, tf.int8])
def test_a_dtype_that_the_ipu_lacks_gives_stock_ops(ipu, dtype):
    @tf.function
    def placed(x):
        with tf.device("/device:IPU:0"):
            return tf_ipu_ops.relu(x)

    assert "IpuUserOp" in op_types(placed.get_concrete_function(tf.TensorSpec([3])).graph.as_graph_def())
    assert "IpuUserOp" not in op_types(placed.get_concrete_function(tf.TensorSpec([3], dtype)).graph.as_graph_def())


def test_a_shape_that_is_not_static_gives_stock_ops(graphcore_strategy):
    softsign = tf.function(tf_ipu_ops.softsign, input_signature=[tf.TensorSpec([None, 3])], jit_compile=True)
    np.testing.assert_allclose(graphcore_strategy.run(softsign, [tf.constant(X)]), X / (1 + X), rtol=1e-5)


def test_an_empty_tensor_gives_stock_ops(run):
    y, calls = run(tf_ipu_ops.tanh, X[:0])
    assert (y.shape, calls) == ((0, 3), [])


def test_a_value_that_xla_needs_for_a_shape_gives_stock_ops(run):
    def square(x):
        side = tf.cast(tf_ipu_ops.sqrt(tf.cast(tf.size(x), tf.float32) + 0.5), tf.int32)
        return tf.reshape(x, [side, side])

    y, calls = run(square, np.ones(9, np.float32))
    assert (y.shape, calls) == ((3, 3), [])


def test_the_host_never_gets_the_ipus_trace(graphcore_strategy):
    function = tf.function(lambda x: tf_ipu_ops.softsign(x))
    x = tf.constant(X)
    on_ipu = graphcore_strategy.run(function, [x])
    np.testing.assert_allclose(function(x), on_ipu, rtol=1e-5)
    with graphcore_strategy.scope():
        np.testing.assert_allclose(function(x), on_ipu, rtol=1e-5)
        np.testing.assert_allclose(tf_ipu_ops.softsign(x), on_ipu, rtol=1e-5)


def test_ops_that_are_sent_to_the_host_are_stock(run):
    def mixed(x):
        with tf.device("/device:CPU:0"):
            x = tf_ipu_ops.softsign(x)
        return tf_ipu_ops.tanh(x)

    assert symbols(run(mixed, X)[1]) == ["IpuOpsTanh"]


def test_a_saved_model_holds_stock_ops(graphcore_strategy, tmp_path):
    module = tf.Module()
    module.f = tf.function(lambda x: tf_ipu_ops.softsign(x), input_signature=[tf.TensorSpec(X.shape)])
    graphcore_strategy.run(module.f, [tf.constant(X)])
    tf.saved_model.save(module, str(tmp_path))
    assert b"IpuUserOp" not in (tmp_path / "saved_model.pb").read_bytes()
    np.testing.assert_allclose(tf.saved_model.load(str(tmp_path)).f(X), X / (1 + X), rtol=1e-5)
