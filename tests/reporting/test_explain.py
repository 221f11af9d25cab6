from __future__ import annotations

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.small_model import small_model
from tf_ipu_ops import grappler
from tf_ipu_ops.custom_ops.cpu import runtime
from tf_ipu_ops.reporting.explain import as_call, explain
from tf_ipu_ops.reporting.report import reports

X, Y = np.ones((64, 16), "float32"), np.zeros(64, "int32")


def fused_layers(report) -> set[str]:
    layers = report.layers()
    return {str(layers[name]) for kernel in report.kernels for name, _ in kernel.members}


def chain(x):
    return tf.tanh(x * x) + x


@pytest.mark.parametrize("argument", [X, tf.constant(X), tf.TensorSpec((None, 16))], ids=["array", "tensor", "spec"])
def test_function(argument):
    report = explain(chain, argument)
    (kernel,) = report.kernels
    assert report.title == "chain"
    assert {op for _, op in kernel.members} >= {"Mul", "Tanh", "AddV2"}
    assert "define void @stage" in kernel.source


def test_input_signature_stands_in_for_arguments():
    assert explain(tf.function(chain, input_signature=[tf.TensorSpec((None, 500))])).kernels


def test_options_apply():
    assert not explain(chain, X, fuse=False).kernels


@pytest.mark.parametrize("args", [(), (X,)], ids=["declared", "given"])
def test_model_inference(args):
    report = explain(small_model(), *args)
    assert report.title == "small"
    assert fused_layers(report) - {""} == {"hidden", "head"}


def test_training_step_changes_no_variable():
    model = small_model()
    model.compile(keras.optimizers.Adam(name="adam"), "sparse_categorical_crossentropy")
    weights = model.get_weights()
    report = explain(model, X, Y)
    assert fused_layers(report) >= {"hidden", "hidden gradient"}
    assert model.optimizer.iterations.numpy() == 0
    np.testing.assert_equal(model.get_weights(), weights)
    model.train_on_batch(X, Y)
    assert model.optimizer.iterations.numpy() == 1


def test_model_with_named_inputs_of_two_types():
    ids, dense = keras.Input((None,), dtype="int32", name="ids"), keras.Input((8,), name="dense")
    pooled = keras.layers.GlobalAveragePooling1D()(keras.layers.Embedding(10, 8)(ids))
    model = keras.Model({"ids": ids, "dense": dense}, keras.layers.Dense(8, "tanh", name="mix")(pooled * dense))
    (inputs,) = as_call(model, batch=5).args
    assert {name: tuple(x.shape) for name, x in inputs.items()} == {"ids": (5, 32), "dense": (5, 8)}
    assert "mix" in fused_layers(explain(model))


def test_keras_file(tmp_path):
    small_model().save(tmp_path / "small.keras")
    assert fused_layers(explain(tmp_path / "small.keras")) >= {"hidden", "head"}


def test_keras_file_with_a_layer_that_this_process_lacks(tmp_path):
    class Private(keras.layers.Dense):
        pass

    keras.Sequential([keras.Input((4,)), Private(3)]).save(tmp_path / "private.keras")
    with pytest.raises(ValueError, match=r"(?s)Could not locate class 'Private'.*model\.export"):
        explain(tmp_path / "private.keras")


def test_export(tmp_path):
    small_model().export(str(tmp_path), verbose=False)
    loaded = tf.saved_model.load(str(tmp_path))
    for args in ([str(tmp_path)], [tmp_path, X.astype("float64")], [loaded, {"features": X}]):
        assert fused_layers(explain(*args)) >= {"hidden", "head"}
    with pytest.raises(ValueError, match=r"needs the inputs \['features'\].*\['x'\]"):
        explain(loaded, {"x": X})


@pytest.mark.parametrize(
    ("make_args", "error", "message"),
    [
        (lambda folder: [3], TypeError, "Received: 3"),
        (lambda folder: [folder / "absent"], FileNotFoundError, "absent"),
        (lambda folder: [folder], ValueError, "saved_model.pb"),
        (lambda folder: [small_model(), X, Y], ValueError, "not compiled"),
        (lambda folder: [keras.Sequential([keras.layers.Dense(1)])], ValueError, "example input"),
        (lambda folder: [chain, tf.TensorSpec(None)], ValueError, "unknown rank"),
    ],
)
def test_bad_input(tmp_path, make_args, error, message):
    with pytest.raises(error, match=message):
        explain(*make_args(tmp_path))


def test_says_why_when_the_back_end_is_off(monkeypatch):
    monkeypatch.setattr(grappler.control, "_start", lambda: False)
    monkeypatch.setattr(runtime, "unavailable_reason", lambda: "No compiler.")
    assert str(explain(chain, X)) == "chain: unchanged. No compiler."


def test_reports_cover_functions_that_a_library_hides():
    with grappler.enabled():
        small_model().predict_on_batch(X)
    assert fused_layers(reports()[-1]) >= {"hidden", "head"}


def test_a_call_that_xla_compiles_is_declined_with_that_reason():
    report = explain(tf.function(lambda x: tf.tanh(x) * x, jit_compile=True), tf.ones(8))
    assert not report.kernels
    assert ["jit_compile=True" in refusal.reason for refusal in report.declined] == [True]
