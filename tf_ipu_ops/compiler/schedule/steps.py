"""Lets a caller watch the program change, step by step, as it is scheduled."""

from __future__ import annotations

import dataclasses
from typing import Callable, Iterable, Mapping, Optional

from tf_ipu_ops.ir.kernel import Buffer, Kernel, Stage

Watch = Optional[Callable[[str, Kernel], None]]
"""It gets the name of each step, and a kernel that computes the same in the form that the step left."""


def announce(
    watch: Watch, step: str, kernel: Kernel, stages: Iterable[Stage], prepared: Mapping[Buffer, Kernel] | None = None
) -> None:
    """The stages that make the `prepared` buffers come first."""
    if watch:
        early = [stage for own in (prepared or {}).values() for stage in own.stages]
        watch(step, dataclasses.replace(kernel, stages=list(dict.fromkeys((*early, *stages)))))
