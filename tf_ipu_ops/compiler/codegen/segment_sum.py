"""Code for a segment sum: a block of rows is cleared, and the labels are scanned for those that fall in it."""

from __future__ import annotations

from tf_ipu_ops.compiler import llvm
from tf_ipu_ops.compiler.codegen.function import Function, Pointer
from tf_ipu_ops.ir import dtypes
from tf_ipu_ops.ir.kernel import SegmentSum

_SCAN = 32


def generate(function: Function, stage: SegmentSum) -> None:
    body = function.body
    position, labels, data, out = function.pointers
    lanes = function.target.vector_bytes // dtypes.ITEMSIZE[out.buffer.dtype]
    kind, label_type = llvm.vector_type(out.buffer.dtype, lanes), llvm.scalar_type(labels.buffer.dtype)
    rows, count, width = (function.number(size) for size in (*(stage.loops or (1,)), stage.count, stage.width))
    is_narrow = label_type != "i64"
    first = body.value(f"ptrtoint ptr {position.address} to {label_type}")
    limit = body.value(f"trunc i64 {rows} to {label_type}") if is_narrow else rows

    def update(target: Pointer, length: str, source: Pointer | None) -> None:
        """Adds `source` to `target`, or clears it."""

        def vector(index: str, mask: str | None) -> None:
            at, value = function.advance(target, index, "1"), "zeroinitializer"
            if source:
                terms = [function.load(p, "1", lanes, mask) for p in (at, function.advance(source, index, "1"))]
                value = body.value(f"fadd {kind} {terms[0]}, {terms[1]}")
            function.store(at, "1", lanes, value, mask)

        whole = function.round_down(length, lanes)
        function.range("0", whole, lanes, lambda i: vector(i, None))
        rest = body.value(f"sub i64 {length}, {whole}")
        function.range(whole, length, lanes, lambda i: vector(i, function.first_lanes(rest, lanes)))

    def visit(index: str) -> None:
        label = body.value(f"load {label_type}, ptr {function.advance(labels, index, '1').address}")
        row = body.value(f"sub {label_type} {label}, {first}")

        def add() -> None:
            wide = body.value(f"zext {label_type} {row} to i64") if is_narrow else row
            update(function.advance(out, wide, width), width, function.advance(data, index, width))

        function.when(body.value(f"icmp ult {label_type} {row}, {limit}"), add)

    def scan(index: str) -> None:
        vector = f"<{_SCAN} x {label_type}>"
        batch = function.load(function.advance(labels, index, "1"), "1", _SCAN)
        offsets = body.value(f"sub {vector} {batch}, {function.splat(first, label_type, _SCAN)}")
        inside = body.value(f"icmp ult {vector} {offsets}, {function.splat(limit, label_type, _SCAN)}")
        found = body.value(f"icmp ne i{_SCAN} {body.value(f'bitcast <{_SCAN} x i1> {inside} to i{_SCAN}')}, 0")
        stop = body.value(f"add i64 {index}, {_SCAN}")
        function.when(found, lambda: function.range(index, stop, 1, visit))

    update(out, body.value(f"mul i64 {rows}, {width}"), None)
    scanned = function.round_down(count, _SCAN)
    function.range("0", scanned, _SCAN, scan)
    function.range(scanned, count, 1, visit)
