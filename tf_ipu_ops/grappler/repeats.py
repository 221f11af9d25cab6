"""Runs the pass once for a function that TensorFlow prepares several times, as it does for each thread's first call."""

from __future__ import annotations

import collections
import hashlib
from typing import NamedTuple

from tf_ipu_ops.grappler import pipeline
from tf_ipu_ops.grappler.graph import Graph
from tf_ipu_ops.grappler.options import Options
from tf_ipu_ops.grappler.record import Record
from tf_ipu_ops.grappler.tally import Tally


class Outcome(NamedTuple):
    record: Record
    tally: Tally | None
    is_new: bool


_recent: collections.deque[tuple[object, Outcome]] = collections.deque(maxlen=16)


def run_once(graph: Graph, options: Options, function: str) -> Outcome:
    """A function's name is its own, but its graph also depends on where it is called."""
    key = (function, options, _digest(graph))
    for seen, outcome in _recent:
        if seen == key:
            return outcome._replace(is_new=False)
    record, tally = pipeline.run(graph, options, function), None
    if any(node.on_host for node in graph):
        record.runs = tally = Tally()
    outcome = Outcome(record, tally, is_new=True)
    _recent.append((key, outcome))
    return outcome


def _digest(graph: Graph) -> bytes:
    digest = hashlib.sha256()
    for node in graph.definition.node:
        digest.update(node.SerializeToString(deterministic=True))
    return digest.digest()
