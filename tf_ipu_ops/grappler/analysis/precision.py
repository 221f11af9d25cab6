"""Finds the nodes whose products may run in fewer bits."""

from __future__ import annotations

import fnmatch
import re
from typing import Sequence

from tf_ipu_ops.grappler.graph import Graph, Node
from tf_ipu_ops.grappler.options import Options

_GRADIENT_SCOPE = re.compile(r"(^|/)(gradient_tape|gradients)(_\d+)?/|/grad_ys_\d+$")
_TRAINING_OP = re.compile(r"Resource(Sparse)?Apply")
_TAPED_FUNCTION = re.compile(r"__(forward|backward)_|__inference___backward_")
_LOGARITHMS = ("Log", "Log1p")
_KEEP_SMALL_VALUES_SMALL = frozenset(
    {
        *("Abs", "Add", "AddV2", "BiasAdd", "Complex", "ComplexAbs", "Maximum", "Mul", "Pow", "RealDiv", "Sqrt"),
        *("Cast", "ConcatV2", "ExpandDims", "Identity", "Pack", "Reshape", "Split", "Squeeze", "StridedSlice"),
        *("BatchMatMulV2", "Conv2D", "Einsum", "MatMul", "Square", "Sub", "Sum", "Transpose"),
    }
)


def allowed(graph: Graph, options: Options, function: str) -> dict[str, str]:
    """By node name. The schedule narrows those of them that gain."""
    if options.precision == "float32" or (options.precision == "int8" and _trains(graph, function)):
        return {}
    names = [node.name for node in graph]
    kept = {name for layer in options.keep_float32 for name in _nodes_of(layer, names)}
    kept.update(node.name for node in _under_logarithms(graph))
    return {name: options.precision for name in names if name not in kept}


def unmatched(graph: Graph, options: Options) -> list[str]:
    """Those of `keep_float32` that name nothing here."""
    return [layer for layer in options.keep_float32 if not _nodes_of(layer, [node.name for node in graph])]


def _under_logarithms(graph: Graph) -> set[Node]:
    """Such as a spectrogram's filters. Their smallest results count as much as their largest, whose error they get."""
    found: set[Node] = set()
    pending = [node for node in graph if node.op in _LOGARITHMS]
    while pending:
        sources = {x.node for x in pending.pop().inputs if x.node.op in _KEEP_SMALL_VALUES_SMALL} - found
        found |= sources
        pending += sources
    return found


def _nodes_of(layer: str, names: Sequence[str]) -> list[str]:
    """Before 3.16, Keras numbers each scope again: the layers dense and dense_1 become dense_1 and dense_1_2."""

    def under(scope: str) -> list[str]:
        return [name for name in names if fnmatch.fnmatchcase(f"/{name}/", f"*/{scope}/*")]

    exact = under(layer)
    if exact and not re.search(r"_\d+$", layer):
        return exact
    return exact + under(f"{layer}_[0-9]") + under(f"{layer}_[0-9][0-9]")


def _trains(graph: Graph, function: str) -> bool:
    """Whether it takes gradients or applies them, or is called under a tape."""
    nodes = (_GRADIENT_SCOPE.search(node.name) or _TRAINING_OP.match(node.op) for node in graph)
    return bool(_TAPED_FUNCTION.match(function)) or any(nodes)
