"""Products of bfloat16 in pairs, interpreted, so that any processor can check them."""

from __future__ import annotations

import dataclasses

import numpy as np
import pytest
import tensorflow as tf

from tf_ipu_ops.compiler import Machine, target
from tf_ipu_ops.compiler.costs import Costs
from tf_ipu_ops.compiler.schedule import pairing, sums
from tf_ipu_ops.ir.builder import Builder
from tf_ipu_ops.ir.interpreter import interpret
from tf_ipu_ops.ir.products import einsum
from tf_ipu_ops.ir.verifier import verify

PLAIN = target.NAMED["skylake-avx512"]
COSTS = Costs(Machine(dataclasses.replace(PLAIN, features=f"{PLAIN.features},+avx512bf16")))


@pytest.mark.parametrize(
    ("equation", "shapes", "is_paired"),
    [
        ("mk,kn->mn", [(5, 6), (6, 7)], True),
        ("km,kn->mn", [(8, 3), (8, 5)], True),
        ("mk,kn->mn", [(4, 5), (5, 6)], False),
    ],
)
def test_an_even_number_of_terms_is_paired(equation, shapes, is_paired):
    b = Builder()
    kernel = b.finish([einsum(b, equation, *(b.widened(b.argument("bfloat16", shape)) for shape in shapes))], {})
    arranged = [part for stage in kernel.stages for part in sums.arrange(stage, COSTS, (), ())]
    kernel.stages = pairing.pair_terms(arranged, COSTS, kernel.results)
    verify(kernel)
    assert (kernel.stages[-1].packed is not None) == is_paired
    arrays = [np.random.default_rng(0).integers(-9, 9, shape) for shape in shapes]
    (product,), _ = interpret(kernel, [x.astype(tf.bfloat16.as_numpy_dtype) for x in arrays])
    np.testing.assert_array_equal(product, np.einsum(equation, *arrays))
