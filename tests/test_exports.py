"""What is stored holds stock ops only, and runs without the package."""

from __future__ import annotations

import functools
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import tf_ipu_ops as ipu
from tf_ipu_ops import compat, ops
from tf_ipu_ops.compat import keras
from tf_ipu_ops.custom_ops.cpu import runtime

pytestmark = pytest.mark.skipif(not compat.KERAS_3, reason="These use Keras 3's exports.")

# The zero row meets zero biases, where differentiating the stock forms would give NaN or the wrong side's slope.
X = np.concatenate([np.zeros((1, 4)), np.random.default_rng(0).normal(size=(4095, 4))]).astype("float32")

WITHOUT_THE_PACKAGE = """
import pathlib, sys
import numpy as np, tensorflow as tf

for folder in pathlib.Path(sys.argv[1]).iterdir():
    x, results = tf.constant(np.load(folder / "x.npy")), {}
    for name in ("exported", "saved"):
        loaded = tf.saved_model.load(str(folder / name))
        with tf.GradientTape() as tape:
            tape.watch(x)
            results[name] = y = loaded.serve(x)
        results[name + " gradient"] = tape.gradient(y, x)
        (results[name + " signature"],) = loaded.signatures["serving_default"](x).values()
    frozen = tf.compat.v1.GraphDef.FromString((folder / "frozen.pb").read_bytes())
    results["frozen"] = tf.function(lambda x: tf.import_graph_def(frozen, {"x": x}, ["Identity:0"])[0])(x)
    interpreter = tf.lite.Interpreter(str(folder / "model.tflite"))
    (results["lite"],) = interpreter.get_signature_runner()(x=x.numpy()).values()
    np.savez(folder / "results.npz", **results)
assert "tf_ipu_ops" not in sys.modules
"""


def op_types(graph_def):
    functions = graph_def.library.function
    return {node.op for node in [*graph_def.node, *(node for function in functions for node in function.node_def)]}


def saved_op_types(folder):
    return op_types(
        saved_model_pb2.SavedModel.FromString((folder / "saved_model.pb").read_bytes()).meta_graphs[0].graph_def
    )


def gradient(function, x):
    x = tf.convert_to_tensor(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    return tape.gradient(y, x)


def make_model():
    keras.utils.set_random_seed(0)
    bent = ipu.layers.Elementwise(lambda x: x + ipu.pow(x * x, 0.0) + ipu.softsign(x))
    layers = [keras.layers.Dense(8, ipu.softplus), bent, ipu.layers.Gelu(), ipu.layers.PReLU(), keras.layers.Dense(2)]
    return keras.Sequential([keras.Input((4,)), *layers, keras.layers.Activation("tanh"), ipu.layers.Pow(2.0)])


def export_every_way(model, folder):
    folder.mkdir()
    np.save(folder / "x.npy", X)
    module = tf.Module()
    module.weights = [variable.value for variable in model.variables]
    module.serve = tf.function(lambda x: model(x), input_signature=[tf.TensorSpec([None, 4], name="x")])
    module.serve(X)
    model.predict(X, batch_size=len(X), verbose=0)

    model.export(folder / "exported", verbose=False)
    tf.saved_model.save(module, str(folder / "saved"), signatures=module.serve)
    frozen = convert_variables_to_constants_v2(module.serve.get_concrete_function()).graph.as_graph_def()
    (folder / "frozen.pb").write_bytes(frozen.SerializeToString())
    (folder / "model.tflite").write_bytes(tf.lite.TFLiteConverter.from_saved_model(str(folder / "saved")).convert())
    return op_types(frozen) | saved_op_types(folder / "exported") | saved_op_types(folder / "saved")


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    model, folder = make_model(), tmp_path_factory.mktemp("exports")
    types = export_every_way(model, folder / "off")
    ipu.enable()
    try:
        types |= export_every_way(make_model(), folder / "on")
    finally:
        ipu.disable()
    return model, folder, types


def test_exports_hold_stock_ops_only(exports):
    *_, types = exports
    assert "MatMul" in types
    assert not [name for name in types if "Ipu" in name]


def test_exports_run_without_the_package(exports):
    model, folder, _ = exports
    subprocess.run([sys.executable, "-c", WITHOUT_THE_PACKAGE, str(folder)], check=True, timeout=300)
    value, slope = model(X), gradient(model, X)
    for state in ("off", "on"):
        results = np.load(folder / state / "results.npz")
        assert len(results) == 8
        for name, result in results.items():
            np.testing.assert_allclose(result, slope if "gradient" in name else value, 1e-3, 1e-5, err_msg=name)


@pytest.mark.skipif(not runtime.available(), reason="Needs the CPU back end.")
def test_a_loaded_export_gets_the_pass_again(exports):
    model, folder, _ = exports
    loaded = tf.saved_model.load(str(folder / "off" / "exported"))
    earlier = ipu.reports()
    ipu.enable()
    try:
        y = loaded.serve(X)
    finally:
        ipu.disable()
    assert any(report.kernels for report in ipu.reports() if all(report is not seen for seen in earlier))
    np.testing.assert_allclose(y, model(X), 1e-4, 1e-6)


def test_a_loaded_export_has_second_derivatives(exports):
    model, folder, _ = exports
    loaded = tf.saved_model.load(str(folder / "off" / "saved"))
    curvatures = [gradient(functools.partial(gradient, f), X[1:9]) for f in (loaded.serve, model)]
    np.testing.assert_allclose(*curvatures, 1e-3, 1e-5)


def test_a_loop_and_a_gradient_can_be_exported(tmp_path):
    model = keras.Sequential([keras.Input((3, 4)), keras.layers.SimpleRNN(2, ipu.softsign)])
    module = tf.Module()
    module.weights = [variable.value for variable in model.variables]
    signature = [tf.TensorSpec([None, 3, 4])]
    module.value = tf.function(lambda x: model(x), input_signature=signature)
    module.slope = tf.function(lambda x: gradient(model, x), input_signature=signature)
    tf.saved_model.save(module, str(tmp_path))
    loaded, x = tf.saved_model.load(str(tmp_path)), X[:6].reshape(2, 3, 4)
    np.testing.assert_allclose(loaded.slope(x), gradient(model, x), 1e-4, 1e-6)
    np.testing.assert_allclose(gradient(loaded.value, x), gradient(model, x), 1e-4, 1e-6)


# TFLite has no builtin for these, so TensorFlow's own versions need its Flex delegate too.
NOT_IN_TFLITE = {"tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "erf", "erfc"}


def test_ops_convert_to_tflite_builtins():
    chosen = [op for op in dict.fromkeys(ops.FUNCTIONS.values()) if op.python_name not in NOT_IN_TFLITE]

    @tf.function(input_signature=[tf.TensorSpec([2, 64])], autograph=False)
    def everything(operands):
        return tf.stack([getattr(ipu, op.python_name)(*tf.unstack(operands)[: op.arity]) for op in chosen])

    converter = tf.lite.TFLiteConverter.from_concrete_functions([everything.get_concrete_function()], everything)
    interpreter = tf.lite.Interpreter(model_content=converter.convert())
    operands = np.random.default_rng(0).uniform(-4, 4, (2, 64)).astype("float32")
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], operands)
    interpreter.invoke()
    results = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
    for op, got, expected in zip(chosen, results, everything(operands).numpy()):
        real = ~np.isnan(expected)  # TFLite's kernels assume that there is no NaN.
        np.testing.assert_allclose(got[real], expected[real], 1e-4, 1e-6, err_msg=op.name)
