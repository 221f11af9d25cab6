"""Checks that the forms which a suite times give the same answers."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

TOLERANCE = 1e-3


def difference(actual: Any, expected: Any) -> float:
    """The largest error in any tensor, as a share of that tensor's largest element. Texts are equal or differ by 1."""
    pairs = zip(*(map(np.asarray, tf.nest.flatten(x)) for x in (actual, expected)))
    tf.nest.assert_same_structure(actual, expected, check_types=False)
    return float(np.max([_difference(x, y) for x, y in pairs]))


def _difference(x: np.ndarray, y: np.ndarray) -> float:
    if x.shape != y.shape or y.dtype.kind in "OSUb":
        return float(not np.array_equal(x, y))
    x, y = x.astype("float64"), y.astype("float64")
    return np.abs(x - y).max() / (np.abs(y).max() or 1)


def checked(actual: Any, expected: Any) -> float:
    """The difference, which raises if rounding cannot explain it."""
    found = difference(actual, expected)
    if not found <= TOLERANCE:
        raise AssertionError(f"The answer differs from stock's by {found:.3g} of its largest element.")
    return found
