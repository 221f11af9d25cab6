"""Random programs give the results of eager TensorFlow. `make fuzz` runs many more of them.

A failure prints the program, and the call to `differential.check` that repeats it.
"""

from __future__ import annotations

import collections
import random
import subprocess
import sys
from pathlib import Path

import hypothesis
import pytest

from tests.grappler import differential
from tests.grappler.harness import needs_the_pass
from tests.grappler.random_graphs import control_flow, loops, open_sizes, small_loops
from tf_ipu_ops.grappler.passes.recurrence import splitting

pytestmark = [needs_the_pass, pytest.mark.hypothesis]


def any_options(rng):
    variants = rng.sample(["FusedInplace", "ReluInplace", "TanhInplace"], rng.randint(0, 3))
    return {
        "fuse": rng.random() < 0.75,
        "inplace": rng.random() < 0.5,
        "patterns": {"DepthwiseConvolution": rng.random() < 0.5},
        "inplace_priorities": {variant: rng.randint(-1, 20) for variant in variants},
    }


def check_many(share, steps, settings=lambda rng: {}):
    """Checks that `share` of the profile's number of programs, and then that few comparisons were skipped.

    Hypothesis does not draw them, as even its fixed examples depend on which modules have been imported.
    """
    profile, tally = hypothesis.settings(), collections.Counter()
    rng = random.Random(str(steps) if profile.derandomize else None)
    for _ in range(round(share * profile.max_examples)):
        seed, with_grappler = rng.getrandbits(32), rng.random() < 0.5
        tally.update(differential.check(seed, rng.randint(*steps), with_grappler=with_grappler, **settings(rng)))
    differential.assert_thorough(tally)


def test_with_the_default_options():
    check_many(0.8, (3, 24))


def test_with_any_options():
    check_many(0.5, (3, 12), any_options)


def test_with_open_sizes():
    names = " ".join(step.__name__ for step in open_sizes.STEPS)
    check_many(0.5, (1, 4), lambda rng: {"only": f"{names} binary reduce reshape"})


def test_with_small_loops():
    names = " ".join(step.__name__ for step in small_loops.STEPS)
    check_many(0.3, (1, 4), lambda rng: {"only": f"{names} nested_loops"})


def test_with_loops(monkeypatch):
    """Batches are cut whatever their size, and whatever the machine."""
    steps = [*loops.STEPS, loops.cell, loops.cell, control_flow.nested_loops, control_flow.rereading]

    def settings(rng):
        count = rng.choice([1, 2, 3])
        monkeypatch.setattr(splitting, "count_parts", lambda *_: count)
        return {"only": " ".join(step.__name__ for step in steps)}

    check_many(0.4, (1, 4), settings)


def test_with_1_to_64_threads():
    command = [sys.executable, "-m", "tests.grappler.thread_counts", str(hypothesis.settings().max_examples // 6)]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-8000:]
