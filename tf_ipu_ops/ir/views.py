"""Strided views of buffers: every way of rearranging a tensor that needs no copy."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import numpy as np

from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.kernel import Access, Buffer
from tf_ipu_ops.ir.sizes import Dim


class View(NamedTuple):
    buffer: Buffer
    shape: tuple[Dim, ...]
    strides: tuple[Dim, ...]
    offset: Dim = 0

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
        return Access(self.buffer, self.offset, self.strides)

    @property
    def is_whole(self) -> bool:
        """Whether it is all of its buffer, in order."""
        dense = _row_major(self.shape, 1)
        return self.size == self.buffer.size and all(
            n == 1 or a == b for n, a, b in zip(self.shape, self.strides, dense)
        )

    @property
    def known(self) -> Any:
        """Its elements as a NumPy array, if they are known before the kernel runs and are not many."""
        flat: Any = self.buffer.known
        numbers: Any = (self.offset, *self.shape, *self.strides)
        if flat is None or sizes.symbols(numbers) or sizes.estimate(self.size) > max(flat.size, 64):
            return None
        if self.is_whole:
            return flat.reshape(self.shape)
        index = numbers[0] + sum(i * stride for i, stride in zip(np.indices(numbers[1 : self.rank + 1]), self.strides))
        return flat[np.reshape(index, -1)].reshape(self.shape)

    def squeezed(self) -> View:
        return self.transpose([axis for axis, size in enumerate(self.shape) if size != 1])

    def transpose(self, order: Sequence[int]) -> View:
        return self._replace(shape=tuple(self.shape[i] for i in order), strides=tuple(self.strides[i] for i in order))

    def broadcast(self, shape: Sequence[Dim]) -> View:
        """Repeats axes of size 1, and adds leading ones. The shapes must be compatible."""
        own = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides)]
        return self._replace(shape=tuple(shape), strides=(0,) * (len(shape) - self.rank) + tuple(own))

    def slice(self, axis: int, start: Dim, length: Dim, step: int = 1) -> View:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, strides[axis] * step
        return View(self.buffer, tuple(shape), tuple(strides), self.offset + start * self.strides[axis])

    def reshape(self, shape: Sequence[Dim]) -> View | None:
        """The same elements in `shape`, or None if no strides describe that."""
        if self.size == 0:
            return View.whole(self.buffer, shape)
        old = [(size, stride) for size, stride in zip(self.shape, self.strides) if size != 1]
        strides: list[Dim] = []
        run: Dim = 1  # What is left of the current run of evenly spaced elements, and their spacing.
        spacing: Dim = 1
        for size in reversed(shape):
            while sizes.divide(run, size) is None:
                length, stride = old.pop()
                if run != 1 and stride != run * spacing:
                    return None
                run, spacing = run * length, stride if run == 1 else spacing
            strides.append(spacing)
            run, spacing = sizes.exactly(run, size), spacing * size
        return View(self.buffer, tuple(shape), tuple(reversed(strides)), self.offset)


def _row_major(shape: Sequence[Dim], stride: Dim) -> tuple[Dim, ...]:
    strides = []
    for size in reversed(shape):
        strides.append(stride)
        stride = stride * size
    return tuple(reversed(strides))
