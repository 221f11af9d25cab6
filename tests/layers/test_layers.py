"""The Keras contract. These run on Keras 3, Keras 2.6 and tf_keras."""

from __future__ import annotations

import inspect
import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tf_ipu_ops as ipu
from tf_ipu_ops import compat, ops
from tf_ipu_ops.compat import keras

OPS = list(dict.fromkeys(ops.FUNCTIONS.values()))
X = np.random.default_rng(0).uniform(-2, 2, (8, 4)).astype("float32")
SUFFIX = ".keras" if compat.TF_VERSION > (2, 12) else ".h5"


@ipu.elementwise
def snake(x, frequency=1.0):
    return x + ipu.pow(ipu.tanh(frequency * x), 2.0) / frequency


@ipu.elementwise(gradient=lambda dy, y: (dy, dy * y))
def steered(x, y):
    return x * y


def model_with_everything():
    inputs = keras.Input((4,))
    x = keras.layers.Dense(4, ipu.softsign)(inputs)
    x = ipu.layers.PReLU(keras.initializers.Constant(0.25))(x)
    x = ipu.layers.Elementwise(snake, {"frequency": 2.0})(keras.layers.Dense(4, snake)(x))
    x = ipu.layers.Pow()([ipu.layers.Relu(max_value=3.0)(x), ipu.layers.Softplus()(inputs)])
    x = ipu.layers.Elementwise(steered)([ipu.layers.Pow(exponent=2.0)(x), ipu.gelu(inputs, approximate=True)])
    return keras.Model(inputs, keras.layers.Dense(1)(ipu.layers.Elementwise(lambda x: x / (2 + abs(x)))(x)))


def value_and_gradient(model):
    x = tf.constant(X)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = model(x)
    return np.concatenate([y, tape.gradient(y, x)], axis=1)


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_every_op_has_a_layer_that_survives_its_config(op):
    cls = getattr(ipu.layers, op.name)
    parameters = {name: not value if isinstance(value, bool) else 0.75 for name, value in op.parameters.items()}
    if "min_value" in parameters:
        parameters["min_value"] = -0.5
    layer = keras.layers.deserialize(json.loads(json.dumps(keras.layers.serialize(cls(name="it", **parameters)))))
    assert (type(layer), layer.name) == (cls, "it")
    assert {name: getattr(layer, name) for name in parameters} == parameters

    operands = [tf.constant(X + i) for i in range(op.arity)]
    expected = getattr(ipu, op.python_name)(*operands, **parameters)
    np.testing.assert_array_equal(layer(operands if op.arity > 1 else operands[0]), expected)
    assert tuple(layer.compute_output_shape([(None, 4)] * op.arity if op.arity > 1 else (None, 4))) == (None, 4)


def test_layers_have_real_signatures():
    assert list(inspect.signature(ipu.layers.Pow.__init__).parameters) == ["self", "exponent", "kwargs"]
    assert ipu.layers.Relu(0.5).get_config()["negative_slope"] == 0.5


