from __future__ import annotations

import numpy as np
import pytest
import tensorflow as tf

from tests.compiler.harness import TARGETS, formula_of, run
from tf_ipu_ops.ir.philox import philox


def words(number, count):
    return [(number >> (32 * i)) % 2**32 for i in range(count)]


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.cpu)
@pytest.mark.parametrize(("key", "counter"), [(0, 0), (0xFEDCBA9876543210, (0x0123456789ABCDEF << 64) + 2**64 - 20)])
def test_matches_tensorflow(target, key, counter):
    blocks = 100
    expected = tf.raw_ops.StatelessRandomUniformFullIntV2(
        shape=[blocks, 4],
        key=np.array([key], np.uint64),
        counter=np.array([counter % 2**64, counter >> 64], np.uint64),
        alg=tf.random.Algorithm.PHILOX.value,
        dtype=tf.uint32,
    )
    counters = np.array([words(counter + block, 4) for block in range(blocks)], np.uint32)
    formula = formula_of(lambda *x: philox(x[:4], x[4:]), *["uint32"] * 6)
    actual = run(formula, *counters.T, *words(key, 2), target=target)
    np.testing.assert_array_equal(np.stack(actual, axis=1), expected)
