"""The interpreter's primitives against generated code's."""

from __future__ import annotations

import numpy as np
import pytest

from tests.compiler.harness import formula_of, run, samples
from tf_ipu_ops.ir.evaluation import evaluate
from tf_ipu_ops.ir.formula import apply
from tf_ipu_ops.ir.primitives import GAMMAS, PRIMITIVES


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "uint8", "bool"])
def test_every_primitive_agrees_with_generated_code(dtype):
    ops = {op: primitive.arity for op, primitive in PRIMITIVES.items() if dtype in primitive.dtypes}
    values = (
        np.concatenate([np.linspace(-5, 5, 21), [np.nan, np.inf]]).astype(dtype) if "float" in dtype else samples(dtype)
    )
    x, y = (grid.reshape(-1) for grid in np.meshgrid(values, values))

    def all_of_them(a, b):
        return [apply(op, *(a, b & 7 if op in ("shl", "shr") else b, a)[:arity]) for op, arity in ops.items()]

    formula = formula_of(all_of_them, dtype, dtype)
    for op, actual, expected in zip(ops, evaluate(formula.outputs, [x, y]), run(formula, x, y)):
        assert actual.dtype == expected.dtype
        tolerance = 8 * np.finfo(dtype).eps if actual.dtype.kind == "f" else 0
        near_zeros = tolerance / 2 * (op in GAMMAS)
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), tolerance, near_zeros, err_msg=op)
