"""A family is the scores of one attention, with all that is as wide and meets them. This writes them as formulas."""

from __future__ import annotations

import dataclasses
from typing import Iterable, Sequence

from tf_ipu_ops.compiler.schedule.row_generators import is_generator
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.formula import Expr, const, placeholder, substitute, walk
from tf_ipu_ops.ir.kernel import Access, Buffer, Contraction, Map, Stage
from tf_ipu_ops.ir.sizes import Dim
from tf_ipu_ops.ir.views import View

REAL = ("float32", "float64")


@dataclasses.dataclass(eq=False)
class Family:
    """One with a mask. An element of a member depends on no other column of any member, but through the `totals`."""

    length: Dim
    totals: set[Buffer] = dataclasses.field(default_factory=set)
    """The maxima and sums along rows to which removed columns add nothing."""


@dataclasses.dataclass(eq=False)
class Scores(Buffer):
    """A member of a family."""

    family: Family | None = None
    """If it has a mask."""
    is_zero: bool = False
    """In the removed columns."""


@dataclasses.dataclass(eq=False)
class Reaches(Buffer):
    """One for each row of a family's scores. The first stage after their product reads it, only to wait for it."""

    family: Family | None = None


class NoMaskError(Exception):
    """The stages are not those of a masked softmax."""


class Formulas:
    """Each member of a family as one formula. Input i is `views[i]`, which has the `shape` of the scores."""

    def __init__(self, members: set[Buffer], stages: Sequence[Stage]) -> None:
        """`stages` are all that touch the members."""
        self.members = members
        self.products = {s.writes[0].buffer: s for s in stages if isinstance(s, Contraction) and self.makes_one(s)}
        if not self.products:
            raise NoMaskError
        first = next(iter(self.products.values()))
        maps = (stage.loops for stage in stages if isinstance(stage, Map))
        self.shape = _refined(in_memory_order(first, first.writes[0]).shape, maps)
        self.views: list[View] = []
        self.values: dict[Buffer, Expr] = {}
        self.along_rows: dict[Stage, Expr] = {}
        """The stages that reduce each row to one element, and their terms."""
        for stage in stages:
            if isinstance(stage, Contraction):
                self._follow_product(stage)
            elif not isinstance(stage, Map) or len(stage.writes) > 1:
                raise NoMaskError
            elif not is_generator(stage):
                self._follow_map(stage)

    def makes_one(self, stage: Stage) -> bool:
        return stage.writes[0].buffer in self.members

    def shaped(self, stage: Stage, access: Access) -> View:
        is_alike = sizes.product(stage.loops) == sizes.product(self.shape)
        view = View.of(access, stage.loops).reshape(self.shape) if is_alike else None
        if view is None:
            raise NoMaskError
        return view

    def input(self, view: View) -> Expr:
        if view.buffer.is_constant and view.buffer.size == 1 and view.dtype in REAL and not view.bounds:
            return const(float(view.buffer.known[0]), view.dtype)
        if view not in self.views:
            self.views.append(view)
        return placeholder(self.views.index(view), view.dtype)

    def operands(self, value: Expr) -> dict[int, View]:
        """The inputs of `value`, by number."""
        return {node.value: self.views[node.value] for node in walk([value]) if node.op == "input"}

    def _follow_product(self, stage: Contraction) -> None:
        factors = [x for x in stage.reads if x.buffer in self.members]
        if len(factors) + self.makes_one(stage) > 1 or stage.packed or any(x.bounds for x in stage.accesses):
            raise NoMaskError
        (access,) = factors or stage.writes
        view = in_memory_order(stage, access)
        if not view.is_whole or view.shape[-1:] != self.shape[-1:] or view.size != sizes.product(self.shape):
            raise NoMaskError
        if not factors:
            self.values[access.buffer] = self.input(View.whole(access.buffer, self.shape))

    def _follow_map(self, stage: Map) -> None:
        (value, *others) = substitute(stage.values, [self._read(stage, read) for read in stage.reads])
        view = self.shaped(stage, stage.writes[0])
        if others or (self.makes_one(stage) and not view.is_whole):
            raise NoMaskError
        if self.makes_one(stage):
            self.values[view.buffer] = value
        elif view.strides[-1] == 0 and view.transpose(range(view.rank - 1)).is_whole:
            self.along_rows[stage] = value

    def _read(self, stage: Stage, read: Access) -> Expr:
        view = self.shaped(stage, read)
        if read.buffer in self.values:
            if not view.is_whole:
                raise NoMaskError
            return self.values[read.buffer]
        if read.buffer in self.members:  # Random numbers, whose rows may be shifted within a group.
            pitch = sizes.divide(read.buffer.size, sizes.product(self.shape[:-1]))
            is_aligned = pitch is not None and view.strides == View.new("bool", (*self.shape[:-1], pitch)).strides
            if not is_aligned or view.bounds or view.offset not in range(4):
                raise NoMaskError
        return self.input(view)


def memory_order(access: Access) -> list[int]:
    """The loops along which it moves, the longest stride first."""
    moving = (loop for loop, stride in enumerate(access.strides) if stride != 0)
    return sorted(moving, key=lambda loop: -sizes.estimate(access.strides[loop]))


def in_memory_order(stage: Stage, access: Access) -> View:
    return View.of(access, stage.loops).transpose(memory_order(access)).squeezed()


def _refined(shape: Sequence[Dim], nests: Iterable[Sequence[Dim]]) -> tuple[Dim, ...]:
    """With its rows split wherever one of the loop `nests` splits them.

    A product takes the queries of all heads that share their keys as one axis, along which the mask repeats.
    """
    axes = list(shape)
    if len(axes) < 2:
        raise NoMaskError
    for loops in nests:
        for start in range(1, len(loops)):
            inner = sizes.product(loops[start:])
            for axis, size in enumerate(axes[:-1]):
                part = sizes.divide(inner, sizes.product(axes[axis + 1 :]))
                rest = None if part is None else sizes.divide(size, part)
                if part is not None and rest is not None and 1 not in (part, rest):
                    axes[axis : axis + 1] = rest, part
                    break
    return tuple(axes)
