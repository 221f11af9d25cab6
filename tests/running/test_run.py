"""A script under `run` is compared with the same script under `python`."""

from __future__ import annotations

import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

RUN = ("-m", "tf_ipu_ops", "run")

SURROUNDINGS = """
import os, sys
print(__name__, __file__, __spec__, __package__, type(__loader__), sorted(globals()), sys.argv, sys.path, sys.flags)
print(sys.stdout.write_through, sys.warnoptions, input(), sys.modules["sitecustomize"].OWNER)
print([name for name in sys.modules if name.startswith(("tensorflow", "keras", "numpy", "absl", "tf_ipu_ops"))])
print({name: value for name, value in sorted(os.environ.items()) if name not in ("PYTHONPATH", "TF_IPU_OPS_RUN")})
"""

STEP = """
import tensorflow as tf

def work(name):
    def step(x):
        return tf.reduce_sum(tf.tanh(x * x) + x)
    step.__name__ = name
    return round(float(tf.function(step, autograph=False)(tf.ones(1000))))
"""

WORKERS = f"""
import multiprocessing, subprocess, sys
{STEP}
if __name__ == "__main__":
    for method in ("fork", "forkserver", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(pool.map(work, [method]))
    subprocess.run([sys.executable, "-c", "import script; script.work('child')"], check=True)
    print(work("parent"))
"""


@pytest.fixture
def python(tmp_path):
    """Runs `source` as a script, after the interpreter's own `arguments`, and checks that no file is left behind."""

    def run(source, *arguments, **environment):
        (tmp_path / "script.py").write_text(source)
        result = subprocess.run(
            [sys.executable, *arguments, "script.py", "--nofuse", "two words"],
            cwd=tmp_path,
            env={**os.environ, "TMPDIR": temporary, **environment},
            input="typed\n",
            capture_output=True,
            text=True,
            timeout=500,
            check=False,
        )
        assert result.returncode == -signal.SIGTERM or not list(Path(temporary).glob("*.journal"))
        return result

    with tempfile.TemporaryDirectory() as temporary:  # Under `tmp_path`, a fork server's socket has too long a name.
        yield run


def test_script_starts_as_under_python(python, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("OWNER = 'the user'")
    flags = ("-u", "-O", "-Wignore")
    plain, ours = (python(SURROUNDINGS, *flags, *how, PYTHONPATH=str(tmp_path / "site")) for how in ((), RUN))
    assert "typed the user\n[]\n" in plain.stdout
    assert ours.stdout == plain.stdout
    assert "saw no tf.function" in ours.stderr


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("1 / 0", 1),
        ("def (", 1),
        ("sys.exit('Gave up.')", 1),
        ("sys.stdout.close(); sys.exit(7)", 7),
        ("raise KeyboardInterrupt", -signal.SIGINT),
        (f"os.kill(os.getpid(), {signal.SIGTERM:d})", -signal.SIGTERM),
    ],
)
def test_script_ends_as_under_python(python, ending, status):
    plain, ours = (python(f"import os, sys\n{ending}", *how) for how in ((), RUN))
    assert ours.returncode == plain.returncode == status
    assert ours.stderr.partition("\ntf_ipu_ops saw no")[0] == plain.stderr


@pytest.mark.parametrize("before", ["", "import tensorflow"])
def test_script_chooses_its_keras(python, before):
    source = f"""{before}
import os
os.environ["TF_USE_LEGACY_KERAS"] = "1"
{STEP}
print(work("step"), tf.keras.Model.__module__.split(".")[0])
import tf_ipu_ops
print(tf.keras.utils.get_registered_object("tf_ipu_ops>Gelu") is tf_ipu_ops.layers.Gelu, tf_ipu_ops.grappler.__name__)
"""
    result = python(source, *RUN)
    assert result.stdout == "1762 tf_keras\nTrue tf_ipu_ops.grappler\n", result.stderr
    assert "changed 1 of 1 function.\n  step: 4 ops in 1 kernel" in result.stderr


@pytest.mark.parametrize("first", ["keras", "tf_ipu_ops"])
def test_tensorflow_may_come_by_another_import(python, first):
    result = python(f"import {first}\n{STEP}\nprint(work('step'))", *RUN)
    assert result.stdout == "1762\n", result.stderr
    assert "step: 4 ops in 1 kernel" in result.stderr


def test_workers_get_the_pass_and_are_counted(python):
    result = python(WORKERS, *RUN)
    assert result.stdout == "[1762]\n[1762]\n[1762]\n1762\n", result.stderr
    assert result.stderr.count("tf_ipu_ops changed") == 1
    assert "changed 5 of 5 functions.\n  parent: 4 ops in 1 kernel" in result.stderr
    workers = re.findall(r"In worker \d+:\n  (\w+): 4 ops in 1 kernel", result.stderr)
    assert workers == ["fork", "forkserver", "spawn", "child"]


def test_options_reach_a_worker_of_a_script_without_tensorflow(python):
    worker = f"{STEP}\nprint(work('step'))"
    source = f"import subprocess, sys\nsubprocess.run([sys.executable, '-c', {worker!r}])"
    result = python(source, *RUN, "--nofuse")
    assert result.stdout == "1762\n"
    assert "changed 0 of 1 function." in result.stderr


def test_isolated_python_is_refused(python):
    result = python("", "-E", *RUN)
    assert result.returncode == 2
    assert "-E, -I and -S" in result.stderr
