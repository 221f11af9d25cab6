"""The options mean the same, and fail the same, wherever the pass is turned on."""

from __future__ import annotations

import itertools

import pytest
import tensorflow as tf

import tf_ipu_ops as ipu
from tests.grappler.harness import Optimized, assert_same, bits, needs_the_pass, stock_copy, whole_numbers
from tf_ipu_ops.grappler.options import MANDATORY_PATTERNS

CALLERS = {
    "enable": ipu.enable,
    "optimize": lambda **options: ipu.optimize(tf.abs, **options),
    "explain": lambda **options: ipu.explain(tf.abs, tf.ones([2]), **options),
}
MISTAKES = [
    ({"fusion": True}, TypeError, "takes the options fuse, inplace.*fusion"),
    ({"fuse": "no"}, TypeError, "`fuse`. Received: 'no'"),
    ({"inplace": 0}, TypeError, "`inplace`. Received: 0"),
    ({"patterns": "ReciprocalGrad"}, TypeError, "`patterns`. Received: 'ReciprocalGrad'"),
    ({"patterns": {"Recipocal": True}}, ValueError, "knows the patterns.*Recipocal"),
    ({"patterns": []}, ValueError, "mandatory pattern: ReciprocalGrad"),
    *(({"patterns": {name: False}}, ValueError, f"mandatory pattern: {name}") for name in MANDATORY_PATTERNS),
    ({"inplace_priorities": ["ReluInplace"]}, TypeError, "`inplace_priorities`. Received"),
    ({"inplace_priorities": {"ReluInplace": float("nan")}}, TypeError, "`inplace_priorities`. Received"),
    ({"inplace_priorities": {"RleuInplace": 1}}, ValueError, "no such in-place variant.*RleuInplace"),
]


def fn(x):
    return ipu.relu(stock_copy(x)) * 2 + 1


def fused_sizes(report):
    return [len(kernel.members) for kernel in report.kernels]


@pytest.mark.parametrize("caller", CALLERS)
@pytest.mark.parametrize(("options", "error", "message"), MISTAKES)
def test_a_mistake_names_the_caller_and_what_it_received(caller, options, error, message):
    with pytest.raises(error, match=f"^{caller} .*{message}"):
        CALLERS[caller](**options)


def test_optimize_needs_a_function():
    with pytest.raises(TypeError, match=r"optimize needs a function or a model\. Received: 3"):
        ipu.optimize(3)


@needs_the_pass
@pytest.mark.parametrize(("fuse", "inplace"), list(itertools.product([False, True], repeat=2)))
def test_each_switch_works_alone_and_everywhere(fuse, inplace):
    x = whole_numbers((40,))
    optimized = Optimized(fn, fuse=fuse, inplace=inplace)
    assert_same(optimized(x), fn(x))
    with ipu.enabled(fuse=fuse, inplace=inplace):
        assert_same(tf.function(fn, autograph=False)(x), fn(x))
    for report in (optimized.report, ipu.reports()[-1], ipu.explain(fn, x, fuse=fuse, inplace=inplace)):
        assert (fused_sizes(report), bool(report.inplace)) == ([3 if fuse else 1], inplace)


@needs_the_pass
def test_the_outermost_functions_options_hold():
    optimized = Optimized(lambda x: ipu.optimize(fn, fuse=False)(x))
    with ipu.enabled(fuse=False):
        optimized(whole_numbers((40,)))
    assert fused_sizes(optimized.report) == [3]


@needs_the_pass
def test_a_function_keeps_the_form_in_which_it_first_ran():
    """Only the pass leaves this sum in its order."""

    def guarded(x):
        return (1 - x) + 1e-9

    x, stock, optimized = tf.ones([8]), tf.function(guarded), tf.function(lambda x: guarded(x))
    first = stock(x)
    with ipu.enabled():
        assert_same([stock(x), optimized(x)], [first, guarded(x)])
    assert bits(optimized(x)) == bits(guarded(x)) != bits(first)
