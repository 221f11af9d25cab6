"""The processor that code is generated for."""

from __future__ import annotations

import dataclasses
import functools
import os


@dataclasses.dataclass(frozen=True)
class Target:
    """A processor, in LLVM's terms. `features` is a list such as "+avx2,+fma,-avx512f"."""

    triple: str
    cpu: str
    features: str

    @functools.cached_property
    def enabled_features(self) -> frozenset[str]:
        return frozenset(feature[1:] for feature in self.features.split(",") if feature.startswith("+"))

    def has(self, feature: str) -> bool:
        """Whether code may use `feature`, such as "fma", "f16c", "avx2", "avx512f" or "neon"."""
        return feature in self.enabled_features

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512f") else 32 if self.has("avx") else 16

    @property
    def vector_registers(self) -> int:
        return 16 if self.is_x86 and not self.has("avx512f") else 32


_SSE2 = "+sse,+sse2"
_SSE4 = f"{_SSE2},+sse3,+ssse3,+sse4.1,+sse4.2"
_AVX2 = f"{_SSE4},+avx,+avx2,+fma,+f16c,+bmi,+bmi2"
_AVX512 = f"{_AVX2},+avx512f,+avx512cd,+avx512bw,+avx512dq,+avx512vl"

NAMED = {
    target.cpu: target
    for target in (
        Target("x86_64-unknown-linux-gnu", "x86-64", _SSE2),
        Target("x86_64-unknown-linux-gnu", "nehalem", _SSE4),
        Target("x86_64-unknown-linux-gnu", "haswell", _AVX2),
        Target("x86_64-unknown-linux-gnu", "skylake-avx512", _AVX512),
        Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon,+fp-armv8"),
    )
}


def host() -> Target:
    """This machine's processor, or the older one that the environment variable TF_IPU_OPS_CPU names."""
    return _resolve(os.environ.get("TF_IPU_OPS_CPU", ""))


@functools.lru_cache(maxsize=None)
def _resolve(name: str) -> Target:
    import llvmlite.binding as llvm  # Loading LLVM takes time, and it is absent where the back end is off.

    native = Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
    if not name:
        return native
    runnable = [cpu for cpu, target in NAMED.items() if target.enabled_features <= native.enabled_features]
    if name not in runnable:
        raise ValueError(f"TF_IPU_OPS_CPU must be one of {runnable}, which this machine can run. Received: {name!r}")
    return dataclasses.replace(NAMED[name], triple=native.triple)
