"""Kernels: lists of loop nests, called stages, over flat buffers.

Every index is affine in the loops, so broadcasts, transposes, slices, windows and padding cost no memory. A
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
from tf_ipu_ops.ir.primitives import GAMMAS, TRANSCENDENTALS
from tf_ipu_ops.ir.sizes import Dim

_Stage = TypeVar("_Stage", bound="Stage")
WORK_BYTES = 64
_COSTS = {"input": 0, "const": 0, "div": 4, "sqrt": 6, **dict.fromkeys(TRANSCENDENTALS, 16)}
_COSTS.update({"pow": 50, "atan2": 50, **dict.fromkeys(GAMMAS, 120)})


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


class Bound(NamedTuple):
    """Holds where `0 <= offset + sum(index * stride) < limit`."""

    offset: Dim
    strides: tuple[Dim, ...]
    limit: Dim


def restrided(bounds: Iterable[Bound], restride: Callable[[tuple[Dim, ...]], Sequence[Dim]]) -> tuple[Bound, ...]:
    return tuple([Bound(offset, tuple(restride(strides)), limit) for offset, strides, limit in bounds])


class Access(NamedTuple):
    """Element `offset + sum(index * stride)` of `buffer`, with one stride for each loop of the stage."""

    buffer: Buffer
    offset: Dim
    strides: tuple[Dim, ...]
    bounds: tuple[Bound, ...] = ()
    """Where one of these does not hold, a read gives `filler` and a write does nothing."""
    filler: float = 0

    @property
    def indices(self) -> tuple[Access | Bound, ...]:
        """All that is affine in the loops."""
        return (self, *self.bounds)

    def varies(self, loop: int) -> bool:
        return self.strides[loop] != 0 or (bool(self.bounds) and any(b.strides[loop] != 0 for b in self.bounds))

    def restrided(self, restride: Callable[[tuple[Dim, ...]], Sequence[Dim]]) -> Access:
        bounds = self.bounds and restrided(self.bounds, restride)
        return Access(self.buffer, self.offset, tuple(restride(self.strides)), bounds, self.filler)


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
        """Roughly, vector instructions for each iteration, its loads and stores aside."""
        return 1

    @property
    def work(self) -> Dim:
        """Roughly, the instructions that it would take on vectors of `WORK_BYTES`."""
        itemsize = max(dtypes.ITEMSIZE[access.buffer.dtype] for access in self.reads or self.writes)
        return sizes.scaled(sizes.product(self.loops), self._instructions * max(itemsize, 4) / WORK_BYTES)

    @functools.cached_property
    def is_fixed(self) -> bool:
        """Whether all its sizes, strides and offsets are known before it runs."""
        numbers = list(self.loops)
        for buffer, offset, strides, bounds, _ in self.accesses:
            numbers += (buffer.size, offset, *strides)
            for bound in bounds:
                numbers += (bound.offset, *bound.strides, bound.limit)
        return not sizes.symbols(numbers)

    @property
    def _instructions(self) -> float:
        return self.cost + 3 * len(self.accesses)

    def with_loops(self: _Stage, loops: Sequence[Dim], restride: Callable[[tuple[Dim, ...]], Sequence[Dim]]) -> _Stage:
        reads, writes = (tuple(a.restrided(restride) for a in accesses) for accesses in (self.reads, self.writes))
        return dataclasses.replace(self, loops=tuple(loops), reads=reads, writes=writes)

    def reordered(self: _Stage, order: Sequence[int], divisible: int) -> _Stage:
        """With the loops `order`. Any that are left out must have one iteration."""
        stage = self.with_loops([self.loops[i] for i in order], lambda strides: [strides[i] for i in order])
        return dataclasses.replace(stage, divisible=divisible)

    def simplified(self: _Stage) -> _Stage:
        """Without loops of one iteration, and with neighbours joined where every access runs on across them."""
        indices = [index.strides for access in self.accesses for index in access.indices]
        loops: list[Dim] = []
        kept: list[int] = []
        divisible = 0
        for i, size in enumerate(self.loops):
            if size == 1:
                continue
            if (
                kept
                and (i < self.divisible) == (kept[-1] < self.divisible)
                and all(strides[kept[-1]] == strides[i] * size for strides in indices)
            ):
                loops[-1], kept[-1] = loops[-1] * size, i
            else:
                loops.append(size)
                kept.append(i)
                divisible += i < self.divisible
        if len(kept) == len(self.loops):
            return self
        stage = self.with_loops(loops, lambda strides: [strides[i] for i in kept])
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
        return formula_cost(self.values)


class Packed(NamedTuple):
    """Says that each float32 of a product's factors is a word that holds the bits of several terms of `dtype`."""

    dtype: str
    is_weight_only: bool = False
    """Whether read 0 is plain instead: the first of as many consecutive terms as a word of read 1 holds."""
    block: int = 0
    """If set, the last loop runs over blocks of this many words, and read 0's bytes have no sign.

    A block's first word holds no terms. In read 1 it is the int32 that the block's sum starts from, and in read 0 the
    float32 by which that sum is multiplied.
    """

    @property
    def terms(self) -> int:
        return 4 // dtypes.ITEMSIZE[self.dtype]

    def __str__(self) -> str:
        return self.dtype + " weights" * self.is_weight_only


