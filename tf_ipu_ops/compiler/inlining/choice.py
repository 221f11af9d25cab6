"""Chooses the instructions that become machine code, and how that code finds each register."""

from __future__ import annotations

import math
from typing import Container, Mapping, NamedTuple, Sequence

from tf_ipu_ops.compiler.inlining import kernels
from tf_ipu_ops.compiler.inlining.operations import ListAction, ListOperation, Operation, Update
from tf_ipu_ops.compiler.machine import Machine
from tf_ipu_ops.compiler.plan_format import Action, Holding, Instruction
from tf_ipu_ops.compiler.routines import Assembler, Form, moving
from tf_ipu_ops.ir import dtypes, sizes
from tf_ipu_ops.ir.kernel import Kernel

_LONGEST_KERNEL, _LONGEST_CODE = 2500, 8000
"""In instructions. A longer kernel takes far longer to run than to start, and is slow to compile."""
MOST_ELEMENTS = 1024
_MOST_LISTED_ELEMENTS = 256
_MOST_COPIED_ELEMENTS = 64
"""A tensor that is only moved about is worth copying into the frame up to this size."""
_MOST_RUNS = 16


class Claim(NamedTuple):
    """A list's form is that of its elements, and a variable's that of its value."""

    holding: Holding
    form: Form


