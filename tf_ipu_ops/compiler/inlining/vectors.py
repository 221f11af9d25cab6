"""Small tensors in the processor's registers.

A tensor is an array of *places*, each of which is a lane of a vector, an element in memory, or a constant. Slicing,
stacking and transposing only rearrange places. Lanes move when a formula needs its operands side by side, and so a
formula takes its elements in whichever groups need the fewest shuffles.
"""

from __future__ import annotations

import functools
import hashlib
from typing import Any, Callable, Iterator, NamedTuple, Sequence, Tuple

import numpy as np

from tf_ipu_ops.compiler import emit, llvm
from tf_ipu_ops.compiler.codegen.function import Function, Pointer
from tf_ipu_ops.compiler.machine import LINE, Machine
from tf_ipu_ops.compiler.target import Target
from tf_ipu_ops.ir import dtypes
from tf_ipu_ops.ir.formula import Expr, walk
from tf_ipu_ops.ir.kernel import Buffer

Places = Any
"""An array of int64, or a `range` for all of a tensor in memory. The places of constants are negative."""
Groups = Sequence[Any]
"""For each vector, the numbers of the elements in its lanes."""
_Row = Tuple[int, ...]
STOP, ALLOWANCE, BOX_MULLER, _FIRST_CELL = range(0, 32, 8)
"""The offsets of the words that start a frame, as in the shim's `Frame::Header`."""
_SOURCE_BITS = 40
_MOST_FOLLOWED = 3


class Value:
    """One that is emitted when it is first needed, from those of its operands."""

    def __init__(self, write: Callable[..., str], *operands: Value, dtype: str = "", lanes: int = 0) -> None:
        self.write, self.operands, self.dtype, self.lanes = write, operands, dtype, lanes
        self.name = ""


class _Memory(NamedTuple):
    address: Value
    dtype: str
    size: int


class Expansion(NamedTuple):
    outputs: list[Expr]
    instructions: int
    branches: bool
    """If so, a spare lane must repeat an element, as an odd value would slow the others."""


@functools.lru_cache(maxsize=1024)
def expansion(target: Target, *formulas: Expr) -> Expansion:
    outputs = emit.expand(formulas, target)
    nodes = walk(outputs)
    count = len(nodes)
    for node in nodes:
        nodes += walk(node.value.outputs) if node.op in ("rarely", "iterate") else ()
    return Expansion(outputs, sum(node.op not in ("input", "const") for node in nodes), len(nodes) > count)


def width(count: int) -> int:
    """The lanes of a vector that holds `count` elements."""
    return 1 << (count - 1).bit_length()


def take(places: Places, index: Any) -> Places:
    return places.start + index if isinstance(places, range) else places[index]


def spelled_out(places: Places) -> Places:
    return np.arange(places.start, places.stop) if isinstance(places, range) else places


