"""Decides how a kernel's stages share threads, caches and registers.

A schedule is a list of phases. The stages of a phase agree on a grid of rows, and each block of rows
passes through all of them while it is in cache. Threads meet only between phases.
"""

from __future__ import annotations

from tf_ipu_ops.compiler.schedule import blocks, loop_fusion, phases, recompute, shared_sums
from tf_ipu_ops.ir.kernel import Kernel, live_stages


def schedule(kernel: Kernel, threads: int) -> list[blocks.BlockedPhase]:
    stages = live_stages(kernel.stages, kernel.results)
    found = phases.form_phases(stages, threads, trains=bool(kernel.assigned))
    found = recompute.recompute_cheap_values(found, stages, kernel)
    found = shared_sums.share_accumulators(phases.in_order(found, kernel), kernel)
    found = loop_fusion.fuse_loops(found, kernel)
    return blocks.cut_into_blocks(found, kernel)
