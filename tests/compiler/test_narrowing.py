"""Narrow products with each kind of instruction, against the interpreter and against float64."""

from __future__ import annotations

import dataclasses
import random

import numpy as np
import pytest

from tests.compiler import launcher
from tests.compiler.test_random_kernels import thresholds
from tf_ipu_ops import compiler
from tf_ipu_ops.compiler import jit
from tf_ipu_ops.compiler.machine import BYTE_PRODUCTS
from tf_ipu_ops.compiler.target import NAMED, host
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.builder import Builder
from tf_ipu_ops.ir.interpreter import interpret
from tf_ipu_ops.ir.products import einsum
from tf_ipu_ops.ir.verifier import verify


def extended(name, feature):
    return dataclasses.replace(NAMED[name], features=f"{NAMED[name].features},+{feature}")


TARGETS = {
    "avx512vnni": (extended("skylake-avx512", "avx512vnni"), "int8", "vpdpbusd"),
    "avxvnni": (extended("haswell", "avxvnni"), "int8", "vpdpbusd"),
    "avx512bw": (NAMED["skylake-avx512"], "int8", "vpmaddubsw"),
    "avx2": (NAMED["haswell"], "int8", "vpmaddubsw"),
    "avx512bf16": (extended("skylake-avx512", "avx512bf16"), "bfloat16", "vdpbf16ps"),
}
ROWS = sizes.extent(sizes.symbol("n0"))


def windows(x):
    """Three taps along axis 1, with a stride of 2 and zeros around."""
    return x.extended(1, -1, x.shape[1] + 2).windows(1, (x.shape[1] + 1) // 2, 2, 3)


CASES = {
    "matrix": ("mk,kn->mn", (13, 192), (192, 150), None),
    "open rows": ("mk,kn->mn", (ROWS, 144), (144, 128), None),
    "transposed": ("km,nk->mn", (128, 9), (131, 128), None),
    "ragged terms": ("mk,kn->mn", (7, 131), (131, 128), None),
    "runs of terms": ("mk,kn->mn", (11, 4224), (4224, 130), None),
    "heads": ("bhtd,hdn->btn", (2, 4, 5, 32), (4, 32, 128), None),
    "groups": ("mgk,kgn->mgn", (6, 2, 128), (128, 2, 128), None),
    "windows": ("bptc,tcn->bpn", (2, 9, 96), (3, 96, 200), windows),
}
ONE_ROW = ("mk,kn->mn", (1, 260), (260, 150), None)


def compiled(case, target, precision, threads=2):
    """The program, the kernel as it was given, and as it is after each step."""
    equation, x_shape, weight_shape, view = case
    b = Builder()
    b.origin = "product"
    x, weight = b.argument("float32", x_shape), b.argument("float32", weight_shape)
    kernel = b.finish([einsum(b, equation, view(x) if view else x, weight)], {})
    kernel.steady, kernel.precisions, steps = {weight.buffer}, {"product": precision}, []
    with thresholds(_FEWEST_USES=1):
        machine = compiler.Machine(target, threads, l2=128 << 10)
        program = compiler.compile(kernel, machine, lambda _, changed: steps.append(changed))
    return program, kernel, steps


def launched(program, arguments):
    if not program.machine.target.enabled_features <= host().enabled_features:
        pytest.skip("This processor lacks the instructions.")
    (plan,) = compiler.Program.link([program], launcher.dtype_number)
    return launcher.in_a_child(lambda: launcher.Launch(plan, random.Random(0)).run(arguments).outputs[0])


def normal(case):
    rng = np.random.default_rng(0)
    return [rng.standard_normal([sizes.estimate(n, 10) for n in shape], "float32") for shape in case[1:3]]


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def assert_right(case, target, precision, form):
    program, kernel, steps = compiled(case, target, precision)
    assert program.narrowed == {"product": form}
    for step in steps:
        verify(step)
    arguments = normal(case)
    result = launched(program, arguments)
    assert 1e-4 < error(result, interpret(kernel, arguments).outputs[0]) < (0.015 if precision == "int8" else 0.003)
    assert error(result, interpret(steps[-1], arguments).outputs[0]) < 1e-5


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("feature", ["avx512vnni", "avx2"])
def test_int8_products(case, feature):
    assert_right(CASES[case], *TARGETS[feature][:2], "int8")


@pytest.mark.parametrize("case", ["matrix", "transposed", "windows"])
@pytest.mark.parametrize("feature", ["avxvnni", "avx512bw", "avx512bf16"])
def test_the_other_instructions(case, feature):
    target, precision, _ = TARGETS[feature]
    assert_right(CASES[case], target, precision, precision)


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
@pytest.mark.parametrize("cpu", NAMED)
def test_one_row_narrows_only_the_weight(precision, cpu):
    program, *_ = compiled(ONE_ROW, NAMED[cpu], precision)
    (plan,) = compiler.Program.link([program], launcher.dtype_number)
    assert plan.image and program.packed_bytes < (0.35 if precision == "int8" else 0.7) * 4 * 260 * 150
    assert_right(ONE_ROW, NAMED[cpu], precision, f"{precision} weights")


@pytest.mark.parametrize("feature", TARGETS)
def test_each_instruction_compiles(feature):
    assert {row.feature for row in BYTE_PRODUCTS} <= set(TARGETS)
    target, precision, instruction = TARGETS[feature]
    (plan,) = compiler.Program.link([compiled(CASES["matrix"], target, precision)[0]], launcher.dtype_number)
    assert instruction in jit.assembly(max(plan.sources, key=len), target)


@pytest.mark.parametrize(("cpu", "precision"), [("haswell", "bfloat16"), ("neoverse-n1", "int8")])
def test_many_rows_stay_in_float32_without_the_instructions(cpu, precision):
    assert compiled(CASES["matrix"], NAMED[cpu], precision)[0].narrowed == {}


@pytest.mark.parametrize("feature", [row.feature for row in BYTE_PRODUCTS])
def test_the_largest_bytes_do_not_saturate(feature):
    x, weight = np.ones((13, 192), "float32"), np.ones((192, 150), "float32")
    x[::2], weight[:, ::2] = -1, -1
    program, *_ = compiled(CASES["matrix"], *TARGETS[feature][:2])
    np.testing.assert_allclose(launched(program, [x, weight]), x @ weight, rtol=1e-6)
