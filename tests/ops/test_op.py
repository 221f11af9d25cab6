"""What the table promises to the back ends, the pass and the layers."""

from __future__ import annotations

import copy
import math

import numpy as np
import pytest
import tensorflow as tf

from tests.ops import modes
from tests.ops.reference import CASES
from tf_ipu_ops import compat, ops
from tf_ipu_ops.ir import serialize
from tf_ipu_ops.ir.formula import walk
from tf_ipu_ops.ir.primitives import PRIMITIVES

RELU = ops.TABLE["Relu"]


@pytest.mark.parametrize("op", ops.TABLE.values(), ids=lambda op: op.name)
def test_formulas_are_well_typed_and_their_plain_side_is_portable(op):
    for dtype in op.dtypes:
        formula = op.formula(dtype)
        assert formula.input_dtypes == (dtype,) * op.arity
        assert [y.dtype for y in formula.outputs] == [dtype]
        assert serialize.loads(serialize.dumps(formula)).outputs[0] is formula.outputs[0]
        plain = walk(formula.resolved(precise=False).outputs)
        assert all(PRIMITIVES[node.op].portable for node in plain if node.op in PRIMITIVES)


@pytest.mark.parametrize(
    ("name", "position", "gradient", "reads"),
    [
        ("Relu", 0, "ReluGrad", ("dy", "y")),
        ("Tanh", 0, "TanhGrad", ("dy", "y")),
        ("Softsign", 0, "SoftsignGrad", ("dy", 0)),
        ("Reciprocal", 0, "ReciprocalGrad", ("dy", 0)),
        ("Pow", 0, "PowArg0Grad", ("dy", 0, 1)),
        ("Pow", 1, "PowArg1Grad", ("dy", 0, 1)),
        ("Multiply", 0, "MultiplyArg0Grad", ("dy", 1)),
    ],
)
def test_a_gradient_is_an_entry_that_reads_what_it_needs(name, position, gradient, reads):
    assert ops.TABLE[name].gradient(position) == (ops.TABLE[gradient], reads)


@pytest.mark.parametrize("name", ["ReciprocalGrad", "PowArg0Grad", "PowArg1Grad"])
def test_gradients_that_patterns_expand_have_one_form(name):
    assert "refined" not in {node.op for node in walk(ops.TABLE[name].formula("float32").outputs)}


def test_in_place_variants():
    variants = [ops.TABLE[name].inplace for name in ("Relu", "Tanh", "Softsign", "Pow")]
    assert variants == [(name, 0, 10) for name in ("ReluInplace", "TanhInplace", "SoftsignInplace", "PowLhsInplace")]


def test_a_flat_op_has_no_gradient():
    assert ops.TABLE["Floor"].gradient(0) is None
    assert ops.TABLE["ReluGrad"].gradient(1) is None


def test_equal_parameters_give_one_op():
    leaky = RELU.bind(negative_slope=0.5)
    assert leaky is RELU.bind(negative_slope=np.float32(0.5)) is copy.deepcopy(leaky)
    assert leaky.bind(negative_slope=0.0) is RELU
    assert leaky.gradient(0).reads == ("dy", 0)


@pytest.mark.parametrize(
    ("name", "parameters", "error", "message"),
    [
        ("Relu", {"slope": 1}, TypeError, "Relu has the parameters .* received `slope`"),
        ("Relu", {"threshold": "1"}, TypeError, "Relu: `threshold` must be a Python number, but received '1'"),
        ("Relu", {"threshold": None}, TypeError, "Relu: `threshold` must be a Python number"),
        ("Relu", {"threshold": math.nan}, ValueError, "Relu: `threshold` must be a number"),
        ("Relu", {"max_value": -1}, ValueError, "Relu: `max_value` must not be negative, but received -1"),
        ("Celu", {"alpha": 0}, ValueError, "Celu: `alpha` must be positive"),
        ("Elu", {"alpha": math.inf}, ValueError, "Elu: `alpha` must be finite"),
        ("Squareplus", {"b": -1}, ValueError, "Squareplus: `b` must not be negative"),
        ("Clip", {"min_value": 2, "max_value": 1}, ValueError, "Clip: .* received 2 and 1"),
    ],
)
def test_bad_parameters(name, parameters, error, message):
    with pytest.raises(error, match=message):
        ops.TABLE[name].bind(**parameters)


@pytest.mark.parametrize(
    ("op", "dtype", "message"),
    [
        (ops.TABLE["Tanh"], "int32", "Tanh takes .* but received int32"),
        (RELU.bind(negative_slope=0.5), "int32", "Relu: The constant 0.5 is not a value of int32"),
        (RELU.bind(max_value=300), "int8", "Relu: .*The constant 300 is not a value of int8"),
    ],
)
def test_a_dtype_that_does_not_fit(op, dtype, message):
    with pytest.raises(TypeError, match=message):
        op.formula(dtype)


ACTIVATIONS = [case.op for case in CASES.values() if hasattr(compat.keras.activations, case.op.python_name)]
ACTIVATIONS += [
    RELU.bind(negative_slope=slope, max_value=top, threshold=edge)
    for slope in (0, 0.25)
    for top in (None, 2, 6)
    for edge in (-1, 0, 1, 3)
]


@pytest.mark.skipif(not hasattr(compat.keras, "ops"), reason="The arguments and the defaults are those of Keras 3.")
@pytest.mark.parametrize("op", ACTIVATIONS, ids=lambda op: f"{op.name}{tuple(op.parameters.values())}")
def test_values_and_gradients_are_those_of_keras_at_the_corners_too(op):
    x = tf.range(-7, 7.1, 0.25)
    stock = getattr(compat.keras.activations, op.python_name)
    theirs = modes.derivatives(lambda x: stock(x, **op.parameters), 1)(x)
    ours = modes.derivatives(modes.as_function(op), 1)(x)
    # At 0, Keras adds the slopes of both halves of celu, and so gives 2.
    compared = (x != 0).numpy() if op.name == "Celu" else slice(None)
    np.testing.assert_allclose(np.array(ours)[:, compared], np.array(theirs)[:, compared], rtol=1e-5, atol=5e-6)
