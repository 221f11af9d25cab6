"""Formulas as text, for graph attributes and cache keys. Equal formulas give equal text.

The text is JSON: `[input dtypes, nodes, outputs]`. A node is `[op, dtype, *rest]`, where `rest` is an input's
position, a constant's number, or the indices of earlier nodes.
"""

from __future__ import annotations

import json
from typing import Any, Sequence, TypeVar

from tf_ipu_ops.ir import dtypes
from tf_ipu_ops.ir.formula import Expr, Formula, apply, cast, const, placeholder, select, walk
from tf_ipu_ops.ir.primitives import PRIMITIVES

_T = TypeVar("_T")


def dumps(formula: Formula) -> str:
    index = {node: i for i, node in enumerate(walk(formula.outputs))}
    nodes = [[node.op, node.dtype, *([index[arg] for arg in node.args] or [node.value])] for node in index]
    return json.dumps([formula.input_dtypes, nodes, [index[y] for y in formula.outputs]], separators=(",", ":"))


def loads(text: str | bytes) -> Formula:
    """The formula that `text` holds. Raises ValueError unless it is well formed and well typed."""
    try:
        input_dtypes, entries, outputs = map(_list, _list(json.loads(text)))
        inputs = [placeholder(i, _dtype(dtype)) for i, dtype in enumerate(input_dtypes)]
        nodes: list[Expr] = []
        for entry in entries:
            op, dtype, *rest = _list(entry)
            nodes.append(_node(op, _dtype(dtype), rest, inputs, nodes))
            if nodes[-1].dtype != dtype:
                raise ValueError(f"`{op}` gives {nodes[-1].dtype}, not {dtype}")
        if not outputs:
            raise ValueError("it has no output")
        return Formula(tuple(input_dtypes), tuple(_item(nodes, i) for i in outputs))
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"Malformed formula {text!r:.80}: {error}") from error


def _node(op: str, dtype: str, rest: list[Any], inputs: list[Expr], earlier: list[Expr]) -> Expr:
    if op == "input":
        (position,) = rest
        return _item(inputs, position)
    if op == "const":
        (value,) = rest
        return const(_number(value, dtype), dtype)
    args = [_item(earlier, i) for i in rest]
    if op == "cast":
        (x,) = args
        return cast(x, dtype)
    if op == "select":
        return select(*args)
    if op not in PRIMITIVES:
        raise ValueError(f"{op!r} is not a primitive")
    return apply(op, *args)


def _list(value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise ValueError(f"{value!r:.40} is not a list")
    return value


def _dtype(name: Any) -> str:
    if name not in dtypes.ALL:
        raise ValueError(f"{name!r:.40} is not a dtype")
    return str(name)


def _number(value: Any, dtype: str) -> float:
    if not isinstance(value, (int, float)) or not dtypes.holds(dtype, value):
        raise ValueError(f"{value!r:.40} is not a value of {dtype}")
    return value


def _item(items: Sequence[_T], index: Any) -> _T:
    if type(index) is not int or not 0 <= index < len(items):
        raise ValueError(f"the index {index!r:.40} is not below {len(items)}")
    return items[index]
