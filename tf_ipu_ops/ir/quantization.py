"""The formulas that take float32 terms to bytes, and what a `Quantization` computes with them."""

from __future__ import annotations

import functools
import math
import operator
from typing import Sequence

from tf_ipu_ops.ir.formula import Expr, apply, bitcast, const, placeholder, select
from tf_ipu_ops.ir.kernel import Quantization

_TINY = 1e-30
"""The least magnitude that a scale stands for, so that its reciprocal is finite."""


def mixed(terms: Sequence[Expr]) -> list[Expr]:
    """The product with a Hadamard matrix, for a power of two of terms.

    If both factors of a sum of products are mixed, the sum only grows by the number of terms. An outlier is spread
    over all of them, so it coarsens their steps by the root of that number less. Each row of the matrix of order 4 has
    one minus sign, so that a mean which the terms share does not gather in one of them.
    """
    if len(terms) < 4:
        return [terms[0] + terms[1], terms[0] - terms[1]] if len(terms) == 2 else list(terms)
    fours = []
    for a, b, c, d in zip(*(terms[i::4] for i in range(4))):
        fours.append([(c + d) - (a - b), (c + d) + (a - b), (a + b) - (c - d), (a + b) + (c - d)])
    return [term for four in zip(*map(mixed, zip(*fours))) for term in four]


def magnitude_bits(x: Expr) -> Expr:
    """As integers they are in order, and those of NaN exceed infinity's."""
    return bitcast(x, "int32") & 0x7FFFFFFF


def scale(largest: Expr, levels: int) -> Expr:
    """The step between levels, from the greatest `magnitude_bits`. It is NaN unless all terms were finite."""
    return select(bitcast(largest, "float32") < math.inf, _magnitude(largest) * (1 / levels), math.nan)


def inverse_scale(largest: Expr, levels: int) -> Expr:
    return levels / _magnitude(largest)


def _magnitude(bits: Expr) -> Expr:
    return bitcast(apply("maximum", bits, bitcast(const(_TINY, "float32"), "int32")), "float32")


def word(first: Expr, *others: Expr) -> Expr:
    """The lowest bytes of four int32. In the second and the third, the rest that stays in the word must be 0."""
    shifted = (x << 8 * i for i, x in enumerate(others, 1))
    return bitcast(functools.reduce(operator.or_, shifted, first & 255), "float32")


def mixing(stage: Quantization) -> list[Expr]:
    """From one term of each part: the mixed terms, and the greatest `magnitude_bits` among them."""
    terms = mixed([placeholder(i, "float32") for i in range(stage.parts)])
    largest = list(map(magnitude_bits, terms))
    while len(largest) > 1:
        largest = [apply("maximum", a, b) for a, b in zip(largest[::2], largest[1::2])]
    return [*terms, *largest]


def scaling(stage: Quantization) -> list[Expr]:
    """From the greatest `magnitude_bits` of a block: its scale, and the inverse."""
    return [formula(placeholder(0, "int32"), stage.levels) for formula in (scale, inverse_scale)]


def rounding(stage: Quantization) -> list[Expr]:
    """From the mixed terms and the inverse scale: a word for each four."""
    # At 2**23 a float's last place is 1, so the sum is rounded, and its lowest three bytes are the result.
    shift, inverse = const(2**23 + stage.levels + 1, "float32"), placeholder(stage.parts, "float32")
    levels = [bitcast(apply("fma", placeholder(i, "float32"), inverse, shift), "int32") for i in range(stage.parts)]
    return [word(*levels[i : i + 4]) for i in range(0, stage.parts, 4)]
