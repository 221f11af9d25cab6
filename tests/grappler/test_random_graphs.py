"""Random programs give the results of eager TensorFlow. `make fuzz` runs many more of them.

A failure prints the program, and the call to `differential.check` that repeats it.
"""

from __future__ import annotations

import hypothesis
from hypothesis import strategies as st

from tests.grappler import differential
from tests.grappler.harness import needs_the_pass

pytestmark = needs_the_pass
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


@hypothesis.given(seed=SEEDS, steps=st.integers(3, 24), with_grappler=st.booleans())
def test_with_the_default_options(seed, steps, with_grappler):
    differential.check(seed, steps, with_grappler)


@hypothesis.given(seed=SEEDS, steps=st.integers(3, 12), with_grappler=st.booleans(), options=OPTIONS)
def test_with_any_options(seed, steps, with_grappler, options):
    differential.check(seed, steps, with_grappler, **options)


def test_most_programs_run_on_kernels():
    assert sum(differential.check(seed, 8) > 0 for seed in range(20)) >= 15
