"""Schedules as text: waves of phases, each with how its rows are cut and the stages that a block passes through."""

from __future__ import annotations

from typing import Callable, Sequence

from tf_ipu_ops.compiler.schedule import Schedule
from tf_ipu_ops.compiler.schedule.blocks import BlockedPhase
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.kernel import Buffer, Kernel, Tensor
from tf_ipu_ops.ir.printer import Printer, indented, loop_name
from tf_ipu_ops.ir.sizes import Dim

_LEGEND = (
    "Waves run in turn, and the phases of one wave at once. Threads claim a phase's chunks, and take",
    "each block of rows through all of its stages while the block is in cache.",
)
_ESTIMATES = f"A number after ~ is worked out for each call. It is shown for open sizes of {sizes.TYPICAL}."


def text(kernel: Kernel, schedules: Sequence[Schedule]) -> str:
    """The kernel's stages as they were written, and then each schedule. A buffer has one name throughout."""
    printer = _SchedulePrinter(kernel)
    lines = ["Stages:", *indented(printer.kernel(kernel))]
    for number, own in enumerate(schedules):
        first = " for many small examples" if own.room is None else " for little work"
        use = "" if len(schedules) == 1 else first if number < len(schedules) - 1 else " for other sizes"
        lines += ["", f"Schedule{use}:", *indented(printer.schedule(own))]
    return "\n".join([*lines, "", *_LEGEND, *[_ESTIMATES] * printer.has_estimates])


def showing(kernel: Kernel, write: Callable[[str], object] = print) -> Callable[[str, Kernel], None]:
    """A `watch` for `compile` that shows the program after each step that changed it."""
    printer, shown = Printer(kernel), [""]

    def watch(step: str, program: Kernel) -> None:
        shown.append("\n".join(indented(printer.kernel(program))))
        write(f"After {step}: no change" if shown[-1] == shown.pop(0) else f"After {step}:\n{shown[-1]}")

    return watch


class _SchedulePrinter(Printer):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.has_estimates = False
        self._is_brief = False

    def size(self, dim: Dim) -> str:
        if not self._is_brief or all(name in self.aliases or not name.operands for name in sizes.symbols([dim])):
            return super().size(dim)
        self.has_estimates = True
        return f"~{sizes.estimate(dim)}"

    def count(self, dim: Dim, noun: str) -> str:
        return f"{self.size(dim)} {noun}{'s' * (dim != 1)}"

    def schedule(self, schedule: Schedule) -> list[str]:
        self._is_brief = True
        lines = []
        for buffer, recipe in schedule.prepared.items():
            self.name(buffer, "packed")
            sources = ", ".join(self.name(tensor.buffer) for tensor in recipe.inputs)
            lines.append(f"prepare {self.declaration(Tensor(buffer, None))}, again only after a change to {sources}:")
            lines += indented(self.stages(recipe.stages, {buffer}))
        declared: set[Buffer] = set()
        numbers = {phase: number for number, phase in enumerate(schedule.phases)}
        for number, wave in enumerate(schedule.waves):
            lines.append(f"wave {number}:")
            for phase in wave:
                lines += indented([f"phase {numbers[phase]}:", *indented(self._phase(phase, declared))])
        return lines

    def _phase(self, phase: BlockedPhase, declared: set[Buffer]) -> list[str]:
        grid = ", ".join(f"{loop_name(i)} < {self.size(size)}" for i, size in enumerate(phase.grid))
        chunks, block = self.count(phase.chunks, "chunk"), self.count(phase.block, "row")
        if phase.columns != 1:
            lines = [f"rows: {grid or 1}, in {self.count(phase.slabs, 'slab')}"]
            lines.append(f"columns: {self.size(phase.columns)}, in panels of {phase.panel}")
            lines.append(f"pieces: each slab by each panel, in {chunks}")
        else:
            lines = [f"rows: {grid}, in {chunks} and blocks of {block}" if grid else "rows: 1"]
        for buffer in phase.pitches:
            lines.append(f"partial results: {self.name(buffer, 'partial')} has one for each chunk")
        for buffer, size in phase.scratch.items():
            declared.add(buffer)
            lines.append(f"scratch: only {self.count(size, 'byte')} of {self.name(buffer)} exist, in each thread")
        for reach in {step.shortened.reach.buffer: None for step in phase.steps if step.shortened}:
            lines.append(f"masked columns: a block's scores end at the largest of its {self.name(reach)}")
        if phase.prologue:
            stages = self.stages((step.stage for step in phase.prologue), declared)
            lines += [f"at the start of each {'piece' if phase.columns != 1 else 'chunk'}:", *indented(stages)]
        return lines + self.stages((step.stage for step in phase.steps), declared)
