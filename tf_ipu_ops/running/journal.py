"""The file in which the processes of a run say what the pass did, with a line of JSON for each entry."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from typing import Any


def note_function(path: str, key: str, text: str | None) -> None:
    """`text` is None if the function is unchanged. It replaces what this process noted earlier under `key`."""
    _append(path, key=key, text=text)


def note_problem(path: str, problem: str) -> None:
    """Why the pass cannot run in this process."""
    _append(path, problem=problem)


def close(path: str) -> None:
    """Prints the summary, after all that the script has printed, and deletes the journal."""
    with open(path) as file:
        whole_lines = [line for line in file if line.endswith("\n")]  # A worker may be writing, or have been killed.
    os.unlink(path)
    with contextlib.suppress(OSError, ValueError):  # The script may have closed it.
        sys.stdout.flush()
    print(f"\n{_summary([json.loads(line) for line in whole_lines])}", file=sys.stderr)


def _append(path: str, **entry: Any) -> None:
    """One write in append mode, which no other process's can split."""
    line = f"{json.dumps({'pid': os.getpid(), **entry})}\n".encode()
    # A worker can outlive the script and its journal.
    with contextlib.suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb", buffering=0) as file:
        file.write(line)


def _summary(entries: list[dict[str, Any]]) -> str:
    problems = list(dict.fromkeys(entry["problem"] for entry in entries if "problem" in entry))
    functions = {(entry["pid"], entry["key"]): entry["text"] for entry in entries if "key" in entry}
    if not functions and problems:
        return f"tf_ipu_ops changed nothing. {' '.join(problems)}"
    if not functions:
        return "tf_ipu_ops saw no tf.function. It leaves eager code and functions under jit_compile=True alone."
    changed: dict[int, list[str]] = {os.getpid(): []}
    for (pid, _), text in functions.items():
        if text is not None:
            changed.setdefault(pid, []).append(text)
    count = sum(map(len, changed.values()))
    lines = [f"tf_ipu_ops changed {count:,} of {len(functions):,} function{'s' * (len(functions) > 1)}."]
    lines += changed.pop(os.getpid())
    for pid, texts in changed.items():
        lines += [f"In worker {pid}:", *texts]
    return "\n".join((*lines, *(f"A process ran without the pass. {problem}" for problem in problems)))
