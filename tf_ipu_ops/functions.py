"""The public functions: one for each op of the table, and `elementwise` for users' own."""

from __future__ import annotations

import functools
import inspect
import operator
from typing import Any, Callable, Mapping, Sequence

import tensorflow as tf

from tf_ipu_ops import compat, ops
from tf_ipu_ops.custom_ops import binding, operands, stored_op
from tf_ipu_ops.ir.formula import Expr
from tf_ipu_ops.ops import Op

register_with_keras = compat.keras.utils.register_keras_serializable("tf_ipu_ops")


@compat.skip_autograph
def call(op: Op, args: Sequence[Any]) -> Any:
    """`op` of anything that can stand for its operands."""
    for x in args:
        if type(x) is not compat.EagerTensor:
            tensors = operands.convert_quickly(args)
            return _DENSE_CALLS.get(op, binding.apply)(op, tensors) if tensors else _convert_and_call(op, args)
    return _DENSE_CALLS.get(op, binding.apply)(op, args)


def _convert_and_call(op: Op, args: Sequence[Any]) -> Any:
    for x in args:
        if isinstance(x, Expr):
            return op(*args, **op.parameters)
        if compat.is_keras_tensor(x):
            from tf_ipu_ops.layers.elementwise import call_as_layer  # The layers are built on this module.

            return call_as_layer(op, args)
    tensors, constant = operands.convert(op, args)
    apply = _DENSE_CALLS.get(op, binding.apply)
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


_DENSE_CALLS: Mapping[Op, Callable[..., tf.Tensor]] = {
    ops.FUNCTIONS["linear"]: _without_copy,
    ops.FUNCTIONS["pow"]: _checked_pow,
    ops.FUNCTIONS["sigmoid"]: _sigmoid_with_logits,
}


def _bind_and_call(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if len(args) == op.arity:  # These two cases save binding the signature, which costs as much as a small op.
        return call(op.bind(**kwargs), args)
    if not kwargs and op.arity < len(args) <= op.arity + len(op.parameters):
        return call(op.bind(**dict(zip(op.parameters, args[op.arity :]))), args[: op.arity])
    try:
        arguments = dict(op.signature.bind(*args, **kwargs).arguments)
    except TypeError as error:
        raise TypeError(f"{op.python_name}{signature(op)}: {error}.") from None
    args = [arguments.pop(name) for name in op.inputs]
    return call(op.bind(**arguments), args)


def signature(op: Op) -> inspect.Signature:
    """The operands and parameters of `op`, without the annotations that describe its formula."""
    return inspect.Signature([p.replace(annotation=p.empty) for p in op.signature.parameters.values()])


def _describe(function: Any, op: Op) -> None:
    function.op = op
    function.__name__ = function.__qualname__ = op.python_name
    function.__signature__ = signature(op)
    function.__annotations__ = {}
    function.__doc__ = op.doc
    compat.skip_autograph(function)


def _table_function(op: Op) -> Callable[..., Any]:
    arity, apply, eager_tensor = op.arity, _DENSE_CALLS.get(op, binding.apply), compat.EagerTensor

    def function(*args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != arity:
            return _bind_and_call(op, args, kwargs)
        # A stock call takes only a few microseconds, so the commonest case skips even one Python call.
        return apply(op, args) if arity == 1 and type(args[0]) is eager_tensor else call(op, args)

    _describe(function, op)
    function.__module__ = "tf_ipu_ops"
    function.__doc__ = (
        f"{op.doc}\n\nTakes tensors (ragged and Keras's symbolic ones too), variables, arrays or numbers"
        f"{', which broadcast,' if op.arity > 1 else ''} of\n{', '.join(op.dtypes)}. The result has the same dtype."
    )
    return compat.saved_as_registered(register_with_keras(function))


_by_op = {op: _table_function(op) for op in dict.fromkeys(ops.FUNCTIONS.values())}
FUNCTIONS: Mapping[str, Callable[..., Any]] = {name: _by_op[op] for name, op in ops.FUNCTIONS.items()}


@register_with_keras
class ElementwiseFunction:
    """A user's op, called like the package's own. Keras saves it as data, so loading it needs none of its code."""

    op: Op

    def __init__(self, op: Op) -> None:
        _describe(self, op)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _bind_and_call(self.op, args, kwargs)

    def __repr__(self) -> str:
        return f"<elementwise {self.op.python_name}{signature(self.op)}>"

    def gradient(self, gradient: Callable[..., Any]) -> Callable[..., Any]:
        """A decorator that gives the op a gradient: see `elementwise`."""
        return self.op.define_gradient(gradient)

    def get_config(self) -> dict[str, Any]:
        return {"op": stored_op.store(self.op)}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> ElementwiseFunction:
        return cls(stored_op.restore(config["op"]))


def elementwise(formula: Callable[..., Any] | None = None, *, gradient: Callable[..., Any] | None = None) -> Any:
    """Makes a differentiable op, for every back end, from a formula on scalars. Also a decorator.

    Args:
        formula: A function of Python's operators, `tf_ipu_ops.formulas` and the package's ops. Its arguments without
            defaults are the operands, which broadcast. Those with defaults are parameters: Python numbers.
        gradient: Replaces the derived gradient. It asks by name for what it needs of `dy`, the formula's arguments
            and the result, `y`, and returns one expression for each operand. `@op.gradient` gives one too.
    """
    if formula is None:
        return functools.partial(elementwise, gradient=gradient)
    return ElementwiseFunction(ops.from_function(formula, gradient))
