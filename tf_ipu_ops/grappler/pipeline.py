"""The pass: the steps that it takes, in order."""

from __future__ import annotations

import time

from tf_ipu_ops.grappler import marks
from tf_ipu_ops.grappler.graph import Graph
from tf_ipu_ops.grappler.options import Options
from tf_ipu_ops.grappler.passes import (
    emission,
    enclosing,
    fusion,
    identities,
    inplace,
    list_gradients,
    patterns,
    recurrence,
    unrolling,
)
from tf_ipu_ops.grappler.record import Record

PASSES = (
    patterns.rewrite_patterns,  # Before fusion, which hides the nodes that patterns match.
    identities.bypass,
    unrolling.unroll_loops,
    list_gradients.add_to_elements,
    recurrence.rewrite_loops,  # After the lists' gradients, which would hide how each element is used.
    fusion.fuse,
    inplace.select_in_place,  # After all rewriting: it depends on who reads each tensor.
    emission.compile_kernels,
    enclosing.enclose_loops,
)


def run(graph: Graph, options: Options, function: str) -> Record:
    started = time.perf_counter()
    record = Record(function, original_graph_def=graph.definition, graph_def=graph.definition)
    graph.tidy()
    marks.collapse(graph)  # Before the identities go, which delimit the marks.
    for step in PASSES:
        step(graph, options, record)
    if record.kernels or record.loops or record.patterns:
        marks.restore(graph)
        identities.shield_outputs(graph)
        record.graph_def = graph.to_graph_def()
    record.seconds = time.perf_counter() - started
    return record
