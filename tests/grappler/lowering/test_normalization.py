from __future__ import annotations

import tensorflow as tf

from tests.grappler.harness import needs_the_pass
from tests.grappler.lowering.cases import (
    Case,
    N,
    check,
    check_open,
    check_raises,
    every_variant,
    with_gradients,
)

pytestmark = needs_the_pass
raw = tf.raw_ops


def batch_norm(version, **settings):
    """With its gradient. TensorFlow has no kernels in float64, so there the reference is its own in float32."""

    def fn(x, dy, *vectors):
        dtype = "float32" if x.dtype == "float64" else x.dtype
        scale, offset, mean, variance = (tf.cast(v, "float32") for v in vectors)
        given = {"x": tf.cast(x, dtype), "scale": scale, "epsilon": 0.01, **settings}
        forward, backward = (getattr(raw, f"FusedBatchNorm{kind}{version}") for kind in ("", "Grad"))
        y, *statistics = forward(offset=offset, mean=mean, variance=abs(variance), **given)
        kept = statistics[2:] if settings["is_training"] else [mean, abs(variance), *statistics[4:]]
        given.pop("exponential_avg_factor", None)
        given.update((f"reserve_space_{i}", v) for i, v in enumerate(kept, 1))
        gradients = backward(y_backprop=tf.cast(dy, dtype), **given)[:3]
        return [tf.cast(result, x.dtype) for result in (y, *statistics[:2], *gradients)]

    return fn


def case(version, shape, dtypes=("float32",), **settings):
    channels = (shape[settings.get("data_format", "NHWC").index("C")],)
    ops = f"FusedBatchNorm{version} FusedBatchNormGrad{version}"
    return Case(ops, batch_norm(version, **settings), [shape, shape, *[channels] * 4], dtypes, exact=False)


CASES = [
    case("", (5, 3, 2, 17), is_training=True),
    case("V2", (5, 3, 2, 4), ("float32", "float16"), is_training=False),
    case("V3", (N, 3, 2, 300), ("float32", "bfloat16"), is_training=True, exponential_avg_factor=0.25),
    case("V3", (1, N, 24, 1), is_training=True, data_format="NCHW"),
    case("V3", (2, 3, 2, 2, 5), is_training=True, data_format="NDHWC"),
    case("V3", (1, 1, 1, 5), is_training=True),
]


@every_variant(CASES)
def test_matches_eager_tensorflow(case, dtype, known):
    check(case, dtype, known)


def test_training_needs_no_running_statistics():
    def fn(x):
        return tf.compat.v1.nn.fused_batch_norm(x, tf.ones(4), tf.zeros(4))[0]

    check_open("FusedBatchNormV3 FusedBatchNormGradV3", with_gradients(fn), [(2, 3, 5, 4), (1, 1, 9, 4)], 2e-6)


def test_a_scale_of_another_length_raises():
    def fn(x, scale):
        return tf.compat.v1.nn.fused_batch_norm(x, scale, scale)

    check_raises(fn, [[tf.ones([2, 2, 2, 3]), tf.ones(1)]], "scale|must be equal")
