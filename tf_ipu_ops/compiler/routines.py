"""Assembles a routine, and finds where each of its registers is needed for the last time."""

from __future__ import annotations

from typing import Callable, Container, Iterable, Iterator, NamedTuple, Optional, Sequence, Tuple

from tf_ipu_ops.compiler.plan_format import Action, Instruction, Routine
from tf_ipu_ops.ir.sizes import Dim


class Form(NamedTuple):
    """What a register is expected to hold."""

    dtype: str
    shape: Optional[Tuple[Dim, ...]]  # noqa: UP006, UP045  Evaluated on Python 3.8.


def moving(inputs: Sequence[int], outputs: Sequence[int]) -> list[Instruction]:
    pairs = [pair for pair in zip(inputs, outputs) if pair[0] != pair[1]]
    return [_instruction(Action.MOVE, -1, *zip(*pairs))] if pairs else []


def _instruction(action: Action, node: int, inputs: Iterable[int], outputs: Iterable[int]) -> Instruction:
    return Instruction(action, node, list(inputs), [], list(outputs), [], [], -1, [])


class Assembler:
    def __init__(self, inputs: Sequence[Form]) -> None:
        self.forms, self._inputs = list(inputs), len(inputs)
        self.instructions: list[Instruction] = []
        self.results: list[int] = []

    @property
    def here(self) -> int:
        """The place of the next instruction."""
        return len(self.instructions)

    def register(self, form: Form) -> int:
        self.forms.append(form)
        return len(self.forms) - 1

    def run(self, node: int, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        self.instructions.append(_instruction(Action.RUN, node, inputs, outputs))

    def move(self, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        self.instructions += moving(inputs, outputs)

    def branch(self, test: int | None = None) -> list[int]:
        """Returns its targets, for the caller to fill in."""
        self.instructions.append(_instruction(Action.BRANCH, -1, [] if test is None else [test], ()))
        return self.instructions[-1].targets

    def rewrite(self, replace: Callable[[Instruction], Sequence[Instruction]]) -> None:
        """Puts any number of instructions in place of each."""
        earlier, self.instructions, starts = self.instructions, [], [0]
        for own in earlier:
            self.instructions += replace(own)
            starts.append(self.here)
        for own in self.instructions:
            own.targets[:] = [starts[target] for target in own.targets]

    def successors(self, i: int) -> list[int]:
        return self.instructions[i].targets or [i + 1]

    def liveness(self) -> tuple[list[int], list[int]]:
        """The masks of the registers that are needed before each instruction and the end, and after each."""
        instructions = self.instructions
        reads, writes = [mask(own.inputs) for own in instructions], [mask(own.outputs) for own in instructions]
        needed, needed_after = [0] * self.here + [mask(self.results)], [0] * self.here
        earlier: list[int] = []
        while needed != earlier:
            earlier = list(needed)
            for i in reversed(range(self.here)):
                for successor in self.successors(i):
                    needed_after[i] |= needed[successor]
                needed[i] = reads[i] | needed_after[i] & ~writes[i]
        return needed, needed_after

    def share_registers(self, updating: Container[int]) -> None:
        """Gives one register to both ends of a move, unless they are needed at once.

        The same goes for the first operand and the first result of the nodes that are `updating` it.
        """
        arguments = mask(range(self._inputs))
        clashes = [arguments * (register < self._inputs) for register in range(len(self.forms))]
        pairs: list[tuple[int, int]] = []
        for own, needed_after in zip(self.instructions, self.liveness()[1]):
            is_move, is_update = own.action == Action.MOVE, own.node in updating
            for i, output in enumerate(own.outputs):
                operands = () if is_move else own.inputs[is_update and i == 0 :]
                clashes[output] |= needed_after | mask((*own.outputs, *operands))
            if is_update:
                pairs.insert(0, (own.inputs[0], own.outputs[0]))
            pairs += zip(own.inputs, own.outputs) if is_move else ()
        names, sharers = list(range(len(clashes))), [1 << register for register in range(len(clashes))]
        for pair in pairs:
            a, b = sorted(names[register] for register in pair)
            if a != b and self.forms[a] == self.forms[b] and not (clashes[a] & sharers[b] or clashes[b] & sharers[a]):
                clashes[a] |= clashes[b]
                sharers[a] |= sharers[b]
                for register in members(sharers[b]):
                    names[register] = a

        def renamed(own: Instruction) -> list[Instruction]:
            inputs, outputs = ([names[register] for register in side] for side in (own.inputs, own.outputs))
            return (
                moving(inputs, outputs) if own.action == Action.MOVE else [own._replace(inputs=inputs, outputs=outputs)]
            )

        self.rewrite(renamed)
        self.results = [names[register] for register in self.results]

    def finish(self) -> Routine:
        """A tensor is let go as early as can be, so that its last reader may overwrite it."""
        needed, needed_after = self.liveness()
        held = [mask(range(self._inputs))] + [0] * self.here
        for i, own in enumerate(self.instructions):
            kept = -1 if own.action == Action.BRANCH else needed_after[i] & ~mask(own.outputs)
            own.takes.extend(int(own.inputs.count(x) == 1 and not kept >> x & 1) for x in own.inputs)
            for successor in self.successors(i):
                held[successor] |= needed[i] & ~taken(own) | mask(own.outputs)
        for i, own in enumerate(self.instructions):
            own.release.extend(members(held[i] & ~needed[i]))
        return Routine(len(self.forms), self.instructions, self.results, [], [], 0, 0, 0)


def taken(instruction: Instruction) -> int:
    return mask(x for x, takes in zip(instruction.inputs, instruction.takes) if takes)


def mask(registers: Iterable[int]) -> int:
    return sum(1 << register for register in set(registers))


def members(registers: int) -> Iterator[int]:
    while registers:
        yield (registers & -registers).bit_length() - 1
        registers &= registers - 1
