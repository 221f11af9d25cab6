"""Connects nodes past the identities that tracing and inlining leave between them."""

from __future__ import annotations

from tf_ipu_ops.grappler.graph import CONTROL_FLOW, Graph, Node
from tf_ipu_ops.grappler.options import Options
from tf_ipu_ops.grappler.report import Report

_IDENTITIES = frozenset({"Identity", "IdentityN", "StopGradient", "PreventGradient"})


def bypass(graph: Graph, options: Options, report: Report) -> None:
    """A reader takes over the identity's ordering edges. Control flow ops cannot, so they keep their identities."""
    passable: set[Node] = set()
    for node in graph:
        if not node.on_host or node.op in CONTROL_FLOW:
            continue
        for i, x in enumerate(node.inputs):
            if x.node in passable:
                node.inputs[i] = x.node.inputs[x.index]
                node.controls.update(x.node.controls)
        for before in [before for before in node.controls if before in passable]:
            # An edge from a Switch's identity says which branch runs; one from the Switch would not.
            if not any(x.node.op in CONTROL_FLOW for x in before.inputs):
                del node.controls[before]
                node.controls.update({**before.controls, **{x.node: None for x in before.inputs}})
        if node.op in _IDENTITIES and all(
            x.node.device == node.device and not x.type.dtype.endswith("_ref") for x in node.inputs
        ):
            passable.add(node)
    graph.tidy()
