"""Times rival forms of one computation fairly."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Mapping

_BURST_SECONDS = 0.02
_MIN_ROUNDS = 5


def elapsed(call: Callable[[], object], repeats: int = 1) -> float:
    """Milliseconds a call, over `repeats` calls in a row."""
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) * 1e3 / repeats


def interleaved(
    candidates: Mapping[str, Callable[[], object]], seconds: float, min_rounds: int = _MIN_ROUNDS, pause: float = 0
) -> dict[str, float]:
    """Each candidate's median milliseconds a call, from about `seconds` of taking turns.

    Taking turns in a changing order spreads evenly both a machine's drift and what one candidate's idle threads cost
    the next. The first two calls, which trace and compile, do not count. A turn is a burst of calls, led by an
    untimed one that refills the caches unless the call is long. Threads that spin after a call need a `pause` of some
    seconds before each turn, which then lasts about as long and is always led by an untimed call.
    """
    repeats = {}
    for name, call in candidates.items():
        call()
        repeats[name] = max(1, min(1000, int(max(_BURST_SECONDS, pause) * 1e3 / elapsed(call))))
    samples: dict[str, list[float]] = {name: [] for name in candidates}
    order, shuffle = list(candidates), random.Random(0).shuffle
    deadline = time.perf_counter() + seconds
    while len(samples[order[0]]) < min_rounds or time.perf_counter() < deadline:
        for name in order:
            if pause:
                time.sleep(pause)
            if pause or repeats[name] > 1:
                candidates[name]()
            samples[name].append(elapsed(candidates[name], repeats[name]))
        shuffle(order)
    return {name: statistics.median(times) for name, times in samples.items()}
