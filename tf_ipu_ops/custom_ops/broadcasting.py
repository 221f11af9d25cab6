"""Undoing a broadcast: from a gradient in the result's shape to one in an operand's."""

from __future__ import annotations

import functools
from typing import Callable, Sequence, Tuple, Union

import tensorflow as tf

from tf_ipu_ops import compat

Extent = Union[Tuple[int, ...], tf.Tensor]
"""What is kept of an operand to undo its broadcast: an eager tensor's shape, or a symbolic tensor itself."""


def extent(x: tf.Tensor) -> Extent:
    return compat.shape_tuple(x) if type(x) is compat.EagerTensor else x


def reduction(extents: Sequence[Extent], position: int) -> Callable[[tf.Tensor], tf.Tensor] | None:
    """What sums a gradient to the shape of operand `position`; None if that is the result's shape."""
    x = extents[position]
    others = [other for other in extents if not _is_surely_within(other, x)]
    if not others:
        return None
    axes = _repeated_axes(_static(x), [_static(other) for other in others])
    if axes is None:
        return functools.partial(_reduce_at_run_time, x, others)
    return (lambda gradient: _reduce(gradient, axes, _dynamic(x))) if axes else None


def _is_surely_within(other: Extent, x: Extent) -> bool:
    if isinstance(other, tuple):
        return not other or (isinstance(x, tuple) and other == x)
    return other is x or other.shape.rank == 0


def _static(x: Extent) -> tf.TensorShape:
    return tf.TensorShape(x) if isinstance(x, tuple) else x.shape


def _dynamic(x: Extent) -> tf.Tensor:
    return tf.constant(list(_static(x)), tf.int32) if _static(x).is_fully_defined() else tf.shape(x)


def _repeated_axes(shape: tf.TensorShape, others: Sequence[tf.TensorShape]) -> list[int] | None:
    """The result's axes along which an operand of `shape` is repeated; None if only run time can tell."""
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


def _reduce_at_run_time(x: Extent, others: Sequence[Extent], gradient: tf.Tensor) -> tf.Tensor:
    # The gradient's own shape would serve too, but reading it would stop the gradient from being fused away.
    shape, rest = _dynamic(x), functools.reduce(tf.broadcast_dynamic_shape, map(_dynamic, others))
    return _reduce(gradient, tf.raw_ops.BroadcastGradientArgs(s0=shape, s1=rest)[0], shape)


def _reduce(gradient: tf.Tensor, axes: Sequence[int] | tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tf.reduce_sum(gradient, axes, keepdims=True), shape)
