"""Code for a gather: a copy of one row for each index, or a vector of single elements at a time."""

from __future__ import annotations

from typing import Sequence

from tf_ipu_ops.compiler import llvm
from tf_ipu_ops.compiler.codegen.function import Function, Pointer, itemsize
from tf_ipu_ops.ir.kernel import Gather


def generate(function: Function, stage: Gather) -> None:
    if not stage.loops:
        stage = stage.with_loops((1,), lambda strides: (0,))
    body, last = function.body, len(stage.loops) - 1
    strides = [[function.number(s, fixed=i == last) for i, s in enumerate(x.strides)] for x in stage.accesses]
    *counts, length = (function.number(size) for size in stage.loops)
    limit, pitch = function.number(stage.limit), function.number(stage.pitch)
    index_type = llvm.scalar_type(stage.reads[1].buffer.dtype)
    lanes = function.lanes_for(stage.loops[last], max(4, itemsize(stage.writes[0].buffer)))

    def safe(index: str, kind: str, bound: str) -> str:
        """`kind` spells a scalar or a vector of the type that it is formatted with."""
        wide = kind.format("i64")
        index = index if index_type == "i64" else body.value(f"sext {kind.format(index_type)} {index} to {wide}")
        is_valid = body.value(f"icmp ult {wide} {index}, {bound}")
        return body.value(f"select {kind.format('i1')} {is_valid}, {wide} {index}, {wide} zeroinitializer")

    def row(pointers: Sequence[Pointer]) -> None:
        table, indices, out = pointers
        along, index_step, step = (own[last] for own in strides)
        if index_step == "0":
            table = function.advance(table, safe(function.element(indices), "{}", limit), pitch)

        def vector(i: str, mask: str | None) -> None:
            start, offsets = function.advance(table, i, along), None
            if index_step != "0":
                picks = function.load(function.advance(indices, i, index_step), index_step, lanes, mask)
                picks = safe(picks, f"<{lanes} x {{}}>", function.splat(limit, "i64", lanes))
                offsets = body.value(f"mul <{lanes} x i64> {picks}, {function.splat(pitch, 'i64', lanes)}")
            value = function.load(start, along, lanes, mask, offsets)
            function.store(function.advance(out, i, step), step, lanes, value, mask)

        function.vectors(stage.loops[last], length, lanes, vector)

    function.nest(counts, function.pointers, strides, row)
