"""Turns on and off, for the whole process, the pass and the quick ways through functions' and Keras's calls."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

from tf_ipu_ops import direct_call, grappler, keras_calls


def enable(**options: Any) -> None:
    """Applies the pass to every function that first runs from now on, and speeds up Keras's `fit` and `predict`.

    Args:
        **options: `fuse`, `inplace`, `patterns`, `inplace_priorities`, `precision`, `keep_float32` and `keras`.
    """
    grappler.enable(**options)
    direct_call.set_everywhere(True)
    keras_calls.set_everywhere(options.get("keras", True))


def disable() -> None:
    """Undoes `enable`. A function that has already run keeps the form that it had."""
    grappler.disable()
    direct_call.set_everywhere(False)
    keras_calls.set_everywhere(False)


@contextlib.contextmanager
def enabled(**options: Any) -> Iterator[None]:
    """`enable` for the length of a `with` block."""
    with grappler.enabled(**options):
        was_direct = direct_call.set_everywhere(True)
        before = keras_calls.set_everywhere(options.get("keras", True))
        try:
            yield
        finally:
            keras_calls.set_everywhere(before)
            direct_call.set_everywhere(was_direct)
