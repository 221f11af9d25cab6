"""The Python half of the shim's hook: one thread that takes graphs from its queue and answers them."""

from __future__ import annotations

import array
import atexit
import contextlib
import ctypes
import enum
import functools
import gc
import itertools
import logging
import os
import threading
import traceback
import warnings
from typing import Callable, Iterator, NamedTuple, Sequence

import tensorflow as tf
from tensorflow.core.framework import graph_pb2

from tf_ipu_ops import locks
from tf_ipu_ops.custom_ops.cpu import runtime
from tf_ipu_ops.grappler.graph import Graph, TensorType
from tf_ipu_ops.grappler.tally import fallback_warning
from tf_ipu_ops.ir import sizes


class PassFailedWarning(UserWarning):
    """The pass met a fault of its own. The function runs as it would without it."""


class Answer(NamedTuple):
    graph: graph_pb2.GraphDef | None = None
    """What is to run in the function's place, if anything."""
    tally: int = 0
    """The number under which its calls are to be counted, if they are."""


class _Topic(enum.IntEnum):
    GRAPH, REJECTION, FALLBACKS = range(3)


Handler = Callable[[Graph, str], Answer]
"""Is given a graph and the name of its function."""

_starting = locks.fork_safe()
_busy = locks.fork_safe()


def start(handler: Handler) -> bool:
    """Starts serving, once. False if the pass cannot run in this process."""
    with _starting:
        return _start(handler)


@functools.lru_cache(maxsize=None)
def _start(handler: Handler) -> bool:
    if not runtime.available():
        return False
    if os.environ.get("TF_GRAPH_CACHING"):
        message = "tf_ipu_ops leaves graphs alone, as its kernels cannot be stored. Unset TF_GRAPH_CACHING to use them."
        warnings.warn(message, runtime.SlowPathWarning, stacklevel=2)
        return False
    atexit.register(_close)
    os.register_at_fork(after_in_child=lambda: _open(handler))
    _open(handler)
    return True


def _open(handler: Handler) -> None:
    native = runtime.native()
    native.ipu_hook_open()
    threading.Thread(target=_serve, args=(native, handler), name="tf_ipu_ops pass", daemon=True).start()
    threading.Thread(target=_pulse, args=(native,), name="tf_ipu_ops pulse", daemon=True).start()


def _close() -> None:
    runtime.native().ipu_hook_close()
    with _busy:  # LLVM must have finished before the process destroys its globals.
        pass


def want_every_function(wanted: bool) -> None:
    runtime.native().ipu_hook_everywhere(ctypes.c_int64(wanted))


def _pulse(native: ctypes.CDLL) -> None:
    """Tells a slow pass from one that is stuck, because a thread holds the GIL and waits for the function."""
    while native.ipu_hook_pulse():
        pass


def _serve(native: ctypes.CDLL, handler: Handler) -> None:
    while native.ipu_hook_wait():
        with _busy:
            # A finalizer that ran on this thread could wait for a lock that the requesting thread holds.
            collecting = gc.isenabled()
            gc.disable()
            _answer(native, handler)
            if native.ipu_hook_abandoned():
                _warn("A function runs without the tf_ipu_ops pass, as Python was blocked.", runtime.SlowPathWarning)
            if collecting:
                _collect_aside()
                gc.enable()


def _collect_aside() -> None:
    """A collection is overdue. On the caller's thread it would delay the call, and a finalizer would swallow Ctrl-C."""
    with contextlib.suppress(RuntimeError):  # No thread can start while Python exits.
        threading.Thread(target=gc.collect, args=(0,), name="tf_ipu_ops collector", daemon=True).start()


def _answer(native: ctypes.CDLL, handler: Handler) -> None:
    buffers = (ctypes.c_int64 * 5)()
    if not native.ipu_hook_accept(buffers):
        return
    answer, tally = b"", 0
    with warning_on_failure():
        message, facts = ctypes.string_at(buffers[0], buffers[1]), ctypes.string_at(buffers[2], buffers[3])
        if buffers[4] == _Topic.REJECTION:
            raise RuntimeError(f"TensorFlow rejected the rewritten graph: {message.decode(errors='replace')}")
        if buffers[4] == _Topic.FALLBACKS:
            _warn(fallback_warning(message), runtime.SlowPathWarning)
        else:
            rewritten, tally = handler(*_read(message, array.array("q", facts)))
            answer = rewritten.SerializeToString() if rewritten else b""
    native.ipu_hook_answer(answer, ctypes.c_int64(len(answer)), ctypes.c_int64(tally))


@contextlib.contextmanager
def warning_on_failure() -> Iterator[None]:
    try:
        yield
    except Exception:
        text = f"The tf_ipu_ops pass failed, so this function runs without it.\n{traceback.format_exc()}"
        _warn(text, PassFailedWarning)


def _warn(text: str, category: type[Warning]) -> None:
    try:
        warnings.warn(text, category, stacklevel=2)
    except Exception:  # A filter can make it an error, which nobody could catch on the pass's thread.
        logging.getLogger(__name__).error(text)


def _read(message: bytes, facts: Sequence[int]) -> tuple[Graph, str]:
    """See `Describe` in `shim/hook.cc`."""
    definition = graph_pb2.GraphDef.FromString(message)
    function = definition.library.function[0]
    words = iter(facts)
    graph = Graph(definition, function.control_ret.values(), threads=next(words))
    unnamed = itertools.count(1 - min(facts))
    for node in graph:
        node.stateful, node.on_host, count = bool(next(words)), bool(next(words)), next(words)
        inferred = []
        for _ in range(count):
            dtype, rank = _dtype_name(next(words)), next(words)
            dims = [next(words) for _ in range(rank)]
            shape = tuple(n if n >= 0 else sizes.symbol(next(unnamed) if n == -1 else -n) for n in dims)
            node.types.append(TensorType(dtype, shape if rank >= 0 else None))
            inferred.append([n if n >= 0 else None for n in dims] if rank >= 0 else None)
        node.inferred = inferred
    return graph, function.signature.name


@functools.lru_cache(maxsize=None)
def _dtype_name(number: int) -> str:
    return str(tf.as_dtype(number).name)
