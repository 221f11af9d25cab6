"""The exact primitives, casts and constants, against NumPy and TensorFlow."""

from __future__ import annotations

import re

import numpy as np
import pytest
import tensorflow as tf

from tests.compiler import accuracy
from tests.compiler.harness import TARGETS, assert_identical, formula_of, module_text, numpy_type, run, samples
from tf_ipu_ops.compiler import jit
from tf_ipu_ops.compiler.target import NAMED
from tf_ipu_ops.grappler.stock_formulas import STOCK_OPS
from tf_ipu_ops.ir import dtypes
from tf_ipu_ops.ir.formula import apply, cast, const, select
from tf_ipu_ops.ir.primitives import PRIMITIVES

each_target = pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.cpu)

EXACT = {
    **{"neg": np.negative, "abs": np.abs, "add": np.add, "sub": np.subtract, "mul": np.multiply, "fmod": np.fmod},
    **{"floor": np.floor, "ceil": np.ceil, "rint": np.rint, "sqrt": np.sqrt, "copysign": np.copysign},
    **{"lt": np.less, "le": np.less_equal, "eq": np.equal, "ne": np.not_equal},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    "maximum": lambda a, b: np.where(a == b, a, np.maximum(a, b)),
    "minimum": lambda a, b: np.where(a == b, a, np.minimum(a, b)),
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
}


def flushed(x):
    return np.where(np.abs(x) < np.finfo(x.dtype).tiny, np.copysign(0, x), x) if x.dtype.kind == "f" else x


def pairs(dtype):
    return [grid.ravel() for grid in np.meshgrid(samples(dtype), samples(dtype))]


@each_target
@pytest.mark.parametrize("dtype", [dtype for dtype in dtypes.ALL if dtype not in dtypes.HALVES])
def test_exact_primitives(dtype, target):
    ops = [op for op in EXACT if dtype in PRIMITIVES[op].dtypes]
    formula = formula_of(lambda *x: [apply(op, *x[: PRIMITIVES[op].arity]) for op in ops], dtype, dtype)
    a, b = pairs(dtype)
    for op, actual in zip(ops, run(formula, a, b, target=target)):
        defined = b != 0 if op in ("div", "fmod") and dtype in dtypes.INTEGERS else slice(None)
        with np.errstate(all="ignore"):
            expected = flushed(EXACT[op](*(a, b)[: PRIMITIVES[op].arity]))
        assert_identical(actual[defined], expected[defined], op)


@each_target
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_fmod_is_exact_over_the_whole_range(dtype, target):
    x, y = accuracy.binary_inputs("fmod", dtype, 20_000)
    with np.errstate(all="ignore"):
        expected = flushed(np.fmod(x, y))
    assert_identical(run(formula_of(lambda x, y: apply("fmod", x, y), dtype, dtype), x, y, target=target)[0], expected)


@pytest.mark.parametrize("op", ["maximum", "minimum"])
@pytest.mark.parametrize("constant", [0.0, -0.0, 1.5, np.nan])
def test_extrema_with_a_constant(op, constant):
    x = samples("float32")
    left, right = run(formula_of(lambda x: [apply(op, constant, x), apply(op, x, constant)], "float32"), x)
    assert_identical(left, EXACT[op](np.float32(constant), x))
    assert_identical(right, EXACT[op](x, np.float32(constant)))


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint64"])
def test_integer_powers_wrap(dtype):
    x, y = pairs(dtype)
    general, fortieth = run(formula_of(lambda x, y: [x**y, x**40], dtype, dtype), x, y)
    assert_identical(general[y >= 0], x[y >= 0] ** y[y >= 0])
    assert_identical(fortieth, x**40)


def test_constant_divisors_do_not_trap():
    x = samples("int32")
    by_zero, by_minus_one, by_seven = run(formula_of(lambda x: [x / 0, x / -1, x / 7], "int32"), x)
    assert_identical(by_zero, x)
    assert_identical(by_minus_one, -x)
    assert_identical(by_seven, EXACT["div"](x, 7))


