from __future__ import annotations

import numpy as np
import pytest

from benchmarks import answers


def test_each_tensor_has_its_own_scale():
    expected = [np.array([1e-9, 2e-9]), np.array([100.0])]
    assert answers.difference([np.array([1e-9, 1e-9]), np.array([101.0])], expected) == pytest.approx(0.5)
    assert answers.checked(["text", np.zeros(2)], ["text", np.zeros(2)]) == 0


@pytest.mark.parametrize(
    ("actual", "expected"), [("a cat", "a dog"), (np.nan, 1.0), (1.01, 1.0), (np.ones((1, 2)), np.ones(2))]
)
def test_another_answer_raises(actual, expected):
    with pytest.raises(AssertionError, match="differs from stock"):
        answers.checked([0.0, actual], [0.0, expected])
