"""The shuffles that Keras's pipeline would make."""

from __future__ import annotations

from typing import Callable

import numpy as np
import tensorflow as tf

from tf_ipu_ops import compat

Shuffle = Callable[[np.ndarray], np.ndarray]
_PHILOX = 1
_NUMBERS_PER_COUNT = 4


def pipeline_shuffles() -> Callable[[], Shuffle]:
    """Makes, for each iterator, what `tf.random.shuffle` does as the only random op of a dataset's function.

    With a global seed, every iterator starts that op's stream afresh. An eager op would go on from its last call, so
    the place in the stream is kept here.
    """
    if compat.eager_context()._seed is None:
        return lambda: lambda indices: tf.random.shuffle(indices).numpy()
    key, stream = (seed % 2**64 for seed in tf.compat.v1.random.get_seed(0))

    def start() -> Shuffle:
        count = 0

        def shuffle(indices: np.ndarray) -> np.ndarray:
            nonlocal count
            state = {"key": np.array([key], "uint64"), "counter": np.array([count, stream], "uint64")}
            count += -(-(len(indices) - 1) // _NUMBERS_PER_COUNT)
            return tf.raw_ops.StatelessShuffle(value=indices, alg=_PHILOX, **state).numpy()

        return shuffle

    return start
