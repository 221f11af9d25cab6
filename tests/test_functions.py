"""What the public functions accept, and what they say when they refuse."""

from __future__ import annotations

import inspect
import pickle

import numpy as np
import pytest
import tensorflow as tf

import tf_ipu_ops as ipu
from tf_ipu_ops import compat, ops
from tf_ipu_ops.compat import keras

EAGER_AND_TRACED = pytest.mark.parametrize("mode", [lambda f: f, tf.function], ids=["eager", "traced"])
NOT_ELEMENTWISE = {"softmax", "log_softmax", "sparsemax", "glu", "get", "serialize", "deserialize"}


@pytest.mark.parametrize("name", ops.FUNCTIONS)
def test_every_op_is_a_documented_function(name):
    function, op = getattr(ipu, name), ops.FUNCTIONS[name]
    assert list(inspect.signature(function).parameters) == [*op.inputs, *op.parameters]
    assert function.__doc__.startswith(op.doc)
    assert pickle.loads(pickle.dumps(function)) is function
    assert keras.activations.get(keras.activations.serialize(function)) is function or not compat.KERAS_3


@pytest.mark.skipif(not compat.KERAS_3, reason="The names and defaults are those of Keras 3.")
@pytest.mark.parametrize("name", sorted({name for name in dir(keras.activations) if name[0] != "_"} - NOT_ELEMENTWISE))
def test_keras_activations_have_their_arguments_and_values(name):
    ours, theirs = getattr(ipu, name), getattr(keras.activations, name)
    arguments = inspect.signature(theirs).parameters
    assert list(inspect.signature(ours).parameters) == list(arguments)
    x = tf.constant(np.linspace(-7, 7, 57), "float32")
    required = {key: 0.75 for key, argument in list(arguments.items())[1:] if argument.default is argument.empty}
    changed = {key: True if key == "approximate" else 0.75 + 2 * (key == "max_value") for key in list(arguments)[1:]}
    for parameters in (required, changed):
        np.testing.assert_allclose(ours(x, **parameters), theirs(x, **parameters), rtol=1e-5, atol=1e-6)


@EAGER_AND_TRACED
@pytest.mark.parametrize(
    ("args", "dtype"),
    [
        ((2.0, 3), "float32"),
        ((2, 3), "int32"),
        (([2], 3.0), "float32"),
        ((np.float64(2), 3), "float64"),
        ((2, np.array([3], "int64")), "int64"),
        ((np.array([2], "float16"), np.array([3.0])), "float16"),
        ((tf.constant(2, "bfloat16"), np.array([3.0])), "bfloat16"),
        ((2, tf.constant(3, "float64")), "float64"),
        ((tf.Variable(2.0), tf.Variable(3.0)), "float32"),
    ],
)
def test_numbers_arrays_and_variables(args, dtype, mode):
    y = mode(lambda: ipu.pow(*args))()
    assert y.dtype == dtype
    assert np.all(y.numpy() == 8)


def test_a_lone_array_keeps_its_dtype_and_its_contents():
    x = -np.ones(4096)
    assert ipu.relu(x).dtype == "float64"
    assert np.all(x == -1)


def test_python_integers_become_floats_for_an_op_on_floats():
    assert ipu.reciprocal(4).numpy() == np.float32(0.25)


def test_a_python_number_keeps_the_precision_of_float64():
    assert ipu.maximum(tf.constant(0, "float64"), 0.1).numpy() == 0.1


def test_arguments_by_name_and_position():
    assert ipu.pow(y=3.0, x=2.0) == ipu.pow(2.0, y=3.0) == 8
    assert ipu.relu(-2.0, 0.5) == ipu.relu(x=-2.0, negative_slope=0.5) == -1


@EAGER_AND_TRACED
def test_keras_variables(mode):
    layer = keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(2))
    layer.build((None, 1))

    def gradient():
        with tf.GradientTape() as tape:
            y = ipu.pow(layer.kernel, 3)
        return tape.gradient(y, layer.kernel)

    assert mode(gradient)() == 12


def test_keras_tensors_keep_their_dtype():
    x, counts = keras.Input((2,), dtype="float64"), keras.Input((1,), dtype="int32")
    outputs = [ipu.pow(2, ipu.relu(x, max_value=3.0)), ipu.pow(x, x), ipu.pow(counts, [2, 3])]
    assert [(tf.as_dtype(y.dtype).name, tuple(y.shape)) for y in outputs] == [
        (dtype, (None, 2)) for dtype in ("float64", "float64", "int32")
    ]
    results = keras.Model([x, counts], outputs)([np.array([[2.0, 4.0]]), np.array([[3]], "int32")])
    np.testing.assert_allclose(np.concatenate(results), [[4, 8], [4, 256], [9, 27]])


@EAGER_AND_TRACED
@pytest.mark.parametrize(
    "exponent", [2.0, tf.ragged.constant([[1.0, 2.0], [], [3.0]]), tf.constant([[1.0], [2.0], [3.0]])], ids=type
)
def test_ragged_tensors(exponent, mode):
    x = tf.ragged.constant([[1.0, 2.0], [], [3.0]])

    def value_and_gradient(power, x):
        with tf.GradientTape() as tape:
            tape.watch(x.flat_values)
            y = power(x, exponent)
        return y, tf.convert_to_tensor(tape.gradient(y.flat_values, x.flat_values))

    y, gradient = mode(lambda x: value_and_gradient(lambda a, b: ipu.pow(ipu.relu(a), b), x))(x)
    expected, expected_gradient = value_and_gradient(tf.pow, x)
    assert y.to_list() == expected.to_list()
    np.testing.assert_allclose(gradient, expected_gradient, rtol=1e-6)


