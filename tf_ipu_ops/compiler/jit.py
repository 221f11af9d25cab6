"""LLVM IR text to machine code, compiled once for each text and kept in memory and on disk."""

from __future__ import annotations

import ctypes
import dataclasses
import importlib
import mmap
from collections.abc import Sequence
from types import ModuleType

from tf_ipu_ops import cache, locks
from tf_ipu_ops.compiler import linker
from tf_ipu_ops.compiler.target import Target


@dataclasses.dataclass
class Counters:
    """How this process came by its functions."""

    compiled: int = 0
    read_from_disk: int = 0


counters = Counters()
_lock = locks.fork_safe()
_MOST_REMEMBERED = 512
_recent: dict[str, bytes] = {}
"""The pieces that were used last, so that a new trace finds its code even if the disk cannot keep it."""


def pieces(functions: Sequence[str], target: Target) -> list[bytes]:
    """The linked code of `@stage` in each module of `functions`.

    Those that are not cached compile on all cores, so one call with many is quicker than many calls.
    """
    toolchain = _toolchain()
    identity = toolchain.identity(target)
    names = [f"{cache.digest(identity, text)}.code" for text in functions]
    with _lock:
        found, missing = {}, {}
        for name, text in dict(zip(names, functions)).items():
            code = _recent.pop(name, None)
            if code is None:
                code = cache.read(name)
                counters.read_from_disk += code is not None
            if code is None:
                missing[name] = text
            else:
                found[name] = code
        for name, elf in (toolchain.compile_all(missing, target) if missing else {}).items():
            found[name] = linker.link(elf)
            cache.write(name, found[name])
            counters.compiled += 1
        _recent.update(found)
        for name in list(_recent)[:-_MOST_REMEMBERED]:
            del _recent[name]
        return [found[name] for name in names]


def mapped(image: bytes) -> tuple[mmap.mmap, int]:
    """`image` in memory that can run, and its address. The memory is freed with the first."""
    memory = mmap.mmap(-1, max(1, len(image)), mmap.MAP_PRIVATE)
    memory.write(image)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    protect = ctypes.CDLL(None, use_errno=True).mprotect
    if protect(ctypes.c_void_p(address), ctypes.c_size_t(len(memory)), mmap.PROT_READ | mmap.PROT_EXEC):
        raise OSError(ctypes.get_errno(), "Generated code cannot be made executable.")
    return memory, address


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
