"""Symbolic differentiation of formulas, in forward mode.

A tangent that is 0 because a branch was not taken stays exactly 0, whatever it is multiplied by later, and the
tangent of a branch that was not taken is never used. So neither `where(x > 0, sqrt(x), 0)` nor `sqrt(maximum(x, 0))`
has a NaN gradient at a negative x.
"""

from __future__ import annotations

import functools
from typing import Callable, NamedTuple, Optional

from tf_ipu_ops.ir import dtypes
from tf_ipu_ops.ir.formula import Expr, const, select, walk
from tf_ipu_ops.ir.simplify import is_constant, simplify

Chain = Callable[[Expr, int, Expr], Optional[Expr]]
"""`(node, i, t)` gives `t` times the derivative of `node` by its operand `i`, or None if that is always 0."""

_ARITHMETIC: dict[str, Chain] = {
    "neg": lambda node, i, t: -t,
    "add": lambda node, i, t: t,
    "sub": lambda node, i, t: -t if i else t,
    "mul": lambda node, i, t: t * node.args[1 - i],
    "div": lambda node, i, t: -(t / node.args[1]) * node if i else t / node.args[1],  # The square could overflow.
    "refined": lambda node, i, t: t,
    "surrogate": lambda node, i, t: t,
}

# The operands that a derivative looks at, where that is not all of them.
_FOLLOWED = {"refined": (0,), "surrogate": (1,), "select": (1, 2)}


class _Tangent(NamedTuple):
    """`value` where `live` holds, and exactly 0 elsewhere."""

    value: Expr
    live: Expr

    def restricted(self, condition: Expr) -> _Tangent:
        return _Tangent(self.value, simplify(self.live & condition))

    def expression(self) -> Expr:
        if self.live.op == "not":
            return select(self.live.args[0], 0, self.value)
        return simplify(select(self.live, self.value, 0))


def surrogate(value: Expr, model: Expr) -> Expr:
    """`value`, differentiated as if it were `model`: the same function, in a form whose derivatives behave."""
    return Expr("surrogate", (value, model), value.dtype)


def derivative(y: Expr, x: Expr, seed: Expr, chain: Chain) -> Expr | None:
    """`seed` times dy/dx, or None if that is always 0. `chain` has the rules for everything but arithmetic."""
    always = const(True, "bool")
    tangents = {x: _Tangent(seed, always)}
    for node in _followed_nodes(y):
        incoming = {i: tangents[arg] for i, arg in _followed_operands(node) if arg in tangents}
        if node.op == "select" and incoming:
            tangents[node] = _selected(node.args[0], incoming.get(1), incoming.get(2))
            continue
        terms = [(_ARITHMETIC.get(node.op, chain)(node, i, t.value), t.live) for i, t in incoming.items()]
        nonzero = [_exposed(_Tangent(value, live)) for value, live in terms if value is not None]
        if nonzero:
            tangents[node] = functools.reduce(_sum, nonzero)
    return tangents[y].expression() if y in tangents else None


def _followed_operands(node: Expr) -> list[tuple[int, Expr]]:
    positions = _FOLLOWED.get(node.op, range(len(node.args))) if node.dtype in dtypes.FLOATS else ()
    return [(i, node.args[i]) for i in positions]


def _followed_nodes(y: Expr) -> list[Expr]:
    nodes, needed = walk([y]), {y}
    for node in reversed(nodes):
        if node in needed:
            needed.update(arg for _, arg in _followed_operands(node))
    return [node for node in nodes if node in needed]


def _exposed(tangent: _Tangent) -> _Tangent:
    """`tangent`, with any choice between its value and 0 moved into `live`."""
    if tangent.value.op == "select":
        condition, if_true, if_false = tangent.value.args
        if is_constant(if_false, 0):
            return _exposed(_Tangent(if_true, tangent.live).restricted(condition))
        if is_constant(if_true, 0):
            return _exposed(_Tangent(if_false, tangent.live).restricted(simplify(~condition)))
    return tangent


def _selected(condition: Expr, if_true: _Tangent | None, if_false: _Tangent | None) -> _Tangent:
    branches = ((if_true, condition), (if_false, simplify(~condition)))
    taken = [tangent.restricted(where) for tangent, where in branches if tangent is not None]
    if if_true is None or if_false is None:
        return taken[0]
    live = if_true.live if if_true.live is if_false.live else taken[0].live | taken[1].live
    return _Tangent(simplify(select(condition, if_true.value, if_false.value)), live)


def _sum(a: _Tangent, b: _Tangent) -> _Tangent:
    if a.live is b.live:
        return _Tangent(a.value + b.value, a.live)
    return _Tangent(a.expression() + b.expression(), simplify(a.live | b.live))