@EAGER_AND_TRACED
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ipu.tanh(tf.constant([1])), TypeError, "Tanh takes float16.* received int32"),
        (lambda: ipu.tanh(np.array([1j])), TypeError, "Tanh takes .* received complex128"),
        (lambda: ipu.relu("one"), TypeError, "Relu takes .* received string"),
        (lambda: ipu.relu([True]), TypeError, "Relu takes .* received bool"),
        (lambda: ipu.relu(None), TypeError, "Relu needs tensors.* received NoneType"),
        (lambda: ipu.relu(tf.sparse.from_dense([1.0])), TypeError, "Relu needs tensors.* received SparseTensor"),
        (lambda: ipu.pow(tf.ones(2), tf.ones(2, "float64")), TypeError, "Pow .* received float32 and float64"),
        (lambda: ipu.pow(tf.constant([2]), 0.5), TypeError, "Pow .* int32, but received float 0.5"),
        (lambda: ipu.pow(tf.ones([2, 3]), tf.ones([2])), ValueError, r"Pow .* received \(2, 3\) and \(2,\)"),
        (lambda: ipu.pow(1.0), TypeError, r"pow\(x, y\): missing"),
        (lambda: ipu.relu(1.0, 0.1, negative_slope=0.2), TypeError, r"relu\(x, .*multiple values"),
        (lambda: ipu.relu(1.0, slope=2), TypeError, "Relu .* received `slope`"),
        (lambda: ipu.relu(1.0, tf.constant(2.0)), TypeError, "Relu: `negative_slope` must be a Python number"),
    ],
)
def test_errors_name_the_op_and_what_it_received(call, error, message, mode):
    with pytest.raises(error, match=message):
        mode(tf.autograph.experimental.do_not_convert(call))()


def test_ragged_rows_that_differ_are_an_error():
    with pytest.raises(ValueError, match="Pow needs ragged shapes that broadcast"):
        ipu.pow(tf.ragged.constant([[1.0, 2.0], [3.0]]), tf.ragged.constant([[1.0], [2.0, 3.0]]))


@EAGER_AND_TRACED
def test_a_negative_integer_exponent_is_an_error(mode):
    assert mode(ipu.pow)(tf.constant(3), tf.constant(40)) == 689956897
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"(?i)Pow of integers|negative integer powers"):
        mode(ipu.pow)(tf.constant([3, 3]), tf.constant([1, -1]))


def test_xla_cannot_raise_so_a_negative_integer_exponent_truncates():
    powers = tf.function(ipu.pow, jit_compile=True)(tf.constant([3, 1]), tf.constant(-1))
    np.testing.assert_array_equal(powers, [0, 1])


@EAGER_AND_TRACED
def test_cross_entropy_finds_the_logits_of_sigmoid(mode):
    loss = mode(lambda x: keras.losses.binary_crossentropy(tf.zeros([1, 1]), ipu.sigmoid(x)))(tf.constant([[40.0]]))
    np.testing.assert_allclose(loss, 40)


@ipu.elementwise
def bump(x, centre, width=1.0):
    """A Lorentzian of tanh(x)."""
    return ipu.reciprocal(1 + ((ipu.tanh(x) - centre) / width) ** 2)


@pytest.mark.parametrize("mode", [lambda f: f, tf.function, lambda f: tf.function(f, jit_compile=True)])
def test_a_formula_becomes_a_differentiable_op(mode):
    def value_and_gradients(function, x, centre):
        with tf.GradientTape() as tape:
            tape.watch([x, centre])
            y = function(x, centre, width=0.5)
        return [y, *tape.gradient(y, [x, centre])]

    args = tf.constant([[-1.0], [2.0]], "float64"), tf.constant([0.1, 0.2, 0.3], "float64")
    expected = value_and_gradients(lambda x, c, width: 1 / (1 + ((tf.tanh(x) - c) / width) ** 2), *args)
    for got, wanted in zip(mode(lambda *args: value_and_gradients(bump, *args))(*args), expected):
        np.testing.assert_allclose(got, wanted, rtol=1e-12)


def test_a_formula_keeps_its_name_signature_and_docstring():
    assert (bump.__name__, bump.__doc__) == ("bump", "A Lorentzian of tanh(x).")
    assert str(inspect.signature(bump)) == "(x, centre, width=1.0)"


def test_a_gradient_may_be_given_either_way():
    first = ipu.elementwise(gradient=lambda dy, y: dy * y)(lambda x: 2 * x)
    second = ipu.elementwise(lambda x: first(x))
    third = ipu.elementwise(lambda x: 2 * x)
    third.gradient(lambda dy, x: dy * x * 2)
    x = tf.Variable(5.0)
    for function in (first, second, third):
        with tf.GradientTape() as tape:
            y = function(x)
        assert (y, tape.gradient(y, x)) == (10, 10)


def test_a_formula_that_returns_its_operand_has_a_gradient_of_one():
    x = tf.constant([5.0])
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = ipu.elementwise(lambda x: x)(x) + x
    assert tape.gradient(y, x) == 2


@pytest.mark.parametrize(
    ("formula", "advice"), [(lambda x: x if x > 0 else 0, "where"), (lambda x: tf.exp(x), "formulas.exp")]
)
def test_a_formula_that_cannot_be_traced_says_what_to_write(formula, advice):
    with pytest.raises(TypeError, match=advice):
        ipu.elementwise(formula)
