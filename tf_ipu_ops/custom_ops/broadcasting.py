"""Undoing a broadcast: from a gradient in the result's shape to one in an operand's."""

from __future__ import annotations

import functools
from typing import Callable, Sequence

import tensorflow as tf

Reduction = Callable[[tf.Tensor], tf.Tensor]


def reduction(operands: Sequence[tf.Tensor], position: int) -> Reduction | None:
    """What sums a gradient to the shape of `operands[position]`; None if that is the result's shape.

    It refers to an operand only if a shape is unknown, so it keeps no eager tensor alive.
    """
    x, others = operands[position], [*operands[:position], *operands[position + 1 :]]
    axes = _repeated_axes(x.shape, [other.shape for other in others])
    if axes is None:
        return functools.partial(_reduce_at_run_time, x, others)
    if not axes:
        return None
    if x.shape.is_fully_defined():
        return functools.partial(_reduce, axes=axes, shape=tuple(x.shape))
    return lambda gradient: _reduce(gradient, axes, tf.shape(x))


def _repeated_axes(shape: tf.TensorShape, others: Sequence[tf.TensorShape]) -> list[int] | None:
    """The result's axes along which an operand of `shape` is repeated; None if only run time can tell."""
    others = [other for other in others if other.rank != 0]
    if not others:
        return []
    if shape.rank is None or any(other.rank is None for other in others):
        return None
    rank = max(shape.rank, *(other.rank for other in others))
    axes = list(range(rank - shape.rank))
    for axis in range(-shape.rank, 0):
        if shape[axis] in (1, None) and any(other.rank >= -axis and other[axis] != 1 for other in others):
            if shape[axis] is None:
                return None
            axes.append(rank + axis)
    return axes


def _reduce_at_run_time(x: tf.Tensor, others: Sequence[tf.Tensor], gradient: tf.Tensor) -> tf.Tensor:
    # The gradient's own shape would serve too, but reading it would stop the gradient from being fused away.
    shape, rest = tf.shape(x), functools.reduce(tf.broadcast_dynamic_shape, map(tf.shape, others))
    return _reduce(gradient, tf.raw_ops.BroadcastGradientArgs(s0=shape, s1=rest)[0], shape)


def _reduce(gradient: tf.Tensor, axes: Sequence[int] | tf.Tensor, shape: Sequence[int] | tf.Tensor) -> tf.Tensor:
    return tf.reshape(tf.reduce_sum(gradient, axes, keepdims=True), tf.convert_to_tensor(shape, tf.int32))
