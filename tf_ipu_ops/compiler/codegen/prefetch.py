"""Spreads over a contraction's innermost loop the prefetching of its streams, and of its own weight."""

from __future__ import annotations

from typing import Callable, Sequence

from tf_ipu_ops.compiler.codegen.function import ROWS, Function, Pointer, itemsize
from tf_ipu_ops.compiler.machine import LINE
from tf_ipu_ops.compiler.schedule.streams import Stream
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.kernel import Contraction


class Prefetcher:
    """Each cursor moves on by its step in every iteration of the innermost loop."""

    def __init__(self, function: Function, streams: Sequence[Stream], stage: Contraction) -> None:
        self.function = function
        body = self.body = function.body
        self.cursors: list[tuple[str, str]] = []
        self.lines = 1
        """The most that an iteration fetches of the weight. Two keep up with a pair of wide tiles."""
        self.weight = (body.value("alloca ptr"), body.value("alloca i64"))
        if not streams:
            return
        tile = function.machine.lanes(stage.reads[0].buffer.dtype) * function.target.vector_registers * 3 // 4
        iterations = body.value(f"udiv i64 {function.number(sizes.product(stage.loops))}, {tile}")
        iterations = body.value(f"add i64 {iterations}, 1")
        for stream in streams:
            base = function.next_operand()
            length = function.number(ROWS * stream.start.strides[-1] * itemsize(stream.start.buffer))
            if stream.in_next_block:
                base = body.value(f"getelementptr i8, ptr {base}, i64 {length}")
            self.cursors.append((body.value("alloca ptr"), body.value("alloca i64")))
            self._set(self.cursors[-1], base, length, iterations)

    def _set(self, cursor: tuple[str, str], start: str, length: str, iterations: str, lines: int = 1) -> None:
        step = self.function.least(self.body.value(f"udiv i64 {length}, {iterations}"), str(lines * LINE))
        self.body.line(f"store ptr {start}, ptr {cursor[0]}")
        self.body.line(f"store i64 {step}, ptr {cursor[1]}")

    def follow(self, start: Pointer, row_bytes: int, tiles: str) -> None:
        """From now on, `tiles` iterations fetch `row_bytes` of the weight."""
        tiles = self.body.call("i64", "llvm.smax.i64", ("i64", tiles), ("i64", "1"))
        self.lines = max(1, row_bytes // (2 * LINE))
        self._set(self.weight, start.address, str(row_bytes), tiles, self.lines)
        if self.weight not in self.cursors:
            self.cursors.append(self.weight)

    def start_run(self, trips: str) -> Callable[[str], None]:
        """Call before the innermost loop. Returns what to call inside it, with its index."""
        body, starts = self.body, []
        for place, step_place in self.cursors:
            start, step = body.value(f"load ptr, ptr {place}"), body.value(f"load i64, ptr {step_place}")
            end = body.value(f"getelementptr i8, ptr {start}, i64 {body.value(f'mul i64 {trips}, {step}')}")
            body.line(f"store ptr {end}, ptr {place}")
            starts.append((start, step, self.lines if place == self.weight[0] else 1))

        def fetch(index: str) -> None:
            for start, step, lines in starts:
                address = body.value(f"getelementptr i8, ptr {start}, i64 {body.value(f'mul i64 {index}, {step}')}")
                for line in range(lines):
                    self.function.prefetch(body.value(f"getelementptr i8, ptr {address}, i64 {line * LINE}"))

        return fetch
