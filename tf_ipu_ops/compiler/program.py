"""A scheduled kernel, and the plan and the machine code that it comes to."""

from __future__ import annotations

import dataclasses
from typing import Callable, Iterable, NamedTuple, Sequence

from tf_ipu_ops.compiler import jit, linker, planning, printer
from tf_ipu_ops.compiler.machine import Machine
from tf_ipu_ops.compiler.plan_format import PlanRecord
from tf_ipu_ops.compiler.schedule import Schedule
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.kernel import Buffer, Contraction, Kernel


class Plan(NamedTuple):
    record: PlanRecord
    image: bytes
    """The code and the constants, to be mapped at the start of a page."""
    sources: tuple[str, ...]
    """The LLVM IR of each function."""


@dataclasses.dataclass(eq=False)
class Program:
    kernel: Kernel
    machine: Machine
    schedules: list[Schedule]
    """The first that suits a call's sizes runs."""
    overwritten: list[Buffer] = dataclasses.field(default_factory=list)
    """The inputs whose memory a result may take, the most valuable first. The caller chooses them."""

    @property
    def packed_bytes(self) -> int:
        """Of what is kept from call to call."""
        return max(sum(sizes.estimate(buffer.bytes) for buffer in own.prepared) for own in self.schedules)

    @property
    def narrowed(self) -> dict[str, str]:
        """The nodes whose products have given up bits, and for what."""
        stages = (step.stage for own in self.schedules for phase in own.phases for step in phase.steps)
        products = (stage for stage in stages if isinstance(stage, Contraction) and stage.packed)
        return {stage.origin: str(stage.packed) for stage in products if stage.origin in self.kernel.precisions}

    def text(self) -> str:
        """Its stages and its schedules, for people to read."""
        return printer.text(self.kernel, self.schedules)

    @property
    def checked(self) -> list[str]:
        """The nodes whose values can make it refuse its arguments."""
        steps = (
            (own, step.stage) for own in self.schedules if own.checks for phase in own.phases for step in phase.steps
        )
        return list(
            {stage.origin: None for own, stage in steps if any(write.buffer in own.checks for write in stage.writes)}
        )

    @staticmethod
    def link(programs: Sequence[Program], dtype_number: Callable[[str], int]) -> list[Plan]:
        """The plans of programs for one machine. Their code is compiled together, on all cores."""
        drafts = [planning.Draft(p.kernel, p.machine, p.schedules, p.overwritten, dtype_number) for p in programs]
        texts = list(dict.fromkeys(text for draft in drafts for text in draft.functions))
        pieces = dict(zip(texts, jit.pieces(texts, programs[0].machine.target))) if programs else {}
        return [_linked(draft, map(pieces.__getitem__, draft.functions)) for draft in drafts]


def _linked(draft: planning.Draft, pieces: Iterable[bytes]) -> Plan:
    image, starts = bytearray(draft.constants), []
    for piece in pieces:
        image += bytes(-len(image) % linker.alignment(draft.machine.target.triple))
        starts.append(len(image))
        image += piece
    return Plan(draft.record._replace(functions=starts), bytes(image), tuple(draft.functions))
