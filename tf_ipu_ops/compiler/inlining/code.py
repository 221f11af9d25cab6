"""The machine code of a routine: `void stage(char *frame, int64 instruction)`.

It runs from that instruction until it meets one that it cannot run, whose number it leaves in the frame's first word.
It also stops when its loops have taken about as many machine instructions as the second word allows.
Every register is stored as soon as it is written, so the shim can take over anywhere.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any, Collection, Mapping, Sequence

import numpy as np

from tf_ipu_ops.compiler.inlining.choice import Choice
from tf_ipu_ops.compiler.inlining.kernels import Unrolled, fold
from tf_ipu_ops.compiler.inlining.operations import ListAction, ListOperation, Update
from tf_ipu_ops.compiler.inlining.vectors import (
    ALLOWANCE,
    STOP,
    Groups,
    Places,
    Value,
    Vectors,
    spelled_out,
    take,
    width,
)
from tf_ipu_ops.compiler.machine import Machine
from tf_ipu_ops.compiler.plan_format import Action, Holding, Instruction
from tf_ipu_ops.ir import dtypes, sizes
from tf_ipu_ops.ir.formula import placeholder
from tf_ipu_ops.ir.kernel import Kernel

_DATA, _IS_SET, _COUNT, _CAPACITY = range(4)
"""The words of the shim's `PackedList::Header`."""
_FEW_VECTORS = 4