def test_pow_takes_its_exponent_either_way():
    x = tf.constant([[2.0, 3.0]])
    np.testing.assert_allclose(ipu.layers.Pow(exponent=[3, 2])(x), [[8, 9]])
    np.testing.assert_allclose(ipu.layers.Pow()([x, x]), [[4, 27]], rtol=1e-6)
    assert tuple(ipu.layers.Pow()([keras.Input((5, 1)), keras.Input((1, 3))]).shape) == (None, 5, 3)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: ipu.layers.Pow()(tf.ones([2, 2])), ValueError, "Pow layer is called on a list of 2 .* received 1"),
        (lambda: ipu.layers.Relu()([keras.Input((2,))] * 2), ValueError, "Relu layer is called on one tensor"),
        (lambda: ipu.layers.Pow()([keras.Input((2,)), keras.Input((3,))]), ValueError, "Pow needs shapes that broad"),
        (lambda: ipu.layers.Tanh()(keras.Input((2,), dtype="int32")), TypeError, "Tanh takes .* received int32"),
        (lambda: ipu.layers.Pow(exponent=tf.Variable(2.0)), TypeError, "Pow layer takes numbers as constants"),
        (lambda: ipu.layers.Relu(max_value="six"), TypeError, "Relu: `max_value` must be a Python number"),
        (lambda: ipu.layers.Tanh(1.0), TypeError, "The Tanh layer has the arguments"),
        (lambda: ipu.layers.Elementwise(snake, constants={"z": 1}), TypeError, "Snake has the operands .* `z`"),
        (lambda: ipu.layers.PReLU()(keras.Input((None, 3))), ValueError, "PReLU needs a size for each axis"),
        (lambda: ipu.layers.PReLU(shared_axes=2)(keras.Input((3,))), ValueError, r"PReLU needs `shared_axes`.*\[2\]"),
    ],
)
def test_errors_name_the_layer(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_masks_pass_through_and_combine():
    first, second = (keras.layers.Embedding(5, 2, mask_zero=True)(tf.constant([ids])) for ids in ([1, 2, 0], [0, 2, 1]))
    for layer in (ipu.layers.Tanh(), ipu.layers.PReLU(), ipu.layers.Elementwise(snake)):
        np.testing.assert_array_equal(layer(first)._keras_mask, [[True, True, False]])
    np.testing.assert_array_equal(ipu.layers.Maximum()([first, second])._keras_mask, [[False, True, False]])


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_mixed_precision(half):
    policy = keras.mixed_precision.Policy(f"mixed_{half}")
    prelu = ipu.layers.PReLU(keras.initializers.Constant(0.5), dtype=policy)
    model = keras.Sequential([keras.Input((4,)), prelu, ipu.layers.Pow(2.0, dtype=policy)])
    with tf.GradientTape() as tape:
        y = model(tf.constant(X))
    assert y.dtype == tf.as_dtype(model.outputs[0].dtype) == half
    assert tape.gradient(y, prelu.alpha).dtype == "float32"
    np.testing.assert_allclose(tf.cast(y, "float32"), np.maximum(X, X / 2) ** 2, rtol=2e-2)


@pytest.mark.parametrize("shared_axes", [None, 1, [1, 2]])
def test_prelu_agrees_with_keras(shared_axes):
    x = tf.constant(X.reshape(2, 2, 4, 2))
    results = []
    for cls in (ipu.layers.PReLU, keras.layers.PReLU):
        layer = cls(keras.initializers.RandomNormal(seed=0), keras.regularizers.l2(), shared_axes=shared_axes)
        with tf.GradientTape() as tape:
            y = layer(x)
        results.append([y, tape.gradient(y, layer.alpha), layer.losses[0]])
    for ours, theirs in zip(*results):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)


def test_saving_and_cloning_need_no_custom_objects(tmp_path):
    model = model_with_everything()
    model.save(tmp_path / f"model{SUFFIX}")
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    for copy in (keras.models.load_model(tmp_path / f"model{SUFFIX}"), clone):
        np.testing.assert_array_equal(value_and_gradient(copy), value_and_gradient(model))


def test_an_activation_is_never_restored_as_the_keras_function_of_its_name():
    for function in (getattr(ipu, op.python_name) for op in OPS if op.arity == 1):
        config = json.loads(json.dumps(keras.layers.Dense(1, function).get_config()))
        assert keras.layers.Dense.from_config(config).activation is function
    np.testing.assert_array_equal(tf.function(ipu.relu)(X), np.maximum(X, 0))


def test_a_restored_formula_keeps_the_gradients_of_the_ops_it_calls():
    layer = ipu.layers.Elementwise(lambda x: ipu.pow(x, 1.0) + ipu.pow(x, 0.0) + ipu.softplus(x))
    restored = ipu.layers.Elementwise.from_config(json.loads(json.dumps(layer.get_config())))
    x = tf.Variable([0.0])
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            y = restored(x)
        slope = inner.gradient(y, x)
    np.testing.assert_allclose([slope, outer.gradient(slope, x)], [[1.5], [0.25]])


@pytest.mark.parametrize(
    "stored", [{}, {"function": "system", "parameters": {}}, {"name": "f", "arity": 1, "value": 0}]
)
def test_a_malformed_stored_formula_is_an_error(stored):
    with pytest.raises(ValueError, match="Malformed stored op"):
        ipu.layers.Elementwise.from_config({"function": stored})


@pytest.mark.skipif(compat.keras_version() < (3, 16), reason="Keras cannot read what its later releases wrote.")
def test_a_model_saved_by_version_0_1_still_opens():
    folder = Path(__file__).parent
    model = keras.models.load_model(folder / "version_0_1.keras")
    np.testing.assert_allclose(value_and_gradient(model), np.loadtxt(folder / "version_0_1.txt"), rtol=1e-4, atol=1e-6)


def test_predict_does_not_swallow_nan():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, ipu.relu)])
    assert np.isnan(model.predict(np.array([[np.nan]]), verbose=0))


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.steps = [keras.layers.Dense(8), ipu.layers.PReLU(), ipu.layers.Softsign(), keras.layers.Dense(1)]

    def call(self, x):
        for step in self.steps:
            x = step(x)
        return x


@pytest.mark.parametrize("options", [{}, {"jit_compile": True}, {"run_eagerly": True}], ids=str)
def test_fit(options):
    if "jit_compile" in options and compat.TF_VERSION < (2, 8):
        pytest.skip("This Keras has no jit_compile.")
    model = Subclassed()
    model.compile(keras.optimizers.SGD(0.05), "mse", **options)
    losses = model.fit(X, X[:, :1], batch_size=5, epochs=15, shuffle=False, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 2
