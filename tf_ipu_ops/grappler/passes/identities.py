"""Connects nodes past the identities that tracing and inlining leave between them."""

from __future__ import annotations

import tensorflow as tf

from tf_ipu_ops.grappler.graph import CONTROL_FLOW, Graph, Node, Output
from tf_ipu_ops.grappler.options import Options
from tf_ipu_ops.grappler.record import Record

_IDENTITIES = frozenset({"Identity", "IdentityN", "StopGradient", "PreventGradient"})
_KERNELS = ("IpuKernel", "IpuStatefulKernel")


def bypass(graph: Graph, options: Options, record: Record) -> None:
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


def shield_outputs(graph: Graph) -> None:
    """Puts an identity before each stock op that Grappler may rewrite, if it reads a Switch or a later kernel output.

    Some of Grappler's arithmetic rewrites refer to an operand by its node, and so to that node's first output.
    """
    shields: dict[Output, Node] = {}
    for node in graph:
        if node.op in (*CONTROL_FLOW, *_IDENTITIES, *_KERNELS, "_Retval"):
            continue
        for i, x in enumerate(node.inputs):
            from_kernel = x.node.op in _KERNELS and x.index > 0 and len(node.inputs) == 1
            if x.type.dtype not in ("variant", "resource") and (from_kernel or x.node.op in ("Switch", "_SwitchN")):
                if x not in shields:
                    name, dtype = graph.unique_name(f"{x.node.name}/output"), tf.as_dtype(x.type.dtype)
                    shields[x] = x.node.derive(name, "Identity", [x], [x.type], T=dtype, _grappler_do_not_remove=True)
                    shields[x].controls = {}
                node.inputs[i] = shields[x].output()
    graph.nodes += shields.values()
    graph.tidy()
