"""The shipped library, called as the plugin calls it, on inputs that TensorFlow's graphs cannot ask for."""

from __future__ import annotations

import math

import numpy as np
import pytest
import tensorflow as tf

from tests.ipu.conftest import stand_in_only
from tests.ipu.standin import plugin
from tf_ipu_ops.custom_ops import stock
from tf_ipu_ops.custom_ops.poplar import binding, build
from tf_ipu_ops.ir import serialize
from tf_ipu_ops.ir.formula import Formula, apply, cast, const, placeholder, select
from tf_ipu_ops.ops import FUNCTIONS, TABLE

pytestmark = stand_in_only

X = np.float32([[-1.5, 0, 2], [0.25, 3, -4]])

# Keras 3's elementwise activations, but for `linear`, which does no work.
KERAS_ACTIVATIONS = (
    *("celu", "elu", "exponential", "gelu", "hard_shrink", "hard_sigmoid", "hard_silu", "hard_tanh", "leaky_relu"),
    *("log_sigmoid", "mish", "relu", "relu6", "selu", "sigmoid", "silu", "soft_shrink", "softplus", "softsign"),
    *("sparse_plus", "sparse_sigmoid", "squareplus", "tanh", "tanh_shrink", "threshold"),
)


def formula_of(fn, *arrays):
    dtypes = tuple(x.dtype.name for x in arrays)
    return Formula(dtypes, (fn(*(placeholder(i, dtype) for i, dtype in enumerate(dtypes))),))


def check(formula, *arrays, name="Fused", overwritten=None, storage=(), atol=0):
    """Runs `formula`, compares it with its stock form, and returns what the plugin saw."""
    (expected,) = (y.numpy() for y in stock.evaluate(formula, [tf.constant(x) for x in arrays]))
    call = binding.plan(name, formula, [tf.TensorShape(x.shape) for x in arrays], overwritten)
    inputs = [arrays[i] for i in call.order]
    actual = plugin.call(build.library_path(), call.symbol, inputs, expected, call.attributes, storage)
    np.testing.assert_allclose(actual, expected, rtol=1e-3 if actual.dtype == np.float16 else 1e-5, atol=atol)
    return plugin.take_log()[-1]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("name", "symbol", "step"),
    [
        ("Sigmoid", "IpuOpsSigmoid", "popnn sigmoid"),
        ("SigmoidGrad", "IpuOpsSigmoidGrad", "popnn sigmoid gradient"),
        ("ReluGrad", "IpuOpsReluGrad", "popnn relu gradient"),
        ("Tanh", "IpuOpsTanh", "popnn tanh"),
        ("TanhGrad", "IpuOpsTanhGrad", "popnn tanh gradient"),
        *[(name, "IpuOpsMap", "map") for name in ("Pow", "PowArg0Grad", "PowArg1Grad", "Softsign", "SoftsignGrad")],
        *[(name, "IpuOpsMap", "map") for name in ("Relu", "Reciprocal", "ReciprocalGrad")],
    ],
)
def test_the_basic_ops_are_one_step_between_any_casts(name, symbol, step, dtype):
    arrays = [(X[::-1] + 4.5).astype(dtype), X.astype(dtype), X[::-1].astype(dtype)][: TABLE[name].arity]
    seen = check(TABLE[name].formula(dtype), *arrays, name=name)
    assert (seen.symbol, seen.flags) == (symbol, {"elementwise", "stateless", "hashable"})
    (work,) = without_casts(seen.steps, dtype)
    assert work.startswith(step)


def without_casts(steps, dtype):
    """A float16 op may widen its operands and round its result in steps of their own."""
    return [step for step in steps if "codelet" in step] if dtype == "float16" and len(steps) > 1 else steps


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", KERAS_ACTIVATIONS)
def test_activations_and_their_gradients_have_vector_code(name, dtype):
    op = FUNCTIONS[name]
    for each in (op, op.gradient(0).op):
        steps = check(each.formula(dtype), *[X.astype(dtype) / 8] * each.arity, name=each.name, atol=1e-6).steps
        assert not [step for step in steps if "scalar" in step or "unfused" in step]
        assert len(without_casts(steps, dtype)) == 1


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: select(x > 0, y, 0),
        lambda x, y: select(x <= 0.5, 0, y),
        lambda x, y: select(~(x == 1) & (x > -2) | (y != 0.5), y, 3),
        lambda x, y: select(x >= 1, y, -y),
        lambda x, y: select(x < 1, y * 2, y * apply("exp", -x)),
        lambda x, y: select(x > 0.5, apply("log", x), y),
        lambda x, y: select(x > 0, apply("log", x), 0),
        lambda x, y: select(x < 1, x * x, 7),
        lambda x, y: select(abs(x) > 1, x, 2),
        lambda x, y: select(abs(x) < 2, x * x, 1 / x),
        lambda x, y: select(abs(x) <= 1, 0, x + 1),
        lambda x, y: select(x > 1, -math.inf, 1),
        lambda x, y: select(y > 0, apply("maximum", x, 1), 0),
        lambda x, y: apply("maximum", x, y) ** const(0, "float32"),
        lambda x, y: apply("minimum", apply("maximum", x * y, -1), 1) + apply("maximum", 1 / x, 2),
    ],
)
def test_vector_forms_keep_every_special_value(fn):
    values = np.float32([np.nan, 0, *(sign * x for sign in (1, -1) for x in (np.inf, 1e30, 2, 1, 0.5, 0.25, 1e-30))])
    arrays = np.meshgrid(values, values)
    assert check(formula_of(fn, *arrays), *arrays).steps == ["map codelet"]


