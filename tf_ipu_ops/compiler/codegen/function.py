"""A stage's function under construction: its arguments, loops, and vector loads and stores."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from typing import Callable, NamedTuple, Sequence

from tf_ipu_ops.compiler import llvm
from tf_ipu_ops.compiler.machine import Machine
from tf_ipu_ops.ir import dtypes, sizes
from tf_ipu_ops.ir.kernel import POSITIONS, Access, Buffer, Stage
from tf_ipu_ops.ir.sizes import Dim

ROWS, COLUMNS = sizes.symbol("%rows"), sizes.symbol("%columns")
"""How many the block has, and its panel. No size of a kernel has such a name."""
REACH = sizes.symbol("%reach")
"""The length of a shortened loop, which the function itself works out."""

Typed = Sequence["tuple[str, str]"]


def itemsize(buffer: Buffer) -> int:
    """The distance between the addresses of neighbours. The address of a position is its value."""
    return 1 if buffer is POSITIONS else dtypes.ITEMSIZE[buffer.dtype]


def operands_of(stage: Stage) -> tuple[list[Access], list[list[tuple[int, Dim]]]]:
    """Its accesses and then the positions that their bounds test; and for each access, those with their limits."""
    positions: dict[Access, int] = {}
    bounds = [
        [
            (positions.setdefault(Access(POSITIONS, offset, strides), len(stage.accesses) + len(positions)), limit)
            for offset, strides, limit in access.bounds
        ]
        for access in stage.accesses
    ]
    return [*stage.accesses, *positions], bounds


def numbered_bounds(stage: Stage) -> Stage:
    """With the number of each bound's operand in place of its offset, which the shim applies.

    Positions that differ only along the grid would otherwise become one operand once the code has lost those loops.
    """
    accesses = tuple(
        access._replace(bounds=tuple(bound._replace(offset=i) for bound, (i, _) in zip(access.bounds, own)))
        for access, own in zip(stage.accesses, operands_of(stage)[1])
    )
    return dataclasses.replace(stage, reads=accesses[: len(stage.reads)], writes=accesses[len(stage.reads) :])


class Pointer(NamedTuple):
    address: str
    buffer: Buffer


class Function:
    """Sizes are parameters unless the code gains from knowing them, so one function serves many shapes."""

    def __init__(self, stage: Stage, machine: Machine) -> None:
        self.body = llvm.Body()
        self.machine, self.target = machine, machine.target
        self.parameters: list[Dim] = []
        self.worked_out = {ROWS: "%rows"}
        self._operands = itertools.count()
        self.operands, bounds = operands_of(stage)
        self.pointers = [Pointer(self.next_operand(), access.buffer) for access in self.operands]
        limits = {limit: self.number(limit) for limit in dict.fromkeys(limit for own in bounds for _, limit in own)}
        self.bounds = [[(i, limits[limit]) for i, limit in own] for own in bounds]

    def next_operand(self) -> str:
        return self._argument("ptr", "%operands", next(self._operands))

    def finish(self) -> str:
        self.body.line("ret void")
        return self.body.module("stage", "ptr noalias %operands, ptr noalias %parameters, i64 %rows, i64 %columns")

    def _argument(self, kind: str, array: str, index: int) -> str:
        address = self.body.value(f"getelementptr {kind}, ptr {array}, i64 {index}")
        return self.body.value(f"load {kind}, ptr {address}")

    def number(self, dim: Dim, fixed: bool = False) -> str:
        """`dim` as an i64. Call this outside loops. A `fixed` one is written into the code if it is known."""
        if isinstance(dim, int) and (fixed or dim == 0):
            return str(dim)
        if dim == COLUMNS:
            return "%columns"
        for name, value in self.worked_out.items():
            if (rest := sizes.divide(dim, name)) is not None:
                return self.body.value(f"mul i64 {value}, {self.number(rest)}")
        self.parameters.append(dim)
        return self._argument("i64", "%parameters", len(self.parameters) - 1)

    def advance(self, pointer: Pointer, index: str | int, stride: str) -> Pointer:
        if stride == "0" or index in (0, "0"):
            return pointer
        if isinstance(index, int) and not stride.startswith("%"):
            index, stride = index * int(stride), "1"
        distance = index if stride == "1" else self.body.value(f"mul i64 {index}, {stride}")
        step = f"getelementptr i{8 * itemsize(pointer.buffer)}, ptr {pointer.address}, i64 {distance}"
        return Pointer(self.body.value(step), pointer.buffer)

    def loop(
        self, start: str, stop: str, step: int, carried: Typed, inside: Callable[[str, list[str]], Sequence[str]]
    ) -> list[str]:
        """A loop that runs at least once. `inside` gets the index and the carried values, and returns their next."""

        def advanced(index: str) -> tuple[str, str]:
            following = self.body.value(f"add nsw i64 {index}, {step}")
            return following, f"icmp slt i64 {following}, {stop}"

        return self._repeat(start, carried, inside, advanced)

    def each_bit(self, bits: str, carried: Typed, inside: Callable[[str, list[str]], Sequence[str]]) -> list[str]:
        """The same for an i64 that is not 0, which loses its lowest bit in each iteration."""

        def advanced(left: str) -> tuple[str, str]:
            following = self.body.value(f"and i64 {left}, {self.body.value(f'sub i64 {left}, 1')}")
            return following, f"icmp ne i64 {following}, 0"

        return self._repeat(bits, carried, inside, advanced)

    def _repeat(
        self,
        start: str,
        carried: Typed,
        inside: Callable[[str, list[str]], Sequence[str]],
        advanced: Callable[[str], tuple[str, str]],
    ) -> list[str]:
        body = self.body
        before, head, after = body.block, body.new_label(), body.new_label()
        body.line(f"br label %{head}")
        body.start_block(head)
        phis = [(body.reserve(), kind, first, body.placeholder()) for kind, first in (("i64", start), *carried)]
        results = list(inside(phis[0][0], [name for name, *_ in phis[1:]]))
        following, test = advanced(phis[0][0])
        for (name, kind, first, fill), later in zip(phis, (following, *results)):
            fill(f"{name} = phi {kind} [{first}, %{before}], [{later}, %{body.block}]")
        body.line(f"br i1 {body.value(test)}, label %{head}, label %{after}")
        body.start_block(after)
        return results

    def choose(
        self,
        condition: str,
        kinds: Sequence[str],
        usually: Callable[[], Sequence[str]],
        otherwise: Callable[[], Sequence[str]] = tuple,
    ) -> list[str]:
        """An if-else whose branches return values of `kinds`."""
        body = self.body
        labels, after = (body.new_label(), body.new_label()), body.new_label()
        body.line(f"br i1 {condition}, label %{labels[0]}, label %{labels[1]}, !prof !0")
        body.declare('!0 = !{!"branch_weights", i32 64, i32 1}')
        arms = []
        for label, branch in zip(labels, (usually, otherwise)):
            body.start_block(label)
            arms.append([f"[{value}, %{body.block}]" for value in list(branch())])
            body.line(f"br label %{after}")
        body.start_block(after)
        return [body.value(f"phi {kind} {a}, {b}") for kind, a, b in zip(kinds, *arms)]

    def range(self, start: str, stop: str, step: int, inside: Callable[[str], object]) -> None:
        """A loop that carries nothing and may not run at all."""

        def iteration(index: str, _: list[str]) -> Sequence[str]:
            inside(index)
            return ()

        self.when(self.body.value(f"icmp slt i64 {start}, {stop}"), lambda: self.loop(start, stop, step, (), iteration))

    def nest(
        self,
        counts: Sequence[str],
        pointers: Sequence[Pointer],
        strides: Sequence[Sequence[str]],
        inside: Callable[[Sequence[Pointer]], object],
    ) -> None:
        """One loop for each of `counts`, along which each pointer moves by its leading `strides`."""

        def iteration(index: str) -> None:
            moved = [self.advance(pointer, index, own[0]) for pointer, own in zip(pointers, strides)]
            self.nest(counts[1:], moved, [own[1:] for own in strides], inside)

        if counts:
            self.range("0", counts[0], 1, iteration)
        else:
            inside(pointers)

    def lanes_for(self, size: Dim, element_bytes: int) -> int:
        """Those of a register, or fewer if `size` elements need no more."""
        native = self.target.vector_bytes // element_bytes
        return min(native, 1 << (size - 1).bit_length()) if isinstance(size, int) else native

    def vectors(self, size: Dim, count: str, lanes: int, inside: Callable[[str, str | None], object]) -> None:
        """Covers `size` elements, which is `count` at run time. `inside` gets each vector's start and mask."""
        if isinstance(size, int) and size <= lanes:
            inside("0", None if size == lanes else self.first_lanes(size, lanes))
            return
        whole = self.round_down(count, lanes)
        self.range("0", whole, lanes, lambda i: inside(i, None))
        if sizes.divide(size, lanes) is None:
            rest = self.body.value(f"sub i64 {count}, {whole}")
            self.range(whole, count, lanes, lambda i: inside(i, self.first_lanes(rest, lanes)))

    def round_down(self, number: str, multiple: int) -> str:
        return self.body.value(f"sub i64 {number}, {self.body.value(f'urem i64 {number}, {multiple}')}")

    def least(self, a: str, b: str) -> str:
        return self.body.call("i64", "llvm.smin.i64", ("i64", a), ("i64", b))

    def inside(self, pointers: Sequence[Pointer], bounds: Sequence[tuple[int, str]]) -> str:
        """Whether each of the positions that `bounds` pick from `pointers` is within its limit."""
        value = self.body.value
        tests = [value(f"icmp ult i64 {value(f'ptrtoint ptr {pointers[i].address} to i64')}, {n}") for i, n in bounds]
        return functools.reduce(lambda a, b: value(f"and i1 {a}, {b}"), tests)

    def filled(self, pointer: Pointer, condition: str, filler: float, count: int) -> Pointer:
        """`pointer` if `condition` holds, and otherwise the address of `count` times `filler`."""
        dtype = pointer.buffer.dtype
        kind, literal = _stored_type(dtype), llvm.scalar_constant(filler, "uint8" if dtype == "bool" else dtype)
        name, is_zero = f"@filler.{kind}.{count}.{literal}", repr(filler) == "0"
        items = "zeroinitializer" if is_zero else f"[{', '.join([f'{kind} {literal}'] * count)}]"
        self.body.declare(f"{name}{'z' * is_zero} = private constant [{count} x {kind}] {items}, align 64")
        chosen = f"select i1 {condition}, ptr {pointer.address}, ptr {name}{'z' * is_zero}, !unpredictable !{{}}"
        return Pointer(self.body.value(chosen), pointer.buffer)

    def prefetch(self, address: str) -> None:
        """Into the second-level cache."""
        self.body.declare("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        self.body.line(f"call void @llvm.prefetch.p0(ptr {address}, i32 0, i32 2, i32 1)")

    def fma(self, dtype: str, lanes: int, *operands: str) -> str:
        kind = llvm.vector_type(dtype, lanes)
        return self.body.call(kind, f"llvm.fma.v{lanes}f{8 * dtypes.ITEMSIZE[dtype]}", *((kind, x) for x in operands))

    def splat(self, value: str, kind: str, lanes: int) -> str:
        first = self.body.value(f"insertelement <{lanes} x {kind}> poison, {kind} {value}, i32 0")
        return self.shuffle(first, "poison", f"<{lanes} x {kind}>", [0] * lanes)

    def shuffle(self, a: str, b: str, vector: str, picks: Sequence[int]) -> str:
        return self.body.value(f"shufflevector {vector} {a}, {vector} {b}, <{len(picks)} x i32> {_list('i32', picks)}")

    def first_lanes(self, count: str | int, lanes: int) -> str:
        """The mask of the first `count` lanes, of which there are no more than `lanes`."""
        if isinstance(count, int):
            return _list("i1", ["true" if lane < count else "false" for lane in range(lanes)])
        limit = self.splat(self.body.value(f"trunc i64 {count} to i32"), "i32", lanes)
        return self.body.value(f"icmp slt <{lanes} x i32> {_list('i32', range(lanes))}, {limit}")

    def element(self, pointer: Pointer) -> str:
        return self.body.value(f"load {_stored_type(pointer.buffer.dtype)}, ptr {pointer.address}")

    def load(self, pointer: Pointer, stride: str, lanes: int, mask: str | None = None, moves: str | None = None) -> str:
        """Lanes outside `mask` repeat nothing from memory: they hold 1, which no formula finds special.

        `moves` is a vector of i64: by how many elements each lane's address lies further on.
        """
        body, dtype = self.body, pointer.buffer.dtype
        if pointer.buffer is POSITIONS:
            first = self.splat(body.value(f"ptrtoint ptr {pointer.address} to i64"), "i64", lanes)
            return body.value(f"add <{lanes} x i64> {first}, {self._offsets(stride, lanes)}")
        kind = _stored_type(dtype)
        vector = f"<{lanes} x {kind}>"
        if stride == "0" and not moves:
            value = self.splat(self.element(pointer), kind, lanes)
        elif stride == "1" and not (mask or moves):
            value = body.value(f"load {vector}, ptr {pointer.address}, align 1")
        elif stride == "2" and not (mask or moves):  # Two loads that overlap, so as to end at the last element.
            starts = (pointer, self.advance(pointer, lanes - 1, "1"))
            first, second = (body.value(f"load {vector}, ptr {start.address}, align 1") for start in starts)
            value = self.shuffle(first, second, vector, [2 * lane + (2 * lane >= lanes) for lane in range(lanes)])
        else:
            name, address = self._masked("load", "gather", pointer, stride, lanes, moves)
            ones = llvm.splat_constant(1, "uint8" if dtype == "bool" else dtype, lanes)
            value = body.call(vector, name, address, ("i32", "1"), self._mask(mask, lanes), (vector, ones))
        return body.value(f"icmp ne {vector} {value}, zeroinitializer") if dtype == "bool" else value

    def store(self, pointer: Pointer, stride: str, lanes: int, value: str, mask: str | None = None) -> None:
        body = self.body
        vector = f"<{lanes} x {_stored_type(pointer.buffer.dtype)}>"
        if pointer.buffer.dtype == "bool":
            value = body.value(f"zext <{lanes} x i1> {value} to {vector}")
        if mask == self.first_lanes(1, lanes):  # With AVX-512, LLVM 22 would store it as it was before a truncation.
            value, vector = body.value(f"extractelement {vector} {value}, i32 0"), _stored_type(pointer.buffer.dtype)
            stride, mask = "1", None
        if stride == "1" and mask is None:
            body.line(f"store {vector} {value}, ptr {pointer.address}, align 1")
            return
        name, address = self._masked("store", "scatter", pointer, stride, lanes)
        operands = ((vector, value), address, ("i32", "1"), self._mask(mask, lanes))
        body.declare(f"declare void @{name}({', '.join(kind for kind, _ in operands)})")
        body.line(f"call void @{name}({', '.join(map(' '.join, operands))})")

    def store_around_cache(self, pointer: Pointer, lanes: int, value: str) -> None:
        self.body.declare("!1 = !{i32 1}")
        vector = llvm.vector_type(pointer.buffer.dtype, lanes)
        alignment = min(64, lanes * itemsize(pointer.buffer))
        self.body.line(f"store {vector} {value}, ptr {pointer.address}, align {alignment}, !nontemporal !1")

    def when(self, condition: str, then: Callable[[], object]) -> None:
        def branch() -> Sequence[str]:
            then()
            return ()

        self.choose(condition, (), branch)

    def within(
        self, pointers: Sequence[Pointer], bounds: Sequence[tuple[int, str]], then: Callable[[], object]
    ) -> None:
        """Does something unless one of `bounds` fails."""
        if bounds:
            self.when(self.inside(pointers, bounds), then)
        else:
            then()

    def _masked(
        self, dense: str, strided: str, pointer: Pointer, stride: str, lanes: int, moves: str | None = None
    ) -> tuple[str, tuple[str, str]]:
        kind = _stored_type(pointer.buffer.dtype)
        suffix = f"v{lanes}{ {'float': 'f32', 'double': 'f64'}.get(kind, kind) }"
        if stride == "1" and not moves:
            return f"llvm.masked.{dense}.{suffix}.p0", ("ptr", pointer.address)
        offsets = self._offsets(stride, lanes)
        offsets = self.body.value(f"add <{lanes} x i64> {offsets}, {moves}") if moves else offsets
        each = f"getelementptr {kind}, ptr {pointer.address}, <{lanes} x i64> {offsets}"
        return f"llvm.masked.{strided}.{suffix}.v{lanes}p0", (f"<{lanes} x ptr>", self.body.value(each))

    def _offsets(self, stride: str, lanes: int) -> str:
        return self.body.value(f"mul <{lanes} x i64> {_list('i64', range(lanes))}, {self.splat(stride, 'i64', lanes)}")

    def _mask(self, mask: str | None, lanes: int) -> tuple[str, str]:
        return f"<{lanes} x i1>", mask or "splat (i1 true)"


def _stored_type(dtype: str) -> str:
    return "i8" if dtype == "bool" else llvm.scalar_type(dtype)


def _list(kind: str, items: Sequence[object]) -> str:
    return f"<{', '.join(f'{kind} {item}' for item in items)}>"
