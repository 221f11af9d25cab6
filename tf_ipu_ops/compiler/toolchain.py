"""LLVM's code generator, through llvmlite. The caller lets one thread in at a time.

No optimization pipeline runs. Without it and without fast-math flags, every floating-point operation of the text is
rounded as written.
"""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Mapping
from typing import Any

import llvmlite
import llvmlite.binding as llvm
from llvmlite.binding import ffi

from tf_ipu_ops.compiler.target import Target

_CODEGEN_LEVEL = 2
_MOST_THREADS = 8


def compile_one(text: str, target: Target, as_object: bool) -> bytes:
    """The object file or the assembly of the module `text`."""
    return _generate(text, _machine(target, 0), as_object)


def compile_all(texts: Mapping[str, str], target: Target) -> dict[str, bytes]:
    """The object file of each of `texts`, of which there must be some, made on all cores."""
    # Plain threads, because an executor refuses work once the main thread has ended.
    pending = iter(sorted(texts, key=lambda name: -len(texts[name])))
    objects: dict[str, bytes] = {}
    errors: list[Exception] = []

    def work(machine: llvm.TargetMachine) -> None:
        try:
            for name in pending:
                objects[name] = _generate(texts[name], machine, as_object=True)
        except Exception as error:
            errors.append(error)

    machines = [_machine(target, slot) for slot in range(min(len(texts), len(os.sched_getaffinity(0)), _MOST_THREADS))]
    helpers = [threading.Thread(target=work, args=(machine,)) for machine in machines[1:]]
    try:
        for helper in helpers:
            helper.start()
        work(machines[0])
        for helper in helpers:
            helper.join()
    except BaseException:  # After Ctrl-C a helper may still be using its machine.
        _machine.cache_clear()
        raise
    if errors:
        raise errors[0]
    return objects


def _generate(text: str, machine: llvm.TargetMachine, as_object: bool) -> bytes:
    with llvm.create_context() as context, _parse(text, machine, context) as module, ffi.OutputString() as error:
        buffer = _unlocked_emit()(machine, module, as_object, error)
        if not buffer:
            raise RuntimeError(f"LLVM could not generate code: {error}")
        code = ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
        return code


@functools.lru_cache(maxsize=None)
def _unlocked_emit() -> Callable[..., Any]:
    """`TargetMachine.emit_object`'s C function, without the lock that llvmlite holds around every call.

    LLVM is thread-safe as long as threads share neither a context nor a target machine.
    """
    locked = ffi.lib.LLVMPY_TargetMachineEmitToMemory
    prototype = ctypes.CFUNCTYPE(locked.restype, *locked.argtypes)
    return prototype(("LLVMPY_TargetMachineEmitToMemory", ffi.lib))


def _parse(text: str, machine: llvm.TargetMachine, context: llvm.ContextRef) -> llvm.ModuleRef:
    try:
        module = llvm.parse_assembly(text, context)
    except RuntimeError as error:
        raise ValueError(f"Generated code does not parse: {error}") from None
    try:
        module.verify()  # The code generator aborts the process on what this rejects.
    except RuntimeError as error:
        module.close()
        raise ValueError(f"Generated code is not valid: {error}") from None
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    return module


def identity(target: Target) -> str:
    """All that the code depends on, but for its text."""
    return repr((target, llvm.llvm_version_info, llvmlite.__version__, _CODEGEN_LEVEL))


@functools.lru_cache(maxsize=None)
def _machine(target: Target, slot: int) -> llvm.TargetMachine:
    """A code generator for each of the threads that compile at once."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = target.features + (",-prefer-256-bit" if target.has("avx512f") else "")
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, features, opt=_CODEGEN_LEVEL, reloc="pic", codemodel="small"
    )
