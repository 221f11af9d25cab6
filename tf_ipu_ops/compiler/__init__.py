"""The tensor compiler: from a kernel and a description of the machine to a plan and its machine code."""

from __future__ import annotations

from tf_ipu_ops.compiler import schedule
from tf_ipu_ops.compiler.costs import Costs
from tf_ipu_ops.compiler.jit import mapped
from tf_ipu_ops.compiler.machine import Machine, host
from tf_ipu_ops.compiler.plan_format import flatten, header
from tf_ipu_ops.compiler.printer import showing
from tf_ipu_ops.compiler.program import Program
from tf_ipu_ops.compiler.schedule.memory import Memory
from tf_ipu_ops.compiler.schedule.steps import Watch
from tf_ipu_ops.compiler.target import UnsupportedTargetError
from tf_ipu_ops.ir.kernel import Kernel

__all__ = [
    "Machine",
    "Memory",
    "Program",
    "UnsupportedTargetError",
    "compile",
    "flatten",
    "header",
    "host",
    "mapped",
    "showing",
]


def compile(kernel: Kernel, machine: Machine, watch: Watch = None) -> Program:
    """Schedules `kernel` for many small examples, and again for any size if its sizes may turn out otherwise.

    With `watch=showing(kernel)`, it prints the program after each step.
    """
    schedules = [schedule.schedule(kernel, Costs.for_small_examples(machine), watch)]
    if schedules[0].conditions:
        schedules.append(schedule.schedule(kernel, Costs.for_any_size(machine), watch))
    return Program(kernel, machine, schedules)
