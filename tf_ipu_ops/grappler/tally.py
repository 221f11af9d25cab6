"""Reads the shim's count of a function's calls and fallbacks. See `shim/tally.h`."""

from __future__ import annotations

import ctypes
import functools
import itertools
import json
import weakref
from typing import Any, Sequence

from tf_ipu_ops.custom_ops.cpu import runtime
from tf_ipu_ops.grappler.fallbacks import Cause, in_words
from tf_ipu_ops.grappler.record import Fallback, Runs

_numbers = itertools.count(1)


class Tally:
    """The counters of one function. Calling it reads them."""

    def __init__(self) -> None:
        native = runtime.native()
        native.ipu_tally_hold.restype, native.ipu_tally_read.restype = ctypes.c_void_p, ctypes.c_char_p
        self.number = next(_numbers)
        self._held = ctypes.c_void_p(native.ipu_tally_hold(ctypes.c_int64(self.number)))
        weakref.finalize(self, native.ipu_tally_release, self._held).atexit = False

    def __call__(self) -> Runs:
        return _runs(*json.loads(runtime.native().ipu_tally_read(self._held)))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy keeps the counts of its moment."""
        return functools.partial, (Runs, *self())


def fallback_warning(tally: bytes) -> str:
    calls, fallbacks, entries = json.loads(tally)
    _, _, (description, _, _) = entries[0]
    commonest = _runs(calls, fallbacks, [entry for entry in entries if entry[0] != Cause.ERROR]).causes[0]
    return (
        f"{description['function']} keeps falling back to TensorFlow's own ops, in {fallbacks} of its calls so far: "
        f"{commonest.cause}. Its results are right, but gain nothing from the kernel {commonest.node}. "
        "tf_ipu_ops.reports() has every cause."
    )


def _runs(calls: int, fallbacks: int, entries: Sequence[Any]) -> Runs:
    causes = (Fallback(evidence[0]["node"], in_words(cause, *evidence), runs) for cause, runs, evidence in entries)
    return Runs(calls, fallbacks, tuple(sorted(causes, key=lambda fallback: -fallback.runs)))
