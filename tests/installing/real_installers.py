"""Installs the package for real, from the package index. `make test-install` runs this; `make test` does not."""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
UV = Path(sys.executable).with_name("uv")
CPU, OTHER = "tensorflow-cpu==2.18.1", "intel-tensorflow==2.14.0"


def run(*command, status=0):
    result = subprocess.run(command, capture_output=True, text=True, cwd="/", check=False)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout


class Environment:
    def __init__(self, folder, *requirements):
        self.python = folder / "bin" / "python"
        run(UV, "venv", "--python", sys.executable, folder)
        self.uv("install", "pip", *requirements)

    def uv(self, *arguments):
        return run(UV, "pip", *arguments, "--python", self.python)

    def pip(self, *arguments):
        return run(self.python, "-m", "pip", *arguments)

    def packages(self):
        return {"{name}=={version}".format(**each) for each in json.loads(self.uv("list", "--format=json"))}

    def tensorflows(self):
        return [pin for pin in self.packages() if "tensorflow==" in pin or "tensorflow-cpu==" in pin]

    def check_that_it_works(self):
        assert run(self.python, "-c", "import tf_ipu_ops; print(float(tf_ipu_ops.relu(2.0)))") == "2.0\n"


@pytest.fixture(autouse=True)
def room(tmp_path, monkeypatch):
    """An environment takes gigabytes. Building the shim for each is left to `make test-versions`."""
    monkeypatch.setenv("TF_IPU_OPS", "0")
    yield
    shutil.rmtree(tmp_path)


@pytest.fixture
def clone(tmp_path):
    folder = tmp_path / "clone"
    shutil.copytree(ROOT / "tf_ipu_ops", folder / "tf_ipu_ops", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("README.md", "pyproject.toml", "setup.cfg", "setup.py"):
        shutil.copy(ROOT / name, folder)
    for command in ("init", "add .", "-c user.name=test -c user.email=test commit --no-gpg-sign -m test"):
        run("git", "-C", folder, *command.split())
    return folder


def git_url(clone):
    return f"git+{clone.as_uri()}@{run('git', '-C', clone, 'rev-parse', 'HEAD').strip()}"


@pytest.mark.parametrize(
    ("tensorflow", "installer", "source"),
    [
        (CPU, "pip", str),
        (CPU, "uv", str),
        (CPU, "pip", git_url),
        (OTHER, "pip", str),
        (OTHER, "uv", git_url),
    ],
)
def test_installed_packages_are_left_alone(tmp_path, clone, tensorflow, installer, source):
    environment = Environment(tmp_path / "env", tensorflow, "numpy<2")  # 2.14 needs that, but does not say so.
    before = environment.packages()
    getattr(environment, installer)("install", source(clone))
    assert environment.packages() > before
    assert environment.tensorflows() == [tensorflow]
    environment.check_that_it_works()


def test_pip_fills_an_empty_environment_and_its_wheel_serves_another(tmp_path, clone):
    empty, other = Environment(tmp_path / "empty"), Environment(tmp_path / "other", CPU)
    empty.pip("install", "--no-compile", clone)
    empty.check_that_it_works()
    empty.pip("uninstall", "--yes", "tensorflow")
    empty.pip("wheel", "--no-deps", "--wheel-dir", tmp_path, git_url(clone))
    other.pip("install", *tmp_path.glob("*.whl"))
    assert other.tensorflows() == [CPU]


@pytest.mark.parametrize("pip", ["pip==23.2.1", "pip"])
@pytest.mark.parametrize("present", [True, False])
def test_what_each_form_of_pip_install_would_bring(tmp_path, clone, pip, present):
    environment = Environment(tmp_path / "env", pip, "setuptools>=70.1", *[CPU] * present)
    forms = [[git_url(clone)], ["--editable", clone], ["--no-build-isolation", clone]]
    if present and pip == "pip":
        forms.append(["--use-feature=venv-isolation", clone])
    for form in forms:
        (package,) = json.loads(environment.pip("install", "--dry-run", "--no-deps", "-q", "--report=-", *form))[
            "install"
        ]
        assert ("tensorflow>=2.6" in package["metadata"]["requires_dist"]) != present, form


def test_uv_fills_an_empty_environment_with_the_extra(tmp_path, clone):
    environment = Environment(tmp_path / "env", f"{clone}[tensorflow]")
    environment.check_that_it_works()


def test_doctor_repairs_two_tensorflows(tmp_path, clone):
    environment = Environment(tmp_path / "env", CPU, clone)
    environment.uv("install", "tensorflow")
    *_, uninstall, install = run(environment.python, "-m", "tf_ipu_ops", "doctor", status=1).splitlines()
    for advice in (uninstall, install):
        environment.uv(*advice.split()[1:])
    assert environment.tensorflows() == [CPU]
    environment.check_that_it_works()
