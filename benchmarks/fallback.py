"""What a call costs when its kernels fall back every time."""

from __future__ import annotations

import functools
import warnings

import numpy as np
import tensorflow as tf

import tf_ipu_ops as ipu
from benchmarks.suite import VS_STOCK, Row, Suite
from tf_ipu_ops.timing import interleaved


def _random(*shape: int) -> tf.Tensor:
    return tf.constant(np.random.default_rng(0).normal(size=shape) / 8, tf.float32)


def _broadcast(body, rows: int, width: int):
    """The kernel expects as many rows of `y` as of `x`, and gets one."""
    return lambda x, y: body(x + y), [tf.TensorSpec([None, width])] * 2, [_random(rows, width), _random(1, width)]


def chain(rows: int):
    return _broadcast(lambda x: 0.5 * x * (1 + tf.tanh(0.8 * (x + 0.045 * x**3))), rows, 256)


def dense():
    weights = [(tf.Variable(_random(128, 128)), tf.Variable(_random(128))) for _ in range(6)]
    return _broadcast(lambda x: functools.reduce(lambda h, w: tf.nn.relu(h @ w[0] + w[1]), weights, x), 1024, 128)


def branches():
    """Each branch is too small for two threads, so only running them side by side uses both."""

    def branch(x, i):
        return functools.reduce(lambda h, _: tf.sin(h) + float(i), range(16), x * (i + 2.0))

    return _broadcast(lambda x: tf.add_n([branch(x, i) for i in range(8)]), 32, 128)


def pooling():
    """A window with nothing finite fails a check, after the convolution has run."""
    kernel, bias = tf.Variable(_random(3, 3, 8, 16)), tf.Variable(_random(16))

    def fn(x, mask):
        return tf.nn.max_pool2d(
            tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(x, kernel, 1, "SAME"), bias)) + mask, 2, 2, "VALID"
        )

    return fn, None, [_random(32, 32, 32, 8), tf.fill([32, 32, 1], -np.inf)]


def measure(make, seconds: float) -> Row:
    fn, signature, args = make()
    # Not `optimize`, whose quicker call would hide the cost.
    forms = {name: tf.function(fn, input_signature=signature) for name in ("stock", "ours")}
    with ipu.enabled():
        forms["ours"](*args)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ipu.SlowPathWarning)
        times = interleaved({name: functools.partial(form, *args) for name, form in forms.items()}, seconds)
    report = ipu.reports()[-1]
    if report.fallbacks != report.calls:
        raise RuntimeError(f"Only {report.fallbacks} of {report.calls} calls fell back.")
    return times


CASES = {
    "chain of 2 rows": functools.partial(chain, 2),
    "chain of 4096 rows": functools.partial(chain, 4096),
    "dense layers": dense,
    "branches": branches,
    "failed check": pooling,
}
SUITE = Suite(
    "Milliseconds for a call in which every kernel falls back, against a plain `tf.function`.",
    {name: functools.partial(measure, make) for name, make in CASES.items()},
    ratios=(VS_STOCK,),
)