class Code:
    """`layouts` are the groups in which to store registers. Any other takes those in which it is first written.

    Without any, it is a rehearsal, which only finds those that are `wanted`.
    """

    def __init__(
        self,
        instructions: Sequence[Instruction],
        choice: Choice,
        entries: Collection[int],
        layouts: Mapping[int, Groups] | None,
        machine: Machine,
    ) -> None:
        self._instructions, self._choice, self._entries = instructions, choice, entries
        self._code = Vectors(machine, is_rehearsal=layouts is None)
        self.layouts = dict(layouts or {})
        self._offsets: dict[int, int] = {}
        self.wanted: dict[int, Groups] = {}
        """The groups in which each register is last written."""
        self._recent: dict[int, Places] = {}
        self._stops: set[int] = set()
        self._at = 0

    @property
    def frame_bytes(self) -> int:
        return self._code.frame_bytes

    def write(self) -> str:
        code, body = self._code, self._code.body
        self._switch("%start", {entry: self._label(entry) for entry in self._entries})
        joins = {*self._entries, *(target for own in self._instructions for target in own.targets)}
        is_open = False
        for i, own in enumerate(self._instructions):
            self._at, is_inlined = i, self._choice.is_inlined(own)
            if is_open and (self._at in joins or not is_inlined):
                body.line(f"br label {self._label(self._at)}")
                is_open = False
            if is_inlined and not is_open:
                body.start_block(f"at{self._at}")
                code.forget()
                self._recent.clear()
            is_open = is_inlined and own.action != Action.BRANCH
            if is_inlined:
                self._run(own)
        if is_open:
            body.line(f"br label {self._label(len(self._instructions))}")
        for stop in sorted(self._stops):
            body.start_block(f"stop{stop}")
            body.line(f"store i64 {stop}, ptr {code.force(code.in_frame(STOP))}")
            body.line("ret void")
        return body.module("stage", "ptr %frame, i64 %start")

    def offset(self, register: int) -> int:
        """Of its elements, or else of the address that the shim has found for it."""
        if register not in self._offsets:
            holding, form = self._choice.claims[register]
            size = self._stored(register) * dtypes.ITEMSIZE[form.dtype] if holding == Holding.VALUE else 8
            self._offsets[register] = self._code.reserve(size)
        return self._offsets[register]

    def positions(self, register: int) -> Any:
        """Where each element lies in the register's part of the frame."""
        groups = self._layout(register)
        lanes = [i * self._code.lanes + np.arange(len(group)) for i, group in enumerate(groups)]
        return np.concatenate(lanes)[np.argsort(np.concatenate(groups))]

    def _layout(self, register: int) -> Groups:
        return self.layouts.setdefault(register, self._code.in_order(self._size(register)))

    def _stored(self, register: int) -> int:
        *whole, last = self._layout(register)
        return len(whole) * self._code.lanes + width(len(last))

    def _size(self, register: int) -> int:
        return int(np.prod(self._shape(register)))

    def _shape(self, register: int) -> tuple[int, ...]:
        return tuple(map(sizes.estimate, self._choice.claims[register].form.shape or ()))

    def _address(self, register: int) -> Value:
        slot = self._code.in_frame(self.offset(register))
        is_value = self._choice.claims[register].holding == Holding.VALUE
        return slot if is_value else self._code.instruction("load ptr, ptr {}", slot)

    def _load(self, register: int) -> Places:
        holding, (dtype, _) = self._choice.claims[register]
        if holding != Holding.VALUE:
            return self._code.memory(self._address(register), dtype, self._size(register))
        if register not in self._recent:
            memory = self._code.memory(self._address(register), dtype, self._stored(register))
            positions = self.positions(register)
            is_in_order = (positions == np.arange(len(positions))).all()
            self._recent[register] = memory[: len(positions)] if is_in_order else take(memory, positions)
        return self._recent[register]

    def _store(self, values: Mapping[int, Places]) -> None:
        """All are computed before any is stored, since they may be read from where others go."""
        code, stores = self._code, []
        for register, places in values.items():
            places = spelled_out(places).reshape(-1)
            groups = plain = code.in_order(places.size)
            if self._choice.claims[register].holding == Holding.VALUE:
                groups = code.as_held(places) or plain
                self.wanted[register] = groups if len(groups) <= max(_FEW_VECTORS, 2 * len(plain)) else plain
                groups = self.layouts.setdefault(register, self.wanted[register])
            vectors = [code.vector(places[group], code.lanes * (group is not groups[-1])) for group in groups]
            stores.append((register, vectors, groups))
            for vector in vectors:
                code.force(vector)
        for register, vectors, groups in stores:
            is_value = self._choice.claims[register].holding == Holding.VALUE
            code.put(
                self._address(register), vectors, [x.lanes if is_value else len(g) for x, g in zip(vectors, groups)]
            )
            self._recent[register] = code.held(vectors, groups)

    def _store_at(self, parts: Sequence[tuple[Value, Places]]) -> None:
        code = self._code
        for address, places in parts:
            groups = code.in_order(places.size)
            code.put(address, [code.vector(places[group]) for group in groups], list(map(len, groups)))

    def _label(self, i: int) -> str:
        is_inlined = i < len(self._instructions) and self._choice.is_inlined(self._instructions[i])
        return f"%at{i}" if is_inlined else self._stop(i)

    def _stop(self, i: int) -> str:
        self._stops.add(i)
        return f"%stop{i}"

    def _switch(self, number: str, labels: Mapping[int, str]) -> None:
        *cases, (_, last) = labels.items()
        self._code.body.line(f"switch i64 {number}, label {last} [{' '.join(f'i64 {i}, label {x}' for i, x in cases)}]")

    def _stop_if(self, text: str, *operands: Value) -> None:
        """Leaves this instruction to the shim if a condition holds. It must not have changed anything yet."""
        code = self._code
        condition, after = code.force(code.instruction(text, *operands)), code.body.new_label()
        weights = '!prof !{!"branch_weights", i32 1, i32 1000}'
        code.body.line(f"br i1 {condition}, label {self._stop(self._at)}, label %{after}, {weights}")
        code.body.start_block(after)

    def _run(self, own: Instruction) -> None:
        operation = self._choice.operations.get(own.node)
        if own.action == Action.BRANCH:
            self._branch(own)
        elif own.action == Action.MOVE:
            self._store(dict(zip(own.outputs, map(self._load, own.inputs))))
        elif isinstance(operation, Kernel):
            self._kernel(own, operation)
        elif isinstance(operation, ListOperation):
            self._list(own, operation)
        else:
            (self._scatter if operation == Update.SCATTER else self._update_slice)(*own.inputs)

    def _branch(self, own: Instruction) -> None:
        code, labels = self._code, dict(enumerate(map(self._label, own.targets)))
        if own.targets[0] <= self._at:
            work = sum(self._choice.lengths.get(x.node, 2) for x in self._instructions[own.targets[0] : self._at + 1])
            slot = code.in_frame(ALLOWANCE)
            left = code.instruction(f"sub i64 {{}}, {int(work)}", code.instruction("load i64, ptr {}", slot))
            code.body.line(f"store i64 {code.force(left)}, ptr {slot.name}")
            self._stop_if("icmp slt i64 {}, 0", left)
        if not own.inputs:
            code.body.line(f"br label {labels[0]}")
            return
        test = code.force(code.scalar(self._load(own.inputs[0])[0]))
        if self._choice.forms[own.inputs[0]].dtype == "bool":
            code.body.line(f"br i1 {test}, label {labels[1]}, label {labels[0]}")
        else:
            self._switch(test, labels)

    def _kernel(self, own: Instruction, kernel: Kernel) -> None:
        code, arguments = self._code, list(map(self._load, self._choice.operands(own)))
        buffers = Unrolled(code, kernel, arguments)
        handles = dict(zip((x for x, _ in kernel.variables), own.inputs[len(kernel.inputs) :]))
        for pair in itertools.combinations(handles, 2):
            if not kernel.assigned.keys().isdisjoint(pair):
                self._stop_if("icmp eq ptr {}, {}", *(self._address(handles[x]) for x in pair))
        failures = [spelled_out(buffers[check]) for check in kernel.checks]
        for (x, _), places in zip(kernel.inputs, arguments):
            if x.known is not None and x.size:
                differs = placeholder(0, x.dtype) != placeholder(1, x.dtype)
                failures.append(code.apply(differs, [spelled_out(places), code.constant(x.known, x.dtype)]))
        for failure in failures:
            self._stop_if("freeze i1 {}", code.scalar(fold(code, "or", failure, "bool")))
        results = {register: buffers[x] for register, (x, _) in zip(own.outputs, kernel.outputs)}
        self._store({**results, **{handles[x]: buffers[value] for x, value in kernel.assigned.items()}})

    def _list(self, own: Instruction, operation: ListOperation) -> None:
        code, action, header = self._code, operation.action, self._address(own.inputs[0])
        dtype, size = self._choice.claims[own.inputs[0]].form.dtype, self._size(own.inputs[0])
        slots = [code.moved(header, "int64", word) for word in range(4)]
        words = [code.instruction(f"load {kind}, ptr {{}}", x) for kind, x in zip(("ptr", "ptr", "i64", "i64"), slots)]
        count = words[_COUNT]
        if action in (ListAction.GET, ListAction.SET):
            indices = list(map(code.scalar, spelled_out(self._load(own.inputs[1])).tolist()))
        else:
            indices = [count if action == ListAction.PUSH else code.instruction("sub i64 {}, 1", count)]
        elements = []
        for index in indices:
            element = code.moved(words[_DATA], dtype, code.instruction(f"mul i64 {{}}, {size}", index))
            flag = code.moved(words[_IS_SET], "bool", index)
            self._stop_if(f"icmp {'ugt' if operation.grows else 'uge'} i64 {{}}, {{}}", index, count)
            if action in (ListAction.GET, ListAction.POP):
                if not operation.gives_zeros:
                    self._stop_if("icmp eq i8 {}, 0", code.instruction("load i8, ptr {}", flag))
                elements.append(spelled_out(code.memory(element, dtype, size)))
                continue
            if operation.grows:
                self._stop_if("icmp uge i64 {}, {}", index, words[_CAPACITY])
                is_last = code.instruction("zext i1 {} to i64", code.instruction("icmp eq i64 {}, {}", index, count))
                longer = code.force(code.instruction("add i64 {}, {}", count, is_last))
                code.body.line(f"store i64 {longer}, ptr {slots[_COUNT].name}")
            self._store_at([(element, spelled_out(self._load(own.inputs[-1])))])
            code.body.line(f"store i8 1, ptr {code.force(flag)}")
        if elements:
            self._store({own.outputs[-1]: np.concatenate(elements)})
        if action == ListAction.POP:
            code.body.line(f"store i64 {indices[0].name}, ptr {slots[_COUNT].name}")

    def _start(self, whole: int, indices: Sequence[Value]) -> Value:
        """The address of the first element at these `indices` of the leading axes."""
        code, shape, dtype = self._code, self._shape(whole), self._choice.forms[whole].dtype
        steps = (code.instruction(f"mul i64 {{}}, {int(np.prod(shape[i + 1 :]))}", x) for i, x in enumerate(indices))
        return functools.reduce(lambda address, step: code.moved(address, dtype, step), steps, self._address(whole))

    def _scatter(self, whole: int, indices: int, part: int) -> None:
        places = spelled_out(self._load(indices)).reshape(self._shape(indices)).tolist()
        rows = [list(map(self._code.scalar, row)) for row in places]
        for row in rows:
            for index, size in zip(row, self._shape(whole)):
                self._stop_if(f"icmp uge i64 {{}}, {size}", index)
        parts = spelled_out(self._load(part)).reshape(len(rows), -1)
        self._store_at([(self._start(whole, row), own) for row, own in zip(rows, parts)])

    def _update_slice(self, whole: int, part: int, indices: int) -> None:
        """A part that would stick out is moved back inside."""
        code, shape, block = self._code, self._shape(whole), self._shape(part)
        starts = []
        for place, size, length in zip(spelled_out(self._load(indices)).tolist(), shape, block):
            index = code.least(code.force(code.scalar(place)), str(size - length))
            starts.append(
                Value(functools.partial(code.body.call, "i64", "llvm.smax.i64", ("i64", index), ("i64", "0")))
            )
        start, dtype = self._start(whole, starts), self._choice.forms[whole].dtype
        offsets = np.ravel_multi_index(tuple(np.indices(block)), shape)[..., 0].reshape(-1).tolist()
        rows = spelled_out(self._load(part)).reshape(len(offsets), -1)
        self._store_at([(code.moved(start, dtype, offset), row) for offset, row in zip(offsets, rows)])
