"""Code for one register tile of a contraction: some vectors of columns by some rows, summed over the terms."""

from __future__ import annotations

from typing import Callable, Iterable, List, Optional, Sequence

from tf_ipu_ops.compiler import llvm
from tf_ipu_ops.compiler.codegen import depthwise, words
from tf_ipu_ops.compiler.codegen.function import Function, Pointer, itemsize
from tf_ipu_ops.compiler.codegen.prefetch import Prefetcher
from tf_ipu_ops.compiler.costs import REUSE_ROWS
from tf_ipu_ops.compiler.machine import LINE
from tf_ipu_ops.compiler.schedule.streams import Stream
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.kernel import Contraction
from tf_ipu_ops.ir.sizes import Dim

Pointers = List[Pointer]
Masks = Sequence[Optional[str]]
"""For each vector of a tile, the lanes that hold columns, or None if all do."""
FAR_TERMS = 128
"""The length of a run whose terms each lie on a line of their own, in few of the cache's sets."""
_SHORT_BLOCK = 17
"""The words of a block that ends so soon that the scaled sums are worth half the registers."""


class Tiles:
    """The vectors run along the loop `across`, and the rows along the loops `down`, taken as one.

    Each row has its own address in the first factor. Outside that factor's bounds, the address is one of zeros.
    """

    def __init__(self, function: Function, stage: Contraction, streams: Sequence[Stream]) -> None:
        self.function, self.body, self.stage = function, function.body, stage
        machine, (a, b) = function.machine, stage.reads[:2]
        self.dtype = a.buffer.dtype
        self.lanes = machine.lanes(self.dtype)
        self.kind = llvm.vector_type(self.dtype, self.lanes)
        self.across = stage.writes[0].strides.index(1)
        self.summed = stage.summed
        kept = [loop for loop in stage.kept if loop != self.across]
        self.is_depthwise = a.strides[self.across] != 0
        self.down = sorted(kept, key=self._reuse)[-1:]
        if self.down and not self.is_depthwise and b.strides[self.down[0]] == 0 and self._is_ragged(self.down[0]):
            self.down = [loop for loop in kept if b.strides[loop] == 0]
        self.others = [loop for loop in kept if loop not in self.down]
        self.slides = depthwise.slide(stage) if self.down == kept[-1:] else 0
        self.is_far = stage.alone and len(self.summed) == 1 and sizes.estimate(a.strides[self.summed[0]], LINE) >= LINE
        self.vectors = machine.tile_vectors // (2 if self.slides else 1)
        inner = (self.across, *self.down, *self.summed[-1:])
        self.strides = [
            [
                function.number(stride, fixed=loop in inner or i >= len(stage.accesses))
                for loop, stride in enumerate(x.strides)
            ]
            for i, x in enumerate(function.operands)
        ]
        self.sizes = [function.number(size) for size in stage.loops]
        self.prefetcher = Prefetcher(function, streams, stage)
        self.block = stage.packed.block if stage.packed else 0

    def step(self, loop: int) -> int:
        """How many iterations of a summed loop go together."""
        return self.block if self.block and loop == self.summed[-1] else 1

    def _reuse(self, loop: int) -> tuple[bool, bool, int]:
        """Ranks loops by whether the rows of a tile would share the vectors that they load."""
        shares = any(read.strides[self.across] == 1 and not read.varies(loop) for read in self.stage.reads[:2])
        size = self.stage.loops[loop]
        return shares, not isinstance(size, int) or size >= 4, loop

    def _is_ragged(self, loop: int) -> bool:
        """Whether tiles along it alone may often be short."""
        size, height = self.stage.loops[loop], self.function.machine.tile_rows(self.function.machine.tile_vectors)
        return not isinstance(size, int) or (size < REUSE_ROWS and size % height % 4 != 0) or size < height

    def height(self, vectors: int) -> int:
        machine = self.function.machine
        if 0 < self.block <= _SHORT_BLOCK and machine.target.vector_registers > 16:
            words = sizes.estimate(sizes.product(self.stage.loops[loop] for loop in self.summed))
            if words * vectors * machine.target.vector_bytes <= machine.l1:  # Lower tiles read it more often.
                vectors *= 2
        return machine.tile_rows(vectors) if self.down else 1

    def moved(self, pointers: Pointers, loop: int, index: str | int, only: Iterable[int] | None = None) -> Pointers:
        moved = list(pointers)
        for i in range(len(pointers)) if only is None else only:
            moved[i] = self.function.advance(pointers[i], index, self.strides[i][loop])
        return moved

    def rows_at(self, pointers: Pointers, first: str, count: int, only: Sequence[int]) -> list[Pointers]:
        """The operands `only` at each of `count` rows."""
        body, down, loops = self.body, self.down, self.stage.loops
        if not down:
            return [pointers]
        even = [
            i
            for i in only
            if all(
                self.function.operands[i].strides[outer] == self.function.operands[i].strides[inner] * loops[inner]
                for outer, inner in zip(down, down[1:])
            )
        ]
        start = self.moved(pointers, down[-1], first, even)
        rows = [self.moved(start, down[-1], row, even) for row in range(count)]
        uneven = [i for i in only if i not in even]
        if not uneven:
            return rows
        indices = [first]
        for loop in reversed(down[1:]):
            whole = body.value(f"udiv i64 {indices[0]}, {self.sizes[loop]}")
            indices[:1] = whole, body.value(f"urem i64 {indices[0]}, {self.sizes[loop]}")
        for row in range(count):
            for loop, index in zip(down, indices):
                rows[row] = self.moved(rows[row], loop, index, uneven)
            carry = "1"
            for k in reversed(range(len(down) if row + 1 < count else 0)):
                indices[k] = body.value(f"add i64 {indices[k]}, {carry}")
                wraps = body.value(f"icmp eq i64 {indices[k]}, {self.sizes[down[k]]}")
                indices[k], carry = (
                    body.value(f"select i1 {wraps}, i64 0, i64 {indices[k]}"),
                    body.value(f"zext i1 {wraps} to i64"),
                )
        return rows

    def fetch_weight(self, start: Pointer, terms: Dim, tiles: str) -> None:
        """Has the next `tiles` tiles, which read `terms` terms from `start`, fetch what follows those in memory."""
        if self.stage.panel and self.stage.panel[1] != 0 and isinstance(terms, int):
            row_bytes = self.stage.panel[0] * itemsize(start.buffer)
            self.prefetcher.follow(self.function.advance(start, terms * self.stage.panel[0], "1"), row_bytes, tiles)

    def sums(
        self, pointers: Pointers, first: str, height: int, masks: Masks, depth: int, trips: str | None
    ) -> list[str]:
        """Row by row, the sums over the summed loops from `depth` on. The first runs `trips` times, if given."""
        return (_BlockTile if self.block else _Tile)(self, height, masks, depth, trips).run(pointers, first)


