"""IPUStrategy on the host."""

from __future__ import annotations

import numpy as np
import pytest
import tensorflow as tf

import tf_ipu_ops as ipu
from tf_ipu_ops import compat
from tf_ipu_ops.compat import keras
from tf_ipu_ops.custom_ops.cpu import runtime

pytestmark = pytest.mark.skipif(bool(compat.graphcore()), reason="Graphcore's strategy takes over.")
needs_back_end = pytest.mark.skipif(not runtime.available(), reason="Needs the CPU back end.")

X = np.random.default_rng(0).normal(size=(4096, 16)).astype("float32")


def gets_the_pass(call):
    earlier = ipu.reports()
    call()
    return any(report.kernels for report in ipu.reports() if all(report is not seen for seen in earlier))


def stock_chain():
    return tf.function(lambda x: tf.tanh(x * x + 1) * x)


def stock_model():
    def dense(units):
        return keras.layers.Dense(units, kernel_initializer=keras.initializers.GlorotNormal(units))

    gate = keras.layers.Activation(lambda x: tf.tanh(x * x + 1) * x)
    model = keras.Sequential([keras.Input((16,)), dense(32), gate, dense(1)])
    model.compile(keras.optimizers.Adam(), "mse", metrics=["mae"])
    return model


@needs_back_end
def test_scope_and_run_apply_the_pass_and_nothing_else_gets_it():
    strategy, x = ipu.IPUStrategy(), tf.constant(X)
    with strategy.scope():
        assert tf.distribute.get_strategy() is strategy
        assert gets_the_pass(lambda: stock_chain()(x))
    assert gets_the_pass(lambda: strategy.run(stock_chain(), (x,)))
    assert gets_the_pass(lambda: tf.function(lambda x: strategy.run(stock_chain(), (x,)))(x))
    assert not gets_the_pass(lambda: stock_chain()(x))


@needs_back_end
def test_options_reach_the_pass():
    assert not gets_the_pass(lambda: ipu.IPUStrategy(fuse=False).run(stock_chain(), (tf.constant(X),)))


@needs_back_end
def test_a_model_built_in_the_scope_keeps_the_pass_outside_it():
    with ipu.IPUStrategy().scope():
        model = stock_model()
    assert gets_the_pass(lambda: model.fit(X, X[:, 0], batch_size=2048, verbose=0))
    assert gets_the_pass(lambda: model.evaluate(X, X[:, 0], batch_size=2048, verbose=0))
    assert gets_the_pass(lambda: model.predict(X, batch_size=2048, verbose=0))


def test_training_reaches_the_weights_that_it_does_without_the_strategy(tmp_path):
    with ipu.IPUStrategy().scope():
        model = stock_model()
    plain = stock_model()
    for each in (model, plain):
        each.fit(X, X[:, 0], batch_size=1000, shuffle=False, verbose=0)
    for ours, expected in zip(model.get_weights(), plain.get_weights()):
        np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-6)

    variable = model.weights[0].value if compat.KERAS_3 else model.weights[0]
    module = tf.Module()
    module.variable, module.read = variable, tf.function(lambda: variable + 0, input_signature=[])
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    np.testing.assert_array_equal(loaded.read(), variable)


def test_a_custom_loop():
    strategy = ipu.IPUStrategy()
    with strategy.scope():
        total = tf.Variable(0.0)
    dataset = tf.data.Dataset.from_tensor_slices([-1.0, 2.0, 3.0, 4.0]).batch(2)

    @tf.function
    def step(batch):
        total.assign_add(tf.reduce_sum(ipu.relu(batch)))
        return batch

    batches = strategy.experimental_distribute_dataset(dataset)
    sums = [strategy.reduce("SUM", strategy.run(step, (batch,)), axis=0) for batch in batches]
    assert (total.numpy(), sums, strategy.num_replicas_in_sync) == (9, [1, 7], 1)


def test_require_ipu_says_what_is_missing():
    with pytest.raises(RuntimeError, match="needs Graphcore's TensorFlow"):
        ipu.IPUStrategy(require_ipu=True)


def test_an_unknown_option_is_an_error():
    with pytest.raises((TypeError, ValueError), match="fuze"):
        ipu.IPUStrategy(fuze=True)
