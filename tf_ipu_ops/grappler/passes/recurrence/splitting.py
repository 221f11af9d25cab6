"""Cuts a batch into parts, each of which goes through its own copy of a loop and of its gradient's loop.

The copies run side by side, so that their threads need not meet in every iteration.
"""

from __future__ import annotations

from typing import Mapping, Sequence

from tf_ipu_ops.grappler.analysis.proofs import Shape
from tf_ipu_ops.grappler.graph import Node, Output, TensorType
from tf_ipu_ops.grappler.lowering import RULES
from tf_ipu_ops.grappler.lowering.context import Declined, require
from tf_ipu_ops.grappler.passes.recurrence.form import Loop, Variable, become, source
from tf_ipu_ops.grappler.passes.recurrence.rows import ROWS, SHAPE, TERM, Role, Rows
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.sizes import Dim

_MOST_PARTS = 4
"""Each is lowered and scheduled on its own."""
_FEWEST_ROWS = 8
_FEWEST_CYCLES = 2_000
"""In one iteration over the whole batch."""
_MOST_CYCLES = 2_000_000
"""With more, an iteration repays sharing it among any number of threads, with one sum for each weight's gradient."""


def split(family: Sequence[Loop], threads: int, consumers: Mapping[Output, Sequence[Node]]) -> list[Loop]:
    """The loops that take the place of `family`: a loop, and those that mirror it."""
    try:
        rows = Rows(family)
        count = count_parts(family[0], rows.count, threads)
        require(count > 1 and sizes.estimate(rows.count) >= count, "it gains nothing")
        stacks = _stacks(family, rows, consumers)
    except Declined:
        return list(family)
    batch = _Batch(family[0], rows, count)
    parts = [_Part(batch, number, family) for number in range(count)]
    for loop in family:
        for variable in loop.variables:
            results = [part.values[variable.result.output()] for part in parts]
            if not variable.is_list or rows.roles[variable] is not ROWS:
                become(variable.result, batch.joined(results, rows.roles[variable], 0))
        loop.done.controls.update({part.loops[loop].done: None for part in parts})
    for stack in stacks:
        become(stack, batch.joined([part.stacked(stack) for part in parts], ROWS, 1))
    return [loop for part in parts for loop in part.loops.values()]


