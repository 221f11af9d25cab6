"""A random program: its source, and the values that it names."""

from __future__ import annotations

import dataclasses
import enum
import re
from typing import NamedTuple

import tf_ipu_ops as ipu
from tests.grappler.harness import real_numbers, whole_numbers
from tests.grappler.random_graphs.helpers import GLOBALS

FILENAME = "<program>"
WIDE = ("float32", "float64")
FLOATS = (*WIDE, "float16", "bfloat16")
NUMBERS = (*FLOATS, "int32", "int64")


class Kind(enum.IntEnum):
    """How closely a correct pass reproduces a value."""

    WHOLE = 0
    """Small integers, whose sums are exact in any order."""
    ROUNDED = 1
    """Equal bit for bit, as long as the order of operations is kept."""
    CLOSE = 2
    """Equal to a tolerance, so no op with a jump may read it."""


class Value(NamedTuple):
    name: str
    dtype: str
    shape: tuple
    kind: Kind
    smooth: bool = True
    """Whether gradients through it are also equal to a tolerance."""

    def __str__(self):
        return self.name

    @property
    def rank(self):
        return len(self.shape)

    def example(self, seed, shape=None):
        make = whole_numbers if self.kind is Kind.WHOLE else real_numbers
        return make(self.shape if shape is None else shape, self.dtype, seed)


@dataclasses.dataclass
class Program:
    arguments: list = dataclasses.field(default_factory=list)
    signature: list = dataclasses.field(default_factory=list)
    variables: list = dataclasses.field(default_factory=list)
    """Each with the kind that holds for every value that it takes."""
    starts: list = dataclasses.field(default_factory=list)
    """The variables' first values."""
    lines: list = dataclasses.field(default_factory=list)
    fetched: list = dataclasses.field(default_factory=list)
    noisy: dict = dataclasses.field(default_factory=dict)
    """For each name whose value may round otherwise, its expression with errors that stand for rounding."""

    @property
    def source(self):
        return "\n".join(
            [
                f"def program({', '.join(map(str, self.variables + self.arguments))}):",
                *(f"    # {x}: {x.dtype} {x.shape}" for x in self.variables),
                *(f"    # {x}: {x.dtype} {x.shape} as {s.shape}" for x, s in zip(self.arguments, self.signature)),
                "    with tf.GradientTape(persistent=True) as tape:",
                f"        tape.watch([{', '.join(x.name for x in self.arguments if x.dtype in FLOATS)}])",
                *(f"        {line}" for line in self.lines),
                "    return locals()",
            ]
        )

    def compile(self, package=ipu, noise=None):
        """A function of the variables and the arguments, which returns every value by name."""
        namespace, source = {**GLOBALS, "ipu": package, "noise": noise}, self.source
        for name, text in self.noisy.items() if noise else ():
            source = re.sub(rf" {name} = .*", f" {name} = {text}", source)
        exec(compile(source, FILENAME, "exec"), namespace)
        return namespace["program"]
