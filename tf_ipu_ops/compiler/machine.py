"""The one description of the machine that a kernel is scheduled for."""

from __future__ import annotations

import dataclasses
import functools
from pathlib import Path
from typing import NamedTuple

from tf_ipu_ops.compiler import target
from tf_ipu_ops.compiler.target import Target
from tf_ipu_ops.ir import dtypes

LINE = 64
"""The bytes of a cache line."""


class ByteProduct(NamedTuple):
    """How a register tile adds four products of an unsigned and a signed byte to each lane."""

    feature: str
    vector_bytes: int
    intrinsics: tuple[str, ...]
    """One that does it all; or one that sums pairs into 16 bits, and one that sums pairs of those."""
    levels: int
    """The unsigned factor's steps on each side of its zero. With 63, no sum of a pair saturates 16 bits."""
    fewest: int
    """The terms of a sum, and the uses of each quantized element, below which float32 is as fast."""
    beats_winograd: bool


BYTE_PRODUCTS = (
    ByteProduct("avx512vnni", 64, ("avx512.vpdpbusd.512",), 127, 24, True),
    ByteProduct("avxvnni", 32, ("avx512.vpdpbusd.256",), 127, 48, True),
    ByteProduct("avx512bw", 64, ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"), 63, 64, False),
    ByteProduct("avx2", 32, ("avx2.pmadd.ub.sw", "avx2.pmadd.wd"), 63, 64, False),
)


@dataclasses.dataclass(frozen=True)
class Machine:
    """The caches are in bytes: the first two of each core, and the last that cores share."""

    target: Target
    threads: int = 1
    l1: int = 32 << 10
    l2: int = 512 << 10
    l3: int = 32 << 20

    def lanes(self, dtype: str) -> int:
        return self.target.vector_bytes // dtypes.ITEMSIZE[dtype]

    @property
    def tile_vectors(self) -> int:
        """The width of a product's widest register tile."""
        return self.target.vector_registers // 8

    def tile_rows(self, vectors: int) -> int:
        """The height of a tile of that width. A quarter of the registers are left for the factors."""
        return min(8, self.target.vector_registers * 3 // 4 // vectors)

    @property
    def byte_product(self) -> ByteProduct | None:
        target = self.target
        return next((x for x in BYTE_PRODUCTS if target.has(x.feature) and x.vector_bytes == target.vector_bytes), None)

    def panel(self, dtype: str) -> int:
        """The columns of the widest tile, and so of a packed weight's panels."""
        return self.tile_vectors * self.lanes(dtype)


def host(threads: int = 1) -> Machine:
    return Machine(target.host(), threads, **_caches())


@functools.lru_cache(maxsize=None)
def _caches() -> dict[str, int]:
    """Those that Linux lists. The others keep the sizes that are common."""
    found = {}
    for size in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        level, kind = (size.with_name(name).read_text().strip() for name in ("level", "type"))
        if kind != "Instruction" and level in "123":
            found[f"l{level}"] = int(size.read_text().strip().rstrip("K")) << 10
    return {name: size for name, size in found.items() if size}
