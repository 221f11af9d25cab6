"""Inputs that stock TensorFlow, or the plain formula, gets wrong. Each is run in every way that a user can run it."""

from __future__ import annotations

import contextlib
import math

import numpy as np
import pytest
import tensorflow as tf

import tf_ipu_ops as ipu
from tests.ops import modes
from tests.ops.reference import CASES
from tf_ipu_ops import compat, ops

WAYS = {
    "eager": lambda function: function,
    "function": lambda function: tf.function(function, autograph=False),
    "stock": lambda function: modes.stock_form(tf.function(function, autograph=False)),
    "optimize": ipu.optimize,
    "xla": lambda function: tf.function(function, jit_compile=True, autograph=False),
}


@pytest.fixture(params=WAYS)
def way(request):
    return WAYS[request.param]


def gradient(function):
    """A function of x and the incoming gradient."""

    def pull_back(x, dy):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return tape.gradient(y, x, dy)

    return pull_back


def slope(function):
    return lambda x: gradient(function)(x, tf.ones_like(x))


def tanh_gelu(x):
    return ipu.gelu(x, approximate=True)


def polynomial(x):
    return ipu.pow(x, 0) + ipu.pow(x, 1) + ipu.pow(x, 2) + ipu.pow(x, 3)


def by_exponent(x, y):
    return slope(lambda exponent: ipu.pow(x, exponent))(y)


def by_base(x, y, dy):
    return gradient(lambda base: ipu.pow(base, y))(x, dy)


def by_divisor(x, y, dy):
    return gradient(lambda divisor: ipu.divide(x, divisor))(y, dy)


def by_height(y, x):
    return slope(lambda height: ipu.atan2(height, x))(y)


def by_base_then_exponent(x, y):
    return slope(lambda exponent: by_base(x, exponent, tf.ones_like(x)))(y)


# Function, dtype, operands and the right answer, to four digits.
ROWS = {
    "pow(x, 0)' at 0": (slope(lambda x: ipu.pow(x, 0)), "float32", [0], 0),
    "pow(x, y)' at 0, 0": (by_base, "float32", [0, 0, 1], 0),
    "quadratic'' at 0": (slope(slope(lambda x: ipu.pow(x, 0) + ipu.pow(x, 1) + ipu.pow(x, 2))), "float32", [0], 2),
    "cubic''' at and near 0": (slope(slope(slope(polynomial))), "float32", [[0, 1e-30, -1e-30]], [6, 6, 6]),
    "pow by exponent at a base of 0 or less": (by_exponent, "float32", [[-2, 0], [2, 2]], [0, 0]),
    "pow by exponent at infinity": (by_exponent, "float32", [[math.inf, 0.5], [-1, math.inf]], [0, 0]),
    "pow by both at exponent 0": (by_base_then_exponent, "float32", [4, 0], 0.25),
    "pow' at 0 and infinity": (by_base, "float32", [[0, math.inf], [0.25, 0.25], [1, 1]], [math.inf, 0]),
    "pow'' with a small exponent": (slope(slope(lambda x: ipu.pow(x, 1e-30))), "float32", [1e-30], -1e30),
    "pow' with a small dy": (by_base, "float32", [1e-20, -1, 1e-30], -1e10),
    "pow' with a large dy": (by_base, "float32", [1e30, 0.4, 1e30], 4e11),
    "reciprocal' with a small dy": (gradient(ipu.reciprocal), "float32", [1e-20, 1e-30], -1e10),
    "reciprocal' of a small half": (gradient(ipu.reciprocal), "float16", [1e-3, 1e-3], -999.6),
    "reciprocal' of a large half": (gradient(ipu.reciprocal), "float16", [300, 1024], -0.01138),
    "softsign' of a large half": (gradient(ipu.softsign), "float16", [300, 1024], 0.01130),
    "softsign' with a large dy": (gradient(ipu.softsign), "float32", [1e25, 1e30], 1e-20),
    "rsqrt' with a small dy": (gradient(ipu.rsqrt), "float32", [1e-30, 1e-30], -5e14),
    "atan' with a large dy": (gradient(ipu.atan), "float32", [1e25, 1e30], 1e-20),
    "divide' with a small divisor": (
        by_divisor,
        "float32",
        [[1, 1e-30], [1e-20, 1e-10], [1e-30, 1e30]],
        [-1e10, -1e20],
    ),
    "divide' with a large divisor": (by_divisor, "float32", [1e20, 1e10, 1e30], -1e30),
    "divide' at the top of the range": (by_divisor, "float32", [3e38, 1e38, 1], -3e-38),
    "atan2' at any scale": (by_height, "float32", [[0, 1e-30, 1e30], [0, 1e-30, 1e30]], [0, 5e29, 5e-31]),
    "tanh gelu' of a large half": (slope(tanh_gelu), "float16", [300], 1),
    "softsign at infinity": (ipu.softsign, "float32", [[math.inf, -math.inf]], [1, -1]),
    "gelu at -infinity": (ipu.gelu, "float32", [-math.inf], 0),
    "tanh gelu at -infinity": (tanh_gelu, "float32", [-math.inf], 0),
    "the tail of tanh gelu": (tanh_gelu, "float32", [-6], -8.44e-11),
    "elu near 0": (ipu.elu, "float32", [-1e-8], -1e-8),
    "the tail of softplus''": (slope(slope(ipu.softplus)), "float32", [[-30, 30]], [9.358e-14] * 2),
    "rsqrt of one bfloat16": (ipu.rsqrt, "bfloat16", [[0.53125]], [1.375]),
    "rsqrt of 64 bfloat16": (ipu.rsqrt, "bfloat16", [[0.53125] * 64], [1.375] * 64),
}


