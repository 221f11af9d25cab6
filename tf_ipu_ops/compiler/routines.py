"""Assembles a routine, and finds where each of its registers is needed for the last time."""

from __future__ import annotations

from typing import Iterable, Iterator, Sequence

from tf_ipu_ops.compiler.plan_format import Action, Instruction, Routine


class Assembler:
    def __init__(self, inputs: int) -> None:
        self._inputs = self._registers = inputs
        self._instructions: list[Instruction] = []

    @property
    def here(self) -> int:
        """The place of the next instruction."""
        return len(self._instructions)

    def register(self) -> int:
        self._registers += 1
        return self._registers - 1

    def run(self, node: int, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        self._instructions.append(Instruction(Action.RUN, node, list(inputs), [], list(outputs), [], []))

    def move(self, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        if inputs:
            self._instructions.append(Instruction(Action.MOVE, -1, list(inputs), [], list(outputs), [], []))

    def branch(self, test: int | None = None) -> list[int]:
        """Returns its targets, for the caller to fill in."""
        self._instructions.append(Instruction(Action.BRANCH, -1, [] if test is None else [test], [], [], [], []))
        return self._instructions[-1].targets

    def finish(self, results: Sequence[int]) -> Routine:
        """A tensor is let go as early as can be, so that its last reader may overwrite it."""
        instructions = self._instructions
        successors = [own.targets or [i + 1] for i, own in enumerate(instructions)]
        reads, writes = [_mask(own.inputs) for own in instructions], [_mask(own.outputs) for own in instructions]
        needed = [0] * len(instructions) + [_mask(results)]
        needed_after = [0] * len(instructions)
        earlier: list[int] = []
        while needed != earlier:
            earlier = list(needed)
            for i in reversed(range(len(instructions))):
                for successor in successors[i]:
                    needed_after[i] |= needed[successor]
                needed[i] = reads[i] | needed_after[i] & ~writes[i]

        held = [_mask(range(self._inputs))] + [0] * len(instructions)
        for i, own in enumerate(instructions):
            kept = -1 if own.action == Action.BRANCH else needed_after[i] & ~writes[i]
            own.takes.extend(int(own.inputs.count(x) == 1 and not kept >> x & 1) for x in own.inputs)
            taken = _mask(x for x, takes in zip(own.inputs, own.takes) if takes)
            for successor in successors[i]:
                held[successor] |= needed[i] & ~taken | writes[i]
        for i, own in enumerate(instructions):
            own.release.extend(_members(held[i] & ~needed[i]))
        return Routine(self._registers, instructions, list(results))


def _mask(registers: Iterable[int]) -> int:
    return sum(1 << register for register in set(registers))


def _members(mask: int) -> Iterator[int]:
    while mask:
        yield (mask & -mask).bit_length() - 1
        mask &= mask - 1