class _Tile:
    def __init__(self, tiles: Tiles, height: int, masks: Masks, depth: int, trips: str | None) -> None:
        self.tiles, self.function, self.height, self.masks = tiles, tiles.function, height, masks
        self.loops, self.trips = tiles.summed[depth:], trips
        operands, bounds = self.function.operands, self.function.bounds[0]
        self.taps = sizes.estimate(tiles.stage.loops[self.loops.pop()]) if tiles.slides else 1
        along = [*tiles.down, *tiles.summed[-1:] * bool(tiles.slides)]
        self.per_row = [(i, limit) for i, limit in bounds if any(operands[i].strides[loop] != 0 for loop in along)]
        self.uniform = [bound for bound in bounds if bound not in self.per_row]
        self.used = [0, 1, *dict(bounds)]
        self.tested_at = {
            i: max((depth + 1 for depth, loop in enumerate(self.loops) if operands[i].strides[loop] != 0), default=0)
            for i, _ in bounds
        }
        # Zeros stand in for all that the inner loops read, so those must step forwards by known amounts.
        self.chosen_at = max((self.tested_at[i] for i, _ in self.per_row), default=-1)
        steps = [(tiles.stage.loops[loop], operands[0].strides[loop]) for loop in self.loops]
        while self.chosen_at >= 0 and not all(
            isinstance(n, int) and isinstance(s, int) and 0 <= n * s <= 1 << 14 for n, s in steps[self.chosen_at :]
        ):
            self.chosen_at += 1
        self.span = sum(sizes.estimate(n * s) for n, s in steps[self.chosen_at :]) + len(masks) * tiles.lanes

    def run(self, pointers: Pointers, first: str) -> list[str]:
        tiles = self.tiles
        if tiles.slides:
            (start,) = tiles.rows_at(pointers, first, 1, self.used)
            count = (self.height - 1) * tiles.slides + self.taps
            lines = [tiles.moved(start, tiles.summed[-1], i, [0, *self.used[2:]]) for i in range(count)]
        else:
            lines = tiles.rows_at(pointers, first, self.height, self.used)
        return self._level(0, lines, ["zeroinitializer"] * (self.height * len(self.masks)))

    def _fetch(self, fetch: Callable[[str], None], index: str) -> None:
        fetch(index)

    def _level(self, depth: int, lines: list[Pointers], totals: Sequence[str]) -> list[str]:
        function, tiles = self.function, self.tiles

        def add() -> list[str]:
            at = [self._within_bounds(line) for line in lines] if depth == self.chosen_at else lines
            if depth == len(self.loops):
                return (self._sliding if tiles.slides else self._products)(at, totals)
            loop = self.loops[depth]
            stop = self.trips if depth == 0 and self.trips else tiles.sizes[loop]
            fetch = tiles.prefetcher.start_run(stop) if depth + 1 == len(self.loops) else None
            pending = [i for i in self.used[2:] if self.tested_at[i] > depth or self.chosen_at > depth]

            def iteration(index: str, so_far: Sequence[str]) -> list[str]:
                if fetch:
                    self._fetch(fetch, index)
                known: dict[tuple[Pointer, int], Pointer] = {}
                moved = [list(line) for line in at]
                for line in moved:
                    for i in (0, 1, *pending):
                        if (line[i], i) not in known:
                            known[line[i], i] = function.advance(line[i], index, tiles.strides[i][loop])
                        line[i] = known[line[i], i]
                if tiles.is_far and self.height > 1:  # The processor does not see the next run coming.
                    function.prefetch(function.advance(moved[-1][0], FAR_TERMS, tiles.strides[0][loop]).address)
                return self._level(depth + 1, moved, so_far)

            return function.loop("0", stop, tiles.step(loop), [(tiles.kind, total) for total in totals], iteration)

        tests = [bound for bound in self.uniform if self.tested_at[bound[0]] == depth]
        if not tests:
            return add()
        return function.choose(function.inside(lines[0], tests), [tiles.kind] * len(totals), add, lambda: totals)

    def _within_bounds(self, line: Pointers) -> Pointers:
        filled = self.function.filled(line[0], self.function.inside(line, self.per_row), 0, self.span)
        return [filled, *line[1:]]

    def _load(self, pointer: Pointer, operand: int, vector: int) -> str:
        tiles = self.tiles
        stride = tiles.strides[operand][tiles.across]
        return self.function.load(
            self.function.advance(pointer, vector * tiles.lanes, stride), stride, tiles.lanes, self.masks[vector]
        )

    def _fma(self, *operands: str) -> str:
        tiles = self.tiles
        if tiles.stage.packed and not tiles.stage.packed.is_weight_only:
            return words.add_products(self.function, tiles.stage.packed.dtype, *operands)
        return self.function.fma(tiles.dtype, tiles.lanes, *operands)

    def _products(self, lines: list[Pointers], totals: Sequence[str]) -> list[str]:
        loaded: dict[tuple[Pointer, int, int], str] = {}

        def factor(line: Pointers, operand: int, vector: int) -> str:
            key = (line[operand], operand, vector * (self.tiles.strides[operand][self.tiles.across] != "0"))
            if key not in loaded:
                loaded[key] = self._load(*key)
            return loaded[key]

        cells = [(line, vector) for line in lines for vector in range(len(self.masks))]
        packed = self.tiles.stage.packed
        if not (packed and packed.is_weight_only):
            return [self._fma(factor(line, 0, v), factor(line, 1, v), total) for (line, v), total in zip(cells, totals)]
        for term in range(packed.terms):
            moved = {x: self.function.advance(x, term, "1") for x in dict.fromkeys(line[0] for line in lines)}
            weights = dict.fromkeys(factor(line, 1, v) for line, v in cells)
            widened = {word: words.term(self.function, packed.dtype, word, term) for word in weights}
            totals = [
                self._fma(factor([moved[line[0]]], 0, v), widened[factor(line, 1, v)], total)
                for (line, v), total in zip(cells, totals)
            ]
        return list(totals)

    def _sliding(self, lines: list[Pointers], totals: Sequence[str]) -> list[str]:
        """Each pixel is loaded once, for all the windows that hold it."""
        tiles, vectors, sums = self.tiles, range(len(self.masks)), list(totals)
        for vector in vectors:
            taps = [tiles.moved(lines[0], tiles.summed[-1], tap, [1])[1] for tap in range(self.taps)]
            weights = [self._load(tap, 1, vector) for tap in taps]
            for position, line in enumerate(lines):
                users = [(row, position - row * tiles.slides) for row in range(self.height)]
                users = [(row * len(vectors) + vector, tap) for row, tap in users if 0 <= tap < self.taps]
                pixel = self._load(line[0], 0, vector) if users else ""
                for cell, tap in users:
                    sums[cell] = self._fma(pixel, weights[tap], sums[cell])
        return sums


