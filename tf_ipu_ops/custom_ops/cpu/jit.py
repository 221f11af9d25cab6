"""LLVM IR text to callable machine code.

Only LLVM's code generator runs. With no optimization pipeline and no fast-math flags, every floating-point operation
of the text is rounded as written.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import threading
from collections.abc import Sequence

import llvmlite
import llvmlite.binding as llvm

from tf_ipu_ops.custom_ops import cache
from tf_ipu_ops.custom_ops.cpu.target import Target, host

ENTRY_POINT = "stage"
_CODEGEN_LEVEL = 2


@dataclasses.dataclass
class Counters:
    """How this process came by its functions."""

    compiled: int = 0
    read_from_disk: int = 0


counters = Counters()
_lock = threading.RLock()
_addresses: dict[str, int] = {}
_library_numbers = itertools.count()


def load(functions: Sequence[str]) -> list[int]:
    """The address of `@stage` in each module of `functions`, valid until the process ends."""
    target = host()
    with _lock:
        return [_load(text, target) for text in functions]


def compile_object(text: str, target: Target) -> bytes:
    """The object file of the module `text`. Raises ValueError if the text is not valid IR."""
    with _lock, llvm.create_context() as context, _parse(text, target, context) as module:
        return _machine(target).emit_object(module)


def assembly(text: str, target: Target) -> str:
    """What `compile_object` produces, as text."""
    with _lock, llvm.create_context() as context, _parse(text, target, context) as module:
        return _machine(target).emit_assembly(module)


def _load(text: str, target: Target) -> int:
    name = f"{cache.digest(_toolchain(target), text)}.o"
    if name not in _addresses:
        code = cache.read(name)
        if code is None:
            code = compile_object(text, target)
            cache.write(name, code)
            counters.compiled += 1
        else:
            counters.read_from_disk += 1
        _addresses[name] = _link(code)
    return _addresses[name]


def _link(code: bytes) -> int:
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(ENTRY_POINT)
    library = builder.link(_linker(), f"kernel{next(_library_numbers)}")
    library.detach()  # Never unloaded: TensorFlow's threads may still be running it while Python exits.
    return library[ENTRY_POINT]


def _parse(text: str, target: Target, context: llvm.ContextRef) -> llvm.ModuleRef:
    try:
        module = llvm.parse_assembly(text, context)
    except RuntimeError as error:
        raise ValueError(f"Generated code does not parse: {error}") from None
    try:
        module.verify()  # The code generator aborts the process on what this rejects.
    except RuntimeError as error:
        module.close()
        raise ValueError(f"Generated code is not valid: {error}") from None
    module.triple = target.triple
    module.data_layout = str(_machine(target).target_data)
    return module


@functools.lru_cache(maxsize=None)
def _toolchain(target: Target) -> str:
    return cache.digest(repr((target, llvm.llvm_version_info, llvmlite.__version__, _CODEGEN_LEVEL)))


@functools.lru_cache(maxsize=None)
def _machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = target.features + (",-prefer-256-bit" if target.has("avx512f") else "")
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, features, opt=_CODEGEN_LEVEL, reloc="pic", codemodel="small"
    )


@functools.lru_cache(maxsize=None)
def _linker() -> llvm.LLJIT:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True)
