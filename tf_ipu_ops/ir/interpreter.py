"""Runs a kernel with NumPy, one whole stage at a time. It says what a kernel means, and is the measure of a schedule.

It also insists that each element is written once, before it is read, and that no access leaves its buffer.
"""

from __future__ import annotations

import functools
import string
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from tf_ipu_ops.ir import evaluation, quantization, sizes
from tf_ipu_ops.ir.kernel import (
    POSITIONS,
    Access,
    Bound,
    Buffer,
    Contraction,
    Gather,
    Kernel,
    LinkedReduction,
    Linking,
    Map,
    Packed,
    Quantization,
    Scan,
    SegmentReduction,
    Stage,
    identity,
)
from tf_ipu_ops.ir.sizes import Dim, Symbol
from tf_ipu_ops.ir.verifier import InvalidKernelError


class RefusedError(ValueError):
    """The arguments do not fit the kernel, or fail one of its conditions or checks."""


class Results(NamedTuple):
    outputs: list[Any]
    variables: list[Any]
    """What each holds afterwards, flat if it was assigned another number of elements."""


def interpret(kernel: Kernel, arguments: Sequence[Any], symbols: Mapping[Symbol, int] | None = None) -> Results:
    """`arguments` are the inputs and then the variables. `symbols` are the free ones that no axis shows alone."""
    tensors, arrays = (*kernel.inputs, *kernel.variables), [np.asarray(x) for x in arguments]
    shown = {sizes.lone_symbol(dim): n for x, array in zip(tensors, arrays) for dim, n in zip(x[1] or (), array.shape)}
    state = State({**{name: n for name, n in shown.items() if name and not name.operands}, **(symbols or {})})
    if len(arrays) != len(tensors) or any(value < 1 for value in state.symbols.values()):
        raise RefusedError(f"The kernel takes {len(tensors)} arguments, whose open sizes are 1 or more.")
    for dim, origin in kernel.conditions.items():
        if state.size(dim) < 0:
            raise RefusedError(f"{origin} needs {dim} >= 0.")
    for number, ((buffer, shape), array) in enumerate(zip(tensors, arrays)):
        expected = array.shape if shape is None else state.shape(shape)
        if (array.dtype.name, array.size, array.shape) != (buffer.dtype, state.size(buffer.size), expected):
            raise RefusedError(f"Argument {number} is not of {buffer.dtype} and of shape {shape or (buffer.size,)}.")
        if buffer.known is not None and state.shape(buffer.known) != tuple(array.flat):
            raise RefusedError(f"Argument {number} is not {list(buffer.known)}.")
        state.give(buffer, array)

    state.run(kernel.stages)
    if any(state.whole(check).any() for check in kernel.checks):
        raise RefusedError("A check failed.")
    outputs = [state.whole(x).reshape(-1 if shape is None else state.shape(shape)) for x, shape in kernel.outputs]
    held = [state.whole(kernel.assigned.get(x, x)) for x, _ in kernel.variables]
    before = arrays[len(kernel.inputs) :]
    return Results(outputs, [new.reshape(old.shape) if new.size == old.size else new for new, old in zip(held, before)])


