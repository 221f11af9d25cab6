"""Rewrites a formula into the steps that the Poplar library runs, each one `popops::map`. No TensorFlow here."""

from __future__ import annotations

import functools

import numpy as np

from tf_ipu_ops.custom_ops.poplar.expansions import COMPARING_EXTREMES, EXPANSIONS
from tf_ipu_ops.custom_ops.poplar.vector_forms import with_plain_extremes, without_selects
from tf_ipu_ops.ir.formula import Expr, Formula, const, rewrite, walk
from tf_ipu_ops.ir.primitives import PRIMITIVES
from tf_ipu_ops.ir.simplify import simplify

DTYPES = ("float16", "float32", "int32", "bool")

# A popops expression is a tree, which repeats what the formula shares, and it is spelled out in its codelet's name.
MAX_TREE_SIZE = 400
MAX_TREE_DEPTH = 48
MAX_STEPS = 64

# popops computes integer powers in floating point, and the IPU Model traps on a zero divisor.
_NOT_FOR_INTEGERS = ("pow", "div", "fmod", "and", "or", "xor", "not")


class Unsupported(ValueError):
    """The formula is left to stock ops. The message says why."""


@functools.lru_cache(maxsize=4096)
def lower(formula: Formula) -> Formula:
    """The steps for a formula with one output. The last is that output, and each may read those before it."""
    outputs = formula.resolved(precise=False).outputs
    for dtype in (*formula.input_dtypes, *(node.dtype for node in walk(outputs))):
        if dtype not in DTYPES:
            raise Unsupported(f"the IPU has no {dtype}")
    expanded = rewrite(outputs, _expand)
    steps = _split(rewrite(rewrite(expanded, _compare_extremes), _narrow)[0])
    (y,) = rewrite([without_selects(*expanded)], _narrow)
    if all(map(_takes_vectors, walk([y]))):
        vector_steps = _split(with_plain_extremes(y), alone=("fmod", "cast"))
        if sum(step.op != "cast" for step in vector_steps) <= len(steps):
            steps = vector_steps
    if len(steps) > MAX_STEPS:
        raise Unsupported(f"it needs {len(steps)} codelets, and the limit is {MAX_STEPS}")
    return Formula(formula.input_dtypes, steps)


def is_vectorized(steps: Formula) -> bool:
    """Whether PopLibs has vector code for all that `lower` gave. It has for a cast that is a step of its own."""
    return all(
        _takes_vectors(node) and (node.op != "cast" or _stands_alone(node, set(steps.outputs)))
        for node in walk(steps.outputs)
    )


def _takes_vectors(node: Expr) -> bool:
    return node.dtype in ("float16", "float32") and node.op not in ("erf", "fmod")


def _stands_alone(node: Expr, steps: set[Expr]) -> bool:
    return all(each in steps or not each.args for each in (node, *node.args))


def _compare_extremes(node: Expr) -> Expr:
    is_extreme = node.op in COMPARING_EXTREMES and node.dtype == "float32"
    return COMPARING_EXTREMES[node.op](*node.args) if is_extreme else node


def _expand(node: Expr) -> Expr:
    """A rule for `rewrite` that leaves only what popops has."""
    node = simplify(node)
    op, args = node.op, node.args
    if op in PRIMITIVES and (not PRIMITIVES[op].portable or (node.dtype == "int32" and op in _NOT_FOR_INTEGERS)):
        raise Unsupported(f"popops has no exact `{op}` of {node.dtype}")
    if op in EXPANSIONS and node.dtype == "float32":
        return EXPANSIONS[op](*args)
    if op == "const" and node.dtype == "float16":
        return const(_to_half(node.value), "float16")
    if node.dtype == "bool":
        if op == "xor":
            return args[0] != args[1]
        if op == "cast":
            return args[0] != 0
        if op == "select":  # As a condition, a bool Select would lend its type to unrelated constants.
            return (args[0] & args[1]) | (~args[0] & args[2])
    return node


def _narrow(node: Expr) -> Expr:
    """A rule for `rewrite`: one float32 op between casts is a float16 op. A codelet with a cast is not vectorized."""
    rounds = node.op == "cast" and node.dtype == "float16"
    inner = node.args[0] if rounds else node
    if rounds and (exact := _as_half(inner)) is not None:
        return exact
    if inner.op in PRIMITIVES and (rounds or inner.dtype == "bool"):
        halves = [half for half in map(_as_half, inner.args) if half is not None]
        if len(halves) == len(inner.args):
            return Expr(inner.op, tuple(halves), node.dtype)
    return node


@functools.lru_cache(maxsize=4096)
def _as_half(node: Expr) -> Expr | None:
    """A float16 expression with exactly the value of the float32 `node`, if there is one."""
    if node.dtype != "float32":
        return None
    if node.op == "cast":
        return node.args[0] if node.args[0].dtype == "float16" else None
    if node.op == "const":
        return const(node.value, "float16") if _to_half(node.value) == node.value else None
    if node.op not in ("neg", "abs", "select", "maximum", "minimum"):
        return None
    args = [half for half in (arg if arg.dtype == "bool" else _as_half(arg) for arg in node.args) if half is not None]
    return Expr(node.op, tuple(args), "float16") if len(args) == len(node.args) else None


def _to_half(value: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.float16(value))


def _split(y: Expr, alone: tuple[str, ...] = ("fmod",)) -> tuple[Expr, ...]:
    """The nodes to compute as tensors, in order, so that the tree under each is within the limits.

    The ops in `alone` get steps of their own. A codelet with a remainder does not compile for vectors.
    """
    nodes = walk([y])
    steps = {step for node in nodes if node.op in alone for step in (node, *node.args) if step.args}
    while True:
        size: dict[Expr, int] = {}
        depth: dict[Expr, int] = {}
        for node in nodes:
            size[node] = 1 + sum(1 if arg in steps else size[arg] for arg in node.args)
            depth[node] = 1 + max((1 if arg in steps else depth[arg] for arg in node.args), default=0)
            if size[node] > MAX_TREE_SIZE or depth[node] > MAX_TREE_DEPTH:
                measure = size if size[node] > MAX_TREE_SIZE else depth
                steps.add(max((arg for arg in node.args if arg not in steps), key=measure.__getitem__))
                break
        else:
            return tuple(node for node in nodes if node in steps or node is y)
