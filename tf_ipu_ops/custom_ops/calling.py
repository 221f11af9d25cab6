"""Applies an op to whatever can stand for its operands. The public functions and the layers both do so here."""

from __future__ import annotations

import functools
import operator
from typing import Any, Callable, Mapping, Sequence

import tensorflow as tf

from tf_ipu_ops import compat, ops
from tf_ipu_ops.custom_ops import binding, operands
from tf_ipu_ops.ir.formula import Expr
from tf_ipu_ops.ops import Op

_Call = Callable[[Op, Sequence[Any]], Any]


@compat.skip_autograph
def call(op: Op, args: Sequence[Any], symbolic: _Call | None = None) -> Any:
    """`op` of anything that can stand for its operands. `symbolic` takes over if any is a Keras tensor."""
    for x in args:
        if type(x) is not compat.EagerTensor:
            tensors = operands.convert_quickly(args)
            return DENSE_CALLS.get(op, binding.apply)(op, tensors) if tensors else _convert_and_call(op, args, symbolic)
    return DENSE_CALLS.get(op, binding.apply)(op, args)


def _convert_and_call(op: Op, args: Sequence[Any], symbolic: _Call | None) -> Any:
    for x in args:
        if isinstance(x, Expr):
            return op(*args, **op.parameters)
        if symbolic and compat.is_keras_tensor(x):
            return symbolic(op, args)
    tensors, constant = operands.convert(op, args)
    apply = DENSE_CALLS.get(op, binding.apply)
    for x in tensors:
        if isinstance(x, tf.RaggedTensor):
            return tf.ragged.map_flat_values(lambda *flat: apply(op, flat, constant), *_same_rows(op, tensors))
    return apply(op, tensors, constant)


def _same_rows(op: Op, tensors: Sequence[Any]) -> Sequence[Any]:
    """`tensors`, all but the scalars broadcast to one ragged shape. Multiplying by 1 changes no value."""
    operands.check(op, [x.dtype for x in tensors], [None])
    shaped = [x for x in tensors if x.shape.rank != 0]
    if len(shaped) == 1:
        return tensors
    try:
        ones = functools.reduce(operator.mul, map(tf.ones_like, shaped))
    except (ValueError, tf.errors.InvalidArgumentError) as error:
        received = " and ".join(str(x.shape) for x in shaped)
        raise ValueError(f"{op.name} needs ragged shapes that broadcast, but received {received}.") from error
    return [x if x.shape.rank == 0 else x * ones for x in tensors]


def _checked_pow(op: Op, tensors: Sequence[tf.Tensor], *constant: binding.Positions) -> tf.Tensor:
    """A formula cannot raise, so the exponent is checked beside it. XLA drops the check."""
    if not tensors[1].dtype.is_integer:
        return binding.apply(op, tensors, *constant)
    operands.check(op, [x.dtype for x in tensors], [x.shape for x in tensors])
    message = "Pow of integers needs exponents of 0 or more. Cast to a float type for negative ones."
    with tf.control_dependencies(tf.nest.flatten(tf.debugging.assert_non_negative(tensors[1], message) or [])):
        return binding.apply(op, tensors, *constant)


def _sigmoid_with_logits(op: Op, tensors: Sequence[tf.Tensor], *constant: binding.Positions) -> tf.Tensor:
    """Keras's cross-entropy losses look for the logits on the result, and are exact in the tails if they find them."""
    y = binding.apply(op, tensors, *constant)
    y._keras_logits = tensors[0]
    return y


def _without_copy(op: Op, tensors: Sequence[tf.Tensor], *constant: binding.Positions) -> tf.Tensor:
    """The identity needs no kernel."""
    if not tensors[0].dtype.is_floating:
        operands.check(op, [tensors[0].dtype], [None])
    return tf.identity(tensors[0])


DENSE_CALLS: Mapping[Op, Callable[..., tf.Tensor]] = {
    ops.FUNCTIONS["linear"]: _without_copy,
    ops.FUNCTIONS["pow"]: _checked_pow,
    ops.FUNCTIONS["sigmoid"]: _sigmoid_with_logits,
}
