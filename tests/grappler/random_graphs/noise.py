"""Errors of a few last places, which show how far rounding can move a program's results where terms cancel."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

_SIZE = {"float32": 2.0**-20, "float64": 2.0**-49}


class Noise:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def relative(self, x):
        return x * (1 + _SIZE[x.dtype.name] * self._like(x))

    def absolute(self, y, x):
        """`y` with errors in its value, and in its slope along `x`, that are relative to 1."""
        tilt = tf.reduce_sum((x - tf.stop_gradient(x)) * self._like(x)) / max(1, np.size(x)) ** 0.5
        return y + _SIZE[y.dtype.name] * self._like(y) * (1 + tilt)

    def _like(self, x):
        return tf.constant(self.rng.uniform(-1, 1, x.shape), x.dtype)
