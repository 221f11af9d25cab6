"""The tensor compiler: from a kernel and a description of the machine to a plan and its machine code."""

from __future__ import annotations

from tf_ipu_ops.compiler import schedule
from tf_ipu_ops.compiler.costs import Costs
from tf_ipu_ops.compiler.machine import Machine
from tf_ipu_ops.compiler.program import Program
from tf_ipu_ops.ir.kernel import Kernel

__all__ = ["Machine", "Program", "compile"]


def compile(kernel: Kernel, machine: Machine) -> Program:
    """Schedules `kernel` for many small examples, and again for any size if its sizes may turn out otherwise."""
    schedules = [schedule.schedule(kernel, Costs.for_small_examples(machine))]
    if schedules[0].conditions:
        schedules.append(schedule.schedule(kernel, Costs.for_any_size(machine)))
    return Program(kernel, machine, schedules)
