from __future__ import annotations

import ctypes
import re
import time
from pathlib import Path

import pytest
import tensorflow as tf

from tf_ipu_ops.custom_ops.cpu import build


@pytest.fixture(autouse=True)
def sources(tmp_path, monkeypatch, empty_cache):
    """Two tiny sources in place of the shim's. One needs a symbol of TensorFlow's."""
    folder = tmp_path / "shim"
    folder.mkdir()
    (folder / "base.h").write_text("#ifndef BASE\n#define BASE 40\n#endif\nint base();\n")
    (folder / "base.cc").write_text('#include "base.h"\nint base() { return BASE; }\n')
    (folder / "answer.cc").write_text(
        '#include "base.h"\nextern "C" unsigned long TF_DataTypeSize(int);\n'
        'extern "C" int answer() { return base() + TF_DataTypeSize(19); }  // Two bytes: TF_HALF.\n'
    )
    monkeypatch.setattr(build, "SOURCES", folder)
    monkeypatch.setattr(build, "PREBUILT", tmp_path / "prebuilt")
    monkeypatch.delenv("CXXFLAGS", raising=False)
    return folder


def answer() -> int:
    return ctypes.CDLL(str(build.shim_path())).answer()


def test_builds_once_and_links_to_tensorflow(monkeypatch):
    assert answer() == 42
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert answer() == 42


def test_honours_cxxflags(monkeypatch):
    name = build.shim_name()
    monkeypatch.setenv("CXXFLAGS", "-DBASE=5 -g")
    assert build.shim_name() != name
    assert answer() == 7


@pytest.mark.parametrize("file", ["base.h", "base.cc"])
def test_name_follows_the_sources(sources, file):
    name = build.shim_name()
    (sources / file).write_text("// Changed.\n")
    assert build.shim_name() != name


@pytest.mark.parametrize("attribute", ["VERSION", "GIT_VERSION", "COMPILER_VERSION"])
def test_name_follows_the_tensorflow_build(monkeypatch, attribute):
    name = build.shim_name()
    monkeypatch.setattr(tf.version, attribute, "another")
    assert build.shim_name() != name


def test_name_ignores_where_tensorflow_is_installed(monkeypatch):
    name, flags = build.shim_name(), tf.sysconfig.get_compile_flags()
    moved = [flag.replace(tf.sysconfig.get_include(), "/elsewhere") for flag in flags]
    monkeypatch.setattr(tf.sysconfig, "get_include", lambda: "/elsewhere")
    monkeypatch.setattr(tf.sysconfig, "get_compile_flags", lambda: moved)
    assert build.shim_name() == name


def test_wheels_shim_serves_only_its_own_tensorflow(monkeypatch):
    build.PREBUILT.mkdir()
    prebuilt = build.PREBUILT / build.shim_name()
    prebuilt.touch()
    monkeypatch.setenv("PATH", "")
    assert build.shim_path() == prebuilt
    monkeypatch.setattr(tf.version, "VERSION", "9.9.9")
    with pytest.raises(build.BuildError, match=r"compiler .* was not found.*`make wheel` built for TensorFlow 9\.9\.9"):
        build.shim_path()


def failure(**options) -> str:
    with pytest.raises(build.BuildError) as caught:
        build.shim_path(**options)
    return str(caught.value)


@pytest.mark.parametrize("cache_mode", [0o700, 0o777])
def test_failure_is_a_few_lines_and_a_log(sources, empty_cache, cache_mode, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    empty_cache.mkdir(parents=True)
    empty_cache.chmod(cache_mode)
    (sources / "base.cc").write_text("".join(f"#error fault {i}{' and so on' * 99}\n" for i in range(50)))
    message = failure()
    assert "fault 0" in message
    assert len(message.splitlines()) <= 6
    assert len(message) < 1200
    log = Path(re.findall(r"The log is (.*)", message)[0]).read_text()
    assert re.search(r"^\$ .*-shared.*fault 0.*fault 49", log, re.DOTALL)


@pytest.fixture
def flaky(tmp_path, monkeypatch):
    """A compiler that first runs the shell commands in the file that this returns."""
    fault, compiler = tmp_path / "fault", tmp_path / "compiler"
    compiler.write_text(f'#!/bin/sh\n. {fault}\nexec c++ "$@"\n')
    compiler.chmod(0o700)
    monkeypatch.setenv("CXX", str(compiler))
    return fault


@pytest.mark.parametrize("occasion", ["asked", "next day", "another compiler", "upgraded compiler"])
def test_failure_is_tried_again_only_when(flaky, occasion, monkeypatch):
    flaky.write_text("echo no room >&2; exit 1")
    message = failure()
    flaky.write_text("")
    assert failure() == message
    assert "no room" in message
    if occasion == "asked":
        build.shim_path(retry=True)
    elif occasion == "next day":
        monkeypatch.setattr(time, "time", lambda now=time.time: now() + 25 * 3600)
    elif occasion == "another compiler":
        monkeypatch.delenv("CXX")
    else:
        flaky.with_name("compiler").touch()
    assert answer() == 42


def test_killed_compiler_is_tried_again(flaky):
    flaky.write_text("kill $$")
    assert "Exit status -15" in failure()
    flaky.write_text("")
    assert answer() == 42
