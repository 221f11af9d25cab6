"""Finds the user's layer in a node's name: `dense` in `gradient_tape/sequential/dense/MatMul/MatMul_1`."""

from __future__ import annotations

import collections
import re
from typing import Iterable, NamedTuple

from tf_ipu_ops.grappler.record import Record

_GRADIENT_SCOPE = re.compile(r"(gradient_tape|gradients)(_\d+)?")
# TensorFlow's own scopes, for inlined calls, control flow and gradients. Lowering numbers its own, as in `body/_1`.
_PLUMBING_SCOPE = re.compile(r"(gradient_tape|gradients|while|cond|\w+_grad|(Stateful)?PartitionedCall|Func)(_\d+)?")
_NUMBERED_SCOPE = re.compile(r"[^/]+/_\d+/|[^/]+/(?=_\d+$)")
_FEWEST_LAYERS_IN_NESTED_MODEL = 8


class Layer(NamedTuple):
    name: str
    """Empty for a node outside any scope."""
    is_gradient: bool

    def __str__(self) -> str:
        return f"{self.name} gradient".lstrip() if self.is_gradient else self.name


def recorded_layers(record: Record) -> dict[str, Layer]:
    """See `Report.layers`."""
    members = dict.fromkeys(name for kernel in record.kernels for name, _ in kernel.members)
    names = []
    for node in record.original_graph_def.node:
        scope = node.name.rpartition("/")[0]  # A package op goes by the name of its scope.
        names += [scope, node.name] if scope in members else [node.name]
    return layers_of(dict.fromkeys((*names, *members)))


def layers_of(node_names: Iterable[str]) -> dict[str, Layer]:
    """For each node of one graph, its outermost scope that is not a model.

    A graph does not record which scopes are models. We take for one a scope whose nodes are mostly in scopes below it,
    if it is at the top, or if it has many such scopes and most of its parent's nodes.
    """
    paths = {name: _path(name) for name in node_names}
    ops = set(paths.values())  # An op is also the scope of its constants and its gradient.
    scopes = {
        name: path[: next(depth for depth in range(len(path)) if path[: depth + 1] in ops)]
        for name, path in paths.items()
    }
    direct = collections.Counter(scopes.values())
    total = collections.Counter(path[:depth] for path in scopes.values() for depth in range(len(path) + 1))
    children = collections.Counter(path[:-1] for path in total if path and path[-1].islower())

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


def _path(name: str) -> tuple[str, ...]:
    *scopes, last = _NUMBERED_SCOPE.sub("", name).split("/")
    # A loop's body repeats the scopes around the loop.
    return (*dict.fromkeys(scope for scope in scopes if not _PLUMBING_SCOPE.fullmatch(scope)), last)
