"""Evaluates the scalar integers and booleans that follow from constants alone: loop counters and list indices."""

from __future__ import annotations

import operator
from typing import Any, Callable

import numpy as np

from tf_ipu_ops.grappler.graph import Node, Output, small_constant

_OPS: dict[str, Callable[..., Any]] = {
    **{"Identity": np.asarray, "Add": np.add, "AddV2": np.add, "Sub": np.subtract, "Mul": np.multiply},
    **{"Less": operator.lt, "LessEqual": operator.le, "Greater": operator.gt, "GreaterEqual": operator.ge},
    **{"LogicalAnd": operator.and_, "Maximum": np.maximum, "Minimum": np.minimum},
    "Max": np.asarray,  # Of a scalar, whatever its axes are.
}


class Counter:
    def __init__(self) -> None:
        self.replaced: dict[Node, Node] = {}
        """Nodes that are about to give way to others."""
        self._values: dict[Output, Any] = {}

    def value(self, x: Output) -> Any:
        """A NumPy scalar array, or None."""
        node = self.replaced.get(x.node, x.node)
        if x not in self._values:
            value = None
            if x.type.dtype in ("int32", "int64", "bool"):
                if node.op == "Const" and x.type.shape == ():
                    value = small_constant(node)
                elif node.op in _OPS:
                    operands = [self.value(y) for y in node.inputs[: 1 if node.op == "Max" else None]]
                    if all(operand is not None for operand in operands):
                        value = np.asarray(_OPS[node.op](*operands))
            self._values[x] = value
        return self._values[x]

    def integer(self, x: Output) -> int | None:
        value = self.value(x)
        return None if value is None else int(value)
