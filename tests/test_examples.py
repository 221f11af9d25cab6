"""The examples run as users run them, shortened."""

from __future__ import annotations

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tf_ipu_ops.custom_ops.cpu import runtime

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(script, *flags):
    command = [sys.executable, str(EXAMPLES / script), *flags]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=500).stdout


def test_digits_reach_95_percent():
    pytest.importorskip("sklearn")
    output = run("train_digits.py", "--epochs=20")
    assert float(re.search(r"tf_ipu_ops +([\d.]+)%", output)[1]) >= 95
    assert "stock Keras" in output
    assert ("No kernels were generated" in output) != runtime.available()


def test_burgers_approaches_the_exact_solution(tmp_path):
    pytest.importorskip("matplotlib")
    flags = ["--steps=400", "--points=256", "--depth=2", "--viscosity=0.1", "--timed_steps=2"]
    output = run("burgers_pinn.py", *flags, f"--plot={tmp_path / 'plot.png'}")
    assert float(re.search(r"exact solution: (\S+)", output)[1]) < 0.05
    assert output.count("ms a step") == 3
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_pipelined_model_trains_on_the_host():
    pytest.importorskip("sklearn")
    assert float(re.search(r"Test accuracy: ([\d.]+)%", run("pipelined_digits.py", "--epochs=6"))[1]) >= 90
