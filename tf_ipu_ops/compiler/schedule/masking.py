"""Finds the columns of attention's scores that a mask removes, and proves which sums do not need them.

Whatever form the mask has, it is worked out when the kernel runs. A column is *removed* from a row if its logit, for
any score within `_LARGEST_SCORE`, lies so far below another's that the softmax gives exactly 0. A row's *reach* ends at
its last column that is not; a row whose scores might be larger reaches all. `shortening.py` stops loops there.

Zero times a NaN or an infinity is no zero. So whatever those zeros would multiply is checked to be finite.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from typing import Container, Iterable, Sequence

from tf_ipu_ops.compiler.costs import Costs
from tf_ipu_ops.compiler.schedule.phases import in_dependency_order
from tf_ipu_ops.compiler.schedule.row_generators import is_generator
from tf_ipu_ops.compiler.schedule.wide import is_wide_product, wide_values
from tf_ipu_ops.ir import dtypes, sizes
from tf_ipu_ops.ir.builder import Builder
from tf_ipu_ops.ir.formula import Expr, apply, cast, const, placeholder, select, substitute, walk
from tf_ipu_ops.ir.kernel import Access, Buffer, Contraction, Map, Stage
from tf_ipu_ops.ir.sizes import Dim
from tf_ipu_ops.ir.views import View

_LARGEST_SCORE, _VANISHING = 4096.0, 1024.0
"""Twice the first and the second are together less than the 10,000 that the gentlest masks subtract."""
_REAL = ("float32", "float64")
_MONOTONIC = {"add", "sub", "mul", "div", "neg", "cast", "maximum", "minimum", "tanh", "select"}
_STAYING_FINITE = {*_MONOTONIC, "abs"}


@dataclasses.dataclass(eq=False)
class Family:
    """The scores of one softmax, with all that is as wide and meets them."""

    length: Dim
    totals: set[Buffer] = dataclasses.field(default_factory=set)
    """The maxima and sums along rows to which removed columns add nothing."""


@dataclasses.dataclass(eq=False)
class Scores(Buffer):
    """A member of a family. Each element depends on no other column of any member, but through the `totals`."""

    family: Family | None = None
    is_zero: bool = False
    """In the removed columns."""


@dataclasses.dataclass(eq=False)
class Reaches(Buffer):
    """One for each row of a family's scores. The first stage after their product reads it, only to wait for it."""

    family: Family | None = None


class _NoMaskError(Exception):
    """The stages are not those of a masked softmax."""


def find_reaches(
    stages: Sequence[Stage], costs: Costs, weights: Container[Buffer], results: set[Buffer]
) -> tuple[list[Stage], list[Buffer]]:
    """The stages with their families marked and their reaches worked out, and the checks."""
    if not any(is_wide_product(stage) and costs.is_long(stage.writes[0].buffer.size) for stage in stages):
        return list(stages), []
    wide, builder = wide_values(stages, weights), Builder()
    plans: dict[Stage, _Analysis] = {}
    for first in dict.fromkeys(wide.values()).keys() - map(wide.get, results):
        members = {buffer for buffer, leader in wide.items() if leader is first}
        own = [stage for stage in stages if any(x.buffer in members for x in stage.accesses)]
        with contextlib.suppress(_NoMaskError):
            plans.update(dict.fromkeys(own, _Analysis(members, own, _following(stages, members), costs)))
    for stage in stages:
        builder.origin = stage.origin
        marked = plans[stage].marked(builder, stage) if stage in plans else stage
        builder.kernel.stages.append(marked)
    return in_dependency_order(builder.kernel.stages), builder.kernel.checks


def _following(stages: Sequence[Stage], buffers: set[Buffer]) -> set[Buffer]:
    """`buffers`, and all that depend on them."""
    found = set(buffers)
    for stage in stages:
        found.update(write.buffer for write in stage.writes if not found.isdisjoint(_sources(stage)))
    return found


