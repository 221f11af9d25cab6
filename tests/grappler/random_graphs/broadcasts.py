"""Finds whether a call of a program stretches a size of 1 that was unknown when the program was traced."""

from __future__ import annotations

import traceback

from tensorflow.python.framework import op_callbacks

from tests.grappler.random_graphs.program import FILENAME
from tf_ipu_ops.grappler.stock_formulas import STOCK_OPS

_BROADCASTING = {name for name, op in STOCK_OPS.items() if op.broadcasts} | {"BroadcastTo", "BatchMatMulV2"}


def stretched_to(trace, run):
    """What was known of each size to which an unknown 1 is stretched: a number, or None.

    `trace` traces the program, and `run` runs it eagerly. Their ops are matched by source line.
    """
    stretched = {place for place, size, full in _axes(run) if size == 1 and full != 1}
    return {full for place, size, full in _axes(trace) if place in stretched and size is None}


def _axes(call):
    """For each axis of each operand of each op that can broadcast: its place, its size, and the result's."""
    found = []

    def note(op, inputs, attributes, outputs, op_name=None, graph=None):
        if op not in _BROADCASTING:
            return
        lines = tuple(line for frame, line in traceback.walk_stack(None) if frame.f_code.co_filename == FILENAME)
        for i, x in enumerate(inputs[: 1 if op == "BroadcastTo" else None]):
            for axis, sizes in enumerate(zip(_backwards(x), _backwards(outputs[0]))):
                if op != "BatchMatMulV2" or axis >= 2:
                    found.append(((lines[:1], op, i, axis), *sizes))

    op_callbacks.add_op_callback(note)
    try:
        call()
    finally:
        op_callbacks.remove_op_callback(note)
    return found


def _backwards(x):
    shape = getattr(x, "shape", ())
    return [None] * 6 if getattr(shape, "rank", 0) is None else list(shape)[::-1]
