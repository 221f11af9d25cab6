"""Finds the nodes whose products may run in fewer bits."""

from __future__ import annotations

import re

from tf_ipu_ops.grappler.graph import Graph
from tf_ipu_ops.grappler.options import Options

_GRADIENT_SCOPE = re.compile(r"(^|/)(gradient_tape|gradients)(_\d+)?/")
_TRAINING_OP = re.compile(r"Resource(Sparse)?Apply")
_TAPED_FUNCTION = re.compile(r"__(forward|backward)_|__inference___backward_")


def allowed(graph: Graph, options: Options, function: str) -> dict[str, str]:
    """By node name. The schedule narrows those of them that gain."""
    if options.precision == "float32" or (options.precision == "int8" and _trains(graph, function)):
        return {}
    return {node.name: options.precision for node in graph if not options.keeps_float32(node.name)}


def _trains(graph: Graph, function: str) -> bool:
    """Whether it takes gradients or applies them, or is called under a tape."""
    nodes = (_GRADIENT_SCOPE.search(node.name) or _TRAINING_OP.match(node.op) for node in graph)
    return bool(_TAPED_FUNCTION.match(function)) or any(nodes)
