"""The eager route."""

from __future__ import annotations

from typing import Any, Sequence

import tensorflow as tf

from tf_ipu_ops import compat
from tf_ipu_ops.custom_ops import stock
from tf_ipu_ops.custom_ops.operands import check
from tf_ipu_ops.ops import Op

OP_TYPE = "IpuElementwise"

_ops_by_kernel: dict[bytes, Op] = {}


def run(op: Op, operands: Sequence[tf.Tensor], context: Any) -> tf.Tensor:
    check(op, [x.dtype for x in operands], [x.shape for x in operands])
    with compat.stop_recording():
        (y,) = stock.evaluate(op.formula(operands[0].dtype.name), operands)
        return tf.identity(y)  # A tape tells tensors apart by identity, and a formula may return an operand.


def op_of(kernel: bytes) -> Op:
    return _ops_by_kernel[kernel]