@pytest.mark.parametrize("row", ROWS)
def test_row(row, way):
    function, dtype, operands, right = ROWS[row]
    (actual,) = modes.run(way(lambda *xs: [function(*xs)]), operands, dtype)
    np.testing.assert_allclose(actual, right, rtol=1e-3)


def test_integer_pow_wraps(way):
    assert way(lambda x, y: [ipu.pow(x, y)])(tf.constant(3), tf.constant(40))[0].numpy() == 689956897


def test_a_negative_integer_exponent(way):
    run = way(lambda x, y: [ipu.pow(x, y)])
    if way is WAYS["xla"]:
        assert run(tf.constant(3), tf.constant(-1))[0].numpy() == 0
    else:
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"Pow of integers|negative integer powers"):
            run(tf.constant(3), tf.constant(-1))


@pytest.mark.parametrize("name", ["eager", "function", "optimize", "xla"])
def test_predict_passes_nan_on(name):
    keras = compat.keras
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, ipu.relu)])
    x = np.full((3, 1), np.nan, "float32")
    assert np.isnan(WAYS[name](lambda x: model(x))(tf.constant(x))).all()
    if name != "xla" or hasattr(model, "jit_compile"):
        model.compile(**{"eager": {"run_eagerly": True}, "xla": {"jit_compile": True}}.get(name, {}))
        with ipu.enabled() if name == "optimize" else contextlib.nullcontext():
            assert np.isnan(model.predict(x, verbose=0)).all()


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2)], ids=str)
def test_nothing_to_compute(shape, way):
    def every_op(x):
        table = dict.fromkeys(ops.FUNCTIONS.values())
        return [y for op in table for y in modes.derivatives(modes.as_function(op), 1)(*[x] * op.arity)]

    assert {tuple(y.shape) for y in way(every_op)(tf.ones(shape))} == {shape}


@pytest.mark.skipif("cpu" not in modes.MODES, reason="Stock kernels treat the last elements of a tensor differently.")
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_no_result_depends_on_length_or_position(dtype):
    values = np.array([0.53125, -2.7, 1e-39, 0.3, 11.0, -88.0, 1.9])
    for label, case in CASES.items():
        function = modes.derivatives(modes.as_function(case.op), 1)
        xs = [np.roll(values, i) for i in range(case.op.arity)]
        short = modes.run(function, xs, dtype)
        long = modes.run(function, [np.tile(x, 30_001) for x in xs], dtype)
        np.testing.assert_array_equal(long, np.tile(short, 30_001), label)
