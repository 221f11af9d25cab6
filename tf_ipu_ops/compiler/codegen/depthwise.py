"""Code for a small depthwise convolution: a window slides along each line of the image, with its weights in registers.

Each pixel is loaded once for each line of the window, and added to the sums of all the windows that hold it.
"""

from __future__ import annotations

import itertools
from typing import Sequence

from tf_ipu_ops.compiler import emit, llvm
from tf_ipu_ops.compiler.codegen.function import Function, Pointer
from tf_ipu_ops.compiler.codegen.prefetch import Prefetcher
from tf_ipu_ops.compiler.schedule.streams import Stream
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.kernel import Contraction

_ZERO = "zeroinitializer"
_MOST_TAPS = 9
"""Of a window whose weights leave registers for the rest. Larger ones gain more from a tile that shares its loads."""


def applies(stage: Contraction) -> bool:
    taps = sizes.product(stage.loops[loop] for loop in stage.summed)
    is_shared = sum(map(stage.reads[1].varies, stage.kept)) == 1
    return isinstance(taps, int) and taps <= _MOST_TAPS and is_shared and slide(stage) > 0


def slide(stage: Contraction) -> int:
    """In a depthwise convolution, by how many taps each window follows the last along a line. Otherwise 0."""
    (image, weight), across = stage.reads[:2], stage.writes[0].strides.index(1)
    pixels, summed = [loop for loop in stage.kept if loop != across], stage.summed
    if not pixels or not summed or stage.packed or (image.strides[across], weight.strides[across]) != (1, 1):
        return 0
    taps = stage.loops[summed[-1]]
    if weight.varies(pixels[-1]) or not isinstance(taps, int) or taps > _MOST_TAPS:
        return 0
    steps = [(index.strides[pixels[-1]], index.strides[summed[-1]]) for index in image.indices]
    return next((n for n in (1, 2) if n <= taps and all(row == tap * n for row, tap in steps)), 0)


def generate(function: Function, stage: Contraction, streams: Sequence[Stream]) -> None:
    _Convolution(function, stage, streams).generate()


class _Convolution:
    def __init__(self, function: Function, stage: Contraction, streams: Sequence[Stream]) -> None:
        self.function, self.body, self.stage, self.slide = function, function.body, stage, slide(stage)
        self.across, self.dtype = stage.writes[0].strides.index(1), stage.reads[0].buffer.dtype
        *self.outer, self.along = (loop for loop in stage.kept if loop != self.across)
        *self.lines, self.tap = stage.summed
        self.taps = sizes.estimate(stage.loops[self.tap])
        self.sizes = [function.number(size) for size in stage.loops]
        inner = (self.across, self.along, self.tap)
        self.strides = [
            [function.number(stride, fixed=loop in inner or i != 0) for loop, stride in enumerate(x.strides)]
            for i, x in enumerate(function.operands)
        ]
        self.places = list(itertools.product(*(range(sizes.estimate(stage.loops[loop])) for loop in self.lines)))
        self.epilogue = [] if stage.epilogue is None else emit.expand([stage.epilogue], function.target)
        self.prefetcher = Prefetcher(function, streams, stage)

    def generate(self) -> None:
        function, size = self.function, self.stage.loops[self.across]
        lanes = function.machine.lanes(self.dtype)
        if function.target.vector_registers >= 3 * _MOST_TAPS and sizes.divide(size, 2 * lanes):
            lanes *= 2

        def channels(index: str, mask: str | None) -> None:
            self.lanes, self.mask, self.kind = lanes, mask, llvm.vector_type(self.dtype, lanes)
            start = self._moved(function.pointers, self.across, index)
            self.weights = [
                [self._load(self._moved(line, self.tap, tap), 1) for tap in range(self.taps)]
                for line in self._window(start)
            ]
            later = range(2, len(self.stage.reads))
            steady = (i for i in later if not any(map(self.stage.reads[i].varies, (*self.outer, self.along))))
            self.shared = {i: self._load(start, i) for i in steady}
            counts = [self.sizes[loop] for loop in self.outer]
            function.nest(counts, start, [[own[loop] for loop in self.outer] for own in self.strides], self._line)

        function.vectors(size, self.sizes[self.across], lanes, channels)

    def _moved(self, pointers: Sequence[Pointer], loop: int, index: str | int) -> list[Pointer]:
        return [self.function.advance(x, index, own[loop]) for x, own in zip(pointers, self.strides)]

    def _window(self, start: Sequence[Pointer]) -> list[Sequence[Pointer]]:
        """The operands at the start of each of a window's lines."""
        lines = []
        for place in self.places:
            lines.append(start)
            for loop, index in zip(self.lines, place):
                lines[-1] = self._moved(lines[-1], loop, index)
        return lines

    def _load(self, at: Sequence[Pointer], i: int) -> str:
        return self.function.load(at[i], self.strides[i][self.across], self.lanes, self.mask)

    def _line(self, start: Sequence[Pointer]) -> None:
        """One line of results. The sums of the windows that have begun are carried from pixel to pixel."""
        function, lines = self.function, self._window(start)
        pending = self._added([_ZERO] * -(-self.taps // self.slide), lines, range(self.taps - self.slide))
        fetch = self.prefetcher.start_run(self.sizes[self.along])

        def pixel(index: str, sums: Sequence[str]) -> list[str]:
            fetch(index)
            moved = [self._moved(line, self.along, index) for line in lines]
            done, *rest = self._added([*sums, _ZERO], moved, range(self.taps - self.slide, self.taps))
            self._write(moved[0], done)
            return rest

        function.loop("0", self.sizes[self.along], 1, [(self.kind, total) for total in pending[:-1]], pixel)

    def _added(self, sums: list[str], lines: Sequence[Sequence[Pointer]], columns: range) -> list[str]:
        """`sums` of consecutive windows, with those columns of the first of them."""
        function, bounds = self.function, self.function.bounds[0]
        for column, (line, weights) in itertools.product(columns, zip(lines, self.weights)):
            at = self._moved(line, self.tap, column)
            if bounds:
                at[0] = function.filled(at[0], function.inside(at, bounds), 0, self.lanes)
            value = self._load(at, 0)
            for window, tap in enumerate(range(column, -1, -self.slide)):
                sums[window] = self.function.fma(self.dtype, self.lanes, value, weights[tap], sums[window])
        return sums

    def _write(self, at: Sequence[Pointer], total: str) -> None:
        function, out = self.function, len(self.stage.reads)

        def write() -> None:
            value = total
            if self.epilogue:
                inputs = [total, "", *(self.shared.get(i) or self._load(at, i) for i in range(2, out))]
                (value,) = emit.emit(self.body, self.epilogue, inputs, self.lanes, function.target)
            function.store(at[out], "1", self.lanes, value, self.mask)

        function.within(at, function.bounds[out], write)
