"""What a routine's nodes do, besides running a kernel, in terms that its machine code can follow."""

from __future__ import annotations

import enum
from typing import NamedTuple, Union

from tf_ipu_ops.ir.kernel import Kernel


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


Operation = Union[Kernel, ListOperation, Update]
