"""Products with weights in fewer bits, for the nodes whose precision allows it.

In int8, a weight has one scale for each column. The other factor has one for each block of a row's terms, found at run
time, so no row affects another. Within a block, the terms of both factors are mixed first, which flattens outlying
channels. A scale is NaN if what it covers is not all finite. With few rows, only the weight is narrowed.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Container, Mapping, NamedTuple, Sequence

from tf_ipu_ops.compiler.costs import Costs
from tf_ipu_ops.compiler.machine import ByteProduct
from tf_ipu_ops.compiler.schedule import pairing, sums, winograd
from tf_ipu_ops.ir import quantization, sizes
from tf_ipu_ops.ir.builder import Builder
from tf_ipu_ops.ir.formula import Expr, apply, bitcast, cast, placeholder
from tf_ipu_ops.ir.kernel import Access, Buffer, Contraction, Map, Packed, Quantization, Stage, Store
from tf_ipu_ops.ir.views import View

_BLOCK_TERMS = {127: 256, 63: 64}
"""By the levels. With fewer, accuracy is scarcer, and the slower products hide more of what a block costs."""
_PARTS = (16, 8, 4)
_SHORTEST_BLOCK = 16
_MOST_CHANNELS = 1 << 15
"""A tile reads zeros in place of a whole pixel that is outside the image."""
_FEW_ROWS = 4
_VOCABULARY, _WORDS_PER_TERM = 1 << 14, 8
_WEIGHT_LEVELS = 127


class _Blocks(NamedTuple):
    """How a row's channels are cut. Zeros fill the last block."""

    number: int
    parts: int
    width: int

    @property
    def words(self) -> int:
        return 1 + self.parts // 4 * self.width


def narrow_products(
    stages: Sequence[Stage], precisions: Mapping[str, str], costs: Costs, steady: Container[Buffer]
) -> tuple[list[Stage], dict[str, str]]:
    """The new stages, and the precisions that hold from here on.

    No choice depends on a guess at open sizes, so all schedules of a kernel round alike.
    """
    builder, precisions = Builder(), dict(precisions)
    for stage in stages:
        builder.origin = stage.origin
        turned, copy = _turned(stage, costs, steady) if precisions.get(stage.origin) == "int8" else (stage, [])
        product = _with_weight(turned, costs, steady) if stage.origin in precisions else None
        if product is not None and _scores_a_vocabulary(product):
            precisions[stage.origin] = "bfloat16"
        if product is None or not _narrow(builder, product, precisions[stage.origin], costs):
            builder.kernel.stages.append(stage)
        else:
            builder.kernel.stages += copy
    return builder.kernel.stages, precisions


def _turned(stage: Stage, costs: Costs, steady: Container[Buffer]) -> tuple[Stage, list[Stage]]:
    """A large product with its weight on the left as its transpose, and the stages that transpose that back."""
    if not isinstance(stage, Contraction) or costs.machine.byte_product is None:
        return stage, []
    (weight, x), (out,) = sorted(stage.reads, key=lambda read: read.buffer not in steady), stage.writes
    order = sorted((i for i in stage.kept if stage.loops[i] != 1), key=lambda i: -sizes.estimate(out.strides[i]))
    columns = [loop for loop in order if not x.varies(loop)]
    counts = (sizes.estimate(sizes.product(stage.loops[i] for i in loops)) for loops in (columns, stage.summed))
    if min(counts) < 4 * costs.machine.byte_product.fewest or weight.varies(order[-1]):
        return stage, []
    order.sort(key=columns.__contains__)
    b, target = Builder(), View.of(out, stage.loops).transpose(order)
    b.origin, transposed = stage.origin, View.new(target.dtype, target.shape)
    b.write(target, transposed)
    stage = dataclasses.replace(stage, writes=(_in_loops(transposed, order, stage),))
    return stage.reordered([*order, *stage.summed], len(order)), b.kernel.stages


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
        terms = sizes.estimate(stage.loops[-1])
        is_laid_out = precision == "int8" or (x.strides[-1] == 1 and terms % packed.terms == 0)  # Mixing copies it.
        if not is_far or not is_laid_out or terms <= packed.terms:  # A sum of one word would cease to be a product.
            return False
        _narrow_weight(b, stage, packed, costs.machine.lanes("float32"))
        return True
    instruction, stage = costs.machine.byte_product, _by_pixels(stage)
    if precision != "int8" or instruction is None:
        return False
    if _gains_from_unfolding(stage, instruction):
        stage = _unfolded(b, stage)
    elif not _gains_from_blocks(stage, instruction):
        return False
    _narrow_both(b, stage, instruction.levels, costs.machine.lanes("float32"))
    return True


