"""The transcendentals: their errors, their special values, and what they share."""

from __future__ import annotations

import functools
import runpy
from pathlib import Path

import numpy as np
import pytest

from tests.compiler import accuracy
from tests.compiler.harness import TARGETS, formula_of, run
from tf_ipu_ops.compiler import emit
from tf_ipu_ops.compiler.target import NAMED
from tf_ipu_ops.ir.formula import apply, const, select, walk
from tf_ipu_ops.ir.primitives import PRIMITIVES, TRANSCENDENTALS

OPS = (*TRANSCENDENTALS, "pow", "atan2")
BOUNDS = {
    "exp": 1,
    **dict.fromkeys(("expm1", "log", "log1p", "sin", "cos", "cosh", "acos", "atan"), 1.5),
    **dict.fromkeys(("sinh", "asin", "asinh", "atanh", "atan2", "erf"), 2),
    **dict.fromkeys(("sigmoid", "tanh", "acosh", "pow", "tan"), 2.5),
    "erfc": 3.25,
}

each_target = pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.cpu)
each_real = pytest.mark.parametrize("dtype", ["float32", "float64"])


def primitive(op, dtype):
    return formula_of(lambda *args: apply(op, *args), *[dtype] * PRIMITIVES[op].arity)


def inputs_for(op, dtype, count):
    return [accuracy.unary_inputs(dtype, count)] if op in TRANSCENDENTALS else accuracy.binary_inputs(op, dtype, count)


@functools.lru_cache(maxsize=1)
def cases(op, dtype):
    inputs = inputs_for(op, dtype, 500 if op.startswith("erf") and dtype == "float64" else 10_000)  # mpmath is slow.
    return inputs, accuracy.reference(op, *inputs)


def assert_within(bound, actual, exact, inputs):
    errors = accuracy.ulp_errors(actual, exact)
    worst = errors.argmax()
    assert errors[worst] <= bound, f"{actual[worst]!r} for {exact[worst]!r} at {[x[worst] for x in inputs]}"


@each_target
@each_real
@pytest.mark.parametrize("op", OPS)
def test_error_and_special_values(op, dtype, target):
    inputs, exact = cases(op, dtype)
    assert_within(BOUNDS[op], run(primitive(op, dtype), *inputs, target=target)[0], exact, inputs)


@each_target
@each_real
@pytest.mark.parametrize("op", ["exp", "log", "tanh", "erfc", "sin", "pow", "fmod"])
def test_a_result_depends_on_neither_lanes_nor_neighbours(op, dtype, target):
    inputs = inputs_for(op, dtype, 100)
    order = np.random.default_rng(0).permutation(inputs[0].size)
    (alone,) = run(primitive(op, dtype), *inputs, target=target, lanes=1)
    for lanes in (4, 64):
        (together,) = run(primitive(op, dtype), *(x[order] for x in inputs), target=target, lanes=lanes)
        np.testing.assert_array_equal(together, alone[order])


@each_target
@each_real
@pytest.mark.parametrize("op", ["tanh", "erf", "sigmoid", "sin", "cos"])
def test_bounded_functions_reach_one_and_never_pass_it(op, dtype, target):
    x = np.concatenate([np.linspace(-50, 50, 200_001), np.arange(5) * np.pi / 2])
    assert np.abs(run(primitive(op, dtype), x, target=target)[0]).max() == 1


@each_target
@each_real
def test_powers_that_are_floats_are_exact(dtype, target):
    x, y = np.meshgrid(np.arange(-15.0, 16), np.arange(6.0))
    np.testing.assert_array_equal(run(primitive("pow", dtype), x, y, target=target)[0], x**y)


@each_real
def test_the_hardest_angles(dtype):
    """Floats that lie unusually close to a multiple of pi / 2."""
    hardest = {"float32": [16367173 * 2.0**72, 252.89821], "float64": [6381956970095103 * 2.0**797, 45.553093477052]}
    x = np.array(hardest[dtype], dtype)
    for op in ("sin", "cos", "tan"):
        assert_within(BOUNDS[op], run(primitive(op, dtype), x)[0], accuracy.reference(op, x), [x])


@each_real
@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 4, 5, 10, -1, -2, -3, 0.5, -0.5, 1.5])
def test_constant_exponents(exponent, dtype):
    x = accuracy.unary_inputs(dtype, 2000)
    exact = accuracy.reference("pow", x, np.full_like(x, exponent))
    assert_within(2, run(formula_of(lambda x: x**exponent, dtype), x)[0], exact, [x])


_COSTS = {
    **dict.fromkeys(("input", "const", "bitcast", "refined"), 0),
    **dict.fromkeys(("div", "sqrt"), 8),
    **dict.fromkeys(TRANSCENDENTALS, 20),
    **dict.fromkeys(("pow", "atan2", "fmod", "iterate"), 40),
}


def expanded_cost(function, target, dtype="float32"):
    """Roughly how many vector instructions `function` expands to."""
    expanded = emit.expand(formula_of(function, dtype, dtype).outputs, target)
    return sum(_COSTS.get(node.op, 1) for node in walk(expanded))


@each_target
def test_a_folded_exponent_is_a_product(target):
    assert expanded_cost(lambda x, _: x ** (const(3, "float32") - 1), target) == 1


@each_target
@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda x, y: x**y, lambda x, y: x ** (y - 1)),
        (lambda x, y: x**y, lambda x, y: apply("log", x)),
        (lambda x, y: x**y, lambda x, y: apply("log", select(x > 0, x, 1))),
        (lambda x, y: apply("sin", x), lambda x, y: apply("cos", x)),
    ],
)
def test_neighbours_share_their_work(first, second, target):
    extra = expanded_cost(lambda x, y: (first(x, y), second(x, y)), target) - expanded_cost(first, target)
    assert extra < 0.7 * expanded_cost(second, target)


def test_the_portable_erfc_shares_its_exponential():
    """On AVX-512 it has none, but for large arguments."""
    first, second = lambda x, y: apply("erfc", x), lambda x, y: apply("exp", -(x * x))
    test_neighbours_share_their_work(first, second, NAMED["haswell"])


def test_the_script_reproduces_the_coefficients():
    mpmath = pytest.importorskip("mpmath")
    with mpmath.workprec(mpmath.mp.prec):  # The script raises the precision.
        script = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "fit_coefficients.py"))
        assert "\n".join(script["source"]()) == script["OUTPUT"].read_text()
