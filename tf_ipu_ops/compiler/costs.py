"""The cost model: what work costs on a machine, and the thresholds that the schedule's steps share."""

from __future__ import annotations

import dataclasses
from typing import Iterable

from tf_ipu_ops.compiler.machine import Machine
from tf_ipu_ops.ir import sizes
from tf_ipu_ops.ir.kernel import WORK_BYTES, Stage
from tf_ipu_ops.ir.sizes import Dim

CHUNK_CYCLES = 12_000
"""The least work that is worth handing to another thread."""
WAKE_CYCLES = 100_000
"""The least work in a kernel that is worth waking one for."""
CHUNKS_PER_THREAD = 16
"""With this many, a thread that is held up delays the others little."""
REUSE_ROWS = 48
"""Rows of a product that pay for bringing its weight from a farther cache."""
MEMORY_BYTES_PER_CYCLE = 8
"""What one core gets from main memory."""
STORE_COST = 48
"""Vector instructions that take about as long as writing a vector to memory and reading it back."""
LONGEST_FORMULA = 400
"""Past this cost, a longer formula saves nothing, spills registers, and compiles more than linearly."""
OUTER_COST = 12
"""Of a formula that is worked out for each use rather than stored at the square of its sources' size."""
WIDE_RATIO = 4
"""A value that is this many times larger than its sources should not be stored."""
LONG_SIZE = 1 << 13
"""What an unknown size counts as in telling such values."""
_COMMON_SIDE = 224


@dataclasses.dataclass(frozen=True)
class Costs:
    """An unknown size counts as `fewest` where a choice needs it to be large, and as `most` where small."""

    machine: Machine
    fewest: int = sizes.TYPICAL
    most: int = sizes.TYPICAL

    @classmethod
    def for_small_examples(cls, machine: Machine) -> Costs:
        """The guess that there are enough examples for all threads, and that each fits the cache."""
        return cls(machine, fewest=sizes.TYPICAL * machine.threads)

    @classmethod
    def for_any_size(cls, machine: Machine) -> Costs:
        return cls(machine, fewest=1, most=512)

    @property
    def is_for_any_size(self) -> bool:
        return self.fewest == 1

    def few(self, dim: Dim) -> int:
        return sizes.estimate(dim, self.fewest)

    def many(self, dim: Dim) -> int:
        return sizes.estimate(dim, self.most)

    def side(self, dim: Dim) -> int:
        """Of an image. A choice between two forms that both serve any size is made for the commonest one."""
        return sizes.estimate(dim, min(self.most, _COMMON_SIDE))

    def in_one_image(self, dim: Dim) -> int:
        """A number of tiles, or of their bytes, if an unknown batch may be a single image."""
        batches = [name for name in sizes.symbols([dim]) if not name.operands and self.is_for_any_size]
        return self.side(sizes.substitute(dim, dict.fromkeys(batches, 1)))

    def cycles(self, stages: Iterable[Stage]) -> Dim:
        return sum(stage.work for stage in stages) * (WORK_BYTES // self.machine.target.vector_bytes)

    @property
    def threads(self) -> int:
        return self.machine.threads

    @property
    def resident_bytes(self) -> int:
        """The most of one tensor that stays in the second-level cache while others stream past it."""
        return self.machine.l2 // 2

    @property
    def shared_bytes(self) -> int:
        """The same for a thread's share of the last level."""
        return max(self.resident_bytes, self.machine.l3 // 2 // self.threads)

    @property
    def block_bytes(self) -> int:
        """Of each tensor in a block, if several must stay in the first-level cache."""
        return self.machine.l1 // 4

    @property
    def streamed_block_bytes(self) -> int:
        """Of each tensor in a block, if no other stage will read it again."""
        return 2 * self.machine.l1

    @property
    def small_bytes(self) -> int:
        """Of a tensor of which every thread may have its own copy."""
        return self.machine.l2 // 8

    @property
    def far_bytes(self) -> int:
        """Of a stride at which a column of a matrix falls in one set of the first-level cache, and in many pages."""
        return self.machine.l1 // 6

    @property
    def scratch_bytes(self) -> int:
        """Of all the tensors in a block."""
        return 4 * self.machine.l2

    @property
    def uncached_bytes(self) -> int:
        """Of a result that no cache will keep until it is read."""
        return self.machine.l3 * 3 // 4

    @property
    def skipping_density(self) -> float:
        """The share of nonzero terms below which it pays to pass over the rest. The widest loads are the slowest."""
        return 0.55 if self.machine.target.vector_bytes > 32 else 0.7

    @property
    def skipping_rows(self) -> int:
        """With fewer, a product waits for its weight whatever it passes over."""
        return REUSE_ROWS // 3

    def passing_cycles(self, size: float) -> float:
        """To write so many bytes and read them back."""
        return size / MEMORY_BYTES_PER_CYCLE * (3 if size > self.threads * self.machine.l2 else 1)

    def is_long(self, elements: Dim) -> bool:
        """Whether so many float32, such as attention's scores, would not stay in the second-level cache."""
        return 4 * self.many(elements) >= self.resident_bytes

    def imbalance(self, rows: Dim) -> Dim:
        """Positive if whole rows leave the threads idle for over a tenth of the time."""
        return sizes.divide_up(rows, self.threads) * self.threads * 9 - rows * 10

    def is_balanced(self, rows: Dim) -> bool:
        return sizes.at_least(0, self.imbalance(self.few(rows)))
