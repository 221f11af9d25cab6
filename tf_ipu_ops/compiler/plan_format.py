"""The layouts of plans and routines, which tell the shim how to run a kernel and a loop. Its structs come from here."""

# ruff: noqa: UP006  These annotations are evaluated, also on Python 3.8.
from __future__ import annotations

import enum
import typing
from typing import Any, Iterator, List, NamedTuple

GRID_RANK = 4


class Term(NamedTuple):
    coefficient: int
    symbols: List[int]


class Size(NamedTuple):
    """A polynomial in the symbols, which are numbered in the order of their definitions."""

    constant: int
    terms: List[Term]


class Rule(enum.IntEnum):
    """AXIS and VALUE are axis or element `b` of argument `a`, and ELEMENTS is how many it has."""

    AXIS, VALUE, ELEMENTS, EXTENT, QUOTIENT, MIN, MAX = range(7)


class Definition(NamedTuple):
    rule: Rule
    a: Size
    b: Size


class Signature(NamedTuple):
    """What an argument must be. If `flat`, `shape` holds only the number of its elements."""

    dtype: int
    flat: int
    shape: List[Size]
    values: List[Size]


class Place(enum.IntEnum):
    ARGUMENT, CONSTANT, ARENA, ALLOCATED, POSITION, PREPARED = range(6)


class Slot(NamedTuple):
    """A buffer. `source` is the number of its argument or preparation, its offset in the image or the arena, or the
    slot that an allocated one may overwrite."""

    place: Place
    dtype: int
    size: Size
    source: int


class Operand(NamedTuple):
    """An address in a slot, or in scratch buffer `~slot`, with a stride for the slab, the panel and each grid axis."""

    slot: int
    offset: Size
    strides: List[Size]


class Step(NamedTuple):
    """A call of one of the functions: `void stage(char **operands, int64 *parameters, int64 rows, int64 columns)`."""

    function: int
    operands: List[Operand]
    parameters: List[Size]


class Phase(NamedTuple):
    """The grid's rows are cut into `slabs` of whole `unit`s, and the `columns` into panels. Threads claim `chunks` of
    those pieces. On each piece they run the `prologue` once, and the `steps` for each `block` of rows."""

    grid: List[Size]
    unit: Size
    block: Size
    slabs: Size
    columns: Size
    panel: int
    chunks: Size
    scratch: List[Size]
    prologue: List[Step]
    steps: List[Step]


class Wave(NamedTuple):
    """Phases that need nothing of each other, with the slots to allocate before, and to check and release after.

    In a loop, where other threads are awake already, it uses them if `parallel` is positive.
    """

    allocate: List[int]
    checks: List[int]
    release: List[int]
    phases: List[Phase]
    parallel: Size


class Schedule(NamedTuple):
    """It suits the sizes for which no condition is negative. It wakes other threads if `parallel` is positive."""

    conditions: List[Size]
    definitions: List[Definition]
    parallel: Size
    arena_bytes: int
    slots: List[Slot]
    waves: List[Wave]


class Preparation(NamedTuple):
    """A tensor that follows from the arguments `sources` alone, and is kept for as long as they are unchanged.

    It is the slot after the arguments of its schedule. Those with equal `recipe`s give equal tensors. Unless it
    is `lasting`, it is kept only while the loop around its kernel runs.
    """

    recipe: List[int]
    lasting: int
    sources: List[int]
    schedule: Schedule


class Result(NamedTuple):
    slot: int
    dtype: int
    shape: List[Size]


class PlanRecord(NamedTuple):
    """The first schedule that suits the sizes runs. `assigned` has a slot for each variable, or else -1.

    `functions` are offsets in the image, which holds the code and the constants.
    """

    definitions: List[Definition]
    conditions: List[Size]
    inputs: List[Signature]
    variables: List[Signature]
    outputs: List[Result]
    assigned: List[int]
    schedules: List[Schedule]
    preparations: List[Preparation]
    functions: List[int]


class Action(enum.IntEnum):
    RUN, MOVE, BRANCH = range(3)


class Instruction(NamedTuple):
    """A step of a routine, over registers that hold tensors. It starts by emptying the registers `release`.

    RUN runs a node, and MOVE copies all its inputs to its outputs at once. BRANCH goes to the one of `targets` that
    its input numbers, or else to the last. An input that it `takes` is needed by nothing later, and is emptied.

    If `entry` is not -1, the routine's machine code may take over here. If that stops here, it leaves `stale` to empty.
    """

    action: Action
    node: int
    inputs: List[int]
    takes: List[int]
    outputs: List[int]
    release: List[int]
    targets: List[int]
    entry: int
    stale: List[int]


class Holding(enum.IntEnum):
    """A frame has a register's elements, or the address of its elements, of its packed list, or of its variable's."""

    VALUE, ADDRESS, LIST, VARIABLE = range(4)


class Cell(NamedTuple):
    """A register's part of the frame. A value's elements lie at `positions`, or in order if there are none.

    If it `is_cut`, its shape is that of one chunk of rows.
    """

    holding: Holding
    is_cut: int
    dtype: int
    shape: List[int]
    offset: int
    positions: List[int]


class Entry(NamedTuple):
    """The registers that the machine code needs if it starts here, and those that it may change."""

    needed: List[int]
    changed: List[int]


class Routine(NamedTuple):
    """A loop with all that is nested in it. Its op's inputs are the first registers.

    Unless `chunk` is 0, there is a frame for each so many of its `rows`, which are 0 if any number will do.
    """

    registers: int
    instructions: List[Instruction]
    results: List[int]
    cells: List[Cell]
    entries: List[Entry]
    frame_bytes: int
    rows: int
    chunk: int


def flatten(record: Any, words: list[int]) -> list[int]:
    """Appends a record's numbers to `words`: a struct field by field, and a list after its length."""
    if type(record) is list:
        words.append(len(record))
    for field in record:
        if isinstance(field, int):
            words.append(int(field))
        else:
            flatten(field, words)
    return words


def header() -> str:
    """The C++ structs. Each has a method `Fields`, which hands its fields to a visitor in order."""
    lines = ["#pragma once", "#include <cstdint>", "#include <vector>", "namespace ipu {"]
    structs = dict.fromkeys((*_declarations(PlanRecord), *_declarations(Routine)))
    lines += [f"constexpr int kGridRank = {GRID_RANK};", *structs, "}", ""]
    return "\n".join(lines)


def _declarations(kind: Any) -> Iterator[str]:
    if typing.get_origin(kind):
        yield from _declarations(*typing.get_args(kind))
    elif issubclass(kind, enum.Enum):
        yield f"enum class {kind.__name__} : int64_t {{ {', '.join(member.name for member in kind)} }};"
    elif kind is not int:
        fields = typing.get_type_hints(kind)
        for field in fields.values():
            yield from _declarations(field)
        members = " ".join(f"{_spelled(field)} {name};" for name, field in fields.items())
        visit = f"template <class Visit> void Fields(Visit& visit) {{ visit({', '.join(fields)}); }}"
        yield f"struct {kind.__name__} {{ {members} {visit} }};"


def _spelled(kind: Any) -> str:
    if typing.get_origin(kind):
        return f"std::vector<{_spelled(*typing.get_args(kind))}>"
    return "int64_t" if kind is int else kind.__name__
