"""Every op of the table against the reference, in every float type and on every host back end."""

from __future__ import annotations

import functools
from types import SimpleNamespace

import numpy as np
import pytest

from tests.ops import accuracy, differences, modes
from tests.ops.reference import CASES
from tf_ipu_ops import compat, ops
from tf_ipu_ops.ir.dtypes import FLOATS, HALVES, INTEGERS, working_type

HIGHER_ORDER_BOUND = 32  # In units of the last place of the derivative, or of 1 if that is larger.
STOCK_BOUND = 16
# Outside the CPU back end, these round the argument of an exponential, which costs up to 3 |ln y| more.
EXPONENTIAL_TAILS = ("erf", "erfc", "gelu", "celu", "sinh", "cosh", "pow")


def bound(case, mode, dtype, exact):
    if dtype in HALVES or mode == "cpu":
        return 1 if dtype in HALVES else 4
    if case.op.python_name not in EXPONENTIAL_TAILS:
        return STOCK_BOUND
    return STOCK_BOUND + 3 * np.abs(np.log(np.clip(np.nan_to_num(np.abs(exact)), 1e-308, 1e308)))


def assert_within(errors, limit, what, xs, actual, exact):
    worst = np.argmax(errors - limit)
    assert (errors <= limit).all(), (
        f"{what} is {errors[worst]:.3g} ULP off at {[x[worst] for x in xs]}: {actual[worst]} for {exact[worst]}"
    )


def test_every_op_has_a_reference():
    assert {case.op for case in CASES.values()} >= set(ops.FUNCTIONS.values())


@pytest.mark.parametrize("label", CASES)
def test_the_wide_reference_agrees_with_mpmath(label):
    case = CASES[label]
    points, true = differences.derivatives(label, "float32")
    slopes = accuracy.expected(case, points, "float32")[1:]
    for slope, exact in zip(slopes, true):
        known = ~np.isnan(exact)
        assert known.sum() >= 4
        with np.errstate(over="ignore"):
            np.testing.assert_allclose(slope[known], exact[known].astype(np.float64), rtol=1e-11, atol=1e-18)


@pytest.mark.skipif(compat.TF_VERSION == (2, 6), reason="Its own kernels are outside the bounds: see docs/ops.md.")
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("label", CASES)
def test_values_and_derivatives(label, dtype):
    """Values and gradients on a sweep, which for one half operand is every value; three orders on chosen points."""
    case = CASES[label]
    sweep = accuracy.inputs(case.op.arity, dtype, 1500 if case.needs_mpmath and dtype == "float64" else 60_000)
    exact = accuracy.expected(case, sweep, dtype)
    points, true = differences.derivatives(label, dtype)
    xs, split = [np.concatenate(both) for both in zip(points, sweep)], len(points[0])

    in_modes = functools.lru_cache(None)(
        lambda order: modes.in_modes(modes.derivatives(modes.as_function(case.op), order))
    )
    for mode in modes.MODES:
        # Tracing three orders is slow, and the other types add no formula that the CPU back end does not run.
        order = differences.ORDER if mode == "cpu" or dtype == "float32" else 1
        results = modes.run(in_modes(order)[mode], xs, dtype)
        swept = [y[split:] for y in results]
        for i, errors in enumerate(accuracy.errors(case, sweep, dtype, swept, exact)):
            if mode != "cpu":  # A factor of a small result may have been flushed.
                tiny = 2**12 * accuracy.smallest_normal(working_type(dtype))
                errors = np.where(np.abs(exact[i]) + np.abs(swept[i]) < tiny, 0, errors)
            limit = bound(case, mode, dtype, exact[i])
            assert_within(errors, limit, f"{mode}: {'gradient' if i else 'value'}", sweep, swept[i], exact[i])
        for i, (actual, derivative) in enumerate(zip(results[1:], true), 1):
            errors = np.where(np.isnan(derivative), 0, accuracy.ulp_errors(actual[:split], derivative, dtype, 1.0))
            assert_within(errors, HIGHER_ORDER_BOUND, f"{mode}: derivative {i}", points, actual, derivative)
        if case.op.arity == 1:
            defined = ~np.isnan([sweep[0], *exact]).any(axis=0)
            assert not sweep[0][defined & np.isnan(swept).any(axis=0)].tolist(), f"{mode}: a derivative is NaN"


INTEGER_CASES = [label for label, case in CASES.items() if "int32" in case.op.dtypes and "(" not in label]
PYTHON = SimpleNamespace(maximum=max, minimum=min, sign=lambda x: (x > 0) - (x < 0))
INTEGER_REFERENCES = {"softsign": lambda m, x: 0, "pow": lambda m, x, y: pow(x, y, 2**64)}


@pytest.mark.parametrize("label", INTEGER_CASES)
def test_integers_are_exact_and_wrap(label):
    case, rng = CASES[label], np.random.default_rng(0)
    dtypes = [dtype for dtype in INTEGERS if dtype in case.op.dtypes]
    operands, expected = [], []
    for dtype in dtypes:
        info = np.iinfo(dtype)
        edges = np.array([info.min, info.max, 0, 1, 5, 7], dtype)
        xs = [np.concatenate([edges, rng.integers(info.min, info.max, 40, dtype)]) for _ in range(case.op.arity)]
        if label == "pow":
            xs[1] = rng.integers(0, 60, len(xs[0]), dtype)
        value = INTEGER_REFERENCES.get(label, case.value)
        words = [int(value(PYTHON, *row)) % 2**64 for row in zip(*(x.tolist() for x in xs))]
        operands.append([modes.tensor(x, dtype) for x in xs])
        expected.append(np.array(words, np.uint64).astype(dtype))

    arity, function = case.op.arity, modes.as_function(case.op)
    for mode, run in modes.in_modes(
        lambda *xs: [function(*xs[i : i + arity]) for i in range(0, len(xs), arity)]
    ).items():
        for actual, exact in zip(run(*(x for xs in operands for x in xs)), expected):
            assert actual.dtype == exact.dtype
            np.testing.assert_array_equal(actual, exact, f"{mode} {exact.dtype}")
