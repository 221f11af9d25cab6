"""Runs a function through the pass, and says what the pass did and whether its kernels really ran."""

from __future__ import annotations

import contextlib

import numpy as np
import pytest
import tensorflow as tf

from tf_ipu_ops import grappler
from tf_ipu_ops.custom_ops.cpu import runtime
from tf_ipu_ops.reporting.report import reports

needs_the_pass = pytest.mark.skipif(tf.__version__.startswith("2.6."), reason="The host runs stock ops there.")


class Optimized:
    """`fn` with the pass, for arguments that fit `signature`, if there is one."""

    def __init__(self, fn, signature=None, decorator=grappler.optimize, **options):
        function = decorator(tf.autograph.experimental.do_not_convert(lambda *args: fn(*args)), **options)
        self.function = function if signature is None else function.get_concrete_function(*signature)
        self.report = None
        self.fallbacks = 0
        """How many kernels ran their original nodes in the last call."""

    def __call__(self, *args):
        fallbacks, earlier = runtime.fallback_runs(), reports()
        try:
            return self.function(*args)
        finally:
            self.fallbacks = runtime.fallback_runs() - fallbacks
            new = [report for report in reports() if not any(report is old for old in earlier)]
            self.report = new[-1] if new else self.report

    @property
    def fused_ops(self):
        return {op for kernel in self.report.kernels for _, op in kernel.members}


def stock_copy(x):
    """`x`, by a stateless op that no kernel takes."""
    return tf.math.nextafter(x, x)


def whole_numbers(shape, dtype="float32", seed=0, low=-4, high=4):
    """Sums and products of these are exact in any order, so even a convolution has one right answer."""
    return _tensor(np.random.default_rng(seed).integers(low, high + 1, shape), dtype)


def real_numbers(shape, dtype="float32", seed=0):
    return _tensor(np.random.default_rng(seed).standard_normal(shape), dtype)


def _tensor(array, dtype):
    return tf.constant(np.asarray(array).astype(tf.as_dtype(dtype).as_numpy_dtype))


def assert_same(actual, expected, tolerance=0.0, what=""):
    """`tolerance` is a share of each tensor's largest element."""
    actual, expected = tf.nest.flatten(actual), tf.nest.flatten(expected)
    types = [[(x.dtype.name, tuple(x.shape)) for x in tensors] for tensors in (actual, expected)]
    assert types[0] == types[1], f"{what} {types}"
    for got, wanted in zip(actual, expected):
        x, y = (to_array(t).astype("float64") if t.dtype.is_floating else t.numpy() for t in (got, wanted))
        if tolerance and got.dtype.is_floating:
            scale = np.abs(y).max(initial=0, where=np.isfinite(y))
            np.testing.assert_allclose(x, y, rtol=0, atol=tolerance * scale, err_msg=what)
        else:
            np.testing.assert_array_equal(x, y, err_msg=what)


def to_array(x):
    return np.asarray(x.numpy())


def bits(tensors):
    return [to_array(x).tobytes() for x in tf.nest.flatten(tensors)]


@contextlib.contextmanager
def stock_rewriting(wanted):
    """Grappler reassociates the nodes that stay with TensorFlow, so only without it do they round as eager ops do."""
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": not wanted})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})
