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


_AVX2 = "+sse,+sse2,+sse3,+ssse3,+sse4.1,+sse4.2,+avx,+avx2,+fma,+f16c,+bmi,+bmi2"
_AVX512 = f"{_AVX2},+avx512f,+avx512cd,+avx512bw,+avx512dq,+avx512vl"
_NEON = "+neon,+fp-armv8"

NAMED = {
    target.cpu: target
    for target in (
        Target("x86_64-unknown-linux-gnu", "haswell", _AVX2),
        Target("x86_64-unknown-linux-gnu", "skylake-avx512", _AVX512),
        Target("aarch64-unknown-linux-gnu", "neoverse-n1", _NEON),
    )
}


class UnsupportedTargetError(ValueError):
    """Generated code cannot run here. The message says why."""


def host() -> Target:
    """This machine's processor, or the older one that the environment variable TF_IPU_OPS_CPU names."""
    return _resolve(os.environ.get("TF_IPU_OPS_CPU", ""))


@functools.lru_cache(maxsize=None)
def _resolve(name: str) -> Target:
    import llvmlite.binding as llvm  # Loading LLVM takes time, and it is absent where the back end is off.

    native = Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
    if native.triple.startswith("aarch64"):  # Its vectors are in the architecture, so LLVM may not list them.
        native = dataclasses.replace(native, features=f"{native.features},{_NEON}".lstrip(","))
    runnable = [cpu for cpu, target in NAMED.items() if target.enabled_features <= native.enabled_features]
    if not runnable:
        raise UnsupportedTargetError(
            f"Generated code needs x86-64 with AVX2 and FMA, or aarch64. This processor is {native.cpu} "
            f"({native.triple}). In a virtual machine, pass the host's CPU features through."
        )
    if name and name not in runnable:
        raise UnsupportedTargetError(f"TF_IPU_OPS_CPU must be unset or one of {runnable} here. Received: {name!r}")
    return dataclasses.replace(NAMED[name], triple=native.triple) if name else native
