"""Loads the shim, once, and says whether the CPU back end can run."""

from __future__ import annotations

import ctypes
import importlib.util
import os
import warnings
from typing import Any, NamedTuple

import tensorflow as tf

from tf_ipu_ops import compiler, locks
from tf_ipu_ops.custom_ops.cpu import build

_OLDEST_TENSORFLOW = (2, 16)
_loading = locks.fork_safe()


class SlowPathWarning(UserWarning):
    """The CPU back end cannot run, or a function keeps falling back, so stock TensorFlow ops run instead."""


class _Shim(NamedTuple):
    ops: Any = None
    native: Any = None
    problem: str | None = None


_loaded: _Shim | None = None


def _load(retry: bool) -> _Shim:
    if os.environ.get("TF_IPU_OPS") == "0":
        return _Shim(problem="TF_IPU_OPS=0 switches generated code off. Unset it to switch it on.")
    if tuple(map(int, tf.version.VERSION.split(".")[:2])) < _OLDEST_TENSORFLOW:
        return _Shim(problem=f"Generated code needs TensorFlow 2.16 or later, and this is {tf.version.VERSION}.")
    try:
        if importlib.util.find_spec("llvmlite") is None:
            raise ImportError("llvmlite is missing. Install it with `pip install llvmlite`.")
        compiler.host()
        path = str(build.shim_path(retry))
        return _Shim(tf.load_op_library(path), ctypes.CDLL(path))
    except (ImportError, OSError, build.BuildError, compiler.UnsupportedTargetError, tf.errors.NotFoundError) as error:
        message = f"tf_ipu_ops runs on stock TensorFlow ops, without its generated code. {error}"
        warnings.warn(message, SlowPathWarning, stacklevel=2)
        return _Shim(problem=str(error))


def _shim(retry: bool = False) -> _Shim:
    global _loaded
    with _loading:
        _loaded = _loaded or _load(retry)
        return _loaded


def unavailable_reason(retry: bool = False) -> str | None:
    """Why generated code cannot run and how to fix that, or None if it can.

    The first call may build the shim. With `retry` it does so even if another process has failed to.
    """
    return _shim(retry).problem


def available() -> bool:
    return unavailable_reason() is None


def library() -> Any:
    """The module of the shim's TensorFlow ops."""
    return _shim().ops


def native() -> ctypes.CDLL:
    """The shim's C functions."""
    shim = _shim()
    if shim.problem:
        raise RuntimeError(shim.problem)
    return shim.native


def seal(words: bytes) -> bytes:
    """`words` followed by the digest without which the shim refuses a plan."""
    digest = ctypes.create_string_buffer(16)
    native().ipu_seal(words, ctypes.c_int64(len(words)), digest)
    return words + digest.raw


def fallback_runs() -> int:
    """How often a kernel has met arguments that it was not made for, and has run its original nodes."""
    return int(native().ipu_fallback_runs())
