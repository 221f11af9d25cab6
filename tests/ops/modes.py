"""The ways in which TensorFlow runs a function of the package's ops."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

import tf_ipu_ops as ipu
from tf_ipu_ops.custom_ops.cpu import runtime

MODES = ("cpu", "stock", "xla") if runtime.available() else ("stock", "xla")


def as_function(op):
    return lambda *xs: getattr(ipu, op.python_name)(*xs, **op.parameters)


def derivatives(function, order):
    """A function that gives the value, then every first derivative, and so on, by nested tapes."""

    def levels(xs, depth):
        if depth == 0:
            return [[function(*xs)]]
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(xs)
            lower = levels(xs, depth - 1)
        return [*lower, [dx for y in lower[-1] for dx in tape.gradient(y, xs, unconnected_gradients="zero")]]

    return lambda *xs: tf.nest.flatten(levels(list(xs), order))


def stock_form(traced):
    """A traced function without its marks, so that nothing puts the custom op back."""

    def run(*xs):
        concrete = traced.get_concrete_function(*xs)
        graph_def = concrete.graph.as_graph_def()
        for node in graph_def.node:
            for name in [name for name in node.attr if name.startswith("_ipu")]:
                del node.attr[name]
        imported = tf.compat.v1.wrap_function(lambda: tf.graph_util.import_graph_def(graph_def, name=""), [])
        return imported.prune([x.name for x in concrete.inputs], [y.name for y in concrete.outputs])(*xs)

    return run


def in_modes(function):
    """`function` by mode. "cpu" is the CPU back end, where there is one. The others share one trace."""
    traced = tf.function(function, autograph=False)
    ways = {"cpu": function, "stock": stock_form(traced), "xla": tf.function(traced, jit_compile=True, autograph=False)}
    return {mode: ways[mode] for mode in MODES}


def tensor(x, dtype):
    with np.errstate(all="ignore"):
        return tf.constant(np.asarray(x).astype(tf.as_dtype(dtype).as_numpy_dtype))


def run(function, xs, dtype):
    """`function` of float64 arrays, computed in `dtype`."""
    results = function(*(tensor(x, dtype) for x in xs))
    assert {y.dtype.name for y in results} == {dtype}
    with np.errstate(all="ignore"):
        return [y.numpy().astype(np.float64) for y in results]
