"""Finds the user's layer in a node's name: `dense` in `gradient_tape/sequential/dense/MatMul/MatMul_1`."""

from __future__ import annotations

import collections
import re
from typing import Iterable, NamedTuple

_GRADIENT_SCOPE = re.compile(r"(gradient_tape|gradients)(_\d+)?")
# TensorFlow's own scopes: inlined calls, control flow and gradients.
_PLUMBING_SCOPE = re.compile(
    r"(gradient_tape|gradients|while|body|cond|then|else|\w+_grad|_\d+|(Stateful)?PartitionedCall|Func)(_\d+)?"
)
_FEWEST_LAYERS_IN_NESTED_MODEL = 3


class Layer(NamedTuple):
    name: str
    """Empty for a node outside any scope."""
    is_gradient: bool

    def __str__(self) -> str:
        return f"{self.name} gradient".lstrip() if self.is_gradient else self.name


def layers_of(node_names: Iterable[str]) -> dict[str, Layer]:
    """For each node of one graph, its outermost scope that is not a model.

    A graph does not record which scopes are models. We take for one a scope whose nodes are mostly in scopes below it,
    if it is at the top, or if it has several such scopes and most of its parent's nodes.
    """
    scopes = {name: _scopes(name) for name in node_names}
    direct = collections.Counter(scopes.values())
    total = collections.Counter(path[:depth] for path in scopes.values() for depth in range(len(path) + 1))
    children = collections.Counter(path[:-1] for path in total if path)

    def is_model(path: tuple[str, ...]) -> bool:
        dominates = children[path] >= _FEWEST_LAYERS_IN_NESTED_MODEL and 2 * total[path] > total[path[:-1]]
        return 2 * direct[path] < total[path] and (len(path) == 1 or dominates)

    def layer(path: tuple[str, ...]) -> str:
        depths = (depth for depth in range(1, len(path)) if not is_model(path[:depth]))
        return path[next(depths, len(path)) - 1] if path else ""

    return {
        name: Layer(layer(path), any(_GRADIENT_SCOPE.fullmatch(part) for part in name.split("/")))
        for name, path in scopes.items()
    }


def _scopes(name: str) -> tuple[str, ...]:
    parts = (part for part in name.split("/")[:-1] if not _PLUMBING_SCOPE.fullmatch(part))
    return tuple(dict.fromkeys(parts))  # A loop's body repeats the scopes around the loop.
