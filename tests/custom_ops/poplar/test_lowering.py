"""What the Poplar library is given. tests/ipu runs it."""

from __future__ import annotations

import functools

import pytest

from tf_ipu_ops import ops
from tf_ipu_ops.custom_ops.poplar import build, lowering
from tf_ipu_ops.ir.formula import Formula, apply, cast, placeholder, walk

X = placeholder(0, "float32")


def steps_of(y, *dtypes):
    return lowering.lower(Formula(dtypes or ("float32",), (y,))).outputs


def tree(step, steps):
    """The size and the depth of the tree under `step`."""

    @functools.lru_cache(maxsize=None)
    def measure(node):
        below = [measure(arg) for arg in node.args if node is step or node not in steps]
        return 1 + sum(size for size, _ in below), 1 + max((depth for _, depth in below), default=0)

    return measure(step)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_every_op_lowers_within_the_limits(dtype):
    for op in ops.TABLE.values():
        steps = lowering.lower(op.formula(dtype)).outputs
        assert not {node.op for node in walk(steps)} & {"refined", "erfc", "maximum", "minimum", "rint"}, op.name
        assert max(tree(step, set(steps))[0] for step in steps) <= lowering.MAX_TREE_SIZE, op.name


@pytest.mark.parametrize("grow", [lambda y: y + y, lambda y: 0.5 + X * y], ids=["wide", "deep"])
def test_a_large_tree_is_split_and_a_huge_one_refused(grow):
    steps = steps_of(functools.reduce(lambda y, _: grow(y), range(60), X))
    sizes, depths = zip(*(tree(step, set(steps)) for step in steps))
    assert 1 < len(steps) < 12
    assert max(sizes) <= lowering.MAX_TREE_SIZE
    assert max(depths) <= lowering.MAX_TREE_DEPTH
    with pytest.raises(lowering.Unsupported, match="codelets"):
        steps_of(functools.reduce(lambda y, _: grow(y), range(1700), X))


def test_half_ops_that_round_each_time_need_no_cast():
    h = placeholder(0, "float16")

    def rounded(fn, *args):
        return cast(fn(*(cast(x, "float32") for x in args)), "float16")

    (each_time,) = steps_of(rounded(lambda a: apply("maximum", a, 0.5), rounded(lambda a: a * 3, h)), "float16")
    once = steps_of(rounded(lambda a: a * 3 + 1, h), "float16")
    assert {node.dtype for node in walk([each_time])} == {"float16"}
    assert [(step.op, step.dtype) for step in once] == [("cast", "float32"), ("add", "float32"), ("cast", "float16")]


@pytest.mark.parametrize(
    ("name", "dtype", "reason"),
    [("Tanh", "float64", "no float64"), ("Tanh", "bfloat16", "no bfloat16"), ("Pow", "int32", "no exact `pow`")],
)
def test_refusals_give_a_reason(name, dtype, reason):
    with pytest.raises(lowering.Unsupported, match=reason):
        lowering.lower(ops.TABLE[name].formula(dtype))


def test_without_an_sdk_the_build_says_what_is_missing(monkeypatch):
    monkeypatch.delenv("POPLAR_SDK_ENABLED", raising=False)
    with pytest.raises(build.SdkError, match="No Poplar SDK is enabled"):
        build.library_path()
