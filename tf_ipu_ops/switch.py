"""Turns on and off, for the whole process, both the pass and the quick ways through Keras's calls."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

from tf_ipu_ops import grappler, keras_calls


def enable(**options: Any) -> None:
    """Applies the pass to every function that first runs from now on, and speeds up Keras's `fit` and `predict`.

    Args:
        **options: `fuse`, `inplace`, `patterns`, `inplace_priorities`, `precision`, `keep_float32` and `keras`.
    """
    grappler.enable(**options)
    keras_calls.set_everywhere(options.get("keras", True))


def disable() -> None:
    """Undoes `enable`. A function that has already run keeps the form that it had."""
    grappler.disable()
    keras_calls.set_everywhere(False)


@contextlib.contextmanager
def enabled(**options: Any) -> Iterator[None]:
    """`enable` for the length of a `with` block."""
    with grappler.enabled(**options):
        before = keras_calls.set_everywhere(options.get("keras", True))
        try:
            yield
        finally:
            keras_calls.set_everywhere(before)
