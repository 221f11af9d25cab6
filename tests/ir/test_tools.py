"""The printer, the verifier and the interpreter."""

from __future__ import annotations

import dataclasses
import operator

import numpy as np
import pytest

from tf_ipu_ops.compiler import Machine, target
from tf_ipu_ops.compiler.costs import Costs
from tf_ipu_ops.compiler.schedule import sums
from tf_ipu_ops.ir import printer, sizes
from tf_ipu_ops.ir.builder import Builder
from tf_ipu_ops.ir.formula import apply, placeholder
from tf_ipu_ops.ir.interpreter import RefusedError, interpret
from tf_ipu_ops.ir.kernel import Store
from tf_ipu_ops.ir.products import einsum
from tf_ipu_ops.ir.segments import reduce_segments, scan
from tf_ipu_ops.ir.verifier import InvalidKernelError, verify

n = sizes.symbol(0)
X, W = np.arange(-6, 8, dtype="float32").reshape(7, 2), np.arange(6, dtype="float32").reshape(3, 2)


def strided_convolution():
    """With its sum, a check, a condition and an update."""
    b = Builder()
    x, w = b.argument("float32", (n, 2)), b.argument("float32", (3, 2), variable=True)
    b.origin, b.kernel.conditions[n - 2] = "conv", "conv"
    count = sizes.extent((n + 1) // 2)
    y = einsum(b, "itc,tc->i", x.extended(0, -1, 2 * count + 1).windows(0, count, 2, 3), w)
    b.origin = "rest"
    b.check(b.map(lambda v: v > 100, y))
    total = b.sum(b.map(lambda v: apply("maximum", v, 0) * v, y), [0])
    return b.finish([y], {w.buffer: b.map(operator.sub, w, total)})


def test_the_text_of_a_kernel():
    assert printer.text(strided_convolution()).splitlines()[:6] == [
        "input in0: float32[n0, 2]",
        "variable var0: float32[3, 2]",
        "size s0 = (n0 + 1) // 2",
        "require n0 - 2 >= 0  # conv",
        "for i < s0, j < 3, k < 2:  # conv",
        "  out0[i] = sum((in0[4*i + 2*j + k - 2] if 0 <= 2*i + j - 1 < n0 else 0) * var0[2*j + k] over j, k)",
    ]
    assert printer.text(strided_convolution()).splitlines()[-5:-1] == [
        "for i < 6:  # rest",
        "  new_var0[i] = var0[i] - t4[0]",
        "refuse if invalid0",
        "assign var0 = new_var0",
    ]


def test_a_kernel_means_what_numpy_computes():
    kernel = strided_convolution()
    verify(kernel)
    padded = np.pad(X, [(1, 1), (0, 0)])
    y = np.array([(padded[i : i + 3] * W).sum() for i in range(0, 7, 2)])
    (output,), (variable,) = interpret(kernel, [X, W])
    np.testing.assert_array_equal(output, y)
    np.testing.assert_array_equal(variable, W - (np.maximum(y, 0) * y).sum())


@pytest.mark.parametrize(
    ("x", "message"), [(X[:1], "conv needs n0 - 2 >= 0"), (X * 50, "check"), (X.T, "Argument 0"), (X[:0], "1 or more")]
)
def test_arguments_are_refused(x, message):
    with pytest.raises(RefusedError, match=message):
        interpret(strided_convolution(), [x, W])


def test_a_gather_takes_a_bad_index_for_0():
    b = Builder()
    kernel = b.finish([b.gather(b.argument("float32", (n, 2)), b.argument("int32", (4,)), 0)], {})
    verify(kernel)
    assert "out0[2*i + j] = in0[j + (2)*index]" in printer.text(kernel)
    (output,), _ = interpret(kernel, [X, np.int32([6, -1, 7, 2])])
    np.testing.assert_array_equal(output, X[[6, 0, 0, 2]])


@pytest.mark.parametrize(
    ("count", "kind"), [(3, "row in0[i] of 3 from out0[0] += 16 from in1[16*i]"), (99_999, "lists")]
)
def test_a_segment_sum_in_both_its_forms(count, kind):
    b, rows = Builder(), np.tile(X, 8)
    labels = b.argument("int32", (7,))
    kernel = b.finish([reduce_segments(b, "add", b.argument("float32", (7, 16)), labels, count)], {})
    kernel.stages = sums.arrange(kernel.stages[0], Costs(Machine(target.NAMED["haswell"], 2)), (), ())
    verify(kernel)
    assert kind in printer.text(kernel)
    (output,), _ = interpret(kernel, [np.int32([0, 2, -1, 2, 0, 0, count]), rows])
    np.testing.assert_array_equal(output[:3], [rows[[0, 4, 5]].sum(0), rows[0] * 0, rows[[1, 3]].sum(0)])
    assert not output[3:].any()


def test_a_scan():
    b = Builder()
    kernel = b.finish([scan(b, "add", b.argument("float32", (n, 2)), 0, is_reversed=True, is_exclusive=True)], {})
    verify(kernel)
    assert "reversed exclusive running add(n0 rows of 2 from in0[0])" in printer.text(kernel)
    np.testing.assert_array_equal(interpret(kernel, [X]).outputs[0], X.sum(0) - X.cumsum(0))


def spoiled(change):
    """Two maps in a row, of which `change` alters the first."""
    b = Builder()
    kernel = b.finish([b.map(operator.neg, b.map(abs, b.argument("float32", (4,))))], {})
    kernel.stages[0] = dataclasses.replace(kernel.stages[0], **change(kernel.stages[0], kernel))
    return kernel


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s, k: {"loops": (5,)}, "leaves its buffer"),
        (lambda s, k: {"loops": (n - 1,)}, "may be empty"),
        (lambda s, k: {"loops": (2, 2)}, "one stride for each loop"),
        (lambda s, k: {"reads": k.stages[1].writes}, "not yet written"),
        (lambda s, k: {"writes": s.reads}, "writes to an argument"),
        (lambda s, k: {"writes": (s.writes[0]._replace(strides=(0,)),)}, "without a reduction"),
        (lambda s, k: {"stores": (Store((placeholder(1, "float32"),)),)}, "no float32 read for input 1"),
        (lambda s, k: {"stores": (Store((placeholder(0, "float32") > 0,)),)}, "another dtype"),
    ],
)
def test_the_verifier_names_a_fault(change, message):
    with pytest.raises(InvalidKernelError, match=f"Stage 0.*{message}"):
        verify(spoiled(change))


@pytest.mark.parametrize(("loops", "message"), [((3,), "Stage 1.*not written"), ((5,), "Stage 0.*0 to 4 in a buffer")])
def test_the_interpreter_watches_each_element(loops, message):
    with pytest.raises(InvalidKernelError, match=message):
        interpret(spoiled(lambda s, k: {"loops": loops}), [np.ones(4, "float32")])


def test_the_interpreter_lets_no_element_be_written_twice():
    kernel = spoiled(lambda s, k: {})
    kernel.stages.insert(0, kernel.stages[0])
    with pytest.raises(InvalidKernelError, match="written twice"):
        interpret(kernel, [np.ones(4, "float32")])
