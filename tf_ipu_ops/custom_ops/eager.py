"""The eager route: the custom op on this process's CPU, and the stock form anywhere else."""

from __future__ import annotations

import functools
from typing import Any, Sequence

import tensorflow as tf

from tf_ipu_ops import compat
from tf_ipu_ops.custom_ops import stock
from tf_ipu_ops.custom_ops.cpu import elementwise, runtime
from tf_ipu_ops.custom_ops.operands import check
from tf_ipu_ops.ops import Op

OP_TYPE = "IpuElementwise"

_ops_by_kernel: dict[bytes, Op] = {}


def run(op: Op, operands: Sequence[tf.Tensor], context: Any) -> tf.Tensor:
    """`op` of `operands`, unseen by tapes."""
    device = context.device_name
    if len(operands) == 1:  # Its shape cannot matter.
        attributes = _attributes(op, device, (compat.dtype_number(operands[0]), ()))
    else:
        attributes = _attributes(op, device, *[(compat.dtype_number(x), compat.shape_tuple(x)) for x in operands])
    if attributes:
        return compat.execute_unrecorded(OP_TYPE, [*operands], attributes, context, device)
    with compat.stop_recording():
        (y,) = stock.evaluate(op.formula(operands[0].dtype.name), operands)
        return tf.identity(y)  # A tape tells tensors apart by identity, and a formula may return an operand.


def op_of(kernel: bytes) -> Op:
    """The op that a custom op's `kernel` attribute computes."""
    return _ops_by_kernel[kernel]


@functools.lru_cache(maxsize=4096)
def _attributes(op: Op, device: str, *types: tuple[int, tuple[int, ...]]) -> tuple[Any, ...] | None:
    """Checks the operands' types, and gives the custom op's attributes for them; None if it cannot run."""
    dtypes, shapes = [tf.as_dtype(dtype) for dtype, _ in types], [shape for _, shape in types]
    check(op, dtypes, shapes)
    if not (_is_local_cpu(device) and runtime.available()):
        return None
    kernel = elementwise.kernel_key(op.formula(dtypes[0].name), shapes if len(set(shapes)) > 1 else None)
    _ops_by_kernel[kernel] = op
    return "N", len(types), "T", dtypes[0].as_datatype_enum, "kernel", kernel


def _is_local_cpu(device: str) -> bool:
    """Whether an op placed on `device` runs here. With no device named, TensorFlow prefers a GPU."""
    spec = tf.DeviceSpec.from_string(device)
    on_cpu = spec.device_type == "CPU" if spec.device_type else not tf.config.list_logical_devices("GPU")
    return on_cpu and spec.job in (None, "localhost")