def _by_pixels(stage: Contraction) -> Contraction:
    """With the loop over a pixel's channels apart again, if it was joined with one over taps."""
    x, (*outer, terms) = stage.reads[0], stage.loops
    multiples = (factor for n in (terms, x.offset, x.buffer.size, *x.strides[:-1]) for _, factor in sizes.terms(n))
    channels = functools.reduce(math.gcd, multiples)
    if channels == terms or not _has_windows(stage):
        return stage
    return stage.with_loops((*outer, terms // channels, channels), lambda s: (*s[:-1], s[-1] * channels, s[-1]))


def _gains_from_unfolding(stage: Contraction, instruction: ByteProduct) -> bool:
    """Whether its pixels are too short for blocks, but its windows pay for being copied, as a first layer's may."""
    terms, columns = sizes.product(stage.loops[loop] for loop in stage.summed), stage.loops[stage.kept[-1]]
    is_worth_it = sizes.estimate(terms) >= 4 * instruction.fewest and sizes.estimate(columns) >= 2 * instruction.fewest
    return is_worth_it and sizes.estimate(stage.loops[-1]) < _SHORTEST_BLOCK


def _unfolded(b: Builder, stage: Contraction) -> Contraction:
    """With one loop over all terms, which lie side by side in both factors."""
    kept, first = len(stage.kept), stage.summed[0]
    terms = sizes.product(stage.loops[first:])
    flat = stage.with_loops((*stage.loops[:kept], terms), lambda strides: strides[: kept + 1])
    (rows, own), (weight, loops) = _rows(stage), _weight(stage)
    own, loops = ([loop for loop in axes if loop <= first] for axes in (own, loops))
    views = (b.reshape(x, [flat.loops[loop] for loop in axes]) for x, axes in ((b.whole(rows), own), (weight, loops)))
    return dataclasses.replace(flat, reads=tuple(_in_loops(x, axes, flat) for x, axes in zip(views, (own, loops))))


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


def _narrow_weight(b: Builder, stage: Contraction, packed: Packed, lanes: int) -> None:
    x, (weight, loops), scale = stage.reads[0], _weight(stage), None
    terms = weight.rank - 2
    if packed.dtype == "int8":
        (rows, own), blocks = _rows(stage), _blocks(sizes.estimate(stage.loops[-1]), max(_BLOCK_TERMS.values()), lanes)
        x = _in_loops(_mixed(b, rows, rows.rank - 1, blocks), own, stage)
        weight, scale = _quantized_weight(b, _mixed(b, weight, terms, blocks), len(stage.summed), blocks.parts)
    parts = [weight.slice(terms, i, weight.shape[terms] // packed.terms, packed.terms) for i in range(packed.terms)]
    words = b.map(_word if scale else pairing.pair, *parts)
    _multiply(b, stage, x.restrided(lambda strides: (*strides[:-1], packed.terms)), words, loops, scale, packed)


def _narrow_both(b: Builder, stage: Contraction, levels: int, lanes: int) -> None:
    x, channels = stage.reads[0], sizes.estimate(stage.loops[-1])
    blocks = _blocks(channels, _BLOCK_TERMS[levels], lanes)
    if _has_windows(stage):
        pixels = View.whole(x.buffer, (sizes.exactly(x.buffer.size, channels), channels))
        packed = _row_blocks(b, pixels, blocks, levels)
        offset, *strides = (sizes.exactly(n, channels) * packed.shape[-1] for n in (x.offset, *x.strides[:-1]))
        x = x._replace(buffer=packed.buffer, offset=offset, strides=(*strides, 1))
    else:
        rows, own = _rows(stage)
        x = _in_loops(_row_blocks(b, rows, blocks, levels), own, stage)
    weight, loops = _weight(stage)
    weight, scale = _quantized_weight(b, _mixed(b, weight, weight.rank - 2, blocks), len(stage.summed), blocks.parts)
    kept = b.once(("weight", weight), lambda: _weight_blocks(b, weight, blocks, levels + 1))
    _multiply(b, stage, x, kept, loops, scale, Packed("int8", block=blocks.words))


def _blocks(channels: int, longest: int, lanes: int) -> _Blocks:
    """Long blocks of many parts, as far as those need no zeros and fill their vectors."""

    def cost(blocks: _Blocks) -> float:
        terms = blocks.number * blocks.parts * blocks.width
        vectors = blocks.number * blocks.parts * -(-blocks.width // lanes) * lanes
        return 64 * blocks.number + 4 * terms + vectors / 2 + channels * (2 / blocks.parts + (terms > channels))

    fewest = -(-channels // longest)
    numbers = range(fewest, 2 * fewest + 2)
    return min((_Blocks(n, parts, -(-channels // (n * parts))) for n in numbers for parts in _PARTS), key=cost)


def _rows(stage: Contraction) -> tuple[View, list[int]]:
    """The first factor, and the loop of each of its axes."""
    loops = list(filter(stage.reads[0].varies, range(len(stage.loops))))
    return View.of(stage.reads[0], stage.loops).transpose(loops), loops


def _weight(stage: Contraction) -> tuple[View, list[int]]:
    """With its columns last, and the loop of each of its axes."""
    weight, (*rows, across) = stage.reads[1], stage.kept
    loops = [*filter(weight.varies, rows), *stage.summed, across]
    return View.of(weight, stage.loops).transpose(loops), loops


def _mixed(b: Builder, x: View, axis: int, blocks: _Blocks) -> View:
    def make() -> View:
        padded = _padded(b, x, axis, blocks)
        out = View.new("float32", padded.shape)
        reads, writes = (tuple(part.access for part in _parts(own, axis, blocks)) for own in (padded, out))
        terms = quantization.mixed([placeholder(i, "float32") for i in range(blocks.parts)])
        loops = _parts(out, axis, blocks)[0].shape
        b.add(Map(loops, reads, writes, len(loops), b.origin, tuple(Store((term,)) for term in terms)))
        return out

    return b.once(("mixed", x), make)


def _quantized_weight(b: Builder, weight: View, summed: int, growth: int = 1) -> tuple[View, View]:
    """Whole numbers as int32, and each column's scale, which also undoes the `growth` of the sums."""
    largest = _largest(b, weight, range(weight.rank - 1 - summed, weight.rank - 1))
    inverse = b.map(lambda bits: quantization.inverse_scale(bits, _WEIGHT_LEVELS), largest)
    levels = b.map(lambda w, factor: cast(apply("rint", w * factor), "int32"), weight, inverse)
    return levels, b.map(lambda bits: quantization.scale(bits, _WEIGHT_LEVELS * growth), largest)


def _weight_blocks(b: Builder, levels: View, blocks: _Blocks, zero: int) -> View:
    """Each block starts with the sum that makes up for the other factor's `zero`."""
    axis, (number, parts, width) = levels.rank - 2, blocks
    lead, columns = levels.shape[:axis], levels.shape[-1]
    cut = b.reshape(levels, (*lead, number, parts // 4, 4, width, columns))
    out = View.new("float32", (*lead, number, 1, 1, blocks.words, columns))
    total = b.reduce("add", cut, range(axis + 1, axis + 4))
    _store(b, out.slice(axis + 3, 0, 1), bitcast(placeholder(0, "int32") * -zero, "float32"), total)
    quarters = [cut.slice(axis + 2, i, 1) for i in range(4)]
    words = b.reshape(out.slice(axis + 3, 1, blocks.words - 1), quarters[0].shape)
    _store(b, words, _word(*(placeholder(i, "int32") for i in range(4))), *quarters)
    return View.whole(out.buffer, (*lead, number * blocks.words, columns))


def _row_blocks(b: Builder, x: View, blocks: _Blocks, levels: int) -> View:
    def make() -> View:
        axis, rows = x.rank - 1, x.shape[:-1]
        padded = _padded(b, x, axis, blocks)
        first = _parts(padded if padded.strides[-1] == 1 else b.whole(padded), axis, blocks)[0]
        out = View.new("float32", (*rows, blocks.number, blocks.words))
        read, write = (view.transpose(range(x.rank)).access for view in (first, out))
        b.add(Quantization(out.shape[:-1], (read,), (write,), x.rank, b.origin, blocks.parts, blocks.width, levels))
        return View.whole(out.buffer, (*rows, blocks.number * blocks.words))

    return b.once(("blocks", x), make)


def _padded(b: Builder, x: View, axis: int, blocks: _Blocks) -> View:
    return b.pad(x, [(0, math.prod(blocks) - size if i == axis else 0) for i, size in enumerate(x.shape)])


def _parts(x: View, axis: int, blocks: _Blocks) -> list[View]:
    """Each with two axes in place of `axis`: the block, and the term."""
    number, parts, width = blocks
    return [x.slice(axis, i * width, 1).windows(axis, number, parts * width, width) for i in range(parts)]


def _largest(b: Builder, x: View, axes: Sequence[int]) -> View:
    def make() -> View:
        out = View.new("int32", [1 if axis in axes else size for axis, size in enumerate(x.shape)])
        store = Store((quantization.magnitude_bits(placeholder(0, "float32")),), "maximum")
        b.add(Map(x.shape, (x.access,), (out.broadcast(x.shape).access,), x.rank, b.origin, (store,)))
        return out

    return b.once(("largest", x, tuple(axes)), make)


def _word(*levels: Expr) -> Expr:
    return quantization.word(*(level & 255 for level in levels))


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
