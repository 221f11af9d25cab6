"""Reductions, and the row-wise ops that are built from them."""

from __future__ import annotations

import numpy as np

from tf_ipu_ops.grappler.graph import Node
from tf_ipu_ops.grappler.lowering.context import Lowering, axes, axis, equal, integers, known, require, rule
from tf_ipu_ops.grappler.lowering.shapes import INDEX_TYPES
from tf_ipu_ops.ir import dtypes, sizes
from tf_ipu_ops.ir.formula import Expr, apply, cast, select
from tf_ipu_ops.ir.kernel import identity
from tf_ipu_ops.ir.views import View

_PRIMITIVES = {
    "Sum": "add",
    "Mean": "add",
    "Prod": "mul",
    "Max": "maximum",
    "Min": "minimum",
    "All": "and",
    "Any": "or",
}
_MOST_SEARCHED_AXES = 7
"""TensorFlow's kernel for `ArgMax` has no code for more."""
_NOWHERE = 2**31 - 1
_MOST_SEARCHES = 8
_MOST_RANKED = 128


@rule(*_PRIMITIVES)
def reduce(b: Lowering, node: Node, x: View, along: View) -> View:
    require(along.rank <= 1, "its axes are not a vector")
    reduced = axes(integers(along, "axes"), x.rank)
    keep = node.attribute("keep_dims")
    shape = [1 if i in reduced else size for i, size in enumerate(x.shape) if keep or i not in reduced]
    if node.op == "Prod" and x.dtype in INDEX_TYPES and x.rank == 1 == len(reduced) and x.known is not None:
        product = sizes.product(known(x, "operand"))
        require(abs(sizes.estimate(product, 1)) < 2**31, "its product overflows")
        return b.reshape(b.constant(np.array(product, object), x.dtype), shape)
    require(x.size != 0 and (node.op != "Mean" or x.dtype in dtypes.FLOATS), "it is empty, or a mean of integers")
    total = b.reduce(_PRIMITIVES[node.op], x, reduced)
    if node.op == "Mean" and total is not x:
        count = b.number(sizes.product(x.shape[i] for i in reduced))
        total = b.map(lambda s, n: s / cast(n, s.dtype), total, count)
    return b.reshape(b.cast(total, x.dtype), shape)


@rule("ArgMax", "ArgMin")
def place_of_extreme(b: Lowering, node: Node, x: View, along: View) -> View:
    """The first of them. Nothing counts that does not beat the farthest finite number, as NaN does not."""
    require(along.rank == 0 and x.rank <= _MOST_SEARCHED_AXES, "its axis is not a scalar, or it has too many axes")
    at, is_max, dtype = axis(along, x.rank), node.op == "ArgMax", x.dtype
    count, x = x.shape[at], b.cast(x, "int32" if dtype == "bool" else dtypes.working_type(dtype))
    b.assume(_NOWHERE, count, "int32 cannot count its elements")
    require(x.size != 0 and node.types[0].dtype in INDEX_TYPES, "it is empty, or its result is not int32 or int64")
    if dtype in dtypes.FLOATS:
        start = dtypes.LARGEST[dtype] * (-1 if is_max else 1)
        x = b.map(lambda v: select(v > start if is_max else v < start, v, start), x)
    best = b.reduce("maximum" if is_max else "minimum", x, [at])
    places = b.reshape(b.cast(b.arange(count), "int32"), (count, *[1] * (x.rank - 1 - at)))
    first = b.reduce("minimum", b.map(lambda v, top, i: select(v == top, i, _NOWHERE), x, best, places), [at])
    return b.reshape(b.cast(first, node.types[0].dtype), (*x.shape[:at], *x.shape[at + 1 :]))


@rule("TopKV2")
def largest(b: Lowering, node: Node, x: View, wanted: View) -> list[View]:
    """Of equal elements the first comes first. TensorFlow's order is unspecified where there is a NaN."""
    require(x.rank >= 1 and wanted.rank == 0 and x.dtype in dtypes.NUMBERS, "it is given no rows, or no one `k`")
    (count,), length, last = integers(wanted, "k"), x.shape[-1], x.rank - 1
    require(x.size != 0 and count > 0, "an operand or its result is empty")
    require(node.attribute("sorted", True) or count == 1, "the order of its results is TensorFlow's own")
    require(node.types[1].dtype in INDEX_TYPES, "its indices are not int32 or int64")
    b.assume(length, count, "it wants more elements than there are")
    b.assume(_NOWHERE, length, "int32 cannot count its elements")
    keys, places = b.widened(x), b.cast(b.arange(length), "int32")
    if x.dtype in dtypes.FLOATS:
        b.check(b.map(lambda v: v != v, keys))
    if count <= _MOST_SEARCHES:
        found = _searched(b, keys, places, count)
    else:
        require(isinstance(length, int) and length <= _MOST_RANKED, "TensorFlow sorts so many elements faster")
        found = _ranked(b, keys, places, count)
    return [b.gather(x, found, last, last), b.cast(found, node.types[1].dtype)]


