from __future__ import annotations

import pytest

from tf_ipu_ops import timing


def test_medians_leave_out_compilation_and_a_stall(monkeypatch):
    now, calls = [0.0], []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])

    def taking(name, seconds):
        def call():
            calls.append(name)
            now[0] += 5 if calls.count(name) in (1, 4) else seconds

        return call

    times = timing.interleaved({"quick": taking("quick", 0.004), "slow": taking("slow", 0.05)}, seconds=0)
    assert times == pytest.approx({"quick": 4, "slow": 50})
    assert sum(a != b for a, b in zip(calls, calls[1:])) > 5