class State:
    """The sizes and the buffers of one run. An array over a stage's loops has size 1 along those that it ignores."""

    def __init__(self, symbols: Mapping[Symbol, int]) -> None:
        self.symbols = symbols
        self._buffers: dict[Buffer, tuple[Any, Any]] = {}

    def size(self, dim: Dim) -> int:
        value = sizes.substitute(dim, self.symbols) if isinstance(dim, sizes.Size) else int(dim)
        if not isinstance(value, int):
            raise ValueError(f"The size {value} is not given.")
        return value

    def shape(self, dims: Sequence[Dim]) -> tuple[int, ...]:
        return tuple(map(self.size, dims))

    def give(self, buffer: Buffer, array: Any) -> None:
        self._buffers[buffer] = array.reshape(-1), np.ones(array.size, bool)

    def run(self, stages: Sequence[Stage]) -> None:
        for number, stage in enumerate(stages):
            try:
                with np.errstate(all="ignore"):
                    execute(stage, self)
            except InvalidKernelError as error:
                raise InvalidKernelError(f"Stage {number}, from {stage.origin!r}: {error}") from None

    def whole(self, buffer: Buffer) -> Any:
        return self.gather(buffer, np.arange(self.size(buffer.size)))

    def index(self, index: Access | Bound, loops: Sequence[Dim]) -> Any:
        total = np.full([1] * len(loops), self.size(index.offset), np.int64)
        for loop, stride in enumerate(self.shape(index.strides)):
            total = total + self.along(loop, loops) * stride if stride else total
        return total

    def along(self, loop: int, loops: Sequence[Dim]) -> Any:
        return np.arange(self.size(loops[loop])).reshape([-1 if i == loop else 1 for i in range(len(loops))])

    def inside(self, access: Access, loops: Sequence[Dim]) -> Any:
        positions = ((self.index(bound, loops), self.size(bound.limit)) for bound in access.bounds)
        return functools.reduce(np.logical_and, ((x >= 0) & (x < limit) for x, limit in positions), np.array(True))

    def read(self, access: Access, loops: Sequence[Dim], shift: Any = 0) -> Any:
        index, inside = np.broadcast_arrays(self.index(access, loops) + shift, self.inside(access, loops))
        values = np.full(index.shape, evaluation.scalar(access.filler, access.buffer.dtype))
        values[inside] = self.gather(access.buffer, index[inside])
        return values

    def write(
        self, access: Access, loops: Sequence[Dim], values: Any, reduction: str | None = None, shift: Any = 0
    ) -> None:
        """Several stages may reduce into one element, as the schedule has them do."""
        everywhere = np.broadcast_to(self.index(access, loops), self.shape(loops))
        index, inside, values = np.broadcast_arrays(everywhere + shift, self.inside(access, loops), values)
        index, values = index[inside], values[inside]
        data, is_written = self._memory(access.buffer, index)
        if reduction:
            data[index[~is_written[index]]] = identity(reduction, access.buffer.dtype)
            evaluation.FUNCTIONS[reduction].at(data, index, values)  # type: ignore[attr-defined]
        elif is_written[index].any() or np.bincount(index).max(initial=0) > 1:
            raise InvalidKernelError("an element is written twice.")
        else:
            data[index] = values
        is_written[index] = True

    def gather(self, buffer: Buffer, index: Any) -> Any:
        if buffer is POSITIONS:
            return index
        data, is_written = self._memory(buffer, index)
        if not is_written[index].all():
            raise InvalidKernelError("an element is read that was not written.")
        return data[index]

    def _memory(self, buffer: Buffer, index: Any) -> tuple[Any, Any]:
        size = self.size(buffer.size)
        if buffer not in self._buffers:
            data = buffer.known if buffer.is_constant else np.zeros(size, buffer.dtype)
            self._buffers[buffer] = data, np.full(size, buffer.is_constant)
        if index.size and not 0 <= index.min() <= index.max() < size:
            raise InvalidKernelError(f"an access spans {index.min()} to {index.max()} in a buffer of {size}.")
        return self._buffers[buffer]


@functools.singledispatch
def execute(stage: Stage, state: State) -> None:
    """Runs all of a stage's loops. Each kind of stage registers its own."""
    raise NotImplementedError(f"A {type(stage).__name__} cannot be interpreted.")


@execute.register(Map)
def _map(stage: Map, state: State) -> None:
    values = iter(evaluation.evaluate(stage.values, [state.read(read, stage.loops) for read in stage.reads]))
    for write, store in zip(stage.writes, stage.stores):
        for shift in range(len(store.values)):
            state.write(write, stage.loops, next(values), store.reduction, shift)


@execute.register(Contraction)
def _contraction(stage: Contraction, state: State) -> None:
    """The sum is formed in float64 and rounded once."""
    (a, b, *others), loops, shift = stage.reads, stage.loops, 0
    if stage.panel:
        width, pitch = stage.panel[0], state.size(stage.panel[1])
        shift = state.along(stage.kept[-1], loops) // width * (pitch - width)
    factors, counts = [state.read(a, loops), state.read(b, loops, shift)], state.shape(loops)
    if stage.packed:
        factors = _unpacked(stage, stage.packed, factors, state)
    factors, letters = [x.astype(float) for x in factors], string.ascii_letters[: len(loops) + 1]
    labels = ["".join(letter for letter, n in zip(letters, x.shape) if n != 1) for x in factors]
    kept = "".join(letters[loop] for loop in stage.kept if letters[loop] in "".join(labels))
    total = np.einsum(f"{','.join(labels)}->{kept}", *(x.squeeze() for x in factors), optimize=True)
    repeats = sizes.product(counts[loop] for loop in stage.summed if letters[loop] not in "".join(labels))
    value = np.reshape(total * repeats, [n if letter in kept else 1 for letter, n in zip(letters, counts)])
    value, rest = value.astype(a.buffer.dtype), [1 if loop in stage.summed else n for loop, n in enumerate(counts)]
    if stage.epilogue is not None:
        (value,) = evaluation.evaluate([stage.epilogue], [value, None, *(state.read(x, rest) for x in others)])
    is_cut = any(loop < stage.divisible for loop in stage.summed)  # Only such a sum may share its buffer.
    state.write(stage.writes[0], rest, value, "add" if is_cut else None)


