"""Random programs give the results of eager TensorFlow. `make fuzz` runs many more of them.

A failure prints the program, and the call to `differential.check` that repeats it.
"""

from __future__ import annotations

import collections
import subprocess
import sys
from pathlib import Path

import hypothesis
import pytest
from hypothesis import strategies as st

from tests.grappler import differential
from tests.grappler.harness import needs_the_pass
from tests.grappler.random_graphs import open_sizes

pytestmark = [needs_the_pass, pytest.mark.hypothesis]
SEEDS = st.integers(0, 2**32)
PRIORITIES = st.dictionaries(st.sampled_from(["FusedInplace", "ReluInplace", "TanhInplace"]), st.integers(-1, 20))
OPTIONS = st.fixed_dictionaries(
    {
        "fuse": st.booleans(),
        "inplace": st.booleans(),
        "patterns": st.fixed_dictionaries({"DepthwiseConvolution": st.booleans()}),
        "inplace_priorities": PRIORITIES,
    }
)


def check_many(share, **strategies):
    """Checks that `share` of the profile's number of programs, and then that few comparisons were skipped."""
    tally = collections.Counter()

    # A smaller seed is no simpler, so there is little to shrink. Fewer `steps` give the start of the same program.
    @hypothesis.settings(max_examples=round(share * hypothesis.settings().max_examples), phases=["generate"])
    @hypothesis.given(st.fixed_dictionaries({"seed": SEEDS, "with_grappler": st.booleans(), **strategies}))
    def check(case):
        options = case.pop("options", {})
        tally.update(differential.check(**case, **options))

    check()
    differential.assert_thorough(tally)


def test_with_the_default_options():
    check_many(0.8, steps=st.integers(3, 24))


def test_with_any_options():
    check_many(0.5, steps=st.integers(3, 12), options=OPTIONS)


def test_with_open_sizes():
    names = " ".join(step.__name__ for step in open_sizes.STEPS)
    check_many(0.5, steps=st.integers(1, 4), only=st.just(f"{names} binary reduce reshape"))


def test_with_1_to_64_threads():
    command = [sys.executable, "-m", "tests.grappler.thread_counts", str(hypothesis.settings().max_examples // 6)]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-8000:]
