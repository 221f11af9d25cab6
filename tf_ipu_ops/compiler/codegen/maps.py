"""Code for a map: formulas evaluated a vector at a time, with their reductions held in registers."""

from __future__ import annotations

import functools
from typing import Callable, NamedTuple, Sequence

from tf_ipu_ops.compiler import emit, llvm
from tf_ipu_ops.compiler.codegen import periods
from tf_ipu_ops.compiler.codegen.function import Function, Pointer, operands_of
from tf_ipu_ops.compiler.costs import Costs
from tf_ipu_ops.compiler.target import Target
from tf_ipu_ops.ir import dtypes, sizes
from tf_ipu_ops.ir.formula import Expr, apply, const, placeholder
from tf_ipu_ops.ir.kernel import POSITIONS, Map, Store, identity
from tf_ipu_ops.ir.sizes import Dim

_NARROW_ROW_BYTES = 512
_SHORT_LOOP = 8
_LONG_FORMULA = 32


class _Lanes(NamedTuple):
    """Which lanes of the current vector hold elements."""

    mask: Callable[[], str | None]
    whole: str | None = None
    """A condition under which all do, if that is found only at run time."""


def generate(function: Function, stage: Map, partial: Sequence[bool], streamed_bytes: Dim) -> None:
    pointers, lanes = list(function.pointers), function.machine.lanes("float32")
    periodic = {i: sizes.estimate(stage.loops[-1]) for i in periods.periodic_reads(stage, lanes)}
    for i, period in periodic.items():
        pointers[i] = periods.repeated(function, pointers[i], period, lanes)
    nest = _Nest(function, periods.flattened(stage) if periodic else stage, partial, pointers)
    nest.periods = periodic
    if streamed_bytes and len(stage.loops) == 1 and not any(function.bounds) and function.target.is_x86:
        nest.bypassing = _should_bypass_cache(function, stage, streamed_bytes)
    nest.generate()
    if nest.bypassing:  # Such stores are not ordered with the others that tell threads a block is done.
        function.body.declare("declare void @llvm.x86.sse.sfence()")
        function.when(nest.bypassing, lambda: function.body.line("call void @llvm.x86.sse.sfence()"))


def _should_bypass_cache(function: Function, stage: Map, streamed_bytes: Dim) -> str | None:
    """A condition under which to store around the cache, which spares reading what is about to be overwritten.

    The results must be too large for the cache, aligned, and not in place of an operand that is being read anyway.
    """
    if any(write.strides != (1,) or dtypes.ITEMSIZE[write.buffer.dtype] < 4 for write in stage.writes):
        return None
    body, reads = function.body, function.pointers[: len(stage.reads)]
    tests = [f"icmp sge i64 {function.number(streamed_bytes)}, {Costs(function.machine).uncached_bytes}"]
    for write in function.pointers[len(stage.reads) :]:
        address = body.value(f"ptrtoint ptr {write.address} to i64")
        tests.append(f"icmp eq i64 {body.value(f'and i64 {address}, 63')}, 0")
        dense = (read for read, access in zip(reads, stage.reads) if access.strides == (1,))
        tests += [f"icmp ne ptr {write.address}, {read.address}" for read in dense]
    return functools.reduce(lambda a, b: body.value(f"and i1 {a}, {b}"), map(body.value, tests))


