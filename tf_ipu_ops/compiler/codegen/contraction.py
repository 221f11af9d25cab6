"""Code for a contraction: the loops around its register tiles, and the epilogue that finishes their rows.

For each panel of columns, a group of tiles sums run after run of terms into a buffer on the stack. The group's rows
then go through the epilogue to memory. With one run and little epilogue, a tile goes there from its registers.
"""

from __future__ import annotations

import itertools
from typing import Iterable, Sequence

from tf_ipu_ops.compiler import emit, llvm
from tf_ipu_ops.compiler.codegen import depthwise
from tf_ipu_ops.compiler.codegen.function import COLUMNS, ROWS, Function, Pointer
from tf_ipu_ops.compiler.codegen.sparse import GROUP_ROWS, SparseSums
from tf_ipu_ops.compiler.codegen.tiles import FAR_TERMS, Masks, Pointers, Tiles
from tf_ipu_ops.compiler.schedule.streams import Stream
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.kernel import Buffer, Contraction, formula_cost

_GROUP_TILES = 16
"""The tiles that share a run of the weight before the next is read."""
_CACHED_TERMS = 512
_SHORT_TILE = 4
_SHORT_EPILOGUE = 2


def generate(function: Function, stage: Contraction, accumulate: bool, streams: Sequence[Stream]) -> None:
    if 1 not in stage.writes[0].strides:
        raise ValueError(f"{stage.origin} has no contiguous loop.")
    if depthwise.applies(stage) and not accumulate:
        depthwise.generate(function, stage, streams)
    else:
        _Product(function, stage, accumulate, streams).outer(0, function.pointers)


