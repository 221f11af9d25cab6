"""What `doctor` and `import` say beside no TensorFlow and beside two. The distributions here are made up."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

import absl
import pytest

ROOT = Path(__file__).parents[2]


def install(site, name, version, files="tensorflow/__init__.py"):
    info = site / f"{name.replace('-', '_')}-{version}.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (info / "RECORD").write_text(f"{files},,\n")
    (site / files).parent.mkdir(exist_ok=True)
    (site / files).write_text("raise RuntimeError('undefined symbol')")


def python(*arguments, sites):
    (sites[0] / "absl").symlink_to(Path(absl.__file__).parent)
    environment = {"PYTHONPATH": ":".join(map(str, (ROOT, *sites)))}
    command = [sys.executable, "-S", *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    return result.stdout + result.stderr


USES = pytest.mark.parametrize(
    "use", [("-m", "tf_ipu_ops", "doctor"), ("-m", "tf_ipu_ops", "build"), ("-c", "import tf_ipu_ops")]
)


@USES
def test_two_tensorflows(tmp_path, use):
    install(tmp_path, "tensorflow-cpu", "2.18.1")
    install(tmp_path, "tensorflow", "2.22.1")
    advice = "pip uninstall tensorflow tensorflow-cpu\npip install tensorflow-cpu==2.18.1\n"
    assert advice in python(*use, sites=[tmp_path])


@USES
@pytest.mark.parametrize("leftover", ["tensorflow", "other"])
def test_no_tensorflow(tmp_path, use, leftover):
    (tmp_path / leftover).mkdir()
    assert "there is none. Run `pip install tensorflow`" in python(*use, sites=[tmp_path])


def test_neither_a_shadowed_tensorflow_nor_one_without_files_is_a_second(tmp_path):
    install(tmp_path / "user", "tensorflow-intel", "2.18.0")
    install(tmp_path / "user", "tensorflow", "2.18.0", files="other/__init__.py")
    install(tmp_path / "system", "tensorflow-cpu", "2.16.2")
    output = python("-c", "import tf_ipu_ops", sites=[tmp_path / "user", tmp_path / "system"])
    assert output.endswith("RuntimeError: undefined symbol\n")


def test_import_is_whole_while_another_package_starts_as_a_command(tmp_path):
    (tmp_path / "tool").mkdir()
    (tmp_path / "tool" / "__init__.py").write_text("import tf_ipu_ops")
    assert "there is none" in python("-m", "tool", sites=[tmp_path])
