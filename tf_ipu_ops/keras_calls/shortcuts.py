"""Short ways through the eager ops that Keras runs around its steps."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

import tensorflow as tf

from tf_ipu_ops import compat


def zero(variables: Sequence[Any]) -> bool:
    """Sets `variables` to 0 if they are all plain scalars, and says whether it did."""
    ctx = compat.eager_context()
    if not (ctx.executing_eagerly() and all(compat.is_plain_variable(v) and v.shape.rank == 0 for v in variables)):
        return False
    for variable in variables:
        compat.assign_variable(variable.handle, _zero(variable.dtype, ctx))
    return True


@functools.lru_cache(maxsize=16)
def _zero(dtype: tf.DType, ctx: Any) -> tf.Tensor:
    return tf.zeros((), dtype)


def quotient(x: Any, y: Any) -> tf.Tensor | None:
    """`x / y`, or 0 where `y` is 0. None unless they are plain float32 variables that no trace or tape follows."""
    if not (tf.executing_eagerly() and compat.nothing_records()):
        return None
    if not all(compat.is_plain_variable(v) and v.dtype == tf.float32 for v in (x, y)):
        return None
    x, y = (tf.raw_ops.ReadVariableOp(resource=v.handle, dtype=v.dtype) for v in (x, y))
    return tf.raw_ops.DivNoNan(x=x, y=y)


def concatenation(stock: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Joins `predict`'s batches. Keras runs several ops on each to compare their shapes."""

    @functools.wraps(stock)
    def concatenate(tensors: Any) -> Any:
        if len(tensors) > 1 and all(type(x) is compat.EagerTensor for x in tensors):
            shapes = set(map(compat.shape_tuple, tensors))
            if () not in shapes and len({shape[1:] for shape in shapes}) == 1:
                return tf.concat(tensors, axis=0)
        return stock(tensors)

    return concatenate