class ZeroSkipping(NamedTuple):
    """Says that a product's last read is true if read 1 is all finite, so that zeros of read 0 may be passed over."""

    columns: int
    terms: int
    """How many of each a row takes at a time."""


@dataclasses.dataclass(frozen=True, eq=False)
class Contraction(Stage):
    """Sums the products of its first two reads: matrix products, convolutions and their gradients.

    Lowering states only the loops, in any order, and the strides. The other fields are the schedule's.
    """

    epilogue: Expr | None = None
    """What is written in place of each sum. Its input 0 is the sum, and input i is read i from 2 on."""
    panel: tuple[int, Dim] | None = None
    """If read 1 is packed: its columns come in panels of this width, which start this far apart."""
    run_terms: int = 1024
    """The most terms that it adds one after another, as rounding error grows with their number."""
    packed: Packed | None = None
    skipping: ZeroSkipping | None = None
    alone: bool = False
    """Whether it is a phase of its own, in which threads share out its columns as well as its rows."""

    @property
    def reductions(self) -> tuple[str | None, ...]:
        return ("add",)

    @property
    def summed(self) -> list[int]:
        return [loop for loop, stride in enumerate(self.writes[0].strides) if stride == 0]

    @property
    def kept(self) -> list[int]:
        return [loop for loop, stride in enumerate(self.writes[0].strides) if stride != 0]

    @property
    def _instructions(self) -> float:
        terms = sizes.estimate(sizes.product(self.loops[loop] for loop in self.summed))
        finish = 0 if self.epilogue is None else formula_cost([self.epilogue]) + 3 * (len(self.accesses) - 2)
        return 1 + finish / terms


@dataclasses.dataclass(frozen=True, eq=False)
class Gather(Stage):
    """Copies the element that lies `index * pitch` past read 0, where `index` is read 1, an int32 or int64.

    An index outside `range(limit)` counts as 0, so it never reads outside the table. No access has bounds.
    """

    limit: Dim
    pitch: Dim


@dataclasses.dataclass(frozen=True, eq=False)
class RowStage(Stage):
    """Combines rows of `width` consecutive elements by `primitive`. Its accesses point to where rows start."""

    primitive: str
    width: Dim

    @property
    def cost(self) -> float:
        return 4 * max(WORK_BYTES // 4, sizes.estimate(self.width))


@dataclasses.dataclass(frozen=True, eq=False)
class SegmentReduction(RowStage):
    """Combines the row at read 0 into the one, of `count` that start at its write, whose number is read 1.

    Other numbers drop the row. Loops along which the write moves come first.
    """

    count: Dim

    @property
    def reductions(self) -> tuple[str | None, ...]:
        return (self.primitive,)


@dataclasses.dataclass(frozen=True, eq=False)
class Linking(Stage):
    """Makes a list for each of `count` segments from `rows` consecutive labels. It has no loops.

    It writes each segment's first row, and after those each row's successor, as int64. A list ends in -1.
    """

    count: Dim
    rows: Dim

    @property
    def work(self) -> Dim:
        return 4 * self.rows


@dataclasses.dataclass(frozen=True, eq=False)
class LinkedReduction(RowStage):
    """A segment reduction that runs over the segments, each of which follows its list from a `Linking`.

    It reads the first of `rows` rows that lie `pitch` apart, the segment's first row, and the first row's successor.
    """

    rows: Dim
    pitch: Dim

    @property
    def cost(self) -> float:
        return super().cost * (1 + sizes.estimate(self.rows) / sizes.estimate(sizes.product(self.loops)))


@dataclasses.dataclass(frozen=True, eq=False)
class Scan(RowStage):
    """Each iteration writes the running totals of `length` consecutive rows."""

    length: Dim
    is_reversed: bool
    is_exclusive: bool

    @property
    def cost(self) -> float:
        return super().cost * sizes.estimate(self.length)


@dataclasses.dataclass(frozen=True, eq=False)
class Quantization(Stage):
    """Each iteration makes one block of a `Packed` product's read 0 from `parts` times `width` consecutive floats.

    The terms that lie `width` apart are mixed, and each four of those share a word: see `ir/quantization.py`.
    """

    parts: int
    width: int
    levels: int
    """The steps on each side of zero, for which `levels + 1` stands."""

    @property
    def words(self) -> int:
        """Of a block, its scale included."""
        return 1 + self.parts // 4 * self.width

    @property
    def cost(self) -> float:
        return (5 * self.parts * -(-self.width // (WORK_BYTES // 4)) + 12) * (WORK_BYTES // 4)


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
    conditions: dict[Dim, str] = dataclasses.field(default_factory=dict)
    """Sizes that must not be negative, each with the node that needs that. They too refuse the arguments."""
    steady: set[Buffer] = dataclasses.field(default_factory=set)
    """Arguments that seldom change between calls, so that what follows from them alone is worth keeping."""
    passing: set[Buffer] = dataclasses.field(default_factory=set)
    """Those of `steady` that are so only while the loop around the kernel runs."""
    precisions: dict[str, str] = dataclasses.field(default_factory=dict)
    """The nodes whose float32 products may round their factors, and to which type."""

    @property
    def results(self) -> set[Buffer]:
        return {*(output.buffer for output in self.outputs), *self.assigned.values(), *self.checks}


def formula_cost(values: Sequence[Expr]) -> float:
    return sum(_COSTS.get(node.op, 1) for node in walk(values))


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