def test_a_select_under_a_division_keeps_the_sign_of_its_zero():
    x = np.float32([-0.0, 0, 2])
    check(formula_of(lambda x: 1 / select(x > 1, 3, x), x), x)


@pytest.mark.parametrize("storage", ["variable", "constant", "broadcast"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", ["Relu", "Tanh", "Softsign", "Reciprocal", "Pow"])
def test_in_place_only_where_the_target_is_writeable(name, dtype, storage):
    arrays = [np.full((2, 3), 1.5, dtype), X.astype(dtype)][: TABLE[name].arity]
    seen = check(TABLE[name].formula(dtype), *arrays, name=name, overwritten=0, storage=[storage])
    assert seen.symbol.endswith("Inplace")
    assert "aliased" in seen.flags
    assert ("inplace" in seen.steps[-1].lower().replace(" ", "")) == (storage == "variable")


def test_in_place_on_a_later_operand_and_on_one_that_is_not_read():
    assert check(formula_of(lambda a, b: a - b * b, X, X), X[0], X, overwritten=1).steps[-1] == "mapInPlace codelet"
    assert check(formula_of(lambda a, b: -a, X, X), X[0, 0], X, overwritten=1).steps == ["map vertex", "copy"]


@pytest.mark.parametrize(
    "shapes",
    [((2, 3), ()), ((), (2, 3)), ((3,), (2, 3)), ((), ()), ((1,), (1, 1)), ((2, 1), (1, 3)), ((3,), (1, 1))],
)
def test_broadcasts_end_in_one_codelet(shapes):
    arrays = [np.random.default_rng(i).normal(size=shape).astype(np.float32) for i, shape in enumerate(shapes)]
    seen = check(formula_of(lambda a, b: a * b - a, *arrays), *arrays)
    assert ("elementwise" in seen.flags) == (shapes[0] == shapes[1])
    assert [step for step in seen.steps if step != "copy"] == ["map codelet"]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: apply("maximum", x * 3, 0),
        lambda x: x * 1e9 / 3e9,
        lambda x: select(x > 0, x * x, -math.inf),
        lambda x: select(x > 0, const(math.nan, "float32"), 1e10),
        lambda x: (2 + x) + 0,
        lambda x: (x * 3) ** 0.5 + x**2 + x**-1,
        lambda x: x * apply("exp", const(1, "float32")) + apply("atan2", const(1, "float32"), 2),
        lambda x: cast(cast(x, "int32") + 1, "float32") * cast(cast(x, "bool"), "float32"),
        lambda x: 2 + select(select(x > 0, x < 3, const(True, "bool")) ^ (x == 0), x, 1),
    ],
)
def test_the_traps_are_avoided(fn, dtype):
    x = X.astype(dtype)
    formula = formula_of(lambda x: cast(fn(cast(x, "float32")), dtype), x)
    (work,) = without_casts(check(formula, x).steps, dtype)
    assert work.endswith("codelet")
    (work,) = without_casts(check(formula, x, overwritten=0).steps, dtype)
    assert work in ("mapInPlace codelet", "mapInPlace scalar codelet")


def test_a_deep_formula_is_split():
    def horner(x):
        total = x
        for _ in range(100):
            total = 0.5 + apply("sin", x) * total
        return total

    steps = check(formula_of(horner, X), X, overwritten=0).steps
    assert len(steps) > 1
    assert steps == ["map codelet"] + ["mapInPlace codelet"] * (len(steps) - 1)  # They share one temporary.


@pytest.mark.parametrize("fn", [lambda x: x, lambda x: const(2, "float32")])
def test_a_result_without_operations_is_a_new_tensor_of_full_shape(fn):
    assert check(formula_of(fn, X), X).steps


def _doubling(x):
    for _ in range(40):
        x = x + x
    return x


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *[(text, "malformed") for text in ("", "[", '[["float32"],[],[0]]', '[["float32"],[["neg","float32",0]],[0]]')],
        (serialize.dumps(TABLE["Softsign"].formula("float32"))[:-1], "malformed"),
        (serialize.dumps(TABLE["Softsign"].formula("float64")), "no dtype 'float64'"),
        (serialize.dumps(TABLE["Pow"].formula("float32")), "do not suit"),
        (serialize.dumps(TABLE["Erfc"].formula("float32")), "popops has no 'erfc'"),
        (serialize.dumps(formula_of(_doubling, X)), "too large"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_attributes_are_errors(text, message):
    with pytest.raises(plugin.BuildGraphError, match=message):
        plugin.call(build.library_path(), "IpuOpsMap", [X], X, text)
