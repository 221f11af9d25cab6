from __future__ import annotations

import concurrent.futures
import ctypes
import dataclasses
import itertools

import numpy as np
import pytest

from tf_ipu_ops.compiler import jit, target

pytestmark = pytest.mark.usefixtures("empty_cache")
_serial = itertools.count()


def multiply_add(addend: float = -1.0) -> str:
    """x = x * x + addend on 16 floats, as a text that this process has not loaded yet."""
    return f"""; {next(_serial)}
define void @stage(ptr %p) nounwind {{
  %x = load <16 x float>, ptr %p, align 4
  %square = fmul <16 x float> %x, %x
  %y = fadd <16 x float> %square, splat (float {addend})
  store <16 x float> %y, ptr %p, align 4
  ret void
}}"""


def load(texts, on=None):
    return jit.pieces(texts, on or target.host())


def call(piece: bytes, x: float) -> float:
    _memory, address = jit.mapped(piece)
    values = np.full(16, x, np.float32)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)(values.ctypes.data)
    return values[-1]


@pytest.fixture
def new_process(monkeypatch):
    """Returns a function that makes the JIT forget all that is not on disk."""

    def forget():
        monkeypatch.setattr(jit, "_recent", {})
        monkeypatch.setattr(jit, "counters", jit.Counters())

    forget()
    return forget


def test_multiply_and_add_round_separately():
    x = np.float32(1 + 2**-12)
    assert x * x - np.float32(1) != np.float32(float(x) ** 2 - 1)
    assert call(*load([multiply_add()]), x) == x * x - np.float32(1)


def test_equal_texts_are_compiled_once(new_process):
    first, second = multiply_add(1.0), multiply_add(2.0)
    pieces = load([first, second, first]) + load([second])
    assert [call(piece, 3) for piece in pieces] == [10, 11, 10, 11]
    assert pieces[:2] == pieces[2:]
    assert jit.counters == jit.Counters(compiled=2)


def test_next_process_reads_the_disk(new_process):
    text = multiply_add()
    load([text])
    new_process()
    assert call(*load([text]), 3) == 8
    assert jit.counters == jit.Counters(read_from_disk=1)


def test_truncated_object_is_compiled_again(new_process, empty_cache):
    text = multiply_add()
    load([text])
    (entry,) = empty_cache.iterdir()
    entry.write_bytes(entry.read_bytes()[:40])
    new_process()
    assert call(*load([text]), 3) == 8
    assert jit.counters == jit.Counters(compiled=1)


@pytest.mark.parametrize("change", ["cpu", "features", "llvm"])
def test_another_processor_or_llvm_does_not_share_code(new_process, monkeypatch, change):
    text, host = multiply_add(), target.host()
    load([text])
    new_process()
    if change == "llvm":
        monkeypatch.setattr("llvmlite.binding.llvm_version_info", (99, 0, 0))
    else:
        other = {"cpu": "generic", "features": f"{host.features},-aes"}[change]
        host = dataclasses.replace(host, **{change: other})
    assert call(*load([text], host), 3) == 8
    assert jit.counters == jit.Counters(compiled=1)


def test_threads_load_at_once(new_process):
    texts = [multiply_add(float(addend)) for addend in range(8)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(load, [texts] * 4))
    assert results == [results[0]] * 4
    assert [call(piece, 0) for piece in results[0]] == list(range(8))
    assert jit.counters == jit.Counters(compiled=8)


def test_code_that_calls_a_library_is_refused():
    with pytest.raises(ValueError, match="calls a library"):
        load([multiply_add(7.0).replace("fadd", "frem")])


@pytest.mark.parametrize(
    ("text", "message"),
    [("define nonsense", "does not parse"), ("define void @stage() { %x = add i8 %x, 1 ret void }", "not valid")],
)
def test_bad_text_is_an_error(text, message):
    with pytest.raises(ValueError, match=message):
        load([multiply_add(), text])


@pytest.mark.parametrize(
    ("cpu", "register", "elf_machine"),
    [("haswell", "ymm", 62), ("skylake-avx512", "zmm", 62), ("neoverse-n1", ".4s", 183)],
)
def test_cross_compiles_with_the_widest_vectors(cpu, register, elf_machine):
    text = multiply_add()
    assert register in jit.assembly(text, target.NAMED[cpu])
    assert jit.compile_object(text, target.NAMED[cpu])[18] == elf_machine
