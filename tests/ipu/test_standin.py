"""Each of the stand-in's checks has a custom op that trips it."""

from __future__ import annotations

import contextlib
import functools
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tests.ipu.conftest import stand_in_only
from tests.ipu.standin import plugin

pytestmark = stand_in_only

X = np.float32([-1, 2, 3])
HALF, INT, MATRIX = X.astype(np.float16), X.astype(np.int32), np.ones((2, 3), np.float32)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    @functools.lru_cache(maxsize=None)
    def build(level=5):
        path = tmp_path_factory.mktemp("faulty") / "ops.so"
        flags = ["-std=c++17", "-shared", "-fPIC", f"-DAPI_LEVEL={level}", "-o", path]
        subprocess.run(["g++", *flags, Path(__file__).with_name("faulty_ops.cpp"), "-lpopnn", "-lpopops"], check=True)
        return path

    return build


@pytest.mark.parametrize("level", [0, 4])
def test_api_level(library, level):
    with pytest.raises(plugin.BuildGraphError, match=f"API level is {level}"):
        plugin.call(library(level), "Sum", [X, X], X)


@pytest.mark.parametrize(
    ("symbol", "inputs", "like", "message"),
    [
        ("Missing", [X], X, "Undefined symbol"),
        ("Mangled", [X], X, "Undefined symbol"),
        ("NoOutput", [X], X, "Too few outputs"),
        ("ReturnsBool", [X, X], X, "wrong type"),
        ("Sum", [X, X], MATRIX, r"shape \{3\}, not \{2,3\}"),
        ("Sum", [X, X[:2]], X, "Cannot broadcast"),
        ("WritesInput", [X, X], X, "writes to an input that was not declared aliased"),
        ("ReturnsInput", [X], X, "returns an input that was not declared aliased"),
        ("FalseAlias", [X, X], X, "declared aliased, but is not the output"),
        ("FalseElementwise", [X, MATRIX, X], MATRIX, "claims to be elementwise"),
        ("FalseElementwise", [MATRIX, X], MATRIX, r"mismatched Poplar \{2,3\} and XLA \{3\}"),
        ("NoAllocator", [X, X], X, "no allocator"),
        ("SumInPlace", [X, MATRIX], X, "must have the result's type and shape"),
        ("Unmapped", [X], X, "no tile mapping"),
        ("ZeroBased", [X], X, "Invalid placeholder _0"),
        ("ConditionFirst", [X, X], X, "its last operand, must be bool"),
        ("UntypedConstant", [X], X, "Could not infer"),
        ("UnknownOption", [X, X], X, "Unknown option"),
        ("Sum", [X, HALF], X, "Operand types differ"),
        ("Sum", [X.astype(np.float64)] * 2, X, "no dtype float64"),
        ("Tanh", [INT], INT, "popops has no vertex"),
        ("Relu", [INT], INT, "popnn has no vertex"),
        ("ReluGradient", [X, MATRIX], X, "does not broadcast"),
        # The traps of popops::map.
        ("FusedRelu", [X, X], X, "does not know RELU"),
        ("Billion", [X, X], X, "invalid C"),
        ("CastInPlace", [HALF], HALF, "loses a result"),
        ("TimesOne", [HALF], HALF, "cast to the wrong type"),
        ("DeepOnTheRight", [X], X, "time doubles"),
        ("SumOfThree", [X, np.float32([[1]])], X[None], r"shape \{3\}, not \{1,3\}"),
        ("FusedRemainder", [X, X], X, "does not take vectors"),
    ],
)
def test_a_fault_is_refused(library, symbol, inputs, like, message):
    with pytest.raises(plugin.BuildGraphError, match=message):
        plugin.call(library(), symbol, inputs, like)


@pytest.mark.parametrize("storage", ["constant", "broadcast"])
@pytest.mark.parametrize("symbol", ["SumInPlace", "ReluInPlace"])
def test_a_target_must_be_parallel_writeable(library, symbol, storage):
    with pytest.raises(plugin.BuildGraphError, match="not parallel-writeable"):
        plugin.call(library(), symbol, [X, X], X, storage=[storage])


