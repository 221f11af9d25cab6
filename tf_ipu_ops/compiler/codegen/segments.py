"""Code for the stages that combine whole rows: segment reductions in both their forms, and scans."""

from __future__ import annotations

from typing import Sequence

from tf_ipu_ops.compiler import emit, llvm
from tf_ipu_ops.compiler.codegen.function import Function, Pointer, itemsize
from tf_ipu_ops.ir.formula import apply, placeholder
from tf_ipu_ops.ir.kernel import LinkedReduction, Linking, RowStage, Scan, SegmentReduction, identity
from tf_ipu_ops.ir.sizes import Dim


class _Rows:
    """What those stages share: their loops' numbers, and their primitive on vectors and rows."""

    def __init__(self, function: Function, stage: RowStage, unrolled: int = 1) -> None:
        self.function, self.stage, out = function, stage, stage.writes[0].buffer
        self.counts = [function.number(size) for size in stage.loops]
        self.strides = [[function.number(stride) for stride in access.strides] for access in stage.accesses]
        self.width = function.number(stage.width)
        self.lanes = function.lanes_for(stage.width, max(1, itemsize(out) // unrolled))
        self.start = llvm.splat_constant(identity(stage.primitive, out.dtype), out.dtype, self.lanes)
        operands = (placeholder(i, out.dtype) for i in range(2))
        self._formula = emit.expand([apply(stage.primitive, *operands)], function.target)

    def combined(self, a: str, b: str) -> str:
        return emit.emit(self.function.body, self._formula, (a, b), self.lanes, self.function.target)[0]

    def clear(self, out: Pointer, size: Dim, count: str) -> None:
        function, lanes = self.function, self.lanes
        function.vectors(
            size,
            count,
            lanes,
            lambda i, mask: function.store(function.advance(out, i, "1"), "1", lanes, self.start, mask),
        )

    def update(self, out: Pointer, row: Pointer) -> None:
        function, lanes = self.function, self.lanes

        def vector(index: str, mask: str | None) -> None:
            places = [function.advance(pointer, index, "1") for pointer in (out, row)]
            total = self.combined(*(function.load(place, "1", lanes, mask) for place in places))
            function.store(places[0], "1", lanes, total, mask)

        function.vectors(self.stage.width, self.width, lanes, vector)


def _index(function: Function, pointer: Pointer) -> str:
    value = function.element(pointer)
    return value if pointer.buffer.dtype == "int64" else function.body.value(f"sext i32 {value} to i64")


def reduction(function: Function, stage: SegmentReduction, is_partial: bool) -> None:
    rows, count, size = _Rows(function, stage), function.number(stage.count), stage.count * stage.width
    elements, batch = function.number(size), sum(stride != 0 for stride in stage.writes[0].strides)

    def add(pointers: Sequence[Pointer]) -> None:
        row, labels, out = pointers
        label = _index(function, labels)
        is_kept = function.body.value(f"icmp ult i64 {label}, {count}")
        function.when(is_kept, lambda: rows.update(function.advance(out, label, rows.width), row))

    def example(pointers: Sequence[Pointer]) -> None:
        if not is_partial:
            rows.clear(pointers[2], size, elements)
        function.nest(rows.counts[batch:], pointers, [own[batch:] for own in rows.strides], add)

    function.nest(rows.counts[:batch], function.pointers, rows.strides, example)


def linking(function: Function, stage: Linking) -> None:
    """Each row, from the last to the first, goes to the front of its list."""
    body, (labels, links) = function.body, function.pointers
    count, rows, lanes = function.number(stage.count), function.number(stage.rows), function.target.vector_bytes // 8

    def end(index: str, mask: str | None) -> None:
        function.store(function.advance(links, index, "1"), "1", lanes, llvm.splat_constant(-1, "int64", lanes), mask)

    def link(index: str) -> None:
        row = body.value(f"sub i64 {body.value(f'sub i64 {rows}, {index}')}, 1")
        label = _index(function, function.advance(labels, row, "1"))

        def prepend() -> None:
            head = function.advance(links, label, "1")
            following = function.advance(function.advance(links, count, "1"), row, "1")
            body.line(f"store i64 {function.element(head)}, ptr {following.address}")
            body.line(f"store i64 {row}, ptr {head.address}")

        function.when(body.value(f"icmp ult i64 {label}, {count}"), prepend)

    function.vectors(stage.count, count, lanes, end)
    function.range("0", rows, 1, link)


def linked_reduction(function: Function, stage: LinkedReduction) -> None:
    body, rows, pitch = function.body, _Rows(function, stage), function.number(stage.pitch)

    def segment(pointers: Sequence[Pointer]) -> None:
        data, head, following, out = pointers
        rows.clear(out, stage.width, rows.width)
        first, before = function.element(head), body.block
        test, visit, done = (body.new_label() for _ in range(3))
        body.line(f"br label %{test}")
        body.start_block(test)
        row, fill = body.reserve(), body.placeholder()
        body.line(f"br i1 {body.value(f'icmp slt i64 {row}, 0')}, label %{done}, label %{visit}")
        body.start_block(visit)
        later = function.element(function.advance(following, row, "1"))
        rows.update(out, function.advance(data, row, pitch))
        fill(f"{row} = phi i64 [{first}, %{before}], [{later}, %{body.block}]")
        body.line(f"br label %{test}")
        body.start_block(done)

    function.nest(rows.counts, function.pointers, rows.strides, segment)


def scan(function: Function, stage: Scan) -> None:
    """A strip of columns at a time, whose running totals stay in registers."""
    rows, length = _Rows(function, stage, unrolled=4), function.number(stage.length)
    step = function.number(-stage.width if stage.is_reversed else stage.width)
    first = function.number((stage.length - 1) * stage.width if stage.is_reversed else 0)
    kind = llvm.vector_type(stage.writes[0].buffer.dtype, rows.lanes)

    def example(pointers: Sequence[Pointer]) -> None:
        def strip(column: str, mask: str | None) -> None:
            starts = [function.advance(function.advance(pointer, first, "1"), column, "1") for pointer in pointers]

            def row(index: str, before: list[str]) -> list[str]:
                source, out = (function.advance(start, index, step) for start in starts)
                total = rows.combined(before[0], function.load(source, "1", rows.lanes, mask))
                function.store(out, "1", rows.lanes, before[0] if stage.is_exclusive else total, mask)
                return [total]

            function.loop("0", length, 1, [(kind, rows.start)], row)

        function.vectors(stage.width, rows.width, rows.lanes, strip)

    function.nest(rows.counts, function.pointers, rows.strides, example)
