"""Kernels: lists of loop nests, called stages, over flat buffers.

Every index is affine in the loops, so broadcasts, transposes, slices and windows cost no memory. A
buffer is written once, by one stage or by several that fill disjoint parts of it. How stages share
threads, caches and registers is left to the back end's schedule.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from typing import Any, Callable, Iterable, NamedTuple, Sequence, TypeVar

from tf_ipu_ops.ir import dtypes, sizes
from tf_ipu_ops.ir.formula import Expr, walk
from tf_ipu_ops.ir.primitives import TRANSCENDENTALS
from tf_ipu_ops.ir.sizes import Dim

_Stage = TypeVar("_Stage", bound="Stage")
_COSTS = {"input": 0, "const": 0, "div": 4, "sqrt": 6, "pow": 50, "atan2": 50, **dict.fromkeys(TRANSCENDENTALS, 16)}


@dataclasses.dataclass(eq=False)
class Buffer:
    dtype: str
    size: Dim
    known: Any = None
    """Its elements as a flat NumPy array, if they are known before it runs. They may be `Size`s."""

    @property
    def bytes(self) -> Dim:
        return self.size * dtypes.ITEMSIZE[self.dtype]

    @property
    def is_constant(self) -> bool:
        return self.known is not None and self.known.dtype != object


POSITIONS = Buffer("int64", 0)
"""A buffer that takes no memory, whose element i is i. Ranges and run-time sizes are read from it."""


class Access(NamedTuple):
    """Element `offset + sum(index * stride)` of `buffer`, with one stride for each loop of the stage."""

    buffer: Buffer
    offset: Dim
    strides: tuple[Dim, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Stage:
    loops: tuple[Dim, ...]
    reads: tuple[Access, ...]
    writes: tuple[Access, ...]
    """A stride of 0 reduces over that loop."""
    divisible: int
    """How many leading loops may be cut into blocks."""
    origin: str
    """The graph node that it came from."""

    @property
    def accesses(self) -> tuple[Access, ...]:
        return self.reads + self.writes

    @property
    def reductions(self) -> tuple[str | None, ...]:
        """For each write, the primitive that combines values that meet in one element."""
        return (None,) * len(self.writes)

    @property
    def cost(self) -> float:
        """Roughly, vector instructions for each iteration."""
        return 1

    def with_loops(self: _Stage, loops: Sequence[Dim], restride: Callable[[Access], Sequence[Dim]]) -> _Stage:
        def moved(accesses: tuple[Access, ...]) -> tuple[Access, ...]:
            return tuple(Access(a.buffer, a.offset, tuple(restride(a))) for a in accesses)

        return dataclasses.replace(self, loops=tuple(loops), reads=moved(self.reads), writes=moved(self.writes))

    def simplified(self: _Stage) -> _Stage:
        """Without loops of one iteration, and with neighbours joined where every access runs on across them."""
        loops: list[Dim] = []
        kept: list[int] = []
        divisible = 0
        for i, size in enumerate(self.loops):
            if size == 1:
                continue
            if (
                kept
                and (i < self.divisible) == (kept[-1] < self.divisible)
                and all(a.strides[kept[-1]] == a.strides[i] * size for a in self.accesses)
            ):
                loops[-1], kept[-1] = loops[-1] * size, i
            else:
                loops.append(size)
                kept.append(i)
                divisible += i < self.divisible
        if len(kept) == len(self.loops):
            return self
        stage = self.with_loops(loops, lambda access: [access.strides[i] for i in kept])
        return dataclasses.replace(stage, divisible=divisible)


class Store(NamedTuple):
    values: tuple[Expr, ...]
    """One value, or several that go to consecutive elements."""
    reduction: str | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Map(Stage):
    """Evaluates formulas whose input i is read i, and stores or reduces them."""

    stores: tuple[Store, ...]

    @property
    def reductions(self) -> tuple[str | None, ...]:
        return tuple(store.reduction for store in self.stores)

    @property
    def values(self) -> list[Expr]:
        return [value for store in self.stores for value in store.values]

    @functools.cached_property
    def cost(self) -> float:
        return sum(_COSTS.get(node.op, 1) for node in walk(self.values))


@dataclasses.dataclass(frozen=True, eq=False)
class Contraction(Stage):
    """Sums the products of its two reads: matrix products, convolutions and their gradients.

    The write has stride 1 on some loop, on which both reads have stride 0 or 1.
    """

    @property
    def reductions(self) -> tuple[str | None, ...]:
        return ("add",)


@dataclasses.dataclass(frozen=True, eq=False)
class SegmentSum(Stage):
    """Its one loop runs over rows of `width` elements; each is the sum of the given rows that bear its number.

    It reads the row's number, `count` labels, and as many rows.
    """

    count: Dim
    width: Dim

    @property
    def cost(self) -> float:
        return 2 * sizes.estimate(self.width)


class Tensor(NamedTuple):
    """A whole buffer in row-major order. As an argument, a shape of None accepts any with that many elements."""

    buffer: Buffer
    shape: tuple[Dim, ...] | None


@dataclasses.dataclass
class Kernel:
    stages: list[Stage] = dataclasses.field(default_factory=list)
    inputs: list[Tensor] = dataclasses.field(default_factory=list)
    variables: list[Tensor] = dataclasses.field(default_factory=list)
    outputs: list[Tensor] = dataclasses.field(default_factory=list)
    assigned: dict[Buffer, Buffer] = dataclasses.field(default_factory=dict)
    """For a variable's buffer, the one that it holds afterwards."""
    checks: list[Buffer] = dataclasses.field(default_factory=list)
    """Booleans that are true if the arguments are invalid. The kernel then changes and returns nothing."""

    @property
    def results(self) -> set[Buffer]:
        return {*(output.buffer for output in self.outputs), *self.assigned.values(), *self.checks}


def identity(primitive: str, dtype: str) -> float:
    """The value that a reduction starts from."""
    if primitive in ("maximum", "minimum"):
        bits = 8 * dtypes.ITEMSIZE[dtype] - (dtype in dtypes.SIGNED)
        limits = (-(dtype in dtypes.SIGNED) << bits, (1 << bits) - 1)
        return ((-math.inf, math.inf) if dtype in dtypes.FLOATS else limits)[primitive == "minimum"]
    return int(primitive in ("mul", "and"))


def writers(stages: Iterable[Stage]) -> dict[Buffer, list[tuple[Stage, Access]]]:
    found = collections.defaultdict(list)
    for stage in stages:
        for write in stage.writes:
            found[write.buffer].append((stage, write))
    return dict(found)


def live_stages(stages: Sequence[Stage], results: set[Buffer]) -> list[Stage]:
    """Those of `stages` that `results` depend on."""
    written = writers(stages)
    live: set[Stage] = set()
    pending = list(results)
    while pending:
        for stage, _ in written.pop(pending.pop(), ()):
            live.add(stage)
            pending.extend(read.buffer for read in stage.reads)
    return [stage for stage in stages if stage in live]
