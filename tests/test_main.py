from __future__ import annotations

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.small_model import small_model
from tf_ipu_ops.__main__ import main

SCRIPT = """
import sys
import tensorflow as tf
from absl import app, flags
import neighbour

FUSE = flags.DEFINE_string("fuse", "", "The script's own flag, named like one of the command's.")
tf.config.threading.set_intra_op_parallelism_threads(1)

@tf.function
def step(x):
    return tf.reduce_sum(tf.tanh(x * x) + x)

def main(argv):
    print(__name__, FUSE.value, argv[1:], neighbour.NAME, round(float(step(tf.ones(1000)))))
    sys.exit(3)

app.run(main)
"""


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "small.keras"
    small_model().save(path)
    return str(path)


def command(*argv: str, **environment: str) -> subprocess.CompletedProcess:
    return subprocess.run(
        [sys.executable, "-m", "tf_ipu_ops", *argv],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        check=False,
    )


@pytest.fixture
def script(tmp_path):
    (tmp_path / "neighbour.py").write_text("NAME = 'neighbour'")
    (tmp_path / "script.py").write_text(SCRIPT)
    return str(tmp_path / "script.py")


@pytest.fixture(autouse=True)
def no_poplar_sdk(monkeypatch):
    monkeypatch.delenv("POPLAR_SDK_ENABLED", raising=False)


def test_doctor_on_a_sound_installation(capsys):
    assert main(["doctor"]) == 0
    assert re.search(r"CPU +ok +Generated code runs.*Self-test +ok", capsys.readouterr().out, re.DOTALL)


def test_doctor_says_how_to_fix_what_is_missing(empty_cache):
    empty_cache.mkdir(parents=True)
    empty_cache.chmod(0o777)
    result = command("doctor", CXX="no-such-compiler", POPLAR_SDK_ENABLED="/sdk")
    findings = " ".join(result.stdout.split())
    assert result.returncode == 1
    assert re.search(r"CPU FAULT Stock TensorFlow ops run.*no-such-compiler.*apt install g\+\+", findings)
    assert re.search(r"IPU FAULT .*Install the SDK's wheels", findings)
    assert re.search(r"Cache FAULT .*XDG_CACHE_HOME", findings)
    assert "Self-test ok" in findings


def test_failed_build_is_tried_again_by_build_alone(empty_cache, tmp_path):
    compiler = tmp_path / "compiler"
    compiler.write_text(f"#!/bin/sh\necho attempt >>{tmp_path}/attempts\necho error: no room\nexit 1\n")
    compiler.chmod(0o700)
    (tmp_path / "script.py").write_text("import tensorflow")
    for argv, status, attempts in ((["build"], 1, 1), (["run", f"{tmp_path}/script.py"], 0, 1), (["build"], 1, 2)):
        result = command(*argv, CXX=str(compiler))
        assert (result.returncode, (tmp_path / "attempts").read_text().count("attempt")) == (status, attempts)
        assert f"error: no room\nThe log is {empty_cache}" in result.stderr


def test_build(capsys):
    assert main(["build"]) == 0
    assert Path(re.findall(r"\S+\.so", capsys.readouterr().out)[0]).is_file()
    assert main(["build", "--poplar"]) == 1
    assert "No Poplar SDK is enabled" in capsys.readouterr().err


def test_explain_writes_what_is_asked_for(model_file, tmp_path, capsys):
    assert main(["explain", model_file, f"--json={tmp_path}/r.json", "--draw", f"{tmp_path}/r.svg"]) == 0
    assert re.search(r"^small: .* 2 kernels.*hidden.*head", capsys.readouterr().out, re.DOTALL)
    assert len(json.loads((tmp_path / "r.json").read_text())["kernels"]) == 2
    assert "kernel 1" in (tmp_path / "r.svg").read_text()


def test_explain_flags(model_file, capsys):
    main(["explain", "--nofuse", model_file])
    assert "0 kernels" in capsys.readouterr().out
    main(["explain", model_file, "--source=1"])
    assert "define void @stage" in capsys.readouterr().out
    main(["explain", model_file, "--schedule=1"])
    assert "wave 0:" in capsys.readouterr().out
    assert main(["explain", model_file, "--schedule=9"]) == 2
    assert "--schedule=9, but it has" in capsys.readouterr().err


def test_explain_names_the_fastest(model_file, capsys):
    assert main(["explain", model_file, "--time", "--seconds=0", "--batch=4"]) == 0
    output = capsys.readouterr().out
    times = {name: float(time) for name, time in re.findall(r"^(stock|XLA|the pass) +([\d.]+) ms", output, re.M)}
    assert len(times) == 3
    assert times[re.findall(r"Fastest: (stock|XLA|the pass)", output)[0]] == min(times.values())


def test_run_leaves_the_script_its_arguments_and_status(script):
    result = command("run", "--reports", script, "--fuse=mine", "extra")
    assert (result.returncode, result.stdout) == (3, "__main__ mine ['extra'] neighbour 1762\n")
    assert re.search(r"changed 1 of .*step: 4 ops in 1 kernel.*Tanh", result.stderr, re.DOTALL)


def test_environment_switches_generated_code_off(script, empty_cache):
    result = command("run", script, TF_IPU_OPS="0")
    assert result.stdout.endswith(" 1762\n")
    assert "changed nothing. TF_IPU_OPS=0" in result.stderr
    assert "Warning" not in result.stderr
    assert not empty_cache.exists()


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "Usage"),
        (["frobnicate"], "Usage"),
        (["doctor", "extra"], "no arguments"),
        (["explain"], "Expected MODEL"),
        (["explain", "absent.keras"], "no file or folder at absent.keras"),
        (["explain", "a.keras", "--batch=0"], "batch"),
        (["explain", "a.keras", "--bacth=1"], "Did you mean: batch"),
        (["run", "absent.py"], "no script at absent.py"),
    ],
)
def test_misuse(argv, message, capsys):
    assert main(argv) == 2
    assert message in capsys.readouterr().err


def test_help_lists_a_commands_flags(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["explain", "--help"])
    assert "--draw" in capsys.readouterr().out
