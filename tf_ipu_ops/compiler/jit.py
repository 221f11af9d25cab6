"""LLVM IR text to callable machine code, compiled once for each text and kept in memory and on disk."""

from __future__ import annotations

import dataclasses
import importlib
from collections.abc import Sequence
from types import ModuleType

from tf_ipu_ops import cache, locks
from tf_ipu_ops.compiler.target import Target, host


@dataclasses.dataclass
class Counters:
    """How this process came by its functions."""

    compiled: int = 0
    read_from_disk: int = 0


counters = Counters()
_lock = locks.fork_safe()
_addresses: dict[str, int] = {}


def load(functions: Sequence[str]) -> list[int]:
    """The address of `@stage` in each module of `functions`, valid until the process ends.

    Those that are not cached compile on all cores, so one call with many is quicker than many calls.
    """
    toolchain, target = _toolchain(), host()
    identity = toolchain.identity(target)
    names = [f"{cache.digest(identity, text)}.o" for text in functions]
    with _lock:
        missing = {}
        for name, text in zip(names, functions):
            if name in _addresses or name in missing:
                continue
            code = cache.read(name)
            if code is None:
                missing[name] = text
            else:
                _addresses[name] = _link(code)
                counters.read_from_disk += 1
        for name, code in (toolchain.compile_all(missing, target) if missing else {}).items():
            cache.write(name, code)
            _addresses[name] = _link(code)
            counters.compiled += 1
        return [_addresses[name] for name in names]


def compile_object(text: str, target: Target) -> bytes:
    """The object file of the module `text`. Raises ValueError if the text is not valid IR."""
    with _lock:
        return _toolchain().compile_one(text, target, as_object=True)


def assembly(text: str, target: Target) -> str:
    """What `compile_object` produces, as text."""
    with _lock:
        return _toolchain().compile_one(text, target, as_object=False).decode()


def _toolchain() -> ModuleType:
    """Imported late: LLVM is large, and it is not installed where the CPU back end is off."""
    return importlib.import_module("tf_ipu_ops.compiler.toolchain")


def _link(code: bytes) -> int:
    with _lock:
        return _toolchain().link(code)
