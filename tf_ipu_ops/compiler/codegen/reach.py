"""Code that finds where a shortened loop ends."""

from __future__ import annotations

from tf_ipu_ops.compiler.codegen.function import REACH, Function, Pointer
from tf_ipu_ops.compiler.schedule.blocks import Shortened
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.kernel import Stage


def _unit(stage: Stage, short: Shortened) -> int:
    """What the loop's length is always a multiple of, so that its vectors need no masks."""
    return short.granule if short.width == 1 and sizes.divide(stage.loops[short.loop], short.granule) else 1


def shortened(stage: Stage, short: Shortened) -> Stage:
    loops = list(stage.loops)
    loops[short.loop] = REACH * _unit(stage, short)
    return stage.with_loops(loops, lambda strides: strides)


def work_out(function: Function, stage: Stage, short: Shortened) -> None:
    """Gives `REACH` its value, from the function's next operand."""
    body, start = function.body, Pointer(function.next_operand(), short.reach.buffer)
    stride, full = function.number(short.reach.strides[-1]), function.number(stage.loops[short.loop])

    def larger(row: str, so_far: list[str]) -> list[str]:
        own = function.element(function.advance(start, row, stride))
        return [body.call("i64", "llvm.smax.i64", ("i64", so_far[0]), ("i64", own))]

    (most,) = function.loop("0", "%rows", 1, [("i64", "1")], larger)
    columns = function.round_down(body.value(f"add i64 {most}, {short.granule - 1}"), short.granule)
    # A row's columns may start anywhere in the first of its groups.
    groups = body.value(f"udiv i64 {body.value(f'add i64 {columns}, {2 * (short.width - 1)}')}, {short.width}")
    function.worked_out[REACH] = body.value(f"udiv i64 {function.least(groups, full)}, {_unit(stage, short)}")