@each_target
def test_a_product_and_a_sum_round_separately(target):
    x = np.float32(1 + 2**-12)
    apart, fused = run(formula_of(lambda x: [x * x - 1, apply("fma", x, x, -1)], "float32"), x, target=target)
    assert (apart, fused) == (2**-11, 2**-11 + 2**-24)


def test_shifts_follow_the_sign():
    formula = formula_of(lambda a, b: [a >> 4, b >> 4, a << 1], "int8", "uint8")
    assert [int(x) for x in run(formula, -128, 128)] == [-8, 8, 0]


@each_target
@pytest.mark.parametrize("source", dtypes.ALL)
def test_casts_match_tensorflow(source, target):
    x = np.arange(2**16, dtype=np.uint16).view(numpy_type(source)) if source in dtypes.HALVES else samples(source)
    if source in ("float32", "float64"):  # Ties of both half types, and their neighbours.
        ties = np.arange(2**11, 2**13) / 2**11
        x = np.concatenate([x, ties, ties + 2**-23, ties + 2**-40, ties * 2**-16, ties * 2**14]).astype(source)
        limits = np.outer([1, -1], 2.0 ** np.arange(66)).astype(source).ravel()  # And each integer type's ends.
        near = [np.nextafter(limits, 0), np.nextafter(limits, 2 * limits), limits - 1, limits - 0.5, limits * 1.37]
        x = np.concatenate([x, limits, *near])
    x = np.resize(x, (-(-x.size // 1024), 1024))  # TensorFlow casts a row on one thread, and with no scalar tail.
    with np.errstate(all="ignore"):
        wide = x.astype(np.float64)
    normal = ~((wide != 0) & (np.abs(wide) < 2.0**-126))
    formula = formula_of(lambda x: [STOCK_OPS["Cast"]({"DstT": dtype}.get, x) for dtype in dtypes.ALL], source)
    for dtype, actual in zip(dtypes.ALL, run(formula, x, target=target)):
        defined = normal
        if source in dtypes.FLOATS and dtype in dtypes.INTEGERS and not target.is_x86:
            defined = normal & (wide > np.iinfo(dtype).min - 1.0) & (wide < np.iinfo(dtype).max + 1.0)
        expected = np.stack([tf.cast(tf.constant(row), dtype).numpy() for row in x])
        assert_identical(actual[defined], expected[defined], dtype)


@pytest.mark.parametrize("dtype", dtypes.FLOATS)
def test_constants_round_to_their_type(dtype):
    values = [0.1, -0.0, 1 + 2**-8, 1 + 3 * 2**-11, 1e-7, 65519.0, 65520.0, 1e39, -1.7976931348623157e308, np.nan]
    formula = formula_of(lambda c: [select(c, const(value, dtype), 0) for value in values], "bool")
    with np.errstate(all="ignore"):
        assert_identical(np.stack(run(formula, True)), np.array(values).astype(numpy_type(dtype)))


@pytest.mark.parametrize("target", NAMED.values(), ids=list(NAMED))
@pytest.mark.parametrize(("dtype", "lanes"), [("float32", 1), ("float32", 8), ("float64", 4), ("int64", 2)])
def test_no_target_calls_a_library(dtype, lanes, target):
    def everything(*x):
        results = [apply(op, *x[: each.arity]) for op, each in PRIMITIVES.items() if dtype in each.dtypes]
        return [*results, *(cast(cast(x[0], other), dtype) for other in dtypes.ALL)]

    code = jit.assembly(module_text(formula_of(everything, dtype, dtype, dtype), lanes, target), target)
    assert re.search(r"^\s+retq?$", code, re.MULTILINE)
    assert not re.findall(r"^\s+(?:callq?|blr?)\s.*", code, re.MULTILINE)
