"""Philox4x32-10 (Salmon et al., 2011), the counter-based generator behind TensorFlow's random ops."""

from __future__ import annotations

from typing import Sequence

from tf_ipu_ops.ir.formula import Expr, cast

_ROUNDS = 10
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_LOW_HALF = 0xFFFFFFFF


def philox(counter: Sequence[Expr], key: Sequence[Expr]) -> list[Expr]:
    """Four random uint32 words from four words of counter and two of key, least significant first."""
    # Each word sits in the low half of a 64-bit lane, with noise above it. The widening multiply ignores the noise.
    a, b, c, d = (cast(word, "uint64") for word in counter)
    for step in range(_ROUNDS):
        first_key, second_key = (cast(word, "uint64") + step * stride for word, stride in zip(key, _KEY_STEPS))
        first, second = (a & _LOW_HALF) * _MULTIPLIERS[0], (c & _LOW_HALF) * _MULTIPLIERS[1]
        a, b, c, d = (second >> 32) ^ b ^ first_key, second, (first >> 32) ^ d ^ second_key, first
    return [cast(word, "uint32") for word in (a, b, c, d)]
