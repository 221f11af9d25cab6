"""The public functions: one for each op of the table, and `elementwise` for users' own."""

from __future__ import annotations

import functools
import inspect
from typing import Any, Callable, Mapping, Sequence

from tf_ipu_ops import compat, ops
from tf_ipu_ops.custom_ops import binding, stored_op
from tf_ipu_ops.custom_ops.calling import DENSE_CALLS, call
from tf_ipu_ops.layers.base import register_with_keras
from tf_ipu_ops.layers.elementwise import call_as_layer
from tf_ipu_ops.ops import Op


def _bind_and_call(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if len(args) == op.arity:  # These two cases save binding the signature, which costs as much as a small op.
        return call(op.bind(**kwargs), args, call_as_layer)
    if not kwargs and op.arity < len(args) <= op.arity + len(op.parameters):
        return call(op.bind(**dict(zip(op.parameters, args[op.arity :]))), args[: op.arity], call_as_layer)
    try:
        arguments = dict(op.signature.bind(*args, **kwargs).arguments)
    except TypeError as error:
        raise TypeError(f"{op.python_name}{signature(op)}: {error}.") from None
    args = [arguments.pop(name) for name in op.inputs]
    return call(op.bind(**arguments), args, call_as_layer)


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
    arity, apply, eager_tensor = op.arity, DENSE_CALLS.get(op, binding.apply), compat.EagerTensor

    def function(*args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != arity:
            return _bind_and_call(op, args, kwargs)
        # A stock call takes only a few microseconds, so the commonest case skips even one Python call.
        return apply(op, args) if arity == 1 and type(args[0]) is eager_tensor else call(op, args, call_as_layer)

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
