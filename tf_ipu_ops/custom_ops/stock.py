"""The stock back end: a formula as TensorFlow's own ops, for XLA, GPUs and stored graphs."""

from __future__ import annotations

import functools
import math
from typing import Callable, Sequence

import tensorflow as tf

from tf_ipu_ops import compat
from tf_ipu_ops.ir import dtypes
from tf_ipu_ops.ir.formula import Expr, Formula, walk
from tf_ipu_ops.ir.primitives import TRANSCENDENTALS

Kernel = Callable[..., tf.Tensor]


def _via_int64(kernel: Kernel) -> Kernel:
    """`kernel` for every integer type, where TensorFlow has it for int32 and int64 only. Both wrap alike."""

    def widened(*args: tf.Tensor) -> tf.Tensor:
        if args[0].dtype in (tf.int32, tf.int64):
            return kernel(*args)
        return tf.cast(kernel(*(tf.cast(x, tf.int64) for x in args)), args[0].dtype)

    return widened


def _without_trap(divide: Kernel) -> Kernel:
    return lambda x, y: divide(x, tf.where(tf.equal(y, 0), tf.ones([], y.dtype), y))


def _fmod(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """By way of FloorMod, which unlike TruncateMod is a TFLite builtin. They agree on operands of one sign."""
    return tf.math.floormod(tf.abs(x), tf.abs(y)) * tf.where(tf.equal(x, 0), x, tf.sign(x))


_FLOAT: dict[str, Kernel] = {
    **{name: getattr(tf.math, name) for name in (*TRANSCENDENTALS, "floor", "ceil", "sqrt", "atan2", "pow")},
    **{name: getattr(tf.math, name) for name in ("abs", "add", "maximum", "minimum")},
    "neg": tf.negative,
    "sub": tf.subtract,
    "mul": tf.multiply,
    "div": tf.realdiv,
    "fmod": _fmod,
    "rint": tf.round,  # Ties go to even in both; only Round is a TFLite builtin.
    "lt": tf.less,
    "le": tf.less_equal,
    "eq": tf.equal,
    "ne": tf.not_equal,
}

_INTEGER: dict[str, Kernel] = {
    **_FLOAT,
    "neg": _via_int64(tf.negative),
    "abs": lambda x: x if x.dtype.is_unsigned else tf.abs(x),
    "mul": lambda x, y: (_via_int64(tf.multiply) if x is y else tf.multiply)(x, y),  # Grappler makes x * x a Square.
    "pow": _via_int64(tf.pow),
    "div": _without_trap(tf.truncatediv),
    "fmod": _without_trap(_via_int64(tf.truncatemod)),
    "and": tf.bitwise.bitwise_and,
    "or": tf.bitwise.bitwise_or,
    "xor": tf.bitwise.bitwise_xor,
    "not": tf.bitwise.invert,
}

_BOOL: dict[str, Kernel] = {
    "and": tf.logical_and,
    "or": tf.logical_or,
    "xor": tf.not_equal,
    "not": lambda x: tf.not_equal(x, True),  # Grappler turns LogicalNot(x < y) into x >= y, which NaN tells apart.
    "eq": tf.equal,
    "ne": tf.not_equal,
}

# The operands that XLA or Grappler would merge into each primitive, changing what overflows or cancels:
# (g / d) / d to g / (d * d), (1 - x) + c to (1 + c) - x, a / exp(b) to a * exp(-b), maximum(x, c * x) to LeakyRelu.
_MERGED_OPERANDS = {
    "add": ("add", "sub"),
    "sub": ("add", "sub"),
    "mul": ("mul", "div", "exp"),
    "div": ("mul", "div", "exp", "pow"),
    "log": ("exp", "pow"),
    "pow": ("exp", "pow"),
    "maximum": ("mul",),
}


def evaluate(formula: Formula, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """The outputs of `formula` on `tensors`, each in the shape that all of `tensors` broadcast to."""
    outputs, nodes = _plain(formula)
    values: dict[Expr, tf.Tensor] = {}
    for node in nodes:
        if node.op == "input":
            values[node] = tensors[node.value]
        else:
            args = [_barrier(values[arg]) if _would_merge(node, arg) else values[arg] for arg in node.args]
            values[node] = _compute(node, args)
    return [_broadcast(values[output], [tensors[i] for i in unread]) for output, unread in outputs]


@functools.lru_cache(maxsize=1024)
def _plain(formula: Formula) -> tuple[list[tuple[Expr, list[int]]], list[Expr]]:
    """Each plain output with the inputs that it does not read, and all nodes in order."""
    outputs = formula.resolved(precise=False).outputs
    inputs = set(range(len(formula.input_dtypes)))
    unread = [sorted(inputs - {node.value for node in walk([y]) if node.op == "input"}) for y in outputs]
    return list(zip(outputs, unread)), walk(outputs)


def _compute(node: Expr, args: list[tf.Tensor]) -> tf.Tensor:
    if node.op == "const":
        return tf.constant(node.value, node.dtype)
    if node.op == "cast":
        return tf.cast(args[0], node.dtype)
    if node.op == "select":
        return tf.where(*args)
    dtype = node.args[0].dtype
    if node.op in ("maximum", "minimum") and dtype in dtypes.FLOATS:
        return _extremum(node, *args)
    return (_FLOAT if dtype in dtypes.FLOATS else _BOOL if dtype == "bool" else _INTEGER)[node.op](*args)


def _extremum(node: Expr, a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """XLA's maximum and minimum pass on a NaN in the first operand only, and an IPU's in neither."""

    def kernel(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        extreme = _FLOAT[node.op](x, y)
        return tf.where(tf.equal(x, x), extreme, x) if compat.graphcore() else extreme

    if node.args[1].op == "const":
        return kernel(a, b)
    if node.args[0].op == "const":
        return kernel(b, a)
    return tf.where(tf.equal(b, b), kernel(a, b), b)


def _would_merge(node: Expr, operand: Expr) -> bool:
    if operand.dtype not in dtypes.FLOATS or tf.executing_eagerly():
        return False
    if {node.op, operand.op} == {"minimum", "maximum"}:
        return compat.XLA_CLAMP_DROPS_NAN
    if node.op == "mul" and _is_halving(operand):
        return False  # Exact in any order, and TFLite recognizes GELU only as 0.5 * x * erfc(...).
    if node.op == "add" and all(arg.op in ("mul", "div") for arg in node.args):
        return bool(set(node.args[0].args) & set(node.args[1].args))  # a * x + b * x to (a + b) * x.
    return operand.op in _MERGED_OPERANDS.get(node.op, ())


def _is_halving(node: Expr) -> bool:
    return node.op == "mul" and any(arg.op == "const" and abs(arg.value) == 0.5 for arg in node.args)


def _barrier(x: tf.Tensor) -> tf.Tensor:
    """`x`, through ops that neither XLA's simplifier nor Grappler looks into."""
    return tf.where(tf.equal(x, x), x, tf.constant(math.nan, x.dtype))


def _broadcast(y: tf.Tensor, others: Sequence[tf.Tensor]) -> tf.Tensor:
    for other in others:
        if other.shape.rank != 0 and not (y.shape.is_fully_defined() and y.shape == other.shape):
            y = tf.broadcast_to(y, tf.broadcast_dynamic_shape(tf.shape(y), tf.shape(other)))
    return y