class _BlockTile(_Tile):
    """The registers hold the whole numbers of one block's sums. The scaled sums of all blocks get what is left."""

    _fetching: tuple[Callable[[str], None], str]

    def _fetch(self, fetch: Callable[[str], None], index: str) -> None:
        self._fetching = fetch, index

    def _products(self, lines: list[Pointers], totals: Sequence[str]) -> list[str]:
        function, tiles, vectors = self.function, self.tiles, range(len(self.masks))
        (fetch, first), integers = self._fetching, llvm.vector_type("int32", tiles.lanes)
        starts = {
            (weight, v): function.body.value(f"bitcast {tiles.kind} {self._load(weight, 1, v)} to {integers}")
            for weight in dict.fromkeys(line[1] for line in lines)
            for v in vectors
        }

        def word(index: str, so_far: Sequence[str]) -> list[str]:
            fetch(function.body.value(f"add i64 {first}, {index}"))
            used = dict.fromkeys((line[i], i) for line in lines for i in (0, 1))
            moved = {(x, i): function.advance(x, index, tiles.strides[i][tiles.summed[-1]]) for x, i in used}
            return _Tile._products(self, [[moved[line[i], i] for i in (0, 1)] for line in lines], so_far)

        carried = [(integers, starts[line[1], v]) for line in lines for v in vectors]
        sums = function.loop("1", str(tiles.block), 1, carried, word)
        scales = [scale for line in lines for scale in [self._load(line[0], 0, 0)] * len(vectors)]
        values = (function.body.value(f"sitofp {integers} {whole} to {tiles.kind}") for whole in sums)
        return [function.fma(tiles.dtype, tiles.lanes, *operands) for operands in zip(values, scales, totals)]