class _Product:
    def __init__(self, function: Function, stage: Contraction, accumulate: bool, streams: Sequence[Stream]) -> None:
        self.function, self.body, self.stage, self.accumulate = function, function.body, stage, accumulate
        self.tiles = tiles = Tiles(function, stage, streams)
        self.columns = function.number(COLUMNS) if stage.alone else tiles.sizes[tiles.across]
        self.pitch = function.number(stage.panel[1]) if stage.panel else "0"
        self.rows = function.number(sizes.product(stage.loops[loop] for loop in tiles.down))
        self.cut, self.run_length = self._runs()
        self.epilogue = [] if stage.epilogue is None else emit.expand([stage.epilogue], function.target)
        is_short = stage.epilogue is None or formula_cost([stage.epilogue]) <= _SHORT_EPILOGUE
        self.is_direct = is_short and self.cut < 0 and not stage.writes[0].bounds
        most = (_GROUP_TILES if self.cut >= 0 else 2) * function.machine.tile_rows(1) + _SHORT_TILE
        kind = llvm.scalar_type(tiles.dtype)
        sums = self.body.value(f"alloca {kind}, i64 {most * tiles.vectors * tiles.lanes}, align 64")
        self.sums = Pointer(sums, Buffer(tiles.dtype, 0))
        self.sparse = None
        if stage.skipping and stage.panel:
            self.sparse = SparseSums(tiles, stage.skipping, sizes.estimate(stage.panel[1]))

    def _runs(self) -> tuple[int, int]:
        """Which of the summed loops is cut into runs, or -1, and how many of its iterations make one."""
        terms, most = 1, min(self.stage.run_terms, FAR_TERMS) if self.tiles.is_far else self.stage.run_terms
        for depth, loop in reversed(list(enumerate(self.tiles.summed))):
            size = self.stage.loops[loop]
            trips = sizes.estimate(size, sizes.TYPICAL if sizes.symbols([size]) == sizes.symbols([ROWS]) else 2 * most)
            if terms * trips > most:
                unit = self.tiles.step(loop)
                return depth, max(1, min(most, _CACHED_TERMS) // terms // unit) * unit
            terms *= trips
        return -1, 0

    def outer(self, depth: int, pointers: Pointers) -> None:
        function, tiles = self.function, self.tiles
        if depth < len(tiles.others):
            loop = tiles.others[depth]
            function.range("0", tiles.sizes[loop], 1, lambda i: self.outer(depth + 1, tiles.moved(pointers, loop, i)))
            return
        size, lanes, width = self.stage.loops[tiles.across], tiles.lanes, tiles.vectors * tiles.lanes
        whole = function.round_down(self.columns, width)
        if not isinstance(size, int) or size >= width:
            done = self._sparse_panels(self.sparse, pointers) if self.sparse else "0"
            function.range(done, whole, width, lambda i: self._panel(pointers, i, [None] * tiles.vectors))
        if isinstance(size, int):
            count, rest = divmod(size % width, lanes)
            masks: Masks = [*[None] * count, *[function.first_lanes(rest, lanes)] * bool(rest)]
            if masks:
                function.range(whole, self.columns, width, lambda i: self._panel(pointers, i, masks))
            return

        def last_columns(index: str) -> None:
            left = function.least(self.body.value(f"sub i64 {self.columns}, {index}"), str(lanes))
            self._panel(pointers, index, [function.first_lanes(left, lanes)])

        if tiles.vectors > 2:  # One vector alone would wait for its loads.
            paired = function.round_down(self.columns, 2 * lanes)
            function.range(whole, paired, 2 * lanes, lambda i: self._panel(pointers, i, [None] * 2))
            whole = paired
        function.range(whole, self.columns, lanes, last_columns)

    def _at_column(self, start: Pointers, index: str) -> Pointers:
        function, panel = self.function, self.stage.panel
        pointers = self.tiles.moved(start, self.tiles.across, index)
        if panel:
            number, column = (self.body.value(f"{op} i64 {index}, {panel[0]}") for op in ("udiv", "urem"))
            pointers[1] = function.advance(function.advance(start[1], number, self.pitch), column, "1")
        return pointers

    def _sparse_panels(self, sparse: SparseSums, start: Pointers) -> str:
        """Takes as many of the columns as it pays to, and returns their number."""
        function, body, tiles = self.function, self.body, self.tiles
        most = function.round_down(self.columns, sparse.width)
        taken = body.value(f"select i1 {sparse.pays(start, self.rows)}, i64 {most}, i64 0")
        groups = body.value(f"udiv i64 {body.value(f'add i64 {self.rows}, {GROUP_ROWS - 1}')}, {GROUP_ROWS}")

        def group(index: str, number: str) -> None:
            first, end = (
                body.value(f"udiv i64 {body.value(f'mul i64 {n}, {self.rows}')}, {groups}")
                for n in (number, body.value(f"add i64 {number}, 1"))
            )
            rows = body.value(f"sub i64 {end}, {first}")
            sparse.sum(self._at_column(start, index), first, rows, self.cut, self.run_length)

            def finish(column: str) -> None:
                at = self._at_column(start, body.value(f"add i64 {index}, {column}"))
                sums = function.advance(sparse.totals, column, str(GROUP_ROWS))
                self._finish(at, sums, first, rows, [None] * tiles.vectors)

            function.range("0", str(sparse.width), sparse.panel, finish)

        function.range("0", taken, sparse.width, lambda i: function.range("0", groups, 1, lambda n: group(i, n)))
        return taken

    def _panel(self, start: Pointers, index: str, masks: Masks) -> None:
        """All tiles of one width. They share the same vectors of the weight, which stay in cache."""
        function, body, tiles, pointers = self.function, self.body, self.tiles, self._at_column(start, index)
        height, count = tiles.height(len(masks)), sizes.product(self.stage.loops[loop] for loop in tiles.down)
        group = height * (_GROUP_TILES if self.cut >= 0 or self.is_direct else 2)
        if self.cut < 0:
            terms = sizes.product(self.stage.loops[loop] for loop in tiles.summed)
            tiles.fetch_weight(pointers[1], terms, body.value(f"udiv i64 {self.rows}, {height}"))

        def rows_from(first: str) -> None:
            left = body.value(f"sub i64 {self.rows}, {first}")
            is_last = body.value(f"icmp slt i64 {left}, {group + _SHORT_TILE}")
            taken = body.value(f"select i1 {is_last}, i64 {left}, i64 {group}")
            heights = self._heights(taken, height, count if isinstance(count, int) else None)
            if self.cut >= 0:
                self._clear(body.value(f"mul i64 {taken}, {len(masks) * tiles.lanes}"))
            self._run(0, pointers, first, heights, masks)
            if not self.is_direct:
                self._finish(pointers, self.sums, first, taken, masks)

        # A few rows past a whole group join it, and share its last tiles.
        stop = body.call(
            "i64", "llvm.smax.i64", ("i64", body.value(f"sub i64 {self.rows}, {_SHORT_TILE - 1}")), ("i64", "1")
        )
        function.range("0", stop, group, rows_from)

    def _clear(self, cells: str) -> None:
        function, lanes = self.function, self.tiles.lanes
        function.range(
            "0",
            cells,
            lanes,
            lambda i: function.store(function.advance(self.sums, i, "1"), "1", lanes, "zeroinitializer"),
        )

    def _heights(self, rows: str, height: int, known: int | None) -> list[tuple[int, str]]:
        """The heights of a group's tiles, each with the row at which those end. Single rows would leave units idle."""
        function, body = self.function, self.body
        if known is not None and (known < height or known % height == 0):
            return [(min(known, height), rows)]
        tall = function.round_down(rows, height)
        if known is not None and (known % height >= _SHORT_TILE or self.tiles.slides):
            return [(height, tall), (known % height, rows)]
        if height % _SHORT_TILE:  # 6 + 2 rows run better as 4 + 4.
            rest = body.value(f"sub i64 {rows}, {tall}")
            is_awkward = body.value(f"icmp eq i64 {body.value(f'lshr i64 {rest}, 1')}, 1")
            fewer = body.call("i64", "llvm.usub.sat.i64", ("i64", tall), ("i64", str(height)))
            tall = body.value(f"select i1 {is_awkward}, i64 {fewer}, i64 {tall}")
        single = body.value(f"urem i64 {body.value(f'sub i64 {rows}, {tall}')}, {_SHORT_TILE}")
        return [(height, tall), (_SHORT_TILE, body.value(f"sub i64 {rows}, {single}")), (1, rows)]

    def _run(
        self, depth: int, pointers: Pointers, first: str, heights: Sequence[tuple[int, str]], masks: Masks
    ) -> None:
        """The summed loops down to the one that is cut, and inside them the group's tiles."""
        function, body, tiles = self.function, self.body, self.tiles

        def group(at: Pointers, trips: str | None) -> None:
            start = "0"
            for height, stop in heights:

                def tile(row: str, height: int = height) -> None:
                    place = body.value(f"add i64 {first}, {row}")
                    totals = tiles.sums(at, place, height, masks, max(0, self.cut), trips)
                    if self.is_direct:
                        self._write_tile(at, place, totals, masks)
                    else:
                        self._keep_tile(function.advance(self.sums, row, str(len(masks) * tiles.lanes)), totals)

                function.range(start, stop, height, tile)
                start = stop

        if self.cut < 0:
            return group(pointers, None)
        loop, size = tiles.summed[depth], tiles.sizes[tiles.summed[depth]]

        def run(index: str) -> None:
            at = tiles.moved(pointers, loop, index)
            if depth < self.cut:
                return self._run(depth + 1, at, first, heights, masks)
            terms = self.run_length * sizes.product(self.stage.loops[inner] for inner in tiles.summed[depth + 1 :])
            tiles.fetch_weight(at[1], terms, body.value(f"udiv i64 {heights[-1][1]}, {heights[0][0]}"))
            return group(at, function.least(body.value(f"sub i64 {size}, {index}"), str(self.run_length)))

        return function.range("0", size, self.run_length if depth == self.cut else 1, run)

    def _keep_tile(self, start: Pointer, totals: Sequence[str]) -> None:
        function, tiles = self.function, self.tiles
        for cell, total in enumerate(totals):
            place = function.advance(start, cell * tiles.lanes, "1")
            if self.cut >= 0:
                total = self.body.value(f"fadd {tiles.kind} {function.load(place, '1', tiles.lanes)}, {total}")
            function.store(place, "1", tiles.lanes, total)

    def _write_tile(self, pointers: Pointers, first: str, totals: Sequence[str], masks: Masks) -> None:
        tiles, later = self.tiles, range(2, len(self.stage.accesses))
        rows = tiles.rows_at(pointers, first, len(totals) // len(masks), later)
        cells = [
            (tiles.moved(at, tiles.across, vector * tiles.lanes, later), masks[vector])
            for at, vector in itertools.product(rows, range(len(masks)))
        ]
        values: Iterable[str] = (self._finished(*cell, total, tiles.lanes, {}) for cell, total in zip(cells, totals))
        if masks[-1]:  # A load would wait for the store to the row before, which its unused lanes overlap.
            values = list(values)
        for (at, mask), value in zip(cells, values):
            self.function.store(at[len(self.stage.reads)], "1", tiles.lanes, value, mask)

    def _load(self, at: Pointers, i: int, lanes: int, mask: str | None) -> str:
        return self.function.load(at[i], self.tiles.strides[i][self.tiles.across], lanes, mask)

    def _finished(self, at: Pointers, mask: str | None, value: str, lanes: int, loaded: dict[int, str]) -> str:
        body, out = self.body, len(self.stage.reads)
        if self.accumulate:
            value = body.value(
                f"fadd {llvm.vector_type(self.tiles.dtype, lanes)} {self._load(at, out, lanes, mask)}, {value}"
            )
        if self.epilogue:
            inputs = [value, "", *(loaded.get(i) or self._load(at, i, lanes, mask) for i in range(2, out))]
            (value,) = emit.emit(body, self.epilogue, inputs, lanes, self.function.target)
        return value

    def _finish(self, pointers: Pointers, sums: Pointer, first: str, rows: str, masks: Masks) -> None:
        function, body, tiles, stage = self.function, self.body, self.tiles, self.stage
        out = len(stage.reads)
        # All vectors of a row go through the formula together, so that its dependent steps overlap.
        lanes = tiles.lanes << (len(masks) - 1).bit_length()
        width = len(masks) * tiles.lanes
        mask = masks[0]
        if len(masks) > 1 and (masks[-1] or lanes > width):
            mask = function.first_lanes(
                sizes.estimate(stage.loops[tiles.across]) % (tiles.vectors * tiles.lanes), lanes
            )

        steady = (i for i in range(2, out) if not any(stage.reads[i].varies(loop) for loop in tiles.down))
        shared = {i: self._load(pointers, i, lanes, mask) for i in steady}

        def finish(row: str, _: list[str]) -> Sequence[str]:
            (at,) = tiles.rows_at(pointers, body.value(f"add i64 {first}, {row}"), 1, range(2, len(pointers)))
            value = function.load(function.advance(sums, row, str(width)), "1", lanes, mask)

            def write() -> None:
                function.store(at[out], "1", lanes, self._finished(at, mask, value, lanes, shared), mask)

            function.within(at, function.bounds[out], write)
            return ()

        function.loop("0", rows, 1, (), finish)
