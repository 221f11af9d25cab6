from __future__ import annotations

import llvmlite.binding as llvm
import pytest

from tf_ipu_ops.compiler import target


@pytest.fixture
def pretend(monkeypatch):
    """Returns a function that makes LLVM report another host."""

    def set_host(triple: str, features: frozenset[str], forced: str = ""):
        monkeypatch.setattr(llvm, "get_process_triple", lambda: triple)
        monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: llvm.FeatureMap(dict.fromkeys(features, True)))
        monkeypatch.setenv("TF_IPU_OPS_CPU", forced)
        target._resolve.cache_clear()

    yield set_host
    target._resolve.cache_clear()


@pytest.mark.parametrize(
    ("cpu", "vector_bytes", "registers"), [("haswell", 32, 16), ("skylake-avx512", 64, 32), ("neoverse-n1", 16, 32)]
)
def test_vector_file(pretend, cpu, vector_bytes, registers):
    pretend(target.NAMED[cpu].triple, target.NAMED[cpu].enabled_features)
    assert (target.host().vector_bytes, target.host().vector_registers) == (vector_bytes, registers)


def test_an_older_processor_can_be_forced(pretend):
    pretend("x86_64-pc-linux-gnu", target.NAMED["skylake-avx512"].enabled_features, forced="haswell")
    assert target.host().has("fma")
    assert not target.host().has("avx512f")


@pytest.mark.parametrize("forced", ["skylake-avx512", "neoverse-n1", "pentium"])
def test_code_that_would_crash_cannot_be_forced(pretend, forced):
    pretend("x86_64-pc-linux-gnu", target.NAMED["haswell"].enabled_features, forced)
    with pytest.raises(target.UnsupportedTargetError, match=rf"\['haswell'\].*{forced}"):
        target.host()


def test_processor_without_fma_is_refused(pretend):
    pretend("x86_64-pc-linux-gnu", target.NAMED["haswell"].enabled_features - {"fma"})
    with pytest.raises(target.UnsupportedTargetError, match="AVX2 and FMA"):
        target.host()
