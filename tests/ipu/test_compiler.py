"""What Graphcore's compiler assumes of custom ops: layouts, the order of stateful ops, replicas, and pipelines."""

from __future__ import annotations

import numpy as np
import pytest
import tensorflow as tf

import tf_ipu_ops as ours
from tests.ipu.conftest import ON_STAND_IN, stand_in_only
from tests.ipu.passes import X, fused, optimized, reasons
from tests.ipu.standin import plugin
from tf_ipu_ops import addons

SOFTSIGN_OF_SQUARE = X * X / (1 + X * X)


@pytest.mark.parametrize("other", [X[0], X[0, 0], X[:, :1], X[:1, :1]], ids=lambda x: str(x.shape))
@pytest.mark.parametrize("op", [ours.prelu, ours.pow, ours.multiply])
def test_two_operands_of_unequal_shapes(run, op, other):
    np.testing.assert_allclose(run(op, X, other)[0], op(X, other), rtol=2e-5)
    np.testing.assert_allclose(run(op, other, X)[0], op(other, X), rtol=2e-5)
    report = optimized(lambda x, y: op(tf.cumsum(x), y), X, other)
    assert [choice.variant[-10:] for choice in report.inplace] == ["LhsInplace"]


def test_a_group_of_one_tensor_and_one_scalar():
    report = optimized(lambda x, y: tf.exp(tf.cumsum(x) * y), X, X[0, 0])
    assert (fused(report), len(report.inplace)) == ([["Mul", "Exp"]], 1)


@pytest.mark.parametrize("jit_compile", [None, True])
def test_stateful_readers(ipu, jit_compile):
    outfeed, total = ipu.ipu_outfeed_queue.IPUOutfeedQueue(), tf.Variable(np.zeros_like(X))

    @tf.function(jit_compile=jit_compile)
    def step(x):
        y = tf.debugging.check_numerics(ours.softsign(x * x), "")
        outfeed.enqueue(tf.exp(y) * y)
        total.assign_add(ours.softsign(y))
        return tf.debugging.check_numerics(tf.sin(y) * y, "")

    y = SOFTSIGN_OF_SQUARE
    np.testing.assert_allclose(ours.IPUStrategy().run(step, [tf.constant(X)]), np.sin(y) * y, rtol=2e-5)
    np.testing.assert_allclose(outfeed.dequeue(), [np.exp(y) * y], rtol=2e-5)
    np.testing.assert_allclose(total, y / (1 + y), rtol=2e-5)
    assert len(ours.reports()[-1].kernels) == 4


def test_ops_fuse_with_stock_ones_in_an_outlined_function_and_its_gradient(ipu):
    @tf.function(jit_compile=True)
    def step(x):
        y = ipu.outlined_function(lambda x: ours.softsign(x * x) * 3)(x)
        return y, tf.gradients(y, x)[0]

    y, dx = ours.IPUStrategy().run(step, [tf.constant(X)])
    np.testing.assert_allclose(y, 3 * SOFTSIGN_OF_SQUARE, rtol=2e-5)
    np.testing.assert_allclose(dx, 6 * X / (1 + X * X) ** 2, rtol=2e-5)
    forward, backward, *_ = fused(ours.reports()[-1])
    assert (forward, backward[:2]) == (["Softsign", "Mul"], ["Mul", "SoftsignGrad"])


def train(strategy, kind, activation=ours.softsign, dtype="float32", **optimizer_arguments):
    """The weights after two epochs, with an update for every 32 rows."""
    layers, random = tf.keras.layers, np.random.default_rng(0)
    x = random.normal(size=(64, 8)).astype(dtype)
    data = tf.data.Dataset.from_tensor_slices((x, np.sin(x[:, :1]))).batch(32 if kind == "plain" else 8, True)
    with strategy.scope():
        model = tf.keras.Sequential([tf.keras.Input((8,), dtype=dtype)])
        for _ in range(2):
            model.add(layers.Dense(12, dtype=dtype))
            model.add(layers.Activation(lambda x: activation(x) * 1.5, dtype=dtype))
        model.add(layers.Dense(1, dtype=dtype))
        model.set_weights([random.normal(scale=0.4, size=w.shape) for w in model.get_weights()])
        options = {"gradient_accumulation_steps_per_replica": 4, "gradient_accumulation_reduction_method": "mean"}
        if kind == "pipelined":
            model.set_pipeline_stage_assignment([0, 0, 1, 1, 1])
            model.set_pipelining_options(**options)
        elif kind == "accumulated":
            model.set_gradient_accumulation_options(**options)
        adam = addons.load().optimizers.AdamIpuOptimizer(0.02, **optimizer_arguments)
        model.compile(adam, "mse", steps_per_execution=1 if kind == "plain" else 4)
        model.fit(data, epochs=2, shuffle=False, verbose=0)
    return np.concatenate([w.ravel() for w in model.get_weights()])


def fuses_adam(report):
    return any("Sqrt" in members for members in fused(report))