def _follows(key: Expr, place: Expr, other_key: Expr, other_place: Expr) -> Expr:
    return (key < other_key) | ((key == other_key) & (place > other_place))


def _searched(b: Lowering, keys: View, places: View, count: int) -> View:
    """The places of the largest, each found among those that follow the one before."""
    last, lowest = [keys.rank - 1], identity("maximum", keys.dtype)
    found: list[View] = []
    before: list[View] = []
    for _ in range(count):

        def remaining(key: Expr, place: Expr, *earlier: Expr) -> Expr:
            return select(_follows(key, place, *earlier), key, lowest)

        def candidate(key: Expr, place: Expr, top: Expr, *earlier: Expr) -> Expr:
            return select((key == top) & _follows(key, place, *earlier) if earlier else key == top, place, _NOWHERE)

        best = b.reduce("maximum", b.map(remaining, keys, places, *before) if before else keys, last)
        found.append(b.reduce("minimum", b.map(candidate, keys, places, best, *before), last))
        before = [best, found[-1]]
    return b.concat(found, last[0])


def _ranked(b: Lowering, keys: View, places: View, count: int) -> View:
    """The same, from the number of elements that each one follows."""
    *rows, length = keys.shape
    across, down = b.reshape(keys, (*rows, 1, length)), b.reshape(keys, (*rows, length, 1))
    pairs = b.map(lambda *pair: cast(_follows(*pair), "int32"), across, places, down, b.reshape(places, (length, 1)))
    ranks, wanted = b.reduce("add", pairs, [len(rows)]), b.reshape(places.slice(0, 0, count), (count, 1))
    chosen = b.map(lambda rank, own, place: select(rank == own, place, 0), ranks, wanted, places)
    return b.reshape(b.reduce("add", chosen, [len(rows) + 1]), (*rows, count))


@rule("BiasAddGrad")
def bias_add_grad(b: Lowering, node: Node, dy: View) -> View:
    require(dy.rank >= 2 and node.attribute("data_format", "NHWC") == "NHWC", "its channels are not last")
    return b.reshape(b.sum(dy, range(dy.rank - 1)), dy.shape[-1:])


@rule("L2Loss")
def l2_loss(b: Lowering, node: Node, x: View) -> View:
    require(x.dtype not in dtypes.HALVES, "it has no generated code for the half types")
    return b.reshape(b.sum(b.map(lambda v: v * v * 0.5, x), range(x.rank)), ())


def _softmax_parts(b: Lowering, logits: View) -> tuple[View, View, View]:
    """The logits less their row's maximum, the exponentials of those, and each row's sum of them."""
    require(logits.rank >= 1, "its logits are a scalar")
    logits, last = b.cast(logits, dtypes.working_type(logits.dtype)), [logits.rank - 1]
    shifted = b.map(lambda x, top: x - top, logits, b.reduce("maximum", logits, last))
    exponentials = b.map(lambda x: apply("exp", x), shifted)
    return shifted, exponentials, b.sum(exponentials, last)


def _softmax(b: Lowering, logits: View) -> View:
    _, exponentials, total = _softmax_parts(b, logits)
    return b.map(lambda e, scale: e * scale, exponentials, b.map(lambda s: 1 / s, total))


def _log_softmax(b: Lowering, logits: View) -> View:
    shifted, _, total = _softmax_parts(b, logits)
    return b.map(lambda x, log: x - log, shifted, b.map(lambda s: apply("log", s), total))


@rule("Softmax", "LogSoftmax")
def softmax(b: Lowering, node: Node, logits: View) -> View:
    return b.cast((_softmax if node.op == "Softmax" else _log_softmax)(b, logits), logits.dtype)


@rule("SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits")
def cross_entropy(b: Lowering, node: Node, logits: View, labels: View) -> list[View]:
    require(logits.rank == 2, "its logits are not a matrix")
    log_p, p = _log_softmax(b, logits), _softmax(b, logits)
    if node.op.startswith("Sparse"):
        equal(labels.shape, logits.shape[:1])
        count = logits.shape[1]
        b.check(b.map(lambda i, n: (i < 0) | (cast(i, "int64") >= n), labels, b.number(count)))
        classes = b.cast(b.arange(count), labels.dtype)
        column = b.reshape(labels, (*labels.shape, 1))
        terms = b.map(lambda i, j, log: select(i == j, -log, 0), column, classes, log_p)
        gradient = b.map(lambda i, j, q: q - cast(i == j, q.dtype), column, classes, p)
    else:
        equal(labels.shape, logits.shape)
        labels = b.cast(labels, p.dtype)
        terms, gradient = b.map(lambda y, log: y * -log, labels, log_p), b.map(lambda y, q: q - y, labels, p)
    return [b.cast(x, logits.dtype) for x in (b.reshape(b.sum(terms, [1]), logits.shape[:1]), gradient)]
