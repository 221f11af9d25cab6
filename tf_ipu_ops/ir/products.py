"""Sums of products of two tensors, written as in `einsum`, as stages of a kernel."""

from __future__ import annotations

from typing import Sequence

from tf_ipu_ops.ir.builder import Builder
from tf_ipu_ops.ir.kernel import Contraction
from tf_ipu_ops.ir.sizes import Dim
from tf_ipu_ops.ir.views import View


def einsum(builder: Builder, equation: str, a: View, b: View, into: View | None = None) -> View:
    """`equation` has one letter for each axis, none twice in one tensor. Axes of size 1 broadcast.

    The operands are float32 or float64, and may have bounds with a filler of 0.
    """
    operands, _, kept = equation.partition("->")
    labelled = list(zip(operands.split(","), (a, b)))
    extents: dict[str, Dim] = {}
    for labels, x in labelled:
        extents.update((label, size) for label, size in zip(labels, x.shape) if extents.get(label, 1) == 1)
    order = [*kept, *(label for label in extents if label not in kept)]
    a, b = (_along(x, labels, order, extents) for labels, x in labelled)

    def contract() -> View:
        out = into or View.new(a.dtype, a.shape[: len(kept)])
        write = _along(out, kept, order, extents).access
        stage = Contraction(a.shape, (a.access, b.access), (write,), 0, builder.origin)
        builder.add(stage.reordered([loop for loop, size in enumerate(a.shape) if size != 1], 0))
        return out

    return contract() if into else builder.once((a, b, len(kept)), contract)


def _along(x: View, labels: str, order: Sequence[str], extents: dict[str, Dim]) -> View:
    axes = {label: axis for axis, label in enumerate(labels) if x.shape[axis] != 1}
    return x.restrided(
        [extents[i] for i in order], lambda strides: [strides[axes[i]] if i in axes else 0 for i in order]
    )
