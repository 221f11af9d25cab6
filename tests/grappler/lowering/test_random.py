from __future__ import annotations

import functools

import tensorflow as tf

from tests.grappler.harness import needs_the_pass
from tests.grappler.lowering.cases import (
    Case,
    Labels,
    N,
    check,
    check_declined,
    check_raises,
    every_variant,
)

pytestmark = needs_the_pass
raw = tf.raw_ops

GENERATOR = "StatelessRandomGetKeyCounter StatelessRandomUniformV2"
WHOLE, BOUNDED = "StatelessRandomUniformFullIntV2", "StatelessRandomUniformIntV2"
INTEGERS = ("int32", "int64", "uint32", "uint64")
SEEDED = [(N, 7), Labels((2,), 0, 9)]


def uniform(x, seed, **settings):
    return tf.random.stateless_uniform(tf.shape(x), seed, **settings)


def from_counter(counter):
    key, counter = tf.constant([2**63 + 5], "uint64"), tf.constant(counter, "uint64")
    return lambda x: raw.StatelessRandomUniformV2(shape=raw.Shape(input=x), key=key, counter=counter, alg=1)


CASES = [
    Case(GENERATOR, uniform, [(N, 12), Labels((2,), -(2**31), 2**31 - 1)]),
    Case(GENERATOR, uniform, [(N, 3, 20), Labels((2,), -(2**62), 2**62, "int64")]),
    Case(GENERATOR, uniform, [(N, 3), Labels((2,), 0, 9)]),
    Case(GENERATOR, uniform, [(2, 2), Labels((2,), 0, 9)]),
    Case(GENERATOR, lambda x, seed: tf.nn.experimental.stateless_dropout(x, 0.5, seed), [(N, 36), Labels((2,), 0, 9)]),
    *(Case(GENERATOR, functools.partial(uniform, dtype=dtype), SEEDED) for dtype in ("float64", "float16", "bfloat16")),
    *(Case(WHOLE, functools.partial(uniform, minval=None, dtype=dtype), SEEDED) for dtype in INTEGERS),
    Case(BOUNDED, functools.partial(uniform, minval=-(2**31), maxval=2**31 - 1, dtype="int32"), SEEDED),
    Case(BOUNDED, functools.partial(uniform, minval=-(2**62), maxval=2**62 + 9, dtype="int64"), SEEDED),
    Case(BOUNDED, lambda x, seed: uniform(x, seed, minval=-seed[0], maxval=seed[1] + 1, dtype="int32"), SEEDED),
    Case(WHOLE, lambda x, seed: tf.random.split(seed, 3), SEEDED),
    Case(WHOLE, lambda x, seed: tf.random.fold_in(seed, seed[0]), SEEDED),
    Case("StatelessRandomUniformV2", from_counter([2**32 - 3, 7]), [(N, 20)]),
    Case("StatelessRandomUniformV2", from_counter([2**64 - 3, 2**32 - 1]), [(N, 20)]),
]


@every_variant(CASES)
def test_matches_eager_tensorflow(case, dtype, known):
    check(case, dtype, known)


def test_normal_numbers_stay_with_tensorflow():
    check_declined(lambda seed: tf.random.stateless_normal([999], seed), [tf.constant([1, 2])], "no generated code")


def test_an_empty_range_raises():
    def fn(seed):
        return tf.random.stateless_uniform([4], seed, seed[0], seed[1], "int32")

    check_raises(fn, [[tf.constant([2, 2])], [tf.constant([2, 1])]], "minval < maxval")
