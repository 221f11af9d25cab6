"""Products with weights in fewer bits, for the nodes whose precision allows it.

In int8, a weight has one scale for each column. The other factor has one for each short block of a row's terms, found
at run time, so an outlying channel coarsens only its own block, and no row affects another. A scale is NaN if what it
covers is not all finite. Where there are too few rows to pay for that, only the weight is narrowed.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from typing import Container, Mapping, Sequence

from tf_ipu_ops.compiler.costs import Costs
from tf_ipu_ops.compiler.machine import ByteProduct
from tf_ipu_ops.compiler.schedule import pairing, sums, winograd
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.builder import Builder
from tf_ipu_ops.ir.formula import Expr, apply, bitcast, cast, const, placeholder, select
from tf_ipu_ops.ir.kernel import Access, Buffer, Contraction, Map, Packed, Stage, Store
from tf_ipu_ops.ir.views import View

_BLOCK_TERMS = 64
_SHORTEST_BLOCK = 16
_MOST_CHANNELS = 1 << 15
"""A tile reads zeros in place of a whole pixel that is outside the image."""
_FEW_ROWS = 4
_VOCABULARY, _WORDS_PER_TERM = 1 << 14, 8
_WEIGHT_LEVELS = 127
_TINY = 1e-30
"""The least magnitude that a scale stands for, so that its reciprocal is finite."""


def narrow_products(
    stages: Sequence[Stage], precisions: Mapping[str, str], costs: Costs, steady: Container[Buffer]
) -> tuple[list[Stage], dict[str, str]]:
    """The new stages, and the precisions that hold from here on.

    No choice depends on a guess at open sizes, so all schedules of a kernel round alike.
    """
    builder, precisions = Builder(), dict(precisions)
    for stage in stages:
        builder.origin = stage.origin
        product = _with_weight(stage, costs, steady) if stage.origin in precisions else None
        if product is not None and _scores_a_vocabulary(product):
            precisions[stage.origin] = "bfloat16"
        if product is None or not _narrow(builder, product, precisions[stage.origin], costs):
            builder.kernel.stages.append(stage)
    return builder.kernel.stages, precisions


def _scores_a_vocabulary(stage: Contraction) -> bool:
    """What counts in such scores is small differences between large sums, which 8 bits blur."""
    terms = sizes.estimate(sizes.product(stage.loops[loop] for loop in stage.summed))
    return sizes.estimate(stage.loops[stage.kept[-1]]) >= max(_VOCABULARY, _WORDS_PER_TERM * terms)


def _with_weight(stage: Stage, costs: Costs, steady: Container[Buffer]) -> Contraction | None:
    """The arranged form of a float32 product whose columns come from a weight of known size."""
    if not isinstance(stage, Contraction) or stage.writes[0].buffer.dtype != "float32":
        return None
    instruction = costs.machine.byte_product
    if not (instruction and instruction.beats_winograd) and winograd.gains(stage, Costs(costs.machine)):
        return None
    product, *rest = sums.arrange(stage, costs, steady, {stage.writes[0].buffer})
    if rest or not isinstance(product, Contraction):
        return None
    (x, weight), across = product.reads, product.kept[-1]
    own = [size for loop, size in enumerate(product.loops) if weight.varies(loop)]
    is_plain = all(map(weight.varies, (across, *product.summed))) and all(map(x.varies, product.summed))
    if weight.buffer not in steady or x.buffer in steady or x.varies(across) or not is_plain or sizes.symbols(own):
        return None
    is_wide = sizes.estimate(product.loops[across]) >= costs.machine.lanes("float32")
    return product if is_wide and not any(bound.strides[-1] != 0 for bound in x.bounds) else None


def _narrow(b: Builder, stage: Contraction, precision: str, costs: Costs) -> bool:
    """Adds the narrow form, if one gains."""
    x, weight = stage.reads
    rows = sizes.product(size for loop, size in enumerate(stage.loops) if not weight.varies(loop))
    if isinstance(rows, int) and rows <= _FEW_ROWS:
        is_far = sizes.estimate(weight.buffer.bytes) > costs.resident_bytes
        packed = Packed(precision, is_weight_only=True)
        words, rest = divmod(sizes.estimate(stage.loops[-1]), packed.terms)
        if not is_far or x.strides[-1] != 1 or rest or words == 1:  # A sum of one word would cease to be a product.
            return False
        _narrow_weight(b, stage, packed)
        return True
    instruction, stage = costs.machine.byte_product, _by_pixels(stage)
    if precision != "int8" or instruction is None or not _gains_from_blocks(stage, instruction):
        return False
    _narrow_both(b, stage, instruction)
    return True


def _by_pixels(stage: Contraction) -> Contraction:
    """With the loop over a pixel's channels apart again, if it was joined with one over taps."""
    x, (*outer, terms) = stage.reads[0], stage.loops
    multiples = (factor for n in (terms, x.offset, x.buffer.size, *x.strides[:-1]) for _, factor in sizes.terms(n))
    channels = functools.reduce(math.gcd, multiples)
    if channels == terms or not _has_windows(stage):
        return stage
    return stage.with_loops((*outer, terms // channels, channels), lambda s: (*s[:-1], s[-1] * channels, s[-1]))


def _gains_from_blocks(stage: Contraction, instruction: ByteProduct) -> bool:
    x, channels = stage.reads[0], sizes.estimate(stage.loops[-1])
    terms = sizes.estimate(sizes.product(stage.loops[loop] for loop in stage.summed))
    uses = sizes.estimate(stage.loops[stage.kept[-1]])
    if _has_windows(stage):
        if x.strides[-1] != 1 or channels > _MOST_CHANNELS:
            return False
        uses *= terms // channels
    return channels >= _SHORTEST_BLOCK and min(terms, uses) >= instruction.fewest


def _has_windows(stage: Contraction) -> bool:
    """Whether the first factor is better quantized as it lies in memory than as the product reads it."""
    x = stage.reads[0]
    read = sizes.product(size for loop, size in enumerate(stage.loops) if x.varies(loop))
    return bool(x.bounds) or sizes.estimate(read, 1 << 10) > sizes.estimate(x.buffer.size, 1 << 10)


def _narrow_weight(b: Builder, stage: Contraction, packed: Packed) -> None:
    weight, loops = _weight(stage)
    terms, count = weight.rank - 2, stage.loops[-1] // packed.terms
    scale = None
    if packed.dtype == "int8":
        weight, scale = _quantized_weight(b, weight, len(stage.summed))
    parts = [weight.slice(terms, i, count, packed.terms) for i in range(packed.terms)]
    words = b.map(_word if scale else pairing.pair, *parts)
    x = stage.reads[0].restrided(lambda strides: (*strides[:-1], packed.terms))
    _multiply(b, stage, x, words, loops, scale, packed)


def _narrow_both(b: Builder, stage: Contraction, instruction: ByteProduct) -> None:
    x, channels = stage.reads[0], sizes.estimate(stage.loops[-1])
    blocks, words = _blocks(channels)
    if _has_windows(stage):
        pixels = View.whole(x.buffer, (sizes.exactly(x.buffer.size, channels), channels))
        packed = _row_blocks(b, pixels, blocks, words, instruction.levels)
        offset, *strides = (sizes.exactly(n, channels) * blocks * (1 + words) for n in (x.offset, *x.strides[:-1]))
        x = x._replace(buffer=packed.buffer, offset=offset, strides=(*strides, 1))
    else:
        own = [loop for loop in range(len(stage.loops)) if x.varies(loop)]
        packed = _row_blocks(b, View.of(x, stage.loops).transpose(own), blocks, words, instruction.levels)
        x = _in_loops(packed, own, stage)
    weight, loops = _weight(stage)
    weight, scale = _quantized_weight(b, weight, len(stage.summed))
    kept = b.once(("weight", weight), lambda: _weight_blocks(b, weight, blocks, words, instruction.levels + 1))
    _multiply(b, stage, x, kept, loops, scale, Packed("int8", block=1 + words))


def _blocks(channels: int) -> tuple[int, int]:
    """How many blocks, and the words of terms in each. They cover the channels exactly if long ones can."""
    for words in range(_BLOCK_TERMS // 4, _BLOCK_TERMS // 8 - 1, -1):
        if channels % (4 * words) == 0:
            return channels // (4 * words), words
    blocks = -(-channels // _BLOCK_TERMS)
    return blocks, -(-channels // (4 * blocks))


def _weight(stage: Contraction) -> tuple[View, list[int]]:
    """With its columns last, and the loop of each of its axes."""
    weight, (*rows, across) = stage.reads[1], stage.kept
    loops = [*filter(weight.varies, rows), *stage.summed, across]
    return View.of(weight, stage.loops).transpose(loops), loops


def _quantized_weight(b: Builder, weight: View, summed: int) -> tuple[View, View]:
    """Whole numbers as int32, and each column's scale."""
    largest = _largest(b, weight, range(weight.rank - 1 - summed, weight.rank - 1))
    inverse = b.map(lambda bits: _WEIGHT_LEVELS / _magnitude(bits), largest)
    levels = b.map(lambda w, factor: cast(apply("rint", w * factor), "int32"), weight, inverse)
    return levels, b.map(lambda bits: _scale(bits, _WEIGHT_LEVELS), largest)


def _weight_blocks(b: Builder, levels: View, blocks: int, words: int, zero: int) -> View:
    """Each block starts with the sum that makes up for the other factor's `zero`."""
    axis = levels.rank - 2
    cut = _cut(b, levels, axis, blocks, words)
    out = View.new("float32", (*cut.shape[: axis + 1], 1, 1 + words, cut.shape[-1]))
    total = b.reduce("add", cut, [axis + 1, axis + 2])
    _store(b, out.slice(axis + 2, 0, 1), bitcast(placeholder(0, "int32") * -zero, "float32"), total)
    quarters = [cut.slice(axis + 1, i, 1) for i in range(4)]
    _store(b, out.slice(axis + 2, 1, words), _word(*(placeholder(i, "int32") for i in range(4))), *quarters)
    return View.whole(out.buffer, (*levels.shape[:axis], blocks * (1 + words), levels.shape[-1]))


def _row_blocks(b: Builder, x: View, blocks: int, words: int, levels: int) -> View:
    """Each block starts with its scale. Its bytes have no sign, and `levels + 1` stands for 0."""

    def make() -> View:
        axis = x.rank - 1
        cut = _cut(b, x, axis, blocks, words)
        out = View.new("float32", (*cut.shape[: axis + 1], 1, 1 + words))
        largest = _largest(b, cut, [axis + 1, axis + 2])
        _store(b, out.slice(axis + 2, 0, 1), _scale(placeholder(0, "int32"), levels), largest)
        inverse = b.map(lambda bits: levels / _magnitude(bits), largest)
        # At 2**23 a float's last place is 1, so the sum is rounded, and its lowest byte is the result.
        shift, factor = const(2**23 + levels + 1, "float32"), placeholder(4, "float32")
        rounded = (bitcast(apply("fma", placeholder(i, "float32"), factor, shift), "int32") for i in range(4))
        quarters = [cut.slice(axis + 1, i, 1) for i in range(4)]
        _store(b, out.slice(axis + 2, 1, words), _word(*rounded), *quarters, inverse)
        return View.whole(out.buffer, (*x.shape[:axis], blocks * (1 + words)))

    return b.once(("blocks", x), make)


def _cut(b: Builder, x: View, axis: int, blocks: int, words: int) -> View:
    """With three axes in place of `axis`: the block, the byte of a word, and the word."""
    x = b.pad(x, [(0, 4 * blocks * words - size if i == axis else 0) for i, size in enumerate(x.shape)])
    return x.windows(axis, blocks, 4 * words, 4 * words).windows(axis + 1, 4, words, words)


def _largest(b: Builder, x: View, axes: Sequence[int]) -> View:
    """The bits of the greatest magnitude. As integers, those of NaN exceed infinity's."""

    def make() -> View:
        out = View.new("int32", [1 if axis in axes else size for axis, size in enumerate(x.shape)])
        store = Store((bitcast(placeholder(0, "float32"), "int32") & 0x7FFFFFFF,), "maximum")
        b.add(Map(x.shape, (x.access,), (out.broadcast(x.shape).access,), x.rank, b.origin, (store,)))
        return out

    return b.once(("largest", x, tuple(axes)), make)


def _magnitude(bits: Expr) -> Expr:
    return apply("maximum", bitcast(bits, "float32"), _TINY)


def _scale(bits: Expr, levels: int) -> Expr:
    return select(bitcast(bits, "float32") < math.inf, _magnitude(bits) * (1 / levels), math.nan)


def _word(*terms: Expr) -> Expr:
    return bitcast(functools.reduce(operator.or_, ((x & 255) << 8 * i for i, x in enumerate(terms))), "float32")


def _store(b: Builder, out: View, value: Expr, *operands: View) -> None:
    reads = tuple(x.broadcast(out.shape).access for x in operands)
    b.add(Map(out.shape, reads, (out.access,), out.rank, b.origin, (Store((value,)),)))


def _in_loops(x: View, loops: Sequence[int], stage: Stage) -> Access:
    """`x`, whose axes are `loops`, as an access of `stage`."""
    every = range(len(stage.loops))
    return x.broadcast(x.shape).access.restrided(lambda s: [s[loops.index(i)] if i in loops else 0 for i in every])


def _multiply(
    b: Builder, stage: Contraction, x: Access, weight: View, loops: Sequence[int], scale: View | None, packed: Packed
) -> None:
    reads = (x, _in_loops(weight, loops, stage))
    product = dataclasses.replace(stage, loops=(*stage.loops[:-1], weight.shape[-2]), reads=reads, packed=packed)
    if scale is None:
        b.add(product)
        return
    out, scale = (View.of(x, stage.loops) for x in (stage.writes[0], _in_loops(scale, loops, stage)))
    order = sorted(stage.kept, key=lambda loop: -sizes.estimate(out.strides[loop]))
    out, scale = out.transpose(order), scale.transpose(order)
    totals = View.new("float32", out.shape)
    b.add(dataclasses.replace(product, writes=(_in_loops(totals, order, stage),)))
    _store(b, out, placeholder(0, "float32") * placeholder(1, "float32"), totals, scale)
