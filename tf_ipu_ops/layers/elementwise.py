"""The layer for users' formulas."""

from __future__ import annotations

from typing import Any, Callable, Mapping, Sequence

import tensorflow as tf

from tf_ipu_ops import ops
from tf_ipu_ops.custom_ops import operands, stored_op
from tf_ipu_ops.layers.base import OpLayer, register_with_keras
from tf_ipu_ops.ops import Op


@register_with_keras
class Elementwise(OpLayer):
    """Applies a formula to a tensor, or to a list of them. It is saved as data, and loads without the formula's code.

    Args:
        function: An op made by `tf_ipu_ops.elementwise`, a formula that it would accept, or one of the package's ops.
        parameters: Values for the op's parameters, by name.
        constants: Numbers for some of the op's operands, by name. The layer is called on the others.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        parameters: Mapping[str, Any] | None = None,
        constants: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        op = getattr(function, "op", function)
        op = op if isinstance(op, Op) else ops.from_function(function)
        super().__init__(op.bind(**(parameters or {})), constants or {}, **kwargs)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "function": stored_op.store(self.op), "constants": self._constants_config()}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Elementwise:
        return cls(**{**config, "function": stored_op.restore(config["function"])})


def call_as_layer(op: Op, args: Sequence[Any]) -> Any:
    """`op` of Keras's symbolic tensors, which only a layer can take. Like the function, it keeps their dtype."""
    inputs = [x for x in args if operands.is_tensor(x)]
    constants = {name: x for name, x in zip(op.inputs, args) if not operands.is_tensor(x)}
    dtypes = [tf.as_dtype(x.dtype) for x in inputs]
    operands.check(op, dtypes, [None])
    layer = Elementwise(op, constants=constants, dtype=dtypes[0].name if dtypes[0].is_floating else None)
    return layer(inputs if len(inputs) > 1 else inputs[0])
