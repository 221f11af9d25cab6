"""lgamma and digamma against their true values, and as TensorFlow's ops."""

from __future__ import annotations

import functools

import mpmath
import numpy as np
import pytest
import tensorflow as tf

from tests.compiler import accuracy
from tests.compiler.harness import TARGETS, formula_of, run
from tests.grappler.harness import Optimized, needs_the_pass, to_array
from tf_ipu_ops.ir.formula import apply
from tf_ipu_ops.ir.primitives import GAMMAS

TRUE = {"lgamma": lambda x: mpmath.loggamma(x).real, "digamma": mpmath.digamma}
ZEROS = [1, 2, 1.4616321449683623, -0.5040830082644554, -2.4570247382208006, -2.7476826467274127]


@functools.lru_cache(maxsize=1)
def cases(op, dtype):
    rng = np.random.default_rng(0)
    near = rng.choice([*ZEROS, 0.25, 1.25, 3, -0.75, -4], 600) + rng.choice([-1, 1], 600) * 2 ** rng.uniform(
        -24, -1, 600
    )
    groups = [rng.uniform(0, 4, 900), rng.uniform(-12, 40, 400), abs(accuracy.any_normal(dtype, 100, rng)), near]
    x = np.concatenate([*groups, -(2 ** rng.uniform(-60, 20, 100))]).astype(dtype)
    x = x[(x > 0) | (x != np.rint(x))]
    with mpmath.workprec(120):
        return x, np.array([np.longdouble(str(TRUE[op](mpmath.mpf(float(each))))) for each in x])


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.cpu)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("op", GAMMAS)
def test_error(op, dtype, target):
    """Below 0, float64 has the error of the terms that cancel at each zero."""
    x, exact = cases(op, dtype)
    (actual,) = run(formula_of(lambda x: apply(op, x), dtype), x, target=target)
    is_relative = (x > 0) | (dtype == "float32")
    errors = accuracy.ulp_errors(actual, exact)[is_relative]
    assert errors.max() <= (1 if dtype == "float32" else 4), x[is_relative][errors.argmax()]
    scale = np.maximum(abs(exact), 1 + np.log1p(abs(x)))[~is_relative]
    assert np.all(abs(actual - exact)[~is_relative] <= 4 * np.finfo(dtype).eps * scale)


@needs_the_pass
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("op", GAMMAS)
def test_special_values_are_tensorflows(op, dtype):
    def fn(x):
        return getattr(tf.math, op)(-x)

    x = tf.cast([0.0, -0.0, -1, -2, 1, 7, 2.0**14, -0.5, 1.5, -30, np.inf, -np.inf, np.nan], dtype)
    optimized = Optimized(fn)
    actual, expected = (to_array(function(x)).astype("float64") for function in (optimized, fn))
    np.testing.assert_allclose(actual, expected, rtol={"float64": 1e-14, "float32": 1e-5}.get(dtype, 1e-2))
    assert (op.capitalize() in optimized.fused_ops, optimized.fallbacks) == (True, 0)
