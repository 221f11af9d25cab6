"""The tensor compiler: from a kernel and a description of the machine to a plan and its machine code."""

from __future__ import annotations

from tf_ipu_ops.compiler import repetition, schedule
from tf_ipu_ops.compiler.costs import Costs
from tf_ipu_ops.compiler.inlining import inline
from tf_ipu_ops.compiler.inlining.operations import Advance, BoxMuller, ListAction, ListOperation, Operation, Update
from tf_ipu_ops.compiler.jit import mapped
from tf_ipu_ops.compiler.machine import Machine, host
from tf_ipu_ops.compiler.plan_format import Routine, flatten, header
from tf_ipu_ops.compiler.printer import showing
from tf_ipu_ops.compiler.program import Program
from tf_ipu_ops.compiler.routines import Assembler, Form
from tf_ipu_ops.compiler.schedule.memory import Memory
from tf_ipu_ops.compiler.schedule.steps import Watch
from tf_ipu_ops.compiler.target import UnsupportedTargetError
from tf_ipu_ops.ir.kernel import Kernel

__all__ = [
    "Advance",
    "Assembler",
    "BoxMuller",
    "Form",
    "ListAction",
    "ListOperation",
    "Machine",
    "Memory",
    "Operation",
    "Program",
    "Routine",
    "UnsupportedTargetError",
    "Update",
    "compile",
    "flatten",
    "header",
    "host",
    "inline",
    "mapped",
    "showing",
]


def compile(kernel: Kernel, machine: Machine, watch: Watch = None, in_loop: bool = False) -> Program:
    """Schedules `kernel` for many small examples, and again for any size if its sizes may turn out otherwise.

    With `watch=showing(kernel)`, it prints the program after each step. A kernel `in_loop` is scheduled for one
    thread where it is small.
    """
    alone = repetition.schedule_alone(kernel, machine, watch) if in_loop else []
    if alone and not alone[0].conditions:
        return Program(kernel, machine, alone)
    schedules = [schedule.schedule(kernel, Costs.for_small_examples(machine), watch)]
    if schedules[0].conditions:
        schedules.append(schedule.schedule(kernel, Costs.for_any_size(machine), watch))
    return Program(kernel, machine, [*alone, *schedules])
