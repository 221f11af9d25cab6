"""From a caller's arguments to an op's operands, with errors that name the op."""

from __future__ import annotations

import functools
import reprlib
from typing import Any, Sequence

import numpy as np
import tensorflow as tf

from tf_ipu_ops import compat
from tf_ipu_ops.ops import Op

_REALS = (tf.float32.as_datatype_enum, tf.float64.as_datatype_enum)


def is_tensor(x: object) -> bool:
    """Whether `x` brings a dtype that must be kept: tensors, ragged tensors and variables, Keras's too."""
    return tf.is_tensor(x) or hasattr(x, "__tf_tensor__")


def convert(op: Op, args: Sequence[Any]) -> tuple[list[Any], set[int]]:
    """`args` as dense or ragged tensors, and the positions of the numbers and arrays, which take the tensors' dtype."""
    tensors, constant, dtype = list(args), set(), None
    for i, x in enumerate(args):
        if is_tensor(x):
            tensors[i] = _convert(op, x, None)
            dtype = tensors[i].dtype
        else:
            constant.add(i)
    dtype = dtype or _natural_dtype(op, args)
    for i in constant:
        tensors[i] = _convert(op, args[i], dtype)
    return tensors, constant


def convert_quickly(args: Sequence[Any]) -> list[tf.Tensor] | None:
    """`convert` for the common eager cases, in which it would cost more than the op. None for any other."""
    context = compat.eager_context()
    if not context.executing_eagerly():
        return None
    tensors: list[tf.Tensor] = []
    for x in args:
        kind = type(x)
        if kind is compat.EagerTensor:
            tensors.append(x)
        elif (kind is float or kind is int) and tensors and (dtype := compat.dtype_number(tensors[0])) in _REALS:
            tensors.append(compat.eager_constant(x, dtype, context))
        elif kind is compat.ResourceVariable:
            tensors.append(compat.read_variable(x))
        elif kind is np.ndarray and len(args) == 1 and x.dtype.char in "fd":
            context.ensure_initialized()
            tensors.append(compat.eager_constant(x, None, context))
        else:
            return None
    return tensors


def check(op: Op, dtypes: Sequence[tf.DType], shapes: Sequence[Any]) -> None:
    """Raises unless `op` is defined on operands of these dtypes and shapes."""
    names = [dtype.name for dtype in dtypes]
    if len(set(names)) > 1:
        raise TypeError(f"{op.name} needs operands of one dtype, but received {' and '.join(names)}. Use tf.cast.")
    if names[0] not in op.dtypes:
        raise TypeError(f"{op.name} takes {', '.join(op.dtypes)}, but received {names[0]}.")
    broadcast_shape(op, shapes)


def broadcast_shape(op: Op, shapes: Sequence[Any]) -> tf.TensorShape:
    shapes = [tf.TensorShape(shape) for shape in shapes]
    try:
        return functools.reduce(tf.broadcast_static_shape, shapes)
    except ValueError:
        received = " and ".join(map(str, shapes))
        raise ValueError(f"{op.name} needs shapes that broadcast, but received {received}.") from None


def _natural_dtype(op: Op, args: Sequence[Any]) -> tf.DType:
    """The first array's dtype; for Python numbers, float32 unless all are integers and `op` takes those."""
    for x in args:
        if isinstance(x, (np.ndarray, np.generic)) and x.dtype.kind in "fiu":
            return tf.as_dtype(x.dtype)
    dtypes = [_convert(op, x, None).dtype for x in args]
    if all(dtype.name in op.dtypes and dtype.is_integer for dtype in dtypes):
        return max(dtypes, key=lambda dtype: dtype.size)
    return next((dtype for dtype in dtypes if dtype != tf.float32 and not dtype.is_integer), tf.float32)


def _convert(op: Op, x: Any, dtype: tf.DType | None) -> Any:
    if isinstance(x, tf.RaggedTensor):
        return x
    try:
        if dtype is not None and dtype.is_integer and np.asarray(x).dtype.kind == "f" and np.size(x):
            raise TypeError("Converting it would drop its fraction.")
        return tf.convert_to_tensor(x, dtype)
    except (TypeError, ValueError) as error:
        wanted = "tensors, variables, arrays or numbers" if dtype is None else f"operands of one dtype, {dtype.name}"
        raise TypeError(f"{op.name} needs {wanted}, but received {type(x).__name__} {reprlib.repr(x)}.") from error
