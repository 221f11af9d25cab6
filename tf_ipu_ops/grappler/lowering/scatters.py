"""Ops that replace some elements of a tensor: a few rows of a small one, or a diagonal."""

from __future__ import annotations

import functools
from typing import Sequence

from tf_ipu_ops.grappler.graph import Node, Output, variable_shape
from tf_ipu_ops.grappler.lowering.context import Lowering, equal, integers, require, rule
from tf_ipu_ops.grappler.lowering.gathers import flat_index, index_parts
from tf_ipu_ops.grappler.stock_formulas import STOCK_OPS
from tf_ipu_ops.ir import dtypes, sizes
from tf_ipu_ops.ir.formula import Expr, cast, select
from tf_ipu_ops.ir.views import View

_COMBINATIONS = {"TensorScatterUpdate": None, "TensorScatterAdd": "AddV2", "TensorScatterSub": "Sub"}
_MOST_ROWS, _MOST_VISITS = 16, 2048
"""Each row that is scattered takes a pass over the whole tensor."""


@rule(*_COMBINATIONS)
def scatter(b: Lowering, node: Node, x: View, indices: View, updates: View) -> View:
    """Rows take effect in their order."""
    require(indices.rank >= 2 and not sizes.symbols((*x.shape, *indices.shape)), "its sizes are not known")
    count, name = (
        sizes.estimate(sizes.product(indices.shape[:-1])),
        _COMBINATIONS[node.op.replace("ResourceScatterNd", "TensorScatter")],
    )
    require(count <= _MOST_ROWS and count * sizes.estimate(x.size) <= _MOST_VISITS, "its tensor is not small")
    require(not name or x.dtype in dtypes.NUMBERS, "it adds to a tensor that holds no numbers")
    parts = index_parts(b, x, indices)
    leading, rest = x.shape[: len(parts)], x.shape[len(parts) :]
    equal(updates.shape, (*indices.shape[:-1], *rest))
    targets, rows = b.reshape(flat_index(b, parts, leading), (count,)), b.reshape(updates, (count, *rest))
    numbers = b.reshape(b.cast(b.arange(sizes.product(leading)), "int32"), (*leading, *[1] * len(rest)))

    def formula(number: Expr, target: Expr, old: Expr, new: Expr) -> Expr:
        return select(number == cast(target, "int32"), STOCK_OPS[name](node.attribute, old, new) if name else new, old)

    for i in range(count):
        x = b.map(formula, numbers, _first_axis(targets, i), x, _first_axis(rows, i))
    return x


@rule(*(name.replace("TensorScatter", "ResourceScatterNd") for name in _COMBINATIONS))
def scatter_into_variable(b: Lowering, node: Node, handle: Output, indices: View, updates: View) -> Sequence[View]:
    old = b.variable(handle, updates.dtype, variable_shape(handle))
    b.assigned[b.handles[handle].buffer] = scatter(b, node, old, indices, updates)
    return ()


def _first_axis(x: View, i: int) -> View:
    return x.slice(0, i, 1).transpose(range(1, x.rank))


def _require_main(offsets: View) -> None:
    require(offsets.rank <= 1 and integers(offsets, "offset") in ([0], [0, 0]), "it is not the main diagonal")


def _with_diagonal(b: Lowering, x: View, diagonal: View) -> View:
    """`diagonal` has an element for each row or for each column, whichever are fewer."""
    rows, columns = x.shape[-2:]
    is_on = b.map(lambda i, j: i == j, b.reshape(b.arange(rows), (rows, 1)), b.arange(columns))
    spread = (rows, 1) if diagonal.shape[-1] == rows else (1, columns)
    return b.map(select, is_on, b.reshape(diagonal, (*diagonal.shape[:-1], *spread)), x)


@rule("MatrixDiagV3")
def diagonal_matrix(b: Lowering, node: Node, diagonal: View, offsets: View, *others: View) -> View:
    *counts, filler = others
    _require_main(offsets)
    require(diagonal.rank >= 1 and not any(x.rank for x in others), "it is not given vectors and numbers")
    require(all(integers(x, "size") == [-1] for x in counts), "its size is not that of its diagonal")
    return _with_diagonal(b, filler.broadcast((*diagonal.shape, diagonal.shape[-1])), diagonal)


@rule("MatrixSetDiagV3")
def set_diagonal(b: Lowering, node: Node, x: View, diagonal: View, offsets: View) -> View:
    equal(diagonal.shape, _diagonal(x, offsets).shape)
    return _with_diagonal(b, x, diagonal)


@rule("MatrixDiagPartV3")
def diagonal_part(b: Lowering, node: Node, x: View, offsets: View, filler: View) -> View:
    require(filler.rank == 0, "its filler is not a scalar")
    return _diagonal(x, offsets)


def _diagonal(x: View, offsets: View) -> View:
    _require_main(offsets)
    require(x.rank >= 2 and (x.shape[-2] == x.shape[-1] or not sizes.symbols(x.shape[-2:])), "it may be oblong")
    length = functools.reduce(sizes.minimum, {*x.shape[-2:]})
    return x.restrided((*x.shape[:-2], length), lambda strides: (*strides[:-2], strides[-2] + strides[-1]))
