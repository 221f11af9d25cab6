from __future__ import annotations

import json
import math

import pytest

from tf_ipu_ops.ir import serialize
from tf_ipu_ops.ir.formula import Formula, cast, const, placeholder, select


def test_every_kind_of_node_and_constant_survives():
    x, n = placeholder(0, "float32"), placeholder(1, "uint64")
    outputs = (select(x < -math.inf, -0.0, x + math.nan), cast(n + (2**64 - 1), "float16"), const(True, "bool"))
    restored = serialize.loads(serialize.dumps(Formula(("float32", "uint64"), outputs)).encode())
    assert restored.input_dtypes == ("float32", "uint64")
    assert [id(y) for y in restored.outputs] == [id(y) for y in outputs]


X = ["input", "float32", 0]


@pytest.mark.parametrize(
    ("nodes", "outputs", "cause"),
    [
        ([X], [], "no output"),
        ([X], [1], "index 1"),
        ([X], [-1], "index -1"),
        ([["input", "float32", 1]], [0], "index 1"),
        ([["input", "int32", 0]], [0], "gives float32, not int32"),
        ([X, ["neg", "float32", 1]], [1], "index 1"),
        ([X, ["neg", "float32", 0, 0]], [1], "takes 1 operands"),
        ([X, ["call", "float32", 0]], [1], "not a primitive"),
        ([X, ["xor", "float32", 0, 0]], [1], "not defined for float32"),
        ([X, ["select", "float32", 0, 0, 0]], [1], "needs a comparison"),
        ([X, ["cast", "complex64", 0]], [1], "not a dtype"),
        ([["const", "int8", 128]], [0], "not a value of int8"),
        ([["const", "int8", 0.5]], [0], "not a value of int8"),
        ([["const", "float32", "1"]], [0], "not a value of float32"),
        (["neg"], [0], "not a list"),
    ],
)
def test_a_malformed_formula_is_refused(nodes, outputs, cause):
    with pytest.raises(ValueError, match=f"Malformed formula.*{cause}"):
        serialize.loads(json.dumps([["float32"], nodes, outputs]))


@pytest.mark.parametrize("text", ["", "{}", "[1, 2, 3]", "[[], []]", "[" * 100_000, b"\xff"], ids=lambda text: text[:9])
def test_other_text_is_refused(text):
    with pytest.raises(ValueError, match="Malformed formula"):
        serialize.loads(text)
