"""The stock form must mean the same after Grappler and XLA have been over it."""

from __future__ import annotations

import numpy as np
import pytest
import tensorflow as tf

from tf_ipu_ops import compat
from tf_ipu_ops.custom_ops import stock
from tf_ipu_ops.ir import dtypes
from tf_ipu_ops.ir.formula import Formula, apply, const, placeholder, select

COMPILED = pytest.mark.parametrize("jit", [False, True], ids=["grappler", "xla"])
NAN = np.nan


def run(build, *arrays, jit=None, dtype="float32"):
    formula = Formula((dtype,) * len(arrays), (build(*(placeholder(i, dtype) for i in range(len(arrays)))),))

    def evaluate(*tensors):
        return stock.evaluate(formula, tensors)[0]

    function = evaluate if jit is None else tf.function(evaluate, jit_compile=jit, autograph=False)
    return function(*(tf.constant(array, dtype) for array in arrays)).numpy()


@COMPILED
@pytest.mark.parametrize(
    ("build", "a", "b", "expected"),
    [
        (lambda a, b: a / b / b, 1e-30, 1e-25, 1e20),
        (lambda a, b: a / (b / a), 1e-25, 1e-30, 1e-20),
        (lambda a, b: a * 1e-30 * 1e-30 * b, 1e30, 1e30, 1.0),
        (lambda a, b: (1 - a) + 1e-9 * b, 1.0, 1.0, 1e-9),
        (lambda a, b: ((1 - a) + 1e-9) * b, 1.0, 1.0, 1e-9),
        (lambda a, b: a * b + a * 3e38, 1e-30, 3e38, 6e8),
        (lambda a, b: apply("maximum", a, a * 2) * b, -1.0, 1.0, -1.0),
    ],
)
def test_order_of_operations_is_kept(build, a, b, expected, jit):
    if jit and compat.TF_VERSION < (2, 7) and expected in (1e-9, 1.0):
        pytest.skip("On a CPU, this XLA lets LLVM regroup constants after every guard is gone.")
    np.testing.assert_allclose(run(build, [a] * 19, [b] * 19, jit=jit), expected, rtol=1e-6)


@COMPILED
@pytest.mark.parametrize("name", ["maximum", "minimum"])
def test_extrema_pass_nan_on_from_either_side(name, jit):
    assert np.isnan(run(lambda a, b: apply(name, a, b), [NAN, 0] * 9, [0, NAN] * 9, jit=jit)).all()
    assert np.isnan(run(lambda a: apply(name, 0, a), [NAN] * 19, jit=jit)).all()
    assert np.isnan(run(lambda a: apply(name, a, 0), [NAN] * 19, jit=jit)).all()


@COMPILED
def test_a_clamp_passes_nan_on(jit):
    assert np.isnan(run(lambda a: apply("minimum", apply("maximum", a, 0), 6), [NAN] * 19, jit=jit)).all()


@COMPILED
def test_a_negated_comparison_holds_for_nan(jit):
    np.testing.assert_array_equal(run(lambda a: select(~(a < 0), const(1, "float32"), 0), [NAN, -1], jit=jit), [1, 0])


@pytest.mark.parametrize("dtype", dtypes.INTEGERS)
def test_integer_primitives_wrap_and_never_trap(dtype):
    a, b = np.array([3, 7, 100], dtype), np.array([9, 0, 3], dtype)
    np.testing.assert_array_equal(run(lambda a, b: a**b, a, b, dtype=dtype), a**b)
    np.testing.assert_array_equal(run(lambda a: a * a, a, dtype=dtype, jit=False), a * a)
    np.testing.assert_array_equal(run(lambda a: -abs(a), a, dtype=dtype), -a)
    np.testing.assert_array_equal(run(lambda a, b: a / b, a, b, dtype=dtype)[::2], [0, 33])
    np.testing.assert_array_equal(run(lambda a, b: apply("fmod", a, b), a, b, dtype=dtype)[::2], [3, 1])


def test_an_unread_operand_still_shapes_the_result():
    np.testing.assert_array_equal(run(lambda a, b: a, [1, 2], [[0], [0], [0]]), [[1, 2]] * 3)
    np.testing.assert_array_equal(run(lambda a: const(5, "float32"), [1, 2], jit=False), [5, 5])
