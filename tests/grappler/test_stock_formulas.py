"""Every entry of the table of stock ops, in every dtype, against eager TensorFlow."""

from __future__ import annotations

import inspect

import numpy as np
import pytest
import tensorflow as tf

from tests.compiler import accuracy
from tests.compiler.harness import assert_identical, formula_of, run, samples
from tests.grappler.harness import Optimized
from tf_ipu_ops import grappler
from tf_ipu_ops.compiler.target import host
from tf_ipu_ops.grappler.stock_formulas import STOCK_OPS
from tf_ipu_ops.ir import dtypes
from tf_ipu_ops.ir.formula import walk
from tf_ipu_ops.ir.primitives import PRIMITIVES
from tf_ipu_ops.reporting.explain import explain

ATTRIBUTES = {"alpha": float(np.float32(0.3)), "DstT": "float16"}
EPSILON = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 2.0**-23, "float64": 2.0**-52}
WIDEST_VECTOR = 64

# These need not match bit for bit. Their values are held to the true ones, and their special values to TensorFlow's.
TRUE_VALUES = {
    **{op.capitalize(): function for op, function in accuracy.REFERENCES.items()},
    **dict.fromkeys(("Inv", "Reciprocal"), lambda x: 1 / x),
    "Rsqrt": lambda x: 1 / np.sqrt(x),
    "Xlogy": lambda x, y: np.where(x == 0, x, x * np.log(y)),
    "Xlog1py": lambda x, y: np.where(x == 0, x, x * np.log1p(y)),
    "Softplus": lambda x: np.logaddexp(x, 0),
    "SoftplusGrad": lambda dy, x: dy / (1 + np.exp(-x)),
}
CANCELLING = ("Elu", "Selu")  # exp(x) - 1 inherits the last place of a number near 1.


def operand_names(op):
    parameters = inspect.signature(getattr(tf.raw_ops, op)).parameters.values()
    return [each.name for each in parameters if each.default is each.empty and each.name not in ATTRIBUTES]


