"""Turns all that is small in a routine into one function: kernels, branches, moves, and uses of lists and caches.

The function keeps registers in a *frame* of memory, in the order of lanes that suits it. It is a shortcut: the shim
enters it if the registers have the forms that were expected, and itself runs any instruction at which it stops.
"""

from __future__ import annotations

from typing import Callable, Container, Mapping, NamedTuple

import numpy as np

from tf_ipu_ops.compiler import jit
from tf_ipu_ops.compiler.inlining import cutting
from tf_ipu_ops.compiler.inlining.choice import Choice
from tf_ipu_ops.compiler.inlining.code import Code
from tf_ipu_ops.compiler.inlining.operations import ListAction, ListOperation, Operation
from tf_ipu_ops.compiler.inlining.vectors import Groups
from tf_ipu_ops.compiler.machine import Machine
from tf_ipu_ops.compiler.plan_format import Action, Cell, Entry, Holding, Routine
from tf_ipu_ops.compiler.routines import Assembler, mask, members, taken
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.kernel import Kernel


class Inlined(NamedTuple):
    routine: Routine
    nodes: Container[int] = ()
    """Those that the function runs."""
    image: bytes = b""
    source: str = ""


def inline(
    assembler: Assembler,
    operations: Mapping[int, Operation],
    packing: Container[int],
    machine: Machine,
    dtype_number: Callable[[str], int],
) -> Inlined:
    """`operations` are by node. The shim runs the nodes `packing` without unpacking their lists."""
    assembler.share_registers({node for node, operation in operations.items() if _is_update(operation)})
    choice = Choice(assembler, operations, packing, machine)
    cut = None if _is_whole(assembler, choice) else cutting.cut(assembler, operations, machine)
    if cut and _is_whole(cut.routine, smaller := Choice(cut.routine, cut.operations, packing, machine)):
        assembler, choice = cut.routine, smaller
    else:
        cut = None
    routine = assembler.finish()
    if not choice.lengths:
        return Inlined(routine)
    entries = _entries(assembler, choice)
    rehearsal = Code(routine.instructions, choice, entries, None, machine)
    rehearsal.write()
    carried = {x: groups for x, groups in rehearsal.wanted.items() if not _are_same(groups, rehearsal.layouts[x])}
    code = Code(routine.instructions, choice, entries, carried, machine)
    source = code.write()

    cells = [Cell(Holding.ADDRESS, 0, 0, [], 0, [])] * routine.registers
    for register, (holding, (dtype, shape)) in choice.claims.items():
        positions = code.positions(register).tolist() if holding == Holding.VALUE else []
        positions *= positions != list(range(len(positions)))
        is_cut, lengths = bool(cut and register in cut.registers), list(map(sizes.estimate, shape or ()))
        cells[register] = Cell(holding, is_cut, dtype_number(dtype), lengths, code.offset(register), positions)
    numbers = {start: number for number, start in enumerate(entries)}
    instructions = [
        own._replace(entry=numbers.get(i, -1), stale=list(members(stale)))
        for i, (own, stale) in enumerate(zip(routine.instructions, _stale(assembler, choice)))
    ]
    routine = routine._replace(instructions=instructions, cells=cells, entries=[*entries.values()])
    routine = routine._replace(frame_bytes=code.frame_bytes, rows=cut.rows if cut else 0, chunk=cut.chunk if cut else 0)
    return Inlined(routine, choice.lengths, jit.pieces([source], machine.target)[0], source)


def _is_whole(routine: Assembler, choice: Choice) -> bool:
    return all(map(choice.is_inlined, routine.instructions))


def _is_update(operation: Operation) -> bool:
    return (
        operation.action != ListAction.GET
        if isinstance(operation, ListOperation)
        else not isinstance(operation, Kernel)
    )


def _are_same(a: Groups, b: Groups) -> bool:
    return len(a) == len(b) and all(map(np.array_equal, a, b))


def _entries(assembler: Assembler, choice: Choice) -> dict[int, Entry]:
    """Where the function is entered: at each loop's start, and after all that the shim may run without an error."""
    instructions, needed = assembler.instructions, assembler.liveness()[0]
    inlined = {i for i, own in enumerate(instructions) if choice.is_inlined(own)}
    starts = {0}
    for i, own in enumerate(instructions):
        is_for_shim = i not in inlined or isinstance(choice.operations.get(own.node), ListOperation)
        starts.update(successor for successor in assembler.successors(i) if is_for_shim or successor <= i)
    entries = {}
    for start in sorted(starts & inlined):
        reached, pending = {start}, [start]
        while pending:
            fresh = inlined.intersection(assembler.successors(pending.pop())) - reached
            reached |= fresh
            pending += fresh
        stretch = [instructions[i] for i in reached]
        if any(own.action != Action.BRANCH for own in stretch):
            changed = mask(x for own in stretch for x in choice.changed(own))
            used = needed[start] & (changed | mask(x for own in stretch for x in choice.operands(own)))
            entries[start] = Entry(list(members(used)), list(members(changed)))
    return entries


def _stale(assembler: Assembler, choice: Choice) -> list[int]:
    """For each instruction, the tensors that the shim would have let go, had it run those before."""
    values = mask(register for register, claim in choice.claims.items() if claim.holding == Holding.VALUE)
    dropped, needed = [0] * (assembler.here + 1), assembler.liveness()[0]
    earlier: list[int] = []
    while dropped != earlier:
        earlier = list(dropped)
        for i, own in enumerate(assembler.instructions):
            for successor in assembler.successors(i) if choice.is_inlined(own) else ():
                dropped[successor] |= (dropped[i] | taken(own) | mask(own.release)) & ~values & ~needed[successor]
    return dropped
