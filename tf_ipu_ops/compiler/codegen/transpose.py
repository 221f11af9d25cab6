"""Code for a copy that exchanges the contiguous axis: square tiles are turned in registers."""

from __future__ import annotations

from typing import Sequence

from tf_ipu_ops.compiler import llvm
from tf_ipu_ops.compiler.codegen.function import Function, Pointer
from tf_ipu_ops.compiler.target import Target
from tf_ipu_ops.ir import dtypes, sizes
from tf_ipu_ops.ir.kernel import POSITIONS, Map


def _side(stage: Map, target: Target) -> int:
    return target.vector_bytes // dtypes.ITEMSIZE[stage.writes[0].buffer.dtype]


def applies(stage: Map, target: Target) -> bool:
    if [value.op for value in stage.values] != ["input"] or len(stage.reads) != 1 or any(stage.reductions):
        return False
    read, write = stage.accesses
    if (
        read.buffer is POSITIONS
        or any(access.bounds for access in stage.accesses)
        or dtypes.ITEMSIZE[read.buffer.dtype] < 4
        or not all(1 in a.strides for a in (read, write))
    ):
        return False
    loops = {read.strides.index(1), write.strides.index(1)}
    return len(loops) == 2 and all(sizes.estimate(stage.loops[loop]) >= _side(stage, target) // 2 for loop in loops)


def generate(function: Function, stage: Map) -> None:
    body, side = function.body, _side(stage, function.target)
    kind = llvm.vector_type(stage.writes[0].buffer.dtype, side)
    along, down = (access.strides.index(1) for access in stage.accesses)
    order = [loop for loop in range(len(stage.loops)) if loop not in (along, down)] + [along, down]
    counts = [function.number(size) for size in stage.loops]
    strides = [[function.number(s, fixed=s == 1) for s in access.strides] for access in stage.accesses]

    def turn(source: Pointer, target: Pointer, left: dict[int, str] | None) -> list[str]:
        """In a tile at the edge, which `left` measures, rows past the last repeat it."""

        def row(number: int, loop: int) -> str | int:
            if left is None:
                return number
            last = body.value(f"sub i64 {left[loop]}, 1")
            return function.least(str(number), last)

        load_mask, store_mask = (function.first_lanes(left[i], side) if left else None for i in (along, down))
        vectors = [
            function.load(function.advance(source, row(i, down), strides[0][down]), "1", side, load_mask)
            for i in range(side)
        ]
        picks = [lane // 2 + lane % 2 * side for lane in range(2 * side)]
        for _ in range(side.bit_length() - 1):
            pairs = zip(vectors[: side // 2], vectors[side // 2 :])
            vectors = [function.shuffle(a, b, kind, half) for a, b in pairs for half in (picks[:side], picks[side:])]
        for i in reversed(range(side)):  # Backwards, so that the true last row is written after its repeats.
            function.store(
                function.advance(target, row(i, along), strides[1][along]), "1", side, vectors[i], store_mask
            )
        return []

    def level(depth: int, pointers: Sequence[Pointer], left: dict[int, str]) -> None:
        if depth == len(order):
            fewest = function.least(left[along], left[down])
            source, target = pointers
            whole = body.value(f"icmp sge i64 {fewest}, {side}")
            function.choose(whole, (), lambda: turn(source, target, None), lambda: turn(source, target, left))
            return
        loop = order[depth]

        def iteration(index: str) -> None:
            moved = [function.advance(pointer, index, s[loop]) for pointer, s in zip(pointers, strides)]
            level(depth + 1, moved, {**left, loop: body.value(f"sub i64 {counts[loop]}, {index}")})

        function.range("0", counts[loop], side if loop in (along, down) else 1, iteration)

    level(0, function.pointers, {})
