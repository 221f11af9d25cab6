"""Turns the pass on in one process of a run, and notes what it does in the journal."""

from __future__ import annotations

import atexit
import collections
import json
import os
import uuid

from tf_ipu_ops import switch
from tf_ipu_ops.custom_ops.cpu import runtime
from tf_ipu_ops.grappler import control
from tf_ipu_ops.grappler.record import Record
from tf_ipu_ops.reporting import summary
from tf_ipu_ops.running import journal


def start(path: str, settings: str) -> None:
    """`settings` is what `launch.become` wrote."""
    options, whole_reports = json.loads(settings)
    recent: collections.deque[tuple[str, Record]] = collections.deque(maxlen=64)

    def note(key: str, record: Record) -> None:
        text = None
        if record.kernels or record.loops or record.patterns:
            text = f"\n{summary.text(record, 8)}" if whole_reports else f"  {summary.headline(record)}"
        journal.note_function(path, key, text)

    def note_at_once(record: Record) -> None:
        """Most workers are terminated, or leave by `os._exit`, and so run no exit handler."""
        key = uuid.uuid4().hex
        recent.append((key, record))
        note(key, record)

    @atexit.register
    def note_as_they_ended() -> None:
        for key, record in list(recent):
            note(key, record)

    os.register_at_fork(after_in_child=recent.clear)
    control.observers.append(note_at_once)
    switch.enable(**options)
    problem = runtime.unavailable_reason()
    if problem:
        journal.note_problem(path, problem)
