"""Lets a window share a phase with the product that makes its image, by cutting the image into bands that overlap.

Each band's few shared rows are made twice, and the image itself is never stored. That pays where the product is cheap
and its result large, as between the widening and the depthwise layer of a mobile network.
"""

from __future__ import annotations

import collections
import dataclasses
from typing import NamedTuple, Sequence

import numpy as np

from tf_ipu_ops.compiler.costs import MEMORY_BYTES_PER_CYCLE, Costs
from tf_ipu_ops.compiler.schedule import rows
from tf_ipu_ops.ir import dtypes, sizes
from tf_ipu_ops.ir.formula import placeholder, select
from tf_ipu_ops.ir.kernel import Access, Buffer, Contraction, Map, Stage, writers
from tf_ipu_ops.ir.sizes import Dim
from tf_ipu_ops.ir.views import View


class _Window(NamedTuple):
    """Iteration i of the reader's loop `loop` needs an image's lines from `step * i + first` to `step * i + last`."""

    loop: int
    step: int
    first: int
    last: int
    lines: int
    pitch: int
    """The elements of a line."""
    images: Dim
    filler: float

    def band(self, outputs: int) -> int:
        """The lines that so many iterations need."""
        return self.step * (outputs - 1) + self.last - self.first + 1


def cut_into_bands(stages: Sequence[Stage], results: set[Buffer], costs: Costs) -> list[Stage]:
    cut, written = list(stages), writers(stages)
    readers: dict[Buffer, set[int]] = collections.defaultdict(set)
    for number, stage in enumerate(stages):
        for read in stage.reads:
            readers[read.buffer].add(number)
    for number, stage in enumerate(cut):
        image = stage.writes[0].buffer
        if isinstance(stage, Contraction) and image not in results and len(readers[image]) == len(written[image]) == 1:
            (place,) = readers[image]
            window = _window(cut[place], image)
            product = window and _by_lines(stage, window)
            outputs = window and product and _band_outputs(product, cut[place], window, costs)
            if window and product and outputs:
                cut[number], cut[place] = _banded(product, cut[place], window, outputs)
    return cut


def _window(reader: Stage, image: Buffer) -> _Window | None:
    """If the reader's first loops run over padded images and their lines."""
    reads = [read for read in reader.reads if read.buffer is image]
    read = reads[0]
    loop = next((i for i in range(reader.divisible) if any(bound.strides[i] != 0 for bound in read.bounds)), 2)
    if loop > 1 or not isinstance(reader, (Map, Contraction)) or reader.writes[0].strides[loop] == 0:
        return None
    if len({(x.strides, repr(x.filler)) for x in reads}) > 1:
        return None
    along = [[bound for bound in x.bounds if bound.strides[loop] != 0] for x in reads]
    bounds = [bound for own in along for bound in own]
    numbers = [*reader.loops[loop:], *read.strides, *(n for b in bounds for n in (b.offset, b.limit, *b.strides))]
    if set(map(len, along)) != {1} or len({bound[1:] for bound in bounds}) > 1 or sizes.symbols(numbers):
        return None
    _, strides, limit = bounds[0]
    step, lines, images = sizes.estimate(strides[loop]), sizes.estimate(limit), sizes.product(reader.loops[:loop])
    pitch, rest = divmod(sizes.estimate(read.strides[loop]), step)
    is_by_image = not loop or (read.strides[0] == lines * pitch and strides[0] == 0)
    if rest or min(map(sizes.estimate, strides)) < 0 or not is_by_image or images * lines * pitch != image.size:
        return None
    starts = [sizes.estimate(bound.offset) for bound in bounds]
    span = sum(sizes.estimate((size - 1) * stride) for size, stride in list(zip(reader.loops, strides))[loop + 1 :])
    return _Window(loop, step, min(starts), max(starts) + span, lines, pitch, images, read.filler)


def _by_lines(product: Contraction, window: _Window) -> Contraction | None:
    """With the images and their lines as its first loops, if only its first factor moves along those."""
    factors = (*[window.images] * window.loop, window.lines)
    if rows.common(factors, product.loops[: product.divisible]) != factors or product.summed[0] < product.kept[-1]:
        return None
    if not View.of(product.writes[0], product.loops).transpose(product.kept).is_whole:
        return None
    if product.reads[0].strides[product.kept[-1]] not in (0, 1):  # Tiles cannot put zeros in place of such vectors.
        return None
    product = rows.split(product, factors)
    return None if any(read.varies(window.loop) for read in product.reads[1:]) else product


def _band_outputs(product: Contraction, reader: Stage, window: _Window, costs: Costs) -> int:
    """For how many of the reader's iterations a band is made, or 0 if none pays."""
    image, count = product.writes[0].buffer, sizes.estimate(reader.loops[window.loop])
    line_bytes = window.pitch * dtypes.ITEMSIZE[image.dtype]
    if window.lines * line_bytes <= costs.resident_bytes:
        return 0
    for outputs in (n for n in reversed(range(1, count)) if count % n == 0):
        bands, lines = count // outputs, window.band(outputs)
        if lines * line_bytes <= costs.resident_bytes and costs.is_balanced(window.images * bands):
            repeated = lines * bands / window.lines - 1
            spared = (costs.many(image.bytes) - costs.threads * costs.resident_bytes) / MEMORY_BYTES_PER_CYCLE
            return outputs if repeated * costs.many(costs.cycles([product])) / 2 < spared else 0
    return 0


def _banded(product: Contraction, reader: Stage, window: _Window, outputs: int) -> tuple[Stage, Stage]:
    """The product writes the filler where a band reaches past its image, so the reader need not test for that."""
    loop, image = window.loop, product.writes[0].buffer
    bands, band = sizes.estimate(reader.loops[loop]) // outputs, window.band(outputs)
    advance = outputs * window.step
    out = Buffer(image.dtype, window.images * bands * band * window.pitch)
    leading = (*[bands * band * window.pitch] * loop, band * window.pitch)

    def along_lines(strides: Sequence[Dim]) -> tuple[Dim, ...]:
        return (*[0] * loop, *strides, *[0] * (len(product.loops) - loop - 1))

    source = View.of(product.reads[0], product.loops).extended(loop, window.first, (bands - 1) * advance + band)
    split = product.with_loops(
        (*product.loops[:loop], bands, band, *product.loops[loop + 1 :]), lambda s: (*s[: loop + 1], *s[loop:])
    )
    lines = window.first + advance * np.arange(bands)[:, None] + np.arange(band)
    is_inside = Buffer("bool", lines.size, ((lines >= 0) & (lines < window.lines)).reshape(-1))
    reads = (source.windows(loop, bands, advance, band).access, *split.reads[1:])
    value = placeholder(0, image.dtype) if product.epilogue is None else product.epilogue
    banded = dataclasses.replace(
        split,
        reads=(*reads, Access(is_inside, 0, along_lines((band, 1)))),
        writes=(Access(out, 0, (*leading, *product.writes[0].strides[loop:])),),
        divisible=product.divisible + 1,
        epilogue=select(placeholder(len(reads), "bool"), value, window.filler),
    )

    def moved(read: Access) -> Access:
        bounds = tuple(bound for bound in read.bounds if bound.strides[loop] == 0)
        offset = read.offset - window.first * window.pitch
        return Access(out, offset, (*leading, *read.strides[loop + 1 :]), bounds, read.filler)

    reader = rows.split(reader, (*reader.loops[:loop], bands))
    return banded, dataclasses.replace(reader, reads=tuple(moved(x) if x.buffer is image else x for x in reader.reads))