def _vector_loop(stage: Map, native: int) -> int:
    """The loop that wastes the fewest lanes and needs the fewest gathers."""

    def cost(loop: int) -> float:
        size = stage.loops[loop]
        waste = -(-size // native) * native / size if isinstance(size, int) else 1
        dense = [1] * len(stage.reads) + [len(store.values) for store in stage.stores]
        gathers = sum(
            a.strides[loop] not in (0, n) and a.buffer is not POSITIONS for a, n in zip(stage.accesses, dense)
        )
        masks = sum(bound.strides[loop] != 0 for access in stage.accesses for bound in access.bounds)
        folds = sum(write.strides[loop] == 0 for write in stage.writes) * native / sizes.estimate(size)
        return waste * (stage.cost + 2 * len(stage.accesses) + 3 * native * gathers + 4 * masks) + 8 * folds

    return min(reversed(range(len(stage.loops))), key=cost)


def _lanes(stage: Map, size: Dim, native: int) -> int:
    """A formula is a chain of dependent steps, so the longer it is, the more vectors must be in flight at once."""
    if isinstance(size, int) and size <= native:
        return 1 << (size - 1).bit_length()
    is_broad = any(len(store.values) > 1 for store in stage.stores) or (len(stage.stores) > 3 and stage.reads[0].bounds)
    lanes = native * (1 if is_broad else 4 if stage.cost >= _LONG_FORMULA else 2)
    while isinstance(size, int) and lanes > native and -size % lanes >= native:
        lanes //= 2
    return lanes


@functools.lru_cache(maxsize=None)
def _combination(primitive: str, dtype: str, target: Target) -> list[Expr]:
    return emit.expand([apply(primitive, placeholder(0, dtype), placeholder(1, dtype))], target)


class _Nest:
    def __init__(self, function: Function, stage: Map, partial: Sequence[bool], pointers: Sequence[Pointer]) -> None:
        if not stage.loops:
            stage = stage.with_loops((1,), lambda strides: (1,))
        operands, bounds = operands_of(stage)
        self.bounds = function.bounds if any(bounds) else [[] for _ in bounds]
        self.function, self.stage, self.pointers = function, stage, pointers
        self.values = emit.expand(stage.values, function.target)
        plain = [w for w, primitive in zip(stage.writes, stage.reductions) if primitive is None]
        widths = [dtypes.ITEMSIZE[a.buffer.dtype] for a in (*stage.reads, *plain) if 0 not in a.strides[-1:]]
        native = function.target.vector_bytes // (8 if widths and min(widths) == 8 else 4)
        self.vector = _vector_loop(stage, native)
        self.lanes = _lanes(stage, stage.loops[self.vector], native)
        self.order = self._loop_order()
        self.sizes = [
            function.number(n, fixed=i == self.vector and self._is_short()) for i, n in enumerate(stage.loops)
        ]
        self.strides = [
            [function.number(stride, fixed=i == self.vector) for i, stride in enumerate(access.strides)]
            for access in operands
        ]
        # From this depth inwards, an access stays at one address: it is loaded, or accumulated, outside those loops.
        self.depths = [
            max((depth + 1 for depth, loop in enumerate(self.order) if access.varies(loop)), default=0)
            for access in stage.accesses
        ]
        self.first_write = len(stage.reads)
        self.revisits = [
            0 in (write.strides[loop] for loop in self.order[:depth])
            for write, depth in zip(stage.writes, self.depths[self.first_write :])
        ]
        self.partial = partial
        self.bypassing: str | None = None
        self.periods: dict[int, int] = {}
        """The reads that repeat along the last loop, and after how many elements."""

    def _is_short(self) -> bool:
        size = self.stage.loops[self.vector]
        return isinstance(size, int) and size <= self.lanes

    def _loop_order(self) -> list[int]:
        """The vector loop is innermost, unless a sum of whole vectors can stay in registers inside it."""
        stage, vector = self.stage, self.vector
        outer = [loop for loop in range(len(stage.loops)) if loop != vector]
        size = stage.loops[vector]
        if outer and any(write.strides[vector] != 0 and write.strides[outer[-1]] == 0 for write in stage.writes):
            trips = stage.loops[outer[-1]]
            is_narrow = isinstance(size, int) and 4 * size <= _NARROW_ROW_BYTES
            if is_narrow or (outer[-1] > vector and sizes.estimate(trips, 1) <= _SHORT_LOOP):
                return [*outer[:-1], vector, outer[-1]]
        return [*outer, vector]

    def generate(self) -> None:
        stage = self.stage
        for i, (write, store) in enumerate(zip(stage.writes, stage.stores)):
            if store.reduction and self.revisits[i] and not self.partial[i]:
                start = Store((const(identity(store.reduction, write.buffer.dtype), write.buffer.dtype),))
                loops = tuple(1 if stride == 0 else size for size, stride in zip(stage.loops, write.strides))
                fill = Map(loops, (), (write,), len(loops), stage.origin, (start,)).simplified()
                _Nest(self.function, fill, (False,), [self.pointers[self.first_write + i]]).generate()
        self._level(0, self.pointers, {}, {}, _Lanes(lambda: None))

    def _level(
        self, depth: int, pointers: Sequence[Pointer], loaded: dict[int, str], sums: dict[int, str], lanes: _Lanes
    ) -> dict[int, str]:
        """Emits the loops from `depth` inwards, and returns the new values of the running `sums`."""
        stage = self.stage
        here = [i for i, own in enumerate(self.depths) if own == depth]
        reads = [i for i in here if i < self.first_write]
        loaded = {**loaded, **dict(zip(reads, self._load(reads, pointers, lanes)))}
        opened = [i for i in here if i >= self.first_write and self._store(i).reduction]
        sums = {**sums, **{i: self._identity(i) for i in opened}}
        if depth == len(self.order):
            sums = self._evaluate(pointers, loaded, sums, lanes)
        else:
            loop = self.order[depth]

            def iteration(index: str, carried: Sequence[str]) -> list[str]:
                moved = [self.function.advance(p, index, s[loop]) for p, s in zip(pointers, self.strides)]
                for i, period in self.periods.items() if loop == len(stage.loops) - 1 else ():
                    phase = self.function.body.value(f"urem i64 {index}, {period}")
                    moved[i] = self.function.advance(pointers[i], phase, "1")
                active = self._active_lanes(index) if loop == self.vector else lanes
                return list(self._level(depth + 1, moved, loaded, dict(zip(sums, carried)), active).values())

            if loop == self.vector and self._is_short():
                results = iteration("0", list(sums.values()))
            else:
                carried = [(self._type(i), value) for i, value in sums.items()]
                step = self.lanes if loop == self.vector else 1
                results = self.function.loop("0", self.sizes[loop], step, carried, iteration)
            sums = dict(zip(sums, results))
        for i in opened:
            again = self.revisits[i - self.first_write] or self.partial[i - self.first_write]
            self._close(
                i, pointers[i], sums.pop(i), again, lanes if stage.accesses[i].strides[self.vector] != 0 else None
            )
        return sums

    def _active_lanes(self, index: str) -> _Lanes:
        function, size = self.function, self.stage.loops[self.vector]
        if sizes.divide(size, self.lanes) is not None:
            return _Lanes(lambda: None)
        if isinstance(size, int) and size < self.lanes:
            return _Lanes(lambda: function.first_lanes(size, self.lanes))
        left = function.body.value(f"sub i64 {self.sizes[self.vector]}, {index}")
        return _Lanes(
            lambda: function.first_lanes(left, self.lanes), function.body.value(f"icmp sge i64 {left}, {self.lanes}")
        )

    def _masking(self, lanes: _Lanes, kinds: Sequence[str], work: Callable[[str | None], Sequence[str]]) -> list[str]:
        """Emits `work` for whole vectors and for the last one. The formula between is emitted only once."""
        if lanes.whole is None:
            return list(work(lanes.mask()))
        return self.function.choose(lanes.whole, kinds, lambda: work(None), lambda: work(lanes.mask()))

    def _load(self, reads: Sequence[int], pointers: Sequence[Pointer], lanes: _Lanes) -> list[str]:
        def load(mask: str | None) -> list[str]:
            return [self._read(i, pointers, mask) for i in reads]

        return self._masking(lanes, [self._type(i) for i in reads], load) if reads else []

    def _read(self, i: int, pointers: Sequence[Pointer], mask: str | None) -> str:
        function, stride, access = self.function, self.strides[i][self.vector], self.stage.reads[i]
        if not self.bounds[i]:
            return function.load(pointers[i], stride, self.lanes, mask)
        is_uniform = all(self.strides[position][self.vector] == "0" for position, _ in self.bounds[i])
        if is_uniform and stride in ("0", "1") and access.buffer is not POSITIONS:
            pointer = function.filled(pointers[i], function.inside(pointers, self.bounds[i]), access.filler, self.lanes)
            return function.load(pointer, stride, self.lanes, mask)
        inside = self._inside(i, pointers, mask)
        if stride == "0" and access.buffer is not POSITIONS:  # One element, which may be read only if a lane wants it.
            wanted = function.body.value(f"bitcast <{self.lanes} x i1> {inside} to i{self.lanes}")
            pointer = function.filled(pointers[i], function.body.value(f"icmp ne i{self.lanes} {wanted}, 0"), 0, 1)
            value = function.load(pointer, stride, self.lanes)
        else:
            value = function.load(pointers[i], stride, self.lanes, inside)
        kind, filler = self._type(i), llvm.splat_constant(access.filler, access.buffer.dtype, self.lanes)
        return function.body.value(f"select <{self.lanes} x i1> {inside}, {kind} {value}, {kind} {filler}")

    def _inside(self, i: int, pointers: Sequence[Pointer], mask: str | None) -> str | None:
        """The lanes of `mask` that are within the bounds of access `i`."""
        function, lanes = self.function, self.lanes
        for position, limit in self.bounds[i]:
            positions = function.load(pointers[position], self.strides[position][self.vector], lanes)
            test = function.body.value(f"icmp ult <{lanes} x i64> {positions}, {function.splat(limit, 'i64', lanes)}")
            mask = function.body.value(f"and <{lanes} x i1> {mask}, {test}") if mask else test
        return mask

    def _evaluate(
        self, pointers: Sequence[Pointer], loaded: dict[int, str], sums: dict[int, str], lanes: _Lanes
    ) -> dict[int, str]:
        function = self.function
        inputs = [loaded[i] for i in range(self.first_write)]
        results = iter(emit.emit(function.body, self.values, inputs, self.lanes, function.target))
        values = {self.first_write + i: [next(results) for _ in s.values] for i, s in enumerate(self.stage.stores)}

        def write(mask: str | None) -> list[str]:
            for i, vectors in values.items():
                if i in sums:
                    continue
                if self.bounds[i] and all(self.strides[position][self.vector] == "0" for position, _ in self.bounds[i]):
                    store = functools.partial(self._write, i, pointers[i], vectors, mask)
                    function.when(function.inside(pointers, self.bounds[i]), store)
                else:
                    self._write(i, pointers[i], vectors, self._inside(i, pointers, mask))
            return []

        def write_around_cache() -> list[str]:
            for i, (vector,) in values.items():
                function.store_around_cache(pointers[i], self.lanes, vector)
            return []

        def finish(mask: str | None) -> list[str]:
            if self.bypassing and mask is None:
                function.choose(self.bypassing, (), write_around_cache, lambda: write(None))
            else:
                write(mask)
            kept = f"select <{self.lanes} x i1> {mask}, {{0}} {{1}}, {{0}} {{2}}"
            return [
                function.body.value(kept.format(self._type(i), values[i][0], self._identity(i)))
                if mask
                else values[i][0]
                for i in sums
            ]

        terms = self._masking(lanes, [self._type(i) for i in sums], finish)
        return {i: self._combine(i, total, term, self.lanes) for (i, total), term in zip(sums.items(), terms)}

    def _write(self, i: int, pointer: Pointer, vectors: list[str], mask: str | None) -> None:
        function, lanes, stride, count = self.function, self.lanes, self.strides[i][self.vector], len(vectors)
        if count == 1 or stride != str(count):
            for offset, vector in enumerate(vectors):
                function.store(function.advance(pointer, offset, "1"), stride, lanes, vector, mask)
            return
        if mask:
            mask = function.shuffle(mask, "poison", f"<{lanes} x i1>", [lane // count for lane in range(lanes * count)])
        while len(vectors) > 1:
            half, kind = len(vectors) // 2, llvm.vector_type(pointer.buffer.dtype, lanes)
            picks = [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]
            vectors = [function.shuffle(a, b, kind, picks) for a, b in zip(vectors[:half], vectors[half:])]
            lanes *= 2
        function.store(pointer, "1", lanes, vectors[0], mask)

    def _close(self, i: int, pointer: Pointer, total: str, again: bool, lanes: _Lanes | None) -> None:
        """Writes a finished sum: lane by lane, or folded to one element if `lanes` is None."""
        function, width, stride = self.function, self.lanes, self.strides[i][self.vector]
        while lanes is None and width > 1:
            kind = llvm.vector_type(pointer.buffer.dtype, width)
            width //= 2
            halves = [function.shuffle(total, "poison", kind, range(start, start + width)) for start in (0, width)]
            total, stride = self._combine(i, halves[0], halves[1], width), "1"
        stride = "1" if width == 1 else stride

        def write(mask: str | None) -> list[str]:
            value = self._combine(i, function.load(pointer, stride, width, mask), total, width) if again else total
            function.store(pointer, stride, width, value, mask)
            return []

        self._masking(lanes or _Lanes(lambda: None), (), write)

    def _store(self, i: int) -> Store:
        return self.stage.stores[i - self.first_write]

    def _type(self, i: int) -> str:
        return llvm.vector_type(self.stage.accesses[i].buffer.dtype, self.lanes)

    def _identity(self, i: int) -> str:
        dtype = self.stage.accesses[i].buffer.dtype
        return llvm.splat_constant(identity(self._store(i).reduction or "", dtype), dtype, self.lanes)

    def _combine(self, i: int, a: str, b: str, lanes: int) -> str:
        target = self.function.target
        formula = _combination(self._store(i).reduction, self.stage.accesses[i].buffer.dtype, target)
        return emit.emit(self.function.body, formula, (a, b), lanes, target)[0]
