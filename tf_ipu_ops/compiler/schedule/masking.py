"""Marks attention's scores, finds the columns that a mask removes, and checks what skipping those relies on.

`families.py` writes the scores as formulas, `reaches.py` says where each row ends, whatever form the mask has, and
`zeros.py` proves which sums need nothing past that. `shortening.py` later stops loops there.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from typing import Container, Sequence

from tf_ipu_ops.compiler.costs import Costs
from tf_ipu_ops.compiler.schedule.families import REAL, Family, Formulas, NoMaskError, Scores, in_memory_order
from tf_ipu_ops.compiler.schedule.phases import in_dependency_order
from tf_ipu_ops.compiler.schedule.reaches import add_reaches, distinct, is_masked
from tf_ipu_ops.compiler.schedule.wide import is_wide_product, wide_values
from tf_ipu_ops.compiler.schedule.zeros import is_by_row, prove_zeros
from tf_ipu_ops.ir import dtypes
from tf_ipu_ops.ir.builder import Builder
from tf_ipu_ops.ir.formula import Expr, apply, cast, substitute, walk
from tf_ipu_ops.ir.kernel import Access, Buffer, Contraction, Map, Stage
from tf_ipu_ops.ir.views import View


def find_reaches(
    stages: Sequence[Stage], costs: Costs, weights: Container[Buffer], results: set[Buffer]
) -> tuple[list[Stage], list[Buffer]]:
    """The stages with attention's `Scores` marked and their reaches worked out, and the checks."""
    if not any(is_wide_product(stage) and costs.is_long(stage.writes[0].buffer.size) for stage in stages):
        return list(stages), []
    wide, builder = wide_values(stages, weights), Builder()
    scores: dict[Buffer, Scores] = {}
    masks: dict[Stage, _Mask] = {}
    for first in set(wide.values()) - set(map(wide.get, results)):
        members = {buffer for buffer, leader in wide.items() if leader is first}
        own = [stage for stage in stages if any(x.buffer in members for x in stage.accesses)]
        if not _is_attention(members, own):
            continue
        scores.update({buffer: Scores(buffer.dtype, buffer.size) for buffer in members})
        with contextlib.suppress(NoMaskError):
            mask = _Mask(Formulas(members, own), _following(stages, members), costs)
            masks.update(dict.fromkeys(own, mask))
            for buffer in members:
                scores[buffer].family, scores[buffer].is_zero = mask.family, mask.is_zero(buffer)

    def marked(accesses: Sequence[Access]) -> tuple[Access, ...]:
        return tuple(x._replace(buffer=scores.get(x.buffer, x.buffer)) for x in accesses)

    for stage in stages:
        builder.origin = stage.origin
        builder.kernel.stages.append(masks[stage].prepared(builder, stage) if stage in masks else stage)
    changed = [dataclasses.replace(s, reads=marked(s.reads), writes=marked(s.writes)) for s in builder.kernel.stages]
    return in_dependency_order(changed), builder.kernel.checks


def _is_attention(members: set[Buffer], stages: Sequence[Stage]) -> bool:
    """Whether they go into a softmax's maximum, and into a product."""
    readers = [stage for stage in stages if any(read.buffer in members for read in stage.reads)]
    return any(s.reductions == ("maximum",) for s in readers) and any(isinstance(s, Contraction) for s in readers)


def _following(stages: Sequence[Stage], buffers: set[Buffer]) -> set[Buffer]:
    """`buffers`, and all that depend on them."""
    found = set(buffers)
    for stage in stages:
        if any(read.buffer in found for read in stage.reads):
            found.update(write.buffer for write in stage.writes)
    return found


class _Mask:
    def __init__(self, formulas: Formulas, later: set[Buffer], costs: Costs) -> None:
        """`later` are the buffers that depend on the family's members."""
        if not costs.is_long(formulas.shape[-2] * formulas.shape[-1]):
            raise NoMaskError
        self.formulas, self.family = formulas, Family(formulas.shape[-1])
        self.product, self.logit, vanished = self._softmax(later)
        self.zeros = prove_zeros(formulas, vanished)
        self.reaches: View | None = None

    def _softmax(self, later: set[Buffer]) -> tuple[Contraction, Expr, Expr]:
        """The product of the scores, their masked logit, and the exponential of that less its row's largest."""
        formulas = self.formulas
        nodes = set(walk(formulas.values.values()))
        for stage, logit in formulas.along_rows.items():
            if stage.reductions == ("maximum",) and logit.dtype in REAL:
                vanished = apply("exp", logit - formulas.input(formulas.shaped(stage, stage.writes[0])))
                for scores, product in formulas.products.items():
                    if vanished in nodes and is_masked(formulas, logit, formulas.values[scores], later):
                        self.family.totals.add(stage.writes[0].buffer)
                        return product, logit, vanished
        raise NoMaskError

    def is_zero(self, member: Buffer) -> bool:
        return member in self.formulas.values and self.zeros[self.formulas.values[member]] is not None

    def prepared(self, b: Builder, stage: Stage) -> Stage:
        """One of the family's stages, which come in order. What it needs to be shortened goes to `b`."""
        formulas, scores = self.formulas, self.product.writes[0].buffer
        if self.reaches is None and isinstance(stage, Map) and any(read.buffer is scores for read in stage.reads):
            self.reaches = add_reaches(b, formulas, self.logit, self.product, self.family)
            *reads, write = (formulas.shaped(stage, x).access for x in stage.accesses)
            loops, reads = formulas.shape, [*reads, self.reaches.access]
            shaped = dataclasses.replace(stage, loops=loops, reads=tuple(reads), writes=(write,), divisible=len(loops))
            return shaped.simplified()
        if stage in formulas.along_rows and stage.reductions == ("add",):
            if self.zeros[formulas.along_rows[stage]] is not None:
                self._check_zero(b, formulas.along_rows[stage])
                self.family.totals.add(stage.writes[0].buffer)
        elif isinstance(stage, Contraction) and not formulas.makes_one(stage):
            member, other = sorted(stage.reads, key=lambda x: x.buffer not in formulas.members)
            if self.is_zero(member.buffer):
                self._check_zero(b, formulas.values[member.buffer])
                _check_finite(b, in_memory_order(stage, other))
        return stage

    def _check_zero(self, b: Builder, value: Expr) -> None:
        """Checks all that `value` needs to be zero in the removed columns."""
        for needed in self.zeros[value] or ():
            if is_by_row(needed, self.formulas):
                self._check_short_rows(b, needed)
                continue
            view = self.formulas.views[needed.value]
            product = self.formulas.products.get(view.buffer)
            for source in [in_memory_order(product, factor) for factor in product.reads] if product else [view]:
                _check_finite(b, source)

    def _check_short_rows(self, b: Builder, value: Expr) -> None:
        """A row that has lost no column may hold anything, as one that is all masked does."""
        operands = self.formulas.operands(value)

        def is_invalid(reach: Expr, length: Expr, *elements: Expr) -> Expr:
            return _is_special(substitute([value], dict(zip(operands, elements)))[0]) & (reach < length)

        reaches = self.reaches or b.number(0)  # What comes before them is checked in every row.
        _check_once(b, b.map(is_invalid, reaches, b.number(self.family.length), *operands.values()))


def _is_special(x: Expr) -> Expr:
    return ~(abs(cast(x, dtypes.working_type(x.dtype))) < math.inf)


def _check_finite(b: Builder, x: View) -> None:
    _check_once(b, b.map(_is_special, x))


def _check_once(b: Builder, invalid: View) -> None:
    def check() -> View:
        b.check(distinct(invalid))
        return invalid

    b.once(("check", invalid), check)
