"""How everything here is timed."""

from __future__ import annotations

import concurrent.futures
import multiprocessing
from collections.abc import Callable
from typing import TypeVar

from tf_ipu_ops.timing import elapsed, interleaved

__all__ = ["elapsed", "in_new_process", "interleaved"]

T = TypeVar("T")


def in_new_process(function: Callable[..., T], *args: object, start: str = "forkserver") -> T:
    """`function(*args)`, in a process that has run nothing yet. By default it is spared importing TensorFlow."""
    multiprocessing.set_forkserver_preload(["benchmarks", "benchmarks.workloads"])
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context(start)) as pool:
        return pool.submit(function, *args).result()
