"""Code that quantizes blocks of terms. A block stays in registers from its loads to its stores."""

from __future__ import annotations

from typing import Sequence

from tf_ipu_ops.compiler import emit, llvm
from tf_ipu_ops.compiler.codegen.function import Function, Pointer
from tf_ipu_ops.ir import quantization
from tf_ipu_ops.ir.formula import Expr
from tf_ipu_ops.ir.kernel import Quantization


def generate(function: Function, stage: Quantization) -> None:
    body, lanes = function.body, function.lanes_for(stage.width, 4)
    integers, count = llvm.vector_type("int32", lanes), llvm.scalar_type("int32")
    masks = {
        start: None if start + lanes <= stage.width else function.first_lanes(stage.width - start, lanes)
        for start in range(0, stage.width, lanes)
    }

    def evaluated(formulas: Sequence[Expr], *inputs: str) -> list[str]:
        return emit.emit(body, emit.expand(formulas, function.target), inputs, lanes, function.target)

    def block(pointers: Sequence[Pointer]) -> None:
        source, out = pointers
        mixed, largest = {}, ""
        for start, mask in masks.items():
            places = (function.advance(source, part * stage.width + start, "1") for part in range(stage.parts))
            *mixed[start], own = evaluated(
                quantization.mixing(stage), *(function.load(place, "1", lanes, mask) for place in places)
            )
            if mask:
                own = body.value(f"select <{lanes} x i1> {mask}, {integers} {own}, {integers} zeroinitializer")
            if largest:
                own = body.call(integers, f"llvm.smax.v{lanes}i32", (integers, own), (integers, largest))
            largest = own
        largest = body.call(count, f"llvm.vector.reduce.smax.v{lanes}i32", (integers, largest))
        scale, inverse = evaluated(quantization.scaling(stage), function.splat(largest, count, lanes))
        function.store(out, "1", lanes, scale, function.first_lanes(1, lanes))
        for start, mask in masks.items():
            for i, word in enumerate(evaluated(quantization.rounding(stage), *mixed[start], inverse)):
                function.store(function.advance(out, 1 + i * stage.width + start, "1"), "1", lanes, word, mask)

    strides = [[function.number(stride) for stride in access.strides] for access in stage.accesses]
    function.nest([function.number(size) for size in stage.loops], function.pointers, strides, block)
