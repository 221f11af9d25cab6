"""Spreads the prefetching of a contraction's streams evenly over its innermost loop."""

from __future__ import annotations

from typing import Callable, Sequence

from tf_ipu_ops.compiler.codegen.function import ROWS, Function, itemsize
from tf_ipu_ops.compiler.schedule.streams import Stream

_LINE = 64


class Prefetcher:
    """`runs` estimates how often the innermost loop starts in one call, and `trips` is its length."""

    def __init__(self, function: Function, streams: Sequence[Stream], runs: str, trips: str) -> None:
        self.body = body = function.body
        self.started = body.value("alloca i64")
        body.line(f"store i64 0, ptr {self.started}")
        self.streams = []
        for stream in streams:
            size = itemsize(stream.start.buffer)
            base, length = function.next_operand(), function.number(ROWS * stream.start.strides[-1] * size)
            if stream.in_next_block:
                base = body.value(f"getelementptr i8, ptr {base}, i64 {length}")
            share = body.value(f"udiv i64 {length}, {runs}")
            step = function.number(stream.pitch * size) if stream.pitch else body.value(f"udiv i64 {share}, {trips}")
            last = body.value(f"sub i64 {length}, {_LINE if stream.pitch else share}")
            self.streams.append((base, str(_LINE // 2) if stream.pitch else share, last, step))

    def start_run(self) -> Callable[[str], None]:
        """Call before the innermost loop. Returns what to call inside it, with its index."""
        body = self.body
        count = body.value(f"load i64, ptr {self.started}")
        body.line(f"store i64 {body.value(f'add i64 {count}, 1')}, ptr {self.started}")
        starts = []
        for base, share, last, step in self.streams:
            offset = body.call("i64", "llvm.smin.i64", ("i64", body.value(f"mul i64 {count}, {share}")), ("i64", last))
            starts.append((body.value(f"getelementptr i8, ptr {base}, i64 {offset}"), step))

        def fetch(index: str) -> None:
            body.declare("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
            for start, step in starts:
                address = body.value(f"getelementptr i8, ptr {start}, i64 {body.value(f'mul i64 {index}, {step}')}")
                body.line(f"call void @llvm.prefetch.p0(ptr {address}, i32 0, i32 2, i32 1)")  # Into the second level.

        return fetch
