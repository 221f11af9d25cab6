"""Chooses between the Poplar SDK and the stand-in. `tests/ipu/run` runs this directory in a process of its own."""

from __future__ import annotations

import functools
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

ON_STAND_IN = "ipu-standin" in (os.environ.get("POPLAR_SDK_ENABLED") or "ipu-standin")  # Child processes inherit it.

if not (tf.__version__.startswith("2.6.") and os.environ.get("TF_IPU_OPS_TEST_IPU")):
    collect_ignore_glob = ["*"]
elif ON_STAND_IN:
    from tests.ipu.standin import sdk

    sdk.enable()  # Before the package is imported, as on a machine with the SDK.

stand_in_only = pytest.mark.skipif(not ON_STAND_IN, reason="It looks inside the stand-in.")


@pytest.fixture(scope="session")
def ipu():
    """`tensorflow.python.ipu`, configured."""
    from tensorflow.python import ipu

    _configure(ipu, auto_select_ipus=1)
    return ipu


@pytest.fixture
def configure(ipu):
    """Selects other IPUs for one test."""
    yield functools.partial(_configure, ipu)
    _configure(ipu, auto_select_ipus=1)


def _configure(ipu, **settings):
    config = ipu.config.IPUConfig()
    for name, value in settings.items():
        setattr(config, name, value)
    config.configure_ipu_system()


@pytest.fixture
def graphcore_strategy(ipu):
    """Graphcore's own strategy, without the pass."""
    return ipu.ipu_strategy.IPUStrategy()


@pytest.fixture
def run(graphcore_strategy):
    """Compiles a function for the IPU and calls it on arrays. Returns its result as arrays, and its custom ops."""

    def compile_and_call(fn, *arrays):
        graphs = []

        @tf.function(jit_compile=True, autograph=False)
        def traced(*args):
            graphs.append(tf.compat.v1.get_default_graph())
            return fn(*args)

        result = graphcore_strategy.run(traced, [tf.constant(x) for x in arrays])
        calls = [node for node in graphs[-1].get_operations() if node.type == "IpuUserOp"]
        return tf.nest.map_structure(np.asarray, result), calls

    return compile_and_call


@pytest.fixture(scope="session", autouse=True)
def reference_process(request, tmp_path_factory):
    """Computes the CPU back end's results while other tests run. That needs a current TensorFlow, so another Python."""
    python = os.environ.get("REFERENCE_PYTHON")
    if not python or not any("cpu_back_end" in test.fixturenames for test in request.session.items):
        yield None
        return
    command = [os.path.abspath(python), "-m", "tests.ipu.workloads", tmp_path_factory.mktemp("cpu") / "results.npz"]
    environment = {name: value for name, value in os.environ.items() if name not in ("CPATH", "PYTHONPATH")}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment) as process:
        yield process
        process.kill()


@pytest.fixture(scope="session")
def cpu_back_end(reference_process):
    """What the workloads give as generated CPU code."""
    if reference_process is None:
        pytest.skip("REFERENCE_PYTHON is not set.")
    assert reference_process.wait() == 0
    with np.load(reference_process.args[-1]) as results:
        yield results