class _Analysis:
    """It writes each member as one formula. Input i is `views[i]`, which has the shape of the scores."""

    def __init__(self, members: set[Buffer], stages: Sequence[Stage], later: set[Buffer], costs: Costs) -> None:
        """A mask must not be among the buffers `later`, which depend on the members."""
        self.members, self.later = members, later
        self.products = {s.writes[0].buffer: s for s in stages if isinstance(s, Contraction) and self._makes_one(s)}
        if not self.products:
            raise _NoMaskError
        self.root = next(iter(self.products.values()))
        self.order = _in_memory_order(self.root)
        self.shape = tuple(self.root.loops[loop] for loop in self.order)
        if len(self.shape) < 2 or not costs.is_long(self.shape[-2] * self.shape[-1]):
            raise _NoMaskError
        self.views: list[View] = []
        self.values: dict[Buffer, Expr] = {}
        self.along_rows: dict[Stage, Expr] = {}
        for stage in stages:
            self._follow(stage)
        self.score = self.values[self.root.writes[0].buffer]
        self.family = Family(self.shape[-1])
        self.logit, vanished = self._softmax()
        self.zeros: dict[Expr, set[Expr] | None] = {vanished: set()}
        """For a value that is zero in the removed columns, the inputs that must be finite for that."""
        self.finite: dict[Expr, set[Expr] | None] = {vanished: set()}
        for node in walk([*self.values.values(), *self.along_rows.values()]):
            if node is not vanished:
                self.finite[node], self.zeros[node] = self._finite_if(node), self._zero_if(node)
        self.scores = {
            buffer: Scores(buffer.dtype, buffer.size, None, self.family, self._is_zero(buffer)) for buffer in members
        }
        self.reaches: View | None = None

    def _makes_one(self, stage: Stage) -> bool:
        return stage.writes[0].buffer in self.members

    def _is_zero(self, buffer: Buffer) -> bool:
        return buffer in self.values and self.zeros[self.values[buffer]] is not None

    def _shaped(self, stage: Stage, access: Access) -> View:
        is_alike = sizes.product(stage.loops) == sizes.product(self.shape)
        view = View.of(access, stage.loops).reshape(self.shape) if is_alike else None
        if view is None:
            raise _NoMaskError
        return view

    def _input(self, view: View) -> Expr:
        if view.buffer.is_constant and view.buffer.size == 1 and view.dtype in _REAL and not view.bounds:
            return const(float(view.buffer.known[0]), view.dtype)
        if view not in self.views:
            self.views.append(view)
        return placeholder(self.views.index(view), view.dtype)

    def _follow(self, stage: Stage) -> None:
        out = stage.writes[0]
        if isinstance(stage, Contraction):
            factors = [x for x in stage.reads if x.buffer in self.members]
            if len(factors) + self._makes_one(stage) > 1 or stage.packed or any(x.bounds for x in stage.accesses):
                raise _NoMaskError
            for x in factors or [out]:
                view = View.of(x, stage.loops).transpose(_in_memory_order(stage, x))
                if not view.is_whole or view.shape[-1] != self.shape[-1] or view.size != sizes.product(self.shape):
                    raise _NoMaskError
            if not factors:
                self.values[out.buffer] = self._input(View.whole(out.buffer, self.shape))
        elif not isinstance(stage, Map) or len(stage.writes) > 1:
            raise _NoMaskError
        elif not is_generator(stage):
            (value, *others) = substitute(stage.values, [self._read(stage, read) for read in stage.reads])
            view = self._shaped(stage, out)
            if others or (self._makes_one(stage) and not view.is_whole):
                raise _NoMaskError
            if self._makes_one(stage):
                self.values[out.buffer] = value
            elif view.strides[-1] == 0 and view.transpose(range(view.rank - 1)).is_whole:
                self.along_rows[stage] = value

    def _read(self, stage: Stage, read: Access) -> Expr:
        view = self._shaped(stage, read)
        if read.buffer in self.values:
            if not view.is_whole:
                raise _NoMaskError
            return self.values[read.buffer]
        if read.buffer in self.members:  # Random numbers, whose rows may be shifted within a group.
            pitch = sizes.divide(read.buffer.size, sizes.product(self.shape[:-1]))
            is_aligned = pitch is not None and view.strides == View.new("bool", (*self.shape[:-1], pitch)).strides
            if not is_aligned or view.bounds or view.offset not in range(4):
                raise _NoMaskError
        return self._input(view)

    def _softmax(self) -> tuple[Expr, Expr]:
        """The masked logit, and the exponential of what it lies below its row's largest."""
        nodes = set(walk(self.values.values()))
        for stage, logit in self.along_rows.items():
            if stage.reductions == ("maximum",) and logit.dtype in _REAL and self._is_masked(logit):
                vanished = apply("exp", logit - self._input(self._shaped(stage, stage.writes[0])))
                if vanished in nodes:
                    self.family.totals.add(stage.writes[0].buffer)
                    return logit, vanished
        raise _NoMaskError

    def _is_masked(self, logit: Expr) -> bool:
        """Whether it rises or falls with the score, and has operands that could remove columns at little cost."""
        nodes, scored = walk([logit]), {self.score}
        for node in nodes:
            places = [i for i, arg in enumerate(node.args) if arg in scored]
            if places:
                banned = {"div": [1], "select": [0]}.get(node.op)
                if node.op not in _MONOTONIC or len(places) > 1 or places == banned or node.dtype not in dtypes.FLOATS:
                    return False
                scored.add(node)
        operands = [self.views[node.value] for node in nodes if node.op == "input" and node not in scored]
        varying = [any(x.access.varies(axis) for x in operands) for axis in range(len(self.shape))]
        if logit not in scored or not varying[-1] or any(x.buffer in self.later for x in operands):
            return False
        return not all(varying) or any(node.dtype == "bool" for node in nodes)

    def _finite_if(self, node: Expr) -> set[Expr] | None:
        """The inputs that must be finite for it to be so, overflow aside. None if that is not enough."""
        if node.dtype not in dtypes.FLOATS:
            return set()
        if node.op == "const":
            return set() if math.isfinite(node.value) else None
        if node.op == "input":
            view = self.views[node.value]
            return {node} if view.buffer in self.products or not view.access.varies(view.rank - 1) else None
        if node.op not in _STAYING_FINITE or (node.op == "div" and not _is_divisor(node.args[1])):
            return None
        return _all_of(self.finite[arg] for arg in node.args)

    def _zero_if(self, node: Expr) -> set[Expr] | None:
        if node.op == "const":
            return set() if node.value == 0 and node.dtype in dtypes.FLOATS else None
        if node.op == "mul":
            options = (_all_of([self.zeros[a], self.finite[b]]) for a, b in (node.args, node.args[::-1]))
            return next((needed for needed in options if needed is not None), None)
        if node.op == "div":
            return self.zeros[node.args[0]] if _is_divisor(node.args[1]) else None
        if node.op in ("add", "sub", "neg", "cast", "select"):
            return _all_of(self.zeros[arg] for arg in node.args[node.op == "select" :])
        return None

    def marked(self, b: Builder, stage: Stage) -> Stage:
        """`stage` on the marked buffers. What it needs to be shortened goes to `b`."""
        out = stage.writes[0].buffer
        if self.reaches is None and isinstance(stage, Map) and self.root.writes[0].buffer in _sources(stage):
            self.reaches = self._reaches(b)
            reads = (*(self._shaped(stage, read).access for read in stage.reads), self.reaches.access)
            writes = (self._shaped(stage, stage.writes[0]).access,)
            shaped = dataclasses.replace(stage, loops=self.shape, reads=reads, writes=writes, divisible=len(self.shape))
            stage = shaped.simplified()
        elif stage in self.along_rows and stage.reductions == ("add",):
            self.family.totals.update([out] * self._check(b, self.along_rows[stage]))
        elif isinstance(stage, Contraction) and not self._makes_one(stage):
            scores, other = sorted(stage.reads, key=lambda x: x.buffer not in self.members)
            if self._is_zero(scores.buffer) and self._check(b, self.values[scores.buffer]):
                _check_factor(b, stage, other)

        def renamed(accesses: Sequence[Access]) -> tuple[Access, ...]:
            return tuple(x._replace(buffer=self.scores.get(x.buffer, x.buffer)) for x in accesses)

        return dataclasses.replace(stage, reads=renamed(stage.reads), writes=renamed(stage.writes))

    def _check(self, b: Builder, value: Expr) -> bool:
        """Whether `value` is zero in the removed columns. If so, all that this needs is checked."""
        needed = self.zeros[value]
        for view in (self.views[number] for number in sorted(node.value for node in needed or ())):
            if product := self.products.get(view.buffer):
                for factor in product.reads:
                    _check_factor(b, product, factor)
            elif self.reaches:
                _check_once(b, b.map(_is_needed, view, self.reaches, b.number(self.shape[-1])))
        return needed is not None

    def _reaches(self, b: Builder) -> View:
        last, nodes = len(self.shape) - 1, walk([self.logit])
        numbers = [node.value for node in nodes if node.op == "input" and node is not self.score]

        def extreme(primitive: str) -> View:
            def formula(*operands: Expr) -> Expr:
                inputs = dict(zip(numbers, operands))
                scores = (const(sign * _LARGEST_SCORE, self.score.dtype) for sign in (-1, 1))
                return apply(primitive, *(substitute([self.logit], {**inputs, self.score.value: x})[0] for x in scores))

            return b.map(formula, *(self.views[number] for number in numbers))

        floor = b.reduce("maximum", _distinct(extreme("minimum")), [last])
        counts = b.cast(b.arange(self.shape[-1], 1), "int32")
        kept = b.map(lambda x, low, n: select(x < low - _VANISHING, 0, n), extreme("maximum"), floor, counts)
        by_mask = b.reduce("maximum", _distinct(kept), [last])

        # By Cauchy and Schwarz, a score is at most the product of its factors' norms.
        root, norms = self.root, []
        for factor in root.reads:
            view = _distinct(View.of(factor, root.loops))
            squares = b.reduce("add", b.map(lambda x: x * x, view), root.summed).transpose(self.order)
            norms.append(b.reduce("maximum", b.cast(squares, "float64"), [last]))
        rows = (*self.shape[:-1], 1)
        chosen = b.map(_reach, *norms, by_mask, b.number(self.shape[-1]))
        reaches = View.whole(Reaches("int64", sizes.product(rows), None, self.family), rows)
        b.write(reaches, chosen)
        return reaches.broadcast(self.shape)


