from __future__ import annotations

import pytest
import tensorflow as tf

from tests.grappler.harness import needs_the_pass
from tests.grappler.lowering.cases import (
    Case,
    Labels,
    N,
    check,
    check_declined,
    every_variant,
)

pytestmark = needs_the_pass
raw = tf.raw_ops

GENERATOR = "StatelessRandomGetKeyCounter StatelessRandomUniformV2"


def uniform(x, seed):
    return tf.random.stateless_uniform(tf.shape(x), seed)


def from_counter(counter):
    key, counter = tf.constant([2**63 + 5], "uint64"), tf.constant(counter, "uint64")
    return lambda x: raw.StatelessRandomUniformV2(shape=raw.Shape(input=x), key=key, counter=counter, alg=1)


CASES = [
    Case(GENERATOR, uniform, [(N, 12), Labels((2,), -(2**31), 2**31 - 1)]),
    Case(GENERATOR, uniform, [(N, 3, 20), Labels((2,), -(2**62), 2**62, "int64")]),
    Case(GENERATOR, uniform, [(N, 3), Labels((2,), 0, 9)]),
    Case(GENERATOR, uniform, [(2, 2), Labels((2,), 0, 9)]),
    Case(GENERATOR, lambda x, seed: tf.nn.experimental.stateless_dropout(x, 0.5, seed), [(N, 36), Labels((2,), 0, 9)]),
    Case("StatelessRandomUniformV2", from_counter([2**32 - 3, 7]), [(N, 20)]),
    Case("StatelessRandomUniformV2", from_counter([2**64 - 3, 2**32 - 1]), [(N, 20)]),
]


@every_variant(CASES)
def test_matches_eager_tensorflow(case, dtype, known):
    check(case, dtype, known)


@pytest.mark.parametrize(("shape", "dtype", "reason"), [([4, 4], "float64", "not float32")])
def test_declines(shape, dtype, reason):
    check_declined(lambda seed: tf.random.stateless_uniform(shape, seed, dtype=dtype), [tf.constant([1, 2])], reason)
