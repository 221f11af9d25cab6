"""Calls the stand-in's plugin without TensorFlow, and reads what it has run."""

from __future__ import annotations

import ctypes
from typing import NamedTuple

import numpy as np

from tests.ipu.standin import sdk


class BuildGraphError(RuntimeError):
    """The plugin refused a custom op."""


class Run(NamedTuple):
    symbol: str
    flags: set[str]
    steps: list[str]


def call(library, symbol, inputs, like, attributes="", storage=(), gradient_size=0):
    """The one output, declared to be like `like`. `storage` says how the first inputs are held: see plugin.hpp."""
    plugin = sdk.plugin()
    plugin.plugin_compile.restype, plugin.plugin_error.restype = ctypes.c_void_p, ctypes.c_char_p
    inputs, output = [np.array(x, order="C") for x in inputs], np.empty_like(like, order="C")
    texts = str(library), symbol, attributes, _describe(inputs, storage), _describe([output], ())
    op = plugin.plugin_compile(*(text.encode() for text in texts), gradient_size, 0)
    if op is None:
        raise BuildGraphError(plugin.plugin_error().decode())
    plugin.plugin_run(ctypes.c_void_p(op), _addresses(inputs), _addresses([output]))
    return output


def is_replica_identical(library: bytes, symbol: bytes, input_count: int) -> bool:
    """Whether the op's metadata declares an output identical across replicas."""
    return bool(sdk.plugin().plugin_count_replica_identical(library, symbol, input_count))


def take_log() -> list[Run]:
    """The custom ops that have run since the last call."""
    plugin = sdk.plugin()
    plugin.plugin_take_log.restype = ctypes.c_char_p
    rows = [line.split("|") for line in plugin.plugin_take_log().decode().splitlines()]
    return [Run(symbol, set(flags.split()), steps.split(",") if steps else []) for symbol, flags, steps in rows]


def _describe(arrays, storage) -> str:
    names = {"float16": "half", "float32": "float"}
    kinds = [*storage, *["variable"] * len(arrays)]
    rows = [(names.get(x.dtype.name, x.dtype.name), kind, *x.shape) for x, kind in zip(arrays, kinds)]
    return "".join(" ".join(map(str, row)) + "\n" for row in rows)


def _addresses(arrays):
    return (ctypes.c_void_p * len(arrays))(*(x.ctypes.data for x in arrays))
