"""Gathers. An index that is out of range makes the kernel leave the call to TensorFlow, which raises."""

from __future__ import annotations

import functools
import operator
from typing import Mapping, Sequence

import numpy as np

from tf_ipu_ops.grappler.graph import Node, Output, variable_shape
from tf_ipu_ops.grappler.lowering.context import Lowering, axis, equal, require, rule
from tf_ipu_ops.grappler.lowering.shapes import INDEX_TYPES
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.formula import Expr, cast
from tf_ipu_ops.ir.kernel import POSITIONS
from tf_ipu_ops.ir.sizes import Dim
from tf_ipu_ops.ir.views import View

_DEEPEST_INDEX = 7
"""TensorFlow's kernel for `GatherNd` has no code for more."""


def check_indices(b: Lowering, indices: View, limit: Dim) -> None:
    """Makes the kernel refuse its arguments unless `0 <= indices < limit`."""
    require(indices.dtype in INDEX_TYPES, f"its indices are {indices.dtype}; cast them to int32")
    require(indices.size != 0 and limit != 0, "an operand is empty")
    if indices.known is None:
        b.check(b.map(lambda i, n: (i < 0) | (cast(i, "int64") >= n), indices, b.number(limit)))
        return
    values = indices.known.reshape(-1).tolist()
    for index in set(values) if sizes.symbols(values) else {min(values), max(values)}:
        b.assume(index, 0, "an index is out of range")
        b.assume(limit, index + 1, "an index is out of range")


def _gather(b: Lowering, x: View, indices: View, at: int, batch: int) -> View:
    require(0 <= batch <= min(at, indices.rank) and at < x.rank, "its `batch_dims` is out of range")
    equal(x.shape[:batch], indices.shape[:batch])
    check_indices(b, indices, x.shape[at])
    picks = indices.known
    if picks is not None and picks.ndim == 0:
        return x.slice(at, picks.item(), 1).transpose([i for i in range(x.rank) if i != at])
    if (
        picks is not None
        and x.known is not None
        and x.dtype in INDEX_TYPES
        and not (batch or sizes.symbols(picks.flat))
    ):
        return b.constant(np.take(x.known, picks.astype("int64"), at), x.dtype)
    return b.gather(x, indices, at, batch)


@rule("GatherV2")
def gather(b: Lowering, node: Node, x: View, indices: View, along: View) -> View:
    require(along.rank == 0, "its axis is not a scalar")
    at, batch = axis(along, x.rank), node.attribute("batch_dims", 0)
    return _gather(b, x, indices, at, batch + indices.rank * (batch < 0))


def _table(b: Lowering, node: Node, handle: Output) -> View:
    return b.variable(handle, node.types[0].dtype, variable_shape(handle))


@rule("ResourceGather")
def resource_gather(b: Lowering, node: Node, handle: Output, indices: View) -> View:
    batch = node.attribute("batch_dims", 0)
    return _gather(b, _table(b, node, handle), indices, batch, batch)


@rule("GatherNd", "ResourceGatherNd")
def gather_nd(b: Lowering, node: Node, source: View | Output, indices: View) -> View:
    x = source if isinstance(source, View) else _table(b, node, source)
    parts = index_parts(b, x, indices)
    table = b.reshape(x, (sizes.product(x.shape[: len(parts)]), *x.shape[len(parts) :]))
    return b.gather(table, flat_index(b, parts, x.shape[: len(parts)]), 0)


def index_parts(b: Lowering, x: View, indices: View) -> list[View]:
    """The indices into each leading axis of `x`, checked, from the last axis of `indices`."""
    require(indices.rank >= 1 and isinstance(indices.shape[-1], int), "the length of its indices is unknown")
    depth, last = sizes.estimate(indices.shape[-1]), indices.rank - 1
    require(1 <= depth <= min(x.rank, _DEEPEST_INDEX), "its indices do not fit its operand's rank")
    parts = [indices.slice(last, i, 1).transpose(range(last)) for i in range(depth)]
    for part, limit in zip(parts, x.shape):
        check_indices(b, part, limit)
    return parts


def window(b: Lowering, x: View, starts: Mapping[int, View], shape: Sequence[Dim]) -> View:
    """The part of `x` of that `shape` which begins at `starts` along some axes, and at 0 along the others."""
    if x.bounds or x.buffer is POSITIONS or not all(sizes.at_least(x.strides[at], 0) for at in starts):
        x = b.copy(x)
    rooms = {at: x.shape[at] - shape[at] for at in starts}
    for at, start in starts.items():
        b.assume(rooms[at], 0, "its bounds are out of range")
        check_indices(b, start, rooms[at] + 1)
    steps = [x.strides[at] for at in starts]
    if len(starts) == 1:
        (index,), (pitch,), (last,) = starts.values(), steps, rooms.values()
    else:
        index, pitch, last = _weighted(b, [*starts.values()], steps), 1, sum(map(operator.mul, rooms.values(), steps))
    return b.gather(x.restrided((sizes.extent(last + 1), *shape), lambda strides: (pitch, *strides)), index, 0)


def flat_index(b: Lowering, parts: Sequence[View], shape: Sequence[Dim]) -> View:
    pitches = [sizes.product(shape[i + 1 :]) for i in range(len(shape))]
    return parts[0] if len(parts) == 1 else _weighted(b, parts, pitches)


def _weighted(b: Lowering, parts: Sequence[View], weights: Sequence[Dim]) -> View:
    def formula(*scalars: Expr) -> Expr:
        return functools.reduce(operator.add, (cast(i, "int64") * n for i, n in zip(scalars, scalars[len(parts) :])))

    return b.map(formula, *parts, *map(b.number, weights))