class Choice:
    """It splits each move in two: one of tensors, and one within the frame."""

    def __init__(
        self, routine: Assembler, operations: Mapping[int, Operation], packing: Container[int], machine: Machine
    ) -> None:
        self.forms, self.operations = routine.forms, operations
        self.claims: dict[int, Claim] = {}
        self.lengths: dict[int, float] = {}
        """For each node that is inlined, about how many instructions it comes to."""
        runs = [own for own in routine.instructions if own.action == Action.RUN]
        self._unpacked = {register for own in runs if own.node not in packing for register in own.inputs}
        lengths = {own.node: self._length(own, machine) for own in runs if own.node in operations}
        room = float(_LONGEST_CODE)
        for own in sorted((own for own in runs if own.node in lengths), key=lambda own: lengths[own.node]):
            if lengths[own.node] <= min(room, _LONGEST_KERNEL) and self._claim(self._needs(own)):
                self.lengths[own.node] = lengths[own.node]
                room -= lengths[own.node]
        self._follow_moves([own for own in routine.instructions if own.action == Action.MOVE])
        routine.rewrite(self._parted)
        for own in filter(self.is_inlined, routine.instructions):
            for register in self.operands(own):
                self.claims.setdefault(register, Claim(Holding.ADDRESS, self.forms[register]))

    def is_inlined(self, own: Instruction) -> bool:
        if own.action == Action.BRANCH:
            return all(self.forms[test].shape == () for test in own.inputs)
        if own.action == Action.MOVE:
            return all(map(self._is_in_frame, own.inputs, own.outputs))
        return own.node in self.lengths

    def operands(self, own: Instruction) -> Sequence[int]:
        """The inputs that its code reads."""
        operation = self.operations.get(own.node)
        if isinstance(operation, Kernel):
            return own.inputs[: len(operation.inputs) + len(operation.variables)]
        if isinstance(operation, ListOperation) and operation.action in (ListAction.GET, ListAction.POP):
            return own.inputs[:-1]
        return own.inputs

    def changed(self, own: Instruction) -> list[int]:
        kernel = self.operations.get(own.node)
        if not isinstance(kernel, Kernel):
            return own.outputs
        handles = zip(own.inputs[len(kernel.inputs) :], kernel.variables)
        return [*own.outputs, *(register for register, (x, _) in handles if x in kernel.assigned)]

    def _length(self, own: Instruction, machine: Machine) -> float:
        operation = self.operations[own.node]
        work = kernels.instructions(operation, machine) if isinstance(operation, Kernel) else 0
        moved = own.inputs[1:] if isinstance(operation, Update) else own.outputs
        return 4 + work + sum(2 * _size(self.forms[x]) / machine.lanes("float32") for x in moved)

    def _needs(self, own: Instruction) -> list[tuple[int, Claim]] | None:
        """The claims on registers that it changes or that hold no plain tensor. None if it cannot be inlined."""
        operation, forms = self.operations[own.node], self.forms
        if isinstance(operation, Kernel):
            return self._needs_of_kernel(own, operation)
        if not all(_size(forms[x]) for x in self.operands(own)[1:]):
            return None
        is_in_place = own.inputs[0] == own.outputs[0]
        if isinstance(operation, Update):
            fits = is_in_place and _size(forms[own.inputs[0]]) and _fits(operation, *(forms[x] for x in own.inputs))
            return [(own.inputs[0], Claim(Holding.ADDRESS, forms[own.inputs[0]]))] if fits else None
        is_read = operation.action in (ListAction.GET, ListAction.POP)
        item = own.outputs[-1] if is_read else own.inputs[-1]
        element, index = forms[item], forms[own.inputs[1]].shape
        if operation.action == ListAction.GET and index and element.shape and element.shape[:1] == index:
            element, index = (
                element._replace(shape=element.shape[1:]),
                () if sizes.at_least(_MOST_RUNS, index[0]) else index,
            )
        if (
            own.inputs[0] in self._unpacked
            or not (is_in_place or operation.action == ListAction.GET)
            or not 0 < _size(forms[item]) <= _MOST_LISTED_ELEMENTS
            or (operation.action in (ListAction.GET, ListAction.SET) and index != ())
        ):
            return None
        return [(own.inputs[0], Claim(Holding.LIST, element)), *[(item, Claim(Holding.VALUE, forms[item]))] * is_read]

    def _needs_of_kernel(self, own: Instruction, kernel: Kernel) -> list[tuple[int, Claim]] | None:
        inputs, variables, outputs = (
            [Form(x.dtype, shape) for x, shape in tensors]
            for tensors in (kernel.inputs, kernel.variables, kernel.outputs)
        )
        plain = (*zip(own.inputs, inputs), *zip(own.outputs, outputs))
        made = (*(x for x, _ in kernel.outputs), *kernel.assigned)
        if any(self.forms[x] != form for x, form in plain) or not all(map(_size, outputs)):
            return None
        if any(x.size > MOST_ELEMENTS for x in made):  # type: ignore[operator]
            return None
        return [
            *((x, Claim(Holding.VARIABLE, form)) for x, form in zip(own.inputs[len(inputs) :], variables)),
            *((x, Claim(Holding.VALUE, form)) for x, form in zip(own.outputs, outputs)),
        ]

    def _claim(self, claims: Sequence[tuple[int, Claim]] | None) -> bool:
        if claims is None or any(self.claims.get(register, claim) != claim for register, claim in claims):
            return False
        self.claims.update(claims)
        return True

    def _holds_value(self, register: int) -> bool:
        return register in self.claims and self.claims[register].holding == Holding.VALUE

    def _is_in_frame(self, source: int, target: int) -> bool:
        form = self.forms[source]
        return self._holds_value(target) and form == self.forms[target] and bool(_size(form))

    def _follow_moves(self, moves: Sequence[Instruction]) -> None:
        pairs = [pair for own in moves for pair in zip(own.inputs, own.outputs)]
        count = -1
        while count < len(self.claims):
            count = len(self.claims)
            for source, target in pairs:
                form = self.forms[source]
                if form == self.forms[target] and (
                    self._holds_value(source) or 0 < _size(form) <= _MOST_COPIED_ELEMENTS
                ):
                    self.claims.setdefault(target, Claim(Holding.VALUE, form))

    def _parted(self, own: Instruction) -> list[Instruction]:
        if own.action != Action.MOVE:
            return [own]
        inside = list(map(self._is_in_frame, own.inputs, own.outputs))
        first, second = (
            [[x for x, where in zip(side, inside) if where == wanted] for side in (own.inputs, own.outputs)]
            for wanted in (False, True)
        )
        return [*moving(*first), *moving(*second)] if set(first[1]).isdisjoint(second[0]) else [own]


def _size(form: Form) -> int:
    """0 unless code can be generated for it."""
    size = 0 if form.shape is None or form.dtype not in dtypes.ALL else sizes.product(form.shape)
    return size if isinstance(size, int) else 0


def _fits(update: Update, whole: Form, *others: Form) -> bool:
    """Whether TensorFlow would accept these shapes, and the part is a few short runs of elements."""
    indices, part = others if update == Update.SCATTER else others[::-1]
    shape, places, piece = (tuple(map(sizes.estimate, form.shape or ())) for form in (whole, indices, part))
    if indices.dtype not in ("int32", "int64") or _size(part) > MOST_ELEMENTS:
        return False
    if update == Update.SCATTER:
        is_matrix = len(places) == 2 and places[0] <= _MOST_RUNS and places[1] <= min(len(shape), 7)
        return is_matrix and piece == (places[0], *shape[places[1] :])
    is_block = places == (len(shape),) == (len(piece),) and all(map(int.__le__, piece, shape))
    return is_block and math.prod(piece[:-1]) <= _MOST_RUNS
