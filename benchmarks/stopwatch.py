"""Runs a call with every chunk of every kernel on the calling thread, and reads the shim's times for them."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from benchmarks import timing
from tf_ipu_ops.custom_ops.cpu import runtime


class Wave(NamedTuple):
    """Times are in microseconds."""

    plan: int
    """The last word of its plan's seal."""
    schedule: int
    number: int
    """Both are -1 in a preparation of weights."""
    threads: int
    """How many may share it."""
    scratch_bytes: int
    """Of each thread that does."""
    gap: float
    """Since the end of the wave before."""
    chunks: list[list[float]]
    """For each phase, the time of each chunk."""

    @property
    def work(self) -> float:
        return sum(map(sum, self.chunks))

    @property
    def members(self) -> int:
        return min(self.threads, sum(map(len, self.chunks)))


def waves_of(call: Callable[[], object]) -> tuple[float, list[Wave]]:
    """The call's microseconds, and its waves."""
    switch, notes = runtime.native().ipu_stopwatch, (ctypes.c_int64 * 2)()
    switch(ctypes.c_int64(True), notes)
    try:
        milliseconds = timing.elapsed(call)
    finally:
        switch(ctypes.c_int64(False), notes)
    address, count = notes
    return milliseconds * 1e3, list(_read((ctypes.c_int64 * count).from_address(address)))


def scratch_bytes(waves: Sequence[Wave]) -> int:
    """What the threads would keep if every one took part wherever it may. TensorFlow's allocator does not see it."""
    most = max((wave.members for wave in waves), default=0)
    return sum(max(wave.scratch_bytes for wave in waves if wave.members > member) for member in range(most))


def _read(notes: Sequence[int]) -> Iterator[Wave]:
    """See `Stopwatch` in `shim/wave.cc`."""
    words, ended = iter(notes), None
    while head := list(itertools.islice(words, 5)):
        counts = [next(words) for _ in range(next(words))]
        clock = [next(words) for _ in range(sum(counts) + 1)]
        times = ((end - start) / 1e3 for start, end in zip(clock, clock[1:]))
        yield Wave(*head, (clock[0] - (ended or clock[0])) / 1e3, [list(itertools.islice(times, n)) for n in counts])
        ended = clock[-1]
