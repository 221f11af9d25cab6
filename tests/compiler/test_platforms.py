"""Whole training steps on the processors that this machine is not."""

from __future__ import annotations

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tf_ipu_ops import grappler
from tf_ipu_ops.compiler import Program, jit, target
from tf_ipu_ops.custom_ops.cpu import plans
from tf_ipu_ops.reporting.explain import explain
from tf_ipu_ops.reporting.report import reports


def gradients_of_a_varied_model(dtype: str):
    """Convolutions, products, reductions and transcendentals, at sizes that leave every vector width a remainder."""
    keras.utils.set_random_seed(0)
    image = keras.Input((7, 7, 3), dtype=dtype)
    x = layers.Conv2D(19, 1, activation="gelu", dtype=dtype)(image)
    x = layers.DepthwiseConv2D(3, padding="same", activation="silu", dtype=dtype)(x)
    x = layers.LayerNormalization(dtype=dtype)(layers.GlobalAveragePooling2D(dtype=dtype)(x))
    model = keras.Model(image, layers.Dense(5, "softmax", dtype=dtype)(layers.Dense(37, "tanh", dtype=dtype)(x)))

    def gradients(images):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.math.log(model(images)[:, 0]))
        return tape.gradient(loss, model.trainable_variables)

    return gradients, tf.random.normal((11, 7, 7, 3), dtype=dtype)


@pytest.mark.skipif(not target.host().is_x86, reason="runs AVX2 code")
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float64", 1e-11)])
def test_avx2_code_is_right(monkeypatch, dtype, tolerance):
    monkeypatch.setenv("TF_IPU_OPS_CPU", "haswell")
    gradients, images = gradients_of_a_varied_model(dtype)
    for got, expected in zip(grappler.optimize(gradients)(images), gradients(images)):
        np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * np.abs(expected).max())
    code = jit.assembly(max(reports()[-1].kernels[0].sources, key=len), target.host())
    assert "ymm" in code
    assert "zmm" not in code


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_compiles_for_aarch64(monkeypatch, dtype):
    arm, objects = target.NAMED["neoverse-n1"], []

    def cross_compile(programs):
        for plan in Program.link(programs, lambda dtype: 0):
            objects.extend(jit.compile_object(text, arm) for text in plan.sources)
        return [plans.Linked(b"", ())] * len(programs)  # `explain` runs nothing.

    monkeypatch.setattr(target, "_resolve", lambda name: arm)
    monkeypatch.setattr(plans, "link", cross_compile)
    explain(*gradients_of_a_varied_model(dtype))
    assert {code[18] for code in objects} == {183}  # ELF's number for the machine.