def operands_for(op, dtype):
    """Every combination of samples, repeated to a length that leaves TensorFlow no scalar tail."""
    types = [dtype] * (3 if op == "AddN" else len(operand_names(op)))
    if op.startswith("Select"):
        types[0] = "bool"
    grids = np.meshgrid(*(samples(each, {1: 300, 2: 20, 3: 2}[len(types)]) for each in types))
    if STOCK_OPS[op].rejects and dtype in dtypes.INTEGERS:
        grids = [grid[~STOCK_OPS[op].rejects(grids[-1])] for grid in grids]
    return [np.resize(grid, (grid.size // WIDEST_VECTOR + 1) * WIDEST_VECTOR) for grid in grids]


def eager(op, operands):
    tensors = [tf.constant(x) for x in operands]
    settings = {name: ATTRIBUTES[name] for name in STOCK_OPS[op].attributes if name != "T"}
    arguments = dict(zip(operand_names(op), [tensors] if op == "AddN" else tensors))
    return getattr(tf.raw_ops, op)(**arguments, **settings).numpy()


def formula_for(op, *input_dtypes):
    attributes = {**ATTRIBUTES, "T": input_dtypes[-1]}
    return formula_of(lambda *x: STOCK_OPS[op](attributes.get, *x), *input_dtypes)


def generated(op, operands):
    return run(formula_for(op, *(x.dtype.name for x in operands)), *operands)[0]


@pytest.mark.parametrize(("op", "dtype"), [(op, dtype) for op, entry in STOCK_OPS.items() for dtype in entry.dtypes])
def test_matches_eager_tensorflow(op, dtype):
    operands = operands_for(op, dtype)
    actual, expected = generated(op, operands), eager(op, operands)
    if op in CANCELLING and dtype not in dtypes.HALVES:
        np.testing.assert_allclose(actual, expected, rtol=0, atol=2 * EPSILON[dtype])
    elif op in TRUE_VALUES and dtype in dtypes.FLOATS:
        assert actual.dtype == expected.dtype
        assert_close_to_true_values(op, operands, actual, expected)
    else:
        assert_identical(actual, expected)


def assert_close_to_true_values(op, operands, actual, expected):
    dtype = actual.dtype.name
    with np.errstate(all="ignore"):
        wide = np.longdouble if dtype == "float64" else np.float64
        exact = TRUE_VALUES[op](*(x.astype(wide) for x in operands))
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    if op == "Erf":  # In float64, TensorFlow's erf is NaN where x^2 overflows.
        expected = np.where(np.isnan(expected), exact.astype(np.float64), expected)
    special = ~np.isfinite(expected) | (expected == 0)
    assert_identical(actual[special], expected[special])
    floor = 2.0**-24 if dtype == "float16" else 0
    ulps = 2 if dtype in dtypes.HALVES else 3
    np.testing.assert_allclose(actual[~special], exact[~special], rtol=ulps * EPSILON[dtype], atol=floor)


@pytest.mark.parametrize("count", [1, 2, 8, 9, 10, 17, 20])
def test_add_n_groups_its_terms_as_tensorflow_does(count):
    terms = list(np.random.default_rng(0).normal(size=(count, WIDEST_VECTOR)).astype(np.float32))
    assert_identical(generated("AddN", terms), eager("AddN", terms))


@pytest.mark.parametrize("op", [op for op, entry in STOCK_OPS.items() if len(operand_names(op)) > 1])
def test_broadcasts_only_where_tensorflow_does(op):
    *others, last = operands_for(op, STOCK_OPS[op].dtypes[-1])
    operands = [*(x[:6].reshape(2, 3) for x in others), last[:3]]
    if STOCK_OPS[op].broadcasts:
        assert eager(op, operands).shape == (2, 3)
    else:
        with pytest.raises(tf.errors.InvalidArgumentError):
            eager(op, operands)


@pytest.mark.parametrize("op", [op for op, entry in STOCK_OPS.items() if "float32" in entry.dtypes])
def test_float_formulas_use_only_what_every_back_end_has(op):
    formula = formula_for(op, *(x.dtype.name for x in operands_for(op, "float32")))
    assert all(PRIMITIVES[node.op].portable for node in walk(formula.outputs) if node.op in PRIMITIVES)


@pytest.mark.parametrize("op", [op for op, entry in STOCK_OPS.items() if entry.rejects])
def test_rejected_integers_still_raise_under_the_pass(op):
    def function(x, y):
        return getattr(tf.raw_ops, op)(x=x + 1, y=y) * 3

    x, valid = tf.range(-5000, 5000), tf.range(10_000) % 7 + 1
    optimized = grappler.optimize(function)
    assert explain(function, x, valid).kernels
    assert_identical(optimized(x, valid).numpy(), function(x, valid).numpy())
    rejected = -1 if op == "Pow" else 0
    invalid = tf.where(x == 1234, rejected, valid)
    with pytest.raises(tf.errors.OpError) as stock:
        function(x, invalid)
    for y in (invalid, rejected):  # An argument, and a constant.
        with pytest.raises(stock.type):
            optimized(x, y)


@pytest.mark.skipif(not host().is_x86, reason="The values are those of TensorFlow's x86-64 builds.")
@pytest.mark.parametrize(
    ("dtype", "scale", "right"),
    [
        ("uint8", 255, [255, 0]),
        ("int8", 255, [127, -2]),
        ("int16", 2**15, [32767, -327]),
        ("uint16", 2**16, [65535, 0]),
    ],
)
def test_a_cast_out_of_range_saturates(dtype, scale, right):
    def function(x):
        return tf.cast(x * scale + 0.25, dtype)

    optimized, x = Optimized(function), tf.constant([1.01, -0.01] * 512)
    assert optimized(x).numpy().tolist() == function(x).numpy().tolist() == right * 512
    assert ("Cast" in optimized.fused_ops, optimized.fallbacks) == (True, 0)


@pytest.mark.parametrize("dtype", dtypes.FLOATS)
def test_the_reciprocal_pattern_keeps_the_special_values(dtype):
    def function(y, dy):
        return tf.raw_ops.ReciprocalGrad(y=y, dy=dy)

    operands = [tf.constant(x) for x in operands_for("ReciprocalGrad", dtype)]
    assert explain(function, *operands).patterns == {"ReciprocalGrad": 1}
    assert_identical(grappler.optimize(function)(*operands).numpy(), function(*operands).numpy())
