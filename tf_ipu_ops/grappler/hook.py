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
import os
import threading
import traceback
import warnings
from typing import Callable, Iterator, Sequence

import tensorflow as tf
from tensorflow.core.framework import graph_pb2

from tf_ipu_ops.custom_ops.cpu import runtime
from tf_ipu_ops.grappler.graph import Graph, TensorType
from tf_ipu_ops.ir import sizes


class PassFailedWarning(UserWarning):
    """The pass met a fault of its own. The function runs as it would without it."""


class Verdict(enum.IntEnum):
    KEEP, REPLACE, DO_NOT_RUN = range(3)


Handler = Callable[[Graph, str], "tuple[Verdict, graph_pb2.GraphDef | None]"]
"""Decides on a graph, given the name of its function."""

_starting = threading.Lock()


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
    native = runtime.native()
    native.ipu_hook_open()
    atexit.register(native.ipu_hook_close)
    threading.Thread(target=_serve, args=(handler,), name="tf_ipu_ops pass", daemon=True).start()
    return True


def want_every_function(wanted: bool) -> None:
    runtime.native().ipu_hook_everywhere(ctypes.c_int64(wanted))


def _serve(handler: Handler) -> None:
    native = runtime.native()
    buffers = (ctypes.c_int64 * 4)()
    while native.ipu_hook_wait():
        if not native.ipu_hook_accept(buffers):
            continue
        verdict, answer = Verdict.KEEP, b""
        with warning_on_failure(), _no_collection():
            message, facts = ctypes.string_at(buffers[0], buffers[1]), ctypes.string_at(buffers[2], buffers[3])
            if not facts:
                raise RuntimeError(f"TensorFlow rejected the rewritten graph: {message.decode(errors='replace')}")
            decision, rewritten = handler(*_read(message, array.array("q", facts)))
            verdict, answer = decision, rewritten.SerializeToString() if rewritten else b""
        native.ipu_hook_answer(ctypes.c_int64(verdict), answer, ctypes.c_int64(len(answer)))


@contextlib.contextmanager
def warning_on_failure() -> Iterator[None]:
    try:
        yield
    except Exception:
        text = f"The tf_ipu_ops pass failed, so this function runs without it.\n{traceback.format_exc()}"
        with contextlib.suppress(PassFailedWarning):  # A filter can make it an error, which nobody could catch here.
            warnings.warn(text, PassFailedWarning, stacklevel=1)


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """A finalizer that ran on this thread could wait for a lock that the requesting thread holds."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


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
