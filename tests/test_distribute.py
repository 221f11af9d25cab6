"""Under `tf.distribute`, training uses kernels and reaches the weights that it reaches without the pass."""

from __future__ import annotations

import re

import pytest

from tests import scenarios, test_examples
from tf_ipu_ops.custom_ops.cpu import runtime

pytestmark = pytest.mark.skipif(not runtime.available(), reason="The CPU back end is off.")


def test_fit_on_two_mirrored_devices():
    scenarios.run("mirrored_strategy")


def test_two_workers():
    output = test_examples.run("multi_worker.py", "--steps=60")
    lines = re.findall(r"worker (\d): (\d+) kernels, loss (\S+) -> (\S+), weights of norm (\S+) within (\S+)", output)
    first, second = sorted([float(number) for number in line] for line in lines)
    assert (first[0], second[0]) == (0, 1)
    assert first[4] == second[4]
    for _, kernels, first_loss, last_loss, _, difference in (first, second):
        assert kernels > 0
        assert last_loss < first_loss / 4
        assert difference < 1e-5
