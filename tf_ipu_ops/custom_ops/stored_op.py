"""An op as JSON data, for saved models. Restoring one runs no stored code.

An op of the table is stored by name. A user's op is stored as its traced expressions, cut at the ops that they call,
so that those keep their own gradients: the result of each call is one more input of what follows.
"""

from __future__ import annotations

import inspect
from typing import Any, Callable, Mapping, Sequence

from tf_ipu_ops import ops
from tf_ipu_ops.ir import serialize
from tf_ipu_ops.ir.formula import Expr, Formula, placeholder, rewrite, substitute
from tf_ipu_ops.ops import Op

_WORKING_TYPES = ("float32", "float64")


def store(op: Op) -> dict[str, Any]:
    listed = ops.FUNCTIONS.get(op.python_name)
    if listed and listed.parameters.keys() == op.parameters.keys() and listed.bind(**op.parameters) is op:
        return {"function": op.python_name, "parameters": dict(op.parameters)}
    data = {"name": op.python_name, "arity": op.arity, "value": _store_body(op)}
    if op.has_given_gradient:
        gradients = map(op.gradient, range(op.arity))
        data["gradients"] = [g and {"reads": list(g.reads), "value": _store_body(g.op)} for g in gradients]
    return data


def restore(data: Mapping[str, Any]) -> Op:
    """The op that `store` gave `data` for. Raises ValueError if `data` is malformed."""
    try:
        if "function" in data:
            return ops.FUNCTIONS[data["function"]].bind(**data["parameters"])
        return _restore_user_op(data)
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"Malformed stored op {data!r:.80}: {error!r}") from error


def _restore_user_op(data: Mapping[str, Any]) -> Op:
    inputs = [f"x{i}" for i in range(data["arity"])]

    def gradient(**known: Expr) -> list[Expr | None]:
        named: dict[Any, Expr] = {i: known[name] for i, name in enumerate(inputs)}
        named.update(known)
        return [g and _evaluate(g["value"], [named[read] for read in g["reads"]]) for g in data["gradients"]]

    return ops.from_function(
        _declared(lambda *operands: _evaluate(data["value"], operands), str(data["name"]), inputs),
        _declared(gradient, "gradient", ["dy", *inputs, "y"]) if "gradients" in data else None,
    )


def _store_body(op: Op) -> dict[str, Any]:
    return {dtype: _store_expression(op.body(dtype), op.arity) for dtype in _WORKING_TYPES}


def _store_expression(body: Expr, arity: int) -> dict[str, Any]:
    input_dtypes = [body.dtype] * arity
    calls = []

    def cut(node: Expr) -> Expr:
        if node.op != "call":
            return node
        calls.append({"op": store(node.value), "operands": serialize.dumps(Formula(tuple(input_dtypes), node.args))})
        input_dtypes.append(node.dtype)
        return placeholder(len(input_dtypes) - 1, node.dtype)

    result = tuple(rewrite([body], cut))
    return {"calls": calls, "result": serialize.dumps(Formula(tuple(input_dtypes), result))}


def _evaluate(body: Mapping[str, Any], operands: Sequence[Expr]) -> Expr:
    expression = body[operands[0].dtype]
    values = list(operands)
    for call in expression["calls"]:
        values.append(restore(call["op"])(*substitute(serialize.loads(call["operands"]).outputs, values)))
    return substitute(serialize.loads(expression["result"]).outputs, values)[0]


def _declared(function: Callable[..., Any], name: str, arguments: Sequence[str]) -> Callable[..., Any]:
    parameters = [inspect.Parameter(argument, inspect.Parameter.POSITIONAL_OR_KEYWORD) for argument in arguments]
    vars(function)["__signature__"] = inspect.Signature(parameters)
    function.__name__ = name
    return function
