"""The op table, and the decorator that adds to it."""

from __future__ import annotations

from typing import Callable, Sequence

from tf_ipu_ops.ir import dtypes as types
from tf_ipu_ops.ir.primitives import PRIMITIVES
from tf_ipu_ops.ops.op import PRIMITIVE_OPS, Definition, Op

FUNCTIONS: dict[str, Op] = {}
"""The public ops by Python name, aliases included."""


def define(dtypes: Sequence[str] = types.FLOATS, aliases: Sequence[str] = ()) -> Callable[[Definition], Op]:
    """Makes a function an op of the table. Its public function, layer, in-place variant and tests follow from that.

    The first line of its docstring is the formula that the documentation shows.
    """

    def register(definition: Definition) -> Op:
        op = Op(definition, dtypes)
        FUNCTIONS.update(dict.fromkeys((op.python_name, *aliases), op))
        return op

    return register


def complete() -> dict[str, Op]:
    """Call once every family is imported. Returns the public ops and their gradients, by name."""
    for op in FUNCTIONS.values():
        body = op.body("float32")
        operands = [arg.value if arg.op == "input" else None for arg in body.args]
        if body.op in PRIMITIVES and operands == list(range(op.arity)):
            PRIMITIVE_OPS.setdefault(body.op, op)
    gradients = [op.gradient(i) for op in FUNCTIONS.values() for i in range(op.arity)]
    return {op.name: op for op in (*FUNCTIONS.values(), *(gradient.op for gradient in gradients if gradient))}
