"""Code for a contraction: a tile of results stays in registers while the summed loops run."""

from __future__ import annotations

from typing import Callable, Sequence

from tf_ipu_ops.compiler import llvm
from tf_ipu_ops.compiler.codegen.function import ROWS, Function, Pointer
from tf_ipu_ops.compiler.codegen.prefetch import Prefetcher
from tf_ipu_ops.compiler.schedule.streams import Stream
from tf_ipu_ops.ir import dtypes, sizes
from tf_ipu_ops.ir.kernel import Contraction

_RUN = 512
"""The most terms that are added one after another. Runs are summed apart, as rounding error grows with length."""


def generate(function: Function, stage: Contraction, accumulate: bool, streams: Sequence[Stream]) -> None:
    if 1 not in stage.writes[0].strides:
        raise ValueError(f"{stage.origin} has no contiguous loop.")
    _Tiles(function, stage, accumulate, streams).outer(0, function.pointers)


class _Tiles:
    """A tile is some vectors along the `across` loop by some rows along the `down` loop."""

    def __init__(self, function: Function, stage: Contraction, accumulate: bool, streams: Sequence[Stream]) -> None:
        # A loop of one iteration stands in where there is no other to run down.
        stage = stage.with_loops((*stage.loops, 1), lambda access: (*access.strides, 0))
        self.function, self.stage, self.accumulate = function, stage, accumulate
        out, spare = stage.writes[0], len(stage.loops) - 1
        self.dtype = out.buffer.dtype
        self.lanes = function.target.vector_bytes // dtypes.ITEMSIZE[self.dtype]
        self.across = out.strides.index(1)
        kept = [loop for loop, stride in enumerate(out.strides) if stride != 0 and loop != self.across]
        self.down = max(kept, key=self._reuse, default=spare)
        self.others = [loop for loop in kept if loop != self.down]
        self.summed = [loop for loop, stride in enumerate(out.strides[:spare]) if stride == 0]
        inner = (self.across, self.down, *self.summed[-1:])
        self.strides = [
            [function.number(stride, fixed=loop in inner) for loop, stride in enumerate(access.strides)]
            for access in stage.accesses
        ]
        self.sizes = [function.number(size) for size in stage.loops]
        self.prefetcher = None
        if streams and self.summed:
            outer = sizes.product(size for loop, size in enumerate(stage.loops) if loop != self.summed[-1])
            tile = self.lanes * function.target.vector_registers // 2
            runs = function.body.value(
                f"udiv i64 {function.body.value(f'add i64 {function.number(outer)}, {tile - 1}')}, {tile}"
            )
            self.prefetcher = Prefetcher(function, streams, runs, self.sizes[self.summed[-1]])

    def _runs(self) -> tuple[int, int]:
        """The summed loop that is cut into runs, or -1, and how many of its iterations make one."""
        terms = 1
        for loop in reversed(self.summed):
            size = self.stage.loops[loop]
            trips = sizes.estimate(size, sizes.TYPICAL if sizes.symbols([size]) == sizes.symbols([ROWS]) else 4 * _RUN)
            if terms * trips > 2 * _RUN:
                return loop, max(1, _RUN // terms)
            terms *= trips
        return -1, 0

    def _reuse(self, loop: int) -> tuple[bool, bool, int]:
        """Ranks loops by whether the rows of a tile would share the vectors that they load."""
        shares = any(read.strides[self.across] == 1 and read.strides[loop] == 0 for read in self.stage.reads)
        size = self.stage.loops[loop]
        return shares, not isinstance(size, int) or size >= 4, loop

    def outer(self, depth: int, pointers: Sequence[Pointer]) -> None:
        function = self.function
        if depth < len(self.others):
            loop = self.others[depth]
            function.range("0", self.sizes[loop], 1, lambda i: self.outer(depth + 1, self._moved(pointers, loop, i)))
            return
        size, lanes = self.stage.loops[self.across], self.lanes
        vectors = function.target.vector_registers // 8
        whole = function.round_down(self.sizes[self.across], vectors * lanes)
        if not isinstance(size, int) or size >= vectors * lanes:
            function.range("0", whole, vectors * lanes, lambda i: self._column(pointers, i, [None] * vectors))
        if isinstance(size, int):
            count, rest = divmod(size % (vectors * lanes), lanes)
            masks: list[str | None] = [None] * count
            if count or rest:
                self._column(pointers, whole, masks + [function.first_lanes(rest, lanes)] * bool(rest))
            return

        def last_columns(index: str) -> None:
            left = function.body.value(f"sub i64 {self.sizes[self.across]}, {index}")
            self._column(pointers, index, [function.first_lanes(left, lanes)])

        function.range(whole, self.sizes[self.across], lanes, last_columns)

    def _column(self, pointers: Sequence[Pointer], index: str, masks: Sequence[str | None]) -> None:
        """All tiles of one width. They share the same vectors of the weights, which stay in cache."""
        function, size = self.function, self.stage.loops[self.down]
        pointers = self._moved(pointers, self.across, index)
        most = function.target.vector_registers * 3 // 4 // len(masks)
        height = size if isinstance(size, int) and size < min(8, most + 1) else 4 if len(masks) > 2 else min(8, most)

        def tiles(start: str, stop: str, rows: int) -> None:
            function.range(start, stop, rows, lambda i: self._tile(self._moved(pointers, self.down, i), rows, masks))

        whole = function.round_down(self.sizes[self.down], height)
        tiles("0", whole, height)
        if size == height:
            return
        # Single rows of a wide tile keep the units busy, and serve any size. Those of a narrow one would not.
        rest = size % height if isinstance(size, int) and len(masks) <= 2 else 1
        if rest:
            tiles(whole, self.sizes[self.down], rest)

    def _tile(self, pointers: Sequence[Pointer], rows: int, masks: Sequence[str | None]) -> None:
        function, kind = self.function, llvm.vector_type(self.dtype, self.lanes)
        cells = [(row, vector) for row in range(rows) for vector in range(len(masks))]
        fma = f"llvm.fma.v{self.lanes}f{8 * dtypes.ITEMSIZE[self.dtype]}"

        def cell(operand: int, pointer: Pointer, row: int, vector: int) -> Pointer:
            pointer = function.advance(pointer, row, self.strides[operand][self.down])
            return function.advance(pointer, vector * self.lanes, self.strides[operand][self.across])

        def add_products(depth: int, at: Sequence[Pointer], totals: Sequence[str]) -> list[str]:
            if depth < len(self.summed):
                loop = self.summed[depth]
                fetch = self.prefetcher.start_run() if self.prefetcher and loop == self.summed[-1] else None

                def iteration(index: str, so_far: Sequence[str]) -> list[str]:
                    if fetch:
                        fetch(index)
                    return add_products(depth + 1, self._moved(at, loop, index), so_far)

                return self._sum(loop, kind, totals, iteration)
            loaded: dict[tuple[int, int, int], str] = {}

            def factor(operand: int, row: int, vector: int) -> tuple[str, str]:
                down, across = (self.strides[operand][loop] for loop in (self.down, self.across))
                key = (operand, row * (down != "0"), vector * (across != "0"))
                if key not in loaded:
                    loaded[key] = function.load(cell(operand, at[operand], *key[1:]), across, self.lanes, masks[vector])
                return kind, loaded[key]

            return [
                function.body.call(kind, fma, factor(0, *place), factor(1, *place), (kind, total))
                for place, total in zip(cells, totals)
            ]

        for (row, vector), total in zip(cells, add_products(0, pointers[:2], ["zeroinitializer"] * len(cells))):
            out = cell(2, pointers[2], row, vector)
            if self.accumulate:
                total = function.body.value(
                    f"fadd {kind} {function.load(out, '1', self.lanes, masks[vector])}, {total}"
                )
            function.store(out, "1", self.lanes, total, masks[vector])

    def _sum(
        self, loop: int, kind: str, totals: Sequence[str], add: Callable[[str, list[str]], Sequence[str]]
    ) -> list[str]:
        """Emits a summed loop, each iteration of which adds to `totals`."""
        function, body, size = self.function, self.function.body, self.sizes[loop]
        carried, (cut, length) = [(kind, total) for total in totals], self._runs()
        if loop != cut:
            return function.loop("0", size, 1, carried, add)

        def run(start: str, so_far: list[str]) -> list[str]:
            stop = body.call("i64", "llvm.smin.i64", ("i64", body.value(f"add i64 {start}, {length}")), ("i64", size))
            parts = function.loop(start, stop, 1, [(kind, "zeroinitializer")] * len(so_far), add)
            return [body.value(f"fadd {kind} {total}, {part}") for total, part in zip(so_far, parts)]

        return function.loop("0", size, length, carried, run)

    def _moved(self, pointers: Sequence[Pointer], loop: int, index: str) -> list[Pointer]:
        return [self.function.advance(p, index, strides[loop]) for p, strides in zip(pointers, self.strides)]