@pytest.mark.parametrize(
    ("symbol", "inputs", "expected"),
    [
        ("SumInPlace", [X, X], [-2, 4, 6]),
        ("LoneRelu", [X], [0, 2, 3]),
        ("TimesOne", [X], [1, 4, 5]),
        ("Smaller", [X, -X], [-1, -2, -3]),
        ("Max", [X, X * np.nan], X),
        ("ReluGradient", [X, X * 10], [0, 20, 30]),
    ],
)
def test_a_sound_op_runs(library, symbol, inputs, expected):
    np.testing.assert_array_equal(plugin.call(library(), symbol, inputs, X), expected)


def test_float16_is_rounded_after_every_node(library):
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    y = np.random.default_rng(0).permutation(x)
    with np.errstate(all="ignore"):
        expected, rounded_once = x + y + y, (np.float64(x) + y + y).astype(np.float16)
    np.testing.assert_array_equal(plugin.call(library(), "SumOfThree", [x, y], x), expected)
    assert not np.array_equal(expected, rounded_once, equal_nan=True)


def test_a_real_broadcast_prevents_the_codelet(library):
    plugin.take_log()
    for other in (MATRIX, np.float32(1), X):
        plugin.call(library(), "SumOfThree", [MATRIX, other], MATRIX)
    assert [call.steps for call in plugin.take_log()] == [["map codelet"], ["map codelet"], ["map unfused"]]


def test_a_comparison_or_a_cast_makes_a_codelet_scalar(library):
    plugin.take_log()
    plugin.call(library(), "Smaller", [X, X], X)
    plugin.call(library(), "WidenedSum", [HALF, HALF], X)
    assert [call.steps for call in plugin.take_log()] == [["map scalar codelet"]] * 2


@pytest.mark.parametrize(
    ("symbol", "is_summed", "message"),
    [("Relu", True, "drift apart"), ("IdenticalRelu", False, "operands differ"), ("IdenticalRelu", True, None)],
)
def test_what_an_op_declares_about_replicas(ipu, library, run, configure, symbol, is_summed, message):
    configure(auto_select_ipus=2)
    infeed, weights = ipu.ipu_infeed_queue.Infeed(tf.TensorSpec(X.shape)), tf.Variable(X)
    infeed.fill([X])
    total = ipu.cross_replica_ops.cross_replica_sum if is_summed else tf.identity
    with pytest.raises(RuntimeError, match=message) if message else contextlib.nullcontext():
        run(lambda: weights.assign_add(_relu(ipu, library, total(next(infeed)), symbol=symbol)))
    np.testing.assert_array_equal(weights, X if message else [-1, 4, 6])


def _relu(ipu, library, x, shape=None, symbol="Relu"):
    outs = {"output_types": [x.dtype], "output_shapes": [shape or x.shape]}
    return ipu.custom_ops.precompiled_user_op([x], str(library()), outs=outs, op_name=symbol)[0]


def test_a_gradient_builder_gets_inputs_before_outputs(ipu, library, run):
    dx, _ = run(lambda x: tf.gradients(_relu(ipu, library, x), x)[0], X)
    np.testing.assert_array_equal(dx, [90, 122, 133])


def test_the_op_needs_static_shapes(ipu, library, run):
    with pytest.raises(tf.errors.OpError, match="Shape"):
        run(lambda x: _relu(ipu, library, x, [None]), X)


def test_the_op_has_no_host_kernel(ipu, library):
    with pytest.raises(tf.errors.OpError, match="IpuUserOp"):
        tf.function(lambda x: _relu(ipu, library, x), autograph=False)(X)


def test_the_stand_in_shares_no_code_with_the_package():
    files = [path for path in Path(plugin.__file__).parent.rglob("*") if path.suffix in (".py", ".cpp", ".hpp")]
    assert files
    assert not [path for path in files if "tf_ipu_ops" in path.read_text()]
