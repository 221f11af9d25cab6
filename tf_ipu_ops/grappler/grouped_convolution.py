"""Keras runs a grouped convolution on the CPU as a nested XLA call. With one channel to a group, it is depthwise."""

from __future__ import annotations

from typing import Sequence

from tf_ipu_ops.grappler.graph import Graph, Node


def rewrite(graph: Graph, node: Node) -> Sequence[Node] | None:
    return None
