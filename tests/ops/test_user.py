"""Users' formulas: what they may hold, and the derivatives that they get."""

from __future__ import annotations

import math

import mpmath
import numpy as np
import pytest
import tensorflow as tf

import tf_ipu_ops as ipu
from tests.ops import modes
from tf_ipu_ops import formulas as f
from tf_ipu_ops import ops
from tf_ipu_ops.ir.formula import walk


def derivatives(formula, x, order=3, **options):
    return np.array(modes.run(modes.derivatives(ipu.elementwise(formula, **options), order), [x], "float64"))


@pytest.mark.parametrize(
    ("formula", "exact"),
    [
        (lambda x: x + f.sin(2 * x) ** 2 / 2, lambda x: x + mpmath.sin(2 * x) ** 2 / 2),
        (lambda x: x**x / (1 + abs(-x)), lambda x: x**x / (1 + x)),
        (lambda x: 2**x * x**-1.5, lambda x: 2**x * x**-1.5),
        (lambda x: ipu.gelu(f.log(x)), lambda x: mpmath.log(x) * mpmath.ncdf(mpmath.log(x))),
        (lambda x: f.elu(-x, alpha=2.0) * f.atan2(x, 3), lambda x: 2 * mpmath.expm1(-x) * mpmath.atan(x / 3)),
        (lambda x: np.float32(2) * np.arctan(np.maximum(x, 0)), lambda x: 2 * mpmath.atan(x)),
        (lambda x: np.where(np.greater(x, 1), np.exp(x), +x), lambda x: mpmath.exp(x) if x > 1 else x),
        (lambda x: f.where((x > 1) & ~(x > 2), 3, 0.5) * x**3, lambda x: (3 if 1 < x <= 2 else 0.5) * x**3),
    ],
)
def test_derivatives_agree_with_mpmath(formula, exact):
    points = [0.3, 1.4, 2.9]
    with mpmath.workdps(30):
        expected = [[float(mpmath.diff(exact, x, order)) for x in points] for order in range(4)]
    np.testing.assert_allclose(derivatives(formula, points), expected, rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: f.where(x > 0, f.sqrt(x), 0),
        lambda x: f.where(x <= 0, 0, x * f.log(x)),
        lambda x: f.where(x > 0, 1 / x + x**0.5, 0 * x),
        lambda x: f.sqrt(f.relu(x)),
        lambda x: f.sqrt(f.maximum(0, x)) * f.exp(f.where(x > 0, x, 0)),
    ],
)
def test_a_branch_that_is_not_taken_leaves_no_nan(formula):
    np.testing.assert_array_equal(derivatives(formula, [-1, 0]), np.zeros((4, 2)))


def test_a_branch_that_overflows_leaves_no_nan():
    softplus = derivatives(lambda x: f.where(x > 30, x, f.log1p(f.exp(x))), [1000])
    np.testing.assert_array_equal(softplus.ravel(), [1000, 1, 0, 0])


def test_stop_gradient():
    straight_through = derivatives(lambda x: x + f.stop_gradient(f.round(x) - x), [0.75], order=1)
    np.testing.assert_array_equal(straight_through.ravel(), [1, 1])


def test_the_tests_for_special_values():
    def classify(x):
        return f.where(f.is_nan(x), 1, 0) + f.where(f.is_inf(x), 2, 0) + f.where(f.is_finite(x), 4, 0)

    np.testing.assert_array_equal(derivatives(classify, [math.nan, -math.inf, 3], order=0), [[1, 2, 4]])


def test_a_given_gradient_is_used_and_differentiated():
    given = derivatives(lambda x: f.floor(x), [2.5], gradient=lambda dy, x: dy * x**2)
    np.testing.assert_array_equal(given.ravel(), [2, 6.25, 5, 2])


def test_a_gradient_reads_only_what_it_uses():
    op = ops.from_function(lambda x, y, gain=2: gain * x * y, lambda dy, x, y, output, gain: (dy * output, None))
    assert op.gradient(0).reads == ("dy", "y")
    assert op.gradient(1) is None


def test_small_powers_are_products():
    assert {node.op for node in walk(ops.from_function(lambda x: x**3).formula("float32").outputs)} == {"input", "mul"}


def test_an_op_can_be_the_formula():
    assert ops.from_function(f.elu).parameters == {"alpha": 1.0}


@pytest.mark.parametrize(
    ("formula", "advice"),
    [
        (lambda x: x if x > 0 else 0, r"where\(condition, a, b\)"),
        (lambda x: max(x, 0), "`maximum` and `minimum`"),
        (lambda x: 0 < x < 1, "`&`"),
        (lambda x: math.exp(x), r"formulas.exp\(x\)` for `math.exp"),
        (lambda x: tf.exp(x), "tf_ipu_ops.formulas"),
        (lambda x: tf.nn.relu(x), "tf_ipu_ops.formulas"),
        (lambda x: np.square(x), "NumPy's `square`"),
        (lambda x: np.sum(x), "NumPy's `sum`"),
        (lambda x: x[0], "symbolic scalars"),
        (lambda x: x % 2, "symbolic scalars"),
        (lambda x: x * (x > 0), r"where\(condition, x, 0\)"),
        (lambda x: f.where(x, 1, 0), "needs a comparison"),
        (lambda x: x * tf.constant(2.0), "Pass tensors, variables and arrays to the op as operands"),
        (lambda x: np.ones(3) * x, "Pass tensors, variables and arrays to the op as operands"),
        (lambda x: x * f.exp(1.0), "Use `math` for constants"),
        (lambda x: (x, x), "must return one expression"),
        (lambda x: None, "must return one expression"),
        (lambda: 1, "one or more named positional operands"),
        (lambda *xs: xs[0], "one or more named positional operands"),
    ],
)
def test_errors_say_what_to_write(formula, advice):
    with pytest.raises(f.FormulaError, match=advice):
        ops.from_function(formula)


@pytest.mark.parametrize(
    ("gradient", "message"),
    [(lambda g, a: g, r"asks for \['g'\]"), (lambda dy: dy, "has 2 operands, but its gradient returned")],
)
def test_a_gradient_of_the_wrong_form(gradient, message):
    with pytest.raises(f.FormulaError, match=message):
        ops.from_function(lambda a, b: a * b, gradient)
