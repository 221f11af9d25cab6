"""The memory that calls take, by TensorFlow's allocator, which is steadier than the process's resident size."""

from __future__ import annotations

import os
from collections.abc import Callable

import tensorflow as tf

from benchmarks import stopwatch

_filler: list[tf.Tensor] = []


def start_counting(threads: int) -> None:
    """Comes before any tensor in a process: TensorFlow's plain allocator keeps no count."""
    os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    # It counts the whole of a hole that is under twice a tensor's size. So its first, small region is filled for good,
    # and all else comes from one large one.
    _filler.append(tf.raw_ops.Empty(shape=[3 << 19], dtype=tf.uint8))
    tf.raw_ops.Empty(shape=[1 << 30], dtype=tf.uint8)


def in_tensors() -> float:
    """Megabytes, now."""
    return tf.config.experimental.get_memory_info("CPU:0")["current"] / 2**20


def peak(call: Callable[[], object]) -> float:
    """The most megabytes that two calls add: in tensors, and in the scratch space of all threads of our kernels."""
    before = in_tensors()
    tf.config.experimental.reset_memory_stats("CPU:0")
    call()
    _, waves = stopwatch.waves_of(call)
    return (tf.config.experimental.get_memory_info("CPU:0")["peak"] + stopwatch.scratch_bytes(waves)) / 2**20 - before
