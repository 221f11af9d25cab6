"""The tables beside this file follow the registry of rules, and hold on other processors too."""

from __future__ import annotations

import re

import pytest
import tensorflow as tf

from tests.grappler.harness import Optimized, assert_same, needs_the_pass, whole_numbers
from tests.grappler.lowering import (
    cases,
    test_convolutions,
    test_elementwise,
    test_gathers,
    test_layout,
    test_normalization,
    test_pooling,
    test_products,
    test_random,
    test_rearranging,
    test_reductions,
    test_resizing,
    test_scatters,
    test_segments,
    test_shapes,
    test_variables,
)
from tf_ipu_ops import compiler
from tf_ipu_ops.compiler import Machine, Program, jit, target
from tf_ipu_ops.grappler import marks
from tf_ipu_ops.grappler.lowering import RULES
from tf_ipu_ops.grappler.stock_formulas import CPU_OPS

pytestmark = needs_the_pass
TABLES = (
    test_convolutions,
    test_elementwise,
    test_gathers,
    test_layout,
    test_normalization,
    test_pooling,
    test_products,
    test_random,
    test_rearranging,
    test_reductions,
    test_resizing,
    test_scatters,
    test_segments,
    test_shapes,
)
CASES = [case for table in TABLES for case in table.CASES]
IDENTITIES = ("Identity", "StopGradient", "PreventGradient")


def first_case(op):
    return next(case for case in CASES if op in case.ops.split())


SAMPLES = ("Conv2D", "DepthwiseConv2dNative", "Einsum", "LogSoftmax", "Max", "StatelessRandomUniformV2", "StridedSlice")
one_case_of_each_loop = pytest.mark.parametrize(
    "op", [*SAMPLES, "Cumsum", "GatherV2", "Transpose", "UnsortedSegmentSum"]
)


def test_every_rule_has_a_case():
    """Each stock formula and each of the package's ops has a test of its own; they share one rule."""
    stateful = (test_variables.OPS, test_gathers.VARIABLE_OPS, test_scatters.VARIABLE_OPS, "VariableShape")
    tested = {op for ops in (*stateful, *(case.ops for case in CASES)) for op in ops.split()}
    assert set(RULES) - tested - set(CPU_OPS) == {marks.PACKAGE_OP, *IDENTITIES}


@pytest.mark.parametrize("op", IDENTITIES)
def test_an_identity_does_not_cut_a_kernel(op):
    optimized, x = Optimized(lambda x: getattr(tf.raw_ops, op)(input=x * 2) + 1), whole_numbers((9,))
    assert_same(optimized(x), x * 2 + 1)
    assert [len(kernel.members) for kernel in optimized.report.kernels] == [2]


@one_case_of_each_loop
def test_is_right_with_avx2_only(op, monkeypatch):
    if not target.host().is_x86:
        pytest.skip("This processor cannot run AVX2.")
    monkeypatch.setenv("TF_IPU_OPS_CPU", "haswell")
    assert target.host().vector_bytes == 32
    cases.check(first_case(op), "float32", known=False)


@one_case_of_each_loop
def test_compiles_for_aarch64(op, monkeypatch):
    arm, link, texts = target.NAMED["neoverse-n1"], Program.link, set()

    def for_both(programs, *rest):
        others = [compiler.compile(program.kernel, Machine(arm)) for program in programs]
        texts.update(text for plan in link(others, *rest) for text in plan.sources)
        return link(programs, *rest)

    monkeypatch.setattr(Program, "link", for_both)
    cases.check(first_case(op), "float32", known=True)
    assert any(re.search(r"\bq\d+\b|\.4s", listing) for listing in [jit.assembly(text, arm) for text in texts])
