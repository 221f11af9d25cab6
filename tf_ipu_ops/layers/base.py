"""What all the layers share."""

from __future__ import annotations

import functools
from typing import Any, Mapping

import numpy as np
import tensorflow as tf

from tf_ipu_ops import compat
from tf_ipu_ops.custom_ops import calling, operands
from tf_ipu_ops.ops import Op

register_with_keras = compat.keras.utils.register_keras_serializable("tf_ipu_ops")


class OpLayer(compat.keras.layers.Layer):
    """Applies `op`. The `constants` fix operands by name; the layer is called on the rest, in a list if several."""

    def __init__(self, op: Op, constants: Mapping[str, Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.op = op
        self.constants = {name: self._numbers(name, value) for name, value in constants.items()}
        self.supports_masking = True

    @compat.skip_autograph
    def call(self, inputs: Any) -> Any:
        return calling.call(self.op, self._operands(self._listed(inputs), np.asarray))

    def compute_output_shape(self, input_shape: Any) -> Any:
        nested = isinstance(input_shape, (list, tuple)) and input_shape and np.iterable(input_shape[0])
        shapes = self._listed(list(input_shape) if nested else [input_shape])
        shape = operands.broadcast_shape(self.op, self._operands(shapes, np.shape))
        return tuple(shape) if compat.KERAS_3 else shape

    def compute_output_spec(self, inputs: Any) -> Any:
        """Keras 3's own would give integers the layer's float dtype, and check nothing until the model runs."""
        tensors = self._listed(inputs)
        operands.check(self.op, [tf.as_dtype(x.dtype) for x in tensors], [None])
        shape = self.compute_output_shape([tuple(x.shape) for x in tensors])
        ragged = {"ragged": True} if any(getattr(x, "ragged", False) for x in tensors) else {}
        return compat.keras.KerasTensor(shape, tensors[0].dtype, **ragged)

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        """An element counts where it does in every input."""
        masks = [m for m in tf.nest.flatten(mask) if m is not None]
        return functools.reduce(lambda a, b: a & b, masks) if masks else None

    def _constants_config(self) -> dict[str, Any]:
        return {name: value.tolist() for name, value in self.constants.items()}

    def _listed(self, inputs: Any) -> list[Any]:
        listed = list(inputs) if isinstance(inputs, (list, tuple)) else [inputs]
        expected = [name for name in self.op.inputs if name not in self.constants]
        if len(listed) != len(expected):
            wanted = "one tensor" if len(expected) == 1 else f"a list of {len(expected)} tensors, {expected}"
            raise ValueError(f"The {self.op.name} layer is called on {wanted}, but received {len(listed)}.")
        return listed

    def _operands(self, inputs: list[Any], from_constant: Any) -> list[Any]:
        rest = iter(inputs)
        return [from_constant(self.constants[x]) if x in self.constants else next(rest) for x in self.op.inputs]

    def _numbers(self, name: str, value: Any) -> np.ndarray:
        if name not in self.op.inputs:
            raise TypeError(f"{self.op.name} has the operands {list(self.op.inputs)}, but received `{name}`.")
        # A variable would be frozen at its present value.
        symbolic = operands.is_tensor(value) and not isinstance(value, compat.EagerTensor)
        if symbolic or np.asarray(value).dtype.kind not in "iuf":
            raise TypeError(
                f"The {self.op.name} layer takes numbers as constants, but received {value!r}. Pass tensors and "
                "variables in a list when you call the layer."
            )
        return np.array(value)
