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
from tf_ipu_ops.ops import TABLE

pytestmark = stand_in_only

X = np.float32([[-1.5, 0, 2], [0.25, 3, -4]])


def formula_of(fn, *arrays):
    dtypes = tuple(x.dtype.name for x in arrays)
    return Formula(dtypes, (fn(*(placeholder(i, dtype) for i, dtype in enumerate(dtypes))),))


def check(formula, *arrays, name="Fused", overwritten=None, storage=()):
    """Runs `formula`, compares it with its stock form, and returns what the plugin saw."""
    (expected,) = (y.numpy() for y in stock.evaluate(formula, [tf.constant(x) for x in arrays]))
    call = binding.plan(name, formula, [tf.TensorShape(x.shape) for x in arrays], overwritten)
    inputs = [arrays[i] for i in call.order]
    actual = plugin.call(build.library_path(), call.symbol, inputs, expected, call.attributes, storage)
    np.testing.assert_allclose(actual, expected, rtol=1e-3 if actual.dtype == np.float16 else 1e-5)
    return plugin.take_log()[-1]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("name", "symbol", "step"),
    [
        ("Relu", "IpuOpsRelu", "popnn relu"),
        ("ReluGrad", "IpuOpsReluGrad", "popnn relu gradient"),
        ("Tanh", "IpuOpsTanh", "popnn tanh"),
        ("TanhGrad", "IpuOpsTanhGrad", "popnn tanh gradient"),
        *[(name, "IpuOpsMap", "map") for name in ("Pow", "PowArg0Grad", "PowArg1Grad", "Softsign", "SoftsignGrad")],
        *[(name, "IpuOpsMap", "map") for name in ("Reciprocal", "ReciprocalGrad")],
    ],
)
def test_the_basic_ops_are_one_step(name, symbol, step, dtype):
    arrays = [(X[::-1] + 4.5).astype(dtype), X.astype(dtype), X[::-1].astype(dtype)][: TABLE[name].arity]
    seen = check(TABLE[name].formula(dtype), *arrays, name=name)
    assert (seen.symbol, seen.flags) == (symbol, {"elementwise", "stateless", "hashable"})
    assert seen.steps in ([step], [f"{step} codelet"], [f"{step} vertex"])


def test_only_the_plain_relu_is_popnn():
    assert check(TABLE["Relu"].bind(max_value=1.0).formula("float32"), X, name="Relu").steps == ["map codelet"]
    assert check(TABLE["Clip"].bind(min_value=0).formula("float32"), X * np.nan, name="Clip").steps == ["map codelet"]


def test_popnn_relu_turns_nan_into_zero():
    nan = np.float32([np.nan])
    assert plugin.call(build.library_path(), "IpuOpsRelu", [nan], nan) == 0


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
    ("shapes", "elementwise"),
    [
        (((2, 3), ()), True),
        (((), (2, 3)), True),
        (((3,), (2, 3)), True),
        (((), ()), True),
        (((1,), (1, 1)), True),
        (((2, 1), (1, 3)), False),
        (((3,), (1, 1)), False),  # The one-element operand adds an axis.
    ],
)
def test_broadcasts_end_in_one_codelet(shapes, elementwise):
    arrays = [np.random.default_rng(i).normal(size=shape).astype(np.float32) for i, shape in enumerate(shapes)]
    seen = check(formula_of(lambda a, b: a * b - a, *arrays), *arrays)
    assert ("elementwise" in seen.flags) == elementwise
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
    assert check(formula, x).steps == ["map codelet"]
    assert check(formula, x, overwritten=0).steps == ["mapInPlace codelet"]


def test_a_deep_formula_is_split():
    def horner(x):
        total = x
        for _ in range(100):
            total = 0.5 + apply("sin", x) * total
        return total

    steps = check(formula_of(horner, X), X, overwritten=0).steps
    assert len(steps) > 1
    assert steps == ["map codelet"] * (len(steps) - 1) + ["mapInPlace codelet"]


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
