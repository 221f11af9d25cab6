"""Strided views of buffers: every way of rearranging a tensor that needs no copy."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence

import numpy as np

from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.kernel import Access, Bound, Buffer, restrided
from tf_ipu_ops.ir.sizes import Dim


class View(NamedTuple):
    buffer: Buffer
    shape: tuple[Dim, ...]
    strides: tuple[Dim, ...]
    offset: Dim = 0
    bounds: tuple[Bound, ...] = ()
    """As for an `Access`. A rule may use a view that has bounds, but not return it."""
    filler: float = 0

    @classmethod
    def of(cls, access: Access, loops: Sequence[Dim]) -> View:
        return cls(access.buffer, tuple(loops), access.strides, access.offset, access.bounds, access.filler)

    @classmethod
    def whole(cls, buffer: Buffer, shape: Sequence[Dim]) -> View:
        return cls(buffer, tuple(shape), _row_major(shape, 1))

    @classmethod
    def new(cls, dtype: str, shape: Sequence[Dim]) -> View:
        return cls.whole(Buffer(dtype, sizes.product(shape)), shape)

    @property
    def dtype(self) -> str:
        return self.buffer.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return sizes.product(self.shape)

    @property
    def access(self) -> Access:
        return Access(self.buffer, self.offset, self.strides, self.bounds, self.filler)

    @property
    def is_whole(self) -> bool:
        """Whether it is all of its buffer, in order."""
        dense = _row_major(self.shape, 1)
        in_order = all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, dense))
        return in_order and self.size == self.buffer.size and not self.bounds

    @property
    def known(self) -> Any:
        """Its elements as a NumPy array, if they are known before the kernel runs and are not many."""
        flat: Any = self.buffer.known
        numbers: Any = (self.offset, *self.shape, *self.strides)
        if flat is None or self.bounds or sizes.symbols(numbers) or sizes.estimate(self.size) > max(flat.size, 64):
            return None
        if self.is_whole:
            return flat.reshape(self.shape)
        index = numbers[0] + sum(i * stride for i, stride in zip(np.indices(numbers[1 : self.rank + 1]), self.strides))
        return flat[np.reshape(index, -1)].reshape(self.shape)

    def squeezed(self) -> View:
        return self.transpose([axis for axis, size in enumerate(self.shape) if size != 1])

    def restrided(self, shape: Sequence[Dim], restride: Callable[[tuple[Dim, ...]], Sequence[Dim]]) -> View:
        buffer, _, strides, offset, bounds, filler = self
        bounds = bounds and restrided(bounds, restride)
        return View(buffer, tuple(shape), tuple(restride(strides)), offset, bounds, filler)

    def transpose(self, order: Sequence[int]) -> View:
        return self.restrided([self.shape[i] for i in order], lambda strides: [strides[i] for i in order])

    def broadcast(self, shape: Sequence[Dim]) -> View:
        """Repeats axes of size 1, and adds leading ones. The shapes must be compatible."""
        if shape == self.shape and 1 not in shape:
            return self
        added = (0,) * (len(shape) - self.rank)
        return self.restrided(
            shape, lambda strides: (*added, *(0 if n == 1 else s for n, s in zip(self.shape, strides)))
        )

    def slice(self, axis: int, start: Dim, length: Dim, step: int = 1) -> View:
        bounds = tuple(b._replace(offset=b.offset + start * b.strides[axis]) for b in self.bounds)
        moved = self._replace(offset=self.offset + start * self.strides[axis], bounds=bounds)
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return moved.restrided(shape, lambda strides: (*strides[:axis], strides[axis] * step, *strides[axis + 1 :]))

    def extended(self, axis: int, start: Dim, length: Dim, step: int = 1) -> View:
        """A slice with a positive step that may reach past either end of the axis, and there holds `filler`."""
        size = self.shape[axis]
        if sizes.at_least(start, 0) and sizes.at_least(size, start + (length - 1) * step + 1):
            return self.slice(axis, start, length, step)
        bound = Bound(0, tuple(int(i == axis) for i in range(self.rank)), size)
        return self._replace(bounds=(*self.bounds, bound)).slice(axis, start, length, step)

    def windows(self, axis: int, count: Dim, step: Dim, taps: Dim, dilation: int = 1) -> View:
        """Makes two axes of one: element (i, j) is the old `i * step + j * dilation`."""
        shape = (*self.shape[:axis], count, taps, *self.shape[axis + 1 :])
        return self.restrided(shape, lambda s: (*s[:axis], s[axis] * step, s[axis] * dilation, *s[axis + 1 :]))

    def reshape(self, shape: Sequence[Dim]) -> View | None:
        """The same elements in `shape`, or None if no strides describe that."""
        if self.size == 0:
            return View.whole(self.buffer, shape)
        found = {index.strides: _reshaped(self.shape, index.strides, shape) for index in self.access.indices}
        return None if None in found.values() else self.restrided(shape, lambda strides: found[strides] or ())


def _reshaped(before: Sequence[Dim], steps: Sequence[Dim], shape: Sequence[Dim]) -> list[Dim] | None:
    old = [(size, stride) for size, stride in zip(before, steps) if size != 1]
    strides: list[Dim] = []
    run: Dim = 1  # What is left of the current run of evenly spaced elements, and their spacing.
    spacing: Dim = 1
    for size in reversed(shape):
        while sizes.divide(run, size) is None:
            if not old:
                return None
            length, stride = old.pop()
            if run != 1 and stride != run * spacing:
                return None
            run, spacing = run * length, stride if run == 1 else spacing
        strides.append(spacing)
        run, spacing = sizes.exactly(run, size), spacing * size
    return strides[::-1]


def _row_major(shape: Sequence[Dim], stride: Dim) -> tuple[Dim, ...]:
    strides = []
    for size in reversed(shape):
        strides.append(stride)
        stride = stride * size
    return tuple(reversed(strides))