def count_parts(loop: Loop, rows: Dim, threads: int) -> int:
    cycles = sum(loop.proofs.cycles.get(node, 0) for node in loop.body())
    is_worth_it = _FEWEST_CYCLES <= cycles <= _MOST_CYCLES
    return min(threads, _MOST_PARTS, sizes.estimate(rows) // _FEWEST_ROWS) if is_worth_it else 1


def _stacks(family: Sequence[Loop], rows: Rows, consumers: Mapping[Output, Sequence[Node]]) -> list[Node]:
    """The ops that stack the lists of rows. Nothing else outside the family may read those."""
    frames, proofs = {loop.name for loop in family}, rows.proofs
    lists = (v for loop in family for v in loop.variables if v.is_list and rows.roles[v] is ROWS)
    pending, stacks = [v.result for v in lists], []
    while pending:
        for user in consumers.get(pending.pop().output(), ()):
            if user.op in ("Identity", "ZerosLike"):
                pending.append(user)
            elif user.op == "TensorListStack":
                own, named = proofs.lists.get(user.inputs[0]), proofs.value(user.inputs[1])
                require(own and own.element and (proofs.shape(user.output()) or ())[1:] == own.element, "it is ragged")
                require(named is not None, "its elements' shape is unknown")
                stacks.append(user)
            else:
                require(user.op == "Enter" and user.attribute("frame_name") in frames, "a list is used as a whole")
    return stacks


def _with_rows_of(loop: Loop, x: Output, shape: Shape) -> Output:
    """`shape` with as many rows as `x` has, in a form that a kernel can follow."""
    own = loop.inside("Shape", [x], "int32", T=x.type.dtype, out_type="int32").output()
    rows = loop.inside("Slice", [own, loop.value([0]), loop.value([1])], "int32", T="int32", Index="int32").output()
    inputs = [rows, loop.value((shape or ())[1:]), loop.value(0)]
    return loop.inside("ConcatV2", inputs, "int32", T="int32", N=2).output()


class _Batch:
    """If its size is open, its last parts may be empty. Kernels refuse those, so TensorFlow then cuts and joins."""

    def __init__(self, loop: Loop, rows: Rows, count: int) -> None:
        self.loop, self.rows, self.count = loop, rows, count
        self.is_open = not isinstance(rows.count, int)
        self.counts = {v.result for v, role in rows.roles.items() if isinstance(v, Variable) and role is Role.SHARED}
        """The results that each part has for itself, such as its number of iterations."""
        self._pieces: dict[tuple[Output, int], Node] = {}
        self.lengths: list[Dim]
        if isinstance(rows.count, int):
            self.lengths = [(rows.count + i) // count for i in range(count)]
            self._vector = loop.value(self.lengths)
            return

        # No rule follows a clipped value or takes `Concat`, so neither the cuts nor the joins fuse.
        def op(name: str, *inputs: Output) -> Output:
            return loop.outside(name, inputs, "int32", T="int32").output()

        total, number = loop.value(rows.count), loop.value
        even = op("FloorDiv", op("AddV2", total, number(count - 1)), number(count))
        share = op("Maximum", even, number(_FEWEST_ROWS))
        self._vector = op("ClipByValue", op("Sub", total, op("Mul", share, number([*range(count)]))), number(0), share)
        self._vector.node.types = [TensorType("int32", (count,))]
        rows.proofs.name_sizes([self._vector])
        self.lengths = [sizes.symbol(loop.graph.unique_name("part_rows")) for _ in range(count)]
        self._scalars = loop.outside("Unpack", [self._vector], *["int32"] * count, T="int32", num=count, axis=0)

    def length(self, number: int) -> Output:
        return self._scalars.output(number) if self.is_open else self.loop.value(self.lengths[number])

    def piece(self, x: Output, axis: int, number: int) -> Output:
        loop, dtype, shape = self.loop, x.type.dtype, self.rows.proofs.shape(x)
        if (x, axis) not in self._pieces:
            inputs = [x, self._vector, loop.value(axis)]
            cut = loop.outside("SplitV", inputs, *[dtype] * self.count, T=dtype, Tlen="int32", num_split=self.count)
            cut.types = [TensorType(dtype, shape and (*shape[:axis], n, *shape[axis + 1 :])) for n in self.lengths]
            self._pieces[x, axis] = cut
        return self._pieces[x, axis].output(number)

    def joined(self, pieces: Sequence[Output], role: Role, axis: int) -> Node:
        loop, dtype = self.loop, pieces[0].type.dtype
        if role is TERM:
            return loop.plain("AddN", pieces, dtype, T=dtype, N=self.count)
        if role is not ROWS:
            return loop.plain("Identity", pieces[:1], dtype, T=dtype)
        if self.is_open:
            return loop.plain("Concat", [loop.value(axis), *pieces], dtype, T=dtype, N=self.count)
        return loop.plain("ConcatV2", [*pieces, loop.value(axis)], dtype, T=dtype, N=self.count)


class _Part:
    def __init__(self, batch: _Batch, number: int, family: Sequence[Loop]) -> None:
        self.batch, self.number, self.proofs = batch, number, batch.rows.proofs
        self.may_be_empty = batch.is_open and number > 0
        self.values: dict[Output, Output] = {}
        """Its own form of each of the family's values and results, and of the lists of rows that they start from."""
        self.loops = {loop: self._copy(loop) for loop in family}
        if self.may_be_empty:  # It then makes no iteration, and nor do those that mirror it.
            own = self.loops[family[0]]
            has_rows = own.outside("Greater", [batch.length(number), own.value(0)], "bool", T="int32").output()
            own.test = own.plain("LogicalAnd", [own.test, has_rows], "bool").output()
            own.members.add(own.test.node)

    def _copy(self, loop: Loop) -> Loop:
        rows, values = self.batch.rows, self.values
        own = Loop(loop.graph, loop.proofs, f"{loop.name}/part_{self.number}", loop.entry)
        own.waits, own.scope = loop.waits, loop.scope

        def value(x: Output, role: Role) -> Output:
            return values[x] if x.node in loop.members else self._from_outside(x, role)

        copies: dict[Variable, Variable] = {}
        for v in loop.variables:
            copies[v] = own.declare(value(v.first, rows.roles[v]), self._type(v.output()))
            values[v.output()] = copies[v].output()
        for node in loop.body():
            roles = rows.operands[node]
            inputs = list(map(value, node.inputs, roles))
            if self.batch.is_open and SHAPE in roles and node.op in RULES:
                whole = self.proofs.shape(node.output())
                inputs[roles.index(SHAPE)] = _with_rows_of(own, inputs[roles.index(ROWS)], whole)
            copy = own.copy(node, inputs)
            copy.types = [self._type(node.output(i)) for i in range(len(node.types))]
            own.members.add(copy)
            values.update({node.output(i): copy.output(i) for i in range(len(node.types))})
        own.test = value(loop.test, Role.SHARED)
        for v, copy in copies.items():
            copy.following = value(v.following, rows.roles[v])
            values[v.result.output()] = copy.result.output()
        return own

    def _type(self, x: Output) -> TensorType:
        shape = x.type.shape if self.proofs.shape(x) is None else self.proofs.shape(x)
        is_cut = shape and self.batch.rows.roles[x.node] is ROWS
        return TensorType(x.type.dtype, (self.batch.lengths[self.number], *shape[1:]) if shape and is_cut else shape)

    def _from_outside(self, x: Output, role: Role) -> Output:
        batch, loop = self.batch, self.batch.loop
        if role is SHAPE:
            value = self.proofs.value(x)
            return x if value == -1 or value[0] == -1 else self._shape(value)
        if role is ROWS:
            return self._list(source(x)) if x.type.dtype == "variant" else batch.piece(x, 0, self.number)
        if role is TERM:
            return loop.outside("ZerosLike", [x], x.type.dtype, T=x.type.dtype).output() if self.number else x
        # A mirror makes as many iterations as its own part has, and pops what that has pushed.
        is_own = source(x).node in batch.counts
        return self.values[source(x)] if is_own else x

    def _shape(self, whole: Sequence[Dim]) -> Output:
        loop = self.batch.loop
        if not self.batch.is_open:
            return loop.value([self.batch.lengths[self.number], *whole[1:]])
        return loop.pack([self.batch.length(self.number), *map(loop.value, whole[1:])])

    def _list(self, x: Output) -> Output:
        if x not in self.values:
            node = x.node
            if node.op == "ZerosLike":
                inputs = [self._list(source(node.inputs[0]))]
            elif node.op == "TensorListFromTensor":
                inputs = [self.batch.piece(node.inputs[0], 1, self.number), self._from_outside(node.inputs[1], SHAPE)]
            else:
                inputs = [self._from_outside(node.inputs[0], SHAPE), node.inputs[1]]
            self.values[x] = self._again(node, inputs, x.type)
        return self.values[x]

    def stacked(self, stack: Node) -> Output:
        length, *element = self.proofs.shape(stack.output()) or ()
        named = self._shape(element) if self.may_be_empty else self._from_outside(stack.inputs[1], SHAPE)
        shape = (length, self.batch.lengths[self.number], *element[1:])
        return self._again(stack, [self._list(source(stack.inputs[0])), named], stack.types[0]._replace(shape=shape))

    def _again(self, node: Node, inputs: Sequence[Output], result: TensorType) -> Output:
        copy = self.batch.loop.copy(node, inputs)
        copy.types, copy.controls = [result], {**node.controls}
        return copy.output()
