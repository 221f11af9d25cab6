"""Kernels for one formula, for the op `IpuElementwise`. Each serves every size of its operands."""

from __future__ import annotations

import functools
import os
from typing import Sequence

import tensorflow as tf

from tf_ipu_ops import compiler
from tf_ipu_ops.custom_ops.cpu import plans
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.builder import Builder, broadcast_shape
from tf_ipu_ops.ir.formula import Formula


def kernel_key(formula: Formula, shapes: Sequence[Sequence[int]] | None) -> bytes:
    """The `kernel` attribute for operands that broadcast as `shapes` do. None means that they have one shape."""
    if shapes is None:
        return _compile(formula, None)
    broadcast_shape(shapes)
    return _compile(formula, tuple(tuple(size != 1 for size in shape) for shape in shapes))


@functools.lru_cache(maxsize=4096)
def _compile(formula: Formula, varies: tuple[tuple[bool, ...], ...] | None) -> bytes:
    builder = Builder()
    operands = [
        builder.argument(dtype, [sizes.symbol(len(axes) - i) if axis else 1 for i, axis in enumerate(axes)])
        for dtype, axes in zip(formula.input_dtypes, varies or [(True,)] * len(formula.input_dtypes))
    ]
    kernel = builder.finish([builder.map(lambda *scalars: formula(*scalars)[0], *operands)], {})
    if varies is None:
        kernel.inputs = [tensor._replace(shape=None) for tensor in kernel.inputs]
    threads = tf.config.threading.get_intra_op_parallelism_threads() or len(os.sched_getaffinity(0))
    return plans.link([compiler.compile(kernel, compiler.host(threads))], resident=True)[0].attribute
