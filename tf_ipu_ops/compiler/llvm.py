"""LLVM IR as text: types, constants, and a function body under construction."""

from __future__ import annotations

import itertools
import struct
from typing import Callable

from tf_ipu_ops.ir import dtypes

_SCALAR_TYPES = {
    **{dtype: f"i{8 * size}" for dtype, size in dtypes.ITEMSIZE.items()},
    "bool": "i1",
    "float32": "float",
    "float64": "double",
}


def scalar_type(dtype: str) -> str:
    """The type of one element in a register. The half types are held as their bits."""
    return _SCALAR_TYPES[dtype]


def vector_type(dtype: str, lanes: int) -> str:
    return f"<{lanes} x {_SCALAR_TYPES[dtype]}>"


def scalar_constant(value: float, dtype: str) -> str:
    """`value` as a literal without its type. Floats round to `dtype`, and integers wrap."""
    if dtype == "bool":
        return "true" if value else "false"
    if dtype in dtypes.INTEGERS:
        half_range = 1 << (8 * dtypes.ITEMSIZE[dtype] - 1)
        return str((int(value) + half_range) % (2 * half_range) - half_range)
    value = dtypes.rounded(value, dtype)
    if dtype in dtypes.HALVES:
        return str(struct.unpack_from(">h", struct.pack(">e" if dtype == "float16" else ">f", value))[0])
    return "0x" + struct.pack(">d", value).hex().upper()  # LLVM spells a float as the double that equals it.


def splat_constant(value: float, dtype: str, lanes: int) -> str:
    """An operand of `vector_type(dtype, lanes)`, without that type, that holds `value` in every lane."""
    return f"splat ({_SCALAR_TYPES[dtype]} {scalar_constant(value, dtype)})"


class Body:
    """The instructions of one function, and the declarations that they need. It starts in the block `entry`."""

    def __init__(self) -> None:
        self.block = "entry"
        self._lines = ["entry:"]
        self._declarations: dict[str, None] = {}
        self._numbers = itertools.count()

    def reserve(self) -> str:
        """A fresh name, for a value that is used before it is defined."""
        return f"%v{next(self._numbers)}"

    def value(self, instruction: str) -> str:
        """Appends `instruction` and returns the name of its result."""
        name = self.reserve()
        self._lines.append(f"  {name} = {instruction}")
        return name

    def line(self, text: str) -> None:
        self._lines.append(f"  {text}")

    def placeholder(self) -> Callable[[str], None]:
        """Leaves room for a line, such as a phi, and returns the function that fills it."""
        position = len(self._lines)
        self._lines.append("")

        def fill(text: str) -> None:
            self._lines[position] = f"  {text}"

        return fill

    def new_label(self) -> str:
        """A fresh label, without the `%` that a reference to it needs."""
        return f"b{next(self._numbers)}"

    def start_block(self, label: str) -> None:
        self.block = label
        self._lines.append(f"{label}:")

    def declare(self, text: str) -> None:
        """Adds a declaration or a constant to the module, once."""
        self._declarations[text] = None

    def call(self, result_type: str, function: str, *operands: tuple[str, str]) -> str:
        """Declares and calls `function` on (type, value) pairs, and returns the name of the result."""
        self.declare(f"declare {result_type} @{function}({', '.join(kind for kind, _ in operands)})")
        return self.value(f"call {result_type} @{function}({', '.join(map(' '.join, operands))})")

    def module(self, name: str, signature: str) -> str:
        """The module that defines `void @name(signature)`. The last block must already have its terminator."""
        return "\n".join((*self._declarations, f"define void @{name}({signature}) nounwind {{", *self._lines, "}", ""))
