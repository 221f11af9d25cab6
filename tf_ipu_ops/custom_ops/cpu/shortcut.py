"""Runs a function that is one kernel as an eager op, which is handed none of its captures. See `shim/shortcut.h`."""

from __future__ import annotations

import ctypes
import weakref
from typing import Any, Callable, Sequence

import tensorflow as tf

from tf_ipu_ops import compat
from tf_ipu_ops.custom_ops.cpu import runtime


class Shortcut:
    """For one function with the same captures in every call. It holds them once it has been opened."""

    def __init__(self, function: bytes, output_types: Sequence[int]) -> None:
        self._function, self._output_types = function, list(output_types)
        self._count = len(output_types) + 1
        self._way: tuple[str, str, list[tf.Tensor], tuple[Any, ...]] | None = None
        self._ordinary_calls = 0

    def call(self, inputs: list[tf.Tensor], ctx: Any, ordinary: Callable[[list[tf.Tensor], Any], Any]) -> Any:
        """The function's flat results. `ordinary(inputs, ctx)` gives them wherever the shortcut does not."""
        if self._way is None:
            self._ordinary_calls = count = self._ordinary_calls + 1
            is_worth_trying = count & (count - 1) == 0 and runtime.available()  # Most that fail once always will.
            return self._open(inputs, ctx, ordinary) if is_worth_trying else ordinary(inputs, ctx)
        scope, device, number, attributes = self._way
        if ctx.device_name == scope and all(x.device == device for x in inputs) and compat.nothing_intercepts():
            outputs = compat.execute_plainly("IpuShortcut", inputs + number, attributes, ctx, device, self._count)
            if not compat.shape_tuple(outputs.pop()):
                return outputs
        return ordinary(inputs, ctx)

    def _open(self, inputs: list[tf.Tensor], ctx: Any, ordinary: Callable[[list[tf.Tensor], Any], Any]) -> Any:
        native = runtime.native()
        native.ipu_shortcut_await.restype, native.ipu_shortcut_collect.restype = ctypes.c_int64, ctypes.c_char_p
        number = ctypes.c_int64(native.ipu_shortcut_await(self._function, ctypes.c_int64(len(inputs))))
        try:
            return ordinary(inputs, ctx)
        finally:
            if device := native.ipu_shortcut_collect(number):
                weakref.finalize(self, native.ipu_shortcut_release, number).atexit = False
                attributes = ("Tin", list(map(compat.dtype_number, inputs)), "Tout", self._output_types)
                operand = compat.EagerTensor(number.value, device.decode(), tf.int64.as_datatype_enum)
                self._way = ctx.device_name, device.decode(), [operand], attributes