class Vectors(Function):
    """A function under construction that has no stage. Its one pointer is `%frame`. A rehearsal emits no values."""

    def __init__(self, machine: Machine, is_rehearsal: bool) -> None:
        self.body, self.machine, self.target = llvm.Body(), machine, machine.target
        self.lanes = machine.lanes("float32")
        self.frame_bytes, self._is_rehearsal = _FIRST_CELL, is_rehearsal
        self._sources: list[Any] = []
        self._rows: dict[_Row, Value] = {}
        self._constants: dict[tuple[str, bytes], int] = {}

    def reserve(self, size: int) -> int:
        """The offset of `size` more bytes of the frame.

        Scalars lie apart, or LLVM would load two at once, and have to wait for the stores of both.
        """
        alignment = min(LINE, width(max(size, 8)))
        start = self.frame_bytes + -self.frame_bytes % alignment
        self.frame_bytes = start + size
        return start

    def in_frame(self, offset: int) -> Value:
        return Value(lambda: self.body.value(f"getelementptr i8, ptr %frame, i64 {offset}"))

    def moved(self, address: Value, dtype: str, elements: Value | int) -> Value:
        distance = elements if isinstance(elements, Value) else Value(lambda: str(elements))
        step = f"getelementptr i{8 * dtypes.ITEMSIZE[dtype]}, ptr {{}}, i64 {{}}"
        return self.instruction(step, address, distance)

    def instruction(self, text: str, *operands: Value) -> Value:
        return Value(lambda *names: self.body.value(text.format(*names)), *operands)

    def force(self, root: Value) -> str:
        pending = [] if self._is_rehearsal else [root]
        while pending:
            waiting = [x for x in pending[-1].operands if not x.name]
            if waiting:
                pending += reversed(waiting)
            else:
                value = pending.pop()
                value.name = value.name or value.write(*(x.name for x in value.operands))
        return root.name

    def forget(self) -> None:
        """Code that can be jumped to must not use the values from before it."""
        self._rows.clear()

    def _source(self, source: Any) -> int:
        self._sources.append(source)
        return len(self._sources) << _SOURCE_BITS

    def _split(self, place: int) -> tuple[Any, int]:
        number, lane = divmod(abs(place), 1 << _SOURCE_BITS)
        return self._sources[number - 1], lane

    def constant(self, values: Any, dtype: str) -> Places:
        array = np.asarray(values).astype(dtype).reshape(-1)
        key = dtype, array.tobytes()
        if key not in self._constants:
            self._constants[key] = self._source(array)
        return -self._constants[key] - np.arange(array.size).reshape(np.shape(values))

    def memory(self, address: Value, dtype: str, size: int) -> range:
        first = self._source(_Memory(address, dtype, size))
        return range(first, first + size)

    def held(self, vectors: Sequence[Value], groups: Groups) -> Places:
        """The tensor whose `groups` of elements are in `vectors`."""
        places = np.empty(sum(map(len, groups)), np.int64)
        for vector, group in zip(vectors, groups):
            places[group] = self._source(vector) + np.arange(len(group))
        return places

    def address_of(self, places: Places, dtype: str) -> Value:
        """Where the tensor lies in order. It is put somewhere if need be."""
        if isinstance(places, range):
            address: Value = self._split(places.start)[0].address
            return address
        if (places < 0).all():
            data = b"".join(source[lane].tobytes() for source, lane in map(self._split, places.tolist()))
            name, text = f"@table.{hashlib.sha256(data).hexdigest()[:16]}", "".join(f"\\{byte:02X}" for byte in data)
            self.body.declare(f'{name} = private constant [{len(data)} x i8] c"{text}", align {LINE}')
            return Value(lambda: name)
        groups = self.in_order(places.size)
        vectors = [self.vector(places[group]) for group in groups]
        scratch = self.in_frame(self.reserve(len(groups) * self.lanes * dtypes.ITEMSIZE[dtype]))

        def write(address: str, *_: str) -> str:
            self.put(scratch, vectors, [vector.lanes for vector in vectors])
            return address

        return Value(write, scratch, *vectors)

    def put(self, address: Value, vectors: Sequence[Value], counts: Sequence[int]) -> None:
        """Stores the first `counts` lanes of each vector, one after another."""
        start = 0
        for vector, count in zip(vectors, counts):
            mask = None if count == vector.lanes else self.first_lanes(count, vector.lanes)
            pointer = Pointer(self.force(self.moved(address, vector.dtype, start)), Buffer(vector.dtype, count))
            self.store(pointer, "1", vector.lanes, self.force(vector), mask)
            start += count

    def scalar(self, place: int) -> Value:
        """An integer as an i64, or a boolean as an i1."""
        vector = self.vector(np.array([place]))
        kind = llvm.scalar_type(vector.dtype)
        value = self.instruction(f"extractelement <1 x {kind}> {{}}, i32 0", vector)
        return value if kind in ("i1", "i64") else self.instruction(f"sext {kind} {{}} to i64", value)

    def vector(self, places: Places, lanes: int = 0, repeats: bool = False) -> Value:
        """With `places` in its first lanes. The others hold anything, unless it `repeats` the last."""
        row, lanes = tuple(places.tolist()), lanes or width(len(places))
        if repeats or len(set(row)) == 1:
            row += row[-1:] * (lanes - len(row))
        key = row if lanes == width(len(row)) else (*row, 0, lanes)
        if key not in self._rows:
            self._rows[key] = self._assembled(row, lanes)
        return self._rows[key]

    def _assembled(self, row: _Row, lanes: int) -> Value:
        source, first = self._split(row[0])
        if isinstance(source, _Memory) and len(set(row)) == 1:
            return self._loaded(source, first, "0", lanes, lanes)
        parts: dict[int, dict[int, int]] = {}
        for lane, place in enumerate(row):
            piece, pick = divmod(place, self.lanes) if place > 0 else (0, lane)
            parts.setdefault(piece, {})[lane] = pick
        pending = [(self._piece(piece) if piece else self._literal(row, lanes), own) for piece, own in parts.items()]
        while len(pending) > 1:
            pairs = [pending[i : i + 2] for i in range(0, len(pending), 2)]
            pending = [self._shuffled(lanes, *pair) if len(pair) == 2 else pair[0] for pair in pairs]
        return self._shuffled(lanes, pending[0])[0]

    def _piece(self, number: int) -> Value:
        source, start = self._split(number * self.lanes)
        if isinstance(source, Value):
            return source
        if (0, number) not in self._rows:
            count = min(self.lanes, source.size - start)
            self._rows[0, number] = self._loaded(source, start, "1", count, width(count))
        return self._rows[0, number]

    def _loaded(self, memory: _Memory, start: int, stride: str, count: int, lanes: int) -> Value:
        mask, buffer = None if count == lanes else self.first_lanes(count, lanes), Buffer(memory.dtype, memory.size)
        return Value(
            lambda address: self.load(Pointer(address, buffer), stride, lanes, mask),
            self.moved(memory.address, memory.dtype, start),
            dtype=memory.dtype,
            lanes=lanes,
        )

    def _literal(self, row: _Row, lanes: int) -> Value:
        spare = next(place for place in row if place < 0)
        filled = [*(place if place < 0 else spare for place in row), *[spare] * (lanes - len(row))]
        dtype = self._split(spare)[0].dtype.name
        items = [f"{llvm.scalar_type(dtype)} {_spelled(*self._split(place))}" for place in filled]
        text = f"splat ({items[0]})" if len(set(items)) == 1 else f"<{', '.join(items)}>"
        return Value(lambda: text, dtype=dtype, lanes=lanes)

    def _shuffled(self, lanes: int, *parts: tuple[Value, dict[int, int]]) -> tuple[Value, dict[int, int]]:
        """One or two vectors, each with the lanes that it gives, as one with those lanes in place."""
        first, picks = parts[0]
        if len(parts) == 1 and first.lanes == lanes and all(lane == pick for lane, pick in picks.items()):
            return first, picks
        common = max(vector.lanes for vector, _ in parts)
        widened = [self._shuffled(common, (x, {0: 0}))[0] if x.lanes < common else x for x, _ in parts]
        picks = {lane: pick + i * common for i, (_, own) in enumerate(parts) for lane, pick in own.items()}
        order = [picks.get(lane, lane % common) for lane in range(lanes)]
        kind = llvm.vector_type(first.dtype, common)
        result = Value(lambda a, b="poison": self.shuffle(a, b, kind, order), *widened, dtype=first.dtype, lanes=lanes)
        return result, {lane: lane for lane in picks}

    def in_order(self, count: int) -> Groups:
        return self._cut(np.arange(count))

    def _cut(self, order: Any) -> Groups:
        return [order[start : start + self.lanes] for start in range(0, len(order), self.lanes)]

    def as_held(self, places: Places) -> Groups | None:
        """The groups in which the elements lie now, if each has a lane of its own."""
        order = np.argsort(places)
        lined_up = places[order]
        if lined_up[0] < 0 or (lined_up[1:] == lined_up[:-1]).any():
            return None
        pieces = lined_up // self.lanes
        cuts = [0, *(np.flatnonzero(pieces[1:] != pieces[:-1]) + 1).tolist(), len(order)]
        return [order[start:stop] for start, stop in zip(cuts, cuts[1:])]

    def _groupings(self, operands: Sequence[Places], shape: Sequence[int]) -> Iterator[Groups]:
        points = np.arange(operands[0].size).reshape(shape)
        if points.size > 1:
            for groups in filter(None, map(self.as_held, operands[:_MOST_FOLLOWED])):
                yield groups
                yield self._cut(np.concatenate(groups))
        for axis in reversed(range(points.ndim)):
            rows = np.moveaxis(points, axis, -1).reshape(-1, shape[axis])
            yield self._cut(rows.reshape(-1))
            if len(rows) > 1 and shape[axis] % self.lanes and 2 * shape[axis] >= self.lanes:
                yield [group for row in rows for group in self._cut(row)]

    def _shuffles(self, row: _Row) -> float:
        if row in self._rows or max(row) < 0:
            return 0
        pieces = {place // self.lanes if place > 0 else 0 for place in row}
        if len(pieces) > 1:
            return len(pieces) - 0.5
        return row[0] % self.lanes != 0 or row != tuple(range(row[0], row[0] + len(row)))

    def cheapest(self, formulas: Sequence[Expr], operands: Sequence[Places]) -> tuple[float, Groups]:
        """The groups in which to evaluate `formulas` of operands of one shape, and about how many instructions."""
        flat, work = [x.reshape(-1) for x in operands], expansion(self.target, *formulas).instructions
        best: tuple[float, Groups] = np.inf, []
        stacked, fewest = np.array(flat), -(-flat[0].size // self.lanes)
        for groups in self._groupings(flat, operands[0].shape or (1,)):
            if len(groups) * work < best[0]:
                rows = {tuple(row) for group in groups for row in stacked[:, group].tolist()}
                cost = len(groups) * work + sum(map(self._shuffles, rows))
                best = min(best, (cost, groups), key=lambda choice: choice[0])
            if best[0] <= fewest * work:
                break
        return best

    def apply(self, formula: Expr, operands: Sequence[Places], groups: Groups | None = None) -> Places:
        """`formula` of each element of operands of one shape."""
        return self.apply_all([formula], operands, groups)[0]

    def apply_all(
        self, formulas: Sequence[Expr], operands: Sequence[Places], groups: Groups | None = None
    ) -> list[Places]:
        outputs, _, branches = expansion(self.target, *formulas)
        groups, flat = groups or self.cheapest(formulas, operands)[1], [x.reshape(-1) for x in operands]

        def results(group: Any) -> list[Value]:
            lanes = width(len(group))
            operands = (self.vector(x[group], repeats=branches) for x in flat)
            together = Value(
                lambda *inputs: "\n".join(emit.emit(self.body, outputs, inputs, lanes, self.target)),
                *operands,
                dtype=formulas[0].dtype,
                lanes=lanes,
            )
            if len(formulas) == 1:
                return [together]
            return [
                Value(lambda names, i=i: names.split("\n")[i], together, dtype=formula.dtype, lanes=lanes)
                for i, formula in enumerate(formulas)
            ]

        return [self.held(vectors, groups).reshape(operands[0].shape) for vectors in zip(*map(results, groups))]


def _spelled(array: Any, index: int) -> str:
    dtype = array.dtype.name
    if dtype in dtypes.HALVES:
        return str(array.view(np.int16)[index])
    return llvm.scalar_constant(array[index].item(), dtype)
