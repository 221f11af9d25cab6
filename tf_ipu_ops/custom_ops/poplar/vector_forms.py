"""Selects and extremes as arithmetic, since a codelet that holds a bool works on one element at a time.

These forms give the same values, infinities and NaN included, but not always the same sign of a zero. They add two ops
to the primitives: popops's `fmax` and `fmin`, which return the other operand when one is NaN.
"""

from __future__ import annotations

import functools
import math
import operator

from tf_ipu_ops.custom_ops.poplar.bounds import finite_bounds
from tf_ipu_ops.ir.formula import Expr, const, rewrite, walk
from tf_ipu_ops.ir.primitives import TRANSCENDENTALS
from tf_ipu_ops.ir.simplify import is_constant, simplify

_PLAIN_EXTREMES = {"maximum": "fmax", "minimum": "fmin"}
_NAN_ONLY_FROM_NAN = ("neg", "abs", "floor", "ceil", "exp", "expm1", "tanh", "sigmoid", *_PLAIN_EXTREMES)
_PASS_NAN_ON = {*_NAN_ONLY_FROM_NAN, *TRANSCENDENTALS, "add", "sub", "mul", "div", "sqrt", "atan2", "cast"}


def without_selects(y: Expr) -> Expr:
    """`y`, in which each float32 select that compares with constants is a sum of its masked branches, if it can be."""
    nodes = walk([y])
    signed: set[Expr] = set()  # Those whose zero may decide the sign of an infinity or an angle.
    for node in reversed(nodes):
        if node.op in ("atan2", "pow") or (node in signed and node.op not in ("add", "sub", "abs", "exp")):
            signed.update(node.args)
        elif node.op == "div":
            signed.add(node.args[1])
    new: dict[Expr, Expr] = {}
    for node in nodes:
        new[node] = Expr(node.op, tuple(new[arg] for arg in node.args), node.dtype, node.value)
        if node.op == "select" and node.dtype == "float32" and node not in signed:
            new[node] = _as_sum(new[node])
    return new[y]


def with_plain_extremes(y: Expr) -> Expr:
    """`y` with `fmax` and `fmin` for `maximum` and `minimum`. A term is added for each NaN that this would lose."""
    if y.op == "cast":
        return Expr("cast", (with_plain_extremes(y.args[0]),), y.dtype)
    passed = _passed_on(y)
    new: dict[Expr, Expr] = {}
    owed: list[Expr] = []  # Those whose NaN must reach the result. One term there serves all their extremes.
    for node in walk([y]):
        is_extreme = node.op in _PLAIN_EXTREMES and node.dtype != "int32"
        op = _PLAIN_EXTREMES[node.op] if is_extreme else node.op
        new[node] = Expr(op, tuple(new[arg] for arg in node.args), node.dtype, node.value)
        for source in _nan_sources(node) if is_extreme else ():
            if source in passed and source.dtype == y.dtype:
                owed.append(new[source])
            else:
                new[node] = _with_nan_of(new[node], new[source])
    result = new[y]
    for source in owed:
        if source not in _passed_on(result):
            result = _with_nan_of(result, source)
    return result


def _as_sum(node: Expr) -> Expr:
    condition, a, b = node.args
    if condition.op == "not":
        condition, a, b = condition.args[0], b, a
    mask = _mask(condition)
    if mask is None:
        return node
    factor, a, b = _factored(a, b)
    masks = mask, _complement(mask)
    pieces = [_finite_piece(condition, a, masks[0], b), _finite_piece(condition, b, masks[1], None)]
    if all(piece is None for piece in pieces):
        return node  # Two gates cost more than vectors gain.
    terms = [_gated(x, live) if piece is None else piece for x, live, piece in zip((a, b), masks, pieces)]
    nonzero = [term for term in terms if not is_constant(term, 0)]
    return simplify(factor * functools.reduce(operator.add, nonzero or terms))


def _op(name: str, x: Expr, *others: Expr | float) -> Expr:
    """Unlike `apply`, it takes float16 and popops's own ops."""
    return Expr(name, (x, *(y if isinstance(y, Expr) else const(y, x.dtype) for y in others)), x.dtype)


def _with_nan_of(y: Expr, x: Expr) -> Expr:
    """`y`, or NaN where `x` is NaN. The tanh keeps an infinite `x` from the product with 0."""
    return _op("add", y, _op("mul", _op("tanh", x), 0))


def _passed_on(y: Expr) -> set[Expr]:
    """The nodes whose NaN is sure to make `y` NaN."""
    passed = {y}
    for node in reversed(walk([y])):
        if node in passed and node.op in _PASS_NAN_ON and node.dtype.startswith("float"):
            passed.update(node.args)
    return passed


