"""The examples, on Graphcore's strategy and add-ons."""

from __future__ import annotations

import re
import subprocess
import sys
from pathlib import Path

from tests.ipu.conftest import ON_STAND_IN

ROOT = Path(__file__).parents[2]
_LAUNCH = f"""
import runpy, sys
{"from tests.ipu.standin import sdk; sdk.enable()" if ON_STAND_IN else ""}
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def output(example, *flags):
    command = [sys.executable, "-c", _LAUNCH, f"examples/{example}.py", *flags]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert "pass failed" not in result.stderr
    return result.stdout


def test_digits_train_on_poplar_calls():
    text = output("train_digits", "--epochs=8", "--width=64", "--require_ipu")
    assert float(re.search(r"tf_ipu_ops +([\d.]+)%", text)[1]) >= 85
    assert "ReluInplace" in text


def test_burgers_takes_third_derivatives(tmp_path):
    flags = ["--steps=400", "--points=64", "--depth=2", "--viscosity=0.1", "--timed_steps=0"]
    text = output("burgers_pinn", *flags, f"--plot={tmp_path / 'plot.png'}")
    assert float(re.search(r"exact solution: (\S+)", text)[1]) < 0.1  # It starts at 0.25.


def test_a_pipeline_trains_with_accumulation_and_the_add_ons_optimizer():
    text = output("pipelined_digits", "--epochs=6", "--require_ipu")
    assert float(re.search(r"Test accuracy: ([\d.]+)%", text)[1]) >= 90
    assert int(re.search(r"(\d+) ops in 4 kernels", text)[1]) >= 8  # Two activations and their gradients, fused.
