"""Adds the stages that work out, when the kernel runs, how far each row of masked scores reaches.

A column is *removed* from a row if its logit, for any score within `_LARGEST_SCORE`, lies so far below another's that
the softmax gives exactly 0. A row's *reach* ends at its last column that is not; a row whose scores might be larger
reaches all.
"""

from __future__ import annotations

from typing import Container

from tf_ipu_ops.compiler.schedule.families import Family, Formulas, Reaches, memory_order
from tf_ipu_ops.ir import dtypes, sizes
from tf_ipu_ops.ir.builder import Builder
from tf_ipu_ops.ir.formula import Expr, apply, cast, const, select, substitute, walk
from tf_ipu_ops.ir.kernel import Buffer, Contraction
from tf_ipu_ops.ir.views import View

_LARGEST_SCORE, _VANISHING = 4096.0, 1024.0
"""Twice the first and the second are together less than the 10,000 that the gentlest masks subtract."""
_MONOTONIC = {"add", "sub", "mul", "div", "neg", "cast", "maximum", "minimum", "tanh", "select"}


def is_masked(formulas: Formulas, logit: Expr, score: Expr, later: Container[Buffer]) -> bool:
    """Whether `logit` rises or falls with `score`, and has operands that could remove columns at little cost.

    Those must not be among the buffers `later`, which depend on the scores.
    """
    nodes, scored = walk([logit]), {score}
    for node in nodes:
        places = [i for i, arg in enumerate(node.args) if arg in scored]
        if places:
            banned = {"div": [1], "select": [0]}.get(node.op)
            if node.op not in _MONOTONIC or len(places) > 1 or places == banned or node.dtype not in dtypes.FLOATS:
                return False
            scored.add(node)
    operands = [x for number, x in formulas.operands(logit).items() if number != score.value]
    varying = [any(x.access.varies(axis) for x in operands) for axis in range(len(formulas.shape))]
    if logit not in scored or not varying[-1] or any(x.buffer in later for x in operands):
        return False
    return not all(varying) or any(node.dtype == "bool" for node in nodes)


def add_reaches(b: Builder, formulas: Formulas, logit: Expr, product: Contraction, family: Family) -> View:
    """The result has the shape of the scores, which `product` makes."""
    rows = (*formulas.shape[:-1], 1)
    by_mask = _by_mask(b, formulas, logit, formulas.values[product.writes[0].buffer])
    # By Cauchy and Schwarz, a score is at most the product of its factors' norms.
    squares = [b.reshape(_squared_norms(b, product, factor), rows) for factor in (0, 1)]

    def reach(first: Expr, second: Expr, masked: Expr, length: Expr) -> Expr:
        return select(first * second < _LARGEST_SCORE**2, cast(masked, "int64"), length)

    reaches = View.whole(Reaches("int64", sizes.product(rows), None, family), rows)
    b.write(reaches, b.map(reach, *squares, by_mask, b.number(family.length)))
    return reaches.broadcast(formulas.shape)


def distinct(x: View, whole: Container[int] = ()) -> View:
    """Without its repeats, but for those along the axes `whole`."""
    return x._replace(shape=tuple(n if x.access.varies(i) or i in whole else 1 for i, n in enumerate(x.shape)))


def _by_mask(b: Builder, formulas: Formulas, logit: Expr, score: Expr) -> View:
    """The reaches, given that no score is large."""
    last, operands = len(formulas.shape) - 1, formulas.operands(logit)
    del operands[score.value]

    def extreme(primitive: str) -> View:
        def formula(*elements: Expr) -> Expr:
            inputs = dict(zip(operands, elements))
            scores = (const(sign * _LARGEST_SCORE, score.dtype) for sign in (-1, 1))
            return apply(primitive, *(substitute([logit], {**inputs, score.value: x})[0] for x in scores))

        return b.map(formula, *operands.values())

    floor = b.reduce("maximum", distinct(extreme("minimum")), [last])
    counts = b.cast(b.arange(formulas.shape[-1], 1), "int32")
    kept = b.map(lambda x, low, n: select(x < low - _VANISHING, 0, n), extreme("maximum"), floor, counts)
    return b.reduce("maximum", distinct(kept), [last])


def _squared_norms(b: Builder, product: Contraction, factor: int) -> View:
    """For each row of the product, the largest among the factor's vectors that go into it."""
    order = [loop for loop in memory_order(product.writes[0]) if product.loops[loop] != 1]
    view = distinct(View.of(product.reads[factor], product.loops), product.summed)
    squares = b.reduce("add", b.map(lambda x: x * x, view), product.summed).transpose(order)
    largest = b.reduce("maximum", b.cast(squares, "float64"), [len(order) - 1])
    return largest.broadcast((*(product.loops[loop] for loop in order[:-1]), 1))
