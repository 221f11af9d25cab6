"""What a routine's nodes do, besides running a kernel, in terms that its machine code can follow."""

from __future__ import annotations

import dataclasses
import enum
from typing import NamedTuple, Union

from tf_ipu_ops.ir.kernel import Kernel, Stage


class ListAction(enum.Enum):
    """With their operands after the list: GET (indices), SET (index, element), PUSH (element) and POP."""

    GET, SET, PUSH, POP = range(4)


class ListOperation(NamedTuple):
    action: ListAction
    grows: bool = False
    """Whether it may set the element after the last."""
    gives_zeros: bool = False
    """Whether an element that was never set is sure to be read as zeros."""


class Update(enum.Enum):
    """Replaces a part of operand 0. SCATTER takes indices and then rows; SLICE a block and then where it starts."""

    SCATTER, SLICE = range(2)


class BoxMuller(Stage):
    """Makes normal float32 from a whole buffer of random words, with the C library's functions, as TensorFlow does.

    It has no loops. Only a routine's machine code can run it, since it calls the shim.
    """


@dataclasses.dataclass(frozen=True, eq=False)
class Advance(Stage):
    """Copies a uint64 of an input, and in one atomic step adds `count` to it. It too has no loops."""

    count: int


Operation = Union[Kernel, ListOperation, Update]
