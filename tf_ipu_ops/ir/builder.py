"""Builds a kernel's stages from operations on whole tensors."""

from __future__ import annotations

from typing import Any, Callable, Hashable, Sequence

import numpy as np

from tf_ipu_ops.ir import dtypes, sizes
from tf_ipu_ops.ir.formula import Expr, cast, const, placeholder, select
from tf_ipu_ops.ir.kernel import POSITIONS, Buffer, Contraction, Gather, Kernel, Map, Stage, Store, Tensor
from tf_ipu_ops.ir.sizes import Dim, Size
from tf_ipu_ops.ir.views import View


def broadcast_shape(shapes: Sequence[Sequence[Dim]]) -> tuple[Dim, ...]:
    """The shape that NumPy's rule gives, if each axis has only one size other than 1."""
    if len(set(map(tuple, shapes))) == 1:
        return tuple(shapes[0])
    rank = max(map(len, shapes), default=0)
    padded = [(1,) * (rank - len(shape)) + tuple(shape) for shape in shapes]
    result = tuple(next((size for size in axis if size != 1), 1) for axis in zip(*padded))
    if any(size not in (1, full) for shape in padded for size, full in zip(shape, result)):
        raise ValueError(f"The shapes {' and '.join(str(tuple(shape)) for shape in shapes)} do not broadcast.")
    return result