def _nan_sources(y: Expr) -> list[Expr]:
    """The earliest nodes such that `y` is NaN exactly where one of them is."""
    sources, pending = [], {y}
    for node in reversed(walk([y])):
        if node not in pending or (node.op == "const" and not math.isnan(node.value)):
            continue
        is_shift_or_scale = node.op in ("add", "sub", "mul", "div") and any(map(_is_ordinary, node.args))
        if node.op in _NAN_ONLY_FROM_NAN or is_shift_or_scale:
            pending.update(node.args)
        else:
            sources.append(node)
    return sources


def _is_ordinary(x: Expr) -> bool:
    """Whether `x` is a constant far from overflow and underflow, and so not 0."""
    return x.op == "const" and 1e-30 < abs(x.value) < 1e30


def _is_threshold(x: Expr) -> bool:
    return x.dtype == "float32" and (is_constant(x, 0) or _is_ordinary(x))


def _mask(condition: Expr) -> Expr | None:
    """1 where `condition` holds and 0 elsewhere, if it is made of comparisons with constants."""
    op, args = condition.op, condition.args
    if op in ("not", "and", "or"):
        masks = [mask for mask in map(_mask, args) if mask is not None]
        if len(masks) < len(args):
            return None
        return _complement(masks[0]) if op == "not" else _op("fmin" if op == "and" else "fmax", *masks)
    if op not in ("lt", "le", "eq", "ne") or not any(map(_is_threshold, args)):
        return None
    a, b = args
    if op == "lt":
        return _op("ceil", _op("fmin", _op("fmax", _difference(b, a), 0), 1))
    excess = _difference(a, b) if op == "le" else abs(_difference(a, b))
    positive_or_nan = _op("ceil", _op("fmax", _op("fmin", excess, 1), 0))
    return positive_or_nan if op == "ne" else _complement(positive_or_nan)


def _difference(a: Expr, b: Expr) -> Expr:
    return a if is_constant(b, 0) else -b if is_constant(a, 0) else a - b


def _complement(mask: Expr) -> Expr:
    return mask.args[1] if mask.op == "sub" else 1 - mask


def _factored(a: Expr, b: Expr) -> tuple[Expr, Expr, Expr]:
    """`(f, p, q)` with a = f p and b = f q. In a gradient `f` is `dy`, which leaves a choice between slopes."""

    def cofactors(x: Expr) -> dict[Expr, Expr]:
        inner = dict(zip(x.args, x.args[::-1])) if x.op == "mul" else {}
        return {x: const(1, x.dtype), **({x.args[0]: const(-1, x.dtype)} if x.op == "neg" else inner)}

    of_a, of_b = cofactors(a), cofactors(b)
    common = ((f, of_a[f], of_b[f]) for f in of_a if f in of_b and f.op != "const")
    return next(common, (const(1, a.dtype), a, b))


def _finite_piece(condition: Expr, branch: Expr, mask: Expr, otherwise: Expr | None) -> Expr | None:
    """`branch` where `mask` is 1 and 0 elsewhere, if it can be kept finite elsewhere, so that a product will do.

    `otherwise` is the other branch if this one is taken where `condition` holds. NaN takes the other.
    """
    if branch.op == "const":
        if not abs(branch.value) < 1e38:
            return None
        return branch if branch.value == 0 else simplify(mask * branch)
    if condition.op not in ("lt", "le"):
        return None
    holds, threshold_is_last = otherwise is not None, _is_threshold(condition.args[1])
    x, threshold = condition.args if threshold_is_last else condition.args[::-1]
    is_below, t = holds == threshold_is_last, threshold.value
    greater, lesser = ("fmax", "fmin") if holds else ("maximum", "minimum")

    # Each way has the node that the branch must be a function of, that node clamped, and its values where masked.
    ways = [(x, _op(lesser if is_below else greater, x, t), [(t, t)])]
    if x.op == "abs" and t > 0:
        (signed,) = x.args
        if is_below:
            ways.append((signed, _op(lesser, _op(greater, signed, -t), t), [(-t, -t), (t, t)]))
        elif otherwise is None or signed in _passed_on(otherwise):
            ways.append((signed, signed, [(-t, t)]))
    for variable, clamped, masked in ways:
        bounds = [finite_bounds(branch, variable, interval) for interval in masked]
        if None not in bounds:
            piece = _replaced(branch, variable, clamped)
            return piece if set(bounds) == {(0, 0)} else piece * mask
    return None


def _replaced(y: Expr, old: Expr, new: Expr) -> Expr:
    return rewrite([y], lambda node: new if node is old else node)[0]


def _gated(x: Expr, mask: Expr) -> Expr:
    """`x` where `mask` is 1, and 0 elsewhere even if `x` is not finite. A NaN that passes becomes inf - inf."""
    limit = (mask - 0.5) * math.inf
    return _op("fmax", _op("fmin", x, limit), 0) + _op("fmin", _op("fmax", x, -limit), 0)