def _reach(first: Expr, second: Expr, by_mask: Expr, length: Expr) -> Expr:
    return select(first * second < _LARGEST_SCORE**2, cast(by_mask, "int64"), length)


def _is_needed(x: Expr, reach: Expr, length: Expr) -> Expr:
    return ~(abs(cast(x, dtypes.working_type(x.dtype))) < math.inf) & (reach < length)


def _sources(stage: Stage) -> list[Buffer]:
    return [read.buffer for read in stage.reads]


def _is_divisor(x: Expr) -> bool:
    return x.op == "const" and abs(x.value) > 0


def _all_of(needs: Iterable[set[Expr] | None]) -> set[Expr] | None:
    listed = list(needs)
    return None if None in listed else {node for own in listed for node in own or ()}


def _in_memory_order(stage: Stage, access: Access | None = None) -> list[int]:
    """The loops along which an access moves, by default the write."""
    strides = (access or stage.writes[0]).strides
    return sorted((i for i, stride in enumerate(strides) if stride != 0), key=lambda i: -sizes.estimate(strides[i]))


def _distinct(x: View) -> View:
    """Without its repeats."""
    return x._replace(shape=tuple(size if x.access.varies(axis) else 1 for axis, size in enumerate(x.shape)))


def _check_factor(b: Builder, product: Stage, factor: Access) -> None:
    view = View.of(factor, product.loops).transpose(_in_memory_order(product, factor))
    _check_once(b, b.map(lambda x: ~(abs(x) < math.inf), view))


def _check_once(b: Builder, invalid: View) -> None:
    def check() -> View:
        b.check(_distinct(invalid))
        return invalid

    b.once(("check", invalid), check)
