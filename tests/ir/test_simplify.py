from __future__ import annotations

import pytest

from tf_ipu_ops.ir.formula import const, placeholder, rewrite, select
from tf_ipu_ops.ir.simplify import simplify

X, ONE = placeholder(0, "float32"), const(1, "float32")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((ONE + 2.0**-30) - 1, const(0, "float32")),
        (select(ONE < 2, X, -X), X),
        (select(X < 2, X, X * 1), X),
        ((X < 0) | (ONE < 0), X < 0),
        ((X < 0) & (ONE < 0), const(False, "bool")),
        (-(1 * -X) / 1, X),
    ],
)
def test_what_is_simplified(before, after):
    assert rewrite([before], simplify)[0] is after


@pytest.mark.parametrize("expression", [X * 0, X + 0, X - X, 1 / X, ~(X < 0), X == X, (X + 1) - 1])
def test_what_special_values_tell_apart_is_kept(expression):
    assert rewrite([expression], simplify)[0] is expression
