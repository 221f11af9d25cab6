"""The parametric rectifier, whose slopes are weights."""

from __future__ import annotations

from typing import Any, Sequence

from tf_ipu_ops import compat, ops
from tf_ipu_ops.compat import keras
from tf_ipu_ops.custom_ops import calling
from tf_ipu_ops.layers.base import register_with_keras


@register_with_keras
class PReLU(keras.layers.Layer):
    """x where x > 0, else alpha * x, with `alpha` learned. Its arguments and weights are those of Keras's PReLU.

    Args:
        alpha_initializer: The slopes' initializer.
        alpha_regularizer: The slopes' regularizer.
        alpha_constraint: The slopes' constraint.
        shared_axes: The axes along which one slope is shared, such as `[1, 2]` for one slope a channel of an image.
    """

    def __init__(
        self,
        alpha_initializer: Any = "zeros",
        alpha_regularizer: Any = None,
        alpha_constraint: Any = None,
        shared_axes: int | Sequence[int] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.supports_masking = True
        self.alpha_initializer = keras.initializers.get(alpha_initializer)
        self.alpha_regularizer = keras.regularizers.get(alpha_regularizer)
        self.alpha_constraint = keras.constraints.get(alpha_constraint)
        self.shared_axes = [shared_axes] if isinstance(shared_axes, int) else shared_axes and list(shared_axes)

    def build(self, input_shape: Any) -> None:
        shape, shared = tuple(input_shape), list(self.shared_axes or ())
        if not all(0 < abs(axis) < len(shape) for axis in shared):
            raise ValueError(f"PReLU needs `shared_axes` among the non-batch axes of {shape}, but received {shared}.")
        sizes = {axis: size for axis, size in enumerate(shape) if axis and not {axis, axis - len(shape)} & set(shared)}
        if None in sizes.values():
            raise ValueError(f"PReLU needs a size for each axis not in `shared_axes`, but received the shape {shape}.")
        self.alpha = self.add_weight(
            name="alpha",
            shape=[sizes.get(axis, 1) for axis in range(1, len(shape))],
            initializer=self.alpha_initializer,
            regularizer=self.alpha_regularizer,
            constraint=self.alpha_constraint,
        )
        self.input_spec = keras.layers.InputSpec(ndim=len(shape), axes=sizes)

    @compat.skip_autograph
    def call(self, inputs: Any) -> Any:
        return calling.call(ops.FUNCTIONS["prelu"], [inputs, self.alpha])

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "alpha_initializer": keras.initializers.serialize(self.alpha_initializer),
            "alpha_regularizer": keras.regularizers.serialize(self.alpha_regularizer),
            "alpha_constraint": keras.constraints.serialize(self.alpha_constraint),
            "shared_axes": self.shared_axes and list(self.shared_axes),
        }
