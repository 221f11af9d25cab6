from __future__ import annotations

import pytest
import tensorflow as tf

import tf_ipu_ops as ipu
from tests.grappler.harness import Optimized, assert_same, needs_the_pass, real_numbers, whole_numbers
from tests.grappler.lowering.cases import (
    WIDE,
    Case,
    N,
    check,
    check_declined,
    every_variant,
    with_gradients,
    with_neighbours,
)
from tf_ipu_ops.compiler.target import Target
from tf_ipu_ops.ir.dtypes import HALVES

pytestmark = needs_the_pass
raw = tf.raw_ops


def matmul(**flags):
    return lambda x, y: tf.matmul(x, y, **flags)


def einsum(equation):
    return lambda x, y: tf.einsum(equation, x, y)


def two_layers(x, w, bias, v):
    return tf.nn.relu(tf.nn.bias_add(x @ w, bias)) @ v


def shared_weight(x, w, bias):
    """The terms of each gradient share one accumulator."""
    for _ in range(3):
        x = tf.nn.bias_add(x @ w, bias) % 3 - 1
    return x


def sums_with_other_uses(x, y):
    """A sum cannot share an accumulator if it is fetched, added twice, subtracted or ignored."""
    a, b, c, d = (tf.matmul(u, v, transpose_a=True) for u, v in ((x, x), (x, y), (y, x), (y, y)))
    p, q, r, s = (tf.reduce_sum(u, 0) for u in (x, y, x * y, x - y))
    return a, a + b, c + c + d, p - q, ipu.elementwise(lambda u, v: u + 1)(r, s)


CASES = [
    Case("MatMul", with_gradients(matmul()), [(N, 38), (38, 70)], ("bfloat16",)),
    Case("MatMul", with_gradients(lambda x, y: tf.transpose(x)[2:] @ y[:, 1:]), [(600, 42), (600, 521)], ("bfloat16",)),
    Case("MatMul", with_gradients(matmul()), [(N, 37), (37, 21)], HALVES),
    Case("Einsum", einsum("abc,adc->abd"), [(N, 3, 300), (N, 5, 300)], HALVES),
    *(Case("MatMul", matmul(), [(N, 13), (13, columns)]) for columns in (1, 3, 16, 50, 64, 131)),
    Case("MatMul", matmul(), [(N, 1), (1, 9)]),
    Case("MatMul", with_gradients(matmul()), [(N, 29), (29, 43)], WIDE),
    Case("MatMul", matmul(transpose_a=True), [(N, 19), (N, 35)], WIDE),
    Case("MatMul", matmul(transpose_a=True), [(N, 100), (N, 200)]),
    Case("MatMul", matmul(transpose_b=True), [(N, 19), (35, 19)]),
    Case("MatMul", matmul(transpose_a=True, transpose_b=True), [(19, N), (35, 19)]),
    Case("MatMul", matmul(), [(7, 19), (19, N)]),
    Case("MatMul", matmul(), [(5, N), (N, 18)]),
    Case("MatMul", matmul(), [(N, 1100), (1100, 20)]),
    Case("MatMul", with_gradients(matmul()), [(N, 300), (300, 470)]),
    Case("MatMul", with_gradients(matmul()), [(40, 513), (513, 257)], WIDE),  # One column beyond the last panel.
    Case("MatMul", with_gradients(matmul()), [(40, 520), (520, 512)], WIDE),
    Case("MatMul", matmul(transpose_b=True), [(17, 3000), (50, 3000)]),
    Case("MatMul AddN", with_gradients(shared_weight), [(N, 12), (12, 12), (12,)]),
    Case("MatMul Sum", sums_with_other_uses, [(N, 12), (N, 12)]),
    Case("MatMul", matmul(transpose_b=True), [(1, 40), (33, 40)]),
    Case("MatMul BiasAdd Relu", with_gradients(two_layers), [(37, 11), (11, 20), (20,), (20, 3)]),
    Case("BatchMatMulV2", with_gradients(matmul()), [(N, 2, 9, 5), (N, 2, 5, 17)], WIDE),
    Case("BatchMatMulV2", matmul(transpose_b=True), [(N, 1, 6, 5), (3, 7, 5)]),
    Case("BatchMatMul", lambda x, y: raw.BatchMatMul(x=x, y=y, adj_x=True), [(N, 4, 6), (N, 4, 9)]),
    Case("BatchMatMulV3", lambda x, y: raw.BatchMatMulV3(x=x, y=y, Tout=x.dtype), [(N, 4, 6), (6, 9)]),
    Case("Einsum", with_gradients(einsum("abc,cde->abde")), [(N, 5, 12), (12, 3, 8)], WIDE),
    Case("Einsum", with_gradients(einsum("aecd,abcd->acbe")), [(N, 9, 2, 8), (N, 7, 2, 8)]),
    Case("Einsum", einsum("...ij,...jk->...ki"), [(N, 1, 3, 4), (2, 4, 5)]),
    Case("Einsum", einsum("ab,ab->a"), [(N, 21), (N, 21)]),
    Case("Einsum", einsum("ab,c->ca"), [(N, 4), (6,)]),
    Case("Einsum", einsum("ab,b->"), [(N, 4), (4,)]),
]


@every_variant(CASES)
def test_matches_eager_tensorflow(case, dtype, known):
    check(case, dtype, known)


@pytest.mark.parametrize(("terms", "declared"), [(50_000, 50_000), (50_000, None)])
def test_a_long_sum_of_products_is_as_accurate_as_tensorflows(terms, declared):
    x, y = abs(real_numbers((8, terms))), abs(real_numbers((terms, 2), seed=1))
    optimized = Optimized(with_neighbours(matmul()), [tf.TensorSpec([8, declared]), tf.TensorSpec([declared, 2])])
    exact = tf.cast(x, "float64") @ tf.cast(y, "float64")
    assert_same(optimized(x, y)[0], tf.cast(exact, "float32"), 1e-6)  # One running sum is off by 1e-5.
    assert "MatMul" in optimized.fused_ops


@pytest.mark.parametrize(
    ("fn", "dtype", "reason"),
    [(matmul(), "int32", "products of int32"), (einsum("aa,ab->b"), "float32", "diagonal")],
)
def test_declines(fn, dtype, reason):
    check_declined(fn, [whole_numbers((3, 3), dtype)] * 2, reason)


def test_a_large_bfloat16_product_is_left_to_a_matrix_unit(monkeypatch):
    has = Target.has
    monkeypatch.setattr(Target, "has", lambda self, feature: feature == "amx-bf16" or has(self, feature))
    check_declined(matmul(), [whole_numbers((256, 256), "bfloat16")] * 2, "matrix unit")