def test_ops_fuse_with_stock_ones_in_pipeline_stages(graphcore_strategy, configure):
    configure(auto_select_ipus=1 if ON_STAND_IN else 2)
    weights = train(ours.IPUStrategy(), "pipelined")
    groups = fused(ours.reports()[-1])
    assert groups.count(["Softsign", "Mul"]) == groups.count(["Mul", "SoftsignGrad"]) == 2
    configure(auto_select_ipus=1)
    np.testing.assert_allclose(weights, train(graphcore_strategy, "plain", tf.nn.softsign), rtol=1e-3, atol=1e-4)


def test_the_update_after_accumulation_is_left_to_graphcores_compiler():
    train(ours.IPUStrategy(), "accumulated")
    report = ours.reports()[-1]
    assert report.kernels
    assert not fuses_adam(report)
    assert "shards and offloads" in reasons(report)


def test_one_ipu_has_no_replicas_so_its_optimizer_is_fused():
    train(ours.IPUStrategy(), "plain")
    assert fuses_adam(ours.reports()[-1])


@stand_in_only
@pytest.mark.parametrize(
    ("kind", "dtype", "outlined"),
    [
        ("plain", "float16", False),
        ("plain", "float32", True),
        ("accumulated", "float32", False),
        ("pipelined", "float32", True),
    ],
)
def test_replicas_stay_identical_and_the_layers_are_still_fused(configure, kind, dtype, outlined):
    configure(auto_select_ipus=4)
    train(ours.IPUStrategy(), kind, ours.relu, dtype, outline_apply_gradients=outlined)
    report = ours.reports()[-1]
    assert not fuses_adam(report)
    assert sum("Relu" in members for members in fused(report)) == 2


@stand_in_only
@pytest.mark.parametrize("with_pass", [True, False])
@pytest.mark.parametrize("selection", [{"auto_select_ipus": 2}, {"select_ipus": 2}], ids=str)
def test_the_packages_ops_in_an_update_keep_replicas_identical(ipu, configure, selection, with_pass):
    configure(**selection)
    infeed, weights = ipu.ipu_infeed_queue.Infeed(tf.TensorSpec(X.shape)), tf.Variable(X)
    infeed.fill([X])

    @tf.function(jit_compile=True)
    def step():
        gradient = ipu.cross_replica_ops.cross_replica_sum(ours.tanh(next(infeed)))
        weights.assign_sub(ours.softsign(gradient))

    plugin.take_log()
    (ours.IPUStrategy() if with_pass else ipu.ipu_strategy.IPUStrategy()).run(step)
    np.testing.assert_allclose(weights, X - np.tanh(X) / (1 + np.tanh(X)), rtol=2e-5)
    assert [call.symbol[:10] for call in plugin.take_log()] == ["IpuOpsTanh"]


@stand_in_only
def test_a_value_that_a_loop_makes_identical_is_not_taken_for_differing(ipu, configure):
    configure(auto_select_ipus=2)
    infeed = ipu.ipu_infeed_queue.Infeed(tf.TensorSpec(X.shape))
    infeed.fill([X])

    @tf.function(jit_compile=True)
    def step():
        summed = own = next(infeed)
        for _ in tf.range(2):
            summed, own = ipu.cross_replica_ops.cross_replica_sum(ours.softsign(summed)), ours.reciprocal(own)
        return tf.cond(own[0, 0] > 0, lambda: ours.tanh(own), lambda: ours.sigmoid(summed))

    np.testing.assert_allclose(ours.IPUStrategy().run(step), np.tanh(X), rtol=2e-5)
    assert fused(ours.reports()[-1]) == [["Reciprocal"], ["Tanh"]]


@pytest.mark.parametrize("ipus", [1, pytest.param(2, marks=stand_in_only)])  # With two, the ops keep their stock form.
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("op", [ours.relu, ours.relu6])
def test_relu_passes_nan_on(configure, op, dtype, ipus):
    configure(auto_select_ipus=ipus)
    x = np.resize(dtype([np.nan, -1, 0, 2]), (1, 12))
    both = tf.function(lambda x: (op(x), op(tf.reduce_sum(x, 0))), jit_compile=True)
    for y in ours.IPUStrategy().run(both, [tf.constant(x)]):
        np.testing.assert_array_equal(np.ravel(y), np.maximum(x[0], 0))
    assert len(ours.reports()[-1].inplace) == (ipus == 1)


@stand_in_only
def test_fit_takes_gradients_as_graphcores_keras_does(graphcore_strategy, monkeypatch):
    class Overriding(tf.keras.Sequential):
        def train_step(self, data):
            return super().train_step(data)

    with graphcore_strategy.scope():
        model = Overriding([tf.keras.layers.Dense(1, input_shape=(6,))])
        model.compile("sgd", "mse")
        with pytest.raises(RuntimeError, match="overridden"):
            model.fit(tf.data.Dataset.from_tensors((X, X[:, :1])), verbose=0)
    monkeypatch.setattr(tf.keras.optimizers.Optimizer, "get_gradients", lambda *_: pytest.fail("get_gradients"))
    with pytest.raises(pytest.fail.Exception, match="get_gradients"):
        train(graphcore_strategy, "plain")
