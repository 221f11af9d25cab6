"""Runs a function with the pass, and reads its report."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

import tf_ipu_ops as ours
from tests.ipu.conftest import ON_STAND_IN
from tests.ipu.standin import plugin

X = np.random.default_rng(0).uniform(0.5, 2, (4, 6)).astype(np.float32)


def optimized(fn, *arrays, **options):
    """Runs `fn` under the strategy, compares it with eager TensorFlow, and returns the report."""
    args = [tf.constant(x) for x in arrays or [X]]
    if ON_STAND_IN:
        plugin.take_log()
    actual = ours.IPUStrategy(**options).run(tf.function(fn, jit_compile=True), args)
    for a, b in zip(tf.nest.flatten(actual), tf.nest.flatten(fn(*args))):
        np.testing.assert_allclose(a, b, rtol=4e-3 if a.dtype == tf.float16 else 2e-5, atol=1e-5)
    report = ours.reports()[-1]
    if ON_STAND_IN:
        calls = plugin.take_log()
        assert {call.symbol for call in calls} == {k.node.split("/")[-1] for k in report.kernels}
        assert not [step for call in calls for step in call.steps if "unfused" in step]
    return report


def fused(report):
    return [[op for _, op in kernel.members] for kernel in report.kernels]


def reasons(report):
    return " ".join(refusal.reason for refusal in report.declined)
