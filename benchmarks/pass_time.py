"""How the pass's own time grows with the graph."""

from __future__ import annotations

import functools

import tensorflow as tf

from benchmarks.suite import Row, Suite
from tf_ipu_ops.reporting.explain import explain

_NODES_A_LAYER = 8


def measure(nodes: int, seconds: float) -> Row:
    def network(x: tf.Tensor, weights: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
        for _ in range(nodes // _NODES_A_LAYER):
            h = tf.tanh(x @ weights + bias)
            x = x + h * tf.sigmoid(h) - tf.square(h)
        return x

    traced = tf.function(network)
    reports = [explain(traced, tf.ones((64, 32)), tf.eye(32), tf.ones(32)) for _ in range(2)]
    milliseconds = reports[-1].seconds * 1e3
    return {"milliseconds": milliseconds, "microseconds a node": milliseconds * 1e3 / nodes}


SUITE = Suite(
    "The pass's time on a deep residual network, with its kernels already compiled.",
    {f"{nodes} nodes": functools.partial(measure, nodes) for nodes in (2_000, 20_000)},
)
