"""Every op of the table, and its derivatives, as Poplar calls beside the CPU back end."""

from __future__ import annotations

import functools

import numpy as np
import pytest

from tests.ipu import workloads
from tests.ipu.conftest import ON_STAND_IN
from tests.ipu.standin import plugin
from tf_ipu_ops import functions, ops
from tf_ipu_ops.custom_ops.poplar import lowering

# (relative, absolute) for the value, and for derivatives, which are sums that may cancel. A subnormal factor is
# flushed to 0, which costs x sigmoid(x) up to 100 times the smallest normal number.
TOLERANCES = {"float32": ((3e-5, 2e-36), (1e-4, 1e-5)), "float16": ((1e-3, 6e-8), (2e-3, 2e-3))}


def test_no_op_is_left_out():
    assert {op.name for op in ops.FUNCTIONS.values()} <= {op.name for op in workloads.OPS.values()}


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("label", workloads.OPS)
def test_values_and_derivatives(run, cpu_back_end, label, dtype):
    expected = cpu_back_end[f"{label} {dtype}"].astype(np.float64)
    actual, calls = run(functools.partial(workloads.derivatives, label), *workloads.operands(label, dtype))
    assert calls or label == "linear"  # It returns its operand.
    if ON_STAND_IN:
        assert not [step for call in plugin.take_log() for step in call.steps if "unfused" in step]
    elif dtype == "float16":
        actual = np.where(np.isinf(expected), expected, actual)  # The IPU saturates where others overflow.
    if label == "relu":  # At NaN the gradient may be that of either piece. popnn takes the flat one.
        expected[1, np.isnan(expected[0])] = 0
    for rows, (relative, absolute) in zip((slice(1), slice(1, None)), TOLERANCES[dtype]):
        np.testing.assert_allclose(actual[rows].astype(np.float64), expected[rows], relative, absolute)


def test_the_long_formula_is_split_and_its_rounding_stays_far_within_the_tolerance(cpu_back_end):
    """Otherwise its comparison above would pass or fail by the last bits of a processor's sine."""
    assert len(lowering.lower(workloads.OPS["long user"].formula("float32")).outputs) > 1
    relative, absolute = TOLERANCES["float32"][1]
    rounded, exact = (cpu_back_end[f"long user {dtype}"] for dtype in ("float32", "float64"))
    np.testing.assert_allclose(rounded, exact, relative / 4, absolute / 4)


@pytest.mark.parametrize("name", [name for name, op in ops.FUNCTIONS.items() if "int32" in op.dtypes])
def test_integers(run, name):
    op = ops.FUNCTIONS[name]
    arrays = [np.array([-7, 0, 3, 3, 2**31 - 1], np.int32), np.array([2, 0, 40, 3, 1], np.int32)][: op.arity]
    actual, _ = run(lambda *xs: functions.call(op, xs), *arrays)
    np.testing.assert_array_equal(actual, functions.call(op, arrays))
