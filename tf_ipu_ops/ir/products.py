"""Sums of products of two tensors, written as in `einsum`, as stages of a kernel."""

from __future__ import annotations

from typing import Sequence

from tf_ipu_ops.ir import dtypes, sizes
from tf_ipu_ops.ir.builder import Builder
from tf_ipu_ops.ir.kernel import Contraction
from tf_ipu_ops.ir.sizes import Dim
from tf_ipu_ops.ir.views import View

CACHED_ELEMENTS = 1 << 17
"""The largest matrix that stays in cache while the rows of another stream past it."""
_PANEL_BYTES = 256
_SMALL_RESULT_ELEMENTS = 1 << 14


def einsum(builder: Builder, equation: str, a: View, b: View, into: View | None = None) -> View:
    """`equation` has one letter for each axis, none twice in one tensor. Axes of size 1 broadcast."""
    operands, _, kept = equation.partition("->")
    labelled = list(zip(operands.split(","), (a, b)))
    extents: dict[str, Dim] = {}
    for labels, x in labelled:
        extents.update((label, size) for label, size in zip(labels, x.shape) if extents.get(label, 1) == 1)
    order = [*kept, *(label for label in extents if label not in kept)]
    a, b = (_along(x, labels, order, extents) for labels, x in labelled)
    if into is not None:
        return _contract(builder, a, b, len(kept), into)
    return builder.once((a, b, len(kept)), lambda: _contract(builder, a, b, len(kept), None))


def _along(x: View, labels: str, order: Sequence[str], extents: dict[str, Dim]) -> View:
    strides = {label: stride for label, size, stride in zip(labels, x.shape, x.strides) if size != 1}
    return x._replace(shape=tuple(extents[i] for i in order), strides=tuple(strides.get(i, 0) for i in order))


def _contract(builder: Builder, a: View, b: View, rank: int, into: View | None) -> View:
    """`a` and `b` have one shape, whose axes from `rank` on are summed."""
    shape = a.shape
    kept = [axis for axis in range(rank) if shape[axis] != 1]
    summed = [axis for axis in range(rank, len(shape)) if shape[axis] != 1]
    if not summed or not kept or _is_dot_product(a, b, kept) or (into and into.strides[kept[-1]] != 1):
        total = builder.sum(builder.map(lambda x, y: x * y, a, b), summed)
        result = builder.reshape(total, shape[:rank])
        if into:
            builder.write(into, result)
        return result

    out = into or View.new(a.dtype, shape[:rank])
    target = out._replace(shape=shape, strides=out.strides + (0,) * (len(shape) - rank))
    columns = kept[-1]
    if a.strides[columns] != 0 and b.strides[columns] == 0:
        a, b = b, a
    if into is None and _sums_over_rows(a, b, out, summed):  # Partial sums replace a whole buffer.
        _add(builder, (a, b, target), columns, [*summed, *kept], len(summed))
    elif _is_large_weight(a, b, kept, summed):
        _add_panels(builder, (a, b, target), kept, summed)
    else:
        _add(builder, (a, b, target), columns, [*kept, *summed], max(1, len(kept) - 1))
    return out


def _add(builder: Builder, views: Sequence[View], columns: int, order: Sequence[int], divisible: int) -> None:
    """A stage for two factors and a result of one shape, whose loops are the axes `order`."""
    *factors, out = views
    reads = tuple(_contiguous_along(builder, x, columns).transpose(order).access for x in factors)
    out = out.transpose(order)
    builder.add(Contraction(out.shape, reads, (out.access,), divisible, builder.origin))


def _is_large_weight(a: View, b: View, kept: Sequence[int], summed: Sequence[int]) -> bool:
    size = sizes.product(b.shape[axis] for axis in (kept[-1], *summed))
    is_weight = a.strides[kept[-1]] == 0 and all(b.strides[axis] == 0 for axis in kept[:-1])
    return is_weight and isinstance(size, int) and size > CACHED_ELEMENTS


def _add_panels(builder: Builder, views: Sequence[View], kept: Sequence[int], summed: Sequence[int]) -> None:
    """Cuts a weight that overflows the cache into panels of columns. Each is packed, and then meets all rows."""
    columns = kept[-1]
    width = _PANEL_BYTES // dtypes.ITEMSIZE[views[0].dtype]
    count, rest = divmod(sizes.estimate(views[0].shape[columns]), width)
    if rest == 1:  # A contraction needs a loop along its columns, so a lone one joins the last panel.
        count, rest = count - 1, width + 1
    for start, panels, size in ((0, count, width), (count * width, 1, rest)):
        if panels * size:
            parts = (x.slice(columns, start, size) for x in views)
            a, b, out = (
                x._replace(shape=(*x.shape, panels), strides=(*x.strides, x.strides[columns] * size)) for x in parts
            )
            outer = a.rank - 1
            packed = _packed(builder, b, [outer, *summed, columns])
            _add(builder, (a, packed, out), columns, [outer, *kept, *summed], 1 if panels > 1 else len(kept))


def _is_dot_product(a: View, b: View, kept: Sequence[int]) -> bool:
    """Whether an operand would have to be transposed, only for each of its elements to be used once."""
    return any(x.strides[kept[-1]] not in (0, 1) and all(x.strides[axis] != 0 for axis in kept) for x in (a, b))


def _contiguous_along(builder: Builder, x: View, axis: int) -> View:
    if x.strides[axis] in (0, 1):
        return x
    return _packed(builder, x, sorted(range(x.rank), key=lambda i: (i == axis, -abs(sizes.estimate(x.strides[i])))))


def _packed(builder: Builder, x: View, order: Sequence[int]) -> View:
    """`x` in dense memory whose axes are `order`. Axes that `x` repeats may be left out, and stay repeated."""
    order = [*(axis for axis in range(x.rank) if axis not in order), *order]
    distinct = x._replace(shape=tuple(1 if stride == 0 else size for size, stride in zip(x.shape, x.strides)))
    return (
        builder.whole(distinct.transpose(order)).transpose([order.index(i) for i in range(x.rank)]).broadcast(x.shape)
    )


def _sums_over_rows(a: View, b: View, out: View, summed: Sequence[int]) -> bool:
    """Whether to cut the sum into blocks, as suits a weight's gradient, rather than the result.

    Both operands must be laid out with the first summed axis outermost. Cutting the result reads an
    operand once for each block, which pays only while that stays in cache and the result is large.
    """
    if any(max(map(sizes.estimate, x.strides)) != sizes.estimate(x.strides[summed[0]]) for x in (a, b)):
        return False
    result = sizes.estimate(out.size)
    cached = isinstance(b.buffer.size, int) and b.buffer.size <= CACHED_ELEMENTS
    return result <= (_SMALL_RESULT_ELEMENTS if cached else CACHED_ELEMENTS)
