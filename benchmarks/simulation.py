"""Replays what `shim/team.h` does with timed chunks, as if each thread had a core of its own.

It models neither caches nor the bandwidth of memory: a chunk takes as long as it did when it ran alone.
"""

from __future__ import annotations

import collections
import heapq
from collections.abc import Iterator, Sequence

from benchmarks.stopwatch import Wave

BARRIER = 2.0
"""Microseconds to post a shared wave and to see it finish."""
SIGNAL = 2.0
"""Microseconds that the caller spends on waking one helper."""
WAKING = 30.0
"""Microseconds from then until the helper works."""
SPINNING = 300.0
"""Microseconds for which an idle helper stays awake, unless its kernel ends."""


def durations(waves: Sequence[Wave]) -> Iterator[float]:
    """The microseconds of each wave."""
    now, idle_from = 0.0, {}
    for wave in waves:
        start = now = now + wave.gap
        idle_from = {member: time for member, time in idle_from.items() if wave.number > 0 and now - time < SPINNING}
        if wave.members <= 1:
            now += wave.work
        else:
            for member in range(1, wave.members):
                if member not in idle_from:
                    now += SIGNAL
                    idle_from[member] = now + WAKING
            ready = {0: now, **{member: max(start, time) for member, time in idle_from.items()}}
            now, idle_from = _share(wave, ready)
            now += BARRIER
        yield now - start


def dealt(chunks: Sequence[Sequence[float]], members: int) -> list[collections.deque[float]]:
    """Each member's own chunks, as `Board::Post` spreads them."""
    queues, turn = [collections.deque() for _ in range(members)], 0
    for phase in chunks:
        count = len(phase)
        for i in range(min(count, members)):
            if count < members:
                queues[(turn + i) % members].append(phase[i])
            else:
                queues[i].extend(phase[i * count // members : (i + 1) * count // members])
        turn += count if count < members else 0
    return queues


def _share(wave: Wave, ready: dict[int, float]) -> tuple[float, dict[int, float]]:
    """When the last chunk ends, and when each helper finds nothing left to do."""
    queues, end, idle_from = dealt(wave.chunks, wave.members), ready[0], {}
    turns = sorted((time, member) for member, time in ready.items())
    while turns:
        time, member = heapq.heappop(turns)
        own, *others = [*(queues[member:] if member < len(queues) else [()]), *queues[:member]]
        victim = next(filter(None, others), None)
        if own or victim:
            time += own.popleft() if own else victim.pop()
            end = max(end, time)
            heapq.heappush(turns, (time, member))
        elif member:
            idle_from[member] = time
    return end, idle_from
