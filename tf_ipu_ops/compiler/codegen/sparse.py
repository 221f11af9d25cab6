"""Code for sums that pass over the zeros of a product's first factor.

One row at a time meets a few panels of the weight, for a span of terms that stays in the first-level cache. Each
multiplication needs a load of its own, so this pays only where enough are spared, which a few rows tell.
"""

from __future__ import annotations

import functools
from typing import Callable, Sequence

from tf_ipu_ops.compiler.codegen.function import Pointer
from tf_ipu_ops.compiler.codegen.tiles import Pointers, Tiles
from tf_ipu_ops.compiler.costs import Costs
from tf_ipu_ops.compiler.machine import LINE
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.kernel import Buffer, ZeroSkipping

GROUP_ROWS = 100
"""The most that share a span of the weight."""
_SAMPLES = 3
_FETCHING_ROWS = 32
"""That between them fetch the next span of the weight."""


class SparseSums:
    """The sums of a group of rows lie on the stack, panel after panel."""

    def __init__(self, tiles: Tiles, skipping: ZeroSkipping, pitch: int) -> None:
        self.tiles, self.function, self.body, self.pitch = tiles, tiles.function, tiles.body, pitch
        self.width, self.span = skipping
        self.panel = tiles.vectors * tiles.lanes
        self.cells = GROUP_ROWS * self.width
        self.totals, self.run = (
            Pointer(self.body.value(f"alloca float, i64 {self.cells}, align 64"), Buffer("float32", 0)) for _ in "ab"
        )
        self.used = [0, *dict(self.function.bounds[0])]

    def pays(self, pointers: Pointers, rows: str) -> str:
        """Whether the weight is finite, and the rows are many and mostly zero."""
        body, tiles, costs = self.body, self.tiles, Costs(self.function.machine)

        def count(depth: int, at: Pointers, so_far: str) -> str:
            if depth == len(tiles.summed):
                found = body.call("i64", "llvm.ctpop.i64", ("i64", self._nonzero(at)))
                return body.value(f"add i64 {so_far}, {found}")
            loop = tiles.summed[depth]
            step = self.span if loop == tiles.summed[-1] else 1

            def more(index: str, carried: list[str]) -> list[str]:
                return [count(depth + 1, tiles.moved(at, loop, index, self.used), carried[0])]

            return self.function.loop("0", tiles.sizes[loop], step, [("i64", so_far)], more)[0]

        def sample(number: str, carried: list[str]) -> list[str]:
            row = body.value(f"udiv i64 {body.value(f'mul i64 {number}, {rows}')}, {_SAMPLES + 1}")
            return [count(0, tiles.rows_at(pointers, row, 1, self.used)[0], carried[0])]

        (nonzero,) = self.function.loop("1", str(_SAMPLES + 1), 1, [("i64", "0")], sample)
        terms = sizes.estimate(sizes.product(tiles.stage.loops[loop] for loop in tiles.summed))
        tests = (
            f"icmp ule i64 {nonzero}, {int(_SAMPLES * terms * costs.skipping_density)}",
            f"icmp uge i64 {rows}, {costs.skipping_rows}",
            f"icmp ne i8 {self.function.element(pointers[len(tiles.stage.reads) - 1])}, 0",
        )
        return functools.reduce(lambda a, b: body.value(f"and i1 {a}, {b}"), map(body.value, tests))

    def _nonzero(self, at: Pointers) -> str:
        """A bit for each of a span's terms that is not zero."""
        function, body, lanes, bits = self.function, self.body, self.tiles.lanes, "0"
        start = at[0]
        if function.bounds[0]:
            start = function.filled(start, function.inside(at, function.bounds[0]), 0, self.span)
        for first in range(0, self.span, lanes):
            values = function.load(function.advance(start, first, "1"), "1", lanes)
            tests = body.value(f"fcmp une {self.tiles.kind} {values}, zeroinitializer")
            own = body.value(f"zext i{lanes} {body.value(f'bitcast <{lanes} x i1> {tests} to i{lanes}')} to i64")
            bits = body.value(f"or i64 {bits}, {body.value(f'shl i64 {own}, {first}')}")
        return bits

    def sum(self, pointers: Pointers, first: str, rows: str, cut: int, run_length: int) -> None:
        """Fills `totals` for `rows` rows from `first`. The terms are added in the tiles' own runs."""
        function, tiles = self.function, self.tiles
        target = self.totals if cut < 0 else self.run

        def level(depth: int, at: Pointers, start: str, stop: str) -> None:
            loop = tiles.summed[depth]

            def iteration(index: str) -> None:
                moved = tiles.moved(at, loop, index)
                if loop == tiles.summed[-1]:
                    function.range("0", rows, 1, lambda row: self._row(moved, first, row, target))
                else:
                    descend(depth + 1, moved)

            function.range(start, stop, self.span if loop == tiles.summed[-1] else 1, iteration)

        def descend(depth: int, at: Pointers) -> None:
            size = tiles.sizes[tiles.summed[depth]]

            def run(start: str) -> None:
                self._each_cell(rows, lambda place: self._clear(self.run, place))
                level(depth, at, start, function.least(self.body.value(f"add i64 {start}, {run_length}"), size))
                self._each_cell(rows, self._add_run)

            if depth == cut:
                function.range("0", size, run_length, run)
            else:
                level(depth, at, "0", size)

        self._each_cell(rows, lambda place: self._clear(self.totals, place))
        descend(0, pointers)

    def _each_cell(self, rows: str, visit: Callable[[str], None]) -> None:
        count = self.body.value(f"mul i64 {rows}, {self.panel}")

        def panel(start: str) -> None:
            self.function.range(start, self.body.value(f"add i64 {start}, {count}"), self.tiles.lanes, visit)

        self.function.range("0", str(self.cells), GROUP_ROWS * self.panel, panel)

    def _clear(self, sums: Pointer, place: str) -> None:
        self.function.store(self.function.advance(sums, place, "1"), "1", self.tiles.lanes, "zeroinitializer")

    def _add_run(self, place: str) -> None:
        function, lanes = self.function, self.tiles.lanes
        total, run = (function.advance(sums, place, "1") for sums in (self.totals, self.run))
        terms = ", ".join(function.load(x, "1", lanes) for x in (total, run))
        function.store(total, "1", lanes, self.body.value(f"fadd {self.tiles.kind} {terms}"))

    def _row(self, pointers: Pointers, first: str, row: str, sums: Pointer) -> None:
        """Adds one span's terms to one row's sums."""
        function, body, tiles, lanes = self.function, self.body, self.tiles, self.tiles.lanes
        (at,) = tiles.rows_at(pointers, body.value(f"add i64 {first}, {row}"), 1, self.used)
        vectors = [divmod(column, self.panel) for column in range(0, self.width, lanes)]
        own = function.advance(sums, row, str(self.panel))
        places = [function.advance(own, panel * GROUP_ROWS * self.panel + column, "1") for panel, column in vectors]
        function.when(body.value(f"icmp ult i64 {row}, {_FETCHING_ROWS}"), lambda: self._fetch(at[1], row))

        def term(bits: str, totals: Sequence[str]) -> list[str]:
            index = body.call("i64", "llvm.cttz.i64", ("i64", bits), ("i1", "true"))
            factor = function.load(function.advance(at[0], index, "1"), "0", lanes)
            line = function.advance(at[1], index, str(self.panel))
            weights = (function.advance(line, panel * self.pitch + column, "1") for panel, column in vectors)
            return [
                function.fma("float32", lanes, factor, function.load(weight, "1", lanes), total)
                for weight, total in zip(weights, totals)
            ]

        def add(bits: str) -> None:
            before = [(tiles.kind, function.load(place, "1", lanes)) for place in places]
            for place, total in zip(places, function.each_bit(bits, before, term)):
                function.store(place, "1", lanes, total)

        bits = self._nonzero(at)
        function.when(body.value(f"icmp ne i64 {bits}, 0"), lambda: add(bits))

    def _fetch(self, weight: Pointer, row: str) -> None:
        share = self.span * self.panel // _FETCHING_ROWS
        start = self.function.advance(weight, row, str(share))
        for panel in range(self.width // self.panel):
            for line in range(0, share, LINE // 4):
                offset = panel * self.pitch + self.span * self.panel + line
                self.function.prefetch(self.function.advance(start, offset, "1").address)
