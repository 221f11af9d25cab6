"""What depends on TensorFlow's and Keras's internals. `make test-versions` runs this on every supported release."""

from __future__ import annotations

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tf_ipu_ops as ipu
from tf_ipu_ops.custom_ops.cpu import runtime

MODELS = {
    "dense": lambda: [layers.Flatten(), layers.Dense(32, "gelu"), layers.LayerNormalization()],
    "convolutional": lambda: [
        layers.Reshape((6, 4, 2)),
        layers.Conv2D(8, 3, padding="same", use_bias=False),
        layers.BatchNormalization(),
        layers.DepthwiseConv2D(3, activation="tanh"),
        layers.GlobalAveragePooling2D(),
    ],
    "recurrent": lambda: [layers.LSTM(8)],
}


def train_and_predict(name):
    keras.utils.set_random_seed(0)
    x = np.random.default_rng(0).normal(size=(80, 6, 8)).astype("float32")
    model = keras.Sequential([keras.Input((6, 8)), *MODELS[name](), layers.Dense(3)])
    model.compile(keras.optimizers.SGD(0.1, 0.9), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(x, np.arange(80) % 3, epochs=2, shuffle=False, verbose=0)
    return model.predict(x, verbose=0)


def reports_since(earlier):
    old = {report.function for report in earlier}
    return [report for report in ipu.reports() if report.function not in old]


@pytest.mark.parametrize("name", MODELS)
def test_keras_trains_and_predicts_on_kernels(name):
    expected, earlier, fallbacks = train_and_predict(name), ipu.reports(), runtime.fallback_runs()
    with ipu.enabled():
        np.testing.assert_allclose(train_and_predict(name), expected, rtol=1e-3, atol=1e-4)
    fused = [{op for kernel in r.kernels for _, op in kernel.members} for r in reports_since(earlier)]
    assert sum("MatMul" in ops for ops in fused) >= 2  # Training and prediction.
    assert any(op.startswith("Assign") for ops in fused for op in ops)
    assert runtime.fallback_runs() == fallbacks


def test_loaded_export_gets_kernels(tmp_path):
    module = tf.Module()
    module.weight = tf.Variable(np.linspace(-1, 1, 64, dtype="float32").reshape(8, 8))
    module.serve = tf.function(lambda x: tf.tanh(x @ module.weight) + x, [tf.TensorSpec([None, 8])])
    tf.saved_model.save(module, str(tmp_path))
    x, earlier = tf.ones((100, 8)), ipu.reports()
    with ipu.enabled():
        loaded = tf.saved_model.load(str(tmp_path))
        y = loaded.serve(x)
    np.testing.assert_allclose(y, np.tanh(x.numpy() @ module.weight.numpy()) + 1, rtol=1e-5)
    assert any(report.kernels for report in reports_since(earlier))


def test_explain_runs_nothing_and_draws(tmp_path):
    total = tf.Variable(tf.zeros(1000))
    report = ipu.explain(lambda x: total.assign_add(tf.tanh(x) * x), tf.ones(1000))
    assert not total.numpy().any()
    report.draw(tmp_path / "step.svg")
    assert "kernel 0" in (tmp_path / "step.svg").read_text()


def test_clip_keeps_nan_under_xla():
    clipped = tf.function(lambda x: ipu.clip(x, 0.0, 6.0), jit_compile=True)(tf.constant([np.nan, -1, 7] * 32))
    np.testing.assert_array_equal(clipped, [np.nan, 0, 6] * 32)
