"""Turns compiled programs into the `kernel` attribute of the shim's ops."""

from __future__ import annotations

import functools
import mmap
from typing import NamedTuple, Sequence

import tensorflow as tf
from tensorflow.core.framework import attr_value_pb2

from tf_ipu_ops.compiler import Program, Routine, flatten, mapped
from tf_ipu_ops.custom_ops.cpu import runtime

_resident: dict[bytes, tuple[mmap.mmap, int]] = {}


class Linked(NamedTuple):
    attribute: bytes
    sources: tuple[str, ...]


def link(programs: Sequence[Program], resident: bool = False) -> list[Linked]:
    """An attribute carries its code, and the op that is made from it frees that.

    TensorFlow keeps eager ops for good, and copies and hashes their attributes on every call. So their code is
    `resident` instead, and their numbers are packed as varints.
    """
    linked = []
    for record, image, sources in Program.link(programs, dtype_number):
        address = _resident.setdefault(image, _resident.get(image) or mapped(image))[1] if resident else 0
        packed = attr_value_pb2.AttrValue.ListValue(i=flatten(record, [address]), s=[image] * (not resident))
        linked.append(Linked(runtime.seal(packed.SerializeToString()), sources))
    return linked


def routine_attribute(routine: Routine, nodes: bytes, code: bytes) -> bytes:
    """The `routine` attribute of a loop's op. `nodes` is a GraphDef of those that its instructions number."""
    packed = attr_value_pb2.AttrValue.ListValue(i=flatten(routine, []), s=[nodes, code])
    return runtime.seal(packed.SerializeToString())


@functools.lru_cache(maxsize=None)
def dtype_number(dtype: str) -> int:
    return int(tf.as_dtype(dtype).as_datatype_enum)
