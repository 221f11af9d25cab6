"""Tells whether a function of Keras's is still one that was read when its replacement was written."""

from __future__ import annotations

import functools
import hashlib
import types
from typing import Iterator


@functools.lru_cache(maxsize=64)
def fingerprint(code: types.CodeType) -> str:
    """A digest of the parameters, globals and attributes that `code` names, the same on every version of Python.

    A new argument, attribute or call changes it. A comment, a message or the name of a local variable does not.
    """
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return hashlib.sha256(repr((parameters, sorted(set(_names(code))))).encode()).hexdigest()[:8]


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