class Builder:
    """Equal requests share one stage."""

    def __init__(self) -> None:
        self.kernel = Kernel()
        self.origin = ""
        self._made: dict[Hashable, Any] = {}

    def add(self, stage: Stage) -> None:
        """A contraction keeps its loops apart, so that the schedule can tell a convolution."""
        self.kernel.stages.append(stage if isinstance(stage, Contraction) else stage.simplified())

    def once(self, key: Hashable, make: Callable[[], View]) -> View:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def constant(self, values: Any, dtype: str) -> View:
        """A tensor of known `values`, among which may be `Size`s."""
        array = np.asarray(values)
        if array.dtype == object and any(isinstance(x, Size) for x in array.flat):
            parts = [self.map(lambda x: cast(x, dtype), self.number(x)).broadcast((1,)) for x in array.flat]
            packed = self.concat(parts, 0).buffer
            packed.known = array.reshape(-1)
            return View.whole(packed, array.shape)
        flat = array.astype(dtype).reshape(-1)
        buffer = self._made.setdefault((dtype, flat.tobytes()), Buffer(dtype, flat.size, flat))
        return View.whole(buffer, array.shape)

    def number(self, value: Dim) -> View:
        """An int64 scalar that is given to the generated code at run time."""
        return View(POSITIONS, (), (), value)

    def arange(self, count: Dim, start: Dim = 0, step: int = 1) -> View:
        return View(POSITIONS, (count,), (step,), start)

    def map(self, formula: Callable[..., Expr], *operands: View) -> View:
        """`formula` of each element. Along an axis that every operand repeats, it is evaluated only once."""
        shape = broadcast_shape([x.shape for x in operands])
        spread = [x.broadcast(shape) for x in operands]
        varying = {i for x in spread for index in x.access.indices for i, n in enumerate(index.strides) if n != 0}
        distinct = tuple(size if i in varying else 1 for i, size in enumerate(shape))
        reads: dict[View, Expr] = {}
        scalars = [
            _literal(x) if _is_literal(x) else reads.setdefault(x, placeholder(len(reads), x.dtype)) for x in spread
        ]
        value = formula(*scalars)

        def make() -> View:
            out = View.new(value.dtype, distinct)
            self._store(out, value, list(reads))
            return out

        return self.once((id(value), distinct, *(x.access for x in reads)), make).broadcast(shape)

    def cast(self, x: View, dtype: str) -> View:
        return x if x.dtype == dtype else self.map(lambda element: cast(element, dtype), x)

    def widened(self, x: View) -> View:
        """`x` in the type in which arithmetic on it is done."""
        return self.cast(x, dtypes.working_type(x.dtype))

    def _store(self, out: View, value: Expr, reads: Sequence[View]) -> None:
        if out.size != 0:
            accesses = tuple(x.access for x in reads)
            self.add(Map(out.shape, accesses, (out.access,), out.rank, self.origin, (Store((value,)),)))

    def write(self, out: View, x: View) -> None:
        """Copies `x` into `out`, which is a part of a new buffer."""
        if out.size != out.buffer.size and out.shape == x.shape and not (x.bounds or out.bounds):
            self._made["part", out.squeezed()] = x
        if _is_literal(x):
            self._store(out, _literal(x), [])
        else:
            self._store(out, placeholder(0, x.dtype), [x.broadcast(out.shape)])

    def original(self, x: View) -> View:
        """`x`, or the tensor that was copied there if `x` is exactly one part of a concatenation."""
        source = self._made.get(("part", x.squeezed()))
        return x if source is None else self.reshape(source, x.shape)

    def copy(self, x: View) -> View:
        out = View.new(x.dtype, x.shape)
        self.write(out, x)
        return out

    def whole(self, x: View) -> View:
        return x if x.is_whole else self.once(("whole", x), lambda: self.copy(x))

    def reshape(self, x: View, shape: Sequence[Dim]) -> View:
        """Known integers stay known, since they may be a shape."""
        view = x.reshape(shape)
        if view is None and x.dtype in dtypes.INTEGERS and x.known is not None:
            return View.whole(self.constant(x.known, x.dtype).buffer, shape)
        return view or View.whole(self.whole(x).buffer, shape)

    def concat(self, parts: Sequence[View], axis: int) -> View:
        shape = list(parts[0].shape)
        shape[axis] = sizes.extent(sum(x.shape[axis] for x in parts))
        out = View.new(parts[0].dtype, shape)
        start: Dim = 0
        for x in parts:
            self.write(out.slice(axis, start, x.shape[axis]), x)
            start = start + x.shape[axis]
        return out

    def pad(self, x: View, widths: Sequence[Sequence[Dim]], filler: View | None = None) -> View:
        """Adds `widths[axis]` elements, which must not be negative, before and after each axis."""
        filler = filler or self.constant(0, x.dtype)
        shape = [sizes.extent(before + size + after) for size, (before, after) in zip(x.shape, widths)]

        def around(inner: View) -> View:
            for axis, (before, _) in enumerate(widths):
                inner = inner.extended(axis, -before, shape[axis])
            return inner

        def make() -> View:
            if not all(n == 0 or sizes.is_extent(n) for pair in widths for n in pair):  # A margin may be empty.
                is_inside = around(self.constant(True, "bool").broadcast(x.shape))
                return self.whole(self.map(select, is_inside, around(x), filler))
            out = inside = View.new(x.dtype, shape)
            for axis, (before, after) in enumerate(widths):
                self.write(inside.slice(axis, 0, before), filler)
                self.write(inside.slice(axis, before + x.shape[axis], after), filler)
                inside = inside.slice(axis, before, x.shape[axis])
            self.write(inside, x)
            return out

        key = tuple(map(tuple, widths))
        if all(pair == (0, 0) for pair in key):
            return x
        padded = self.once(("pad", x, key, filler), make)
        if _is_literal(filler) and filler.buffer.known[0] == 0 and not np.signbit(float(filler.buffer.known[0])):
            self._made["unpadded", padded] = around(x)
        return padded

    def unpadded(self, x: View) -> View:
        """`x`, or if `pad` put zeros around a tensor to make it, a view of that tensor with bounds."""
        return self._made.get(("unpadded", x), x)

    def reduce(self, primitive: str, x: View, axes: Sequence[int]) -> View:
        """Reduces `axes` to size 1. Sums and products of floats come back in float64, in which they are formed."""
        wide = x.dtype in dtypes.FLOATS and primitive in ("add", "mul")
        dtype = "float64" if wide else dtypes.working_type(x.dtype)
        reduced = [axis for axis in sorted(axes) if x.shape[axis] != 1]
        if not reduced:
            return x

        def make() -> View:
            out = View.new(dtype, [1 if axis in reduced else size for axis, size in enumerate(x.shape)])
            store = Store((cast(cast(placeholder(0, x.dtype), dtypes.working_type(x.dtype)), dtype),), primitive)
            self.add(Map(x.shape, (x.access,), (out.broadcast(x.shape).access,), x.rank, self.origin, (store,)))
            return out

        return self.once((primitive, x, tuple(reduced)), make)

    def sum(self, x: View, axes: Sequence[int]) -> View:
        return self.cast(self.reduce("add", x, axes), x.dtype)

    def gather(self, table: View, indices: View, axis: int, batch: int = 0) -> View:
        """`table` with the axes of `indices` in place of `axis`, but for the first `batch`, which they share.

        An index that is out of range counts as 0.
        """
        table, indices = (self.whole(x) if x.bounds or x.buffer is POSITIONS else x for x in (table, indices))
        own, after = indices.rank - batch, table.rank - axis - 1
        shape = (*table.shape[:axis], *indices.shape[batch:], *table.shape[axis + 1 :])
        reads = (
            table.access.restrided(lambda s: (*s[:axis], *[0] * own, *s[axis + 1 :])),
            indices.access.restrided(lambda s: (*s[:batch], *[0] * (axis - batch), *s[batch:], *[0] * after)),
        )

        def make() -> View:
            out = View.new(table.dtype, shape)
            self.add(Gather(shape, reads, (out.access,), out.rank, self.origin, table.shape[axis], table.strides[axis]))
            return out

        return self.once(("gather", table, indices, axis, batch), make)

    def check(self, invalid: View) -> None:
        """Makes the kernel refuse its arguments if any element of `invalid` is true."""
        self.kernel.checks.append(self.copy(self.reduce("or", invalid, range(invalid.rank))).buffer)

    def check_special(self, is_special: View) -> None:
        """Leaves to TensorFlow what is not finite, unless products may be narrow: all other rows would then change."""
        if not self.kernel.precisions:
            self.check(is_special)

    def argument(self, dtype: str, shape: Sequence[Dim], known: Any = None, variable: bool = False) -> View:
        x = View.new(dtype, shape)
        x.buffer.known = None if known is None else known.astype(object).reshape(-1)
        (self.kernel.variables if variable else self.kernel.inputs).append(Tensor(x.buffer, x.shape))
        return x

    def finish(self, outputs: Sequence[View], assigned: dict[Buffer, View]) -> Kernel:
        """A variable's memory is its own: no output or other variable may share it."""
        kernel = self.kernel
        private = {POSITIONS, *(variable.buffer for variable in kernel.variables)}
        for x in outputs:
            x = self.copy(x) if x.buffer in private or x.buffer.is_constant else self.whole(x)
            kernel.outputs.append(Tensor(x.buffer, x.shape))
        private.update(tensor.buffer for tensor in (*kernel.inputs, *kernel.outputs))
        for variable, x in assigned.items():
            x = self.copy(x) if x.buffer in private or x.buffer.is_constant or not x.is_whole else x
            kernel.assigned[variable] = x.buffer
            private.add(x.buffer)
        return kernel


def _is_literal(x: View) -> bool:
    """Other constants are data, so that graphs which differ only in them share their machine code."""
    return x.buffer.is_constant and x.buffer.size == 1 and x.buffer.known[0] in (0, 1) and not x.bounds


def _literal(x: View) -> Expr:
    return const(float(x.buffer.known[0]), x.dtype)