def _unpacked(stage: Contraction, packed: Packed, words: Sequence[Any], state: State) -> list[Any]:
    """The factors, with a further axis for the terms of a word."""
    a, b = (x[..., None] for x in words)
    if packed.dtype == "bfloat16":
        x, y = ((word.view(np.uint16).astype(np.uint32) << 16).view(np.float32) for word in (a, b))
    else:
        x, y = a.view(np.uint8).astype(float), b.view(np.int8).astype(float)
    if packed.is_weight_only:
        x = np.stack([state.read(stage.reads[0], stage.loops, term) for term in range(packed.terms)], -1)
    if packed.block:
        x[..., :: packed.block, :] = [1, 0, 0, 0]
        y[..., :: packed.block, :] = b.view(np.int32)[..., :: packed.block, :] * [1, 0, 0, 0]
        x = x * np.repeat(a[..., :: packed.block, :], packed.block, -2)
    return [x, y]


@execute.register(Gather)
def _gather(stage: Gather, state: State) -> None:
    table, indices = stage.reads
    index = state.read(indices, stage.loops).astype(np.int64)
    shift = np.where((index >= 0) & (index < state.size(stage.limit)), index, 0) * state.size(stage.pitch)
    state.write(stage.writes[0], stage.loops, state.read(table, stage.loops, shift))


def _with_rows(access: Access, *strides: Dim) -> Access:
    """With further loops, the last of which runs along a row."""
    return access.restrided(lambda own: (*own, *strides, 1))


@execute.register(SegmentReduction)
def _segment_reduction(stage: SegmentReduction, state: State) -> None:
    (rows, labels), (out,), loops = stage.reads, stage.writes, (*stage.loops, stage.width)
    start = evaluation.scalar(identity(stage.primitive, out.buffer.dtype), out.buffer.dtype)
    examples = [1 if stride == 0 else size for size, stride in zip(stage.loops, out.strides)]
    state.write(_with_rows(out), (*examples, stage.count * stage.width), start, stage.primitive)
    label = state.read(labels, stage.loops).astype(np.int64)[..., None]
    is_kept = (label >= 0) & (label < state.size(stage.count))
    terms = np.where(is_kept, state.read(_with_rows(rows), loops), start)
    state.write(_with_rows(out), loops, terms, stage.primitive, label * is_kept * state.size(stage.width))


@execute.register(Linking)
def _linking(stage: Linking, state: State) -> None:
    count, rows = state.shape((stage.count, stage.rows))
    links = np.full(count + rows, -1)
    for row, label in reversed(list(enumerate(state.read(_with_rows(stage.reads[0]), (rows,))))):
        if 0 <= label < count:
            links[count + row], links[label] = links[label], row
    state.write(_with_rows(stage.writes[0]), (count + rows,), links)


@execute.register(LinkedReduction)
def _linked_reduction(stage: LinkedReduction, state: State) -> None:
    (rows, heads, following), loops = stage.reads, (*stage.loops, stage.width)
    start = evaluation.scalar(identity(stage.primitive, rows.buffer.dtype), rows.buffer.dtype)
    row, total = state.read(heads, stage.loops), start
    while (row >= 0).any():
        shift = np.maximum(row, 0)
        terms = state.read(_with_rows(rows), loops, shift[..., None] * state.size(stage.pitch))
        total = evaluation.FUNCTIONS[stage.primitive](total, np.where(row[..., None] < 0, start, terms))
        row = np.where(row < 0, row, state.read(following, stage.loops, shift))
    state.write(_with_rows(stage.writes[0]), loops, total)


@execute.register(Scan)
def _scan(stage: Scan, state: State) -> None:
    loops, step = (*stage.loops, stage.length, stage.width), -1 if stage.is_reversed else 1
    terms = state.read(_with_rows(stage.reads[0], stage.width), loops)[..., ::step, :]
    start = np.full_like(terms[..., :1, :], identity(stage.primitive, terms.dtype.name))
    totals = evaluation.FUNCTIONS[stage.primitive].accumulate(np.concatenate([start, terms], -2), -2, terms.dtype)  # type: ignore[attr-defined]
    totals = totals[..., :-1, :] if stage.is_exclusive else totals[..., 1:, :]
    state.write(_with_rows(stage.writes[0], stage.width), loops, totals[..., ::step, :])


@execute.register(Quantization)
def _quantization(stage: Quantization, state: State) -> None:
    loops, (source, out) = (*stage.loops, stage.width), map(_with_rows, stage.accesses)
    parts = [state.read(source, loops, part * stage.width) for part in range(stage.parts)]
    *mixed, largest = evaluation.evaluate(quantization.mixing(stage), parts)
    scale, inverse = evaluation.evaluate(quantization.scaling(stage), [largest.max(-1, keepdims=True)])
    state.write(out, (*stage.loops, 1), scale)
    for i, word in enumerate(evaluation.evaluate(quantization.rounding(stage), [*mixed, inverse])):
        state.write(out, loops, word, shift=1 + i * stage.width)
